"""What a prior is, in the user's units, and where it has had more say than the data."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

from logitlab.errors import listing
from logitlab.words.findings import Steps, caution, detail, note, steps_text
from logitlab.words.numbers import count_text, number_text, value_text, with_limits

_NAMED = 4  # terms in one sentence
_UNITS = {
    "numbers": "per SD of a number, and per step of a level or 0/1 column",
    True: "per SD of each column",
    False: "per unit of each column",
}

# A term, a round step of it if it is a number, and the prior SD for that.
Example = tuple[str, float | None, float]


def _odds_range(mean: float, sd: float) -> str:
    lower, upper = (math.exp(min(max(NormalDist(mean, sd).inv_cdf(share), -700), 700)) for share in (0.025, 0.975))
    return f"95% on odds ratios of {with_limits(lower, lower, upper, null=1)[1]}"


def _example(name: str, step: float | None, sd: float) -> str:
    per = f"for {name}"
    if step is not None:
        per = f"per unit of {name}" if step == 1 else f"per {value_text(step)} units of {name}"
    return f"SD {number_text(sd, 2)} {per} ({_odds_range(0, sd)})"


def shape_and_size(family: str, df: float | None, sd: float | str, standardize: bool | str) -> str:
    shape = {"normal": "normal", "horseshoe": "regularised horseshoe"}.get(family) or f"Student t ({df:g} df)"
    if sd == "learn" and family == "normal":
        size = "an SD for each column around a shared one, all learnt from the data under weak hyperpriors"
    elif sd == "learn":
        size = "a scale learnt from the data"
    elif sd == "auto":
        size = "one SD tuned for held-out log loss"
    else:
        size = f"{'an SD' if family == 'normal' else 'a scale'} of {sd:g} {_UNITS[standardize]}"
    return f"{shape} priors centred on zero, with {size}"


def described(slopes: str, terms: Mapping[str, Mapping[str, float]], intercept_sd: float | None) -> str:
    """For a paper's methods."""
    sentence = f"Slopes had {slopes}"
    if terms:
        own = (f"{name} (mean {one['mean']:g}, SD {one['sd']:g})" for name, one in terms.items())
        sentence += f", but for normal priors on {', '.join(own)}"
    if intercept_sd is not None:
        sentence += f"; the intercept's prior had an SD of {intercept_sd:g}"
    return sentence + "."


@note
def odds_ratios_are_shrunk(next_steps: Steps) -> str:
    return f"These odds ratios are shrunk, and meant for risks. To report an effect, use {steps_text(next_steps)}."


@note
def mostly_prior(count: int, *, names: Sequence[str] = ()) -> str:
    terms = listing(names, _NAMED) if names else f"{count_text(count)} of the terms"
    return f"The data say less than the prior does about {terms}, so the prior sets much of the size."


@caution
def product_not_centred(*, names: Sequence[str] = ("An interaction",)) -> str:
    return (
        f"{listing(names, _NAMED)}: too many terms for the prior to centre, so the risks depend on where each number's "
        "zero is. Write center(x) for a number x in it."
    )


@caution
def groups_fix_the_outcome(name: str, least_sd: float) -> str:
    return (
        f"The outcome hardly varies within {name}: the SD of its intercepts is {least_sd:g} or more, and the odds "
        f"ratios grow with that SD, so do not quote them. Declare the groups in data.groups, in place of (1|{name})."
    )


@detail
def named_prior(mean: float, sd: float, *, name: str = "one term") -> str:
    return f"The prior for {name} is normal with mean {mean:g} and SD {sd:g}: {_odds_range(mean, sd)}."


@detail
def heavy_tailed_prior(slopes: str) -> str:
    return f"Slopes have {slopes}."


@detail
def learnt_prior(*, examples: Sequence[Example] = ()) -> str:
    sizes = (f" As learnt, the {end} has {_example(*one)}." for end, one in zip(("widest", "tightest"), examples))
    return "Each column's prior is centred on no effect, with a learnt width." + "".join(sizes)


@detail
def normal_prior(sd: float, standardize: bool | str, *, examples: Sequence[Example] = ()) -> str:
    sizes = f" That gives {' and '.join(_example(*one) for one in examples)}." if examples else ""
    return f"The prior is normal with SD {sd:.3g} {_UNITS[standardize]}.{sizes}"


@detail
def prior_of_group_sds(df: float, scale: float) -> str:
    return f"The SD of each grouping's intercepts has a half-t prior, with {df:g} df and a scale of {scale:g}."


@detail
def prior_of_bends(median: float, spread: float) -> str:
    return f"The scale of the bends has a log-normal prior, with a median of {median:g} and a log SD of {spread:g}."


@detail
def risks_are_averages(draws: int) -> str:
    return f"Each risk is an average over {draws} plausible fits."


@note
def coefficients_are_trends() -> str:
    return "A number's odds ratio is its overall trend, around which its effect may bend."
