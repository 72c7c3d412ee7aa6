"""This module holds the small operations on the local disk that outputs share."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from streampca import wording
from streampca.errors import InputError, OutputBusyError, RunError

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524}  # the last is Linux's ENOTSUPP
_LEASE_SECONDS = 60.0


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
    """Yield a draft to write, which then takes the place of `path`, whole or not at all."""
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
    """Have `make` make `folder`, and hold its lock or refuse. `remedy` is one besides waiting."""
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
