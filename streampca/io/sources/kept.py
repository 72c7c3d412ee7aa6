"""Decoded rows that are kept in memory for a job's later passes, while its budget has room."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca.core.arrays import Array, order_of, zeros
from streampca.io.sources.source import Read, Rectangle, Source, View, innermost, with_innermost

_LEAST_BYTES, _MOST_BYTES = 1 << 25, 1 << 32  # of all the rows


@dataclass(eq=False)
class Keeper:
    """The rows of all of one job's sources that are costly to read. It starts switched off."""

    size: int = 0  # in bytes, once it is full
    is_on: bool = False
    _held: dict[Source, tuple[Array, Array]] = field(default_factory=dict)  # and which rows are in
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Keeper, ()  # a worker elsewhere may never see the same rows again

    def around(self, source: Source) -> Source:
        """Return a source like this one, which keeps its rows here if that can save time."""
        stored = innermost(source)
        if stored.is_sparse or not stored.is_costly:
            return source
        self.size += (stored.shape[1] * stored.dtype.itemsize + 1) * stored.shape[0]
        return with_innermost(
            source, KeptRows(**stored.common_fields(), stored=stored, keeper=self)
        )

    def allow(self, n_bytes: float) -> int:
        """Switch on if all the rows fit in so many bytes, or else off. Return what that takes."""
        self.is_on = _LEAST_BYTES <= self.size <= min(n_bytes, _MOST_BYTES)
        if not self.is_on:
            self._held.clear()
        return self.size * self.is_on

    def get(self, source: Source, rows: slice) -> Array | None:
        values, has = self._held.get(source, (None, None))
        return values[rows] if values is not None and has is not None and has[rows].all() else None

    def put(self, source: Source, rows: slice, block: Array) -> None:
        with self._lock:
            if source not in self._held:  # in the block's own order, which some last bits go by
                values = zeros(source.shape, block.dtype, order_of(block))
                self._held[source] = values, np.zeros(len(values), bool)
        values, has = self._held[source]
        values[rows], has[rows] = block, True


@dataclass(frozen=True, kw_only=True, eq=False)
class KeptRows(View):
    """View that gives the rows of its source as they are, from memory if they were read before."""

    keeper: Keeper

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return self.stored.is_plain

    @property
    def column_run(self) -> int:
        return self.stored.column_run

    def needing(self, columns: Array) -> Source:
        fewer = self.stored.needing(columns)
        return self if getattr(fewer, "needed", None) is None else fewer

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return self.stored.buffer_bytes(rows, columns)

    def library_bytes(self, rows: int) -> int:
        return self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        keeper, stored = self.keeper, self.stored
        if not (keeper.is_on and upcoming):
            with stored.open(upcoming) as read_stored:
                yield read_stored
            return
        found = [(each, keeper.get(stored, each[0])) for each in upcoming]
        answers = iter(found)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            if (held := next(answers)[1]) is not None:
                return held[:, columns]
            block: Array = read_stored(rows, columns, buffer)
            if columns == self.all_columns:
                keeper.put(stored, rows, block)
            return block

        with ExitStack() as exits:
            if lacking := [each for each, held in found if held is None]:
                read_stored = exits.enter_context(stored.open(lacking))
            yield read
