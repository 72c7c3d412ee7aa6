"""These kernels take the Gram product of one sparse tile.

Importing this module imports numba, and loads the compiled kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats, carve
from streampca.core.blocks import Block, Split
from streampca.core.kernels.gram import PanelMap, panels
from streampca.core.kernels.pooling import UNDERFLOW_LIMIT, UNDERFLOW_SENTINEL
from streampca.errors import missing_extra

try:
    import numba
    from llvmlite import ir
    from numba.core import cgutils
    from numba.extending import intrinsic
except ImportError:
    raise missing_extra("Sparse data", "sparse") from None

_DENSE_PANEL_COLUMNS = 256
_ENTRIES_AHEAD = 4


def split(block: Block, scratch: Floats, fullest: float) -> Split:
    """Split `block` as `Split.of` does, but in a third of the time.

    Columns that store more than the share `fullest` of their rows go into the flat `scratch`.
    """
    (rows, columns), counts = block.shape, np.zeros(block.shape[1], np.uint32)
    pointers, indices = _unsigned(block.indptr), _unsigned(block.indices)
    _count(indices, counts)
    dense_columns = np.flatnonzero(counts > fullest * rows)
    dense = carve(scratch, (rows, dense_columns.size), np.float64)
    if not dense_columns.size:
        return Split(block, dense_columns, dense)
    dense[...] = 0
    places = np.full(columns, -1, np.int32)
    places[dense_columns] = np.arange(dense_columns.size)
    left = block.nnz - int(counts[dense_columns].sum())
    rest = np.empty(left), np.empty(left, np.int32), np.zeros(rows + 1, np.int32)
    _deal(pointers, indices, block.data, places, dense, *rest)
    return Split(type(block)(rest, shape=block.shape), dense_columns, dense)


def add_sparse_gram(gram: Floats, tile: Split, panel_map: PanelMap) -> Floats:
    """Add tileᵀ tile to the upper triangle of `gram`, and return the tile's column sums."""
    sparse, dense, dense_columns = tile.sparse, tile.dense, tile.dense_columns
    pointers, indices = _unsigned(sparse.indptr), _unsigned(sparse.indices)
    starts, entries = np.zeros(len(gram) + 2, np.uint32), np.empty((sparse.nnz, 2), np.uint32)
    _index_by_column(pointers, indices, starts, entries)
    sums = np.zeros(len(gram))
    by_row = pointers, indices, sparse.data

    def fill_sparse(panel: slice) -> None:
        arrays = *by_row, starts, entries, dense, dense_columns
        _add_sparse_columns(gram, sums, panel.start, panel.stop, *arrays)

    def fill_dense(panel: slice) -> None:
        product = dense[:, panel].T @ dense[:, panel.start :]
        _add_upper_at(gram, dense_columns[panel.start :], product)

    list(panel_map(fill_sparse, panels(len(gram))))
    firsts = range(0, dense_columns.size, _DENSE_PANEL_COLUMNS)
    list(panel_map(fill_dense, [slice(first, first + _DENSE_PANEL_COLUMNS) for first in firsts]))
    sums[dense_columns] = np.ones(len(dense)) @ dense
    return sums


def _unsigned(indices: Array) -> Array:
    """Return `indices` as uint32, which spares the kernels the check for negative ones."""
    return indices.astype(np.int32, copy=False).view(np.uint32)


def _kernel(signature: str) -> Callable[[Callable[..., None]], Any]:
    # Fused multiply-adds are allowed, but no reordering of sums.
    return numba.njit(signature, nogil=True, cache=True, fastmath={"contract"})


def _prefetching(typing_context: Any, array: Any, index: Any) -> Any:
    """Generate the code that starts loading `array[index]`, which may lie past its end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # to read, into every cache, as data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
            [address, *flags],
        )

    return numba.void(array, numba.intp), generate


_prefetch: Any = intrinsic(_prefetching)


@_kernel("void(u4[::1], u4[::1])")
def _count(indices: Array, counts: Array) -> None:
    for column in indices:
        counts[column] += 1


@_kernel("void(u4[::1], u4[::1], f8[::1], i4[::1], f8[:, ::1], f8[::1], i4[::1], i4[::1])")
def _deal(
    pointers: Array,
    indices: Array,
    values: Floats,
    places: Array,
    dense: Floats,
    rest_values: Floats,
    rest_indices: Array,
    rest_pointers: Array,
) -> None:
    """Copy each value to its column's place in `dense`, or to the rest if it has no place."""
    kept = 0
    for row in range(len(dense)):
        for position in range(pointers[row], pointers[row + 1]):
            column = indices[position]
            if places[column] < 0:
                rest_values[kept], rest_indices[kept] = values[position], column
                kept += 1
            else:
                dense[row, places[column]] = values[position]
        rest_pointers[row + 1] = kept


@_kernel("void(u4[::1], u4[::1], u4[::1], u4[:, ::1])")
def _index_by_column(pointers: Array, indices: Array, starts: Array, entries: Array) -> None:
    """Index the stored values by column, with a counting sort.

    The rows and positions of column j end up in `entries[starts[j]:starts[j + 1]]`.
    """
    for column in indices:
        starts[column + 2] += 1
    for column in range(2, len(starts)):
        starts[column] += starts[column - 1]
    for row in range(len(pointers) - 1):
        for position in range(pointers[row], pointers[row + 1]):
            entry = starts[indices[position] + 1]
            starts[indices[position] + 1] = entry + 1
            entries[entry, 0], entries[entry, 1] = row, position


@_kernel(
    "void(f8[:, ::1], f8[::1], i8, i8, u4[::1], u4[::1], f8[::1], u4[::1], u4[:, ::1], "
    "f8[:, ::1], intp[::1])"
)
def _add_sparse_columns(
    gram: Floats,
    sums: Floats,
    first: int,
    stop: int,
    pointers: Array,
    indices: Array,
    values: Floats,
    starts: Array,
    entries: Array,
    dense: Floats,
    dense_columns: Array,
) -> None:
    """Add the products of the sparse columns `first` up to `stop` to `gram`, and set their `sums`.

    It goes column by column, so that the one row of products being summed stays in the L1 cache.
    That row joins `gram` only when it is complete, so no chain of additions is longer than a tile.
    """
    products, with_dense = np.zeros(len(gram)), np.zeros(len(dense_columns))
    for column in range(first, stop):
        if starts[column] == starts[column + 1]:
            continue
        total, varies = 0.0, False
        for entry in range(starts[column], starts[column + 1]):
            row, position = entries[entry, 0], entries[entry, 1]
            soon = entries[min(entry + _ENTRIES_AHEAD, len(entries) - 1), 1]
            for line in range(3):  # cache lines, after which the processor's prefetcher takes over
                _prefetch(values, soon + 8 * line)
                _prefetch(indices, soon + 16 * line)
            value = values[position]
            total += value
            varies |= value != 0
            for later in range(np.uint64(position), np.uint64(pointers[row + 1])):
                products[indices[later]] += value * values[later]
            for other in range(len(with_dense)):
                with_dense[other] += value * dense[row, other]

        sums[column] = total
        if varies and products[column] < UNDERFLOW_LIMIT:
            products[column] = max(products[column], UNDERFLOW_SENTINEL)
        target, summed = gram[column, column:], products[column:]
        for other in range(len(summed)):
            target[other] += summed[other]
            summed[other] = 0
        for other in range(len(with_dense)):
            place = dense_columns[other]
            gram[min(column, place), max(column, place)] += with_dense[other]
            with_dense[other] = 0


@_kernel("void(f8[:, ::1], intp[::1], f8[:, ::1])")
def _add_upper_at(gram: Floats, columns: Array, product: Floats) -> None:
    """Add the upper triangle of `product` to the rows and columns `columns` of `gram`."""
    for row in range(len(product)):
        target = gram[columns[row]]
        for other in range(row, len(columns)):
            target[columns[other]] += product[row, other]
