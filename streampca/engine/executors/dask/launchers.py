"""A job can start a Dask cluster here, join a running one, or be handed a client."""

import json
import logging
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import dask
import distributed

from streampca.engine import machine
from streampca.engine.executors.dask.security import LOOPBACK, ONLY_HEALTH_CHECKS, cluster_security
from streampca.engine.interrupts import children_shielded
from streampca.errors import InputError, RunError
from streampca.storage.disk import temporary_folder
from streampca.storage.places import redacted_location

DEFAULT_TIMEOUT_SECONDS = 30.0

_WORKER_OWN_BYTES = 170_000_000  # Python, Dask, NumPy, SciPy, h5py and zarr
_SHARE_OF_MEMORY_LIMIT = 0.75  # a worker pauses at 80%


def slot_bytes(memory_limit: int | None, threads: int, budget_bytes: int | None) -> int:
    """Return what each thread of a worker may take, under the worker's limit and `--memory`."""
    limits = (int((memory_limit or 0) * _SHARE_OF_MEMORY_LIMIT), budget_bytes)
    return (min(filter(None, limits), default=2**62) - _WORKER_OWN_BYTES) // threads


class Launcher(ABC):
    """A launcher is one way to get a cluster. Its `str()` names that, to open a sentence."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self.answer_seconds = self.worker_seconds = timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        self.lost = False
        self.worker_needs = ""  # a sentence on what may keep workers from starting
        self.failure: RunError | None = None  # why workers will not come

    @abstractmethod
    def connect(self) -> AbstractContextManager[Any]:
        """Return a context that gives a `distributed.Client`, and closes whatever it started."""

    def capacity(self, budget_bytes: int | None) -> tuple[int, int] | None:
        """Return what `Connection.capacity` does, if that is known without starting anything."""
        return None

    @contextmanager
    def _own_client(self, cluster: Any) -> Iterator[Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            client = distributed.Client(cluster, timeout=self.answer_seconds, set_as_default=False)
        try:
            yield client
        finally:
            with suppress(Exception):  # the job's own outcome is the one to report
                client.close(timeout=1 if self.lost else 5)


class GivenClient(Launcher):
    """This launcher uses the caller's own client, and leaves it open."""

    def __init__(self, client: Any, timeout_seconds: float | None) -> None:
        super().__init__(timeout_seconds)
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise InputError("client must be a synchronous distributed.Client. Give one.")
        self._client = client

    def __str__(self) -> str:
        return "The client's scheduler"

    def connect(self) -> AbstractContextManager[Any]:
        return nullcontext(self._client)


class RunningCluster(Launcher):
    """This launcher joins a running scheduler, by its address or its scheduler file."""

    def __init__(self, name: str, timeout_seconds: float | None) -> None:
        super().__init__(timeout_seconds)
        is_address = "://" in name or name.rpartition(":")[2].isdecimal()
        self._name = name
        self._file = None if is_address else Path(name)

    def __str__(self) -> str:
        return f"The scheduler {'in' if self._file else 'at'} {redacted_location(self._name)}"

    @contextmanager
    def connect(self) -> Iterator[Any]:
        address = self._address()
        with quiet_logs(), ExitStack() as exits:
            try:
                client = exits.enter_context(self._own_client(address))
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise RunError(
                    f"{self} could not be reached within {self.answer_seconds:g} s "
                    f"({type(error.__cause__ or error).__name__}). Check that it is running, its "
                    "address, and Dask's TLS settings."
                ) from error
            yield client

    def _address(self) -> str:
        if self._file is None:
            return self._name
        # A job script starts the scheduler and this together, so the file may be on its way.
        deadline = time.monotonic() + self.answer_seconds
        while True:
            with suppress(OSError, ValueError, KeyError, TypeError):
                return str(json.loads(self._file.read_bytes())["address"])
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self._file} did not turn up as a scheduler file within "
                    f"{self.answer_seconds:g} s. Give --scheduler local, an address, or the file "
                    "that `dask scheduler --scheduler-file` writes."
                )
            time.sleep(0.1)


class LocalProcesses(Launcher):
    """This launcher starts a cluster on this machine, which speaks TLS on loopback."""

    def __init__(self, workers: int, work: Path | None, timeout_seconds: float | None) -> None:
        super().__init__(timeout_seconds)
        self._workers, self._work = workers, work

    def __str__(self) -> str:
        return "The local cluster"

    def capacity(self, budget_bytes: int | None) -> tuple[int, int]:
        share = machine.usable_memory() // (self._workers + 1)
        return self._workers, slot_bytes(None, 1, budget_bytes or share)

    @contextmanager
    def connect(self) -> Iterator[Any]:
        with (
            quiet_logs(),
            environment_restored(),
            temporary_folder(self._work) as scratch,
            dask.config.set({"temporary-directory": str(scratch)} | ONLY_HEALTH_CHECKS),
            ExitStack() as exits,
        ):
            # Ctrl-C reaches the whole process group, and the workers hold what is to be saved.
            # They end with this process in any case.
            with children_shielded():
                cluster = distributed.LocalCluster(
                    n_workers=self._workers,
                    threads_per_worker=1,
                    memory_limit=0,  # the plan keeps to the budget
                    host=LOOPBACK,
                    scheduler_port=0,
                    dashboard_address=f"{LOOPBACK}:0",
                    scheduler_kwargs={"dashboard": False},
                    security=cluster_security(),
                    silence_logs=logging.CRITICAL,
                )
                client = exits.enter_context(self._own_client(exits.enter_context(cluster)))
            yield client


@contextmanager
def environment_restored() -> Iterator[None]:
    """Restore the environment variables afterwards, since Dask's nannies set thread limits."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def quiet_logs() -> Iterator[None]:
    """Silence Dask's logs, so that a failure reaches the user as one message, not as tracebacks."""
    parts = ("distributed.client", "distributed.scheduler", "distributed.core")
    loggers = [logging.getLogger(name) for name in ("distributed", "tornado", "asyncio", *parts)]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
