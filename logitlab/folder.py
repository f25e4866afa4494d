"""A folder of results. A run replaces the one before it whole, and touches no file that logitlab did not write."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from logitlab import files
from logitlab.errors import InputError

MANIFEST = ".logitlab.json"
_WRITING = "being written"  # in place of a mark, so that a killed run's files are still known as logitlab's
_MARKED_BYTES = 2**20

Run = dict[str, str]  # a mark for each file, by its path within the folder


def _mark(path: Path) -> str | None:
    """Enough to tell a file from one that has been put in its place."""
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size}-{zlib.crc32(file.read(_MARKED_BYTES)):x}"
    except OSError:
        return None


def _stored(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        content = json.loads(path.read_bytes())
        if str(content.get("format")).startswith("logitlab "):
            return content
    return {}


def _unlisted_runs(folder: Path) -> list[list[str]]:
    """The files of release 0.1, which kept no list, as far as their content shows."""
    runs = []
    if result := _stored(folder / "result.json"):
        names = ["result.json", "report.html"]
        if "strategy" in result:
            sampled = result["strategy"] in ("laplace", "posterior")
            optional = {"draws.nc": sampled, "influence.csv": result.get("influence")}
            names += ["coefficients.csv", "model.json", *(name for name, written in optional.items() if written)]
        runs.append(names)
    if _stored(folder / "comparison.json"):
        runs.append(["comparison.json", "summary.csv", "report.html"])
    if _stored(folder / "study.json"):
        runs.append(["summary.csv", "findings.txt", "command.txt", "report.html", "figure.png"])
    for name, sign in (("predictions.csv", b"note,row\n"), ("report.html", b"<title>Runs side by side")):
        with suppress(OSError), (folder / name).open("rb") as file:
            if sign in file.read(4096):
                runs.append([name])
    return runs


class Folder:
    def __init__(self, path: str | Path, inputs: Iterable[Any] = (), *, holds_study: bool = False) -> None:
        self.path, self._holds_study = Path(path).expanduser(), holds_study
        self._inputs = [Path(source).expanduser() for source in inputs if isinstance(source, str | os.PathLike)]

    def runs(self) -> list[Run]:
        """What logitlab wrote here, and has not been changed since."""
        if (self.path / MANIFEST).exists():
            listed = _stored(self.path / MANIFEST).get("runs", [])
        else:
            listed = [dict.fromkeys(names, _WRITING) for names in _unlisted_runs(self.path)]
        inside = ({name: mark for name, mark in run.items() if self._holds(name)} for run in listed)
        marked = (
            {name: now for name, mark in run.items() if (now := _mark(self.path / name)) and mark in (now, _WRITING)}
            for run in inside
        )
        return [run for run in marked if run]

    def existing(self, names: Sequence[str]) -> list[Path]:
        return [self.path / name for name in names if (self.path / name).exists()]

    def _holds(self, name: str) -> bool:
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())

    def check(self, names: Sequence[str]) -> None:
        """Refuse to write these files if that would cost the user anything."""
        runs = self.runs()
        replaced = [name for run in runs if run.keys() & names for name in run]
        for name in (*names, *replaced):
            path = self.path / name
            for source in self._inputs:
                if path.exists() and source.exists() and path.samefile(source):
                    raise InputError(f"The results would overwrite the input {source}. Choose another out.")
            if os.path.lexists(path) and name not in replaced:
                raise InputError(
                    f"The results would overwrite {path}, which logitlab did not write. Move it, or choose another out."
                )
        if not self._holds_study and "report.html" in names and _stored(self.path / "study.json"):
            raise InputError(f"{self.path} holds a study. Choose another out.")

    @contextmanager
    def writing(self, names: Sequence[str], adopted: Sequence[str] = ()) -> Iterator[None]:
        """The block writes `names`, each through `files.replacing`. `adopted` are this run's files in subfolders."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".logitlab.lock"):
            self.check(names)
            runs, before = self.runs(), {name: self._identity(name) for name in names}
            self._list([*runs, dict.fromkeys(names, _WRITING)])
            try:
                yield
            finally:
                written = [name for name in names if self._identity(name) != before[name]]
                if written:
                    earlier = [run for run in runs if run.keys() & names]
                    self._remove({name for run in earlier for name in run}.difference(written, adopted))
                    own = {name: str(_mark(self.path / name)) for name in (*written, *adopted)}
                    runs = [*(run for run in runs if run not in earlier), own]
                self._list(runs)

    def _identity(self, name: str) -> tuple[int, int] | None:
        with suppress(OSError):
            status = (self.path / name).stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _list(self, runs: list[Run]) -> None:
        files.write_json(self.path / MANIFEST, {"format": "logitlab folder", "format_version": 1, "runs": runs})

    def _remove(self, names: set[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for job in {(self.path / name).parent for name in names} - {self.path}:
            if not Folder(job).runs():
                Folder(job).discard()

    def discard(self) -> None:
        """Remove the folder if it holds nothing but logitlab's own bookkeeping."""
        with suppress(OSError):
            if all(path.name.startswith(".logitlab.") for path in self.path.iterdir()):
                for path in self.path.iterdir():
                    path.unlink()
                self.path.rmdir()
