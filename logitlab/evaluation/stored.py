"""Results read back from files, of any released version."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from logitlab.errors import InputError
from logitlab.evaluation.diagnosis import diagnose
from logitlab.evaluation.records import CALIBRATION, COMPARISON, RESULT, VERSION, Performance
from logitlab.evaluation.sentences import about_evaluation
from logitlab.evaluation.verdict import verdict
from logitlab.store.records import as_json

Content = dict[str, Any]


def _result_from_1(result: Content) -> Content:
    about = result["evaluation"]
    kind = about["method"] and ("folds" if about["folds"] else "fresh")
    result["evaluation"] = about | {"kind": kind}
    result["evaluation"]["sentences"] = about_evaluation(cast(Performance, result))
    headline = result["finding"].partition(". ")[0].rstrip(".") + "."
    sound = result["status"] in ("converged", "stopped_early")
    added = {"headline": headline, "needs_attention": not sound, "table": [], "groups": {}}
    return added | {"target": result["data"]["target"], "log_likelihood": None, "aliased": []} | result


def _comparison_from_1(comparison: Content) -> Content:
    """Its verdict is made again, since version 1 called an entry tied whenever the data could not tell."""
    results = [current(result) for result in comparison["results"]]
    return comparison | {"results": results, "verdict": as_json(verdict(results))}


def _calibration_from_1(calibration: Content) -> Content:
    return {**calibration, **diagnose(calibration)}


_FROM_VERSION_1: dict[str, Callable[[Content], Content]] = {
    RESULT: _result_from_1,
    COMPARISON: _comparison_from_1,
    CALIBRATION: _calibration_from_1,
}


def current(content: Mapping[str, Any]) -> Content:
    """The content of a result.json or comparison.json, as this release would hold it."""
    kind, version = content.get("format"), content.get("format_version")
    if kind not in _FROM_VERSION_1:
        raise InputError("This is not a logitlab result, comparison or calibration.")
    if version not in range(1, VERSION + 1):
        raise InputError(f"This {kind} has format version {version}; this logitlab reads up to {VERSION}. Upgrade it.")
    if version == VERSION:
        return dict(content)
    return _FROM_VERSION_1[kind](dict(content)) | {"format_version": VERSION}
