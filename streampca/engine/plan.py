"""A job's stages, the executor that schedules them, and the plan that keeps them to the budget.

Most stages are passes, and each declares its memory in named terms. A pass's `Demand` follows from
the data and the mathematics. The `Schedule` that an executor answers with follows from the machine
too, and so must never affect a result.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

from streampca import wording
from streampca.core.kernels.kernel import PanelMap
from streampca.core.kernels.libraries import load_scipy, unloaded_bytes
from streampca.engine import machine
from streampca.errors import BudgetError
from streampca.findings import Finding, finding
from streampca.io.sources.source import Source
from streampca.io.sources.stack import Swap
from streampca.options.table import Options
from streampca.sizes import SIZES
from streampca.storage.places import Watched
from streampca.storage.targets import Target

_TASK_COST_SECONDS = 0.01  # to the client and the scheduler, with its merge, on a busy machine
_LEAST_TASK_SECONDS = 2.0
_SEGMENTS_UNTIMED = 4

Memory = Counter[str]  # bytes, under names that `--dry-run` prints
BLAS_BUFFERS, RESULTS_IN_FLIGHT = "BLAS buffers", "results in flight"
STAGING = "staging for the GPU"

# A handle is a result as the executor keeps it: the value itself, or a reference on a cluster.
Handle = Any

_LEFT_BEHIND = "kept by earlier threads"

# Allowance for library code that is paged in as it first runs, and for small objects.
_UNCOUNTED_BYTES = 14_000_000

# What a process holds varies a little from run to run, so a refusal asks for this much more.
_ADVICE_MARGIN_BYTES = 3_000_000

# Given the bytes that a job needs, returns a refusal's clauses for the cause and a remedy.
Blame = Callable[[int], tuple[str, str]]


@dataclass
class Pace:
    """The measured time of a row, by which a cluster's tasks are sized. It never changes a bit."""

    workers: int = 1
    most_segments: int = 1  # that a worker's memory allows
    _rows: int = 0
    _seconds: float = 0.0
    _segments: int = 0  # in the whole pass

    @property
    def is_wanted(self) -> bool:
        """Whether tasks would be sized better once one of them has been timed."""
        return self.most_segments > 1 and not self._seconds

    def note(self, rows: int, seconds: float) -> None:
        """Record the time of one task on its worker."""
        self._rows, self._seconds = self._rows + rows, self._seconds + seconds

    def segments_a_task(self, segments_left: int, segment_rows: int) -> int:
        """Return how many segments the next task takes, which is a power of two.

        Tasks get smaller towards the end, so that the workers finish together, but not so small
        that the coordinator falls behind. In a short pass, its time for all the tasks is weighed
        against the wait for the last.
        """
        self._segments = max(self._segments, segments_left)
        count = segments_left / (2 * self.workers)
        if self._rows and (each := segment_rows * self._seconds / self._rows):
            round_seconds = self.workers * _TASK_COST_SECONDS  # to give each worker a task
            balanced = math.sqrt(self._segments * _TASK_COST_SECONDS / each)
            count = max(count, min(round_seconds / each, balanced))
            count = min(count, 2 * max(2 * round_seconds, _LEAST_TASK_SECONDS) / each)
        else:
            count = min(count, _SEGMENTS_UNTIMED)
        return 1 << max(int(min(count, self.most_segments, segments_left)), 1).bit_length() - 1


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a pass needs: for each thread, worker and task, and once for all."""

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
    writes_remotely: bool = False
    device_bytes: int = 0  # for each worker, on a GPU

    @cached_property
    def waits(self) -> bool:
        """Whether its tasks spend much of their time waiting for storage."""
        if self.writes_remotely or any(source.is_remote for source in self.sources):
            return True
        files = list({id(each): each for s in self.sources for each in s.watched}.values())
        is_large = sum(each.size for each in files) >= SIZES.large_file_bytes
        return is_large and any(map(Watched.is_uncached, (files[len(files) // 2], files[-1])))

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
    """An executor's choice of workers and read sizes for one pass."""

    workers: int  # tasks that run at once
    threads: int  # in all; more than `workers` where they share panels
    share_panels: bool = False
    in_flight: int  # tasks started whose results have not been taken
    block_rows: int
    buffer_bytes: int
    decodes: int
    memory: Memory  # in this process, on top of what it held before the pass
    kept_bytes: int = 0  # of that, what each thread may leave with malloc and BLAS afterwards
    device_bytes: int = 0  # that all the workers of this process, or each of Dask's, take on a GPU
    pace: Pace = field(default_factory=Pace)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A part of a job. Unless it is a `Pass`, it is arithmetic in the calling thread."""

    name: str  # unique within a job
    held: Memory = field(default_factory=Memory)  # by the calling thread meanwhile
    scratch_bytes: int = 0  # that it writes to scratch space
    output_bytes: int = 0  # that it writes to the outputs

    def holding(self, more: Mapping[str, int]) -> Self:
        """Return the stage for a time when the calling thread holds `more` as well."""
        return replace(self, held=self.held + Memory(more))


@dataclass(frozen=True, kw_only=True)
class Pass(Stage, ABC):
    """One sweep over the rows, as a single value that holds its work and its memory.

    The same value is given to `Runner.plan`, and later to `Runner.sum` or `Runner.map`.
    """

    title: str = ""  # for its progress, in a job whose passes are not simply numbered
    purpose: str = ""  # for `--dry-run`

    @abstractmethod
    def demand(self, distributed: bool) -> Demand:
        """Return what it needs. `distributed` is whether its tasks run in other processes."""


class Item(Protocol):
    """The share of the rows that one task works on."""

    @property
    def rows(self) -> int: ...

    def with_sources(self, swap: Swap) -> Self:
        """Return a copy that reads each piece from `swap(piece)`."""


@dataclass(frozen=True)
class Workplace:
    """What an executor lends to a worker."""

    panel_map: PanelMap
    advance: Callable[[int], None]  # reports rows done, and raises if the pass was abandoned


class Task(Protocol):
    """A picklable recipe for a worker."""

    def worker(self, workplace: Workplace) -> Callable[[Any], Any]:
        """Allocate one thread's buffers, and return the function that it calls on each item."""


@dataclass(frozen=True)
class Watch:
    """Callbacks through which an executor reports its progress, and is stopped."""

    name: str  # of the pass, for a cluster's dashboard
    advance: Callable[[int], None]  # counts rows done; safe in any thread
    poll: Callable[[], None]  # to call often from the coordinating thread; raises to stop the pass
    alert: Callable[[str], None]  # of a mishap that the pass survives


class Executor(ABC):
    """What schedules a pass's tasks, runs them and holds their results. It knows no PCA."""

    distributed: ClassVar[bool]  # whether tasks run in other processes, perhaps on other machines

    @abstractmethod
    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        """Return the fastest schedule within `room_bytes` of this process, or else the smallest."""

    @abstractmethod
    def start(self, files: Sequence[Watched]) -> None:
        """Get ready to run tasks, on workers that see `files` as this process does."""

    @abstractmethod
    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        """Yield each item with its result, in order. The first to fail raises its error.

        A result is finished by the time that it is yielded.
        """

    def notes(self) -> list[Finding]:
        """Return the warnings about the workers that have taken part so far."""
        return []

    @abstractmethod
    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        """Return a handle to `function(first, second)`, which may use up `second`.

        A plain value will do as either handle.
        """

    def is_ready(self, handle: Handle) -> bool:
        """Tell whether `fetch` can be called without holding up a pass that is under way."""
        return True

    @abstractmethod
    def fetch(self, handle: Handle) -> Any:
        """Return the value behind a handle, in this process."""


@dataclass(frozen=True)
class Budget:
    """The memory that a job may take, and how much of that it has taken already."""

    limit_bytes: int
    spent_bytes: int  # before any pass: imports, the inputs' descriptions, a given model

    @property
    def spent(self) -> Memory:
        return Memory({"Python and libraries": self.spent_bytes})

    @classmethod
    def measure(cls, options: Options, baseline_bytes: int, targets: Iterable[Target]) -> "Budget":
        """Return the budget that `options` give, or else the machine's, with what is spent so far.

        `baseline_bytes` of this process are the caller's own, and do not count.
        """
        if options.memory:  # which may be tight, so SciPy is measured rather than allowed for
            load_scipy()
        spent = max(machine.resident_bytes() - baseline_bytes, 0) + _UNCOUNTED_BYTES
        spent += unloaded_bytes()
        spent += max((target.publishing_bytes() for target in targets), default=0)
        return cls(int(options.memory or max(machine.usable_memory() - baseline_bytes, 0)), spent)

    def check_fits(self, name: str, more_bytes: int) -> None:
        """Refuse a job with no passes that needs more than is left."""
        if self.spent_bytes + more_bytes > self.limit_bytes:
            raise self.refusal(name, self.spent_bytes + more_bytes)

    def cause_of(self, needed_bytes: int, blame: Blame | None) -> tuple[str, str]:
        """Return a refusal's clauses for what takes most of `needed_bytes`, and for what helps.

        Either clause may be empty.
        """
        if self.spent_bytes > needed_bytes / 2:
            return f", {wording.size(self.spent_bytes)} of it before any rows are read", ""
        return blame(needed_bytes) if blame else ("", "")

    def refusal(
        self, name: str, needed_bytes: int, cause: str = "", other: str = ""
    ) -> BudgetError:
        """Return the error for a job that cannot fit. `other` is a remedy besides more memory."""
        megabytes = math.ceil((needed_bytes + _ADVICE_MARGIN_BYTES) / 1e6)
        amount = f"{megabytes}MB" if megabytes < 10_000 else f"{math.ceil(megabytes / 1000)}GB"
        return BudgetError(
            f"{name} needs {wording.size(needed_bytes)} of memory{cause}, and the budget is "
            f"{wording.size(self.limit_bytes)}. Raise --memory to {amount} or more{other}."
        )


def reporting_bytes(columns: int) -> int:
    """Return the memory for drawing a report, and for reading back scores that streampca wrote.

    Most of it is fixed. The rest allows for twelve float64 vectors along the columns.
    """
    return 90_000_000 + 96 * columns


@dataclass(frozen=True)
class PlannedPass:
    """How one pass is to be run, and what memory it will take."""

    label: str
    purpose: str
    schedule: Schedule
    memory: Memory  # of the whole process, at the pass's peak


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job will run and what it will take, as `--dry-run` shows it."""

    budget: Budget
    passes: Mapping[str, PlannedPass] = field(default_factory=dict)
    solve_memory: Memory = field(default_factory=Memory)  # of the largest stage that is no pass
    earlier_peak_bytes: int = 0  # of converting the inputs, or of passes under an earlier plan
    scratch_bytes: int = 0
    output_bytes: int = 0
    # The engine does not know these, so whoever asks for the plan fills them in.
    route: str | None = None
    n_components: int = 0  # or a stand-in, where the variances decide
    model_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        passes = (each.memory.total() for each in self.passes.values())
        return max(self.solve_memory.total(), self.earlier_peak_bytes, *passes)

    def holding(self, more: Mapping[str, int]) -> "Plan":
        """Return the plan for a job that holds `more` as well, from start to end."""
        passes = {k: replace(v, memory=v.memory + Memory(more)) for k, v in self.passes.items()}
        return replace(self, passes=passes, solve_memory=self.solve_memory + Memory(more))

    def notes(self) -> list[Finding]:
        """Return a warning if the budget is so tight that it slows the job down."""
        decodes = max((each.schedule.decodes for each in self.passes.values()), default=1)
        return [finding("tight-budget", times=decodes)] if decodes > 1 else []


def make_plan(
    stages: Sequence[Stage],
    demands: Mapping[str, Demand],
    executor: Executor,
    budget: Budget,
    numbered: bool,
) -> Plan:
    """Return the fastest plan within the budget, or else the smallest.

    `demands` gives each pass's demand by its name. With `numbered`, passes are labelled "Pass 1 of
    2" and so on, rather than by their titles.
    """

    def within(limit: int, most_threads: int | None) -> Plan:
        """Schedule each stage within `limit` bytes, or as small as it goes.

        `most_threads` binds all but the last stage, whose threads can crowd out nothing.
        """
        passes: dict[str, PlannedPass] = {}
        solve_memory, kept_each, threads = Memory(), 0, 0
        for stage in stages:
            held = budget.spent + stage.held
            if not isinstance(stage, Pass):
                memory = held + Memory({_LEFT_BEHIND: threads * kept_each})
                solve_memory = max(solve_memory, memory, key=Memory.total)
                continue
            # New threads take over what the old ones left, so only the surplus counts.
            most = None if stage is stages[-1] else most_threads
            for reserve in (0, max(threads - 1, 0) * kept_each):
                room = limit - held.total() - reserve
                schedule = executor.schedule(demands[stage.name], room, most)
                surplus = Memory({_LEFT_BEHIND: max(threads - schedule.threads, 0) * kept_each})
                if (memory := held + surplus + schedule.memory).total() <= limit:
                    break
            threads, kept_each = max(threads, schedule.threads), max(kept_each, schedule.kept_bytes)
            number = f"Pass {len(passes) + 1}" + (f" of {len(demands)}" if len(demands) > 1 else "")
            label = number if numbered else stage.title
            passes[stage.name] = PlannedPass(label, stage.purpose, schedule, memory)
        return Plan(
            budget=budget,
            passes=passes,
            solve_memory=solve_memory,
            scratch_bytes=sum(stage.scratch_bytes for stage in stages),
            output_bytes=sum(stage.output_bytes for stage in stages),
        )

    plan = within(budget.limit_bytes, None)
    # What one pass's threads leave behind can crowd out the later stages.
    threads = max((each.schedule.threads for each in plan.passes.values()), default=1)
    while plan.peak_bytes > budget.limit_bytes and threads > 1:
        threads = threads * 3 // 4
        plan = within(budget.limit_bytes, threads)
    return plan if plan.peak_bytes <= budget.limit_bytes else within(0, None)
