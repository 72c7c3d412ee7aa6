"""Writing to the local disk: atomic replacement, locks, private folders and cached sums.

Work, scratch and cache folders hold copies of rows, so only their owner may enter them.
"""

import errno
import glob
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from streampca import wording
from streampca.core.arrays import Array
from streampca.errors import InputError, OutputBusyError, RunError

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524}  # the last is Linux's ENOTSUPP
_LEASE_SECONDS = 60.0

_OTHERS = stat.S_IRWXG | stat.S_IRWXO

Arrays = Mapping[str, Array]


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Turn an `OSError` into an error that says which output failed, and what to do."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Writing {name} failed: {error.strerror or error}. Any previous output is intact. "
            "Remove the cause and run the same command again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield the path of a draft to write, which then replaces `path` atomically."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        if path.exists():  # which may be private, so the draft is until it gets that mode
            draft.unlink(missing_ok=True)
            draft.touch(0o600)
        yield draft
        sync(draft)
        take_access(draft, path)
        draft.replace(path)
        sync(path.parent)


def move_into_place(new: Path, path: Path, aside: Path) -> None:
    """Flush a new file or folder to the disk, and rename it to `path`.

    A rename cannot replace a folder, so where one is involved the old output goes to `aside` first.
    """
    sync(new, recursively=True)
    take_access(new, path)
    if os.path.lexists(path) and (path.is_dir() or new.is_dir()):
        aside.parent.mkdir(exist_ok=True)
        path.rename(aside)
    new.replace(path)
    sync(path.parent)


def take_access(new: Path, old: Path) -> None:
    """Give a file the group and the mode of the one that it replaces, which may be private."""
    if old.exists() and old.is_dir() == new.is_dir():
        with suppress(AttributeError, OSError):  # its user may not be in that group
            os.chown(new, -1, old.stat().st_gid)
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(old, new)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path, recursively: bool = False) -> None:
    """Flush a file, or a folder's listing, to the disk."""
    is_folder = path.is_dir()
    if is_folder and recursively:
        for child in path.iterdir():
            sync(child, recursively=True)
    if is_folder and os.name == "nt":
        return  # Windows cannot open a folder, and needs no such call
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_flushing(file: IO[bytes], offset: int = 0, size: int = 0) -> None:
    """Have the system start writing part of a file, or all of it, so that `sync` waits less."""
    file.flush()
    with suppress(AttributeError, OSError):  # only a hint, on which Linux starts the writing
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


@contextmanager
def flushing(path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that starts to `sync` a file in another thread, unless that is under way.

    It empties the disk's own cache too, as `start_flushing` cannot. Any failure is raised here,
    since the system would not report it again to the last `sync`.
    """
    latest: Future[None] | None = None

    def flush() -> None:
        nonlocal latest
        if latest and not latest.done():
            return
        if latest:
            latest.result()
        latest = thread.submit(sync, path)

    with ThreadPoolExecutor(1, "streampca-flush") as thread:
        yield flush
    if latest:
        latest.result()


def check_free(work: Path, n_bytes: int, name: object) -> None:
    """Refuse an output of `n_bytes` if the disk of its work folder has less than that free."""
    folder = next(above for above in work.parents if above.exists())
    resuming = (work / "keep").exists()  # then it holds some of the room already
    if not resuming and n_bytes > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{name} needs {wording.size(n_bytes)}, and the disk of {folder} has "
            f"{wording.size(free)} free. Make room, or choose another output."
        )


@contextmanager
def locked(
    folder: Path, make: Callable[[Path], object], output: object, remedy: str = ""
) -> Iterator[None]:
    """Create `folder` with `make` and hold its lock, or raise `OutputBusyError`.

    The error names `output`, and offers `remedy` as an alternative to waiting.
    """
    try:
        make(folder)
        lock = _acquired(folder)
    except Timeout:
        raise OutputBusyError(
            f"Another run is writing {output}. Wait for it to end{remedy}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror} for {folder}. Choose another output."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _acquired(folder: Path) -> BaseFileLock:
    """Take the system's lock or, on a file system with none, a lease that its holder renews.

    A lease can be taken over, from any machine, once it is seen to go unrenewed for a while.
    """
    lock: BaseFileLock = FileLock(folder / "lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = SoftFileLease(folder / "lock-lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=1.2 * _LEASE_SECONDS)
    return lock


def private_folder(path: Path, *, shared: bool = False) -> Path:
    """Make a folder of mode 0700, or close one that exists, and return it.

    What is made inside follows the umask, so an output that is built there needs no change of mode
    to be published.

    Parameters
    ----------
    path
        Any missing parents are made too, as ordinary folders.
    shared
        Give it the mode that the umask gives instead, and accept one that another user made.
    """
    try:
        path.mkdir(0o777 if shared else 0o700, parents=True)
    except FileExistsError:
        _take_over(path, shared)
    return path


def _take_over(path: Path, shared: bool) -> None:
    """Give an existing folder the mode of a new one. Unless `shared`, refuse another user's."""
    status = path.stat()
    is_ours = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
    # A mount may give all our files to another uid, so compare with a new folder's.
    fresh = _new_folders_status(path) if shared or not is_ours else status
    if not shared and (fresh is None or fresh.st_uid != status.st_uid):
        raise InputError(
            f"{path} belongs to another user, who could read the rows that are put there. Run as "
            "that user, or choose another output. To work on it together, give --shared-scratch."
        )
    mode = fresh.st_mode if shared and fresh else status.st_mode & ~_OTHERS  # with any setgid bit
    if mode != status.st_mode:
        with suppress(OSError):  # some file systems have no modes
            path.chmod(stat.S_IMODE(mode))


def _new_folders_status(parent: Path) -> os.stat_result | None:
    """Return the owner and mode that a folder gets in `parent`, or None if we may not make one."""
    probe = parent / f".{uuid.uuid4().hex}"
    try:
        probe.mkdir()
    except PermissionError:
        return None
    status = probe.stat()
    probe.rmdir()
    return status


@contextmanager
def temporary_folder(parent: Path | None = None, *, shared: bool = False) -> Iterator[Path]:
    """Yield a new `private_folder`, by default in the system's, and delete it afterwards."""
    with tempfile.TemporaryDirectory(".streampca", dir=parent, ignore_cleanup_errors=True) as name:
        yield private_folder(Path(name), shared=shared)


def unmade_temporary_folder() -> Path:
    """Name a temporary folder without making it, since few of the calls that may need one do."""
    return Path(tempfile.gettempdir(), f"{uuid.uuid4()}.streampca")


def cache_folder() -> Path:
    """Return the path of this user's cache, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "streampca"


@dataclass
class Scratch:
    """Scratch space for inputs that must be converted before they can be read by rows.

    `reserve` takes an input's name, the bytes that each thread needs to convert it, and the most
    threads that could help. It returns how many to use, and raises if even one is over the budget.
    """

    root: Path
    reserve: Callable[[str, int, int], int]
    shared: bool = False  # as for `private_folder`
    folders: list[Path] = field(default_factory=list)
    _files: Iterator[int] = field(default_factory=count)

    @classmethod
    def none(cls) -> "Scratch":
        """Return a placeholder that refuses every conversion, for where none is expected."""

        def refuse(name: str, bytes_each: int, most_threads: int) -> int:
            raise InputError(f"{name} cannot be read by rows as it is. Give it as an input itself.")

        return cls(Path(), refuse)

    @cached_property
    def _made_root(self) -> Path:
        assert self.root.name, "the stand-in has no folder"
        return private_folder(self.root, shared=self.shared)

    def new_file(self) -> Path:
        """Return a new path for a file that only this process reads. Workers need not see it."""
        return self._made_root / f"{next(self._files)}.rows"

    def new_folder(self) -> Path:
        """Create a folder that workers may read, and add it to `folders`."""
        self.folders.append(self._made_root / str(len(self.folders)))
        self.folders[-1].mkdir()
        return self.folders[-1]


@dataclass(frozen=True)
class ArrayFolder:
    """Folder of `.npz` files, one for each key, in which checkpoints and nightly jobs keep sums.

    Nothing in it is pickled.
    """

    folder: Path
    prefix: str = ""  # of each file's name

    def path(self, key: str) -> Path:
        return self.folder / f"{self.prefix}{key}.npz"

    def put(self, key: str, arrays: Mapping[str, Any], *, durably: bool) -> None:
        """Store arrays and scalars. Unless `durably`, a crash may leave them half written."""
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            with (
                replacing(self.path(key)) if durably else nullcontext(self.path(key)) as path,
                path.open("wb") as file,
            ):
                np.savez(file, allow_pickle=False, **arrays)

    def open(self, key: str) -> AbstractContextManager[Arrays]:
        """Open the arrays under `key`. Each is read when it is asked for."""
        arrays: AbstractContextManager[Arrays] = np.load(self.path(key), allow_pickle=False)
        return arrays

    def keys(self) -> set[str]:
        found = self._named(f"{self.prefix}*.npz")
        return {name.removeprefix(self.prefix).removesuffix(".npz") for name in found}

    def keep_only(self, keys: Iterable[str]) -> None:
        """Delete the arrays under every other key, and any drafts that a crash has left."""
        kept = {f"{self.prefix}{key}.npz" for key in keys}
        for name in self._named("*.npz*") - kept:
            (self.folder / name).unlink()

    def _named(self, pattern: str) -> set[str]:
        return set(glob.glob(pattern, root_dir=self.folder, include_hidden=True))  # noqa: PTH207
