"""This module says what the columns of an Arrow schema hold, and makes matrices of them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.io.readers.frames.typed import SPARK_VECTOR, VECTORS, Taken, TypedTable
from streampca.io.readers.matrix import ROW_LABELS
from streampca.io.readers.tables import arrow
from streampca.io.readers.tables.arrow import pa, pc
from streampca.io.readers.tables.table import NUMBERS, Field
from streampca.sizes import SIZES

IS_LABEL = {b"streampca": b"row labels"}  # the metadata of a field that is no data
BYTES_A_BATCH_VALUE = 48  # with its levels, and what Arrow's growing buffers leave behind


class ArrowTable(TypedTable):
    """This is a table with an Arrow schema, in a file or not."""

    def __init__(self, name: str, schema: Any, rows: int | None) -> None:
        self.name, self.schema, self.rows = name, schema, rows
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"{name} has several columns of one name. Rename all but one.")
        pandas = schema.pandas_metadata or {}
        index = pandas.get("index_columns", [])
        by_pandas = {each.get("field_name"): each for each in pandas.get("columns", [])}
        self.fields = [
            Field(each.name, _column_holds(each, by_pandas.get(each.name, {}), index))
            for each in schema
        ]
        self._ranges = [each for each in index if isinstance(each, dict)]

    def dtype(self, taken: Taken) -> np.dtype[Any]:
        kinds = [self.schema.field(place).type for place in taken.places]
        return vector_type(kinds[0]) if taken.is_vectors else arrow.number_type(kinds)

    def name_of(self, taken: Taken) -> str:
        column, owner = self.fields[taken.places[0]].name, self.name.replace("The ", "the ", 1)
        return f"{column} in {owner}" if taken.is_vectors else self.name

    def label_name(self, place: int) -> str:
        name = self.fields[place].name
        return "index" if name == "__index_level_0__" else name

    def range_labels(self, rows: int) -> Iterator[Labels]:
        """Yield any index that is a range, which pandas stores only in its metadata."""
        for each in self._ranges:
            numbers = range(each["start"], each["stop"], each["step"])
            if len(numbers) == rows and (each["name"] or numbers != range(rows)):
                yield Labels.of_range(str(each["name"] or "index"), numbers)


def batch_rows(taken: Taken) -> int:
    """Return how many rows to convert at once. Each column of each batch takes a call."""
    return max(SIZES.arrow_batch_values // taken.width, 1 if taken.is_vectors else 256)


def matrix_of(
    columns: Sequence[Any], taken: Taken, dtype: np.dtype[Any], name: str, first_row: int
) -> Array:
    """Return a batch's columns as a matrix, with NaN for nulls. The last two are for errors."""
    if taken.is_vectors:
        return _vectors(columns[0], taken.width, dtype, name, first_row)
    values = np.empty((len(columns[0]), taken.width), dtype, "F")
    for place, column in enumerate(columns):
        values[:, place] = arrow.numbers(column)
    return values


def vector_type(kind: Any) -> np.dtype[Any]:
    kind = _stored_type(kind)
    return arrow.number_type([(kind["values"].type if _is_spark(kind) else kind).value_type])


def first_length(kind: Any, columns: Iterable[Any]) -> int:
    """Return the length of the first vector in some batches of a column, or 0 if all are null."""
    if pa.types.is_fixed_size_list(kind := _stored_type(kind)):
        return int(kind.list_size)
    for column in columns:
        if len(lengths := _lengths(_stored(column)).drop_null()):
            return int(lengths[0].as_py())
    return 0


def _vectors(column: Any, width: int, dtype: np.dtype[Any], name: str, first_row: int) -> Array:
    column = _stored(column)
    lengths = arrow.as_numpy(_lengths(column).fill_null(width))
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
        present = arrow.numbers(column.flatten()).reshape(-1, width)
    if not column.null_count:
        return present.astype(dtype, copy=False)
    values = np.full((len(column), width), np.nan, dtype)
    values[arrow.as_numpy(column.is_valid())] = present
    return values


def _spark_vectors(column: Any, width: int, name: str) -> Array:
    """Return Spark ML's vectors, of which those of type 0 are sparse, as dense rows."""
    is_sparse = arrow.as_numpy(column.field("type")) == 0
    dense, sparse = column.filter(~is_sparse), column.filter(is_sparse)
    values = np.zeros((len(column), width))
    values[~is_sparse] = arrow.numbers(dense.field("values").flatten()).reshape(-1, width)
    if len(sparse):
        stored, places = sparse.field("values"), arrow.as_numpy(sparse.field("indices").flatten())
        rows = np.flatnonzero(is_sparse).repeat(arrow.as_numpy(stored.value_lengths()))
        if len(places) != len(rows) or not ((places >= 0) & (places < width)).all():
            raise InputError(f"{name} has a sparse vector whose indices do not fit. Make it again.")
        values[rows, places] = arrow.numbers(stored.flatten())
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
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "text"
    numbers = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    if any(is_one(kind) for is_one in numbers):
        return NUMBERS
    return "times" if types.is_temporal(kind) else "other values"
