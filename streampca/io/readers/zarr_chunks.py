"""A Zarr array's chunks, in files of their own or inside shards, and their decoding.

Common codecs run in the calling thread, and zarr runs the rest. Its reader goes through one event
loop and makes several copies of each chunk. Calling the codecs directly lets zstd and Blosc write
straight into the caller's buffer.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from streampca.core.arrays import Array, Order
from streampca.errors import InputError
from streampca.io.sources.files import ChunkedSource, Corner, Load, chunk_grid, grid_position
from streampca.io.sources.source import reading
from streampca.storage.fetching import (
    Extent,
    fetching,
    fetching_bytes,
    fetching_joined,
    joining_bytes,
    overlapped,
    requests_in_flight,
)
from streampca.storage.places import FileEntry, Place, Watched, read_range

Metadata = dict[str, Any]

_DECODE_IN_PLACE = {"zstd", "blosc"}
_V3_CODECS: dict[str, Metadata] = {
    "zstd": {"id": "zstd"},
    "gzip": {"id": "gzip"},
    "blosc": {"id": "blosc"},
    "crc32c": {"id": "crc32c", "location": "end"},
}
_CHECKSUM = _V3_CODECS["crc32c"]
_ABSENT = 2**64 - 1
_INDEXES_KEPT = 4
_SENTINEL = np.frombuffer(bytes.fromhex("5d9bf1c2a7e03846"), np.uint8)


def codec_names(metadata: Metadata) -> Iterator[str]:
    """Yield the name of every codec in metadata of either version, those inside shards included."""
    for codec in [*(metadata.get("filters") or []), metadata.get("compressor")]:
        if codec:
            yield codec["id"]
    for codec in metadata.get("codecs", []):
        yield codec["name"]
        yield from codec_names(codec.get("configuration", {}))


def open_in_memory(metadata: Metadata, files: Any = None) -> "zarr.Array[Any]":
    """Have zarr check and interpret `metadata`, away from any store.

    `files` maps the keys of any chunks to their buffers. The metadata is added to it in place.
    """
    files = {} if files is None else files
    version = metadata["zarr_format"]
    files["zarr.json" if version == 3 else ".zarray"] = Buffer.from_bytes(
        json.dumps(metadata).encode()
    )
    return zarr.open_array(MemoryStore(files, read_only=True), mode="r", zarr_format=version)


@dataclass(frozen=True)
class DirectDecoder:
    """A decoder of plain values under codecs that turn bytes into bytes.

    `configs` holds their numcodecs configurations, in the order of decoding.
    """

    configs: tuple[Metadata, ...]
    dtype: np.dtype[Any]
    order: Order

    @property
    def copies(self) -> int:
        """Memory that decoding takes, in chunks, with what malloc keeps of it."""
        names = [config["id"] for config in self.configs]
        return 0 if not names or (len(names) == 1 and names[0] in _DECODE_IN_PLACE) else 4

    @cached_property
    def _codecs(self) -> list[Any]:
        return [numcodecs.get_codec(config) for config in self.configs]

    def decode(self, data: Array, out: Array) -> Array:
        """Return the chunk in `data`: `out` if the last codec could fill it, or another array."""
        target = out.reshape(-1, order=self.order).view(np.uint8)
        for codec in self._codecs:
            if codec.codec_id == "blosc":
                _check_blosc_length(data)
            last = codec is self._codecs[-1]
            if last and codec.codec_id in _DECODE_IN_PLACE and _fills(codec, data, target):
                return out
            data = ensure_contiguous_ndarray(codec.decode(data)).view(np.uint8)
        if data.size != target.size:
            raise ValueError(f"it holds {data.size:,} bytes instead of {target.size:,}")
        return data.view(self.dtype).reshape(out.shape, order=self.order)


@dataclass(frozen=True)
class LibraryDecoder:
    """A decoder that has zarr read the bytes as the only chunk of an array in memory.

    It serves any pipeline that `DirectDecoder` does not. `copies` is how many chunks' worth of
    memory that takes.
    """

    metadata: Metadata
    dtype: np.dtype[Any]
    order: Order = "C"
    copies: int = 8

    def decode(self, data: Array, out: Array) -> Array:
        files = {"c" + "/0" * out.ndim: Buffer.from_array_like(data)}
        return np.asarray(open_in_memory(self.metadata, files)[...], self.dtype)


Decoder = DirectDecoder | LibraryDecoder


def decoder_v3(
    metadata: Metadata, codecs: list[Metadata], chunks: tuple[int, ...], dtype: np.dtype[Any]
) -> Decoder:
    """Return a decoder for chunks of shape `chunks` that `codecs` encoded.

    In a shard, those differ from the shape and codecs in the array's `metadata`. A transpose that
    keeps or reverses the axes is only a memory order, so it needs no codec.
    """
    axes, first = list(range(len(chunks))), codecs[0]
    stored_axes = list(first["configuration"]["order"]) if first["name"] == "transpose" else None
    serializer, *compressors = codecs[1:] if stored_axes in (axes, axes[::-1]) else codecs
    if serializer["name"] == "bytes" and all(codec["name"] in _V3_CODECS for codec in compressors):
        order: Order = "C" if stored_axes in (None, axes) else "F"
        big_endian = serializer.get("configuration", {}).get("endian") == "big"
        configs = tuple(_V3_CODECS[codec["name"]] for codec in reversed(compressors))
        return DirectDecoder(configs, dtype.newbyteorder(">" if big_endian else "<"), order)
    one_chunk = {
        "shape": chunks,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": codecs,
        "attributes": {},
    }
    return LibraryDecoder(metadata | one_chunk, dtype)


def _fills(codec: Any, data: Array, target: Array) -> bool:
    """Decode into `target`, and tell whether that reached its end, which the codecs do not say."""
    if target.size < _SENTINEL.size:
        return False
    tail = target[-_SENTINEL.size :]
    tail[:] = _SENTINEL
    codec.decode(data, out=target)
    return bool(tail.tobytes() != _SENTINEL.tobytes())


def _check_blosc_length(data: Array) -> None:
    """Refuse a truncated Blosc chunk, since Blosc trusts its header and would read past the end."""
    (promised,) = struct.unpack_from("<I", data.data, 12)
    if promised > data.size:
        raise ValueError(f"it holds {data.size:,} of {promised:,} compressed bytes")


@dataclass(frozen=True)
class ChunkKeyEncoding:
    """The spelling of a position in the grid of files: `c/0/1`, `0.1` and so on."""

    prefix: str
    separator: str

    def spell(self, position: tuple[int, ...]) -> str:
        return self.prefix + self.separator.join(map(str, position))

    def parse(self, key: str, rank: int) -> tuple[int, ...] | None:
        """Return the position that a file's name spells, or None if it names no chunk or shard."""
        parts = key.removeprefix(self.prefix).split(self.separator)
        is_position = len(parts) == rank and all(map(str.isdecimal, parts))
        return tuple(map(int, parts)) if is_position and key.startswith(self.prefix) else None


@dataclass(frozen=True)
class Sharding:
    """The way in which an array packs its chunks into shards, each with its own index."""

    grid: tuple[int, ...]  # chunks in a shard, along each axis
    index_bytes: int
    index_at_end: bool
    index_decoder: Decoder

    def read_index(self, shard: Place) -> Array:
        """Return each chunk's offset and length in bytes, in an array of shape (*grid, 2).

        A chunk that was never written has the offset `_ABSENT`.
        """
        with shard.open() as file:
            size = file.seek(0, os.SEEK_END)
            if size < self.index_bytes:
                raise EOFError("a shard is shorter than its index")
            start = size - self.index_bytes if self.index_at_end else 0
            data = read_range(file, start, self.index_bytes)
        index = self.index_decoder.decode(data, np.empty((*self.grid, 2), np.uint64))
        written = index[index[..., 0] != _ABSENT]
        if (written > size).any() or (written.sum(axis=1) > size).any():
            raise EOFError("a shard's index points past its end")
        return index


@dataclass(frozen=True, kw_only=True, eq=False)
class ZarrSource(ChunkedSource):
    """A Zarr array in the folder `place`. Absent chunks read as `fill`."""

    place: Place
    keys: ChunkKeyEncoding
    shards: Sharding | None
    decoder: Decoder
    fill: Any
    complete: bool  # whether every chunk was there when the array was opened

    @property
    def is_costly(self) -> bool:
        return self.is_remote or getattr(self.decoder, "configs", None) not in ((), (_CHECKSUM,))

    @property
    def spare_bytes(self) -> int:
        """Room for one encoded chunk, or none if the place makes its own copy.

        It exceeds a chunk's size, because data that will not compress grows a little.
        """
        if self.place.copies:
            return 0
        return self.chunk_bytes + self.chunk_bytes // 128 + 1024

    def library_bytes(self, rows: int) -> int:
        """Return the memory that fetching, decoding and shard indexes take outside the buffer.

        Besides the indexes that are kept, three more are allowed for reading and checking one.
        """
        indexes = (_INDEXES_KEPT + 3) * self.shards.index_bytes if self.shards else 0
        decoding = self.decoder.copies * self.chunk_bytes
        fetched = (joining_bytes if self.shards else fetching_bytes)(self.place, self.chunk_bytes)
        return fetched + decoding + indexes

    @contextmanager
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> Iterator[Load]:
        store_is_there = cache(self.place.is_folder)

        def unless_absent(read: Callable[[], Array]) -> Array | None:
            try:
                return read()
            except FileNotFoundError:
                if self.complete or not store_is_there():  # as on a worker that lacks the mount
                    raise
                return None

        @lru_cache(_INDEXES_KEPT)
        def shard_at(position: tuple[int, ...]) -> tuple[Place, Array | None]:
            assert self.shards
            shard = self.place / self.keys.spell(position)
            with reading(shard):
                return shard, unless_absent(partial(self.shards.read_index, shard))

        def extent_of(corner: Corner) -> Extent | None:
            assert self.shards
            position = grid_position(corner, self.stored_chunks)
            outer, inside = zip(*map(divmod, position, self.shards.grid), strict=True)
            shard, index = shard_at(outer)
            offset, size = (_ABSENT, 0) if index is None else index[inside].tolist()
            return None if offset == _ABSENT else Extent(shard, offset, size)

        def stored_bytes(corner: Corner, spare: Array | None) -> Array | None:
            """Return a chunk's encoded bytes, or None if it was never written."""
            if self.shards is None:
                file = self.place / self.keys.spell(grid_position(corner, self.stored_chunks))
                return unless_absent(partial(file.read, spare))
            if joined:
                return next(joined)
            extent = extent_of(corner)
            return extent and extent.place.read_range(extent.offset, extent.size, spare)

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            data = fetch(corner, spare)
            if data is None:  # counted and reported when the array was opened
                out[...] = self.fill
                return out
            return self.decoder.decode(data, out)

        joined, in_flight = None, requests_in_flight(self.place, self.chunk_bytes)
        with ExitStack() as exits:
            if self.shards and upcoming and in_flight > 1:
                extents, upcoming = map(extent_of, upcoming), None
                joined = exits.enter_context(fetching_joined(extents, self.place, self.chunk_bytes))
            fetch = exits.enter_context(fetching(stored_bytes, upcoming, in_flight))
            yield load


def layout_of(
    metadata: Metadata, dtype: np.dtype[Any], name: str
) -> tuple[ChunkKeyEncoding, Sharding | None, tuple[int, ...], Decoder]:
    """Return how an array's files are named and sharded, its chunks' shape, and their decoder.

    With shards, the chunks are those inside a shard. Its index takes 16 bytes for each chunk, and 4
    for each checksum.
    """
    if metadata["zarr_format"] == 2:
        keys = ChunkKeyEncoding("", metadata.get("dimension_separator") or ".")
        configs = [metadata.get("compressor"), *reversed(metadata.get("filters") or [])]
        decoder = DirectDecoder(tuple(filter(None, configs)), dtype, metadata["order"])
        return keys, None, tuple(metadata["chunks"]), decoder

    grid, encoding = metadata["chunk_grid"], metadata["chunk_key_encoding"]
    if grid["name"] != "regular" or encoding["name"] not in ("default", "v2"):
        raise InputError(f"{name} has an irregular grid of chunks. Write it with one chunk shape.")
    separator = encoding.get("configuration", {}).get("separator")
    if encoding["name"] == "default":
        keys = ChunkKeyEncoding(f"c{separator or '/'}", separator or "/")
    else:
        keys = ChunkKeyEncoding("", separator or ".")

    chunks, codecs, shards = tuple(grid["configuration"]["chunk_shape"]), metadata["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        outer, chunks, codecs = chunks, tuple(sharding["chunk_shape"]), sharding["codecs"]
        inner_grid = chunk_grid(outer, chunks)
        index_codecs = sharding["index_codecs"]
        checksums = sum(codec["name"] == "crc32c" for codec in index_codecs)
        shards = Sharding(
            grid=inner_grid,
            index_bytes=16 * math.prod(inner_grid) + 4 * checksums,
            index_at_end=sharding.get("index_location", "end") == "end",
            index_decoder=decoder_v3(metadata, index_codecs, (*inner_grid, 2), np.dtype(np.uint64)),
        )
    if "sharding_indexed" in codec_names({"codecs": codecs}):
        raise InputError(
            f"{name} has shards inside other codecs, where missing chunks cannot be counted. "
            "Write it with one level of shards."
        )
    return keys, shards, chunks, decoder_v3(metadata, codecs, chunks, dtype)


def survey(
    folder: Place, grid: tuple[int, ...], keys: ChunkKeyEncoding, shards: Sharding | None
) -> tuple[Watched, int]:
    """Return an array's fingerprint and the number of chunks written, from one listing.

    `grid` gives the number of chunks along each axis. The index of every shard is read.
    """
    written, saw_metadata = 0, False

    def count(entry: FileEntry) -> tuple[FileEntry, int]:
        """Return a file's entry, with the number of the array's chunks that the file holds."""
        if (position := keys.parse(entry.key, len(grid))) is None:
            return entry, 0
        # Files can outlive an array that shrank, and shards reach past its edges.
        steps = shards.grid if shards else (1,) * len(grid)
        sides = zip(grid, position, steps, strict=True)
        inside = [max(total - index * step, 0) for total, index, step in sides]
        if shards is None or not all(inside):
            return entry, int(all(inside))
        with reading(folder / entry.key):
            offsets = shards.read_index(folder / entry.key)[..., 0]
        return entry, int((offsets[tuple(map(slice, inside))] != _ABSENT).sum())

    def counted() -> Iterator[FileEntry]:
        nonlocal written, saw_metadata
        for entry, found in overlapped(count, folder.walk(), folder.most_requests if shards else 1):
            written += found
            saw_metadata |= entry.key in ("zarr.json", ".zarray")
            yield entry

    seen = Watched.of(folder, counted())
    if not saw_metadata:
        raise InputError(
            f"The server does not list {folder}, so missing chunks cannot be counted. Give the "
            "URL of its object store, or download it."
        )
    return seen, written
