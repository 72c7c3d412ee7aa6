"""Transposes of the inputs, from which the wide route reads whole columns.

`Flipped` transposes a piece as it is read, and `SideBySide` joins such transposes. Where a chunk
holds whole rows, each block of columns would then decode the whole input again. For that case,
`write_copy` keeps tiles of rows in scratch files, column by column.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import deflate
import numpy as np
import scipy

from streampca.core.arrays import Array, Block, Order, carve, is_sparse, zeros
from streampca.core.kernels.compiled import new_kernel
from streampca.io.sources.files import FlatSource
from streampca.io.sources.memory import ArraySource
from streampca.io.sources.source import Read, Rectangle, Source, aligned, reading, split_rows
from streampca.io.sources.stack import Piece
from streampca.storage.places import LocalPlace

_ROWS_AT_ONCE = 256
_COLUMNS_A_BAND = 4096  # so that each of the many reads is worth its call

DENSE = -1
# Record of one scratch file. `values` is how many a sparse tile stores, or else `DENSE`.
COPY = np.dtype([("name", "U16"), ("rows", "i8"), ("values", "i8"), ("type", "U4"), ("crc", "u4")])

_READ_BYTES = 1 << 22


@dataclass(frozen=True, kw_only=True, eq=False)
class Flipped(Source):
    """Transpose of one piece of an input."""

    piece: Piece

    @classmethod
    def of(cls, piece: Piece) -> "Flipped":
        source = piece.source
        shape = source.shape[1], piece.rows
        return cls(name=source.name, shape=shape, dtype=source.dtype, piece=piece)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        stored = self.piece.source.buffer_bytes(min(self._step, self.piece.rows), rows)
        return aligned(super().buffer_bytes(rows)) + stored

    def library_bytes(self, rows: int) -> int:
        return self.piece.source.library_bytes(min(self._step, self.piece.rows))

    def portable_bytes(self, rows: int) -> int:
        return self.piece.source.portable_bytes(self.piece.rows) * rows // self.shape[0]

    def check_same_file(self) -> None:
        self.piece.source.check_same_file()

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        piece = self.piece
        steps = list(split_rows(piece.start, piece.stop, self._step))

        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            if isinstance(piece.source, ArraySource):  # which lends any rectangle
                return read_stored(slice(piece.start, piece.stop), rows, buffer).T[:, columns]
            block = carve(buffer, (piece.rows, rows.stop - rows.start), self.dtype)
            for each in steps:
                stored = read_stored(each, rows, buffer[aligned(block.nbytes) :])
                block[each.start - piece.start : each.stop - piece.start] = stored
            return block.T[:, columns]

        ahead = upcoming and [(each, rows) for rows, _ in upcoming for each in steps]
        with piece.source.open(ahead) as read_stored:
            yield read

    @property
    def _step(self) -> int:
        """Number of the piece's own rows to read at a time."""
        return self.piece.source.band_rows(_ROWS_AT_ONCE)


@dataclass(frozen=True, kw_only=True, eq=False)
class SideBySide(Source):
    """Source that concatenates the columns of sources with the same number of rows."""

    parts: tuple[Source, ...]
    order: Order

    @classmethod
    def of(cls, name: str, parts: Sequence[Source], order: Order, run: int = 1) -> "SideBySide":
        """Join `parts`, whose rows are stored in runs of `run`. Blocks have this `order`."""
        shape = parts[0].shape[0], sum(part.shape[1] for part in parts)
        dtype = np.result_type(*{part.dtype for part in parts})
        chunks = (run, shape[1]) if run > 1 else None
        return cls(
            name=name, shape=shape, dtype=dtype, chunks=chunks, parts=tuple(parts), order=order
        )

    def band_rows(self, tile_rows: int) -> int:
        return super().band_rows(tile_rows if self.chunks else max(tile_rows, _COLUMNS_A_BAND))

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return aligned(super().buffer_bytes(rows)) + max(p.buffer_bytes(rows) for p in self.parts)

    def library_bytes(self, rows: int) -> int:
        return max(part.library_bytes(rows) for part in self.parts)

    def portable(self, start: int, stop: int) -> Source:
        if not self.portable_bytes(stop - start):
            return self
        rows = self.read_once(start, stop)
        held = ArraySource(**self.common_fields(), array=rows, first_row=start)
        # It stays a `SideBySide`, since its bands decide where the tiles are cut.
        return replace(self, parts=(held,))

    def portable_bytes(self, rows: int) -> int:
        held = any(part.portable_bytes(rows) for part in self.parts)
        return rows * self.shape[1] * self.dtype.itemsize if held else 0

    def check_same_file(self) -> None:
        for part in self.parts:
            part.check_same_file()

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype, self.order)
            start = 0
            for part in self.parts:  # opened in turn, since there may be thousands
                with part.open([(rows, part.all_columns)]) as read_part:
                    values = read_part(rows, part.all_columns, buffer[aligned(block.nbytes) :])
                    if len(self.parts) == 1 and isinstance(part, Flipped):
                        return values[:, columns]  # which is the caller's array, or in the buffer
                    block[:, start : start + part.shape[1]] = values
                start += part.shape[1]
            return block[:, columns]

        yield read


def write_copy(tile: Block, path: Path) -> Array:
    """Write a tile to `path` column by column, and return an array of its one `COPY` record."""
    if is_sparse(tile):
        flipped = tile.tocsc()
        arrays = [flipped.indptr.astype("i8"), flipped.data, flipped.indices.astype("i4")]
    else:
        arrays = [zeros(tile.T.shape, tile.dtype)]  # malloc would keep it into the later passes
        if tile.dtype == np.float64:
            new_kernel().widen(tile.T, arrays[0])  # which transposes faster than NumPy
        else:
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
    """Scratch file of pointers, then values, then indices, that is read into dense blocks.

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
            scipy.sparse.csr_array((values, indices, pointers), shape=block.shape).toarray(
                out=block
            )
            return block[:, columns]

        yield read
