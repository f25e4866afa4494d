"""TRANSITION: for tasks.py, until it calls running.py."""

from typing import Any

from logitlab.study import running
from logitlab.study.figures import check_figures as check_figures


def describe(plan: Any, summary: Any, folder: Any) -> Any:
    found = running.rebuild_study(folder)
    older = {"answer": [found.answer], "published_sentences": [one.text for one in found.agreement]}
    return dict(found) | older | {"format": "logitlab study", "scenarios": range(found.scenarios)}
