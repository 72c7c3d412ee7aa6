"""This is the one door for frames: each library's is taken as batches of Arrow's columns."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from streampca.io.readers.frames.arrow_columns import IS_LABEL
from streampca.io.readers.libraries import is_instance
from streampca.io.readers.tables.arrow import pa
from streampca.io.sources.source import computing

_DUCKDB_ROWS = 2048  # which it works in itself


class RecordBatches(ABC):
    """These are a frame's rows, as Arrow's record batches."""

    schema: Any
    table: Any = None  # all of them, if they are in memory anyway

    @abstractmethod
    def take(self, places: Sequence[int], rows: int) -> Iterable[Any]:
        """Yield batches of the columns at `places`, of about `rows` rows if there is a choice."""

    def peek(self, place: int) -> Iterable[Any]:
        """Yield the first batches of one column, as long as they are asked for, and lose none."""
        return self.take([place], 16)


class _Repeatable(RecordBatches):
    def __init__(self, schema: Any, take: Callable[[list[int], int], Iterable[Any]]) -> None:
        self.schema, self._take = schema, take

    def take(self, places: Sequence[int], rows: int) -> Iterable[Any]:
        return self._take(list(places), rows)


class _InMemory(RecordBatches):
    def __init__(self, table: Any) -> None:
        self.schema, self.table = table.schema, table

    def take(self, places: Sequence[int], rows: int) -> Iterable[Any]:
        batches: list[Any] = self.table.select(places).to_batches()
        return batches


class _OneShot(RecordBatches):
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
    """Return the batches of anything that `libraries.is_arrow_frame` accepts."""
    if isinstance(frame, RecordBatches):
        return frame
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
        if is_instance(frame, "pyarrow.dataset", "Dataset"):
            return _of_dataset(frame)
        if is_instance(frame, "pyarrow.dataset", "Scanner"):
            return _OneShot(frame.to_reader())
        if isinstance(frame, pa.Array | pa.ChunkedArray):
            return _InMemory(pa.table({"vectors": frame}))
        if isinstance(frame, pa.Table | pa.RecordBatch) or is_instance(
            frame, "polars", "DataFrame"
        ):
            return _InMemory(pa.table(frame))
        return _OneShot(pa.RecordBatchReader.from_stream(frame))


def _of_lazy_polars(frame: Any) -> RecordBatches:
    polars = sys.modules["polars"]

    def take(places: list[int], rows: int) -> Iterator[Any]:
        for part in frame.select(polars.nth(places)).collect_batches(chunk_size=rows):
            yield from pa.table(part).to_batches()

    return _Repeatable(pa.table(frame.clear().collect()).schema, take)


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
    keys = partitioning.schema.names if partitioning and is_hive else ()
    fields = (
        each.with_metadata(IS_LABEL) if each.name in keys else each for each in dataset.schema
    )
    return _Repeatable(pa.schema(fields, dataset.schema.metadata), take)


def _duckdb_reader(result: Any) -> Any:
    """Return a reader of short batches. Its Arrow stream has a million rows in each."""
    name = "to_arrow_reader" if hasattr(type(result), "to_arrow_reader") else "fetch_record_batch"
    return getattr(result, name)(_DUCKDB_ROWS)
