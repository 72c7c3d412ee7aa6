"""The writer of Zarr v3, with checksums and without compression: scores barely compress."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Self

import google_crc32c
import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step
from streampca.core.model.affine import VALUES
from streampca.io.writers.writer import Coordinates, Headings, Layout, Writer
from streampca.storage.disk import start_flushing, sync
from streampca.storage.targets import Target
from streampca.storage.urls import Url

Metadata = dict[str, Any]

_MOST_SHRINKING = 16


@dataclass(frozen=True)
class ZarrWriter(Writer):
    """Writer that stores each chunk as a file, so that many machines can write at once."""

    store: Path | Url  # the store that takes the chunks

    distributed = True

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        coordinates, staged = Coordinates.of(layout, headings), target.staged(work)
        # The attributes go on the array too, since it can be opened alone.
        attributes = {**layout.attributes, **layout.descriptions, **coordinates.attributes}
        box = _chunk_box(layout.chunk_rows, layout.samples)
        chunks = *box, *layout.cells
        arrays = {
            layout.name: _array(
                layout.stored_shape, chunks, layout.dtype, coordinates.dimensions, attributes
            )
        }
        for name in layout.limits:
            along_rows = layout.samples, box, np.dtype("f8"), coordinates.dimensions[: len(box)]
            arrays[name] = _array(*along_rows, layout.measure_attributes(name))
        lengths = {variable.name: _chunk_length(variable) for variable in coordinates.variables}
        for variable in coordinates.variables:
            chunk = lengths[variable.name], *variable.shape[1:]
            arrays[variable.name] = _array(
                variable.shape, chunk, variable.dtype, variable.dimensions, variable.attributes
            )
        if projection := coordinates.projection:
            arrays[projection.name] = _array((), (), np.dtype("i4"), (), projection.attributes)
        for name, array in arrays.items():
            (staged / name).mkdir(parents=True)
            (staged / name / "zarr.json").write_text(_as_json(array))
        (staged / "zarr.json").write_text(_as_json(_group(arrays, layout.attributes)))

        store = target.chunk_store(work, fresh=True)
        for variable in coordinates.variables:
            _write_variable(variable, lengths[variable.name], store / variable.name)
        if coordinates.variables:
            sync(staged, recursively=True)  # a checkpoint's checksum vouches only for the array
        return cls(layout, store)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        staged = target.staged(work)
        group = json.loads((staged / "zarr.json").read_text())
        arrays = group["consolidated_metadata"]["metadata"]
        for name, array in arrays.items():
            if json.loads((staged / name / "zarr.json").read_text()) != array:
                raise ValueError(f"the metadata of {name} is not as it was written")
        if group != _group(arrays, layout.attributes):
            raise ValueError("its metadata is not as it was written")
        layout.check_same(arrays[layout.name]["shape"], np.dtype(arrays[layout.name]["data_type"]))
        store = target.chunk_store(work, fresh=False)
        for name in arrays.keys() - layout.arrays.values():  # no checkpoint vouches for labels
            if not all((store / name / key).is_file() for key in _chunk_keys(arrays[name])):
                raise ValueError(f"a chunk of {name} is gone")
        return cls(layout, store)

    @staticmethod
    def chunk_rows(wanted: int, samples: tuple[int, ...]) -> int:
        """Return a number of consecutive rows that always make a box of the same shape.

        Such a box is whole along the last axes, and divides the axis before them evenly. Where that
        leaves only tiny chunks, as a prime length does, they are larger than wanted instead.
        """
        inner = 1
        for length in reversed(samples[1:]):
            if inner * length > wanted:
                sizes = [inner * part for part in range(1, length + 1) if length % part == 0]
                at = bisect_right(sizes, wanted)
                return sizes[at - 1] if _MOST_SHRINKING * sizes[at - 1] >= wanted else sizes[at]
            inner *= max(length, 1)
        return wanted - wanted % inner

    def _write_field(self, name: str, first_row: int, values: Array) -> None:
        chunk = _padded(values, self.layout.chunk_rows, np.nan)
        _write_chunk(self._chunk_path(name, first_row), chunk)

    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        stored = np.frombuffer(self._chunk_path(name, first_row).read_bytes(), np.uint8)
        row_bytes = self.layout.record[name].itemsize
        data = stored[: self.layout.chunk_rows * row_bytes]
        if stored[len(data) :].tobytes() != _crc32c(data):
            raise ValueError(f"the chunk at row {first_row} fails its checksum")
        return data[: rows * row_bytes]

    def _chunk_path(self, name: str, first_row: int) -> Path | Url:
        layout = self.layout
        corner, box = (
            np.unravel_index(first_row, layout.samples),
            _chunk_box(layout.chunk_rows, layout.samples),
        )
        rank = len(layout.stored_shape if name == VALUES else layout.samples)
        return self.store / layout.arrays[name] / _chunk_key(np.floor_divide(corner, box), rank)


def _chunk_box(rows: int, samples: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a chunk's consecutive rows, as `ZarrWriter.chunk_rows` counts them."""
    box: list[int] = []
    for length in reversed(samples[1:]):
        box.insert(0, max(min(rows, length), 1))
        rows //= box[0]
    return rows, *box


def _chunk_key(indices: Iterable[int], rank: int) -> str:
    """Name a chunk by its indices along the leading axes. It is whole along the others."""
    return ".".join(["c", *islice(chain(map(str, indices), repeat("0")), rank)])


def _chunk_keys(array: Metadata) -> list[str]:
    """Return the keys of all the chunks of an array that is chunked along its first axis only."""
    if not (shape := array["shape"]):  # a projection, which is all attributes
        return []
    length = array["chunk_grid"]["configuration"]["chunk_shape"][0]
    return [_chunk_key([index], len(shape)) for index in range(-(-shape[0] // length))]


def _chunk_length(variable: Labels) -> int:
    """Return the length of a chunk of labels. Text is read once to find it."""
    is_text = variable.dtype == TEXT and len(variable.shape) == 1
    lengths = [len(block) for (block,) in in_step([variable] if is_text else [], LABELS_AT_ONCE)]
    fitting = LABELS_AT_ONCE // max(math.prod(variable.shape[1:]), 1)
    return min(lengths[:-1], default=max(min(variable.shape[0], fitting), 1))


def _write_variable(variable: Labels, length: int, folder: Path | Url) -> None:
    for index, block in enumerate(map(np.ma.getdata, variable.in_blocks_of(length))):
        if block.dtype == TEXT:
            from numcodecs import VLenUTF8

            chunk = np.frombuffer(VLenUTF8().encode(_padded(block, length, "").ravel()), np.uint8)
        else:
            chunk = _padded(block, length, 0).astype(block.dtype.newbyteorder("<"))
        _write_chunk(folder / _chunk_key([index], block.ndim), chunk)


def _write_chunk(path: Path | Url, chunk: Array) -> None:
    """Write a chunk's bytes, and after them their CRC-32C."""
    data = chunk.ravel().view(np.uint8)
    if isinstance(path, Url):
        path.write_bytes(b"".join([data.data, _crc32c(data)]))
        return
    with path.open("wb") as file:
        file.writelines([data.data, _crc32c(data)])
        start_flushing(file)


def _padded(chunk: Array, length: int, fill: Any) -> Array:
    """Pad a chunk to `length` rows, since Zarr stores even the last one at full size."""
    if len(chunk) == length:
        return chunk
    padded = np.full((length, *chunk.shape[1:]), fill, chunk.dtype)
    padded[: len(chunk)] = chunk
    return padded


def _array(
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: np.dtype[Any],
    dimensions: tuple[str | None, ...],
    attributes: Mapping[str, Any],
) -> Metadata:
    """Return the contents of an array's `zarr.json`."""
    is_text = dtype == TEXT
    serializer = {"name": "bytes", "configuration": {"endian": "little"}}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if is_text else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "" if is_text else "NaN" if dtype.kind == "f" else 0,
        "codecs": [
            {"name": "vlen-utf8", "configuration": {}} if is_text else serializer,
            {"name": "crc32c"},
        ],
        "dimension_names": dimensions,
        "attributes": dict(attributes),
    }


def _group(arrays: Metadata, attributes: Mapping[str, str]) -> Metadata:
    """Return the contents of the root's `zarr.json`, which repeats that of each array."""
    consolidated = {"kind": "inline", "must_understand": False, "metadata": arrays}
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": dict(attributes),
        "consolidated_metadata": consolidated,  # xarray warns without it
    }


def _as_json(metadata: Metadata) -> str:
    return json.dumps(metadata, indent=2, default=int)


def _crc32c(data: Array) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
