"""Type II likelihood-ratio tests: each term of the formula, in the model without the interactions that contain it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference import intervals
from logitlab.core.layout import Block

_RANK = 1e-6  # a singular value below this is zero, as for aliasing


class TermTest(TypedDict):
    term: str
    chi2: float
    df: int
    p_value: float


class TermTests(NamedTuple):
    rows: list[TermTest]
    note: str  # what the tests are, or why there are none


def _why_none(fit: Fit, method: str) -> str | None:
    if fit.parts:
        return "Each class was fitted on its own, so there is no one likelihood to test. Use multiclass=softmax."
    if reason := intervals.why_none(fit):
        return reason
    if fit.completed:
        return "A likelihood-ratio test does not carry the uncertainty of imputed values. Use the pooled intervals."
    if fit.profile is None:
        return (
            "A prior shrinks the terms, so a likelihood-ratio test does not hold. Use strategy=mle or strategy=firth."
        )
    if intervals.is_robust(fit, method):
        return "A likelihood-ratio test trusts the model's own variance, which sandwich and design-based errors do not."
    if fit.status == "no_finite_mle" and fit.diagnosis.kind == "complete":
        return "Under complete separation the likelihood ratio is not chi-squared. Use strategy=firth."
    return None


@dataclass(frozen=True, eq=False)
class _Submodels:
    """A submodel is the span of some directions of theta. It keeps the whole model's penalty, if there is one."""

    fit: Fit

    def direction_of(self, values: Array) -> Array:
        """The direction of theta whose log-odds are these values."""
        design = self.fit.problem.design
        direction = np.linalg.lstsq(design.gram(), design.transposed(values - values.mean()), rcond=None)[0]
        direction[0] = 0
        return direction / max(float(np.linalg.norm(direction)), 1.0)

    @cached_property
    def directions(self) -> Array:
        """One for each term. An aliased term has one too, and counts once the terms that explain it are dropped."""
        whole = self.fit.whole.design
        directions = self.fit.spread_out(np.eye(self.fit.problem.design.terms), 0.0).T
        for term in self.fit.diagnosis.aliased:
            directions[term] = self.direction_of(whole.times(np.arange(whole.terms) == term))
        return directions

    def deviance(self, directions: Array) -> tuple[float, int]:
        """Against the whole model, with the number of coefficients that the submodel lacks."""
        assert self.fit.profile is not None
        _, values, axes = np.linalg.svd(directions)
        lacking = np.kron(np.eye(self.fit.problem.classes - 1), axes[(values > _RANK).sum() :])
        return self.fit.profile.deviance(lacking), len(lacking)


def _test(name: str, smaller: tuple[float, int], larger: tuple[float, int]) -> TermTest:
    from scipy.special import chdtrc

    chi2, df = max(smaller[0] - larger[0], 0.0), smaller[1] - larger[1]
    return {"term": name, "chi2": chi2, "df": df, "p_value": float(chdtrc(df, chi2)) if df else math.nan}


def _straight_line(models: _Submodels, block: Block, lines: Mapping[str, Array]) -> Array | None:
    """The direction of a spline's straight line, if its basis holds one and something more."""
    if block.stop - block.start < 2 or not (block.bend or block.name in lines):
        return None
    if block.bend:
        return models.directions[block.start]
    values = lines[block.name]
    line = models.direction_of(values / (values.std() or 1))
    fitted = models.fit.problem.design.times(line)
    return line if fitted.std() and np.corrcoef(fitted, values)[0, 1] > 1 - _RANK**1.5 else None


def term_tests(fit: Fit, method: str = "auto", lines: Mapping[str, Array] | None = None) -> TermTests:
    """`lines` gives, for a spline whose basis has no straight line of its own, its column in the fit's rows."""
    if reason := _why_none(fit, method):
        return TermTests([], reason)
    assert fit.profile is not None and fit.whole.layout is not None
    blocks, models, rows = fit.whole.layout.blocks, _Submodels(fit), []
    for block in blocks:
        present = np.ones(fit.whole.design.terms, bool)
        for other in blocks:
            present[other.terms] = not set(block.factors) < set(other.factors)
        larger = (0.0, 0) if present.all() else models.deviance(models.directions[present])
        present[block.terms] = False
        rows.append(_test(block.name, models.deviance(models.directions[present]), larger))
        if (line := _straight_line(models, block, lines or {})) is not None:
            straight = models.deviance(np.vstack([models.directions[present], line]))
            rows.append(_test(f"{block.name} (nonlinear)", straight, larger))
    kind = "penalised likelihood-ratio" if fit.profile.penalised else "likelihood-ratio"
    return TermTests(rows, f"Type II {kind} tests: each term is tested without the interactions that contain it.")
