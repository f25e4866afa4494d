"""What a problem carries along, the starts that it gives solvers, and limits of risks."""

from itertools import islice

import numpy as np
import pytest
from conftest import simulate
from scipy.special import expit, log_softmax, logsumexp

from logitlab.arrays.design import Design
from logitlab.core.problem import Observations, Point, Problem, make_problem
from logitlab.inference.predictor import Predictor
from logitlab.solvers import newton, pilot
from logitlab.solvers.newton import descend


def test_every_column_follows_its_rows():
    X, y = simulate(12, 2)
    index, weights = np.arange(12), np.arange(12) % 4
    observations = Observations.of(weights, "counts", index / 10, index)
    part = make_problem(X, y, 2, observations).take(np.array([8, 0, 4, 3]))
    rows = np.flatnonzero(weights)[[8, 0, 4, 3]]
    found = part.design.X, part.y, part.weights, part.offset, part.observations.groups, part.observations.counts
    for values, whole in zip(found, (X, y, weights, index / 10, index, weights)):
        np.testing.assert_array_equal(values, whole[rows])


def test_a_class_against_the_rest_keeps_the_weights():
    problem = make_problem(simulate(6, 1)[0], np.arange(6) % 3, 3, Observations.of(np.arange(1, 7)))
    assert list(problem.against_rest(2).class_totals) == [12, 9]


def test_the_base_rate_takes_a_constant_offset_off():
    X, y = simulate(50, 2)
    problem = Problem.of(X, y, offset=np.full(50, 30.0))
    np.testing.assert_allclose(expit(problem.log_odds(problem.base_rate())), y.mean())


def test_coefficients_in_the_users_units_give_the_same_log_odds():
    X, beta = simulate(20, 2)[0] * [3, 0.1] + [50, -2], np.array([1.0, 0.2, -4])
    design = Design.of(X)
    np.testing.assert_allclose(design.times(design.from_user(beta)), beta[0] + X @ beta[1:])
    np.testing.assert_allclose(design.to_user(design.from_user(beta)), beta)


def test_a_sample_takes_in_a_rare_flag_and_weighs_it_down_again():
    X, y = simulate(60_000, 3)
    assert not Design.of(X).spiky
    X[:, 0] = np.arange(60_000) % 3001 == 7
    problem = Problem.of(X, y)
    sample = pilot.sample_of(problem)
    assert problem.design.spiky and sample.design.X[:, 0].sum() == X[:, 0].sum()
    assert sample.w @ sample.design.X[:, 0] == pytest.approx(X[:, 0].sum(), rel=0.15)


@pytest.mark.parametrize(("curvature", "is_noise"), [(0.3, False), (0.9, True), (1.1, True), (3, False)])
def test_one_direction_that_stands_out_is_not_taken_for_noise(curvature, is_noise):
    hessian = np.diag([*np.ones(40), curvature])
    denoised = pilot._denoised(Problem.of(*simulate(40_000, 40)), np.eye(41)[1], hessian)
    assert (denoised is not hessian) == is_noise


def test_confirming_sees_through_a_hessian_that_is_far_too_stiff():
    def objective(theta, with_hessian):
        return Point((theta - 1) @ (theta - 1) / 2, theta - 1, np.eye(4))

    found = newton.minimise(objective, np.zeros(4), 1e14 * np.eye(4), confirm=True)
    np.testing.assert_allclose(found.theta, 1)


def test_descent_halves_a_step_that_would_raise_the_loss():
    X, y = simulate(2000, 1, intercept=-5)  # the curvature grows as the slope does, so the first step becomes too long
    values = [value for _, value, _ in islice(descend(Problem.of(X, y | (X[:, 0] > 2.5)), 2.0), 30)]
    assert (np.diff(values) < 1e-9).all()


@pytest.mark.parametrize("classes", [2, 4])
def test_limits_of_a_risk_come_from_the_variance_of_its_log_odds(classes):
    rng, size = np.random.default_rng(0), 3 * (classes - 1)
    X, beta, centre = rng.normal(size=(300, 2)), rng.normal(size=(classes - 1, 3)), np.array([1.0, -2])
    spread = np.tril(rng.normal(0, 0.1, (size, size)))

    def log_odds(change):
        scores = beta[:, :1] + beta[:, 1:] @ X.T + change.reshape(-1, 3) @ np.vstack([np.ones(300), (X - centre).T])
        logs = log_softmax(np.vstack([np.zeros(300), scores]), axis=0)
        return np.array([logs[k] - logsumexp(np.delete(logs, k, 0), 0) for k in range(classes == 2, classes)])

    z = log_odds(np.zeros(size))
    sd = np.linalg.norm([(log_odds(1e-5 * row) - log_odds(-1e-5 * row)) / 2e-5 for row in spread], axis=0)
    predictor = Predictor(beta, centre=centre, spread=spread)
    np.testing.assert_allclose(predictor.log_odds(X), z, atol=1e-12)
    np.testing.assert_allclose(predictor.interval(X, None, z), expit([z - 1.959964 * sd, z + 1.959964 * sd]), atol=1e-7)
