from typing import Any

from logitlab.config.schema import EvalSettings

Scheme = EvalSettings  # TRANSITION


def checked_thresholds(given: Any) -> tuple[float, ...]:
    return EvalSettings.of({"thresholds": given}).thresholds
