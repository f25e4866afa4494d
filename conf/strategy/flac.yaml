name: flac
_target_: logitlab.strategies.flac.Strategy
