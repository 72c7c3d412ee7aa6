"""These views take some of a source's columns, in any order, with zeros for those that it lacks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.core.arrays import ABSENT, Array, Block, carve, take_columns
from streampca.io.sources.source import Read, Rectangle, Source, View, aligned, split_rows
from streampca.io.sources.views.some_rows import SomeRows

_VALUES_AT_ONCE = 1 << 21  # of the stored columns, which may be far more than those taken


@dataclass(frozen=True, kw_only=True, eq=False)
class _Selected(View):
    take: Array  # the index in `stored` of each column, or `ABSENT`


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseSelected(_Selected):
    """This view reads a dense source a few rows at a time, and copies out the chosen columns."""

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        stored = self.stored.buffer_bytes(min(rows, self._step), self._span.stop - self._span.start)
        return aligned(rows * self.shape[1] * self.dtype.itemsize) + stored

    def library_bytes(self, rows: int) -> int:
        taken = min(rows, self._step) * self.shape[1] * self.stored.dtype.itemsize
        return taken + self.stored.library_bytes(min(rows, self._step))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        span = self._span
        places = np.where(self.take == ABSENT, ABSENT, self.take - span.start)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype)
            for step in self._steps(rows):
                stored = read_stored(step, span, buffer[aligned(block.nbytes) :])
                in_block = slice(step.start - rows.start, step.stop - rows.start)
                block[in_block] = take_columns(stored, places)
            return block[:, columns]

        ahead = upcoming and [(step, span) for rows, _ in upcoming for step in self._steps(rows)]
        with self.stored.open(ahead) as read_stored:
            yield read

    @cached_property
    def _span(self) -> slice:
        """This is the shortest range of stored columns that holds all the chosen ones."""
        present = self.take[self.take != ABSENT]
        return slice(int(present.min()), int(present.max()) + 1) if present.size else slice(0, 1)

    @cached_property
    def _step(self) -> int:
        """The stored source is read this many rows at a time."""
        width = self._span.stop - self._span.start
        return self.stored.band_rows(max(_VALUES_AT_ONCE // width, 1))

    def _steps(self, rows: slice) -> Iterator[slice]:
        return split_rows(rows.start, rows.stop, self._step)


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSelected(_Selected):
    """This view reads whole sparse rows, and copies the chosen columns at 12 bytes a value."""

    def most_values(self, rows: int) -> int:
        return min(self.stored.most_values(rows), rows * self.shape[1])

    def library_bytes(self, rows: int) -> int:
        return 12 * self.most_values(rows) + self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole = self.stored.all_columns

        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            return take_columns(read_stored(rows, whole, buffer), self.take[columns])

        with self.stored.open(upcoming and [(rows, whole) for rows, _ in upcoming]) as read_stored:
            yield read


def selected(source: Source, take: Array) -> Source:
    """Return a source of the columns `take`, in which `ABSENT` stands for a column of zeros."""
    if isinstance(source, SomeRows):  # so that only these columns are read, and copied
        shape = source.shape[0], len(take)
        return replace(source, shape=shape, stored=selected(source.stored, take))
    if isinstance(source, _Selected):
        take = np.where(take == ABSENT, ABSENT, source.take[take])
        source = source.stored
    if np.array_equal(take, np.arange(source.shape[1])):
        return source
    view = SparseSelected if source.is_sparse else DenseSelected
    common = source.common_fields(shape=(source.shape[0], len(take)))
    needed = np.zeros(source.shape[1], bool)
    needed[take[take != ABSENT]] = True
    return view(**common, stored=source.needing(needed), take=take)
