"""The model file: plain HDF5, laid out as `docs/files.md` says."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from streampca.core import moments as core_moments
from streampca.core.arrays import Array, zeros
from streampca.core.model import Model, Origin
from streampca.errors import InputError, StreamPCAError
from streampca.outputs.claims import claim, target_named
from streampca.outputs.disk import writing
from streampca.outputs.target import Target, check_apart

FORMAT_VERSION = 1

_ARRAYS = (
    "components",
    "explained_variance",
    "explained_variance_ratio",
    "mean",
    "mean_remainder",
    "scale",
    "column_index",
)
_NUMBERS = ("input_columns", "rows", "total_variance", "rounding_floor")
_CHUNK_BYTES = 1 << 19


def save_model(model: Model, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    target = target_named(path)
    target.check_writable()
    check_apart([target], {origin.path for origin in model.inputs})
    publish_model(lambda: model, target, overwrite=overwrite)


def publish_model(make: Callable[[], Model], target: Target, *, overwrite: bool) -> Model:
    """`make` is called only once the target is held, and known to be free."""
    with claim(target) as work:
        target.check_replaceable(overwrite)
        model = make()
        with writing(target):
            write_model(model, target.staged(work))
        target.publish(work)
    return model


def write_model(model: Model, path: Path) -> None:
    """The file holds no time, so the same job gives the same bytes."""
    # The 1.8 format puts a checksum on metadata, and any HDF5 since 2008 reads it.
    with (
        path.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file,
    ):
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["streampca_version"] = model.version
        file.attrs["model_id"] = model.id
        file.attrs["options"] = json.dumps(dict(model.options))
        file.attrs["inputs"] = json.dumps([asdict(origin) for origin in model.inputs])
        file.attrs["notes"] = json.dumps(model.notes)
        for name in _NUMBERS:
            file.attrs[name] = getattr(model, name)
        for name in _ARRAYS:
            _write_array(file, name, getattr(model, name))
        if model.moments is not None:
            group = file.create_group("moments")
            for name, array in core_moments.pack(model.moments).items():
                _write_array(group, name, array)


def model_file_bytes(columns: int, n_components: int) -> int:
    return 8 * columns * (columns + n_components + 8)


def _write_array(group: h5py.Group, name: str, array: Array) -> None:
    if array.ndim == 0:
        group.attrs[name] = array
        return
    rows = min(max(_CHUNK_BYTES // array[0].nbytes, 1), len(array))
    group.create_dataset(name, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True)


def is_model(raw: IO[bytes]) -> bool:
    try:
        with h5py.File(raw, "r") as file:
            return "format_version" in file.attrs and "streampca_version" in file.attrs
    except OSError:
        return False


def read_model(raw: IO[bytes], name: object, *, with_moments: bool = True) -> Model:
    """`with_moments=False` saves their 8n² bytes, where only the components are needed."""
    with _open(raw, name) as file:
        moments = None
        if with_moments and "moments" in file:
            group = file["moments"]
            arrays = {key: _read_array(array) for key, array in group.items()}
            moments = core_moments.unpack(dict(group.attrs) | arrays)
        numbers: dict[str, Any] = {key: file.attrs[key].item() for key in _NUMBERS}
        numbers |= {key: _read_array(file[key]) for key in _ARRAYS}
        return Model(
            **numbers,
            options=json.loads(file.attrs["options"]),
            inputs=tuple(Origin(**origin) for origin in json.loads(file.attrs["inputs"])),
            notes=tuple(json.loads(file.attrs["notes"])),
            version=file.attrs["streampca_version"],
            moments=moments,
        )


def _read_array(dataset: h5py.Dataset) -> Array:
    array = zeros(dataset.shape, dataset.dtype)
    dataset.read_direct(array)
    return array


@contextmanager
def _open(raw: IO[bytes], name: object) -> Iterator[h5py.File]:
    try:
        with h5py.File(raw, "r", rdcc_nbytes=0) as file:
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
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is damaged or is not a streampca model: {error}. Give a whole copy of a file "
            "that fit, reduce or merge wrote."
        ) from error
