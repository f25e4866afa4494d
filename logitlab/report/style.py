"""The colour, dashes and marker of each entry in a figure."""

from collections import Counter
from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple


class Look(NamedTuple):
    colour: str
    dashes: tuple[float, ...] = ()  # lengths on and off, in pixels
    marker: str = ""  # one of matplotlib's, or "ring"
    width: float = 1.8


# Okabe and Ito's colours, then Paul Tol's: both are chosen to stay apart under colour blindness.
_OWN = {
    "map": "#0072B2",
    "mle": "#D55E00",
    "posterior": "#009E73",
    "firth": "#CC79A7",
    "early_stopping": "#E69F00",
    "adaptive": "#332288",
    "map_tuned": "#56B4E9",
    "flac": "#882255",
    "laplace": "#999933",
    "elastic_net": "#44AA99",
    "capped": "#663333",
    "flic": "#AA4499",
    "base_rate": "#888888",
}
_PALETTE = [*list(_OWN.values())[:-1], "#117733", "#CC6677", "#000000"]
_DASHES = ((), (7, 3), (2, 2.5), (8, 2.5, 2, 2.5), (13, 3))
_MARKERS = "osDPX*"  # triangles are kept for what is off the scale

MAIN = Look(_OWN["map"])
SECOND = Look(_OWN["mle"])
GREY = Look("#59636e", width=1.2)
GUIDE = Look("#9aa3ad", width=1)
CHOSEN = Look("#000000", (2, 2.5), width=1.2)


def looks(titles: Iterable[str]) -> dict[str, Look]:
    """No two alike.

    Where colours would run out, a strategy's corrections share its colour and differ in shape.
    """
    names = list(dict.fromkeys(titles))
    crowded = len(names) > len(_PALETTE)
    families = [name.partition(" (")[0] if crowded else name for name in names]
    spare = cycle([colour for colour in _PALETTE if colour not in map(_OWN.get, families)])
    colours = {family: _OWN.get(family) or next(spare) for family in dict.fromkeys(families)}
    found = {}
    uses = Counter[str]()
    for position, name in enumerate(names):
        colour = colours[families[position]]
        shape = uses[colour] if crowded or uses[colour] else position
        found[name] = Look(colour, _DASHES[shape % len(_DASHES)], _MARKERS[shape % len(_MARKERS)])
        uses[colour] += 1
    return found
