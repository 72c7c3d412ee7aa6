"""This module checks a Dask cluster's workers, and never waits on the cluster for ever."""

import math
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import distributed

from streampca import wording
from streampca.core.kernels.choosing import is_compiled
from streampca.engine.executors.dask.launchers import Launcher, slot_bytes
from streampca.errors import InputError, RunError, StreamPCAError
from streampca.storage.places import Watched
from streampca.version import __version__

T = TypeVar("T")

_POLL_SECONDS = 0.1
_SECONDS_TO_IMPORT = 15.0
_SECONDS_BETWEEN_ROLL_CALLS = 1.0


class Connection(ExitStack):
    """A connection is made when it is first needed, and on exit closes whatever it started."""

    def __init__(
        self, launcher: Launcher, budget_bytes: int | None, most_slots: int | None
    ) -> None:
        super().__init__()
        self._launcher, self._budget_bytes, self._most_slots = launcher, budget_bytes, most_slots
        self._files: Sequence[Watched] = ()
        self._workers: dict[str, int] = {}  # the threads of each
        self._threads = 0
        self.alert: Callable[[str], None] = lambda text: None  # is told of a worker that is lost
        self._checked: set[str] = set()
        self._on_other_kernels: set[str] = set()
        self._last_roll_call = self._last_had_workers = time.monotonic()

    @cached_property
    def client(self) -> Any:
        client = self.enter_context(self._launcher.connect())
        self._last_had_workers = time.monotonic()
        return client

    @property
    def slots(self) -> int:
        """This is the number of tasks that can run at once, as of the last roll call."""
        return min(self._threads, self._most_slots or self._threads)

    def capacity(self) -> tuple[int, int]:
        """Return how many tasks can run at once, and the bytes that each may take."""
        if promised := self._launcher.capacity(self._budget_bytes):
            return promised
        self._await_workers()
        client = self.client
        with self.failures_explained():
            ask = partial(client.sync, client.scheduler.identity, n_workers=-1)
            workers = self._patiently(ask, lambda: None, self._launcher.answer_seconds)["workers"]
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

    def notes(self) -> list[str]:
        """Return a warning if some workers' arithmetic rounds otherwise than this process's."""
        if not self._on_other_kernels:
            return []
        kinds = ["BLAS", "a compiled kernel"]
        theirs, ours = kinds if is_compiled() else kinds[::-1]
        return [
            f"The workers at {wording.some(sorted(self._on_other_kernels))} use {theirs}, and this "
            f"process uses {ours}. The results are as exact, but their last bits can differ from "
            "run to run. Install streampca with a C compiler everywhere, and set STREAMPCA_KERNEL "
            "alike or not at all."
        ]

    def wait_for(self, future: Any, poll: Callable[[], None], seconds: float = math.inf) -> None:
        """Wait until a task is done or `seconds` have passed, and raise its error if it failed."""
        with self.failures_explained():
            self._keep_watch(poll)
            ended, deadline = threading.Event(), time.monotonic() + seconds
            if not future.done():
                future.add_done_callback(lambda _: ended.set())
            while not future.done() and time.monotonic() < deadline:
                ended.wait(_POLL_SECONDS)
                ended.clear()  # since the loss of its worker can undo a task again
                self._keep_watch(poll)
            if future.status in ("error", "cancelled"):
                self._patiently(future.result, poll, self._launcher.answer_seconds)

    def result_of(self, future: Any, poll: Callable[[], None]) -> Any:
        """Wait for a task, and bring its result to this process."""
        with self.failures_explained():
            return self._patiently(future.result, partial(self._keep_watch, poll), None)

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
            self.roll_call(lambda: None)  # a worker that has just joined may be unfit
            if isinstance(error, CancelledError):
                raise self._lost() from error
            raise RunError(
                f"A task failed on the cluster with {type(error).__name__}: {error}. Look at the "
                "workers' logs, and run the same command again."
            ) from error

    def _await_workers(self) -> None:
        self.roll_call(lambda: None)
        while not self._workers:
            time.sleep(2 * _POLL_SECONDS)
            self.roll_call(lambda: None)

    def _keep_watch(self, poll: Callable[[], None]) -> None:
        poll()
        if time.monotonic() - self._last_roll_call >= _SECONDS_BETWEEN_ROLL_CALLS:
            self.roll_call(poll)

    def roll_call(self, poll: Callable[[], None]) -> None:
        """List the workers and check any new ones. Give up if there have been none for too long."""
        client, launcher = self.client, self._launcher
        if not self._is_connected():
            raise self._lost()
        try:
            workers = self._patiently(client.nthreads, poll, launcher.answer_seconds)
            if lost := sorted(self._workers.keys() - workers.keys()):
                self.alert(
                    f"{wording.count(len(lost), 'worker')} left or went silent: "
                    f"{wording.some(lost)}. The job goes on with {len(workers):,}."
                )
            self._workers, self._threads = workers, sum(workers.values())
            if joined := sorted(set(self._workers) - self._checked):
                seconds = launcher.answer_seconds + _SECONDS_TO_IMPORT
                silent = RunError(
                    f"One of the workers at {wording.some(joined)} did not answer within "
                    f"{seconds:g} s. Restart it, and run the same command again."
                )
                self._patiently(lambda: self._check(joined), poll, seconds, silent)
        except (OSError, AttributeError) as error:  # the client drops its `scheduler` when it goes
            raise self._lost() from error

        self._last_roll_call = now = time.monotonic()
        if self._workers:
            self._last_had_workers = now
        elif launcher.failure:
            raise launcher.failure
        elif now - self._last_had_workers > launcher.worker_seconds:
            raise RunError(
                f"{launcher} has had no workers for {launcher.worker_seconds:g} s. Start some, or "
                "raise --cluster-timeout, and run the same command again." + launcher.worker_needs
            )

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
        faults = self.client.run(_first_unseen, self._files, workers=workers, on_error="return")
        for address, fault in faults.items():
            if fault is not None and not isinstance(fault, OSError):
                raise InputError(f"The worker at {address} {fault}")
        for address, answer in self.client.run(
            is_compiled, workers=workers, on_error="return"
        ).items():
            if isinstance(answer, InputError):
                raise InputError(f"On the worker at {address}, {answer}")
            if answer is (not is_compiled()):
                self._on_other_kernels.add(address)
        self._checked.update(workers)

    def _patiently(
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


def _first_unseen(files: Sequence[Watched]) -> str | None:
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
