"""Whose a job's output is. A marker names the config, and the manifest says what it has made."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self

from streampca import wording
from streampca.findings import Finding, finding
from streampca.nightly.config import FROM_A_DICT, Config
from streampca.nightly.manifest import Manifest
from streampca.nightly.store import OutputStore
from streampca.storage.urls import storable_location

MARKER = "state/owner.json"


class Owner(NamedTuple):
    """The config that has an output. The field names are a stored format."""

    config: str  # its path, as the store spells it
    inputs: list[str]

    @classmethod
    def of(cls, config: Config, store: OutputStore) -> Self:
        path = "" if config.path == FROM_A_DICT else store.path_to(config.path)
        return cls(config=path, inputs=config.storable_inputs)

    @classmethod
    def marked_in(cls, store: OutputStore) -> Self | None:
        with suppress(LookupError, TypeError, ValueError):
            stored = json.loads(store.read(MARKER) or b"")
            inputs = list(map(storable_location, stored["inputs"]))
            return cls(config=str(stored["config"]), inputs=inputs)
        return None

    def mark(self, store: OutputStore) -> None:
        store.write(MARKER, json.dumps(self._asdict()).encode())

    def is_other_than(self, own: "Owner", store: OutputStore) -> bool:
        """Tell whether it is another config. One that has vanished counts as renamed."""
        return self.config not in ("", own.config) and store.config_at(self.config).is_file()


def ownership_notes(
    owner: Owner | None,
    config: Config,
    store: OutputStore,
    manifest: Manifest,
    recipe: tuple[dict[str, Any], dict[str, Any]],
    found: Collection[str],
) -> list[Finding]:
    """Doubt a run that would replace another job's results.

    That is so if another config has the output and asks for something else, or if none of the
    job's inputs is among the paths `found`. `recipe` is this run's `reading` and `solving`.
    """
    own = Owner.of(config, store)
    inputs = owner.inputs if owner else manifest.owner or own.inputs
    if owner and manifest.run and owner.is_other_than(own, store):
        asked = own.inputs, *recipe, config.settings.keep_missing
        is_same = asked == (inputs, manifest.reading, manifest.solving, manifest.keeps_missing)
        how = "other inputs" if inputs != own.inputs else "other options"
        job = f"{store.config_at(owner.config)}, which has {how}"
    else:
        inputs = manifest.owner or inputs
        known = {*(entry.path for entry in manifest.inputs), *(manifest.outside or ())}
        is_same = inputs == own.inputs or not known or not known.isdisjoint(found)
        job = f"a job on {wording.some(inputs)}"
    return [] if is_same else [finding("other-job", output=store, job=job)]
