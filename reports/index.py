"""Rewrite README.md here from the findings that each experiment generated."""

import re
from pathlib import Path

HERE = Path(__file__).parent
INTRODUCTION = """# Reports

Each folder is the output of the experiment of that name in [experiments/](../experiments). `make reports` regenerates
them all, and this page. Each section is that study's answer, computed from its results.
"""


def section(folder: Path) -> str:
    title, replicates, lead, *_ = (folder / "findings.txt").read_text("utf-8").splitlines()
    command = (folder / "command.txt").read_text("utf-8").strip()
    version = re.findall(r"logitlab \d+\.\d+\.\d+", (folder / "report.html").read_text("utf-8"))[-1]
    name = folder.name
    return (
        f"\n## {title}\n\n{lead}\n\n![{title}]({name}/figure.png)\n\n"
        f"[Report]({name}/report.html), [summary]({name}/summary.csv); {replicates}, "
        f"from `{command}` under {version}.\n"
    )


if __name__ == "__main__":
    sections = (section(path.parent) for path in sorted(HERE.glob("*/findings.txt")))
    (HERE / "README.md").write_text(INTRODUCTION + "".join(sections), "utf-8")
