"""How kernels are compiled and cached."""

import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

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
    """Changes with the module, and with every module of the package that it imports, however
    indirectly.

    Numba's cache notices a change to a kernel's own file, but not to the functions and constants
    that it takes in.
    """
    seen, waiting = set(), {module}
    while waiting:
        seen |= waiting
        waiting = {imported for name in waiting for imported in _read(name)[1]} - seen
    return zlib.crc32(repr([_read(name)[0] for name in sorted(seen)]).encode())


def compiler(compile_with: Callable[..., Any] = numba.njit, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{fingerprint(function.__module__):x}"
        try:
            return compile_with(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install nor the home folder is writable
            return compile_with(nogil=True, error_model="numpy", **options)(function)

    return decorate


def callback(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """A kernel that C code can call. It is compiled, or loaded, at once."""
    return compiler(partial(numba.cfunc, signature))


# Blanket fastmath would assume that nothing is infinite or NaN, so each use names only what it
# needs.
_PLAIN: dict[str, Any] = {"fastmath": {"contract"}, "no_cfunc_wrapper": True}
_SUMS: dict[str, Any] = _PLAIN | {"fastmath": {"contract", "reassoc", "nsz"}}
jit = compiler(**_PLAIN)
jit_sums = compiler(**_SUMS)
# For what only kernels call: Python cannot, as its entry would take longer to compile than the
# function.
jit_inner = compiler(no_cpython_wrapper=True, **_PLAIN)
jit_inner_sums = compiler(no_cpython_wrapper=True, **_SUMS)
jit_inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, **_PLAIN)


def frozen(values: ArrayLike, dtype: Any = np.float64) -> Array:
    """A contiguous read-only view. Numba would compile again for each mix of writable and read-only
    arguments."""
    view = np.ascontiguousarray(values, dtype).view()
    view.setflags(write=False)
    return view


ABSENT = frozen(np.empty(0))  # stands for None in a kernel, which then compiles once for both cases


def or_absent(values: Array | None) -> Array:
    return ABSENT if values is None else values
