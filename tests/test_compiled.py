"""Kernels never run from a stale cache, and sums do not depend on the number of threads."""

import ast
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from conftest import simulate
from threadpoolctl import threadpool_info, threadpool_limits

from logitlab.arrays import compiled, work
from logitlab.core.problem import Problem

SOURCES = sorted((compiled._ROOT / "logitlab").rglob("*.py"))


def test_a_kernel_is_compiled_again_when_a_module_two_imports_away_changes(tmp_path):
    package = tmp_path / "logitlab"
    copy = tmp_path / Path(compiled.__file__).relative_to(compiled._ROOT)
    copy.parent.mkdir(parents=True)
    shutil.copy(compiled.__file__, copy)
    (package / "__init__.py").touch()
    (package / "middle.py").write_text("from logitlab.constant import (\n    VALUE,\n)\n")
    (package / "kernel.py").write_text(
        f"from {compiled.__name__} import jit\nfrom logitlab import middle\n"
        "@jit\ndef value():\n    return middle.VALUE\nprint(value(), sum(value.stats.cache_hits.values()))\n"
    )

    def run(value):
        (package / "constant.py").write_text(f"VALUE = {value}\n")
        command, environment = [sys.executable, "-Bc", "import logitlab.kernel"], os.environ | {"PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_the_cache_key_sees_every_import_and_every_kernel():
    for file in SOURCES:
        text, module = file.read_text("utf-8"), ".".join(file.relative_to(compiled._ROOT).with_suffix("").parts)
        assert file == Path(compiled.__file__) or not re.search(r"cache\s*=\s*True", text), file
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("logitlab.") for name in node.names), file
            elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("logitlab")):
                assert {f"{node.module}.{name.name}" for name in node.names} <= compiled._read(module)[1], file


def test_threads_change_no_digit():
    problem, theta = Problem.of(*simulate(60_000, 12)), np.linspace(-1, 1, 13)
    shared = problem.objective(theta, True)
    with work.single_threaded():
        alone = problem.objective(theta, True)
    assert work.range_count(problem.rows, problem.design.work(pairs=True)) > 1
    for found, expected in zip(shared, alone):
        np.testing.assert_array_equal(found, expected)


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_blas_gets_its_threads_back_only_when_the_last_fit_ends():
    with threadpool_limits(2, "blas"):
        with work.serial_blas():
            with work.serial_blas():
                assert blas_threads() == {1}
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_a_thread_that_outlasts_the_first_fit_leaves_no_limit_behind():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with work.serial_blas():
            late = other.submit(work.serial_blas).result()
            other.submit(late.__enter__).result()
        other.submit(late.__exit__, None, None, None).result()
        assert blas_threads() == {2}


def test_what_is_compiled_ahead_is_what_a_fit_calls():
    script = """
import logitlab
from logitlab.arrays import passes
from logitlab.cli import ahead
from logitlab.metrics import ranked
from logitlab.priors import ascent
from logitlab.strategies.bayesian import density
ahead._compile()
logitlab.fit({'x': [1, 2, 3, 4, 5, 6, 7, 8], 'y': [0, 0, 1, 0, 1, 0, 1, 1]}, 'y', folds=2).coefficients
logitlab.fit({'x': [1, 2, 3], 'y': [0, 1, 0]}, 'y', 'posterior', sampler='compiled', draws=4)
kernels = passes.variances, ranked._stacked_statistics, ascent.ascend, ascent.leap, density.log_posterior
print(*(len(kernel.signatures) for kernel in kernels))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1"] * 5
