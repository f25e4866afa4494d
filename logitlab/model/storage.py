"""model.json: plain numbers and names. Nothing in it is run, except a formula that passes the usual checks."""

from pathlib import Path
from typing import Any

import numpy as np

from logitlab import __version__, files
from logitlab.core.compiled import Array
from logitlab.core.predictor import Predictor
from logitlab.data.dataset import MAX_CELLS, Column
from logitlab.data.encoding import Encoding, most_terms
from logitlab.errors import InputError
from logitlab.model.scorer import Scorer

FORMAT, VERSION = "logitlab model", 1
SUMMARY_KEYS = ("strategy", "target", "finding", "interval", "separation", "coefficients", "settings")


def _dump_predictor(predictor: Predictor) -> dict[str, Any]:
    arrays = {key: getattr(predictor, key) for key in ("coefficients", "draws", "centre", "spread")}
    return arrays | {"parts": [_dump_predictor(part) for part in predictor.parts]}


def _dump_state(value: Any) -> Any:
    """formulaic's state holds arrays and integer keys, which plain JSON would turn into something else."""
    if isinstance(value, dict):
        return {"items": [[key, _dump_state(item)] for key, item in value.items()]}
    return {"array": value} if isinstance(value, np.ndarray) else value


def _load_state(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return (
        np.array(value["array"], np.float64)
        if "array" in value
        else {key: _load_state(item) for key, item in value["items"]}
    )


def save(path: Path, scorer: Scorer, summary: dict[str, Any]) -> None:
    encoding = scorer.encoding
    content = {"format": FORMAT, "format_version": VERSION, "logitlab": __version__, "status": scorer.status}
    content |= {key: summary[key] for key in SUMMARY_KEYS}
    content |= {
        "classes": scorer.classes,
        "columns": [column._asdict() for column in encoding.columns],
        "formula": encoding.formula,
        "terms": encoding.terms,
        "transform_state": _dump_state(encoding.state),
        "fill": encoding.fill,
        "offset": scorer.offset_column,
        "low": scorer.low,
        "high": scorer.high,
        "predictor": _dump_predictor(scorer.predictor),
    }
    files.write_json(path, content)


def _array(value: Any, *shape: int) -> Array:
    """A finite array of this shape; -1 allows any length."""
    array = np.array(value, np.float64)
    fits = array.ndim == len(shape) and all(want in (-1, got) for want, got in zip(shape, array.shape))
    if not (fits and np.isfinite(array).all()):
        raise ValueError("an array has the wrong shape or is not finite")
    return array


def _load_predictor(saved: dict[str, Any], classes: int, terms: int) -> Predictor:
    parts = tuple(_load_predictor(part | {"parts": []}, 2, terms) for part in saved["parts"])
    if len(parts) not in (0, classes):
        raise ValueError("there is not one part for each class")
    rows = len(parts) or classes - 1
    shapes = {"draws": (-1, rows, terms), "centre": (terms - 1,), "spread": (rows * terms, rows * terms)}
    optional = {key: None if saved[key] is None else _array(saved[key], *shape) for key, shape in shapes.items()}
    return Predictor(_array(saved["coefficients"], rows, terms), parts=parts, **optional)


def load(path: Path) -> tuple[Scorer, dict[str, Any]]:
    saved = files.read_json(path, FORMAT, VERSION)
    try:
        columns = tuple(
            Column(str(column["name"]), None if column["levels"] is None else tuple(map(str, column["levels"])))
            for column in saved["columns"]
        )
        fill = None if saved["fill"] is None else _array(saved["fill"], len(columns))
        encoding = Encoding(
            columns, saved["formula"], tuple(saved["terms"]), _load_state(saved["transform_state"]), fill
        )
        low, high = (_array(saved[end], len(columns)) for end in ("low", "high"))
        if most_terms(columns, encoding.formula) > MAX_CELLS // 1000 or encoding.design(high[None]).shape[1] + 1 != len(
            encoding.terms
        ):
            raise ValueError("its columns do not give its terms")
        predictor = _load_predictor(saved["predictor"], len(saved["classes"]), len(encoding.terms))
        scorer = Scorer(encoding, predictor, tuple(saved["classes"]), str(saved["status"]), saved["offset"], low, high)
        summary = {key: saved[key] for key in SUMMARY_KEYS}
        summary["coefficients"] = [
            {key: value if key in ("class", "term", "note") else files.real(value) for key, value in row.items()}
            for row in summary["coefficients"]
        ]
    except InputError as error:
        raise InputError(f"{path} is refused: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {'it lacks ' * isinstance(error, KeyError)}{error}.") from None
    return scorer, summary
