"""Removal of the secrets that streampca 0.1 stored.

It kept a job's inputs as the config gave them, with any password or signature: in the owner's
marker, in the manifest and those of earlier runs, and in the errors of the history.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from streampca import wording
from streampca.credentials import redacted
from streampca.engine.observer import Observer
from streampca.io.writers.history import HISTORY
from streampca.nightly import manifest as manifests
from streampca.nightly.homes.home import Home
from streampca.nightly.homes.ownership import MARKER
from streampca.nightly.manifest import Manifest
from streampca.storage.urls import storable_location

_VERSION_THAT_STORED_THEM = "0.1.0"


def scrubbed_manifest(home: Home, observer: Observer) -> Manifest:
    """Return the manifest of a held `home`, after taking any secrets out of its state."""
    manifest = home.manifest()
    if manifest.run and manifest.streampca_version != _VERSION_THAT_STORED_THEM:
        return manifest
    changes: dict[str, Callable[[bytes], bytes]] = {HISTORY: _clean_history}
    changes[MARKER] = partial(_clean_inputs, "inputs")
    changes |= dict.fromkeys(
        [*manifest.earlier.values(), manifests.NAME], partial(_clean_inputs, "owner")
    )
    if not (cleaned := [path for path, change in changes.items() if home.rewrite(path, change)]):
        return manifest
    observer.warn(
        f"An earlier streampca stored the login or the query of an input's URL in {home}, where "
        f"others may have read it. It is now removed from {wording.some(cleaned, 3)}, but not from "
        "any backup or old version of those. Replace any password or signature that it held."
    )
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
