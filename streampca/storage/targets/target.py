"""An output is built in a work folder, and appears under its final name whole or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import ClassVar

from streampca.errors import InputError
from streampca.storage.disk import check_free
from streampca.storage.places import Place
from streampca.storage.urls import Url


@dataclass(frozen=True)
class Target(ABC):
    """A target is the final name of an output. `str()` names it in messages."""

    # An output that mirrors a part of a dataset lies in these folders, below that of the job's own
    # target. They and that one are made as they are needed.
    folders: str | None = field(default=None, kw_only=True)

    # This tells whether the work folder lies beside the output, where a cluster's workers see it.
    works_in_place: ClassVar[bool]

    @property
    @abstractmethod
    def address(self) -> str:
        """The address is one spelling for all the ways to name this target."""

    @property
    @abstractmethod
    def location(self) -> str:
        """The location is a name that opens the output as an input. It may hold credentials."""

    @property
    @abstractmethod
    def place(self) -> Place:
        """The published output, for reading."""

    @property
    @abstractmethod
    def work_folder(self) -> Path: ...

    @abstractmethod
    def sibling(self, name: str) -> "Target":
        """Return the target at a path from this one's folder."""

    @abstractmethod
    def beside_folder(self, suffix: str) -> "Target | None":
        """Return the target that is named after this one's folder, if that lies in another."""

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
        """Repair what a killed run left, and make sure of access, on claiming the work folder."""

    @abstractmethod
    def landmark(self, work: Path) -> str:
        """Return the name of a small file that a worker must see if it is to write this output."""

    @abstractmethod
    def chunk_home(self, work: Path, *, fresh: bool) -> Path | Url:
        """Return the Zarr store that takes this output's chunks. A `fresh` one is emptied first."""

    @abstractmethod
    def publish(self, work: Path) -> None:
        """Put what is staged in place. After an interruption, calling it again finishes that."""

    @abstractmethod
    def discard(self, work: Path) -> None:
        """Remove what was written outside the work folder and never published.

        This is called just before the work folder is deleted.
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
        """This tells it from the job's other outputs, with its folders as `unquote` reads them."""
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
        check_free(self.work_folder, n_bytes, self)


def folders_in(path: str) -> str | None:
    return "".join(path.rpartition("/")[:2]) or None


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
