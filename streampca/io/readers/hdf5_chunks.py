"""This module chooses the fastest right way to read an HDF5 dataset, and decodes its chunks.

h5py holds one lock for the whole of a read, decompression included, so threads that read through it
take turns, and hold the GIL too. So gzip, shuffle and fletcher32 are undone in the calling thread,
and only other filters are left to h5py.

For the same reason, the stored bytes are read by their offsets. That needs an index of every chunk,
which grows with the rows: beyond `_MOST_INDEXED_CHUNKS`, h5py fetches the bytes of a local file
instead. Behind a URL the index is always wanted, since the lock would allow only one request at a
time.
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import deflate
import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from streampca.core.arrays import Array
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import Kernel
from streampca.io.readers.hdf5_storage import (
    Storage,
    fill_of,
    filters_of,
    has_bitfields,
    name_of,
    open_file,
    read_box,
)
from streampca.io.sources.files import (
    ChunkedSource,
    Corner,
    Load,
    chunk_grid,
    count_chunks,
    grid_position,
    packed_strides,
    plain_source,
    stored_lengths,
)
from streampca.io.sources.source import Axes, Source, reading
from streampca.storage.places import Place, Watched, fetching, fetching_bytes, requests_in_flight

_MOST_INDEXED_CHUNKS = 1 << 16
_KNOWN_PIPELINE = (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32)
_LIBRARY_CACHE_BYTES = 6_000_000  # metadata, the selection of each chunk, and type conversion
_ODD_CHUNK_BYTES = 1_000_000  # where h5py reads only the chunks that an index has no bytes for
# Below this size, a Python call for each chunk costs more than waiting for h5py's lock.
_SMALL_CHUNK_BYTES = 1 << 13
_OPEN_SOURCE_BYTES = 700_000
_TOUCHED_CHUNK_BYTES = 8_000  # what HDF5 takes for each chunk that one read touches
_MOST_CHUNKS_A_READ = 256
_ROWS_A_READ = 1024
_VALUES_A_READ = 1 << 22
_VECTOR_VALUES_A_READ = 1 << 16


def dataset_source(
    dataset: h5py.Dataset, axes: Axes, place: Place, storage: Storage, watched: tuple[Watched, ...]
) -> Source:
    """Return a source of a dataset's values as stored, given the `storage` that `examine` found.

    A contiguous dataset of an ordinary type is read as plain bytes, without HDF5.
    """
    common: dict[str, Any] = {
        "name": name_of(dataset, place),
        "dtype": dataset.dtype,
        "address": place.address,
        "dataset": dataset.name,
        "watched": (*watched, *storage.watched),
        "notes": tuple(storage.notes),
        "place": place,
    }
    # A 12-bit integer, say, is reported as int16 but stored otherwise.
    plain_type = dataset.id.get_type() == h5t.py_create(dataset.dtype, logical=True)
    contiguous = dataset.id.get_create_plist().get_layout() == h5d.CONTIGUOUS
    stored_whole = dataset.size and dataset.id.get_storage_size() == dataset.nbytes
    if plain_type and contiguous and stored_whole and not dataset.external:
        strides = packed_strides(dataset.shape, dataset.dtype.itemsize)
        return plain_source(axes, strides, **common, offset=dataset.id.get_offset())

    filters = tuple(code for code, _ in filters_of(dataset))
    chunks = _reading_chunks(dataset, axes, storage)
    known_pipeline = filters == tuple(code for code in _KNOWN_PIPELINE if code in filters)
    decode_here = plain_type and chunks == dataset.chunks and known_pipeline
    few_chunks = count_chunks(dataset.shape, chunks) <= _MOST_INDEXED_CHUNKS
    indexed = decode_here and (few_chunks or place.most_requests > 1) and _can_be_indexed(dataset)
    return Hdf5Source(
        **common,
        shape=axes.matrix_shape,
        axes=axes,
        stored_chunks=chunks,
        chunks=axes.matrix_chunks(chunks),
        file_chunks=dataset.chunks or chunks,
        filters=filters if decode_here else None,
        stored_chunk_bytes=storage.chunk_bytes,
        virtual_bytes=_virtual_bytes(storage, chunks) if dataset.is_virtual else 0,
        fill=fill_of(dataset),
        index=_chunk_index(dataset) if indexed else None,
    )


def _reading_chunks(dataset: h5py.Dataset, axes: Axes, storage: Storage) -> tuple[int, ...]:
    """Return the shape of one read: a stored chunk, or a group of them where they are small.

    A dataset without chunks of its own is read in runs of rows. If it is virtual, those are
    multiples of its sources' tallest chunks.
    """
    row_axis, row_values = axes.order[0], max(math.prod(axes.lengths(axes.order[1:])), 1)
    most_rows = _ROWS_A_READ if axes.others else _VECTOR_VALUES_A_READ
    most_rows = min(most_rows, _VALUES_A_READ // row_values)
    if dataset.chunks is None:
        most_rows = min(most_rows, _MOST_CHUNKS_A_READ * storage.least_chunk_values // row_values)
        step = storage.chunk_rows if row_axis == 0 else 1
        return tuple(
            step * max(most_rows // step, 1) if axis == row_axis else max(length, 1)
            for axis, length in enumerate(dataset.shape)
        )
    chunks, room = list(dataset.chunks), _MOST_CHUNKS_A_READ
    if storage.chunk_bytes < _SMALL_CHUNK_BYTES:
        for axis in reversed(axes.order):
            across = math.ceil(axes.shape[axis] / chunks[axis])
            wanted = most_rows // chunks[axis] if axis == row_axis else across
            grouped = max(min(wanted, room), 1)
            chunks[axis], room = chunks[axis] * grouped, room // grouped
    return tuple(chunks)


def _virtual_bytes(storage: Storage, chunks: tuple[int, ...]) -> int:
    """Return the memory that HDF5 holds while it reads a virtual dataset by these chunks.

    It keeps each source open once it has read from it. The count of source chunks that one read
    touches is doubled, to allow for those that it only partly covers.
    """
    touched = 2 * math.prod(chunks) // storage.least_chunk_values
    return len(storage.watched) * _OPEN_SOURCE_BYTES + touched * _TOUCHED_CHUNK_BYTES


def _can_be_indexed(dataset: h5py.Dataset) -> bool:
    """Tell whether HDF5 can be trusted to report where the dataset's chunks are.

    Whether chunk offsets count a user block depends on HDF5's version. And where only a later axis
    is unlimited, HDF5 2.0 can report a chunk at the place of another.
    """
    unlimited = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    return not dataset.file.userblock_size and (len(unlimited) != 1 or unlimited == [0])


def _chunk_index(dataset: h5py.Dataset) -> Array:
    """Return the offset, size and filter mask of each chunk, as records shaped like the grid.

    A chunk that was never written has a size of zero.
    """
    chunks = dataset.chunks
    index = np.zeros(chunk_grid(dataset.shape, chunks), "u8, u4, u4")
    found = array("Q")
    dataset.id.chunk_iter(
        lambda c: found.extend((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask))
    )
    *corners, offsets, sizes, masks = np.array(found, np.int64).reshape(-1, len(chunks) + 3).T
    positions = tuple(corner // length for corner, length in zip(corners, chunks, strict=True))
    for name, values in zip(index.dtype.names or (), (offsets, sizes, masks), strict=True):
        index[name][positions] = values
    return index


@dataclass(frozen=True, kw_only=True, eq=False)
class Hdf5Source(ChunkedSource):
    """This source reads an HDF5 dataset that cannot be read as plain bytes.

    `filters` holds the filters to undo here, in the order of writing, or is None to read through
    h5py. In that case each of `stored_chunks` may span several of the file's chunks, or be a mere
    reading size where the file has none.
    """

    place: Place
    dataset: str
    file_chunks: tuple[int, ...]
    filters: tuple[int, ...] | None
    stored_chunk_bytes: int  # of the largest chunk in the file or its sources, decoded
    virtual_bytes: int  # what HDF5 holds for the sources of a virtual dataset
    fill: Any
    index: Array | None = None  # from `_chunk_index`
    index_start: int = 0  # the row of chunks at which `index` starts

    def needing(self, columns: Array) -> Source:
        ungrouped = ChunkedSource.needing(self._ungrouped(self.axes.others), columns)
        needed = ungrouped.needed if isinstance(ungrouped, ChunkedSource) else None
        return ungrouped if needed is not None and needed.mean() < 0.5 else super().needing(columns)

    def for_few_rows(self) -> Source:
        return self._ungrouped(self.axes.sample)

    def _ungrouped(self, axes: tuple[int, ...]) -> "Hdf5Source":
        """Return a source that reads one of the file's chunks at a time along these axes."""
        both = enumerate(zip(self.file_chunks, self.stored_chunks, strict=True))
        chunks = tuple(own if axis in axes else grouped for axis, (own, grouped) in both)
        return replace(self, stored_chunks=chunks, chunks=self.axes.matrix_chunks(chunks))

    def library_bytes(self, rows: int) -> int:
        """Return the memory that fetching and decoding take outside the caller's buffer.

        Decoding holds three chunks: the stored bytes, and a filter's input and output. HDF5 finds
        the size of inflated data by doubling its buffer, so reading through h5py takes a fourth.
        """
        decoding = (4 if self.filters is None else 3) * self.stored_chunk_bytes
        caches = _LIBRARY_CACHE_BYTES if self.index is None else _ODD_CHUNK_BYTES
        fetched = fetching_bytes(self.place, self.chunk_bytes)
        return decoding + fetched + caches + self.virtual_bytes

    def portable(self, start: int, stop: int) -> Source:
        """Return a source that carries only the part of the index that these rows need."""
        if self.index is None or self.axes.sample != (0,):
            return self
        first, last = (row // self.chunks[0] - self.index_start for row in (start, stop - 1))
        index_start = self.index_start + first
        return replace(self, index=self.index[first : last + 1], index_start=index_start)

    @contextmanager
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> Iterator[Load]:
        @cache
        def dataset() -> h5py.Dataset:
            return exits.enter_context(open_file(self.place))[self.dataset]

        def stored_bytes(corner: Corner, spare: Array | None) -> tuple[int, Any] | None:
            """Return a chunk's mask of skipped filters and its bytes, or None if that fails."""
            if self.index is not None:
                chunk_row, *rest = grid_position(corner, self.stored_chunks)
                offset, size, skipped = self.index[chunk_row - self.index_start, *rest].tolist()
                return (skipped, read_range(offset, size, None)) if size else None
            identifier = dataset().id
            with suppress(RuntimeError, OSError, ValueError):  # unwritten or damaged: ask h5py
                return identifier.read_direct_chunk(corner)  # type: ignore[no-any-return]
            return None

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            stored = None if self.filters is None else fetch(corner, None)
            chunk = None if stored is None else self._decode_here(*stored, corner, out, kernel)
            return self._read_by_h5py(dataset(), corner, out) if chunk is None else chunk

        kernel = new_kernel()
        in_flight = 1 if self.index is None else requests_in_flight(self.place, self.chunk_bytes)
        with ExitStack() as exits:
            with reading(self.name):
                read_range = exits.enter_context(self.place.ranges())
            fetch = exits.enter_context(fetching(stored_bytes, upcoming, in_flight))
            yield load

    def _decode_here(
        self, skipped: int, data: Any, corner: Corner, out: Array, kernel: Kernel
    ) -> Array | None:
        """Undo a chunk's filters, or return None to leave it to h5py.

        `skipped` has a bit set for each filter that was not applied. The result is `out` if the
        chunk was shuffled, and otherwise a view of the decoded bytes.
        """
        assert self.filters is not None
        looks_unfiltered = self.filters and len(data) == self.chunk_bytes
        if looks_unfiltered and stored_lengths(corner, self.axes.shape, out.shape) != out.shape:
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
            return stored.view(self.dtype).reshape(self.stored_chunks)
        kernel.unshuffle(stored, out)
        return out

    def _read_by_h5py(self, dataset: h5py.Dataset, corner: Corner, out: Array) -> Array:
        lengths = stored_lengths(corner, self.axes.shape, self.stored_chunks)
        out[...] = self.fill  # with fill_time="never", HDF5 leaves unwritten parts untouched
        stored = tuple(
            slice(first, first + length) for first, length in zip(corner, lengths, strict=True)
        )
        if has_bitfields(dataset):
            out[tuple(map(slice, lengths))] = read_box(dataset, corner, lengths)
        else:
            dataset.read_direct(out, stored, tuple(map(slice, lengths)))
        return out
