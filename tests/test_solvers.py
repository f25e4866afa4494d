"""The Newton solver, its starts, and the elastic net on sparse columns, each held to its optimality conditions."""

import numpy as np
import pytest
from conftest import simulate
from scipy import optimize, sparse
from scipy.special import expit

from logitlab.core.problem import Point, Problem, penalised
from logitlab.solvers import coordinate, newton, pilot

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("outlier", [1e6, 1e10, 1e14, 1e30])
@pytest.mark.parametrize(("rows", "place"), [(200, 0), (200, 77), (20_000, 77)])
def test_an_outlier_on_its_own_side_leaves_the_fit_of_the_other_rows(outlier, rows, place):
    X, y = simulate(rows, 2)
    others = Problem.of(np.delete(X, place, 0), np.delete(y, place))
    expected = others.to_user(pilot.mode(others).theta)
    X[place, 0], y[place] = outlier, expected[0, 1] > 0
    problem = Problem.of(X, y)
    found = pilot.mode(problem)
    assert found.converged
    np.testing.assert_allclose(problem.to_user(found.theta), expected, atol=1e-6)
    np.testing.assert_allclose([problem.design.mean, problem.design.scale], [X.mean(0), X.std(0)], rtol=1e-6)


@pytest.mark.parametrize("size", [30, 700, 707.9, 1e4])
def test_an_intercept_is_found_when_every_row_starts_saturated(size):
    problem = Problem.of(np.arange(5.0)[:, None], np.array([0, 1, 1, 0, 1]))
    z = np.array([size, -size, -size, size, -size])
    assert expit(z + problem.intercept_shift(z)).sum() == pytest.approx(3)


def test_two_priors_both_count():
    problem = Problem.of(*simulate(50, 2))
    twice, once = (
        penalised(penalised(problem.objective, np.eye(3)), np.eye(3)),
        penalised(problem.objective, 2 * np.eye(3)),
    )
    np.testing.assert_allclose(*(newton.minimise(each, np.zeros(3)).theta for each in (twice, once)), atol=1e-9)


def test_aliased_columns_are_damped_and_still_fitted():
    X, y = simulate(100, 2)
    whole, plain = Problem.of(X[:, [0, 1, 1]], y), Problem.of(X, y)
    found = newton.minimise(whole.objective, whole.base_rate())
    np.testing.assert_allclose(whole.log_odds(found.theta), plain.log_odds(pilot.mode(plain).theta), atol=1e-6)


def test_a_step_that_overshoots_is_shortened():
    def objective(theta, with_hessian):  # undamped, Newton's method diverges from any start past 1
        root = np.sqrt(1 + theta @ theta)
        return Point(root, theta / root, np.eye(1) / root**3)

    found = newton.minimise(objective, np.array([5.0]))
    assert found.converged and abs(found.theta[0]) < 1e-9
    assert (np.diff([value for _, value, _ in found.path]) < 0).all()


def test_running_out_of_iterations_is_not_convergence():
    problem = Problem.of(*simulate(100, 3))
    found = newton.minimise(problem.objective, problem.base_rate(), max_iterations=1)
    assert not found.converged and len(found.path) == 2


@pytest.mark.parametrize("shared_part", [0, 0.5])
def test_a_start_from_a_sample_changes_no_answer_and_few_passes_follow(shared_part):
    X, y = simulate(40_000, 40)
    problem = Problem.of(X + shared_part * X[:, :1], y)
    found = pilot.mode(problem)
    _, gradient, hessian = problem.objective(found.theta, True)
    assert np.abs(problem.to_user(np.linalg.solve(hessian, gradient))).max() < 4e-7
    start = pilot.warm_start(problem)[1]
    spread = np.ptp(np.linalg.eigvals(np.linalg.solve(start, hessian)).real)
    assert spread < (0.8 if shared_part else 0.4) and len(found.path) < 10


@pytest.mark.parametrize(("l1_ratio", "share"), [(1, 0.3), (1, 0.03), (0.5, 0.05), (0, 1e-3)])
def test_the_elastic_net_on_a_sparse_matrix_meets_its_optimality_conditions(l1_ratio, share):
    rng = np.random.default_rng(0)
    levels = sparse.csr_array((np.ones(3000), rng.integers(300, size=3000), np.arange(3001)))
    scattered = sparse.csr_array(rng.exponential(size=(3000, 400)) * (rng.random((3000, 400)) < 0.01))
    X = sparse.hstack([levels, sparse.csr_array(rng.normal(9, 1, (3000, 2))), scattered], format="csr")
    z, w = X @ rng.normal(size=702), rng.integers(1, 3, 3000)
    y = rng.logistic(size=3000) < z - z.mean()
    problem = Problem.of(X, y, w)
    penalty = coordinate.largest_penalty(problem, l1_ratio) * share
    found = coordinate.solve(problem, penalty, l1_ratio)
    Z, slopes = problem.design.dense(), found.theta[1:]
    gradient = Z.T @ (w * (expit(Z @ found.theta) - y)) / w.sum()
    pull, active = gradient[1:] + penalty * (1 - l1_ratio) * slopes, slopes != 0
    assert found.converged and abs(gradient[0]) < 1e-8
    np.testing.assert_allclose(pull[active], -penalty * l1_ratio * np.sign(slopes[active]), atol=1e-8)
    assert (np.abs(pull[~active]) <= penalty * l1_ratio + 1e-9).all()


def test_the_intercept_alone_allows_for_an_offset():
    X, y = simulate(80, 2)
    expected = optimize.brentq(lambda b: (expit(b + 3 * X[:, 0]) - y).sum(), -9, 9, xtol=1e-13)
    found = Problem.of(X, y, offset=3 * X[:, 0]).intercept_only()
    np.testing.assert_allclose(found, [expected, 0, 0], atol=1e-9)
