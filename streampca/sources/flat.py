"""An array stored as plain bytes at a known offset: a `.npy` file, or contiguous HDF5."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streampca.core.arrays import Array, Order, carve
from streampca.sources.fetching import fetching, fetching_bytes, requests_in_flight
from streampca.sources.places import Place
from streampca.sources.source import Read, Source, reading

_LEAST_RUN_BYTES = 1 << 14  # column-major data takes one read a column, so make each worthwhile


@dataclass(frozen=True, kw_only=True, eq=False)
class FlatSource(Source):
    """Read with plain reads. A memory map's pages would count against the budget."""

    place: Place
    offset: int
    order: Order = "C"

    def band_rows(self, tile_rows: int) -> int:
        if self.order == "C":
            return tile_rows
        return tile_rows * max(_LEAST_RUN_BYTES // (tile_rows * self.dtype.itemsize), 1)

    def library_bytes(self, rows: int) -> int:
        return fetching_bytes(self.place, self._run_bytes(rows))

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            filled = 0
            with reading(self.name):
                for offset, size in self._runs(rows, columns):
                    data = fetch((offset, size), buffer[filled:])
                    if self.place.copies:  # or it went straight into the buffer
                        buffer[filled : filled + size] = data
                    filled += size
            shape = rows.stop - rows.start, columns.stop - columns.start
            return carve(buffer, shape, self.dtype, self.order)

        blocks = None if upcoming is None else list(upcoming)
        runs = blocks and (run for rows in blocks for run in self._runs(rows, self.all_columns))
        longest = max((rows.stop - rows.start for rows in blocks or []), default=0)
        in_flight = requests_in_flight(self.place, self._run_bytes(longest))
        with fetching(
            lambda run, into: self.place.read_range(*run, into), runs or None, in_flight
        ) as fetch:
            yield read

    def _run_bytes(self, rows: int) -> int:
        one_column = self.order == "F" and rows < self.shape[0]
        return rows * self.dtype.itemsize * (1 if one_column else self.shape[1])

    def _runs(self, rows: slice, columns: slice) -> Iterator[tuple[int, int]]:
        """The offset and size of each run of bytes that the rectangle takes."""
        lines, along = (rows, columns) if self.order == "C" else (columns, rows)
        item, line_length = self.dtype.itemsize, self.shape[self.order == "C"]
        length = along.stop - along.start
        # Whole lines follow one another in the file.
        step = lines.stop - lines.start if length == line_length else 1
        for line in range(lines.start, lines.stop, step):
            yield self.offset + (line * line_length + along.start) * item, step * length * item
