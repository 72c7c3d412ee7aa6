"""This is the inner loop of pass 1, which turns tiles into a mean and a centred Gram matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats, zeros
from streampca.core.blocks import (
    Block,
    TileSize,
    are_small_integers,
    is_sparse,
    weighted_sums,
    with_rows_scaled,
)
from streampca.core.kernels.choosing import new_kernel
from streampca.core.kernels.gram import PanelMap
from streampca.core.kernels.pooling import pool_means
from streampca.core.kernels.underflow import flag_underflow
from streampca.errors import BadValueError
from streampca.options.table import Precision

# This adjusts in place a shifted tile or, given their places, the shifted columns of a sparse one.
# `rows=` says which of the tile's rows it is given.
Refine = Callable[..., None]

# Columns of a sparse tile that are fuller than this are multiplied faster as dense ones. Above a
# half they would have to be in any case.
_FULLEST_SPARSE = 0.3
_TILES_POOLED_AT_ONCE = 16
_WEIGHT_CLASS_BITS = 8


class Accumulator:
    """An accumulator sums tiles. Call `start`, then `add` for each tile, then `finish`.

    Raw sums of squares cancel: with values near 1e8 and a spread of 1, rounding is as large as
    the variance. So each tile is shifted by the mean of the tile before it, which is known
    without another walk over the values. However the data drifts, the squares summed are then
    only a few times the squares about the overall mean, and that bounds the cancellation. Of a
    sparse tile only the fuller columns are shifted, by their own mean.

    A value that is not finite raises `BadValueError`.
    """

    def __init__(self, tiles: TileSize, precision: Precision, panel_map: PanelMap = map) -> None:
        self._mixed = precision == "mixed"
        self._columns = columns = tiles.columns
        self._part_rows = tiles.part.rows
        self._panel_map = panel_map
        self._dense_part = zeros((tiles.dense_part(_FULLEST_SPARSE),))
        # Entry 0 stands for the rows pooled so far, and the others for the tiles since.
        self._weights = np.zeros(_TILES_POOLED_AT_ONCE + 1)
        self._shifts = np.zeros((_TILES_POOLED_AT_ONCE + 1, columns))
        self._remainders = np.zeros_like(self._shifts)

    @staticmethod
    def working_bytes(tiles: TileSize, precision: Precision) -> int:
        """Return the memory held besides the Gram matrix that `finish` returns.

        The means take six float64 tables: the shifts, the remainders and pooling's temporaries.
        """
        # Checking for constant or missing columns takes a copy and a mask of a dense tile.
        column_checks = (tiles.itemsize + 1) * tiles.rows * tiles.columns if tiles.dense else 0
        split = tiles.split_bytes + 8 * tiles.dense_part(_FULLEST_SPARSE)
        means = 6 * 8 * (_TILES_POOLED_AT_ONCE + 1) * tiles.columns
        return new_kernel().gram_bytes(tiles, precision == "mixed") + column_checks + split + means

    def start(self) -> None:
        """Begin a new sum, and discard any that is under way."""
        vars(self).pop("_gram", None)  # before the next is made
        self._kernel = new_kernel(self._panel_map)  # so that no sum depends on the one before
        self._gram = zeros((self._columns, self._columns))
        self._weights[0] = self._shifts[0] = self._remainders[0] = 0
        self._entries = 1
        self._previous_rows = 0
        self._previous_type: np.dtype[Any] | None = None

    @np.errstate(all="ignore")  # the results are checked instead
    def add(
        self, values: Block, weights: Floats | None = None, refine: Refine | None = None
    ) -> None:
        """Add a tile of at least one row, which stays unchanged. `weights` must be positive."""
        rows = values.shape[0]
        if not is_sparse(values):
            # The mean of a few rows is no guide to many more, nor that of light rows to heavy ones.
            # That of another type may lie outside this one's range.
            is_alike = rows <= 2 * self._previous_rows and values.dtype == self._previous_type
            if weights is not None or not is_alike:
                self._shift = self._rough_mean(values[: self._part_rows], weights)
            self._enter(*self._add_dense(values, weights, refine), rows, weights)
        elif weights is None:
            self._enter(*self._add_sparse(values, None, refine), rows, None)
        else:
            self._add_sparse_by_weight(values, weights, refine)
        self._previous_type = values.dtype

    @np.errstate(all="ignore")
    def finish(self) -> tuple[Floats, Floats, Floats]:
        """Return the mean's shift and remainder, and the Gram matrix about it.

        The caller owns all three.
        """
        self._pool()
        gram = self._gram
        del self._gram
        return self._shifts[0].copy(), self._remainders[0].copy(), gram

    def _enter(self, shift: Array, sums: Array, rows: int, weights: Floats | None) -> None:
        """Record the mean of a tile just added, from the column `sums` of its rows less `shift`."""
        entry = self._entries
        self._weights[entry] = rows if weights is None else weights.sum()
        self._previous_rows = rows if weights is None else 0
        self._shifts[entry] = shift
        self._remainders[entry] = sums / self._weights[entry]
        self._shift = shift + self._remainders[entry]
        self._entries += 1
        if self._entries == len(self._weights):
            self._pool()

    def _rough_mean(self, values: Array, weights: Floats | None) -> Floats:
        # Going by way of the first row gives a constant column exactly its value, and so a
        # variance of exactly zero.
        first: Floats = values[0].astype(np.float64)
        sums = self._kernel.sum_columns(values, first, weights)
        return first + sums / (len(values) if weights is None else weights.sum())

    def _add_dense(
        self, values: Array, weights: Floats | None, refine: Refine | None
    ) -> tuple[Array, Array]:
        """Add the tile's products, and return its shift and the column sums about that."""
        shift, gram = self._shift, self._gram
        if weights is None and are_small_integers(values.dtype):
            # The values stay whole, and this is no further from their mean than their spread.
            shift = np.rint(shift)
        elif weights is None and self._mixed and np.can_cast(values.dtype, "f4"):
            shift = shift.astype(np.float32).astype(np.float64)
        rows, pending = values, shift
        if refine:
            rows, pending = np.subtract(values, shift, dtype=np.float64), np.zeros_like(shift)
            refine(rows, None)
        sums = self._kernel.add_gram(gram, rows, pending, weights, mixed=self._mixed)
        # NaN and infinity show in the sums, and overflow in the diagonal, so the tile is not read.
        is_double = values.dtype.kind == "f" and values.itemsize > 4
        if not np.isfinite(gram.diagonal() if is_double or weights is not None else sums).all():
            raise bad_values.worst_value(values)
        if is_double:
            flag_underflow(gram, rows, pending)
        return shift, sums

    def _add_sparse_by_weight(self, values: Block, weights: Floats, refine: Refine | None) -> None:
        """Add a sparse tile in parts whose rows have like weights.

        Unshifted columns lose digits to cancellation as far as the weights within a part differ.
        """
        classes = _doublings(weights, weights.max()) // _WEIGHT_CLASS_BITS
        for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            part = values if len(rows) == len(weights) else values[rows]
            try:
                added = self._add_sparse(part, weights[rows], refine and partial(refine, rows=rows))
            except BadValueError as error:
                raise error.among(rows) from None
            self._enter(*added, len(rows), weights[rows])

    def _add_sparse(
        self, values: Block, weights: Floats | None, refine: Refine | None
    ) -> tuple[Array, Array]:
        """Add the tile's products, and return its shift and the column sums about that.

        The shift is zero except in the fuller columns.
        """
        kernel = self._kernel
        tile = kernel.split(values, self._dense_part, _FULLEST_SPARSE)
        dense, shift = tile.dense, np.zeros(self._columns)
        shift[tile.dense_columns] = self._rough_mean(dense, weights)
        dense -= shift[tile.dense_columns]
        if refine:
            refine(dense, tile.dense_columns)
        if weights is None:
            sums = kernel.add_split_gram(self._gram, tile)
        else:
            sparse, roots = tile.sparse, np.sqrt(weights)
            sums = weighted_sums(sparse, weights)
            sums[tile.dense_columns] = kernel.sum_columns(dense, weights=weights)
            dense *= roots[:, None]
            kernel.add_split_gram(self._gram, replace(tile, sparse=with_rows_scaled(sparse, roots)))
        if not np.isfinite(self._gram.diagonal()).all():
            raise bad_values.worst_value(values)
        flag_underflow(self._gram, dense, columns=tile.dense_columns)
        return shift, sums

    def _pool(self) -> None:
        """Move each waiting tile's squares from its shift to its own mean, then pool the means."""
        if self._entries == 1:
            return
        weights = self._weights[: self._entries]
        shifts, remainders = self._shifts[: self._entries], self._remainders[: self._entries]
        excess = remainders[1:] * np.sqrt(weights[1:, None])
        self._kernel.add_gram(self._gram, excess, sign=-1)
        shifts[0], remainders[0] = pool_means(self._gram, weights, shifts, remainders, self._kernel)
        weights[0] = weights.sum()
        self._entries = 1


def _doublings(small: Floats, large: float) -> Array:
    """Return log₂(large / small), rounded down. `np.log2` would vary with the CPU."""
    (fractions, exponents), (fraction, exponent) = np.frexp(small), np.frexp(large)
    return exponent - exponents - (fraction < fractions)  # type: ignore[no-any-return]
