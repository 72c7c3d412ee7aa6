"""Eigensolvers for a symmetric matrix in memory, and the memory that they need.

Each entry of a Gram matrix is accurate relative to its own two columns, but an ordinary solver errs
by ε·λ₁ throughout. The graded solver keeps that accuracy, whatever the columns' scales: it gives a
pivoted Cholesky factor of the correlations, scaled back, to a Jacobi SVD (Demmel and Veselić,
"Jacobi's method is more accurate than QR", 1992).
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.linalg import LinAlgError

from streampca.core.arrays import Floats
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.device import current_device
from streampca.core.kernels.kernel import tiles
from streampca.core.kernels.libraries import with_lapack
from streampca.core.model.data import EPSILON, variances_drawn_on
from streampca.core.solve.iterative import LEAST_RESIDUAL, BlockLanczos, block_size, lanczos_bytes
from streampca.sizes import SIZES

_EVD_LIMIT = 32_767  # from here, the size of its workspace overflows a 32-bit integer
_LARGEST_SMALL = 256  # up to which NumPy solves, since its copies cost less than loading SciPy
_MIRRORED_AT_ONCE = 128

_INACCURATE_BELOW = 1e-6  # of λ₁, where an ordinary solver may keep under nine digits
_UNLIKE_VARIANCES = 100
# SciPy's codes for LAPACK's letters: columns of any scale, and right vectors only.
_JOBS = {"joba": 0, "jobu": 3, "jobv": 0, "jobr": 0, "jobt": 0, "jobp": 0}


@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """The leading eigenvectors of a matrix, and what is known of its eigenvalues."""

    values: Floats  # descending: all of them, or else one more than there are vectors
    vectors: Floats  # as rows
    squares: float  # the sum of the squares of all the values, over that of the largest

    @classmethod
    def of(cls, values: Floats, vectors: Floats, squares: float | None = None) -> "Eigenpairs":
        """Make eigenpairs from the unscaled sum of `squares`, by default that of `values`."""
        squares = float(values @ values) if squares is None else squares
        return cls(values, vectors, squares / (values[0] ** 2 or 1))


def leading_eigenpairs(make_matrix: Callable[[], Floats], size: int, count: int) -> Eigenpairs:
    """Return eigenvalues, with the eigenvectors of the `count` largest.

    `make_matrix` returns a new row-major matrix, of which the upper triangle is read.
    LAPACK destroys it, so a second attempt makes it again rather than keep a copy.
    """

    @with_lapack()
    def by_driver(driver: str) -> Eigenpairs:
        values, vectors = scipy.linalg.eigh(
            make_matrix().T,  # column-major, so that SciPy does not copy it
            lower=True,
            overwrite_a=True,
            check_finite=False,
            driver=driver,
        )
        return Eigenpairs.of(values[::-1], vectors.T[::-1][:count])

    is_large = size >= SIZES.least_device_solve and count and current_device()
    if is_large and (solved := new_kernel().leading_eigenpairs(make_matrix(), count)):
        return Eigenpairs.of(*solved)
    if size <= _LARGEST_SMALL:
        values, vectors = np.linalg.eigh(make_matrix().T, "L")
        return Eigenpairs.of(values[::-1], vectors.T[::-1][:count])
    if not _subset_pays(size, count):
        return by_driver("evd" if size < _EVD_LIMIT else "evr")
    if _lanczos_pays(size, count) and (found := _by_lanczos(make_matrix(), count)):
        return found
    # On tied eigenvalues, as from balanced one-hot data, a subset can fail or come back short
    # (scipy issue 13913). QR iteration is slower, but works in place and so within the plan.
    with suppress(LinAlgError):
        values, vectors = _by_subset(make_matrix(), count)
        if len(vectors) == count:
            return Eigenpairs.of(values, vectors)
    return by_driver("ev")


def _by_lanczos(matrix: Floats, count: int) -> Eigenpairs | None:
    """Find the eigenpairs by block Lanczos, or return None if that does not converge.

    It gives up once it has cost about as much as the direct solve would.
    """
    size, search, kernel = len(matrix), BlockLanczos(len(matrix), count + 1), new_kernel()
    _mirror(matrix)  # the kernel's product with all of it beats BLAS's with one triangle

    def times(vectors: Floats) -> Floats:
        images = np.empty(vectors.T.shape)
        kernel.multiply(matrix, vectors.T, images)
        return images.T

    search.advance()
    for _ in range(size // len(search.block)):
        search.extend(times)
        search.advance()
        if search.residuals.max() <= LEAST_RESIDUAL / 2:
            break
    values, vectors = search.eigenpairs()
    values = values[: count + 1]
    # The residuals are taken afresh, since the search has its own from recombined products.
    residuals = np.linalg.norm(times(vectors) - values[:, None] * vectors, axis=1)
    if not residuals.max() <= LEAST_RESIDUAL * values[0]:
        return None
    return Eigenpairs.of(values, vectors[:count], float(sum(row @ row for row in matrix)))


def _mirror(matrix: Floats) -> None:
    """Copy the upper triangle over the lower, in squares that stay in the cache."""
    strips = list(tiles(0, len(matrix), _MIRRORED_AT_ONCE))
    for at, rows in enumerate(strips):
        matrix[rows, rows] = np.triu(matrix[rows, rows]) + np.triu(matrix[rows, rows], 1).T
        for columns in strips[:at]:
            matrix[rows, columns] = matrix[columns, rows].T


@with_lapack()
def _by_subset(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Return every eigenvalue and the `count` leading eigenvectors. It overwrites `matrix`.

    These are the steps that `syevr` takes for a subset. Taken one by one, they expose the
    tridiagonal matrix, which gives all of the eigenvalues.
    """
    size = len(matrix)
    work, _ = scipy.linalg.lapack.dsytrd_lwork(size, lower=True)
    reflectors, diagonal, beside, scales, _ = scipy.linalg.lapack.dsytrd(
        matrix.T, lower=True, lwork=int(work), overwrite_a=True
    )
    values = scipy.linalg.eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf")
    _, vectors = scipy.linalg.eigh_tridiagonal(
        diagonal, beside, select="i", select_range=(size - count, size - 1), lapack_driver="stebz"
    )
    # The reflectors start one row down. Seen from one element on, they need no copy.
    below = reflectors.T.reshape(-1)[1 : 1 + size * (size - 1)].reshape(size - 1, size).T
    vectors[1:] = scipy.linalg.lapack.dormqr(
        "L", "N", below, scales, vectors[1:], 64 * (count + 65)
    )[0]
    return values[::-1], vectors.T[::-1]


def eigensolve_bytes(size: int, count: int) -> int:
    """Return the peak memory of `leading_eigenpairs`, with the matrix and the vectors.

    A subset takes the matrix and three copies of the vectors, and a full solve three matrices.
    NumPy's copies add two. Each is allowed 128 more vectors of workspace.
    """
    matrices = size + 3 * count if _subset_pays(size, count) else 3 * size
    matrices += 2 * size if size <= _LARGEST_SMALL else 0
    searching = sum(lanczos_bytes(size, count + 1)) if _lanczos_pays(size, count) else 0
    return 8 * size * (matrices + 128) + searching


def _subset_pays(size: int, count: int) -> bool:
    return size > _LARGEST_SMALL and count <= size // 4


def _lanczos_pays(size: int, count: int) -> bool:
    return size > SIZES.largest_direct_solve and block_size(size, count + 1) <= size // 40


def differ_in_scale(variances: Floats) -> bool:
    """Tell whether the columns that vary differ enough for a graded solve to gain anything."""
    varying = variances[variances > 0]
    return bool(varying.size and varying.max() > _UNLIKE_VARIANCES * varying.min())


def loses_digits(spectrum: Floats, count: int) -> bool:
    """Tell whether an ordinary solver's error matters to any of the `count` leading values."""
    return bool(count and spectrum[count - 1] < _INACCURATE_BELOW * spectrum[0])


def floors_of(vectors: Floats, variances: Floats) -> Floats:
    """Return for each vector the variance that rounding in the sums could give it."""
    return _slack(len(variances)) * variances_drawn_on(vectors, variances)


@with_lapack()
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
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        matrix.T, least, lower=True, overwrite_a=True
    )
    order, upper = pivots - 1, factor.T
    dependent = size - int((factor.diagonal()[:rank] ** 2 > _slack(size)).sum())
    for row in range(size):
        upper[row, : row if row < rank else size] = 0
    upper *= spreads[order]
    _transpose_in_place(factor)  # LAPACK wants its columns contiguous, and the plan has no copy
    singular, _, vectors, work, _, failed = scipy.linalg.lapack.dgejsv(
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
