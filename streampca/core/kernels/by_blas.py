"""This is the kernel for an install without a compiler, or a CPU without a fused multiply-add."""

from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats, Reusable, order_of, zeros
from streampca.core.blocks import Block, Split, TileSize, are_small_integers
from streampca.core.kernels import blas
from streampca.core.kernels.gram import PanelMap, add_gram, add_upper, tile_rows, tiles
from streampca.core.kernels.kernel import Kernel
from streampca.core.kernels.underflow import flag_varying
from streampca.sizes import SIZES

_FLOAT32_ROWS = 1024  # float32 sums lose accuracy with their length
# Below this, a float32 sum of squares may be made of subnormal terms.
_FLOAT32_UNDERFLOW_LIMIT = float(np.finfo(np.float32).tiny) * 2**24
_SPARSE_STRIP_ROWS = 64


class BlasKernel(Kernel):
    """This kernel shifts a copy of each tile, and leaves the products to BLAS and SciPy."""

    name = "blas"

    def __init__(self, panel_map: PanelMap = map) -> None:
        super().__init__(panel_map)
        self._tile = Reusable()
        self._gram32: Array = zeros((0, 0), np.float32)
        self._integers_fit = True

    def gram_bytes(self, tiles: TileSize, mixed: bool) -> int:
        """Each entry of a strip of a sparse product takes 40 bytes, over all of its copies."""
        columns = tiles.columns
        in_float32 = mixed or (tiles.small_integers and columns >= SIZES.narrowest_blas_integers)
        tile = 8 * tiles.rows * columns if tiles.dense else 0
        strips = 0 if tiles.sparse_values is None else 40 * _SPARSE_STRIP_ROWS * columns
        return tile + strips + (4 * columns**2 if in_float32 else 0)

    def sum_columns(
        self, values: Array, shift: Floats | None = None, weights: Floats | None = None
    ) -> Floats:
        if not values.size:
            return np.zeros(values.shape[1])
        return _sums(values if shift is None else self._shifted(values, shift, np.float64), weights)

    def add_gram(
        self,
        gram: Floats,
        values: Array,
        shift: Floats | None = None,
        weights: Floats | None = None,
        *,
        sign: int = 1,
        mixed: bool = False,
    ) -> Floats:
        shift = np.zeros(len(gram)) if shift is None else shift
        total = np.zeros(len(gram))
        whole = are_small_integers(values.dtype) and len(gram) >= SIZES.narrowest_blas_integers
        if weights is not None or sign < 0 or not (mixed or (whole and self._integers_fit)):
            for cut in tiles(0, len(values), tile_rows(len(gram))):
                own_weights = None if weights is None else weights[cut]
                total += self._add_in_float64(gram, values[cut], shift, own_weights, sign)
            return total
        for cut in tiles(0, len(values), _FLOAT32_ROWS):
            sums = self._add_in_float32(gram, values[cut], shift, mixed)
            total += self._add_in_float64(gram, values[cut], shift) if sums is None else sums
        return total

    def split(self, block: Block, scratch: Floats, fullest: float) -> Split:
        return Split.of(block, scratch, fullest)

    def add_split_gram(self, gram: Floats, tile: Split) -> Floats:
        sparse, dense, places = tile.sparse, tile.dense, tile.dense_columns
        by_column = sparse.T.tocsr()
        for strip in tiles(0, len(gram), _SPARSE_STRIP_ROWS):
            own = by_column[strip]
            products = (own @ sparse).toarray()
            products[:, places] = own @ dense
            inside = slice(*np.searchsorted(places, (strip.start, strip.stop)))
            if inside.stop > inside.start:
                full, rows = dense[:, inside].T, places[inside] - strip.start
                products[rows] = full @ sparse
                products[np.ix_(rows, places)] = full @ dense
            gram[strip] += np.triu(products, strip.start)
        flag_varying(gram, np.flatnonzero(abs(by_column).sum(axis=1)))
        sums: Floats = by_column.sum(axis=1)
        sums[places] = self.sum_columns(dense)
        return sums

    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        blas.matmul(rows, matrix, out)

    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        out += rows @ matrix

    def squared_lengths(self, rows: Floats) -> Floats:
        return np.einsum("ij,ij->i", rows, rows)  # type: ignore[no-any-return]

    def unshuffle(self, planes: Array, out: Array) -> None:
        interleaved = out.reshape(-1).view(np.uint8).reshape(-1, out.itemsize)
        # One plane at a time is six times faster than assigning the transpose.
        for position, plane in enumerate(planes.reshape(out.itemsize, -1)):
            interleaved[:, position] = plane

    def _shifted(self, values: Array, shift: Array, kind: type[Any]) -> Array:
        """Return `values - shift` as `kind`, in a buffer that the next call overwrites."""
        tile = self._tile.array(values.shape, kind, order_of(values))
        blas.subtract_row(values, shift, tile)
        return tile

    def _add_in_float64(
        self,
        gram: Floats,
        values: Array,
        shift: Floats,
        weights: Floats | None = None,
        sign: int = 1,
    ) -> Floats:
        tile = self._shifted(values, shift, np.float64)
        sums = _sums(tile, weights)
        if weights is not None:
            tile *= np.sqrt(weights)[:, None]
        add_gram(gram, tile, sign=float(sign), panel_map=self._panel_map)
        return sums

    def _add_in_float32(
        self, gram: Floats, values: Array, shift: Floats, may_round: bool
    ) -> Array | None:
        """Add the rows' products and return their sums, unless float32 does not suit them.

        Whole numbers are not rounded if every sum of squares is below 2²⁴, since no partial sum
        exceeds the largest of those. Others must keep to float32's normal range.
        """
        if self._gram32.shape != gram.shape:
            self._gram32 = zeros(gram.shape, np.float32)
        # Values that float32 cannot hold are shifted first and rounded afterwards.
        own_shift = shift.astype(np.float32) if np.can_cast(values.dtype, "f4") else shift
        tile = self._shifted(values, own_shift, np.float32)
        add_gram(self._gram32, tile, keep=0.0, panel_map=self._panel_map)
        squares = self._gram32.diagonal()
        if not may_round and squares.max() >= 2**24:
            self._integers_fit = values.itemsize == 1  # whose failures are rare
            return None
        tiny = squares < _FLOAT32_UNDERFLOW_LIMIT
        if not np.isfinite(squares).all() or (values[:, tiny] != shift[tiny]).any():
            return None
        add_upper(gram, self._gram32, self._panel_map)
        return blas.column_sums(tile)


def _sums(rows: Array, weights: Floats | None) -> Floats:
    if weights is None and rows.dtype == np.float64 and rows.flags.forc:
        return blas.column_sums(rows)
    return (np.ones(len(rows)) if weights is None else weights) @ rows
