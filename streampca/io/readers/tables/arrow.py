"""This module converts Arrow's arrays to NumPy's. Importing it imports pyarrow."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError, missing_extra

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pa_csv
    import pyarrow.parquet as pq
except ImportError:
    raise missing_extra("Parquet or CSV", "tables") from None

pa.array([])  # Arrow imports pandas, if it is there, on first use. The budget has to see that.

__all__ = ["as_numpy", "decoded", "labels", "number_type", "numbers", "pa", "pa_csv", "pc", "pq"]


def number_type(types: Iterable[Any]) -> np.dtype[Any]:
    """Return a float type that holds all these Arrow types exactly, where one can.

    It is a float even for integers, since any value may be null.
    """
    short = all(
        pa.types.is_null(kind) or kind == pa.float32() or kind.bit_width <= 16 for kind in types
    )
    return np.dtype(np.float32 if short else np.float64)


def numbers(column: Any) -> Array:
    """Return a column of numbers as a NumPy array, with NaN for nulls."""
    kind = column.type
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        # Arrow's own cast of a decimal is not always the nearest float.
        column = (column.cast(pa.string()) if pa.types.is_decimal(kind) else column).cast("f8")
    return as_numpy(column)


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
    else:
        items = column.to_pylist()
        values = np.array(
            [item.hex() if isinstance(item, bytes) else str(item) for item in items], TEXT
        )
    return np.ma.array(values, mask=absent) if column.null_count else values


def as_numpy(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))
