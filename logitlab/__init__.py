"""Compare ways of fitting logistic regression."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["InputError", "LogitClassifier", "compare", "fit", "load", "penalty_path", "track"]

# Loaded on first use, so that `logitlab --help` imports nothing heavy.
_HOMES = {
    "InputError": "errors",
    "LogitClassifier": "estimator",
    "compare": "api",
    "fit": "api",
    "load": "api",
    "penalty_path": "estimator",
    "track": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logitlab' has no attribute {name!r}")
    return getattr(import_module(f"logitlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
