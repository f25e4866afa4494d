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

from logitlab.arrays.work import thread_count


class _OnFirstKernel(event.Listener):
    helper: subprocess.Popen[bytes] | None = None

    def on_start(self, compiling: event.Event) -> None:
        is_ours = str(compiling.data["dispatcher"].py_func.__module__).startswith("logitlab.")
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
    """Not in the run's own order, which begins with the likelihood's pass and ends with the sampler."""
    from logitlab.core.problem import Problem
    from logitlab.metrics.ranked import pool
    from logitlab.priors.evidence import ascend, leap
    from logitlab.priors.prior import Prior
    from logitlab.strategies.bayesian.density import Target, log_posterior

    ones, problem = np.ones(2), Problem.of(np.eye(2, 1), np.arange(2))
    for step in (ascend, leap):
        step(np.zeros((1, 2), np.intp), np.ones((2, 3)), ones, ones, ones)
    _ = pool(ones, problem.y).statistics
    problem.design.squared_norms(np.eye(2))
    target = Target.of(Prior(1.0, True, None), problem, 1, np.random.default_rng(0))
    log_posterior(*target.density(), ones)


if __name__ == "__main__":
    _compile()
