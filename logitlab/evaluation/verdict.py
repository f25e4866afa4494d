"""Which entry to use for risks, how sure that is, and why, from paired differences in held-out log
loss."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Literal

import numpy as np

from logitlab.arrays import likelihood
from logitlab.evaluation.heldout import relative
from logitlab.evaluation.results import Result
from logitlab.methods.entry import BASE_RATE
from logitlab.store.records import Real, Record, Shared
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

Standing = Literal["best", "worse", "tied", "undecided", "not trusted"]
Certainty = Literal["clear", "tied", "undecided", "caution", "none"]

# One-sided; either of two equal entries may lead, so one is named a winner twice as often.
_ALPHA = 0.04
_NEGLIGIBLE = 0.005  # of the log loss: a gap shown to be smaller is a tie, however steady it is
_NEARLY_CONSTANT = 0.5  # log-odds that span less are too close together for their slope to matter
_BOUNDLESS = 20.0  # a limit this far out in the logarithm is no limit
# Shares that chance alone gives a sound method.
_ODD_RESAMPLES = 0.05  # that are separated, or fail
_ODD_DIAGNOSTICS = 0.2  # of fits that fail them
_ODD_EVENTS = 0.01  # at a near-zero risk
_OF_LEVEL = {"too_high", "too_low"}
# A verdict repeats these.
_OF_THE_BEST = ("miscalibrated_in_parts", "known_groups", "new_groups", "no_subgroup_fails")
# Entries that the data cannot separate are preferred in this order, which is that of their risks on
# real tables.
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
    # None only if no entry, not even a base rate, can be recommended.
    best: Shared[str | None] = None
    # What the differences are from: the best or, without one, the least bad.
    reference: Shared[str | None] = None
    certainty: Shared[Certainty] = "none"
    command: Shared[str | None] = None
    differences: Shared[list[Difference]] = []
    caption: Shared[str] = ""  # of the differences

    def __post_init__(self) -> None:
        self.sentences = [one.text for one in self.findings]


def _distrust(result: Result) -> Iterator[str]:
    """What rules an entry out, whatever it scored."""
    about = result.evaluation
    rarely = _ODD_RESAMPLES if about.kind == "bootstrap" else 0
    for status, count, tolerated in (
        ("no_finite_mle", about.n_no_finite_mle, rarely),
        ("failed", about.n_failed, rarely),
        ("unreliable", about.n_unreliable, _ODD_DIAGNOSTICS),
    ):
        if count > tolerated * about.n_fits:
            yield words.troubled(status, count, about.n_fits, about.kind)
        elif result.status == status:
            yield words.troubled(status, 1, 1, about.kind)


def _flaws(result: Result) -> Iterator[str]:
    """The faults in its held-out risks."""
    if not result.metrics:
        return
    curve = result.reliability[0]
    is_nearly_constant = np.ptp(likelihood.logit(curve.predicted)) < _NEARLY_CONSTANT
    for fault in result.faults:
        if not (fault == "too_extreme" and is_nearly_constant):
            yield words.flaw(fault, result.figure("observed_expected").value)
    near_zero = result.metrics["events_near_zero"]
    if near_zero >= max(1, _ODD_EVENTS * curve.events):
        yield words.events_near_zero(near_zero)


def _preference(result: Result) -> int | None:
    """An outside method or a prior set by hand has no place in the order."""
    if result.correction != "none":
        return len(_PREFERENCE)
    sd = result.settings.get("prior.sd")
    if isinstance(sd, int | float):
        return None
    name = "tuned" if sd == "auto" else result.strategy
    return next((place for place, names in enumerate(_PREFERENCE) if name in names), None)


class _Contender:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.title = result.title
        self.about = result.evaluation
        self.is_base_rate = result.strategy == BASE_RATE
        self.is_distorted = result.correction != "none" and not _OF_LEVEL.isdisjoint(result.faults)
        self.losses = np.array(self.about.fold_log_loss or [math.inf])
        self.loss = float(self.losses.mean())
        self.auc = result.figure("auc")
        # A failed fit is the base rate anyway.
        self.distrust = [] if self.is_base_rate else list(_distrust(result))
        self.flaws = list(_flaws(result))
        self.preference = _preference(result)

    def error(self, other: "_Contender") -> Sequence[float]:
        """The standard error of the log of the ratio of their losses, and its degrees of freedom. A
        few disastrous predictions would give the plain difference an error as large as itself.

        Entries of one comparison have it from each row's own losses. Separate runs have only their
        folds' means, whose error is widened for the overlap of the training sets (Nadeau and Bengio
        2003).
        """
        if self is other or math.isinf(self.loss):
            return 0, 1
        if paired := self.about.paired_errors.get(other.about.losses_id):
            return paired
        gaps = relative(self.losses, self.loss) - relative(other.losses, other.loss)
        if len(gaps) < 2:
            return math.inf, 1
        overlap = 1 / (self.about.folds - 1) if self.about.folds else 0
        return math.sqrt(gaps.var(ddof=1) * (1 / len(gaps) + overlap)), len(gaps) - 1

    def limits(self, other: "_Contender", alpha: float = _ALPHA) -> tuple[float, float]:
        """Of its loss less the other's."""
        from scipy.special import stdtrit

        error, df = self.error(other)
        half = stdtrit(df, 1 - alpha) * error
        if not half < _BOUNDLESS:
            return -other.loss, math.inf
        return self.loss * math.exp(-half) - other.loss, self.loss * math.exp(half) - other.loss

    def is_close_to(self, leader: "_Contender") -> bool:
        """Within a standard error, or tied."""
        error, _ = self.error(leader)
        _, upper = self.limits(leader)
        return self.loss - leader.loss <= error * leader.loss or upper <= _NEGLIGIBLE * leader.loss


def _preferred(ranked: Sequence[_Contender]) -> _Contender:
    """Of those close to the leader: one with no calibration fault, and then by preference."""
    close = [one for one in ranked if one.is_close_to(ranked[0])]
    close = [one for one in close if not one.flaws] or close
    if close[0].preference is None:
        return close[0]
    placed = [one for one in close if one.preference is not None]
    return min(placed, key=attrgetter("preference"))


def _entropy(result: Result) -> float:
    """The loss of knowing each class's share."""
    shares = np.array([curve.rate for curve in result.reliability])
    return -sum(share * math.log(share) for share in (*shares, 1 - shares.sum()) if share > 0)


class _Judgement:
    def __init__(self, ranked: list[_Contender], models: list[_Contender]) -> None:
        """Both are in order of loss, and the first loss is finite."""
        self.ranked = ranked
        self.models = models
        self.has_signal = any(one.auc.lower > 0.5 for one in models)
        self.all_distorted = all(one.is_distorted for one in models)
        self.base_rate = next((one for one in ranked if one.is_base_rate and one.loss < math.inf), None)
        self.base_loss = self.base_rate.loss if self.base_rate else _entropy(ranked[0].result)

        # Those that may be recommended did as well as the base rate, and are trusted if any such
        # is. Failing those, they are the trusted ones that are not shown to be worse than it.
        useful = [one for one in models if one.loss <= self.base_loss]
        if useful or not self.base_rate:
            useful = [one for one in useful if not one.distrust] or useful
        else:
            trusted = [one for one in models if not one.distrust]
            useful = [one for one in trusted if not self._difference(one, self.base_rate).worse]
        self.useful = useful
        self.best = best = _preferred(useful) if useful else self.base_rate or ranked[0]

        # A winner has to beat every rival, so that claim needs no allowance for their number.
        # Calling only some of them worse does.
        self.rows = {one: self._difference(one, best) for one in ranked}
        if self._among("tied", "undecided"):
            alpha = _ALPHA / len(self._among("tied", "undecided", "worse"))
            self.rows |= {one: self._difference(one, best, alpha) for one in models}
        unproven = (row.standing in ("tied", "undecided") for row in self.rows.values() if row.base_rate)
        self.lead_is_unproven = any(unproven)

    def _difference(self, one: _Contender, best: _Contender, alpha: float = _ALPHA) -> Difference:
        gap = one.loss - best.loss
        lower, upper = one.limits(best, alpha)
        margin = _NEGLIGIBLE * best.loss
        if self.has_signal and (one.is_base_rate or best.is_base_rate):
            margin = 0.0  # however weak a clear signal is, having none is not as good
        standing: Standing = "undecided"
        if one is best:
            standing = "best"
        elif one.distrust:
            standing = "not trusted"
        elif lower > 0 and gap > margin:
            standing = "worse"
        elif -margin <= lower and upper <= margin:
            standing = "tied"
        return Difference(
            title=one.title,
            standing=standing,
            reasons=[*one.distrust, *one.flaws],
            base_rate=one.is_base_rate,
            log_loss=one.loss,
            mean=gap,
            lower=lower,
            upper=upper,
            worse=standing == "worse",
        )

    def _among(self, *standings: str) -> list[Difference]:
        return [row for row in self.rows.values() if row.standing in standings and not row.base_rate]

    def _advice(self) -> tuple[Certainty, Finding]:
        best = self.best
        if not self.useful:
            if self.all_distorted:
                return "none", words.rebalancing_spoils_all()
            if best.is_base_rate and len(self._among("worse")) == len(self.models):
                return "none", words.base_rate_is_better()
            return "none", words.nothing_beats_base_rate(best.is_base_rate)
        if best.distrust:
            return "caution", words.best_is_unsound(best.title, best.distrust)
        if best.loss > self.base_loss:
            return "undecided", words.nothing_is_shown_better(best.title)
        unsure = [row.title for row in self._among("undecided")]
        if unsure or self.lead_is_unproven:
            return "undecided", words.best_is_unsure(best.title, unsure, self.lead_is_unproven)
        if tied := [row.title for row in self._among("tied")]:
            return "tied", words.best_is_tied(best.title, tied)
        return "clear", words.best_is_clear(best.title, bool(self._among("worse")))

    def _on_choice(self) -> Iterator[Finding]:
        best = self.best
        leader = self.useful[0]
        yield words.loss_of_best(best.loss, self.base_loss, best.about.kind)
        if best is not leader:
            for_calibration = bool(leader.flaws) and not best.flaws
            yield words.leader_passed_over(leader.title, leader.loss, best.title, for_calibration)
        if best.flaws:
            yield words.best_has_flaws(best.title, best.flaws)
        yield from (one for one in best.about.findings if one.code in _OF_THE_BEST)

    def _on_the_rest(self) -> Iterator[Finding]:
        rankers = [one for one in self.models if not math.isnan(one.auc.value)]
        if rankers and (self.lead_is_unproven or not self.useful):
            top = max(rankers, key=lambda one: (one.auc.lower > 0.5, one.auc.value))
            yield words.signal(top.title, top.auc)
        # Rebalancing is done in the hope of a better ranking, so say whether it gave one.
        plain = [one.auc for one in rankers if one.result.correction == "none"]
        corrected = [one.auc.value for one in rankers if one.result.correction != "none"]
        if plain and corrected:
            yield words.rebalancing_and_auc(max(corrected), max(plain))
        if self.all_distorted:
            correction, _, _ = self.models[0].result.correction.partition("+")
            steps = [{"corrections": "none"}, {"corrections": f"{correction}+repair"}]
            yield words.rebalancing_distorts(steps)
        if self.best.about.kind == "bootstrap":
            yield words.ranked_out_of_bag()
        for standing in ("worse", "not trusted"):
            if rows := self._among(standing):
                yield words.flawed_entries(standing, [(row.title, row.reasons, row.mean) for row in rows])

    def verdict(self) -> Verdict:
        best = self.best
        certainty, advice = self._advice()
        findings = list(self._on_choice()) if self.useful else []
        # It fails in some part; the advice still comes first.
        if any(one.needs_attention for one in findings):
            advice.severity = certainty = "caution"
        findings += [*_on_failures(self.ranked), *self._on_the_rest()]
        return Verdict(
            findings=by_severity([advice, *findings, words.verdict_is_about_risks()]),
            best=best.title if self.useful or best.is_base_rate else None,
            reference=best.title,
            certainty=certainty,
            command=best.result.command if self.useful and not best.distrust else None,
            differences=list(self.rows.values()),
            caption=words.caption(best.title, best.about.kind, 1 - 2 * _ALPHA),
        )


def _on_failures(ranked: Sequence[_Contender]) -> Iterator[Finding]:
    by_cause: dict[str | None, list[str]] = {}
    for one in ranked:
        if one.about.n_failed and one.distrust:
            by_cause.setdefault(one.about.failure, []).append(one.title)
    for cause, titles in by_cause.items():
        yield words.entries_failed(titles, cause=cause)


def verdict(results: Sequence[Result]) -> Verdict:
    """The results must share their rows and split. They may be fresh, or read back from files."""
    ranked = sorted(map(_Contender, results), key=lambda one: one.loss)
    models = [one for one in ranked if one.result.metrics and not one.is_base_rate]
    if models and math.isfinite(ranked[0].loss):
        return _Judgement(ranked, models).verdict()
    return Verdict(findings=[words.nothing_scored(), *_on_failures(ranked)])
