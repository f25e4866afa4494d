"""The data set that the `data` setting names: a table, a user's function that gives one, or a built-in set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from logitlab.config.schema import DataSettings, TableSettings
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.tables.columns import Column


class Needs(NamedTuple):
    """What the entries and the validation ask of a table, beyond its own settings."""

    aside: Mapping[str, str] = {}  # the kind of each column that is not a predictor
    formulas: Sequence[str] = ()
    policies: Sequence[str] = ()  # for missing values


def _breast_cancer() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    bunch = load_breast_cancer()
    columns = tuple(Column(str(name)) for name in bunch.feature_names)
    malignant = (bunch.target == 0).astype(np.float64)
    return Dataset("breast_cancer", columns, bunch.data, malignant, ("benign", "malignant"), "diagnosis")


def _with_needs(data: Dataset, needs: Needs, multiclass: bool) -> Dataset:
    """A built-in set read again as a table, so that formulas find its columns, and still with its truth."""
    from logitlab.data.tables import load_table

    if any(needs.policies):
        raise InputError(f"data={data.name} has no missing values, so an entry's `missing` does not apply.")
    table = {column.name: cells for column, cells in zip(data.columns, data.values.T)}
    table[data.target] = np.array(data.classes)[data.y.astype(np.intp)]
    settings = TableSettings(target=data.target, event=None if multiclass else data.classes[1])
    return replace(load_table(table, settings, multiclass, **needs._asdict()), name=data.name)


def load_dataset(settings: DataSettings, rng: np.random.Generator, multiclass: bool, needs: Needs) -> Dataset:
    if isinstance(settings, TableSettings):
        from logitlab.data.tables import load_table

        return load_table(settings.source(), settings, multiclass, **needs._asdict())
    from logitlab.data import synthetic

    data = _breast_cancer() if settings.name == "breast_cancer" else synthetic.sampler(settings)(rng)
    return _with_needs(data, needs, multiclass) if any(needs) else data
