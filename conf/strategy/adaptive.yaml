name: adaptive
_target_: logitlab.strategies.adaptive.Strategy
