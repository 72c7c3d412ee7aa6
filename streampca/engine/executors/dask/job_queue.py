"""This module starts workers through a batch system, as a `--cluster` file describes them."""

import asyncio
import importlib
import inspect
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta

from streampca import wording
from streampca.engine.executors.dask.launchers import LOOPBACK, Launcher, quiet_logs, slot_bytes
from streampca.errors import InputError, RunError, missing_extra
from streampca.storage.toml_files import read_toml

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
        settings = dict(self._settings)
        # The workers must reach the scheduler, but nobody needs to reach its dashboard.
        scheduler = {"dashboard_address": f"{LOOPBACK}:0"}
        settings["scheduler_options"] = scheduler | settings.get("scheduler_options", {})
        security = distributed.Security()
        if security.require_encryption:
            settings.setdefault("security", security)
        with quiet_logs():
            try:
                cluster = self._regrouping_class()(job_cls=self._reporting_job_class(), **settings)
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

    def _reporting_job_class(self) -> type:
        """Return a job class that records the batch system's refusal of a job as `failure`.

        By itself, dask-jobqueue only logs the refusal, and goes on waiting for the job.
        """
        job_class = self._class.job_cls

        async def start(job: Any) -> None:
            try:
                await job_class.start(job)
            except (OSError, RuntimeError, ValueError) as error:
                self.failure = self._not_started(error)
                raise

        return type(job_class.__name__, (job_class,), {"start": start})

    def _checked_job(self) -> Any:
        """Check the settings, and return a job as dask-jobqueue would make it, not started."""
        job_keys = _keywords(self._class.job_cls)
        known = job_keys | _keywords(self._class) - {"n_workers", "asynchronous", "loop", "job_cls"}
        for key in self._settings.keys() - known:
            guess = wording.did_you_mean(key, [*known, "kind", "jobs"])
            remedy = guess or "See dask-jobqueue's options."
            raise InputError(f"{self._path} has an unknown key {key!r}. {remedy}")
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
