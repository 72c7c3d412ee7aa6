"""This module defines what a run needs of the place that holds its results and its state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.nightly.cache import SumCache
from streampca.nightly.manifest import Manifest
from streampca.storage.urls import redacted_location


class Home(ABC):
    """A home takes a job from one manifest to the next. Every `path` starts at its top."""

    work: Path  # on the local disk, for as long as it is `held`
    knows_its_config = False  # by its path, and so refuses another's
    is_shared = False  # whether another config has it too

    def __str__(self) -> str:
        return redacted_location(self.location())

    @abstractmethod
    def location(self, path: str = "") -> str:
        """Return a path as a user would give it."""

    @abstractmethod
    def manifest(self) -> Manifest:
        """Return what is committed, and refuse a home that is not this job's."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Surround a run. If another gets in its way, this raises `OutputBusyError`."""

    @abstractmethod
    def opened(self, observer: Observer) -> Manifest:
        """Do as `manifest` for a run that holds it, and finish what a killed one committed."""

    @abstractmethod
    def read(self, path: str) -> bytes | None: ...

    @abstractmethod
    def write(self, path: str, data: bytes | None) -> None:
        """Replace a small file whole, or with None delete it."""

    @abstractmethod
    def rewrite(self, path: str, change: Callable[[bytes], bytes]) -> bool:
        """Pass a small file through `change`, if it exists. Tell whether that altered it."""

    @abstractmethod
    def log(self, record: Mapping[str, Any]) -> None:
        """Append a run's record to the history."""

    @abstractmethod
    def history(self) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def committed_model(self, manifest: Manifest) -> Model | None: ...

    @abstractmethod
    def sums(self) -> SumCache: ...

    def has(self, path: str) -> bool:
        """Tell whether a file that the manifest names is still there, as far as that is cheap."""
        return True

    def was_altered(self, path: str) -> bool:
        return False

    def prepare(self) -> None:  # noqa: B027
        """Refuse a home that could not take a commit, before any work goes into one."""

    @abstractmethod
    def staging(self, key: str) -> str:
        """Return the folder for a night's new files. `key` is a digest of what they will be."""

    @abstractmethod
    def lasting(self, built: str, wanted: str) -> str:
        """Return where a staged file is to stay: where it is `wanted`, or where it was `built`."""

    @abstractmethod
    def private(self, path: str) -> str:
        """Return where this run may put a file that only later runs are to read."""

    @abstractmethod
    def preserved(self, path: str, run: int) -> str:
        """Return where scores outlast the commit that replaces them."""

    @abstractmethod
    def put_model(self, model: Model, path: str) -> None: ...

    @abstractmethod
    def commit(self, manifest: Manifest, sums: Collection[str] | None) -> None:
        """Make a manifest current, with the sums under these keys, or with all that there are."""
