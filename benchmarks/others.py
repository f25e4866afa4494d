"""Work with no like-for-like peer, on a small input and a large one."""

import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scipy.special import expit

import logitlab
from benchmarks.commands import mixed_frame
from benchmarks.common import Race, Timing, duration, logistic_data, run, sized, timed
from logitlab import LogitClassifier

SMALL, LARGE = 1_000, 100_000
FIXED = {"prior_sd": 2.5, "standardize": True}


def scaling() -> Iterator[Timing]:
    times, memory = [], []
    for n in (1_000_000, 10_000_000):
        X, y = logistic_data(sized(n), 50)
        times.append(duration(timed(lambda: LogitClassifier().fit(X, y))))  # noqa: B023
        tracemalloc.start()
        LogitClassifier().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        memory.append(f"{peak / 1e6:.0f} MB, {peak / X.nbytes:.0%} of X")
    yield Timing("MAP at 1,000,000 x 50 and 10,000,000 x 50", *times)
    yield Timing("Its peak extra memory", *memory)


def _with_gaps(frame: Any) -> Any:
    return frame.assign(x0=frame.x0.where(frame.index % 7 > 0), sex=frame.sex.where(frame.index % 11 > 0))


def imputations() -> Iterator[Race]:
    frame = mixed_frame(sized(LARGE))
    plain = timed(lambda: logitlab.fit(frame, "y").coefficients)
    ours = timed(lambda: logitlab.fit(_with_gaps(frame), "y", missing="multiple").coefficients, 0, 2)
    yield Race(
        "Twenty imputations of 100,000 rows, two columns with gaps", ours, "twenty plain fits", 20 * plain, 1 / 8
    )


def library() -> Iterator[Timing]:
    frames = [mixed_frame(sized(n)) for n in (SMALL, LARGE)]
    quick = ["mle", "map", "map_tuned", "early_stopping", "firth", "flic"]
    works: dict[str, Callable[[Any], Any]] = {
        "`logitlab.fit`, MAP with the learnt prior": lambda frame: logitlab.fit(frame, "y"),
        "`logitlab.fit`, MAP with a fixed prior": lambda frame: logitlab.fit(frame, "y", **FIXED),
        "The same with a formula and a spline": lambda frame: logitlab.fit(frame, "y ~ . + bs(x0, df=4) - x0", **FIXED),
        "MLE with profile intervals": lambda frame: logitlab.fit(frame, "y", "mle", interval="profile").coefficients,
        "Firth with profile intervals": lambda frame: (
            logitlab.fit(frame, "y", "firth", interval="profile").coefficients
        ),
        "`prior_sd='auto'`": lambda frame: logitlab.fit(frame, "y", prior_sd="auto"),
        "Elastic net, tuned": lambda frame: logitlab.fit(frame, "y", "elastic_net"),
        "Early stopping": lambda frame: logitlab.fit(frame, "y", "early_stopping"),
        "Laplace, learnt prior": lambda frame: logitlab.fit(frame, "y", "laplace"),
        "Laplace, fixed prior": lambda frame: logitlab.fit(frame, "y", "laplace", **FIXED),
        "Adaptive": lambda frame: logitlab.fit(frame, "y", "adaptive"),
        "Softmax MAP, 6 classes, fixed prior": lambda frame: logitlab.fit(frame, "site", multiclass="softmax", **FIXED),
        "Group intercepts": lambda frame: logitlab.fit(frame, "y ~ . - site + (1|site)").coefficients,
        "Twenty imputations, two columns with gaps": lambda frame: (
            logitlab.fit(_with_gaps(frame), "y", missing="multiple").coefficients
        ),
        "MAP, validated on each of 6 centres": lambda frame: logitlab.fit(frame, "y", centres="site"),
        "MAP, validated by 200 bootstrap resamples": lambda frame: logitlab.fit(frame, "y", bootstrap=200),
        "`logitlab.calibrate`": lambda frame: logitlab.calibrate(frame.y, expit(frame.x0)),
        "`logitlab.compare`, six point fits": lambda frame: logitlab.compare(frame, "y", quick),
    }
    for work, call in works.items():
        call(frames[0])
        yield Timing(work, *(duration(timed(lambda: call(frame), 0.5, 1)) for frame in frames))  # noqa: B023
    pages = [logitlab.compare(frame, "y", quick, repeats=1) for frame in frames]
    yield Timing("That comparison's report", *(duration(timed(page.html, least=2)) for page in pages))


def command_line() -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def command(*words: str) -> str:
            return duration(timed(lambda: run(folder, "-m", "logitlab", *words), least=1))

        for n in (SMALL, LARGE):
            frame = mixed_frame(sized(n))
            frame.to_csv(folder / f"{n}.csv", index=False)
            frame.to_csv(folder / f"{n}.txt", index=False, sep=";", decimal=",")
            frame.to_parquet(folder / f"{n}.parquet")
        for kind, suffix in (("CSV", "csv"), ("CSV with decimal commas", "txt"), ("Parquet", "parquet")):
            times = (timed(lambda: logitlab.fit(folder / f"{n}.{suffix}", "y"), 0.5) for n in (SMALL, LARGE))  # noqa: B023
            yield Timing(f"`logitlab.fit` from {kind}", *map(duration, times))
        command("data=separable")
        yield Timing(
            "Command: a tracked fit to a CSV", *(command(f"data.path={n}.csv", "data.target=y") for n in (SMALL, LARGE))
        )
        command("task=compare", "data=imbalanced", "eval.repeats=1")  # so that every kernel is compiled
        yield Timing("Command: the default comparison, 1,000 x 10", command("task=compare", "data=imbalanced"), "")
        yield Timing("Command: `--help`", command("--help"), "")
        mistyped = [sys.executable, "-m", "logitlab", "prior.sdd=1"]
        yield Timing(
            "Command: a mistyped setting", duration(timed(lambda: subprocess.run(mistyped, capture_output=True))), ""
        )
