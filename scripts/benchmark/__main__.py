"""Runs the contestants in turn, each in its own process, and prints a table for each workload."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from benchmark.cluster import report_overheads, running_cluster
from benchmark.contestants import CONTESTANTS, ON_A_CLUSTER, ON_SPARSE_DATA, SINGLE_THREADED_BLAS
from benchmark.large import LARGE_JOBS, run_large_jobs
from benchmark.nightly import report_nights
from benchmark.workloads import WORKLOADS, Workload, reference_variances

EXACT = 1e-12  # of the largest eigenvalue
_CLOSE = 1.3  # only the exact peers within this factor of the fastest run more than once


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    error: float = 0.0
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def prepare(workload: Workload, folder: Path) -> np.ndarray:
    """Make the workload unless it is there, and return its reference variances."""
    reference = workload.path(folder).with_suffix(".reference.npy")
    if not reference.exists():
        print(f"Making {workload.path(folder)}", file=sys.stderr)
        workload.write(folder)
        np.save(reference, reference_variances(workload.path(folder)))
    return np.load(reference)


def warm_the_page_cache(path: Path) -> None:
    """Before every run: a peer that takes gigabytes, or an idle minute, can push the file out."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb", buffering=0) as stream:
                while stream.read(1 << 20):
                    pass


def run_once(name: str, path: Path, reference: np.ndarray, tally: Tally, timeout: float) -> None:
    warm_the_page_cache(path)
    python = os.environ.get("BENCHMARK_SCANPY") if name == "scanpy" else sys.executable
    if not python:
        tally.failure = "not installed"
        return
    command = [python, "-m", "benchmark.contestants", name, str(path)]
    limits = {"OPENBLAS_NUM_THREADS": "1"} if name in SINGLE_THREADED_BLAS else {}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=os.environ | limits
        )
    except subprocess.TimeoutExpired:
        tally.failure = f"no result in {timeout:g} s"
        return
    if done.returncode:
        tally.failure = f"failed: {(done.stderr.splitlines() or [done.returncode])[-1]}"
        return
    result = json.loads(done.stdout.splitlines()[-1])
    tally.seconds.append(result["seconds"])
    tally.peak_bytes = max(tally.peak_bytes, result["peak"])
    tally.error = max(tally.error, np.abs(result["variances"] - reference).max() / reference[0])


def exact_peers(tallies: dict[str, Tally]) -> dict[str, float]:
    return {
        name: tally.median
        for name, tally in tallies.items()
        if tally.seconds and tally.error <= EXACT and not name.startswith("streampca")
    }


def is_worth_running(name: str, tallies: dict[str, Tally]) -> bool:
    tally = tallies[name]
    if tally.failure or not tally.seconds or name.startswith(("streampca", "scanpy")):
        return not tally.failure
    peers = exact_peers(tallies)
    return name in peers and peers[name] <= _CLOSE * min(peers.values())


def report(workload: Workload, tallies: dict[str, Tally]) -> None:
    print(f"\n### {workload.name}: {workload.rows:,} x {workload.columns} {workload.dtype}\n")
    print("| Contestant | Median s | Range | Peak MB | Error / λ₁ |\n|---|--:|--:|--:|--:|")
    for name, tally in tallies.items():
        if tally.failure:
            print(f"| {name} | {tally.failure} | | | |")
            continue
        spread = f"{min(tally.seconds):.2f} to {max(tally.seconds):.2f}"
        print(
            f"| {name} | {tally.median:.2f} | {spread if len(tally.seconds) > 1 else 'one run'} "
            f"| {tally.peak_bytes / 1e6:,.0f} | {tally.error:.0e} |"
        )
    peers, ours = exact_peers(tallies), tallies.get("streampca")
    if ours and ours.seconds and ours.error <= EXACT and peers:
        best = min(peers, key=peers.__getitem__)
        ratio = peers[best] / ours.median
        print(f"\nstreampca runs at {ratio:.2f}× the speed of the fastest exact peer, {best}.")
    if ours and ours.seconds and "scanpy" in tallies and tallies["scanpy"].seconds:
        print(f"\nIt runs at {tallies['scanpy'].median / ours.median:.2f}× the speed of scanpy.")
    loops = [tallies.get(name) for name in ("sklearn-incremental", "streampca-partial-fit")]
    if all(tally and tally.seconds for tally in loops):
        ratio = loops[0].median / loops[1].median
        print(f"\nIts partial_fit loop runs at {ratio:.1f}× the speed of IncrementalPCA's.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS | ON_A_CLUSTER)
    parser.add_argument("--cluster", action="store_true", help="compare on a running Dask cluster")
    parser.add_argument("--large", nargs="+", choices=LARGE_JOBS, help="run whole jobs instead")
    parser.add_argument("--nightly", action="store_true", help="time a year of nights instead")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--data", type=Path, default=Path("bench-data"), help="about 4 GB")
    arguments = parser.parse_args()

    arguments.data.mkdir(parents=True, exist_ok=True)
    if arguments.nightly:
        with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
            report_nights(Path(folder), arguments.scale)
        return
    if arguments.large:
        run_large_jobs(arguments.large, arguments.data, arguments.scale)
        return
    for name in arguments.workloads:
        usual = ON_SPARSE_DATA if name == "sparse" else CONTESTANTS
        contestants = arguments.contestants or (ON_A_CLUSTER if arguments.cluster else usual)
        workload = replace(WORKLOADS[name], rows=int(WORKLOADS[name].rows * arguments.scale))
        path, reference = workload.path(arguments.data), prepare(workload, arguments.data)
        tallies = {contestant: Tally() for contestant in contestants}
        with running_cluster() if arguments.cluster else nullcontext() as client:
            for _ in range(arguments.repeats):  # in turn, so that a noisy minute hits all alike
                for contestant, tally in tallies.items():
                    if is_worth_running(contestant, tallies):
                        run_once(contestant, path, reference, tally, arguments.timeout)
            report(workload, tallies)
            if client:
                report_overheads(path, client)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
