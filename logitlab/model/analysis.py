"""What a fitted method says about its own training data, computed only when it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding
from logitlab.errors import InputError
from logitlab.inference.fit import Fit, Predictor
from logitlab.inference.intervals import TermTests
from logitlab.inference.profile import Tracker
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.methods.imputation import Filler
from logitlab.methods.learners import Encoded, Fitted
from logitlab.metrics.scores import row_losses
from logitlab.model.conclusions import Separation, findings_of, separation_of, strategy_findings
from logitlab.model.contrasts import EffectCurve, effect_curves
from logitlab.model.effects import MarginalEffect
from logitlab.model.estimates import Coefficient, Estimates, GroupIntercepts
from logitlab.model.in_use import Additive, Distribution, additive, distributions
from logitlab.model.inferred import Inference, InfluenceSummary, with_fewer_draws
from logitlab.model.scorer import Scorer
from logitlab.model.table import TableRow, table
from logitlab.model.typical import percentiles
from logitlab.separation.overlap import span
from logitlab.store.records import Record, Shared
from logitlab.words.findings import Finding

NO_COEFFICIENTS = "It is not a logistic regression, so it has no coefficients."
_UNUSABLE = ("failed", "unreliable")
_MOST_STEPS = 120
_ROUNDING = 1e-9  # of a sum of terms, beside the largest that those terms were


def forwarded(path: str, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """A property that reads a dotted path from its object."""
    return property(lambda self: convert(attrgetter(path)(self)))


class Convergence(Record):
    """A solver's steps, thinned for drawing."""

    step: Shared[list[int]]
    objective: Shared[Array]
    gradient_norm: Shared[Array]
    coefficient_norm: Shared[Array]
    slopes: Shared[dict[str, Array]]
    validation_log_loss: Shared[Array | None] = None


def _convergence(whole: Fit) -> Convergence | None:
    """For one against the rest, the first class's. The step that the strategy kept is always among them."""
    fit = whole.parts[0] if whole.parts else whole
    path = fit.path
    if not len(path):
        return None
    steps = list(range(len(path)))
    if len(path) > _MOST_STEPS:
        thinned = np.geomspace(1, len(path), _MOST_STEPS).round().astype(int) - 1
        steps = np.union1d(thinned, [fit.details.figures().get("best_iteration", 0)]).tolist()
    thetas, values, gradients = map(np.array, zip(*(path[step] for step in steps)))
    slopes = thetas.reshape(len(steps), fit.problem.classes - 1, -1)[..., 1:]
    held_out = getattr(fit.details, "_validation_log_loss", None)
    return Convergence(
        step=steps,
        objective=values,
        gradient_norm=np.linalg.norm(gradients, axis=1),
        coefficient_norm=np.sqrt((slopes**2).sum(axis=(1, 2))),
        slopes=whole.leading_slopes(thetas),
        validation_log_loss=None if held_out is None else held_out[steps],
    )


class _NoInference:
    method = unshrunk = unshrunk_by = influence = interaction_test = None
    exposure_effects: list[Any] = []
    note = NO_COEFFICIENTS
    coefficients: list[Coefficient] = []
    groups: dict[str, GroupIntercepts] = {}
    term_tests = TermTests([], NO_COEFFICIENTS)


@dataclass(frozen=True, eq=False)
class Analysis:
    """For a method that is not a logistic regression, whatever rests on coefficients is empty."""

    data: Dataset
    entry: Entry
    encoding: Encoding | None  # None for a column of risks
    learnt: Any
    interval_setting: str = "auto"
    track: Tracker = iter
    filler: Filler | None = None
    questions: dict[str, Any] = field(default_factory=dict)  # further arguments of its `Inference`

    status = forwarded("learnt.status")
    strategy = forwarded("entry.name")
    target = forwarded("data.target")
    classes = forwarded("data.classes")
    structure = forwarded("point_scorer.structure")
    interval = forwarded("inference.method")
    interval_note = forwarded("inference.note")  # why there are no intervals
    unshrunk = forwarded("inference.unshrunk")
    unshrunk_by = forwarded("inference.unshrunk_by")
    coefficients = forwarded("inference.coefficients")
    groups = forwarded("inference.groups")
    exposure_effects = forwarded("inference.exposure_effects")
    interaction_test = forwarded("inference.interaction_test")
    term_tests = forwarded("inference.term_tests.rows")
    term_tests_note = forwarded("inference.term_tests.note")

    @property
    def fit(self) -> Fit | None:
        return self.learnt if isinstance(self.learnt, Fit) else None

    @property
    def settings(self) -> dict[str, Any]:
        return self.entry.settings()

    @property
    def notes(self) -> list[str]:
        return [note.text for note in self.data.notes]

    @cached_property
    def strategy_findings(self) -> list[Finding]:
        return strategy_findings(self)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings_of(self)

    @property
    def is_base_rate(self) -> bool:
        return self.entry.name == BASE_RATE

    @property
    def resampled(self) -> bool:
        """Whether the fit saw other rows than the data's, and not merely other weights."""
        return self.entry.correction in ("undersample", "smote")

    @property
    def _same_rows(self) -> bool:
        return self.entry.correction == "none"

    @cached_property
    def point_scorer(self) -> Scorer:
        """Risks alone, which cost nothing to prepare."""
        if self.encoding is None:
            raise InputError(f"{self.entry.label} is a column of risks, so it has no model to score other rows with.")
        data = self.data
        predictor = self.learnt
        if self.fit is not None:
            predictor = with_fewer_draws(self.fit.predictor, self.encoding.layout)
        ranges = np.fmin.reduce(data.values), np.fmax.reduce(data.values)
        return Scorer(
            self.encoding,
            predictor,
            data.classes,
            self.status,
            data.offset_column,
            *ranges,
            self._null_space,
            self.filler,
        )

    @property
    def _null_space(self) -> Array | None:
        """Where aliased terms were left out, a risk along these directions would be an accident of the coding."""
        if self.fit is None or self.is_base_rate:
            return None
        fit = (self.fit.parts or [self.fit])[0]
        if fit.whole is fit.problem:
            return None
        found = span(fit.whole.design.X)
        rounding = _ROUNDING * np.maximum(found.magnitude, 1e-300) @ np.abs(found.null_space)
        return (found.null_space / np.maximum(rounding, 1e-100)).T if found.null_space.size else None

    @cached_property
    def additive(self) -> Additive | None:
        return additive(self.point_scorer, self.data) if self.fit and len(self.classes) == 2 else None

    @property
    def importance(self) -> dict[str, float]:
        return {} if self.additive is None else self.additive.importance(1.0)

    @cached_property
    def distributions(self) -> list[Distribution]:
        return distributions(self.data)

    @cached_property
    def scorer(self) -> Scorer:
        sds = {name: group.sd for name, group in self.groups.items()}
        scorer = replace(self.point_scorer, percentiles=percentiles(self.data), group_sds=sds)
        if self.fit is None:
            return scorer
        return replace(scorer, predictor=self.inference.predictor, withheld=self.inference.risks_withheld)

    @cached_property
    def inference(self) -> Any:
        if self.fit is None or self.encoding is None:
            return _NoInference()
        return Inference(self.data, self.fit, self.encoding, self.interval_setting, self.track, **self.questions)

    @cached_property
    def estimates(self) -> Estimates:
        if self.fit is None:
            raise InputError(f"{self.entry.label} is not a logistic regression, so it has no odds ratios.")
        return self.inference.estimates(self.scorer)

    @cached_property
    def table(self) -> list[TableRow]:
        rows = [] if self.fit is None else table(self.estimates, self.groups)
        return [row for row in rows if row.kind == "intercept"] if self.is_base_rate else rows

    @cached_property
    def separation(self) -> Separation:
        if self.fit is None:
            return Separation()
        return separation_of(self.data, self.fit, self.structure, self.resampled)

    @property
    def _predicts_perfectly(self) -> bool:
        return self.status == "no_finite_mle" and self.separation.kind == "complete"

    @property
    def aliased(self) -> list[str]:
        return [] if self.fit is None else [self.structure.terms[j] for j in self.fit.diagnosis.aliased]

    @cached_property
    def log_likelihood(self) -> float:
        """On the data as given, whatever the correction. With no finite MLE, its supremum."""
        fit, data = self.fit, self.data
        if fit is None:
            return np.nan
        if self._predicts_perfectly and self._same_rows and not fit.parts:
            return 0.0
        at_estimate = fit.predictor if fit.parts else Predictor(fit.predictor.coefficients)
        X = fit.whole.design.X if self._same_rows else self.point_scorer.encoding.table(data.values)
        return -float(data.w @ row_losses(at_estimate.log_odds(X, data.offset), data.one_hot(data.y)))

    @cached_property
    def details(self) -> dict[str, Any]:
        fit = self.fit
        if fit is None:
            return {}
        if fit.parts:
            own = (part.details.figures() | part.shifts for part in fit.parts)
            scalars = ({key: value for key, value in figures.items() if np.isscalar(value)} for figures in own)
            return {"by_class": dict(zip(self.data.classes, scalars))}
        return fit.details.figures() | fit.shifts | fit.details.further_figures(fit)

    @cached_property
    def marginal_effects(self) -> list[MarginalEffect]:
        return [] if self.fit is None or self.is_base_rate else self.inference.marginal_effects(self.scorer)

    @cached_property
    def effect_curves(self) -> list[EffectCurve]:
        """There are none where the risks are those of an arbitrary last step."""
        if self.encoding is None or self.status in (*_UNUSABLE, "no_finite_mle") or self.is_base_rate:
            return []
        return effect_curves(self.data, self.scorer)

    @property
    def influence(self) -> InfluenceSummary | None:
        return self.inference.influence and self.inference.influence.summary()

    @property
    def influence_table(self) -> dict[str, Array] | None:
        return self.inference.influence and self.inference.influence.table()

    @property
    def convergence(self) -> Convergence | None:
        return None if self.fit is None else _convergence(self.fit)


def analyse(
    data: Dataset,
    entry: Entry,
    fitted: Fitted,
    interval: str = "auto",
    track: Tracker = iter,
    exposure: Any = None,
    modifier: str | None = None,
) -> Analysis:
    if exposure and not getattr(fitted, "fit", None):
        raise InputError(f"exposure does not apply to {entry.label}. {NO_COEFFICIENTS}")
    if not isinstance(fitted, Encoded):
        return Analysis(data, entry, None, fitted)
    if fitted.fit is None and interval != "auto":
        raise InputError(f"interval={interval} does not apply to {entry.label}. {NO_COEFFICIENTS}")
    own = data.for_entry(entry.formula, entry.missing)
    if (complete := own.complete()) is not own:  # only another entry's way with gaps had kept these rows
        own = replace(complete, rows_dropped=own.rows_dropped + own.n_rows - complete.n_rows, dropped_rate=None)
    questions = {"completed": fitted.completed, "exposure": exposure, "modifier": modifier}
    analysis = Analysis(own, entry, fitted.encoding, fitted.learnt, interval, track, fitted.filler, questions)
    analysis.inference  # noqa: B018, since it refuses an interval or an exposure that does not apply
    return analysis
