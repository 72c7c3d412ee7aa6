"""This module keeps tiles of an input's rows in scratch files, stored column by column.

Without them, where a chunk holds whole rows, each block of columns would decode the whole input
again.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deflate
import numpy as np
from scipy.sparse import csr_array

from streampca.core.arrays import Array, Block, carve, is_sparse, zeros
from streampca.io.sources.flat import FlatSource
from streampca.io.sources.source import Read, Rectangle, Source, reading
from streampca.storage.places import LocalPlace

DENSE = -1
# This record describes one file. `values` is how many a sparse tile stores, or else `DENSE`.
COPY = np.dtype([("name", "U16"), ("rows", "i8"), ("values", "i8"), ("type", "U4"), ("crc", "u4")])

_READ_BYTES = 1 << 22


def write_copy(tile: Block, path: Path) -> Array:
    """Write a tile to `path` column by column, and return an array of its one `COPY` record."""
    if is_sparse(tile):
        flipped = tile.tocsc()
        arrays = [flipped.indptr.astype("i8"), flipped.data, flipped.indices.astype("i4")]
    else:
        arrays = [zeros(tile.T.shape, tile.dtype)]  # malloc would keep it into the later passes
        arrays[0][...] = tile.T
    crc = 0
    with path.open("wb") as file:
        for array in arrays:
            data = array.reshape(-1).view(np.uint8)
            file.write(data.data)
            crc = deflate.crc32(data, crc)
    values = tile.nnz if is_sparse(tile) else DENSE
    return np.array([(path.name, tile.shape[0], values, tile.dtype.str, crc)], COPY)


def is_intact(copy: Any, folder: Path) -> bool:
    """Tell whether the file of a `COPY` record can be read and still matches its checksum."""
    crc = 0
    try:
        with (folder / copy["name"]).open("rb") as file:
            while data := file.read(_READ_BYTES):
                crc = deflate.crc32(data, crc)
    except OSError:
        return False
    return bool(crc == copy["crc"])


def copy_source(copy: Any, folder: Path, columns: int) -> Source:
    """Return a source that reads the transpose of the tile that a `COPY` record describes."""
    common: dict[str, Any] = {
        "name": f"The scratch copy in {folder}",
        "shape": (columns, int(copy["rows"])),
        "dtype": np.dtype(copy["type"]),
        "place": LocalPlace.of(folder / copy["name"]),
    }
    if copy["values"] == DENSE:
        return FlatSource(**common, offset=0)
    return _SparseCopy(**common, values=int(copy["values"]))


@dataclass(frozen=True, kw_only=True, eq=False)
class _SparseCopy(Source):
    """This source reads a file of pointers, then values, then indices, into dense blocks.

    A read allocates up to 16 bytes for each value and its index, and 32 a row for the pointers and
    their copies.
    """

    place: LocalPlace
    values: int

    def library_bytes(self, rows: int) -> int:
        return 16 * min(self.values, rows * self.shape[1]) + 32 * rows

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        values_at = 8 * (self.shape[0] + 1)
        indices_at = values_at + 8 * self.values

        def vector(offset: int, kind: str, start: int, stop: int) -> Array:
            size = np.dtype(kind).itemsize
            return self.place.read_range(offset + start * size, (stop - start) * size).view(kind)

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            with reading(self.name):
                pointers = vector(0, "i8", rows.start, rows.stop + 1)
                run = int(pointers[0]), int(pointers[-1])
                values, indices = vector(values_at, "f8", *run), vector(indices_at, "i4", *run)
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype)
            pointers = (pointers - run[0]).astype("i4")
            csr_array((values, indices, pointers), shape=block.shape).toarray(out=block)
            return block[:, columns]

        yield read
