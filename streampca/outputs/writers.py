"""Writing a large 2-D array a chunk of rows at a time, from any thread and in any order."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import google_crc32c
import h5py
import numpy as np
from numpy.lib import format as npy_format

from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.outputs.target import Target
from streampca.urls import Url


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The array to write. Formats that have no place for the names leave them out."""

    name: str
    dimensions: tuple[str, str]
    shape: tuple[int, int]
    dtype: np.dtype[Any]  # little-endian
    chunk_rows: int
    attributes: Mapping[str, str]

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize


@dataclass(frozen=True)
class Writer(ABC):
    """Picklable, and holds no file open. Each chunk must have one writer."""

    layout: Layout

    # Whether several machines may write to it at once.
    distributed: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def create(cls, target: Target, work: Path, layout: Layout) -> Self:
        """Stage an empty array."""

    @classmethod
    @abstractmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        """For the array that `create` staged earlier. Raises if that is damaged."""

    @abstractmethod
    def write(self, first_row: int, chunk: Array) -> None:
        """Write one whole chunk, of which the array's last may be short."""

    @abstractmethod
    def read(self, first_row: int, rows: int) -> Array:
        """Read back what `write` wrote."""


@dataclass(frozen=True)
class _FlatWriter(Writer):
    """The values are plain bytes from `offset` on, so threads write them with no lock."""

    path: Path
    offset: int

    def write(self, first_row: int, chunk: Array) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + first_row * self.layout.row_bytes)
            file.write(chunk.data)

    def read(self, first_row: int, rows: int) -> Array:
        offset = self.offset + first_row * self.layout.row_bytes
        return np.fromfile(self.path, self.layout.dtype, rows * self.layout.shape[1], offset=offset)


class NpyWriter(_FlatWriter):
    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout) -> Self:
        header = {
            "descr": layout.dtype.str,
            "fortran_order": False,
            "shape": layout.shape,
        }
        with target.staged(work).open("wb") as file:
            npy_format.write_array_header_1_0(file, header)
        return cls.reopen(target, work, layout)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        with target.staged(work).open("rb") as file:
            npy_format.read_magic(file)
            shape, _, dtype = npy_format.read_array_header_1_0(file)
            _check_same(layout, shape, dtype)
            return cls(layout, target.staged(work), file.tell())


class Hdf5Writer(_FlatWriter):
    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout) -> Self:
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        # Through a Python file, a full disk is an OSError and HDF5 takes no lock of its own.
        with target.staged(work).open("w+b") as raw, h5py.File(raw, "w") as file:
            file.attrs.update(layout.attributes)
            array = file.create_dataset(
                layout.name, layout.shape, layout.dtype, dcpl=properties, fill_time="never"
            )
            for axis, dimension, length in zip(
                array.dims, layout.dimensions, layout.shape, strict=True
            ):
                # NetCDF's way to name a dimension that has no coordinate. It stores no values.
                scale = file.create_dataset(dimension, (length,), "f4")
                scale.make_scale(
                    f"This is a netCDF dimension but not a netCDF variable.{length:10}"
                )
                axis.attach_scale(scale)
        return cls.reopen(target, work, layout)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        with target.staged(work).open("rb") as raw, h5py.File(raw, "r") as file:
            array = file[layout.name]
            _check_same(layout, array.shape, array.dtype)
            return cls(layout, target.staged(work), array.id.get_offset() or 0)


@dataclass(frozen=True)
class ZarrWriter(Writer):
    """Zarr v3 with a checksum on each chunk, and no compression: scores barely compress."""

    chunks: Path | Url  # the array's folder

    distributed = True

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout) -> Self:
        (target.staged(work) / layout.name).mkdir(parents=True)
        for key, text in _zarr_metadata(layout).items():
            (target.staged(work) / key).write_text(text)
        return cls(layout, target.chunk_home(work, fresh=True) / layout.name)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        for key, text in _zarr_metadata(layout).items():
            if (target.staged(work) / key).read_text() != text:
                raise ValueError(f"{key} is not as it was written")
        return cls(layout, target.chunk_home(work, fresh=False) / layout.name)

    def write(self, first_row: int, chunk: Array) -> None:
        if len(chunk) < self.layout.chunk_rows:  # Zarr stores even the last chunk at full size
            padded = np.full(self._chunk_shape, np.nan, chunk.dtype)
            padded[: len(chunk)] = chunk
            chunk = padded
        data = chunk.reshape(-1).view(np.uint8)
        self._chunk_path(first_row).write_bytes(b"".join([data.data, _crc32c(data)]))

    def read(self, first_row: int, rows: int) -> Array:
        stored = np.frombuffer(self._chunk_path(first_row).read_bytes(), np.uint8)
        data = stored[: math.prod(self._chunk_shape) * self.layout.dtype.itemsize]
        if stored[len(data) :].tobytes() != _crc32c(data):
            raise ValueError(f"the chunk at row {first_row} fails its checksum")
        return data[: rows * self.layout.row_bytes].view(self.layout.dtype)

    @property
    def _chunk_shape(self) -> tuple[int, int]:
        return self.layout.chunk_rows, self.layout.shape[1]

    def _chunk_path(self, first_row: int) -> Path | Url:
        return self.chunks / f"c.{first_row // self.layout.chunk_rows}.0"


def _zarr_metadata(layout: Layout) -> dict[str, str]:
    chunk_shape = layout.chunk_rows, layout.shape[1]
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": layout.shape,
        "data_type": layout.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN",
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "dimension_names": layout.dimensions,
        "attributes": dict(layout.attributes),  # here too, since an array can be opened alone
    }
    consolidated = {"kind": "inline", "must_understand": False, "metadata": {layout.name: array}}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": dict(layout.attributes),
        "consolidated_metadata": consolidated,  # xarray warns without it
    }
    files = {f"{layout.name}/zarr.json": array, "zarr.json": group}
    return {key: json.dumps(metadata, indent=2) for key, metadata in files.items()}


_WRITERS: dict[str, type[Writer]] = {
    ".zarr": ZarrWriter,
    ".h5": Hdf5Writer,
    ".hdf5": Hdf5Writer,
    ".npy": NpyWriter,
}


def writer_for(target: Target) -> type[Writer]:
    if target.suffix not in _WRITERS:
        raise InputError(
            f"The suffix of {target} names no format that can be written. End it in "
            f"{', '.join(_WRITERS)}."
        )
    return _WRITERS[target.suffix]


def _crc32c(data: Array) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def _check_same(layout: Layout, shape: Any, dtype: np.dtype[Any]) -> None:
    if tuple(shape) != layout.shape or dtype.name != layout.dtype.name:
        raise ValueError(f"it holds {shape} {dtype}, not {layout.shape} {layout.dtype}")
