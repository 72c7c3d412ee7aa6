"""Views that select a source's rows, or attach a weight, a group and covariates to each.

Both rest on `RowRecords`: values that are computed for each row before any pass, and kept in
scratch space.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy

from streampca.core.arrays import BASELINE, ROW_INFO, Array, Block, Picking, RawBlock, carve, zeros
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.io.sources.source import (
    Read,
    Rectangle,
    Source,
    View,
    innermost,
    reading,
    with_innermost,
)
from streampca.storage.places import read_range

_VALUES_AT_ONCE = 1 << 20
_LEAST_SKIPPED_BYTES = 1 << 15  # of plain values, for which one more read is the cheaper
_STORED_BANDS_A_BAND = 4  # a chunk that straddles two bands may be decoded twice
_SPREAD_ROWS = 64


@dataclass(frozen=True, eq=False)
class RowRecords:
    """One record for each row of a source.

    The records are in a scratch file, or in an array when they must travel to another process.
    """

    store: Path | Array
    dtype: np.dtype[Any]
    offset: int = 0  # of the source's first row, in `store`

    def read(self, start: int, stop: int) -> Array:
        """Return a new array of the records from `start` up to `stop`."""
        first = self.offset + start
        if not isinstance(self.store, Path):
            return self.store[first : first + stop - start].copy()
        size = self.dtype.itemsize
        with reading(self.store), self.store.open("rb", buffering=0) as file:
            data = read_range(file, first * size, (stop - start) * size)
        return np.frombuffer(data, self.dtype)

    def blocks(self, start: int, stop: int) -> Iterator[Array]:
        for first in range(start, stop, LABELS_AT_ONCE):
            yield self.read(first, min(first + LABELS_AT_ONCE, stop))

    def as_labels(self, name: str, count: int) -> Labels:
        """Return the first `count` records, which must be plain numbers, as labels."""
        return Labels(
            name=name, shape=(count,), dtype=self.dtype, blocks=lambda: self.blocks(0, count)
        )

    def portable(self, start: int, stop: int) -> Self:
        """Return the records of the rows `start:stop` in memory, so that they need no file."""
        return replace(self, store=self.read(start, stop), offset=-start)


@dataclass(frozen=True, kw_only=True, eq=False)
class SomeRows(View):
    """View of the rows of `stored` that `numbers` lists, which must increase.

    Chunks that hold none of those rows are not read.
    """

    numbers: RowRecords
    first: int  # the number that stands for the first row of `stored`
    spread: int  # any aligned run of `_SPREAD_ROWS` lies within this many stored rows of the next

    @classmethod
    def of(cls, stored: Source, numbers: RowRecords, count: int, first: int) -> Source:
        """Return a source of `count` rows of `stored`, or `stored` itself if that is all."""
        if count == stored.shape[0]:
            return stored
        if 2 * count < stored.shape[0]:
            stored = with_innermost(stored, innermost(stored).for_few_rows())
        digest, spread, last = hashlib.sha256(stored.cut.encode()), 1, np.empty(0, np.int64)
        for block in numbers.blocks(0, count):
            digest.update(block.data)
            edges = np.concatenate([last, block[::_SPREAD_ROWS], block[-1:] + 1])
            spread, last = max(spread, int(np.diff(edges).max())), edges[-2:-1]
        common = stored.common_fields(shape=(count, stored.shape[1]), cut=digest.hexdigest()[:16])
        return cls(**common, stored=stored, numbers=numbers, first=first, spread=spread)

    def stored_row(self, row: int) -> int:
        return self.stored.stored_row(self._number(row))

    def _number(self, row: int) -> int:
        """Return a row's position in `stored`, which may have left out rows itself."""
        return int(self.numbers.read(row, row + 1)[0]) - self.first

    def most_values(self, rows: int) -> int:
        return min(self.stored.most_values(self._span(rows)), rows * self.stored.most_values(1))

    def band_rows(self, tile_rows: int) -> int:
        band = self.stored.band_rows(tile_rows)
        return band if band <= tile_rows else _STORED_BANDS_A_BAND * band

    def read_rows(self, tile_rows: int) -> int:
        return tile_rows

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return 0 if self.is_sparse else rows * self.shape[1] * self.dtype.itemsize

    def library_bytes(self, rows: int) -> int:
        """Allow for a run of the stored rows with its numbers, and for copying out of it."""
        step, stored = min(self._step, self.stored.shape[0]), self.stored
        copies = 36 * self.most_values(rows) if self.is_sparse else self.buffer_bytes(rows)
        return stored.buffer_bytes(step) + stored.library_bytes(step) + 48 * step + copies

    def portable(self, start: int, stop: int) -> Source:
        stored = self.stored.portable(self._number(start), self._number(stop - 1) + 1)
        return replace(self, stored=stored, numbers=self.numbers.portable(start, stop))

    def portable_bytes(self, rows: int) -> int:
        return 8 * rows + self.stored.portable_bytes(self._span(rows))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole, spans = self.stored.all_columns, _coalesced([rows for rows, _ in upcoming or ()])
        planned = (run for span in spans for run in self._runs(span))
        # A run can serve several reads, so it needs a buffer that outlives each.
        own = zeros((self.stored.buffer_bytes(min(self._step, self.stored.shape[0])),), np.uint8)
        left, values = np.empty(0, np.int64), np.empty(0)

        def parts(rows: slice) -> Iterator[Block]:
            nonlocal left, values
            runs, wanted = planned if spans else self._runs(rows), rows.stop - rows.start
            while wanted:
                if not len(left):
                    run = next(runs)
                    left, values = run - run[0], read_stored(_range_of(run), whole, own)
                taken, left = left[:wanted], left[wanted:]
                wanted -= len(taken)
                is_unbroken = taken[-1] - taken[0] < len(taken)
                yield values[_range_of(taken) if is_unbroken else taken]

        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            if self.is_sparse:
                first, *others = parts(rows)
                block = scipy.sparse.vstack([first, *others], "csr") if others else first
                return block if columns == whole else block[:, columns]
            block, done = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype), 0
            for part in parts(rows):
                block[done : (done := done + len(part))] = part
            return block[:, columns]

        ahead = [(_range_of(run), whole) for span in spans for run in self._runs(span)]
        with self.stored.open(ahead or None) as read_stored:
            yield read

    def _runs(self, rows: slice) -> Iterator[Array]:
        """Yield the stored numbers of these rows, in runs that are each read at once."""
        start, step = rows.start, self._step
        while start < rows.stop:
            numbers = self.numbers.read(start, min(start + step, rows.stop)) - self.first
            numbers = numbers[numbers // step == numbers[0] // step]
            yield from np.split(numbers, np.flatnonzero(np.diff(numbers // self._chunk) > 1) + 1)
            start += len(numbers)

    def _span(self, rows: int) -> int:
        """Return the most stored rows that this many consecutive selected rows can span."""
        return min((rows // _SPREAD_ROWS + 2) * self.spread, self.stored.shape[0])

    @cached_property
    def _step(self) -> int:
        """Most rows to read from the stored source at a time."""
        stored = self.stored
        row_values = max(stored.most_values(stored.shape[0]) // stored.shape[0], 1)
        return stored.read_rows(min(max(_VALUES_AT_ONCE // row_values, 1), 1 << 15))

    @cached_property
    def _chunk(self) -> int:
        """Length of the shortest aligned run of rows that is worth skipping."""
        least = _LEAST_SKIPPED_BYTES // (self.shape[1] * self.dtype.itemsize)
        return max(self.stored.band_rows(1), 1 if self.stored.chunks else least)


def _range_of(numbers: Array) -> slice:
    return slice(int(numbers[0]), int(numbers[-1]) + 1)


def _coalesced(spans: list[slice]) -> list[slice]:
    """Merge each slice of rows with the one before it, where they meet."""
    joined: list[slice] = []
    for span in spans:
        meets = joined and joined[-1].stop == span.start
        joined.append(slice(joined.pop().start, span.stop) if meets else span)
    return joined


@dataclass(frozen=True, eq=False)
class RowInfo(RowRecords):
    """Weight, group and any covariates of each row of a source."""

    weighs: bool = True  # or every row that is not masked has the weight 1
    baseline_only: bool = False  # whether the other rows have the weight 0

    def read(self, start: int, stop: int) -> Array:
        row_info = super().read(start, stop)
        if not self.weighs:
            row_info["weight"][~np.isnan(row_info["weight"])] = 1
        if self.baseline_only:
            row_info["weight"] *= row_info[BASELINE]
        return row_info


@dataclass(frozen=True, kw_only=True, eq=False)
class WithRowInfo(View):
    """View that yields `RawBlock`s, which hold all that the preprocessing steps need.

    Its shape has the job's columns, but its blocks may hold more, from which `picking` selects.
    """

    picking: Picking
    row_info: RowInfo | None

    @classmethod
    def of(cls, source: Source, picking: Picking, row_info: RowInfo | None) -> "WithRowInfo":
        columns = source.shape[1] if picking.take is None else len(picking.take)
        common = source.common_fields(shape=(source.shape[0], columns))
        return cls(**common, stored=source, picking=picking, row_info=row_info)

    def most_values(self, rows: int) -> int:
        filled = 0 if self.picking.absent is None else rows * len(self.picking.absent)
        return min(self.stored.most_values(rows) + filled, rows * self.shape[1])

    def values_read(self, rows: int) -> int:
        return self.stored.most_values(rows)

    def library_bytes(self, rows: int) -> int:
        """Allow also for four copies of the rows' weights and groups."""
        return self.stored.library_bytes(rows) + 4 * rows * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return (self.row_info.dtype if self.row_info else ROW_INFO).itemsize

    def portable(self, start: int, stop: int) -> Source:
        row_info = self.row_info and self.row_info.portable(start, stop)
        return replace(self, stored=self.stored.portable(start, stop), row_info=row_info)

    def portable_bytes(self, rows: int) -> int:
        own = rows * self._row_bytes if self.row_info else 0
        return self.stored.portable_bytes(rows) + own

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole = self.stored.all_columns

        def read(rows: slice, columns: slice, buffer: Array) -> RawBlock:
            row_info = self.row_info.read(rows.start, rows.stop) if self.row_info else None
            return RawBlock(read_stored(rows, whole, buffer), self.picking, row_info)

        with self.stored.open(upcoming and [(rows, whole) for rows, _ in upcoming]) as read_stored:
            yield read
