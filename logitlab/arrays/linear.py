"""Small symmetric systems: a Cholesky factor that skips dependent columns, and what is built on
it."""

import numpy as np

from logitlab.arrays.compiled import Array, jit_inner_sums, jit_sums

LAPACK_ABOVE = 400  # below this size, waking BLAS threads costs more than they save
LEAST_PIVOT = 1e-15  # of its diagonal entry: a smaller one is rounding


@jit_inner_sums
def add_multiple(out: Array, multiple: float, values: Array) -> None:
    """For kernels, in which an array expression would allocate, and take long to compile."""
    for k in range(out.size):
        out[k] += multiple * values[k]


@jit_inner_sums
def dot(left: Array, right: Array, count: int) -> float:
    """Of the first `count` entries."""
    total = 0.0
    for k in range(count):
        total += left[k] * right[k]
    return total


@jit_sums
def factor(matrix: Array, tolerance: float) -> Array:
    """Lower Cholesky factor. A column whose pivot is under `tolerance` of its diagonal is left at
    zero."""
    size = matrix.shape[0]
    lower = np.zeros((size, size))
    for j in range(size):
        row = lower[j]
        for k in range(j + 1):
            other = lower[k]
            rest = matrix[j, k] - dot(row, other, k)
            if k < j:
                row[k] = rest / other[k] if other[k] > 0.0 else 0.0
            elif rest > tolerance * matrix[j, j] and rest > 0.0:
                row[j] = np.sqrt(rest)
    return lower


def cholesky(matrix: Array, tolerance: float = LEAST_PIVOT) -> Array | None:
    """The factor, or None unless the matrix is positive definite by that margin."""
    if len(matrix) <= LAPACK_ABOVE:
        lower = factor(np.ascontiguousarray(matrix), tolerance)
        return lower if np.count_nonzero(lower.diagonal()) == len(lower) else None
    try:
        lower = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    return lower if (lower.diagonal() ** 2 > tolerance * matrix.diagonal()).all() else None


def damped_cholesky(matrix: Array) -> Array:
    """The factor of the matrix or, if that is not positive definite, of a near one that is."""
    lower = cholesky(matrix)
    if lower is not None:
        return lower
    if not np.isfinite(matrix).all():
        raise FloatingPointError("the Hessian is not finite")
    diagonal = np.abs(matrix.diagonal())
    for damping in (1e-14, 1e-11):
        lower = cholesky(matrix + np.diag(damping * (diagonal + 1e-3 * diagonal.max() + 1e-30)))
        if lower is not None:
            return lower
    # Indefinite, as Firth's Hessian can be: go downhill along those axes too.
    values, vectors = np.linalg.eigh(matrix)
    values = np.abs(values)
    return np.linalg.cholesky(vectors * np.maximum(values, 1e-10 * values.max()) @ vectors.T)


@jit_sums
def solve(lower: Array, right: Array) -> Array:
    """x such that lower lower' x = right."""
    x = right.copy()
    for j in range(x.size):
        x[j] = (x[j] - dot(lower[j], x, j)) / lower[j, j]
    for j in range(x.size - 1, -1, -1):
        x[j] /= lower[j, j]
        add_multiple(x[:j], -x[j], lower[j])
    return x


@jit_sums
def _inverse(lower: Array) -> Array:
    inverse = np.zeros(lower.shape)
    for j, row in enumerate(inverse):
        row[j] = 1 / lower[j, j]
        for k in range(j):
            add_multiple(row[:j], -lower[j, k] * row[j], inverse[k])
    return inverse


def invert_factor(lower: Array) -> Array:
    if len(lower) <= LAPACK_ABOVE:
        return _inverse(lower)
    from scipy.linalg.lapack import dtrtri

    return dtrtri(lower.T)[0].T


def inverse_root(matrix: Array) -> Array:
    """Lower triangular R with R' R equal to the matrix's inverse."""
    return invert_factor(damped_cholesky(matrix))


def lower_root(matrix: Array) -> Array:
    """Lower triangular R with R' R equal to the matrix, which may be singular."""
    return np.flip(factor(np.flip(matrix).copy(), LEAST_PIVOT)).T.copy()


def complement(vectors: Array) -> Array:
    """Orthonormal columns spanning all that is orthogonal to the given independent columns."""
    return np.linalg.qr(vectors, mode="complete")[0][:, vectors.shape[1] :]


def as_lower(root: Array) -> Array:
    """A square lower triangular matrix with the same root' root."""
    square = np.pad(root, ((0, max(root.shape[1] - root.shape[0], 0)), (0, 0)))
    return np.flip(np.linalg.qr(square[:, ::-1], mode="r"))
