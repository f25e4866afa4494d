"""Every stored format, and the one place where the content of an earlier version is lifted to
today's.

It works on plain JSON values. A key that an earlier version lacks needs no step here if its field
has a default.
"""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from logitlab.errors import InputError

MODEL, RESULT, CALIBRATION = "logitlab model", "logitlab result", "logitlab calibration"
COMPARISON, PLAN, STUDY = "logitlab comparison", "logitlab plan", "logitlab study"
VERSION = 3  # of them all

Content = dict[str, Any]
_ENDED_WELL = ("converged", "stopped_early")


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].rstrip(".") + "."


def _finding(severity: str, text: str, general_text: str = "") -> Content:
    """Earlier versions kept only words, of which a headline alone was known to quote no cell."""
    return {
        "code": "earlier_version",
        "severity": severity,
        "values": {},
        "next_steps": [],
        "general_text": general_text,
        "text": text,
    }


def _notes(texts: list[str]) -> list[Content]:
    return [_finding("note", text) for text in texts if text]


def _findings(text: str, headline: str, needs_attention: bool) -> list[Content]:
    first = _finding("caution" if needs_attention else "answer", headline, headline)
    return [first, *_notes([text.removeprefix(headline).strip()])]


def _was_logical(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        sides = _was_logical(node.left), _was_logical(node.right)
        if isinstance(node.op, ast.BitAnd | ast.BitOr):
            return any(sides)
        return isinstance(node.op, ast.Add | ast.Mult) and all(sides)
    if isinstance(node, ast.UnaryOp):
        return _was_logical(node.operand)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).removeprefix("np.")
        return name in ("I", "abs", "minimum", "maximum") and all(map(_was_logical, node.args))
    return isinstance(node, ast.Compare) or ast.unparse(node) in ("True", "False")


def _as_logic(expression: str) -> str:
    """In version 1, + between comparisons was "or", and a leading - was "not". Both are now
    arithmetic."""
    root = ast.parse(expression, mode="eval")
    for node in ast.walk(root):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and _was_logical(node):
            node.op = ast.BitOr()
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and _was_logical(node):
            node.op = ast.Invert()
    return ast.unparse(root)


def encoding_from_1(model: Content, rewrite: Callable[..., str]) -> Content:
    """`rewrite(formula, columns, change)` applies a change to each factor of a formula, which takes
    its parser."""
    formula, state = model["formula"], model["transform_state"]
    if formula is not None:
        formula = rewrite(formula, tuple(column["name"] for column in model["columns"]), _as_logic)
        state = {"items": [[_as_logic(call), learnt] for call, learnt in state["items"]]}
    ranges = zip(model["columns"], model["low"], model["high"])
    flags = [column["name"] for column, low, high in ranges if column["levels"] is None and (low, high) == (0, 1)]
    return {
        "columns": model["columns"],
        "formula": formula,
        "terms": model["terms"],
        "transform_state": state,
        "fill": model["fill"],
        "indicators": [],
        "smooth": False,
        "flag_terms": [place for place, term in enumerate(model["terms"]) if term in flags],
        "spelling": {"flags": flags},
    }


def _model(model: Content, rewrite: Callable[..., str]) -> Content:
    if model["format_version"] == 1:
        model["encoding"] = encoding_from_1(model, rewrite)
        model["headline"] = _first_sentence(model["finding"])
    findings = _findings(model["finding"], model["headline"], model["status"] not in _ENDED_WELL)
    model["predictor"] |= {key: model.get(key) for key in ("level_sds", "df")}
    withheld = model["predictor"].get("withheld", False)
    return model | {"findings": findings, "withheld": withheld, "saved_as": model["format_version"]}


def _result(result: Content) -> Content:
    about = result["evaluation"]
    if result["format_version"] == 1:
        about["kind"] = about["method"] and ("folds" if about["folds"] else "fresh")
        result["headline"] = _first_sentence(result["finding"])
        result["needs_attention"] = result["status"] not in _ENDED_WELL
    about["findings"] = _notes([about["note"]])
    findings = _findings(result["finding"], result["headline"], result["needs_attention"])
    return result | {"findings": findings + _notes(result["data"]["notes"])}


def _calibration(calibration: Content) -> Content:
    return calibration | {"findings": _notes(calibration["data"]["notes"])}


def _study(study: Content) -> Content:
    first = {
        "prior": {"sd": 2.5, "standardize": True},
        "tune_on": "resampled",
        "seeds_follow_spelling": True,
    }
    return {"conventions": first, "tables": []} | study


def _plan(plan: Content) -> Content:
    return plan | {"findings": _findings(plan["finding"], plan["finding"], False) + _notes(plan["sentences"])}


_STEPS: dict[str, Callable[..., Content]] = {
    MODEL: _model,
    RESULT: _result,
    CALIBRATION: _calibration,
    COMPARISON: dict,  # its entries are results, each with its own version
    STUDY: _study,
    PLAN: _plan,
}


def lifted(content: Any, *kinds: str, name: object = "This", **helpers: Any) -> Content:
    """The content of a file of one of these formats, as this release would hold it."""
    if not isinstance(content, dict) or content.get("format") not in kinds:
        raise InputError(f"{name} is not a {kinds[0]} file, or it is damaged.")
    version = content.get("format_version")
    if version not in range(1, VERSION + 1):
        raise InputError(f"{name} has format version {version}; this logitlab reads up to {VERSION}. Upgrade logitlab.")
    if version == VERSION:
        return content
    with refusing_damage(name):
        return _STEPS[content["format"]](deepcopy(content), **helpers) | {"format_version": VERSION}


def read_stored(path: Path, *kinds: str, **helpers: Any) -> Content:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    return lifted(content, *kinds, name=path, **helpers)


@contextmanager
def refusing_damage(name: object) -> Iterator[None]:
    """Around whatever takes a file's content at its word."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} is refused: {error}") from None
    except KeyError as error:
        raise InputError(f"{name} is damaged: it lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError, SyntaxError) as error:
        raise InputError(f"{name} is damaged: {error}.") from None
