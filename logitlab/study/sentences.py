"""What one figure of a study shows, in sentences computed from its points. The first of them is its answer."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from logitlab.errors import listing
from logitlab.settings import Settings
from logitlab.study import wording
from logitlab.study.wording import gives, number

Point = dict[str, Any]

_MUCH_BETTER = 0.8  # of the worst distance from the ideal
_MOST_LINES = 4  # in one sentence; past that, it gives the highest and the lowest


def _with(place: str, sentence: str) -> str:
    return f"With {place}, {sentence}." if place else f"{sentence[0].upper()}{sentence[1:]}."


def _against_ideal(figure: Settings, points: list[Point]) -> Iterator[str]:
    metric, ideal = figure["metric"], figure["ideal"]

    def distance(point: Point) -> float:
        return abs(point["value"] - ideal)

    finite = [point for point in points if math.isfinite(point["value"])] or points
    worst = max(finite, key=distance)
    best = min((point for point in points if point["place"] == worst["place"]), key=distance)
    if figure["tolerance"] is not None and len(finite) == len(points) and distance(worst) <= figure["tolerance"]:
        yield f"The {figure['label']} stays within {figure['tolerance']:g} of its ideal, {ideal:g}, in every scenario."
        return
    value = gives(metric, worst["value"]) + (f" for a true {ideal:g}" if metric == "first_slope" else "")
    sentence = f"{worst['series']} gives {value}"
    if worst["place"]:
        sentence = f"At worst, {sentence}, with {worst['place']}"
    if distance(best) > _MUCH_BETTER * distance(worst) and len({point["series"] for point in points}) > 1:
        sentence += "; none of the others shown does much better there"
    elif gives(metric, best["value"]) != gives(metric, worst["value"]):
        sentence += f"; there {best['series']} gives {gives(metric, best['value'])}"
    yield f"{sentence}."
    if len(finite) < len(points):
        infinite = Counter(point["series"] for point in points if math.isinf(point["value"]))
        counts = listing(f"{count} for {name}" for name, count in infinite.items())
        yield f"The {figure['label']} is infinite in some scenarios, which are left out above: {counts}."
    if figure["tolerance"] is not None:
        near = Counter({point["series"]: 0 for point in points})
        near.update(point["series"] for point in points if distance(point) <= figure["tolerance"])
        total = len({point["place"] for point in points})
        tiers = groupby(near.most_common(), key=lambda item: item[1])
        counts = "; in ".join(
            f"{count or 'none'}{'' if place else f' of the {total} scenarios'} "
            f"for {listing((name for name, _ in tier), 30)}"
            for place, (count, tier) in enumerate(tiers)
        )
        yield f"The {figure['label']} is within {figure['tolerance']:g} of {ideal:g} in {counts}."


def _frontier(points: list[Point]) -> Iterator[str]:
    lost = [point for point in points if point["value"] < 0.5]
    first = {point["panel"]: point for point in reversed(lost)}.values()
    if first:
        places = (point["place"] for point in sorted(first, key=lambda point: point["x"]))
        yield f"Most data sets have no finite MLE from {'; from '.join(places)}."
    else:
        yield "Most data sets have a finite MLE in every scenario."
    agreeing = sum(abs(point["value"] - point["theory"]) < 0.5 for point in points)
    yield f"Theory predicts rightly whether most have a finite MLE in {agreeing} of the {len(points)} scenarios."


def _against_theory(figure: Settings, points: list[Point]) -> Iterator[str]:
    paired = [point for point in points if math.isfinite(point["theory"] - point["value"])]
    if figure["theory"] == "mle_exists":
        yield from _frontier(paired)
        return
    yield from _against_ideal(figure | {"ideal": 1 if figure["ideal"] is None else figure["ideal"]}, points)
    if paired:
        gap = float(np.median([abs(point["value"] - point["theory"]) for point in paired]))
        yield f"Where theory gives a figure, the median gap from it is {gap:.1g}."


def _lines(points: list[Point]) -> dict[tuple[str, str], list[Point]]:
    lines: dict[tuple[str, str], list[Point]] = {}
    for point in points:
        lines.setdefault((point["panel"], point["series"]), []).append(point)
    return lines


def _growth(figure: Settings, points: list[Point], names: Mapping[str, str]) -> Iterator[str]:
    for (panel, series), line in _lines(points).items():
        if series == figure["log_growth"] and len(line) > 2 and all(math.isfinite(point["value"]) for point in line):
            first, last = line[0], line[-1]
            gain = (last["value"] - line[-2]["value"]) / math.log10(last["x"] / line[-2]["x"])
            start, end = (wording.level(figure["x"], point["x"], names) for point in (first, last))
            growth = f"{gives(figure['metric'], first['value'])} at {start} and {number(last['value'])} at {end}"
            yield _with(panel, f"{series} gives {growth}, by then adding {gain:.2g} with each tenfold rise")


def _move(line: list[Point]) -> str:
    first, last = line[0]["value"], line[-1]["value"]
    if number(first) == number(last):
        return f"stays at {number(first)} for {line[0]['series']}"
    return f"{'rises' if last > first else 'falls'} from {number(first)} to {number(last)} for {line[0]['series']}"


def _trend(figure: Settings, points: list[Point], names: Mapping[str, str]) -> Iterator[str]:
    def change(line: list[Point]) -> float:
        return abs(gap) if math.isfinite(gap := line[-1]["value"] - line[0]["value"]) else 0.0

    lines = _lines(points)
    panel = max(lines, key=lambda key: change(lines[key]))[0]
    shown = sorted((line for key, line in lines.items() if key[0] == panel), key=lambda line: line[-1]["value"])
    place = ", ".join(filter(None, [panel, wording.place(figure["where"], names)]))
    many = len(shown) > _MOST_LINES
    if many:
        shown = [shown[0], shown[-1]]
    ends = shown[0][0]["x"], shown[0][-1]["x"]
    if ends[0] == ends[1]:
        values = listing(f"{number(line[0]['value'])} for {line[0]['series']}" for line in shown)
        yield _with(place, f"the {figure['label']} {'ranges between' if many else 'is'} {values}")
        return
    start, end = (wording.level(figure["x"], x, names) for x in ends)
    moves = listing(map(_move, shown)) + ("; the others end in between" if many else "")
    yield _with(place, f"going from {start} to {end}, the {figure['label']} {moves}")


def sentences_of(figure: Settings, points: list[Point], names: Mapping[str, str]) -> list[str]:
    """`points` are those with a value."""
    found: list[str] = []
    if figure["theory"]:
        found = list(_against_theory(figure, points))
    elif figure["log_growth"]:
        found = list(_growth(figure, points, names))
    elif figure["ideal"] is not None:
        found = list(_against_ideal(figure, points))
    return found or list(_trend(figure, points, names))
