"""`Home`: the interface to the folder or bucket prefix that holds a job's results and state.

Opening a home removes the secrets that streampca 0.1 stored. That version kept a job's inputs as
the config gave them, with any password or signature: in the owner's marker, in the manifest and
those of earlier runs, and in the errors of the history.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from streampca import wording
from streampca.core.model.data import Model
from streampca.credentials import redacted
from streampca.engine.observer import Observer
from streampca.findings import finding
from streampca.io.writers.history import HISTORY
from streampca.nightly import manifest as manifests
from streampca.nightly.cache import SumCache
from streampca.nightly.manifest import Manifest
from streampca.storage.places import redacted_location
from streampca.storage.urls import storable_location

MARKER = "state/owner.json"  # of a folder: says which config owns it
_VERSION_THAT_STORED_SECRETS = "0.1.0"


class Home(ABC):
    """Store that takes a job from one manifest to the next. Every `path` starts at its root."""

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
        """Return the committed manifest, or raise `InputError` if the home is another job's."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Hold the home for a run. Raise `OutputBusyError` if another run gets in the way."""

    @abstractmethod
    def opened(self, observer: Observer) -> Manifest:
        """Return the manifest of a held home, after completing any killed run's commit."""

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """Return a small file's bytes, or None if it is absent."""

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
    def history(self) -> Iterator[dict[str, Any]]:
        """Yield the records of past runs, oldest first."""

    @abstractmethod
    def committed_model(self, manifest: Manifest) -> Model | None:
        """Load the manifest's model, or return None if it has none."""

    @abstractmethod
    def sums(self) -> SumCache:
        """Return the cache of the inputs' sums."""

    def has(self, path: str) -> bool:
        """Tell whether a file that the manifest names is still there, as far as that is cheap."""
        return True

    def was_altered(self, path: str) -> bool:
        """Tell whether a file is known to have been written to since it was published."""
        return False

    def prepare(self) -> None:  # noqa: B027
        """Refuse a home that could not take a commit, before any work goes into one."""

    @abstractmethod
    def staging(self, key: str) -> str:
        """Return the folder for a night's new files. `key` is a digest of what they will be."""

    @abstractmethod
    def lasting(self, built: str, wanted: str) -> str:
        """Return a staged file's final path: where it is `wanted`, or where it was `built`."""

    @abstractmethod
    def private(self, path: str) -> str:
        """Return where this run may put a file that only later runs are to read."""

    @abstractmethod
    def preserved(self, path: str, run: int) -> str:
        """Keep scores past the commit that replaces them, and return where they then lie."""

    @abstractmethod
    def put_model(self, model: Model, path: str) -> None: ...

    @abstractmethod
    def commit(self, manifest: Manifest, sums: Collection[str] | None) -> None:
        """Make a manifest current, with the sums under these keys, or with all that there are."""


def scrubbed_manifest(home: Home, observer: Observer) -> Manifest:
    """Return the manifest of a held `home`, after taking any secrets out of its state."""
    manifest = home.manifest()
    if manifest.run and manifest.streampca_version != _VERSION_THAT_STORED_SECRETS:
        return manifest
    changes: dict[str, Callable[[bytes], bytes]] = {HISTORY: _clean_history}
    changes[MARKER] = partial(_clean_inputs, "inputs")
    changes |= dict.fromkeys(
        [*manifest.earlier.values(), manifests.NAME], partial(_clean_inputs, "owner")
    )
    if not (cleaned := [path for path, change in changes.items() if home.rewrite(path, change)]):
        return manifest
    observer.note(finding("stored-secret", output=home, files=wording.some(cleaned, 3)))
    return home.manifest()


def _clean_inputs(key: str, document: bytes) -> bytes:
    """Redact the list of locations under `key`. A clean or damaged document keeps its bytes."""
    with suppress(LookupError, TypeError, ValueError):
        stored = json.loads(document)
        if (clean := list(map(storable_location, stored[key]))) != stored[key]:
            return json.dumps(stored | {key: clean}, indent=1).encode()
    return document


def _clean_history(history: bytes) -> bytes:
    def clean(line: bytes) -> bytes:
        with suppress(LookupError, TypeError, ValueError):
            run = json.loads(line)
            if (error := redacted(run["error"])) != run["error"]:
                return json.dumps(run | {"error": error}).encode()
        return line

    return b"\n".join(map(clean, history.split(b"\n")))
