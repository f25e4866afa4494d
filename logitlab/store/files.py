"""Writing results: strict JSON, CSV that a spreadsheet cannot run, and folders where a run replaces
another whole."""

import codecs
import csv
import hashlib
import io
import json
import os
import platform
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

import logitlab
from logitlab.errors import InputError
from logitlab.store.records import as_json

# Starts that a spreadsheet takes for a formula. A plain signed number is harmless.
FORMULA_START = r"^[=+\-@\t\r]"
PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*(e[+-]?\d+)?|inf)$"


def _placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block ends normally."""
    scratch = _placed(path).with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    lines = (
        f" {json.dumps(key)}: {json.dumps(item, allow_nan=False, ensure_ascii=False)}"
        for key, item in as_json(content).items()
    )
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def inert(cell: Any) -> Any:
    if isinstance(cell, str) and re.match(FORMULA_START, cell) and not re.match(PLAIN_NUMBER, cell):
        return "'" + cell
    return cell


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow(inert(as_json(cell)) for cell in row)
    return text.getvalue()


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], digits: int = 17) -> None:
    def rounded(cell: Any) -> Any:
        return float(f"{cell:.{digits}g}") if isinstance(cell, float) else cell

    write_text(path, csv_text([rows[0], *(map(rounded, row.values()) for row in rows)]))


_OWN = ".logitlab"  # how the names of the list, the lock and the staging folder begin
_BLOCK = 2**20  # bytes

Marks = dict[str, str]  # of a run's files, by their paths within the folder


def _mark(path: Path) -> str:
    """Enough to tell a file from one that has been put in its place. Empty if there is no such
    file."""
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size}-{zlib.crc32(file.read(_BLOCK)):x}"
    except OSError:
        return ""


def _stored(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        content = json.loads(path.read_bytes())
        if str(content.get("format")).startswith("logitlab "):
            return content
    return {}


def _declare_encoding(path: Path) -> None:
    """Excel reads UTF-8 only after a byte-order mark. An ASCII file needs none, which spares other
    readers."""
    with path.open("rb") as file:
        if all(block.isascii() for block in iter(lambda: file.read(_BLOCK), b"")):
            return
    with replacing(path) as scratch, scratch.open("wb") as marked, path.open("rb") as file:
        marked.write(codecs.BOM_UTF8 + file.read(_BLOCK).removeprefix(codecs.BOM_UTF8))
        shutil.copyfileobj(file, marked)


class Folder:
    def __init__(
        self,
        path: str | Path,
        inputs: Iterable[Any] = (),
        *,
        holds_study: bool = False,
    ) -> None:
        self.path = Path(path).expanduser()
        self.written: list[Path] = []
        self._inputs = [Path(source).expanduser() for source in inputs if source]
        self._holds_study = holds_study

    def runs(self) -> list[Marks]:
        """What logitlab wrote here, and has not been changed since."""
        runs = []
        for listed in _stored(self.path / f"{_OWN}.json").get("runs", []):
            inside = filter(self._holds, listed)
            runs.append({name: listed[name] for name in inside if _mark(self.path / name) == listed[name]})
        return [run for run in runs if run]

    def _holds(self, name: str) -> bool:
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())

    def _list(self, runs: list[Marks]) -> None:
        write_json(self.path / f"{_OWN}.json", {"format": "logitlab folder", "format_version": 1, "runs": runs})

    def check(self, names: Sequence[str]) -> None:
        """Refuse to write these files if that would cost the user anything."""
        replaced = [name for run in self.runs() if run.keys() & names for name in run]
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
    def replacing(self, adopted: Sequence[str] = ()) -> Iterator[Path]:
        """Yield an empty folder. What the block writes there replaces the earlier run, whole or not
        at all.

        `adopted` are files of this run that are in place already, as those of a sweep's jobs are.
        """
        scratch = self.path / f"{_OWN}.staging"
        with FileLock(_placed(self.path / f"{_OWN}.lock")):
            shutil.rmtree(scratch, ignore_errors=True)  # of a run that was killed
            (scratch / "new").mkdir(parents=True)
            try:
                yield scratch / "new"
            except Exception:
                # With nothing to protect, the numbers are worth having without their page.
                if not self.runs():
                    self._commit(scratch, adopted)
                raise
            else:
                self._commit(scratch, adopted)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def _commit(self, scratch: Path, adopted: Sequence[str]) -> None:
        new = scratch / "new"
        for path in new.glob("*.csv"):
            _declare_encoding(path)
        files = sorted(path for path in new.rglob("*") if path.is_file())
        staged = {path.relative_to(new).as_posix(): _mark(path) for path in files}
        self.check(list(staged))
        runs = self.runs()
        earlier = [run for run in runs if run.keys() & staged]
        outgoing = {name for run in earlier for name in run}.difference(adopted)
        own = staged | {name: _mark(self.path / name) for name in adopted}
        # So that, if this is killed, the files of both runs are known as logitlab's.
        self._list([*runs, own])
        moves = [(self.path / name, scratch / "earlier" / name) for name in outgoing]
        _move_all(moves + [(new / name, self.path / name) for name in staged])
        self._list([*(run for run in runs if run not in earlier), own])
        self.written = [self.path / name for name in staged]
        for subfolder in sorted({(self.path / name).parent for name in outgoing} - {self.path}, reverse=True):
            Folder(subfolder).discard()

    def discard(self) -> None:
        """Remove the folder if it holds nothing but logitlab's own bookkeeping."""
        with suppress(OSError):
            if all(path.name.startswith(_OWN) for path in self.path.iterdir()):
                for path in self.path.iterdir():
                    path.unlink()
                self.path.rmdir()


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Or none: a file may be locked, as Excel locks one on Windows, and those before it are then
    put back."""
    done = []
    try:
        for source, target in moves:
            source.replace(_placed(target))
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


@cache
def versions() -> dict[str, str]:
    """`source` is a digest of logitlab's own code, which tells two checkouts of one version
    apart."""
    digest = hashlib.sha256()
    for path in sorted(Path(logitlab.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    own = {
        "logitlab": logitlab.__version__,
        "source": digest.hexdigest()[:12],
        "python": platform.python_version(),
    }
    return own | {name: metadata.version(name) for name in ("numpy", "scipy", "numba", "pymc", "nutpie")}
