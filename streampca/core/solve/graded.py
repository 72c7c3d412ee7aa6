"""This module finds each eigenvalue of a covariance to its own precision, whatever the scales.

Each entry of a Gram matrix is accurate relative to its own two columns, but an ordinary solver errs
by ε·λ₁ throughout. A pivoted Cholesky factor of the correlations, scaled back and given to a Jacobi
SVD, keeps that accuracy (Demmel and Veselić, "Jacobi's method is more accurate than QR", 1992).
"""

import numpy as np
from scipy.linalg import LinAlgError, lapack

from streampca.core.arrays import Floats
from streampca.core.model.rounding import EPSILON, variances_drawn_on

_SPOILT_BELOW = 1e-6  # of λ₁, where an ordinary solver may keep under nine digits
_UNLIKE_VARIANCES = 100
# These are SciPy's codes for LAPACK's letters: columns of any scale, and right vectors only.
_JOBS = {"joba": 0, "jobu": 3, "jobv": 0, "jobr": 0, "jobt": 0, "jobp": 0}


def differ_in_scale(variances: Floats) -> bool:
    """Tell whether the columns that vary differ enough for a graded solve to gain anything."""
    varying = variances[variances > 0]
    return bool(varying.size and varying.max() > _UNLIKE_VARIANCES * varying.min())


def is_spoilt(spectrum: Floats, count: int) -> bool:
    """Tell whether an ordinary solver's error matters to any of the `count` leading values."""
    return bool(count and spectrum[count - 1] < _SPOILT_BELOW * spectrum[0])


def floors_of(vectors: Floats, variances: Floats) -> Floats:
    """Return for each vector the variance that rounding in the sums could give it."""
    return _slack(len(variances)) * variances_drawn_on(vectors, variances)


def graded_eigenpairs(matrix: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Return all the eigenvalues of `matrix`, and its eigenvectors as rows.

    The upper triangle of the row-major `matrix` is read, and destroyed. `variances` is its
    diagonal, with zeros for any columns that are to count as constant. Eigenvalues that are mere
    rounding come back as zeros, between the others, since they can be larger than true ones.
    """
    size, spreads = len(matrix), np.sqrt(variances)
    inverses = np.divide(1, spreads, out=np.zeros(size), where=spreads > 0)
    matrix *= inverses
    matrix *= inverses[:, None]
    # A pivot this small is rounding, and all such pivots together are within the promise.
    least = min(_slack(size), 5e-13 / size)
    factor, pivots, rank, _ = lapack.dpstrf(matrix.T, least, lower=True, overwrite_a=True)
    order, upper = pivots - 1, factor.T
    dependent = size - int((factor.diagonal()[:rank] ** 2 > _slack(size)).sum())
    for row in range(size):
        upper[row, : row if row < rank else size] = 0
    upper *= spreads[order]
    _transpose_in_place(factor)  # LAPACK wants its columns contiguous, and the plan has no copy
    singular, _, vectors, work, _, failed = lapack.dgejsv(
        factor, **_JOBS, lwork=70 * (size + 1), overwrite_a=True
    )
    if failed:
        raise LinAlgError("The Jacobi sweeps did not converge.")
    vectors = np.take(vectors.T, np.argsort(order), axis=1, out=matrix, mode="clip")
    values = (singular * (work[0] / work[1])) ** 2
    margins = np.nan_to_num(values / floors_of(vectors, variances))
    weakest = np.argsort(margins)[:dependent]
    values[weakest[margins[weakest] <= 1]] = 0
    return values, vectors


def _slack(size: int) -> float:
    """Return a bound on the rounding in a matrix of correlations."""
    return (size + 16) * EPSILON


def _transpose_in_place(matrix: Floats) -> None:
    for at in range(len(matrix)):
        matrix[at, at:], matrix[at:, at] = matrix[at:, at].copy(), matrix[at, at:].copy()
