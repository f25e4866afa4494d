"""A run that is ready to be logged: what the caller hands to the tracking process."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Record:
    name: str
    folder: str  # holds the artifacts, and nothing else
    params: dict[str, str]
    metrics: list[tuple[str, float, int]]  # key, value and step
    tags: dict[str, str]
    data: dict[str, str] | None = None  # its name and fingerprint
    signature: dict[str, list[str]] | None = None  # the inputs and outputs of the model.json in the folder
    children: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Record:
        record = cls(**fields)
        record.children = [cls.of(child) for child in fields["children"]]
        return record

    def save(self, scratch: str) -> None:
        Path(scratch, "record.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, scratch: str) -> Record:
        return cls.of(json.loads(Path(scratch, "record.json").read_bytes()))
