"""The reader of HDF5 and NetCDF 4, which walks a file's tree and follows its links to the data."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from streampca.core.arrays import Array, check_numbers
from streampca.core.labels.labels import TEXT, text_lengths
from streampca.errors import InputError
from streampca.io.conventions.choosing import array_at, arrays_in, requested_array
from streampca.io.conventions.store import Node, Store, block_slices
from streampca.io.labelled import Field, LabelledArray, Listed, Request, check_depth, is_too_deep
from streampca.io.readers import hdf5_tables
from streampca.io.readers.hdf5_chunks import dataset_source
from streampca.io.readers.hdf5_storage import (
    Storage,
    examine,
    fill_of,
    filters_of,
    open_file,
    read_rows,
    stacked_members,
    unwritten_in,
)
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Axes, Source, stamp_in
from streampca.io.sources.views import apply_conventions
from streampca.sizes import SIZES
from streampca.storage.places import LocalPlace, Place, Watched

_TEXTS_AT_ONCE = 1024  # few, since the next may be far longer than the last


def read(place: Place, request: Request) -> LabelledArray:
    with ExitStack() as exits:
        array = requested_array(Hdf5Store(place, exits.enter_context(open_file(place))), request)
        return replace(array, close=exits.pop_all().close)


def list_arrays(place: Place) -> list[Listed]:
    with open_file(place) as file:
        return arrays_in(Hdf5Store(place, file))


def describe_open(dataset: h5py.Dataset, name: str) -> LabelledArray:
    """Describe an open dataset, such as one in memory, as its file's path would."""
    check_numbers(dataset.shape or (), _dtype(dataset), name)
    store = _OpenHdf5(dataset, name)
    return array_at(store, store.own)


class Hdf5Store(Store):
    """This store reads an open HDF5 file, which its caller owns and closes."""

    def __init__(self, place: Place, file: h5py.File) -> None:
        self.place, self._file, self._watched = place, file, Watched.of(place)

    def node(self, path: str) -> Node | None:
        found = self._at(path)
        if isinstance(found, h5py.Dataset):
            return _array_node(path, found)
        return Node(path, found.attrs) if isinstance(found, h5py.Group) else None

    def listing(self) -> list[Listed]:
        """List each dataset once, whatever its links, and skip NetCDF's bare dimensions."""
        arrays, seen = [], set()

        names: list[str] = []

        def note(name: str) -> bool | None:
            names.append(name)
            return is_too_deep(name) or None  # which ends the walk

        self._file.visit_links(note)
        check_depth(names[-1] if names else "", self.place)
        for name in names:
            found = self._at(name)
            if isinstance(found, h5py.Dataset) and found.id not in seen:
                seen.add(found.id)
                if not Node(name, found.attrs).is_bare_dimension:
                    arrays.append(_listed(f"/{name}", found))
        return arrays

    def _at(self, path: str) -> Any:
        """Return what lies at a path, or None if a link leads nowhere or round in a circle."""
        try:
            return self._file.get(path)
        except RuntimeError as error:
            if "too many links" not in str(error):
                raise
            return None

    def names_in(self, path: str) -> list[str]:
        return [name for name in self._file[path] if isinstance(name, str)]

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        file, dataset = self._file, self._file[node.path]
        parts = _stored_sources(file, dataset, axes.sample, self.place, (self._watched,))
        return [_with_conventions(part, dataset, file) for part in parts]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        with open_file(self.place) as file:
            yield from _blocks(file[path], field)


class _OpenHdf5(Hdf5Store):
    """This store reads through the caller's own handle, where the file cannot be opened again."""

    def __init__(self, dataset: h5py.Dataset, name: str) -> None:
        self._file, self._dataset, self._name = dataset.file, dataset, name
        self.own = _array_node(dataset.name or "/", dataset)

    def name_of(self, node: Node) -> str:
        return self._name if node.path == self.own.path else f"{node.path} beside {self._name}"

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        dataset, source = self._dataset, array_source(self._dataset, self._name, axes)
        source = replace(source, dataset=dataset.name, notes=unwritten_in(dataset, self._name))
        return [_with_conventions(source, dataset, self._file)]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        return _blocks(self._file[path], field)


def _array_node(path: str, dataset: h5py.Dataset) -> Node:
    return Node(path, dataset.attrs, dataset.shape or (), _dtype(dataset), _dimensions(dataset))


def _with_conventions(stored: Source, dataset: h5py.Dataset, file: h5py.File) -> Source:
    """Decode a dataset's source. Its dimension scales alone do not make it NetCDF's.

    NetCDF's default fill for floats is never data, but those for integers are saturated values.
    """
    attributes, dtype = dataset.attrs, dataset.dtype
    has_scales = "DIMENSION_LIST" in attributes
    is_netcdf = has_scales and (dtype.kind == "f" or "_NCProperties" in dataset.file.attrs)
    revised = has_scales and not is_netcdf and dtype.itemsize > 1 and "_FillValue" not in attributes
    # The unmapped parts of a virtual dataset have a note of their own.
    fill = None if dataset.is_virtual else fill_of(dataset)
    stored = replace(stored, stamp=stamp_in(file.attrs), revised=revised)
    return apply_conventions(stored, attributes, fill, is_netcdf=is_netcdf)


def _blocks(dataset: h5py.Dataset, field: str | None) -> Iterator[Array]:
    """Yield a dataset in blocks of whole chunks.

    A wide value, such as a long string or a record, counts as one value for every 64 bytes. Text
    of any length is instead read in blocks that grow for as long as they stay small.
    """
    if not dataset.shape:
        yield np.atleast_1d(dataset[()])
        return
    if dataset.dtype.kind == "O" and dataset.ndim == 1:
        start, count = 0, 16
        while len(block := dataset[start : start + count]):
            yield block
            fitting = (
                len(block)
                * SIZES.label_characters_at_once
                // max(int(text_lengths(block).sum()), 1)
            )
            start, count = start + count, max(min(4 * count, fitting, _TEXTS_AT_ONCE), 1)
        return
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    row_values = math.prod(dataset.shape[1:]) * max(dataset.dtype.itemsize // 64, 1)
    for rows in block_slices(len(dataset), chunk_rows, row_values):
        yield read_rows(dataset, rows, field)


def _listed(name: str, dataset: h5py.Dataset) -> Listed:
    """Describe a dataset for the listing. A vector of records is described as a table."""
    filters = ", ".join(filter_name.split()[0] for _, filter_name in filters_of(dataset))
    encoding = "virtual" if dataset.is_virtual else filters
    if _dtype(dataset).names and dataset.ndim == 1:
        columns = hdf5_tables.compound_columns(name, dataset.dtype)
        fields = [Field(column.name, column.holds) for column in columns]
        return Listed.of_table(name, len(dataset), fields, encoding)
    shape, dimensions = dataset.shape or (), _dimensions(dataset)
    return Listed.of(name, shape, _dtype(dataset), dimensions, dataset.chunks, encoding)


def _dtype(dataset: h5py.Dataset) -> Any:
    """Return a dataset's type, or `TEXT` if NumPy has no match for it."""
    try:
        return dataset.dtype
    except TypeError:  # as for HDF5's own time type
        return TEXT


def _dimensions(dataset: h5py.Dataset) -> tuple[str | None, ...]:
    """Return the name of each axis, or an empty tuple if the dataset names none.

    NetCDF names axes by attaching dimension scales, and plain HDF5 may label them.
    """
    attributes, rank = dataset.attrs, len(dataset.shape or ())
    if rank and attributes.get("CLASS") == b"DIMENSION_SCALE":
        return (dataset.name.rpartition("/")[2], *[None] * (rank - 1))
    if "DIMENSION_LIST" not in attributes and "DIMENSION_LABELS" not in attributes:
        return ()

    def name_of_axis(axis: Any) -> str | None:
        try:
            return str(axis[0].name).rpartition("/")[2]
        except (RuntimeError, OSError, KeyError, IndexError):  # none attached, or one since removed
            return axis.label or None

    return tuple(map(name_of_axis, dataset.dims))


def _stored_sources(
    file: h5py.File,
    dataset: h5py.Dataset,
    sample: tuple[int, ...],
    place: Place,
    watched: tuple[Watched, ...],
) -> list[Source]:
    """Return a dataset's source, or one for each member if it is a virtual stack of datasets.

    The values are as stored, before any convention is applied. `sample` holds the axes that run
    over the rows, and `watched` the files that were passed through to reach the dataset.
    """
    if dataset.file.filename != file.filename:
        if not isinstance(place, LocalPlace):
            raise InputError(f"{place} links to another file for its data. Give that file's URL.")
        place = LocalPlace.of(dataset.file.filename)  # reached through an external link
        watched = (*watched, Watched.of(place))
    storage = Storage()
    examine(dataset, place, storage)

    members = stacked_members(dataset, place) if sample[:1] == (0,) and dataset.ndim > 1 else None
    if members is None:
        return [dataset_source(dataset, Axes(dataset.shape, sample), place, storage, watched)]
    sources = []
    for member_place, member_name in members:
        with open_file(member_place) as file:
            member_watched = (*watched, Watched.of(member_place))
            sources += _stored_sources(
                file, file[member_name], sample, member_place, member_watched
            )
    return sources
