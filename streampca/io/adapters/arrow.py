"""The adapter for pyarrow, Polars, DuckDB and any other frame that gives Arrow's record batches."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
from natsort import natsort_key

from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io import arrow
from streampca.io.arrow import BYTES_A_BATCH_VALUE, IS_LABEL, ArrowTable, LabelSpill, batch_rows, pa
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import LabelledArray, Request, Rows, Taken
from streampca.io.objects import TRIAL_ROWS, Results, Score, is_instance, label_values
from streampca.io.sources.memory import HeldSource
from streampca.io.sources.source import Read, Rectangle, computing
from streampca.io.sources.stack import BlockStream, Uncounted
from streampca.io.writers.writer import unique_names
from streampca.storage.disk import Scratch
from streampca.storage.lakes.logs import TableLogs, lineage
from streampca.storage.places import LocalPlace, Place

_VALUES_SCORED_AT_ONCE = 1 << 20
# Before these, Polars ends its batches without a word when a query fails, and DuckDB lacks a call.
_OLDEST = {("polars", "LazyFrame"): "1.37", ("duckdb", "DuckDBPyRelation"): "1.4"}

_DUCKDB_ROWS = 2048  # which it works in itself
_LANCE_BUFFER_BYTES = 1 << 26  # for its default of 2 GB
_IS_KEY = {b"streampca": b"partition key"}  # the metadata of such a field


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    return ArrowFrame(name, batches_of(value, name)).as_array()


def wrap(value: Any, results: Results) -> Any:
    """Return a table, or a Polars frame for one, with the labels and then the results."""
    columns, labels, kept = results.as_columns(), results.labels, results.kept
    names = unique_names((each.name for each in labels), list(columns))
    is_polars = is_instance(value, "polars", "DataFrame")
    table = pa.table({name: np.ascontiguousarray(each) for name, each in columns.items()})
    for at, (name, each) in enumerate(zip(names, labels, strict=True)):
        if each.name in (value.columns if is_polars else getattr(value, "column_names", ())):
            own = value[each.name]
            own = own if kept is None else own.gather(kept) if is_polars else own.take(kept)
            own = pa.chunked_array(own) if is_polars else own
        else:
            own = pa.array(label_values(each), pa.string() if each.dtype == TEXT else None)
        table = table.add_column(at, name, own)
    return sys.modules["polars"].from_arrow(table) if is_polars else table


def map_blocks(value: Any, score: Score, sample_axes: object, labelled: bool) -> Any:
    """Return a `LazyFrame` for one, and otherwise a `RecordBatchReader`."""

    def scored(part: Any, name: str) -> Any:
        results = score(part, name)
        return wrap(part, results if labelled else replace(results, labels=()))

    is_polars = is_instance(value, "polars", "LazyFrame")
    return _map_polars(scored, value) if is_polars else _map_batches(scored, value)


def _map_polars(score: Callable[[Any, str], Any], frame: Any) -> Any:
    has_lists = any(kind.is_nested() for kind in frame.collect_schema().dtypes())
    empty = score((frame.head(TRIAL_ROWS) if has_lists else frame.clear()).collect(), "").clear()
    return frame.map_batches(
        lambda part: score(part, "A part of the input") if len(part) else empty,
        schema=empty.schema,
        streamable=True,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=False,
    )


def _map_batches(score: Callable[[Any, str], Any], data: Any) -> Any:
    frame = batches_of(data, "The frame")
    schema, width = frame.schema, len(frame.schema)
    if pandas := schema.pandas_metadata:  # whose range of row numbers is not that of any one batch
        stored = [each for each in pandas.get("index_columns", ()) if isinstance(each, str)]
        schema = schema.with_metadata({"pandas": json.dumps(pandas | {"index_columns": stored})})

    def scored() -> Iterator[Any]:
        row, step = 0, min(max(_VALUES_SCORED_AT_ONCE // width, 256), 4096)
        with computing("The frame"):
            for batch in filter(len, frame.take(range(width), step)):
                name = f"The frame from row {row} on" if row else ""
                yield score(pa.Table.from_arrays(batch.columns, schema=schema), name)
                row += len(batch)
        if not row:
            if isinstance(frame, _OneShot):
                raise InputError(finding("no-rows", input="The frame").with_remedy)
            yield score(schema.empty_table(), "")

    first = next(parts := scored())
    batches = (
        batch for each in chain([first], parts) for batch in each.cast(first.schema).to_batches()
    )
    return pa.RecordBatchReader.from_batches(first.schema, batches)


class RecordBatches(ABC):
    """A frame's rows, as Arrow's record batches."""

    schema: Any
    table: Any = None  # all of them, if they are in memory anyway

    @abstractmethod
    def take(self, places: Sequence[int], rows: int) -> Iterable[Any]:
        """Yield batches of the columns at `places`, of about `rows` rows if there is a choice."""

    def peek(self, place: int) -> Iterable[Any]:
        """Yield the first batches of one column, as long as they are asked for, and lose none."""
        return self.take([place], 16)


class _Repeatable(RecordBatches):
    """Batches that a function gives as often as it is asked."""

    def __init__(
        self, schema: Any, take: Callable[[list[int], int], Iterable[Any]], table: Any = None
    ) -> None:
        self.schema, self._take, self.table = schema, take, table

    def take(self, places: Sequence[int], rows: int) -> Iterable[Any]:
        return self._take(list(places), rows)


class _OneShot(RecordBatches):
    """Batches from a reader, which can be read only once."""

    def __init__(self, reader: Any) -> None:
        self.schema, self._reader, self._seen = reader.schema, iter(reader), list[Any]()

    def take(self, places: Sequence[int], rows: int) -> Iterator[Any]:
        seen, self._seen = self._seen, []
        for batch in chain((seen.pop(0) for _ in range(len(seen))), self._reader):
            yield batch.select(places)

    def peek(self, place: int) -> Iterator[Any]:
        yield from (batch.select([place]) for batch in self._seen)
        for batch in self._reader:
            self._seen.append(batch)
            yield batch.select([place])


def batches_of(frame: Any, name: str) -> RecordBatches:
    """Return the batches of anything that `objects.is_arrow_frame` accepts."""
    if isinstance(frame, RecordBatches):
        return frame
    _check_version(frame, name)
    with computing(name):
        if is_instance(frame, "polars", "LazyFrame"):
            return _of_lazy_polars(frame)
        if is_instance(frame, "duckdb", "DuckDBPyRelation"):
            return _Repeatable(
                _duckdb_reader(frame.limit(0)).schema,
                lambda places, _: (batch.select(places) for batch in _duckdb_reader(frame)),
            )
        if is_instance(frame, "duckdb", "DuckDBPyConnection"):
            return _OneShot(_duckdb_reader(frame))
        if is_instance(frame, "lance", "LanceDataset"):  # a pyarrow dataset only in name
            return _of_lance(frame)
        if any(is_instance(frame, "datasets", kind) for kind in ("Dataset", "IterableDataset")):
            return _of_hugging_face(frame, name)
        if is_instance(frame, "pyiceberg.table", "DataScan"):
            return _of_iceberg(frame)
        if is_instance(frame, "pyarrow.dataset", "Dataset"):
            _refuse_deleted_rows(frame, name)
            return _of_dataset(frame)
        if is_instance(frame, "pyarrow.dataset", "Scanner"):
            return _OneShot(frame.to_reader())
        if isinstance(frame, pa.Array | pa.ChunkedArray):
            return _of_table(pa.table({"vectors": frame}))
        if isinstance(frame, pa.Table | pa.RecordBatch) or is_instance(
            frame, "polars", "DataFrame"
        ):
            return _of_table(pa.table(frame))
        return _OneShot(pa.RecordBatchReader.from_stream(frame))


def _check_version(frame: Any, name: str) -> None:
    for (library, kind), oldest in _OLDEST.items():
        if is_instance(frame, library, kind):
            found = sys.modules[library].__version__
            if natsort_key(found) < natsort_key(oldest):
                raise InputError(
                    f"{name} is from {library} {found}, whose batches cannot be relied on. "
                    f"Upgrade {library} to {oldest} or later, or save the rows as Parquet."
                )


def _of_table(table: Any) -> RecordBatches:
    return _Repeatable(table.schema, lambda places, _: table.select(places).to_batches(), table)


def _of_lazy_polars(frame: Any) -> RecordBatches:
    polars = sys.modules["polars"]

    def take(places: list[int], rows: int) -> Iterator[Any]:
        for part in frame.select(polars.nth(places)).collect_batches(chunk_size=rows):
            yield from pa.table(part).to_batches()

    return _Repeatable(pa.table(frame.clear().collect()).schema, take)


def _refuse_deleted_rows(dataset: Any, name: str) -> None:
    """Refuse a dataset that was made from the files of a table with a log, and not by that log."""
    files, system = getattr(dataset, "files", None), getattr(dataset, "filesystem", None)
    if not (files and system):
        return
    if system.type_name == "local":
        logs, places = TableLogs(), map(LocalPlace.of, files)
        tables = ((table, each.address) for each in places if (table := logs.holding(each)))
        roots = (str(table.root) for table, at in tables if not _is_whole(table.by_address.get(at)))
    else:  # where only the dataset has the credentials, so that no log can be read
        folders = list(lineage(files[0]))[1:]
        logs_there = system.get_file_info([f"{each}/_delta_log" for each in folders])
        roots = (
            at for at, log in zip(folders, logs_there, strict=True) if log.type.name == "Directory"
        )
    for root in roots:
        raise InputError(
            f"{name} reads the files of {root} without their log, so deleted rows would count. "
            "Give that table's path, or its object from deltalake or pyiceberg."
        )


def _is_whole(part: Place | None) -> bool:
    return bool(part and not (part.logged and part.logged.deleted))


def _of_dataset(dataset: Any) -> RecordBatches:
    def take(places: list[int], rows: int) -> Iterable[Any]:
        from pyarrow.dataset import ParquetFragmentScanOptions

        # By default it reads whole row groups, of several files at once.
        is_parquet = getattr(getattr(dataset, "format", None), "default_extname", "") == "parquet"
        options = ParquetFragmentScanOptions(use_buffered_stream=True, pre_buffer=False)
        batches: Iterable[Any] = dataset.to_batches(
            columns=[dataset.schema.names[place] for place in places],
            batch_size=rows,
            batch_readahead=0,
            fragment_readahead=0,
            fragment_scan_options=options if is_parquet else None,
            use_threads=False,
        )
        return batches

    partitioning = getattr(dataset, "partitioning", None)
    is_hive = is_instance(partitioning, "pyarrow.dataset", "HivePartitioning")
    if partitioning and is_hive:
        schema = _marked(
            dataset.schema, lambda each: each.name in partitioning.schema.names, IS_LABEL
        )
    else:
        keys = _keys_of(dataset)
        schema = _marked(dataset.schema, lambda each: each.name in keys, _IS_KEY)
    return _Repeatable(schema, take)


def _keys_of(dataset: Any) -> set[str]:
    """Name a dataset's partition keys. Its `partitioning` may be absent, or list every column."""
    from pyarrow.dataset import get_partition_keys

    partitioning = getattr(dataset, "partitioning", None)
    if partitioning and 0 < len(partitioning.schema) < len(dataset.schema):
        return set(partitioning.schema.names)
    try:
        promises = [each.partition_expression for each in dataset.get_fragments()]
    except ValueError:  # a filtered dataset gives no fragments
        return set()
    # deltalake also promises that a column is null throughout one file, which makes it no key.
    keys = [set(get_partition_keys(each)) for each in promises]
    return set.intersection(*keys) if keys else set()


def _of_iceberg(scan: Any) -> RecordBatches:
    batches, metadata = _OneShot(scan.to_arrow_batch_reader()), scan.table_metadata
    as_they_are = (each for each in metadata.spec().fields if str(each.transform) == "identity")
    keys = {metadata.schema().find_column_name(each.source_id) for each in as_they_are}
    batches.schema = _marked(batches.schema, lambda each: each.name in keys, _IS_KEY)
    return batches


def _marked(schema: Any, is_chosen: Callable[[Any], bool], metadata: dict[bytes, bytes]) -> Any:
    fields = (each.with_metadata(metadata) if is_chosen(each) else each for each in schema)
    return pa.schema(fields, schema.metadata)


def _of_lance(dataset: Any) -> RecordBatches:
    def take(places: list[int], rows: int) -> Iterable[Any]:
        names = [dataset.schema.names[place] for place in places]
        few = {"batch_readahead": 1, "fragment_readahead": 1, "io_buffer_size": _LANCE_BUFFER_BYTES}
        batches: Iterable[Any] = dataset.scanner(names, batch_size=rows, **few).to_batches()
        return batches

    return _Repeatable(dataset.schema, take)


def _of_hugging_face(dataset: Any, name: str) -> RecordBatches:
    """Read the rows that a dataset gives, which `select`, `filter` or `shuffle` may have chosen."""
    shown = getattr(dataset, "format", {})
    if shown.get("type") == "custom":
        raise InputError(f"{name} has a transform, which is not applied. Apply it with its map().")
    if shown.get("columns") and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    dataset = dataset.with_format("arrow")
    features: Any = dataset.features or {}
    schema = features.arrow_schema if features else next(dataset.iter(TRIAL_ROWS)).schema
    classes = {key for key, each in features.items() if is_instance(each, "datasets", "ClassLabel")}

    def take(places: list[int], rows: int) -> Iterator[Any]:
        own = pa.schema(map(schema.field, places))
        # A stream's `map` may make these columns of others.
        chosen = dataset.select_columns(own.names) if shown else dataset
        for table in chosen.iter(rows):
            yield from table.select(own.names).cast(own).combine_chunks().to_batches()

    return _Repeatable(_marked(schema, lambda each: each.name in classes, IS_LABEL), take)


def _duckdb_reader(result: Any) -> Any:
    """Return a reader of short batches. Its Arrow stream has a million rows in each."""
    name = "to_arrow_reader" if hasattr(type(result), "to_arrow_reader") else "fetch_record_batch"
    return getattr(result, name)(_DUCKDB_ROWS)


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrowSource(HeldSource):
    """An Arrow table of just the columns that are `taken`."""

    taken: Taken

    def library_bytes(self, rows: int) -> int:
        return 24 * rows * self.shape[1]  # as its chunks are joined, cast and set side by side

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            part = self.array.slice(rows.start, rows.stop - rows.start).columns
            values = arrow.matrix_of(part, self.taken, self.dtype, self.name, rows.start)
            values = values[:, columns]
            block = carve(buffer, values.shape, self.dtype, "C" if self.taken.is_vectors else "F")
            block[...] = values
            return block

        yield read


class ArrowFrame(ArrowTable):
    """A frame of any library. One that is not in memory is copied to scratch space."""

    def __init__(self, name: str, batches: RecordBatches) -> None:
        super().__init__(
            name, batches.schema, None if batches.table is None else len(batches.table)
        )
        self._batches = batches

    def vector_length(self, place: int) -> int:
        def columns() -> Iterator[Any]:
            yield from (batch.column(0) for batch in self._batches.peek(place))

        with self._explaining():
            return arrow.first_length(self.schema.field(place).type, columns())

    def is_key(self, place: int, keys: Mapping[str, str]) -> bool:
        """Tell whether a column is one of the partition keys of a dataset or a scan."""
        return bool(self.schema.field(place).metadata == _IS_KEY)

    def first_cells(self, places: Sequence[int]) -> list[Any]:
        with self._explaining():
            if isinstance(self._batches, _OneShot):  # which must lose no batch
                peeked = (filter(len, self._batches.peek(at)) for at in places)
                return [each.column(0) for own in peeked for each in islice(own, 1)]
            batch = next(filter(len, self._batches.take(places, 256)), None)
            return [] if batch is None else list(batch.columns)

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        if (table := self._batches.table) is None:
            return self._converted(taken, label_places, scratch)
        source = ArrowSource(
            **self._source_fields(taken),
            shape=(len(table), taken.width),
            array=table.select(taken.places),
            taken=taken,
        )
        return Rows([source], [*self.range_labels(len(table)), *map(self._labels, label_places)])

    def once(self, taken: Taken) -> Uncounted | None:
        if self._batches.table is not None:
            return None
        blocks = (values for values, _ in self._blocks(taken, ()))
        return BlockStream(self.name_of(taken), taken.width, self.dtype(taken).itemsize, blocks)

    def _explaining(self) -> AbstractContextManager[None]:
        return computing(self.name)

    def _source_fields(self, taken: Taken) -> dict[str, Any]:
        dataset = self.dataset(taken)
        return {"name": self.name_of(taken), "dtype": self.dtype(taken), "dataset": dataset}

    def _converted(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        scratch.reserve(self.name, BYTES_A_BATCH_VALUE * batch_rows(taken) * taken.width, 1)
        spill = LabelSpill(scratch.new_file(), [*map(self.label_name, label_places)], self.name)

        def blocks() -> Iterator[Array]:
            for values, labels in self._blocks(taken, label_places):
                yield values
                spill.write(labels, len(values))

        (source,) = copy_to_scratch(blocks(), taken.width, scratch, **self._source_fields(taken))
        source = replace(source, notes=() if spill.rows else (finding("no-rows", input=self.name),))
        return Rows([source], [*self.range_labels(spill.rows), *spill.labels()])

    def _blocks(self, taken: Taken, label_places: Sequence[int]) -> Iterator[tuple[Array, Any]]:
        """Yield a few rows at a time: their values, and their labels as Arrow's columns."""
        places = list(dict.fromkeys([*taken.places, *label_places]))
        name, dtype, step, row = self.name_of(taken), self.dtype(taken), batch_rows(taken), 0
        with self._explaining():
            for batch in self._batches.take(places, step):
                for start in range(0, len(batch), step):
                    columns = (part := batch.slice(start, step)).columns
                    data = columns[: len(taken.places)] or part.select([])
                    values = arrow.matrix_of(data, taken, dtype, name, row)
                    yield values, [columns[places.index(place)] for place in label_places]
                    row += len(values)

    def _labels(self, place: int) -> Labels:
        column, name = self._batches.table.column(place), self.label_name(place)

        def columns() -> Iterator[Any]:
            for chunk in column.chunks:
                starts = range(0, len(chunk), LABELS_AT_ONCE)
                yield from (chunk.slice(start, LABELS_AT_ONCE) for start in starts)

        are_categories = self.fields[place].holds == "categories"
        return arrow.labels(name, column.type, len(column), columns, self.name, are_categories)
