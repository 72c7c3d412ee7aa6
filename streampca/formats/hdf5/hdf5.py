"""This module walks the tree of an HDF5 or NetCDF 4 file, and follows its links to the data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import h5py

from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT
from streampca.errors import InputError
from streampca.formats import store_matrix
from streampca.formats.catalog import Listed
from streampca.formats.hdf5 import hdf5_tables
from streampca.formats.hdf5.hdf5_chunks import dataset_source
from streampca.formats.hdf5.hdf5_files import open_file
from streampca.formats.hdf5.hdf5_storage import Storage, examine, filters_of, stacked_members
from streampca.formats.matrix import Matrix, Reading
from streampca.formats.store import Node, Store, block_slices
from streampca.formats.tables.table import Field
from streampca.sources.axes import Axes
from streampca.sources.source import Source, stamp_in
from streampca.sources.views.decoded import apply_conventions
from streampca.storage.places import LocalPlace, Place, Watched


def list_arrays(place: Place) -> list[Listed]:
    with open_file(place) as file:
        return store_matrix.list_arrays(Hdf5Store(place, file))


def open_matrix(place: Place, reading: Reading) -> Matrix:
    with open_file(place) as file:
        return store_matrix.open_matrix(Hdf5Store(place, file), reading)


class Hdf5Store(Store):
    """This store reads an open HDF5 file, which its caller owns and closes."""

    def __init__(self, place: Place, file: h5py.File) -> None:
        self.place, self._file, self._watched = place, file, Watched.of(place)

    def node(self, path: str) -> Node | None:
        found = self._file.get(path)  # None if a link leads nowhere
        if isinstance(found, h5py.Dataset):
            return Node(path, found.attrs, found.shape or (), _dtype(found), _dimensions(found))
        return Node(path, found.attrs) if isinstance(found, h5py.Group) else None

    def listing(self) -> list[Listed]:
        """List each dataset once, whatever its links, and skip NetCDF's bare dimensions."""
        arrays, seen = [], set()

        def visit(name: str) -> None:
            found = self._file.get(name)
            if isinstance(found, h5py.Dataset) and found.id not in seen:
                seen.add(found.id)
                if not Node(name, found.attrs).is_bare_dimension:
                    arrays.append(_listed(f"/{name}", found))

        self._file.visit_links(visit)
        return arrays

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        file, dataset = self._file, self._file[node.path]
        parts = _stored_sources(file, dataset, axes.sample, self.place, (self._watched,))
        # The unmapped parts of a virtual dataset have a note of their own.
        fill = None if dataset.is_virtual else dataset.fillvalue
        stamp, is_netcdf = stamp_in(file.attrs), "DIMENSION_LIST" in dataset.attrs
        return [
            apply_conventions(replace(part, stamp=stamp), dataset.attrs, fill, is_netcdf=is_netcdf)
            for part in parts
        ]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        """Yield a dataset in blocks of whole chunks, from a handle of its own.

        A wide value, such as a long string or a record, counts as one value for every 64 bytes.
        """
        with open_file(self.place) as file:
            dataset = file[path]
            values = dataset.fields(field) if field else dataset
            chunk_rows = dataset.chunks[0] if dataset.chunks else 1
            row_values = math.prod(dataset.shape[1:]) * max(dataset.dtype.itemsize // 64, 1)
            for rows in block_slices(len(dataset), chunk_rows, row_values):
                yield values[rows]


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

    members = stacked_members(dataset, place) if sample[0] == 0 and dataset.ndim > 1 else None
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
