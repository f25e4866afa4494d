"""task=plan: how many rows to collect for a prediction model."""

import math
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from logitlab.errors import InputError
from logitlab.metrics import sample_size
from logitlab.settings import count, number

FORMAT, VERSION = "logitlab plan", 1
_EXAMPLE = "task=plan plan.prevalence=0.17 plan.parameters=24 plan.auc=0.89"
_LEAST_R2 = 1e-9  # any less is lost in rounding


@dataclass(frozen=True)
class Plan:
    prevalence: float | None
    parameters: int | None
    auc: float | None
    r2: float | None  # Cox and Snell's


class PlanResult(TypedDict):
    format: str
    format_version: int
    plan: dict[str, Any]
    n: int
    events: int
    n_criteria: list[int]
    criteria: list[str]
    r2_cox_snell: float
    finding: str
    sentences: list[str]  # one for each criterion


def _anticipated_r2(settings: Plan, prevalence: float) -> float:
    if settings.auc is None:
        r2 = number("plan.r2", settings.r2, 0, 1, strict=True)
    else:
        r2 = sample_size.r2_from_auc(number("plan.auc", settings.auc, 0.5, 1, strict=True), prevalence)
    most = sample_size.largest_r2(prevalence)
    if r2 > most:
        raise InputError(f"plan.r2 is Cox and Snell's R², which is at most {most:.3g} at this prevalence; got {r2}.")
    if r2 < _LEAST_R2:
        raise InputError("No sample is large enough for so weak a model. Raise plan.auc or plan.r2.")
    return r2


def plan(settings: Plan) -> PlanResult:
    if settings.prevalence is None or settings.parameters is None or (settings.auc is None) == (settings.r2 is None):
        raise InputError(
            f"task=plan needs plan.prevalence, plan.parameters, and one of plan.auc and plan.r2, as in {_EXAMPLE}"
        )
    prevalence = number("plan.prevalence", settings.prevalence, 0, 1, strict=True)
    parameters = count("plan.parameters", settings.parameters, 1, 10**7)
    r2 = _anticipated_r2(settings, prevalence)
    needed = sample_size.rows_needed(prevalence, parameters, r2)
    rows = max(needed)
    events = math.ceil(round(rows * prevalence, 6))
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "plan": asdict(settings),
        "n": rows,
        "events": events,
        "n_criteria": list(needed),
        "criteria": list(needed._fields),
        "r2_cox_snell": r2,
        "finding": (
            f"Collect at least {rows:,} rows, with about {events:,} events ({events / parameters:,.1f} for each "
            f"parameter). That is the largest of Riley's three criteria, at a Cox-Snell R² of {r2:.3g}."
        ),
        "sentences": [
            f"{needed.shrinkage:,} rows keep the expected calibration slope at {sample_size.SHRINKAGE:g} or more.",
            f"{needed.r2_gap:,} rows keep the optimism of Nagelkerke's R² within {sample_size.R2_GAP:g}.",
            f"{needed.overall_risk:,} rows estimate the overall risk to within {sample_size.MARGIN:g}.",
        ],
    }
