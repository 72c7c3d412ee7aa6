"""Runs the contestants in turn, each in its own process, and prints a table for each workload."""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmark.cluster import report_overheads, running_cluster
from benchmark.contestants import CONTESTANTS, ON_A_CLUSTER, ON_SPARSE_DATA
from benchmark.coordinator import report_coordinator
from benchmark.everyday import JOBS
from benchmark.large import LARGE_JOBS, run_large_jobs
from benchmark.nightly import report_nights
from benchmark.one_row import report_one_row
from benchmark.other_jobs import OTHER_JOBS
from benchmark.races import report_races
from benchmark.ratios import EXACT, peers, report
from benchmark.running import Tally, run_once
from benchmark.scaling import SCALING
from benchmark.workloads import WORKLOADS, Workload, reference_variances

_CLOSE = 1.3  # only peers within this factor of the fastest of their accuracy run more than once


def prepare(workload: Workload, folder: Path) -> np.ndarray:
    """Make the workload unless it is there, and return its reference variances."""
    reference = workload.path(folder).with_suffix(".reference.npy")
    if not reference.exists():
        print(f"Making {workload.path(folder)}", file=sys.stderr)
        workload.write(folder)
        np.save(reference, reference_variances(workload.path(folder)))
    return np.load(reference)


def is_worth_running(name: str, tallies: dict[str, Tally]) -> bool:
    tally, everyone = tallies[name], peers(tallies)
    if tally.failure or name not in everyone or (name == "scanpy" and "floor" not in tallies):
        return not tally.failure
    rivals = peers(tallies, EXACT) if tally.error <= EXACT else everyone
    return tally.median <= _CLOSE * min(rivals.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS | ON_A_CLUSTER)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, help="time these or all everyday jobs")
    parser.add_argument(
        "--other-jobs", nargs="*", choices=OTHER_JOBS, help="time these or all steps and verbs"
    )
    parser.add_argument("--seed", type=int, default=0, help="from which their shapes are drawn")
    parser.add_argument("--cluster", action="store_true", help="compare on a running Dask cluster")
    parser.add_argument("--tls", action="store_true", help="give that cluster TLS")
    parser.add_argument("--large", nargs="+", choices=LARGE_JOBS, help="run whole jobs instead")
    parser.add_argument("--nightly", action="store_true", help="time a nightly job instead")
    parser.add_argument("--coordinator", action="store_true", help="feed 2,000 sleeping cores")
    parser.add_argument("--scaling", nargs="+", choices=SCALING, help="needs 30 GB of disk")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the fits in")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--data", type=Path, default=Path("bench-data"), help="about 5 GB")
    arguments = parser.parse_args()

    arguments.data.mkdir(parents=True, exist_ok=True)
    for named, known in ((arguments.jobs, JOBS), (arguments.other_jobs, OTHER_JOBS)):
        if named is not None:
            sizes = arguments.seed, arguments.scale, arguments.repeats
            report_races(named or list(known), arguments.data, *sizes)
    if arguments.jobs is not None or arguments.other_jobs is not None:
        return
    if arguments.nightly or arguments.coordinator:
        with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
            (report_nights if arguments.nightly else report_coordinator)(
                Path(folder), arguments.scale
            )
        return
    for name in arguments.scaling or ():
        with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
            SCALING[name](Path(folder), arguments.scale)
    if arguments.large:
        run_large_jobs(arguments.large, arguments.data, arguments.scale)
    if arguments.large or arguments.scaling:
        return
    results = {}
    for name in arguments.workloads:
        usual = ON_SPARSE_DATA if name == "sparse" else CONTESTANTS
        contestants = arguments.contestants or (ON_A_CLUSTER if arguments.cluster else usual)
        workload = replace(WORKLOADS[name], rows=int(WORKLOADS[name].rows * arguments.scale))
        path, reference = workload.path(arguments.data), prepare(workload, arguments.data)
        results[name] = tallies = {contestant: Tally() for contestant in contestants}
        with running_cluster(arguments.tls) if arguments.cluster else nullcontext() as client:
            for _ in range(arguments.repeats):  # in turn, so that a noisy minute hits all alike
                for contestant, tally in tallies.items():
                    if is_worth_running(contestant, tallies):
                        run_once(contestant, path, reference, tally, arguments.timeout)
            report(workload, tallies)
            if client:
                report_overheads(path, client)
        sys.stdout.flush()
    if not (arguments.cluster or arguments.contestants):
        report_one_row()
    if arguments.chart:
        from benchmark.chart import draw

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
