"""A solver's steps from a cold start, taken only if someone looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitlab.core.compiled import Array
from logitlab.core.objective import Objective
from logitlab.core.solvers import newton


@dataclass(frozen=True, eq=False)
class ColdPath(Sequence[tuple[Array, float, Array]]):
    """A fit borrows its start from earlier work, so its own few steps cannot be compared with another strategy's."""

    objective: Objective
    start: Array
    size: int | None = None  # of theta, if the objective has further parameters after it

    @cached_property
    def _steps(self) -> list[tuple[Array, float, Array]]:
        steps = newton.minimise(self.objective, self.start).path
        return [(theta[: self.size], value, gradient) for theta, value, gradient in steps]

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: Any) -> Any:
        return self._steps[step]
