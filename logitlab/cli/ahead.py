"""A first run is mostly Numba compiling, on one core. A second process meanwhile compiles what is
needed later.

The two meet only in Numba's caches on disk, so the run is right however far this gets.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, Popen

import numpy as np
from numba.core import event

from logitlab.arrays.work import thread_count


class _OnFirstKernel(event.Listener):
    def __init__(self, on_exit: ExitStack) -> None:
        self._on_exit = on_exit
        self._has_begun = False

    def on_start(self, compiling: event.Event) -> None:
        module = str(compiling.data["dispatcher"].py_func.__module__)
        if self._has_begun or not module.startswith("logitlab."):
            return
        self._has_begun = True
        print("First run: compiling the numerical kernels. Later runs reuse them.", file=sys.stderr)
        if thread_count() > 1:
            command = [sys.executable, "-m", __name__]
            helper = Popen(command, cwd=Path(__file__).parents[2], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
            self._on_exit.enter_context(helper)
            self._on_exit.callback(helper.kill)

    def on_end(self, compiling: event.Event) -> None:
        pass


def compiling_ahead() -> ExitStack:
    """Until the stack is closed."""
    stack = ExitStack()
    stack.enter_context(event.install_listener("numba:compile", _OnFirstKernel(stack)))
    return stack


def _compile() -> None:
    """Not in the run's own order, which begins with the likelihood's pass and ends with the
    samplers."""
    import logitlab
    from logitlab.arrays.likelihood import log_softmax
    from logitlab.core.problem import Problem
    from logitlab.metrics.ranked import pool
    from logitlab.priors.ascent import ascend, leap
    from logitlab.priors.prior import Prior
    from logitlab.strategies.bayesian.density import Target, log_posterior

    ones = np.ones(2)
    for step in (ascend, leap):
        step(np.zeros((1, 2), np.intp), np.ones((2, 3)), ones, ones, ones)
    _ = pool(ones, np.arange(2.0)).statistics
    problem = Problem.of(np.eye(2, 1), np.arange(2))
    problem.design.squared_norms(np.eye(2))
    if os.name == "posix":
        os.nice(19)  # this run may never need the rest
    table = {"a": [1, 2, 3, 4], "b": [4, 1, 3, 2], "y": [0, 1, 0, 1]}
    target = Target.of(Prior("learn", "numbers", None), problem, 1, np.random.default_rng(0))
    log_posterior(*target.density(), np.zeros(target.eta.size + problem.size))
    log_softmax(np.eye(2))
    for strategy in ("adaptive", "posterior"):  # PyTensor keeps each of its operations, for any model
        logitlab.fit(table, "y ~ a + b", strategy).predict(table)


if __name__ == "__main__":
    _compile()
