from logitlab.strategies.firth import Flic as Strategy  # noqa: F401  # TRANSITION
