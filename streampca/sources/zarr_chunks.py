"""Finding a Zarr array's chunks, in files of their own or inside shards."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streampca.core.arrays import Array
from streampca.sources.chunked import ChunkedSource, Load
from streampca.sources.places import Place, read_range
from streampca.sources.zarr_codecs import Decoder

_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class Keys:
    """How a position in the grid of files is spelt: `c/0/1`, `0.1` and so on."""

    prefix: str
    separator: str

    def spell(self, row: int, column: int) -> str:
        return f"{self.prefix}{row}{self.separator}{column}"

    def parse(self, key: str) -> tuple[int, int] | None:
        match = re.fullmatch(rf"{re.escape(self.prefix)}(\d+){re.escape(self.separator)}(\d+)", key)
        return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class Shards:
    grid: tuple[int, int]  # chunks in a shard, down and across
    index_bytes: int
    index_at_end: bool
    index_decoder: Decoder

    def read_index(self, file: IO[bytes]) -> Array:
        """The offset and length of each chunk, in an array of shape (down, across, 2)."""
        size = file.seek(0, os.SEEK_END)
        if size < self.index_bytes:
            raise EOFError("a shard is shorter than its index")
        data = read_range(
            file, size - self.index_bytes if self.index_at_end else 0, self.index_bytes
        )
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

    @property
    def spare_bytes(self) -> int:
        return self.chunk_bytes + self.chunk_bytes // 128 + 1024  # what will not compress grows

    def library_bytes(self, rows: int) -> int:
        index = 3 * self.shards.index_bytes if self.shards else 0
        return (self.decoder.copies + self.place.copies) * self.chunk_bytes + index

    @contextmanager
    def open_chunks(self) -> Iterator[Load]:
        def load(row: int, column: int, out: Array, spare: Array) -> Array:
            position = row // self.chunks[0], column // self.chunks[1]
            try:
                if self.shards:
                    data = shard.read(self.shards, *position, spare)
                else:
                    data = (self.place / self.keys.spell(*position)).read(spare)
            except FileNotFoundError:
                data = None
            if data is None:  # counted and reported when the array was opened
                out[...] = self.fill
                return out
            return self.decoder.decode(data, out)

        with _OpenShard(self.place, self.keys) as shard:
            yield load


class _OpenShard(ExitStack):
    """Keeps the shard last read open, with its index."""

    def __init__(self, place: Place, keys: Keys) -> None:
        super().__init__()
        self._place, self._keys = place, keys
        self._key: str | None = None

    def read(self, shards: Shards, row: int, column: int, spare: Array) -> Array | None:
        shard_row, row = divmod(row, shards.grid[0])
        shard_column, column = divmod(column, shards.grid[1])
        key = self._keys.spell(shard_row, shard_column)
        if key != self._key:
            self.close()
            self._key = None
            self._file = self.enter_context((self._place / key).open())
            self._index = shards.read_index(self._file)
            self._key = key
        offset, size = self._index[row, column].tolist()
        return None if offset == _ABSENT else read_range(self._file, offset, size, spare)
