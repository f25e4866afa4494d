"""What a comparison, a calibration and a study give back. Each pickles, saves itself and shows its report."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from logitlab import files
from logitlab.folder import Folder
from logitlab.model.analysis import forwarded
from logitlab.store.records import as_dict, shareable

if TYPE_CHECKING:
    import pandas as pd

    from logitlab.model.model import Model


def _rows_frame(rows: Any) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(as_dict(rows))


class Reported:
    FILES: ClassVar[tuple[str, ...]]

    command: str = forwarded("content.command")

    def __init__(self, content: Any, model: Model | None = None) -> None:
        self.content = content  # its record
        self.model = model  # of a calibration: the recalibrated one, if an update was asked for

    @property
    def headline(self) -> str:
        return self.content.findings[0].text

    @property
    def needs_attention(self) -> bool:
        return self.content.findings[0].needs_attention

    def shared(self) -> Self:
        """With only what may go to a tracking store."""
        return type(self)(shareable(self.content))

    def html(self) -> str:
        raise NotImplementedError

    def write_numbers(self, folder: Path) -> None:
        raise NotImplementedError

    def write_page(self, folder: Path) -> None:
        files.write_text(folder / "report.html", self.html())

    def save(self, folder: str | Path) -> list[Path]:
        """Write the files that the command line would."""
        out = Folder(folder, holds_study=isinstance(self, Study))
        with out.replacing() as staging:
            self.write_numbers(staging)
            self.write_page(staging)
        return out.written

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles and the notebook's apart.
        frame = f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'
        return f"<p>{escape(repr(self))}</p>{frame}"


class Comparison(Reported):
    FILES = ("comparison.json", "summary.csv", "report.html")

    best: str | None = forwarded("content.verdict.best")

    @property
    def verdict(self) -> str:
        return " ".join(self.content.verdict.sentences)

    def _summary_rows(self) -> list[dict[str, Any]]:
        from logitlab.evaluation.comparison import summary_rows

        return summary_rows(self.content.results)

    @property
    def summary(self) -> pd.DataFrame:
        return _rows_frame(self._summary_rows())

    @property
    def differences(self) -> pd.DataFrame:
        return _rows_frame(self.content.verdict.differences)

    def html(self) -> str:
        from logitlab.report.pages import comparison_page

        return comparison_page(self.content)

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "comparison.json", self.content)
        files.write_csv(folder / "summary.csv", self._summary_rows())

    def __repr__(self) -> str:
        return self.verdict


class Calibration(Reported):
    FILES = ("result.json", "report.html")

    metrics: dict[str, float] = forwarded("content.metrics")
    metric_intervals: dict[str, list[float]] = forwarded("content.metric_intervals")
    finding: str = forwarded("content.finding")
    calibration_verdict: str = forwarded("content.calibration_verdict")
    faults: list[str] = forwarded("content.faults")

    def html(self) -> str:
        from logitlab.report.pages import calibration_page

        return calibration_page(self.content)

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "result.json", self.content)
        if self.model is not None:
            self.model.save(folder / "model.json")

    def __repr__(self) -> str:
        return self.finding


class Study(Reported):
    FILES = ("summary.csv", "findings.txt", "command.txt", "report.html", "figure.png")

    answer: str = forwarded("content.answer")
    findings: list[str] = forwarded("content.lines")  # the answer, and then what each figure shows

    @property
    def summary(self) -> pd.DataFrame:
        return _rows_frame(self.content.rows)

    def html(self) -> str:
        from logitlab.report.pages import study_page

        return study_page(self.content)[0]

    def write_numbers(self, folder: Path) -> None:
        files.write_csv(folder / "summary.csv", self.content.rows, digits=6)
        lines = [self.content.title, f"{self.content.replicates} replicates", *self.findings, ""]
        files.write_text(folder / "findings.txt", "\n".join(lines))
        files.write_text(folder / "command.txt", self.command + "\n")

    def write_page(self, folder: Path) -> None:
        from logitlab.report.pages import study_page

        page, picture = study_page(self.content)
        files.write_text(folder / "report.html", page)
        if picture is not None:
            (folder / "figure.png").write_bytes(picture)

    def __repr__(self) -> str:
        return self.answer
