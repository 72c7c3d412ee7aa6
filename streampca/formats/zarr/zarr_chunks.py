"""Finding a Zarr array's chunks, in files of their own or inside shards."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.formats.zarr.zarr_codecs import Decoder
from streampca.sources.chunked import ChunkedSource, Corner, Load, grid_position
from streampca.storage.fetching import fetching, fetching_bytes, requests_in_flight
from streampca.storage.places import Place, read_range

_ABSENT = 2**64 - 1
_INDEXES_KEPT = 4


@dataclass(frozen=True)
class Keys:
    """How a position in the grid of files is spelt: `c/0/1`, `0.1` and so on."""

    prefix: str
    separator: str

    def spell(self, position: tuple[int, ...]) -> str:
        return self.prefix + self.separator.join(map(str, position))

    def parse(self, key: str, rank: int) -> tuple[int, ...] | None:
        parts = key.removeprefix(self.prefix).split(self.separator)
        is_chunk = (
            key.startswith(self.prefix) and len(parts) == rank and all(map(str.isdecimal, parts))
        )
        return tuple(map(int, parts)) if is_chunk else None


@dataclass(frozen=True)
class Shards:
    grid: tuple[int, ...]  # chunks in a shard, along each axis
    index_bytes: int
    index_at_end: bool
    index_decoder: Decoder

    def read_index(self, shard: Place) -> Array:
        """The offset and length of each chunk, in an array of shape (*grid, 2)."""
        with shard.open() as file:
            size = file.seek(0, os.SEEK_END)
            if size < self.index_bytes:
                raise EOFError("a shard is shorter than its index")
            start = size - self.index_bytes if self.index_at_end else 0
            data = read_range(file, start, self.index_bytes)
        index = self.index_decoder.decode(data, np.empty((*self.grid, 2), np.uint64))
        written = index[is_written(index)]
        if (written > size).any() or (written.sum(axis=1) > size).any():
            raise EOFError("a shard's index points past its end")
        return index


def is_written(index: Array) -> Array:
    written: Array = index[..., 0] != _ABSENT
    return written


@dataclass(frozen=True, kw_only=True, eq=False)
class ZarrSource(ChunkedSource):
    place: Place
    keys: Keys
    shards: Shards | None
    decoder: Decoder
    fill: Any
    complete: bool  # whether every chunk was there when the array was opened

    @property
    def spare_bytes(self) -> int:
        if self.place.copies:
            return 0
        return self.chunk_bytes + self.chunk_bytes // 128 + 1024  # what will not compress grows

    def library_bytes(self, rows: int) -> int:
        indexes = (_INDEXES_KEPT + 3) * self.shards.index_bytes if self.shards else 0
        decoding = self.decoder.copies * self.chunk_bytes
        return fetching_bytes(self.place, self.chunk_bytes) + decoding + indexes

    @contextmanager
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> Iterator[Load]:
        index_lock = threading.Lock()
        store_is_there = cache(self.place.is_folder)

        @lru_cache(_INDEXES_KEPT)
        def index_of(key: str) -> Array:
            assert self.shards
            return self.shards.read_index(self.place / key)

        def stored_bytes(corner: Corner, spare: Array | None) -> Array | None:
            position = grid_position(corner, self.stored_chunks)
            try:
                if self.shards is None:
                    return (self.place / self.keys.spell(position)).read(spare)
                shard, inside = zip(*map(divmod, position, self.shards.grid), strict=True)
                key = self.keys.spell(shard)
                with index_lock:
                    offset, size = index_of(key)[inside].tolist()
                return (
                    None
                    if offset == _ABSENT
                    else (self.place / key).read_range(offset, size, spare)
                )
            except FileNotFoundError:
                if self.complete or not store_is_there():  # as on a worker that lacks the mount
                    raise
                return None

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            data = fetch(corner, spare)
            if data is None:  # counted and reported when the array was opened
                out[...] = self.fill
                return out
            return self.decoder.decode(data, out)

        in_flight = requests_in_flight(self.place, self.chunk_bytes)
        with fetching(stored_bytes, upcoming, in_flight) as fetch:
            yield load
