"""model.json: plain numbers and names. Nothing in it is imported or run; its formula passes the usual checks."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from logitlab import __version__, files
from logitlab.core.compiled import Array
from logitlab.core.predictor import Predictor
from logitlab.data.encoding import Encoding
from logitlab.data.migration import from_version_1
from logitlab.errors import InputError
from logitlab.model.coefficients import Coefficient, Group
from logitlab.model.explanation import Separation
from logitlab.model.scorer import Scorer
from logitlab.model.typical import PERCENTILES

FORMAT, VERSION = "logitlab model", 2
_WORDS = ("class", "term", "note")  # a coefficient's other keys hold numbers


class Outcome(TypedDict):
    """What both model.json and result.json say of a fit."""

    strategy: str
    target: str
    headline: str
    finding: str
    interval: str | None
    separation: Separation
    coefficients: list[Coefficient]
    groups: dict[str, Group]
    settings: dict[str, Any]


class Summary(Outcome):
    notes: list[str]


def _dump_predictor(predictor: Predictor) -> dict[str, Any]:
    arrays = {key: getattr(predictor, key) for key in ("coefficients", "draws", "centre", "spread")}
    return arrays | {"parts": [_dump_predictor(part) for part in predictor.parts]}


def save(path: Path, scorer: Scorer, summary: Summary) -> None:
    head = {"format": FORMAT, "format_version": VERSION, "logitlab": __version__, "status": scorer.status}
    scoring = {
        "classes": scorer.classes,
        "encoding": scorer.encoding.dump(),
        "offset": scorer.offset_column,
        "low": scorer.low,
        "high": scorer.high,
        "percentiles": scorer.percentiles,
        "predictor": _dump_predictor(scorer.predictor) | {"withheld": scorer.withheld},
        "level_sds": scorer.level_sds,
        "df": scorer.df,
        "recalibration": scorer.recalibration,
    }
    files.write_json(path, {**head, **summary, **scoring})


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    absent = dict.fromkeys(["percentiles", "level_sds", "df", "recalibration"])
    first, stop, _ = saved["finding"].partition(". ")
    words = {"headline": first + stop.strip(), "notes": [], "groups": {}}
    predictor = saved["predictor"] | {"withheld": False}
    return saved | absent | words | {"encoding": from_version_1(saved), "predictor": predictor}


def _array(value: Any, *shape: int) -> Array:
    """A finite array of this shape; -1 allows any length."""
    array = np.array(value, np.float64)
    fits = array.ndim == len(shape) and all(want in (-1, got) for want, got in zip(shape, array.shape))
    if not (fits and np.isfinite(array).all()):
        raise ValueError("an array has the wrong shape or is not finite")
    return array


def _optional(value: Any, *shape: int) -> Array | None:
    return None if value is None else _array(value, *shape)


def _predictor(saved: dict[str, Any], classes: int, terms: int, by_level: bool = False) -> Predictor:
    parts = tuple(_predictor(part | {"parts": []}, 2, terms) for part in saved["parts"])
    if classes < 2 or len(parts) not in (0, classes):
        raise ValueError("its classes do not match its coefficients")
    rows = len(parts) or classes - 1
    spread = _optional(saved["spread"], -1 if by_level else rows * terms, rows * terms)
    centre = None if spread is None else _array(saved["centre"], terms - 1)
    draws = _optional(saved["draws"], -1, rows, terms)
    return Predictor(_array(saved["coefficients"], rows, terms), draws, centre, spread, parts)


def _scorer(saved: dict[str, Any], groups: dict[str, Group]) -> Scorer:
    encoding = Encoding.load(saved["encoding"])
    columns, terms = len(encoding.columns), len(encoding.terms)
    low, high = (_array(saved[end], columns) for end in ("low", "high"))
    offset = None if saved["offset"] is None else str(saved["offset"])
    percentiles = _optional(saved["percentiles"], len(PERCENTILES), columns + (offset is not None))
    for j, (_, levels) in enumerate(encoding.columns):
        codes = [low[j], high[j], *([] if percentiles is None else percentiles[:, j])]
        if levels is not None and not all(code == int(code) and 0 <= code < len(levels) for code in codes):
            raise ValueError("a category's range is not among its levels")
    level_sds, line = _optional(saved["level_sds"], terms), _optional(saved["recalibration"], 2)
    return Scorer(
        encoding,
        _predictor(saved["predictor"], len(saved["classes"]), terms, level_sds is not None),
        tuple(map(str, saved["classes"])),
        str(saved["status"]),
        offset,
        low,
        high,
        percentiles,
        level_sds,
        df=None if saved["df"] is None else float(_array(saved["df"])),
        group_sds={name: group["sd"] for name, group in groups.items()},
        recalibration=None if line is None else (float(line[0]), float(line[1])),
        withheld=bool(saved["predictor"]["withheld"]),
    )


def _group(saved: dict[str, Any]) -> Group:
    sd, lower, upper = (files.real(saved[key]) for key in ("sd", "lower", "upper"))
    levels = {level: files.real(effect) for level, effect in saved["levels"].items()}
    return {"sd": sd, "lower": lower, "upper": upper, "levels": levels}


def _coefficient(saved: dict[str, Any]) -> Coefficient:
    if lacking := Coefficient.__required_keys__ - saved.keys():
        raise KeyError(min(lacking))
    row: Any = {key: str(value) if key in _WORDS else files.real(value) for key, value in saved.items()}
    return row


def _summary(saved: dict[str, Any]) -> Summary:
    return {
        "strategy": str(saved["strategy"]),
        "target": str(saved["target"]),
        "headline": str(saved["headline"]),
        "finding": str(saved["finding"]),
        "notes": list(map(str, saved["notes"])),
        "interval": saved["interval"],
        "separation": saved["separation"] | {"terms": dict(saved["separation"]["terms"])},
        "coefficients": list(map(_coefficient, saved["coefficients"])),
        "groups": {name: _group(group) for name, group in saved["groups"].items()},
        "settings": dict(saved["settings"]),
    }


def load(path: Path) -> tuple[Scorer, Summary]:
    saved = files.read_json(path, FORMAT, VERSION)
    try:
        if saved["format_version"] == 1:
            saved = _from_version_1(saved)
        summary = _summary(saved)
        scorer = _scorer(saved, summary["groups"])
        if len(summary["coefficients"]) != len(scorer.predictor.coefficients) * scorer.structure.fixed_terms:
            raise ValueError("its table does not match its terms")
    except InputError as error:
        raise InputError(f"{path} is refused: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    return scorer, summary
