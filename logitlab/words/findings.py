"""A finding is data: a code, a severity, its values and a next step. Logic reads those, and never
its text."""

from collections.abc import Callable, Iterable
from functools import wraps
from inspect import signature
from typing import Any, Literal, ParamSpec, get_args

from logitlab.store.records import Record, Shared
from logitlab.words.shell import as_words

P = ParamSpec("P")

Severity = Literal["fault", "caution", "answer", "note", "detail"]
# Alternatives, each of them settings by their names on the command line.
Steps = list[dict[str, Any]]


class Finding(Record):
    code: Shared[str]
    severity: Shared[Severity]
    values: Shared[dict[str, Any]]
    next_steps: Shared[Steps]
    general_text: Shared[str]  # quotes no cell
    text: str = ""

    def __post_init__(self) -> None:
        self.text = self.text or self.general_text

    @property
    def needs_attention(self) -> bool:
        return self.severity in ("fault", "caution")


def finding(severity: Severity) -> Callable[[Callable[P, str]], Callable[P, Finding]]:
    """Makes a finding of the function that words it, whose name is the code and whose arguments are
    the values.

    Whatever may quote a cell is a keyword-only argument with a default. It is never stored among
    the values, and the general text is worded without it. An argument named `next_steps` holds the
    settings that are advised.
    """

    def decorate(word: Callable[P, str]) -> Callable[P, Finding]:
        parameters = signature(word)

        @wraps(word)
        def found(*arguments: P.args, **keywords: P.kwargs) -> Finding:
            given = parameters.bind(*arguments, **keywords)
            given.apply_defaults()
            values = dict(zip(given.arguments, given.args))
            steps = values.pop("next_steps", [])
            general: Callable[..., str] = word
            return Finding(word.__name__, severity, values, steps, general(*given.args), word(*arguments, **keywords))

        return found

    return decorate


fault = finding("fault")  # these numbers are wrong, or absent
caution = finding("caution")  # they call for action
answer = finding("answer")  # what an ordinary run concludes
note = finding("note")  # worth a line below the table
detail = finding("detail")  # for the page and the files only


def by_severity(findings: Iterable[Finding | None]) -> list[Finding]:
    """The most severe first, which is the headline. Those of one severity keep their order."""
    return sorted(filter(None, findings), key=lambda one: get_args(Severity).index(one.severity))


def as_text(findings: Iterable[Finding]) -> str:
    return " ".join(one.text for one in findings)


def steps_text(steps: Steps) -> str:
    """As they are typed: "strategy=firth or strategy=map"."""
    return " or ".join(map(as_words, steps))
