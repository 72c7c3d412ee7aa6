"""One file a night: the whole command, with ten nights behind it and with a thousand."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import h5py

from benchmark.workloads import Workload

ROWS, COLUMNS, HISTORIES, REPEATS = 50_000, 256, (10, 1000), 11
_DISTINCT_FILES = 8  # the earlier days are hard links to these, under their own names


def report_nights(folder: Path, scale: float) -> None:
    nights = {max(int(history * scale), 1) + 1 for history in HISTORIES}
    jobs = {night: _job_before(night, folder) for night in sorted(nights)}
    runs: dict[int, list[tuple[float, dict]]] = {night: [] for night in jobs}
    for _ in range(REPEATS):  # in turn, so that a noisy minute hits both alike
        for night, job in jobs.items():
            shutil.rmtree(job / "out")
            shutil.copytree(job / "before", job / "out", copy_function=_link_unless_history)
            runs[night].append(_timed(job))
    print("| Night | Median s | Range | Rows read | Rows in the model |\n|--:|--:|--:|--:|--:|")
    for night, found in runs.items():
        seconds, summary = [each for each, _ in found], found[-1][1]
        spread = f"{statistics.median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {night} | {spread} | {summary['rows_read']:,} | {summary['rows']:,} |")


def _job_before(night: int, folder: Path) -> Path:
    """With that night's file waiting. All the earlier ones were taken in by one run."""
    job = folder / f"night-{night}"
    (job / "data").mkdir(parents=True)
    (job / "job.toml").write_text('inputs = ["data/day-*.h5"]\noutput = "out"\nn_components = 16')
    blocks = Workload("day", ROWS * (_DISTINCT_FILES + 1), COLUMNS, "contiguous").blocks(ROWS)
    *distinct, tonight = files = [job / f"{number}.h5" for number in range(_DISTINCT_FILES + 1)]
    for path, block in zip(files, blocks, strict=True):
        with h5py.File(path, "w") as file:
            file["X"] = block
    # No link is made after the run: it would change the ctime of every day that shares the file,
    # and the job would then look into each of those for an edit.
    for day in range(1, night):
        (job / "data" / f"day-{day}.h5").hardlink_to(distinct[day % _DISTINCT_FILES])
    _timed(job)
    shutil.copytree(job / "out", job / "before", copy_function=_link_unless_history)
    tonight.rename(job / "data" / f"day-{night}.h5")
    return job


def _link_unless_history(source: str, target: str) -> None:
    if source.endswith(".jsonl"):  # the one file that a run changes in place
        shutil.copyfile(source, target)
    else:
        Path(target).hardlink_to(source)


def _timed(job: Path) -> tuple[float, dict]:
    command = [sys.executable, "-m", "streampca", "run", job / "job.toml", "--json", "--quiet"]
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)
