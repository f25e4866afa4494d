"""The data set that the `data` setting names: a table, or a built-in set, which is mostly seeded with a known truth."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.config.schema import BuiltInSettings, DataSettings, TableSettings
from logitlab.core.problem import Observations, Problem, with_reference
from logitlab.data.dataset import Dataset, Truth
from logitlab.errors import InputError
from logitlab.tables.sheet import Column, check_size

Rng = np.random.Generator
Drawn = tuple[Array, Array]  # rows, and their risks or outcomes
_NODES = np.linspace(-8, 8, 801)


def intercept_for(prevalence: float, signal: float) -> float:
    """The intercept that gives this event rate when x'b is normal with SD `signal`."""
    density = Observations.of(np.exp(-0.5 * _NODES**2), "importance")
    nodes = Problem(Design.unscaled(_NODES[:, None]), np.full(len(_NODES), prevalence), density)
    return nodes.intercept_shift(signal * _NODES)


def _normals(rows: int, p: int, rng: Rng, correlation: float = 0.0) -> Array:
    X = rng.standard_normal((p, rows))
    if correlation:
        X *= np.sqrt(1 - correlation)
        X += np.sqrt(correlation) * rng.standard_normal(rows)
    return X.T


def _slopes(p: int, active: int, signal: float, correlation: float = 0) -> Array:
    """Falling in size, every third one negative, and scaled so that x'b has SD `signal`."""
    order = np.arange(1, p + 1)
    slopes = np.where(order <= active, np.where(order % 3, 1, -1) / np.sqrt(order), 0.0)
    return slopes * signal / np.sqrt((1 - correlation) * slopes @ slopes + correlation * slopes.sum() ** 2)


def _risks(X: Array, beta: Array, extra: Array | None = None) -> Array:
    return likelihood.risk(Design.unscaled(X).times(beta, extra))[None]


def logistic(settings: BuiltInSettings) -> Truth:
    p = settings.p
    correlation = settings.correlation
    slopes = _slopes(p, settings.active or p, settings.signal, correlation)
    beta = np.append(intercept_for(settings.prevalence, settings.signal), slopes)

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, p, rng, correlation)
        return X, _risks(X, beta)

    return Truth(beta[None], draw)


def separable(settings: BuiltInSettings) -> Truth:
    normal = _slopes(settings.p, settings.p, 1)
    cut = NormalDist().inv_cdf(1 - settings.prevalence)

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, settings.p, rng)
        event = X @ normal > cut
        X += np.outer(np.where(event, 1, -1) * settings.margin, normal)
        return X, event.astype(float)[None]

    return Truth(None, draw)


def quasi_separable(settings: BuiltInSettings) -> Truth:
    """The last column is a flag, and every flagged row is an event."""
    p, prevalence = settings.p, settings.prevalence
    share = prevalence * settings.flagged
    signal = settings.signal if p > 1 else 0.0
    slopes = _slopes(p - 1, p, signal)
    beta = np.array([intercept_for((prevalence - share) / (1 - share), signal), *slopes, 0.0])

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, p, rng)
        X[:, -1] = rng.permutation(rows) < max(1, round(share * rows))
        return X, np.maximum(_risks(X, beta), X[:, -1])

    return Truth(np.append(beta[:-1], np.inf)[None], draw)


def equal_slopes(settings: BuiltInSettings) -> Truth:
    """Independent columns with one slope, and a further predictor, of slope `omitted`, that the data may lack."""
    p, omitted, observed = settings.p, settings.omitted, settings.observe_omitted
    beta = np.array([settings.intercept, *[settings.coefficient] * p])

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, p + (observed or omitted != 0), rng)
        risks = _risks(X[:, :p], beta, frozen(omitted * X[:, -1]) if omitted else None)
        return X[:, : p + observed], risks

    return Truth(np.append(beta, [omitted] if observed else [])[None], draw)


def confounded(settings: BuiltInSettings) -> Truth:
    """The first column is an exposure, which is likelier where the others raise the risk."""
    score = np.sign(np.arange(settings.p)) / np.sqrt(max(settings.p - 1, 1))
    beta = np.array([settings.intercept, settings.coefficient, *settings.signal * score[1:]])

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, settings.p, rng)
        X[:, 0] = rng.random(rows) < likelihood.risk(settings.confounding * (X @ score))
        return X, _risks(X, beta)

    return Truth(beta[None], draw)


def multiclass(settings: BuiltInSettings) -> Truth:
    """Classes lie around a circle. Their intercepts fall evenly, to odds of `prevalence` : 1 - `prevalence`."""
    p, classes = settings.p, settings.classes
    angles = 2 * np.pi * np.arange(classes)[:, None] / classes + np.pi * np.arange(p) / p
    slopes = np.cos(angles) * settings.signal * np.sqrt(2 / p)
    beta = np.column_stack([np.linspace(0, likelihood.logit(settings.prevalence), classes), slopes - slopes[0]])[1:]

    def draw(rows: int, rng: Rng) -> Drawn:
        X = _normals(rows, p, rng)
        return X, np.exp(likelihood.log_softmax(with_reference(beta[:, :1] + beta[:, 1:] @ X.T)))

    return Truth(beta, draw)


GENERATORS: dict[str, Callable[[BuiltInSettings], Truth]] = {
    "balanced": logistic,
    "imbalanced": logistic,
    "collinear": logistic,
    "high_dimensional": logistic,
    "separable": separable,
    "quasi_separable": quasi_separable,
    "equal_slopes": equal_slopes,
    "confounded": confounded,
    "multiclass": multiclass,
}


def draw_outcomes(risks: Array, rng: Rng) -> Array:
    uniform = rng.random(risks.shape[1])
    codes = uniform < risks[0] if len(risks) == 1 else (uniform > np.cumsum(risks, axis=0)[:-1]).sum(axis=0)
    return codes.astype(float)


def _with_event_count(truth: Truth, rows: int, events: int, rng: Rng) -> Drawn:
    """Draw until each class has its share, which leaves the distribution of x within a class as it is."""
    wanted = [rows - events, events]
    kept = []
    while any(wanted):
        X, risks = truth.draw(min(max(rows // 2, 500), 100_000), rng)
        y = draw_outcomes(risks, rng)
        for code in (0, 1):
            chosen = np.flatnonzero(y == code)[: wanted[code]]
            kept.append((X[chosen], y[chosen]))
            wanted[code] -= len(chosen)
    X, y = map(np.concatenate, zip(*kept))
    order = rng.permutation(rows)
    return X[order], y[order]


def sampler(settings: BuiltInSettings) -> Callable[[Rng], Dataset]:
    """What draws a data set from these settings."""
    rows = settings.n
    check_size(rows, settings.p, f"data={settings.name}")
    events = round(rows * settings.prevalence) if settings.exact else None
    if events in (0, rows):
        raise InputError(f"data.n={rows} at data.prevalence={settings.prevalence} leaves only one class. Raise data.n.")
    truth = GENERATORS[settings.name](settings)
    empty = outline(settings)

    def sample(rng: Rng) -> Dataset:
        if events is None:
            X, risks = truth.draw(rows, rng)
            y = draw_outcomes(risks, rng)
        else:
            X, y = _with_event_count(truth, rows, events, rng)
        if settings.outlier is not None and truth.coefficients is not None:
            # One more row, at this value of x1 and zero elsewhere.
            likelier = truth.coefficients[0, :2] @ [1, settings.outlier] >= 0
            X = np.vstack([X, settings.outlier * np.eye(1, X.shape[1])])
            y = np.append(y, likelier == (settings.outlier_label == "right"))
        return replace(empty, values=X, y=y, truth=truth)

    return sample


def outline(settings: BuiltInSettings) -> Dataset:
    """The columns and classes that these settings give, with a row of zeros for each class."""
    classes = tuple(ascii_lowercase[: settings.classes] if settings.classes > 2 else "01")
    width = settings.p + settings.observe_omitted
    columns = tuple(Column(f"x{j + 1}") for j in range(width))
    return Dataset(settings.name, columns, np.zeros((len(classes), width)), np.arange(len(classes)), classes)


class Needs(NamedTuple):
    """What the entries and the validation ask of a table, beyond its own settings."""

    aside: Mapping[str, str] = {}  # the kind of each column that is not a predictor
    formulas: Sequence[str] = ()
    policies: Sequence[str] = ()  # for missing values
    interact: Sequence[str] = ()  # an exposure and its modifier, whose interaction each formula is to have


def _breast_cancer() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    bunch = load_breast_cancer()
    columns = tuple(map(Column, bunch.feature_names.tolist()))
    malignant = 1.0 - bunch.target
    return Dataset("breast_cancer", columns, bunch.data, malignant, ("benign", "malignant"), "diagnosis")


def load_dataset(settings: DataSettings, rng: Rng, multiclass: bool, needs: Needs) -> Dataset:
    """A built-in set of which anything is needed is read again as a table."""
    if isinstance(settings, TableSettings):
        return _from_table(settings, multiclass, needs)
    data = _breast_cancer() if settings.name == "breast_cancer" else sampler(settings)(rng)
    if not any(needs):
        return data
    if needs.policies:
        raise InputError(f"data={data.name} has no gaps, so an entry's `missing` does not apply.")
    table = {column.name: cells for column, cells in zip(data.columns, data.values.T)}
    table[data.target] = np.take(data.classes, data.y.astype(int))
    event = None if multiclass else data.classes[1]
    again = _from_table(TableSettings(path=table, target=data.target, event=event), multiclass, needs)
    return replace(again, name=data.name)


def _from_table(settings: TableSettings, multiclass: bool, needs: Needs) -> Dataset:
    from logitlab.data.loading import load_table  # which is slow to import

    return load_table(settings.source(), settings, multiclass, *needs)
