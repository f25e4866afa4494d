"""What a strategy concludes of its own fit: whether its draws can be trusted, where it stopped,
what it chose."""

from logitlab.errors import listing
from logitlab.words.findings import Steps, answer, fault, note, steps_text
from logitlab.words.numbers import count_text, counted, number_text

_SAMPLED = {"pymc": "from the PyMC model", "compiled": "from the compiled density"}


@answer
def sampled_well() -> str:
    return "The posterior was sampled well."


@fault
def sampled_badly(next_steps: Steps) -> str:
    return f"The posterior is unreliable even after a more careful run. Try {steps_text(next_steps)}."


@note
def mixing(
    sampler: str,
    careful_run: bool,
    r_hat: float,
    ess_bulk: float,
    ess_tail: float,
    divergences: int,
) -> str:
    run = ", on a second, more careful run" if careful_run else ""
    return (
        f"The draws are {_SAMPLED[sampler]}{run}: R-hat {number_text(r_hat, 4)}, bulk ESS {count_text(ess_bulk)}, "
        f"tail ESS {count_text(ess_tail)}, {counted(divergences, 'divergence')}."
    )


@note
def leave_one_out(log_loss: float, rows: int, rows_high_k: int, grouped: bool) -> str:
    known = ", for new rows of known groups" if grouped else ""
    poor = f" It is unreliable for {counted(rows_high_k, 'row')} (Pareto k above 0.7)." if rows_high_k else ""
    return f"The leave-one-out log loss (PSIS) is {number_text(log_loss, 4)} on {counted(rows, 'row')}{known}.{poor}"


@answer
def approximation_holds() -> str:
    return "The corrected Gaussian approximation holds."


@fault
def approximation_fails(next_steps: Steps) -> str:
    return f"The corrected Gaussian approximation is unreliable here, so use {steps_text(next_steps)}."


@note
def importance_weights(pareto_k: float, effective_draws: float, tail_draws: float) -> str:
    return (
        f"The importance weights have a Pareto k of {number_text(pareto_k, 2)} and leave "
        f"{counted(round(effective_draws), 'effective draw')}, {count_text(round(tail_draws))} in the thinnest tail."
    )


@fault
def descent_cut(steps: int, still_moving: list[str], next_steps: Steps) -> str:
    return (
        f"Descent was cut at {counted(steps, 'step')}, short of a maximum, so the cap sets these numbers (still "
        f"moving: {listing(still_moving) or 'none by much'}). For estimates to use, run {steps_text(next_steps)}."
    )


@fault
def descent_not_stopped(steps: int, next_steps: Steps) -> str:
    return f"Descent had not stopped by its limit of {counted(steps, 'step')}. Try {steps_text(next_steps)}."


@answer
def descent_stopped(steps: int, kept: int) -> str:
    return f"Descent stopped early, keeping step {count_text(kept)} of {count_text(steps)}."


@note
def tuned_for_log_loss(setting: str, chosen: float, method: str) -> str:
    return f"The {setting}, {number_text(chosen)}, was tuned for log loss by {method}."


@note
def slopes_kept(kept: int, slopes: int) -> str:
    return f"Slopes that are not zero: {count_text(kept)} of {count_text(slopes)}."
