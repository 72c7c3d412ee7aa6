"""Allele counts, at two bits each in a scratch file that can be read by samples or by variants.

Genotypes are stored a variant at a time, so a block of samples would read all of the file again.
The copy has the same codes as PLINK's `.bed`, in chunks.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.io.sources.files import ChunkedSource, Corner, Load, chunk_grid, grid_position
from streampca.io.sources.source import Axes, Source
from streampca.storage.disk import Scratch, writing
from streampca.storage.places import LocalPlace

CALLS_A_BYTE = 4
MISSING_CODE, CODE_OF_COUNT = 1, np.array([3, 2, 0], np.uint8)
SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)  # of the calls in a byte, in their order

_COUNTS = np.array([2, np.nan, 1, 0])[np.arange(256)[:, None] >> SHIFTS & 3]  # in each byte
_MOST_VARIANTS, _CHUNK_CALLS, _BAND_BYTES = 4096, 1 << 18, 1 << 24


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedGenotypes(ChunkedSource):
    """Variants by samples, in whole chunks that follow one another in the file at `place`."""

    place: LocalPlace

    @property
    def spare_bytes(self) -> int:
        return self.chunk_bytes // self.dtype.itemsize // CALLS_A_BYTE

    def library_bytes(self, rows: int) -> int:
        return 8 * self.spare_bytes  # for the bytes as indices

    @contextmanager
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> Iterator[Load]:
        counts = _COUNTS if self.dtype.kind == "f" else np.nan_to_num(_COUNTS)
        table, size = counts.astype(self.dtype), self.spare_bytes
        across = chunk_grid(self.axes.shape, self.stored_chunks)[1]

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            row, column = grid_position(corner, self.stored_chunks)
            packed = read_range((row * across + column) * size, size, spare)
            table.take(packed, axis=0, out=out.reshape(size, CALLS_A_BYTE), mode="clip")
            return out

        with self.place.ranges() as read_range:
            yield load


def copying_bytes(samples: int) -> int:
    """Return the memory that `copied_genotypes` takes, besides the blocks that it is given."""
    return 4 * max(_BAND_BYTES, samples)


def copied_genotypes(
    blocks: Iterable[Array], axes: Axes, scratch: Scratch, **origin: Any
) -> Source:
    """Copy blocks of variants, each a row of packed bytes, and return the source of their counts.

    Without a missing call those are integers. `origin` has further fields of the source.
    """
    variants, samples = axes.shape
    width = max(-(-samples // CALLS_A_BYTE), 1)
    height = max(min(_MOST_VARIANTS, _BAND_BYTES // width, variants), 1)
    step = min(_CHUNK_CALLS // height // CALLS_A_BYTE, width)
    band, filled, has_gaps = np.zeros((height, -(-width // step) * step), np.uint8), 0, False
    path = scratch.new_folder() / "genotypes"
    with writing(f"A scratch copy of {origin['name']}"), path.open("wb") as file:

        def write() -> None:
            file.write(np.ascontiguousarray(band.view(f"V{step}").T).view(np.uint8).data)

        for block in blocks:
            has_gaps = has_gaps or bool((block & ~(block >> 1) & 0b01010101).any())
            while len(block):
                taken, block = block[: height - filled], block[height - filled :]
                band[filled : (filled := filled + len(taken)), :width] = taken
                if not (filled := filled % height):
                    write()
        if filled:
            write()
    chunks = height, CALLS_A_BYTE * step
    return PackedGenotypes(
        **origin,
        shape=axes.matrix_shape,
        dtype=np.dtype(np.float32 if has_gaps else np.int8),
        axes=axes,
        stored_chunks=chunks,
        chunks=axes.matrix_chunks(chunks),
        place=LocalPlace.of(path),
    )
