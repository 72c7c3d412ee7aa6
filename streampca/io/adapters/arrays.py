"""The adapter for anything that is sliced like a NumPy array, and for SciPy's sparse matrices."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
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
from streampca.errors import InputError
from streampca.io.conventions.single_cell import open_sparse
from streampca.io.labelled import LabelledArray, Opened, Request
from streampca.io.objects import column_names
from streampca.io.sources.dask_blocks import dask_sources
from streampca.io.sources.memory import ArraySource, array_source
from streampca.io.sources.source import Axes
from streampca.io.sources.views import apply_conventions


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    if column_names(value):
        raise InputError(
            f"{name} is a table of {type(value).__module__.partition('.')[0]}, whose column names "
            "would be lost. Give its to_arrow() or to_pandas(), or save it as Parquet."
        )
    value = readable(value)
    has_type = isinstance(getattr(value, "dtype", None), np.dtype)
    values, attributes = value if has_type else as_matrix(value, name), getattr(value, "attrs", {})
    return replace(held_array(values, name, client, attributes), attributes=attributes)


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
