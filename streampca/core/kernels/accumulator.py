"""This is the inner loop of pass 1, which turns tiles into a mean and a centred Gram matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats, carve, order_of, zeros
from streampca.core.blocks import Block, TileSize, are_small_integers, is_sparse, with_values
from streampca.core.kernels.blas import column_sums, subtract_row
from streampca.core.kernels.gram import PanelMap, add_gram, add_upper
from streampca.core.kernels.pooling import flag_underflow, pool_means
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
# Below this, a float32 sum of squares may be made of subnormal terms.
_FLOAT32_UNDERFLOW_LIMIT = float(np.finfo(np.float32).tiny) * 2**24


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
        self._panel_map = panel_map
        self._tile = zeros((tiles.dense_values(_FULLEST_SPARSE),))
        self._gram32 = zeros(
            (columns, columns) if self._mixed or tiles.small_integers else (0,), np.float32
        )
        # Entry 0 stands for the rows pooled so far, and the others for the tiles since.
        self._weights = np.zeros(_TILES_POOLED_AT_ONCE + 1)
        self._shifts = np.zeros((_TILES_POOLED_AT_ONCE + 1, columns))
        self._remainders = np.zeros_like(self._shifts)

    @staticmethod
    def working_bytes(tiles: TileSize, precision: Precision) -> int:
        """Return the memory held besides the Gram matrix that `finish` returns.

        The means take six float64 tables: the shifts, the remainders and pooling's temporaries.
        """
        tile, columns = 8 * tiles.dense_values(_FULLEST_SPARSE), tiles.columns
        # Checking for constant or missing columns takes a copy and a mask of a dense tile.
        column_checks = tile + tile // 8 if tiles.dense else 0
        means = 6 * 8 * (_TILES_POOLED_AT_ONCE + 1) * columns
        squares32 = 4 * columns**2 if precision == "mixed" or tiles.small_integers else 0
        return tile + column_checks + tiles.split_bytes + means + squares32

    def start(self) -> None:
        """Begin a new sum, and discard any that is under way."""
        vars(self).pop("_gram", None)  # before the next is made
        self._gram = zeros((self._columns, self._columns))
        self._weights[0] = self._shifts[0] = self._remainders[0] = 0
        self._entries = 1
        self._previous_rows = 0
        self._integers_fit = bool(self._gram32.size)

    @np.errstate(all="ignore")  # the results are checked instead
    def add(
        self, values: Block, weights: Floats | None = None, refine: Refine | None = None
    ) -> None:
        """Add a tile of at least one row, which stays unchanged. `weights` must be positive."""
        rows = values.shape[0]
        if not is_sparse(values):
            # The mean of a few rows is no guide to many more, nor that of light rows to heavy ones.
            if rows > 2 * self._previous_rows or weights is not None:
                self._shift = self._rough_mean(values, weights)
            added = None
            if weights is None and self._integers_fit and are_small_integers(values.dtype):
                added = self._add_integers(values)
            if weights is None and self._mixed and not added:
                added = self._add_in_float32(values)
            self._enter(*(added or self._add_in_float64(values, weights, refine)), rows, weights)
        elif weights is None:
            self._enter(*self._add_sparse(values, None, refine), rows, None)
        else:
            self._add_sparse_by_weight(values, weights, refine)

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
        tile, sums = self._shifted(values, first, np.float64)
        if not np.isfinite(sums).all():
            raise bad_values.worst_value(values)
        first += sums / len(values) if weights is None else weights @ tile / weights.sum()
        return first

    def _shifted(
        self, values: Array, shift: Array, kind: type[Any], refine: Refine | None = None
    ) -> tuple[Array, Array]:
        """Return `values - shift` in the tile buffer, and its column sums, both as `kind`."""
        tile = carve(self._tile, values.shape, kind, order_of(values))
        subtract_row(values, shift, tile)
        if refine:
            refine(tile, None)
        return tile, column_sums(tile)

    def _add_in_float64(
        self, values: Array, weights: Floats | None, refine: Refine | None
    ) -> tuple[Array, Array]:
        """Add the tile's products, and return its shift and the column sums about that."""
        tile, sums = self._shifted(values, self._shift, np.float64, refine)
        if weights is not None:
            sums = weights @ tile
            tile *= np.sqrt(weights)[:, None]
        add_gram(self._gram, tile, panel_map=self._panel_map)
        # NaN and infinity show in the sums, and overflow in the diagonal, so the tile is not read.
        is_double = values.dtype.kind == "f" and values.itemsize > 4
        checked = self._gram.diagonal() if is_double or weights is not None else sums
        if not np.isfinite(checked).all():
            raise bad_values.worst_value(values)
        if is_double:
            flag_underflow(self._gram, tile)
        return self._shift, sums

    def _add_integers(self, values: Array) -> tuple[Array, Array] | None:
        """Add the tile by way of float32, which is twice as fast, if that rounds nothing.

        A whole shift keeps the values whole, and is no further from their mean than their spread.
        No partial sum exceeds the largest sum of squares, so if that is below 2²⁴ all are exact.
        """
        shift = np.rint(self._shift).astype(np.float32)
        tile, sums = self._shifted(values, shift, np.float32)
        add_gram(self._gram32, tile, keep=0.0, panel_map=self._panel_map)
        if self._gram32.diagonal().max() >= 2**24:
            self._integers_fit = values.itemsize == 1  # whose failures are rare
            return None
        add_upper(self._gram, self._gram32, self._panel_map)
        return shift, sums

    def _add_in_float32(self, values: Array) -> tuple[Array, Array] | None:
        """Add the tile if its squares keep to float32's normal range, or else return None."""
        # Values that float32 cannot hold are shifted first and rounded afterwards.
        shift = self._shift.astype(np.float32) if np.can_cast(values.dtype, "f4") else self._shift
        tile, sums = self._shifted(values, shift, np.float32)
        add_gram(self._gram32, tile, keep=0.0, panel_map=self._panel_map)
        squares = self._gram32.diagonal()
        tiny = squares < _FLOAT32_UNDERFLOW_LIMIT
        if not np.isfinite(squares).all() or (values[:, tiny] != shift[tiny]).any():
            return None
        add_upper(self._gram, self._gram32, self._panel_map)
        return shift, sums

    def _add_sparse_by_weight(self, values: Block, weights: Floats, refine: Refine | None) -> None:
        """Add a sparse tile in parts whose rows have like weights.

        Unshifted columns lose digits to cancellation as far as the weights within a part differ.
        """
        classes = np.log2(weights.max() / weights) // _WEIGHT_CLASS_BITS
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
        from streampca.core.kernels.sparse_gram import add_sparse_gram, split

        tile = split(values, self._tile, _FULLEST_SPARSE)
        dense, shift = tile.dense, np.zeros(self._columns)
        each = np.ones(len(dense)) if weights is None else weights
        first = dense[0].copy()  # as in `_rough_mean`
        dense -= first
        shift[tile.dense_columns] = first + each @ dense / each.sum()
        dense -= shift[tile.dense_columns] - first
        if refine:
            refine(dense, tile.dense_columns)
        if weights is None:
            sums = add_sparse_gram(self._gram, tile, self._panel_map)
        else:
            sums, roots = weights @ tile.sparse, np.sqrt(weights)
            sums[tile.dense_columns] = weights @ dense
            dense *= roots[:, None]
            scaled = tile.sparse.data * np.repeat(roots, np.diff(tile.sparse.indptr))
            weighted = replace(tile, sparse=with_values(tile.sparse, scaled))
            add_sparse_gram(self._gram, weighted, self._panel_map)
        if not np.isfinite(self._gram.diagonal()).all():
            raise bad_values.worst_value(values)
        flag_underflow(self._gram, dense, tile.dense_columns)
        return shift, sums

    def _pool(self) -> None:
        """Move each waiting tile's squares from its shift to its own mean, then pool the means."""
        if self._entries == 1:
            return
        weights = self._weights[: self._entries]
        shifts, remainders = self._shifts[: self._entries], self._remainders[: self._entries]
        excess = remainders[1:] * np.sqrt(weights[1:, None])
        add_gram(self._gram, excess, sign=-1.0, panel_map=self._panel_map)
        shifts[0], remainders[0] = pool_means(
            self._gram, weights, shifts, remainders, self._panel_map
        )
        weights[0] = weights.sum()
        self._entries = 1
