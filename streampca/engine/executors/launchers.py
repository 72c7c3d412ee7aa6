"""The ways to get a Dask cluster: a given client, a scheduler, local processes or a batch system.

Whoever can speak to a Dask scheduler or worker can run code as its user, on loopback too. So a
cluster that we start speaks TLS, and serves only health checks over HTTP. Importing this module
imports `distributed`.
"""

import asyncio
import copy
import importlib
import inspect
import json
import logging
import os
import shlex
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta
from distributed import Security

from streampca import wording
from streampca.engine import machine
from streampca.engine.observer import children_shielded
from streampca.errors import InputError, RunError, missing_extra
from streampca.storage.disk import cache_folder, private_folder, temporary_folder
from streampca.storage.paths import read_toml
from streampca.storage.places import redacted_location

DEFAULT_TIMEOUT_SECONDS = 30.0

_WORKER_OWN_BYTES = 170_000_000  # Python, Dask, NumPy, SciPy, h5py and zarr
_SHARE_OF_MEMORY_LIMIT = 0.75  # a worker pauses at 80%

_KINDS = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "sge": "SGECluster",
    "lsf": "LSFCluster",
    "htcondor": "HTCondorCluster",
    "oar": "OARCluster",
    "moab": "MoabCluster",
}
_QUEUE_WAIT_SECONDS = 3600.0
_LOST_WORKER_TIMEOUT = "distributed.deploy.lost-worker-timeout"

LOOPBACK = "127.0.0.1"
WORKER_KEYS = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")  # attributes of `Security`

# Dask always serves HTTP, with no authentication. By default that shows logs and tracebacks.
ONLY_HEALTH_CHECKS = {
    f"distributed.{node}.http.routes": ["distributed.http.health"]
    for node in ("scheduler", "worker")
}


def slot_bytes(memory_limit: int | None, threads: int, budget_bytes: int | None) -> int:
    """Return what each thread of a worker may take, under the worker's limit and `--memory`."""
    limits = (int((memory_limit or 0) * _SHARE_OF_MEMORY_LIMIT), budget_bytes)
    return (min(filter(None, limits), default=2**62) - _WORKER_OWN_BYTES) // threads


class Launcher(ABC):
    """One way to get a cluster. Its `str()` names the cluster, to open a sentence."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self.answer_seconds = self.worker_seconds = timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        self.lost = False
        self.worker_needs = ""  # a sentence on what may keep workers from starting
        self.failure: RunError | None = None  # why workers will not come

    @abstractmethod
    def connect(self) -> AbstractContextManager[Any]:
        """Return a context that gives a `distributed.Client`, and closes whatever it started."""

    def capacity(self, budget_bytes: int | None) -> tuple[int, int] | None:
        """Return the tasks that can run at once and each one's bytes, if known in advance."""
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
    """Launcher that uses the caller's own client, and leaves it open."""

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
    """Launcher that joins a running scheduler, by its address or its scheduler file."""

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
    """Launcher that starts a cluster on this machine, which speaks TLS on loopback."""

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


class JobQueue(Launcher):
    """Launcher that keeps the batch jobs of a `--cluster` file running, with dask-jobqueue."""

    def __init__(self, path: Path, timeout_seconds: float | None) -> None:
        super().__init__(None)
        self.worker_seconds = timeout_seconds or _QUEUE_WAIT_SECONDS
        self._path = path
        self._settings = settings = read_toml(path)
        kind, self._jobs = str(settings.pop("kind", "")).lower(), settings.pop("jobs", None)
        if kind not in _KINDS:
            raise InputError(f"{path} needs a `kind`. Give one of {', '.join(_KINDS)}.")
        if type(self._jobs) is not int or self._jobs < 1:
            raise InputError(f"{path} needs `jobs`. Give the number of jobs to keep, 1 or more.")
        self._class = getattr(_import_jobqueue(), _KINDS[kind])
        self._example_job = self._checked_job()

    def __str__(self) -> str:
        return f"The cluster of {self._path}"

    def capacity(self, budget_bytes: int | None) -> tuple[int, int]:
        job = self._example_job
        processes, threads = job.worker_processes, job.worker_process_threads
        room = slot_bytes(job.worker_memory // processes, threads, budget_bytes)
        return self._jobs * processes * threads, room

    @contextmanager
    def connect(self) -> Iterator[Any]:
        with quiet_logs(), ExitStack() as keys:
            try:
                settings = self._settings | self._private_settings(keys)
                shows_all = settings["scheduler_options"]["dashboard"]
                with dask.config.set({} if shows_all else ONLY_HEALTH_CHECKS):
                    cluster = self._regrouping_class()(job_cls=self._job_class(), **settings)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                raise self._not_started(error) from error
            try:
                with self._own_client(cluster) as client:
                    # Adapting to a fixed number replaces jobs that end, as at their time limit.
                    cluster.adapt(minimum_jobs=self._jobs, maximum_jobs=self._jobs)
                    yield client
            finally:
                with suppress(Exception):  # it trips over a job that was never accepted
                    cluster.close()

    def _private_settings(self, keys: ExitStack) -> dict[str, Any]:
        """Return the settings that keep strangers out, with the file's own laid over them.

        Any keys that are written for the workers last as long as `keys`.
        """
        security = self._security()
        if security:
            if shared := self._setting("shared_temp_directory"):
                parent = Path(os.path.expandvars(shared)).expanduser().absolute()
            else:
                parent = private_folder(cache_folder())
            security = keys.enter_context(with_worker_keys_in_files(security, parent))
            self.worker_needs = (
                f" Jobs that do start must see the keys in {parent}. If they cannot, set "
                f"shared_temp_directory in {self._path}."
            )
        http = f"{LOOPBACK}:0"
        own_flags = self._setting("worker_extra_args") or self._setting("extra") or []
        return {
            "security": security,
            "scheduler_options": {"dashboard": False, "dashboard_address": http}
            | self._settings.get("scheduler_options", {}),
            "worker_extra_args": ["--no-dashboard", "--dashboard-address", http, *own_flags],
        }

    def _security(self) -> distributed.Security | None:
        """Return what the file's `security` asks for: our choice, its own keys, or none."""
        wanted = self._settings.get("security", True)
        if isinstance(wanted, dict):
            return distributed.Security(**{"require_encryption": True} | wanted)
        return cluster_security() if wanted else None

    def _setting(self, key: str) -> Any:
        """Return a setting from the file, or else from Dask's configuration for this queue."""
        section = self._example_job.config_name
        return self._settings.get(key) or dask.config.get(f"jobqueue.{section}.{key}", None)

    def _regrouping_class(self) -> type:
        """Return a cluster class that replaces a job of several workers once all are gone.

        Dask looks for a job of the lost worker's own name, and those are NAME-0, NAME-1 and so on.
        """
        base = self._class

        async def replace_if_empty(cluster: Any, job: str) -> None:
            await asyncio.sleep(parse_timedelta(dask.config.get(_LOST_WORKER_TIMEOUT)))
            workers = cluster.scheduler_info["workers"].values()
            is_running = cluster.status == distributed.Status.running and job in cluster.worker_spec
            if is_running and not any(each["name"].startswith(f"{job}-") for each in workers):
                await cluster.scale_down([job])  # and adapting then submits another

        def update(cluster: Any, event: str, address: Any) -> None:
            gone = cluster.scheduler_info["workers"].get(address) if event == "remove" else None
            if gone and gone["name"] not in cluster.worker_spec:
                cluster.loop.add_callback(
                    replace_if_empty, cluster, gone["name"].rpartition("-")[0]
                )
            base._update_worker_status(cluster, event, address)

        return type(base.__name__, (base,), {"_update_worker_status": update})

    def _job_class(self) -> type:
        """Return a job class that records the batch system's refusal of a job as `failure`.

        By itself, dask-jobqueue only logs the refusal, and goes on waiting for the job. It also
        writes the paths of the keys into the job's script unquoted.
        """
        job_class = self._class.job_cls

        def init(job: Any, *arguments: Any, security: Any = None, **settings: Any) -> None:
            quoted = copy.copy(security)
            for name in WORKER_KEYS if security else ():
                setattr(quoted, name, shlex.quote(str(getattr(security, name))))
            job_class.__init__(job, *arguments, security=quoted, **settings)

        async def start(job: Any) -> None:
            try:
                await job_class.start(job)
            except (OSError, RuntimeError, ValueError) as error:
                self.failure = self._not_started(error)
                raise

        return type(job_class.__name__, (job_class,), {"__init__": init, "start": start})

    def _checked_job(self) -> Any:
        """Check the settings, and return a job as dask-jobqueue would make it, not started."""
        job_keys = _keywords(self._class.job_cls)
        known = job_keys | _keywords(self._class) - {"n_workers", "asynchronous", "loop", "job_cls"}
        for key in self._settings.keys() - known:
            guess = wording.did_you_mean(key, [*known, "kind", "jobs"])
            remedy = guess or "See dask-jobqueue's options."
            raise InputError(f"{self._path} has an unknown key {key!r}. {remedy}")
        security, protocol = self._settings.get("security", True), self._settings.get("protocol")
        if not isinstance(security, bool | dict):
            raise InputError(
                f"{self._path}: security cannot be {type(security).__name__}. Give true, false, or "
                "a table of distributed.Security's keywords."
            )
        if security and protocol and not str(protocol).startswith(("tls", "wss")):
            raise InputError(
                f"{self._path} has the protocol {protocol!r}, over which anyone on the network "
                "could run code as you. Take it out. Or, if the network is yours alone, add "
                "security = false."
            )
        options = {
            key: self._settings[key] for key in self._settings.keys() & job_keys - {"security"}
        }
        try:
            return self._class.job_cls(f"tcp://{LOOPBACK}:0", **options | {"name": "example"})
        except Exception as error:  # it raises whatever its arithmetic on a bad value does
            cause = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"{self._path} is refused by dask-jobqueue: {cause}. Correct it."
            ) from error

    def _not_started(self, error: Exception) -> RunError:
        cause = " ".join(str(error).rpartition("stderr:")[2].split()).rstrip(".")
        return RunError(
            f"{self} could not be started: {cause}. Run this where jobs can be submitted, and "
            "check the file against the batch system's limits."
        )


def _import_jobqueue() -> Any:
    """Import dask-jobqueue, and take away its Ctrl-C handler, which exits with status 0."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        module = importlib.import_module("dask_jobqueue")
    except ImportError:
        raise missing_extra("--cluster", "jobqueue") from None
    if handler is not None and signal.getsignal(signal.SIGINT) != handler:
        signal.signal(signal.SIGINT, handler)
    return module


def _keywords(kind: type) -> set[str]:
    """Return the keywords that a class takes, with those of its bases in dask-jobqueue."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("dask_jobqueue"))
    parameters = (p for base in bases for p in inspect.signature(base).parameters.values())
    return {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - {"scheduler"}


def cluster_security() -> Security:
    """Return the keys in Dask's configuration, or else throw-away ones that are only in memory.

    The configuration counts only if it has every role's. A client's alone are for joining.
    """
    needed = "ca-file", "client.cert", "scheduler.cert", "worker.cert"
    if all(dask.config.get(f"distributed.comm.tls.{key}", None) for key in needed):
        return Security(require_encryption=True)
    throw_away: Security = Security.temporary()
    return throw_away


@contextmanager
def with_worker_keys_in_files(security: Security, parent: Path) -> Iterator[Security]:
    """Yield `security` with the workers' keys in a private folder, for a command line to name.

    The folder is made in `parent`, only if they are not files already, and deleted afterwards.
    """
    given = {name: getattr(security, name) or "" for name in WORKER_KEYS}
    in_memory = {name: text for name, text in given.items() if "\n" in text}
    if not in_memory:
        yield security
        return
    with temporary_folder(parent) as folder:
        for name, text in in_memory.items():
            (path := folder / f"{name}.pem").touch(0o600)
            path.write_text(text, encoding="ascii")
            setattr(security, name, str(path))
        yield security
