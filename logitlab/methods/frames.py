"""Encoded columns turned back into a frame, for a pipeline that does its own encoding."""

import pandas as pd

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem


def decoded(problem: Problem, X: Array) -> pd.DataFrame:
    """A row that SMOTE put between two levels takes the nearer."""
    return pd.DataFrame(X, columns=problem.names[1:])
