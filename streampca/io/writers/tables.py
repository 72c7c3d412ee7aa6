"""The writers of Parquet and CSV.

Both formats can only be written in order. So workers put the values in a scratch file, from which
the coordinator extends the table as soon as there are no holes before them.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from streampca.core.arrays import Array
from streampca.core.kernels.kernel import tiles
from streampca.core.labels import times
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step
from streampca.core.model.affine import VALUES
from streampca.errors import missing_extra
from streampca.io.spelling import FORMULA_START
from streampca.io.writers.writer import FlatWriter, Headings, Layout, unique_names
from streampca.storage.disk import flushing, start_flushing
from streampca.storage.targets import Target

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError:
    raise missing_extra("Parquet or CSV", "tables") from None

pa.array([])  # Arrow imports pandas, if it is there, on first use. The budget has to see that.

_VALUES_AT_ONCE = 1 << 20
_BYTES_PER_VALUE, _BYTES_PER_NAME, _LIBRARY_BYTES = 32, 500, 30_000_000
_MOST_THREADS = 4  # with an eighth of those values each, as CSV, for which the same room serves
_BYTES_PER_COLUMN = 7500  # of an Arrow table
_BYTES_PER_COLUMN_CHUNK = 1500  # in a Parquet file's footer, which is held until the end
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?$"
_FORMULA = f"^({FORMULA_START})"

_POOL = pa.system_memory_pool()  # Arrow's default keeps tens of megabytes for each thread
_join = partial(pc.binary_join, memory_pool=_POOL)
_join_across = partial(pc.binary_join_element_wise, memory_pool=_POOL)

_Append = Callable[[list[Any], Array], None]  # which takes a batch's Arrow labels and its records


@dataclass(frozen=True)
class _TableWriter(FlatWriter):
    """Writer that fills a scratch file at `path`, from which it makes the table `staged`."""

    staged: Path

    holds_axes, is_scratch = False, True

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        writer = cls.reopen(target, work, layout)
        writer.path.parent.mkdir(exist_ok=True)
        for path in (writer.path, writer.staged):
            path.write_bytes(b"")
        return writer

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        fields: Any = layout.record.fields
        offsets = {name: layout.shape[0] * fields[name][1] for name in layout.arrays}
        return cls(layout, work / "values" / target.staged_name, offsets, target.staged(work))

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        values = min(rows, _rows_at_once(columns)) * columns
        return _LIBRARY_BYTES + _BYTES_PER_VALUE * values + _BYTES_PER_NAME * columns

    def finishing(self, headings: Headings) -> Generator[int, None, None]:
        columns = [*self._value_names(headings), *self.layout.limits]
        names = [*unique_names((each.name for each in headings.labels), columns), *columns]
        with (
            pa.OSFile(bytes(self.staged), "wb") as file,  # since Arrow copies for a Python file
            self._appending(file, names, headings) as append,
            flushing(self.staged) as flush,
        ):
            start = 0
            for rows, labels in self._label_batches(headings):
                yield start + rows
                if start:
                    flush()
                append(labels, self.read(start, rows))
                start += rows

    def clean_up(self) -> None:
        self.path.unlink(missing_ok=True)

    def _label_batches(self, headings: Headings) -> Iterator[tuple[int, list[Any]]]:
        """Yield each batch's length and its Arrow labels. No rows give one empty batch."""
        numbers = Labels.of_range("row", range(self.layout.shape[0]))
        labels, most_rows = [numbers, *headings.labels], _rows_at_once(self.layout.shape[1])
        nothing = [] if numbers.shape[0] else [[np.empty(0, each.dtype) for each in labels]]
        for counted, *blocks in chain(in_step(labels, most_rows), nothing):
            yield len(counted), list(map(self._label_column, labels[1:], blocks))

    @abstractmethod
    def _label_column(self, labels: Labels, block: Array) -> Any: ...

    def _value_names(self, headings: Headings) -> Sequence[str]:
        return headings.columns.names or [str(position) for position in headings.columns.places]

    @abstractmethod
    def _appending(
        self, file: IO[bytes], names: Sequence[str], headings: Headings
    ) -> AbstractContextManager[_Append]:
        """Begin a table with these column names, and end it when the context is left."""


class ParquetWriter(_TableWriter):
    """Writer that makes a row group of each batch, and restores the labels' Arrow types."""

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        footer = _BYTES_PER_COLUMN_CHUNK * columns * -(-rows // _rows_at_once(columns))
        return _TableWriter.finishing_bytes(rows, columns) + _BYTES_PER_COLUMN * columns + footer

    def _label_column(self, labels: Labels, block: Array) -> Any:
        if block.dtype.kind == "M" and not times.same_calendar(labels.calendar, times.GREGORIAN):
            block = labels.as_text(block)  # Parquet knows no other calendar
        column = _as_arrow(block)
        return column if labels.arrow_type is None else column.cast(labels.arrow_type)

    def _value_names(self, headings: Headings) -> Sequence[str]:
        return [self.layout.name] if headings.as_list else super()._value_names(headings)

    def _columns(self, records: Array, headings: Headings) -> list[Any]:
        values = records[VALUES]
        if headings.as_list:
            columns = [pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])]
        else:
            columns = [pa.array(column) for column in np.ascontiguousarray(values.T)]
        return columns + [pa.array(records[name].copy()) for name in self.layout.limits]

    @contextmanager
    def _appending(
        self, file: IO[bytes], names: Sequence[str], headings: Headings
    ) -> Iterator[_Append]:
        writer: Any = None

        def begin(schema: Any) -> Any:
            # Scores barely compress, and a dictionary of them is all cost.
            return pq.ParquetWriter(
                file,
                schema.with_metadata(dict(self.layout.attributes)),
                use_dictionary=[field.name for field in schema if pa.types.is_string(field.type)],
                compression=dict.fromkeys(names[: len(headings.labels)], "snappy"),
                write_page_checksum=True,
            )

        def append(labels: list[Any], records: Array) -> None:
            nonlocal writer
            table = pa.table([*labels, *self._columns(records, headings)], names)
            writer = writer or exits.enter_context(begin(table.schema))
            writer.write_table(table)
            start_flushing(file)

        with ExitStack() as exits:
            yield append


class CsvWriter(_TableWriter):
    """Writer that formats times as text, and escapes text that looks like a formula."""

    def _label_column(self, labels: Labels, block: Array) -> Any:
        if block.dtype == TEXT:
            return _escape_formulas(_as_arrow(block))
        if block.dtype.kind != "M":
            return _as_arrow(block)
        text = _as_arrow(labels.as_text(block))
        in_utc = getattr(labels.arrow_type, "tz", None)
        return pc.replace_substring_regex(text, "(.)$", r"\1Z") if in_utc else text

    @contextmanager
    def _appending(
        self, file: IO[bytes], names: Sequence[str], headings: Headings
    ) -> Iterator[_Append]:
        """Write the lines. Arrow's own writer would take a call for each column of each batch."""
        has_text = any(each.dtype == TEXT for each in headings.labels)  # which may be long
        threads = min(headings.threads, 2 if has_text else _MOST_THREADS)

        printing = deque[Future[Any]]()

        def write_all_but(count: int) -> None:
            while len(printing) > count:
                offset = file.tell()
                start_flushing(file, offset, file.write(printing.popleft().result()))

        def append(labels: list[Any], records: Array) -> None:
            for cut in tiles(0, len(records), len(records) // 8 + 1):
                eighth = [each[cut] for each in labels], records[cut]
                printing.append(printers.submit(self._lines, *eighth))
                write_all_but(threads + 1)  # which keep the threads busy until the next batch

        header = _csv_cells(_escape_formulas(pa.array(names, pa.string()))).to_pylist()
        file.write(",".join(header).encode() + b"\n")
        with ThreadPoolExecutor(threads, "streampca-print") as printers:
            yield append
            write_all_but(0)

    def _lines(self, labels: list[Any], records: Array) -> Any:
        """Return a buffer with the text of a batch."""
        values = records[VALUES].astype(np.promote_types(self.layout.dtype, "f4"), order="C")
        ends = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        cells = pa.ListArray.from_arrays(ends, _csv_cells(pa.array(values.ravel())))
        measures = (pa.array(records[name].copy()) for name in self.layout.limits)
        parts = *map(_csv_cells, labels), _join(cells, ","), *map(_csv_cells, measures)
        with_commas = [each for part in parts for each in (part, ",")]
        _, offsets, text = _join_across(*with_commas[:-1], "\n", "").buffers()
        return text[: np.frombuffer(offsets, np.int32)[len(records)]]


def _csv_cells(column: Any) -> Any:
    """Return a column as cells of CSV, with text in quotes and nothing for a null."""
    if pa.types.is_string(column.type):
        doubled = pc.replace_substring(column, '"', '""', memory_pool=_POOL)
        column = _join_across('"', doubled, '"', "")
    return pc.cast(column, pa.string(), memory_pool=_POOL).fill_null("")


def _rows_at_once(columns: int) -> int:
    return min(max(_VALUES_AT_ONCE // columns, 1), 2 * LABELS_AT_ONCE)


def _as_arrow(block: Array) -> Any:
    values, missing = np.ma.getdata(block), np.ma.getmaskarray(block)
    if values.dtype.kind == "M" and values.dtype != "M8[D]":
        values = values.astype(np.promote_types(values.dtype, "M8[s]"))
    return pa.array(values, pa.string() if values.dtype == TEXT else None, mask=missing)


def _escape_formulas(texts: Any) -> Any:
    """Put an apostrophe before each text that starts like a formula.

    A spreadsheet would run such a cell, quoted or not. A plain number such as -5 is none.
    """
    escaped = pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(texts, _NEGATIVE_NUMBER), texts, escaped)
