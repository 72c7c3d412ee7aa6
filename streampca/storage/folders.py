"""The parts of a folder that is a dataset, as Spark, Hive, Polars and DuckDB write it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from natsort import natsorted

from streampca.findings import Finding, finding
from streampca.storage.fetching import overlapped
from streampca.storage.lakes import hugging_face, spark
from streampca.storage.places import ZARR_MARKERS, FileEntry, Place, folders_in, read_range

MATRIX_FILES = ("matrix.mtx", "matrix.mtx.gz")
_HIDDEN = re.compile(r"\..*|_[^=]*|.*_\$folder\$")
_DOCUMENT = re.compile(
    r"(README|LICEN[CS]E)(\.txt|\.rst)?|.*\.(md|ya?ml|html|crc)"
    r"|(dataset_infos?|dataset_dict|state|zarr)\.json",
    re.I,
)
_LEFT_BY_JOBS = re.compile(r".*\.(log|tmp|model\.h5)", re.I)  # which a glob may yet mean
_MAY_BE_A_DOCUMENT = re.compile(r"(?!part-\d).*\.json", re.I)  # unlike Spark's parts
_IN_JSON = re.compile(r".*\.(nd)?jsonl?(\.\w+)?", re.I)
_SERIAL = re.compile(r"[-\da-f]*\d[-\da-f]*")  # a number, a date or a hash
_JSON_BYTES_JUDGED = 1 << 20
_STORE = re.compile(r"(.*?\.zarr)/.*")
_BESIDE_MATRIX = re.compile(r"(.*)(?:barcodes|features|genes)\.tsv(?:\.gz)?")
_FILTERED = re.compile(r"(.*/)?(sample_)?filtered_(feature_bc_matrix|gene_bc_matrices/[^/]+)")


class FolderParts(NamedTuple):
    """The paths of a dataset's parts below its folder, in natural order."""

    keys: list[str]
    notes: tuple[Finding, ...] = ()


def is_named_as_store(place: Place) -> bool:
    """Tell whether a place's name says that it is a Zarr store, which takes no request."""
    return str(place).rstrip("/").endswith(".zarr")


def files_below(place: Place) -> list[FileEntry] | None:
    """List a folder that may be a dataset. Return None for anything that is one input."""
    if place.listed or is_named_as_store(place) or not place.is_folder():
        return None
    return None if place.holds_any((*ZARR_MARKERS, *MATRIX_FILES)) else list(place.walk())


def parts_among(folder: Place, entries: Collection[FileEntry]) -> FolderParts | None:
    """Choose a dataset's parts among its files. Return None if they are those of a Zarr store."""
    keys, parts = {entry.key for entry in entries}, set[str]()
    hugging_face.refuse_hub_cache(folder, keys)
    for entry in entries:
        if not entry.size or _is_hidden(entry.key):
            continue
        if store := _STORE.fullmatch(entry.key):
            parts.add(store[1])
        elif not _LEFT_BY_JOBS.fullmatch(entry.key):
            parts.add(entry.key)
        if not store and entry.key.endswith("zarr.json"):
            return None  # so it is a Zarr group with no metadata of its own
    if _are_chunks(parts):
        return None
    sizes = {entry.key: entry.size for entry in entries}
    parts -= documents_among(folder, sorted(parts, key=lambda key: (-sizes.get(key, 0), key)))
    notes = []
    if left_out := parts & _superseded_below(folder, keys):
        parts -= left_out
        notes.append(finding("superseded-files", folder=folder))
    parts = _with_whole_matrices(parts)
    filtered = {*filter(_FILTERED.fullmatch, parts)}
    if filtered and _are_outputs_beside(filtered, parts - filtered):
        parts = filtered
        notes.append(finding("filtered-cells", folder=folder))
    return FolderParts(natsorted(parts), tuple(notes))


def documents_among(folder: Place, keys: Sequence[str]) -> set[str]:
    """Return those of a folder's files that describe its data, and are none.

    Only its content tells whether a `.json` file has rows. To save requests, the first two of the
    files that are named alike answer for them all.
    """
    documents, alike = set[str](), defaultdict(list)
    for key in keys:
        if _DOCUMENT.fullmatch(name := key.rpartition("/")[2]):
            documents.add(key)
        elif _MAY_BE_A_DOCUMENT.fullmatch(name):
            alike[_SERIAL.sub("0", name)].append(key)
    if not alike:
        return documents
    data = set(keys).difference(documents, *alike.values())
    known = sorted(key for key in data if _IN_JSON.fullmatch(key))
    judged = [*known[:1], *(key for own in alike.values() for key in own[:2])]
    found = overlapped(lambda key: _json_start(folder / key), judged, folder.most_requests)
    starts = dict(zip(judged, found, strict=True))
    columns = {
        own.keys for key, own in starts.items() if own.keys and (own.has_rows or key in data)
    }

    def is_data(start: _JsonStart) -> bool:
        """Tell whether it has rows, or one like the others', or a list that must be refused."""
        return (
            start.has_rows or start.keys in columns or (start.is_list and len(known) == len(data))
        )

    unlike = (own for own in alike.values() if not any(is_data(starts[key]) for key in own[:2]))
    return documents.union(*unlike)


class _JsonStart(NamedTuple):
    has_rows: bool  # which are two or more, in a line each
    is_list: bool  # of objects or of lists
    keys: frozenset[str]  # of any object that is whole in the first line


def _json_start(file: Place) -> _JsonStart:
    with file.open() as stream:
        size = min(stream.seek(0, os.SEEK_END), _JSON_BYTES_JUDGED)
        text = read_range(stream, 0, size).tobytes().decode("utf-8-sig", "replace").lstrip()
    line, _, rest = text.partition("\n")
    first = None
    with suppress(ValueError, RecursionError):
        first = json.loads(line)
    return _JsonStart(
        has_rows=isinstance(first, dict | list) and bool(rest.strip()),
        is_list=bool(re.match(r"\[\s*[\[{]", text)),
        keys=frozenset(first if isinstance(first, dict) else ()),
    )


def may_be_superseded(name: str) -> bool:
    """Tell whether a file's name is one that a writer gives who keeps a list of its parts."""
    return bool(spark.TRANSACTION.search(name) or hugging_face.OWN_FILE.fullmatch(name))


def superseded(folder: Place, names: Collection[str]) -> set[str]:
    """Return those of a folder's own files that its writer's records show to be no part of it."""
    return spark.uncommitted(folder, names) | hugging_face.unlisted(folder, names)


def _superseded_below(folder: Place, keys: Iterable[str]) -> set[str]:
    names = defaultdict(set)
    for key in keys:
        names[folders_in(key) or ""].add(key.rpartition("/")[2])
    shown = (own for own in names if not _is_hidden(own))
    return {
        own + name for own in shown for name in superseded(folder / own.rstrip("/"), names[own])
    }


def _is_hidden(key: str) -> bool:
    return any(map(_HIDDEN.fullmatch, key.split("/")))


def _with_whole_matrices(parts: set[str]) -> set[str]:
    """Replace the files of each Matrix Market matrix by the one path that names them all."""
    starts = {
        key.removesuffix(name) for key in parts for name in MATRIX_FILES if key.endswith(name)
    }
    folders = {start for start in starts if start.endswith("/")}

    def is_own(key: str) -> bool:
        beside = _BESIDE_MATRIX.fullmatch(key)
        return not (folders_in(key) in folders or (beside and beside[1] in starts))

    return {*filter(is_own, parts), *(each.rstrip("/") for each in folders)} if starts else parts


def _are_outputs_beside(filtered: Iterable[str], others: Collection[str]) -> bool:
    """Tell whether there are other parts, and all belong to runs that have a filtered matrix."""
    runs = tuple(re.sub(r"(outs/.*|(sample_)?filtered_[^/]*_bc_.*)$", "", key) for key in filtered)
    return bool(others) and all(key.startswith(runs) for key in others)


def _are_chunks(keys: Iterable[str]) -> bool:
    """Tell whether files are named like Zarr chunks, as in a store that has lost its metadata."""
    return any(re.fullmatch(r"(.*/)?(c[./])?\d{1,5}([./]\d+)*", key) for key in keys)
