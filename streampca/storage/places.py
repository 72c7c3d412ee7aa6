"""Places: the files and folders that are read, so that a format need not know where they are.

`LocalPlace` and `ZipPlace` are here, and `UrlPlace` is in `urls`. `Watched` and `sample_digest`
detect changes to a place.
"""

import hashlib
import heapq
import io
import os
import re
import stat
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import unquote
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np

from streampca.core.arrays import Array
from streampca.credentials import redacted_url
from streampca.findings import Finding
from streampca.storage.fetching import Lane
from streampca.storage.uncached import is_uncached
from streampca.stored import files_fingerprint

ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")  # any of which makes a folder a store
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"

_COMPRESSED, _SUFFIX = re.compile(r"\.(zip|gz|bz2|xz|zst)\Z"), re.compile(r"(?s)(?<=.)\.[^.]+\Z")
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+(://|::)")

# A zip member's local header, which ends with the lengths of the two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")

# Writers move files away from here, perhaps between the listing of a folder and that of the file.
_STAGING = re.compile(r"/(_temporary|\.(spark|hive)-staging[^/]*|[._][^/]*\.(tmp|crc))/")

_MOST_FILES, _WINDOWS, _WINDOW_BYTES = 64, 128, 1 << 13  # of `sample_digest`


class FileEntry(NamedTuple):
    """Listing of one file below a place. `key` is its path from there."""

    key: str
    size: int
    modified_ns: int
    checksum: str = ""  # where the store keeps one
    changed_ns: int = 0  # a local file's ctime, which no program can put back
    is_linked: bool = False  # whether its key goes by way of a symbolic link


class LoggedColumn(NamedTuple):
    """A column of a table with a log, and how to find it in files that may predate its name."""

    name: str
    arrow_type: Any
    stored_names: tuple[str, ...]
    field_id: int | None = None  # which comes first, in a file that has ids
    default: Any = None  # in files that lack it
    is_key: bool = False


class LoggedFile(NamedTuple):
    """What a table's log says of one Parquet file. Its partition values are in `Place.below`."""

    columns: Sequence[LoggedColumn]
    key_types: Mapping[str, str]  # as NumPy spells them
    deleted: Callable[[], Any] | None = None  # reads the positions of deleted rows, as a bitmap
    deletions: str = ""  # the log's name for those, which changes whenever they do


@dataclass(frozen=True)
class Place(ABC):
    """Read-only, picklable handle on a file or a folder. `str()` names it in messages."""

    # An input may be known by its path below a dataset's folder, or below a glob's fixed part.
    below: str = field(default="", compare=False, kw_only=True)
    dataset: str = field(default="", compare=False, kw_only=True)  # the address of that folder

    # What the listing that found a file has told of it, which need not be asked again.
    listed: FileEntry | None = field(default=None, compare=False, kw_only=True)
    logged: LoggedFile | None = field(default=None, compare=False, kw_only=True)
    notes: tuple[Finding, ...] = field(default=(), compare=False, kw_only=True)  # of its listing

    # `read` allocates this many copies of a file's bytes on the way to the caller's buffer.
    copies: ClassVar[int] = 2
    # Number of requests that are worth keeping in flight at once.
    most_requests: ClassVar[int] = 1

    @abstractmethod
    def __truediv__(self, key: str) -> "Place": ...

    @property
    @abstractmethod
    def address(self) -> str:
        """Canonical name, which is the same for all the ways to spell this place."""

    @property
    def stem(self) -> str:
        """Name without its suffix. `.zarr.zip` and `.csv.gz` each count as one suffix."""
        # It is as `PurePath` would give it, which is slow for thousands.
        parts = str(self).replace(os.sep, "/").split("/")
        name = next((part for part in reversed(parts) if part not in ("", ".")), "")
        return _SUFFIX.sub("", _COMPRESSED.sub("", name))

    @property
    def known_as(self) -> str:
        """Name that an input's outputs take: its stem, after any folders of `below`."""
        return (folders_in(self.below) or "") + self.stem

    @property
    def partition(self) -> dict[str, str]:
        """Keys and values of the `key=value` folders in the path, as it was spelt, or in a log."""
        return partition_in(self.below if self.logged else str(self))

    @property
    def own_keys(self) -> tuple[str, ...]:
        """Keys of `partition` that set this part apart from the others of its dataset."""
        if self.logged:
            return tuple(self.partition)
        above = re.search(r"([^/]+=[^/]*/)*$", str(self).removesuffix(self.below))
        return tuple(partition_in((above[0] if above and self.dataset else "") + self.below))

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def folders(self) -> list[str]:
        """Return the names of the folders directly inside."""

    @abstractmethod
    def walk(self) -> Iterator[FileEntry]:
        """Yield every file below a folder, in any order, or a file itself with an empty key."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """Open the file to read at any offset. Raise `FileNotFoundError` only if it is absent."""

    def open_for(self, lanes: Sequence[Lane]) -> IO[bytes]:
        """Open the file, and start on these requests if reading it takes any."""
        return self.open()

    def listed_below(self, entry: FileEntry, **fields: Any) -> "Place":
        """Return the file that `walk` has listed as `entry`, with these further fields."""
        return replace(self / entry.key, listed=entry, **fields)

    def first_seen(self) -> Iterable[FileEntry]:
        """Do as `walk`, though perhaps from an earlier answer."""
        return [self.listed._replace(key="")] if self.listed else self.walk()

    def holds_any(self, names: Iterable[str]) -> bool:
        """Tell whether a folder has a file of any of these names."""
        return any((self / name).is_file() for name in names)

    def arrived(self) -> int:
        """Return when the contents were last written or moved here, in nanoseconds since 1970."""
        return max((entry.modified_ns for entry in self.walk()), default=0)

    def read(self, buffer: Array | None = None) -> Array:
        """Read the whole file as uint8. If `copies` is 0, it goes into `buffer` where it fits."""
        with self.open() as file:
            return read_range(file, 0, file.seek(0, os.SEEK_END), buffer)

    def read_range(self, offset: int, size: int, buffer: Array | None = None) -> Array:
        """Read exactly `size` bytes from `offset`, and use `buffer` as `read` does."""
        with self.open() as file:
            return read_range(file, offset, size, buffer)

    @contextmanager
    def ranges(self) -> Iterator[Callable[[int, int, Array | None], Array]]:
        """Yield a `read_range` for many reads, which up to `most_requests` threads may share."""
        if self.most_requests > 1:
            yield self.read_range
            return
        with self.open() as file:
            yield partial(read_range, file)


def is_url(text: str) -> bool:
    """Tell whether a name is a URL for fsspec. One that starts with `file://` is a path."""
    return bool(_SCHEME.match(text)) and "://" in text and not text.startswith("file://")


def redacted_location(name: str) -> str:
    """Return a path as it is, and a URL without its secrets."""
    return redacted_url(name) if is_url(name) else name


def folders_in(path: str) -> str | None:
    """Return the folders of a path, up to and with its last slash, or None if it has none."""
    return "".join(path.rpartition("/")[:2]) or None


def partition_in(path: str) -> dict[str, str]:
    """Return the keys and values of a path's folders that are named `key=value`, as by Hive."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}


@dataclass(frozen=True)
class LocalPlace(Place):
    """Path on a file system, which prints as the user spelt it."""

    path: Path  # absolute, so that a worker or a later `chdir` finds the same file
    spelling: str
    real_path: str = field(default="", compare=False, kw_only=True)  # if a listing has shown it

    copies: ClassVar[int] = 0

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "LocalPlace":
        # pathlib raises on an unknown user, where the name should be taken as it is.
        return cls(Path(os.path.expanduser(path)).absolute(), os.fspath(path))  # noqa: PTH111

    @classmethod
    def of_many(cls, paths: Iterable[str]) -> list["LocalPlace"]:
        """Return the places of a glob's matches, looking at each, and at its folder, only once."""
        folder_at, places = cache(cls.of), []
        for path in paths:
            head, name = os.path.split(path)
            folder = folder_at(head)
            real, listed = "", None
            with suppress(OSError):  # which is reported when it is opened
                status = os.lstat(path)
                if name not in ("", ".", "..") and not stat.S_ISLNK(status.st_mode):
                    real = f"{folder.address.rstrip('/')}/{name}"
                    listed = _entry("", status) if stat.S_ISREG(status.st_mode) else None
            places.append(cls(folder.path / name, path, real_path=real, listed=listed))
        return places

    def __str__(self) -> str:
        return self.spelling

    def __truediv__(self, key: str) -> "LocalPlace":
        return LocalPlace(self.path / key, f"{self.spelling.rstrip('/')}/{key}") if key else self

    def listed_below(self, entry: FileEntry, **fields: Any) -> "LocalPlace":
        real = "" if entry.is_linked else f"{self.address.rstrip('/')}/{entry.key}"
        path, spelling = self.path / entry.key, f"{self.spelling.rstrip('/')}/{entry.key}"
        return LocalPlace(path, spelling, listed=entry, real_path=real, **fields)

    @cached_property
    def address(self) -> str:
        return self.real_path or os.path.realpath(self.path).replace(os.sep, "/")

    def is_file(self) -> bool:
        return bool(self.listed) or self.path.is_file()

    def is_folder(self) -> bool:
        return not self.listed and self.path.is_dir()

    def folders(self) -> list[str]:
        with os.scandir(self.path) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def walk(self) -> Iterator[FileEntry]:
        if stat.S_ISDIR((status := self.path.stat()).st_mode):
            return walk_folder(str(self.path))
        return iter([_entry("", status)])

    def arrived(self) -> int:
        # A copy or a move can keep an old modification time, but not an old ctime.
        return max(super().arrived(), self.path.stat().st_ctime_ns)

    def open(self) -> IO[bytes]:
        return self.path.open("rb", buffering=0)


def walk_folder(folder: str, prefix: str = "", is_linked: bool = False) -> Iterator[FileEntry]:
    """List every file below a local folder, with `prefix` before its key."""
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                by_link = is_linked or entry.is_symlink()
                if entry.is_dir():
                    yield from walk_folder(entry.path, f"{prefix}{entry.name}/", by_link)
                else:
                    yield _entry(prefix + entry.name, entry.stat(), by_link)
            except FileNotFoundError:
                if not _STAGING.search(f"/{prefix}{entry.name}/"):
                    raise


def _entry(key: str, status: os.stat_result, is_linked: bool = False) -> FileEntry:
    return FileEntry(key, status.st_size, status.st_mtime_ns, "", status.st_ctime_ns, is_linked)


def read_range(file: IO[bytes], offset: int, size: int, buffer: Array | None = None) -> Array:
    """Read exactly `size` bytes from `offset`, into the start of `buffer` if they fit there."""
    data = buffer[:size] if buffer is not None and len(buffer) >= size else np.empty(size, "u1")
    file.seek(offset)
    filled = 0
    while filled < size:
        received = file.readinto(data[filled:].data)  # type: ignore[attr-defined]
        if not received:
            raise EOFError(f"it ends before byte {offset + size:,}")
        filled += received
    return data


@dataclass(frozen=True)
class Watched:
    """A place with its fingerprint when first seen, from which a change can be detected."""

    place: Place
    fingerprint: str
    changes: int = 0  # the sum of its ctimes, which a copy does not keep
    size: int = 0  # of all its files

    @classmethod
    def of(cls, place: Place, entries: Iterable[FileEntry] | None = None) -> "Watched":
        """Fingerprint a place, from its `entries` if the caller has listed it already."""
        changes = size = 0

        def lasting_parts() -> Iterator[tuple[str, int, int, str]]:
            nonlocal changes, size
            for entry in place.first_seen() if entries is None else entries:
                changes, size = changes + entry.changed_ns, size + entry.size
                yield entry[:4]

        return cls(place, files_fingerprint(lasting_parts()), changes, size)

    def landmark(self) -> "Watched":
        """Return what is quick to check: the file itself, or one file of a folder."""
        if not self.place.is_folder():
            return self
        return Watched.of(self.place / next(self.place.walk()).key)

    def is_uncached(self) -> bool:
        """Tell whether it is local, and a sample of its bytes is not in the page cache."""
        if not isinstance(place := self.place, LocalPlace):
            return False
        with suppress(OSError):
            for entry in (e for e in islice(place.walk(), _MOST_FILES) if e.size > _WINDOW_BYTES):
                return is_uncached((place / entry.key).path, entry.size // 2, entry.size)
        return False

    def is_gone(self) -> bool:
        try:
            return next(self.place.walk(), None) is None
        except FileNotFoundError:
            return True

    def has_changed(self) -> bool:
        """Tell whether a size or a modification time differs. Any machine can check that."""
        try:
            return Watched.of(self.place, self.place.walk()).fingerprint != self.fingerprint
        except FileNotFoundError:
            return True

    def was_touched(self, entries: Iterable[FileEntry] | None = None) -> bool:
        """Tell whether it has changed at all, even with its modification time put back.

        `entries` are those of a fresh listing, if the caller has one.
        """
        try:
            return Watched.of(self.place, entries or self.place.walk()) != self
        except FileNotFoundError:
            return True


class _Archive:
    """Open zip file that its members share. It reopens after unpickling."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, (self.place,)

    def __del__(self) -> None:
        if "file" in self.__dict__:
            self.file.close()

    @cached_property
    def file(self) -> IO[bytes]:
        return self.place.open()

    @cached_property
    def zip(self) -> ZipFile:
        return ZipFile(self.file)

    @cached_property
    def members(self) -> dict[str, ZipInfo]:
        # A rewrite appends the same name again, and the last is the live one.
        return {info.filename: info for info in self.zip.infolist() if not info.is_dir()}


@dataclass(frozen=True)
class ZipPlace(Place):
    """File or folder inside a zip file. The root has an empty key."""

    archive: _Archive
    key: str = ""

    @classmethod
    def inside(cls, place: Place) -> "ZipPlace":
        """Return the root of a zip file, or its only folder, as zipping a folder gives."""
        top = cls(_Archive(place))
        names = {key.partition("/")[0] for key in top.archive.members} - {"__MACOSX"}
        only = names.pop() if len(names) == 1 else ""
        return top / only if (top / only).is_folder() else top

    def __str__(self) -> str:
        return f"{self.archive.place}/{self.key}".rstrip("/")

    def __truediv__(self, key: str) -> "ZipPlace":
        return ZipPlace(self.archive, f"{self.key}/{key}".strip("/"))

    @property
    def address(self) -> str:
        return self.archive.place.address

    def is_file(self) -> bool:
        return self.key in self.archive.members

    def is_folder(self) -> bool:
        return any(self.walk())

    def folders(self) -> list[str]:
        return list({entry.key.partition("/")[0] for entry in self.walk() if "/" in entry.key})

    def walk(self) -> Iterator[FileEntry]:
        prefix = f"{self.key}/" if self.key else ""
        for key, info in self.archive.members.items():
            if key.startswith(prefix):
                yield FileEntry(key.removeprefix(prefix), info.file_size, 0, str(info.CRC))

    def read(self, buffer: Array | None = None) -> Array:
        return np.frombuffer(self.archive.zip.read(self._info()), np.uint8)  # checks the CRC

    def open(self) -> IO[bytes]:
        if (start := self.stored_offset()) is None:
            return self.archive.zip.open(self._info())
        # Before Python 3.12, zipfile seeks by reading, which would read a shard once per chunk.
        return _Window(self.archive.place.open(), start, self._info().file_size)  # type: ignore[return-value]

    def stored_offset(self) -> int | None:
        """Return where the file's bytes lie in the zip file, or None if they are compressed."""
        info = self._info()
        if info.compress_type != ZIP_STORED:
            return None
        header = self.archive.place.read_range(info.header_offset, _LOCAL_HEADER.size)
        lengths: int = sum(_LOCAL_HEADER.unpack(header.data))
        return info.header_offset + _LOCAL_HEADER.size + lengths

    def _info(self) -> ZipInfo:
        if not self.is_file():
            raise FileNotFoundError(str(self))
        return self.archive.members[self.key]


class _Window(io.RawIOBase):
    """File over a range of another file's bytes. Closing it closes the other."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._stop = file, start, start + size
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(base + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        room = max(self._stop - self._file.tell(), 0)
        return self._file.readinto(memoryview(buffer)[:room])  # type: ignore[attr-defined, no-any-return]

    def close(self) -> None:
        self._file.close()
        super().close()


def sample_digest(watched: Sequence[Watched]) -> str:
    """Digest the ctimes of the local places, and a megabyte sampled from all over them.

    The ctimes reveal a file that was edited between two runs with its size and time kept, and the
    sample may where a file system has none. Objects in a store have tags, which need no such help.
    """
    digest = hashlib.sha256(str(sum(each.changes for each in watched)).encode())
    local = [each.place for each in watched if isinstance(each.place, LocalPlace)]
    entries = (
        (zlib.crc32(ascii((at, entry.key)).encode()), at, entry.key, entry.size)
        for at, place in enumerate(local)
        for entry in place.first_seen()
    )
    chosen = heapq.nsmallest(_MOST_FILES, entries)
    for _, at, key, size in chosen:
        windows, last = _WINDOWS // len(chosen), max(size - _WINDOW_BYTES, 0)
        with (local[at] / key).open() as file:
            for window in range(windows):
                file.seek(last * window // (windows - 1))
                digest.update(file.read(_WINDOW_BYTES))
    return digest.hexdigest()[:16]
