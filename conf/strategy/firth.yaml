name: firth
_target_: logitlab.strategies.firth.Strategy
