"""Tables with a log: how one is found from any path into it, and which of its files a path means.

Such a table keeps the files of deleted rows and of failed writes beside its current ones.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from streampca.errors import InputError
from streampca.storage.fetching import overlapped
from streampca.storage.folders import may_be_superseded, superseded
from streampca.storage.places import LocalPlace, Place, partition_in
from streampca.storage.urls import UrlPlace

_METADATA_FILE = r"metadata/([^/]*\.metadata\.json(?:\.gz)?)"


class LogFormat(NamedTuple):
    """One kind of log."""

    kind: str  # for messages
    folder: str  # in the table's own
    files: str  # a pattern for the paths below the table's folder that show it
    reader: str | None = None  # the module that has `parts_at`
    remedy: str = ""  # if there is none


_ICEBERG = LogFormat("an Iceberg table", "metadata", _METADATA_FILE, "iceberg")
_STREAM = LogFormat(
    "the output of a Spark stream", "_spark_metadata", "_spark_metadata/.*", "spark"
)
_LANCE = LogFormat(
    "a Lance table",
    "_versions",
    r"_versions/.*\.manifest",
    remedy="In Python, give the object that lance.dataset returns.",
)
# A table may keep the logs of later formats too, as copies that can lag behind.
_FORMATS = (
    LogFormat(
        "a Hudi table",
        ".hoodie",
        r"\.hoodie/.*",
        remedy="Read it with Hudi's own library, and give that frame.",
    ),
    LogFormat("a Delta Lake table", "_delta_log", "_delta_log/.*", "delta"),
    _ICEBERG,
    _STREAM,
    _LANCE,
)


@dataclass(frozen=True)
class LoggedTable:
    """A table's folder, whose log is read once, when its files are first asked for."""

    root: Place
    format: LogFormat

    @cached_property
    def parts(self) -> list[Place]:
        """Its current files."""
        if not self.format.reader:
            raise InputError(
                f"{self.root} is {self.format.kind}, whose folder keeps deleted rows too. "
                f"{self.format.remedy}"
            )
        return _in_order(_reader(self.format.reader).parts_at(self.root))

    @cached_property
    def by_address(self) -> dict[str, Place]:
        return {part.address: part for part in self.parts}

    def parts_among(self, addresses: Collection[str]) -> list[Place]:
        """Return the current files that are at, or below, any of some addresses in the table.

        That is refused if folders do not tell where a partition's rows are, as after a change of
        the partitioning.
        """
        found = [part for part in self.parts if any(a in addresses for a in lineage(part.address))]
        if len(found) < len(self.parts) and not self._is_laid_out_by_keys():
            raise InputError(
                f"{self.root} is {self.format.kind} whose files do not all lie in the folders of "
                f"their partitions. Give {self.root} itself, and choose its rows with --where."
            )
        return found

    def _is_laid_out_by_keys(self) -> bool:
        root, layouts, folders = f"{self.root.address}/", set(), dict[str, str]()
        for part in self.parts:
            path, own = part.address.removeprefix(root), part.below.rpartition("/")[0]
            keys, logged = partition_in(path), partition_in(part.below)
            layouts.add(re.sub(r"=[^/]*", "=", path.rpartition("/")[0]))
            spelt = repr([keys.get(key) for key in logged])
            if len(keys) < len(logged) or folders.setdefault(own, spelt) != spelt:
                return False
        return len(layouts) == 1


class TableLogs:
    """The tables that one job's inputs lie in. A log is looked for, and read, only once."""

    def __init__(self) -> None:
        self._without_log = set[str]()
        self._at: dict[str, LoggedTable] = {}  # by the address of its folder
        self._around: dict[str, LoggedTable | None] = {}
        self._superseded: dict[str, set[str]] = {}

    def within(self, folder: Place, keys: Collection[str]) -> dict[str, LoggedTable]:
        """Return the outermost tables in a folder, by their paths, given those of its files."""
        found: dict[str, LogFormat] = {}
        for each in _FORMATS:
            shows = re.compile(f"((?:(?!\\.|_[^=/]*/)[^/]+/)*?){each.files}").fullmatch
            for match in filter(None, (shows(key) for key in keys if each.folder in key)):
                found.setdefault(match[1], each)
        outer = (at for at in found if not any(at != up and at.startswith(up) for up in found))
        return {at: self._table(folder / at.rstrip("/"), found[at]) for at in outer}

    def around(self, folder: Place) -> LoggedTable | None:
        """Return the table whose folder this is, or lies in."""
        for place in _possible_roots(folder):
            # One folder answers for all those that differ from it only in the values of keys.
            alike = re.sub(r"=[^/]*", "=", place.address)
            if place.address not in self._at and alike not in self._without_log:
                kinds = _possible_formats(place)
                has = overlapped(partial(_has_log, place), kinds, place.most_requests)
                if found := list(compress(kinds, has)):
                    return self._table(place, found[0])
                self._without_log.add(alike)
            if table := self._at.get(place.address):
                return table
        return None

    def holding(self, file: Place) -> LoggedTable | None:
        """Return the table that a file lies in."""
        if (address := file.address.rpartition("/")[0]) not in self._around:
            self._around[address] = self.around(_folder_of(file))
        return self._around[address]

    def as_of(self, file: Place) -> list[Place] | None:
        """Return the parts that one of Iceberg's metadata files lists, or None for another file."""
        if not (found := re.fullmatch(f".*/{_METADATA_FILE}", file.address)):
            return None
        root = self._table(_folder_of(_folder_of(file)), _ICEBERG).root
        return _in_order(_reader("iceberg").parts_at(root, found[1]))

    def superseding(self, file: Place) -> Place | None:
        """Return a file's folder, if that has a list of its parts which leaves the file out."""
        address, _, name = file.address.rpartition("/")
        if not may_be_superseded(name) or not _can_be_listed(file):
            return None
        folder = _folder_of(file)
        if address not in self._superseded:
            self._superseded[address] = superseded(folder, _names_in(folder))
        return folder if name in self._superseded[address] else None

    def _table(self, root: Place, kind: LogFormat) -> LoggedTable:
        return self._at.setdefault(root.address, LoggedTable(root, kind))


def parts_of_object(table: Any, reader: str) -> list[Place]:
    """Return the current files of a library's table object. `reader` is "delta" or "iceberg"."""
    if not (parts := _in_order(_reader(reader).parts_of(table))):
        raise InputError("The table has no rows. Give one that has some.")
    return parts


def lineage(address: str) -> Iterator[str]:
    """Yield an address, and then that of each folder above it."""
    while address and not address.endswith(":/"):
        yield address
        address = address.rpartition("/")[0]


def _reader(name: str) -> Any:
    return import_module(f"streampca.storage.lakes.{name}")


def _in_order(parts: Iterable[Place]) -> list[Place]:
    """Sort a table's files as a folder's are. A log's own order changes with each checkpoint."""
    return natsorted(parts, key=lambda part: (part.below, str(part)))


def _possible_roots(folder: Place) -> Iterator[Place]:
    """Yield where to look for a log: in every folder above, or where that is slow, in a few."""
    if not isinstance(folder, UrlPlace):
        yield from map(LocalPlace.of, lineage(folder.address))
        return
    is_near, below = True, ""  # up to the first folder that is no partition
    for address in lineage(str(folder)) if _can_be_listed(folder) else ():
        # Iceberg's files lie anywhere below `data`, and Delta's may be below two random letters.
        if is_near or re.fullmatch(r"data|\w\w", below):
            yield folder
        folder, below = _folder_of(folder), address.rpartition("/")[2]
        is_near &= "=" in below


def _possible_formats(folder: Place) -> list[LogFormat]:
    """Return the kinds of log to look for in a folder. In a bucket, each look costs requests."""
    inside = None
    with suppress(InputError, PermissionError, FileNotFoundError):
        inside = folder.url.folders_at_a_glance() if isinstance(folder, UrlPlace) else None
    kinds = (each for each in _FORMATS if each is not _LANCE)
    return [each for each in kinds if inside is None or each.folder in inside]


def _folder_of(place: Place) -> Place:
    """Return the folder that holds a place. A URL keeps its credentials."""
    if isinstance(place, UrlPlace):
        return UrlPlace(place.url.parent)
    return LocalPlace.of(Path(place.address).parent)


def _can_be_listed(place: Place) -> bool:
    """Tell whether the folders above a place can be listed, unlike on the web or in an archive."""
    return not (isinstance(place, UrlPlace) and re.search(r"(^|::)https?:|://.*::", str(place)))


def _has_log(folder: Place, kind: LogFormat) -> bool:
    """Tell whether a folder has a log. One beside the inputs may be closed to this user."""
    with suppress(InputError, PermissionError):
        if not (log := folder / kind.folder).is_folder():
            return False
        names = (f"{kind.folder}/{name}" for name in _names_in(log)) if kind is _ICEBERG else None
        return names is None or any(re.fullmatch(kind.files, each) for each in names)
    return False


def _names_in(folder: Place) -> set[str]:
    """Return the names of all that lies directly in a folder, as far as this user may list it."""
    with suppress(InputError, PermissionError, FileNotFoundError):
        if isinstance(folder, UrlPlace):
            return set(folder.url.names())
        return {each.name for each in Path(folder.address).iterdir()}
    return set()
