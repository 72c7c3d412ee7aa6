"""This module describes a Parquet file from its footer, as a source for each row group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.errors import EmptyPartError
from streampca.io.readers.catalog import Listed
from streampca.io.readers.frames import arrow_columns
from streampca.io.readers.frames.arrow_columns import ArrowTable
from streampca.io.readers.frames.typed import Taken
from streampca.io.readers.matrix import Matrix, Reading, Rows
from streampca.io.readers.parquet import pages
from streampca.io.readers.parquet.row_groups import BUFFER_BYTES, RowGroupSource, footer, opened
from streampca.io.readers.tables import arrow
from streampca.io.readers.tables.arrow import pa
from streampca.io.sources.source import Source, reading, stamp_in
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Place, Watched

_USUAL_PAGES_BYTES = 5 << 20  # for a page and a dictionary of about a megabyte each
_LABELS_A_BATCH = 512  # whose length the footer does not tell if they repeat
# A row group is cut into bands only where a file has too few to share out. Each band decodes a part
# of a page in vain.
_FEW_GROUPS, _LEAST_BAND_PAGES, _MOST_BANDS = 8, 4, 64


def list_arrays(place: Place) -> list[Listed]:
    return _ParquetTable(place).listing("Parquet")


def open_matrix(place: Place, reading: Reading) -> Matrix:
    table = _ParquetTable(place)
    if place.below and not table.rows:
        raise EmptyPartError(f"{place} has no rows. Give a file that has some.")
    return table.matrix(reading)


class _ParquetTable(ArrowTable):
    """This is a Parquet file as its footer describes it."""

    def __init__(self, place: Place) -> None:
        self._file = Watched.of(place)
        with opened(self._file) as file:
            super().__init__(str(place), file.schema_arrow, file.metadata.num_rows)

    def vector_length(self, place: int) -> int:
        return arrow_columns.first_length(self.schema.field(place).type, self._column(place, 16))

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        labels = [*self.range_labels(self.rows or 0), *map(self._labels, label_places)]
        return Rows(self._sources(taken), labels)

    def _sources(self, taken: Taken) -> list[Source]:
        """Return a source for each row group, or one empty source if there are none."""
        stamp = {
            key.decode(): value.decode()
            for key, value in (self.schema.metadata or {}).items()
            if key.startswith((b"streampca", b"model_id", b"input_id"))
        }
        empty = RowGroupSource(
            name=self.name_of(taken),
            shape=(0, taken.width),
            dtype=self.dtype(taken),
            address=self._file.place.address,
            dataset=self.dataset(taken),
            watched=(self._file,),
            stamp=stamp_in(stamp),
            file=self._file,
            group=0,
            names=tuple(self.fields[place].name for place in taken.places),
            taken=taken,
            page_bytes=0,
        )
        sources: list[Source] = []
        leaves, offset = self._leaves(taken), 0
        for index, size in enumerate(self._page_bytes(leaves)):
            shape = footer(self._file).row_group(index).num_rows, taken.width
            source = replace(empty, shape=shape, row_offset=offset, group=index, page_bytes=size)
            band = self._band(index, leaves, taken)
            sources.append(replace(source, band=band, leaves=leaves) if band else source)
            offset += shape[0]
        return sources or [empty]

    def _leaves(self, taken: Taken) -> tuple[int, ...]:
        """Return the footer's numbers for the columns, or for the parts of a column of vectors."""
        stored = footer(self._file)
        paths = {stored.schema.column(leaf).path: leaf for leaf in range(stored.num_columns)}
        names = [self.fields[place].name for place in taken.places]
        if taken.is_vectors:
            return tuple(leaf for path, leaf in paths.items() if path.startswith(f"{names[0]}."))
        return tuple(paths[name] for name in names if name in paths)

    def _band(self, index: int, leaves: Sequence[int], taken: Taken) -> int | None:
        """Return the rows that one worker takes of a row group, or None if it takes them all.

        Finding the pages takes a read for each, which is too slow in a bucket.
        """
        stored, place = footer(self._file), self._file.place
        group, least = stored.row_group(index), SIZES.least_parquet_band_values // taken.width
        is_worthwhile = stored.num_row_groups < _FEW_GROUPS and group.num_rows >= 2 * least
        if not (
            is_worthwhile and isinstance(place, LocalPlace) and len(leaves) == len(taken.places)
        ):
            return None
        largest = max(map(group.column, leaves), key=lambda chunk: chunk.total_compressed_size)
        with place.open() as file:
            width = taken.width if taken.is_vectors else 1
            found = pages.pages_of(file, largest, group.num_rows, width)
        if not found:
            return None
        page = int(np.diff(found.first_rows, append=group.num_rows).max())
        band = page * max(_LEAST_BAND_PAGES, -(-max(least, group.num_rows // _MOST_BANDS) // page))
        return band if group.num_rows >= 2 * band else None

    def _page_bytes(self, leaves: Sequence[int]) -> list[int]:
        """Return for each row group the memory that decoding these columns' pages takes.

        That is at most twice a column chunk's uncompressed size plus its compressed size. Where a
        column's largest chunk is large, its pages are measured, and stand for the others'.
        """
        stored = footer(self._file)
        groups = list(map(stored.row_group, range(stored.num_row_groups)))
        totals = np.zeros(len(groups), np.int64)
        with self._file.place.open() as file:
            for leaf in leaves if groups else ():
                chunks = [group.column(leaf) for group in groups]
                sizes = np.array(
                    [2 * c.total_uncompressed_size + c.total_compressed_size for c in chunks]
                )
                most = _USUAL_PAGES_BYTES
                if sizes.max() > most:
                    most = max(most, pages.decoding_bytes(file, chunks[sizes.argmax()]))
                totals += np.minimum(sizes, most) + np.minimum(sizes, BUFFER_BYTES)
        return list(map(int, totals))

    def _column(self, place: int, batch_rows: int) -> Iterator[Any]:
        name = self.fields[place].name
        with reading(self.name), opened(self._file) as file:
            for batch in file.iter_batches(batch_rows, columns=[name], use_threads=False):
                yield batch.column(name)

    def _labels(self, place: int) -> Labels:
        kind = self.schema.field(place).type
        batch_rows = LABELS_AT_ONCE if pa.types.is_primitive(kind) else _LABELS_A_BATCH
        labels = arrow.labels(
            self.label_name(place),
            kind,
            self.rows or 0,
            lambda: self._column(place, batch_rows),
            self.name,
            self.fields[place].holds == "categories",
        )
        sizes = self._page_bytes(self._leaves(Taken((place,), 1)))
        return replace(labels, library_bytes=max(sizes, default=0))
