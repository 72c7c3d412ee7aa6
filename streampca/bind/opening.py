"""This module finds the inputs in whatever the user gave, and opens each in its format."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import chain, islice
from typing import IO, Any, NamedTuple, Protocol, cast
from zipfile import ZipFile

import h5py
import psutil

from streampca.bind.stream import Stream
from streampca.bind.variables import side_by_side
from streampca.core.arrays import Array
from streampca.errors import EmptyPartError, InputError, blaming
from streampca.io.readers import foreign
from streampca.io.readers.catalog import Listed
from streampca.io.readers.libraries import is_arrow_frame, is_dask_frame, is_instance
from streampca.io.readers.matrix import Matrix, Reading, Rows, not_there
from streampca.io.readers.objects import anndata_annotations, anndata_path, held_matrix
from streampca.io.sources.source import reading
from streampca.io.sources.views import with_gap_values
from streampca.storage.disk import Scratch
from streampca.storage.paths import input_places
from streampca.storage.places import LocalPlace, Place, read_range

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    rb"\x93NUMPY": "npy",
    rb"CDF[\x01\x02\x05]": "netcdf3",
    rb"PAR1": "parquet.parquet",
    rb"ARROW1|\xff{4}...\x00[\x04-\x20]\x00\x00\x00": "frames.ipc",
    rb"....\x00{4}\{[\s\"}]": "bundles.safetensors",
}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".vec")
_BINARY_SUFFIX = re.compile(
    r".*\.(h5|hdf5|h5ad|loom|mat|nc|npy|npz|parquet|arrow|feather|safetensors)", re.IGNORECASE
)


class Held(NamedTuple):
    """This is an array that the caller passed as an object."""

    name: str
    array: Any


Input = Place | Held | Stream


class Format(Protocol):
    """The module of each format defines these functions."""

    def list_arrays(self, place: Place) -> list[Listed]: ...

    def open_matrix(self, place: Place, reading: Reading) -> Matrix: ...


def find_inputs(data: Any) -> list[Input]:
    """Return the inputs in a path, an array-like, a list of those, or an iterable of blocks."""
    if is_instance(data, "xarray", "Dataset"):
        return [Held("The dataset", data)]
    if _is_frame(data):
        return [_held("The frame", data)]
    if (isinstance(data, Mapping) or hasattr(data, "attrs")) and not hasattr(data, "shape"):
        raise InputError(f"A {type(data).__name__} holds arrays, and is not one. Give one of them.")
    if not (_is_path(data) or hasattr(data, "shape") or isinstance(data, list | tuple)):
        if not isinstance(data, Iterable):
            raise InputError(
                f"An object of type {type(data).__name__} cannot be read. Give a path, an array, "
                "a list of those, or an iterable of 2-D blocks."
            )
        items = iter(data)
        first = list(islice(items, 1))
        if not (first and _is_path(first[0])):
            return [Stream(chain(iter(first), items), _open_held)]
        data = [*first, *items]  # as from `Path.glob`
    named = {"The array": data}
    if isinstance(data, list | tuple):
        if not data:
            raise InputError("The list of inputs is empty. Give at least one.")
        if any(map(_is_an_input, data)):
            named = {f"Item {index} of the list": item for index, item in enumerate(data)}
    inputs: list[Input] = []
    for name, item in named.items():
        inputs += input_places(item) if _is_path(item) else [_held(name, item)]
    return inputs


def open_input(item: Input, how: Reading) -> Matrix:
    """Describe one input from its metadata."""
    options = how.options
    if isinstance(item, Place) and item.partition:  # a column of a key's name is no data either
        how = replace(
            how, partition_keys=tuple(item.partition), carried=(*how.carried, *item.own_keys)
        )
    if options.variables and options.dataset and not how.inherited & {"variables"}:
        raise InputError("--dataset names one array, and --variables several. Give just one.")
    if isinstance(item, Held) and is_instance(item.array, "xarray", "Dataset"):
        return _open_dataset(item, how)
    if not options.variables or options.dataset:
        return _open_one(item, how)
    matrices = {}
    for name in options.variables:
        matrix = _open_one(item, replace(how, options=options.updated({"dataset": name})))
        if not matrix.takes_dataset:
            if "variables" in how.inherited:
                return matrix
            raise InputError(f"{matrix.name} holds just one thing to read. Drop --variables.")
        matrices[name] = matrix
    return side_by_side(matrices, item.name if isinstance(item, Held) else str(item), how)


def _open_dataset(item: Held, how: Reading) -> Matrix:
    """Describe an xarray `Dataset`: the variables that are named, or else all that hold data."""
    data, options = item.array, how.options
    bounds = {(each.attrs | each.encoding).get("bounds") for each in data.variables.values()}
    aside = how.named | bounds | set(how.aside)
    names = [options.dataset] if options.dataset else options.variables
    names = names or [name for name, each in data.items() if each.ndim > 1 and name not in aside]
    if not names:
        raise InputError(
            f"{item.name} has no variable of two or more dimensions. If each variable is a column, "
            "give its to_dataframe()."
        )
    for name in names:
        if name not in data.data_vars:
            raise not_there("variables", name, f"{item.name} has no", map(str, data.data_vars))
    labelled = data.set_coords([each for each in data.data_vars if each in aside - {*names}])
    matrices = {
        str(name): _open_one(Held(f"{name} in {item.name.lower()}", labelled[name]), how)
        for name in names
    }
    if options.dataset or not (options.variables or names[1:]):
        return replace(matrices.popitem()[1], takes_dataset=True)
    return side_by_side(matrices, item.name.lower(), how)


def _open_one(item: Input, how: Reading) -> Matrix:
    if isinstance(item, Place):
        matrix = _stored(item, how)
    elif isinstance(item, Stream):
        matrix = item.matrix(how)
    else:
        matrix = _open_held(item.array, item.name, how)
    if matrix.is_text or not (numbers := how.gap_numbers):  # text is matched as it is parsed
        return matrix

    def read(places: Array, scratch: Scratch) -> Rows:
        rows = matrix.read(places, scratch)
        return replace(rows, sources=[with_gap_values(each, numbers) for each in rows.sources])

    return replace(matrix, read=blaming(matrix.address)(read), revised=True)


def _open_held(array: Any, name: str, how: Reading) -> Matrix:
    """Describe an object, by way of its file if it has one, which is faster and is watched."""
    if isinstance(array, h5py.Dataset):
        if array.file.mode != "r":
            array.file.flush()
        if (
            array.name
            and array.file.driver in ("sec2", "windows")
            and _can_reopen(array.file.filename)
        ):
            return _stored(LocalPlace.of(array.file.filename), how, array.name)
        from streampca.io.readers.hdf5 import hdf5

        return hdf5.held_matrix(array, name, how)
    if is_instance(array, "netCDF4", "Variable"):
        return _open_netcdf_variable(array, name, how)
    if is_instance(array, "zarr", "Array"):
        if is_instance(array.store, "zarr.storage", "LocalStore"):
            return _stored(LocalPlace.of(array.store.root), how, array.path or None)
        from streampca.io.readers.zarr import zarr_held

        return zarr_held.held_matrix(array, name, how)
    if is_instance(array, "anndata", "AnnData") and array.isbacked and anndata_path(how) == "X":
        if array.is_view:
            raise InputError(
                f"{name} is a view of a backed AnnData. Give its to_memory(), or the whole "
                "with column_mask."
            )
        # Only the values are in the file. Its user may have changed the annotations since.
        how = replace(how, about=anndata_annotations(array, array.var))
        return _stored(LocalPlace.of(array.filename), how, "X")
    return held_matrix(array, name, how)


def _open_netcdf_variable(variable: Any, name: str, how: Reading) -> Matrix:
    group = variable.group()
    group.sync()
    file = os.path.realpath(group.filepath())
    # A dataset in memory has a path too, which may be that of another file.
    is_on_disk = any(each.path == file for each in psutil.Process().open_files())
    if is_on_disk and (group.disk_format == "NETCDF3" or _can_reopen(file)):
        return _stored(LocalPlace.of(file), how, f"{group.path.rstrip('/')}/{variable.name}")
    matrix = held_matrix(variable, name, how)
    note = (
        f"{name} is in a file that cannot be opened again, so its attributes and coordinates are "
        "not read. Close the file and give its path."
    )
    return replace(matrix, notes=(*matrix.notes, note))


def list_arrays(place: Place) -> list[Listed]:
    with reading(place):
        return _format_of(place).list_arrays(place)


def _is_an_input(item: Any) -> bool:
    """Tell whether an item of a list is a whole input, rather than a row."""
    is_whole = _is_frame(item) or _is_path(item) or is_instance(item, "xarray", "Dataset")
    return is_whole or len(getattr(item, "shape", ())) >= 2


def _is_frame(item: Any) -> bool:
    """Tell whether this is a frame whose shape may be costly to ask for, or unknown."""
    return is_arrow_frame(item) or is_dask_frame(item)


def _held(name: str, item: Any) -> Held:
    """Take an Arrow stream in hand at once, since it may be described twice and read only once."""
    if not is_arrow_frame(item):
        return Held(name, item)
    from streampca.io.readers.frames.batches import batches_of

    return Held(name, batches_of(item, name))


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _can_reopen(file_name: str) -> bool:
    """Tell whether an open HDF5 file can be opened again by its name.

    It cannot if the caller opened it with other lock settings, or if it has since been moved.
    """
    with suppress(OSError), h5py.File(file_name, "r"):
        return True
    return False


def _stored(place: Place, how: Reading, dataset: str | None = None) -> Matrix:
    """Describe an input in a file or store, so that errors in reading it name that place."""
    asked = (how.options.dataset or "").strip("/")
    if dataset:
        how = replace(how, options=how.options.updated({"dataset": dataset}))
    with blaming(place.address), reading(place):
        matrix = _format_of(place).open_matrix(place, how)
    read = reading(matrix.name)(matrix.read)
    notes = (*matrix.notes, *_key_notes(matrix, place, how))
    matrix = replace(matrix, own_labels=(*matrix.own_labels, *place.own_keys), notes=notes)
    if dataset:
        matrix = replace(matrix, takes_dataset=asked == dataset.strip("/"))
    return replace(matrix, address=place.address, read=blaming(place.address)(read))


def _key_notes(matrix: Matrix, place: Place, how: Reading) -> Iterator[str]:
    """Warn of a key that counts as data, as it does in a file that is named on its own."""
    options, names = how.options, matrix.columns.names or ()
    for key in place.partition if not (options.columns or how.width) else ():
        if (
            key in names
            and names.index(key) not in matrix.others
            and key not in (options.exclude or ())
        ):
            yield (
                f"The column {key!r} counts as data, though a folder has it as a partition key. "
                "If it is none, give it to --exclude."
            )


def _format_of(place: Place) -> Format:
    """Import the module that reads a place, so that libraries load only when they are needed."""
    return cast(Format, import_module(f"streampca.io.readers.{_format_module(place)}"))


def _format_module(place: Place) -> str:
    """Return the name of a place's module in `formats`, by content, since suffixes mislead."""
    if place.is_folder():
        is_tenx = any((place / name).is_file() for name in ("matrix.mtx.gz", "matrix.mtx"))
        return "matrix_market" if is_tenx else "zarr.zarr"
    if not place.is_file():
        raise InputError(f"{place} does not exist, or is not a regular file. Check the path.")
    with place.open() as file:
        size = file.seek(0, os.SEEK_END)
        if not size:
            kind = EmptyPartError if place.own_keys else InputError
            raise kind(f"{place} is empty. Check that it was copied in full.")
        start = read_range(file, 0, min(size, foreign.START_BYTES)).tobytes()
        for signature, name in _SIGNATURES.items():
            if re.match(signature, start, re.DOTALL) and not foreign.is_text(start):
                return name
        if start.startswith(foreign.ZIP_SIGNATURE):
            return _zipped_format(place, file)
        offset = 0
        while offset + 8 <= size:  # a user block may come first, as in MATLAB's files
            if read_range(file, offset, 8).tobytes() == _HDF5_SIGNATURE:
                return "hdf5.hdf5"
            offset = max(512, 2 * offset)
    if str(place).endswith((".mtx", ".mtx.gz")):
        return "matrix_market"
    foreign.refuse_foreign(place, start)
    if foreign.is_text(start) or not _BINARY_SUFFIX.fullmatch(str(place)):
        return "tables.csv"  # which has no signature, and may be compressed
    raise InputError(
        f"{place} is in no format that streampca reads, or its start is damaged. Check that it "
        "is the right file, and that it was copied in full."
    )


def _zipped_format(place: Place, file: IO[bytes]) -> str:
    with ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if "xl/workbook.xml" in names:
        raise InputError(f"{place} is an Excel workbook. Save it as CSV.")
    if names and all(name.endswith(".npy") for name in names):
        return "bundles.npz"
    if any(name.endswith("/data.pkl") for name in names):
        raise InputError(
            f"{place} is a PyTorch pickle, which is never read. Load it in Python and give the "
            "tensor, or save it as safetensors."
        )
    is_text = len(names) == 1 and names[0].lower().endswith(_TEXT_SUFFIXES)
    return "tables.csv" if is_text else "zarr.zarr"
