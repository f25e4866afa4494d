name: mle
_target_: logitlab.strategies.mle.Strategy
