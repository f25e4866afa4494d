"""Compare ways of fitting logistic regression."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Loaded on first use, so that `logitlab --help` imports nothing heavy.
_HOMES = {
    "Fit": "inference.fit",
    "InputError": "errors",
    "LogitClassifier": "estimator",
    "Problem": "core.problem",
    "calibrate": "api",
    "compare": "api",
    "fit": "api",
    "load": "api",
    "penalty_path": "estimator",
    "plan": "api",
    "run_experiment": "api",
    "track": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logitlab' has no attribute {name!r}")
    return getattr(import_module(f"logitlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
