"""From moments to a model: the covariance, its eigenvectors, and how many to keep."""

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats, zeros
from streampca.core.blas_threads import single_thread
from streampca.core.eigen import eigensolve_bytes, leading_eigenpairs
from streampca.core.gram import add_gram
from streampca.core.model import Model
from streampca.core.moments import Moments
from streampca.core.pooling import FAINT
from streampca.errors import InputError
from streampca.options import SOLVING, Options

# float32 products leave noise of up to this share of λ₁ in directions that have no variance.
_MIXED_FLOOR = 1e-6


def check_solvable(rows: int | None, columns: int, options: Options, place: str) -> None:
    """Refuse a shape that cannot give the components asked for. `rows` may be unknown."""
    if rows is not None and rows < 2:
        raise InputError(
            f"{place} has {wording.count(rows, 'row')}, and a variance needs at least 2. "
            "Give more rows."
        )
    most, noun = (rows, "row") if rows is not None and rows < columns else (columns, "column")
    if isinstance(options.n_components, int) and options.n_components > most:
        raise InputError(
            f"{place} has {wording.count(most, noun)}, too few for "
            f"{options.n_components:,} components. Lower -k to {most:,} or less."
        )


def most_components(rows: int, columns: int, options: Options) -> int:
    """The number of components, or its bound where a fraction of the variance decides."""
    wanted = options.n_components
    return wanted if isinstance(wanted, int) else min(rows, columns)


def solve_bytes(rows: int, columns: int, options: Options) -> int:
    """The peak of `solve`, besides the moments."""
    return eigensolve_bytes(columns, most_components(rows, columns, options))


@np.errstate(all="ignore")  # the results are checked instead
def solve(moments: Moments, options: Options, place: str = "The input") -> Model:
    """Eigendecompose the covariance of `moments`, which stay as they are."""
    check_solvable(moments.count, moments.columns, options, place)
    used = np.flatnonzero(moments.gaps == 0)
    if not used.size:
        raise InputError(f"{place} has only missing values. Check that it was written in full.")
    check_solvable(moments.count, used.size, options, place)

    degrees = moments.weight - options.ddof
    # Without centring, the mean counts as one more row of deviations.
    uncentred = np.sqrt(moments.weight) * moments.shift[None, used] * (not options.center)
    squares = moments.gram.diagonal()[used] + uncentred[0] ** 2
    _check_range(squares, uncentred[0], used, options, place)
    scale = np.ones(used.size)
    if options.standardize:
        np.sqrt(squares / degrees, out=scale, where=squares > 0)
    variances = squares / degrees / scale**2
    # LAPACK's MRRR driver loses accuracy far from 1. A power of two rescales without rounding.
    unit = 2.0 ** np.frexp(variances.max())[1] / 2

    def covariance() -> Floats:
        matrix = zeros((used.size, used.size))
        for position, row in enumerate(used):
            matrix[position] = moments.gram[row, used]
        if not options.center:
            add_gram(matrix, uncentred)
        matrix /= scale[:, None] * degrees
        matrix /= scale * unit
        return matrix

    with single_thread():
        values, vectors = leading_eigenpairs(
            covariance, used.size, most_components(moments.count, used.size, options)
        )
    values = np.maximum(values, 0) * unit  # rounding can take a zero eigenvalue below zero
    total = float(variances.sum())
    ratios = values / total if total else np.zeros_like(values)
    kept = _count_kept(ratios, options)

    noise = max(used.size * float(np.finfo(np.float64).eps), _MIXED_FLOOR * moments.mixed)
    return Model(
        components=_with_standard_signs(vectors[:kept]),
        explained_variance=values[:kept],
        explained_variance_ratio=ratios[:kept],
        mean=moments.shift[used] if options.center else np.zeros(used.size),
        mean_remainder=moments.remainder[used] if options.center else np.zeros(used.size),
        scale=scale,
        column_index=used.astype(np.int64),
        input_columns=moments.columns,
        rows=moments.count,
        total_variance=total,
        rounding_floor=noise * float(values[0]),
        options={name: getattr(options, name) for name in SOLVING}
        | {"precision": "mixed" if moments.mixed else "float64"},
        moments=moments,
    )


def _check_range(squares: Floats, means: Floats, used: Array, options: Options, place: str) -> None:
    """Refuse sums of squares that float64 could not hold, where they bear on the result."""
    if not np.isfinite(squares.sum()):
        raise InputError(
            f"{place}: the squares of column {used[np.argmax(squares)]} overflow float64. "
            "Rescale the data."
        )
    faint = (squares < FAINT) & ((squares != 0) | (means != 0))
    if faint.any() and (options.standardize or squares.max() < FAINT):
        raise InputError(
            f"{place}: column {used[np.argmax(faint)]} varies so little that its squares "
            "underflow float64. Rescale the data."
        )


def _count_kept(ratios: Floats, options: Options) -> int:
    """For a fraction, the fewest components that explain more than it, as in scikit-learn."""
    if not isinstance(options.n_components, float):
        return len(ratios)
    if not ratios.any():
        return 1
    enough = int(np.searchsorted(np.cumsum(ratios), options.n_components, side="right")) + 1
    return min(enough, len(ratios))


def _with_standard_signs(vectors: Floats) -> Floats:
    """A copy in which each row's largest entry in magnitude is positive, as in scikit-learn."""
    signed = zeros(vectors.shape)
    for source, target in zip(vectors, signed, strict=True):
        np.multiply(source, np.sign(source[np.abs(source).argmax()]), out=target)
    return signed
