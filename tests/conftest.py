import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from scipy.special import expit

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def simulate(n, p, seed=0, intercept=-0.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, (rng.random(n) < expit(intercept + X @ rng.normal(size=p) / np.sqrt(p) * 1.3)).astype(int)


def frame_of(X, y):
    return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).assign(y=y)


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def strict_json(path):
    return json.loads(Path(path).read_text("utf-8"), parse_constant=lambda name: pytest.fail(f"{name} in {path}"))


def start(folder, *words, **options):
    """The command as a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "logitlab", *map(str, words)], cwd=folder, **pipes | options)


@pytest.fixture
def t20():
    return pd.DataFrame({"x": [0] * 10 + [1] * 10, "y": [1] * 2 + [0] * 8 + [1] * 6 + [0] * 4})


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty folder, untracked unless the words say otherwise."""
    from logitlab.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["logitlab"])

    def run(*words, status=0, read=True):
        words = list(map(str, words))
        defaults = [word for word in ("tracking=none", "out=out") if not any(w.startswith(word[:4]) for w in words)]
        code, message = main.run([*words, *defaults])
        assert code == status, message
        result = tmp_path / "out" / "result.json"
        return SimpleNamespace(
            text=capsys.readouterr().out,
            error=message,
            result=strict_json(result) if read and result.exists() else None,
        )

    return run
