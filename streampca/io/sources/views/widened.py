"""A bfloat16 is the upper half of a float32. This view reads such halves as the whole numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Array, carve, order_of
from streampca.io.sources.source import Read, Rectangle, View, aligned, shape_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Widened(View):
    """This view gives float32 for a source of bfloat16, which that reads as uint16."""

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        own = aligned(4 * rows * (columns or self.shape[1]))
        return own + self.stored.buffer_bytes(rows, columns)

    def library_bytes(self, rows: int) -> int:
        return self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            shape = shape_of(rows, columns)
            halves = read_stored(rows, columns, buffer[aligned(4 * shape[0] * shape[1]) :])
            return widen(halves, carve(buffer, shape, np.float32, order_of(halves)))

        with self.stored.open(upcoming) as read_stored:
            yield read


def widen(halves: Array, out: Array) -> Array:
    np.left_shift(halves, 16, out=out.view(np.uint32), dtype=np.uint32)
    return out
