"""The Gram product of one sparse tile. Importing this imports numba, and loads the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Split
from streampca.core.gram import PanelMap, panels
from streampca.core.pooling import FAINT, UNDERFLOW_MARK
from streampca.errors import missing_extra

try:
    import numba
except ImportError:
    raise missing_extra("Sparse data", "sparse") from None

_DENSE_PANEL_COLUMNS = 256


def add_sparse_gram(gram: Floats, tile: Split, panel_map: PanelMap) -> Floats:
    """Add tileᵀ tile to the upper triangle of `gram`, and return the tile's column sums."""
    sparse, dense, dense_columns = tile.sparse, tile.dense, tile.dense_columns
    # Unsigned indices spare the kernels Python's check for negative ones.
    pointers = sparse.indptr.astype(np.uint32)
    indices = sparse.indices.astype(np.int32, copy=False).view(np.uint32)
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


def _kernel(signature: str) -> Callable[[Callable[..., None]], Any]:
    # Fused multiply-adds are allowed, but no reordering of sums.
    return numba.njit(signature, nogil=True, cache=True, fastmath={"contract"})


@_kernel("void(u4[::1], u4[::1], u4[::1], u4[:, ::1])")
def _index_by_column(pointers: Array, indices: Array, starts: Array, entries: Array) -> None:
    """A counting sort. Column j's rows and positions end up in `entries[starts[j]:starts[j+1]]`."""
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
    """Column by column, so that the one row of products being summed stays in the first cache.

    It joins `gram` only when the tile is done, so no chain of additions is longer than a tile.
    """
    products, with_dense = np.zeros(len(gram)), np.zeros(len(dense_columns))
    for column in range(first, stop):
        if starts[column] == starts[column + 1]:
            continue
        varies = False
        for entry in range(starts[column], starts[column + 1]):
            row, position = entries[entry, 0], entries[entry, 1]
            value = values[position]
            sums[column] += value
            varies |= value != 0
            later_indices = indices[position : pointers[row + 1]]
            later_values = values[position : pointers[row + 1]]
            for later in range(len(later_indices)):
                products[later_indices[later]] += value * later_values[later]
            dense_row = dense[row]
            for other in range(len(with_dense)):
                with_dense[other] += value * dense_row[other]

        if varies and products[column] < FAINT:
            products[column] = max(products[column], UNDERFLOW_MARK)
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
    for row in range(len(product)):
        target = gram[columns[row]]
        for other in range(row, len(columns)):
            target[columns[other]] += product[row, other]
