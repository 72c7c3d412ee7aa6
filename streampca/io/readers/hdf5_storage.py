"""HDF5 files, and how a dataset is stored: filters, external files and virtual sources."""

import errno
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 (importing it registers its filters with HDF5)
import numpy as np
from h5py import h5a, h5d, h5s, h5t, h5z

from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.sources.files import count_chunks
from streampca.io.sources.source import reading, unwritten_note
from streampca.storage.places import LocalPlace, Place, Watched

# HDF5 lets this cache grow to 32 MiB as measured on disk, and several times that in memory.
_METADATA_CACHE_BYTES = 1 << 18
_DEEPEST_NESTING = 16
_FETCHED_WHOLE_BYTES = 1 << 21


@contextmanager
def open_file(place: Place) -> Iterator[h5py.File]:
    with ExitStack() as exits:
        with reading(place):
            name: Any = place.path if isinstance(place, LocalPlace) else None
            if not name and place.listed and place.listed.size <= _FETCHED_WHOLE_BYTES:
                name = io.BytesIO(
                    place.read().data
                )  # since h5py waits for each read under one lock
            name = name or exits.enter_context(place.open())
            try:
                # Reads are aligned to chunks, so a chunk cache would only cost memory.
                file = exits.enter_context(h5py.File(name, "r", rdcc_nbytes=0))
            except OSError as error:
                _explain_lock(error, place)
                raise
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_BYTES
        file.id.set_mdc_config(cache)
        yield file


def _explain_lock(error: OSError, place: Place) -> None:
    """Raise an error with a remedy if `error` comes from a file lock, and otherwise return."""
    if "already open for write" in str(error):
        raise InputError(
            f"{place} is marked as open for writing, as by a SWMR writer. Wait until that is done. "
            "If it has died, clear the mark with h5clear -s."
        ) from error
    if error.errno == errno.EAGAIN:
        raise InputError(
            f"{place} is open for writing in another program. Wait until it is closed."
        ) from error
    if "unable to lock" in str(error).lower() or "file locking" in str(error):
        raise InputError(
            f"{place} cannot be locked for reading, as on some network filesystems. If nothing "
            "is writing it, set HDF5_USE_FILE_LOCKING=FALSE."
        ) from error


def attributes_of(owner: h5py.HLObject) -> Mapping[str, Any]:
    """Return an object's attributes. Most have none, which a plain dict tells far sooner."""
    return owner.attrs if h5a.get_num_attrs(owner.id) else {}


def has_bitfields(dataset: h5py.Dataset) -> bool:
    return bool(dataset.id.get_type().detect_class(h5t.BITFIELD)) and not dataset.dtype.hasobject


def read_box(dataset: h5py.Dataset, corner: Sequence[int], lengths: Sequence[int]) -> Array:
    """Read part of a dataset that has bitfields."""
    out, stored = np.zeros(lengths, dataset.dtype), dataset.id.get_space()
    if out.size:
        stored.select_hyperslab(tuple(corner), tuple(lengths))
        dataset.id.read(h5s.create_simple(tuple(lengths)), stored, out, dataset.id.get_type())
    return out


def read_rows(dataset: h5py.Dataset, rows: slice, fields: str | list[str] | None = None) -> Array:
    """Read some rows of any dataset, or only some `fields` of those."""
    if not has_bitfields(dataset):
        return np.asarray((dataset.fields(fields) if fields else dataset)[rows])
    start, stop, _ = rows.indices(len(dataset))
    others = dataset.shape[1:]
    whole = read_box(dataset, (start, *(0 for _ in others)), (stop - start, *others))
    return whole[fields] if fields else whole


def is_set(attributes: Any, name: str) -> bool:
    """Tell whether an attribute is there and true, be it a number or a bitfield."""
    if name not in attributes:
        return False
    stored = attributes.get_id(name)
    if stored.get_type().get_class() != h5t.BITFIELD:
        return bool(attributes[name])
    value = np.zeros(stored.shape, stored.dtype)
    stored.read(value, stored.get_type())
    return bool(value.any())


@dataclass
class StorageInfo:
    """The facts that `examine` collects about a dataset and the datasets behind it.

    `watched` holds the files that it draws values from, and `notes` the warnings for the user.
    `chunk_rows` and `chunk_bytes` are the largest among all their chunks, and `least_chunk_values`
    is the size of the smallest chunk.
    """

    watched: list[Watched] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    chunk_rows: int = 1
    chunk_bytes: int = 0
    least_chunk_values: int = 2**32


def name_of(dataset: h5py.Dataset, place: Place) -> str:
    return f"{dataset.name} in {place}"


def filters_of(dataset: h5py.Dataset) -> list[tuple[int, str]]:
    """Return the code and name of each filter, in the order of writing."""
    properties = dataset.id.get_create_plist()
    filters = (properties.get_filter(index) for index in range(properties.get_nfilters()))
    return [(code, name.decode(errors="replace") or str(code)) for code, _, _, name in filters]


def examine(dataset: h5py.Dataset, place: Place, storage: StorageInfo, depth: int = 0) -> None:
    """Add what `dataset` depends on to `storage`, and refuse it if a file or filter is absent.

    Values that were never written are allowed, with a note.
    """
    name = name_of(dataset, place)
    if (dataset.is_virtual or dataset.external) and not isinstance(place, LocalPlace):
        raise InputError(
            f"{name} keeps its values in other files, which HDF5 cannot follow from a URL. "
            "Give the URLs of those files."
        )
    if dataset.is_virtual:
        _examine_virtual(dataset, place, storage, depth)
    elif dataset.external:
        _examine_external(dataset, name, storage)
    elif dataset.chunks:
        for code, filter_name in filters_of(dataset):
            if not h5z.filter_avail(code):
                raise InputError(
                    f"{name} needs the HDF5 filter {filter_name} ({code}), which is not installed. "
                    "Point HDF5_PLUGIN_PATH at its plugin."
                )
        storage.chunk_rows = max(storage.chunk_rows, dataset.chunks[0])
        values = math.prod(dataset.chunks)
        storage.chunk_bytes = max(storage.chunk_bytes, values * dataset.dtype.itemsize)
        storage.least_chunk_values = min(storage.least_chunk_values, values)
    storage.notes += unwritten_in(dataset, name)


def unwritten_in(dataset: h5py.Dataset, name: str) -> tuple[Finding, ...]:
    """Return a doubt if a dataset that holds its own values lacks some of them."""
    if dataset.is_virtual or dataset.external or not dataset.size:
        return ()
    if not dataset.chunks:
        return () if dataset.id.get_storage_size() else unwritten_note(name, 1, 1, fill_of(dataset))
    total = count_chunks(dataset.shape, dataset.chunks)
    return unwritten_note(name, total - dataset.id.get_num_chunks(), total, fill_of(dataset))


def fill_of(dataset: h5py.Dataset) -> Any:
    """Return a dataset's fill value, or zero if its writer gave none."""
    is_defined = dataset.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    is_readable = is_defined and not has_bitfields(dataset)
    return dataset.fillvalue if is_readable else np.zeros((), dataset.dtype)[()]


def stacked_members(dataset: h5py.Dataset, place: Place) -> list[tuple[Place, str]] | None:
    """Return the file and path of each member of a virtual dataset, in the order of their rows.

    The result is None unless the dataset is virtual and merely stacks whole datasets by rows.
    """
    if not dataset.is_virtual:
        return None
    members, next_row = [], 0
    shape, row_shape = dataset.shape, dataset.shape[1:]
    mappings = _mappings(dataset)
    for mapping in sorted(mappings, key=lambda each: _selected_bounds(each.vspace, shape)):
        with _open_member(mapping, dataset, place) as (member, member_place):
            if member.dtype != dataset.dtype or member.shape[1:] != row_shape:
                return None
            first = (next_row, *(0 for _ in row_shape))
            last = (next_row + len(member) - 1, *(length - 1 for length in row_shape))
            if _selected_bounds(mapping.vspace, shape) != (first, last):
                return None
            if _selected_count(mapping.vspace, shape) != member.size:
                return None
            members.append((member_place, mapping.dset_name))
            next_row += len(member)
    return members if members and next_row == len(dataset) else None


def _mappings(dataset: h5py.Dataset) -> list["h5py.VDSmap"]:
    """Return the mappings of a virtual dataset, except those that select nothing.

    One with `%b` in its names stands for a source for each of its blocks, numbered from 0.
    """
    mappings = []
    for each in dataset.virtual_sources():
        names = each.file_name, each.dset_name
        if each.vspace.get_select_type() == h5s.SEL_NONE:
            continue
        is_pattern = any("%b" in name.replace("%%", "") for name in names)
        spaces = _unlimited_blocks(each.vspace, dataset.shape) if is_pattern else [each.vspace]
        for number, space in enumerate(spaces):
            file, path = (
                "%".join(p.replace("%b", str(number)) for p in n.split("%%")) for n in names
            )
            mappings.append(each._replace(vspace=space, file_name=file, dset_name=path))
    return mappings


def _examine_virtual(dataset: h5py.Dataset, place: Place, storage: StorageInfo, depth: int) -> None:
    """Examine each source of a virtual dataset once, and note values that no source supplies."""
    name = name_of(dataset, place)
    if depth > _DEEPEST_NESTING:
        raise InputError(f"{name} is a virtual dataset that refers to itself. Write it again.")
    seen = set()
    mapped = dataset.id.get_space()
    mapped.select_none()
    for mapping in _mappings(dataset):
        with _open_member(mapping, dataset, place) as (member, member_place):
            if (member_place.address, member.name) not in seen:
                seen.add((member_place.address, member.name))
                storage.watched.append(Watched.of(member_place))
                examine(member, member_place, storage, depth + 1)
        _add_selection(mapped, mapping.vspace, dataset.shape)
    if unmapped := dataset.size - mapped.get_select_npoints():
        missing, fill = f"{unmapped:,} of {dataset.size:,} values are", fill_of(dataset)
        storage.notes.append(
            finding("missing-chunks.unmapped", input=name, missing=missing, fill=fill)
        )


@contextmanager
def _open_member(
    mapping: "h5py.VDSmap", dataset: h5py.Dataset, place: Place
) -> Iterator[tuple[h5py.Dataset, Place]]:
    """Yield a mapping's source and its file, or refuse one that is missing or has changed shape."""

    def absent(cause: str) -> InputError:
        return InputError(
            f"{name_of(dataset, place)} is a virtual dataset whose source {mapping.dset_name} in "
            f"{mapping.file_name} {cause}. Restore the source, or write the virtual dataset again."
        )

    member_place = _find_member(mapping.file_name, place)
    if member_place is None:
        raise absent("is missing")
    with open_file(member_place) as file:
        member = file.get(mapping.dset_name)
        if not isinstance(member, h5py.Dataset):
            raise absent("is missing")
        wanted = _selected_count(mapping.vspace, dataset.shape)
        last = _selected_bounds(mapping.src_space, member.shape)[1]
        inside = len(last) == member.ndim and all(map(int.__lt__, last, member.shape))
        if not inside or _selected_count(mapping.src_space, member.shape) != wanted:
            raise absent("has another shape than was mapped")
        yield member, member_place


def _find_member(file_name: str, place: Place) -> Place | None:
    """Look for a virtual dataset's source file where HDF5 does, in the same order."""
    if file_name == ".":
        return place
    assert isinstance(place, LocalPlace)
    path, origin = Path(file_name), place.path.parent
    relative = Path(path.name) if path.is_absolute() else path
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(origin))
    folders = [Path(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    folders += [origin, Path(), place.path.resolve().parent]
    candidates = [path] if path.is_absolute() else []
    candidates += [Path(folder, relative) for folder in folders]
    return next((LocalPlace.of(found) for found in candidates if found.is_file()), None)


def _examine_external(dataset: h5py.Dataset, name: str, storage: StorageInfo) -> None:
    """Watch the raw files that hold a dataset's values, and refuse a missing or short one."""
    remaining = dataset.nbytes
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    for file_name, offset, size in dataset.external:
        needed = min(size, remaining)
        remaining -= needed
        path = Path(prefix, file_name)
        if needed and not (path.is_file() and path.stat().st_size >= offset + needed):
            raise InputError(
                f"{name} keeps its values in {path}, which is missing or too short. Restore it; "
                "HDF5 looks for a relative name in the working directory."
            )
        if needed:
            storage.watched.append(Watched.of(LocalPlace.of(path)))


def _finite_selection(space: h5s.SpaceID, shape: tuple[int, ...]) -> h5s.SpaceID:
    """Return the selection of `space` as finite hyperslabs of an array of `shape`.

    A stored selection may be "all" with no extent, or may run on without limit.
    """
    if space.get_select_type() == h5s.SEL_ALL:
        slab = [(0, 1, 1, length) for length in shape]
    elif not space.is_regular_hyperslab():
        return space
    else:
        slab = list(zip(*space.get_regular_hyperslab(), strict=True))
        for axis, length in enumerate(shape[: len(slab)]):
            start, stride, count, block = slab[axis]
            if count == h5s.UNLIMITED:
                count = max(-(-(length - start) // stride), 0)
            if block == h5s.UNLIMITED:
                block = max(length - start, 0)
            slab[axis] = start, stride, count, block
    starts, strides, counts, blocks = zip(*slab, strict=True)
    finite = h5s.create_simple(shape if len(shape) == len(slab) else (1,) * len(slab))
    finite.select_hyperslab(starts, counts, strides, blocks)
    return finite


def _unlimited_blocks(space: h5s.SpaceID, shape: tuple[int, ...]) -> Iterator[h5s.SpaceID]:
    """Yield a selection for each block along the axis on which `space` runs on without limit."""
    axis = space.get_regular_hyperslab()[2].index(h5s.UNLIMITED)
    starts, strides, counts, blocks = map(list, space.get_regular_hyperslab())
    counts[axis] = 1
    for start in range(starts[axis], shape[axis], strides[axis]):
        block, starts[axis] = h5s.create_simple(shape), start
        block.select_hyperslab(*map(tuple, (starts, counts, strides, blocks)))
        yield block


def _selected_count(space: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """Return how many values `space` selects from an array of `shape`."""
    return int(_finite_selection(space, shape).get_select_npoints())


def _selected_bounds(
    space: h5s.SpaceID, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the first and last corners of the box around a selection, both inclusive.

    Both are empty tuples if nothing is selected.
    """
    return _finite_selection(space, shape).get_select_bounds() or ((), ())


def _add_selection(union: h5s.SpaceID, space: h5s.SpaceID, shape: tuple[int, ...]) -> None:
    """Add what `space` selects from an array of `shape` to `union`, in place."""
    blocks = _finite_selection(space, shape)
    if blocks.is_regular_hyperslab():
        start, stride, count, block = blocks.get_regular_hyperslab()
        union.select_hyperslab(start, count, stride, block, h5s.SELECT_OR)
        return
    for first, last in blocks.get_select_hyper_blocklist():
        union.select_hyperslab(tuple(first), tuple(last - first + 1), op=h5s.SELECT_OR)
