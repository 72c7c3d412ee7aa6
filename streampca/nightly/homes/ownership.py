"""A job's folder holds a marker that says whose it is, so that no other run can spoil it."""

import json
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, Self

from streampca.errors import InputError
from streampca.io.writers.history import CURRENT_MODEL, HISTORY
from streampca.nightly import manifest as manifests
from streampca.nightly.config import Config
from streampca.nightly.manifest import Manifest
from streampca.storage.disk import replacing
from streampca.storage.urls import storable_location

MARKER = "state/owner.json"
_PUBLISHED = (CURRENT_MODEL, manifests.NAME, HISTORY, "models", "scores")
_STATE = ("lock*", "sums*", "work", "owed.json", "new-*", "runs", "replaced", ".*.draft")


class Owner(NamedTuple):
    """This is the config that last had a folder to itself. Its field names are a stored format."""

    config: str  # its path from the folder, so that both can be moved together
    inputs: list[str]

    @classmethod
    def of(cls, config: Config) -> Self:
        path = os.path.relpath(config.path.resolve(), Path(config.output).resolve())
        return cls(config=path, inputs=config.storable_inputs)

    @classmethod
    def marked_in(cls, folder: Path) -> Self | None:
        with suppress(OSError, LookupError, TypeError, ValueError):
            stored = json.loads((folder / MARKER).read_bytes())
            return cls(config=str(stored["config"]), inputs=list(stored["inputs"]))
        return None


def check_ours(config: Config, manifest: Manifest) -> None:
    """Refuse a folder that holds files which no job wrote, or that is another job's."""
    folder, owner = Path(config.output), other_owner(config)
    if owner and list(map(storable_location, owner.inputs)) != config.storable_inputs:
        raise InputError(
            f"{folder} is the output of {_config_of(owner, folder)}, which has other inputs, and "
            f"this run would drop its results. Choose another output, or delete {folder / MARKER} "
            "to hand the folder over."
        )
    if Owner.marked_in(folder) or manifest.run:
        return
    state = [each.name for each in (folder / MARKER).parent.glob("*")]
    foreign = [f"state/{name}" for name in state if not any(fnmatch(name, own) for own in _STATE)]
    # Only a job makes all of these, even one that has no marker and has lost its manifest.
    if foreign or not {"sums", "work"} <= set(state) or not (folder / HISTORY).exists():
        foreign += [name for name in _PUBLISHED if (folder / name).exists()]
        foreign += [f"state/{name}" for name in state if name != "lock" and "sums" not in state]
    if foreign:
        raise InputError(
            f"{folder} holds {foreign[0]}, which no job wrote and a run would replace. Choose "
            "another output."
        )


def mark(config: Config) -> list[str]:
    """Mark the folder as this config's, or else return a warning that it shares it."""
    folder = Path(config.output)
    if other := other_owner(config):
        return [
            f"{folder} is also the output of {_config_of(other, folder)}, and each run replaces "
            "the other's results."
        ]
    if Owner.marked_in(folder) != (owner := Owner.of(config)):
        with replacing(folder / MARKER) as draft:
            draft.write_text(json.dumps(owner._asdict()), encoding="utf-8")
    return []


def other_owner(config: Config) -> Owner | None:
    """Return the folder's owner if that is another config. One that is gone was renamed."""
    owner = Owner.marked_in(Path(config.output))
    is_other = owner and owner.config != Owner.of(config).config
    return (
        owner if owner and is_other and _config_of(owner, Path(config.output)).is_file() else None
    )


def _config_of(owner: Owner, folder: Path) -> Path:
    return (folder.resolve() / owner.config).resolve()
