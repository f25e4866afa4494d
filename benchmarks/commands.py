"""Whole commands, from process start to exit."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import logitlab
from benchmarks.common import Race, duration, logistic_data, run, sized, timed

PEERS = Path(__file__).with_name("peers")
STUDY = """
data: {name: equal_slopes, n: 1000, p: 10, intercept: -2.5, coefficient: 0.3}
strategies: [mle, map]
prior: {sd: 2.5, standardize: true}
intervals: false
test_rows: 5000
test_outcomes: drawn
"""


def mixed_frame(n: int) -> pd.DataFrame:
    """Eight numbers, two categories and the outcome y."""
    (X, y), rng = logistic_data(n, 8), np.random.default_rng(0)
    frame = pd.DataFrame(X.round(4), columns=[f"x{j}" for j in range(8)])
    return frame.assign(site=rng.choice(list("abcdef"), n), sex=rng.choice(["female", "male"], n), y=y)


def scoring() -> Iterator[Race]:
    frame = mixed_frame(sized(1_000_000))
    training = frame[:5000]
    encoder = make_column_transformer((OneHotEncoder(drop="first"), ["site", "sex"]), remainder=StandardScaler())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        frame.drop(columns="y").to_csv(folder / "new.csv", index=False)
        logitlab.fit(training, "y").save(folder / "model.json")
        joblib.dump(
            make_pipeline(encoder, LogisticRegression()).fit(training.drop(columns="y"), training.y),
            folder / "pipeline.joblib",
        )
        ours = timed(
            lambda: run(folder, "-m", "logitlab", "task=predict", "model=model.json", "data.path=new.csv", "out=."),
            least=3,
        )
        theirs = timed(lambda: run(folder, str(PEERS / "score.py")), least=3)
    yield Race(
        "Scoring 1,000,000 x 10, file to file", ours, "pandas, scikit-learn", theirs, 2, "ours adds intervals and notes"
    )


def study() -> Iterator[Race]:
    replicates = sized(10_000)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "study.yaml").write_text(STUDY)
        command = "-m", "logitlab", "experiment=study.yaml", "tracking=none"
        run(folder, *command, "replicates=2")
        ours = timed(lambda: run(folder, *command, f"replicates={replicates}"), least=1)
        theirs = timed(lambda: run(folder, str(PEERS / "study.py"), str(replicates)), least=1)
    yield Race(
        f"Study, {replicates:,} replicates of 1,000 x 10",
        ours,
        "scikit-learn loop",
        theirs,
        8,
        "ours includes its report",
    )


def main_command() -> Iterator[Race]:
    printed = []

    def ours(folder: Path) -> None:
        start = time.perf_counter()
        command = [sys.executable, "-m", "logitlab", "strategy=map", "data=separable"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            printed.extend(time.perf_counter() - start for line in process.stdout or () if b"Log loss" in line)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours(folder)
        run(folder, str(PEERS / "track.py"))
        total, theirs = (
            timed(lambda: ours(folder), least=3),
            timed(lambda: run(folder, str(PEERS / "track.py")), least=3),
        )
    note = f"result printed after {duration(float(np.median(printed[1:])))}"
    yield Race("The main command, warm", total, "import Hydra and MLflow, log a run", theirs, 0.5, note)
