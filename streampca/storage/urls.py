"""Files behind a URL, reached through fsspec, for inputs and outputs alike.

A URL may carry a password or a signature, and a library's error may repeat it. So a `Url` prints
without them, and errors name only the kind of failure. `UrlPlace` lets a format read a URL as it
reads any other place.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from time import sleep
from typing import IO, Any, ClassVar
from urllib.parse import parse_qsl

import numpy as np

from streampca.core.arrays import Array
from streampca.credentials import StorageOptions, current_storage_options, redacted_url
from streampca.errors import InputError, RunError, StreamPCAError, missing_extra
from streampca.storage.fetching import MOST_IN_FLIGHT, Lane, RangeFile, overlapped
from streampca.storage.places import ZARR_MARKERS, FileEntry, Place, is_url

Info = dict[str, Any]


_HEADER = re.compile(r"[A-Z][A-Za-z0-9]*|\w+(-\w+)+")
_UNMET = ("PreconditionFailed", "NoSuchKey", "NotImplemented")
_SECONDS_AFTER_CONFLICTS = 0.1, 0.4, 1.6
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_ATTEMPTS = 3  # by botocore, which s3fs repeats up to five times when a connection breaks
_LEAST_PART_BYTES, _MOST_PARTS, _PARTS_IN_FLIGHT = 5 << 20, 10_000, 4
# These parameters sign a request, as to S3 or Azure, and say nothing of which file it is for.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|(aws|google)access(key)?id|expires|policy|key-pair-id"
    r"|.*(signature|token|password|secret|credential|api.?key)|sig|s[eiprstv]|s(pr|ip|rt|dd)|sk[a-z]+",
    re.IGNORECASE,
)

_BLOCK_BYTES = 1 << 16  # HDF5 and zip files read their metadata a few bytes at a time
_KEYS_WORTH_A_REQUEST = 100  # in a listing
_MOST_CONNECTIONS = 128  # where botocore would queue all but ten requests


def upload_bytes(size: int) -> int:
    """Return the memory for uploading a file: the parts in flight, and the client's copies."""
    return 3 * _PARTS_IN_FLIGHT * _part_bytes(size)


def _part_bytes(size: int) -> int:
    return max(_LEAST_PART_BYTES, -(-size // _MOST_PARTS))


def storable_location(name: str) -> str:
    """Return a name that is safe to store: a URL's `address`, or a path or address as it is."""
    is_address = re.fullmatch(rf"{re.escape(redacted_url(name))}(\?[0-9a-f]{{12}})?", name)
    return Url(name).address if is_url(name) and not is_address else name


@dataclass(frozen=True)
class Url:
    """Remote file or folder, with the requests that can be made for it.

    Absence raises `FileNotFoundError`. Any other failure raises a `StreamPCAError`.
    """

    text: str = field(repr=False)
    options: StorageOptions = field(
        default_factory=current_storage_options, repr=False, compare=False
    )

    def __str__(self) -> str:
        return redacted_url(self.text).rstrip("/")

    def __truediv__(self, key: str) -> "Url":
        base, separator, query = self.text.partition("?")
        return replace(self, text=f"{base.rstrip('/')}/{key}{separator}{query}") if key else self

    @property
    def address(self) -> str:
        """Canonical name without secrets, with a digest of any query other than a signature."""
        asked = parse_qsl(self.text.partition("?")[2], keep_blank_values=True)
        own = sorted(each for each in asked if not _SIGNING.fullmatch(each[0]))
        return f"{self}?{hashlib.sha256(repr(own).encode()).hexdigest()[:12]}" if own else str(self)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        base, separator, query = self.text.partition("?")
        return replace(self, text=base.rstrip("/").rpartition("/")[0] + separator + query)

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def info(self) -> Info | None:
        """Ask for fsspec's details of the file or folder, and return None if it is absent."""
        try:
            with self._requesting() as (system, path):
                return dict(system.info(path))
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return (self.info() or {}).get("type") == "file"

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self._requesting() as (system, path):
            return bytes(system.cat_file(path, start=start, end=stop))

    def folders(self) -> list[str]:
        with self._requesting() as (system, path):
            inside = [info for info in system.ls(path, detail=True) if info["type"] == "directory"]
        return [info["name"].rstrip("/").rpartition("/")[2] for info in inside]

    def folders_at_a_glance(self) -> set[str] | None:
        """Name the folders inside with one request to S3, or return None if that takes more."""
        if not self.is_s3:
            return None
        with self._requesting() as (system, path):
            bucket, key = f"{path.rstrip('/')}/".split("/", 1)
            listing = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, Delimiter="/")
        found = {each["Prefix"][len(key) : -1] for each in listing.get("CommonPrefixes", ())}
        return None if listing.get("IsTruncated") else found

    def names(self) -> list[str]:
        with self._requesting() as (system, path):
            return [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)]

    def walk(self, start: str = "") -> Iterator[tuple[str, Info]]:
        """Yield the key and the details of every file below this folder.

        On S3, only the keys that begin with `start` are listed.
        """
        with self._requesting() as (system, path):
            prefix = path.rstrip("/") + "/"
            if self.is_s3:
                found = _list_s3(system, prefix + start)
            elif self.text.startswith(("http://", "https://")):
                found = _list_web_folders(system, prefix)
            else:
                found = system.find(prefix, detail=True).items()
            for name, info in found:
                if name.startswith(prefix) and not name.endswith("/"):
                    yield name.removeprefix(prefix), info

    def glob(self) -> dict["Url", Info]:
        """Return the matches, spelt as this is, with any account or archive that it names."""
        pattern, chaining, archive = self.text.partition("::")
        fixed = pattern[: pattern.rfind("/", 0, _first_wildcard(pattern)) + 1]
        with self._requesting() as (system, path):
            start = path.rfind("/", 0, _first_wildcard(path)) + 1
            is_deep = self.is_s3 and start and "/" in path[start:].rstrip("/")
            found = (_glob_s3(system, path) if is_deep else system.glob(path, detail=True)).items()
        return {
            replace(self, text=fixed + match[start:] + chaining + archive): info
            for match, info in found
        }

    def serves_parts(self) -> bool:
        """Tell whether a web server honours range requests, from its response headers alone."""
        from fsspec.asyn import sync

        async def status(system: Any, path: str) -> int:
            options = dict(system.kwargs)
            options["headers"] = {**options.get("headers", {}), "Range": "bytes=0-0"}
            session = await system.set_session()
            async with session.get(system.encode_url(path), **options) as answer:
                answer.raise_for_status()
                return int(answer.status)

        with self._requesting() as (system, path):
            return bool(sync(system.loop, status, system, path) == HTTPStatus.PARTIAL_CONTENT)

    def write_bytes(self, data: bytes) -> None:
        with self._requesting(writing=True) as (system, path):
            system.pipe_file(path, data)

    def read_tagged(self) -> tuple[bytes, str] | None:
        """Return an S3 object's bytes and their ETag, or None if it is absent."""
        from fsspec.asyn import sync

        with suppress(FileNotFoundError), self._requesting() as (system, path):
            bucket, key = path.split("/", 1)
            answer = system.call_s3("get_object", Bucket=bucket, Key=key)
            return bytes(sync(system.loop, answer["Body"].read)), version_of(answer)[1]
        return None

    def write_if(self, data: bytes, tag: str | None) -> bool:
        """Write an S3 object if its ETag is `tag`, or for None if it is absent.

        Return whether it was written.
        """
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": f'"{tag}"'}
        with self._requesting(writing=True) as (system, path):
            bucket, key = path.split("/", 1)
            for pause in (*_SECONDS_AFTER_CONFLICTS, None):
                try:
                    system.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)
                    break
                except Exception as error:
                    if _code_of(error) in _UNMET:
                        return False
                    # A conflict says that another request was under way, not that it won.
                    if _code_of(error) != "ConditionalRequestConflict" or pause is None:
                        raise
                    sleep(pause)
        return True

    def upload(self, local: Path) -> None:
        """Upload a local file. In an object store, it appears whole or not at all."""
        part = _part_bytes(local.stat().st_size)
        limits = {"chunksize": part, "max_concurrency": _PARTS_IN_FLIGHT} if self.is_s3 else {}
        with self._requesting(writing=True) as (system, path):
            system.put_file(str(local), path, **limits)

    def download(self, local: Path) -> None:
        local.parent.mkdir(exist_ok=True)
        with self._requesting() as (system, path):
            system.get_file(path, str(local))

    def copy_from(self, other: "Url") -> None:
        with self._requesting(writing=True) as (system, path):
            system.cp_file(other._open()[1], path)

    def unlink(self) -> None:
        with self._requesting(deleting=True) as (system, path):
            system.rm_file(path)

    @property
    def is_s3(self) -> bool:
        return self.text.startswith(("s3://", "s3a://"))

    def _open(self) -> tuple[Any, str]:
        """Return fsspec's file system for the URL, and the path within it."""
        from fsspec.core import url_to_fs

        # A cached listing would hide an input that changed.
        options = self._own_options() | {"use_listings_cache": False}
        if self.is_s3:
            from fsspec.config import conf

            configured = conf.get("s3", {}).get("config_kwargs", {})
            retries = {"total_max_attempts": _ATTEMPTS, "mode": "standard"}
            bounds = {"retries": retries, "max_pool_connections": _MOST_CONNECTIONS}
            given = options.get("config_kwargs", {})
            options |= {"max_concurrency": 1, "config_kwargs": bounds | configured | given}
        try:
            system, path = url_to_fs(self.text, **options)
        except ImportError as error:
            if self.is_s3:
                raise missing_extra(str(self), "s3") from None
            raise InputError(f"{self} needs another package: {error}") from None
        except ValueError:
            raise InputError(f"{self} is no URL that fsspec knows. Check its start.") from None
        return system, path

    def _own_options(self) -> dict[str, Any]:
        """Return the storage options, without those that are filed under other protocols."""
        from fsspec import available_protocols

        if not self.options:
            return {}
        outermost, *inner = (link.partition("://")[0] for link in self.text.split("::"))
        others = set(available_protocols()) - set(inner)
        own = {key: value for key, value in self.options.items() if key not in others}
        own |= self.options.get(outermost, {})
        if outermost in ("http", "https"):  # pandas takes headers at the top, and fsspec below
            headers = {key: own.pop(key) for key in list(own) if _HEADER.fullmatch(key)}
            own["headers"] = {**headers, **own.get("headers", {})}
        return own

    @contextmanager
    def _requesting(
        self, writing: bool = False, deleting: bool = False
    ) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path, and translate whatever a request to them raises."""
        try:
            system, path = self._open()
            if writing and not system.async_impl:  # a real file system, which has folders
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield system, path
        except (StreamPCAError, MemoryError):
            raise
        except Exception as error:
            raise _translated(self, error, writing, deleting) from None


def _first_wildcard(pattern: str) -> int:
    return len(re.split(r"[*[]", pattern)[0])


def version_of(info: Info) -> tuple[int, str]:
    """Return when a file was written, in nanoseconds, and its tag, or 0 and "" where unknown."""
    times = (info.get(key) for key in ("LastModified", "last_modified", "mtime", "created"))
    time = next(filter(None, times), 0)
    seconds = time.timestamp() if isinstance(time, datetime) else time
    tags = (info.get(key) for key in ("ETag", "etag", "Last-Modified", "generation"))
    # Listings can give fractions of a second that a request for one object does not.
    whole = int(seconds) * 10**9 if isinstance(seconds, int | float) else 0
    return whole, str(next(filter(None, tags), "")).strip('"')


def _list_s3(system: Any, prefix: str) -> Iterator[tuple[str, Info]]:
    """List the objects page by page, since `find` would hold a kilobyte for each chunk."""
    bucket, key = prefix.split("/", 1)
    asked, page = key, Info()
    while True:
        try:
            listing = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=asked, **page)
        except Exception as error:
            folder = "".join(key.rpartition("/")[:2])
            if _code_of(error) != "InvalidRequest" or asked == folder:
                raise
            asked = folder  # since a directory bucket lists only whole folders
            continue
        for entry in listing.get("Contents", []):
            if entry["Key"].startswith(key):
                yield f"{bucket}/{entry['Key']}", entry | {"size": entry["Size"]}
        if not listing.get("IsTruncated"):
            return
        page = {"ContinuationToken": listing["NextContinuationToken"]}


def _list_web_folders(system: Any, top: str) -> Iterator[tuple[str, Info]]:
    """List a web server's folders many at a time, where `find` takes one after another."""
    folders, seen = [top], {top}
    while folders:
        pages, folders = overlapped(system.ls, folders, MOST_IN_FLIGHT), []
        for info in chain.from_iterable(pages):
            if info["type"] != "directory":
                yield info["name"], info
            elif info["name"].startswith(top) and info["name"] not in seen:
                seen.add(info["name"])
                folders.append(info["name"])


def _glob_s3(system: Any, pattern: str) -> dict[str, Info]:
    """Match files and folders in one listing, where s3fs would ask about each folder."""
    from fsspec.utils import glob_translate

    matches, found = re.compile(glob_translate(pattern.rstrip("/"))).fullmatch, dict[str, Info]()
    for name, info in _list_s3(system, pattern[: _first_wildcard(pattern)]):
        parts = name.split("/")
        folders = ("/".join(parts[:depth]) for depth in range(2, len(parts)))
        found |= {folder: {"type": "directory"} for folder in filter(matches, folders)}
        if parts[-1] and matches(name):
            found[name] = info | {"type": "file"}
    return found


def _code_of(error: Exception) -> str | None:
    """Return S3's own name for a failure."""
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _translated(url: Url, error: Exception, writing: bool, deleting: bool) -> Exception:
    """Return the error to raise in place of a library's, with a remedy and without secrets."""
    cause, code = error.__cause__ or error, _code_of(error)
    status = getattr(cause, "status", None) or getattr(cause, "status_code", None)  # as Azure's
    kind = code or (f"HTTP {status}" if status else type(cause).__name__)
    if code == "NoSuchBucket":
        return InputError(f"The bucket of {url} does not exist. Check the URL and the endpoint.")
    if code in _EXPIRED:
        return InputError(f"The credentials for {url} have expired ({code}). Renew them.")
    if code == "InvalidObjectState":
        return InputError(f"{url} is archived, as in Glacier. Restore it, and run this again.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        public = (
            " For a public bucket, set FSSPEC_S3_ANON=true." if url.text.startswith("s3") else ""
        )
        reading = f"read and list it.{public}"
        return InputError(
            f"The request for {url} was refused ({kind}). Check the credentials in "
            f"{'storage_options' if url.options else 'the environment'}, and that they may "
            + ("delete there." if deleting else "write there." if writing else reading)
        )
    # fsspec reports any failed HTTP request for a file's details as its absence.
    if isinstance(error, FileNotFoundError) and (
        code or cause is error or status == 404 or isinstance(cause, FileNotFoundError)
    ):
        if writing:
            return InputError(f"{url} cannot be written: its folder is not there. Check the URL.")
        return FileNotFoundError(str(url))
    if kind == "ParamValidationError":
        return InputError(
            f"{url} is not a valid URL. Give credentials in the environment or in storage_options."
        )
    if url.options and type(cause) in (TypeError, ValueError):
        return InputError(
            f"The storage_options ({', '.join(url.options)}) do not suit {url}. Check them against "
            "fsspec's, which has a web server's below headers. For URLs of several kinds, put each "
            "kind's below its protocol, such as s3."
        )
    return RunError(
        f"The request for {url} failed ({kind}). Check the connection, and run the same "
        "command again."
    )


@dataclass(frozen=True)
class UrlPlace(Place):
    """File or folder behind a URL. Every read of it is a request."""

    url: Url
    # Until Python 3.12, `cached_property` would let only one place at a time make its request.
    _told: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, kw_only=True)

    copies: ClassVar[int] = 3
    most_requests: ClassVar[int] = MOST_IN_FLIGHT

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, key: str) -> "UrlPlace":
        return UrlPlace(self.url / key) if key else self

    @property
    def address(self) -> str:
        return self.url.address

    @property
    def _serves_parts(self) -> bool:
        is_asked_for_whole = self._info["size"] <= _BLOCK_BYTES
        if is_asked_for_whole or not self.url.text.startswith("http"):
            return True
        if "parts" not in self._told:
            self._told["parts"] = self.url.serves_parts()
        return bool(self._told["parts"])

    @property
    def _info(self) -> Info:
        """Details from fsspec, requested only once, since only `walk` must see changes."""
        if self.listed:
            return {"type": "file", "size": self.listed.size}
        if "info" not in self._told:
            self._told["info"] = self._asked_info()
        return self._told["info"]  # type: ignore[no-any-return]

    def _asked_info(self) -> Info:
        info = self.url.info() or {}
        # A web server answers for a folder with a page, or not at all.
        maybe_folder = info.get("mimetype", "text/html") == "text/html"
        if self.address.startswith("http") and maybe_folder and "." not in self.url.name[:1]:
            markers = () if self.url.name in ZARR_MARKERS else ZARR_MARKERS
            if any((self.url / key).is_file() for key in markers):
                return {"type": "directory"}
        return info

    def is_file(self) -> bool:
        return self._info.get("type") == "file"

    def is_folder(self) -> bool:
        return self._info.get("type") == "directory"

    def folders(self) -> list[str]:
        return self.url.folders()

    def holds_any(self, names: Iterable[str]) -> bool:
        return bool({*names} & {*self.url.names()}) if self.url.is_s3 else super().holds_any(names)

    def walk(self) -> Iterator[FileEntry]:
        found = self.url.walk() if self.is_folder() else [("", self.url.info())]
        for key, info in found:
            if info is None:
                raise FileNotFoundError(str(self))
            yield remote_entry(key, info)

    def first_seen(self) -> Iterable[FileEntry]:
        is_known = self.is_file() and not self.listed
        return [remote_entry("", self._info)] if is_known else super().first_seen()

    def open(self) -> IO[bytes]:
        return io.BufferedReader(RangeFile(self, self._size()), _BLOCK_BYTES)

    def open_for(self, lanes: Sequence[Lane]) -> IO[bytes]:
        return RangeFile(self, self._size(), lanes)  # type: ignore[return-value]

    def _size(self) -> int:
        """Return the size of a file that can be read in parts, and refuse any other."""
        if not self.is_file():
            raise FileNotFoundError(str(self))
        if self._info["size"] is None:
            raise InputError(f"The server does not say how long {self} is. Download it first.")
        if not self._serves_parts:
            raise self._not_in_parts()
        return int(self._info["size"])

    def read(self, buffer: Array | None = None) -> Array:
        return np.frombuffer(self.url.read_bytes(), np.uint8)

    def read_range(self, offset: int, size: int, buffer: Array | None = None) -> Array:
        seen = next(iter(self.first_seen()), None) if offset == 0 and self._is_described else None
        if seen and seen.checksum and size <= _BLOCK_BYTES:
            data = _first_block(self.url, seen)[:size]
        else:
            data = self.url.read_bytes(offset, offset + size)
        if len(data) > size:
            raise self._not_in_parts()
        if len(data) < size:
            raise EOFError(f"it ends before byte {offset + size:,}")
        return np.frombuffer(data, np.uint8)

    @property
    def _is_described(self) -> bool:
        return bool(self.listed or "info" in self._told) and self.is_file()

    def _not_in_parts(self) -> InputError:
        return InputError(f"The server does not serve parts of {self}. Download it first.")


@lru_cache(2 * MOST_IN_FLIGHT)  # since it is read to tell the format, and then by the reader
def _first_block(url: Url, version: FileEntry) -> bytes:
    return url.read_bytes(0, min(version.size, _BLOCK_BYTES))


def walked_together(places: Sequence[Place]) -> list[list[FileEntry] | None]:
    """List the files of several places in one request. None marks a place that needs its own."""
    urls = [each.url for each in places if isinstance(each, UrlPlace) and each.url.is_s3]
    folder, _, start = os.path.commonprefix(list(map(str, urls))).rpartition("/")  # noqa: RUF071
    files: dict[str, list[FileEntry]] = {str(each): [] for each in urls}
    if len(urls) > 2 and folder.partition("://")[2] and not any("?" in each.text for each in urls):
        strangers_left = _KEYS_WORTH_A_REQUEST * (len(urls) + 10)
        for key, info in Url(folder, urls[0].options).walk(start):
            parts, strangers_left = key.split("/"), strangers_left - 1
            for depth in range(1, len(parts) + 1):
                if (own := files.get("/".join([folder, *parts[:depth]]))) is not None:
                    own.append(remote_entry("/".join(parts[depth:]), info))
                    strangers_left += 1
            if strangers_left < 0:  # so the places are a few among very many
                return [None] * len(places)
    return [files.get(str(place)) or None for place in places]


def remote_entry(key: str, info: Info) -> FileEntry:
    return FileEntry(key, info["size"] or 0, *version_of(info))
