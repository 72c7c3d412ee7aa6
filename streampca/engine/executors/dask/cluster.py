"""On Dask, workers open the input themselves, and merge results among themselves."""

import copy
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import distributed

from streampca import wording
from streampca.core.kernels.blas_threads import single_thread
from streampca.engine.executors.dask.connection import Connection
from streampca.engine.executors.executor import Executor, Handle, Item, Task, Watch, Workplace
from streampca.engine.stages import RESULTS_IN_FLIGHT, Demand, Memory, Schedule
from streampca.errors import InputError, RunError
from streampca.sources.dask_arrays import DaskSource
from streampca.sources.source import Source, innermost, with_innermost
from streampca.sources.stack import Piece
from streampca.storage.places import Watched

_TASKS_IN_FLIGHT_A_SLOT = 3
# A task costs the scheduler some milliseconds, so short segments go in groups of up to this.
_MOST_SEGMENTS_A_TASK = 16
_LARGEST_GROUPED_RESULT_BYTES = 16 << 20
_DASK_CLIENT_BYTES = 40_000_000  # a scheduler and nannies may share this process
_SECONDS_TO_SAVE_WHEN_STOPPING = 4.0


class Cluster(Executor):
    """This executor runs tasks on a Dask cluster, so a handle is a future."""

    distributed = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._poll: Callable[[], None] = lambda: None

    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        slots, slot_bytes = self._connection.capacity()
        stored = [innermost(source) for source in demand.sources]
        slot_bytes -= max((each.import_bytes for each in stored), default=0)
        is_lazy = any(isinstance(source, DaskSource) for source in stored)
        is_small = demand.task_bytes <= _LARGEST_GROUPED_RESULT_BYTES
        group = _MOST_SEGMENTS_A_TASK if demand.groupable and is_small and not is_lazy else 1
        # A worker also keeps finished results, a merge's operands, and their copies in transit.
        results_bytes = (_TASKS_IN_FLIGHT_A_SLOT + group.bit_length()) * demand.task_bytes
        held = results_bytes + demand.shared_bytes
        block_rows = demand.block_rows_within(slot_bytes - held)
        needed = held + demand.worker_bytes(block_rows) + demand.task_bytes
        if needed > slot_bytes:
            raise InputError(
                f"Each thread of a Dask worker needs {wording.size(needed)} for this job, and has "
                f"{wording.size(max(slot_bytes, 0))} after its worker's own needs. Raise --memory, "
                "or give the workers more memory or fewer threads."
            )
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
            most_segments_a_task=1 if demand.outgoing_bytes else group,
        )

    def start(self, files: Sequence[Watched]) -> None:
        self._connection.start(files)

    def notes(self) -> list[str]:
        return self._connection.notes()

    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        running: deque[tuple[Item, distributed.Future[Any]]] = deque()

        def oldest() -> tuple[Item, Handle]:
            item, future = running[0]
            self._connection.wait_for(future, watch.poll)
            running.popleft()
            watch.advance(item.rows)
            return item, future

        # A task makes this, rather than a scatter, so that it survives the loss of any worker.
        shared = self._submit(_unwrap, _Wrapped(task))
        self._poll = watch.poll
        try:
            for position, item in enumerate(items):
                arguments = self._portable(item)
                running.append((item, self._submit(_run, shared, *arguments, priority=-position)))
                # Workers may join a queue's cluster long after the plan was made.
                capacity = _TASKS_IN_FLIGHT_A_SLOT * self._connection.slots
                if len(running) >= max(schedule.in_flight, capacity):
                    yield oldest()
            while running:
                yield oldest()
        except BaseException:
            self._poll = _deadline(_SECONDS_TO_SAVE_WHEN_STOPPING)
            raise
        else:
            self._poll = lambda: None
        finally:
            for _, future in running:
                future.release()

    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        operands = (
            each if isinstance(each, distributed.Future) else _Wrapped(each)
            for each in (first, second)
        )
        return self._submit(_combine, _Wrapped(function), *operands, priority=1)

    def fetch(self, handle: Handle) -> Any:
        if not isinstance(handle, distributed.Future):
            return handle
        return self._connection.result_of(handle, self._poll)

    @contextmanager
    def _submitting(self) -> Iterator[Any]:
        """Yield the client, explaining its failures and silencing its warning of large graphs."""
        with self._connection.failures_explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            yield self._connection.client

    def _submit(self, function: Callable[..., Any], *arguments: Any, priority: int = 0) -> Any:
        with self._submitting() as client:
            # Were it pure, Dask could answer with the result for an input that has since changed.
            return client.submit(function, *arguments, pure=False, priority=priority)

    def _portable(self, item: Item) -> tuple[Any, ...]:
        """Return the item with only what a worker needs, then the futures of its Dask arrays."""
        lazy = []

        def swap(piece: Piece) -> Source:
            stored = innermost(piece.source)
            portable = piece.source.portable(piece.start, piece.stop)
            if not isinstance(stored, DaskSource):
                return portable
            lazy.append(stored.array)
            return with_innermost(portable, replace(stored, array=None))

        wrapped = _Wrapped(item.with_sources(swap))
        with self._submitting() as client:
            return (wrapped, *(client.compute(lazy) if lazy else ()))


class _Wrapped:
    """This keeps Dask from searching a value for collections, and from logging its contents."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Wrapped) else value


def _run(task: Task, item: _Wrapped, *computed: Any) -> Any:
    """Run one task on a worker. `computed` are the values of the item's Dask arrays, in order."""
    arrays = iter(computed)
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def swap(piece: Piece) -> Source:
        stored = innermost(piece.source)
        if not isinstance(stored, DaskSource):
            return piece.source
        return with_innermost(piece.source, replace(stored, array=next(arrays)))

    def advance(rows: int) -> None:
        # Dask cannot stop a running task, and one whose client has died must not go on writing.
        if getattr(worker.state.tasks.get(key), "state", None) == "cancelled":
            raise CancelledError

    with single_thread():
        return task.worker(Workplace(map, advance))(item.value.with_sources(swap))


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
