"""Zarr v2 and v3 stores: listing their arrays, and describing one.

The hierarchy is walked here because zarr refuses a whole group over one array that it cannot
read, and a store whose root has no metadata. Consolidated metadata is ignored: it goes stale.
"""

import base64
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampca.core.arrays import check_matrix
from streampca.errors import InputError
from streampca.overlap import overlapped
from streampca.sources import catalog
from streampca.sources.chunked import count_chunks
from streampca.sources.conventions import apply_conventions
from streampca.sources.places import Entry, Place, Watched, fingerprint
from streampca.sources.source import Source, reading, stamp_in, unwritten_note
from streampca.sources.zarr_chunks import Keys, Shards, ZarrSource, is_written
from streampca.sources.zarr_codecs import Decoder, Metadata, decoder_v2, decoder_v3, open_in_memory
from streampca.sources.zipped import ZipPlace

_DEEPEST_UNMARKED_FOLDER = 2  # so that naming a home directory is refused quickly


def list_arrays(place: Place) -> list[catalog.Listed]:
    return _list(_root(place), place)


def open_sources(place: Place, dataset: str | None, preferred: str | None) -> list[Source]:
    archive = [Watched.of(place)] if place.is_file() else []
    root = _root(place)
    if _is_array(_metadata(root)):
        key = ""  # as for `.npy`, there is nothing to choose from
    else:
        key = (dataset or catalog.choose(_list(root, place), place, preferred)).strip("/")
    metadata = _metadata(root / key)
    if not _is_array(metadata):
        raise catalog.not_found(dataset or key, _list(root, place), place)

    name = f"/{key} in {place}" if key else str(place)
    array = _interpret(metadata, name)
    check_matrix(array.shape, array.dtype, name)
    keys, shards, chunks, decoder = _layout(metadata, array.dtype, name)
    fill = 0 if array.fill_value is None else array.fill_value
    seen, written = _survey(root / key, array.shape, chunks, keys, shards)
    total = count_chunks(array.shape, chunks)
    source = ZarrSource(
        name=name,
        shape=array.shape,
        dtype=decoder.dtype,
        chunks=chunks,
        chunk_order=decoder.order,
        address=place.address,
        dataset=f"/{key}" if key else None,
        watched=tuple(archive or [seen]),
        notes=unwritten_note(name, total - written, total, fill),
        stamp=stamp_in(metadata.get("attributes", {})),
        place=root / key,
        keys=keys,
        shards=shards,
        decoder=decoder,
        fill=fill,
        complete=written == total,
    )
    return [apply_conventions(source, _cf_attributes(metadata, root / key, fill), fill)]


def _root(place: Place) -> Place:
    return ZipPlace.inside(place) if place.is_file() else place


def _json(place: Place) -> Metadata:
    if not place.is_file():
        return {}
    with reading(place):
        return dict(json.loads(place.read().tobytes()))


def _metadata(folder: Place) -> Metadata:
    return _json(folder / "zarr.json") or _json(folder / ".zarray") or _json(folder / ".zgroup")


def _is_array(metadata: Metadata) -> bool:
    return "shape" in metadata


def _list(root: Place, place: Place) -> list[catalog.Listed]:
    def visit(key: str, unmarked: int) -> Iterator[catalog.Listed]:
        metadata = _metadata(root / key)
        if _is_array(metadata):
            yield _listed(f"/{key}", metadata)
        elif metadata or unmarked < _DEEPEST_UNMARKED_FOLDER:
            for child in sorted((root / key).folders()):
                yield from visit(f"{key}/{child}".lstrip("/"), 0 if metadata else unmarked + 1)

    arrays = list(visit("", 0))
    if not arrays and not _metadata(root):
        raise InputError(
            f"{place} is a {'zip file' if place.is_file() else 'folder'} but not a Zarr store: it "
            "has no zarr.json or .zarray. Give HDF5, Zarr or .npy; for the files in a folder, "
            "give a pattern such as 'folder/*.h5'."
        )
    return arrays


def _listed(name: str, metadata: Metadata) -> catalog.Listed:
    stored_type = metadata.get("data_type") or metadata["dtype"]
    try:
        dtype = np.dtype(stored_type if isinstance(stored_type, str) else object)
    except TypeError:
        dtype = np.dtype(object)
    numeric = dtype.kind in "biuf"
    grid = metadata.get("chunk_grid", {}).get("configuration", {})
    chunks = metadata.get("chunks") or grid.get("chunk_shape")
    codecs = [name for name in _codec_names(metadata) if name != "bytes"]
    return catalog.Listed(
        name=name,
        shape=tuple(metadata["shape"]),
        dtype=dtype.name if numeric else str(stored_type)[:40],
        numeric=numeric,
        chunks=tuple(chunks) if chunks else None,
        encoding=", ".join(codecs),
    )


def _codec_names(metadata: Metadata) -> Iterator[str]:
    for codec in [*(metadata.get("filters") or []), metadata.get("compressor")]:
        if codec:
            yield codec["id"]
    for codec in metadata.get("codecs", []):
        yield codec["name"]
        yield from _codec_names(codec.get("configuration", {}))


def _interpret(metadata: Metadata, name: str) -> Any:
    if any("pickle" in codec for codec in _codec_names(metadata)):
        raise InputError(
            f"{name} is stored with the pickle codec, which can run code and so is never read. "
            "Write it again without that codec."
        )
    try:
        return open_in_memory(metadata)
    except Exception as error:  # zarr raises many kinds for metadata that it does not know
        raise InputError(
            f"{name} has metadata that zarr cannot read: {error}. Give a 2-D array of numbers; "
            "if this is one, install the codec that it needs or a newer zarr."
        ) from error


def _layout(
    metadata: Metadata, dtype: np.dtype[Any], name: str
) -> tuple[Keys, Shards | None, tuple[int, int], Decoder]:
    if metadata["zarr_format"] == 2:
        keys = Keys("", metadata.get("dimension_separator") or ".")
        return keys, None, tuple(metadata["chunks"]), decoder_v2(metadata, dtype)

    grid, encoding = metadata["chunk_grid"], metadata["chunk_key_encoding"]
    if grid["name"] != "regular" or encoding["name"] not in ("default", "v2"):
        raise InputError(f"{name} has an irregular grid of chunks. Write it with one chunk shape.")
    separator = encoding.get("configuration", {}).get("separator")
    if encoding["name"] == "default":
        keys = Keys(f"c{separator or '/'}", separator or "/")
    else:
        keys = Keys("", separator or ".")

    chunks, codecs, shards = tuple(grid["configuration"]["chunk_shape"]), metadata["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        outer, chunks, codecs = chunks, tuple(sharding["chunk_shape"]), sharding["codecs"]
        inner_grid = outer[0] // chunks[0], outer[1] // chunks[1]
        index_codecs = sharding["index_codecs"]
        checksums = sum(codec["name"] == "crc32c" for codec in index_codecs)
        shards = Shards(
            grid=inner_grid,
            index_bytes=16 * math.prod(inner_grid) + 4 * checksums,
            index_at_end=sharding.get("index_location", "end") == "end",
            index_decoder=decoder_v3(metadata, index_codecs, inner_grid, np.dtype(np.uint64)),
        )
    if "sharding_indexed" in _codec_names({"codecs": codecs}):
        raise InputError(
            f"{name} has shards inside other codecs, where missing chunks cannot be counted. "
            "Write it with one level of shards."
        )
    return keys, shards, chunks, decoder_v3(metadata, codecs, chunks, dtype)


def _survey(
    folder: Place,
    shape: tuple[int, int],
    chunks: tuple[int, int],
    keys: Keys,
    shards: Shards | None,
) -> tuple[Watched, int]:
    """In one listing: the array's fingerprint, and how many of its chunks were written."""
    written, saw_metadata = 0, False

    def count(entry: Entry) -> tuple[Entry, int]:
        if (position := keys.parse(entry.key)) is None:
            return entry, 0
        # Files can outlive an array that shrank, and shards reach past its edges.
        grid = shards.grid if shards else (1, 1)
        down, across = (
            max(math.ceil(length / chunk) - index * step, 0)
            for length, chunk, index, step in zip(shape, chunks, position, grid, strict=True)
        )
        if shards is None or not (down and across):
            return entry, min(down, across, 1)
        with reading(folder / entry.key):
            index = shards.read_index(folder / entry.key)
        return entry, int(is_written(index)[:down, :across].sum())

    def counted() -> Iterator[Entry]:
        nonlocal written, saw_metadata
        for entry, found in overlapped(count, folder.walk(), folder.most_requests if shards else 1):
            written += found
            saw_metadata |= entry.key in ("zarr.json", ".zarray")
            yield entry

    seen = Watched(folder, fingerprint(counted()))
    if not saw_metadata:
        raise InputError(
            f"The server does not list {folder}, so missing chunks cannot be counted. Give the "
            "URL of its object store, or download it."
        )
    return seen, written


def _cf_attributes(metadata: Metadata, folder: Place, fill: Any) -> Metadata:
    """The array's attributes, with xarray's marker for gaps under its CF name."""
    attributes = dict(metadata.get("attributes") or _json(folder / ".zattrs"))
    if "_ARRAY_DIMENSIONS" in attributes and metadata["zarr_format"] == 2:
        # Only in an array that xarray wrote is version 2's fill value a gap. zarr's own default
        # of 0 is not.
        if metadata["fill_value"] is not None:
            attributes.setdefault("_FillValue", fill)
    elif isinstance(marker := attributes.get("_FillValue"), str) and marker.endswith("="):
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return attributes
