from logitlab.config.schema import RUNNING  # noqa: F401  TRANSITION
from logitlab.config.spec import Changes  # noqa: F401
