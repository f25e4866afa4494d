"""Which entry to use for risks, how sure that is, and why, from paired differences in held-out log loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.evaluation.heldout import LEAST_LOSS, relative
from logitlab.evaluation.results import Result
from logitlab.methods.entry import BASE_RATE
from logitlab.metrics.assessment import is_nearly_constant, level_fault, slope_fault
from logitlab.metrics.scores import Fault, Figure
from logitlab.model.conclusions import LARGE_SHARE
from logitlab.store.records import Real, Record, Shared
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

Standing = Literal["best", "worse", "tied", "undecided", "not trusted"]
Certainty = Literal["clear", "tied", "undecided", "caution", "none"]

_ALPHA = 0.04  # one-sided; either of two equal entries may lead, so one is named a winner twice as often
_NEGLIGIBLE = 0.005  # of the log loss: a gap shown to be smaller is a tie, however steady it is
_MATERIAL_AUC = 0.02
_MATERIAL_LEVEL = 1.1  # of observed to expected events; a smaller miss is no reason to choose another entry
_BOUNDLESS = 20.0  # a limit this far out in the logarithm is no limit
# Shares that chance alone gives a sound method: of resamples that are separated or fail, of fits that fail their
# diagnostics, and of events at a near-zero risk.
_ODD_RESAMPLES, _ODD_DIAGNOSTICS, _ODD_EVENTS = 0.05, 0.2, 0.01
_OF_THE_BEST = ("known_groups", "new_groups", "no_subgroup_fails")  # findings that a verdict repeats
# Entries that the data cannot separate are preferred in this order, which is that of their risks on real tables.
_PREFERENCE = (
    ("adaptive",),
    ("map", "laplace", "posterior"),
    ("tuned", "elastic_net"),
    ("early_stopping",),
    ("flac", "flic"),
    ("firth",),
    ("mle", "capped"),
)


class Difference(Record, kw_only=True):
    """An entry's held-out log loss, less that of the verdict's `reference`."""

    title: Shared[str]
    standing: Shared[Standing]
    reasons: Shared[list[str]]
    base_rate: Shared[bool]
    log_loss: Shared[Real]
    mean: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    worse: Shared[bool]


class Verdict(Record, kw_only=True):
    findings: Shared[list[Finding]]  # the advice comes first
    sentences: list[str] = []  # their texts
    best: Shared[str | None] = None  # None only if no entry, not even a base rate, can be recommended
    reference: Shared[str | None] = None  # what the differences are from: the best or, without one, the least bad
    certainty: Shared[Certainty] = "none"
    command: Shared[str | None] = None
    differences: Shared[list[Difference]] = []
    caption: Shared[str] = ""  # of the differences

    def __post_init__(self) -> None:
        self.sentences = _texts(self.findings)


def _texts(findings: Sequence[Finding]) -> list[str]:
    return [one.text for one in findings]


def _kinds(flaws: Sequence[Finding]) -> set[tuple[str, str | None]]:
    """What is wrong and in which direction, without its size."""
    return {(flaw.code, flaw.values.get("fault")) for flaw in flaws}


@dataclass(frozen=True, eq=False)
class _Contender:
    result: Result

    @property
    def title(self) -> str:
        return self.result.title

    @property
    def is_base_rate(self) -> bool:
        return self.result.strategy == BASE_RATE

    @property
    def is_corrected(self) -> bool:
        return self.result.correction != "none"

    @cached_property
    def losses(self) -> Array:
        return np.array(self.result.evaluation.fold_log_loss or [math.inf])

    @cached_property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def auc(self) -> Figure:
        return self.result.figure("auc")

    @property
    def shows_signal(self) -> bool:
        return not self.is_base_rate and self.auc.lower > 0.5

    @cached_property
    def distrust(self) -> list[Finding]:
        """What rules an entry out, whatever it scored."""
        if self.is_base_rate:  # a failed fit is scored as the base rate anyway
            return []
        about, reasons = self.result.evaluation, []
        rarely = _ODD_RESAMPLES if about.kind == "bootstrap" else 0.0
        for status, count, tolerated in (
            ("no_finite_mle", about.n_no_finite_mle, rarely),
            ("failed", about.n_failed, rarely),
            ("unreliable", about.n_unreliable, _ODD_DIAGNOSTICS),
        ):
            if count > tolerated * about.n_fits:
                reasons.append(words.troubled(status, count, about.n_fits, about.kind))
            elif self.result.status == status:
                reasons.append(words.troubled(status, 1, 1, about.kind))
        return reasons

    @cached_property
    def level_fault(self) -> Fault | None:
        """With several classes, the first that any has."""
        labels = [None] if self.result.event is not None else [curve.label for curve in self.result.reliability]
        return next(filter(None, (level_fault(self.result, label, _MATERIAL_LEVEL) for label in labels)), None)

    @cached_property
    def miscalibration(self) -> list[Finding]:
        if not self.result.metrics:
            return []
        flaws, curve = [], self.result.reliability[0]
        if self.level_fault:
            flaws.append(words.misses_level(self.level_fault, self.result.figure("observed_expected").value))
        slope = slope_fault(self.result)
        if slope == "too_timid" or (slope and not is_nearly_constant(curve)):
            flaws.append(words.misses_slope(slope))
        near_zero = self.result.metrics["events_near_zero"]
        if near_zero >= 1 and near_zero > _ODD_EVENTS * curve.events:
            flaws.append(words.events_near_zero(near_zero))
        return flaws

    def flaws_beside(self, best: "_Contender") -> list[Finding]:
        flaws = [*self.distrust, *self.miscalibration]
        if self.result.metrics and math.isinf(self.loss):
            flaws.append(words.certain_and_wrong())
        auc, rival = self.auc, best.auc.value
        if not self.is_base_rate and auc.upper < rival and auc.value < rival - _MATERIAL_AUC:
            flaws.append(words.ranks_worse(auc.value, rival))
        return flaws

    @property
    def preference(self) -> int | None:
        """An outside method or a prior set by hand has no place in the order."""
        if self.is_corrected:
            return len(_PREFERENCE)
        sd = self.result.settings.get("prior.sd")
        if isinstance(sd, int | float):
            return None
        name = "tuned" if sd == "auto" else self.result.strategy
        return next((place for place, names in enumerate(_PREFERENCE) if name in names), None)


class _Gap(NamedTuple):
    """How much higher one loss is than another. Its error is that of the log of their ratio, since a few disastrous
    predictions would give the plain difference an error as large as itself."""

    mean: float
    reference: float  # the other loss
    se: float = 0.0
    df: float = 1.0

    @classmethod
    def between(cls, one: _Contender, other: _Contender) -> "_Gap":
        """Entries of one comparison have the error from each row's own losses. Separate runs have only their folds'
        means, whose error is widened for the overlap of the training sets (Nadeau and Bengio 2003)."""
        about = one.result.evaluation
        mean, reference = one.loss - other.loss, max(other.loss, LEAST_LOSS)
        if one is other or math.isinf(one.loss):
            return cls(mean, reference)
        if paired := about.paired_errors.get(other.result.evaluation.losses_id):
            return cls(mean, reference, *paired)
        gaps = relative(one.losses, one.loss) - relative(other.losses, other.loss)
        if len(gaps) < 2:
            return cls(mean, reference, math.inf)
        overlap = 1 / (about.folds - 1) if about.folds else 0
        return cls(mean, reference, math.sqrt(gaps.var(ddof=1) * (1 / len(gaps) + overlap)), len(gaps) - 1)

    def limits(self, alpha: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        half = float(stdtrit(self.df, 1 - alpha)) * self.se
        if not half < _BOUNDLESS:
            return -self.reference, math.inf
        if not half:
            return self.mean, self.mean
        own = self.reference + self.mean
        return self.mean + own * math.expm1(-half), self.mean + own * math.expm1(half)


def _is_close(one: _Contender, leader: _Contender) -> bool:
    gap = _Gap.between(one, leader)
    return gap.mean <= gap.se * leader.loss or gap.limits(_ALPHA)[1] <= _NEGLIGIBLE * leader.loss


def _preferred(ranked: Sequence[_Contender]) -> _Contender:
    """Of those tied with the leader or within a standard error: one with no calibration fault, then by preference."""
    close = [one for one in ranked if _is_close(one, ranked[0])]
    close = [one for one in close if not one.miscalibration] or close
    if close[0].preference is None:
        return close[0]
    return min((one for one in close if one.preference is not None), key=lambda one: (one.preference, one.loss))


@dataclass(frozen=True, eq=False)
class _Judgement:
    ranked: Sequence[_Contender]  # by held-out loss; the first is finite

    @cached_property
    def base_rate(self) -> _Contender | None:
        return next((one for one in self.ranked if one.is_base_rate and math.isfinite(one.loss)), None)

    @cached_property
    def base_loss(self) -> float:
        """The base rate's own score or, among runs that lack one, the loss of knowing each class's share."""
        if self.base_rate:
            return self.base_rate.loss
        shares = [curve.rate for curve in self.ranked[0].result.reliability]
        if len(shares) == 1:
            shares.append(1 - shares[0])
        return -sum(share * math.log(share) for share in shares if share > 0)

    @cached_property
    def models(self) -> list[_Contender]:
        return [one for one in self.ranked if not one.is_base_rate and one.result.metrics]

    @cached_property
    def useful(self) -> list[_Contender]:
        """The entries that may be recommended: those that did as well as the base rate, and are trusted if any such
        is. Failing those, the trusted ones that are not shown to be worse than it."""
        no_worse = [one for one in self.models if one.loss <= self.base_loss]
        if no_worse or self.base_rate is None:
            return [one for one in no_worse if not one.distrust] or no_worse
        trusted = (one for one in self.models if not one.distrust)
        return [one for one in trusted if not self._difference(one, self.base_rate, _ALPHA).worse]

    @cached_property
    def best(self) -> _Contender:
        return _preferred(self.useful) if self.useful else self.base_rate or self.ranked[0]

    def _difference(self, one: _Contender, best: _Contender, alpha: float) -> Difference:
        gap = _Gap.between(one, best)
        lower, upper = gap.limits(alpha)
        margin = _NEGLIGIBLE * best.loss
        if (one.is_base_rate or best.is_base_rate) and any(model.shows_signal for model in self.models):
            margin = 0.0  # however weak a clear signal is, having none is not as good
        standing: Standing = "undecided"
        if one is best:
            standing = "best"
        elif one.distrust:
            standing = "not trusted"
        elif lower > 0 and gap.mean > margin:
            standing = "worse"
        elif -margin <= lower and upper <= margin:
            standing = "tied"
        return Difference(
            title=one.title,
            standing=standing,
            reasons=_texts(one.flaws_beside(best)),
            base_rate=one.is_base_rate,
            log_loss=one.loss,
            mean=gap.mean,
            lower=lower,
            upper=upper,
            worse=standing == "worse",
        )

    @cached_property
    def differences(self) -> dict[_Contender, Difference]:
        """A winner has to beat every rival, so that claim needs no allowance for their number. Calling only some of
        them worse does."""
        rows = {one: self._difference(one, self.best, _ALPHA) for one in self.ranked}
        rivals = [one for one in self.ranked if one is not self.best and not one.is_base_rate and not one.distrust]
        if not all(rows[one].worse for one in rivals):
            rows |= {
                one: self._difference(one, self.best, _ALPHA / len(rivals))
                for one in self.ranked
                if not one.is_base_rate
            }
        return rows

    def among(self, *standings: Standing) -> list[_Contender]:
        return [one for one, row in self.differences.items() if row.standing in standings and not row.base_rate]

    def titles(self, standing: Standing) -> list[str]:
        return [one.title for one in self.among(standing)]

    @cached_property
    def lead_is_unproven(self) -> bool:
        """Whether the base rate was compared, and was not shown to be worse."""
        return any(row.base_rate and row.standing in ("tied", "undecided") for row in self.differences.values())

    @cached_property
    def rebalancing_is_the_cause(self) -> bool:
        unrepaired = all(one.is_corrected and not one.result.correction.endswith("+repair") for one in self.models)
        return unrepaired and any(one.level_fault for one in self.models)

    def _advice(self) -> tuple[Certainty, Finding]:
        best = self.best
        if not self.useful:
            if self.rebalancing_is_the_cause:
                return "none", words.rebalancing_spoils_all()
            if best.is_base_rate and len(self.among("worse")) == len(self.models):
                return "none", words.base_rate_is_better()
            return "none", words.nothing_beats_base_rate(best.is_base_rate)
        if best.distrust:
            return "caution", words.best_is_unsound(best.title, _texts(best.distrust))
        if best.loss > self.base_loss:
            return "undecided", words.nothing_is_shown_better(best.title)
        if self.among("undecided") or self.lead_is_unproven:
            return "undecided", words.best_is_unsure(best.title, self.titles("undecided"), self.lead_is_unproven)
        if self.among("tied"):
            return "tied", words.best_is_tied(best.title, self.titles("tied"))
        return "clear", words.best_is_clear(best.title, bool(self.among("worse")))

    def _on_choice(self) -> Iterator[Finding]:
        if not self.useful:
            return
        best, leader = self.best, self.useful[0]
        yield words.loss_of_best(best.loss, self.base_loss, best.result.evaluation.kind)
        if best is not leader:
            for_calibration = bool(leader.miscalibration) and not best.miscalibration
            yield words.leader_passed_over(leader.title, leader.loss, best.title, for_calibration)
        if best.miscalibration:
            yield words.best_has_flaws(best.title, _texts(best.miscalibration))
        if best.distrust and all(one.result.strategy != "map" for one in self.models):
            yield words.compare_with_map([{"task": "compare", "strategies": ["map"]}])

    def _on_signal(self) -> Iterator[Finding]:
        """Said wherever the lead over the base rate does not speak for itself."""
        rankers = [one for one in self.models if not math.isnan(one.auc.value)]
        if (self.useful and not self.lead_is_unproven) or not rankers:
            return
        top = max(rankers, key=lambda one: (one.shows_signal, one.auc.value))
        # Over periods, a drifting event rate alone gives an AUC.
        if not (top.shows_signal and self.base_rate and self.base_rate.auc.value >= top.auc.lower):
            yield words.signal(top.title, top.auc)

    def _on_rows(self) -> Iterator[Finding]:
        result = self.best.result
        can_fill = result.missing.keys() - {result.data.target} and not result.data.imputed
        if can_fill and result.rows_dropped >= LARGE_SHARE * (result.rows_dropped + result.n_rows):
            yield words.only_complete_rows(result.n_rows, [{"data.missing": "indicator"}])
        if result.evaluation.kind == "bootstrap":
            yield words.ranked_out_of_bag([one.title for one in self.models if one.result.evaluation.is_out_of_bag])

    def _on_rebalancing(self) -> Iterator[Finding]:
        if self.rebalancing_is_the_cause:
            repaired = f"{self.models[0].result.correction}+repair"
            yield words.rebalancing_distorts([{"corrections": "none"}, {"corrections": repaired}])
        # Rebalancing is done in the hope of a better ranking, so say whether it gave one.
        ranking = [one for one in self.models if not math.isnan(one.auc.lower)]
        plain = [one.auc for one in ranking if not one.is_corrected]
        corrected = [one.auc.value for one in ranking if one.is_corrected]
        if plain and corrected:
            yield words.rebalancing_and_auc(max(corrected), max(plain))

    def _on_others(self, certainty: Certainty) -> Iterator[Finding]:
        if self.among("tied") and certainty != "tied":
            yield words.also_tied(self.titles("tied"))
        shared = _kinds(self.best.miscalibration)
        flawed = [one for one in self.among("tied", "undecided") if _kinds(one.flaws_beside(self.best)) - shared]
        groups = {"close": flawed, "worse": self.among("worse"), "not trusted": self.among("not trusted")}
        for standing, group in groups.items():
            if rows := [self.differences[one] for one in group]:
                yield words.flawed_entries(standing, [(row.title, row.reasons, row.mean) for row in rows])

    def verdict(self) -> Verdict:
        best = self.best
        certainty, advice = self._advice()
        own = best.result.evaluation.findings if self.useful else []
        failures = [one for one in own if one.code == words.miscalibrated_in_parts.__name__]
        if failures:  # they are as severe as the advice that they qualify, which still comes first
            advice.severity = certainty = "caution"
        findings = [advice, *failures, *self._on_choice(), *self._on_signal(), *self._on_rows()]
        findings += [*_on_failures(self.ranked), *self._on_rebalancing(), *self._on_others(certainty)]
        findings += [*(one for one in own if one.code in _OF_THE_BEST), words.verdict_is_about_risks()]
        return Verdict(
            findings=by_severity(findings),
            best=best.title if self.useful or best.is_base_rate else None,
            reference=best.title,
            certainty=certainty,
            command=best.result.command if self.useful and not best.distrust else None,
            differences=list(self.differences.values()),
            caption=words.caption(best.title, best.result.evaluation.kind, 1 - 2 * _ALPHA),
        )


def _on_failures(ranked: Sequence[_Contender]) -> Iterator[Finding]:
    by_cause: dict[str | None, list[str]] = {}
    for one in ranked:
        if one.result.evaluation.n_failed and one.distrust:
            by_cause.setdefault(one.result.evaluation.failure, []).append(one.title)
    for cause, titles in by_cause.items():
        yield words.entries_failed(titles, cause=cause)


def verdict(results: Sequence[Result]) -> Verdict:
    """The results must share their rows and split. They may be fresh, or read back from files."""
    ranked = sorted(map(_Contender, results), key=lambda one: one.loss)
    judgement = _Judgement(ranked)
    if judgement.models and math.isfinite(ranked[0].loss):
        return judgement.verdict()
    return Verdict(findings=[words.nothing_scored(), *_on_failures(ranked)])
