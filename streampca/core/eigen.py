"""Leading eigenpairs of a symmetric matrix, and the memory that LAPACK needs for them."""

from collections.abc import Callable
from contextlib import suppress

from scipy.linalg import LinAlgError, eigh, eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from streampca.core.arrays import Floats

_EVD_LIMIT = 32_767  # from here, the size of its workspace overflows a 32-bit integer


def leading_eigenpairs(
    make_matrix: Callable[[], Floats], size: int, count: int
) -> tuple[Floats, Floats]:
    """All the eigenvalues, descending, and the eigenvectors of the first `count` as rows.

    `make_matrix` returns a new row-major matrix, of which the upper triangle is read.
    LAPACK destroys it, so a second attempt makes it again rather than keep a copy.
    """

    def by_driver(driver: str) -> tuple[Floats, Floats]:
        values, vectors = eigh(
            make_matrix().T,  # column-major, so that SciPy does not copy it
            lower=True,
            overwrite_a=True,
            check_finite=False,
            driver=driver,
        )
        return values[::-1], vectors.T[::-1][:count]

    if not _subset_pays(size, count):
        return by_driver("evd" if size < _EVD_LIMIT else "evr")
    # On tied eigenvalues, as from balanced one-hot data, a subset can fail or come back short
    # (scipy issue 13913). QR iteration is slower, but works in place and so within the plan.
    with suppress(LinAlgError):
        values, vectors = _by_subset(make_matrix(), count)
        if len(vectors) == count:
            return values, vectors
    return by_driver("ev")


def _by_subset(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """What `syevr` does for a subset, step by step: its tridiagonal gives every eigenvalue."""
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
    """The peak of `leading_eigenpairs`, with the matrix and the vectors."""
    matrices = size + 3 * count if _subset_pays(size, count) else 3 * size
    return 8 * size * (matrices + 128)


def _subset_pays(size: int, count: int) -> bool:
    return size > 256 and count <= size // 4
