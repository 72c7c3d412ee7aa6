"""By default, tasks run on threads that decode their own rows and call single-threaded BLAS."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

from streampca.core.kernels.device import current_device, too_small, using
from streampca.core.kernels.libraries import limit_this_thread, single_thread
from streampca.engine import machine
from streampca.engine.plan import (
    BLAS_BUFFERS,
    RESULTS_IN_FLIGHT,
    STAGING,
    Demand,
    Executor,
    Handle,
    Item,
    Memory,
    Schedule,
    Task,
    Watch,
    Workplace,
)
from streampca.storage.places import Watched

_POLL_SECONDS = 0.1
_WAITING_WORKERS_A_CORE = 3
_MOST_KEPT_BY_MALLOC = 64 << 20
# Spare tasks keep a worker busy while an earlier result is awaited. With results larger than
# this, tasks are so long that the wait does not matter.
_LARGEST_SPARE_TASK_BYTES = 32 << 20


class Threads(Executor):
    """The executor that runs tasks on this process's threads, so a handle is the result itself."""

    distributed = False

    def __init__(self, cores: int | None) -> None:
        """Make an executor with this many workers at most, or by default enough for the cores."""
        self._cores, self._may_oversubscribe = cores, cores is None

    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        self._cores = self._cores or machine.usable_cores()
        # While some workers wait, others use their cores.
        share = _WAITING_WORKERS_A_CORE if demand.waits and self._may_oversubscribe else 1
        cores, most = (min(n, most_workers or n) for n in (self._cores, share * self._cores))
        memory = demand.coordinator + Memory({"shared arrays": demand.shared_bytes})
        room = room_bytes - memory.total()
        # Decoding each chunk once comes first, then workers, then helpers, then spare tasks.
        block_rows = demand.block_rows_within(room)
        each = demand.worker_bytes(block_rows) + demand.task_bytes
        workers = max(min(most, demand.tasks or cores, room // each), 1)
        workers = min(workers, _most_on_device(demand.device_bytes) or workers)
        left = max(room - workers * each, 0)

        # Threads that fill panels do all of the workers' arithmetic, so they come on top.
        helpers = min(cores, workers * demand.panels, left // demand.thread_bytes)
        helpers = helpers if demand.panels > 1 and helpers >= max(workers, 2) else 0
        left -= helpers * demand.thread_bytes

        spares = 0
        if demand.task_bytes <= _LARGEST_SPARE_TASK_BYTES and workers > 1:
            spares = min(workers, left // demand.task_bytes, (demand.tasks or 2 * most) - workers)
        library = min(demand.library_bytes(block_rows), _MOST_KEPT_BY_MALLOC)
        memory.update({name: workers * n for name, n in demand.worker_memory(block_rows).items()})
        memory[BLAS_BUFFERS] += helpers * demand.thread_bytes
        memory[RESULTS_IN_FLIGHT] = (workers + spares) * demand.task_bytes
        return Schedule(
            workers=workers,
            threads=helpers or workers,
            share_panels=bool(helpers),
            in_flight=workers + spares,
            block_rows=block_rows,
            buffer_bytes=demand.buffer_bytes(block_rows),
            decodes=demand.decodes(block_rows),
            memory=memory,
            kept_bytes=library + demand.thread_bytes + demand.working[STAGING],
            device_bytes=workers * demand.device_bytes,
        )

    def start(self, files: Sequence[Watched]) -> None:
        pass

    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        abandoned = threading.Event()
        this_thread = threading.local()
        running: deque[tuple[Item, Future[Any]]] = deque()

        def advance(rows: int) -> None:
            if abandoned.is_set():
                raise CancelledError
            watch.advance(rows)

        @using((device := current_device()) and device.for_a_pass())
        def run(item: Item) -> Any:
            if not hasattr(this_thread, "worker"):
                panel_map = helpers.map if schedule.share_panels else map
                this_thread.worker = task.worker(Workplace(panel_map, advance))
            advance(0)
            return this_thread.worker(item)

        def oldest() -> tuple[Item, Any]:
            item, future = running.popleft()
            watch.poll()
            while not wait([future], _POLL_SECONDS).done:
                watch.poll()
            return item, future.result()

        with (
            single_thread(),
            ThreadPoolExecutor(schedule.threads, "streampca-panel", limit_this_thread) as helpers,
            ThreadPoolExecutor(schedule.workers, "streampca", limit_this_thread) as workers,
        ):
            try:
                for item in items:
                    running.append((item, workers.submit(run, item)))
                    if len(running) == schedule.in_flight:
                        yield oldest()
                while running:
                    yield oldest()
            finally:
                abandoned.set()

    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        return function(first, second)

    def fetch(self, handle: Handle) -> Any:
        return handle


def _most_on_device(bytes_each: int) -> int | None:
    """Return how many workers a job's GPU has room for, if it uses one."""
    if not (bytes_each and (device := current_device())):
        return None
    if (free := device.open()) < bytes_each:
        raise too_small(bytes_each, free)
    return free // bytes_each
