"""An output on a file system is built beside its final name, then renamed into place."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from streampca.errors import InputError
from streampca.storage.disk import move_into_place, remove, writing
from streampca.storage.places import LocalPlace
from streampca.storage.targets.target import Target, folders_in
from streampca.storage.urls import ZARR_MARKERS


@dataclass(frozen=True)
class LocalTarget(Target):
    """A local target is a path with its links resolved. It prints as the user spelt it."""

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
        return LocalTarget(self.path.parent / name, spelling, folders=folders)

    def beside_folder(self, suffix: str) -> "LocalTarget | None":
        folder = Path(self.spelling).parent
        return None if folder.name in ("", "..") else LocalTarget.of(f"{folder}{suffix}")

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def holds_other_files(self) -> bool:
        if not self.path.is_dir():
            return self.path.exists() and not self.path.is_file()
        is_store = any((self.path / marker).exists() for marker in ZARR_MARKERS)
        return not is_store and any(self.path.iterdir())

    def check_writable(self) -> None:
        folder = self.path.parent
        while self.folders is not None and not folder.exists():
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

    def chunk_home(self, work: Path, *, fresh: bool) -> Path:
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
