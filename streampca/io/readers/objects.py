"""This module reads objects that the caller holds, with the names and labels that they carry."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core.arrays import (
    as_matrix,
    check_matrix,
    check_numbers,
    is_dask_array,
)
from streampca.core.blocks import canonical, is_sparse
from streampca.core.labels.labels import Labels
from streampca.core.tensors import readable
from streampca.errors import InputError
from streampca.io.conventions.annotated import Annotations, Opened, array_matrix
from streampca.io.conventions.single_cell import GENE_IDS, is_in_anndata
from streampca.io.conventions.sparse_groups import open_sparse
from streampca.io.conventions.unapplied import Declared
from streampca.io.readers import data_arrays
from streampca.io.readers.frames.pandas_frames import PandasTable, is_default, series_labels
from streampca.io.readers.frames.typed import TypedTable
from streampca.io.readers.libraries import column_names, is_arrow_frame, is_dask_frame, is_instance
from streampca.io.readers.matrix import Matrix, Reading
from streampca.io.sources.dask_blocks import dask_sources
from streampca.io.sources.memory import ArraySource, array_source
from streampca.io.sources.source import Axes
from streampca.io.sources.views import apply_conventions


def held_matrix(value: Any, name: str, reading: Reading) -> Matrix:
    """Describe a frame, an AnnData, a `DataArray`, a sparse matrix or any array-like."""
    if table := _as_table(value, name, reading):
        return table.matrix(reading)
    if column_names(value):
        raise InputError(
            f"{name} is a table of {type(value).__module__.partition('.')[0]}, whose column names "
            "would be lost. Give its to_arrow() or to_pandas(), or save it as Parquet."
        )
    value = readable(value)
    attributes, is_xarray = getattr(value, "attrs", {}), is_instance(value, "xarray", "DataArray")
    dataset = f"/{value.name}" if is_xarray and value.name else None
    if is_anndata := is_instance(value, "anndata", "AnnData"):
        values, about = _anndata_matrix(value, name, reading)
        if is_instance(values, "pandas", "DataFrame"):
            return replace(PandasTable(name, values).matrix(reading), takes_dataset=True)
    elif is_xarray:
        values, attributes, about = data_arrays.described(value, name, reading.gap_numbers)
    else:
        has_type = isinstance(getattr(value, "dtype", None), np.dtype)
        values = value if has_type else as_matrix(value, name)
        about = Annotations(dimensions=(None,) * len(values.shape), declared=Declared(attributes))
    if hasattr(values, "to_memory") or (is_dask_array(values) and is_sparse(values._meta)):
        raise InputError(f"{name} is a sparse matrix that is not in memory. Give its file's path.")
    if is_dask_array(values) and np.isnan(values.shape).any():  # as after a filter
        values = values.copy().compute_chunk_sizes()  # which costs a pass
    shape = tuple(values.shape)
    check_numbers(shape, values.dtype, name)

    def open_dense(axes: Axes) -> Opened:
        if is_dask_array(values):
            matrix = values.transpose(axes.order).reshape(axes.matrix_shape)
            sources = dask_sources(matrix, name, reading.options.client)
        else:
            sources = [array_source(values, name, axes)]
        is_netcdf = is_xarray and values.dtype.kind == "f"
        named = (replace(source, dataset=dataset) for source in sources)
        return [apply_conventions(source, attributes, is_netcdf=is_netcdf) for source in named]

    opener = partial(_open_scipy_sparse, values, name) if is_sparse(values) else open_dense
    return replace(array_matrix(name, shape, about, opener, reading), takes_dataset=is_anndata)


def _as_table(value: Any, name: str, reading: Reading) -> TypedTable | None:
    """Return a frame of any library, a series of vectors or a list of named series as a table."""
    if is_instance(value, "pandas", "DataFrame"):
        return PandasTable(name, value)
    if is_instance(value, "pandas", "Series"):
        return table if (table := PandasTable(name, value.to_frame())).vectors else None
    if is_dask_frame(value) or is_instance(value, "dask.dataframe", "Series"):
        from streampca.io.readers.frames.dask_frames import DaskTable

        frame = value if value.ndim > 1 else value.to_frame()
        return DaskTable(name, frame, reading.options.client)
    if is_arrow_frame(value) or is_instance(
        value, "streampca.io.readers.frames.batches", "RecordBatches"
    ):
        from streampca.io.readers.frames.arrow_frames import ArrowFrame
        from streampca.io.readers.frames.batches import batches_of

        return ArrowFrame(name, batches_of(value, name))
    is_listed = isinstance(value, list | tuple) and value
    if is_listed and is_instance(value[0], "pandas", "Series") and not is_default(value[0].index):
        return PandasTable(name, sys.modules["pandas"].DataFrame(list(value)))
    return None


def _open_scipy_sparse(values: Any, name: str, axes: Axes) -> Opened:
    check_matrix(values.shape, values.dtype, name)
    matrix = values if values.format in ("csr", "csc") else canonical(values, name, copy=True)
    vectors = [
        ArraySource(name=name, shape=(len(each), 1), dtype=each.dtype, array=each[:, None])
        for each in (matrix.indptr, matrix.indices, matrix.data)
    ]
    return open_sparse(name, matrix.shape, vectors, int(matrix.format == "csc"), axes)


def _anndata_matrix(data: Any, name: str, reading: Reading) -> tuple[Any, Annotations]:
    """Return the chosen matrix of an AnnData object, and what is known of its axes."""
    path = anndata_path(reading)
    part, _, key = path.partition("/")
    owner = data.raw if path in ("raw/X", "raw.X") else data
    if part in ("layers", "obsm"):
        values = getattr(data, part).get(key)
    else:
        values = owner.X if owner is not None and (path == "X" or owner is not data) else None
    if values is None:
        raise InputError(
            f"{name} has no {path}. Give dataset= one that it has, such as layers/counts."
        )
    about = anndata_annotations(data, owner.var, is_x=path == "X")
    return values, replace(about, dimensions=("obs", None)) if part == "obsm" else about


def anndata_path(reading: Reading) -> str:
    """Return the path to read in an AnnData object: the one asked for, the model's, or X."""
    recorded = reading.preferred if is_in_anndata(reading.preferred) else None
    return (reading.options.dataset or recorded or "X").strip("/")


def anndata_annotations(data: Any, var: Any, is_x: bool = True) -> Annotations:
    """Describe the axes of an AnnData object, whose genes are those of the frame `var`."""
    frames = {"obs": data.obs, "var": var}

    def find(name: str, along: tuple[str | None, ...]) -> Labels | None:
        (dimension,) = along
        frame, column = frames.get(str(dimension), {}), name.removeprefix(f"{dimension}/")
        return series_labels(frame[column], column) if column in frame else None

    names = [
        replace(series_labels(frame.index, f"{each}_names"), dimensions=(each,))
        for each, frame in frames.items()
    ]
    is_logged = is_x and "log1p" in data.uns
    ids = next(filter(None, (find(each, ("var",)) for each in GENE_IDS)), None)
    return Annotations(
        dimensions=("obs", "var"),
        coordinates=names,
        find=find,
        findable=lambda: [str(column) for frame in frames.values() for column in frame],
        ids=ids and replace(ids, dimensions=("var",)),
        is_logged=is_logged,
    )


def check_same_order(given: Any, data: Any, option: str) -> None:
    """Refuse a series whose index has the input's row labels in another order.

    Values from Python are matched to the rows by position, so they would be misaligned in silence.
    """
    if is_instance(given, "xarray", "DataArray") and given.ndim == 1:
        index, own = (getattr(each, "indexes", {}).get(given.dims[0]) for each in (given, data))
    elif is_instance(given, "pandas", "Series"):
        index, own = given.index, getattr(getattr(data, "obs", data), "index", None)
    else:
        return
    if index is None or own is None or not is_instance(own, "pandas", "Index") or index.equals(own):
        return
    if len(index) == len(own) and index.isin(own).all():
        raise InputError(
            f"{option} has the labels of the input's rows in another order. Reorder it like them."
        )
