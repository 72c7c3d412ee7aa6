"""This module recognises other libraries' objects, without importing any of the libraries."""

import sys
from collections.abc import Iterable
from typing import Any

from streampca.io.readers.tables.table import spelt

_ARROW_FRAMES = {
    "polars": ("LazyFrame",),
    "duckdb": ("DuckDBPyRelation", "DuckDBPyConnection"),
    "pyarrow": ("Array", "ChunkedArray"),
    "pyarrow.dataset": ("Dataset", "Scanner"),
}


def is_instance(value: Any, module: str, kind: str) -> bool:
    """Tell whether `value` is of the class `module.kind`."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_arrow_frame(value: Any) -> bool:
    """Tell whether `value` gives its rows as Arrow's batches. pandas has a door of its own."""
    if any(
        is_instance(value, name, each) for name, kinds in _ARROW_FRAMES.items() for each in kinds
    ):
        return True
    is_series, is_pandas = hasattr(type(value), "dtype"), is_instance(value, "pandas", "DataFrame")
    return hasattr(type(value), "__arrow_c_stream__") and not (is_series or is_pandas)


def is_xarray(value: Any) -> bool:
    return is_instance(value, "xarray", "DataArray") or is_instance(value, "xarray", "Dataset")


def is_dask_frame(value: Any) -> bool:
    return is_instance(value, "dask.dataframe", "DataFrame")


def column_names(block: Any) -> tuple[str, ...] | None:
    """Return the column names of any library's frame or table, or None for anything else."""
    if is_instance(block, "xarray", "DataArray"):  # which has an attribute for each coordinate
        return None
    names = getattr(block, "column_names", None) if hasattr(block, "schema") else None
    names = names or getattr(block, "columns", None)
    return tuple(map(spelt, names)) if isinstance(names, Iterable) else None
