"""Names that tell runs apart, from the commands that repeat them."""

import ast
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

Result = dict[str, Any]

# A run's title and its data's name say these already.
_SAID = ("task", "strategy", "correction", "data", "data.path", "data.prediction", "prediction")
# These seldom differ between neighbouring runs, so they go last, where a narrow column cuts a name off.
_ROUTINE = ("data.target", "target", "eval.", "folds", "repeats", "workers")


def settings_in(command: str) -> dict[str, str]:
    """What a command line, or a Python call, sets."""
    if not command.startswith("logitlab."):
        return dict(word.split("=", 1) for word in shlex.split(command) if "=" in word and not word.startswith("-"))
    try:
        call: Any = ast.parse(command, mode="eval").body
    except SyntaxError:  # an argument is an object that cannot be written out
        return {}
    values = dict(zip(("formula", "strategy"), call.args[1:])) | {word.arg: word.value for word in call.keywords}
    found = {
        key: str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node) for key, node in values.items()
    }
    if "~" not in found.get("formula", "~"):
        found["target"] = found.pop("formula")
    return found


def run_name(title: str, result: Result) -> str:
    """Such as "map prior.sd=0.1 on trial.csv, data.target=died"."""
    settings = {key: value for key, value in settings_in(result["command"]).items() if key not in _SAID}
    first = [f"{key}={value}" for key, value in settings.items() if not key.startswith(_ROUTINE)]
    last = [f"{key}={value}" for key, value in settings.items() if key.startswith(_ROUTINE)]
    if result.get("status") == "no_finite_mle":
        title += " (no finite MLE)"
    elif folds := result.get("evaluation", {}).get("n_no_finite_mle"):
        title += f" (no finite MLE in {folds} of {result['evaluation']['n_fits']} fits)"
    elif result.get("status") in ("failed", "unreliable"):
        title += f" ({result['status']})"
    return ", ".join([" ".join([title, *first, "on", result["data"]["name"]]), *last])


def _choices(result: Result) -> dict[str, str]:
    """By last name, which the command line and Python share. The fit's own record of a setting is the fuller."""
    typed = {key.removeprefix("prior_"): value for key, value in settings_in(result["command"]).items()}
    return {
        key.rpartition(".")[2]: str(value) for key, value in (typed | result["settings"]).items() if key not in _SAID
    }


def distinct_titles(results: Sequence[Result]) -> list[str]:
    """Runs of one strategy are told apart by the settings in which they differ."""
    choices = [_choices(result) for result in results]
    titles, seen = [], Counter[str]()
    for result, own in zip(results, choices):
        twins = [theirs for other, theirs in zip(results, choices) if other["title"] == result["title"]]
        differing = [f"{key}={value}" for key, value in own.items() if any(twin.get(key) != value for twin in twins)]
        title = " ".join([result["title"], *differing])
        seen[title] += 1
        titles.append(title if seen[title] == 1 else f"{title} #{seen[title]}")
    return titles
