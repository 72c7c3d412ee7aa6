"""Leading eigenpairs of a symmetric matrix, and the memory that LAPACK needs for them."""

from collections.abc import Callable
from contextlib import suppress

from scipy.linalg import LinAlgError, eigh

from streampca.core.arrays import Floats

_EVD_LIMIT = 32_767  # from here, the size of its workspace overflows a 32-bit integer


def leading_eigenpairs(
    make_matrix: Callable[[], Floats], size: int, count: int
) -> tuple[Floats, Floats]:
    """The `count` largest eigenvalues, descending, and their eigenvectors as rows.

    `make_matrix` returns a new row-major matrix, of which the upper triangle is read.
    LAPACK destroys it, so a second attempt makes it again rather than keep a copy.
    """

    def attempt(driver: str, subset: tuple[int, int] | None = None) -> tuple[Floats, Floats]:
        values, vectors = eigh(
            make_matrix().T,  # column-major, so that SciPy does not copy it
            lower=True,
            overwrite_a=True,
            check_finite=False,
            driver=driver,
            subset_by_index=subset,
        )
        return values[::-1][:count], vectors.T[::-1][:count]

    if not _subset_pays(size, count):
        return attempt("evd" if size < _EVD_LIMIT else "evr")

    # On tied eigenvalues, as from balanced one-hot data, a subset can fail or come back short
    # (scipy issue 13913). QR iteration is slower, but works in place and so within the plan.
    with suppress(LinAlgError):
        values, vectors = attempt("evr", (size - count, size - 1))
        if len(values) == count:
            return values, vectors
    return attempt("ev")


def eigensolve_bytes(size: int, count: int) -> int:
    """The peak of `leading_eigenpairs`, with the matrix and the vectors."""
    matrices = size + 2 * count if _subset_pays(size, count) else 3 * size
    return 8 * size * (matrices + 128)


def _subset_pays(size: int, count: int) -> bool:
    return size > 256 and count <= size // 4
