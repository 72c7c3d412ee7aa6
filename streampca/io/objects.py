"""Other libraries' objects: which adapter each has, and the results that an adapter wraps.

An adapter is a module in `adapters`, which is imported only for an object of its library:

``describe(value, name, request, client)``
    Returns the `LabelledArray`. `client` is a Dask client, or None.
``wrap(value, results)``
    Optional. Returns `Results` as an object like `value`, with its labels.
``map_blocks(value, score, sample_axes, labelled)``
    For a library that has lazy objects. Returns a lazy result, after a trial on few rows or none.
``variables(value, request)``
    Optional. Names the arrays to read side by side when none is named.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats, is_dask_array
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import Labels
from streampca.io.labelled import column_name
from streampca.io.writers.writer import unique_names

# Each library's module, its classes, and their adapter. Anything else is taken for an array.
_ADAPTERS = (
    ("pandas", ("DataFrame", "Series"), "pandas"),
    ("xarray", ("DataArray", "Dataset"), "xarray"),
    ("anndata", ("AnnData",), "anndata"),
    ("dask.array", ("Array",), "dask_arrays"),
    ("dask.dataframe", ("DataFrame", "Series"), "dask_frames"),
    ("h5py", ("Dataset",), "open_files"),
    ("netCDF4", ("Variable",), "open_files"),
    ("zarr", ("Array",), "open_files"),
    ("polars", ("DataFrame", "LazyFrame"), "arrow"),
    ("duckdb", ("DuckDBPyRelation", "DuckDBPyConnection"), "arrow"),
    ("pyarrow", ("Array", "ChunkedArray"), "arrow"),
    ("pyarrow.dataset", ("Dataset", "Scanner"), "arrow"),
    ("datasets", ("Dataset", "IterableDataset"), "arrow"),
    ("pyiceberg.table", ("DataScan",), "arrow"),
    ("streampca.io.adapters.arrow", ("RecordBatches",), "arrow"),
)
# These stand for a table's current files, which the module of `storage.lakes` lists.
_LOGGED = (("deltalake", "DeltaTable", "delta"), ("pyiceberg.table", "Table", "iceberg"))
_HELD_BY_ARROW = ("Table", "RecordBatch", "Array", "ChunkedArray")

TRIAL_ROWS = 64  # of a lazy frame, where only values tell whether a column holds vectors


def adapter_of(value: Any) -> Any:
    """Import and return the adapter for an object."""
    return import_module(f"streampca.io.adapters.{_adapter_name(value)}")


def _adapter_name(value: Any) -> str:
    if type(value) is np.ndarray:
        return "arrays"
    for module, kinds, adapter in _ADAPTERS:
        if module in sys.modules and any(is_instance(value, module, kind) for kind in kinds):
            return adapter
    if isinstance(value, list | tuple) and value and is_instance(value[0], "pandas", "Series"):
        return "pandas"
    is_frame = hasattr(type(value), "__arrow_c_stream__") and not hasattr(type(value), "dtype")
    return "arrow" if is_frame and not log_reader_of(value) else "arrays"


def is_instance(value: Any, module: str, kind: str) -> bool:
    """Tell whether `value` is of the class `module.kind`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def log_reader_of(value: Any) -> str | None:
    """Name the reader of the log, if `value` is a library's object for a table that has one."""
    return next((name for module, kind, name in _LOGGED if is_instance(value, module, kind)), None)


def is_arrow_frame(value: Any) -> bool:
    """Tell whether `value` is read as Arrow's record batches, as pandas is not."""
    return _adapter_name(value) == "arrow"


def is_xarray(value: Any) -> bool:
    return is_instance(value, "xarray", "DataArray") or is_instance(value, "xarray", "Dataset")


def is_dask_frame(value: Any) -> bool:
    return is_instance(value, "dask.dataframe", "DataFrame")


def is_on_dask(value: Any) -> bool:
    return is_dask_array(value) or is_dask_frame(value) or (is_xarray(value) and bool(value.chunks))


def is_lazy(value: Any) -> bool:
    """Tell whether `value` computes its rows only when they are asked for."""
    if not is_arrow_frame(value):
        return is_on_dask(value)
    is_held = any(is_instance(value, "pyarrow", kind) for kind in _HELD_BY_ARROW)
    return not (is_held or is_instance(value, "polars", "DataFrame"))


def column_names(block: Any) -> tuple[str, ...] | None:
    """Return the column names of any library's frame or table, or None for anything else."""
    if is_instance(block, "xarray", "DataArray"):  # which has an attribute for each coordinate
        return None
    names = getattr(block, "column_names", None) if hasattr(block, "schema") else None
    names = names or getattr(block, "columns", None)
    return tuple(map(column_name, names)) if isinstance(names, Iterable) else None


@dataclass(frozen=True, kw_only=True)
class Results:
    """Scores or restored rows in memory, with all that it takes to label them.

    Attributes
    ----------
    name
        "scores", or "data" for restored rows.
    matrix
        A row for each of the input's that was kept: the values, and then any T² and SPE.
    columns
        Of the values.
    diagnostics
        Named vectors and limits, which a labelled result holds in place of the values.
    attributes
        For a labelled result that has room for them.
    labels
        Of the rows.
    kept
        The rows' positions in the input, if conditions have left some out.
    sample_dimensions, is_turned
        The names of the input's sample axes, and whether it is a table of samples in columns.
    """

    name: str
    matrix: Floats
    columns: Columns
    diagnostics: Mapping[str, Any]
    attributes: Mapping[str, Any]
    labels: Sequence[Labels]
    kept: Array | None
    sample_dimensions: tuple[str | None, ...]
    is_turned: bool

    def as_columns(self) -> dict[str, Array]:
        """Return what a labelled frame holds besides the labels, by column name."""
        if self.diagnostics:
            rows = len(self.matrix)
            return {name: np.broadcast_to(each, rows) for name, each in self.diagnostics.items()}
        names = self.columns.names or map(str, range(len(self.columns)))
        return dict(zip(unique_names(names, []), self.matrix.T, strict=True))


# Scores one block of a lazy object, given its name. That is "" for the trial, which alone warns.
Score = Callable[[Any, str], Results]


def label_values(labels: Labels) -> Array:
    """Return labels as an array that a frame can take, with None for any that is missing."""
    values = labels.values()
    return np.array(values.tolist(), object) if np.ma.is_masked(values) else np.ma.getdata(values)
