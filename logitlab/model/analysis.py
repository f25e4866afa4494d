"""What a fit says about its own training data, computed only when it is read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core import influence, intervals, linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding
from logitlab.methods.entry import Entry
from logitlab.metrics.scores import row_losses
from logitlab.model.effects import marginal_effects
from logitlab.model.explanation import explain

MAX_DIAGNOSTIC_TERMS = 500  # above this, no marginal effects, influence or prediction intervals
_TRACE_STEPS, _LISTED_ROWS, _PLOTTED_ROWS = 120, 10, 400


@dataclass(frozen=True, eq=False)
class Analysis:
    data: Dataset
    entry: Entry
    encoding: Encoding
    fit: Fit
    interval: str = "auto"
    track: intervals.Tracker = iter

    @property
    def _same_rows(self) -> bool:
        return self.entry.correction == "none"

    @property
    def names(self) -> list[str]:
        return self.fit.names

    def _row_classes(self, rows: int) -> list[str | None]:
        return [None] if len(self.data.classes) == 2 else list(self.data.classes[-rows:])

    @cached_property
    def _clusters(self) -> Array | None:
        groups = self.fit.problem.groups
        return self.data.units if groups is None and self.data.grouped and self._same_rows else groups

    @cached_property
    def inference(self) -> intervals.Inference:
        return intervals.infer(self.fit, self.interval, self._clusters, track=self.track)

    @property
    def interval_method(self) -> str | None:
        clustered = self.inference.method == "sandwich" and self.data.groups is not None
        return "clustered sandwich" if clustered else self.inference.method

    @cached_property
    def coefficients(self) -> list[dict[str, Any]]:
        estimates, found = self.fit.estimates, self.inference
        columns = {
            "estimate": estimates,
            "se": found.se,
            "lower": found.lower,
            "upper": found.upper,
            "p_value": found.p_value,
        }
        with np.errstate(over="ignore"):
            columns |= {
                "odds_ratio": np.exp(estimates),
                "or_lower": np.exp(found.lower),
                "or_upper": np.exp(found.upper),
            }
        notes = np.full(estimates.shape, "", object)
        if self.fit.status == "no_finite_mle":
            notes[np.isinf(estimates)], notes[np.isnan(estimates)] = "diverges", "undetermined"
        for name, note in self.fit.details.term_notes(self.fit).items():
            notes.flat[self.names.index(name)] = note
        aliased = self.fit.diagnosis.aliased
        if self.fit.whole.rows > len(self.encoding.terms) or np.isnan(estimates[:, aliased]).any():
            notes[:, aliased] = "aliased"
        truth = None if self.data.truth is None else self.data.truth.coefficients
        if truth is not None and truth.shape == estimates.shape:
            columns["truth"] = truth
        return [
            ({} if label is None else {"class": label})
            | {"term": term}
            | {name: float(values[k, j]) for name, values in columns.items()}
            | {"note": notes[k, j]}
            for k, label in enumerate(self._row_classes(len(estimates)))
            for j, term in enumerate(self.encoding.terms)
        ]

    @cached_property
    def separation(self) -> dict[str, Any]:
        diagnoses = [part.diagnosis for part in self.fit.parts or [self.fit]]
        kind = max((one.kind for one in diagnoses), key=["none", "quasi", "complete"].index)
        if kind == "none":
            return {"kind": kind, "terms": {}}
        signs = np.concatenate([one.signs for one in diagnoses]).ravel().tolist()
        words = {1.0: "+inf", -1.0: "-inf"}
        terms = {name: words.get(sign, "undetermined") for name, sign in zip(self.names, signs) if sign}
        if self.fit.parts:
            split = (label for label, one in zip(self.data.classes, diagnoses) if one.kind != "none")
            return {
                "kind": kind,
                "terms": terms,
                "explanation": f"the predictors set {', '.join(split)} apart from the rest",
            }
        separated = diagnoses[0].separated
        assert separated is not None
        if len(separated) != len(self.data.y) or self.entry.correction in ("undersample", "smote"):
            text = f"{separated.sum():,} of the {len(separated):,} resampled rows are predicted perfectly"
            return {"kind": kind, "terms": terms, "explanation": text}
        text = explain(self.data, self.encoding.filled(self.data.values), separated, list(terms))
        return {"kind": kind, "terms": terms, "rows": len(np.unique(self.data.units[separated])), "explanation": text}

    @property
    def aliased(self) -> list[str]:
        return [self.encoding.terms[j] for j in self.fit.diagnosis.aliased]

    @cached_property
    def log_likelihood(self) -> float:
        """On the data as given, whatever the correction. With no finite MLE, its supremum."""
        if (
            self.fit.status == "no_finite_mle"
            and self.separation["kind"] == "complete"
            and self._same_rows
            and not self.fit.parts
        ):
            return 0.0
        predictor = self.fit.predictor
        at_estimate = predictor if predictor.parts else type(predictor)(predictor.coefficients)
        X = self.fit.whole.design.X if self._same_rows else self.encoding.design(self.data.values)
        return -float(
            self.data.w @ row_losses(at_estimate.log_odds(X, self.data.offset), self.data.one_hot(self.data.y))
        )

    @cached_property
    def details(self) -> dict[str, Any]:
        fit = self.fit
        if fit.parts:
            own = (part.details.figures() | part.shifts for part in fit.parts)
            scalars = ({key: value for key, value in figures.items() if np.isscalar(value)} for figures in own)
            return {"by_class": dict(zip(self.data.classes, scalars))}
        return fit.details.figures() | fit.shifts | fit.details.further_figures(fit)

    @cached_property
    def convergence(self) -> dict[str, Any] | None:
        """For one against the rest, the first class's."""
        fit = self.fit.parts[0] if self.fit.parts else self.fit
        if not fit.path:
            return None
        last = len(fit.path) - 1
        steps = (
            np.arange(last + 1)
            if last < _TRACE_STEPS
            else np.unique(np.geomspace(1, last + 1, _TRACE_STEPS).round().astype(int) - 1)
        )
        thetas, values, gradients = zip(*(fit.path[step] for step in steps.tolist()))
        slopes = np.reshape(thetas, (len(steps), fit.problem.classes - 1, -1))[..., 1:]
        trace = {
            "step": steps,
            "objective": np.array(values),
            "gradient_norm": np.array([np.linalg.norm(gradient) for gradient in gradients]),
            "coefficient_norm": np.sqrt((slopes**2).sum(axis=(1, 2))),
            "slopes": self.fit.leading_slopes(np.array(thetas)),
        }
        held_out = getattr(fit.details, "_validation_log_loss", None)
        return trace if held_out is None else trace | {"validation_log_loss": held_out[steps]}

    @property
    def _has_covariance(self) -> bool:
        fit = self.fit
        small = fit.problem.size <= MAX_DIAGNOSTIC_TERMS
        return small and fit.curvature is not None and not fit.no_intervals and fit.status == "converged"

    @cached_property
    def _root(self) -> Array:
        return intervals.sandwich_root(self.fit, self._clusters) if self.interval == "sandwich" else self.fit.root

    @cached_property
    def spread(self) -> Array | None:
        """Lower triangular; spread' spread is the covariance of the coefficients of [1, x - its mean]."""
        if not self._has_covariance:
            return None
        problem = self.fit.problem
        per_unit = self._root.reshape(len(self._root), problem.classes - 1, -1) / np.append(1, problem.design.scale)
        return linear.as_lower(self.fit.spread_out(per_unit, 0.0).reshape(len(self._root), -1))

    @cached_property
    def marginal_effects(self) -> list[dict[str, Any]]:
        if len(self.data.classes) > 2 or len(self.encoding.terms) > MAX_DIAGNOSTIC_TERMS or self.fit.status == "failed":
            return []
        root = self.fit.spread_out(self.fit.problem.design.to_user(self._root), 0.0) if self._has_covariance else None
        return marginal_effects(self.data, self.encoding, self.fit, root)

    @cached_property
    def row_influence(self) -> influence.Influence | None:
        fit = self.fit
        possible = self._has_covariance or (fit.status == "no_finite_mle" and fit.diagnosis.kind == "quasi")
        if not (
            possible and self._same_rows and len(self.data.classes) == 2 and fit.problem.size <= MAX_DIAGNOSTIC_TERMS
        ):
            return None
        return influence.influence(fit, self.data.units)

    def influence_table(self, units: Array | None = None) -> dict[str, Array] | None:
        found = self.row_influence
        if found is None:
            return None
        units = np.arange(len(found.member)) if units is None else units
        pulls = influence.dfbetas(self.fit, found, units)
        table = {"row": self.data.source_rows[found.member[units]], "leverage": found.leverage[units]}
        table["cooks_distance"] = found.cooks_distance[units]
        return table | {f"dfbetas {term}": pulls[:, j] for j, term in enumerate(self.encoding.terms)}

    @cached_property
    def influence_summary(self) -> dict[str, Any] | None:
        """The rows that matter, by number only, and enough others to plot them against."""
        found = self.row_influence
        if found is None:
            return None
        order = np.argsort(-np.nan_to_num(found.cooks_distance, nan=np.inf), kind="stable")
        top, listed = order[:_LISTED_ROWS], []
        for unit, pulls in zip(top, influence.dfbetas(self.fit, found, top)):
            j = int(np.nan_to_num(np.abs(pulls), nan=-1).argmax())
            row = {"row": int(self.data.source_rows[found.member[unit]]), "leverage": found.leverage[unit]}
            listed.append(
                row
                | {"cooks_distance": found.cooks_distance[unit], "term": self.encoding.terms[j], "dfbetas": pulls[j]}
            )
        shown = np.union1d(order[: _PLOTTED_ROWS // 2], order[:: len(order) * 2 // _PLOTTED_ROWS + 1])
        shown = np.union1d(shown, np.argsort(-found.leverage)[:_LISTED_ROWS])
        return {"rows": listed, "leverage": found.leverage[shown], "cooks_distance": found.cooks_distance[shown]}
