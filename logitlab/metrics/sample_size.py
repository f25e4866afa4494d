"""The rows that a prediction model needs, by the criteria of Riley and others (2019)."""

import math
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.config.schema import PlanSettings
from logitlab.errors import InputError
from logitlab.store.migrations import PLAN, VERSION
from logitlab.store.records import Record, Shared
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

# The paper's: slopes overfitted by a tenth at most, and the overall risk to within 0.05.
SHRINKAGE, MARGIN = 0.9, 0.05
R2_GAP = 0.05  # the most by which the apparent Nagelkerke R² may exceed the adjusted one
# Nagelkerke's, which Riley and others (2020) suggest where nothing better is known.
_MODEST_R2 = 0.15
_FAR_FEWER = 0.5  # of the rows needed
_NODES = 80


class Criteria(NamedTuple):
    shrinkage: int
    r2_gap: int
    overall_risk: int


def _entropy(prevalence: float) -> float:
    return -(prevalence * math.log(prevalence) + (1 - prevalence) * math.log1p(-prevalence))


def largest_r2(prevalence: float) -> float:
    """The Cox-Snell R² of perfect predictions."""
    return -math.expm1(-2 * _entropy(prevalence))


def r2_from_auc(auc: float, prevalence: float) -> float:
    """The Cox-Snell R² where the log-odds are normal in each class, with one variance."""
    from scipy.special import ndtri

    distance = math.sqrt(2) * float(ndtri(auc))
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    loss = 0.0
    for outcome, share in ((1.0, prevalence), (0.0, 1 - prevalence)):
        z = likelihood.logit(prevalence) + distance * (nodes + distance * (outcome - 0.5))
        loss += share * float(np.average(likelihood.loss(z, outcome), weights=weights))
    return -math.expm1(-2 * (_entropy(prevalence) - loss))


def rows_needed(prevalence: float, parameters: int, r2: float) -> Criteria:
    def to_shrink_by(factor: float) -> int:
        return math.ceil(parameters / ((factor - 1) * math.log1p(-r2 / factor)))

    return Criteria(
        to_shrink_by(SHRINKAGE),
        to_shrink_by(r2 / (r2 + R2_GAP * largest_r2(prevalence))),
        math.ceil((1.96 / MARGIN) ** 2 * prevalence * (1 - prevalence)),
    )


def shortfall(events: float, observations: float, parameters: int, log_likelihood: float) -> Finding | None:
    """For a binary fit that has far fewer rows than it needs. `parameters` leaves out the
    intercept.

    The R² is the fit's own, less its optimism, and at least a modest one: noise would ask for
    endless rows.
    """
    prevalence = float(f"{events / observations:.3g}")
    if parameters < 1 or not 0 < prevalence < 1 or not math.isfinite(log_likelihood):
        return None
    ratio = 2 * (log_likelihood + observations * _entropy(events / observations))
    ratio = max(ratio, parameters)
    adjusted = -math.expm1(-ratio / observations) * (1 - parameters / ratio)
    most = largest_r2(prevalence)
    r2 = float(f"{min(max(adjusted, _MODEST_R2 * most), 0.99 * most):.3g}")
    needed = max(rows_needed(prevalence, parameters, r2))
    if observations >= _FAR_FEWER * needed:
        return None
    step = {"task": "plan", "plan.prevalence": prevalence, "plan.parameters": parameters, "plan.r2": r2}
    return words.small_sample(observations, needed, [step])


_LEAST_R2 = 1e-9  # any less is lost in rounding


class PlanResult(Record, kw_only=True):
    format: Shared[str] = PLAN
    format_version: Shared[int] = VERSION
    plan: Shared[dict[str, Any]]
    n: Shared[int]
    events: Shared[int]
    n_criteria: Shared[list[int]]
    criteria: Shared[list[str]]
    r2_cox_snell: Shared[float]
    findings: Shared[list[Finding]]  # the answer, and then each criterion
    finding: Shared[str]
    sentences: Shared[list[str]]  # of the criteria
    command: Shared[str] = ""
    changed: Shared[dict[str, Any]] = {}
    versions: Shared[dict[str, str]] = {}


def plan(settings: PlanSettings) -> PlanResult:
    prevalence, parameters, r2 = settings.prevalence, settings.parameters, settings.r2
    assert prevalence and parameters
    if settings.auc is not None:
        r2 = r2_from_auc(settings.auc, prevalence)
    assert r2 is not None
    if r2 > (most := largest_r2(prevalence)):
        raise InputError(f"plan.r2 is Cox and Snell's R², which is at most {most:.3g} at this prevalence; got {r2}.")
    if r2 < _LEAST_R2:
        raise InputError("No sample is large enough for so weak a model. Raise plan.auc or plan.r2.")
    needed = rows_needed(prevalence, parameters, r2)
    events = math.ceil(round(max(needed) * prevalence, 6))
    answer = words.rows_to_collect(max(needed), events, parameters, r2)
    criteria = list(map(words.rows_for_criterion, needed._fields, needed, (SHRINKAGE, R2_GAP, MARGIN)))
    return PlanResult(
        plan=settings.as_dict(),
        n=max(needed),
        events=events,
        n_criteria=list(needed),
        criteria=list(needed._fields),
        r2_cox_snell=r2,
        findings=[answer, *criteria],
        finding=answer.text,
        sentences=[one.text for one in criteria],
    )
