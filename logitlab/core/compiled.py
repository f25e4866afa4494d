"""How kernels are compiled, cached and spread over threads."""

import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^ *from (logitlab[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _read(module: str) -> tuple[int, frozenset[str]]:
    """A checksum of one of the package's modules, and the names in it that may be other modules."""
    path = _ROOT.joinpath(*module.split("."))
    for file in (path.with_suffix(".py"), path / "__init__.py"):
        if file.is_file():
            text = file.read_text("utf-8")
            imported = set()
            for source, names in _IMPORT.findall(text):
                imported |= {source, *(f"{source}.{name}" for name in re.findall(r"\w+", names))}
            return zlib.crc32(text.encode()), frozenset(imported)
    return 0, frozenset()


@cache
def fingerprint(module: str) -> int:
    """Changes with the module, and with every module of the package that it imports, however indirectly.

    Numba's cache notices a change to a kernel's own file, but not to the functions and constants that it takes in.
    """
    seen, waiting = set(), {module}
    while waiting:
        seen |= waiting
        waiting = {imported for name in waiting for imported in _read(name)[1]} - seen
    return zlib.crc32(repr([_read(name)[0] for name in sorted(seen)]).encode())


def _compiler(compile_with: Callable[..., Any] = numba.njit, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{fingerprint(function.__module__):x}"
        try:
            return compile_with(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install nor the home folder is writable
            return compile_with(nogil=True, error_model="numpy", **options)(function)

    return decorate


def callback(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """A kernel that C code can call. It is compiled, or loaded, at once."""
    return _compiler(partial(numba.cfunc, signature))


def kernel_form(function: Callable[..., Any]) -> Callable[[T], T]:
    """Decorates what a kernel runs when it calls this Python function."""

    def decorate(form: T) -> T:
        overload(function, strict=False, jit_options={"error_model": "numpy"})(lambda *arguments: form)
        return form

    return decorate


def also_in_kernels(function: F) -> F:
    """The function stays Python for Python's callers, and is compiled into any kernel that calls it."""
    return kernel_form(function)(function)


# Blanket fastmath would assume that nothing is infinite or NaN, so each use names only what it needs.
jit = _compiler(fastmath={"contract"})
jit_sums = _compiler(fastmath={"contract", "reassoc", "nsz"})
jit_inline = numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True, no_cpython_wrapper=True)
# Each kernel that calls another compiles it again. A thin wrapper is pasted into its caller, which saves that round.
jit_pasted = numba.njit(inline="always")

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


def over_rows(task: Callable[[int, int], T], rows: int, work_per_row: float, most: int = MOST_RANGES) -> Sequence[T]:
    """Run `task(start, stop)` over ranges of rows."""
    ranges = range_count(rows, work_per_row, most)
    if ranges == 1:
        return [task(0, rows)]
    edges = [rows * part // ranges for part in range(ranges + 1)]
    return list((map if thread_count() == 1 else _pool().map)(task, edges[:-1], edges[1:]))


def frozen(values: Array, dtype: Any = np.float64) -> Array:
    """A contiguous read-only view. Numba would compile again for each mix of writable and read-only arguments."""
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


ABSENT = frozen(np.empty(0))  # stands for None in a kernel, which then compiles once for both cases


def or_absent(values: Array | None) -> Array:
    return ABSENT if values is None else values
