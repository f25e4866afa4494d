"""A sweep's folder. One bad job does not end it, and it closes with a page of all the jobs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from logitlab import files, recorded
from logitlab.cli import arguments, interrupts
from logitlab.cli.arguments import Arguments
from logitlab.cli.job import new_folder
from logitlab.errors import InputError
from logitlab.folder import Folder
from logitlab.provenance import versions
from logitlab.tracking.client import redacted

_OWN_FILES = ("report.html", "jobs.csv")


@dataclass(frozen=True)
class Sweep:
    folder: Path
    scratch: Path  # Hydra's. A launcher may run a job in another process, so each leaves a note here.

    @contextmanager
    def job(self, number: int, name: str, out: str | None) -> Iterator[Path]:
        from logitlab.cli import terminal

        (self.scratch / "multirun.yaml").unlink(missing_ok=True)  # it holds any password among the settings
        folder, message = Folder((Path(out).expanduser() if out else self.folder) / name), ""
        if any("error.txt" in run for run in folder.runs()):
            (folder.path / "error.txt").unlink()
        try:
            yield folder.path
        except Exception as error:
            interrupts.check()
            message = redacted(str(error) if isinstance(error, InputError) else repr(error))
            with suppress(InputError), folder.writing(["error.txt", "report.html"]):
                files.write_text(folder.path / "error.txt", f"{message}\n")
            terminal.say(f"Error: {message}", console=terminal.err)
        files.write_text(self.scratch / f"{number:09}.job", f"{folder.path}\n{message}")


def _close(jobs: list[tuple[Path, str]], typed: Arguments) -> None:
    from logitlab.cli import terminal, tracked

    out, folders = Folder(jobs[0][0].parent), [folder for folder, _ in jobs]
    provenance = {"command": recorded.command(typed.given, typed.flags), "versions": versions()}
    adopted = [f"{folder.name}/{name}" for folder in folders for run in Folder(folder).runs() for name in run]
    with out.writing(_OWN_FILES, adopted):
        files.write_csv(out.path / "jobs.csv", [{"folder": folder.name, "error": error} for folder, error in jobs])
        page = tracked.sweep_page(out.path, folders, provenance)
    if page is not None:
        terminal.say("", f"All runs side by side: {page}")
    if failed := [error for _, error in jobs if error]:
        raise InputError(f"{len(failed)} of the sweep's jobs could not run. The first: {failed[0]}")


@contextmanager
def sweeping(typed: Arguments) -> Iterator[Sweep]:
    hydras = (word.partition("=")[2] for word in typed.overrides if word.startswith("hydra.sweep.dir="))
    chosen = typed.given.get("out") or next(hydras, None)
    out = Folder(arguments.unquoted(chosen) if chosen else new_folder("sweep"))
    out.check(_OWN_FILES)
    fresh = not (chosen and out.path.exists())
    out.path.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".sweep-", dir=out.path) as scratch:
            yield Sweep(out.path, Path(scratch))
            notes = [path.read_text("utf-8").partition("\n") for path in sorted(Path(scratch).glob("*.job"))]
        if notes:
            _close([(Path(folder), error) for folder, _, error in notes], typed)
    finally:
        if fresh:
            out.discard()
