"""The writers of Parquet and CSV.

Both formats can only be written in order, so the values gather in a scratch file first.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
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
from streampca.storage.disk import start_flushing
from streampca.storage.fetching import overlapped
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


@dataclass(frozen=True)
class _TableWriter(FlatWriter):
    """Writer that fills a scratch file at `path`, which `finish` turns into the table `staged`."""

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

    def finish(self, headings: Headings) -> None:
        columns = [*self._value_names(headings), *self.layout.limits]
        names = [*unique_names((each.name for each in headings.labels), columns), *columns]
        with self.staged.open("wb") as file:
            self._write(file, names, headings)

    def clean_up(self) -> None:
        self.path.unlink(missing_ok=True)

    def _batches(self, headings: Headings, most_rows: int) -> Iterator[tuple[list[Any], Array]]:
        """Yield each batch's Arrow labels and its records. No rows give one empty batch."""
        numbers = Labels.of_range("row", range(self.layout.shape[0]))
        labels, start = [numbers, *headings.labels], 0
        nothing = [] if numbers.shape[0] else [[np.empty(0, each.dtype) for each in labels]]
        for counted, *blocks in chain(in_step(labels, most_rows), nothing):
            yield list(map(self._label_column, labels[1:], blocks)), self.read(start, len(counted))
            start += len(counted)

    @abstractmethod
    def _label_column(self, labels: Labels, block: Array) -> Any: ...

    def _value_names(self, headings: Headings) -> Sequence[str]:
        return headings.columns.names or [str(position) for position in headings.columns.places]

    @abstractmethod
    def _write(self, file: IO[bytes], names: Sequence[str], headings: Headings) -> None: ...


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

    def _write(self, file: IO[bytes], names: Sequence[str], headings: Headings) -> None:
        def table_of(labels: list[Any], records: Array) -> Any:
            return pa.table([*labels, *self._columns(records, headings)], names)

        tables = starmap(table_of, self._batches(headings, _rows_at_once(self.layout.shape[1])))
        table = next(tables)
        schema = table.schema.with_metadata(dict(self.layout.attributes))
        # Scores barely compress, and a dictionary of them is all cost.
        texts = [field.name for field in schema if pa.types.is_string(field.type)]
        labels = names[: len(headings.labels)]
        storage = {"use_dictionary": texts, "compression": dict.fromkeys(labels, "snappy")}
        with (
            pa.OSFile(bytes(self.staged), "wb") as own,  # since Arrow copies for a Python file
            pq.ParquetWriter(own, schema, write_page_checksum=True, **storage) as writer,
        ):
            while table is not None:
                writer.write_table(table)
                start_flushing(file)
                del table  # before the next is built
                table = next(tables, None)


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

    def _write(self, file: IO[bytes], names: Sequence[str], headings: Headings) -> None:
        """Write the lines. Arrow's own writer would take a call for each column of each batch."""
        header = _csv_cells(_escape_formulas(pa.array(names, pa.string()))).to_pylist()
        file.write(",".join(header).encode() + b"\n")
        eighths = (
            ([each[cut] for each in labels], records[cut])
            for labels, records in self._batches(headings, _rows_at_once(self.layout.shape[1]))
            for cut in tiles(0, len(records), len(records) // 8 + 1)
        )
        has_text = any(each.dtype == TEXT for each in headings.labels)  # which may be long
        threads = min(headings.threads, 2 if has_text else _MOST_THREADS)
        for text in overlapped(self._lines, eighths, threads, queued=2):
            offset = file.tell()
            start_flushing(file, offset, file.write(text))

    def _lines(self, batch: tuple[list[Any], Array]) -> Any:
        """Return a buffer with the text of a batch."""
        labels, records = batch
        values = records[VALUES].astype(np.promote_types(self.layout.dtype, "f4"), order="C")
        ends = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        cells = pa.ListArray.from_arrays(ends, _csv_cells(pa.array(values.ravel())))
        measures = (pa.array(records[name].copy()) for name in self.layout.limits)
        parts = *map(_csv_cells, labels), _join(cells, ","), *map(_csv_cells, measures)
        lines = pa.concat_arrays([_join_across(*parts, ","), pa.array([""])], _POOL)
        return _join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()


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
