"""Targets: the final names of outputs, under which each appears whole or not at all.

An output is built in a work folder, which `claim` locks against other runs. On a file system that
folder lies beside the final name, and the output is renamed into place.

An object store has no rename. A single file is built in a local work folder and uploaded. A Zarr
store's chunks go straight to the object store, and it becomes a store when its root metadata is
written, last. If it replaces another, its chunks wait under a hidden prefix and are copied over
once all are there.
"""

import hashlib
import json
import math
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import ClassVar
from urllib.parse import unquote

from streampca.errors import InputError, OutputBusyError, RunError, StreamPCAError
from streampca.storage.disk import (
    cache_folder,
    check_free,
    locked,
    move_into_place,
    private_folder,
    remove,
    writing,
)
from streampca.storage.fetching import MOST_IN_FLIGHT, overlapped
from streampca.storage.places import ZARR_MARKERS, LocalPlace, Place, folders_in, is_url
from streampca.storage.urls import Url, UrlPlace, upload_bytes

_REPLACING = "replacing"  # marks a staged store whose chunks are under the hidden prefix
_UNPUBLISHED_KEY = re.compile(r"\w+/(c(\.\d+)+|zarr\.json)")


@dataclass(frozen=True)
class Target(ABC):
    """Final name of an output. `str()` names it in messages."""

    # An output that mirrors a part of a dataset lies in these folders, below that of the job's own.
    folders: str | None = field(default=None, kw_only=True)
    makes_folder: bool = field(default=False, kw_only=True)  # as one of many outputs does

    # Whether the work folder lies beside the output, where a cluster's workers see it.
    works_in_place: ClassVar[bool]

    @property
    @abstractmethod
    def address(self) -> str:
        """Canonical name, which is the same for all the ways to spell this target."""

    @property
    @abstractmethod
    def location(self) -> str:
        """Name that opens the output as an input. It may hold credentials."""

    @property
    @abstractmethod
    def place(self) -> Place:
        """The published output, for reading."""

    @property
    @abstractmethod
    def work_folder(self) -> Path:
        """Local folder in which the output is built."""

    @abstractmethod
    def sibling(self, name: str) -> "Target":
        """Return the target at the path `name`, relative to this target's folder."""

    @abstractmethod
    def beside_folder(self, suffix: str) -> "Target | None":
        """Return the target named as this one's folder plus `suffix`, or None at the top."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def holds_other_files(self) -> bool:
        """Tell whether what is there is neither a file, a Zarr store nor an empty folder."""

    @abstractmethod
    def check_writable(self) -> None:
        """Refuse a target that cannot be written, as far as can be told without writing."""

    @abstractmethod
    def prepare(self, work: Path) -> None:
        """Repair what a killed run left, and check access. Called on claiming `work`."""

    @abstractmethod
    def landmark(self, work: Path) -> str:
        """Return the name of a small file that a worker must see if it is to write this output."""

    @abstractmethod
    def chunk_store(self, work: Path, *, fresh: bool) -> Path | Url:
        """Return the Zarr store that takes this output's chunks. A `fresh` one is emptied first."""

    @abstractmethod
    def publish(self, work: Path) -> None:
        """Put the staged output in place. After an interruption, a second call finishes that."""

    @abstractmethod
    def discard(self, work: Path) -> None:
        """Remove what was written outside the work folder and never published.

        Called just before the work folder is deleted.
        """

    @property
    def name(self) -> str:
        return PurePath(str(self)).name

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix.lower()

    def publishing_bytes(self, size: int = 0) -> int:
        """Return the memory that publishing an output of this size takes."""
        return 0

    def staged(self, work: Path) -> Path:
        """Return the path in the work folder where the output is built."""
        return work / "new" / self.staged_name

    @property
    def staged_name(self) -> str:
        """File name that is unique among the job's outputs: the folders and name, URL-quoted."""
        return f"{self.folders or ''}{self.name}".replace("%", "%25").replace("/", "%2F")

    def is_staged(self, work: Path) -> bool:
        return self.staged(work).exists()

    def check_replaceable(self, overwrite: bool) -> None:
        """Refuse to replace other files at all, or an earlier output without `overwrite`."""
        if self.holds_other_files():
            raise InputError(
                f"{self} exists and is neither a file nor a Zarr store, so it will not be "
                "replaced. Choose another output."
            )
        if not overwrite and self.exists():
            raise InputError(
                f"{self} already exists. Pass --overwrite to replace it, or choose another name."
            )

    def check_still_free(self, work: Path, overwrite: bool) -> None:
        """Refuse, just before publishing, to replace what has taken the name since the start."""
        self.check_replaceable(overwrite)

    def check_room(self, n_bytes: int) -> None:
        """Raise `InputError` unless the work folder's disk has room for `n_bytes`."""
        check_free(self.work_folder, n_bytes, self)


def check_apart(targets: Sequence[Target], inputs: Collection[str]) -> None:
    """Refuse an output that is, holds or lies inside an input or another output."""
    taken = {address: f"the input {address}, and inputs are only read" for address in inputs}
    holding = {above: taken[address] for address in inputs for above in _ancestors(address)}
    for target in targets:
        address = target.address
        clashes = [holding.get(address), *map(taken.get, (address, *_ancestors(address)))]
        if clash := next(filter(None, clashes), None):
            raise InputError(f"Writing {target} would change {clash}. Choose another output.")
        taken[address] = f"the output {target}"


def _ancestors(address: str) -> list[str]:
    return [address[:index] for index, character in enumerate(address) if character == "/"]


@dataclass(frozen=True)
class LocalTarget(Target):
    """Local path with its links resolved, which prints as the user spelt it."""

    path: Path
    spelling: str

    works_in_place = True

    @classmethod
    def of(cls, name: str) -> "LocalTarget":
        # With links resolved, an output is replaced and a link to it is kept. Unlike pathlib's,
        # these two do not raise on an unknown user or a loop of links.
        return cls(Path(os.path.realpath(os.path.expanduser(name))), name)  # noqa: PTH111

    def __str__(self) -> str:
        return self.spelling

    @property
    def address(self) -> str:
        return Path(os.path.realpath(self.path)).as_posix()

    @property
    def location(self) -> str:
        return str(self.path)

    @property
    def place(self) -> LocalPlace:
        return LocalPlace.of(self.path)

    @property
    def work_folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.streampca")

    def sibling(self, name: str) -> "LocalTarget":
        spelling, folders = str(Path(self.spelling).parent / name), folders_in(name) or self.folders
        return replace(self, path=self.path.parent / name, spelling=spelling, folders=folders)

    def beside_folder(self, suffix: str) -> "LocalTarget | None":
        folder = Path(self.spelling).parent
        if folder.name in ("", ".."):
            return None
        return replace(LocalTarget.of(f"{folder}{suffix}"), makes_folder=self.makes_folder)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def holds_other_files(self) -> bool:
        if not self.path.is_dir():
            return self.path.exists() and not self.path.is_file()
        is_store = any((self.path / marker).exists() for marker in ZARR_MARKERS)
        return not is_store and any(self.path.iterdir())

    def check_writable(self) -> None:
        folder = self.path.parent
        while self.makes_folder and not folder.exists():
            folder = folder.parent
        if not folder.is_dir() or not self.path.name:
            raise InputError(
                f"{self} cannot be written: there is no folder {Path(self.spelling).parent}. "
                "Create it, or choose another output."
            )
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(
                f"{self} cannot be written: its folder is read-only. Choose another output."
            )

    def prepare(self, work: Path) -> None:
        """Delete each old output that was moved aside, or put it back if nothing replaced it."""
        for old in work.glob("old/*"):
            if (place := work.parent / unquote(old.name)).exists():
                remove(old)
            else:
                old.rename(place)

    def landmark(self, work: Path) -> str:
        with writing(self):
            (work / "landmark").touch()
        return str(work / "landmark")

    def chunk_store(self, work: Path, *, fresh: bool) -> Path:
        return self.staged(work)

    def publish(self, work: Path) -> None:
        with writing(self):
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                move_into_place(
                    self.staged(work),
                    self.path,
                    work / "old" / replace(self, spelling=str(self.path)).staged_name,
                )
            finally:
                self.prepare(work)  # which deletes the old output, or else puts it back

    def discard(self, work: Path) -> None:
        self.prepare(work)


@dataclass(frozen=True)
class UrlTarget(Target):
    """Name in an object store, whose work folder is in the user's cache."""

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

    def chunk_store(self, work: Path, *, fresh: bool) -> Url:
        marker = self.staged(work) / _REPLACING
        if fresh:
            marker.parent.mkdir(exist_ok=True)
            if self.exists():
                marker.touch()
        store = self._hidden if marker.exists() else self.url
        if fresh:
            _delete_below(store, only=_UNPUBLISHED_KEY)
        return store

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
            store = self._hidden if replacing else self.url
            self._check_chunks(staged, store)
            if replacing:
                for part in (self.url, *(self.url / marker for marker in ZARR_MARKERS)):
                    if part.is_file():
                        part.unlink()
                _delete_below(self.url)
                _request_all(lambda key: (self.url / key).copy_from(store / key), _keys(store))
            for metadata in (*staged.glob("*/zarr.json"), staged / "zarr.json"):
                (self.url / metadata.relative_to(staged).as_posix()).upload(metadata)
            if replacing:
                _delete_below(store)
        with writing(self):
            remove(staged)

    def discard(self, work: Path) -> None:
        if not self._is_held(work):
            return
        for staged in work.glob("new/*/"):
            target = self.sibling(unquote(staged.name))
            if (staged / _REPLACING).exists():
                _delete_below(target._hidden)
            elif staged.is_dir() and not target.exists():
                _delete_below(target.url, only=_UNPUBLISHED_KEY)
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

    def _check_chunks(self, staged: Path, store: Url) -> None:
        """Raise an error unless `store` holds as many chunks as each staged array should have."""
        for metadata in staged.glob("*/zarr.json"):
            array, folder = json.loads(metadata.read_text()), store / metadata.parent.name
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
        """Prefix under which chunks wait while the store that they replace is still there."""
        return self.url.with_name(f".{self.name}.streampca")


def _keys(folder: Url) -> Iterable[str]:
    """Yield the key of every file below a folder, or nothing if the folder is absent."""
    with suppress(FileNotFoundError):
        yield from (key for key, _ in folder.walk())


def _request_all(request: Callable[[str], None], keys: Iterable[str]) -> None:
    for _ in overlapped(request, keys, MOST_IN_FLIGHT):
        pass


def _delete_below(folder: Url, only: re.Pattern[str] | None = None) -> None:
    """Delete the files below a folder, or `only` those whose keys match."""
    keys = (key for key in _keys(folder) if only is None or only.fullmatch(key))
    _request_all(lambda key: (folder / key).unlink(), keys)


def target_named(name: str | os.PathLike[str]) -> Target:
    """Return the target for a path or a URL."""
    text = os.fspath(name)
    return UrlTarget(Url(text)) if is_url(text) else LocalTarget.of(text.removeprefix("file://"))


@contextmanager
def claim(target: Target, label: str = "", *, shared: bool = False) -> Iterator[Path]:
    """Lock and yield the work folder of `target`, and remove it afterwards.

    After a failure the folder stays if `keep` marked it. The lock does not outlast its process.
    Runs with different labels do not exclude each other. Unless the folder is `shared`, only this
    user can enter it.
    """
    work = target.work_folder.with_suffix(f"{label}.streampca")
    remedy = (
        "divide the inputs with --shard" if "{stem}" in target.name else "choose another output"
    )

    def make(folder: Path) -> None:
        if not target.works_in_place:
            private_folder(cache_folder(), shared=shared)
        private_folder(folder, shared=shared)

    try:
        with locked(work, make, target, f", or {remedy}"):
            try:
                with writing(target):
                    target.prepare(work)
                    (work / "new").mkdir(exist_ok=True)
                yield work
            except BaseException:
                if not (work / "keep").exists():
                    _clear_work_folder(work, target)
                raise
            _clear_work_folder(work, target)
    finally:
        with suppress(OSError):  # it is kept, or another run has moved in
            work.rmdir()


@contextmanager
def published(target: Target, overwrite: bool) -> Iterator[Path]:
    """Claim a target that is free, yield its work folder, and publish what is staged there."""
    with claim(target) as work:
        target.check_replaceable(overwrite)
        yield work
        target.check_still_free(work, overwrite)
        target.publish(work)


def _clear_work_folder(work: Path, target: Target) -> None:
    """Delete all that is in the work folder, and whatever the target has not published."""
    with suppress(OSError, StreamPCAError):  # what is left goes with the next run
        keep(work, wanted=False)
        target.discard(work)
        # The lock file goes last. filelock notices one unlinked under a waiting run.
        for child in sorted(work.iterdir(), key=lambda child: child.name.startswith("lock")):
            remove(child)


def keep(work: Path, wanted: bool = True) -> None:
    """Mark the work folder to be kept should this run fail, or remove that mark."""
    if wanted:
        (work / "keep").touch()
    else:
        remove(work / "keep")
