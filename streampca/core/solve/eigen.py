"""This module finds leading eigenpairs of a symmetric matrix, and the memory that they need."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError, blas, eigh, eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from streampca.core.arrays import Floats
from streampca.core.solve.search import LEAST_RESIDUAL, Search, block_size, search_bytes
from streampca.sizes import SIZES

_EVD_LIMIT = 32_767  # from here, the size of its workspace overflows a 32-bit integer


@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """These are the leading eigenvectors of a matrix, and what is known of its eigenvalues."""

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

    def by_driver(driver: str) -> Eigenpairs:
        values, vectors = eigh(
            make_matrix().T,  # column-major, so that SciPy does not copy it
            lower=True,
            overwrite_a=True,
            check_finite=False,
            driver=driver,
        )
        return Eigenpairs.of(values[::-1], vectors.T[::-1][:count])

    if not _subset_pays(size, count):
        return by_driver("evd" if size < _EVD_LIMIT else "evr")
    if _search_pays(size, count) and (found := _by_search(make_matrix(), count)):
        return found
    # On tied eigenvalues, as from balanced one-hot data, a subset can fail or come back short
    # (scipy issue 13913). QR iteration is slower, but works in place and so within the plan.
    with suppress(LinAlgError):
        values, vectors = _by_subset(make_matrix(), count)
        if len(vectors) == count:
            return Eigenpairs.of(values, vectors)
    return by_driver("ev")


def _by_search(matrix: Floats, count: int) -> Eigenpairs | None:
    """Find the eigenpairs by block Lanczos, or return None if that does not converge.

    It gives up once it has cost about as much as the direct solve would.
    """
    size, search = len(matrix), Search(len(matrix), count + 1)

    def times(vectors: Floats) -> Floats:
        return blas.dsymm(1.0, matrix.T, vectors.T, lower=True).T  # type: ignore[no-any-return]

    search.advance()
    for _ in range(size // len(search.block)):
        search.extend(times(search.block))
        search.advance()
        if search.residuals.max() <= LEAST_RESIDUAL / 2:
            break
    values, vectors = search.eigenpairs()
    values, diagonal = values[: count + 1], matrix.diagonal()
    # The residuals are taken afresh, since the search has its own from recombined products.
    residuals = np.linalg.norm(times(vectors) - values[:, None] * vectors, axis=1)
    if not residuals.max() <= LEAST_RESIDUAL * values[0]:
        return None
    squares = 2 * sum(row[at:] @ row[at:] for at, row in enumerate(matrix)) - diagonal @ diagonal
    return Eigenpairs.of(values, vectors[:count], float(squares))


def _by_subset(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Return every eigenvalue and the `count` leading eigenvectors. It overwrites `matrix`.

    These are the steps that `syevr` takes for a subset. Taken one by one, they expose the
    tridiagonal matrix, which gives all of the eigenvalues.
    """
    size = len(matrix)
    work, _ = lapack.dsytrd_lwork(size, lower=True)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(
        matrix.T, lower=True, lwork=int(work), overwrite_a=True
    )
    values = eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf")
    _, vectors = eigh_tridiagonal(
        diagonal, beside, select="i", select_range=(size - count, size - 1), lapack_driver="stebz"
    )
    # The reflectors start one row down. Seen from one element on, they need no copy.
    below = reflectors.T.reshape(-1)[1 : 1 + size * (size - 1)].reshape(size - 1, size).T
    vectors[1:] = lapack.dormqr("L", "N", below, scales, vectors[1:], 64 * (count + 65))[0]
    return values[::-1], vectors.T[::-1]


def eigensolve_bytes(size: int, count: int) -> int:
    """Return the peak memory of `leading_eigenpairs`, with the matrix and the vectors.

    A subset takes the matrix and three copies of the vectors, and a full solve three matrices.
    Either is allowed 128 more vectors of workspace.
    """
    matrices = size + 3 * count if _subset_pays(size, count) else 3 * size
    searching = sum(search_bytes(size, count + 1)) if _search_pays(size, count) else 0
    return 8 * size * (matrices + 128) + searching


def _subset_pays(size: int, count: int) -> bool:
    return size > 256 and count <= size // 4


def _search_pays(size: int, count: int) -> bool:
    return size > SIZES.largest_direct_solve and block_size(size, count + 1) <= size // 40
