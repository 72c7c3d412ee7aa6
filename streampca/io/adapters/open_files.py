"""The adapter for arrays that h5py, netCDF4 or zarr have open.

Each is read by way of its file if that can be opened again, which is faster and notices changes.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import h5py
import psutil

from streampca.findings import finding
from streampca.io.adapters import arrays
from streampca.io.formats import read_place
from streampca.io.labelled import LabelledArray, Request
from streampca.io.objects import is_instance
from streampca.io.readers import hdf5
from streampca.storage.places import LocalPlace


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    if isinstance(value, h5py.Dataset):
        if value.file.mode != "r":
            value.file.flush()
        is_on_disk = value.name and value.file.driver in ("sec2", "windows")
        if is_on_disk and _can_reopen(value.file.filename):
            return from_its_file(value.file.filename, value.name, request)
        return hdf5.describe_open(value, name, request)
    if is_instance(value, "netCDF4", "Variable"):
        return _of_netcdf_variable(value, name, request, client)
    if is_instance(value.store, "zarr.storage", "LocalStore"):
        return from_its_file(value.store.root, value.path, request)
    from streampca.io.readers import zarr

    return zarr.describe_open(value, name, request)


def from_its_file(path: Any, dataset: str, request: Request) -> LabelledArray:
    """Describe the array `dataset` of a file, whichever one `request` names."""
    array = read_place(LocalPlace.of(path), replace(request, name=dataset or request.name))
    is_asked_for = bool(dataset) and (request.name or "").strip("/") == dataset.strip("/")
    return replace(array, is_one_of_several=is_asked_for)


def _of_netcdf_variable(variable: Any, name: str, request: Request, client: Any) -> LabelledArray:
    group = variable.group()
    group.sync()
    file = os.path.realpath(group.filepath())
    # A dataset in memory has a path too, which may be that of another file.
    is_on_disk = any(each.path == file for each in psutil.Process().open_files())
    if is_on_disk and (group.disk_format == "NETCDF3" or _can_reopen(file)):
        return from_its_file(file, f"{group.path.rstrip('/')}/{variable.name}", request)
    note = finding("attributes-unread", input=name)
    return replace(arrays.describe(variable, name, request, client), notes=(note,))


def _can_reopen(file_name: str) -> bool:
    """Tell whether an open HDF5 file can be opened again by its name.

    It cannot if the caller opened it with other lock settings, or if it has since been moved.
    """
    with suppress(OSError), h5py.File(file_name, "r"):
        return True
    return False
