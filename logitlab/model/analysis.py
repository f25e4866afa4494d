"""What a fitted method says about its own training data, computed only when it is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import structs

from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.inference import intervals
from logitlab.inference.fit import Fit
from logitlab.inference.predictor import Predictor
from logitlab.inference.profile import Tracker
from logitlab.inference.term_tests import TermTests, term_tests
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.methods.learners import Encoded, Fitted
from logitlab.metrics.scores import row_losses
from logitlab.model import conclusions, contrasts, diagnostics, effects, estimates, in_use
from logitlab.model.scorer import Scorer
from logitlab.model.table import TableRow, table
from logitlab.model.typical import percentiles
from logitlab.words import of_fits, of_intervals
from logitlab.words.findings import Finding

NO_COEFFICIENTS = "It is not a logistic regression, so it has no coefficients."


def forwarded(path: str, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """A property that reads a dotted path from its object."""
    return property(lambda self: convert(attrgetter(path)(self)))


class Analysis:
    """Of any method.

    Unless it is a logistic regression, whatever rests on coefficients is empty.
    """

    fit: Any = None
    is_base_rate = False
    interval: Any = None
    interval_note: Any = NO_COEFFICIENTS  # why there are no intervals
    term_tests_note = NO_COEFFICIENTS
    separation: Any = conclusions.Separation()
    log_likelihood: Any = np.nan
    coefficients: Any = []
    table: Any = []
    aliased: Any = []
    term_tests: Any = []
    marginal_effects: Any = []
    exposure_effects: Any = []
    groups: Any = {}
    details: Any = {}
    importance: Any = {}
    unshrunk_by: Any = None
    convergence: Any = None
    interaction_test: Any = None
    influence: Any = None
    influence_table: Any = None
    additive: Any = None

    strategy = forwarded("entry.name")
    target = forwarded("data.target")
    classes = forwarded("data.classes")
    distributions = forwarded("data", in_use.distributions)

    def __init__(self, data: Dataset, entry: Entry, fitted: Any) -> None:
        self.data = data
        self.entry = entry
        self.fitted = fitted
        self.encoding: Any = getattr(fitted, "encoding", None)  # a column of risks has none
        self.status = fitted.status
        self.settings = entry.settings()
        self.notes = [note.text for note in data.notes]

    @cached_property
    def strategy_findings(self) -> list[Finding]:
        """Only what is particular to the strategy, and not to the data."""
        if self.encoding is None:
            return [of_fits.nothing_fitted(self.entry.label)]
        if self.is_base_rate:
            return [of_fits.base_rate_only()]
        ending = conclusions.on_ending(self) if self.fit else [of_fits.no_coefficients(self.entry.label)]
        return [*ending, *conclusions.on_rebalancing(self)]

    @cached_property
    def findings(self) -> list[Finding]:
        return conclusions.findings_of(self)

    @cached_property
    def point_scorer(self) -> Scorer:
        """Risks alone, which cost nothing to prepare."""
        if self.encoding is None:
            raise InputError(f"{self.entry.label} is a column of risks, so it has no model to score other rows with.")
        return Scorer(
            encoding=self.encoding,
            predictor=estimates.with_fewer_draws(self.fit) if self.fit else self.fitted.learnt,
            classes=self.classes,
            status=self.status,
            offset=self.data.offset_column,
            low=np.fmin.reduce(self.data.values),
            high=np.fmax.reduce(self.data.values),
            undetermined=estimates.null_space(self.fit) if self.fit and not self.is_base_rate else None,
            filler=self.fitted.filler,
            withheld=True,
        )

    @cached_property
    def scorer(self) -> Scorer:
        return structs.replace(self.point_scorer, percentiles=percentiles(self.data), **self._for_limits())

    def _for_limits(self) -> dict[str, Any]:
        """What a scorer needs to give them."""
        return {}

    @property
    def sums(self) -> estimates.Estimates:
        """Of the coefficients, with their limits."""
        raise InputError(f"{self.entry.label} is not a logistic regression, so it has no odds ratios.")

    @cached_property
    def effect_curves(self) -> list[contrasts.EffectCurve]:
        """There are none where the risks are those of an arbitrary last step."""
        if self.encoding is None or self.is_base_rate or self.status in ("failed", "unreliable", "no_finite_mle"):
            return []
        return contrasts.effect_curves(self.data, self.scorer)


class LogisticAnalysis(Analysis):
    """Risks have the limits of the fit itself. All else is of its unshrunk twin, if it has one."""

    fit: Fit
    structure = forwarded("point_scorer.structure")
    interval = forwarded("for_effects", intervals.method_of)
    interval_note = forwarded("why_no_intervals", lambda reason: reason and reason.text)
    why_no_intervals = forwarded("for_effects", intervals.why_none)
    term_tests = forwarded("_tests.rows")
    term_tests_note = forwarded("_tests.note")
    convergence = forwarded("fit", diagnostics.convergence_of)
    influence = forwarded("_influence", lambda rows: rows and rows.summary())
    influence_table = forwarded("_influence", lambda rows: rows and rows.table())

    def __init__(
        self,
        data: Dataset,
        entry: Entry,
        fitted: Any,
        request: intervals.Request,
        exposure: effects.Named | None,
        modifier: str | None,
    ) -> None:
        super().__init__(data, entry, fitted)
        self.fit = fitted.fit
        self.request = request
        self.is_base_rate = entry.name == BASE_RATE
        self.resampled = entry.correction in ("undersample", "smote")  # it saw other rows, and not just other weights
        self._tables = fitted.completed or [data]
        self.standardised = None
        if request.interval != "auto":
            self.for_effects  # noqa: B018, since an interval that does not apply is refused at once
        if exposure is not None:
            self.standardised = effects.Standardised(self.for_effects, self.encoding, self._tables, exposure, modifier)
            self.exposure_effects = self.standardised.effects
            self.interaction_test = self.standardised.interaction_test

    @cached_property
    def for_effects(self) -> Fit:
        return intervals.for_effects(self.fit, self.request)

    @property
    def unshrunk_by(self) -> str | None:
        found = intervals.unshrunk(self.fit)
        return found and found.by

    @cached_property
    def unshrunk(self) -> Predictor | None:
        return estimates.with_spread(self.for_effects) if self.unshrunk_by else None

    def _for_limits(self) -> dict[str, Any]:
        if intervals.is_shrunk(self.fit):  # only its covariance or its draws are read, so nothing is profiled
            interval = "sandwich" if self.request.interval == "sandwich" else "auto"
            fit = intervals.with_intervals(self.fit, replace(self.request, interval=interval))
        else:
            fit = self.for_effects
        predictor = estimates.with_spread(fit)
        draws_mislead = predictor.has_quantiles and not fit.uncertainty.by_quantiles
        withheld = draws_mislead or intervals.why_none(fit) is not None
        return {"predictor": predictor, "withheld": withheld, "groups": self.groups}

    @property
    def described(self) -> str:
        """The intervals and any standardisation, for the methods paragraph."""
        has_limits = not np.isnan(intervals.coefficient_limits(self.for_effects).lower).all()
        text = of_intervals.described(self.interval if has_limits else None, self.unshrunk_by)
        if self.standardised:
            text += " " + of_intervals.standardised(self.standardised.exposure.name, bool(self.interaction_test))
        return text

    @cached_property
    def coefficients(self) -> list[estimates.Coefficient]:
        shrunk = self.fit if self.unshrunk_by else None
        return estimates.coefficient_rows(self.data, self.for_effects, self.point_scorer, shrunk)

    @cached_property
    def groups(self) -> dict[str, estimates.GroupIntercepts]:
        return estimates.groups_of(self.fit, self.point_scorer)

    @cached_property
    def sums(self) -> estimates.Estimates:
        fit = self.for_effects
        scorer = self.scorer
        if fit.status == "no_finite_mle" and estimates.is_determined(fit):  # of what the overlapping rows determine
            scorer = structs.replace(scorer, predictor=estimates.with_full_spread(fit))
        return estimates.Estimates(scorer, self.coefficients, self.unshrunk, fit)

    @cached_property
    def table(self) -> list[TableRow]:
        return [row for row in table(self.sums) if row.kind == "intercept" or not self.is_base_rate]

    @cached_property
    def _tests(self) -> TermTests:
        """A spline's straight line is its column, in the rows or the completed table that gave the fit its design."""
        fit = self.for_effects
        same = (table for table, one in zip(self._tables, fit.completed) if one.problem is fit.problem)
        values = self.encoding.filled(next(same, self.data).values)
        lines = {name: values[:, j] for name, j in self.structure.position.items() if j in self.structure.bent}
        return term_tests(fit, lines if len(values) == fit.problem.rows else {})

    @cached_property
    def marginal_effects(self) -> list[effects.MarginalEffect]:
        fit = self.for_effects
        is_unusable = fit.status in ("failed", "unreliable") or fit.predicts_perfectly
        if is_unusable or self.is_base_rate or len(self.classes) > 2:
            return []
        return effects.marginal_effects(self._tables, self.sums)

    @cached_property
    def _influence(self) -> diagnostics.RowInfluence | None:
        fit = self.fit
        if fit.rebalanced or fit.completed or len(self.classes) > 2 or not estimates.is_determined(fit):
            return None
        return diagnostics.RowInfluence(self.data, fit)

    @cached_property
    def additive(self) -> in_use.Additive | None:
        return in_use.additive(self.point_scorer, self.data)

    @property
    def importance(self) -> dict[str, float]:
        return self.additive.importance() if self.additive else {}

    @cached_property
    def separation(self) -> conclusions.Separation:
        return conclusions.separation_of(self)

    @property
    def aliased(self) -> list[str]:
        return [self.structure.terms[j] for j in self.fit.diagnosis.aliased]

    @cached_property
    def log_likelihood(self) -> float:
        """On the data as given, whatever the correction. With no finite MLE, its supremum."""
        fit = self.fit
        data = self.data
        same_rows = self.entry.correction == "none"
        if same_rows and not fit.parts and fit.predicts_perfectly:
            return 0.0
        at_estimate = fit.predictor if fit.parts else Predictor(fit.predictor.coefficients)
        X = fit.whole.design.X if same_rows else self.encoding.table(data.values)
        losses = row_losses(at_estimate.log_odds(X, data.offset), data.one_hot(data.y))
        return -float(data.w @ losses)

    @cached_property
    def details(self) -> dict[str, Any]:
        fit = self.fit
        if not fit.parts:
            return fit.details.figures() | fit.shifts | fit.details.further_figures(fit)
        by_class = {}
        for label, part in zip(self.classes, fit.parts):
            figures = part.details.figures() | part.shifts
            by_class[label] = {key: value for key, value in figures.items() if np.isscalar(value)}
        return {"by_class": by_class}


def analyse(
    data: Dataset,
    entry: Entry,
    fitted: Fitted,
    interval: str = "auto",
    track: Tracker = iter,
    exposure: Any = None,
    modifier: str | None = None,
) -> Analysis:
    if isinstance(fitted, Encoded):
        data = data.for_entry(entry.formula, entry.missing)
        complete = data.complete()
        if complete is not data:  # only another entry's way with gaps had kept these rows
            dropped = data.rows_dropped + data.n_rows - complete.n_rows
            data = replace(complete, rows_dropped=dropped, dropped_rate=None)
        if fitted.fit:
            units = data.units if data.grouped and not fitted.fit.rebalanced else None
            request = intervals.Request(interval, units, track=track)
            return LogisticAnalysis(data, entry, fitted, request, exposure, modifier)
    if exposure or interval != "auto":
        setting = "exposure" if exposure else f"interval={interval}"
        raise InputError(f"{setting} does not apply to {entry.label}. {NO_COEFFICIENTS}")
    return Analysis(data, entry, fitted)
