"""The adapter for anything that is sliced like a NumPy array, and for SciPy's sparse matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from streampca.core.arrays import (
    as_matrix,
    canonical,
    check_matrix,
    check_numbers,
    is_dask_array,
    is_sparse,
    readable,
)
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.io.conventions.single_cell import open_sparse
from streampca.io.labelled import (
    NUMBERS,
    ROW_LABELS,
    Field,
    LabelledArray,
    Opened,
    Request,
    Rows,
    Table,
    Taken,
)
from streampca.io.objects import column_names
from streampca.io.sources.dask_blocks import dask_sources
from streampca.io.sources.memory import ArraySource, array_source
from streampca.io.sources.source import Axes
from streampca.io.sources.views import apply_conventions
from streampca.storage.disk import Scratch


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    if column_names(value):
        raise InputError(
            f"{name} is a table of {type(value).__module__.partition('.')[0]}, whose column names "
            "would be lost. Give its to_arrow() or to_pandas(), or save it as Parquet."
        )
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if is_list and hasattr(value[0], "_fields") and request.revision >= 2:
        return _NamedRows(name, value).as_array()
    value = readable(value)
    has_type = isinstance(getattr(value, "dtype", None), np.dtype)
    values, attributes = value if has_type else as_matrix(value, name), getattr(value, "attrs", {})
    return replace(held_array(values, name, client, attributes), attributes=attributes)


class _NamedRows(Table):
    """A list of named tuples, as `itertuples` and database drivers give them."""

    def __init__(self, name: str, rows: Sequence[Any]) -> None:
        self.name, self.rows, names = name, len(rows), rows[0]._fields
        if any(getattr(row, "_fields", None) != names for row in rows):
            raise InputError(f"{name} has rows with other fields than the first. Make them alike.")
        self._columns = list(zip(*rows, strict=True))
        self.fields = [
            Field(each, ROW_LABELS if (at, each) == (0, "Index") else _holds(self._columns[at]))
            for at, each in enumerate(names)
        ]

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        values = np.array([self._columns[at] for at in taken.places], np.float64).T
        labels = [
            Labels.of(self.fields[at].name, np.array(self._columns[at])) for at in label_places
        ]
        return Rows([array_source(values, self.name, Axes(values.shape))], labels)


def _holds(cells: Sequence[Any]) -> str:
    are_numbers = all(each is None or isinstance(each, Real | Decimal | np.bool_) for each in cells)
    return NUMBERS if are_numbers else "text or other objects"


def held_array(
    values: Any,
    name: str,
    client: Any,
    packing: Mapping[str, Any],
    *,
    dataset: str | None = None,
    is_netcdf: bool = False,
) -> LabelledArray:
    """Describe bare values that are dense, sparse or Dask's.

    Parameters
    ----------
    packing
        The CF attributes by which dense values are still to be decoded.
    dataset
        Their name, for the model to record.
    is_netcdf
        Whether NetCDF's default fill value marks missing ones.
    """
    if hasattr(values, "to_memory") or (is_dask_array(values) and is_sparse(values._meta)):
        raise InputError(f"{name} is a sparse matrix that is not in memory. Give its file's path.")
    if is_dask_array(values) and np.isnan(values.shape).any():  # as after a filter
        values = values.copy().compute_chunk_sizes()  # which costs a pass
    check_numbers(shape := tuple(values.shape), values.dtype, name)

    def open_dense(axes: Axes) -> Opened:
        if is_dask_array(values):
            matrix = values.transpose(axes.order).reshape(axes.matrix_shape)
            sources = dask_sources(matrix, name, client)
        else:
            sources = [array_source(values, name, axes)]
        named = (replace(source, dataset=dataset) for source in sources)
        return [apply_conventions(source, packing, is_netcdf=is_netcdf) for source in named]

    opener = partial(_open_scipy_sparse, values, name) if is_sparse(values) else open_dense
    return LabelledArray(name=name, shape=shape, open=opener)


def _open_scipy_sparse(values: Any, name: str, axes: Axes) -> Opened:
    check_matrix(values.shape, values.dtype, name)
    matrix = values if values.format in ("csr", "csc") else canonical(values, name, copy=True)
    vectors = [
        ArraySource(name=name, shape=(len(each), 1), dtype=each.dtype, array=each[:, None])
        for each in (matrix.indptr, matrix.indices, matrix.data)
    ]
    return open_sparse(name, matrix.shape, vectors, int(matrix.format == "csc"), axes)
