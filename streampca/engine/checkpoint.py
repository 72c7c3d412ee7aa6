"""What a job has finished, kept in its work folder so that the job can resume."""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from streampca.io.writers.writer import RowCounts, Written
from streampca.storage.disk import ArrayFolder, Arrays, remove, replacing, sync, writing
from streampca.storage.targets import keep

DAMAGED = "damaged.checkpoint"
_FOLDER, _MANIFEST = "checkpoint", "state.json"


class Span(NamedTuple):
    """A run of consecutive segments whose results have been merged."""

    pass_key: str  # of the pass that they belong to
    first_row: int
    rows: int
    segments: int

    @property
    def key(self) -> str:
        return f"{self.pass_key}-{self.first_row}-{self.rows}"


@dataclass(frozen=True)
class State:
    """How far a job has come.

    `results` gives, for each finished result's name, its key among the arrays spilled to disk.
    """

    results: Mapping[str, str] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()  # the summing pass under way: all its rows done, from the first on
    model_id: str | None = None  # the model is solved, and staged or published
    output: int = 0  # the mapping pass: the index of the output under way,
    written: Written | None = None  # and how much of it

    @property
    def keys(self) -> set[str]:
        """Keys of all the spilled arrays that resuming needs."""
        return {*self.results.values(), *(span.key for span in self.spans)}

    def has_written(self, output: int, rows: int) -> bool:
        """Tell whether all `rows` of an output are written, whether or not it is published yet."""
        return (output, rows) <= (self.output, self.written.stop if self.written else -1)


class Checkpoint:
    """A job's saved `State`, and the arrays that the job spills to disk.

    Arrays are spilled for the state's sake, or for lack of memory. `job` identifies the inputs and
    the options. Where it is None nothing could be resumed, so no state is saved. `works` are the
    work folders that the state refers to, the first of which holds the checkpoint.
    """

    def __init__(self, works: Sequence[Path], job: str | None, every_seconds: float) -> None:
        self.state = State()
        self._works, self._job, self._every_seconds = works, job, every_seconds
        self.work, self._folder = works[0], works[0] / _FOLDER
        self.spilled = ArrayFolder(self._folder, f"{job}-")
        self._manifest = self._folder / _MANIFEST
        self._unsaved: dict[str, tuple[str, Callable[[], Arrays]]] = {}
        self._last_saved = time.monotonic()

    @staticmethod
    def exists_in(work: Path) -> bool:
        return (work / _FOLDER / _MANIFEST).exists()

    @property
    def resumable(self) -> bool:
        return self._job is not None

    def load(self) -> str | None:
        """Take up the state that an earlier run left, or return the key of the reason not to."""
        if not self._manifest.exists():
            return None
        try:
            digest, text = self._manifest.read_text().split("\n", 1)
            if digest != _digest(text):
                return DAMAGED
            saved = json.loads(text)
            if saved.pop("job") != self._job:
                return "other-checkpoint"
            saved["spans"] = tuple(Span(*span) for span in saved["spans"])
            if written := saved["written"]:
                saved["written"] = Written(**written | {"counts": RowCounts(*written["counts"])})
            state = State(**saved)
            for key in state.keys:
                with ZipFile(self.spilled.path(key)) as file:
                    if file.testzip():
                        return DAMAGED
        except Exception:  # zipfile raises many kinds
            return DAMAGED
        self.state = state
        return None

    def set_aside(self) -> None:
        """Start afresh. An old checkpoint stays beside the new one until the job is done."""
        self.state, self._unsaved = State(), {}
        with writing(self._folder):
            if self._manifest.exists():
                remove(self.work / "set-aside")
                self._folder.rename(self.work / "set-aside")
            remove(self._folder)

    def is_due(self) -> bool:
        """Tell whether it is time to save again."""
        return time.monotonic() - self._last_saved >= self._every_seconds

    def remember(self, name: str, arrays: Callable[[], Arrays], version: int = 0) -> None:
        """Hold a result until the next `save`, so that a short job never pays for writing it.

        `arrays` is called only then. A result that changes needs a new `version` each time.
        """
        if self.resumable:
            self._unsaved[name] = f"{name}-{version}", arrays

    def recall(self, name: str) -> AbstractContextManager[Arrays] | None:
        """Open the arrays that were saved under `name`, or return None if there are none."""
        key = self.state.results.get(name)
        return None if key is None else self.spilled.open(key)

    def save(self, **changes: Any) -> None:
        """Save the state with these changes. The spans that it names must have been spilled."""
        if self.resumable:
            results = dict(self.state.results)
            for name, (key, arrays) in self._unsaved.items():
                if results.get(name) != key:
                    self.spilled.put(key, arrays(), durably=False)
                results[name] = key
            state = replace(replace(self.state, results=results), **changes)
            if state != self.state:
                self._write(state)
            self.state, self._unsaved = state, {}
        self._last_saved = time.monotonic()

    def save_solved(self, model_id: str) -> None:
        """Record that the model is solved, and delete the sums that it makes needless."""
        self._unsaved = {}
        self.save(results={}, spans=(), model_id=model_id)
        self.clear_spilled()

    def abandon(self) -> None:
        """Let the work folders be deleted with this run, since resuming would only fail again."""
        for work in self._works:
            with suppress(OSError):
                keep(work, wanted=False)

    def clear_spilled(self, in_use: Collection[str] = ()) -> None:
        """Delete the arrays that are neither in use nor named by the saved state."""
        self.spilled.keep_only([*in_use, *self.state.keys])

    def _write(self, state: State) -> None:
        text = json.dumps({"job": self._job} | asdict(state))
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for key in state.keys - self.state.keys:
                sync(self.spilled.path(key))
            for work in self._works:
                keep(work)
        with replacing(self._manifest) as draft:
            draft.write_text(f"{_digest(text)}\n{text}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
