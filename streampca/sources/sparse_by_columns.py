"""This module converts a CSC matrix into a CSR matrix in scratch space.

Read as it is, every block of rows would take a scan of the whole matrix. So its entries are
distributed into buckets of rows on disk, each small enough to sort in memory.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from streampca.core.arrays import Array, zeros
from streampca.core.blocks import Block, for_each_value
from streampca.sources.flat import FlatSource
from streampca.sources.source import Source, split_rows
from streampca.sources.sparse import SparseSource, sparse_source
from streampca.storage.places import LocalPlace
from streampca.storage.scratch import Scratch

_VALUES_AT_ONCE = 1 << 20
_CELL_ROWS = 64  # buckets are made of whole cells
_ENTRY = np.dtype([("row", "u4"), ("column", "i4"), ("value", "f8")])
_BYTES_A_VALUE = 64
_VECTORS = {"pointers": np.int64, "indices": np.int32, "values": np.float64}


def by_rows(stored: SparseSource, scratch: Scratch) -> Source:
    """Write the transpose of `stored` to scratch space, and return a source that reads it.

    The rows of `stored` are the matrix's columns. It is read twice: to count the entries in each
    cell of rows, and to fill the buckets. The counts take three int64 arrays, or 24 bytes a cell.
    """
    columns, rows = stored.shape
    step = max(bisect_right(range(1, columns + 1), _VALUES_AT_ONCE, key=stored.most_values), 1)
    reading = stored.buffer_bytes(step) + stored.library_bytes(step) + 24 * rows // _CELL_ROWS
    at_once = min(max(stored.most_values(step), _VALUES_AT_ONCE), stored.values.shape[0])
    scratch.reserve(stored.name, reading + _BYTES_A_VALUE * at_once, 1)

    in_cell = np.zeros(-(-rows // _CELL_ROWS), np.int64)
    for _, block in _column_blocks(stored, step):
        np.add.at(in_cell, block.indices // _CELL_ROWS, 1)
    scratch.reserve(stored.name, _BYTES_A_VALUE * (at_once + int(in_cell.max(initial=0))), 1)
    cost = in_cell + _CELL_ROWS  # empty rows take pointers too
    _, first_cells, bucket_of_cell = np.unique(
        (cost.cumsum() - cost) // _VALUES_AT_ONCE, return_index=True, return_inverse=True
    )
    edges = np.append(first_cells * _CELL_ROWS, rows)
    bucket_of_cell = bucket_of_cell.astype(np.min_scalar_type(len(edges)))  # for a radix sort

    folder = scratch.new_folder()
    for first_column, block in _column_blocks(stored, step):
        _append_to_buckets(block, first_column, bucket_of_cell, edges, folder)
    _sort_buckets(edges, columns, folder)

    def vector(name: str) -> Source:
        place, dtype = LocalPlace.of(folder / name), np.dtype(_VECTORS[name])
        shape = place.path.stat().st_size // dtype.itemsize, 1
        return FlatSource(name=str(place), shape=shape, dtype=dtype, place=place, offset=0)

    common = stored.common_fields(shape=(rows, columns))
    return replace(sparse_source(stored.name, (rows, columns), *map(vector, _VECTORS)), **common)


def _column_blocks(stored: SparseSource, step: int) -> Iterator[tuple[int, Block]]:
    """Yield blocks of `step` columns, transposed, each with the index of its first column."""
    buffer = zeros((stored.buffer_bytes(step),), np.uint8)
    with stored.open() as read:
        for lines in split_rows(0, stored.shape[0], step):
            yield lines.start, read(lines, stored.all_columns, buffer)


def _append_to_buckets(
    block: Block, first_column: int, bucket_of_cell: Array, edges: Array, folder: Path
) -> None:
    """Append each entry of a block to its bucket's file. `edges` has each bucket's first row."""
    buckets = bucket_of_cell[block.indices // _CELL_ROWS]
    entries = np.empty(block.nnz, _ENTRY)
    entries["row"] = block.indices - edges[buckets]
    entries["column"] = for_each_value(block, np.arange(block.shape[0]) + first_column)
    entries["value"] = block.data
    entries = entries.take(np.argsort(buckets, kind="stable"))
    for bucket, (start, stop) in enumerate(pairwise([0, *np.bincount(buckets).cumsum().tolist()])):
        if stop > start:
            with (folder / str(bucket)).open("ab") as file:
                file.write(entries[start:stop].data)


def _sort_buckets(edges: Array, columns: int, folder: Path) -> None:
    """Sort each bucket into rows, append it to the three CSR files, and delete it."""
    with ExitStack() as exits:
        files = {name: exits.enter_context((folder / name).open("wb")) for name in _VECTORS}
        files["pointers"].write(np.zeros(1, np.int64).data)
        written = 0
        for bucket, rows in enumerate(np.diff(edges).tolist()):
            path = folder / str(bucket)
            entries = np.fromfile(path, _ENTRY) if path.exists() else np.empty(0, _ENTRY)
            path.unlink(missing_ok=True)
            places = entries["row"].astype(np.int32), entries["column"]
            block = csr_array((entries["value"], places), shape=(rows, columns))
            vectors = block.indptr[1:] + np.int64(written), block.indices, block.data
            for (name, dtype), values in zip(_VECTORS.items(), vectors, strict=True):
                files[name].write(values.astype(dtype, copy=False).data)
            written += block.nnz
