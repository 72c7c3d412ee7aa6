"""Rows that nobody has counted can still be summed, once, as they come."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from streampca.core.arrays import Array, TileSize, zeros
from streampca.core.prepare.steps import Steps
from streampca.errors import BadValueError
from streampca.io.sources.memory import array_source
from streampca.io.sources.stack import Piece, Pieces, Segment

HEAD_ROWS = 256
SEGMENT_VALUES = 1 << 20  # each segment in flight holds its own copy of the rows


class Uncounted(Pieces, ABC):
    """Uncounted rows stand in for a `Stack` in a fit of one pass. No file is behind them."""

    rows = None
    is_sparse = holds_small_integers = False
    segment_count: int | None = None

    def __init__(self, name: str, columns: int, item_bytes: int) -> None:
        self.name, self.columns, self.row_bytes = name, columns, columns * item_bytes
        self.head: Array = zeros((0, columns))  # the first rows, at least once they are read

    def tiles(self, rows: int) -> TileSize:
        return TileSize(rows, self.columns)

    def with_steps(self, steps: Steps) -> Self:
        rows = copy.copy(self)
        rows.steps = steps
        return rows

    def preparing_bytes(self, rows: int) -> int:
        values = rows * self.columns
        return self.steps.working_bytes(values, values) if self.steps else 0

    def copied_bytes(self, tile_rows: int) -> int:
        """Return the size of the rows that each segment carries with it."""
        return 0

    @abstractmethod
    def segments(self, tile_rows: int) -> Iterator[Segment]: ...

    @abstractmethod
    def locate(self, error: BadValueError) -> BadValueError:
        """Restate a position among the segments' rows as the user knows it."""


class BlockStream(Uncounted):
    """This takes blocks of rows in this process. `notes` gives the warnings about them so far."""

    def __init__(
        self,
        name: str,
        columns: int,
        item_bytes: int,
        blocks: Iterable[Array],
        notes: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        super().__init__(name, columns, item_bytes)
        self._blocks, self._notes = blocks, notes

    def notes(self) -> list[str]:
        return list(self._notes())

    def copied_bytes(self, tile_rows: int) -> int:
        return 8 * self.columns * self._segment_rows(tile_rows)

    def segments(self, tile_rows: int) -> Iterator[Segment]:
        """Yield copies of the rows, cut anew so that results do not depend on the blocks' sizes."""
        rows = self._segment_rows(tile_rows)
        first_row, filled, buffer = 0, 0, zeros((rows, self.columns))
        for block in self._blocks:
            while len(block):
                taken = min(len(block), rows - filled)
                buffer[filled : filled + taken] = block[:taken]
                block, filled = block[taken:], filled + taken
                if filled == rows:
                    yield self._segment(first_row, buffer)
                    first_row, filled, buffer = first_row + rows, 0, zeros(buffer.shape)
        if filled:
            yield self._segment(first_row, buffer[:filled])

    def locate(self, error: BadValueError) -> BadValueError:
        return error.moved(0, self.name)

    def _segment_rows(self, tile_rows: int) -> int:
        return tile_rows * max(SEGMENT_VALUES // (tile_rows * self.columns), 1)

    def _segment(self, first_row: int, rows: Array) -> Segment:
        if not first_row:
            self.head = rows[:HEAD_ROWS].copy()
        return Segment(first_row, (Piece(array_source(rows, self.name), 0, len(rows)),))
