"""This module gathers consecutive rows into whole chunks, so that each chunk has one writer.

A task's rows need not start or end at a chunk's edge. It writes the chunks that are all its own,
and hands back the rows at either end for the coordinator to join with its neighbours'.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import deflate
import numpy as np

from streampca.core.arrays import Array, zeros
from streampca.core.model.affine import VALUES
from streampca.io.writers.writer import Writer
from streampca.storage.overlap import overlapped

_READS_IN_FLIGHT = 2  # no more than the mapping pass has budgeted for


class RowCounts(NamedTuple):
    """These count the rows written, the blank ones, and those past the control limits."""

    rows: int = 0
    blank: int = 0  # rows that are all NaN
    past_t2: int = 0
    past_spe: int = 0
    past_either: int = 0

    @classmethod
    def of(cls, records: Array, limits: Mapping[str, float]) -> "RowCounts":
        """Count a chunk's rows. `limits` is empty, or holds that of T² and then that of SPE."""
        values = records[VALUES]
        blank = np.isnan(values[np.isnan(values[:, 0])]).all(axis=1)
        past = [records[name] > limit for name, limit in limits.items()]
        flags = [blank, *past, np.any(past, axis=0)] if past else [blank]
        return cls(len(records), *(int(each.sum()) for each in flags))

    def plus(self, more: "RowCounts") -> "RowCounts":
        return RowCounts(*map(operator.add, self, more))


@dataclass(frozen=True)
class Written:
    """Chunks up to row `stop` were written, and their CRC-32s add up to `checksum`."""

    stop: int
    checksum: int
    counts: RowCounts = field(default_factory=RowCounts)

    def followed_by(self, more: "Written") -> "Written":
        return Written(more.stop, self.checksum + more.checksum, self.counts.plus(more.counts))


Handed = Written | Array


class ChunkFiller:
    """A filler takes the rows of `writer`'s array from `row` on, and writes each whole chunk.

    It holds a buffer of one chunk. With `write=False` it writes nothing, and hands back all rows.
    """

    def __init__(self, writer: Writer, row: int, write: bool = True) -> None:
        self._writer, self._write = writer, write
        self._layout = layout = writer.layout
        self._start = self._row = row
        self._buffer = zeros((layout.chunk_rows,), layout.record)
        self._handed: list[Handed] = []

    def put(self, rows: Array) -> None:
        """Copy in the next rows, as records, and release each chunk whose end they reach."""
        chunk_rows = self._layout.chunk_rows
        while len(rows):
            filled = self._row - self._start
            edge = min(self._row - self._row % chunk_rows + chunk_rows, self._layout.shape[0])
            taken = min(len(rows), edge - self._row)
            _as_bytes(self._buffer[filled : filled + taken])[:] = _as_bytes(rows[:taken])
            rows, self._row = rows[taken:], self._row + taken
            if self._row == edge:
                self._release(self._write and self._start % chunk_rows == 0)

    def skip_to(self, row: int) -> None:
        """Pass over chunks that someone else wrote."""
        assert self._start == self._row
        self._start = self._row = row

    def take_handed(self, *, last: bool = False) -> list[Handed]:
        """Return what was written or set aside since the last call, in the order of its rows.

        With `last=True`, that includes the rows of a chunk that is not yet full.
        """
        if last and self._row > self._start:
            self._release(write=False)
        handed, self._handed = self._handed, []
        return handed

    def _release(self, write: bool) -> None:
        """Empty the buffer, either by writing its rows or by setting a copy aside."""
        rows = self._buffer[: self._row - self._start]
        if write:
            self._writer.write(self._start, rows)
            counts = RowCounts.of(rows, self._layout.limits)
            self._handed.append(Written(self._row, _checksum(rows), counts))
        else:
            copy = zeros(rows.shape, rows.dtype)
            copy[...] = rows
            self._handed.append(copy)
        self._start = self._row


def is_intact(writer: Writer, written: Written) -> bool:
    """Tell whether the chunks that a checkpoint vouches for read back as they were written."""
    step = writer.layout.chunk_rows
    starts = range(0, written.stop, step)

    def checksum_at(start: int) -> int:
        return _checksum(writer.read(start, min(step, written.stop - start)))

    return sum(overlapped(checksum_at, starts, _READS_IN_FLIGHT)) == written.checksum


def _checksum(rows: Array) -> int:
    return int(deflate.crc32(_as_bytes(rows)))


def _as_bytes(records: Array) -> Array:
    """View contiguous records as bytes, which NumPy copies far faster than it does fields."""
    return records.reshape(-1).view(np.uint8)
