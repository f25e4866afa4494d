"""What a comparison, a calibration and a study give back. Each pickles, saves itself and shows its report."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from logitlab import files
from logitlab.folder import Folder
from logitlab.store.records import as_dict

if TYPE_CHECKING:
    import pandas as pd

    from logitlab.model.model import Model


def _frame(rows: Any) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows)


@dataclass(frozen=True, eq=False, repr=False)
class Reported:
    content: Any
    FILES: ClassVar[tuple[str, ...]]

    @property
    def command(self) -> str:
        return self.content["command"]

    def html(self) -> str:
        raise NotImplementedError

    def write_numbers(self, folder: Path) -> None:
        raise NotImplementedError

    def write_page(self, folder: Path) -> None:
        files.write_text(folder / "report.html", self.html())

    def save(self, folder: str | Path) -> list[Path]:
        """Write the files that the command line would."""
        out = Folder(folder, holds_study=isinstance(self, Study))
        with out.writing(self.FILES):
            self.write_numbers(out.path)
            self.write_page(out.path)
        return out.existing(self.FILES)

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles and the notebook's apart.
        frame = f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'
        return f"<p>{escape(repr(self))}</p>{frame}"


class Comparison(Reported):
    FILES = ("comparison.json", "summary.csv", "report.html")

    @property
    def best(self) -> str | None:
        return self.content.verdict.best

    @property
    def verdict(self) -> str:
        return " ".join(self.content.verdict.sentences)

    def _summary_rows(self) -> list[dict[str, Any]]:
        from logitlab.evaluation.comparison import summary_rows

        return summary_rows(self.content["results"])

    @property
    def summary(self) -> pd.DataFrame:
        return _frame(self._summary_rows())

    @property
    def differences(self) -> pd.DataFrame:
        return _frame(as_dict(self.content.verdict.differences))

    def html(self) -> str:
        from logitlab.report.pages import comparison_page

        return comparison_page(self.content)

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "comparison.json", self.content)
        files.write_csv(folder / "summary.csv", self._summary_rows())

    def __repr__(self) -> str:
        return self.verdict


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Reported):
    model: Model | None = None  # the recalibrated one, if an update was asked for

    @property
    def FILES(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("result.json", "report.html", *(() if self.model is None else ["model.json"]))

    @property
    def metrics(self) -> dict[str, float]:
        return self.content["metrics"]

    @property
    def metric_intervals(self) -> dict[str, list[float]]:
        return self.content["metric_intervals"]

    @property
    def finding(self) -> str:
        return self.content["finding"]

    @property
    def calibration_verdict(self) -> str:
        return self.content["calibration_verdict"]

    @property
    def faults(self) -> list[str]:
        return self.content["faults"]

    def html(self) -> str:
        from logitlab.report.pages import calibration_page

        return calibration_page(self.content)

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "result.json", self.content)
        if self.model is not None:
            self.model.save(folder / "model.json")

    def __repr__(self) -> str:
        return self.finding


@dataclass(frozen=True, eq=False, repr=False)
class Study(Reported):
    rows: tuple[dict[str, Any], ...] = ()  # of summary.csv
    FILES = ("summary.csv", "findings.txt", "command.txt", "report.html", "figure.png")

    @property
    def summary(self) -> pd.DataFrame:
        return _frame(list(self.rows))

    @property
    def answer(self) -> str:
        return " ".join(self.content["answer"])

    @property
    def findings(self) -> list[str]:
        """The answer, and then what each figure shows."""
        shown = (" ".join(figure["sentences"]) for figure in self.content["figures"])
        return [self.answer, *shown, *self.content["published_sentences"]]

    def html(self) -> str:
        from logitlab.report.pages import study_page

        return study_page(dict(self.content))[0]

    def write_numbers(self, folder: Path) -> None:
        spec = self.content["spec"]
        files.write_csv(folder / "summary.csv", self.rows, digits=6)
        lines = [spec["title"], f"{spec['replicates']} replicates", *self.findings, ""]
        files.write_text(folder / "findings.txt", "\n".join(lines))
        files.write_text(folder / "command.txt", self.command + "\n")

    def write_page(self, folder: Path) -> None:
        from logitlab.report.pages import study_page

        page, picture = study_page(dict(self.content))
        files.write_text(folder / "report.html", page)
        if picture is not None:
            with files.replacing(folder / "figure.png") as scratch:
                scratch.write_bytes(picture)

    def __repr__(self) -> str:
        return self.answer
