"""The `eval.*` settings."""

from dataclasses import dataclass
from typing import Any

from logitlab.errors import InputError, listing
from logitlab.settings import as_list, count, number

_NAMED = ("test", "time", "centres", "bootstrap")
_MOST_THRESHOLDS = 100


def checked_thresholds(given: Any) -> tuple[float, ...]:
    listed = as_list(given.tolist() if hasattr(given, "tolist") else given)
    if len(listed) > _MOST_THRESHOLDS:
        raise InputError(f"eval.thresholds takes at most {_MOST_THRESHOLDS} risks; got {len(listed):,}.")
    return tuple(dict.fromkeys(number("Each of eval.thresholds", risk, 0, 1, strict=True) for risk in listed))


@dataclass(frozen=True, eq=False)
class Scheme:
    folds: int
    repeats: int | None
    test_rows: int
    test: Any = None  # a path or a frame
    time: str | None = None
    centres: str | None = None
    bootstrap: int | None = None
    thresholds: Any = ()

    def __post_init__(self) -> None:
        if count("eval.folds", self.folds, 0, 1000) == 1:
            raise InputError("eval.folds must be 2 or more, or 0 to skip evaluation; got 1.")
        count("eval.test_rows", self.test_rows, 100, 10**7)
        if self.repeats is not None:
            count("eval.repeats", self.repeats, 1, 1000)
        if self.bootstrap is not None:
            count("eval.bootstrap", self.bootstrap, 2, 100_000)
        if len(self._chosen) > 1:
            raise InputError(f"Choose one validation, not {listing(f'eval.{name}' for name in self._chosen)}.")
        if self._chosen and self.repeats is not None:
            raise InputError(f"eval.repeats is for random folds, which eval.{self.kind} replaces.")
        if self.kind == "time" and not self.folds:
            raise InputError("eval.time needs eval.folds, the number of periods, to be 2 or more.")
        if self.risk_thresholds and self.kind is None:
            raise InputError("eval.thresholds needs held-out rows, so eval.folds must be 2 or more.")

    @property
    def _chosen(self) -> list[str]:
        return [name for name in _NAMED if getattr(self, name) is not None]

    @property
    def kind(self) -> str | None:
        """The validation that was named, or else "folds"; None if there is to be no evaluation."""
        if self._chosen:
            return self._chosen[0]
        return "folds" if self.folds else None

    @property
    def risk_thresholds(self) -> tuple[float, ...]:
        return checked_thresholds(self.thresholds)

    @property
    def aside(self) -> dict[str, str]:
        """The columns to read that are not predictors, each with its kind."""
        return {str(getattr(self, kind)): kind for kind in self._chosen if kind in ("time", "centres")}
