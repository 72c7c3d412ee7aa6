"""A model file's arrays are stored in checksummed chunks, and read back only if all are whole."""

import math

import deflate
import h5py
import numpy as np

from streampca.core.arrays import Array, zeros
from streampca.core.labels.labels import TEXT, plain
from streampca.io.sources.chunked import count_chunks

_CHUNK_BYTES = 1 << 19
_MOST_PADDING = 4  # text is compressed once it would be stored at this many times its size


def write_array(group: h5py.Group, name: str, values: Array | tuple[str, ...] | None) -> None:
    """Write an array in checksummed chunks, a scalar as an attribute, and nothing for None."""
    if values is None:
        return
    array = np.array(values, TEXT) if isinstance(values, tuple) else values
    if array.ndim == 0:
        group.attrs[name] = array.item() if array.dtype.kind == "U" else array
    elif array.dtype == TEXT:
        _write_text(group, name, array)
    else:
        chunks = _chunks(array.shape, array.itemsize)
        dataset = group.create_dataset(
            name, array.shape, array.dtype, chunks=chunks, fletcher32=True
        )
        _fill(dataset, array)


def _write_text(group: h5py.Group, name: str, texts: Array) -> None:
    """Write text at a fixed length, as a checksum needs, and pad only a chunk at a time."""
    encoded: Array = np.asarray(np.frompyfunc(str.encode, 1, 1)(texts))
    lengths = list(map(len, encoded.flat))
    dtype = h5py.string_dtype(length=max([1, *lengths]))
    is_wasteful = texts.size * dtype.itemsize > max(_MOST_PADDING * sum(lengths), _CHUNK_BYTES)
    dataset = group.create_dataset(
        name,
        texts.shape,
        dtype,
        chunks=_chunks(texts.shape, dtype.itemsize),
        fletcher32=True,
        compression=1 if is_wasteful else None,
    )
    _fill(dataset, encoded)


def _fill(dataset: h5py.Dataset, array: Array) -> None:
    """Write the chunks, and a checksum of them all.

    HDF5's own do not cover its index of chunks, whose damage can make one read as zeros.
    """
    checksum = 0
    for box in dataset.iter_chunks():
        dataset[box] = values = np.ascontiguousarray(array[box], dataset.dtype)
        checksum = deflate.crc32(values.view(np.uint8), checksum)
    dataset.attrs["crc32"] = np.uint32(checksum)


def read_array(dataset: h5py.Dataset) -> Array:
    """Read an array, or raise where HDF5 would pass damage off as zeros."""
    _check_size(dataset)
    if not dataset.chunks:
        return plain(dataset[...])
    is_text = dataset.dtype.kind == "S"
    array = np.empty(dataset.shape, TEXT) if is_text else zeros(dataset.shape, dataset.dtype)
    checksum = 0
    for box in dataset.iter_chunks():
        array[box] = plain(values := dataset[box])
        checksum = deflate.crc32(values.view(np.uint8), checksum)
    if checksum != dataset.attrs.get("crc32", checksum):
        raise ValueError(f"{dataset.name} fails its checksum")
    return array


def _check_size(dataset: h5py.Dataset) -> None:
    """Raise unless the file has as many chunks and bytes of a dataset as its shape needs."""
    shape, chunks, stored = dataset.shape, dataset.chunks, dataset.id.get_storage_size()
    if not chunks:
        is_whole = stored >= dataset.nbytes
    else:
        count = count_chunks(shape, chunks)
        each = math.prod(chunks) * dataset.dtype.itemsize + 4 * dataset.fletcher32
        is_whole = dataset.id.get_num_chunks() == count and (
            dataset.compression or stored == count * each
        )
    if not is_whole:
        raise ValueError(f"part of {dataset.name} is missing")


def _chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    chunks: list[int] = []
    room = max(_CHUNK_BYTES // itemsize, 1)
    for length in reversed(shape):
        chunks.insert(0, min(length, room))
        room //= chunks[0]
    return tuple(chunks)
