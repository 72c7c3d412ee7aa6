"""The Dask executor, whose workers open the input themselves and merge results among themselves.

Its connection checks each worker, and never waits on the cluster for ever. Importing this module
imports `distributed`.
"""

import copy
import math
import pkgutil
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

import distributed

from streampca import wording
from streampca.core.kernels.compiled import is_compiled
from streampca.core.kernels.device import Device, current_device, too_small, using
from streampca.core.kernels.libraries import single_thread
from streampca.engine.executors.launchers import Launcher, slot_bytes
from streampca.engine.plan import (
    RESULTS_IN_FLIGHT,
    Demand,
    Executor,
    Handle,
    Item,
    Memory,
    Pace,
    Schedule,
    Task,
    Watch,
    Workplace,
)
from streampca.errors import InputError, RunError, StreamPCAError
from streampca.findings import Finding, finding
from streampca.io.sources.dask_blocks import UNCOUNTED, DaskSource
from streampca.io.sources.source import Source, innermost, with_innermost
from streampca.io.sources.stack import Piece
from streampca.sizes import SIZES
from streampca.storage.places import Watched
from streampca.version import __version__

_TASKS_IN_FLIGHT_A_SLOT = 3
_MOST_TASKS_UNTIMED = 64  # or a large cluster would be filled with thousands of short ones
_DASK_CLIENT_BYTES = 40_000_000  # a scheduler and nannies may share this process
_SECONDS_TO_SAVE_WHEN_STOPPING = 4.0
_SECONDS_TO_AWAIT_A_MERGE = 1.0

T = TypeVar("T")

_POLL_SECONDS = 0.1
_SECONDS_TO_IMPORT = 15.0
_SECONDS_BETWEEN_CHECKS = 1.0


class _WorkerLeft(Exception):
    """Signal that a worker has gone while it was being checked."""


class Connection(ExitStack):
    """A client that connects when first needed, and on exit closes whatever it started."""

    def __init__(
        self, launcher: Launcher, budget_bytes: int | None, most_slots: int | None
    ) -> None:
        super().__init__()
        self.device = (device := current_device()) and device.kernel  # which the workers are to use
        self._launcher, self._budget_bytes, self._most_slots = launcher, budget_bytes, most_slots
        self._files: Sequence[Watched] = ()
        self._workers: dict[str, int] = {}  # the threads of each
        self._threads = 0
        self.alert: Callable[[str], None] = lambda text: None  # is told of a worker that is lost
        self._checked: set[str] = set()
        self.device_bytes = 0  # that each of a worker's threads needs on its GPU
        self._on_other_kernels: set[str] = set()
        self._last_check = self._last_had_workers = time.monotonic()

    @cached_property
    def client(self) -> Any:
        client = self.enter_context(self._launcher.connect())
        self._last_had_workers = time.monotonic()
        return client

    @property
    def slots(self) -> int:
        """Number of tasks that can run at once, when the workers were last listed."""
        return min(self._threads, self._most_slots or self._threads)

    def capacity(self) -> tuple[int, int]:
        """Return how many tasks can run at once, and the bytes that each may take."""
        if promised := self._launcher.capacity(self._budget_bytes):
            return promised
        self._await_workers()
        client = self.client
        with self.failures_explained():
            ask = partial(client.sync, client.scheduler.identity, n_workers=-1)
            workers = self._with_timeout(ask, lambda: None, self._launcher.answer_seconds)[
                "workers"
            ]
        rooms = (
            slot_bytes(worker["memory_limit"], worker["nthreads"], self._budget_bytes)
            for worker in workers.values()
        )
        return self.slots, min(rooms, default=slot_bytes(None, 1, self._budget_bytes))

    def start(self, files: Sequence[Watched]) -> None:
        """Wait for workers, and refuse any that cannot do the job, now or when it joins."""
        self._files = files
        self._checked.clear()
        self._await_workers()

    def notes(self) -> list[Finding]:
        """Return a warning if some workers' arithmetic rounds otherwise than this process's."""
        if not self._on_other_kernels:
            return []
        kinds = ["BLAS", "a compiled kernel"]
        theirs, ours = kinds if is_compiled() else kinds[::-1]
        workers = wording.some(sorted(self._on_other_kernels))
        return [finding("mixed-kernels", workers=workers, theirs=theirs, ours=ours)]

    def wait_for(self, future: Any, poll: Callable[[], None], seconds: float = math.inf) -> None:
        """Wait until a task is done or `seconds` have passed, and raise its error if it failed."""
        with self.failures_explained():
            self._poll(poll)
            ended, deadline = threading.Event(), time.monotonic() + seconds
            if not future.done():
                future.add_done_callback(lambda _: ended.set())
            while not future.done() and time.monotonic() < deadline:
                ended.wait(_POLL_SECONDS)
                ended.clear()  # since the loss of its worker can undo a task again
                self._poll(poll)
            if future.status in ("error", "cancelled"):
                self._with_timeout(future.result, poll, self._launcher.answer_seconds)

    def result_of(self, future: Any, poll: Callable[[], None]) -> Any:
        """Wait for a task, and bring its result to this process."""
        with self.failures_explained():
            return self._with_timeout(future.result, partial(self._poll, poll), None)

    @contextmanager
    def failures_explained(self) -> Iterator[None]:
        """Turn Dask's errors into ones that give the likely cause and a remedy."""
        try:
            yield
        except StreamPCAError:
            raise
        except distributed.KilledWorker as error:
            raise RunError(
                "Workers kept dying on one part of the job, perhaps for lack of memory. Look at "
                "their logs, and run the same command again."
            ) from error
        except Exception as error:
            if isinstance(error, CancelledError | OSError) and not self._is_connected():
                raise self._lost() from error
            self.check_workers(lambda: None)  # a worker that has just joined may be unfit
            if isinstance(error, CancelledError):
                raise self._lost() from error
            raise RunError(
                f"A task failed on the cluster with {type(error).__name__}: {error}. Look at the "
                "workers' logs, and run the same command again."
            ) from error

    def _await_workers(self) -> None:
        self.check_workers(lambda: None)
        while not self._workers:
            time.sleep(2 * _POLL_SECONDS)
            self.check_workers(lambda: None)

    def _poll(self, poll: Callable[[], None]) -> None:
        poll()
        if time.monotonic() - self._last_check >= _SECONDS_BETWEEN_CHECKS:
            self.check_workers(poll)

    def check_workers(self, poll: Callable[[], None]) -> None:
        """List the workers and check any new ones. Give up if there have been none for too long."""
        client, launcher = self.client, self._launcher
        if not self._is_connected():
            raise self._lost()
        try:
            workers = self._with_timeout(client.nthreads, poll, launcher.answer_seconds)
            if lost := sorted(self._workers.keys() - workers.keys()):
                self.alert(
                    f"{wording.count(len(lost), 'worker')} left or went silent: "
                    f"{wording.some(lost)}. The job goes on with {len(workers):,}."
                )
            self._workers, self._threads = workers, sum(workers.values())
            if (joined := sorted(set(workers) - self._checked)) and not self._admit(joined, poll):
                self.check_workers(poll)
        except (OSError, AttributeError) as error:  # the client drops its `scheduler` when it goes
            raise self._lost() from error

        self._last_check = now = time.monotonic()
        if self._workers:
            self._last_had_workers = now
        elif launcher.failure:
            raise launcher.failure
        elif now - self._last_had_workers > launcher.worker_seconds:
            raise RunError(
                f"{launcher} has had no workers for {launcher.worker_seconds:g} s. Start some, or "
                "raise --cluster-timeout, and run the same command again." + launcher.worker_needs
            )

    def _admit(self, joined: list[str], poll: Callable[[], None]) -> bool:
        """Check new workers. Return False if one leaves meanwhile, as Dask would wait for it."""
        seconds, due = self._launcher.answer_seconds, time.monotonic() + _SECONDS_BETWEEN_CHECKS
        silent = RunError(
            f"One of the workers at {wording.some(joined)} did not answer within "
            f"{seconds + _SECONDS_TO_IMPORT:g} s. Restart it, and run the same command again."
        )

        def watch() -> None:
            nonlocal due
            poll()
            if time.monotonic() > due:
                if set(joined) - self._with_timeout(self.client.nthreads, poll, seconds).keys():
                    raise _WorkerLeft
                due = time.monotonic() + _SECONDS_BETWEEN_CHECKS

        with suppress(_WorkerLeft):
            self._with_timeout(
                partial(self._check, joined), watch, seconds + _SECONDS_TO_IMPORT, silent
            )
            return True
        return False

    def _check(self, workers: list[str]) -> None:
        """Refuse workers that have another version of streampca, or cannot see the job's files."""
        # The scheduler unpickles tasks too. This function is in every Python, unlike ours.
        ask = pkgutil.resolve_name, "streampca:__version__"
        versions = self.client.run(*ask, workers=workers, on_error="return")
        if not self._checked:
            try:
                versions["scheduler"] = self.client.run_on_scheduler(*ask)
            except (ImportError, AttributeError) as error:
                versions["scheduler"] = error
        for address, version in versions.items():
            if version != __version__ and not isinstance(version, OSError):
                who = "The scheduler" if address == "scheduler" else f"The worker at {address}"
                is_installed = isinstance(version, str)
                has = f"has streampca {version}" if is_installed else "cannot import streampca"
                raise InputError(f"{who} {has}. Install streampca {__version__} there, as here.")

        # An OSError is a worker that has left again, and Dask deals with that.
        faults = self.client.run(_first_unreadable, self._files, workers=workers, on_error="return")
        for address, fault in faults.items():
            if fault is not None and not isinstance(fault, OSError):
                raise InputError(f"The worker at {address} {fault}")
        asked = _is_compiled, self.device, self.device_bytes
        for address, answer in self.client.run(*asked, workers=workers, on_error="return").items():
            if isinstance(answer, InputError):
                raise InputError(f"On the worker at {address}, {answer}")
            if answer is (not is_compiled()):
                self._on_other_kernels.add(address)
        self._checked.update(workers)

    def _with_timeout(
        self,
        call: Callable[[], T],
        poll: Callable[[], None],
        seconds: float | None,
        late: RunError | None = None,
    ) -> T:
        """Return `call()`, polling meanwhile. After `seconds`, raise `late` or report a loss.

        Dask's calls can block for ever on a silent peer, so this one is made on a thread that can
        be abandoned.
        """
        answer: Future[T] = Future()

        def make_call() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=make_call, name="streampca-dask", daemon=True).start()
        started = time.monotonic()
        while not wait([answer], _POLL_SECONDS).done:
            poll()
            if seconds is not None and time.monotonic() - started > seconds:
                raise late or self._lost()
        return answer.result()

    def _is_connected(self) -> bool:
        return bool(self.client.status == "running")

    def _lost(self) -> RunError:
        """Note that the cluster is lost, and return the error that says so."""
        self._launcher.lost = True
        return RunError(
            f"{self._launcher} was lost, or does not answer. Any previous output is intact. Run "
            "the same command again to carry on from the last checkpoint."
        )


def _is_compiled(device: str | None, bytes_each: int, dask_worker: Any) -> bool | None:
    """Tell which kind of kernel a worker has, or else refuse a GPU that it lacks or has filled."""
    if not device:
        return is_compiled()
    if (needed := bytes_each * dask_worker.state.nthreads) > (free := Device(device).open()):
        raise too_small(needed, free)
    return None


def _first_unreadable(files: Sequence[Watched]) -> str | None:
    """Say what is wrong with the first of `files` that this worker sees otherwise, if any."""
    remedy = (
        "Every worker needs the inputs and the output's folder at the same paths as here, and "
        "credentials for any URL."
    )
    for file in files:
        try:
            if file.has_changed():
                return f"cannot see {file.place.address}, or sees another file there. {remedy}"
        except PermissionError:
            return (
                f"may not open {file.place.address}, so it must run as another user. Let that user "
                "read the inputs. Work folders are private: to let it in, give --shared-scratch, "
                "under a umask such as 007 that lets it write there."
            )
        except (StreamPCAError, OSError) as error:
            return f"cannot see {file.place.address} ({str(error).rstrip('.')}). {remedy}"
    return None


class Cluster(Executor):
    """Executor that runs tasks on a Dask cluster, so that a handle is a future."""

    distributed = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._poll: Callable[[], None] = lambda: None
        self._name, self._token, self._numbers = "streampca", uuid.uuid4().hex, count()
        self._is_mapping = False

    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        self._connection.device_bytes = max(self._connection.device_bytes, demand.device_bytes)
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
            device_bytes=demand.device_bytes,
            pace=Pace(slots, 1 << doublings if is_grouped else 1),
        )

    def start(self, files: Sequence[Watched]) -> None:
        self._connection.start(files)

    def notes(self) -> list[Finding]:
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
        recipe = task, Device(connection.device) if connection.device else None
        try:
            with distributed.span("streampca", watch.name):
                # A task makes this, not a scatter, so that it survives the loss of any worker.
                shared, taken = self._submit("-setup", _unwrap, _Wrapped(recipe)), count()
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
            connection.check_workers(watch.poll)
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
    """A value that Dask neither searches for collections nor logs."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Done(_Wrapped):
    """A task's result, with the rows that it read and the seconds that it took."""

    def __init__(self, value: Any, report: tuple[int, float]) -> None:
        self.value, self.report = value, report


def _report(done: _Done) -> tuple[int, float]:
    return done.report


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Wrapped) else value


def _run(recipe: tuple[Task, Device | None], item: _Wrapped, *computed: Any) -> _Done:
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

    task, device = recipe
    with single_thread(), using(device):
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
