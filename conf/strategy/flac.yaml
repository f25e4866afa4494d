name: flac
_target_: logitlab.strategies.firth.Flac
