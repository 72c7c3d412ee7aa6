"""HDF5 files: listing their datasets, and choosing the fastest right way to read one."""

import math
from dataclasses import replace
from typing import Any

import h5py
from h5py import h5d, h5t

from streampca.core.arrays import check_matrix
from streampca.errors import InputError
from streampca.sources import catalog
from streampca.sources.conventions import apply_conventions
from streampca.sources.flat import FlatSource
from streampca.sources.hdf5_chunks import Hdf5Source, chunk_index, is_known_pipeline
from streampca.sources.hdf5_files import open_file
from streampca.sources.hdf5_storage import Storage, examine, filters_of, name_of, stacked_members
from streampca.sources.places import LocalPlace, Place, Watched
from streampca.sources.source import Source, stamp_in

# Below this, a Python call for each chunk costs more than waiting for h5py's lock.
_SMALL_CHUNK_BYTES = 1 << 13
_OPEN_SOURCE_BYTES = 700_000
_TOUCHED_CHUNK_BYTES = 8_000  # what HDF5 takes for each chunk that one read touches
_MOST_CHUNKS_A_READ = 256
_ROWS_A_READ = 1024


def list_arrays(place: Place) -> list[catalog.Listed]:
    with open_file(place) as file:
        return _list(file)


def open_sources(place: Place, dataset: str | None, preferred: str | None) -> list[Source]:
    watched = Watched.of(place)
    with open_file(place) as file:
        name = dataset or catalog.choose(_list(file), place, preferred)
        found = file.get(name)
        if not isinstance(found, h5py.Dataset):
            raise catalog.not_found(name, _list(file), place)
        sources = _stored_sources(file, found, place, (watched,))
        fill = None if found.is_virtual else found.fillvalue  # there, unmapped parts are counted
        stamp = stamp_in(file.attrs)
        return [
            apply_conventions(replace(part, stamp=stamp), found.attrs, fill) for part in sources
        ]


def _list(file: h5py.File) -> list[catalog.Listed]:
    arrays, seen = [], set()

    def visit(name: str) -> None:
        found = file.get(name)  # None for a link that leads nowhere
        if isinstance(found, h5py.Dataset) and found.id not in seen:
            seen.add(found.id)
            numeric = found.dtype.kind in "biuf"
            encoding = [filter_name.split()[0] for _, filter_name in filters_of(found)]
            listed = catalog.Listed(
                name=f"/{name}",
                shape=found.shape or (),
                dtype=found.dtype.name if numeric else str(found.dtype),
                numeric=numeric,
                chunks=found.chunks,
                encoding="virtual" if found.is_virtual else ", ".join(encoding),
            )
            arrays.append(listed)

    file.visit_links(visit)
    return arrays


def _stored_sources(
    file: h5py.File, dataset: h5py.Dataset, place: Place, watched: tuple[Watched, ...]
) -> list[Source]:
    """One source, or one for each member of a virtual dataset that stacks them."""
    if dataset.file.filename != file.filename:
        if not isinstance(place, LocalPlace):
            raise InputError(f"{place} links to another file for its data. Give that file's URL.")
        place = LocalPlace.of(dataset.file.filename)  # reached through an external link
        watched = (*watched, Watched.of(place))
    check_matrix(dataset.shape or (), dataset.dtype, name_of(dataset, place))
    storage = Storage()
    examine(dataset, place, storage)

    members = stacked_members(dataset, place)
    if members is None:
        return [_source(dataset, place, storage, watched)]
    sources = []
    for member_place, member_name in members:
        with open_file(member_place) as file:
            member_watched = (*watched, Watched.of(member_place))
            sources += _stored_sources(file, file[member_name], member_place, member_watched)
    return sources


def _source(
    dataset: h5py.Dataset, place: Place, storage: Storage, watched: tuple[Watched, ...]
) -> Source:
    common: dict[str, Any] = {
        "name": name_of(dataset, place),
        "shape": dataset.shape,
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
        return FlatSource(**common, offset=dataset.id.get_offset())

    filters = tuple(code for code, _ in filters_of(dataset))
    chunks = _reading_chunks(dataset, storage)
    decode_here = plain_type and chunks == dataset.chunks and is_known_pipeline(filters)
    # Whether chunk offsets count a user block depends on HDF5's version.
    indexed = decode_here and place.most_requests > 1 and not dataset.file.userblock_size
    return Hdf5Source(
        **common,
        chunks=chunks,
        filters=filters if decode_here else None,
        stored_chunk_bytes=storage.chunk_bytes,
        virtual_bytes=_virtual_bytes(storage, chunks) if dataset.is_virtual else 0,
        fill=dataset.fillvalue,
        index=chunk_index(dataset) if indexed else None,
    )


def _reading_chunks(dataset: h5py.Dataset, storage: Storage) -> tuple[int, int]:
    """The stored chunks, or groups of them where they are small."""
    columns = dataset.shape[1]
    if dataset.chunks is None:
        rows = min(_ROWS_A_READ, _MOST_CHUNKS_A_READ * storage.least_chunk_values // columns)
        return storage.chunk_rows * max(rows // storage.chunk_rows, 1), columns
    chunk_rows, chunk_columns = dataset.chunks
    if storage.chunk_bytes >= _SMALL_CHUNK_BYTES:
        return chunk_rows, chunk_columns
    across = min(math.ceil(columns / chunk_columns), _MOST_CHUNKS_A_READ)
    down = max(min(_MOST_CHUNKS_A_READ // across, _ROWS_A_READ // chunk_rows), 1)
    return down * chunk_rows, across * chunk_columns


def _virtual_bytes(storage: Storage, chunks: tuple[int, int]) -> int:
    """HDF5 keeps each source of a virtual dataset open once it has read from it."""
    touched = 2 * math.prod(chunks) // storage.least_chunk_values
    return len(storage.watched) * _OPEN_SOURCE_BYTES + touched * _TOUCHED_CHUNK_BYTES
