"""Results read back from files, of any released version."""

import math
from typing import Any

from msgspec import structs

from logitlab.evaluation.calibration import CalibrationResult, concluded
from logitlab.evaluation.comparison import ComparisonResult
from logitlab.evaluation.performance import conclude
from logitlab.evaluation.results import Result, joined
from logitlab.evaluation.verdict import verdict
from logitlab.metrics.sample_size import PlanResult
from logitlab.model.estimates import Coefficient
from logitlab.model.table import Line, TableRow, table_row
from logitlab.store.migrations import CALIBRATION, COMPARISON, PLAN, RESULT, VERSION, lifted, refusing_damage
from logitlab.store.records import as_json, from_json

_RECORDS: dict[str, Any] = {
    RESULT: Result,
    COMPARISON: ComparisonResult,
    CALIBRATION: CalibrationResult,
    PLAN: PlanResult,
}


def _row_of(row: Coefficient) -> TableRow:
    """Version 1 had no table."""
    line = Line("intercept" if row.term == "Intercept" else "term", row.term, note=row.note)
    return table_row(line, (row.estimate, row.se, row.lower, row.upper, row.p_value, math.nan), row.class_)


def current(stored: Any) -> Any:
    """From a result.json or comparison.json. An earlier version's verdicts are drawn again from its
    figures."""
    content = lifted(stored, *_RECORDS)
    is_old = stored["format_version"] < VERSION
    with refusing_damage(f"This {content['format']}"):
        if is_old and content["format"] == COMPARISON:
            results = [current(result) for result in stored["results"]]
            content |= as_json({"results": results, "verdict": verdict(results)})
        record: Any = from_json(content, _RECORDS[content["format"]])
    if is_old and isinstance(record, Result):
        conclude(record)
        record.table = record.table or list(map(_row_of, record.coefficients))
        return structs.replace(record, findings=joined(record.findings, record.evaluation.findings))
    if is_old and isinstance(record, CalibrationResult):
        return concluded(record, record.findings)
    return record
