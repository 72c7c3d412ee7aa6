"""Tables with a log: how one is found from any path into it, and which of its files a path means.

Such a table keeps the files of deleted rows and of failed writes beside its current ones.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from streampca.errors import InputError
from streampca.storage.folders import may_be_superseded, superseded
from streampca.storage.lakes.snapshots import place_at
from streampca.storage.places import Place, is_url, overlapped, partition_in
from streampca.storage.urls import UrlPlace

METADATA_FILE = r"metadata/([^/]*\.metadata\.json(?:\.gz)?)"


class LogFormat(NamedTuple):
    """One kind of log."""

    kind: str  # for messages
    folder: str  # in the table's own
    files: str  # a pattern for the paths below the table's folder that show it
    reader: str | None = None  # the module that has `parts_at`
    remedy: str = ""  # if there is none


_ICEBERG = LogFormat("an Iceberg table", "metadata", METADATA_FILE, "iceberg")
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
_KEYS_AT_THE_END = re.compile(r"(/[^/]+=[^/]*)*/?$")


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
            keys = partition_in(path)
            layouts.add(re.sub(r"=[^/]*", "=", path.rpartition("/")[0]))
            spelt = repr([keys.get(key) for key in part.own_keys])
            if len(keys) < len(part.own_keys) or folders.setdefault(own, spelt) != spelt:
                return False
        return len(layouts) == 1


class TableLogs:
    """The tables that one job's inputs lie in. Each folder is asked for a log only once.

    With `refuses`, a table of Delta Lake or Iceberg is refused, for a caller that takes a file's
    size and time to tell whether its rows have changed.
    """

    def __init__(self, refuses: bool = False) -> None:
        self._refuses, self._at = refuses, dict[str, LoggedTable | None]()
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

    def around(self, folder: str) -> LoggedTable | None:
        """Return the table whose folder is the one at this address, or holds it."""
        for address in _possible_roots(folder):
            if address not in self._at:
                place = place_at(address)
                kinds = [each for each in _FORMATS if each is not _LANCE]
                has = overlapped(partial(_has_log, place), kinds, place.most_requests)
                found = list(compress(kinds, has))
                self._at[address] = self._table(place, found[0]) if found else None
            if table := self._at[address]:
                return table
        return None

    def as_of(self, file: Place) -> list[Place] | None:
        """Return the parts that one of Iceberg's metadata files lists, or None for another file."""
        if not (found := re.fullmatch(f"(.*)/{METADATA_FILE}", file.address)):
            return None
        root = self._table(place_at(found[1]), _ICEBERG).root
        return _in_order(_reader("iceberg").parts_at(root, found[2]))

    def superseding(self, file: Place) -> Place | None:
        """Return a file's folder, if that has a list of its parts which leaves the file out."""
        address, _, name = file.address.rpartition("/")
        if not may_be_superseded(name) or address.startswith("http"):
            return None
        folder = place_at(address)
        if address not in self._superseded:
            self._superseded[address] = superseded(folder, set(names_in(folder)))
        return folder if name in self._superseded[address] else None

    def _table(self, root: Place, kind: LogFormat) -> LoggedTable:
        if self._refuses and kind.reader and kind is not _STREAM:
            raise InputError(
                f"{root} is {kind.kind}, whose log a nightly job does not follow. Use "
                "`streampca reduce` on it, or give the job a folder of plain Parquet files."
            )
        table = self._at[root.address] = self._at.get(root.address) or LoggedTable(root, kind)
        return table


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


def _possible_roots(folder: str) -> list[str]:
    """Return where to look for a log: in every folder above, or where that is slow, in a few."""
    if folder.startswith("http"):  # which cannot tell a folder from a page
        return []
    folder = _KEYS_AT_THE_END.sub("", folder) if is_url(folder) else folder
    above = list(lineage(folder))
    if not is_url(folder):
        return above
    # Iceberg's files lie anywhere below `data`, and Delta's may have a folder of random letters.
    parents = pairwise(above)
    return [folder, *(up for own, up in parents if re.search(r"/(data|\w\w)$", own))]


def _has_log(folder: Place, kind: LogFormat) -> bool:
    """Tell whether a folder has a log. One beside the inputs may be closed to this user."""
    log = folder / kind.folder
    with suppress(InputError, PermissionError, FileNotFoundError):
        if not log.is_folder():
            return False
        paths = (f"{kind.folder}/{name}" for name in names_in(log))
        return kind is not _ICEBERG or any(re.fullmatch(kind.files, each) for each in paths)
    return False


def names_in(folder: Place) -> list[str]:
    """Return the names of all that lies directly in a folder."""
    if isinstance(folder, UrlPlace):
        return folder.url.names()
    return [each.name for each in Path(folder.address).iterdir()]
