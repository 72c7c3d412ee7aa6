"""On Dask, workers open the input themselves, and merge results among themselves."""

import copy
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import distributed

from streampca import wording
from streampca.core.kernels.blas_threads import single_thread
from streampca.engine.executors.dask.connection import Connection
from streampca.engine.executors.executor import Executor, Handle, Item, Task, Watch, Workplace
from streampca.engine.pacing import Pace
from streampca.engine.stages import RESULTS_IN_FLIGHT, Demand, Memory, Schedule
from streampca.errors import InputError, RunError
from streampca.io.sources.dask_blocks import UNCOUNTED, DaskSource
from streampca.io.sources.source import Source, innermost, with_innermost
from streampca.io.sources.stack import Piece
from streampca.sizes import SIZES
from streampca.storage.places import Watched

_TASKS_IN_FLIGHT_A_SLOT = 3
_MOST_TASKS_UNTIMED = 64  # or a large cluster would be filled with thousands of short ones
_DASK_CLIENT_BYTES = 40_000_000  # a scheduler and nannies may share this process
_SECONDS_TO_SAVE_WHEN_STOPPING = 4.0
_SECONDS_TO_AWAIT_A_MERGE = 1.0


class Cluster(Executor):
    """This executor runs tasks on a Dask cluster, so a handle is a future."""

    distributed = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._poll: Callable[[], None] = lambda: None
        self._name, self._token, self._numbers = "streampca", uuid.uuid4().hex, count()
        self._is_mapping = False

    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        slots, slot_bytes = self._connection.capacity()
        stored = [innermost(source) for source in demand.sources]
        slot_bytes -= max((each.import_bytes for each in stored), default=0)
        # A worker also keeps finished results, a merge's operands, and their copies in transit.
        held = (_TASKS_IN_FLIGHT_A_SLOT + 1) * demand.task_bytes + demand.shared_bytes
        block_rows = demand.block_rows_within(slot_bytes - held)
        needed = held + demand.worker_bytes(block_rows) + demand.task_bytes
        if needed > slot_bytes:
            raise InputError(
                f"Each thread of a Dask worker needs {wording.size(needed)} for this job, and has "
                f"{wording.size(max(slot_bytes, 0))} after its worker's own needs. Raise --memory, "
                "or give the workers more memory or fewer threads."
            )
        # Each doubling of a task's segments keeps one more result waiting.
        doublings = min((slot_bytes - needed) // demand.task_bytes, SIZES.most_task_doublings)
        is_lazy = any(isinstance(source, DaskSource) for source in stored)
        is_grouped = demand.groupable and not (is_lazy or demand.outgoing_bytes)
        in_flight = _TASKS_IN_FLIGHT_A_SLOT * slots
        here = {  # whatever travels is held up to three times: itself, pickled, and being sent
            "Dask client": _DASK_CLIENT_BYTES,
            RESULTS_IN_FLIGHT: 3 * demand.task_bytes,
            "shared arrays": 3 * demand.shared_bytes,
            "rows sent to workers": 3 * in_flight * demand.outgoing_bytes,
        }
        return Schedule(
            workers=slots,
            threads=slots,
            in_flight=in_flight,
            block_rows=block_rows,
            buffer_bytes=demand.buffer_bytes(block_rows),
            decodes=demand.decodes(block_rows),
            memory=demand.coordinator + Memory(here),
            kept_bytes=(_DASK_CLIENT_BYTES + demand.task_bytes) // slots,
            pace=Pace(slots, 1 << doublings if is_grouped else 1),
        )

    def start(self, files: Sequence[Watched]) -> None:
        self._connection.start(files)

    def notes(self) -> list[str]:
        return self._connection.notes()

    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        running: deque[tuple[Item, distributed.Future[Any]]] = deque()
        reports: dict[int, distributed.Future[Any]] = {}  # by position
        connection, pace = self._connection, schedule.pace

        def report(position: int) -> Any:
            return connection.result_of(reports.pop(position), watch.poll)

        def oldest(position: int) -> tuple[Item, Handle]:
            item, future = running[0]
            connection.wait_for(future, watch.poll)
            running.popleft()
            is_counted = item.rows != UNCOUNTED
            watch.advance(item.rows if is_counted else report(position)[0])
            return item, future

        self._poll, connection.alert, self._is_mapping = watch.poll, watch.alert, True
        self._name = f"streampca-{watch.name}"
        try:
            with distributed.span("streampca", watch.name):
                # A task makes this, not a scatter, so that it survives the loss of any worker.
                shared, taken = self._submit("-setup", _unwrap, _Wrapped(task)), count()
                for position, item in enumerate(items):
                    future = self._submit("", _run, shared, *self._portable(item), after=position)
                    running.append((item, future))
                    # A few tasks tell the pace, and only its task can tell a partition's length.
                    if item.rows == UNCOUNTED or position & (position + 1) == 0:
                        reports[position] = self._submit("-report", _report, future)
                    # Workers may join a queue's cluster long after the plan was made.
                    pace.workers = max(schedule.workers, connection.slots)
                    if len(running) >= _TASKS_IN_FLIGHT_A_SLOT * pace.workers:
                        yield oldest(next(taken))
                    if pace.is_wanted and position == _MOST_TASKS_UNTIMED:
                        connection.wait_for(reports[0], watch.poll)
                    for at in list(reports) if item.rows != UNCOUNTED else ():
                        if reports[at].status == "finished":
                            pace.note(*report(at))
                while running:
                    yield oldest(next(taken))
            connection.roll_call(watch.poll)
        except BaseException:
            self._poll = _deadline(_SECONDS_TO_SAVE_WHEN_STOPPING)
            raise
        else:
            self._poll = lambda: None
        finally:
            self._is_mapping = False
            for future in (*(future for _, future in running), *reports.values()):
                future.release()

    def is_ready(self, handle: Handle) -> bool:
        if self._is_mapping and isinstance(handle, distributed.Future):
            self._connection.wait_for(handle, self._poll, _SECONDS_TO_AWAIT_A_MERGE)
            return bool(handle.done())
        return True

    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        operands = (
            each if isinstance(each, distributed.Future) else _Wrapped(each)
            for each in (first, second)
        )
        return self._submit("-merge", _combine, _Wrapped(function), *operands)

    def fetch(self, handle: Handle) -> Any:
        if not isinstance(handle, distributed.Future):
            return handle
        return _unwrap(self._connection.result_of(handle, self._poll))

    @contextmanager
    def _submitting(self) -> Iterator[Any]:
        """Yield the client, explaining its failures and silencing its warning of large graphs."""
        with self._connection.failures_explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            yield self._connection.client

    def _submit(
        self, role: str, function: Callable[..., Any], *arguments: Any, after: int = -1
    ) -> Any:
        """Submit a task under the pass's name. Those with the least `after` run first."""
        # With a key that recurs, Dask could answer with the result for an input that has changed.
        key = f"{self._name}{role}-{self._token}", next(self._numbers)
        with self._submitting() as client:
            return client.submit(function, *arguments, key=key, priority=-after)

    def _portable(self, item: Item) -> tuple[Any, ...]:
        """Return the item with only what a worker needs, then the futures of its Dask blocks."""
        lazy = []

        def swap(piece: Piece) -> Source:
            stored = innermost(piece.source)
            portable = piece.source.portable(piece.start, piece.stop)
            if not (isinstance(stored, DaskSource) and stored.blocks):
                return portable
            with self._submitting() as client:
                lazy.append(stored.blocks.future(stored.index, client))
            return with_innermost(portable, replace(stored, blocks=None))

        return _Wrapped(item.with_sources(swap)), *lazy


class _Wrapped:
    """This keeps Dask from searching a value for collections, and from logging its contents."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Done(_Wrapped):
    """This is a task's result, with the rows that it has read and the seconds that it took."""

    def __init__(self, value: Any, report: tuple[int, float]) -> None:
        self.value, self.report = value, report


def _report(done: _Done) -> tuple[int, float]:
    return done.report


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Wrapped) else value


def _run(task: Task, item: _Wrapped, *computed: Any) -> _Done:
    """Run one task on a worker. `computed` are the values of the item's Dask blocks, in order."""
    blocks, done, started = iter(computed), 0, time.perf_counter()
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def swap(piece: Piece) -> Source:
        stored = innermost(piece.source)
        if not isinstance(stored, DaskSource):
            return piece.source
        return with_innermost(piece.source, replace(stored, value=next(blocks)))

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        # Dask cannot stop a running task, and one whose client has died must not go on writing.
        if getattr(worker.state.tasks.get(key), "state", None) == "cancelled":
            raise CancelledError

    with single_thread():
        value = task.worker(Workplace(map, advance))(item.value.with_sources(swap))
    return _Done(value, (done, time.perf_counter() - started))


def _combine(function: _Wrapped, first: Any, second: Any) -> Any:
    # Dask may run this again from the same operands, so neither may be used up.
    return function.value(_unwrap(first), copy.deepcopy(_unwrap(second)))


def _deadline(seconds: float) -> Callable[[], None]:
    """Return a function to poll, which raises once `seconds` have passed."""
    end = time.monotonic() + seconds

    def poll() -> None:
        if time.monotonic() > end:
            raise RunError("The cluster did not hand over its results in time.")

    return poll
