"""The file `manifest.json` records all that a job has committed.

The paths of its models and scores start at the output folder. The names of the fields here are a
stored format.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from streampca.core.model.data import Origin
from streampca.errors import InputError
from streampca.storage.disk import replacing
from streampca.stored import fingerprint
from streampca.version import __version__

FORMAT_VERSION = 1
NAME = "manifest.json"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Entry(_Record):
    """An entry describes an input or, of a growing array, the rows that one run found new."""

    name: str  # which its scores get
    path: str  # from the config's folder
    fingerprint: str  # of the file, or of a few of the rows
    span: tuple[int, int] | None = None
    # The rest is known once it has been opened.
    depends: dict[str, str] = {}  # other files that its values lie in, with their fingerprints
    rows_masked: int = 0
    origins: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    revision: int = 0  # the `READING_REVISION` for whose sake it was read again, if any

    @property
    def label(self) -> str:
        """This is the entry's name in messages and summaries."""
        return self.path + (", rows {}:{}".format(*self.span) if self.span else "")

    @property
    def version(self) -> str:
        """This digest changes whenever the input does, or a file that it depends on."""
        parts = [(self.name, self.path, self.fingerprint), *self.depends.items()]
        return fingerprint([*parts, self.revision] if self.revision else parts)


class ModelFile(_Record):
    """This names a saved model."""

    id: str
    path: str


class ScoresFile(_Record):
    """This names one input's scores, and all that they were made from."""

    path: str
    model_id: str
    input_version: str
    settings: str  # a digest of the options that they were written with
    where: tuple[str, ...] = ()  # the conditions that chose their rows


class Unsettled(_Record):
    """This lists what is left to do after a commit."""

    moves: dict[str, str]  # from where a file was built to its lasting place
    retired: list[str]
    record: dict[str, Any]  # for the history


class Manifest(_Record):
    """A manifest is a job's state after a run. The default one is that of a job yet to run."""

    format_version: int = FORMAT_VERSION
    streampca_version: str = __version__
    run: int = 0  # counts commits
    model: ModelFile | None = None
    models: list[ModelFile] = []  # oldest first
    scores: dict[str, ScoresFile] = {}
    inputs: list[Entry] = []
    array_fingerprint: str | None = None  # of the file that a growing array lies in
    reading: dict[str, Any] = {}  # the options that decide the moments
    solving: dict[str, Any] = {}  # those that decide the model from them
    unsettled: Unsettled | None = None
    reading_revision: int = 0
    keeps_missing: bool = False  # whether inputs that are gone count as archived

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                return cls.model_validate(stored)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({type(error).__name__}). Restore it from a backup, or delete "
                "it to start from the inputs that are there."
            ) from error
        raise InputError(
            f"{path} has format {version}, and this streampca reads formats up to "
            f"{FORMAT_VERSION}. Upgrade streampca."
        )

    def commit(self, folder: Path) -> None:
        with replacing(folder / NAME) as draft:
            draft.write_text(json.dumps(self.model_dump(mode="json"), indent=1), encoding="utf-8")
