"""The BLAS kernel, for an install without a compiler or a CPU without a fused multiply-add.

Its BLAS calls must accumulate in place and release the GIL. `scipy.linalg.blas` holds the GIL and
`a.T @ a` cannot accumulate, so they go through the function pointers that SciPy exports for Cython.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import scipy

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Reusable,
    Split,
    TileSize,
    are_small_integers,
    order_of,
    zeros,
)
from streampca.core.kernels.kernel import (
    Centring,
    Kernel,
    PanelMap,
    flag_varying,
    panels,
    tile_rows,
    tiles,
)
from streampca.core.kernels.libraries import HAS_SMALL_KERNELS
from streampca.sizes import SIZES

_FLOAT32_ROWS = 1024  # float32 sums lose accuracy with their length
# Below this, a float32 sum of squares may be made of subnormal terms.
_FLOAT32_UNDERFLOW_LIMIT = float(np.finfo(np.float32).tiny) * 2**24
_STRIP_ROWS, _SPARSE_STRIP_ROWS = 256, 64

# SciPy can be built with 32-bit or 64-bit BLAS integers. They are passed by address and only
# read, and on a little-endian machine a 64-bit integer is also the same number in 32 bits.
_Integer = ctypes.c_int64 if sys.byteorder == "little" else ctypes.c_int

_SLAB_ROWS, _LARGEST_SMALL_PRODUCT = 16, 1_000_000
_FEWEST_FOR_GER = 16_384  # values. Below that, the call costs more than it saves.


class BlasKernel(Kernel):
    """Kernel that shifts a copy of each tile, and leaves the products to BLAS and SciPy."""

    name = "blas"

    def __init__(self, panel_map: PanelMap = map) -> None:
        super().__init__(panel_map)
        self._tile = Reusable()
        self._gram32: Array = zeros((0, 0), np.float32)
        self._integers_fit = True

    def gram_bytes(self, tiles: TileSize, mixed: bool) -> int:
        """Count 40 bytes for each entry of a sparse product's strip, over its copies."""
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
        sparse, dense, positions = tile.sparse, tile.dense, tile.dense_columns
        by_column = sparse.T.tocsr()
        for strip in tiles(0, len(gram), _SPARSE_STRIP_ROWS):
            own = by_column[strip]
            products = (own @ sparse).toarray()
            products[:, positions] = own @ dense
            inside = slice(*np.searchsorted(positions, (strip.start, strip.stop)))
            if inside.stop > inside.start:
                full, rows = dense[:, inside].T, positions[inside] - strip.start
                products[rows] = full @ sparse
                products[np.ix_(rows, positions)] = full @ dense
            gram[strip] += np.triu(products, strip.start)
        flag_varying(gram, np.flatnonzero(abs(by_column).sum(axis=1)))
        sums: Floats = by_column.sum(axis=1)
        sums[positions] = self.sum_columns(dense)
        return sums

    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        matmul(rows, matrix, out)

    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        out += rows @ matrix

    def add_transposed_product(
        self, rows: Block, matrix: Floats, out: Floats, shift: Floats | None = None
    ) -> None:
        out += (rows if shift is None else self._shifted(rows, shift, np.float64)).T @ matrix

    def subtract_means(self, values: Array, by: Centring, out: Floats) -> tuple[Floats, Floats]:
        means, groups, weights, gaps = by
        np.subtract(values, means if groups is None else means[groups], out=out, dtype=np.float64)
        if gaps is not None:
            np.copyto(out, 0, where=gaps)
        squares = np.einsum("i,ij,ij->j", weights, out, out)
        if groups is None:
            return (weights @ out)[None], squares
        members = weights, (groups, np.arange(len(out)))
        return scipy.sparse.csr_array(members, shape=(len(means), len(out))) @ out, squares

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
        subtract_row(values, shift, tile)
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
        return column_sums(tile)


def _sums(rows: Array, weights: Floats | None) -> Floats:
    if weights is None and rows.dtype == np.float64 and rows.flags.forc:
        return column_sums(rows)
    return (np.ones(len(rows)) if weights is None else weights) @ rows


def add_gram(
    gram: Array, rows: Array, *, sign: float = 1.0, keep: float = 1.0, panel_map: PanelMap = map
) -> None:
    """Set the upper triangle of the row-major `gram` to keep · gram + sign · rowsᵀ rows."""
    # BLAS sees its transpose. OpenBLAS fills a lower triangle 3 to 5% faster than an upper one.
    lower = gram.T

    def fill(panel: slice) -> None:
        syrk(rows[:, panel], lower[panel, panel], sign, keep)
        if panel.stop < len(gram):
            below = slice(panel.stop, None)
            gemm(rows[:, below], rows[:, panel], lower[below, panel], sign, keep)

    list(panel_map(fill, panels(len(gram))))


def add_upper(gram: Array, more: Array, panel_map: PanelMap = map) -> None:
    """Add `more` to `gram` in place, skipping most of the zeros below the diagonal."""

    def add(panel: slice) -> None:
        for first in range(panel.start, panel.stop, _STRIP_ROWS):
            strip = slice(first, min(first + _STRIP_ROWS, panel.stop)), slice(first, None)
            gram[strip] += more[strip]

    list(panel_map(add, panels(len(gram))))


def syrk(rows: Array, out: Array, alpha: float, beta: float) -> None:
    """Set the lower triangle of the column-major `out` to alpha · rowsᵀ rows + beta · out."""
    depth, width = rows.shape
    assert out.shape == (width, width)
    row_major, stride = _layout(rows)
    _call("syrk", out, b"L", b"N" if row_major else b"T", width, depth, alpha, rows, stride, beta)


def gemm(left: Array, right: Array, out: Array, alpha: float, beta: float) -> None:
    """Set the column-major `out` to alpha · leftᵀ right + beta · out."""
    assert out.shape == (left.shape[1], right.shape[1])
    assert len(left) == len(right)
    left_row_major, left_stride = _layout(left)
    right_row_major, right_stride = _layout(right)
    transposes = b"N" if left_row_major else b"T", b"T" if right_row_major else b"N"
    operands = left, left_stride, right, right_stride
    _call("gemm", out, *transposes, *out.shape, len(left), alpha, *operands, beta)


def subtract_row(values: Array, row: Array, out: Array) -> None:
    """Set `out` to `values - row`, worked out in the type of `row`.

    `out` must be contiguous, in either order.
    """
    if out.dtype != row.dtype or out.size < _FEWEST_FOR_GER or min(out.shape) == 1:
        np.subtract(values, row, out=out, dtype=row.dtype)
        return
    # A rank-one update by ones gives the same bits as NumPy's broadcasting, in half the time.
    np.copyto(out, values)
    row, ones = np.ascontiguousarray(row), _ones(len(out), out.dtype)
    target, down, across = (out.T, row, ones) if out.flags.c_contiguous else (out, ones, row)
    _call("ger", target, *target.shape, -1.0, down, 1, across, 1)


def column_sums(rows: Array) -> Array:
    """Sum each column of the contiguous `rows`. NumPy's product with a vector holds the GIL."""
    (count, columns), ones = rows.shape, _ones(len(rows), rows.dtype)
    layout = (b"N", columns, count) if rows.flags.c_contiguous else (b"T", count, columns)
    sums = np.zeros(columns, rows.dtype)
    _call("gemv", sums, *layout, 1.0, rows, layout[1], ones, 1, 0.0)
    return sums


def matmul(rows: Array, matrix: Array, out: Array) -> None:
    """Set the row-major `out` to `rows @ matrix`. It is tuned for a narrow `matrix`."""
    whole = len(rows) - len(rows) % _SLAB_ROWS
    is_small = 0 < _SLAB_ROWS * matrix.size <= _LARGEST_SMALL_PRODUCT
    if not (HAS_SMALL_KERNELS and is_small and rows.flags.c_contiguous):
        whole = 0
    if whole:  # in slabs that OpenBLAS takes as they lie, since packing them costs a third
        slabs, results = (a[:whole].reshape(-1, _SLAB_ROWS, a.shape[1]) for a in (rows, out))
        np.matmul(slabs, matrix, out=results)
    np.matmul(rows[whole:], matrix, out=out[whole:])


@lru_cache(4)
def _ones(length: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(length, dtype)


def _layout(matrix: Array) -> tuple[bool, int]:
    """Return whether `matrix` is row-major, and its leading dimension."""
    row_step, column_step = (stride // matrix.itemsize for stride in matrix.strides)
    if column_step == 1 and row_step >= matrix.shape[1]:
        return True, row_step
    assert row_step == 1
    assert column_step >= matrix.shape[0]
    return False, column_step


def _call(name: str, out: Array, *arguments: bytes | int | float | Array) -> None:
    """Call the BLAS routine `name` in the precision of `out`.

    `out` is passed after `arguments`, followed by its leading dimension or its step.
    """
    kind, size = out.dtype.char, out.itemsize
    assert out.ndim == 1 or out.strides[0] == size
    addresses: list[Any] = []
    for argument in (*arguments, out, out.strides[-1] // size):
        if isinstance(argument, np.ndarray):
            assert argument.dtype.char == kind
            addresses.append(argument.ctypes.data)
        else:
            addresses.append(_constant(argument, kind))
    _routine(("d" if kind == "d" else "s") + name, len(addresses))(*addresses)


@lru_cache(1024, typed=True)
def _constant(value: bytes | int | float, kind: str) -> Any:
    """Return a scalar as BLAS takes it, by reference.

    These are cached because making them is a good part of the time for which a call holds the GIL.
    """
    if isinstance(value, bytes):
        return value
    real = ctypes.c_double if kind == "d" else ctypes.c_float
    return ctypes.byref(_Integer(value) if isinstance(value, int) else real(value))


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    """Wrap SciPy's pointer to the BLAS routine `name` as a function that releases the GIL."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
