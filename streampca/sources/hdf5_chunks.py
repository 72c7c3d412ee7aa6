"""Decoding HDF5 chunks: gzip, shuffle and fletcher32 in the calling thread, the rest by h5py.

h5py holds one lock for the whole of a read, decompression included, so threads that read
through it take turns. Here it only fetches the stored bytes. Reading them by offset instead
would need an index of every chunk, and so memory that grows with the rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import deflate
import h5py
import numpy as np
from h5py import h5z

from streampca.core.arrays import Array
from streampca.sources.chunked import ChunkedSource, Load
from streampca.sources.hdf5_files import open_file
from streampca.sources.places import Place

_KNOWN_PIPELINE = (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32)
_LIBRARY_CACHE_BYTES = 6_000_000  # metadata, the selection of each chunk, and type conversion


def is_known_pipeline(filters: tuple[int, ...]) -> bool:
    return filters == tuple(code for code in _KNOWN_PIPELINE if code in filters)


@dataclass(frozen=True, kw_only=True, eq=False)
class Hdf5Source(ChunkedSource):
    place: Place
    dataset: str
    # The filters to undo here, or None to read through h5py. In that case `chunks` may span
    # several stored chunks, or be a mere reading size where the layout has none.
    filters: tuple[int, ...] | None
    stored_chunk_bytes: int
    fill: Any

    def library_bytes(self, rows: int) -> int:
        # The stored bytes, and a filter's input and output. HDF5 finds the size of inflated
        # data by doubling its buffer, which takes one more.
        return (4 if self.filters is None else 3) * self.stored_chunk_bytes + _LIBRARY_CACHE_BYTES

    @contextmanager
    def open_chunks(self) -> Iterator[Load]:
        with open_file(self.place) as file:
            dataset = file[self.dataset]

            def load(row: int, column: int, out: Array, spare: Array) -> Array:
                chunk = self._decode_here(dataset, row, column, out)
                return self._read_by_h5py(dataset, row, column, out) if chunk is None else chunk

            yield load

    def _decode_here(
        self, dataset: h5py.Dataset, row: int, column: int, out: Array
    ) -> Array | None:
        if self.filters is None:
            return None
        try:
            skipped, data = dataset.id.read_direct_chunk((row, column))
        except (RuntimeError, OSError, ValueError):
            return None  # never written, or damaged: h5py knows which
        at_edge = row + self.chunks[0] > self.shape[0] or column + self.chunks[1] > self.shape[1]
        if at_edge and self.filters and len(data) == self.chunk_bytes:
            return None  # a file can opt out of filtering edge chunks, and no mask says so

        applied = [code for bit, code in enumerate(self.filters) if not skipped >> bit & 1]
        if h5z.FILTER_FLETCHER32 in applied:
            from numcodecs import Fletcher32

            data = Fletcher32().decode(data)
        if h5z.FILTER_DEFLATE in applied:
            data = deflate.zlib_decompress(data, self.chunk_bytes)
        stored = np.frombuffer(data, np.uint8)
        if stored.size != self.chunk_bytes:
            raise ValueError(f"it holds {stored.size:,} bytes instead of {self.chunk_bytes:,}")
        if h5z.FILTER_SHUFFLE not in applied:
            return stored.view(self.dtype).reshape(self.chunks)
        _unshuffle(stored, out)
        return out

    def _read_by_h5py(self, dataset: h5py.Dataset, row: int, column: int, out: Array) -> Array:
        rows = min(self.chunks[0], self.shape[0] - row)
        columns = min(self.chunks[1], self.shape[1] - column)
        out[...] = self.fill  # with fill_time="never", HDF5 leaves unwritten parts untouched
        stored = np.s_[row : row + rows, column : column + columns]
        dataset.read_direct(out, stored, np.s_[:rows, :columns])
        return out


def _unshuffle(stored: Array, out: Array) -> None:
    """Shuffling stores the first byte of every value, then every second byte, and so on."""
    planes = stored.reshape(out.itemsize, -1)
    interleaved = out.reshape(-1).view(np.uint8).reshape(-1, out.itemsize)
    # One plane at a time is six times faster than assigning the transpose.
    for position, plane in enumerate(planes):
        interleaved[:, position] = plane
