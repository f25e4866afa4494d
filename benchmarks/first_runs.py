"""Commands after an install, when Numba and PyTensor have compiled nothing."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.common import Race, run

# Each with how many times a later run it may take.
COMMANDS = (
    ("The README's first command", 4, "strategy=map", "data=separable"),
    ("The first comparison after it", 2.3, "task=compare", "data=imbalanced"),
    ("The first posterior after that", 1.8, "strategy=posterior", "data=separable"),
)


def commands() -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as name:
        folder, races = Path(name), []
        caches = {"NUMBA_CACHE_DIR": str(folder / "numba"), "PYTENSOR_FLAGS": f"base_compiledir={folder / 'pytensor'}"}
        with mock.patch.dict(os.environ, caches):
            for work, most, *settings in COMMANDS:
                times = []
                for _ in range(2):
                    start = time.perf_counter()
                    run(folder, "-m", "logitlab", *settings)
                    times.append(time.perf_counter() - start)
                races.append(Race(f"{work}, with nothing compiled", times[0], "the same again", times[1], 1 / most))
    yield from races
