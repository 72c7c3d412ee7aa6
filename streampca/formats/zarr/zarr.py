"""Zarr v2 and v3 stores: listing their arrays, and describing one.

The hierarchy is walked here because zarr refuses a whole group over one array that it cannot
read, and a store whose root has no metadata. Consolidated metadata is ignored: it goes stale.
"""

import base64
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from zarr.buffer.cpu import Buffer

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT
from streampca.errors import InputError
from streampca.formats import store_matrix
from streampca.formats.catalog import Listed
from streampca.formats.matrix import Matrix, Reading
from streampca.formats.store import Node, Store
from streampca.formats.zarr.zarr_chunks import Keys, Shards, ZarrSource, is_written
from streampca.formats.zarr.zarr_codecs import (
    Decoder,
    Metadata,
    decoder_v2,
    decoder_v3,
    open_in_memory,
)
from streampca.sources.axes import Axes
from streampca.sources.chunked import chunk_grid, count_chunks
from streampca.sources.source import Source, reading, stamp_in, unwritten_note
from streampca.sources.views.decoded import apply_conventions
from streampca.storage.overlap import overlapped
from streampca.storage.places import FileEntry, Place, Watched
from streampca.storage.zipped import ZipPlace
from streampca.stored import files_fingerprint

_DEEPEST_UNMARKED_FOLDER = 2  # so that naming a home directory is refused quickly


def list_arrays(place: Place) -> list[Listed]:
    return store_matrix.list_arrays(ZarrStore(place))


def open_matrix(place: Place, reading: Reading) -> Matrix:
    return store_matrix.open_matrix(ZarrStore(place), reading)


class ZarrStore(Store):
    def __init__(self, place: Place) -> None:
        self.place = place
        self._archive = (Watched.of(place),) if place.is_file() else ()
        self._root = ZipPlace.inside(place) if place.is_file() else place
        self._known: dict[str, Metadata] = {}  # behind a URL, each look is a request

    def node(self, path: str) -> Node | None:
        metadata = self._metadata(path)
        if not metadata:
            return None
        attributes = _attributes(metadata, self._folder(path))
        if not _is_array(metadata):
            return Node(path, attributes)
        shape, dimensions = tuple(metadata["shape"]), _dimensions(metadata, attributes)
        return Node(path, attributes, shape, _dtype(metadata), dimensions)

    def listing(self) -> list[Listed]:
        def visit(path: str, unmarked: int) -> Iterator[Listed]:
            metadata = self._metadata(path)
            if _is_array(metadata):
                yield _listed(path, metadata, _attributes(metadata, self._folder(path)))
            elif metadata or unmarked < _DEEPEST_UNMARKED_FOLDER:
                for child in sorted(self._folder(path).folders()):
                    yield from visit(f"{path.rstrip('/')}/{child}", 0 if metadata else unmarked + 1)

        arrays = list(visit("/", 0))
        if not arrays and not self._metadata("/"):
            raise InputError(
                f"{self.place} is a {'zip file' if self._archive else 'folder'} but not a Zarr "
                "store: it has no zarr.json or .zarray. For the files in a folder, give a pattern "
                "such as 'folder/*.parquet'."
            )
        return arrays

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        name, folder, metadata = (
            self.name_of(node),
            self._folder(node.path),
            self._metadata(node.path),
        )
        array = _interpret(metadata, name)
        keys, shards, chunks, decoder = _layout(metadata, array.dtype, name)
        fill = 0 if array.fill_value is None else array.fill_value
        seen, written = _survey(folder, array.shape, chunks, keys, shards)
        total = count_chunks(array.shape, chunks)
        source = ZarrSource(
            name=name,
            shape=axes.matrix_shape,
            dtype=decoder.dtype,
            axes=axes,
            stored_chunks=chunks,
            chunks=axes.matrix_chunks(chunks),
            chunk_order=decoder.order,
            address=self.place.address,
            dataset=None if node.path == "/" else node.path,
            watched=self._archive or (seen,),
            notes=unwritten_note(name, total - written, total, fill),
            stamp=stamp_in(node.attributes),
            place=folder,
            keys=keys,
            shards=shards,
            decoder=decoder,
            fill=fill,
            complete=written == total,
        )
        by_xarray = any(node.dimensions) and node.dtype.kind == "f"
        return [apply_conventions(source, node.attributes, fill, is_netcdf=by_xarray)]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        name = self.name_of(Node(path))
        array = _interpret(self._metadata(path), name, _Files(self._folder(path)))
        chunk = (array.shards or array.chunks)[0]
        step = chunk * max(LABELS_AT_ONCE // (chunk * max(math.prod(array.shape[1:]), 1)), 1)
        for start in range(0, array.shape[0], step):
            block = np.asarray(array[start : start + step])
            yield block[field] if field else block

    def _folder(self, path: str) -> Place:
        return self._root / path.strip("/")

    def _metadata(self, path: str) -> Metadata:
        if path not in self._known:
            above = path.rpartition("/")[0]
            has_no_children = path != "/" and _is_array(self._metadata(above or "/"))
            self._known[path] = {} if has_no_children else _metadata(self._folder(path))
        return self._known[path]


class _Files(dict[str, Any]):
    """A folder's files, for zarr's `MemoryStore` to look up. zarr decodes what is not numbers."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder

    def __missing__(self, key: str) -> Any:
        try:
            return Buffer.from_array_like((self._folder / key).read())
        except FileNotFoundError:
            raise KeyError(key) from None


def _json(place: Place) -> Metadata:
    if not place.is_file():
        return {}
    with reading(place):
        return dict(json.loads(place.read().tobytes()))


def _metadata(folder: Place) -> Metadata:
    return _json(folder / "zarr.json") or _json(folder / ".zarray") or _json(folder / ".zgroup")


def _is_array(metadata: Metadata) -> bool:
    return "shape" in metadata


def _dtype(metadata: Metadata) -> np.dtype[Any]:
    """Anything that NumPy does not know by its name is left for zarr to decode, as objects."""
    stored_type = metadata.get("data_type") or metadata["dtype"]
    if isinstance(stored_type, dict) and stored_type.get("name") == "numpy.datetime64":
        return np.dtype(f"M8[{stored_type['configuration']['unit']}]")
    try:
        if isinstance(stored_type, list):
            return np.dtype([tuple(field) for field in stored_type])
        return np.dtype(stored_type) if isinstance(stored_type, str) else TEXT
    except TypeError:
        return TEXT


def _dimensions(metadata: Metadata, attributes: Metadata) -> tuple[str | None, ...]:
    return tuple(metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS") or ())


def _listed(name: str, metadata: Metadata, attributes: Metadata) -> Listed:
    grid = metadata.get("chunk_grid", {}).get("configuration", {})
    chunks = metadata.get("chunks") or grid.get("chunk_shape")
    return Listed.of(
        name,
        tuple(metadata["shape"]),
        _dtype(metadata),
        _dimensions(metadata, attributes),
        tuple(chunks) if chunks else None,
        ", ".join(name for name in _codec_names(metadata) if name != "bytes"),
    )


def _codec_names(metadata: Metadata) -> Iterator[str]:
    for codec in [*(metadata.get("filters") or []), metadata.get("compressor")]:
        if codec:
            yield codec["id"]
    for codec in metadata.get("codecs", []):
        yield codec["name"]
        yield from _codec_names(codec.get("configuration", {}))


def _interpret(metadata: Metadata, name: str, files: _Files | None = None) -> Any:
    if any("pickle" in codec for codec in _codec_names(metadata)):
        raise InputError(
            f"{name} is stored with the pickle codec, which can run code and so is never read. "
            "Write it again without that codec."
        )
    try:
        return open_in_memory(metadata, files)
    except Exception as error:  # zarr raises many kinds for metadata that it does not know
        raise InputError(
            f"{name} has metadata that zarr cannot read: {error}. Give an array of numbers; "
            "if this is one, install the codec that it needs or a newer zarr."
        ) from error


def _layout(
    metadata: Metadata, dtype: np.dtype[Any], name: str
) -> tuple[Keys, Shards | None, tuple[int, ...], Decoder]:
    if metadata["zarr_format"] == 2:
        keys = Keys("", metadata.get("dimension_separator") or ".")
        return keys, None, tuple(metadata["chunks"]), decoder_v2(metadata, dtype)

    grid, encoding = metadata["chunk_grid"], metadata["chunk_key_encoding"]
    if grid["name"] != "regular" or encoding["name"] not in ("default", "v2"):
        raise InputError(f"{name} has an irregular grid of chunks. Write it with one chunk shape.")
    separator = encoding.get("configuration", {}).get("separator")
    if encoding["name"] == "default":
        keys = Keys(f"c{separator or '/'}", separator or "/")
    else:
        keys = Keys("", separator or ".")

    chunks, codecs, shards = tuple(grid["configuration"]["chunk_shape"]), metadata["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        outer, chunks, codecs = chunks, tuple(sharding["chunk_shape"]), sharding["codecs"]
        inner_grid = chunk_grid(outer, chunks)
        index_codecs = sharding["index_codecs"]
        checksums = sum(codec["name"] == "crc32c" for codec in index_codecs)
        shards = Shards(
            grid=inner_grid,
            index_bytes=16 * math.prod(inner_grid) + 4 * checksums,
            index_at_end=sharding.get("index_location", "end") == "end",
            index_decoder=decoder_v3(metadata, index_codecs, (*inner_grid, 2), np.dtype(np.uint64)),
        )
    if "sharding_indexed" in _codec_names({"codecs": codecs}):
        raise InputError(
            f"{name} has shards inside other codecs, where missing chunks cannot be counted. "
            "Write it with one level of shards."
        )
    return keys, shards, chunks, decoder_v3(metadata, codecs, chunks, dtype)


def _survey(
    folder: Place,
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    keys: Keys,
    shards: Shards | None,
) -> tuple[Watched, int]:
    """In one listing: the array's fingerprint, and how many of its chunks were written."""
    written, saw_metadata = 0, False

    def count(entry: FileEntry) -> tuple[FileEntry, int]:
        if (position := keys.parse(entry.key, len(shape))) is None:
            return entry, 0
        # Files can outlive an array that shrank, and shards reach past its edges.
        steps = shards.grid if shards else (1,) * len(shape)
        inside = [
            max(total - index * step, 0)
            for total, index, step in zip(chunk_grid(shape, chunks), position, steps, strict=True)
        ]
        if shards is None or not all(inside):
            return entry, int(all(inside))
        with reading(folder / entry.key):
            index = shards.read_index(folder / entry.key)
        return entry, int(is_written(index)[tuple(map(slice, inside))].sum())

    def counted() -> Iterator[FileEntry]:
        nonlocal written, saw_metadata
        for entry, found in overlapped(count, folder.walk(), folder.most_requests if shards else 1):
            written += found
            saw_metadata |= entry.key in ("zarr.json", ".zarray")
            yield entry

    seen = Watched(folder, files_fingerprint(counted()))
    if not saw_metadata:
        raise InputError(
            f"The server does not list {folder}, so missing chunks cannot be counted. Give the "
            "URL of its object store, or download it."
        )
    return seen, written


def _attributes(metadata: Metadata, folder: Place) -> Metadata:
    """With xarray's marker for gaps under its CF name."""
    is_v2 = metadata.get("zarr_format") == 2
    attributes = _json(folder / ".zattrs") if is_v2 else dict(metadata.get("attributes", {}))
    if "_ARRAY_DIMENSIONS" in attributes and is_v2:
        # Only in an array that xarray wrote is version 2's fill value a gap. zarr's own default
        # of 0 is not.
        if metadata["fill_value"] is not None and _dtype(metadata).kind in "iuf":
            attributes.setdefault("_FillValue", metadata["fill_value"])
    elif isinstance(marker := attributes.get("_FillValue"), str) and marker.endswith("="):
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return attributes
