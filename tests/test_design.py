"""Every way of storing columns, against the same table written out in NumPy."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from logitlab.arrays import arrow
from logitlab.arrays.arrow import Precision, factorise
from logitlab.arrays.columns import Columns, Indexed, as_array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem, make_problem
from logitlab.errors import InputError
from logitlab.inference.predictor import Predictor
from logitlab.solvers import pilot

KINDS = {
    "columns": lambda X: X,
    "csr": lambda X: sparse.csr_array(np.asarray(X)),
    "coo": lambda X: sparse.coo_matrix(np.asarray(X)),
    "array": np.asarray,
}


def table(rows=1500, widest=30, seed=0):
    """Numbers between categories; one level is most of its column, one is empty, and one is times a number."""
    rng = np.random.default_rng(seed)
    X = Columns(
        [
            rng.normal(50, 3, (rows, 2)),
            Indexed(rng.integers(-1, widest - 1, rows), widest),
            Indexed(rng.choice([-1, 0, 1, 2], rows, p=[0.1, 0.1, 0.7, 0.1]).astype(np.int8), 3),
            rng.normal(size=(rows, 1)),
            Indexed(rng.integers(-1, 8, rows), 8, rng.normal(2, 1, rows)),
        ]
    )
    return X, (rng.random(rows) < expit(X.parts[3][:, 0] + np.sin(X.parts[1].codes))).astype(int), rng


def standardised(X, weights=None):
    X = np.asarray(X)
    mean = np.average(X, 0, weights)
    sd = np.sqrt(np.average((X - mean) ** 2, 0, weights))
    return np.column_stack([np.ones(len(X)), (X - mean) / np.where(sd > 0, sd, 1)])


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [40, 1500, 30_000])
def test_every_pass_matches_numpy(kind, rows):
    X, y, rng = table(rows)
    w, offset, theta = rng.integers(1, 4, rows), rng.normal(size=rows), rng.normal(size=X.shape[1] + 1) / 5
    problem, Z = Problem.of(KINDS[kind](X), y, w, offset), standardised(X, w)
    design, z = problem.design, Z @ theta + offset
    assert design.is_dense == (kind == "array" or rows == 40)
    value, gradient, hessian = problem.objective(theta, True)
    close(value, w @ (np.logaddexp(0, z) - y * z))
    close(gradient, Z.T @ (w * (expit(z) - y)))
    close(hessian, (Z.T * w * expit(z) * expit(-z)) @ Z)
    close(problem.log_odds(theta), z)
    close(design.transposed(offset), Z.T @ offset)
    close(design.gram(offset**2), (Z.T * offset**2) @ Z)
    lower = np.tril(rng.normal(size=hessian.shape))
    variances, pull = design.variances(*design.stored_covariance(lower), theta, problem.weights, problem.offset)
    close(variances, ((Z @ lower.T) ** 2).sum(1))
    close(design.squared_norms(lower), variances)
    close(pull, Z.T @ (w * expit(z) * expit(-z) * variances * (expit(z) - 0.5)))
    close(np.vstack([z for _, z in design.times_each(design.stored_slopes(lower), 5, rows, 999)]), Z[5:] @ lower.T)
    some, terms = np.arange(rows)[::-1][: rows * 3 // 4], np.delete(np.arange(design.terms), [1, 5, 34, 40])
    close(design.take(some, terms).gram(), Z[some][:, terms].T @ Z[some][:, terms])
    close(pickle.loads(pickle.dumps(design)).dense(), Z)
    np.testing.assert_array_equal(as_array(design.X), np.asarray(X))


@pytest.mark.parametrize("level", [0, 1])
def test_a_constant_level_has_no_variance_at_all(level):
    X = Columns([Indexed(np.ones(20_000, int), 3), np.arange(20_000.0)[:, None]])
    assert Design.of(X).gram()[level + 1, level + 1] == 0


def test_repeated_cells_of_a_sparse_matrix_add_up_and_the_matrix_is_left_alone():
    X = sparse.csr_array((np.ones(3), [7, 2, 7], [0, 3] + [3] * 999), (1000, 50))
    assert Design.unscaled(X).gram()[8, 8] == 4
    assert list(X.indices) == [7, 2, 7]


@pytest.mark.parametrize("kind", ["columns", "csr"])
def test_a_cell_that_is_not_finite_is_named(kind):
    X = table()[0]
    X.parts[4].codes[6], X.parts[4].values[6] = 2, np.nan
    with pytest.raises(InputError, match="Row 7, column 39 holds nan"):
        Design.of(KINDS[kind](X))


def test_softmax_and_predictions_do_not_depend_on_the_storage():
    X, _, rng = table()
    y, draws = rng.integers(3, size=len(X)), rng.normal(size=(50, 2, X.shape[1] + 1)) / 20
    found, expected = (make_problem(each, y, 3).objective(draws[0].ravel(), True) for each in (X, np.asarray(X)))
    for part in range(3):
        close(found[part], expected[part])
    risks = expit(draws[:, 0] @ np.column_stack([np.ones(len(X)), X]).T + y)
    predictor = Predictor(draws[0, :1], draws[:, :1])
    close(expit(predictor.log_odds(X, y)[0]), risks.mean(0))
    close(predictor.interval(X, y, None)[:, 0], np.sort(risks, 0)[[1, -2]])


def pooled_prior(design, levels):
    """Unit variance in the user's units, an effect for the reference level too, and a prior on the intercept."""
    vectors = np.zeros((2, design.terms))
    vectors[0, levels], vectors[1] = 1 / design.scale[levels - 1], np.append(1, -design.mean / design.scale)
    return Precision(np.append(0.3, design.scale**-2), vectors, [-1 / (len(levels) + 1), 0.01])


def test_an_arrow_is_factored_as_its_full_matrix_would_be():
    X, y, rng = table(widest=300)
    problem = Problem.of(X, y)
    theta, prior = rng.normal(size=problem.size) / 20, pooled_prior(problem.design, np.arange(3, 303))
    hessian, full = problem.compact(theta, True).hessian + prior, problem.objective(theta, True).hessian + prior
    assert isinstance(hessian, arrow.Arrow)
    inverse, Z, right = np.linalg.inv(full), standardised(X), rng.normal(size=(3, problem.size))
    close(hessian @ right[0], full @ right[0])
    for factor in (factorise(hessian), factorise(full)):
        assert factor.exact
        close(factor.solve(right), right @ inverse)
        close(factor.solve(right[0]), inverse @ right[0])
        close(factor.variances, inverse.diagonal())
        close(factor.row_variances(problem.design), np.einsum("ij,ij->i", Z @ inverse, Z))
        close(factor.whiten(right) @ factor.whiten(right).T, right @ inverse @ right.T)
        root = factor.draws(np.eye(problem.size))
        close(root.T @ root, inverse)


def test_a_factor_that_is_not_exact_still_solves_and_agrees_with_itself():
    X, y, rng = table(widest=300)
    problem = Problem.of(X, y)
    hessian = problem.compact(problem.base_rate(), True).hessian + pooled_prior(problem.design, np.arange(3, 303))
    factor, right = arrow.ArrowFactor(hessian, exact=False), rng.normal(size=problem.size)
    close(factor.solve(right), np.linalg.solve(hessian, right), 1e-7)
    root = factor.draws(np.eye(problem.size))
    close(factor.variances, (root**2).sum(0))
    close(factor.row_variances(problem.design), ((standardised(X) @ root.T) ** 2).sum(1))
    assert np.median(factor.variances / np.linalg.inv(hessian).diagonal()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", ["columns", "csr"])
def test_the_mode_with_many_levels_is_that_of_the_full_matrix(kind):
    X, y, _ = table(3000, widest=700)
    problem, dense = Problem.of(KINDS[kind](X), y), Problem.of(np.asarray(X), y)
    prior, mean = pooled_prior(dense.design, np.arange(3, 703)), np.full(problem.size, 0.01)
    found = pilot.mode(problem, prior, mean)
    assert found.converged and isinstance(found.hessian, arrow.Arrow)
    _, gradient, hessian = dense.objective(found.theta, True)
    left = np.linalg.solve(hessian + prior, gradient + prior @ (found.theta - mean))
    assert np.abs(dense.to_user(left)).max() < 1e-7


def test_memory_follows_the_cells_that_are_not_zero():
    def fit(rows, levels):
        X, y, _ = table(rows, levels)
        problem = Problem.of(X, y)
        return pilot.mode(problem, Precision(np.append(0, problem.design.scale**-2)))

    fit(3000, 700)  # compiles
    tracemalloc.start()
    converged = fit(100_000, 20_000).converged
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert converged and peak < 50e6
