"""The data set that the `data` setting names."""

import numpy as np

from logitlab.data import synthetic
from logitlab.data.dataset import Column, Dataset
from logitlab.settings import Settings


def _breast_cancer() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    bunch = load_breast_cancer()
    columns = tuple(Column(str(name)) for name in bunch.feature_names)
    malignant = (bunch.target == 0).astype(np.float64)
    return Dataset("breast_cancer", columns, bunch.data, malignant, ("benign", "malignant"), "diagnosis")


def load_dataset(settings: Settings, rng: np.random.Generator, multiclass: bool = False) -> Dataset:
    if settings["name"] == "file":
        from logitlab.data.tables import load_table

        return load_table(settings["path"], settings, multiclass)
    return _breast_cancer() if settings["name"] == "breast_cancer" else synthetic.sampler(settings)(rng)
