"""This module publishes outputs in an object store, which has no rename.

A single file is built in a local work folder and uploaded. A Zarr store's chunks go straight to the
object store, and it becomes a store when its root metadata is written, last. If it replaces
another, its chunks wait under a hidden prefix and are copied over once all are there.
"""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from streampca.errors import InputError, OutputBusyError, RunError
from streampca.storage.disk import remove, writing
from streampca.storage.overlap import MOST_IN_FLIGHT, overlapped
from streampca.storage.remote import UrlPlace
from streampca.storage.scratch import cache_folder
from streampca.storage.targets.target import Target, folders_in
from streampca.storage.urls import ZARR_MARKERS, Url, upload_bytes

_REPLACING = "replacing"  # marks a staged store whose chunks are under the hidden prefix
_UNPUBLISHED_KEY = re.compile(r"\w+/(c(\.\d+)+|zarr\.json)")


@dataclass(frozen=True)
class UrlTarget(Target):
    """This target is a name in an object store. Its work folder is in the user's cache."""

    url: Url

    works_in_place = False

    def __str__(self) -> str:
        return str(self.url)

    @property
    def address(self) -> str:
        return str(self.url)

    @property
    def location(self) -> str:
        return self.url.text

    @property
    def place(self) -> UrlPlace:
        return UrlPlace(self.url)

    @property
    def work_folder(self) -> Path:
        digest = hashlib.sha256(self.address.encode()).hexdigest()[:16]
        return cache_folder() / f"{digest}.streampca"

    def publishing_bytes(self, size: int = 0) -> int:
        return upload_bytes(0 if self.suffix == ".zarr" else size)

    def sibling(self, name: str) -> "UrlTarget":
        return UrlTarget(self.url.with_name(name), folders=folders_in(name))

    def beside_folder(self, suffix: str) -> "UrlTarget | None":
        folder = self.url.parent
        is_bucket = "/" not in str(folder).partition("://")[2]
        return None if is_bucket else UrlTarget(folder.with_name(folder.name + suffix))

    def exists(self) -> bool:
        markers = ZARR_MARKERS if self.suffix == ".zarr" else ()
        return self.url.is_file() or any((self.url / key).is_file() for key in markers)

    def holds_other_files(self) -> bool:
        if self.exists():
            return False
        return any(not _UNPUBLISHED_KEY.fullmatch(key) for key in _keys(self.url))

    def check_writable(self) -> None:
        if self.address.startswith("http") or not self.suffix:
            raise InputError(f"{self} cannot be written. Give a file's name in an object store.")
        self.url.info()  # a missing bucket and missing credentials show here

    def check_room(self, n_bytes: int) -> None:
        super().check_room(0 if self.suffix == ".zarr" else n_bytes)

    def check_still_free(self, work: Path, overwrite: bool) -> None:
        begun = work / "new" / f".{self.staged_name}.begun"
        if not begun.exists():  # or what is there may be a killed run's upload
            self.check_replaceable(overwrite)
            with writing(self):
                begun.touch()

    def prepare(self, work: Path) -> None:
        # An object store has no locks, but a run can at least see that another has come by.
        token = secrets.token_bytes()
        (work / "token").write_bytes(token)
        self._token(work).write_bytes(token)

    def landmark(self, work: Path) -> str:
        return self._token(work).text

    def chunk_home(self, work: Path, *, fresh: bool) -> Url:
        marker = self.staged(work) / _REPLACING
        if fresh:
            marker.parent.mkdir(exist_ok=True)
            if self.exists():
                marker.touch()
        home = self._hidden if marker.exists() else self.url
        if fresh:
            _empty(home, only=_UNPUBLISHED_KEY)
        return home

    def publish(self, work: Path) -> None:
        staged = self.staged(work)
        if not self._is_held(work):
            raise OutputBusyError(
                f"Another run, with another cache folder, has begun to write {self}. Let it end, "
                "and run this again."
            )
        if staged.is_file():
            self.url.upload(staged)
        else:
            replacing = (staged / _REPLACING).exists()
            home = self._hidden if replacing else self.url
            self._check_chunks(staged, home)
            if replacing:
                for part in (self.url, *(self.url / marker for marker in ZARR_MARKERS)):
                    if part.is_file():
                        part.unlink()
                _empty(self.url)
                _request_all(lambda key: (self.url / key).copy_from(home / key), _keys(home))
            for metadata in (*staged.glob("*/zarr.json"), staged / "zarr.json"):
                (self.url / metadata.relative_to(staged).as_posix()).upload(metadata)
            if replacing:
                _empty(home)
        with writing(self):
            remove(staged)

    def discard(self, work: Path) -> None:
        if not self._is_held(work):
            return
        for staged in work.glob("new/*/"):
            target = self.sibling(unquote(staged.name))
            if (staged / _REPLACING).exists():
                _empty(target._hidden)
            elif staged.is_dir() and not target.exists():
                _empty(target.url, only=_UNPUBLISHED_KEY)
        self._token(work).unlink()

    def _token(self, work: Path) -> Url:
        """Return the object beside the output in which the latest run has put its random token."""
        url = self.url
        for _ in range((self.folders or "").count("/")):
            url = url.parent
        return url.with_name(f".{work.name}")

    def _is_held(self, work: Path) -> bool:
        """Tell whether the token in the object store is still this run's."""
        with suppress(FileNotFoundError):
            return self._token(work).read_bytes() == (work / "token").read_bytes()
        return False

    def _check_chunks(self, staged: Path, home: Url) -> None:
        """Raise an error unless `home` holds as many chunks as each staged array should have."""
        for metadata in staged.glob("*/zarr.json"):
            array, folder = json.loads(metadata.read_text()), home / metadata.parent.name
            sides = zip(
                array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True
            )
            wanted = math.prod(-(-length // chunk) for length, chunk in sides)
            found = sum(key.startswith("c.") for key in _keys(folder))
            if found != wanted:
                raise RunError(
                    f"{folder} has {found:,} chunks where {wanted:,} were written, so it is not "
                    "published. Keep other programs from changing it, and run the same command "
                    "again."
                )

    @property
    def _hidden(self) -> Url:
        """Chunks wait under this prefix while the store that they replace is still there."""
        return self.url.with_name(f".{self.name}.streampca")


def _keys(folder: Url) -> Iterable[str]:
    """Yield the key of every file below a folder, or nothing if the folder is absent."""
    with suppress(FileNotFoundError):
        yield from (key for key, _ in folder.walk())


def _request_all(request: Callable[[str], None], keys: Iterable[str]) -> None:
    for _ in overlapped(request, keys, MOST_IN_FLIGHT):
        pass


def _empty(folder: Url, only: re.Pattern[str] | None = None) -> None:
    """Delete the files below a folder, or `only` those whose keys match."""
    keys = (key for key in _keys(folder) if only is None or only.fullmatch(key))
    _request_all(lambda key: (folder / key).unlink(), keys)
