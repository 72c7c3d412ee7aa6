"""`OutputStore`: the few things that a job needs of the folder or the bucket that holds it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.nightly.cache import SumCache
from streampca.nightly.manifest import Manifest
from streampca.storage.places import redacted_location

SCORES = "scores"


class OutputStore(ABC):
    """Files below one root, at which every `path` starts. A path may name a Zarr store."""

    work: Path  # on the local disk, for as long as it is `held`

    def __str__(self) -> str:
        return redacted_location(self.location())

    @abstractmethod
    def location(self, path: str = "") -> str:
        """Return a path as a user would give it."""

    @abstractmethod
    def path_to(self, config: Path) -> str:
        """Spell a config's path so that `config_at` finds it again."""

    @abstractmethod
    def config_at(self, path: str) -> Path: ...

    @abstractmethod
    def foreign(self) -> list[str]:
        """List what no job wrote and a run would replace, given that no job has marked the root."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Hold the store for a run. Raise `OutputBusyError` if it is known that another has it."""

    def prepare(self) -> None:  # noqa: B027
        """Refuse a store that could not take a commit, before any work goes into one."""

    @abstractmethod
    def read_tagged(self, path: str) -> tuple[bytes, str] | None:
        """Return a small file's bytes and a tag that changes with them, or None if it is absent."""

    def read(self, path: str) -> bytes | None:
        return found[0] if (found := self.read_tagged(path)) else None

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replace a small file whole."""

    @abstractmethod
    def write_if(self, path: str, data: bytes, tag: str | None) -> bool:
        """Write a small file if it has this tag, or for None is absent. Tell whether it did."""

    @abstractmethod
    def append(self, path: str, record: Mapping[str, Any]) -> None:
        """Add a line of JSON to a file."""

    @abstractmethod
    def copy(self, source: str, target: str, *, may_link: bool = True) -> None:
        """Give a file a second name, in place of whatever has that."""

    @abstractmethod
    def remove(self, paths: Iterable[str]) -> None: ...

    @abstractmethod
    def lacking(self, paths: Collection[str]) -> set[str]:
        """Return those of the paths at which there is nothing."""

    def altered(self, paths: Iterable[str]) -> set[str]:
        """Return those that are known to have been written to since they were published."""
        return set()

    @abstractmethod
    def staging(self, key: str) -> str:
        """Return the folder for a night's new files. `key` is a digest of what they will be."""

    @abstractmethod
    def private(self, path: str) -> str:
        """Return where this run may put a file that only later runs are to read."""

    def expose(self, moves: Mapping[str, str]) -> None:  # noqa: B027
        """Let those who may read the lasting places read the staged files too."""

    @abstractmethod
    def put_model(self, model: Model, path: str) -> None: ...

    @abstractmethod
    def get_model(self, path: str, *, with_moments: bool = False) -> Model: ...

    def put_right(self, copy: str, original: str) -> None:  # noqa: B027
        """Copy a file again if its copy differs, as far as that is cheap to tell."""

    @abstractmethod
    def sums(self, manifest: Manifest) -> SumCache:
        """Open the cache of the inputs' sums."""

    def put_sums(self, cache: SumCache, keys: Collection[str], old: Manifest) -> dict[str, str]:
        """Make the sums under `keys` last, and return any paths that a manifest must record."""
        return {}

    @abstractmethod
    def sweep(self, manifest: Manifest, *, everything: bool = False) -> None:
        """Delete what runs have left that the manifest does not name.

        Unless `everything` is to go, a store may spare what another run could be about to commit.
        """
