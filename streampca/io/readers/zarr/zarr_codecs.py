"""This module decodes one Zarr chunk: common codecs in the calling thread, and the rest by zarr.

zarr's reader goes through one event loop and makes several copies of each chunk. Calling the codecs
directly lets zstd and Blosc write straight into the caller's buffer.
"""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from streampca.core.arrays import Array, Order

Metadata = dict[str, Any]

_DECODE_IN_PLACE = {"zstd", "blosc"}
_V3_CODECS: dict[str, Metadata] = {
    "zstd": {"id": "zstd"},
    "gzip": {"id": "gzip"},
    "blosc": {"id": "blosc"},
    "crc32c": {"id": "crc32c", "location": "end"},
}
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
    """This decoder calls codecs that turn bytes into bytes, and finds plain values underneath.

    `configs` holds their numcodecs configurations, in the order of decoding.
    """

    configs: tuple[Metadata, ...]
    dtype: np.dtype[Any]
    order: Order

    @property
    def copies(self) -> int:
        """This is how many chunks' worth of memory decoding takes, with what malloc keeps of it."""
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
    """This decoder has zarr read the bytes as the only chunk of an array in memory.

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
