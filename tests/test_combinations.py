"""Weights, clusters, gaps, offsets and strategies at once, on data with a known truth.

python tests/test_combinations.py 1000    # a longer sweep, with its figures for each pair of features
"""

import sys
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import logitlab

EFFECT = 0.7
FEATURES = {
    "weights": ["none", "counts", "sampling"],
    "clusters": ["none", "declared", "intercepts"],
    "gaps": ["none", "drop", "multiple"],
    "offset": ["none", "offset"],
    "strategy": ["mle", "firth", "map"],
}


def table(rng, weights, clusters, gaps, offset):
    """The log odds ratio of t is EFFECT: within a cluster under (1|g), and otherwise in the population."""
    n = 2400 if weights == "sampling" else 1000
    g = rng.integers(40, size=n)
    z, shared = rng.normal(size=n).round(), rng.normal(size=40)[g]
    t = rng.binomial(1, expit(0.7 * z + rng.normal(size=40)[g]))
    o = rng.choice([-0.5, 0.5], n) * (offset == "offset")
    risks = expit(-1.5 + EFFECT * t + 0.6 * z + o + 0.7 * shared * (clusters == "intercepts"))
    correlation = 0.2 * (clusters == "declared")
    y = 1 * (ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=n)) < risks)
    chance_of_gap = {"none": 0, "drop": 0.1 + 0.2 * t, "multiple": 0.15 + 0.3 * y}[gaps]
    z = np.where(rng.random(n) < chance_of_gap, np.nan, z)
    frame = pd.DataFrame({"y": y, "t": t, "z": z, "o": o, "g": g * (clusters != "none")})
    if weights == "counts":
        return frame.value_counts(dropna=False).rename("w").reset_index()
    frame["w"] = np.where(y, 1, 3 + 2 * t) if weights == "sampling" else 1
    return frame[rng.random(n) < 1 / frame.w]


def trial(seed, **validation):
    rng = np.random.default_rng(seed)
    case = {name: str(rng.choice(levels)) for name, levels in FEATURES.items()}
    weights, clusters, gaps, offset, _ = case.values()
    frame, formula, settings = table(rng, weights, clusters, gaps, offset), "y ~ t + z", {}
    if weights != "none":
        settings |= {"weights": "w", "weights_are": weights}
    if clusters == "declared":
        settings["groups"] = "g"
    if clusters == "intercepts":
        formula, case["strategy"] = f"{formula} + (1|g)", "map"
    if gaps == "multiple":
        settings |= {"missing": "multiple", "imputations": 5}
    if offset == "offset":
        settings["offset"] = "o"
    model = logitlab.fit(frame, formula, case["strategy"], seed=seed, **settings, **validation)
    row = model.coefficients.loc["t"]
    estimate = row.unshrunk if case["strategy"] == "map" else row.estimate
    kept = frame.dropna() if gaps == "drop" else frame
    assert (row.p_value < 0.05) == (row.lower > 0 or row.upper < 0), case
    for found in model.findings:
        if found.code == "rows_left_out":
            assert found.values["rows"] == len(frame) - len(kept), case
    return case | {
        "error": estimate - EFFECT,
        "se": row.se,
        "covers": row.lower < EFFECT < row.upper,
        "observed_to_expected": kept.w @ kept.y / (kept.w @ model.predict(kept)),
        "alarm": next((found.code for found in model.findings if found.severity in ("fault", "caution")), None),
    }


def test_intervals_and_risks_hold_in_any_combination():
    trials = pd.DataFrame(map(trial, range(60)))
    assert trials.covers.mean() >= 0.88 and abs(trials.error.mean()) < 0.07
    assert 0.75 < (trials.error / trials.se).std() < 1.25
    assert (trials.observed_to_expected - 1).abs().max() < 0.08
    alarmed = trials.dropna(subset="alarm")
    assert (alarmed.alarm == "many_rows_left_out").all() and (alarmed.gaps == "drop").all()


if __name__ == "__main__":
    trials = pd.DataFrame(map(trial, range(int(sys.argv[1]))))
    trials["z"] = trials.error / trials.se
    for pair in map(list, combinations(FEATURES, 2)):
        figures = {"error": ["size", "mean"], "z": "std", "covers": "mean", "observed_to_expected": "mean"}
        print(trials.groupby(pair).agg(figures | {"alarm": "count"}).round(3))
