"""Numbers as text, with the digits that a reader needs to tell them apart."""

import math
from collections.abc import Sequence

_LEAST_DIGITS, _MOST_DIGITS = 3, 10
# Outside these, an exponent is easier to read than a run of zeros.
_PLAIN_FROM, _PLAIN_BELOW = 1e-4, 1e7


def number_text(value: float, digits: int = _LEAST_DIGITS) -> str:
    """With this many significant digits, and all those before the point. What is undefined gives no
    text."""
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "+inf" if value > 0 else "-inf"
    if value == 0:
        return "0"
    scientific = f"{value:.{digits - 1}e}"
    if not _PLAIN_FROM <= abs(float(scientific)) < _PLAIN_BELOW:
        return scientific
    exponent = int(scientific.partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def _digits_apart(values: Sequence[float]) -> int:
    """The fewest at which different values read differently."""
    distinct = {float(f"{value:.{_MOST_DIGITS}g}") for value in values if math.isfinite(value)}
    for digits in range(_LEAST_DIGITS, _MOST_DIGITS):
        if len({float(number_text(value, digits).replace(",", "")) for value in distinct}) == len(distinct):
            return digits
    return _MOST_DIGITS


def with_limits(value: float, lower: float, upper: float, *, null: float) -> tuple[str, str]:
    """A figure and its interval, which differ in print from each other and from the value that
    means no effect."""
    digits = _digits_apart([value, lower, upper])
    figure, *ends = (number_text(one, max(digits, _digits_apart([one, null]))) for one in (value, lower, upper))
    return figure, " to ".join(ends) if all(ends) else ""


def p_text(p_value: float) -> str:
    """Never rounded onto 0.05, since readers ask which side it is on."""
    if p_value < _PLAIN_FROM:
        return f"<{_PLAIN_FROM:g}"
    text = number_text(p_value, 2)
    return number_text(p_value, _digits_apart([p_value, 0.05])) if text == "0.050" else text


def value_text(value: float) -> str:
    """A value of a column, as it would be typed."""
    return f"{value + 0.0:.12g}"


def count_text(count: float) -> str:
    return f"{count:,.0f}" if count == round(count) or count >= 100 else number_text(count)


def percent(share: float) -> str:
    """Never rounded to all or none unless it is."""
    return f"{100 * share:.{_digits_apart([100 * share, 100])}g}%"


def counted(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count_text(count)} {noun}s"


def power_of_ten(size: float) -> float:
    """The largest that is no larger."""
    return 10.0 ** math.floor(math.log10(size) + 1e-9)


def rounded(value: float, step: float) -> float:
    """The nearest multiple of a round step, without the noise of binary fractions."""
    return float(f"{round(value / step) * step:.15g}")


def figure_text(value: float, digits: int = _LEAST_DIGITS) -> str:
    """A whole number as such, and a dash for what is undefined."""
    if float(value).is_integer() and abs(value) < _PLAIN_BELOW:
        return f"{value + 0:,.0f}"
    return number_text(value, digits) or "–"


def range_text(lower: float, upper: float, digits: int = _LEAST_DIGITS) -> str:
    if math.isnan(lower) and math.isnan(upper):
        return ""
    if figure_text(lower, digits) == figure_text(upper, digits):
        digits = min(_digits_apart([lower, upper]), 6)
    return f"{figure_text(lower, digits)} to {figure_text(upper, digits)}"
