"""What a job has finished, kept in its work folder so that the same command can carry on."""

import hashlib
import json
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from streampca.core import moments as core_moments
from streampca.core.moments import Moments
from streampca.outputs.claims import keep
from streampca.outputs.disk import remove, sync, writing
from streampca.outputs.filling import Written


class Span(NamedTuple):
    """Consecutive segments whose moments have been merged."""

    first_row: int
    rows: int
    segments: int


@dataclass(frozen=True)
class State:
    spans: tuple[Span, ...] = ()  # pass 1: all the rows done, from the first on
    model_id: str | None = None  # the model is solved, and staged or published
    output: int = 0  # pass 2: the index of the output under way,
    written: Written | None = None  # and how much of it

    def has_written(self, output: int, rows: int) -> bool:
        """Whether all `rows` of an output are written, whether or not it is published yet."""
        return (output, rows) <= (self.output, self.written.stop if self.written else -1)


class Checkpoint:
    """Holds the `State`, and a shelf for moments, which also takes those that memory cannot.

    `job` identifies the inputs and the options. Where it is None nothing could be resumed, so
    no state is saved. `works` are the work folders that the state speaks of.
    """

    def __init__(self, works: Sequence[Path], job: str | None, every_seconds: float) -> None:
        self.state = State()
        self._works, self._job, self._every_seconds = works, job, every_seconds
        self._folder = works[0] / "checkpoint"
        self._manifest = self._folder / "state.json"
        self._last_saved = time.monotonic()

    @property
    def resumable(self) -> bool:
        return self._job is not None

    def load(self) -> str | None:
        """Take up the state that an earlier run left. If it cannot be used, say why."""
        if not self._manifest.exists():
            return None
        try:
            digest, text = self._manifest.read_text().split("\n", 1)
            if digest != _digest(text):
                return "is damaged"
            saved = json.loads(text)
            if saved.pop("job") != self._job:
                return "belongs to other inputs, options or versions"
            spans = tuple(Span(*span) for span in saved["spans"])
            for span in spans:
                with ZipFile(self._shelved(span)) as file:
                    if file.testzip():
                        return "is damaged"
        except Exception:  # zipfile raises many kinds
            return "is damaged"
        written = saved["written"] and Written(**saved["written"])
        self.state = State(spans, saved["model_id"], saved["output"], written)
        return None

    def set_aside(self) -> None:
        """Start afresh. An old checkpoint stays beside the new one until the job is done."""
        self.state = State()
        with writing(self._folder):
            if self._manifest.exists():
                remove(self._works[0] / "set-aside")
                self._folder.rename(self._works[0] / "set-aside")
            remove(self._folder)

    def is_due(self) -> bool:
        return time.monotonic() - self._last_saved >= self._every_seconds

    def save(self, **changes: Any) -> None:
        """Moments that the new state names must be on the shelf."""
        if self.resumable:
            state = replace(self.state, **changes)
            text = json.dumps({"job": self._job} | asdict(state))
            with writing(self._folder):
                self._folder.mkdir(exist_ok=True)
                for span in set(state.spans) - set(self.state.spans):
                    sync(self._shelved(span))
                for work in self._works:
                    keep(work)
                draft = self._folder / "draft.json"
                draft.write_text(f"{_digest(text)}\n{text}")
                sync(draft)
                draft.replace(self._manifest)
                sync(self._folder)
            self.state = state
        self._last_saved = time.monotonic()

    def abandon(self) -> None:
        """Let the work folders go with this run, since resuming would only fail again."""
        for work in self._works:
            with suppress(OSError):
                keep(work, wanted=False)

    def shelve(self, span: Span, moments: Moments) -> None:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            np.savez(self._shelved(span), allow_pickle=False, **core_moments.pack(moments))

    def unshelve(self, span: Span) -> Moments:
        with np.load(self._shelved(span), allow_pickle=False) as arrays:
            return core_moments.unpack(arrays)

    def clear_shelf(self, in_use: Collection[Span] = ()) -> None:
        """Delete the moments that are neither in use nor named by the saved state."""
        needed = {self._shelved(span) for span in (*in_use, *self.state.spans)}
        for file in set(self._folder.glob("*.npz")) - needed:
            file.unlink()

    def _shelved(self, span: Span) -> Path:
        return self._folder / f"{self._job}-{span.first_row}-{span.rows}.npz"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
