"""Run benchmark suites, and rewrite their rows in docs/speed.md."""

import argparse
import os
import platform
import re
import sys
import time
import traceback
import warnings
from importlib import import_module, metadata
from pathlib import Path

from benchmarks import common
from benchmarks.common import Race, Timing, duration

SUITES = (
    "tables.levels",
    "tables.sparse_map",
    "lasso.sparse_net",
    "point_fits.plain",
    "point_fits.awkward",
    "point_fits.default_prior",
    "point_fits.firth",
    "inference.profiles",
    "inference.default_limits",
    "point_fits.diagnosis",
    "lasso.path",
    "groups.one_factor",
    "groups.nested",
    "inference.bootstrap",
    "inference.imputation",
    "others.imputations",
    "audit_check.audit",
    "posterior.sampling",
    "posterior.learnt",
    "posterior.command",
    "commands.study",
    "commands.scoring",
    "commands.main_command",
    "first_runs.commands",
    "others.scaling",
    "tables.many_rows",
    "others.library",
    "others.command_line",
    "features.in_python",
    "features.as_commands",
)
PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
LIBRARIES = ("numba", "scikit-learn", "glum", "statsmodels", "firthmodels", "gpboost", "pymc", "nutpie")
TABLES = {Race: "races", Timing: "timings"}


def line_of(row: Race | Timing, suite: str) -> str:
    """A row of a Markdown table. A comment in its first cell names the suite that may replace it."""
    cells = list(row[1:])
    if isinstance(row, Race):
        ratio = row.theirs / row.ours
        shown = f"**{ratio:.2f}x**" if ratio < 3 else f"**{ratio:.1f}x**"
        target = f"{row.target:.2g}x (missed)" if ratio < row.target else f"{row.target:.2g}x"
        cells = [duration(row.ours), row.peer, duration(row.theirs), shown, target, row.note]
    return f"| {row.work} <!-- {suite} --> | {' | '.join(map(str, cells))} |"


def updated(page: str, suite: str, rows: list[Race | Timing]) -> str:
    def place(line: str) -> int:
        named = re.search(r"<!-- (\S+) -->", line)
        return SUITES.index(named[1]) if named else -1  # the header comes first

    for kind, name in TABLES.items():
        before, table, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", page, maxsplit=1)
        lines = [line for line in table.splitlines() if f"<!-- {suite} -->" not in line]
        lines += [line_of(row, suite) for row in rows if isinstance(row, kind)]
        page = before + "\n".join([*sorted(lines, key=place), after])
    return page


def with_machine(page: str) -> str:
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES)
    machine = f"{os.cpu_count()} {platform.machine()} cores with Python {platform.python_version()}, {libraries}."
    return re.sub("(?m)^Measured on .*", f"Measured on {machine}", page)


def run_suite(suite: str) -> list[Race | Timing]:
    module, function = suite.split(".")
    rows, start = [], time.perf_counter()
    for row in getattr(import_module(f"benchmarks.{module}"), function)():
        rows.append(row)
        print(line_of(row, suite), flush=True)
    print(f"{suite} took {time.perf_counter() - start:.0f} s", flush=True)
    return rows


def main() -> None:
    if any(name in os.environ for name in SLOWING):  # so that every contestant runs at its best
        environment = {name: value for name, value in os.environ.items() if name not in SLOWING}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"Suites: {' '.join(SUITES)}")
    parser.add_argument("words", nargs="*", help="run only the suites whose names hold one of these")
    parser.add_argument("--smoke", action="store_true", help="use few rows and single runs, and write nothing")
    parser.add_argument("--print", action="store_true", help="write nothing")
    options = parser.parse_args()
    chosen = [suite for suite in SUITES if not options.words or any(word in suite for word in options.words)]
    if not chosen:
        parser.error("no suite has such a name")
    common.smoke, failed = options.smoke, []
    warnings.simplefilter("ignore")
    for suite in chosen:
        try:
            rows = run_suite(suite)
        except Exception:  # the other suites are still worth their time
            traceback.print_exc()
            failed.append(suite)
            continue
        if not (options.smoke or options.print):
            PAGE.write_text(with_machine(updated(PAGE.read_text("utf-8"), suite, rows)), "utf-8")
    if failed:
        sys.exit(f"These suites failed, and their rows are as they were: {', '.join(failed)}")


if __name__ == "__main__":
    main()
