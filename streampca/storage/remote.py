"""This module lets a format read a URL as it reads any other place."""

import gc
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, ClassVar

import numpy as np

from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.storage.overlap import MOST_IN_FLIGHT
from streampca.storage.places import FileEntry, Place
from streampca.storage.urls import ZARR_MARKERS, Info, Url, version_of

_BLOCK_BYTES = 1 << 16  # HDF5 and zip files read their metadata a few bytes at a time
_LARGEST_REQUEST_BYTES = 1 << 23


@dataclass(frozen=True)
class UrlPlace(Place):
    """This place is a file or folder behind a URL. Every read of it is a request."""

    url: Url

    copies: ClassVar[int] = 3
    most_requests: ClassVar[int] = MOST_IN_FLIGHT

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, key: str) -> "UrlPlace":
        return UrlPlace(self.url / key) if key else self

    @property
    def address(self) -> str:
        return self.url.address

    @cached_property
    def _serves_parts(self) -> bool:
        is_asked_for_whole = self._info["size"] <= _BLOCK_BYTES
        return is_asked_for_whole or not self.url.text.startswith("http") or self.url.serves_parts()

    @cached_property
    def _info(self) -> Info:
        """The details are requested only once, since only `walk` must see changes."""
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
            yield _entry(key, info)

    def open(self) -> IO[bytes]:
        if not self.is_file():
            raise FileNotFoundError(str(self))
        if self._info["size"] is None:
            raise InputError(f"The server does not say how long {self} is. Download it first.")
        if not self._serves_parts:
            raise self._not_in_parts()
        return io.BufferedReader(RangeFile(self, self._info["size"]), _BLOCK_BYTES)

    def read(self, buffer: Array | None = None) -> Array:
        return np.frombuffer(self.url.read_bytes(), np.uint8)

    def read_range(self, offset: int, size: int, buffer: Array | None = None) -> Array:
        data = self.url.read_bytes(offset, offset + size)
        if len(data) > size:
            raise self._not_in_parts()
        if len(data) < size:
            raise EOFError(f"it ends before byte {offset + size:,}")
        return np.frombuffer(data, np.uint8)

    def _not_in_parts(self) -> InputError:
        return InputError(f"The server does not serve parts of {self}. Download it first.")


def walked_together(places: Sequence[Place]) -> list[list[FileEntry] | None]:
    """Return each place's files from one listing, or None where it has to be asked by itself."""
    urls = [each.url for each in places if isinstance(each, UrlPlace) and each.url.is_s3]
    folder, _, start = os.path.commonprefix(list(map(str, urls))).rpartition("/")  # noqa: RUF071
    files: dict[str, list[FileEntry]] = {str(each): [] for each in urls}
    if len(urls) > 2 and folder.partition("://")[2] and not any("?" in each.text for each in urls):
        for key, info in Url(folder, urls[0].options).walk(start):
            parts = key.split("/")
            for depth in range(1, len(parts) + 1):
                if (own := files.get("/".join([folder, *parts[:depth]]))) is not None:
                    own.append(_entry("/".join(parts[depth:]), info))
    return [files.get(str(place)) or None for place in places]


def _entry(key: str, info: Info) -> FileEntry:
    return FileEntry(key, info["size"] or 0, *version_of(info))


class RangeFile(io.RawIOBase):
    """This seekable file turns each read into a request for a range of bytes."""

    def __init__(self, place: Place, size: int) -> None:
        self._place, self._size, self._position = place, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position, _LARGEST_REQUEST_BYTES)
        if size <= 0:
            return 0
        # h5py calls this with its lock held. Were fsspec's thread to collect an h5py object
        # meanwhile, it would wait for that lock, and this for it.
        collecting = gc.isenabled()
        gc.disable()
        try:
            buffer[:size] = self._place.read_range(self._position, size).data
        finally:
            if collecting:
                gc.enable()
        self._position += size
        return size
