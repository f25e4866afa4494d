"""How kernels are compiled, cached and spread over threads."""

import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

# Numba's cache notices a change to a function's own file, but not to the files that it inlines from.
_INLINED_SOURCES = zlib.crc32(
    b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("elementary", "likelihood", "blocks"))
)


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_INLINED_SOURCES:x}"
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install nor the home folder is writable
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return decorate


# Blanket fastmath would assume that nothing is infinite or NaN, so each use names only what it needs.
jit = _compiler(fastmath={"contract"})
jit_sums = _compiler(fastmath={"contract", "reassoc", "nsz"})
jit_inline = numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True, no_cpython_wrapper=True)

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


def over_rows(task: Callable[[int, int], T], rows: int, work_per_row: float, most: int = 16) -> Sequence[T]:
    """Run `task(start, stop)` over ranges of rows. The ranges ignore the core count, so sums do too."""
    wanted = min(most, rows / 64, (rows * work_per_row / 3e5) ** 0.5)  # each range costs a thread switch
    if wanted < 2:
        return [task(0, rows)]
    ranges = 1 << int(wanted).bit_length() - 1
    edges = [rows * part // ranges for part in range(ranges + 1)]
    return list((map if thread_count() == 1 else _pool().map)(task, edges[:-1], edges[1:]))


def frozen(values: Array, dtype: Any = np.float64) -> Array:
    """A contiguous read-only view. Numba would compile again for each mix of writable and read-only arguments."""
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view
