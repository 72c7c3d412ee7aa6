"""This module reads a CSR matrix from its three vectors, whatever format stores those."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from streampca.core.arrays import Array, Block, index_error, zeros
from streampca.errors import InputError
from streampca.io.sources.source import Read, Rectangle, Source, aligned
from streampca.sizes import SIZES

_POINTERS_AT_ONCE = 1 << 18
_ONLY_COLUMN = slice(0, 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSource(Source):
    """This source reads a CSR matrix whose three vectors are sources of one column each.

    Blocks come out as `core.blocks` wants them: float64, with sorted indices and no duplicates.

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
                return csr_array((len(pointers) - 1, columns.stop - columns.start))
            stored = read_indices(run, _ONLY_COLUMN, buffer)[:, 0]
            # SciPy's routines trust the indices, and would read and write out of bounds.
            if not 0 <= stored.min() <= stored.max() < self.shape[1]:
                raise index_error(self.name, self.shape[1])
            index_type = np.int32 if max(count, self.shape[1]) < 2**31 else np.int64
            indices = stored.astype(index_type)
            values = read_values(run, _ONLY_COLUMN, buffer)[:, 0].astype(np.float64)
            block = csr_array(
                (values, indices, (pointers - run.start).astype(index_type)),
                shape=(len(pointers) - 1, self.shape[1]),
            )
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
    """Make a source of the three vectors, and refuse them unless they are consistent.

    This reads all the pointers once.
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


def _read_vector(vector: Source, start: int, stop: int) -> Array:
    with vector.open() as read:
        buffer = zeros((_buffer_bytes(vector, stop - start),), np.uint8)
        return read(slice(start, stop), _ONLY_COLUMN, buffer)[:, 0]  # type: ignore[no-any-return]


def _buffer_bytes(vector: Source, length: int) -> int:
    """Return the size of the buffer for reading `length` entries of a vector.

    These reads do not keep to bands, so even a short one may straddle two chunks.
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
