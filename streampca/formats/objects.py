"""This module reads objects that the caller holds, with the names and labels that they carry.

Their libraries are recognised by duck typing, so that none has to be imported.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core.arrays import (
    Array,
    as_matrix,
    carve,
    check_matrix,
    check_numbers,
    is_dask_array,
)
from streampca.core.blocks import canonical, is_sparse
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.formats import data_arrays
from streampca.formats.conventions.annotated import Annotations, Opened, array_matrix
from streampca.formats.conventions.single_cell import GENE_IDS, is_in_anndata
from streampca.formats.conventions.sparse_groups import open_sparse
from streampca.formats.conventions.unapplied import Declared
from streampca.formats.matrix import Matrix, Reading, Rows
from streampca.formats.tables.table import NUMBERS, Field, spelt, table_matrix
from streampca.sources.axes import Axes
from streampca.sources.dask_arrays import dask_sources
from streampca.sources.memory import ArraySource, HeldSource, array_source
from streampca.sources.source import Read, Rectangle
from streampca.sources.views.decoded import apply_conventions
from streampca.storage.scratch import Scratch


def held_matrix(value: Any, name: str, reading: Reading) -> Matrix:
    """Describe a frame, an AnnData, a `DataArray`, a sparse matrix or any array-like."""
    if (frame := _as_frame(value)) is not None:
        return _frame_matrix(frame, name, reading)
    if column_names(value):
        raise InputError(
            f"{name} is a table of {type(value).__module__.partition('.')[0]}, whose column names "
            "would be lost. Give its to_pandas(), or save it as Parquet."
        )
    attributes, is_xarray = getattr(value, "attrs", {}), is_instance(value, "xarray", "DataArray")
    dataset = f"/{value.name}" if is_xarray and value.name else None
    if is_anndata := is_instance(value, "anndata", "AnnData"):
        values, about = _anndata_matrix(value, name, reading)
        if is_instance(values, "pandas", "DataFrame"):
            return replace(_frame_matrix(values, name, reading), takes_dataset=True)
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
            sources = dask_sources(values.transpose(axes.order).reshape(axes.matrix_shape), name)
        else:
            sources = [array_source(values, name, axes)]
        is_netcdf = is_xarray and values.dtype.kind == "f"
        named = (replace(source, dataset=dataset) for source in sources)
        return [apply_conventions(source, attributes, is_netcdf=is_netcdf) for source in named]

    opener = partial(_open_scipy_sparse, values, name) if is_sparse(values) else open_dense
    return replace(array_matrix(name, shape, about, opener, reading), takes_dataset=is_anndata)


def _as_frame(value: Any) -> Any:
    """Return a pandas frame, a Dask frame or a list of series as a pandas frame, or else None."""
    if is_instance(value, "pandas", "DataFrame"):
        return value
    if is_instance(value, "dask.dataframe", "DataFrame"):
        return value.compute()
    if isinstance(value, list | tuple) and value and is_instance(value[0], "pandas", "Series"):
        is_named = not _is_default(value[0].index)
        return sys.modules["pandas"].DataFrame(list(value)) if is_named else None
    return None


def is_instance(value: Any, module: str, kind: str) -> bool:
    """Tell whether `value` is of the class `module.kind`, without importing the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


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


def series_labels(series: Any, name: str) -> Labels:
    """Return a pandas series or index as labels, masked where its values are missing."""
    if series.dtype.kind == "M":
        zone = getattr(series.dtype, "tz", None)
        return Labels.of(name, series.to_numpy(f"M8[{series.array.unit}]"), zone=zone and str(zone))
    absent = np.asarray(series.isna())
    if base := getattr(series.dtype, "numpy_dtype", None):  # a nullable number, or a string
        is_number = base.kind in "biuf"
        values = series.to_numpy(base, na_value=0) if is_number else series.to_numpy(object)
    else:
        values = np.asarray(series)
    values = np.ma.array(values, mask=absent) if absent.any() else values
    return Labels.of(name, values, are_categories=series.dtype.name == "category")


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameSource(HeldSource):
    """This source reads the columns at `places` of a pandas frame, which is its `array`."""

    places: Array

    def library_bytes(self, rows: int) -> int:
        """Allow for three float64 copies of a block, as pandas slices and converts it."""
        return 24 * rows * self.shape[1]

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            part = self.array.iloc[rows].iloc[:, self.places[columns]]
            block = carve(buffer, part.shape, self.dtype, "F")
            block[...] = part.to_numpy(self.dtype, na_value=np.nan)
            return block

        yield read


def _frame_matrix(frame: Any, name: str, reading: Reading) -> Matrix:
    """Describe a pandas frame as a table, with the levels of its index as row labels."""
    kinds = {"b": NUMBERS, "i": NUMBERS, "u": NUMBERS, "f": NUMBERS, "M": "times", "m": "times"}
    fields = [
        Field(spelt(label), kinds.get(dtype.kind, "text or other objects"))
        for label, dtype in frame.dtypes.items()
    ]
    index = frame.index
    levels = [] if _is_default(index) else [index.get_level_values(n) for n in range(index.nlevels)]
    unnamed = ["index"] if len(levels) == 1 else [f"level_{n}" for n in range(len(levels))]
    level_names = [
        str(level.name or default) for level, default in zip(levels, unnamed, strict=True)
    ]

    def read(places: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
        short = all(dtype in (np.float16, np.float32) for dtype in frame.dtypes.iloc[places])
        dtype = np.dtype(np.float32 if short else np.float64)
        source = FrameSource(
            name=name, shape=(len(frame), len(places)), dtype=dtype, array=frame, places=places
        )
        labels = list(map(series_labels, levels, level_names))
        labels += [series_labels(frame.iloc[:, at], fields[at].name) for at in label_places]
        return Rows([source], labels)

    return table_matrix(name, fields, len(frame), read, reading, index_names=level_names)


def column_names(block: Any) -> tuple[str, ...] | None:
    """Return the column names of any library's frame or table, or None for anything else."""
    if is_instance(block, "xarray", "DataArray"):  # which has an attribute for each coordinate
        return None
    names = getattr(block, "column_names", None) if hasattr(block, "schema") else None
    names = names or getattr(block, "columns", None)
    return tuple(map(spelt, names)) if isinstance(names, Iterable) else None


def _is_default(index: Any) -> bool:
    """Tell whether this is the index that pandas makes up where it is given none."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)
