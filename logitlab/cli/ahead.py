"""A first run is mostly Numba compiling, on one core. A second process meanwhile compiles what is needed later.

The two meet only in Numba's cache on disk, so the run is right however far this gets.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numba.core import event

import logitlab
from logitlab.arrays.work import thread_count


class _OnFirstKernel(event.Listener):
    helper: subprocess.Popen[bytes] | None = None

    def on_start(self, compiling: event.Event) -> None:
        is_ours = str(compiling.data["dispatcher"].py_func.__module__).startswith("logitlab.arrays")
        if is_ours and self.helper is None and thread_count() > 1:
            command, root, nowhere = [sys.executable, "-m", __name__], Path(__file__).parents[2], subprocess.DEVNULL
            self.helper = subprocess.Popen(command, cwd=root, stdin=nowhere, stdout=nowhere, stderr=nowhere)

    def on_end(self, compiling: event.Event) -> None:
        pass


@contextmanager
def compiling_ahead() -> Iterator[None]:
    with event.install_listener("numba:compile", _OnFirstKernel()) as listener:
        try:
            yield
        finally:
            if listener.helper:
                listener.helper.kill()
                listener.helper.wait()


def _compile() -> None:
    """Not in the run's own order, which begins with the likelihood's pass and ends with the samplers."""
    from logitlab.arrays.design import Design
    from logitlab.metrics.ranked import pool
    from logitlab.priors.evidence import ascend, leap

    ones = np.ones(2)
    for step in (ascend, leap):
        step(np.zeros((1, 2), np.intp), np.ones((2, 3)), ones, ones, ones)
    Design.unscaled(np.eye(2)).squared_norms(np.eye(3))
    _ = pool(ones, np.arange(2)).statistics
    table = {"x": np.arange(20.0), "y": np.arange(20) % 2}
    logitlab.fit(table, "y", "posterior", sampler="compiled", draws=4)
    logitlab.fit(table, "y", "adaptive")


if __name__ == "__main__":
    _compile()
