from logitlab.core.solvers.newton import InnerStep as InnerStep  # TRANSITION
from logitlab.core.solvers.newton import newton_step as newton_step
