"""Randomness that depends on a trial's key alone, never on what else ran or in what order."""

import zlib
from typing import Any

import numpy as np

Key = tuple[Any, ...]


def keyed_rng(*key: Any) -> np.random.Generator:
    return np.random.default_rng([part if isinstance(part, int) else zlib.crc32(str(part).encode()) for part in key])
