"""The reader of Parquet: a table described from its footer, with a source for each row group."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels, as_number
from streampca.errors import EmptyPartError
from streampca.io import arrow
from streampca.io.arrow import BYTES_A_BATCH_VALUE, ArrowTable, batch_rows, pa, pq
from streampca.io.labelled import LabelledArray, Listed, Request, Rows, Taken
from streampca.io.readers.parquet_logged import Added, logged_schema, without_deleted
from streampca.io.readers.parquet_pages import PageIndex, SplicedFile, decoding_bytes, pages_of
from streampca.io.sources.source import Read, Rectangle, Source, reading, stamp_in
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Place, Watched
from streampca.stored import fingerprint

_USUAL_PAGES_BYTES = 5 << 20  # for a page and a dictionary of about a megabyte each
_LABELS_A_BATCH = 512  # whose length the footer does not tell if they repeat
# A row group is cut into bands only where a file has too few to share out. Each band decodes a part
# of a page in vain.
_FEW_GROUPS, _LEAST_BAND_PAGES, _MOST_BANDS = 8, 4, 64


def list_arrays(place: Place) -> list[Listed]:
    return _ParquetTable(place).listing("Parquet")


def read(place: Place, request: Request) -> LabelledArray:
    table = _ParquetTable(place)
    if place.below and not table.rows:
        raise EmptyPartError(f"{place} has no rows. Give a file that has some.")
    return table.as_array()


class _ParquetTable(ArrowTable):
    """A Parquet file as its footer describes it."""

    def __init__(self, place: Place) -> None:
        self._file = Watched.of(replace(place, logged=None, notes=()))  # which goes to workers
        self._lengths: dict[int, int] = {}  # of vectors, since each costs a read
        self._deleted = place.logged.deleted if place.logged else None
        with opened(self._file) as file:
            schema, self._stored_rows = file.schema_arrow, file.metadata.num_rows
        self._origins: Sequence[str | Added] = schema.names  # of each column, in the file
        if place.logged:
            schema, self._origins = logged_schema(place, schema)
        deleted = self._deleted() if self._deleted else ()
        if deleted and deleted.max() >= self._stored_rows:
            raise ValueError("its table's log deletes rows that it does not have")
        super().__init__(str(place), schema, self._stored_rows - len(deleted))

    def is_key(self, place: int, keys: Mapping[str, str]) -> bool:
        """Tell whether the footer shows that a column of numbers only repeats one of `keys`."""
        if (text := keys.get(self.fields[place].name)) is None:
            return False
        stored, leaves = footer(self._file), self._leaves(Taken((place,), 1))
        groups = filter(
            lambda group: group.num_rows, map(stored.row_group, range(stored.num_row_groups))
        )
        found = [group.column(leaf).statistics for group in groups for leaf in leaves]
        if not all(each and each.has_min_max and each.null_count == 0 for each in found):
            return False
        bounds = {as_number(str(bound)) for each in found for bound in (each.min, each.max)}
        return bounds == {as_number(text)}

    def vector_length(self, place: int) -> int:
        rows = LABELS_AT_ONCE if isinstance(self._origins[place], Added) else 16
        if place not in self._lengths:
            kind = self.schema.field(place).type
            self._lengths[place] = arrow.first_length(kind, self._column(place, rows))
        return self._lengths[place]

    def first_cells(self, places: Sequence[int]) -> list[Any]:
        return [next(self._column(at, 256), pa.nulls(0)) for at in places]

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        labels = [*self.range_labels(self.rows or 0), *map(self._labels, label_places)]
        rows = Rows(self._sources(taken), labels)
        return without_deleted(rows, self._deleted(), scratch) if self._deleted else rows

    def _sources(self, taken: Taken) -> list[Source]:
        """Return a source for each row group, or one empty source if there are none."""
        stamp = {
            key.decode(): value.decode()
            for key, value in (self.schema.metadata or {}).items()
            if key.startswith((b"streampca", b"model_id", b"input_id"))
        }
        origins = tuple(self._origins[place] for place in taken.places)
        is_as_stored = origins == tuple(self.fields[place].name for place in taken.places)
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
            # The same file gives other values once a log has moved a name to another column.
            cut="" if is_as_stored else fingerprint(map(str, origins)),
            names=origins,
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
        names = [own for at in taken.places if isinstance(own := self._origins[at], str)]
        if taken.is_vectors and names:
            return tuple(
                leaf for path, leaf in paths.items() if f"{path}.".startswith(f"{names[0]}.")
            )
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
        if taken.is_vectors and not stored.schema.column(leaves[0]).max_repetition_level:
            return None  # since they are spelt as text, and its pages do not count their values
        largest = max(map(group.column, leaves), key=lambda chunk: chunk.total_compressed_size)
        with place.open() as file:
            width = taken.width if taken.is_vectors else 1
            found = pages_of(file, largest, group.num_rows, width)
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
                    most = max(most, decoding_bytes(file, chunks[sizes.argmax()]))
                totals += np.minimum(sizes, most) + np.minimum(sizes, BUFFER_BYTES)
        return list(map(int, totals))

    def _column(self, place: int, batch_rows: int) -> Iterator[Any]:
        if isinstance(name := self._origins[place], Added):
            yield from map(name.column, _lengths(self._stored_rows, batch_rows))
            return
        with reading(self.name), opened(self._file) as file:
            for batch in file.iter_batches(batch_rows, columns=[name], use_threads=False):
                yield batch.column(name)

    def _labels(self, place: int) -> Labels:
        kind = self.schema.field(place).type
        batch_rows = LABELS_AT_ONCE if pa.types.is_primitive(kind) else _LABELS_A_BATCH
        labels = arrow.labels(
            self.label_name(place),
            kind,
            self._stored_rows,
            lambda: self._column(place, batch_rows),
            self.name,
            self.fields[place].holds == "categories",
        )
        sizes = self._page_bytes(self._leaves(Taken((place,), 1)))
        return replace(labels, library_bytes=max(sizes, default=0))


BUFFER_BYTES = 1 << 16  # for each column. Without one, Arrow reads a whole column chunk at once.


@dataclass(frozen=True, kw_only=True, eq=False)
class RowGroupSource(Source):
    """One row group, read a little at a time.

    A column decodes only from the start of a page, so a band is many pages long, or the whole.
    """

    file: Watched
    group: int
    names: tuple[str | Added, ...]  # of the columns that are `taken`, in the file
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
        stored = [name for name in self.names if isinstance(name, str)]
        for at, name in enumerate(stored):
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
            for rows, *parts in zip(_lengths(self.shape[0] - row, step), *readers, strict=True):
                found = {name: part.column(name) for part in parts for name in part.column_names}
                columns = [found[n] if isinstance(n, str) else n.column(rows) for n in self.names]
                first = self.row_offset + row
                yield arrow.matrix_of(columns, self.taken, self.dtype, self.name, first)
                row += rows


def _lengths(rows: int, step: int) -> Iterator[int]:
    """Yield the length of each batch that some rows are cut into."""
    return (min(step, rows - start) for start in range(0, rows, step))


@lru_cache(4)  # each row group is a source of its own, and the footer describes them all
def footer(file: Watched) -> Any:
    with file.place.open() as raw:
        return pq.read_metadata(raw)


@contextmanager
def opened(file: Watched, skips: Sequence[tuple[int, int, int]] = ()) -> Iterator[Any]:
    """Open a file for Arrow, without the pages in `skips`, as for `SplicedFile`."""
    place, is_plain = file.place, not skips
    with (
        pa.OSFile(bytes(place.path)) if is_plain and isinstance(place, LocalPlace) else place.open()
    ) as raw:
        yield pq.ParquetFile(
            raw if is_plain else SplicedFile(raw, skips),
            metadata=footer(file),
            buffer_size=BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's year 9999 overflows
            page_checksum_verification=True,
        )


@lru_cache(2)
def _pages(
    file: Watched, group: int, leaves: tuple[int, ...], taken: Taken
) -> list[PageIndex | None]:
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
