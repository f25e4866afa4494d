"""Work that several strategies would otherwise repeat on one problem or data set."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def shared(function: F) -> F:
    """Like `cached_property`, for a pure function of an immutable object and further hashable arguments."""

    @wraps(function)
    def once(subject: Any, *arguments: Any) -> Any:
        results, key = vars(subject).setdefault("_shared", {}), (function.__name__, *arguments)
        if key not in results:
            results[key] = function(subject, *arguments)
        return results[key]

    return cast(F, once)
