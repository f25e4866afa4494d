"""model.json: plain numbers and names.

Nothing in it is imported or run; its formula passes the usual checks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from inspect import get_annotations
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from logitlab import __version__
from logitlab.data.encoding import Encoding
from logitlab.errors import InputError
from logitlab.inference.predictor import Predictor
from logitlab.model.analysis import Analysis, forwarded
from logitlab.model.conclusions import Separation, conclusion
from logitlab.model.estimates import Coefficient, Estimates, GroupIntercepts, odds_ratios
from logitlab.model.in_use import Additive, Distribution, additive
from logitlab.model.scorer import Scorer, Scoring
from logitlab.model.table import table
from logitlab.model.typical import PERCENTILES
from logitlab.store import files
from logitlab.store.migrations import MODEL, VERSION, read_stored, refusing_damage
from logitlab.store.records import Shared, as_dict, as_json, from_json
from logitlab.words import of_fits
from logitlab.words.findings import Finding, as_text


def _fields(source: Any, kind: type) -> dict[str, Any]:
    """Those that this class adds to its parent's, read from the source by name."""
    return {name: getattr(source, name) for name in get_annotations(kind)}


class _Described(Scoring, kw_only=True):
    """Each of these is read from the `Analysis`."""

    strategy: Shared[str]
    target: Shared[str]
    notes: list[str] = []
    interval: Shared[str | None]
    separation: Shared[Separation]
    coefficients: Shared[list[Coefficient]]
    groups: Shared[dict[str, GroupIntercepts]] = {}
    settings: Shared[dict[str, Any]]
    unshrunk: Shared[Predictor | None] = None
    unshrunk_by: Shared[str | None] = None
    additive: Shared[Additive | None] = None
    distributions: Shared[list[Distribution]] = []


class SavedModel(_Described, kw_only=True):
    """It answers to the same names as an `Analysis`, for all that needs no training rows."""

    logitlab: Shared[str] = __version__
    findings: Shared[list[Finding]]
    encoding: Shared[dict[str, Any]]

    point_scorer = forwarded("scorer")
    table = forwarded("sums", table)

    @classmethod
    def of(cls, analysis: Analysis, findings: list[Finding]) -> SavedModel:
        described = _fields(analysis.scorer, Scoring) | _fields(analysis, _Described)
        return cls(findings=findings, encoding=as_json(analysis.encoding.dump()), **described)

    @classmethod
    def read(cls, path: Path) -> SavedModel:
        content = read_stored(path, MODEL, rewrite=rewritten)
        with refusing_damage(path):
            saved = from_json(content, cls)
            _check(saved)
            saved.additive = saved.additive or additive(saved.scorer, None)
        return saved

    def write(self, path: Path) -> None:
        predictors = {"predictor": asdict(self.predictor), "unshrunk": self.unshrunk and asdict(self.unshrunk)}
        head = {"format": MODEL, "format_version": VERSION} | conclusion(self.findings)
        files.write_json(path, head | as_dict(self) | predictors)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(encoding=Encoding.load(self.encoding), groups=self.groups, **_fields(self, Scoring))

    @cached_property
    def sums(self) -> Estimates:
        return Estimates(self.scorer, self.coefficients, self.unshrunk)


def rewritten(formula: str, columns: tuple[str, ...], change: Callable[[str], str]) -> str:
    """A stored formula with each factor changed.

    Where two terms become the same, I() keeps them apart.
    """
    from logitlab.formula.parsing import stored_terms, written

    terms: list[tuple[str, ...]] = []
    for term in stored_terms(formula, columns):
        first, *others = map(change, term)
        terms.append((f"I({first})" if (first, *others) in terms else first, *others))
    return written(terms, columns)


def _check_array(array: Any, *shape: int) -> None:
    """-1 allows any length."""
    if array is None:
        return
    fits = all(want in (-1, got) for want, got in zip(shape, np.shape(array), strict=True))
    if not (fits and np.isfinite(array).all()):
        raise ValueError("an array has the wrong shape or is not finite")


def _check_predictor(predictor: Predictor, classes: int, terms: int) -> None:
    if classes < 2 or len(predictor.parts) not in (0, classes):
        raise ValueError("its classes do not match its coefficients")
    rows = len(predictor.parts) or classes - 1
    _check_array(predictor.coefficients, rows, terms)
    _check_array(predictor.draws, -1, rows, terms)
    if predictor.spread is not None:
        _check_array(predictor.spread, rows * terms if predictor.level_sds is None else -1, rows * terms)
        _check_array(np.array(predictor.centre, float), terms - 1)
    _check_array(predictor.level_sds, terms)
    _check_array(predictor.df)
    for part in predictor.parts:
        _check_predictor(part, 2, terms)


def _check(saved: SavedModel) -> None:
    """What types cannot say, and the compiled kernels rely on."""
    scorer = saved.scorer
    columns = scorer.encoding.columns
    terms = len(scorer.encoding.terms)
    _check_array([saved.low, saved.high], 2, len(columns))
    _check_array(saved.percentiles, len(PERCENTILES), len(scorer.inputs))
    _check_array(saved.undetermined, -1, terms)
    _check_array(saved.recalibration, 2)
    for share in saved.additive.shares if saved.additive else ():
        _check_array(share.weights, len(np.arange(terms + 1)[share.terms]))
    for predictor in filter(None, [saved.predictor, saved.unshrunk]):
        _check_predictor(predictor, len(saved.classes), terms)
    if saved.filler:
        list(saved.filler.completions(np.full((1, len(columns)), np.nan)))
    fills = {own.column: own.values for own in saved.filler.columns} if saved.filler else {}
    for j, (_, levels) in enumerate(columns):
        typical: Any = [] if saved.percentiles is None else saved.percentiles[:, j]
        codes = {saved.low[j], saved.high[j], *typical, *fills.get(j, [])}
        if levels is not None and codes.difference(range(len(levels))):
            raise ValueError("a category's range is not among its levels")
    if len(saved.coefficients) != len(scorer.class_labels) * scorer.structure.fixed_terms:
        raise ValueError("its table does not match its terms")


def _restated(saved: SavedModel, news: Finding, slope: float, **changes: Any) -> SavedModel:
    """A model without intervals that is made from another, whose log-odds it multiplies by `slope`."""
    earlier = [one for one in saved.findings if one.code != news.code]
    if earlier[-1].code != of_fits.of_original_fit.__name__:
        earlier = [one for one in earlier if one.severity != "detail"]
        general = " ".join(one.general_text for one in earlier)
        earlier = [of_fits.of_original_fit(general, whole=as_text(earlier))]
    new = structs.replace(saved, findings=[news, *earlier], coefficients=[], groups={}, withheld=True, **changes)
    new.interval = new.unshrunk = new.unshrunk_by = None

    structure = saved.scorer.structure
    estimates = new.line[1] * new.predictor.coefficients
    estimates[:, 0] += new.line[0]
    absent: dict[str, Any] = dict.fromkeys(("se", "lower", "upper", "p_value", "or_lower", "or_upper"), math.nan)
    absent |= dict.fromkeys(("unshrunk", "df", "fmi"))
    for row, fitted in zip(saved.coefficients, estimates[:, : structure.fixed_terms].flat):
        estimate = fitted if math.isfinite(row.estimate) else slope * row.estimate
        ratio = math.nan if math.isnan(row.odds_ratio) else odds_ratios(estimate)
        new.coefficients.append(structs.replace(row, estimate=estimate, odds_ratio=ratio, **absent))
    effects = (row[block.terms].tolist() for row in estimates for block in structure.groups)
    for (name, group), own in zip(saved.groups.items(), effects):
        new.groups[name] = GroupIntercepts(abs(slope) * group.sd, math.nan, math.nan, dict(zip(group.levels, own)))
    return new


def recalibrated(saved: SavedModel, intercept: float, slope: float, note: str) -> SavedModel:
    """The line is applied last, so that it holds for an offset, and for risks that are averaged over draws."""
    if len(saved.classes) > 2:
        raise InputError("Only a model of two classes can be recalibrated.")
    if not math.isfinite(intercept + slope):
        raise InputError(f"A recalibration needs a finite intercept and slope, not {intercept} and {slope}.")
    line = float(intercept + slope * saved.line[0]), float(slope * saved.line[1])
    flipped = {} if slope > 0 else {"+inf": "-inf", "-inf": "+inf"}
    diverging = {term: flipped.get(sign, sign) for term, sign in saved.separation.terms.items()}
    return _restated(
        saved,
        of_fits.recalibrated(*line, note),
        slope,
        separation=structs.replace(saved.separation, terms=diverging),
        predictor=replace(saved.predictor, centre=None, spread=None, level_sds=None, df=None),
        recalibration=line,
    )


def frozen(saved: SavedModel) -> SavedModel:
    """Of a model that averages draws.

    With more than two classes, the draws are frozen at their mean.
    """
    if saved.additive:
        fixed = Predictor(saved.additive.coefficients(len(saved.scorer.encoding.terms)))
        return _restated(saved, of_fits.frozen(saved.additive.risk_change), 1, predictor=fixed)
    parts = tuple(Predictor(part.coefficients) for part in saved.predictor.parts)
    return _restated(saved, of_fits.frozen(None), 1, predictor=Predictor(saved.predictor.coefficients, parts=parts))
