"""An array stored as plain bytes at a known offset: a `.npy` file, or contiguous HDF5."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streampca.core.arrays import Array, Order, carve
from streampca.sources.places import Place, read_range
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
        return self.place.copies * self.buffer_bytes(rows)

    @contextmanager
    def open(self) -> Iterator[Read]:
        item = self.dtype.itemsize

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            lines, along = (rows, columns) if self.order == "C" else (columns, rows)
            line_length = self.shape[self.order == "C"]
            count, length = lines.stop - lines.start, along.stop - along.start
            runs, run_bytes = count, length * item
            if length == line_length:  # whole lines follow one another in the file
                runs, run_bytes = 1, count * run_bytes
            with reading(self.name):
                for run in range(runs):
                    first = (lines.start + run) * line_length + along.start
                    read_range(
                        file, self.offset + first * item, run_bytes, buffer[run * run_bytes :]
                    )
            block = carve(buffer, (count, length), self.dtype)
            return block if self.order == "C" else block.T

        with reading(self.name):
            file = self.place.open()
        with file:
            yield read
