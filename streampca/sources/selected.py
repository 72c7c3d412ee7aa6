"""A view of some of a source's columns, in any order, with stand-ins for those that it lacks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from streampca.core.arrays import Array, Floats, carve
from streampca.core.blocks import Block
from streampca.sources.source import Read, Rectangle, Source, View, aligned

ABSENT = -1

_VALUES_AT_ONCE = 1 << 21  # of the stored columns, which may be far more than those taken


@dataclass(frozen=True, kw_only=True, eq=False)
class _Selected(View):
    take: Array  # the stored place of each column, or `ABSENT`
    fill: Floats  # for each of the absent ones

    @cached_property
    def _is_absent(self) -> Array:
        return np.asarray(self.take == ABSENT)


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseSelected(_Selected):
    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        stored = self.stored.buffer_bytes(min(rows, self._step), self._hull.stop - self._hull.start)
        return aligned(rows * self.shape[1] * self.dtype.itemsize) + stored

    def library_bytes(self, rows: int) -> int:
        taken = min(rows, self._step) * self.shape[1] * self.stored.dtype.itemsize
        return taken + self.stored.library_bytes(min(rows, self._step))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        hull = self._hull
        places = np.where(self._is_absent, 0, self.take - hull.start)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype)
            for step in self._steps(rows):
                stored = read_stored(step, hull, buffer[aligned(block.nbytes) :])
                block[step.start - rows.start : step.stop - rows.start] = stored[:, places]
            block[:, self._is_absent] = self.fill
            return block[:, columns]

        ahead = upcoming and [(step, hull) for rows, _ in upcoming for step in self._steps(rows)]
        with self.stored.open(ahead) as read_stored:
            yield read

    @cached_property
    def _hull(self) -> slice:
        present = self.take[~self._is_absent]
        return slice(int(present.min()), int(present.max()) + 1)

    @cached_property
    def _step(self) -> int:
        return self.stored.band_rows(
            max(_VALUES_AT_ONCE // (self._hull.stop - self._hull.start), 1)
        )

    def _steps(self, rows: slice) -> Iterator[slice]:
        for start in range(rows.start - rows.start % self._step, rows.stop, self._step):
            yield slice(max(start, rows.start), min(start + self._step, rows.stop))


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSelected(_Selected):
    @property
    def is_sparse(self) -> bool:
        return True

    def most_values(self, rows: int) -> int:
        filled = rows * int(np.count_nonzero(self.fill))
        return min(self.stored.most_values(rows) + filled, rows * self.shape[1])

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return self.stored.buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        copies = 4 if self.fill.size else 1
        return 12 * copies * self.most_values(rows) + self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole, places = self.stored.all_columns, self.take.astype(np.int32)
        places[self._is_absent] = whole.stop + np.arange(self.fill.size)  # after the stored ones
        stand_ins = scipy.sparse.csr_array(self.fill[None])

        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            block = read_stored(rows, whole, buffer)
            if self.fill.size:
                parts = block, stand_ins[np.zeros(block.shape[0], np.int32)]
                block = scipy.sparse.hstack(parts, format="csr")
            block = block[:, places[columns]]
            block.sort_indices()
            return block

        with self.stored.open(upcoming and [(rows, whole) for rows, _ in upcoming]) as read_stored:
            yield read


def selected(source: Source, take: Array, fill: Floats | None = None) -> Source:
    if isinstance(source, _Selected) and not source.fill.size:
        take = np.where(take == ABSENT, ABSENT, source.take[take])
        source = source.stored
    if np.array_equal(take, np.arange(source.shape[1])):
        return source
    fill = np.empty(0) if fill is None else fill
    common: dict[str, Any] = source.common_fields() | {"shape": (source.shape[0], len(take))}
    if source.is_sparse:
        return SparseSelected(**common, stored=source, take=take, fill=fill)
    if fill.any():
        common["dtype"] = np.dtype(np.float64)
    return DenseSelected(**common, stored=source, take=take, fill=fill)
