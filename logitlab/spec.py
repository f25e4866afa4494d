"""One run's settings, checked once. The command line, Python, the estimator and a study all build this."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from logitlab import recorded, usage
from logitlab.errors import InputError
from logitlab.provenance import versions
from logitlab.settings import Settings, checked_seed, choice, group_defaults, merged, root_defaults
from logitlab.usage import Changes, under

if TYPE_CHECKING:
    from logitlab.evaluation.execution import Engine
    from logitlab.evaluation.scheme import Scheme
    from logitlab.methods.entry import Entry

_OF_THE_ENTRY = ("strategy", "strategies", "prior", "corrections", "correction", "repair", "smote_amount", "multiclass")


@dataclass(frozen=True, eq=False)
class Spec:
    """Each part is checked, and its modules imported, when it is first read."""

    changes: Changes
    flags: tuple[str, ...] | None = None  # of the command line that gave it; None if Python did

    def __post_init__(self) -> None:
        usage.check_used(self.task, self.changes)
        if self.task != "experiment":
            _ = self.seed, self.data

    def __getitem__(self, key: str) -> Any:
        """A setting outside the groups."""
        return self.changes.get(key, root_defaults()[key])

    def group(self, group: str, implied: str | None = None) -> Settings:
        own = under(group, self.changes)
        if group not in usage.GROUPS:
            return merged(group, root_defaults()[group], own)
        name = self.changes.get(group, implied or root_defaults()[group]["name"])
        usage.check_in_option(group, name, own)
        return group_defaults(group, name) | own

    @cached_property
    def task(self) -> str:
        task = choice("task", self["task"], usage.TASKS)
        if self["experiment"] is None:
            return task
        if task != "fit":
            raise InputError("An experiment takes no task. To rebuild its report, use task=report study=FOLDER.")
        return "experiment"

    @cached_property
    def seed(self) -> int:
        return checked_seed(self["seed"])

    @cached_property
    def data(self) -> Settings:
        own = under("data", self.changes)
        if "_target_" in own:  # a user's function, which takes whatever is not a table's setting
            return group_defaults("data", "file") | own
        return self.group("data", "file" if "path" in own else None)

    @cached_property
    def entries(self) -> list[Entry]:
        from logitlab.methods.entry import SHARED, Entry, as_mapping

        if self.task == "compare":
            return self.lineup()
        own = under("strategy", self.changes)
        default = {} if own.keys() & {"_target_", "column", "estimator"} else root_defaults()["strategy"]["name"]
        shared = {key: self[key] for key in SHARED}
        return [
            Entry.of(as_mapping(self.changes.get("strategy", default)) | own, under("prior", self.changes), **shared)
        ]

    def lineup(self, **further: Any) -> list[Entry]:
        from logitlab.methods.lineup import lineup

        return lineup(self["strategies"], self.changes, **further)

    def check_honoured(self) -> None:
        from logitlab.methods.lineup import check_honoured

        check_honoured(self.entries, self.changes)

    @cached_property
    def scheme(self) -> Scheme:
        from logitlab.evaluation.scheme import Scheme

        return Scheme(**self.group("eval"))

    @cached_property
    def engine(self) -> Engine:
        from logitlab.evaluation.execution import Engine

        return Engine(**self.group("parallel"))

    @property
    def command(self) -> str:
        if self.flags is None:
            return recorded.call(self.task, self.changes)
        return recorded.command(self.changes, self.flags)

    @property
    def provenance(self) -> Settings:
        return {"command": self.command, "versions": versions()}

    def for_entry(self, entry: Entry) -> Spec:
        """The fit of one entry of a comparison."""
        kept = {key: value for key, value in self.changes.items() if key.partition(".")[0] not in _OF_THE_ENTRY}
        kept.pop("task", None)
        if self.flags is None:  # a Python fit is evaluated only if it is told how
            kept = {key: value for key, value in kept.items() if not key.startswith("eval.")}
        risks = [other.target for other in self.entries if other.name == "column" and other is not entry]
        if risks and kept.get("data.formula") is None:
            kept["data.exclude"] = [*(kept.get("data.exclude") or ()), *risks]
        return Spec(kept | entry.changed_settings(), self.flags)

    @property
    def params(self) -> Settings:
        """The settings with their defaults filled in, for the tracker. A table or an object is left out."""
        found = {"task": self.task, "seed": self.seed, "data": self.data["name"]}
        found |= {f"data.{key}": value for key, value in self.data.items() if key != "name"}
        if self.task in ("fit", "compare"):
            found |= {f"eval.{key}": value for key, value in self.group("eval").items()} | {
                "interval": self["interval"]
            }
        found |= {key: value for key, value in self.changes.items() if key.partition(".")[0] not in usage.RUNNING}
        tables = ("data.path", "eval.test", "model")
        return {
            key: value
            for key, value in found.items()
            if isinstance(value, str if key in tables else object) and value is not None
        }
