"""The reader of Zarr stores, of version 2 or 3, and of arrays that zarr has open.

The hierarchy is walked here because zarr refuses a whole group over one array that it cannot read,
and refuses a store whose root has no metadata. Consolidated metadata is ignored, because it goes
stale.
"""

import base64
import io
import json
import math
import struct
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest
from zarr.buffer.cpu import Buffer
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import StorePath

from streampca.core.arrays import Array, check_numbers
from streampca.core.labels.labels import TEXT
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.conventions.choosing import array_at, list_store, requested_array
from streampca.io.conventions.store import Node, Store, block_slices
from streampca.io.labelled import LabelledArray, Listed, Request, check_depth
from streampca.io.readers.zarr_chunks import (
    Metadata,
    ZarrSource,
    codec_names,
    layout_of,
    open_in_memory,
    survey,
)
from streampca.io.sources.files import chunk_grid, count_chunks
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Axes, Source, reading, stamp_in, unwritten_note
from streampca.io.sources.views import apply_conventions
from streampca.storage.fetching import RangeFile
from streampca.storage.places import FileEntry, Place, Watched, ZipPlace

_DEEPEST_PLAIN_FOLDER = 2  # so that naming a home directory is refused quickly


def read(place: Place, request: Request) -> LabelledArray:
    return requested_array(ZarrStore(place), request)


def list_arrays(place: Place) -> list[Listed]:
    return list_store(ZarrStore(place))


class ZarrStore(Store):
    """A Zarr hierarchy in a folder or a zip file."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._archive = (Watched.of(place),) if place.is_file() else ()
        self._root = ZipPlace.inside(place) if place.is_file() else place
        self._known: dict[str, Metadata] = {}  # cached, as each look at a URL is a request

    def node(self, path: str) -> Node | None:
        metadata = self._metadata(path)
        if not metadata:
            return None
        attributes = _attributes(metadata, self._folder(path))
        if not _is_array(metadata):
            return Node(path, attributes)
        dimensions = metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS") or ()
        return Node(path, attributes, tuple(metadata["shape"]), _dtype(metadata), tuple(dimensions))

    def listing(self) -> list[Listed]:
        def visit(path: str, depth: int) -> Iterator[str]:
            """Yield the paths of arrays. `depth` counts the plain folders since the last group."""
            check_depth(path, self.place)
            metadata = self._metadata(path)
            if _is_array(metadata):
                yield path
            elif metadata or depth < _DEEPEST_PLAIN_FOLDER:
                for child in sorted(self._folder(path).folders()):
                    yield from visit(f"{path.rstrip('/')}/{child}", 0 if metadata else depth + 1)

        nodes = filter(None, map(self.node, visit("/", 0)))
        arrays = [_listed(node, self._metadata(node.path)) for node in nodes]
        if not arrays and not self._metadata("/"):
            raise InputError(
                f"{self.place} is a {'zip file' if self._archive else 'folder'} but not a Zarr "
                "store: it has no zarr.json or .zarray. For the files in a folder, give a pattern "
                "such as 'folder/*.parquet'."
            )
        return arrays

    def names_in(self, path: str) -> list[str]:
        return self._folder(path).folders()

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        source = self._stored(node, axes)
        return [self._with_conventions(source, node, source.fill)]

    def fill(self, node: Node) -> Any:
        metadata = self._metadata(node.path)
        is_usual = metadata.get("fill_value") in (None, 0, "NaN")
        return None if is_usual else interpret(metadata, self.name_of(node)).fill_value

    def _with_conventions(self, stored: Source, node: Node, fill: Any) -> Source:
        metadata = self._metadata(node.path)
        is_implied = metadata["zarr_format"] == 2 and "_ARRAY_DIMENSIONS" in node.attributes
        if is_implied and metadata["fill_value"] == 0 == node.attributes.get("_FillValue"):
            note = finding("gap-markers.zero", input=stored.name)
            stored = replace(stored, notes=(*stored.notes, note))
        by_xarray = any(node.dimensions) and node.dtype.kind == "f"
        return apply_conventions(stored, node.attributes, fill, is_netcdf=by_xarray)

    def _stored(self, node: Node, axes: Axes) -> ZarrSource:
        name, folder = self.name_of(node), self._folder(node.path)
        metadata = self._metadata(node.path)
        array = interpret(metadata, name)
        keys, shards, chunks, decoder = layout_of(metadata, array.dtype, name)
        fill = 0 if array.fill_value is None else array.fill_value
        seen, written = survey(folder, chunk_grid(array.shape, chunks), keys, shards)
        total = count_chunks(array.shape, chunks)
        return ZarrSource(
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

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        array = self._by_zarr(path)
        if not array.shape:
            yield np.atleast_1d(array[...])
            return
        chunk_rows = (array.shards or array.chunks)[0]
        for rows in block_slices(array.shape[0], chunk_rows, math.prod(array.shape[1:])):
            block = np.asarray(array[rows])
            yield block[field] if field else block

    def _by_zarr(self, path: str) -> Any:
        name = self.name_of(Node(path))
        return interpret(self._metadata(path), name, _Files(self._folder(path)))

    def _folder(self, path: str) -> Place:
        return self._root / path.strip("/")

    def _metadata(self, path: str) -> Metadata:
        """Return the metadata of the array or group at `path`, or an empty dict if neither."""
        if path not in self._known:
            parent = path.rpartition("/")[0]
            is_inside_array = path != "/" and _is_array(self._metadata(parent or "/"))
            self._known[path] = {} if is_inside_array else _metadata(self._folder(path))
        return self._known[path]


class _Files(dict[str, Any]):
    """A folder's files, each read when zarr's `MemoryStore` looks it up.

    It lets zarr itself decode labels, which need not be numbers.
    """

    def __init__(self, folder: Place) -> None:
        self._folder = folder

    def __missing__(self, key: str) -> Any:
        try:
            return Buffer.from_array_like((self._folder / key).read())
        except FileNotFoundError:
            raise KeyError(key) from None


def _json(place: Place) -> Metadata:
    """Return the object in a JSON file, or an empty dict if there is no such file."""
    if not place.is_file():
        return {}
    with reading(place):
        return dict(json.loads(place.read().tobytes()))


def _metadata(folder: Place) -> Metadata:
    in_v3 = _spelt_out(_json(folder / "zarr.json"))
    return in_v3 or _json(folder / ".zarray") or _json(folder / ".zgroup")


def _spelt_out(settings: Metadata) -> Metadata:
    """Return metadata in which each extension is an object, where it may have been a mere name."""

    def whole(extension: Any) -> Any:
        if isinstance(extension, list):
            return list(map(whole, extension))
        named: Metadata = {"name": extension} if isinstance(extension, str) else extension
        return named | {"configuration": _spelt_out(named.get("configuration", {}))}

    keys = settings.keys() & {"codecs", "index_codecs", "chunk_key_encoding"}
    return settings | {key: whole(settings[key]) for key in keys}


def _is_array(metadata: Metadata) -> bool:
    return "shape" in metadata


def _dtype(metadata: Metadata) -> np.dtype[Any]:
    """Return an array's type, or `TEXT` if NumPy does not know it and zarr has to decode it."""
    stored_type = metadata.get("data_type") or metadata["dtype"]
    if isinstance(stored_type, dict) and stored_type.get("name") == "numpy.datetime64":
        return np.dtype(f"M8[{stored_type['configuration']['unit']}]")
    try:
        if isinstance(stored_type, list):
            return np.dtype([tuple(field) for field in stored_type])
        return np.dtype(stored_type) if isinstance(stored_type, str) else TEXT
    except TypeError:
        return TEXT


def _listed(node: Node, metadata: Metadata) -> Listed:
    grid = metadata.get("chunk_grid", {}).get("configuration", {})
    chunks = tuple(metadata.get("chunks") or grid.get("chunk_shape") or ()) or None
    encoding = ", ".join(name for name in codec_names(metadata) if name != "bytes")
    return Listed.of(node.path, node.shape or (), node.dtype, node.dimensions, chunks, encoding)


def interpret(metadata: Metadata, name: str, files: _Files | None = None) -> Any:
    """Return zarr's own array for `metadata`, and refuse pickles and what zarr cannot read."""
    if any("pickle" in codec for codec in codec_names(metadata)):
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


def _attributes(metadata: Metadata, folder: Place) -> Metadata:
    """Return a node's attributes, with xarray's missing value as a number in `_FillValue`.

    In version 2 the marker is the array's fill value, but only if xarray wrote the array: zarr's
    own default of 0 marks nothing. In version 3, xarray spells a float marker in base64.
    """
    is_v2 = metadata.get("zarr_format") == 2
    attributes = _json(folder / ".zattrs") if is_v2 else dict(metadata.get("attributes", {}))
    if "_ARRAY_DIMENSIONS" in attributes and is_v2:
        if metadata["fill_value"] is not None and _dtype(metadata).kind in "iuf":
            attributes.setdefault("_FillValue", metadata["fill_value"])
    elif isinstance(marker := attributes.get("_FillValue"), str) and marker.endswith("="):
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return attributes


def describe_open(array: Any, name: str, request: Request) -> LabelledArray:
    """Describe an open array in any of zarr's stores, as the path of that store would."""
    check_numbers(array.shape, array.dtype, name)
    store = _OpenZarr(array, name)
    if not (node := store.node(f"/{array.path}")):
        raise InputError(f"{name} has no metadata in its store. Check that it is still there.")
    return array_at(store, node, request)


class _OpenZarr(ZarrStore):
    """The hierarchy around an open array, which is left to read its own values."""

    def __init__(self, array: Any, name: str) -> None:
        super().__init__(_InStore(array.store, name))
        self._array, self._name = array, name

    def name_of(self, node: Node) -> str:
        return self._name if node.path == f"/{self._array.path}" else super().name_of(node)

    def _by_zarr(self, path: str) -> Any:
        # zarr's event loop cannot wait for itself, so it must not read through `_InStore`.
        checked = interpret(self._metadata(path), self.name_of(Node(path))).metadata
        return zarr.Array(zarr.AsyncArray(checked, StorePath(self._array.store, path.strip("/"))))

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        try:
            notes = self._stored(node, axes).notes
        except InputError:  # zarr can read more layouts and stores than can be counted
            notes = (finding("uncounted-chunks", input=self._name),)
        source = array_source(self._array, self._name, axes)
        dataset = node.path if self._array.path else None
        source = replace(source, dataset=dataset, notes=notes, stamp=stamp_in(node.attributes))
        return [self._with_conventions(source, node, self._array.fill_value)]


@dataclass(frozen=True, eq=False)
class _InStore(Place):
    """A key in one of zarr's own stores."""

    store: Any
    name: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.name}'s store/{self.key}".rstrip("/")

    def __truediv__(self, key: str) -> "_InStore":
        return replace(self, key=f"{self.key}/{key}".strip("/"))

    @property
    def address(self) -> str:
        return str(self)

    def is_file(self) -> bool:
        return bool(self.key and sync(self.store.exists(self.key)))

    def is_folder(self) -> bool:
        return not self.is_file()

    def folders(self) -> list[str]:
        return self._listed(self.store.list_dir, self.key)

    def walk(self) -> Iterator[FileEntry]:
        prefix = f"{self.key}/".lstrip("/")
        keys = dict.fromkeys(self._listed(self.store.list_prefix, prefix))
        return (FileEntry(key.removeprefix(prefix), 0, 0) for key in keys)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(RangeFile(self, sync(self.store.getsize(self.key))))

    def read(self, buffer: Array | None = None) -> Array:
        return self._get(None)

    def read_range(self, offset: int, size: int, buffer: Array | None = None) -> Array:
        return self._get(RangeByteRequest(offset, offset + size))

    def _get(self, part: RangeByteRequest | None) -> Array:
        found = sync(self.store.get(self.key, default_buffer_prototype(), part))
        if found is None:
            raise FileNotFoundError(str(self))
        return np.frombuffer(found.to_bytes(), np.uint8)

    def _listed(self, lister: Any, prefix: str) -> list[str]:
        async def gathered(keys: AsyncIterator[str]) -> list[str]:
            return [key async for key in keys]

        try:
            return sync(gathered(lister(prefix)))
        except (OSError, NotImplementedError):  # as on a web server
            return []
