"""From whatever the user gave as input to its rows."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, cast

import h5py

from streampca.core.arrays import is_dask_array
from streampca.errors import InputError
from streampca.sources import paths
from streampca.sources.catalog import Listed
from streampca.sources.conventions import apply_conventions
from streampca.sources.dask_arrays import dask_sources
from streampca.sources.memory import array_source
from streampca.sources.places import LocalPlace, Place, read_range
from streampca.sources.source import Source, reading
from streampca.sources.stream import Stream

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Held(NamedTuple):
    """An array that the caller passed as an object."""

    name: str
    array: Any


Input = Place | Held


class Format(Protocol):
    """What the module of each format defines."""

    def list_arrays(self, place: Place) -> list[Listed]: ...

    def open_sources(
        self, place: Place, dataset: str | None, preferred: str | None
    ) -> list[Source]:
        """The array `dataset`; without that, `preferred` if it is there, or the only candidate."""


def find_inputs(data: Any) -> list[Input] | Stream:
    """`data` is a path or an array-like, a list of those to stack, or an iterable of blocks."""
    if isinstance(data, Mapping) or (hasattr(data, "attrs") and not hasattr(data, "shape")):
        raise InputError(f"A {type(data).__name__} holds arrays, and is not one. Give one of them.")
    if isinstance(data, Iterable) and not (
        _is_path(data) or hasattr(data, "shape") or isinstance(data, list | tuple)
    ):
        items = iter(data)
        first = list(islice(items, 1))
        if not (first and _is_path(first[0])):
            return Stream(chain(iter(first), items))
        data = [*first, *items]  # as from `Path.glob`
    if isinstance(data, list | tuple) and not data:
        raise InputError("The list of inputs is empty. Give at least one.")
    if isinstance(data, list | tuple) and any(_is_path(item) or _is_2d(item) for item in data):
        named = {f"Item {index} of the list": item for index, item in enumerate(data)}
    elif _is_path(data) or hasattr(data, "shape") or isinstance(data, list | tuple):
        named = {"The array": data}
    else:
        raise InputError(
            f"An object of type {type(data).__name__} cannot be read. Give a path, a 2-D array, "
            "a list of those, or an iterable of 2-D blocks."
        )
    inputs: list[Input] = []
    for name, item in named.items():
        inputs += paths.expand(item) if _is_path(item) else [Held(name, item)]
    return inputs


def open_input(
    item: Input, dataset: str | None = None, preferred: str | None = None
) -> list[Source]:
    if isinstance(item, Place):
        return _stored(item, dataset, preferred)
    # Reading an open array from its file is faster, and checks for missing and changing data.
    array = item.array
    if isinstance(array, h5py.Dataset) and array.name and array.file.driver in ("sec2", "windows"):
        if array.file.mode != "r":
            array.file.flush()
        if _can_reopen(array.file.filename):
            return _stored(LocalPlace.of(array.file.filename), array.name, None)
    if is_dask_array(array):
        return dask_sources(array, item.name)
    zarr = sys.modules.get("zarr")
    if zarr and isinstance(array, zarr.Array) and isinstance(array.store, zarr.storage.LocalStore):
        return _stored(LocalPlace.of(array.store.root), array.path or None, None)
    return [apply_conventions(array_source(array, item.name), getattr(array, "attrs", {}))]


def list_arrays(place: Place) -> list[Listed]:
    with reading(place):
        return _format_of(place).list_arrays(place)


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_2d(item: Any) -> bool:
    return len(getattr(item, "shape", ())) == 2


def _can_reopen(file_name: str) -> bool:
    """Not if the caller opened it with other lock settings, or it has since been moved."""
    with suppress(OSError), h5py.File(file_name, "r"):
        return True
    return False


def _stored(place: Place, dataset: str | None, preferred: str | None) -> list[Source]:
    with reading(place):
        return _format_of(place).open_sources(place, dataset, preferred)


def _format_of(place: Place) -> Format:
    """Goes by content, since suffixes mislead. A format's libraries load only when it is met."""
    return cast(Format, import_module(f"streampca.sources.{_format_name(place)}"))


def _format_name(place: Place) -> str:
    if place.is_folder():
        return "zarr"
    if not place.is_file():
        raise InputError(f"{place} does not exist, or is not a regular file. Check the path.")
    with place.open() as file:
        size = file.seek(0, os.SEEK_END)
        start = read_range(file, 0, min(size, 8)).tobytes()
        if start.startswith(b"\x93NUMPY"):
            return "npy"
        if start.startswith(b"PK"):
            return "zarr"
        offset = 0
        while offset + 8 <= size:  # a user block may come first, as in MATLAB's files
            if read_range(file, offset, 8).tobytes() == _HDF5_SIGNATURE:
                return "hdf5"
            offset = max(512, 2 * offset)
    raise InputError(
        f"{place} is {'not HDF5, Zarr or .npy, or its start is damaged' if size else 'empty'}. "
        "Check that it is the right file, and that it was copied in full."
    )
