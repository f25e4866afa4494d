from typing import Any

from logitlab.config import spec


class Spec(spec.Spec):  # TRANSITION
    def lineup(self, **further: Any) -> Any:
        from logitlab.methods.lineup import lineup

        return lineup(self.changes["strategies"], self.changes, **further)

    @property
    def engine(self) -> Any:
        from logitlab.evaluation.execution import Engine

        return Engine(**self.parallel.as_dict())

    def __getitem__(self, key: str) -> Any:
        return getattr(self.settings, key)
