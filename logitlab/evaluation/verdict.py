"""Which entry to use, how sure that is, and why."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from logitlab.errors import listing
from logitlab.evaluation.records import Difference, Standing, Verdict
from logitlab.evaluation.sentences import is_flattered
from logitlab.evaluation.standings import ALPHA, Contender, differences, preferred
from logitlab.files import real
from logitlab.metrics.faults import Figure
from logitlab.model.data_summary import LARGE_SHARE, Dropped

_MOST_TITLES = 12


def _base_loss(ranked: Sequence[Contender]) -> float:
    """The base rate's own score or, among runs that lack one, the loss of knowing each class's share."""
    if scored := [one.loss for one in ranked if one.is_base_rate and math.isfinite(one.loss)]:
        return scored[0]
    rates = [real(curve["rate"]) for curve in ranked[0].result["reliability"]]
    shares = rates if len(rates) > 1 else [rates[0], 1 - rates[0]]
    return -sum(share * math.log(share) for share in shares if share > 0)


def _listed(titles: Iterable[str]) -> str:
    return listing(titles, _MOST_TITLES)


def _titles(rows: Sequence[Difference]) -> str:
    return _listed(row["title"] for row in rows)


def _kinds(reasons: Sequence[str]) -> set[str]:
    """The reasons without their sizes."""
    return {re.sub(r" (by \d+%|\S+fold|to \S+ of the events)$", "", reason) for reason in reasons}


@dataclass(frozen=True, eq=False)
class _Judgement:
    ranked: Sequence[Contender]  # by held-out loss; the first is finite

    @cached_property
    def base_loss(self) -> float:
        return _base_loss(self.ranked)

    @cached_property
    def models(self) -> list[Contender]:
        return [one for one in self.ranked if not one.is_base_rate and one.result["metrics"]]

    @cached_property
    def useful(self) -> list[Contender]:
        """The entries that may be recommended: those no worse than the base rate, and trusted if any such is."""
        no_worse = [one for one in self.models if one.loss <= self.base_loss]
        return [one for one in no_worse if not one.distrust] or no_worse

    @cached_property
    def best(self) -> Contender:
        if self.useful:
            return preferred(self.useful[0], self.useful)
        return next((one for one in self.ranked if one.is_base_rate and math.isfinite(one.loss)), self.ranked[0])

    @cached_property
    def rows(self) -> list[Difference]:
        return differences(self.ranked, self.best)

    def among(self, standing: Standing) -> list[Difference]:
        return [row for row in self.rows if row["standing"] == standing and not row["base_rate"]]

    @cached_property
    def lead_is_unproven(self) -> bool:
        """Whether the base rate was compared, and was not shown to be worse."""
        return any(row["base_rate"] and row["standing"] in ("tied", "undecided") for row in self.rows)

    @cached_property
    def rebalancing_is_the_cause(self) -> bool:
        distorted = any(one.level_fault for one in self.models)
        return distorted and all(one.is_rebalanced for one in self.models)

    @cached_property
    def certainty(self) -> Literal["clear", "tied", "undecided", "caution", "none"]:
        if not self.useful:
            return "none"
        if self.best.distrust:
            return "caution"
        if self.among("undecided") or self.lead_is_unproven:
            return "undecided"
        return "tied" if self.among("tied") else "clear"

    @property
    def loss_name(self) -> str:
        return "out-of-bag log loss" if self.best.result["evaluation"]["kind"] == "bootstrap" else "held-out log loss"

    def _advice(self) -> str:
        title, tied, undecided = self.best.title, self.among("tied"), self.among("undecided")
        if self.certainty == "none" and self.rebalancing_is_the_cause:
            return "Use none of these as they are: rebalancing makes every entry predict worse than the base rate."
        if self.certainty == "none":
            opening = "Use the base rate for now" if self.best.is_base_rate else "Use none of these"
            if self.best.is_base_rate and len(self.among("worse")) == len(self.models):
                return f"{opening}: every other entry is clearly worse."
            return f"{opening}: on rows that it had not seen, no entry predicted as well as the base rate."
        if self.certainty == "caution":
            return f"Use {title} only with caution: no sound entry beat the base rate, and it {self._own_troubles()}."
        if self.certainty == "undecided":
            others = [row["title"] for row in undecided]
            if self.lead_is_unproven:
                others.insert(0, "the base rate")
            return f"Use {title}, though it is no sure choice: the data cannot tell it from {_listed(others)}."
        if self.certainty == "tied":
            verb = "is" if len(tied) == 1 else "are"
            return f"Use {title}, though the choice matters little: {_titles(tied)} {verb} shown to be as good."
        if self.among("worse"):
            return f"Use {title}: it is clearly better than every other sound entry."
        return f"Use {title}: it is the only sound entry here, and it beats the base rate."

    def _own_troubles(self) -> str:
        return listing(reason if reason.startswith("failed") else f"was {reason}" for reason in self.best.distrust)

    def _on_choice(self) -> Iterator[str]:
        best, leader = self.best, self.useful[0]
        yield f"Its {self.loss_name} is {best.loss:.4g}, against {self.base_loss:.4g} for the base rate."
        if best is not leader:
            if leader.miscalibration and not best.miscalibration:
                why = "shows no calibration fault"
            else:
                why = "has the better record on other tables"
            yield f"{leader.title} scored {leader.loss:.4g}, too small a lead to go by, and {best.title} {why}."
        if best.miscalibration:
            yield f"{best.title} has flaws of its own: {'; '.join(best.miscalibration)}."
        if best.distrust and all(one.result["strategy"] != "map" for one in self.models):
            yield "Compare it with map or firth, which have an answer on any data."

    def _on_signal(self) -> Iterator[str]:
        """Said wherever the lead over the base rate does not speak for itself."""
        rankers = [one for one in self.models if not math.isnan(one.auc.value)]
        if (self.useful and not self.lead_is_unproven) or not rankers:
            return
        top = max(rankers, key=lambda one: (one.shows_signal, one.auc.value))
        if top.shows_signal and any(one.is_base_rate and one.auc.value >= top.auc.lower > 0.5 for one in self.ranked):
            return  # over periods, a drifting event rate alone gives that AUC
        if top.shows_signal:
            yield f"The predictors do carry a signal: {top.title} has an AUC of {top.auc.text()}."
        else:
            yield f"These rows show no clear signal: the highest AUC is {top.auc.text()}, for {top.title}."

    def _on_rebalancing(self) -> Iterator[str]:
        if self.rebalancing_is_the_cause:
            correction = self.models[0].result["correction"]
            yield (
                "Every entry rebalances the classes, and that is the cause of their distorted risks. Run it again "
                f"with corrections=none, or with corrections={correction}+repair to keep the rebalancing."
            )
        # Rebalancing is done in the hope of a better ranking, so say whether it gave one.
        ranking = [one for one in self.models if not math.isnan(one.auc.lower)]
        plain = [one.auc for one in ranking if one.result["correction"] == "none"]
        corrected = [one.auc.value for one in ranking if one.result["correction"] != "none"]
        if plain and corrected:
            before: Figure = max(plain)
            gain = "a higher" if max(corrected) > before.upper else "no clear gain in"
            yield (
                f"Rebalancing the classes gives {gain} AUC: at best {max(corrected):.3f}, against "
                f"{before.text(3)} without."
            )

    def _on_bootstrap(self) -> Iterator[str]:
        if self.best.result["evaluation"]["kind"] == "bootstrap":
            yield "Entries are ranked on the rows that each resample left out, not by their corrected figures."
        if flattered := [one.title for one in self.models if is_flattered(one.result)]:
            yield f"The bootstrap corrects too little for {_listed(flattered)}, whose corrected figures are too good."

    def _on_gaps(self) -> Iterator[str]:
        result = self.best.result
        dropped = Dropped(result["rows_dropped"], result["n_rows"], rate=None, kept_rate=math.nan)
        can_fill = result["missing"].keys() - {result["data"]["target"]} and not result["data"]["imputed"]
        if dropped.share >= LARGE_SHARE and can_fill:
            kept = f"This rests on only the {result['n_rows']:,} rows with no missing value"
            yield f"{kept}. To use rows with gaps too, compare again with data.missing=indicator."

    def _described(self, rows: Sequence[Difference]) -> str:
        by_reason: dict[str, list[Difference]] = {}
        for row in rows:
            by_reason.setdefault("; ".join(row["reasons"]) or f"log loss higher by {row['mean']:.2g}", []).append(row)
        return ". ".join(f"{_titles(alike)}: {reason}" for reason, alike in by_reason.items())

    def _on_others(self) -> Iterator[str]:
        if (tied := self.among("tied")) and self.certainty != "tied":
            yield f"Shown to be as good: {_titles(tied)}."
        close = (*self.among("tied"), *self.among("undecided"))
        if flawed := [row for row in close if _kinds(row["reasons"]) - _kinds(self.best.miscalibration)]:
            yield f"Not shown to be worse, but with clear flaws — {self._described(flawed)}."
        if worse := self.among("worse"):
            yield f"Worse — {self._described(worse)}."
        if distrusted := self.among("not trusted"):
            yield f"Not to be trusted here — {self._described(distrusted)}."

    def verdict(self) -> Verdict:
        on_choice = self._on_choice() if self.useful else ()
        answer = [self._advice(), *on_choice, *self._on_signal(), *self._on_gaps()]
        usable = bool(self.useful) or self.best.is_base_rate
        return {
            "sentences": [*answer, *self._on_rebalancing(), *self._on_others(), *self._on_bootstrap()],
            "best": self.best.title if usable else None,
            "reference": self.best.title,
            "certainty": self.certainty,
            "command": self.best.result.get("command") if self.useful and not self.best.distrust else None,
            "differences": self.rows,
            "caption": (
                f"Each entry's {self.loss_name} less that of {self.best.title}, on the same rows, so higher is worse. "
                f"The intervals are {1 - 2 * ALPHA:.0%} ones, widened for the number of rivals unless all are beaten."
            ),
        }


def verdict(results: Sequence[Mapping[str, Any]]) -> Verdict:
    """The results must share their rows and split. They may be fresh, or read back through `stored.current`."""
    ranked = sorted(map(Contender, results), key=lambda one: one.loss)
    judgement = _Judgement(ranked)
    if judgement.models and math.isfinite(ranked[0].loss):
        return judgement.verdict()
    failures = ((one.title, one.result["evaluation"]["failure"]) for one in ranked)
    causes = "; ".join(f"{title}: {failure}" for title, failure in failures if failure)
    return {
        "sentences": [f"No entry could be scored. {causes}".strip()],
        "best": None,
        "reference": None,
        "certainty": "none",
        "command": None,
        "differences": [],
        "caption": "",
    }
