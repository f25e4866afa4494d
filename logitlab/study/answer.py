"""A study's answer in two or three sentences: what happens, and what to use."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from logitlab.errors import listing
from logitlab.settings import Settings
from logitlab.study import wording
from logitlab.study.plan import Plan
from logitlab.study.replicate import Row

_AUC_GAIN = 0.005  # a smaller one changes no decision
_NEGLIGIBLE = 0.001  # of the log loss
_WORTH_MORE_ROWS = 0.01  # of the log loss, for twice the rows
_MOST_FAILED = 0.05  # a mean over fewer of the fits would flatter its strategy

Table = dict[tuple[Any, ...], dict[str, Row]]  # by the scenario's levels, then by series


def series_of(row: Row) -> str:
    return row["strategy"] if row["correction"] == "none" else f"{row['strategy']} ({row['correction']})"


def _table(plan: Plan, summary: list[Row], metric: str) -> Table:
    table: Table = {}
    for row in summary:
        if row["metric"] == metric and not math.isnan(row["median"]):
            table.setdefault(tuple(row[name] for name in plan.spec["factors"]), {})[series_of(row)] = row
    return table


def _varying(plan: Plan, levels: tuple[Any, ...]) -> str:
    factors = plan.spec["factors"]
    return wording.place(
        {name: level for name, level in zip(factors, levels) if len(factors[name]) > 1}, plan.spec["names"]
    )


def _pairs(table: Table) -> Iterator[tuple[tuple[Any, ...], Row, Row]]:
    """Each rebalanced fit whose intercept was left as it came, with the same strategy's plain fit."""
    for levels, rows in table.items():
        for row in rows.values():
            if row["correction"] != "none" and "repair" not in row["correction"] and row["strategy"] in rows:
                yield levels, row, rows[row["strategy"]]


def _rebalancing(plan: Plan, summary: list[Row]) -> list[str]:
    ratios: dict[tuple[Any, ...], list[float]] = {}
    for levels, row, _ in _pairs(_table(plan, summary, "observed_expected")):
        ratios.setdefault(levels, []).append(row["median"])
    gains = [row["median"] - plain["median"] for _, row, plain in _pairs(_table(plan, summary, "auc"))]
    worse = [row["median"] > plain["median"] for _, row, plain in _pairs(_table(plan, summary, "log_loss"))]
    if not (ratios and gains and worse):
        return []
    typical = {levels: float(np.median(values)) for levels, values in ratios.items()}
    least, most = max(typical, key=typical.__getitem__), min(typical, key=typical.__getitem__)
    harm = wording.risks_off(typical[most])
    if wording.risks_off(typical[least]) != harm:
        ends = (f"{wording.risks_off(typical[end])} (with {_varying(plan, end)})" for end in (least, most))
        harm = f"from {' to '.join(ends)}"
    if max(gains) < _AUC_GAIN:
        ranking = "It does not raise the AUC" + (
            f", and lowers it by up to {-min(gains):.2f}" if min(gains) <= -2 * _AUC_GAIN else ""
        )
    else:
        raised = sum(gain >= _AUC_GAIN for gain in gains)
        ranking = f"It raises the AUC in {raised} of {len(gains)} cases, by at most {max(gains):.3f}"
    advice = (
        "Fit without it."
        if all(worse)
        else f"Fitting without it gives the lower log loss in {sum(worse)} of {len(worse)} cases."
    )
    return [f"Rebalancing the classes makes the risks {harm}.", f"{ranking}.", advice]


def _is_sound(row: Row) -> bool:
    """A last iterate is nothing to recommend, however it scores."""
    return max(row["n_fits"] - row["n_finite"], row["_n_no_finite_mle"]) <= _MOST_FAILED * row["n_fits"]


def _leaders(rows: dict[str, Row]) -> list[str]:
    """The series with the least mean log loss, and then those that Monte Carlo error cannot tell from it."""
    sound = {name: row for name, row in rows.items() if _is_sound(row)} or rows
    ranked = sorted(sound, key=lambda name: np.nan_to_num(sound[name]["mean"], nan=math.inf))
    best = sound[ranked[0]]
    return [
        name
        for name in ranked
        if sound[name]["mean"] - best["mean"]
        <= max(_NEGLIGIBLE * best["mean"], 2 * np.nan_to_num(sound[name]["_gap_mcse"]))
    ] or ranked[:1]


def _to_use(plan: Plan, losses: Table) -> Iterator[str]:
    leaders = {levels: _leaders(rows) for levels, rows in losses.items()}
    if len({name for rows in losses.values() for name in rows}) < 2:
        return
    everywhere = [name for name in next(iter(losses.values())) if all(name in rows for rows in losses.values())]
    sound = [name for name in everywhere if all(_is_sound(rows[name]) for rows in losses.values())] or everywhere
    if not sound:
        return
    name = min(sound, key=lambda name: np.nan_to_num(sum(rows[name]["mean"] for rows in losses.values()), nan=math.inf))
    leads = sum(name in names for names in leaders.values())
    if len(leaders) == 1:
        level = next(iter(leaders.values()))[1:]
        rivals = f", though {listing(level)} cannot be told from it" if level else ""
        yield f"For the best risks use {name}: it has the lowest log loss{rivals}."
    else:
        lag = np.max([rows[name]["mean"] / rows[leaders[levels][0]]["mean"] - 1 for levels, rows in losses.items()])
        extent = f"is best or tied in {'all' if leads == len(leaders) else f'{leads} of the'} {len(leaders)} scenarios"
        if leads < len(leaders) and math.isfinite(lag):
            extent = f"is within {math.ceil(1000 * lag) / 1000:.1%} of the best in every scenario"
        among = "" if len(sound) == len(everywhere) else " of those that fit reliably,"
        yield f"For the best risks use {name}:{among} it has the lowest log loss on average, and {extent}."


def _learning_curve(losses: dict[int, dict[str, Row]], table: Settings) -> Iterator[str]:
    sizes, chosen, current = sorted(losses), {}, None
    for size in reversed(sizes):  # a change of strategy is advised only where it shows
        leaders = _leaders(losses[size])
        chosen[size] = current = current if current in leaders else leaders[0]
    runs = [(name, list(own)) for name, own in groupby(sizes, chosen.__getitem__)]
    spans = [f"{name} at {own[0]:,}{f' to {own[-1]:,}' if len(own) > 1 else ''} rows" for name, own in runs]
    if len(losses[sizes[-1]]) > 1:
        yield f"On {table['name']}, use {listing(spans)}: none has a clearly lower log loss there."
    if len(sizes) < 2:
        return
    name, (small, large) = chosen[sizes[-1]], sizes[-2:]
    if name not in losses[small]:
        return
    before, after = losses[small][name], losses[large][name]
    gain = (before["mean"] - after["mean"]) / before["mean"]
    move = f"from {before['mean']:.4g} to {after['mean']:.4g}"
    step = f"from {small:,} to {large:,} rows, the log loss of {name} goes {move}"
    error = 2 * math.hypot(*np.nan_to_num([before["mcse"], after["mcse"]], nan=math.inf)) / before["mean"]
    worthwhile = _WORTH_MORE_ROWS * math.log2(large / small)
    if gain > max(worthwhile, error):
        yield f"More rows would still help: {step}, {gain:.1%} lower."
    elif gain + error < 2 * worthwhile:
        yield f"More rows would help little: {step}."
    else:
        yield f"More replicates are needed to say whether more rows would help: {step}, within Monte Carlo error."


def answer(plan: Plan, summary: list[Row], figures: list[Settings], tables: list[Settings]) -> list[str]:
    losses = _table(plan, summary, "log_loss")
    if not losses:
        return ["No fit could be scored, so this study has no answer."]
    if found := _rebalancing(plan, summary):
        return found
    sizes = {tuple(one.factors.values()): one.data["n"] for one in plan.scenarios}
    if len(tables) == 1 and len(set(sizes.values())) == len(sizes):
        found = list(_learning_curve({sizes[levels]: rows for levels, rows in losses.items()}, tables[0]))
    advice = [] if found or not plan.spec["recommend"] else list(_to_use(plan, losses))
    # A figure with nothing to judge it by gets a list of numbers, which is detail unless there is no other answer.
    judged = [one for one in figures[1:2] if one["ideal"] is not None or one["theory"]]
    shown = [one["sentences"][0] for one in figures[:1] + judged]
    if not advice and figures:
        shown += figures[0]["sentences"][1:] if figures[0]["tolerance"] else []
        shown += [one["sentences"][0] for one in figures[1:]]
    return [*found, *list(dict.fromkeys(shown))[: max(2 - len(found), 0)], *advice]
