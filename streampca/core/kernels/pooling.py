"""Groups of rows are pooled from their means, by the rule of Chan, Golub and LeVeque (1979).

The Gram matrix of all the rows about their common mean is the sum of the groups' own, plus
Σ wᵢ (μᵢ − μ)(μᵢ − μ)ᵀ. Every term is positive, so nothing cancels.
"""

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.kernels.gram import PanelMap, add_gram

# A sum of squares below this may have lost digits to underflow.
UNDERFLOW_LIMIT = 1e-280
# Such a sum is raised to this if its column varies. No other sum notices it, but it is not zero.
UNDERFLOW_SENTINEL = 1e-300


def pool_means(
    gram: Floats, weights: Floats, shifts: Floats, remainders: Floats, panel_map: PanelMap = map
) -> tuple[Floats, Floats]:
    """Add the spread between groups to `gram`, and return their pooled shift and remainder.

    Row i of `shifts + remainders` is the mean of group i. Means stay in two terms because at an
    offset of 1e9 one float64 holds only seven digits of the differences between them.
    """
    anchor = shifts[np.argmax(weights)]
    offsets = (shifts - anchor) + remainders
    centre = np.average(offsets, axis=0, weights=weights)
    deviations = (offsets - centre) * np.sqrt(weights)[:, None]
    add_gram(gram, deviations, panel_map=panel_map)
    flag_underflow(gram, deviations)
    return two_sum(anchor, centre)


def two_sum(one: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return the rounded sum, and exactly what rounding took from it (Knuth's TwoSum)."""
    total = one + other
    absorbed = total - one
    return total, (one - (total - absorbed)) + (other - absorbed)


def flag_underflow(gram: Floats, rows: Array, columns: Array | None = None) -> None:
    """Keep a column whose squares underflow from passing for a constant one.

    Its entry on the diagonal of `gram` is raised to `UNDERFLOW_SENTINEL`. `rows` holds the centred
    values of all the columns, or just of `columns`.
    """
    squares = gram.diagonal() if columns is None else gram.diagonal()[columns]
    tiny = np.flatnonzero(squares < UNDERFLOW_LIMIT)
    if tiny.size:
        varying = tiny[rows[:, tiny].any(axis=0)]
        varying = varying if columns is None else columns[varying]
        gram[varying, varying] = np.maximum(gram[varying, varying], UNDERFLOW_SENTINEL)
