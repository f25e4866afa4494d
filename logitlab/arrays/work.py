"""How work is spread over threads, shared between fits, and seeded so that its order changes
nothing."""

import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

MOST_RANGES = 16
_LEAST_ROWS = 64  # in a range
_SWITCH_WORK = 3e5  # handing a range to a thread costs about as much as reading this many cells

_thread = threading.local()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, thread_name_prefix="logitlab")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count() -> int:
    return 1 if getattr(_thread, "alone", False) else numba.config.NUMBA_NUM_THREADS


@contextmanager
def single_threaded() -> Iterator[None]:
    """For a worker whose siblings already fill the cores."""
    before, _thread.alone = getattr(_thread, "alone", False), True
    try:
        yield
    finally:
        _thread.alone = before


def range_count(rows: int, work_per_row: float, most: int = MOST_RANGES) -> int:
    """A power of two. It ignores the core count, so sums do too."""
    wanted = min(most, rows / _LEAST_ROWS, (rows * work_per_row / _SWITCH_WORK) ** 0.5)
    return 1 if wanted < 2 else 1 << (int(wanted).bit_length() - 1)


def over_rows(
    task: Callable[[int, int], T],
    rows: int,
    work_per_row: float,
    most: int = MOST_RANGES,
) -> Sequence[T]:
    """Run `task(start, stop)` over ranges of rows."""
    ranges = range_count(rows, work_per_row, most)
    if ranges == 1:
        return [task(0, rows)]
    edges = [rows * part // ranges for part in range(ranges + 1)]
    return list((map if thread_count() == 1 else _pool().map)(task, edges[:-1], edges[1:]))


@lru_cache(maxsize=1)
def _blas_libraries(modules_loaded: int) -> ThreadpoolController:
    """Slow to find, and out of date once another module has loaded."""
    return ThreadpoolController().select(user_api="blas")


def serial_blas() -> AbstractContextManager[Any]:
    """After each call, BLAS's threads spin for long enough to halve the speed of the next passes.

    The limit holds for the whole process. One that another thread has set is left to that thread to
    lift.
    """
    blas = _blas_libraries(len(sys.modules))
    threaded = any(library["num_threads"] != 1 for library in blas.info())
    return blas.limit(limits=1) if threaded else nullcontext()


F = TypeVar("F", bound=Callable[..., Any])


def shared(function: F) -> F:
    """Like `cached_property`, for a pure function of an immutable object and further hashable
    arguments."""

    @wraps(function)
    def once(subject: Any, *arguments: Any) -> Any:
        results, key = vars(subject).setdefault("_shared", {}), (function.__name__, *arguments)
        if key not in results:
            results[key] = function(subject, *arguments)
        return results[key]

    return cast(F, once)


Key = tuple[Any, ...]


def keyed_rng(*key: Any) -> np.random.Generator:
    seeds = [part if isinstance(part, int) else zlib.crc32(str(part).encode()) for part in key]
    return np.random.default_rng(seeds)
