"""The lasso path, beside glmnet in R."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from glum import GeneralizedLinearRegressor

import logitlab
from benchmarks.common import ACCURACY, Race, gap, logistic_data, timed

GLMNET = """
suppressMessages(library(glmnet)); glmnet.control(fdev = 0, devmax = 1)
y <- readBin("y", double(), 1e7); X <- matrix(readBin("X", double(), 1e8), length(y))
lambda <- readBin("lambda", double(), 1e3)
path <- function(thresh) as.matrix(coef(glmnet(X, y, "binomial", lambda = lambda, thresh = thresh, maxit = 1e8)))
tight <- path(1e-22); writeBin(as.vector(tight), "tight")
for (thresh in 10^-(7:20)) if (max(abs(path(thresh) - tight)) <= 1e-6) break
seconds <- function(thresh) median(replicate(3, system.time(path(thresh))[["elapsed"]]))
cat(seconds(thresh), seconds(1e-7))
"""


def path() -> Iterator[Race]:
    X, y = logistic_data(10_000, 200)
    found, work = logitlab.penalty_path(X, y), "Lasso path of 100 penalties, 10,000 x 200"
    ours, seconds = np.column_stack([found.intercepts, found.coefficients]), timed(lambda: logitlab.penalty_path(X, y))
    if shutil.which("Rscript"):
        with tempfile.TemporaryDirectory() as folder:
            for name, values in (("X", X.T), ("y", y), ("lambda", found.penalties)):
                values.astype(np.float64).tofile(Path(folder, name))
            output = subprocess.run(["Rscript", "-e", GLMNET], cwd=folder, check=True, capture_output=True, text=True)
            error = gap(ours, np.fromfile(Path(folder, "tight")).reshape(ours.shape))
        assert error <= ACCURACY, error
        accurate, default = map(float, output.stdout.split())
        yield Race(
            work, seconds, "glmnet", accurate, 2, f"error {error:.0e}; glmnet at its looser default: {default:.2g} s"
        )
    model = GeneralizedLinearRegressor(
        family="binomial",
        l1_ratio=1,
        alpha=list(found.penalties),
        alpha_search=True,
        scale_predictors=True,
        gradient_tol=1e-7,
    )
    yield Race(work, seconds, "glum", timed(lambda: model.fit(X, y), least=1), 2)
