"""The elastic net, beside glmnet in R."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import logitlab
from benchmarks.common import Race, checked, coefficients, in_r, logistic_data, sized, timed
from benchmarks.tables import MANY_LEVELS, level_frame, one_hot, word_counts

# glmnet gets the loosest threshold at which the two agree.
GLMNET = """
library(glmnet); glmnet.control(fdev = 0, devmax = 1); options(warn = -1)
y <- numbers("y"); lambda <- numbers("penalties"); ours <- numbers("ours"); X <- {matrix}
path <- function(thresh) {{
  glmnet(X, y, "binomial", alpha = {alpha}, lambda = lambda, thresh = thresh, maxit = 2000 * length(lambda))
}}
for (thresh in 10^-(7:20)) {{
  fit <- path(thresh); stopifnot(fit$jerr == 0); found <- as.vector(as.matrix(coef(fit)))
  if (max(abs(found - ours) / pmax(1, abs(ours))) <= 1e-6) break
}}
took <- function(thresh) median(replicate(3, seconds(path(thresh))))
cat(took(thresh), took(1e-7), sprintf("%.17g", found))
"""
DENSE = 'matrix(numbers("X"), length(y))'
SPARSE = """sparseMatrix(i = numbers("rows"), p = numbers("starts"), x = numbers("values"), index1 = FALSE,
  dims = c(length(y), length(numbers("starts")) - 1))"""


def _against_glmnet(work: str, seconds: float, ours: np.ndarray, script: str, **inputs: Any) -> Race:
    accurate, default, *theirs = in_r(script, ours=ours, **inputs)
    note = f"{checked(ours.ravel(), np.array(theirs))}; glmnet at its looser default: {default:.2g} s"
    return Race(work, seconds, "glmnet", accurate, 2, note)


def path() -> Iterator[Race]:
    X, y = logistic_data(sized(10_000), sized(200))
    found, seconds = logitlab.penalty_path(X, y), timed(lambda: logitlab.penalty_path(X, y))
    ours, script = np.column_stack([found.intercepts, found.coefficients]), GLMNET.format(matrix=DENSE, alpha=1)
    work = "Lasso path of 100 penalties, 10,000 x 200"
    yield _against_glmnet(work, seconds, ours, script, X=X.T, y=y, penalties=found.penalties)


def _sparse_race(shape: str, X: Any, y: np.ndarray, share: float) -> Race:
    """At this share of the least penalty that leaves no term."""
    penalty = share * logitlab.penalty_path(X, y, 0.5, 1).penalties[0]

    def ours() -> np.ndarray:
        return coefficients(logitlab.LogitClassifier("elastic_net", penalty=penalty, l1_ratio=0.5).fit(X, y))

    found, columns = ours(), X.tocsc()
    work = f"Elastic net, {shape}, {np.count_nonzero(found[1:]):,} terms chosen"
    inputs = {"rows": columns.indices, "starts": columns.indptr, "values": columns.data, "penalties": [penalty]}
    return _against_glmnet(work, timed(ours), found, GLMNET.format(matrix=SPARSE, alpha=0.5), y=y, **inputs)


def sparse_net() -> Iterator[Race]:
    yield _sparse_race("sparse 50,000 x 20,000", *word_counts(sized(50_000), sized(20_000), 30), 0.1)
    frame = level_frame(sized(300_000), 6, tuple(map(sized, MANY_LEVELS)))
    yield _sparse_race("one-hot 300,000 x 3,300", one_hot(frame), frame.y.to_numpy(), 0.03)
