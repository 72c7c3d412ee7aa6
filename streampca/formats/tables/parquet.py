"""This module reads Parquet: a table's number columns, or one column of equally long lists."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, carve
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.errors import InputError
from streampca.formats import catalog
from streampca.formats.catalog import Listed
from streampca.formats.matrix import ROW_LABELS, Matrix, Reading, Rows
from streampca.formats.tables import arrow, parquet_pages
from streampca.formats.tables.arrow import pa, pq
from streampca.formats.tables.table import (
    NUMBERS,
    Field,
    check_table_options,
    labelling,
    table_matrix,
)
from streampca.sources.source import Read, Rectangle, Source, reading, stamp_in
from streampca.sources.views.selected import selected
from streampca.storage.places import LocalPlace, Place, Watched
from streampca.storage.scratch import Scratch

_LISTS = "lists of numbers"
_BUFFER_BYTES = 1 << 16  # for each column. Without one, Arrow reads a whole column chunk at once.
_VALUES_A_BATCH = 1 << 19
_BYTES_A_BATCH_VALUE = 48  # with its levels, and what Arrow's growing buffers leave behind
_USUAL_PAGES_BYTES = 5 << 20  # for a page and a dictionary of about a megabyte each
_LABELS_A_BATCH = 512  # whose length the footer does not tell if they repeat


@dataclass(frozen=True, kw_only=True, eq=False)
class RowGroupSource(Source):
    """This source reads one row group.

    A row group decodes only from its start, so it is one band, which is read a little at a time.
    """

    file: Watched
    group: int
    names: tuple[str, ...]  # of the columns, or of the one column of lists
    is_list: bool
    page_bytes: int

    import_bytes = 60_000_000

    def band_rows(self, tile_rows: int) -> int:
        return max(self.shape[0], 1)

    def read_rows(self, tile_rows: int) -> int:
        return tile_rows

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        """Count the decoded pages, one batch of values, and 16 kB for each column's reader."""
        batch = min(self._batch_rows, self.shape[0]) * self.shape[1]
        return self.page_bytes + _BYTES_A_BATCH_VALUE * batch + 16_000 * len(self.names)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        batches: Iterator[Any] = iter(())
        first, values = self.shape[0], np.empty((0, self.shape[1]), self.dtype)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            nonlocal batches, first, values
            order = "C" if self.is_list else "F"
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype, order)  # type: ignore[arg-type]
            with reading(self.name):
                if rows.start < first:
                    file = exits.enter_context(_opened(self.file))
                    batches = file.iter_batches(
                        self._batch_rows, [self.group], list(self.names), use_threads=False
                    )
                    first, values = 0, values[:0]
                row = rows.start
                while row < rows.stop:
                    while row >= first + len(values):
                        first += len(values)
                        values = self._values(next(batches), first)
                    part = values[row - first : rows.stop - first]
                    block[row - rows.start : row - rows.start + len(part)] = part
                    row += len(part)
            return block[:, columns]

        with ExitStack() as exits:
            yield read

    @property
    def _batch_rows(self) -> int:
        least = 1 if self.is_list else 256  # each column of each batch takes a call
        return max(_VALUES_A_BATCH // self.shape[1], least)

    def _values(self, batch: Any, first_row: int) -> Array:
        """Return a batch as a matrix, in which a null list is a row of NaN."""
        if not self.is_list:
            values = np.empty((len(batch), self.shape[1]), self.dtype, "F")
            for place, name in enumerate(self.names):
                values[:, place] = arrow.numbers(batch.column(name))
            return values
        lists, width = batch.column(0), self.shape[1]
        lengths = lists.value_lengths().fill_null(width).to_numpy()
        if (lengths != width).any():
            row = int((lengths != width).argmax())
            raise InputError(
                f"{self.name}: the list in row {self.row_offset + first_row + row} (counting from "
                f"0) has {wording.count(int(lengths[row]), 'value')}, and the first has {width:,}. "
                "Give lists of one length."
            )
        present = arrow.numbers(lists.flatten()).reshape(-1, width)
        if not lists.null_count:
            return present
        values = np.full((len(lists), width), np.nan, self.dtype)
        values[arrow.as_numpy(lists.is_valid())] = present
        return values


def list_arrays(place: Place) -> list[Listed]:
    table = _ParquetTable(place)
    listed = [Listed.of_table("/", table.rows, table.fields, "Parquet")]
    for name in table.lists:
        dtype = arrow.number_type([table.schema.field(name).type.value_type])
        listed.append(Listed.of(name, (table.rows, table.list_length(name)), dtype))
    return listed


def open_matrix(place: Place, reading: Reading) -> Matrix:
    table = _ParquetTable(place)
    column = table.chosen_list(reading)
    matrix = table.matrix(reading) if column is None else table.list_matrix(column, reading)
    return replace(matrix, takes_dataset=bool(table.lists))


@lru_cache(4)  # each row group is a source of its own, and the footer describes them all
def _footer(file: Watched) -> Any:
    with file.place.open() as raw:
        return pq.read_metadata(raw)


@contextmanager
def _opened(file: Watched) -> Iterator[Any]:
    place = file.place
    with pa.OSFile(bytes(place.path)) if isinstance(place, LocalPlace) else place.open() as raw:
        yield pq.ParquetFile(
            raw,
            metadata=_footer(file),
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )


class _ParquetTable:
    """This is a Parquet file as its footer describes it."""

    def __init__(self, place: Place) -> None:
        self._file = Watched.of(place)
        self.name, self.rows = str(place), _footer(self._file).num_rows
        with _opened(self._file) as file:
            self.schema = file.schema_arrow
        pandas = self.schema.pandas_metadata or {}
        index = pandas.get("index_columns", [])
        by_pandas = {each.get("field_name"): each for each in pandas.get("columns", [])}
        self.fields = [
            Field(each.name, _column_holds(each, by_pandas.get(each.name, {}), index))
            for each in self.schema
        ]
        self._ranges = [each for each in index if isinstance(each, dict)]
        self.lists = [each.name for each in self.fields if each.holds == _LISTS]

    def chosen_list(self, reading: Reading) -> str | None:
        """Return the column of lists to read, or None to read the number columns."""
        options, lists = reading.options, self.lists
        asked = options.columns if options.columns and len(options.columns) == 1 else ()
        for name in (options.dataset, *asked, reading.preferred):
            if name == "/" or (isinstance(name, str) and name.lstrip("/") in lists):
                return name.lstrip("/") or None
        if options.dataset and lists:
            raise catalog.not_found(options.dataset, list_arrays(self._file.place), self.name)
        aside = {options.id_column, *reading.named, *(options.exclude or ())}
        numbers = [each.name for each in self.fields if each.holds == NUMBERS]
        numbers = [name for name in numbers if name not in aside]
        if not lists or set(options.columns or ()) & set(numbers):
            return None
        if len(lists) == 1 and (not numbers or self.list_length(lists[0]) > 4 * len(numbers)):
            return lists[0]
        raise InputError(
            f"{self.name} holds more than one thing that could be the data. Name a column of lists "
            f"with --dataset ({wording.some(lists)}), or give --dataset / for the number columns."
        )

    def list_length(self, name: str) -> int:
        """Return the length of the first list in a column, or 0 if all are null."""
        kind = self.schema.field(name).type
        if pa.types.is_fixed_size_list(kind):
            return int(kind.list_size)
        with _opened(self._file) as file:
            for batch in file.iter_batches(16, columns=[name], use_threads=False):
                if len(lists := batch.column(0).drop_null()):
                    return len(lists[0])
        return 0

    def matrix(self, reading: Reading) -> Matrix:
        names = self.schema.names

        def read(places: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
            chosen = tuple(names[place] for place in places)
            labels = [*self._range_labels(), *(self._labels(names[at]) for at in label_places)]
            return Rows(self._sources(chosen, len(chosen), False), labels)

        if len(set(names)) < len(names):
            raise InputError(f"{self.name} has several columns of one name. Rename all but one.")
        return table_matrix(self.name, self.fields, self.rows, read, reading)

    def list_matrix(self, column: str, reading: Reading) -> Matrix:
        name, width = f"{column} in {self.name}", self.list_length(column)
        check_table_options(name, reading)
        if not width:
            raise InputError(f"{name} has no values. Give a file that has some.")
        named, per_row = labelling(self.schema.names, self.name, reading)
        labels = [
            f.name for at, f in enumerate(self.fields) if f.holds == ROW_LABELS or at in named
        ]
        compared = [each.label for each in per_row.get("where", ()) if not each.is_supplied]
        known = column, *labels, *reading.aside
        unread = [repr(each) for each in self.schema.names if each not in known]
        note = (
            f"{wording.count(len(unread), 'column')} beside the lists in {column!r} "
            f"{'is' if len(unread) == 1 else 'are'} left out: {wording.some(unread)}. --carry "
            "takes them to the scores."
        )

        def read(places: Array, scratch: Scratch) -> Rows:
            sources = [selected(source, places) for source in self._sources((column,), width, True)]
            return Rows(
                sources,
                [*self._range_labels(), *map(self._labels, dict.fromkeys([*labels, *compared]))],
            )

        return Matrix(
            name=name,
            rows=self.rows,
            columns=Columns(width),
            layout=f"rows are the table's rows; columns are the {width:,} values of {column!r}",
            read=read,
            per_row=per_row,
            own_labels=[each.name for each in self.fields if each.holds == ROW_LABELS],
            known_labels=[name for name in self.schema.names if name != column],
            alias=column,
            notes=(note,) if unread else (),
        )

    def _sources(self, names: tuple[str, ...], width: int, is_list: bool) -> list[Source]:
        """Return a source for each row group, or one empty source if there are none."""
        footer, place = _footer(self._file), self._file.place
        types = [self.schema.field(name).type for name in names]
        types = [types[0].value_type] if is_list else types
        stamp = {
            key.decode(): value.decode()
            for key, value in (self.schema.metadata or {}).items()
            if key.startswith((b"streampca", b"model_id", b"input_id"))
        }
        empty = RowGroupSource(
            name=f"{names[0]} in {place}" if is_list else str(place),
            shape=(0, width),
            dtype=arrow.number_type(types),
            address=place.address,
            dataset=f"/{names[0]}" if is_list else "/" if self.lists else None,
            watched=(self._file,),
            stamp=stamp_in(stamp),
            file=self._file,
            group=0,
            names=names,
            is_list=is_list,
            page_bytes=0,
        )
        sources: list[Source] = []
        offset = 0
        for index, pages in enumerate(self._page_bytes(names, is_list)):
            group = footer.row_group(index)
            shape = group.num_rows, width
            sources.append(
                replace(empty, shape=shape, row_offset=offset, group=index, page_bytes=pages)
            )
            offset += group.num_rows
        return sources or [empty]

    def _page_bytes(self, names: Sequence[str], is_list: bool = False) -> list[int]:
        """Return for each row group the memory that decoding these columns' pages takes.

        That is at most twice a column chunk's uncompressed size plus its compressed size. Where a
        column's largest chunk is large, its pages are measured, and stand for the others'.
        """
        footer, wanted = _footer(self._file), set(names)
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        totals = np.zeros(len(groups), np.int64)
        with self._file.place.open() as file:
            for leaf in range(footer.num_columns if groups else 0):
                path = footer.schema.column(leaf).path
                if not (path.startswith(f"{names[0]}.") if is_list else path in wanted):
                    continue
                chunks = [group.column(leaf) for group in groups]
                sizes = np.array(
                    [2 * c.total_uncompressed_size + c.total_compressed_size for c in chunks]
                )
                most = _USUAL_PAGES_BYTES
                if sizes.max() > most:
                    most = max(most, parquet_pages.decoding_bytes(file, chunks[sizes.argmax()]))
                totals += np.minimum(sizes, most) + np.minimum(sizes, _BUFFER_BYTES)
        return list(map(int, totals))

    def _range_labels(self) -> Iterator[Labels]:
        """Yield any index that is a range, which pandas stores only in its metadata."""
        for each in self._ranges:
            numbers = range(each["start"], each["stop"], each["step"])
            if len(numbers) == self.rows and (each["name"] or numbers != range(self.rows)):
                yield Labels.of_range(str(each["name"] or "index"), numbers)

    def _labels(self, name: str) -> Labels:
        file, kind = self._file, self.schema.field(name).type
        batch_rows = LABELS_AT_ONCE if pa.types.is_primitive(kind) else _LABELS_A_BATCH

        def columns() -> Iterator[Any]:
            with reading(file.place), _opened(file) as opened:
                for batch in opened.iter_batches(batch_rows, columns=[name], use_threads=False):
                    yield batch.column(name)

        label = "index" if name == "__index_level_0__" else name
        labels = arrow.labels(label, kind, self.rows, columns, self.name)
        pages = max(self._page_bytes([name]), default=0)
        holds = self.fields[self.schema.get_field_index(name)].holds
        return replace(labels, library_bytes=pages, are_categories=holds == "categories")


def _column_holds(column: Any, by_pandas: Mapping[str, Any], index: Sequence[Any]) -> str:
    """Say what a column holds, given what pandas noted of it. Parquet has fewer types."""
    if column.name in index or re.fullmatch(
        r"__index_level_\d+__|__null_dask_index__", column.name
    ):
        return ROW_LABELS
    if by_pandas.get("pandas_type") == "categorical":
        return "categories"
    extension = (column.metadata or {}).get(b"ARROW:extension:name")
    if str(by_pandas.get("numpy_type")).startswith("period") or extension == b"pandas.period":
        return "times"
    return _holds(column.type)


def _holds(kind: Any) -> str:
    """Say what a column of this Arrow type holds, in the words of `Field.holds`."""
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _LISTS if _holds(kind.value_type) == NUMBERS else "other values"
    if types.is_dictionary(kind):
        return "categories"
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "text"
    numbers = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    if any(is_one(kind) for is_one in numbers):
        return NUMBERS
    return "times" if types.is_temporal(kind) else "other values"
