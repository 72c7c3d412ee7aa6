"""`manifest.json`, the record of all that a job has committed.

The paths of its models and scores start at the output folder. The names of the fields here are a
stored format.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from streampca.core.labels.periods import Period
from streampca.core.model.data import Origin
from streampca.core.reductions.sketch import Sketch
from streampca.errors import InputError
from streampca.nightly.partitions import partition_of
from streampca.stored import fingerprint
from streampca.version import __version__

FORMAT_VERSION = 3
COPY = "state/manifest.json"  # from which a lost one is restored


class _Record(BaseModel):
    """Immutable part of the manifest."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Entry(_Record):
    """Record of an input or, for a growing array, of the rows that one run found new."""

    name: str  # which its scores get
    path: str  # from the config's folder
    fingerprint: str  # of the file, or of a few of the rows
    span: tuple[int, int] | None = None
    # The rest is known once it has been opened.
    depends: dict[str, str] = {}  # other files that its values lie in, with their fingerprints
    rows_masked: int = 0
    origins: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    period: Period | None = None  # of its rows' times, if those tell them apart
    revision: int = 0  # the `READING_REVISION` for whose sake it was read again, if any
    sketch: str = ""  # of its rows, by which they are recognised in other files
    sources: tuple[str, ...] = ()  # the versions that its rows first came as, if it replaced any
    awaits: tuple[str, ...] = ()  # the paths that replaced it, and that a rollback keeps out
    arrived_ns: int = 0  # when its rows came, which repacking leaves as it is
    changes: int = 0  # the sum of its files' ctimes
    edition: int = 0  # that sum, if only it has shown an edit
    is_logged: bool = False  # whether a table's log lists it, so that it is never just archived
    is_archived: bool = False
    is_accepted: bool = False  # as healthy, so that it may calibrate the limits

    @property
    def label(self) -> str:
        """Name of the entry in messages and summaries."""
        return self.path + (", rows {}:{}".format(*self.span) if self.span else "")

    @property
    def version(self) -> str:
        """Digest that changes whenever the input does, or a file that it depends on."""
        own = self.name, self.path, self.fingerprint
        return _digest(own, *self.depends.items(), *filter(None, (self.revision, self.edition)))

    @property
    def lineage(self) -> set[str]:
        """The versions that its rows first came as."""
        return set(self.sources or [self.version])

    @property
    def partition(self) -> str:
        return self.label if self.span else partition_of(self.path, self.name)

    @property
    def rows(self) -> Sketch:
        return Sketch.parsed(self.sketch) if self.sketch else Sketch()

    def but(self, **changes: Any) -> "Entry":
        return self.model_copy(update=changes)

    def outside_the_model(self) -> "Entry":
        """Return it without what only a model needs."""
        return self.but(origins=(), notes=(), period=None) if self.origins else self


@lru_cache(1 << 16)
def _digest(*parts: object) -> str:
    return fingerprint(parts)


class ModelFile(_Record):
    """Id and path of a saved model."""

    id: str
    path: str


class ScoresFile(_Record):
    """Path of one input's scores, and all that they were made from."""

    path: str
    model_id: str
    input_version: str
    settings: str  # a digest of the options that they were written with
    where: tuple[str, ...] = ()  # the conditions that chose their rows
    input: str = ""  # its path
    entry: Entry | None = None  # of that input, once it is no longer among the model's


class Replaced(_Record):
    """Scores whose input has changed or gone, kept while a rollback may need them."""

    name: str
    file: ScoresFile
    run: int  # the last that had them


class Unsettled(_Record):
    """Work that is left to do after a commit."""

    moves: dict[str, str]  # from where a file was built to its lasting place
    retired: list[str]
    record: dict[str, Any]  # for the history, unless it is empty


class Manifest(_Record):
    """State of a job after a run. The default is that of a job that has not yet run."""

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
    columns: list[str] | None = None  # the names that were chosen from, which stay as they are
    is_stale: bool = False  # whether a rollback's model has rows that the inputs no longer have
    unsettled: Unsettled | None = None
    reading_revision: int = 0
    keeps_missing: bool = False  # whether inputs that are gone count as archived
    outside: list[str] | None = None  # the paths of the inputs before the window, if they are known
    left_out: dict[str, str] = {}  # the paths of empty or bad inputs, with their fingerprints then
    kept_out: list[Entry] = []  # by a rollback or `skip`, so that they are known when repacked
    owner: list[str] | None = None  # the config's `inputs`
    # A rollback needs these.
    earlier: dict[int, str] = {}  # the paths of earlier runs' manifests
    replaced: list[Replaced] = []
    spare_sums: dict[str, int] = {}  # the keys of inputs' sums, with the last run that used each
    sums: dict[str, str] = {}  # the paths of all the sums by their keys, in a bucket
    commits: list[str] = []  # the tokens of the latest runs

    @classmethod
    def parsed(cls, data: bytes, name: object) -> "Manifest":
        """Parse a manifest, or raise an `InputError` that calls it `name`."""
        try:
            stored = json.loads(data)
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                return cls.model_validate(stored)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} is damaged ({type(error).__name__}). Delete it, to have it restored from "
                "the job's own copy, or restore it from a backup."
            ) from error
        raise InputError(
            f"{name} has format {version}, and this streampca reads formats up to "
            f"{FORMAT_VERSION}. Upgrade streampca."
        )

    def as_bytes(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), check_circular=False).encode()

    def entries(self) -> list[Entry]:
        """Return the entries of the model's inputs, and of those that only have scores."""
        return [*self.inputs, *filter(None, (file.entry for file in self.scores.values()))]

    def but(self, **changes: Any) -> "Manifest":
        return self.model_copy(update=changes)

    def paths(self) -> list[str]:
        """Return the path of every file that the manifest names."""
        scores = [*self.scores.values(), *(each.file for each in self.replaced)]
        named = [*(file.path for file in self.models), *(file.path for file in scores)]
        return [*named, *self.earlier.values(), *self.sums.values()]


def with_entries(
    scores: Mapping[str, ScoresFile], known: Iterable[Entry], inputs: Iterable[Entry]
) -> dict[str, ScoresFile]:
    """Give each file of scores its entry among those `known`, unless that is one of `inputs`."""
    entries: dict[str, Entry | None] = {each.name: each.outside_the_model() for each in known}
    entries |= dict.fromkeys(each.name for each in inputs)
    wanted = ((name, file, entries.get(name, file.entry)) for name, file in scores.items())
    return {
        name: file if file.entry == entry else file.model_copy(update={"entry": entry})
        for name, file, entry in wanted
    }
