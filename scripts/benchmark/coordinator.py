"""How many cores one client and scheduler can feed.

The coordinator and Dask are real. The data is files full of holes, and a worker's threads sleep for
as long as their rows would take, so that two cores can stand in for two thousand.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask
import distributed
import numpy as np
from numpy.lib.format import open_memmap

import streampca
from streampca.engine.executors.cluster import Cluster
from streampca.engine.executors.launchers import environment_restored, quiet_logs
from streampca.engine.passes.summing import MergeTree, SummingTask

_COLUMNS, _FILES, _FILE_BYTES = 768, 100, 10**12
_SECONDS_A_ROW = 2 * 2.85 / 400_000  # of one core, on the embeddings workload
_WORKERS, _THREADS = 20, 100
_IDLE_SECONDS = 10


class _SummedError(Exception):
    """The pass is over, and there is nothing to solve."""


def report_coordinator(folder: Path, scale: float) -> None:
    rows = int(scale * _FILE_BYTES) // (4 * _COLUMNS)
    for index in range(_FILES):
        open_memmap(folder / f"{index}.npy", "w+", np.float32, (rows, _COLUMNS))
    # Dask's profiler samples every thread a hundred times a second, which two cores cannot do.
    with environment_restored(), dask.config.set({"distributed.worker.profile.enabled": False}):
        cluster = distributed.LocalCluster(
            n_workers=_WORKERS,
            threads_per_worker=_THREADS,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        )
    with quiet_logs(), cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.run(_sleep_instead)
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        idling = (time.process_time() - before) / _IDLE_SECONDS
        planning, seconds, busy, tasks = _timed_pass(folder, client)
    cores, ideal = _WORKERS * _THREADS, _FILES * rows * _SECONDS_A_ROW
    print(
        f"{_FILES * rows * _COLUMNS * 4 / 1e12:.0f} TB on {cores:,} cores, in {tasks:,} tasks: "
        f"{planning:.0f} s to plan and {seconds:.0f} s to sum, in which the cores are "
        f"{ideal / cores / seconds:.0%} busy. The client and the scheduler take "
        f"{busy / seconds:.0%} of a core, of which {idling:.0%} is idling: "
        f"{1e3 * (busy - idling * seconds) / tasks:.1f} ms a task, with its merge."
    )


def _timed_pass(folder: Path, client: Any) -> tuple[float, float, float, int]:
    """Return the seconds before the pass and in it, this process's CPU in it, and its tasks."""
    called, marks = time.perf_counter(), []

    def mark(*_: object) -> None:
        marks[1:] = [(time.perf_counter(), time.process_time())]

    with (
        patch.object(MergeTree, "finish", side_effect=_SummedError),
        patch.object(Cluster, "_portable", autospec=True, side_effect=Cluster._portable) as sent,
        suppress(_SummedError),
    ):
        streampca.fit(f"{folder}/*.npy", n_components=32, client=client, progress=mark, quiet=True)
    (started, cpu_before), (ended, cpu_after) = marks
    return started - called, ended - started, cpu_after - cpu_before, sent.call_count


def _sleep_instead() -> None:
    def worker(task: SummingTask, workplace: Any) -> Any:
        def sleep(subtree: Any) -> streampca.Moments:
            time.sleep(subtree.rows * _SECONDS_A_ROW)
            workplace.advance(subtree.rows)
            return streampca.Moments.of(np.eye(2))

        return sleep

    SummingTask.worker = worker
