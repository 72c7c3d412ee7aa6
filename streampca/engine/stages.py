"""A job is a list of stages, most of which are passes. Each declares its memory in named terms.

A pass's `Demand` follows from the data and the mathematics. The `Schedule` that an executor answers
with follows from the machine too, and so must never affect a result.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from streampca.engine.pacing import Pace
from streampca.io.sources.source import Source

Memory = Counter[str]  # bytes, under names that `--dry-run` prints
BLAS_BUFFERS, RESULTS_IN_FLIGHT = "BLAS buffers", "results in flight"


@dataclass(frozen=True, kw_only=True)
class Demand:
    """A demand lists what a pass needs: for each thread, worker and task, and once for all."""

    sources: Sequence[Source]
    tile_rows: int
    tasks: int | None  # about how many; None where the rows are not known
    panels: int = 1  # threads that can share one task's arithmetic
    thread_bytes: int  # for each thread that calls BLAS
    working: Memory  # for each worker, besides what it needs for reading
    task_bytes: int  # for each task, from its start until its result is taken
    coordinator: Memory  # for the thread that takes the results
    shared_bytes: int = 0  # the arrays that all the tasks are given
    outgoing_bytes: int = 0  # for each task, the rows that only this process holds
    groupable: bool = True  # whether a task of several segments has no larger a result

    def buffer_bytes(self, block_rows: int) -> int:
        """Return the size of the buffer that a worker reads its blocks into."""
        return max((s.buffer_bytes(self._rows(s, block_rows)) for s in self.sources), default=0)

    def library_bytes(self, block_rows: int) -> int:
        """Return what a format's library allocates for itself while it decodes a block."""
        return max((s.library_bytes(self._rows(s, block_rows)) for s in self.sources), default=0)

    def worker_memory(self, block_rows: int) -> Memory:
        """Return what one worker and its thread take, reading at most `block_rows` at a time."""
        reading = {
            "read buffers": self.buffer_bytes(block_rows),
            "decoding": self.library_bytes(block_rows),
        }
        return Memory(reading | {BLAS_BUFFERS: self.thread_bytes}) + self.working

    def worker_bytes(self, block_rows: int) -> int:
        return self.worker_memory(block_rows).total()

    def block_rows_within(self, n_bytes: int) -> int:
        """Return the rows of the longest useful read with which a worker and a task fit `n_bytes`.

        If none fits, return the longest that takes no more memory than the shortest.
        """
        longest = max((self._rows(source, math.inf) for source in self.sources), default=0)
        choices = range(self.tile_rows, max(longest, 1) + self.tile_rows, self.tile_rows)
        # A read that is shorter but no smaller would only decode a chunk again.
        room = max(n_bytes - self.task_bytes, self.worker_bytes(choices[0]))
        return choices[bisect_right(choices, room, key=self.worker_bytes) - 1]

    def decodes(self, block_rows: int) -> int:
        """Return how many times a stored chunk is decoded, at most."""
        bands = (self._rows(source, math.inf) for source in self.sources if source.chunks)
        return max([1, *(math.ceil(band / block_rows) for band in bands)])

    def _rows(self, source: Source, block_rows: float) -> int:
        return int(min(source.read_rows(self.tile_rows), source.shape[0], block_rows))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A schedule is an executor's choice of workers and read sizes for one pass."""

    workers: int  # tasks that run at once
    threads: int  # in all; more than `workers` where they share panels
    share_panels: bool = False
    in_flight: int  # tasks started whose results have not been taken
    block_rows: int
    buffer_bytes: int
    decodes: int
    memory: Memory  # in this process, on top of what it held before the pass
    kept_bytes: int = 0  # of that, what each thread may leave with malloc and BLAS afterwards
    pace: Pace = field(default_factory=Pace)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage is a part of a job. Unless it is a `Pass`, it is arithmetic in the calling thread."""

    name: str  # unique within a job
    held: Memory = field(default_factory=Memory)  # by the calling thread meanwhile
    scratch_bytes: int = 0  # that it writes to scratch space
    output_bytes: int = 0  # that it writes to the outputs

    def holding(self, more: Mapping[str, int]) -> Self:
        """Return the stage for a time when the calling thread holds `more` as well."""
        return replace(self, held=self.held + Memory(more))


@dataclass(frozen=True, kw_only=True)
class Pass(Stage, ABC):
    """A pass is one sweep over the rows, as a single value that holds its work and its memory.

    The same value is given to `Runner.plan`, and later to `Runner.sum` or `Runner.map`.
    """

    title: str = ""  # for its progress, in a job whose passes are not simply numbered
    purpose: str = ""  # for `--dry-run`

    @abstractmethod
    def demand(self, distributed: bool) -> Demand:
        """Return what it needs. `distributed` is whether its tasks run in other processes."""
