"""Outputs that are whole or absent: build beside the target, then rename into place."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from streampca import wording
from streampca.errors import InputError, OutputBusyError, RunError

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


@contextmanager
def writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Writing {name} failed: {error.strerror or error}. Any previous output is intact. "
            "Remove the cause and run the same command again."
        ) from error


@dataclass(frozen=True)
class Target:
    """An output's final name."""

    path: Path  # with links resolved, so that an output is replaced and a link to it is kept
    spelling: str

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> "Target":
        return cls(Path(name).expanduser().resolve(), os.fspath(name))

    def __str__(self) -> str:
        return self.spelling

    @property
    def address(self) -> str:
        return self.path.as_posix()

    @property
    def name(self) -> str:
        return Path(self.spelling).name

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def work_folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.streampca")

    def sibling(self, name: str) -> "Target":
        return Target(self.path.with_name(name), str(Path(self.spelling).with_name(name)))

    def exists(self) -> bool:
        return self.path.exists()

    def check_writable(self) -> None:
        folder = self.path.parent
        if not folder.is_dir() or not self.path.name:
            raise InputError(
                f"{self} cannot be written: there is no folder {Path(self.spelling).parent}. "
                "Create it, or choose another output."
            )
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(
                f"{self} cannot be written: its folder is read-only. Choose another output."
            )

    def check_room(self, n_bytes: int) -> None:
        resuming = (self.work_folder / "keep").exists()  # then it holds some of the room already
        if not resuming and n_bytes > (free := shutil.disk_usage(self.path.parent).free):
            raise InputError(
                f"{self} needs {wording.size(n_bytes)}, and its disk has {wording.size(free)} "
                "free. Make room, or choose another output."
            )

    @staticmethod
    def check_apart(targets: Sequence["Target"], inputs: Collection[str]) -> None:
        """Refuse an output that is, holds or lies inside an input or another output."""
        taken = {address: f"the input {address}, and inputs are only read" for address in inputs}
        holding = {above: taken[address] for address in inputs for above in _above(address)}
        for target in targets:
            clashes = [holding.get(target.address)]
            clashes += map(taken.get, (target.address, *_above(target.address)))
            if clash := next(filter(None, clashes), None):
                raise InputError(f"Writing {target} would change {clash}. Choose another output.")
            taken[target.address] = f"the output {target}"

    def check_replaceable(self, overwrite: bool) -> None:
        if not self.exists():
            return
        is_store = any((self.path / marker).exists() for marker in _ZARR_MARKERS)
        if not (self.path.is_file() or is_store or _is_empty_folder(self.path)):
            raise InputError(
                f"{self} exists and is neither a file nor a Zarr store, so it will not be "
                "replaced. Choose another output."
            )
        if not overwrite:
            raise InputError(
                f"{self} already exists. Pass --overwrite to replace it, or choose another name."
            )

    def staged(self, work: Path) -> Path:
        """Where to build this output."""
        return work / "new" / self.path.name

    def is_staged(self, work: Path) -> bool:
        return self.staged(work).exists()

    def publish(self, work: Path) -> None:
        staged, old = self.staged(work), work / "old" / self.path.name
        with writing(self):
            sync(staged, recursively=True)
            # A rename cannot replace a folder. `claim` undoes the first of these two if a run
            # is killed between them.
            if self.exists() and (self.path.is_dir() or staged.is_dir()):
                old.parent.mkdir(exist_ok=True)
                self.path.rename(old)
            staged.replace(self.path)
            sync(self.path.parent)
            remove(old)


@contextmanager
def claim(target: Target, label: str = "") -> Iterator[Path]:
    """Hold the work folder of `target` against other runs, and remove it afterwards.

    The folder stays after a failure if it holds a file named `keep`. The lock is the operating
    system's, so it dies with its process.
    """
    work = target.work_folder.with_suffix(f"{label}.streampca")
    lock = FileLock(work / "lock")
    try:
        work.mkdir(exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise OutputBusyError(
            f"Another run is writing {target}. Wait for it to end, or choose another output."
        ) from None
    except OSError as error:
        raise InputError(
            f"{target} cannot be written: {error.strerror}. Choose another output."
        ) from error

    finished = False
    try:
        with writing(target):
            _restore_old(work)
            (work / "new").mkdir(exist_ok=True)
        yield work
        finished = True
    finally:
        with suppress(OSError):
            _restore_old(work)
            if finished or not (work / "keep").exists():
                _empty(work)
        lock.release()
        with suppress(OSError):  # another run may have moved in already
            work.rmdir()


def keep(work: Path, wanted: bool = True) -> None:
    """Say whether the work folder is worth keeping should this run fail."""
    if wanted:
        (work / "keep").touch()
    else:
        remove(work / "keep")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path, recursively: bool = False) -> None:
    """Have a file or a folder's listing reach the disk."""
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


def _restore_old(work: Path) -> None:
    for old in work.glob("old/*"):
        if (work.parent / old.name).exists():
            remove(old)
        else:
            old.rename(work.parent / old.name)


def _empty(work: Path) -> None:
    keep(work, wanted=False)  # first, so that what a kill leaves now goes with the next run
    # The lock file goes last. filelock notices one that is unlinked under a waiting run.
    for child in sorted(work.iterdir(), key=lambda child: child.name == "lock"):
        remove(child)


def _above(address: str) -> list[str]:
    return [address[:index] for index, character in enumerate(address) if character == "/"]


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
