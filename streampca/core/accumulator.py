"""The inner loop of pass 1: tiles of stored values in, a mean and a centred Gram matrix out."""

from typing import Any

import numpy as np

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats, carve, order_of, subtract_row, zeros
from streampca.core.gram import PanelMap, add_gram, tile_rows
from streampca.core.pooling import mark_underflow, pool_means
from streampca.options import Precision

_TILES_POOLED_AT_ONCE = 16
# Below this, a float32 sum of squares may be made of subnormal terms.
_FAINT_IN_FLOAT32 = float(np.finfo(np.float32).tiny) * 2**24


class Accumulator:
    """Sums tiles of at most `tile_rows` rows. Call `start`, then `add` for each, then `finish`.

    Raw sums of squares cancel: with values near 1e8 and a spread of 1, rounding is as large as
    the variance. So each tile is shifted by the mean of the tile before it, which is known
    without another walk over the values. However the data drifts, the squares summed are then
    only a few times the squares about the overall mean, and that bounds the cancellation.

    A column may be missing (NaN) in every row, and is then summed as zeros. Any other value
    that is not finite raises `BadValueError`.
    """

    def __init__(self, columns: int, precision: Precision, panel_map: PanelMap = map) -> None:
        self.precision = precision
        self._columns = columns
        self._panel_map = panel_map
        most_rows = tile_rows(columns, precision)
        self._tile = zeros((most_rows * columns,))
        self._ones = {kind: np.ones(most_rows, kind) for kind in (np.float32, np.float64)}
        self._gram32 = zeros((columns, columns), np.float32) if precision == "mixed" else None
        # Entry 0 stands for the rows pooled so far, and the others for the tiles since.
        self._weights = np.zeros(_TILES_POOLED_AT_ONCE + 1)
        self._shifts = np.zeros((_TILES_POOLED_AT_ONCE + 1, columns))
        self._remainders = np.zeros_like(self._shifts)

    @staticmethod
    def working_bytes(columns: int, precision: Precision) -> int:
        """Memory held besides the Gram matrix that `finish` returns."""
        tile = 8 * tile_rows(columns, precision) * columns
        column_checks = tile + tile // 8  # a copy and a mask of constant or missing columns
        means = 6 * 8 * (_TILES_POOLED_AT_ONCE + 1) * columns
        return tile + column_checks + means + (4 * columns**2 if precision == "mixed" else 0)

    def start(self) -> None:
        self.count = 0
        self.missing_columns = np.empty(0, np.intp)
        self._gram = zeros((self._columns, self._columns))
        self._weights[0] = self._shifts[0] = self._remainders[0] = 0
        self._entries = 1
        self._previous_rows = 0

    @np.errstate(all="ignore")  # the results are checked instead
    def add(self, values: Array) -> None:
        self._check_missing_columns(values)
        # The mean of a few rows is no guide to many more.
        if len(values) > 2 * self._previous_rows:
            self._shift = self._rough_mean(values)
        shift, sums = self._add_in_float32(values) or self._add_in_float64(values)

        entry = self._entries
        self._weights[entry] = self._previous_rows = len(values)
        self._shifts[entry] = shift
        self._remainders[entry] = sums / np.float64(len(values))
        self._shift = shift + self._remainders[entry]
        self.count += len(values)
        self._entries += 1
        if self._entries == len(self._weights):
            self._pool()

    @np.errstate(all="ignore")
    def finish(self) -> tuple[Floats, Floats, Floats]:
        """The mean as shift and remainder, and the Gram matrix about it, which the caller owns."""
        self._pool()
        gram = self._gram
        del self._gram
        return self._shifts[0].copy(), self._remainders[0].copy(), gram

    def _check_missing_columns(self, values: Array) -> None:
        if self.count == 0:
            self.missing_columns = np.flatnonzero(np.isnan(values[0]))
        if self.missing_columns.size:
            still_missing = np.isnan(values[:, self.missing_columns]).all(axis=0)
            if not still_missing.all():
                raise bad_values.gap(0, int(self.missing_columns[still_missing.argmin()]))

    def _rough_mean(self, values: Array) -> Floats:
        # Going by way of the first row gives a constant column exactly its value, and so a
        # variance of exactly zero.
        first: Floats = values[0].astype(np.float64)
        first[self.missing_columns] = 0
        _, sums = self._shifted(values, first, np.float64)
        if not np.isfinite(sums).all():
            raise bad_values.worst_value(values, self.missing_columns).moved(self.count)
        first += sums / len(values)
        return first

    def _shifted(self, values: Array, shift: Array, kind: type[Any]) -> tuple[Array, Array]:
        """The tile `values - shift` and its column sums, both as `kind`."""
        tile = carve(self._tile, values.shape, kind, order_of(values))
        subtract_row(values, shift, tile)
        if self.missing_columns.size:
            tile[:, self.missing_columns] = 0
        return tile, self._ones[kind][: len(tile)] @ tile

    def _add_in_float64(self, values: Array) -> tuple[Array, Array]:
        tile, sums = self._shifted(values, self._shift, np.float64)
        add_gram(self._gram, tile, panel_map=self._panel_map)
        # NaN, infinity and overflow all reach the diagonal, which is quicker to check than a tile.
        if not np.isfinite(self._gram.diagonal()).all():
            raise bad_values.worst_value(values, self.missing_columns).moved(self.count)
        if values.dtype.kind == "f" and values.itemsize > 4:
            mark_underflow(self._gram, tile)
        return self._shift, sums

    def _add_in_float32(self, values: Array) -> tuple[Array, Array] | None:
        """Add the tile if precision is mixed and its squares keep to float32's normal range."""
        if self._gram32 is None:
            return None
        # Values that float32 cannot hold are shifted first and rounded afterwards.
        shift = self._shift.astype(np.float32) if np.can_cast(values.dtype, "f4") else self._shift
        tile, sums = self._shifted(values, shift, np.float32)
        add_gram(self._gram32, tile, keep=0.0, panel_map=self._panel_map)
        squares = self._gram32.diagonal()
        faint = squares < _FAINT_IN_FLOAT32
        faint[self.missing_columns] = False
        if not np.isfinite(squares).all() or (values[:, faint] != shift[faint]).any():
            return None
        self._gram += self._gram32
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
