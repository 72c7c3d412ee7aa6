"""Timing one contestant in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmark.contestants import SINGLE_THREADED_BLAS


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    error: float = 0.0
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> str:
        return (
            f"{min(self.seconds):.2f} to {max(self.seconds):.2f}" if self.seconds[1:] else "one run"
        )


def warm_the_page_cache(path: Path) -> None:
    """Before every run: a peer that takes gigabytes, or an idle minute, can push the file out."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb", buffering=0) as stream:
                while stream.read(1 << 20):
                    pass


def run_once(
    name: str, path: Path, reference: np.ndarray, tally: Tally, timeout: float, warm: bool = True
) -> None:
    if warm:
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
