"""Randomness that depends on a trial's key alone, never on what else ran or in what order."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np

Key = tuple[Any, ...]


def keyed_rng(*key: Any) -> np.random.Generator:
    return np.random.default_rng([part if isinstance(part, int) else zlib.crc32(str(part).encode()) for part in key])


class LazyRng:
    """Most strategies draw nothing, and seeding a generator would be a tenth of a small fit."""

    def __init__(self, *key: Any) -> None:
        self._key = key

    @cached_property
    def _generator(self) -> np.random.Generator:
        return keyed_rng(*self._key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)
