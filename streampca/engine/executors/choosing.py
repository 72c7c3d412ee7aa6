"""This module chooses a job's executor. It imports Dask only if that is used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streampca.engine import machine
from streampca.engine.executors.executor import Executor
from streampca.engine.executors.threads import Threads
from streampca.io.sources.dask_blocks import DaskSource
from streampca.io.sources.source import Source, innermost
from streampca.options.table import Options


@contextmanager
def executor_for(
    options: Options, sources: Sequence[Source], work: Path | None = None
) -> Iterator[Executor]:
    """Yield the executor that the options ask for, and afterwards close whatever it started.

    A cluster is started or joined only once it is needed. `work` takes its scratch files.
    """
    cores = options.workers or machine.usable_cores()
    client = options.client if options.client is not None else _client_of(sources)
    if client is None and not (options.scheduler or options.cluster):
        yield Threads(cores)
        return

    from streampca.engine.executors.dask import launchers
    from streampca.engine.executors.dask.cluster import Cluster
    from streampca.engine.executors.dask.connection import Connection
    from streampca.engine.executors.dask.job_queue import JobQueue

    launcher: launchers.Launcher
    if options.cluster:
        launcher = JobQueue(options.cluster, options.cluster_timeout)
    elif options.scheduler == "local":
        launcher = launchers.LocalProcesses(cores, work, options.cluster_timeout)
    elif options.scheduler:
        launcher = launchers.RunningCluster(options.scheduler, options.cluster_timeout)
    else:
        launcher = launchers.GivenClient(client, options.cluster_timeout)
    with Connection(launcher, options.memory, options.workers) as connection:
        yield Cluster(connection)


def _client_of(sources: Sequence[Source]) -> Any:
    """Return the client, if any, on which Dask itself would compute the collections among these."""
    lazy = (each.blocks for each in map(innermost, sources) if isinstance(each, DaskSource))
    return next((each.client for each in lazy if each and each.client), None)
