"""A model whose log-odds are a straight line in another's."""

import math
from dataclasses import replace
from typing import Any

from logitlab.errors import InputError
from logitlab.model.coefficients import Coefficient, Group, odds_ratios
from logitlab.model.scorer import Scorer
from logitlab.model.storage import Summary
from logitlab.words.numbers import number_text

_UNCERTAINTY = ("se", "lower", "upper", "p_value", "or_lower", "or_upper")


def _coefficient(row: Coefficient, shift: float, slope: float) -> Coefficient:
    estimate = shift + slope * row["estimate"]
    ratio = math.nan if math.isnan(row["odds_ratio"]) else float(odds_ratios(estimate))
    moved: Any = {key: value for key, value in row.items() if key not in ("df", "fmi")}
    return moved | dict.fromkeys(_UNCERTAINTY, math.nan) | {"estimate": estimate, "odds_ratio": ratio}


def _group(group: Group, slope: float) -> Group:
    levels = {level: slope * effect for level, effect in group["levels"].items()}
    return {"sd": abs(slope) * group["sd"], "lower": math.nan, "upper": math.nan, "levels": levels}


def recalibrated(scorer: Scorer, summary: Summary, intercept: float, slope: float, note: str) -> tuple[Scorer, Summary]:
    """The line is applied last, so that it holds for an offset, and for risks that are averaged over draws."""
    if len(scorer.classes) > 2:
        raise InputError("Only a model of two classes can be recalibrated.")
    if not (math.isfinite(intercept) and math.isfinite(slope)):
        raise InputError(f"A recalibration needs a finite intercept and slope, not {intercept} and {slope}.")
    earlier_intercept, earlier_slope = scorer.recalibration or (0.0, 1.0)
    line = float(intercept + slope * earlier_intercept), float(slope * earlier_slope)
    predictor = scorer.predictor
    if scorer.root is not None:
        predictor = replace(predictor, centre=None, spread=None)
    moved = replace(scorer, predictor=predictor, level_sds=None, df=None, recalibration=line, withheld=True)

    headline = (
        f"This model is recalibrated: its log-odds are {number_text(line[0])} plus {number_text(line[1])} times those "
        "of the original fit, and it has no intervals."
    )
    original = summary["finding"].rpartition("Of the original fit: ")[2]
    flipped = {} if slope > 0 else {"+inf": "-inf", "-inf": "+inf"}
    terms = {term: flipped.get(sign, sign) for term, sign in summary["separation"]["terms"].items()}
    changed: Any = summary | {
        "headline": headline,
        "finding": " ".join(filter(None, [headline, note, f"Of the original fit: {original}"])),
        "interval": None,
        "separation": summary["separation"] | {"terms": terms},
        "coefficients": [
            _coefficient(row, 0.0 if at else intercept, slope) for at, row in enumerate(summary["coefficients"])
        ],
        "groups": {name: _group(group, slope) for name, group in summary["groups"].items()},
    }
    return moved, changed
