"""One workload's tallies as a table, and as streampca's speed over each peer's."""

import math

from benchmark.running import Tally
from benchmark.workloads import Workload

EXACT = 1e-12  # of the largest eigenvalue
_NO_FITS = ("floor", "dask-scores")


def peers(tallies: dict[str, Tally], most_error: float = math.inf) -> dict[str, float]:
    return {
        name: tally.median
        for name, tally in tallies.items()
        if tally.seconds and tally.error <= most_error
        if not name.startswith(("streampca", *_NO_FITS))
    }


def speedups(tallies: dict[str, Tally]) -> dict[str, tuple[float, str]]:
    """For each measure that was run: how many times as fast streampca is, and as what."""
    exact, everyone = peers(tallies, EXACT), peers(tallies)
    fastest = min(everyone, key=everyone.__getitem__, default="")
    pairs = {
        "float64 fit": ("streampca", min(exact, key=exact.__getitem__, default="")),
        "against any peer": ("streampca", fastest),
        "against scanpy": ("streampca", "scanpy"),
        "against the floor": ("streampca", "floor"),
        "mixed fit": ("streampca-mixed", fastest),
        "pass 2": ("streampca-scores", "dask-scores"),
        "partial_fit": ("streampca-partial-fit", "sklearn-incremental"),
        "all threads": ("streampca", "streampca-one-thread"),
    }
    timed = {name: tally.median for name, tally in tallies.items() if tally.seconds}
    return {
        measure: (timed[other] / timed[ours], other)
        for measure, (ours, other) in pairs.items()
        if ours in timed and other in timed
    }


def report(workload: Workload, tallies: dict[str, Tally]) -> None:
    print(f"\n### {workload.name}: {workload.rows:,} x {workload.columns} {workload.dtype}\n")
    print("| Contestant | Median s | Range | Peak MB | Error / λ₁ |\n|---|--:|--:|--:|--:|")
    for name, tally in tallies.items():
        if tally.failure:
            print(f"| {name} | {tally.failure} | | | |")
            continue
        error = "" if name == "floor" else f"{tally.error:.0e}"
        peak = f"{tally.peak_bytes / 1e6:,.0f}"
        print(f"| {name} | {tally.median:.2f} | {tally.spread} | {peak} | {error} |")
    print()
    if "streampca" in tallies and tallies["streampca"].error > EXACT:
        print(f"streampca's error is over {EXACT:g}, so its times do not count.")
        return
    for measure, (ratio, other) in speedups(tallies).items():
        print(f"{measure}: {ratio:.2f}× the speed of {other}")
