"""Arrow's schemas and columns as tables, matrices and labels. Importing it imports pyarrow."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels
from streampca.errors import InputError, missing_extra
from streampca.io.labelled import NUMBERS, ROW_LABELS, SPARK_VECTOR, VECTORS, Field, Table, Taken
from streampca.io.spelling import (
    LIST_IN_A_CALL,
    LIST_MARKS,
    MISSING,
    SCALAR_IN_A_CALL,
    list_problem,
    no_number,
    vector_length,
)
from streampca.sizes import SIZES

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pa_csv
    import pyarrow.parquet as pq
except ImportError:
    raise missing_extra("Parquet or CSV", "tables") from None

pa.array([])  # Arrow imports pandas, if it is there, on first use. The budget has to see that.
if pandas := sys.modules.get("pandas"):  # which only now registers its type for periods
    pa.array(pandas.array([], "period[D]"))

__all__ = ["pa", "pa_csv", "pc", "pq"]  # which the others take from here, for the refusal above

IS_LABEL = {b"streampca": b"row labels"}  # the metadata of a field that is no data
BYTES_A_BATCH_VALUE = 48  # with its levels, and what Arrow's growing buffers leave behind
_CELLS_GLANCED_AT, _VALUES_PARSED_AT_ONCE = 256, 1 << 14


def number_type(types: Iterable[Any]) -> np.dtype[Any]:
    """Return a float type that holds all these Arrow types exactly, where one can.

    It is a float even for integers, since any value may be null.
    """
    short = all(
        pa.types.is_null(kind)
        or kind == pa.float32()
        or (not _is_text(kind) and kind.bit_width <= 16)
        for kind, _ in groupby(types)
    )
    return np.dtype(np.float32 if short else np.float64)


def numbers(column: Any) -> Array:
    """Return a column of numbers as a NumPy array, with NaN for nulls."""
    kind = column.type
    if _is_text(kind):
        column = with_nulls(pc.utf8_trim_whitespace(column.cast(pa.large_string())))
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        # Arrow's own cast of a decimal is not always the nearest float.
        column = (column.cast(pa.string()) if pa.types.is_decimal(kind) else column).cast("f8")
    return as_numpy(column)


def with_nulls(cells: Any, missing: Iterable[str] = MISSING) -> Any:
    """Return text with nulls in place of the spellings of a missing value."""
    return pc.if_else(pc.is_in(cells, pa.array(missing, cells.type)), None, cells)


def parsed_lists(cells: Any, length: int) -> Any:
    """Parse text to lists of `length` floats, or return None if any cell but a null is not one."""
    if pc.match_substring(cells, "(").true_count:
        for call in (LIST_IN_A_CALL, SCALAR_IN_A_CALL):
            cells = pc.replace_substring_regex(cells, call, r"\1")
    first, last = (pc.utf8_slice_codeunits(cells, *span) for span in ((0, 1), (-1,)))
    is_open = pc.and_not(
        pc.is_in(first, pa.array([*"[{("], first.type)),
        pc.is_in(last, pa.array([*"]})"], last.type)),
    )
    if is_open.true_count:  # as in a file that is cut short
        return None
    start = next((each.as_py() for each in cells if each.is_valid), "")
    usual = [mark for mark in LIST_MARKS if mark in start]  # since each costs a pass
    lists = _split_lists(cells, length, usual)
    return _split_lists(cells, length, LIST_MARKS) if lists is None else lists


def _split_lists(cells: Any, length: int, marks: Iterable[str]) -> Any:
    for mark in marks:
        cells = pc.replace_substring(cells, mark, " ")
    lists = pc.ascii_split_whitespace(pc.ascii_trim(cells, "[]{}() \n"))
    if pc.equal(lists.value_lengths(), length).false_count:
        return None
    for has_gaps in (False, True):
        with suppress(pa.ArrowInvalid):
            values = (with_nulls(lists.values) if has_gaps else lists.values).cast(pa.float64())
            return pa.ListArray.from_arrays(lists.offsets, values, mask=cells.is_null())
    return None


def _is_text(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def labels(
    name: str,
    kind: Any,
    rows: int,
    columns: Callable[[], Iterator[Any]],
    table: str,
    are_categories: bool = False,
) -> Labels:
    """Return a column of the Arrow type `kind` as row labels. `columns` yields it in batches."""
    if pa.types.is_nested(kind):
        raise InputError(
            f"The column {name!r} of {table} holds {kind}, so it is no label. Name another."
        )
    kind = _value_type(kind)
    return Labels(
        name=name,
        shape=(rows,),
        dtype=_label_values(pa.array([], kind)).dtype,
        blocks=lambda: (_label_values(decoded(column).cast(kind)) for column in columns()),
        are_categories=are_categories,
        is_void=pa.types.is_null(kind),
        are_durations=pa.types.is_duration(kind),
        zone=getattr(kind, "tz", None),
        arrow_type=None if _is_opaque(kind) or pa.types.is_null(kind) else kind,
    )


def decoded(column: Any) -> Any:
    """Return a column with each of its values spelt out, in a type that every kernel takes."""
    if isinstance(column, pa.DictionaryArray):
        return decoded(column.dictionary).take(column.indices)
    return column.cast(_value_type(column.type))


def _value_type(kind: Any) -> Any:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def _is_opaque(kind: Any) -> bool:
    """Tell whether a type's values cannot be restored from the text that labels hold them as."""
    types = pa.types
    binary = types.is_binary, types.is_large_binary, types.is_fixed_size_binary
    opaque = *binary, types.is_time, types.is_duration
    return isinstance(kind, pa.BaseExtensionType) or any(is_one(kind) for is_one in opaque)


def _label_values(column: Any) -> Array:
    """Return a column as numbers, times or text, masked where it is null."""
    kind, types = column.type, pa.types
    absent = as_numpy(column.is_null())
    if types.is_integer(kind) or types.is_boolean(kind):
        values = as_numpy(column.fill_null(pa.scalar(0).cast(kind)))
    elif types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind):
        values = as_numpy(column)
    elif getattr(kind, "extension_name", "") == "pandas.period":
        values = np.array(list(map(str, column.to_pandas())), TEXT)
    else:
        items = column.to_pylist()
        values = np.array(
            [item.hex() if isinstance(item, bytes) else str(item) for item in items], TEXT
        )
    return np.ma.array(values, mask=absent) if column.null_count else values


def as_numpy(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))


class ArrowTable(Table):
    """A table with an Arrow schema, in a file or not."""

    def __init__(self, name: str, schema: Any, rows: int | None) -> None:
        self.name, self.rows = name, rows
        noted = schema.pandas_metadata or {}
        index = noted.get("index_columns", [])
        self._ranges = [each for each in index if isinstance(each, dict)]
        self.metadata = schema.metadata or {}
        # Thousands of files may have the same columns, which are then described and held once.
        about = repr([noted.get("columns"), [each for each in index if isinstance(each, str)]])
        slot = _slot_for_columns(schema.remove_metadata().serialize().to_pybytes(), about)
        if not slot:
            if len(set(schema.names)) < len(schema.names):
                raise InputError(f"{name} has several columns of one name. Rename all but one.")
            by_pandas = {each.get("field_name"): each for each in noted.get("columns", [])}
            holds = (_column_holds(each, by_pandas.get(each.name, {}), index) for each in schema)
            slot.append((schema, schema.types, tuple(map(Field, schema.names, holds))))
        self.schema, self._types, self.fields = slot[0]

    def dtype(self, taken: Taken) -> np.dtype[Any]:
        kinds = [self._types[place] for place in taken.places]
        return vector_type(kinds[0]) if taken.is_vectors else number_type(kinds)

    def first_cells(self, places: Sequence[int]) -> list[Any]:
        """Return a first batch of each of these columns, or nothing if there is none to be had."""
        return []

    def first_texts(self, places: Sequence[int]) -> list[list[str]]:
        return [
            each[:_CELLS_GLANCED_AT].drop_null().to_pylist() for each in self.first_cells(places)
        ]

    def label_name(self, place: int) -> str:
        name = self.fields[place].name
        return "index" if name == "__index_level_0__" else name

    def range_labels(self, rows: int) -> Iterator[Labels]:
        """Yield any index that is a range, which pandas stores only in its metadata."""
        for each in self._ranges:
            numbers = range(each["start"], each["stop"], each["step"])
            if len(numbers) == rows and (each["name"] or numbers != range(rows)):
                yield Labels.of_range(str(each["name"] or "index"), numbers)


@lru_cache(8)
def _slot_for_columns(schema: bytes, about: str) -> list[Any]:
    return []


def batch_rows(taken: Taken) -> int:
    """Return how many rows to convert at once. Each column of each batch takes a call."""
    return max(SIZES.arrow_batch_values // (taken.width or 1), 1 if taken.is_vectors else 256)


def matrix_of(columns: Any, taken: Taken, dtype: np.dtype[Any], name: str, first_row: int) -> Array:
    """Return a batch, or a list of its columns, as a matrix with NaN for nulls.

    The last two arguments are for errors.
    """
    if taken.is_vectors:
        return _vectors(columns[0], taken.width, dtype, name, first_row)
    if not taken.width:  # as where only the labels are wanted
        return np.empty((len(columns), 0), dtype)
    if isinstance(columns, pa.Table) and len(batches := columns.to_batches()) == 1:
        columns = batches[0]
    if isinstance(columns, pa.RecordBatch):
        with suppress(TypeError, NotImplementedError):  # as for booleans, decimals or text
            tensor = columns.to_tensor(null_to_nan=True, row_major=False)
            return np.asarray(tensor.to_numpy(), dtype)
    columns = getattr(columns, "columns", columns)
    values = np.empty((len(columns[0]), taken.width), dtype, "F")
    for place, column in enumerate(columns):
        try:
            values[:, place] = numbers(column)
        except pa.ArrowInvalid as error:
            if not _is_text(column.type):
                raise
            raise no_number(name, error) from error
    return values


def vector_type(kind: Any) -> np.dtype[Any]:
    if _is_text(kind := _stored_type(kind)):
        return np.dtype(np.float64)
    return number_type([(kind["values"].type if _is_spark(kind) else kind).value_type])


def first_length(kind: Any, columns: Iterable[Any]) -> int:
    """Return the length of the first vector in some batches of a column, or 0 if all are null."""
    if pa.types.is_fixed_size_list(kind := _stored_type(kind)):
        return int(kind.list_size)
    for column in columns:
        if _is_text(kind):
            if length := vector_length(
                column[:_CELLS_GLANCED_AT].drop_null().to_pylist(), is_named=True
            ):
                return length
        elif len(lengths := _lengths(_stored(column)).drop_null()):
            return int(lengths[0].as_py())
    return 0


def _vectors(column: Any, width: int, dtype: np.dtype[Any], name: str, first_row: int) -> Array:
    if (order := getattr(column.type, "permutation", None)) and order != sorted(order):
        raise InputError(
            f"{name} holds tensors whose axes are stored in another order. Make them contiguous "
            "first, as with np.ascontiguousarray."
        )
    if _is_text((column := _stored(column)).type):
        return _vectors_in_text(column, width, name, first_row)
    if hasattr(column, "offsets") and not column.null_count:  # in a tenth of the time
        lengths = np.diff(column.offsets)
    else:
        lengths = as_numpy(_lengths(column).fill_null(width))
    if (lengths != width).any():
        row = int((lengths != width).argmax())
        raise InputError(
            f"{name}: the list in row {first_row + row} (counting from 0) has "
            f"{wording.count(int(lengths[row]), 'value')}, and the first has {width:,}. Give lists "
            "of one length."
        )
    if _is_spark(column.type):
        present = _spark_vectors(column.drop_null(), width, name)
    else:
        present = numbers(column.flatten()).reshape(-1, width)
    if not column.null_count:
        return present.astype(dtype, copy=False)
    values = np.full((len(column), width), np.nan, dtype)
    values[as_numpy(column.is_valid())] = present
    return values


def _vectors_in_text(column: Any, width: int, name: str, first_row: int) -> Array:
    values, step = np.empty((len(column), width)), max(_VALUES_PARSED_AT_ONCE // width, 1)
    for start in range(0, len(column), step):
        cells = with_nulls(column[start : start + step].cast(pa.string()))
        if (lists := parsed_lists(cells, width)) is None:
            for row, cell in enumerate(cells.to_pylist(), first_row + start):
                if problem := cell and list_problem(cell, width):
                    raise InputError(f"{name}: row {row} (counting from 0) {problem}")
            raise ValueError("a list cannot be parsed")
        values[start : start + step] = _vectors(lists, width, values.dtype, name, first_row)
    return values


def _spark_vectors(column: Any, width: int, name: str) -> Array:
    """Return Spark ML's vectors, of which those of type 0 are sparse, as dense rows."""
    is_sparse = as_numpy(column.field("type")) == 0
    dense, sparse = column.filter(~is_sparse), column.filter(is_sparse)
    values = np.zeros((len(column), width))
    values[~is_sparse] = numbers(dense.field("values").flatten()).reshape(-1, width)
    if len(sparse):
        stored, places = sparse.field("values"), as_numpy(sparse.field("indices").flatten())
        rows = np.flatnonzero(is_sparse).repeat(as_numpy(stored.value_lengths()))
        if len(places) != len(rows) or not ((places >= 0) & (places < width)).all():
            raise InputError(f"{name} has a sparse vector whose indices do not fit. Make it again.")
        values[rows, places] = numbers(stored.flatten())
    return values


def _lengths(column: Any) -> Any:
    if not _is_spark(column.type):
        return column.value_lengths()
    parts = dict(zip(column.type.names, column.flatten(), strict=True))
    sizes = (each.cast("i8") for each in (parts["size"], parts["values"].value_lengths()))
    return pc.if_else(pc.equal(parts["type"], 0), *sizes)


def _stored(column: Any) -> Any:
    """Return a column as one plain array."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return getattr(column, "storage", column)


def _stored_type(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)  # as of a tensor


def _is_spark(kind: Any) -> bool:
    return pa.types.is_struct(kind) and sorted(kind.names) == sorted(SPARK_VECTOR)


def _column_holds(column: Any, by_pandas: Mapping[str, Any], index: Sequence[Any]) -> str:
    """Say what a column holds, given what pandas noted of it. Parquet has fewer types."""
    is_index = re.fullmatch(r"__index_level_\d+__|__null_dask_index__", column.name)
    if is_index or column.name in index or column.metadata == IS_LABEL:
        return ROW_LABELS
    if by_pandas.get("pandas_type") == "categorical":
        return "categories"
    extension = (column.metadata or {}).get(b"ARROW:extension:name")
    if str(by_pandas.get("numpy_type")).startswith("period") or extension == b"pandas.period":
        return "times"
    return _holds(column.type)


def _holds(kind: Any) -> str:
    """Say what a column of this Arrow type holds, in the words of `Field.holds`."""
    types, stored = pa.types, _stored_type(kind)
    if _is_spark(kind):
        return VECTORS
    if types.is_list(stored) or types.is_large_list(stored) or types.is_fixed_size_list(stored):
        return VECTORS if _holds(stored.value_type) == NUMBERS else "other values"
    if types.is_dictionary(kind):
        return "categories"
    if _is_text(kind):
        return "text"
    numbers = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    if any(is_one(kind) for is_one in numbers):
        return NUMBERS
    return "times" if types.is_temporal(kind) else "other values"


class LabelSpill:
    """A scratch file that takes batches of columns, whose types may vary, and gives labels."""

    def __init__(self, path: Path, names: Sequence[str], owner: str) -> None:
        self._path, self._names, self._owner = path, names, owner
        self._kinds, self.rows = [pa.null()] * len(names), 0
        self._are_categories = [False] * len(names)
        path.write_bytes(b"")

    def write(self, columns: Sequence[Any], rows: int) -> None:
        self.rows += rows
        if not (columns and rows):
            return
        plain = []
        for at, column in enumerate(columns):
            if pa.types.is_dictionary(column.type):  # which would be written again for each batch
                self._are_categories[at], column = True, decoded(column)
            if pa.types.is_null(self._kinds[at]):
                self._kinds[at] = column.type
            plain.append(column)
        table = pa.table(plain, list(map(str, range(len(plain)))))
        with self._path.open("ab") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, LABELS_AT_ONCE)

    def labels(self) -> list[Labels]:
        return [
            labels(name, kind, self.rows, partial(self.batches, at), self._owner, categories)
            for at, (name, kind, categories) in enumerate(
                zip(self._names, self._kinds, self._are_categories, strict=True)
            )
        ]

    def batches(self, at: int) -> Iterator[Any]:
        """Yield what was written of one column."""
        with pa.OSFile(bytes(self._path)) as file:
            while file.tell() < file.size():
                yield from (batch.column(at) for batch in pa.ipc.open_stream(file))
