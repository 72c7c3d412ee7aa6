"""A running cluster for the contestants, and what checkpoints cost on it."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import distributed

import streampca
from benchmark.workloads import components_of
from streampca.engine.executors.launchers import environment_restored
from streampca.engine.machine import usable_cores
from streampca.engine.passes.summing import MergeTree


@contextmanager
def running_cluster(tls: bool = False) -> Iterator[Any]:
    """One single-threaded worker a core. Contestants find it in BENCHMARK_SCHEDULER."""
    security = distributed.Security.temporary() if tls else distributed.Security()
    if tls:  # where the contestants' clients look for keys
        client_keys = {"CA_FILE": security.tls_ca_file, "CLIENT__CERT": security.tls_client_cert}
        for name, text in (client_keys | {"CLIENT__KEY": security.tls_client_key}).items():
            os.environ[f"DASK_DISTRIBUTED__COMM__TLS__{name}"] = text
    with environment_restored():  # or the peers would inherit its thread limits
        cluster = distributed.LocalCluster(
            n_workers=usable_cores(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            security=security,
            silence_logs=logging.ERROR,
        )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        os.environ["BENCHMARK_SCHEDULER"] = cluster.scheduler_address
        ours = "streampca.engine.executors.cluster", "streampca.io.readers.zarr"
        client.run(exec, f"import {', '.join(ours)}, dask_ml")
        yield client


def report_overheads(path: Path, client: Any) -> None:
    """Timed directly, since a difference of two noisy runs could not show a share so small."""
    for name, options in (("threads", {}), ("Dask", {"client": client})):
        with (
            _timed(MergeTree, "save") as saves,
            tempfile.TemporaryDirectory(dir=path.parent) as out,
        ):
            _fit(path, output=f"{out}/model.h5", checkpoint_every=0.5, **options)
        mean = statistics.mean(saves)
        print(
            f"\nA checkpoint on {name} holds up the coordinator for {1e3 * mean:.0f} ms (mean of "
            f"{len(saves)}): {mean / 60:.2%} of the default interval."
        )


def _fit(path: Path, **options: Any) -> None:
    streampca.fit(path, n_components=components_of(path), quiet=True, **options)


@contextmanager
def _timed(owner: type, name: str) -> Iterator[list[float]]:
    seconds, real = [], getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = real(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    with patch.object(owner, name, timed):
        yield seconds
