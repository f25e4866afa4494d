"""Which strategy to trust, from paired differences in held-out log loss."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.errors import listing
from logitlab.evaluation.results import Result
from logitlab.files import real
from logitlab.methods.entry import BASE_RATE

ALPHA = 0.05
NEGLIGIBLE = 0.001  # of the best log loss: a smaller gap is a tie, however steady it is
_FOLD = {
    2: "two",
    3: "three",
    4: "four",
    5: "five",
    6: "six",
    7: "seven",
    8: "eight",
    9: "nine",
    10: "ten",
    11: "eleven",
    12: "twelve",
}


class Difference(NamedTuple):
    mean: float
    lower: float
    upper: float
    worse: bool


def paired_difference(losses: Array, best: Array, folds: int | None, rivals: int) -> Difference:
    """A t interval, widened for overlapping training sets (Nadeau and Bengio) and for the number of rivals.

    `folds` is None where the losses come from disjoint parts of a fresh sample, which need no widening.
    """
    from scipy.special import stdtrit

    if not np.isfinite(losses).all():
        return Difference(math.inf, math.inf, math.inf, True)
    gaps = losses - best
    variance = gaps.var(ddof=1) * (1 / len(gaps) + (1 / (folds - 1) if folds else 0))
    half = float(stdtrit(len(gaps) - 1, 1 - ALPHA / 2 / rivals) * np.sqrt(variance))
    mean = float(gaps.mean())
    return Difference(mean, mean - half, mean + half, mean - half > 0 and mean > NEGLIGIBLE * float(best.mean()))


def _distrust(result: Result) -> list[str]:
    """What rules a strategy out, whatever it scored."""
    about, reasons = result["evaluation"], []
    for key, status, words, tolerated in (
        ("n_no_finite_mle", "no_finite_mle", "separated", 0),
        ("n_failed", "failed", "failed", 0),
        ("n_unreliable", "unreliable", "unreliable", 0.2),
    ):
        if about["folds"] and about[key] > tolerated * about["n_fits"]:
            reasons.append(f"{words} in {about[key]} of {about['n_fits']} folds")
        elif result["status"] == status:
            reasons.append(f"{words} on the whole data")
    return reasons


def _times(ratio: float) -> str:
    if ratio < 1.95:
        return f"by {ratio - 1:.0%}"
    return f"{_FOLD[round(ratio)]}fold" if ratio < 12.5 else f"{ratio:.0f}-fold"


def faults(result: Result, best: Result) -> Iterator[str]:
    """Flaws that are both large and outside their intervals."""

    def figure(name: str, of: Result = result) -> list[float]:
        return [real(value) for value in (of["metrics"].get(name), *of["metric_intervals"].get(name, (None, None)))]

    ratio, low, high = figure("observed_expected")
    if 0 < ratio < 0.8 and high < 1:
        yield f"over-predicts {_times(1 / ratio)}"
    elif 1.25 < ratio < math.inf and low > 1:
        yield f"under-predicts, with events above their predicted number {_times(ratio)}"
    slope, low, high = figure("calibration_slope")
    if slope < 0.8 and high < 1:
        yield "risks too extreme"
    elif 1.25 < slope < math.inf and low > 1:
        yield "risks too close to the average"
    if (near_zero := figure("events_near_zero")[0]) >= 1 and near_zero > 0.01 * result["reliability"][0]["events"]:
        yield f"gave a near-zero risk to {near_zero:,.0f} event{'s' * (round(near_zero) > 1)}"
    if result is not best and figure("auc")[0] < figure("auc", best)[0] - 0.02:
        yield f"ranks worse, AUC {figure('auc')[0]:.2f} against {figure('auc', best)[0]:.2f}"


def verdict(results: Sequence[Result]) -> dict[str, Any]:
    """The results must share their data and split. They may be fresh, or read back from JSON."""
    losses = {
        r["title"]: np.array([real(v) for v in r["evaluation"].get("fold_log_loss", [math.inf])]) for r in results
    }
    ranked = sorted(results, key=lambda result: losses[result["title"]].mean())
    distrust = {result["title"]: _distrust(result) for result in results}
    candidates = [r for r in ranked if r["strategy"] != BASE_RATE and np.isfinite(losses[r["title"]]).all()]
    if not candidates:
        causes = "; ".join(f"{r['title']}: {r['evaluation']['failure']}" for r in ranked if r["evaluation"]["failure"])
        return {
            "sentences": [f"No strategy could be scored. {causes}"],
            "best": None,
            "command": None,
            "differences": [],
        }
    best = next((result for result in candidates if not distrust[result["title"]]), candidates[0])
    rivals = max(1, sum(result["strategy"] != BASE_RATE for result in results) - 1)
    rows = []
    for result in ranked:
        title = result["title"]
        gap = paired_difference(losses[title], losses[best["title"]], best["evaluation"]["folds"], rivals)
        standing = "best" if result is best else "not trusted" if distrust[title] else "worse" if gap.worse else "tied"
        reasons = distrust[title] + (list(faults(result, best)) if result["metrics"] else [])
        rows.append(
            {"title": title, "standing": standing, "reasons": reasons, "base_rate": result["strategy"] == BASE_RATE}
            | gap._asdict()
        )
    trusted = not distrust[best["title"]]
    return {
        "sentences": [*_sentences(best, rows, trusted), *_on_rebalancing(results)],
        "best": best["title"],
        "command": best.get("command") if trusted else None,
        "differences": rows,
    }


def _on_rebalancing(results: Sequence[Result]) -> Iterator[str]:
    """Rebalancing is done in the hope of a better ranking, so say whether it gave one."""
    scored = sorted((result for result in results if result["metrics"]), key=lambda result: -result["metrics"]["auc"])
    plain, rebalanced = ([one for one in scored if (one["correction"] == "none") == kind] for kind in (True, False))
    if plain and rebalanced and plain[0]["strategy"] != BASE_RATE:
        before, after, (low, high) = (
            plain[0]["metrics"]["auc"],
            rebalanced[0]["metrics"]["auc"],
            plain[0]["metric_intervals"]["auc"],
        )
        gain = "no clear gain in" if after <= high else "a higher"
        yield (
            f"Rebalancing the classes gives {gain} AUC: at best {after:.3f}, against {before:.3f} "
            f"({low:.3f} to {high:.3f}) without."
        )


def _sentences(best: Result, rows: list[dict[str, Any]], trusted: bool) -> Iterator[str]:
    def among(standing: str) -> list[dict[str, Any]]:
        return [row for row in rows if row["standing"] == standing and not row["base_rate"]]

    def described(rows: list[dict[str, Any]]) -> str:
        by_reason: dict[str, list[str]] = {}
        for row in rows:
            own = [reason for reason in row["reasons"] if reason not in among("best")[0]["reasons"]]
            reason = "; ".join(own if trusted else row["reasons"]) or f"log loss higher by {row['mean']:.2g}"
            by_reason.setdefault(reason, []).append(row["title"])
        return ". ".join(f"{listing(titles, 12)}: {reason}" for reason, titles in by_reason.items())

    title, loss = best["title"], real(best["metrics"]["log_loss"])
    outscored = any(row["mean"] < 0 for row in among("not trusted"))
    yield f"{title} has the best held-out log loss{' of those that can be trusted' * outscored}, {loss:.4g}."
    if tied := among("tied"):
        yield (
            f"It is no clear winner: {listing((row['title'] for row in tied), 12)} cannot be told apart "
            "from it on this data."
        )
        if flawed := [row for row in tied if set(row["reasons"]) - set(among("best")[0]["reasons"])]:
            yield f"Tied, but with clear flaws — {described(flawed)}."
    elif among("worse"):
        yield "It is clearly better than every other sound strategy."
    if worse := among("worse"):
        yield f"Worse — {described(worse)}."
    if distrusted := among("not trusted"):
        yield f"Not to be trusted here — {described(distrusted)}."
    if flaws := among("best")[0]["reasons"]:
        yield f"{title} has flaws of its own: {'; '.join(flaws)}.{' Try map or firth.' * (not trusted)}"
    for row in rows:
        if row["base_rate"] and row["mean"] <= 0:
            yield "It does no better than the base rate, so these predictors show no usable signal."
        elif row["base_rate"] and row["standing"] == "tied":
            yield "Its lead over the base rate is within the noise."
