"""This module solves normal equations by elimination, which passes over terms that are redundant.

It uses only elementwise arithmetic, so that the bits are the same on every CPU.
"""

from typing import NamedTuple

import numpy as np

from streampca.core.arrays import Floats

# A term is redundant if the terms before it leave less than this share of its squares.
_LEAST_SHARE = 1e-12


class LeastSquares(NamedTuple):
    """This is the fit of n columns on q terms."""

    coefficients: Floats  # (q, n), and zero for a redundant term
    explained: Floats  # (q, n): its Gram matrix is that of the fitted values
    reach: Floats  # (n,): the sum of the lengths of the fit's parts, which rounding goes by


@np.errstate(all="ignore")
def least_squares(products: Floats, cross: Floats) -> LeastSquares:
    """Fit each column, given the terms' products with one another, and with the columns.

    `cross` is (q, n). `products` is (q, q, n), or (q, q, 1) if they serve for every column, and
    only its upper triangle is read.
    """
    squares, products, cross = products.diagonal().T, products.copy(), cross.copy()
    pivots = np.empty_like(squares)
    for at, row in enumerate(products):
        pivots[at] = np.where(row[at] > _LEAST_SHARE * squares[at], row[at], np.inf)
        factors = row[at + 1 :] / pivots[at]
        products[at + 1 :, at + 1 :] -= factors[:, None] * row[at + 1 :]
        cross[at + 1 :] -= factors * cross[at]
    explained = cross / np.sqrt(pivots)
    for at in reversed(range(len(cross))):
        cross[at] /= pivots[at]
        cross[:at] -= products[:at, at] * cross[at]
    return LeastSquares(cross, explained, (np.abs(cross) * np.sqrt(squares)).sum(axis=0))
