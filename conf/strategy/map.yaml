name: map
_target_: logitlab.strategies.map.Strategy
