"""Timing the everyday jobs against their peers, each job in a process of its own."""

import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmark.everyday import JOBS, Bench, Race
from benchmark.other_jobs import OTHER_JOBS
from benchmark.slow_bucket import slow_bucket

ALL_JOBS = JOBS | OTHER_JOBS

_REST_SECONDS = 0.15  # for which idle BLAS threads go on spinning


@contextmanager
def race_of(name: str, folder: Path, seed: int, scale: float) -> Iterator[Race]:
    """Make a job's data in a temporary folder, which is also served as a bucket."""
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as root, slow_bucket(Path(root)):
        (own := Path(root, "bench")).mkdir()
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        race = ALL_JOBS[name][2](Bench(own, "s3://bench", random, scale))
        os.sync()  # or writing the data back would compete with the runs
        yield race


def seconds_of(name: str, folder: Path, seed: int, scale: float, repeats: int) -> list[float]:
    """Return streampca's median time and its peer's, after a run of each in which they agree."""
    warnings.simplefilter("ignore")
    with race_of(name, folder, seed, scale) as race:
        ours, theirs = np.asarray(race.ours()), np.asarray(race.peer())
        np.testing.assert_allclose(ours, theirs, 0, race.tolerance * np.abs(theirs).max())
        times: list[list[float]] = [[], []]
        for _ in range(repeats):  # in turn, so that a noisy minute hits both alike
            for own, function in zip(times, (race.ours, race.peer), strict=True):
                os.sync()  # or one's flush would write what the other left in the cache
                time.sleep(_REST_SECONDS)
                started = time.perf_counter()
                for _ in range(race.calls):
                    function()
                own.append((time.perf_counter() - started) / race.calls)
    return list(map(statistics.median, times))


def report_races(names: Sequence[str], folder: Path, seed: int, scale: float, repeats: int) -> None:
    print(
        "| Job | Peer | streampca, ms | Peer, ms | Speed over the peer's |\n|---|---|--:|--:|--:|"
    )
    ratios = []
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ours, peer = process.submit(seconds_of, name, folder, seed, scale, repeats).result()
        ratios.append(peer / ours)
        times = (f"{1e3 * each:,.{2 if each < 0.01 else 0}f}" for each in (ours, peer))
        print("|", " | ".join([*ALL_JOBS[name][:2], *times, f"{ratios[-1]:.2f}"]), "|", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")
