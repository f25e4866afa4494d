name: flic
_target_: logitlab.strategies.flic.Strategy
