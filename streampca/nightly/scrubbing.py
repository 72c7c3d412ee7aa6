"""Removal from a job's state of what it should not keep: secrets, and the labels of past rows.

streampca 0.1 kept a job's inputs as the config gave them, with any password or signature: in the
owner's marker, in the manifest and those of earlier runs, and in the errors of the history.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from streampca import wording
from streampca.credentials import redacted
from streampca.io.writers.history import HISTORY, MANIFEST
from streampca.nightly.manifest import COPY, Manifest
from streampca.nightly.ownership import MARKER
from streampca.storage.urls import storable_location

_VERSION_THAT_STORED_SECRETS = "0.1.0"
_ROWS_IN_OLD_ALERTS = " The worst are row "


def without_secrets(manifest: Manifest) -> dict[str, Callable[[bytes], bytes]]:
    """Return the files that may hold secrets, each with the function that cleans it."""
    if manifest.run and manifest.streampca_version != _VERSION_THAT_STORED_SECRETS:
        return {}
    copies = [*manifest.earlier.values(), COPY, MANIFEST]
    return {
        HISTORY: partial(_each_line, _without_secret),
        MARKER: partial(_clean_inputs, "inputs"),
        **dict.fromkeys(copies, partial(_clean_inputs, "owner")),
    }


def without_row_labels(lines: bytes) -> bytes:
    """Take the labels of rows out of lines of JSON, such as the history's."""
    return _each_line(_without_labels, lines)


def _clean_inputs(key: str, document: bytes) -> bytes:
    """Redact the list of locations under `key`. A clean or damaged document keeps its bytes."""
    with suppress(LookupError, TypeError, ValueError):
        stored = json.loads(document)
        if (clean := list(map(storable_location, stored[key]))) != stored[key]:
            return json.dumps(stored | {key: clean}, indent=1).encode()
    return document


def _each_line(change: Callable[[Any], Any], lines: bytes) -> bytes:
    def changed(line: bytes) -> bytes:
        with suppress(LookupError, TypeError, ValueError):
            if (new := change(record := json.loads(line))) != record:
                return json.dumps(new).encode()
        return line

    return b"\n".join(map(changed, lines.split(b"\n")))


def _without_secret(run: dict[str, Any]) -> dict[str, Any]:
    return run | {"error": redacted(run["error"])}


def _without_labels(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: {} if key == "labels" else _without_labels(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_without_labels, value))
    if isinstance(value, str):
        return wording.without_row_details(value).partition(_ROWS_IN_OLD_ALERTS)[0]
    return value
