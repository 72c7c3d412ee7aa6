"""The reader of Parquet: a table described from its footer, with a source for each row group."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import repeat
from typing import IO, Any

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels, as_number
from streampca.errors import EmptyPartError
from streampca.io import arrow
from streampca.io.arrow import BYTES_A_BATCH_VALUE, ArrowTable, batch_rows, pa
from streampca.io.labelled import LabelledArray, Listed, Request, Rows, Taken
from streampca.io.readers.parquet_footer import Extents, footer, opened, streams_of
from streampca.io.readers.parquet_logged import Added, logged_schema, without_deleted
from streampca.io.readers.parquet_pages import PageIndex, pages_of
from streampca.io.sources.source import Read, Rectangle, Source, reading, stamp_in
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.fetching import AHEAD_BYTES, REQUEST_BYTES, Span, lanes_holding, with_copies
from streampca.storage.places import LocalPlace, Place, Watched, read_range
from streampca.stored import fingerprint

_TELLING_ROWS = 1000  # so many lists of unequal lengths hardly have a whole mean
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
    return table.as_array(close=table.let_go)


class _ParquetTable(ArrowTable):
    """A Parquet file as its footer describes it."""

    def __init__(self, place: Place) -> None:
        self._file = Watched.of(replace(place, logged=None, notes=()))  # which goes to workers
        self._lengths: dict[int, int] = {}  # of vectors, since each costs a read
        self._deleted = place.logged.deleted if place.logged else None
        with opened(self._file) as file:
            schema, self._held_footer = file.schema_arrow, file.metadata
        self._extents = Extents.of(self._file, self._footer)
        self._stored_rows = self._footer.num_rows
        self._origins: Sequence[str | Added] = schema.names  # of each column, in the file
        if place.logged:
            schema, self._origins = logged_schema(place, schema)
        deleted = self._deleted() if self._deleted else ()
        if deleted and deleted.max() >= self._stored_rows:
            raise ValueError("its table's log deletes rows that it does not have")
        super().__init__(str(place), schema, self._stored_rows - len(deleted))

    @property
    def _footer(self) -> Any:
        return self._held_footer or footer(self._file)

    def let_go(self) -> None:
        """Drop the footer, which is large, once the table has been described."""
        self._held_footer = None

    def is_key(self, place: int, keys: Mapping[str, str]) -> bool:
        """Tell whether the footer shows that a column of numbers only repeats one of `keys`."""
        if (text := keys.get(self.fields[place].name)) is None:
            return False
        stored = self._footer
        paths = (stored.schema.column(leaf).path for leaf in range(stored.num_columns))
        leaves = [leaf for leaf, path in enumerate(paths) if path == self._origins[place]]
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
            columns = self._column(place, rows, ahead=False)
            self._lengths[place] = self._evident_length(place) or arrow.first_length(kind, columns)
        return self._lengths[place]

    def _evident_length(self, place: int) -> int:
        """Return the length of a column's lists if the footer's counts leave no doubt, or 0."""
        leaves, groups = self._leaves(Taken((place,), 1, True)), self._extents.groups
        if len(leaves) != 1 or not groups or groups[0].rows < _TELLING_ROWS:
            return 0
        chunk = self._footer.row_group(0).column(leaves[0])
        length, left = divmod(chunk.num_values, groups[0].rows)
        is_full = chunk.is_stats_set and chunk.statistics.null_count == 0
        return int(length) if is_full and length > 1 and not left else 0

    def first_cells(self, places: Sequence[int]) -> list[Any]:
        return [next(self._column(at, 256, ahead=False), pa.nulls(0)) for at in places]

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        labels = [*self.range_labels(self.rows or 0), *map(self._labels, label_places)]
        rows = Rows(self._sources(taken), labels)
        return without_deleted(rows, self._deleted(), scratch) if self._deleted else rows

    def _sources(self, taken: Taken) -> list[Source]:
        """Return a source for each row group, or one empty source if there are none."""
        stamp = {
            key.decode(): value.decode()
            for key, value in self.metadata.items()
            if key.startswith((b"streampca", b"model_id", b"input_id"))
        }
        origins = tuple(self._origins[place] for place in taken.places)
        is_as_stored = origins == tuple(self.fields[place].name for place in taken.places)
        file, extents, leaves = self._file, self._extents, self._leaves(taken)
        make = partial(
            RowGroupSource,
            name=self.name_of(taken),
            dtype=self.dtype(taken),
            address=file.place.address,
            dataset=self.dataset(taken),
            watched=(file,),
            stamp=stamp_in(stamp),
            file=file,
            # The same file gives other values once a log has moved a name to another column.
            cut="" if is_as_stored else fingerprint(map(str, origins)),
            names=origins,
            leaves=leaves,
            taken=taken,
            page_bytes=extents.decoding_bytes(leaves),
        )
        sources: list[Source] = []
        offset, is_remote = 0, file.place.most_requests > 1
        wanted = sum(extents.stored_bytes(leaves)) if is_remote else 0
        fetched = extents.fetched_bytes(leaves) if is_remote else 0
        for index, (rows, (start, stop)) in enumerate(extents.groups):
            own: dict[str, Any] = {"most_fetched": min(fetched, stop - start)}
            is_short = stop - start <= min(max(2 * wanted, REQUEST_BYTES), AHEAD_BYTES)
            if not extents.paths or (is_remote and is_short):
                spans = ((start, stop), extents.tail)[: 1 if index else 2]
                own = {"spans": spans, "most_fetched": min(sum(b - a for a, b in spans), file.size)}
            own["band"] = self._band(index, leaves, taken)
            sources.append(make(shape=(rows, taken.width), row_offset=offset, group=index, **own))
            offset += rows
        return sources or [make(shape=(0, taken.width), group=0)]

    def _leaves(self, taken: Taken) -> tuple[int, ...]:
        if not self._extents.paths:
            return ()
        names = [own for at in taken.places if isinstance(own := self._origins[at], str)]
        return self._extents.leaves_of(names, taken.is_vectors)

    def _band(self, index: int, leaves: Sequence[int], taken: Taken) -> int | None:
        """Return the rows that one worker takes of a row group, or None if it takes them all.

        Finding the pages takes a read for each, which is too slow in a bucket.
        """
        groups, place = self._extents.groups, self._file.place
        least = SIZES.least_parquet_band_values // (taken.width or 1)
        is_worthwhile = len(groups) < _FEW_GROUPS and groups[index].rows >= 2 * least
        if not (
            is_worthwhile and isinstance(place, LocalPlace) and len(leaves) == len(taken.places)
        ):
            return None
        group = (stored := self._footer).row_group(index)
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

    def _column(self, place: int, batch_rows: int, ahead: bool = True) -> Iterator[Any]:
        """Yield one column in batches. Fetching `ahead` pays if all of them are taken."""
        if isinstance(name := self._origins[place], Added):
            yield from map(name.column, _lengths(self._stored_rows, batch_rows))
            return
        extents, is_remote = self._extents, self._file.place.most_requests > 1
        with reading(self.name), ExitStack() as exits:
            if extents.paths or not (is_remote and ahead):
                stored, leaves = self._footer, self._leaves(Taken((place,), 1)) if ahead else ()
                streams = streams_of(stored, range(len(extents.groups)), leaves)
                file = exits.enter_context(opened(self._file, stored, streams))
            else:  # one request brings the footer and the column
                whole = pa.BufferReader(self._file.place.read_range(0, self._file.size))
                file = exits.enter_context(opened(self._file, raw=whole))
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
        leaves, is_remote = self._leaves(Taken((place,), 1)), self._file.place.most_requests > 1
        fetched = with_copies(min(AHEAD_BYTES, self._file.size)) if is_remote else 0
        return replace(labels, library_bytes=self._extents.decoding_bytes(leaves) + fetched)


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
    leaves: tuple[int, ...]  # the columns' numbers in the footer, unless the file is small
    band: int | None = None
    spans: tuple[Span, ...] = ()  # to fetch whole, without waiting for the footer to tell more
    most_fetched: int = 0

    import_bytes, is_costly = 60_000_000, True

    @property
    def fetched_bytes(self) -> int:
        return self.most_fetched

    def band_rows(self, tile_rows: int) -> int:
        return self.band or max(self.shape[0], 1)

    def read_rows(self, tile_rows: int) -> int:
        return tile_rows

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        """Count what is fetched, the pages, a batch of values, and 16 kB for each column."""
        batch = min(batch_rows(self.taken), self.shape[0]) * self.shape[1]
        fetched = with_copies(self.most_fetched) if self.is_remote else self.most_fetched
        pages = fetched + self.page_bytes
        return pages + BYTES_A_BATCH_VALUE * batch + 16_000 * len(self.names)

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
                    blocks = exits.enter_context(closing(self._blocks(first, raw)))
                row = rows.start
                while row < rows.stop:
                    while row >= first + len(values):
                        first, values = first + len(values), next(blocks)
                    part = values[row - first : rows.stop - first]
                    block[row - rows.start : row - rows.start + len(part)] = part
                    row += len(part)
            return block[:, columns]

        with ExitStack() as files, ExitStack() as exits:
            with reading(self.name):
                lanes = lanes_holding(self.spans)
                raw = files.enter_context(self.file.place.open_for(lanes)) if lanes else None
            yield read

    def _blocks(self, row: int, raw: IO[bytes] | None) -> Generator[Array, None, None]:
        """Yield the values from `row` on. Columns whose pages start alike share a reader."""
        alike, step = defaultdict(list), batch_rows(self.taken)
        stored = [name for name in self.names if isinstance(name, str)]
        found = _pages(self.file, self.group, self.leaves, self.taken) if row else repeat(None)
        for name, pages in zip(stored, found, strict=False):
            alike[pages.start_for(row) if pages else 0].append((name, pages))
        if raw and self.spans[0] == (0, self.file.size):  # so that Arrow need not call Python
            raw, described = pa.BufferReader(read_range(raw, 0, self.file.size)), None
        else:
            described = footer(self.file, raw)
        with ExitStack() as exits:
            readers = []
            for start, columns in alike.items():
                skips = [pages.skipping_to(start) for _, pages in columns if pages and start]
                streams = streams_of(described, [self.group], self.leaves)
                file = exits.enter_context(opened(self.file, described, streams, raw, skips))
                names = [name for name, _ in columns]
                batches = file.iter_batches(step, [self.group], names, use_threads=False)
                readers.append(_in_step(batches, row - start, step))
            for rows, *parts in zip(_lengths(self.shape[0] - row, step), *readers, strict=True):
                first, row = self.row_offset + row, row + rows
                yield arrow.matrix_of(
                    self._joined(parts, rows), self.taken, self.dtype, self.name, first
                )

    def _joined(self, parts: Sequence[Any], rows: int) -> Any:
        """Return one batch of all the columns, given those that several readers have read."""
        if len(parts) == 1 and tuple(parts[0].schema.names) == self.names:
            return parts[0]
        found = {name: part.column(name) for part in parts for name in part.column_names}
        return [found[n] if isinstance(n, str) else n.column(rows) for n in self.names]


def _lengths(rows: int, step: int) -> Iterator[int]:
    """Yield the length of each batch that some rows are cut into."""
    return (min(step, rows - start) for start in range(0, rows, step))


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
        if not waiting and len(own) == step:
            yield own
            continue
        table = pa.Table.from_batches([own])
        waiting = pa.concat_tables([waiting, table]) if waiting else table
        if len(waiting) >= step:
            yield waiting.slice(0, step)
            waiting = waiting.slice(step)
    if waiting:
        yield waiting
