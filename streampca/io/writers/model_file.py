"""The model file: plain HDF5, laid out as `docs/files.md` says.

A model is saved and loaded whole or not at all. Its arrays are stored in checksummed chunks. HDF5
keeps its text in heaps that have no checksum, and can loop for ever in a damaged one, so
`HeapChecker` validates those as they are read.
"""

import io
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import deflate
import h5py
import numpy as np

from streampca.core.arrays import Array, zeros
from streampca.core.labels.columns import Columns, Coordinate, Grid, Projection
from streampca.core.labels.labels import TEXT, plain
from streampca.core.model.data import Model, Origin, check_consistent, check_moments
from streampca.core.model.diagnostics import CALIBRATION
from streampca.core.model.loadings import is_varimax_of_components
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.moments import Moments
from streampca.core.reductions.regression import JointMoments
from streampca.errors import InputError, StreamPCAError
from streampca.io.sources.files import count_chunks
from streampca.io.sources.source import reading
from streampca.storage import paths
from streampca.storage.disk import writing
from streampca.storage.places import Place
from streampca.storage.targets import Target, check_apart, published, target_named
from streampca.stored import pack, unpack

FORMAT_VERSION = 5

_ARRAYS = (
    "components",
    "explained_variance",
    "explained_variance_ratio",
    "mean",
    "mean_remainder",
    "scale",
)
_OPTIONAL_ARRAYS = ("data_mean", "residuals", "spectrum", "column_variances", "rotation", "varimax")
_NUMBERS = ("rows", "total_variance", "rounding_floor")
_COUNTS = ("input_columns", "rows_dropped", "rows_masked", "total_weight")
_CHECKED = (*_NUMBERS, *_COUNTS, "squared_variances", "options", "inputs", "streampca_version")
_STEP_DEFAULTS = {"total": None, "log1p": False, "unit_length": False}

_CHUNK_BYTES = 1 << 19
_MOST_PADDING = 4  # text is compressed once it would be stored at this many times its size

_HEAP_SIGNATURE = b"GCOL\1"
# The header of an object in a heap: its index and size. The heap's own is as long.
_HEAP_HEADER = struct.Struct("<H6xQ")


def save_model(model: Model, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Save a model at a path or URL, which must not be or lie in one of its inputs."""
    try:
        check_consistent(model)
    except ValueError as error:
        raise InputError(f"The model was changed, and {error}. Undo that, or fit again.") from None
    if not is_varimax_of_components(model):
        raise InputError(
            "The model was changed, and its rotation is no longer that of its components. Undo "
            "that. To change a sign, use its flipped()."
        )
    target = target_named(path)
    target.check_writable()
    check_apart([target], {origin.path for origin in model.inputs})
    publish_model(lambda: model, target, overwrite=overwrite)


def publish_model(make: Callable[[], Model], target: Target, *, overwrite: bool) -> Model:
    """Make a model, publish it whole at `target`, and return it.

    `make` is called only once the target is claimed, and known to be free.
    """
    with published(target, overwrite) as work:
        model = make()
        with writing(target):
            write_model(model, target.staged(work))
    return model


def load_model(place: Place, *, with_moments: bool = True) -> Model:
    """Read the model file at `place`. `with_moments` is as for `read_model`."""
    if not place.is_file():
        raise InputError(
            f"{place} is absent or is not a model file. Give one that fit, reduce or merge wrote."
        )
    with reading(place), place.open() as file:
        return read_model(file, place, with_moments=with_moments)


def load_moments(place: Place, model_id: str, columns: int) -> Moments | None:
    """Read just the moments, if any, of a model that `load_model` has read without them."""
    with reading(place), place.open() as raw, _open(raw, place) as file:
        if file.attrs["model_id"] != model_id:
            raise InputError(f"{place} was replaced while it was in use. Run this again.")
        if moments := _read_moments(file):
            rows = int(file.attrs["rows"])
            check_moments(moments, columns, rows, float(file.attrs.get("total_weight", rows)))
        return moments


def as_model(model: Model | str | os.PathLike[str], *, with_moments: bool = False) -> Model:
    """Return a model as it is, or read one from a path."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A {type(model).__name__} is no model. Give a Model, a path, or an estimator's model_."
        )
    return load_model(paths.single(model), with_moments=with_moments)


def addresses_of(given: Model | str | os.PathLike[str], model: Model) -> set[str]:
    """Return the addresses of a model's inputs, and of its own file if `given` is a path."""
    own = [] if isinstance(given, Model) else [paths.single(given).address]
    return {*own, *(origin.path for origin in model.inputs)}


def holds_model(place: Place) -> bool:
    """Tell whether `place` is a model file, from its attributes alone."""
    if not place.is_file():
        return False
    with reading(place), place.open() as file:
        return is_model(file)


def write_model(model: Model, path: Path) -> None:
    """Write a model to a local path. The file has no timestamp, so its bytes are reproducible."""
    # The 1.8 format puts a checksum on metadata, and any HDF5 since 2008 reads it.
    with (
        path.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file,
    ):
        file.attrs["format_version"] = _oldest_format_for(model)
        file.attrs["streampca_version"] = model.version
        file.attrs["model_id"] = model.id
        file.attrs["options"] = json.dumps(dict(model.options))
        file.attrs["inputs"] = json.dumps([pack(origin) for origin in model.inputs])
        file.attrs["notes"] = json.dumps(model.notes)
        for name in (*_NUMBERS, *_COUNTS):
            file.attrs[name] = getattr(model, name)
        if model.squared_variances is not None:
            file.attrs["squared_variances"] = model.squared_variances
        for name in (*_ARRAYS, *_OPTIONAL_ARRAYS, "column_index", "column_names", "column_weights"):
            write_array(file, name, getattr(model, name))
        _write_selection(file.create_group("selection"), model.selection, model.gaps)
        if model.steps:
            _write_steps(file.create_group("steps"), _STEP_DEFAULTS | model.steps.stored())
        if model.moments is not None:
            group = file.create_group("moments")
            for name, array in pack(model.moments).items():
                write_array(group, name, np.asarray(array))
        file.attrs["crc32"] = np.uint32(_checksum_of_attributes(file))


def _checksum_of_attributes(file: h5py.File) -> int:
    """Return a CRC of the attributes that the id does not cover. Others may be added freely."""
    groups = [(file, _CHECKED), (file.get("selection", file), ("grid", "units", "attributes"))]
    values = [np.asarray(group.attrs.get(n)).tolist() for group, names in groups for n in names]
    return int(deflate.crc32(json.dumps(values).encode()))


def _oldest_format_for(model: Model) -> int:
    """Return the oldest format version whose readers understand all of this model.

    A reader that ignored steps, weights, a rotation or normalising would give wrong scores. One
    that ignored a calibration would give other control limits, and one that ignored the rest would
    read or merge rows wrongly.
    """
    options, columns = model.options, model.selection
    has_new_steps = options.get("baseline") or isinstance(options.get("center_by"), list)
    if (
        columns.alleles
        or columns.spanned
        or has_new_steps
        or options.get("normalize") == "binomial"
    ):
        return 5
    if model.varimax is not None or any(map(model.options.get, ("normalize_scores", CALIBRATION))):
        return 4
    if model.rotation is not None:
        return 3
    return 2 if model.steps or model.column_weights is not None else 1


def _write_selection(group: h5py.Group, columns: Columns, gaps: Array | None = None) -> None:
    write_array(group, "index", columns.index)
    write_array(group, "names", columns.names)
    write_array(group, "ids", columns.ids)
    write_array(group, "gaps", gaps)
    write_array(group, "weights", columns.weights)
    write_array(group, "alleles", columns.alleles)
    if columns.spanned:
        _write_selection(group.create_group("spanned"), columns.spanned)
    if columns.units:
        group.attrs["units"] = json.dumps(columns.units)
    if columns.attributes:
        group.attrs["attributes"] = json.dumps(dict(columns.attributes))
    if grid := columns.grid:
        described = []
        for number, (name, each) in enumerate(grid.coordinates.items()):
            values, times = each.values, None
            if values.dtype.kind == "M":  # HDF5 has no type for times
                values, times = values.view("i8"), values.dtype.str
            write_array(group, f"coordinate{number}", values)
            described.append(
                {"name": name, "axes": each.axes, "attributes": {**each.attributes}, "times": times}
            )
        layout = {"shape": grid.shape, "dimensions": grid.dimensions, "coordinates": described}
        projection = {"projection": grid.projection} if grid.projection else {}
        group.attrs["grid"] = json.dumps(layout | projection)


def _write_steps(group: h5py.Group, stored: Mapping[str, Any]) -> None:
    for name, part in stored.items():
        if isinstance(part, dict):
            _write_steps(group.create_group(name), part)
        elif part is not None:
            write_array(group, name, part if isinstance(part, tuple) else np.asarray(part))


def is_model(raw: IO[bytes]) -> bool:
    """Tell whether an open file is HDF5 with the attributes of a model file."""
    try:
        with h5py.File(raw, "r") as file:
            return "format_version" in file.attrs and "streampca_version" in file.attrs
    except OSError:
        return False


def read_model(raw: IO[bytes], name: object, *, with_moments: bool = True) -> Model:
    """Read a model from an open file, which errors call `name`.

    `with_moments=False` saves the moments' 8n² bytes, where only the components are needed.
    """
    with _open(raw, name) as file:
        moments = _read_moments(file) if with_moments else None
        parts: dict[str, Any] = {key: file.attrs[key].item() for key in _NUMBERS}
        parts |= {key: read_array(file[key]) for key in _ARRAYS}
        parts |= {"data_mean": parts["mean"], "spectrum": parts["explained_variance"]}
        parts |= {key: read_array(file[key]) for key in _OPTIONAL_ARRAYS if key in file}
        group = file.get("selection", {})
        selection = _read_selection(group, int(file.attrs["input_columns"]))
        used = np.searchsorted(selection.places, read_array(file["column_index"]))
        # In a file with no counts of gaps, a column was only left out if it was all missing.
        implied_gaps = np.where(np.isin(np.arange(len(selection)), used), 0, parts["rows"])
        model = Model(
            **parts,
            selection=selection,
            used=used,
            gaps=read_array(group["gaps"]) if group else implied_gaps,
            rows_dropped=int(file.attrs.get("rows_dropped", 0)),
            rows_masked=int(file.attrs.get("rows_masked", 0)),
            squared_variances=file.attrs.get("squared_variances"),
            total_weight=float(file.attrs.get("total_weight", parts["rows"])),
            steps=Steps.from_stored(_read_steps(file["steps"])) if "steps" in file else NO_STEPS,
            options=json.loads(file.attrs["options"]),
            inputs=tuple(unpack(Origin, origin) for origin in json.loads(file.attrs["inputs"])),
            notes=tuple(json.loads(file.attrs["notes"])),
            version=file.attrs["streampca_version"],
            moments=moments,
        )
        check_consistent(model)
        if model.id != file.attrs["model_id"]:
            raise ValueError("its arrays are not those that its id was made from")
        if "crc32" in file.attrs and file.attrs["crc32"] != _checksum_of_attributes(file):
            raise ValueError("its attributes are not those that it was written with")
        return model


def _read_moments(file: h5py.File) -> Moments | None:
    if (group := file.get("moments")) is None:
        return None
    arrays = {key: read_array(array) for key, array in group.items()}
    return unpack(JointMoments if "design" in group.attrs else Moments, dict(group.attrs) | arrays)


def _read_selection(group: Any, total: int) -> Columns:
    names = tuple(read_array(group["names"])) if "names" in group else None
    index = read_array(group["index"]) if "index" in group else None
    weights = read_array(group["weights"]) if "weights" in group else None
    ids = tuple(read_array(group["ids"])) if "ids" in group else None
    attributes = group.attrs if group else {}
    grid = _read_grid(group) if "grid" in attributes else None
    units, described = (json.loads(attributes.get(key, "null")) for key in ("units", "attributes"))
    alleles = tuple(read_array(group["alleles"])) if "alleles" in group else None
    spanned = _read_selection(group["spanned"], total) if "spanned" in group else None
    return Columns(total, names, grid, index, weights, ids, units, described, alleles, spanned)


def _read_grid(group: h5py.Group) -> Grid:
    layout, coordinates = json.loads(group.attrs["grid"]), {}
    for number, each in enumerate(layout["coordinates"]):
        values = read_array(group[f"coordinate{number}"])
        values = values.view(each["times"]) if each["times"] else values
        coordinates[each["name"]] = Coordinate(tuple(each["axes"]), values, each["attributes"])
    projection = Projection(*layout["projection"]) if "projection" in layout else None
    return Grid(tuple(layout["shape"]), tuple(layout["dimensions"]), coordinates, projection)


def _read_steps(group: h5py.Group) -> dict[str, Any]:
    parts = {name: np.asarray(value).item() for name, value in group.attrs.items()}
    for name, part in group.items():
        if isinstance(part, h5py.Group):
            parts[name] = _read_steps(part)
        else:
            parts[name] = tuple(read_array(part)) if part.dtype.kind == "S" else read_array(part)
    return parts


@contextmanager
def _open(raw: IO[bytes], name: object) -> Iterator[h5py.File]:
    """Open a model file, and refuse it if it is too new or proves damaged while it is read."""
    try:
        with h5py.File(HeapChecker(raw), "r", rdcc_nbytes=0) as file:
            version = file.attrs.get("format_version")
            if not isinstance(version, np.integer):
                raise InputError(
                    f"{name} is not a streampca model. Give a file that fit, reduce or merge wrote."
                )
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{name} has model format {version}, and this streampca reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade streampca."
                )
            yield file
    except StreamPCAError:
        raise
    except (OSError, LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{name} is damaged or is not a streampca model: {error}. Give a whole copy of a file "
            "that fit, reduce or merge wrote."
        ) from error


def write_array(group: h5py.Group, name: str, values: Array | tuple[str, ...] | None) -> None:
    """Write an array in checksummed chunks, a scalar as an attribute, and nothing for None."""
    if values is None:
        return
    array = np.array(values, TEXT) if isinstance(values, tuple) else values
    if array.ndim == 0:
        group.attrs[name] = array.item() if array.dtype.kind == "U" else array
    elif array.dtype == TEXT:
        _write_text(group, name, array)
    else:
        chunks = _chunks(array.shape, array.itemsize)
        dataset = group.create_dataset(
            name, array.shape, array.dtype, chunks=chunks, fletcher32=True
        )
        _fill(dataset, array)


def _write_text(group: h5py.Group, name: str, texts: Array) -> None:
    """Write text at a fixed length, as a checksum needs, and pad only a chunk at a time."""
    encoded: Array = np.asarray(np.frompyfunc(str.encode, 1, 1)(texts))
    lengths = list(map(len, encoded.flat))
    dtype = h5py.string_dtype(length=max([1, *lengths]))
    is_wasteful = texts.size * dtype.itemsize > max(_MOST_PADDING * sum(lengths), _CHUNK_BYTES)
    dataset = group.create_dataset(
        name,
        texts.shape,
        dtype,
        chunks=_chunks(texts.shape, dtype.itemsize),
        fletcher32=True,
        compression=1 if is_wasteful else None,
    )
    _fill(dataset, encoded)


def _fill(dataset: h5py.Dataset, array: Array) -> None:
    """Write the chunks, and one checksum of them all.

    HDF5's own checksums do not cover its chunk index, whose damage can make a chunk read as zeros.
    """
    checksum = 0
    for box in dataset.iter_chunks():
        dataset[box] = values = np.ascontiguousarray(array[box], dataset.dtype)
        checksum = deflate.crc32(values.view(np.uint8), checksum)
    dataset.attrs["crc32"] = np.uint32(checksum)


def read_array(dataset: h5py.Dataset) -> Array:
    """Read an array, and raise `ValueError` on damage that HDF5 would read as zeros."""
    _check_size(dataset)
    if not dataset.chunks:
        return plain(dataset[...])
    is_text = dataset.dtype.kind == "S"
    array = np.empty(dataset.shape, TEXT) if is_text else zeros(dataset.shape, dataset.dtype)
    checksum = 0
    for box in dataset.iter_chunks():
        array[box] = plain(values := dataset[box])
        checksum = deflate.crc32(values.view(np.uint8), checksum)
    if checksum != dataset.attrs.get("crc32", checksum):
        raise ValueError(f"{dataset.name} fails its checksum")
    return array


def _check_size(dataset: h5py.Dataset) -> None:
    """Raise unless the file has as many chunks and bytes of a dataset as its shape needs."""
    shape, chunks, stored = dataset.shape, dataset.chunks, dataset.id.get_storage_size()
    if not chunks:
        is_whole = stored >= dataset.nbytes
    else:
        count = count_chunks(shape, chunks)
        each = math.prod(chunks) * dataset.dtype.itemsize + 4 * dataset.fletcher32
        is_whole = dataset.id.get_num_chunks() == count and (
            dataset.compression or stored == count * each
        )
    if not is_whole:
        raise ValueError(f"part of {dataset.name} is missing")


def _chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return a chunk shape of up to `_CHUNK_BYTES`, filled from the last axis."""
    chunks: list[int] = []
    room = max(_CHUNK_BYTES // itemsize, 1)
    for length in reversed(shape):
        chunks.insert(0, min(length, room))
        room //= chunks[0]
    return tuple(chunks)


class HeapChecker(io.RawIOBase):
    """File that passes on another's bytes, but raises `ValueError` at a damaged global heap."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw = raw

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, view = self._raw.tell(), memoryview(buffer).cast("B")
        count: int = self._raw.readinto(view)  # type: ignore[attr-defined]
        if count > _HEAP_HEADER.size and view[:5] == _HEAP_SIGNATURE:
            self._walk(start + _HEAP_HEADER.size, start + _HEAP_HEADER.unpack_from(view)[1])
            self._raw.seek(start + count)
        return count

    def _walk(self, position: int, end: int) -> None:
        """Step through the objects, as HDF5 will. The one of index 0 is the free space."""
        while position + _HEAP_HEADER.size <= end:
            self._raw.seek(position)
            index, size = _HEAP_HEADER.unpack(
                self._raw.read(_HEAP_HEADER.size).ljust(_HEAP_HEADER.size, b"\0")
            )
            position += _HEAP_HEADER.size + -(-size // 8) * 8 if index else size
            if position > end or (position < end and not index):
                raise ValueError("its text attributes are out of place")
