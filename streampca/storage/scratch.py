"""Work, scratch and cache folders. They hold copies of rows, so only their owner may enter."""

import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from streampca.errors import InputError

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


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
    """Space for inputs that must be converted before they can be read by rows.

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
        """Return a stand-in for where nothing should need converting, which refuses to."""

        def refuse(name: str, bytes_each: int, most_threads: int) -> int:
            raise InputError(f"{name} cannot be read by rows as it is. Give it as an input itself.")

        return cls(Path(), refuse)

    @cached_property
    def _made_root(self) -> Path:
        assert self.root.name, "the stand-in has no folder"
        return private_folder(self.root, shared=self.shared)

    def new_file(self) -> Path:
        """Name a file that only this process reads, so that workers need not see it."""
        return self._made_root / f"{next(self._files)}.rows"

    def new_folder(self) -> Path:
        self.folders.append(self._made_root / str(len(self.folders)))
        self.folders[-1].mkdir()
        return self.folders[-1]
