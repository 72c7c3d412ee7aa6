"""Groups of rows are pooled from their means, by the rule of Chan, Golub and LeVeque (1979).

The Gram matrix of all the rows about their common mean is the sum of the groups' own, plus
Σ wᵢ (μᵢ − μ)(μᵢ − μ)ᵀ. Every term is positive, so nothing cancels.
"""

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.kernels.kernel import Kernel
from streampca.core.kernels.underflow import flag_underflow


def pool_means(
    gram: Floats, weights: Floats, shifts: Floats, remainders: Floats, kernel: Kernel
) -> tuple[Floats, Floats]:
    """Add the spread between groups to `gram`, and return their pooled shift and remainder.

    Row i of `shifts + remainders` is the mean of group i. Means stay in two terms because at an
    offset of 1e9 one float64 holds only seven digits of the differences between them.
    """
    anchor = shifts[np.argmax(weights)]
    offsets = (shifts - anchor) + remainders
    centre = kernel.sum_columns(offsets, weights=weights) / weights.sum()
    deviations = (offsets - centre) * np.sqrt(weights)[:, None]
    kernel.add_gram(gram, deviations)
    flag_underflow(gram, deviations)
    return two_sum(anchor, centre)


def two_sum(one: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return the rounded sum, and exactly what rounding took from it (Knuth's TwoSum)."""
    total = one + other
    absorbed = total - one
    return total, (one - (total - absorbed)) + (other - absorbed)
