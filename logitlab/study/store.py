"""TRANSITION: for tasks.py, until it calls running.py."""

from typing import Any

from logitlab.study import running


class Store:
    def __init__(self, folder: Any, plan: Any) -> None:
        self.folder, self.plan = folder, plan

    def finished(self) -> Any:
        return running._finished(self.folder, self.plan)


def stored(folder: Any) -> Any:
    manifest = running._manifest_in(folder)
    return manifest.plan(), manifest.command, folder


def opened(folder: Any, design: Any, changes: Any) -> Any:
    store: Any = Store(folder, running._planned(folder, running.Spec(changes)))
    vars(store.plan)["replicates"] = store.plan.experiment.replicates
    store.changes = changes
    return store
