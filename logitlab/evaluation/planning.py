"""task=plan: how many rows to collect for a prediction model."""

import math
from typing import Any

from logitlab.config.schema import PlanSettings
from logitlab.errors import InputError
from logitlab.metrics.sample_size import MARGIN, R2_GAP, SHRINKAGE, largest_r2, r2_from_auc, rows_needed
from logitlab.store.migrations import PLAN, VERSION
from logitlab.store.records import Record, Shared
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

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
