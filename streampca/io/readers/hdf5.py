"""The reader of HDF5 and NetCDF 4: a file's tree, and the fastest right way to read a dataset.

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

from streampca.core.arrays import Array, check_numbers
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import Kernel
from streampca.core.labels.labels import TEXT, text_lengths
from streampca.errors import InputError
from streampca.io.conventions.choosing import array_at, list_store, requested_array
from streampca.io.conventions.store import Node, Store, block_slices
from streampca.io.labelled import Field, LabelledArray, Listed, Request, check_depth, is_too_deep
from streampca.io.readers import hdf5_tables
from streampca.io.readers.hdf5_storage import (
    StorageInfo,
    attributes_of,
    examine,
    fill_of,
    filters_of,
    has_bitfields,
    name_of,
    open_file,
    read_box,
    read_rows,
    stacked_members,
    unwritten_in,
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
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Axes, Source, reading, stamp_in
from streampca.io.sources.views import apply_conventions
from streampca.sizes import SIZES
from streampca.storage.fetching import (
    Extent,
    fetching_joined,
    joining_bytes,
)
from streampca.storage.places import LocalPlace, Place, Watched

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
_NODES_KEPT = 32
_TEXTS_AT_ONCE = 1024  # few, since the next may be far longer than the last


def read(place: Place, request: Request) -> LabelledArray:
    with ExitStack() as exits:
        array = requested_array(Hdf5Store(place, exits.enter_context(open_file(place))), request)
        return replace(array, close=exits.pop_all().close)


def list_arrays(place: Place) -> list[Listed]:
    with open_file(place) as file:
        return list_store(Hdf5Store(place, file))


def refers_elsewhere(place: Place) -> bool:
    """Tell whether any link or dataset in a file leads to another file."""

    def leads_out(name: str, link: object) -> bool | None:
        if not isinstance(link, h5py.HardLink):
            return not isinstance(link, h5py.SoftLink) or None
        found = file[name]
        return (isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)) or None

    with open_file(place) as file:
        return bool(file.visititems_links(leads_out))


def describe_open(dataset: h5py.Dataset, name: str, request: Request) -> LabelledArray:
    """Describe an open dataset, such as one in memory, as its file's path would."""
    check_numbers(dataset.shape or (), _dtype(dataset), name)
    store = _OpenHdf5(dataset, name)
    return array_at(store, store.own, request)


class Hdf5Store(Store):
    """An open HDF5 file, which its caller owns and closes."""

    def __init__(self, place: Place, file: h5py.File) -> None:
        self.place, self._file, self._watched = place, file, Watched.of(place)
        # Conventions ask for the same few again and again, and h5py is slow to answer.
        self._latest: dict[str, tuple[Any, Node | None]] = {}

    def node(self, path: str) -> Node | None:
        return self._found(path)[1]

    def _found(self, path: str) -> tuple[Any, Node | None]:
        """Return what lies at a path, both as h5py's object and as a node."""
        if path not in self._latest:
            if len(self._latest) > _NODES_KEPT:
                self._latest.clear()
            if isinstance(found := self._at(path), h5py.Dataset):
                self._latest[path] = found, _array_node(path, found)
            else:
                is_group = isinstance(found, h5py.Group)
                self._latest[path] = found, Node(path, attributes_of(found)) if is_group else None
        return self._latest[path]

    def listing(self) -> list[Listed]:
        """List each dataset once, whatever its links, and skip NetCDF's bare dimensions."""
        arrays, seen = [], set()

        names: list[str] = []

        def note(name: str) -> bool | None:
            names.append(name)
            return is_too_deep(name) or None  # which ends the walk

        self._file.visit_links(note)
        check_depth(names[-1] if names else "", self.place)
        for name in names:
            found, node = self._found(f"/{name}" if isinstance(name, str) else name)
            if node and isinstance(found, h5py.Dataset) and found.id not in seen:
                seen.add(found.id)
                if not node.is_bare_dimension:
                    arrays.append(_listed(f"/{name}", found, node))
        return arrays

    def _at(self, path: str) -> Any:
        """Return what lies at a path, or None if a link leads nowhere or round in a circle."""
        first = path.strip("/").partition("/")[0] if isinstance(path, str) else "?"
        if first.isidentifier() and not self._file.id.links.exists(first.encode()):
            return None  # which `get` finds out by way of an exception
        try:
            return self._file.get(path) if first else self._file
        except RuntimeError as error:
            if "too many links" not in str(error):
                raise
            return None

    def names_in(self, path: str) -> list[str]:
        return [name for name in self._found(path)[0] if isinstance(name, str)]

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        file, dataset = self._file, self._found(node.path)[0]
        parts = _stored_sources(file, dataset, axes.sample, self.place, (self._watched,))
        return [self._with_conventions(part, dataset, node) for part in parts]

    def _with_conventions(self, stored: Source, dataset: h5py.Dataset, node: Node) -> Source:
        """Decode a dataset's source. Its dimension scales alone do not make it NetCDF's.

        NetCDF's default fill for floats is never data, but those for integers are saturated values.
        """
        attributes, dtype = node.attributes, node.dtype
        has_scales = "DIMENSION_LIST" in attributes
        is_netcdf = has_scales and (dtype.kind == "f" or "_NCProperties" in dataset.file.attrs)
        is_plain = has_scales and not is_netcdf and "_FillValue" not in attributes
        # The unmapped parts of a virtual dataset have a note of their own.
        fill = None if dataset.is_virtual else fill_of(dataset)
        stamp, revised = stamp_in(attributes_of(self._file)), int(is_plain and dtype.itemsize > 1)
        stored = replace(stored, stamp=stamp, revised=revised) if stamp or revised else stored
        return apply_conventions(stored, attributes, fill, is_netcdf=is_netcdf)

    def fill(self, node: Node) -> Any:
        return fill_of(self._found(node.path)[0])

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        with open_file(self.place) as file:
            yield from _blocks(file[path], field)


class _OpenHdf5(Hdf5Store):
    """An HDF5 file that cannot be opened again, and so is read through the caller's handle."""

    def __init__(self, dataset: h5py.Dataset, name: str) -> None:
        self._file, self._dataset, self._name, self._latest = dataset.file, dataset, name, {}
        self.own = _array_node(dataset.name or "/", dataset)

    def name_of(self, node: Node) -> str:
        return self._name if node.path == self.own.path else f"{node.path} beside {self._name}"

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        dataset, source = self._dataset, array_source(self._dataset, self._name, axes)
        source = replace(source, dataset=dataset.name, notes=unwritten_in(dataset, self._name))
        return [self._with_conventions(source, dataset, node)]

    def fill(self, node: Node) -> Any:
        return fill_of(self._dataset)

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        return _blocks(self._file[path], field)


def _array_node(path: str, dataset: h5py.Dataset) -> Node:
    attributes = attributes_of(dataset)
    dimensions = _dimensions(dataset) if attributes else ()
    return Node(path, attributes, dataset.shape or (), _dtype(dataset), dimensions)


def _blocks(dataset: h5py.Dataset, field: str | None) -> Iterator[Array]:
    """Yield a dataset in blocks of whole chunks.

    A wide value, such as a long string or a record, counts as one value for every 64 bytes. Text
    of any length is instead read in blocks that grow for as long as they stay small.
    """
    if not dataset.shape:
        yield np.atleast_1d(dataset[()])
        return
    if dataset.dtype.kind == "O" and dataset.ndim == 1:
        start, count = 0, 16
        while len(block := dataset[start : start + count]):
            yield block
            fitting = (
                len(block)
                * SIZES.label_characters_at_once
                // max(int(text_lengths(block).sum()), 1)
            )
            start, count = start + count, max(min(4 * count, fitting, _TEXTS_AT_ONCE), 1)
        return
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    row_values = math.prod(dataset.shape[1:]) * max(dataset.dtype.itemsize // 64, 1)
    for rows in block_slices(len(dataset), chunk_rows, row_values):
        yield read_rows(dataset, rows, field)


def _listed(name: str, dataset: h5py.Dataset, node: Node) -> Listed:
    """Describe a dataset for the listing. A vector of records is described as a table."""
    filters = ", ".join(filter_name.split()[0] for _, filter_name in filters_of(dataset))
    encoding = "virtual" if dataset.is_virtual else filters
    if node.dtype.names and dataset.ndim == 1:
        columns = hdf5_tables.compound_columns(name, dataset.dtype)
        fields = [Field(column.name, column.holds) for column in columns]
        return Listed.of_table(name, len(dataset), fields, encoding)
    return Listed.of(name, node.shape or (), node.dtype, node.dimensions, dataset.chunks, encoding)


def _dtype(dataset: h5py.Dataset) -> Any:
    """Return a dataset's type, or `TEXT` if NumPy has no match for it."""
    try:
        return dataset.dtype
    except TypeError:  # as for HDF5's own time type
        return TEXT


def _dimensions(dataset: h5py.Dataset) -> tuple[str | None, ...]:
    """Return the name of each axis, or an empty tuple if the dataset names none.

    NetCDF names axes by attaching dimension scales, and plain HDF5 may label them.
    """
    attributes, rank = dataset.attrs, len(dataset.shape or ())
    if rank and attributes.get("CLASS") == b"DIMENSION_SCALE":
        return (dataset.name.rpartition("/")[2], *[None] * (rank - 1))
    if "DIMENSION_LIST" not in attributes and "DIMENSION_LABELS" not in attributes:
        return ()

    def name_of_axis(axis: Any) -> str | None:
        try:
            return str(axis[0].name).rpartition("/")[2]
        except (RuntimeError, OSError, KeyError, IndexError):  # none attached, or one since removed
            return axis.label or None

    return tuple(map(name_of_axis, dataset.dims))


def _stored_sources(
    file: h5py.File,
    dataset: h5py.Dataset,
    sample: tuple[int, ...],
    place: Place,
    watched: tuple[Watched, ...],
) -> list[Source]:
    """Return a dataset's source, or one for each member if it is a virtual stack of datasets.

    The values are as stored, before any convention is applied. `sample` holds the axes that run
    over the rows, and `watched` the files that were passed through to reach the dataset.
    """
    if dataset.id.fileno != file.id.fileno and dataset.file.filename != file.filename:
        if not isinstance(place, LocalPlace):
            raise InputError(f"{place} links to another file for its data. Give that file's URL.")
        place = LocalPlace.of(dataset.file.filename)  # reached through an external link
        watched = (*watched, Watched.of(place))
    storage = StorageInfo()
    examine(dataset, place, storage)

    members = stacked_members(dataset, place) if sample[:1] == (0,) and dataset.ndim > 1 else None
    if members is None:
        return [_dataset_source(dataset, Axes(dataset.shape, sample), place, storage, watched)]
    sources = []
    for member_place, member_name in members:
        with open_file(member_place) as file:
            member_watched = (*watched, Watched.of(member_place))
            sources += _stored_sources(
                file, file[member_name], sample, member_place, member_watched
            )
    return sources


def _dataset_source(
    dataset: h5py.Dataset,
    axes: Axes,
    place: Place,
    storage: StorageInfo,
    watched: tuple[Watched, ...],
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


def _reading_chunks(dataset: h5py.Dataset, axes: Axes, storage: StorageInfo) -> tuple[int, ...]:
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


def _virtual_bytes(storage: StorageInfo, chunks: tuple[int, ...]) -> int:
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
    """An HDF5 dataset that cannot be read as plain bytes.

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

    @property
    def is_costly(self) -> bool:
        return self.filters != () or self.is_remote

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
        fetched = joining_bytes(self.place, self.chunk_bytes)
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

        def indexed(corner: Corner) -> tuple[int, int, int]:
            assert self.index is not None
            chunk_row, *rest = grid_position(corner, self.stored_chunks)
            return self.index[chunk_row - self.index_start, *rest].tolist()  # type: ignore[no-any-return]

        def stored_bytes(corner: Corner) -> tuple[int, Any] | None:
            """Return a chunk's mask of skipped filters and its bytes, or None if that fails."""
            if self.index is not None:
                offset, size, skipped = indexed(corner)
                if fetched:
                    return None if (data := next(fetched)) is None else (skipped, data)
                return (skipped, read_range(offset, size, None)) if size else None
            identifier = dataset().id
            with suppress(RuntimeError, OSError, ValueError):  # unwritten or damaged: ask h5py
                return identifier.read_direct_chunk(corner)  # type: ignore[no-any-return]
            return None

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            stored = None if self.filters is None else stored_bytes(corner)
            chunk = None if stored is None else self._decode_here(*stored, corner, out, kernel)
            return self._read_by_h5py(dataset(), corner, out) if chunk is None else chunk

        kernel, fetched = new_kernel(), None
        with ExitStack() as exits:
            with reading(self.name):
                read_range = exits.enter_context(self.place.ranges())
            if upcoming and self.index is not None and self.place.most_requests > 1:
                spans = (indexed(corner)[:2] for corner in upcoming)
                extents = (Extent(self.place, *span) if span[1] else None for span in spans)
                fetched = exits.enter_context(
                    fetching_joined(extents, self.place, self.chunk_bytes)
                )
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
