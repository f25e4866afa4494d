from logitlab.strategies.firth import Flac as Strategy  # noqa: F401  # TRANSITION
