name: flic
_target_: logitlab.strategies.firth.Flic
