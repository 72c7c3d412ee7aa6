"""Kills `streampca reduce` at seeded random moments, and checks every rerun's bits.

    python scripts/kill_and_resume.py --kills 100

Each trial kills a job, perhaps kills its rerun as well, and then lets it finish. All the while a
watcher reads the outputs: each must be absent, the previous one, or the finished one.
"""

import argparse
import hashlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil

ROWS, COLUMNS = 600_000, 96
Digests = dict[str, str]


def digest(path: Path) -> str | None:
    """Of a file or a folder. None if it is absent, or was replaced while it was being read."""
    with suppress(FileNotFoundError):
        inode = path.stat().st_ino
        total = hashlib.sha256()
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                total.update(file.name.encode() + file.read_bytes())
        if path.stat().st_ino == inode:
            return total.hexdigest()
    return None


def visible(folder: Path) -> Digests:
    found = {path.name: digest(path) for path in folder.iterdir() if path.name[0] != "."}
    return {name: value for name, value in found.items() if value}


class Job:
    """One form of the command, with what it gives when left alone."""

    def __init__(self, root: Path, suffix: str, flags: list[str]) -> None:
        self.folder, self._previous = root / "out", root / f"previous-{suffix}"
        self._command = [sys.executable, "-m", "streampca", "reduce", str(root / "data.h5")]
        self._command += ["-k", "8", "-o", f"scores.{suffix}", "--json", "--quiet"]
        self._command += ["--checkpoint-every", "0.05", *flags]
        self._previous.mkdir()
        subprocess.run(
            [*self._command, "--whiten"], cwd=self._previous, check=True, capture_output=True
        )
        self.previous = visible(self._previous)
        self.reset(replacing=False)
        done = subprocess.run(self._command, cwd=self.folder, check=True, capture_output=True)
        self.seconds = json.loads(done.stdout)["seconds"]
        self.expected = visible(self.folder)

    def reset(self, replacing: bool) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if replacing:
            shutil.copytree(self._previous, self.folder)
        self.folder.mkdir(exist_ok=True)
        self._flags = ["--overwrite"] * replacing

    def run(self, kill_after: float | None) -> dict | None:
        """The summary, or None if it was killed. The clock starts once it has a work folder."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*self._command, *self._flags], cwd=self.folder, **pipes) as process:
            started = None
            while process.poll() is None:
                self.check_visible()
                if started is None and self._has_lock_open(process.pid):
                    started = time.monotonic()
                if started and kill_after is not None and time.monotonic() - started >= kill_after:
                    process.kill()
                time.sleep(0.002)
            self.check_visible()
            return None if process.returncode < 0 else json.loads(process.stdout.read())

    def check_visible(self) -> None:
        for name, value in visible(self.folder).items():
            if value not in (self.expected.get(name), self.previous.get(name)):
                sys.exit(f"FAILED: a partial {name} was visible")

    def _has_lock_open(self, pid: int) -> bool:
        with suppress(psutil.Error):
            return any(file.path.endswith("lock") for file in psutil.Process(pid).open_files())
        return False


def trial(job: Job, dice: random.Random, tally: Counter) -> None:
    job.reset(replacing=dice.random() < 0.5)
    for _ in range(dice.choice([1, 1, 2])):
        if summary := job.run(dice.uniform(0, 1.1 * job.seconds)):
            break  # it finished first
        tally["kills"] += 1
    else:
        summary = job.run(None)
        if "error" not in summary:
            tally[stage_of(summary)] += 1
    if "error" in summary and "already exists" in summary["error"]:
        tally["were complete already"] += 1
    elif "error" in summary or summary["warnings"]:
        sys.exit(f"FAILED: {summary}")
    if visible(job.folder) != job.expected:
        sys.exit("FAILED: the rerun's bits differ")
    if len(list(job.folder.iterdir())) != len(job.expected):
        sys.exit(f"FAILED: files were left behind: {list(job.folder.iterdir())}")


def stage_of(summary: dict) -> str:
    if summary["rows_read"] == ROWS:
        return "started again"
    if summary["rows_read"]:
        return "resumed in pass 1"
    return "resumed in pass 2" if summary["rows_written"] else "resumed while publishing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--formats", nargs="+", default=["zarr", "h5", "npy"])
    parser.add_argument("--scheduler", help="run the jobs on this Dask cluster")
    arguments = parser.parse_args()

    dice, tally = random.Random(arguments.seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        data = np.random.default_rng(arguments.seed).integers(999, size=(ROWS, COLUMNS), dtype="i2")
        with h5py.File(root / "data.h5", "w") as file:
            file.create_dataset("X", data=data, chunks=(7001, 32), compression=1)
        flags = ["--scheduler", arguments.scheduler] if arguments.scheduler else []
        jobs = [Job(root, suffix, flags) for suffix in arguments.formats]
        while tally["kills"] < arguments.kills:
            trial(dice.choice(jobs), dice, tally)
    kills = tally.pop("kills")
    stages = ", ".join(f"{count} {stage}" for stage, count in sorted(tally.items()))
    print(f"{kills} kills, and identical bits every time. Of the last reruns, {stages}.")


if __name__ == "__main__":
    main()
