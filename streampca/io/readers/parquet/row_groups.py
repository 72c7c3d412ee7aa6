"""This module reads one row group of a Parquet file, from its start or from any of its pages."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.io.readers.frames import arrow_columns
from streampca.io.readers.frames.arrow_columns import BYTES_A_BATCH_VALUE, batch_rows
from streampca.io.readers.frames.typed import Taken
from streampca.io.readers.parquet.pages import Pages, Spliced, pages_of
from streampca.io.readers.tables.arrow import pa, pq
from streampca.io.sources.source import Read, Rectangle, Source, reading
from streampca.storage.places import LocalPlace, Watched

BUFFER_BYTES = 1 << 16  # for each column. Without one, Arrow reads a whole column chunk at once.


@dataclass(frozen=True, kw_only=True, eq=False)
class RowGroupSource(Source):
    """This source reads one row group, a little at a time.

    A column decodes only from the start of a page, so a band is many pages long, or the whole.
    """

    file: Watched
    group: int
    names: tuple[str, ...]  # of the columns that are `taken`
    taken: Taken
    page_bytes: int
    band: int | None = None
    leaves: tuple[int, ...] = ()  # the columns' numbers in the footer, if there is a `band`

    import_bytes = 60_000_000

    def band_rows(self, tile_rows: int) -> int:
        return self.band or max(self.shape[0], 1)

    def read_rows(self, tile_rows: int) -> int:
        return tile_rows

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        """Count the decoded pages, one batch of values, and 16 kB for each column's reader."""
        batch = min(batch_rows(self.taken), self.shape[0]) * self.shape[1]
        return self.page_bytes + BYTES_A_BATCH_VALUE * batch + 16_000 * len(self.names)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        blocks: Iterator[Array] = iter(())
        first, values = self.shape[0], np.empty((0, self.shape[1]), self.dtype)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            nonlocal blocks, first, values
            shape = rows.stop - rows.start, self.shape[1]
            block = carve(buffer, shape, self.dtype, "C" if self.taken.is_vectors else "F")
            with reading(self.name):
                if rows.start < first:
                    exits.close()
                    first, values = rows.start if self.band else 0, values[:0]
                    blocks = exits.enter_context(closing(self._blocks(first)))
                row = rows.start
                while row < rows.stop:
                    while row >= first + len(values):
                        first, values = first + len(values), next(blocks)
                    part = values[row - first : rows.stop - first]
                    block[row - rows.start : row - rows.start + len(part)] = part
                    row += len(part)
            return block[:, columns]

        with ExitStack() as exits:
            yield read

    def _blocks(self, row: int) -> Generator[Array, None, None]:
        """Yield the values from `row` on. Columns whose pages start alike share a reader."""
        alike, step = defaultdict(list), batch_rows(self.taken)
        for at, name in enumerate(self.names):
            pages = _pages(self.file, self.group, self.leaves, self.taken)[at] if row else None
            alike[pages.start_for(row) if pages else 0].append((name, pages))
        with ExitStack() as exits:
            readers = []
            for start, columns in alike.items():
                skips = [pages.skipping_to(start) for _, pages in columns if pages and start]
                file = exits.enter_context(opened(self.file, skips))
                names = [name for name, _ in columns]
                batches = file.iter_batches(step, [self.group], names, use_threads=False)
                readers.append(_in_step(batches, row - start, step))
            for parts in zip(*readers, strict=True):
                found = {name: part.column(name) for part in parts for name in part.column_names}
                columns, first = [found[name] for name in self.names], self.row_offset + row
                yield arrow_columns.matrix_of(columns, self.taken, self.dtype, self.name, first)
                row += len(parts[0])


@lru_cache(4)  # each row group is a source of its own, and the footer describes them all
def footer(file: Watched) -> Any:
    with file.place.open() as raw:
        return pq.read_metadata(raw)


@contextmanager
def opened(file: Watched, skips: Sequence[tuple[int, int, int]] = ()) -> Iterator[Any]:
    """Open a file for Arrow, without the pages in `skips`, as for `Spliced`."""
    place, is_plain = file.place, not skips
    with (
        pa.OSFile(bytes(place.path)) if is_plain and isinstance(place, LocalPlace) else place.open()
    ) as raw:
        yield pq.ParquetFile(
            raw if is_plain else Spliced(raw, skips),
            metadata=footer(file),
            buffer_size=BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )


@lru_cache(2)
def _pages(file: Watched, group: int, leaves: tuple[int, ...], taken: Taken) -> list[Pages | None]:
    chunks, width = footer(file).row_group(group), taken.width if taken.is_vectors else 1
    with file.place.open() as raw:
        return [pages_of(raw, chunks.column(leaf), chunks.num_rows, width) for leaf in leaves]


def _in_step(batches: Iterable[Any], skipped: int, step: int) -> Iterator[Any]:
    """Leave out the first rows of some batches, and cut the others into batches of `step`."""
    waiting = None
    for batch in batches:
        own, skipped = batch.slice(min(skipped, len(batch))), max(skipped - len(batch), 0)
        table = pa.Table.from_batches([own])
        waiting = pa.concat_tables([waiting, table]) if waiting else table
        if len(waiting) >= step:
            yield waiting.slice(0, step)
            waiting = waiting.slice(step)
    if waiting:
        yield waiting
