"""Until its callers use `bayesian.export`."""

from pathlib import Path

from logitlab.core.compiled import Array
from logitlab.strategies.bayesian import export


def write_netcdf(path: Path, draws: Array, names: list[str]) -> None:
    export.write(path, export.of_coefficients(draws, names))
