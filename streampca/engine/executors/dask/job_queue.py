"""This module starts workers through a batch system, as a `--cluster` file describes them."""

import asyncio
import copy
import importlib
import inspect
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta

from streampca import wording
from streampca.engine.executors.dask.launchers import Launcher, quiet_logs, slot_bytes
from streampca.engine.executors.dask.security import (
    LOOPBACK,
    ONLY_HEALTH_CHECKS,
    WORKER_KEYS,
    cluster_security,
    with_worker_keys_in_files,
)
from streampca.errors import InputError, RunError, missing_extra
from streampca.storage.disk import cache_folder, private_folder
from streampca.storage.paths import read_toml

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


class JobQueue(Launcher):
    """This launcher keeps a fixed number of batch jobs running, by means of dask-jobqueue."""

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
