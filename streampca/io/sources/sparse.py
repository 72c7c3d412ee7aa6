"""Sparse matrices, read by rows from the three vectors of CSR, whatever format stores those.

A CSC matrix, or entries in any order, would need a whole scan for every block of rows. So it is
first converted to CSR in scratch space, by an external sort: its entries are distributed into
buckets of rows on disk, each small enough to sort in memory.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import scipy

from streampca.core.arrays import Array, Block, for_each_value, index_error, zeros
from streampca.errors import InputError
from streampca.io.sources.files import FlatSource
from streampca.io.sources.memory import ArraySource
from streampca.io.sources.source import Read, Rectangle, Source, aligned, split_rows
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace

_POINTERS_AT_ONCE = 1 << 18
_ONLY_COLUMN = slice(0, 1)

_CELL_ROWS = 64  # buckets are made of whole cells
_ENTRY = np.dtype([("row", "u4"), ("column", "i4"), ("value", "f8")])
_BYTES_A_VALUE = 64
_VECTORS = {"pointers": np.int64, "indices": np.int32, "values": np.float64}

Entries = tuple[Array, Array, Array]  # their rows, columns and values


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSource(Source):
    """CSR matrix whose three vectors are sources of one column each.

    Blocks come out in canonical form: float64, with sorted indices and no duplicates.

    Entry j of `fullest_runs` is the most values in any aligned run of 2**j rows. That bounds the
    size of a block without holding all the pointers, which would make memory grow with the rows.
    """

    pointers: Source
    indices: Source
    values: Source
    fullest_runs: tuple[int, ...]

    is_sparse = True

    def most_values(self, rows: int) -> int:
        runs = enumerate(self.fullest_runs)
        bounds = ((-(-(rows - 1) >> power) + 1) * most for power, most in runs)
        return min(self.values.shape[0], *bounds)

    def band_rows(self, tile_rows: int) -> int:
        chunk = max(vector.band_rows(1) for vector in (self.indices, self.values))
        values = max(self.values.shape[0], 1)
        rows = min(SIZES.sparse_chunks_a_band * chunk, values) * self.shape[0] // values
        return tile_rows * max(-(-rows // tile_rows), 1)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        values = self.most_values(rows)
        return max(_buffer_bytes(vector, values) for vector in (self.indices, self.values))

    def library_bytes(self, rows: int) -> int:
        """Allow for reading the vectors, and for two blocks: this one, and the last or a tile.

        Each block takes 12 bytes a value, for a float64 and an index, and 12 a row for pointers.
        """
        values = self.most_values(rows)
        vectors = sum(vector.library_bytes(values) for vector in (self.indices, self.values))
        pointers = _buffer_bytes(self.pointers, rows + 1) + self.pointers.library_bytes(rows + 1)
        return 24 * values + 24 * rows + vectors + pointers

    def portable(self, start: int, stop: int) -> Source:
        if not self.portable_bytes(stop - start):
            return self
        first, last = (int(_read_vector(self.pointers, row, row + 1)[0]) for row in (start, stop))
        return replace(
            self,
            pointers=self.pointers.portable(start, stop + 1),
            indices=self.indices.portable(first, last),
            values=self.values.portable(first, last),
        )

    def portable_bytes(self, rows: int) -> int:
        values = self.most_values(rows)
        vectors = self.indices.portable_bytes(values) + self.values.portable_bytes(values)
        return vectors + self.pointers.portable_bytes(rows + 1)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            pointers = ahead.pop(rows.start) if ahead else self._pointers(rows)
            run, count = slice(int(pointers[0]), int(pointers[-1])), pointers[-1] - pointers[0]
            if not count:
                return scipy.sparse.csr_array((len(pointers) - 1, columns.stop - columns.start))
            stored = read_indices(run, _ONLY_COLUMN, buffer)[:, 0]
            # SciPy's routines trust the indices, and would read and write out of bounds.
            if not 0 <= stored.min() <= stored.max() < self.shape[1]:
                raise index_error(self.name, self.shape[1])
            index_type = np.int32 if max(count, self.shape[1]) < 2**31 else np.int64
            indices = _lasting(stored, index_type, self.indices)
            values = _lasting(read_values(run, _ONLY_COLUMN, buffer)[:, 0], np.float64, self.values)
            block = scipy.sparse.csr_array(
                (values, indices, (pointers - run.start).astype(index_type)),
                shape=(len(pointers) - 1, self.shape[1]),
            )
            if not block.has_canonical_format:
                block = block if values.flags.owndata and indices.flags.owndata else block.copy()
                block.sum_duplicates()  # which also sorts
            return block if columns == self.all_columns else block[:, columns]

        ahead = {rows.start: self._pointers(rows) for rows, _ in upcoming or ()}
        spans = [(int(pointers[0]), int(pointers[-1])) for pointers in ahead.values()]
        runs = [(slice(first, last), _ONLY_COLUMN) for first, last in spans if first < last] or None
        with self.indices.open(runs) as read_indices, self.values.open(runs) as read_values:
            yield read

    def _pointers(self, rows: slice) -> Array:
        return _read_vector(self.pointers, rows.start, rows.stop + 1).astype(np.int64)


def sparse_source(
    name: str, shape: tuple[int, int], pointers: Source, indices: Source, values: Source
) -> SparseSource:
    """Make a source of the three vectors of CSR, or raise `InputError` if they disagree.

    Reads all the pointers once.
    """
    for vector, kinds in ((pointers, "iu"), (indices, "iu"), (values, "biuf")):
        if vector.dtype.kind not in kinds:
            raise InputError(
                f"{vector.name} holds {vector.dtype} values. Give real numbers, and whole "
                "ones as indices."
            )
    stored = values.shape[0]
    if pointers.shape[0] != shape[0] + 1 or indices.shape[0] != stored:
        raise InputError(
            f"{name} has {pointers.shape[0]:,} pointers (`indptr`) for {shape[0]:,} lines, and "
            f"{indices.shape[0]:,} indices for {stored:,} values, so it is damaged. Write it again."
        )
    vectors = values, indices, pointers
    common = values.common_fields(
        name=name,
        shape=shape,
        chunks=None,
        dataset=values.dataset and values.dataset.rpartition("/")[0],
        watched=tuple(dict.fromkeys(seen for vector in vectors for seen in vector.watched)),
        notes=tuple(note for vector in vectors for note in vector.notes),
    )
    runs = _fullest_runs(name, pointers, stored)
    return SparseSource(
        **common, pointers=pointers, indices=indices, values=values, fullest_runs=runs
    )


def _lasting(read: Array, dtype: type[np.generic], vector: Source) -> Array:
    """Return what was read of a vector as `dtype`, out of the buffer that the next read takes."""
    if isinstance(vector, ArraySource) and read.dtype == dtype and read.flags.carray:
        return np.asarray(read.data)  # which is no view of a longer array, or SciPy would copy it
    return read.astype(dtype)


def _read_vector(vector: Source, start: int, stop: int) -> Array:
    with vector.open() as read:
        buffer = zeros((_buffer_bytes(vector, stop - start),), np.uint8)
        return read(slice(start, stop), _ONLY_COLUMN, buffer)[:, 0]  # type: ignore[no-any-return]


def _buffer_bytes(vector: Source, length: int) -> int:
    """Return the size of the buffer for reading `length` entries of a vector.

    Such reads do not keep to bands, so even a short one may straddle two chunks.
    """
    return aligned(vector.buffer_bytes(max(length, vector.band_rows(1) + 1)))


def _fullest_runs(name: str, vector: Source, stored: int) -> tuple[int, ...]:
    """Compute `fullest_runs`, and refuse pointers that do not rise from 0 to `stored`."""
    rows = vector.shape[0] - 1
    fullest = [0] * _POINTERS_AT_ONCE.bit_length()
    for start, stop in pairwise([*range(0, max(rows, 1), _POINTERS_AT_ONCE), rows]):
        pointers = _read_vector(vector, start, stop + 1).astype(np.int64)
        falls = np.flatnonzero(np.diff(pointers) < 0)
        fault = None
        if falls.size:
            at = int(falls[0])
            fault = f"fall from {pointers[at]:,} to {pointers[at + 1]:,} at entry {start + at + 1}"
        elif start == 0 and pointers[0]:
            fault = f"start at {pointers[0]:,}"
        elif stop == rows and pointers[-1] != stored:
            fault = f"end at {pointers[-1]:,}, and there are {stored:,} values"
        if fault:
            raise InputError(
                f"{name} is damaged: its pointers (`indptr`) {fault}. That happens when they "
                "overflow int32. Write it again, with int64 pointers."
            )
        for power, most in enumerate(fullest):
            edges = np.append(pointers[:: 1 << power], pointers[-1])
            fullest[power] = max(most, int(np.diff(edges).max()))
    return tuple(fullest)


def by_rows(stored: SparseSource, scratch: Scratch) -> Source:
    """Convert a CSC matrix to CSR in scratch space, and return a source that reads that.

    `stored` reads the CSC vectors as CSR, so its rows are the matrix's columns.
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
    """Sort `entries`, which come up to `at_once` at a time, into CSR in scratch space.

    The entries are read twice: to count those in each cell of rows, and to fill the buckets. The
    counts take three int64 arrays, or 24 bytes a cell.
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
            positions = entries["row"].astype(np.int32), entries["column"]
            block = scipy.sparse.csr_array((entries["value"], positions), shape=(rows, columns))
            vectors = block.indptr[1:] + np.int64(written), block.indices, block.data
            for (name, dtype), values in zip(_VECTORS.items(), vectors, strict=True):
                files[name].write(values.astype(dtype, copy=False).data)
            written += block.nnz
