"""This module converts a CSC matrix, or entries in any order, into a CSR matrix in scratch space.

Read as it is, every block of rows would take a scan of the whole matrix. So its entries are
distributed into buckets of rows on disk, each small enough to sort in memory.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from streampca.core.arrays import Array, for_each_value, zeros
from streampca.io.sources.flat import FlatSource
from streampca.io.sources.source import Source, split_rows
from streampca.io.sources.sparse import SparseSource, sparse_source
from streampca.sizes import SIZES
from streampca.storage.places import LocalPlace
from streampca.storage.scratch import Scratch

_CELL_ROWS = 64  # buckets are made of whole cells
_ENTRY = np.dtype([("row", "u4"), ("column", "i4"), ("value", "f8")])
_BYTES_A_VALUE = 64
_VECTORS = {"pointers": np.int64, "indices": np.int32, "values": np.float64}

Entries = tuple[Array, Array, Array]  # their rows, columns and values


def by_rows(stored: SparseSource, scratch: Scratch) -> Source:
    """Write the transpose of `stored` to scratch space, and return a source that reads it.

    The rows of `stored` are the matrix's columns.
    """
    columns, rows = stored.shape
    step = max(
        bisect_right(
            range(1, columns + 1), SIZES.sparse_values_sorted_at_once, key=stored.most_values
        ),
        1,
    )
    reading = stored.buffer_bytes(step) + stored.library_bytes(step)
    at_once = min(
        max(stored.most_values(step), SIZES.sparse_values_sorted_at_once), stored.values.shape[0]
    )
    entries = partial(_entries_of, stored, step)
    source = sorted_into_rows(stored.name, (rows, columns), entries, at_once, reading, scratch)
    return replace(source, **stored.common_fields(shape=(rows, columns)))


def sorted_into_rows(
    name: str,
    shape: tuple[int, int],
    entries: Callable[[], Iterator[Entries]],
    at_once: int,
    reading_bytes: int,
    scratch: Scratch,
) -> SparseSource:
    """Write a CSR matrix of the `entries`, which come up to `at_once` at a time.

    They are read twice: to count those in each cell of rows, and to fill the buckets. The counts
    take three int64 arrays, or 24 bytes a cell.
    """
    rows, columns = shape
    scratch.reserve(name, reading_bytes + 24 * rows // _CELL_ROWS + _BYTES_A_VALUE * at_once, 1)
    in_cell = np.zeros(-(-rows // _CELL_ROWS), np.int64)
    for own_rows, _, _ in entries():
        np.add.at(in_cell, own_rows // _CELL_ROWS, 1)
    scratch.reserve(name, _BYTES_A_VALUE * (at_once + int(in_cell.max(initial=0))), 1)
    cost = in_cell + _CELL_ROWS  # empty rows take pointers too
    _, first_cells, bucket_of_cell = np.unique(
        (cost.cumsum() - cost) // SIZES.sparse_values_sorted_at_once,
        return_index=True,
        return_inverse=True,
    )
    edges = np.append(first_cells * _CELL_ROWS, rows)
    bucket_of_cell = bucket_of_cell.astype(np.min_scalar_type(len(edges)))  # for a radix sort

    folder = scratch.new_folder()
    for some in entries():
        _append_to_buckets(some, bucket_of_cell, edges, folder)
    _sort_buckets(edges, columns, folder)

    def vector(name: str) -> Source:
        place, dtype = LocalPlace.of(folder / name), np.dtype(_VECTORS[name])
        shape = place.path.stat().st_size // dtype.itemsize, 1
        return FlatSource(name=str(place), shape=shape, dtype=dtype, place=place, offset=0)

    return sparse_source(name, shape, *map(vector, _VECTORS))


def _entries_of(stored: SparseSource, step: int) -> Iterator[Entries]:
    """Yield the entries of the transpose, `step` of its columns at a time."""
    buffer = zeros((stored.buffer_bytes(step),), np.uint8)
    with stored.open() as read:
        for lines in split_rows(0, stored.shape[0], step):
            block = read(lines, stored.all_columns, buffer)
            columns = np.arange(lines.start, lines.stop, dtype=np.int32)
            yield block.indices, for_each_value(block, columns), block.data


def _append_to_buckets(some: Entries, bucket_of_cell: Array, edges: Array, folder: Path) -> None:
    """Append each entry to its bucket's file. `edges` has each bucket's first row."""
    rows, entries = some[0], np.empty(len(some[0]), _ENTRY)
    buckets = bucket_of_cell[rows // _CELL_ROWS]
    entries["row"], entries["column"], entries["value"] = rows - edges[buckets], *some[1:]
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
