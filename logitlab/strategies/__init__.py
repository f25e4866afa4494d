"""Ways of fitting. Each is a class, with a YAML of its settings in conf/strategy/."""

from typing import ClassVar

from msgspec import Struct


class Shipped(Struct, eq=False):
    """Its fields are its settings. It has `fit(problem, rng)`, and is `described` for the methods
    paragraph."""

    softmax: ClassVar[bool] = False  # fits several classes at once
    groups: ClassVar[bool] = False  # fits (1|site) and s(x)
    # Takes more than 5,000 columns of numbers, or has limits of its own.
    wide: ClassVar[bool] = False
    curves: ClassVar[bool] = False  # wants every number as s(x)
