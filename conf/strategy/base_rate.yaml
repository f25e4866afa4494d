name: base_rate
_target_: logitlab.strategies.base_rate.Strategy
