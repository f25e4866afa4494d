import numpy as np
import pytest
from conftest import simulate
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import expit

from logitlab.core.separation import diagnose
from logitlab.core.softmax import make_problem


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


@settings(max_examples=250)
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


def test_more_terms_than_rows():
    found = diagnose(make_problem(*simulate(20, 700)))
    assert (found.kind, len(found.kept)) == ("complete", 20)
