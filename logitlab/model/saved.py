"""model.json: plain numbers and names. Nothing in it is imported or run; its formula passes the usual checks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from logitlab import __version__
from logitlab.arrays.compiled import Array
from logitlab.data.encoding import Encoding
from logitlab.errors import InputError
from logitlab.inference.fit import Predictor
from logitlab.methods.imputation import Filler
from logitlab.model.analysis import Analysis, forwarded
from logitlab.model.conclusions import Separation, conclusion
from logitlab.model.estimates import Coefficient, Estimates, GroupIntercepts, odds_ratios
from logitlab.model.in_use import Additive, Distribution, additive
from logitlab.model.scorer import Scorer
from logitlab.model.table import TableRow, table
from logitlab.model.typical import PERCENTILES
from logitlab.store import files
from logitlab.store.migrations import MODEL, VERSION, read_stored, refusing_damage
from logitlab.store.records import Record, Shared, as_dict, as_json, from_json
from logitlab.words import of_fits
from logitlab.words.findings import Finding, as_text


class _Described(Record, kw_only=True):
    """Each of these is read from the `Analysis`, by its name."""

    status: Shared[str]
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


class SavedModel(_Described, kw_only=True, dict=True, eq=False):
    """It answers to the same names as an `Analysis`, for all that needs no training rows."""

    format: Shared[str] = MODEL
    format_version: Shared[int] = VERSION
    logitlab: Shared[str] = __version__
    saved_as: Shared[int] = VERSION
    findings: Shared[list[Finding]]
    classes: Shared[tuple[str, ...]]
    encoding: Shared[dict[str, Any]]
    offset: Shared[str | None]
    low: Shared[Array]
    high: Shared[Array]
    percentiles: Shared[Array | None] = None
    undetermined: Shared[Array | None] = None
    filler: Shared[Filler | None] = None
    predictor: Shared[Predictor]
    withheld: Shared[bool]
    recalibration: Shared[tuple[float, float] | None] = None

    point_scorer = forwarded("scorer")

    @classmethod
    def of(cls, analysis: Analysis, findings: list[Finding]) -> SavedModel:
        scorer = analysis.scorer
        return cls(
            findings=findings,
            encoding=as_json(scorer.encoding.dump()),
            offset=scorer.offset_column,
            **{name: getattr(analysis, name) for name in _Described.__struct_fields__},
            **{name: getattr(scorer, name) for name in _SCORING},
        )

    @classmethod
    def read(cls, path: Path) -> SavedModel:
        content = read_stored(path, MODEL, rewrite=rewritten)
        with refusing_damage(path):
            saved = from_json(content, cls)
            _check(saved)
            if saved.additive is None and len(saved.classes) == 2:
                saved.additive = additive(saved.scorer, None)
        return saved

    def write(self, path: Path) -> None:
        predictors = {"predictor": asdict(self.predictor), "unshrunk": self.unshrunk and asdict(self.unshrunk)}
        head = {"format": MODEL, "format_version": VERSION} | conclusion(self.findings)
        files.write_json(path, head | as_dict(self) | predictors)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(
            encoding=Encoding.load(self.encoding),
            status=self.status,
            offset_column=self.offset,
            group_sds={name: group.sd for name, group in self.groups.items()},
            **{name: getattr(self, name) for name in _SCORING},
        )

    @cached_property
    def estimates(self) -> Estimates:
        return Estimates(self.scorer, self.coefficients, self.unshrunk)

    @cached_property
    def table(self) -> list[TableRow]:
        return table(self.estimates, self.groups)


_SCORING = {field.name for field in fields(Scorer)} & set(SavedModel.__struct_fields__) - {"encoding", "status"}


def rewritten(formula: str, columns: tuple[str, ...], change: Callable[[str], str]) -> str:
    """A stored formula with each factor changed. Where two terms become the same, I() keeps them apart."""
    from logitlab.formula.parsing import stored_terms, written

    terms: list[tuple[str, ...]] = []
    for term in stored_terms(formula, columns):
        first, *others = map(change, term)
        terms.append((f"I({first})" if (first, *others) in terms else first, *others))
    return written(terms, columns)


def _check_array(array: Array | float | None, *shape: int) -> None:
    """-1 allows any length."""
    if array is None:
        return
    fits = np.ndim(array) == len(shape) and all(want in (-1, got) for want, got in zip(shape, np.shape(array)))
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
    columns, terms = scorer.encoding.columns, len(scorer.encoding.terms)
    _check_array(saved.low, len(columns))
    _check_array(saved.high, len(columns))
    _check_array(saved.percentiles, len(PERCENTILES), len(scorer.inputs))
    _check_array(saved.undetermined, -1, terms)
    for share in saved.additive.shares if saved.additive else ():
        _check_array(share.weights, len(np.arange(terms + 1)[share.terms]))
    _check_array(np.array(saved.recalibration or (0, 1)), 2)
    for predictor in filter(None, [saved.predictor, saved.unshrunk]):
        _check_predictor(predictor, len(saved.classes), terms)
    fills = saved.filler.columns if saved.filler else []
    if saved.filler:
        list(saved.filler.completions(np.full((1, len(columns)), np.nan)))
    for j, (_, levels) in enumerate(columns):
        codes = [saved.low[j], saved.high[j], *([] if saved.percentiles is None else saved.percentiles[:, j])]
        codes += [code for own in fills if own.column == j for code in own.values]
        if levels is not None and not all(code == int(code) and 0 <= code < len(levels) for code in codes):
            raise ValueError("a category's range is not among its levels")
    if len(saved.coefficients) != len(saved.predictor.coefficients) * scorer.structure.fixed_terms:
        raise ValueError("its table does not match its terms")


def _restated(saved: SavedModel, news: list[Finding], estimates: list[float], **changes: Any) -> SavedModel:
    """A model that is made from another, and has no intervals."""
    earlier = [one for one in saved.findings if one.code not in {new.code for new in news}]
    is_original = earlier[-1].code != of_fits.of_original_fit.__name__
    if is_original:
        earlier = [one for one in earlier if one.severity != "detail"]
        general = " ".join(one.general_text for one in earlier)
        earlier = [of_fits.of_original_fit(general, whole=as_text(earlier))]
    absent = dict.fromkeys(("se", "lower", "upper", "p_value", "or_lower", "or_upper"), math.nan)
    rows = []
    for row, estimate in zip(saved.coefficients, estimates):
        ratio = math.nan if math.isnan(row.odds_ratio) else float(odds_ratios(estimate))
        rows.append(
            structs.replace(row, estimate=estimate, odds_ratio=ratio, unshrunk=None, df=None, fmi=None, **absent)
        )
    changes |= dict.fromkeys(("interval", "unshrunk", "unshrunk_by"))
    return structs.replace(saved, findings=news + earlier, coefficients=rows, withheld=True, **changes)


def recalibrated(saved: SavedModel, intercept: float, slope: float, note: str) -> SavedModel:
    """The line is applied last, so that it holds for an offset, and for risks that are averaged over draws."""
    if len(saved.classes) > 2:
        raise InputError("Only a model of two classes can be recalibrated.")
    if not (math.isfinite(intercept) and math.isfinite(slope)):
        raise InputError(f"A recalibration needs a finite intercept and slope, not {intercept} and {slope}.")
    earlier_intercept, earlier_slope = saved.recalibration or (0.0, 1.0)
    line = float(intercept + slope * earlier_intercept), float(slope * earlier_slope)
    estimates = [slope * row.estimate for row in saved.coefficients]
    estimates[0] += intercept
    groups = {}
    for name, group in saved.groups.items():
        levels = {level: slope * effect for level, effect in group.levels.items()}
        groups[name] = GroupIntercepts(sd=abs(slope) * group.sd, lower=math.nan, upper=math.nan, levels=levels)
    flipped = {} if slope > 0 else {"+inf": "-inf", "-inf": "+inf"}
    diverging = {term: flipped.get(sign, sign) for term, sign in saved.separation.terms.items()}
    return _restated(
        saved,
        [of_fits.recalibrated(*line, note)],
        estimates,
        separation=structs.replace(saved.separation, terms=diverging),
        groups=groups,
        predictor=replace(saved.predictor, centre=None, spread=None, level_sds=None, df=None),
        recalibration=line,
    )


def frozen(saved: SavedModel) -> SavedModel:
    """Of a model that averages draws. With more than two classes, the draws are frozen at their mean."""
    structure, predictor = saved.scorer.structure, saved.predictor
    fixed = Predictor(predictor.coefficients, parts=tuple(Predictor(part.coefficients) for part in predictor.parts))
    if saved.additive is not None:
        fixed = Predictor(saved.additive.coefficients(len(structure.terms)))
    intercept, slope = saved.recalibration or (0.0, 1.0)
    estimates = slope * fixed.coefficients
    estimates[:, 0] += intercept
    effects = (row[block.terms].tolist() for row in estimates for block in structure.groups)
    groups = {
        name: GroupIntercepts(sd=group.sd, lower=group.lower, upper=group.upper, levels=dict(zip(group.levels, own)))
        for (name, group), own in zip(saved.groups.items(), effects)
    }
    news = [of_fits.frozen(saved.additive.risk_change if saved.additive else None)]
    return _restated(
        saved, news, estimates[:, : structure.fixed_terms].ravel().tolist(), predictor=fixed, groups=groups
    )
