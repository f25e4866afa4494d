import numpy as np
import pandas as pd
import pytest
from conftest import simulate
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import expit

import logitlab
from logitlab.arrays.columns import Columns, Indexed
from logitlab.core.problem import make_problem
from logitlab.separation import overlap
from logitlab.separation.diagnosis import diagnose


def by_programme(signed):
    """The separated rows and each term's sign, by plain linear programmes."""
    n, p = signed.shape
    bounds = [(None, None)] * p + [(0, 1)] * n
    rows = linprog(np.r_[np.zeros(p), -np.ones(n)], np.c_[-signed, np.eye(n)], np.zeros(n), bounds=bounds).x[p:] > 0.5
    signs = []
    for unit in np.eye(p):
        low, high = (linprog(side * unit, -signed, np.zeros(n), bounds=(-1, 1)).fun < -1e-8 for side in (1, -1))
        signs.append(np.nan if low and high else high * 1 - low)
    return rows, signs


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(5, 50), st.integers(1, 5), st.integers(0, 3))
def test_borderline_problems_agree_with_a_linear_programme(seed, n, p, kind):
    rng = np.random.default_rng(seed)
    X = [
        rng.normal(size=(n, p)),
        rng.integers(0, 3, (n, p)) * 1.0,
        (rng.random((n, p)) < 0.2) * 1.0,
        rng.standard_t(2, (n, p)),
    ][kind]
    y = (rng.random(n) < expit(2.5 * X @ rng.normal(size=p))) * 1.0
    assume(0 < y.mean() < 1)
    found, full = diagnose(make_problem(X * 10.0 ** rng.integers(-5, 6, p), y)), np.c_[np.ones(n), X]
    assert len(found.kept) == np.linalg.matrix_rank(full)
    rows, signs = by_programme(full[:, found.kept] * (2 * y - 1)[:, None])
    assert found.kind == ("complete" if rows.all() else "quasi" if rows.any() else "none")
    np.testing.assert_array_equal(found.signs[0, found.kept], signs)
    assert not rows.any() or (found.separated == rows).all()


@given(st.integers(0, 10**6), st.integers(8, 30))
def test_three_classes_agree_with_a_linear_programme(seed, n):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 3, (n, 2)) * 1.0 if seed % 2 else rng.normal(size=(n, 2))
    y, full = (X @ rng.normal(size=(2, 3)) * 2 + rng.gumbel(size=(n, 3))).argmax(1), np.c_[np.ones(n), X]
    assume(len(set(y)) == 3 and np.linalg.matrix_rank(full) == 3)
    rows, signs = by_programme(
        np.array([np.kron((np.eye(3)[k] - np.eye(3)[j])[1:], x) for x, k in zip(full, y) for j in range(3) if j != k])
    )
    found = diagnose(make_problem(X, y, 3))
    assert found.kind == ("complete" if rows.all() else "quasi" if rows.any() else "none")
    np.testing.assert_array_equal(found.signs.ravel(), signs)


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_level_too_rare_for_the_pilot_sample(spoiled):
    X, y = simulate(60_000, 6)
    X[:, -1], rare = 0, [11, 20_011, 59_999]
    X[rare, -1], y[rare] = 1, [0, 0, spoiled]
    found = diagnose(make_problem(X, y))
    assert found.kind == ("none" if spoiled else "quasi")
    assert found.signs[0].tolist() == [0] * 6 + [0 if spoiled else -1]


@pytest.mark.parametrize("spoiled", [False, True])
def test_one_row_in_a_large_set_decides(spoiled):
    X, _ = simulate(40_000, 4)
    y = (X @ [1, -2, 3, 0.5] > 0.4).astype(int)
    y[12_345] ^= spoiled
    assert diagnose(make_problem(X, y)).kind == ("none" if spoiled else "complete")


@pytest.mark.parametrize("gap", [1e-3, 1e-6, 1e-9])
def test_a_hair_of_overlap_is_overlap(gap):
    y = np.array([0, 0, 0, 1, 1, 1])
    assert diagnose(make_problem(np.array([[1, 2, 3 + gap, 3, 5, 6]]).T, y)).kind == "none"
    assert diagnose(make_problem(np.array([[1.0, 2, 3, 3, 5, 6]]).T, y)).kind == "quasi"


def test_a_fit_that_needs_no_signs_gets_those_that_are_cheap_and_no_wrong_one(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 20))
    problem = make_problem(X, X @ rng.normal(size=20) > 0)
    monkeypatch.setattr("logitlab.separation.diagnosis._SIGN_WORK", 12 * 150 * 21**2)
    brief, whole = diagnose(problem).signs, diagnose(problem, needed=True).signs
    known = np.isfinite(brief)
    assert 0 < known.sum() < np.isfinite(whole).sum()
    np.testing.assert_array_equal(brief[known], whole[known])


def test_more_terms_than_rows():
    found = diagnose(make_problem(*simulate(20, 700)))
    assert (found.kind, len(found.kept)) == ("complete", 20)


def heavy_tailed(seed, sigma):
    rng = np.random.default_rng(seed)
    x = np.exp(sigma * rng.normal(size=200)).round(4)
    return pd.DataFrame({"x": x, "y": (rng.random(200) < expit(-0.5 + 0.6 * np.log(x + 1e-4))) * 1})


def with_outlier(value):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = (rng.random(200) < expit(x)) * 1
    x[0], y[0] = value, 1
    return pd.DataFrame({"x": x.round(6), "y": y})


@pytest.mark.parametrize(
    ("frame", "right", "log_likelihood"),
    [
        (heavy_tailed(26, 2), "poly(x, 6)", -105.7021),
        (heavy_tailed(1, 2.5), "poly(x, 6)", -111.512),
        (heavy_tailed(3, 1.5), "poly(x, 8)", -102.7981),
        (with_outlier(1e8), "poly(x, 2)", -119.3317),
        (with_outlier(1e8), "x + I(x**2)", -119.3317),
        (with_outlier(1e9), "x", -119.3317),
        (with_outlier(1e10), "x", -119.3317),
    ],
)
def test_extreme_values_leave_the_maximum_finite(frame, right, log_likelihood):
    model = logitlab.fit(frame, f"y ~ {right}", "mle")
    assert (model.status, model.separation["kind"]) == ("converged", "none")
    assert model.log_likelihood == pytest.approx(log_likelihood, abs=1e-4)


def test_a_far_outlier_on_its_own_side_changes_no_estimate_or_limit():
    frame, columns = with_outlier(1e10), ["estimate", "se", "lower", "upper"]
    with_it, without = (logitlab.fit(rows, "y ~ x", "mle").coefficients[columns] for rows in (frame, frame[1:]))
    np.testing.assert_allclose(with_it, without, atol=1e-5)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(2, 12))
def test_a_polynomial_never_separates_an_outcome_that_changes_more_often(seed, degree, exponent):
    frame = heavy_tailed(seed, 1 + exponent / 4) if seed % 2 else with_outlier(10.0**exponent)
    assume(np.diff(frame.sort_values("x").y).astype(bool).sum() > 2 * degree)
    assert logitlab.fit(frame, f"y ~ poly(x, {degree})", "mle").status in ("converged", "unreliable")


def mixed_scales(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(20, 120), rng.integers(2, 7)
    X = rng.normal(size=(n, p)) * 10.0 ** rng.integers(-5, 6, size=(n, 1))
    z = X @ rng.normal(size=p)
    return X, (z > np.median(z)) * 1.0


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_rows_of_any_size_are_separated_by_a_direction_that_holds(seed):
    X, y = mixed_scales(seed)
    found = diagnose(make_problem(X, y))
    direction = found.cone.split.null_space @ found.cone.split.within
    assert found.kind == "complete" and ((direction[0] + X @ direction[1:] > 0) == y).all()


def test_firth_converges_on_rows_of_any_size():
    assert logitlab.LogitClassifier("firth").fit(*mixed_scales(519)).status_ == "converged"


def test_a_programme_that_runs_out_of_time_decides_nothing(monkeypatch):
    monkeypatch.setitem(overlap.PROGRAMME_LIMITS, "time_limit", 0.0)
    monkeypatch.setattr(overlap, "_nearest_within", lambda *_: [])
    X, _ = simulate(200, 4)
    model = logitlab.fit(pd.DataFrame(X).add_prefix("x").assign(y=X.sum(axis=1) > 0), "y", "mle")
    assert (model.status, model.separation["kind"]) == ("unreliable", "undecided")
    assert model.coefficients.lower.isna().all()


@pytest.mark.parametrize("kind", ["indexed", "sparse"])
def test_rare_levels_are_diagnosed_alike_however_they_are_held(kind):
    rng = np.random.default_rng(0)
    X, y = simulate(4000, 2)
    held = Columns([X, Indexed(np.minimum(rng.geometric(0.15, 4000), 45) - 2, 44)])
    dense = diagnose(make_problem(np.asarray(held), y))
    found = diagnose(make_problem(held if kind == "indexed" else sparse.csr_array(np.asarray(held)), y))
    assert found.kind == dense.kind == "quasi"
    np.testing.assert_array_equal(found.signs, dense.signs)


def test_thousands_of_levels_are_not_diagnosed_for_a_fit_with_a_prior():
    X, y = simulate(9000, 2)
    found = diagnose(make_problem(Columns([X, Indexed(np.arange(9000) % 3000 - 1, 2999)]), y))
    assert found.kind == "undecided" and not found.is_separated and "3,002 terms" in found.reason


def test_a_group_with_no_events_is_not_separation():
    X, y = simulate(300, 1)
    frame = pd.DataFrame(
        {"x": X[:, 0], "g": [f"g{row % 30}" for row in range(300)], "y": y * (np.arange(300) % 30 > 0)}
    )
    assert logitlab.fit(frame, "y ~ x + (1|g)", "map").separation["kind"] == "none"
    with pytest.raises(logitlab.InputError, match="map"):
        logitlab.fit(frame, "y ~ x + (1|g)", "firth")
