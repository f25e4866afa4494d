"""Run every benchmark and rewrite the tables in docs/speed.md, or run the named ones and only print."""

import os
import platform
import re
import sys
import warnings
from importlib import import_module, metadata
from pathlib import Path

SUITES = (
    "point_fits.plain",
    "point_fits.awkward",
    "point_fits.firth",
    "point_fits.diagnosis",
    "lasso.path",
    "posterior.sampling",
)
SUITES += (
    "commands.study",
    "commands.scoring",
    "commands.main_command",
    "others.scaling",
    "others.library",
    "others.command_line",
)
PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def main() -> None:
    if any(name in os.environ for name in SLOWING):  # so that every contestant runs at its best
        environment = {name: value for name, value in os.environ.items() if name not in SLOWING}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment)
    from benchmarks.common import Race, duration

    warnings.simplefilter("ignore")
    races = [
        "| Work | logitlab | Fastest peer | Its time | Ratio | Target | Note |",
        "|---|---:|---|---:|---:|---:|---|",
    ]
    timings = ["| Work | Small | Large |", "|---|---:|---:|"]
    for suite in SUITES:
        if sys.argv[1:] and not any(word in suite for word in sys.argv[1:]):
            continue
        module, function = suite.split(".")
        for row in getattr(import_module(f"benchmarks.{module}"), function)():
            table, cells = timings, row
            if isinstance(row, Race):
                ratio = row.theirs / row.ours
                target = f"{row.target:g}x{' (missed)' * (ratio < row.target)}"
                table, cells = (
                    races,
                    (
                        row.work,
                        duration(row.ours),
                        row.peer,
                        duration(row.theirs),
                        f"**{ratio:.2f}x**" if ratio < 3 else f"**{ratio:.1f}x**",
                        target,
                        row.note,
                    ),
                )
            table.append(f"| {' | '.join(cells)} |")
            print(table[-1], flush=True)
    if not sys.argv[1:]:
        libraries = ", ".join(
            f"{name} {metadata.version(name)}"
            for name in ("numba", "scikit-learn", "glum", "statsmodels", "firthmodels", "pymc", "nutpie")
        )
        machine = (
            f"Measured on {os.cpu_count()} {platform.machine()} cores with Python "
            f"{platform.python_version()}, {libraries}."
        )
        page = PAGE.read_text("utf-8")
        for name, lines in (("races", [machine, "", *races]), ("timings", timings)):
            page = re.sub(f"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", "\n".join([*lines, ""]), page, count=1)
        PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
