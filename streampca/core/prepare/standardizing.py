"""These functions turn sums of squares into the divisors of variances and of columns."""

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.errors import InputError
from streampca.options.table import Options

_MOST_ROUNDINGS = 1000


def degrees_of(weight: float, options: Options, place: str) -> float:
    """Return the degrees of freedom, which sums of squares are divided by."""
    if weight < 2 * options.ddof:
        raise InputError(
            f"{place}: the weights add up to {weight:.6g}. They count rows, and a variance needs "
            "at least 2. Scale them up, or give --ddof 0, for which their scale does not matter."
        )
    return weight - options.ddof


@np.errstate(divide="ignore")
def divisors_of(scale: Floats, weights: Floats | None) -> Floats:
    """Return what centred columns are divided by, which is infinite for a weight of zero."""
    return scale if weights is None else scale / np.nan_to_num(weights)


def are_constant(squares: Floats, weight: float, magnitudes: Floats) -> Array:
    """Tell which columns vary by no more than rounding, given the size of their values.

    scikit-learn's `StandardScaler` allows one rounding for each row. Past some number of rows, that
    would take in columns that merely lie far from zero.
    """
    allowed = min(max(weight, 4), _MOST_ROUNDINGS) * np.finfo(np.float64).eps
    return np.sqrt(squares / weight) <= allowed * np.abs(magnitudes)


def scale_of(squares: Floats, degrees: float, constant: Array, options: Options) -> Floats:
    """Return each column's standard deviation, or 1 if it is constant or not standardised."""
    scale = np.ones(len(squares))
    if options.standardize:
        np.sqrt(squares / degrees, out=scale, where=(squares > 0) & ~constant)
    return scale
