from decimal import Decimal, getcontext

import numpy as np
import pytest
from conftest import simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import frozen
from logitlab.arrays.design import Design
from logitlab.core.problem import Observations, Problem, SoftmaxProblem, make_problem
from logitlab.solvers import pilot


@given(st.floats(-700, 700), st.sampled_from([0, 1]))
def test_each_quantity_keeps_its_relative_accuracy(z, y):
    getcontext().prec = 400
    p = 1 / (1 + (-Decimal(z)).exp())
    exact = -(p if y else 1 - p).ln(), p - y, p * (1 - p)
    at = np.array([z])
    found = likelihood.loss(at, y), likelihood.score(at, y), likelihood.curvature(at)
    np.testing.assert_allclose(np.concatenate(found), list(map(float, exact)), rtol=3e-15)


def test_certain_and_undefined_log_odds():
    np.testing.assert_array_equal(likelihood.loss(np.array([np.inf, -np.inf, np.nan]), 1), [0, np.inf, np.nan])
    top = likelihood.log_softmax(np.array([[0.0], [-300], [-400]]))[0]
    assert top == pytest.approx(-np.exp(-300), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("n", "order", "dtype"),
    [(7, "C", float), (1027, "F", float), (60_003, "C", float), (60_003, "F", float), (60_001, "C", np.float32)],
)
def test_the_fused_pass_matches_numpy(n, order, dtype):
    rng = np.random.default_rng(n)
    X, y = np.asarray(rng.normal(50, 3, (n, 6)), dtype, order), np.arange(n) % 2
    w, offset, theta = rng.integers(1, 4, n), rng.normal(size=n), rng.normal(size=7)
    problem = Problem.of(X, y, w, offset)
    mean = np.average(X.astype(float), 0, w)
    Z = np.column_stack([np.ones(n), (X - mean) / np.sqrt(np.average((X - mean) ** 2, 0, w))])
    z = Z @ theta + offset
    value, gradient, hessian = problem.objective(theta, True)
    assert value == pytest.approx(w @ (np.logaddexp(0, z) - y * z))
    np.testing.assert_allclose(gradient, Z.T @ (w * (expit(z) - y)), rtol=1e-8)
    np.testing.assert_allclose(hessian, (Z.T * w * expit(z) * expit(-z)) @ Z, rtol=1e-8)
    lower = np.tril(rng.normal(size=(7, 7)))
    np.testing.assert_allclose(problem.design.squared_norms(lower), ((Z @ lower.T) ** 2).sum(1), rtol=1e-8)


@pytest.mark.parametrize("rows", [1, 2, 3, 511, 512, 513, 1500])
@pytest.mark.parametrize("size", [0, 1, 40, 600])
def test_the_summed_loss_keeps_its_relative_accuracy(rows, size):
    z = size * np.random.default_rng(rows).uniform(0.9, 1.1, rows) * (-1.0) ** np.arange(rows)
    for y in (z > 0, np.full(rows, 0.3)):
        problem = Problem(Design.unscaled(np.empty((rows, 0))), frozen(y), Observations(offset=frozen(z)))
        expected = (y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)).sum()
        assert problem.objective(np.zeros(1), False).value == pytest.approx(expected, rel=1e-14, abs=0)


def test_the_categorical_family_with_two_classes_is_the_binary_one():
    X, y = simulate(200, 3)
    binary = Problem.of(X, y)
    categorical = SoftmaxProblem(binary.design, binary.y)
    theta = pilot.mode(binary).theta
    np.testing.assert_allclose(pilot.mode(categorical).theta, theta, atol=1e-8)
    np.testing.assert_allclose(categorical.objective(theta, True).hessian, binary.objective(theta, True).hessian)


def test_softmax_derivatives_match_differences():
    problem = make_problem(simulate(40, 2)[0], np.arange(40) % 4, 4, Observations.of(np.arange(1.0, 41)))
    theta, steps = np.random.default_rng(0).normal(size=9), 1e-6 * np.eye(9)
    _, gradient, hessian = problem.objective(theta, True)
    for part, expected in enumerate((gradient, hessian)):
        slopes = [
            (problem.objective(theta + h, False)[part] - problem.objective(theta - h, False)[part]) / 2e-6
            for h in steps
        ]
        np.testing.assert_allclose(slopes, expected, atol=1e-5)
