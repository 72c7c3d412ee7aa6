"""This module reads a matrix stored as plain bytes, as in `.npy` files and contiguous HDF5."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from streampca.core.arrays import Array, Order, carve
from streampca.core.kernels.kernel import tiles
from streampca.io.sources.source import Read, Rectangle, Source, reading, shape_of
from streampca.storage.fetching import fetching, fetching_bytes, requests_in_flight
from streampca.storage.places import Place

_LEAST_RUN_BYTES = 1 << 14  # column-major data takes one read a column, so make each worthwhile
_REQUEST_BYTES = 1 << 21  # a store answers many short requests at once faster than one long one


@dataclass(frozen=True, kw_only=True, eq=False)
class FlatSource(Source):
    """This source reads a row-major or column-major matrix that starts `offset` bytes into a file.

    It uses plain reads, because a memory map's pages would count against the budget.
    """

    place: Place
    offset: int
    order: Order = "C"

    is_plain = True

    def band_rows(self, tile_rows: int) -> int:
        if self.order == "C":
            return tile_rows
        return tile_rows * max(_LEAST_RUN_BYTES // (tile_rows * self.dtype.itemsize), 1)

    @property
    def column_run(self) -> int:
        return self.shape[1] if self.order == "C" and self.place.copies else 1

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows, None if self._reads_whole_rows else columns)

    def library_bytes(self, rows: int) -> int:
        return fetching_bytes(self.place, self._run_bytes(rows))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def fetched(columns: slice) -> slice:
            return self.all_columns if self._reads_whole_rows else columns

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            filled, whole = 0, fetched(columns)
            with reading(self.name):
                for offset, size in self._runs(rows, whole):
                    data = fetch((offset, size), buffer[filled:])
                    if self.place.copies:  # or it went straight into the buffer
                        buffer[filled : filled + size] = data
                    filled += size
            block = carve(buffer, shape_of(rows, whole), self.dtype, self.order)
            return block[:, columns.start - whole.start : columns.stop - whole.start]

        blocks = list(upcoming or ())
        runs = (run for rows, columns in blocks for run in self._runs(rows, fetched(columns)))
        longest = max((rows.stop - rows.start for rows, _ in blocks), default=0)
        in_flight = requests_in_flight(self.place, self._run_bytes(longest))
        with ExitStack() as exits:
            with reading(self.name):
                read_range = exits.enter_context(self.place.ranges())
            ahead = runs if blocks else None
            fetch = exits.enter_context(
                fetching(lambda run, into: read_range(*run, into), ahead, in_flight)
            )
            yield read

    @property
    def _reads_whole_rows(self) -> bool:
        """This tells whether reading whole rows is quicker than one read for a part of each."""
        short = self.shape[1] * self.dtype.itemsize <= _LEAST_RUN_BYTES
        return self.order == "C" and (short or self.place.copies > 0)

    def _run_bytes(self, rows: int) -> int:
        """Return the length of the longest run of bytes in a read of this many rows."""
        if self.order == "F":
            return rows * self.dtype.itemsize * (1 if rows < self.shape[0] else self.shape[1])
        return min(rows, self._rows_a_run) * self.dtype.itemsize * self.shape[1]

    @property
    def _rows_a_run(self) -> int:
        """At most this many row-major rows are asked for at once."""
        row_bytes = self.shape[1] * self.dtype.itemsize
        return max(_REQUEST_BYTES // row_bytes if self.place.copies else self.shape[0], 1)

    def _runs(self, rows: slice, columns: slice) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each run of bytes that the rectangle takes."""
        lines, along = (rows, columns) if self.order == "C" else (columns, rows)
        line_length = self.shape[1] if self.order == "C" else self.shape[0]
        item, length = self.dtype.itemsize, along.stop - along.start
        # Whole lines follow one another in the file.
        step = lines.stop - lines.start if length == line_length else 1
        step = min(step, self._rows_a_run) if self.order == "C" else step
        for run in tiles(lines.start, lines.stop, step):
            start = self.offset + (run.start * line_length + along.start) * item
            yield start, (run.stop - run.start) * length * item
