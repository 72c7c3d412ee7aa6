"""Kills `reduce` and nightly runs at seeded random moments, and checks every rerun's bits.

    python scripts/kill_and_resume.py --kills 1000

Each trial kills a job, perhaps kills its rerun as well, and then lets it finish. All the while a
watcher reads the outputs: each must be absent, the previous one, or the finished one.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

ROWS, COLUMNS = 200_000, 96
Digests = dict[str, str]

# Jobs are forked with their imports done, so that nearly every kill falls within their work.
PROCESSES = multiprocessing.get_context("forkserver")
IMPORTS = ["streampca." + name for name in ("api", "cli.commands", "cli.terminal", "nightly.night")]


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


def command(arguments: list[str], root: Path) -> None:
    from streampca.cli.commands import app

    os.chdir(root)
    with Path("summary.json").open("w") as sys.stdout, Path(os.devnull).open("w") as sys.stderr:
        app([*arguments, "--json", "--quiet"])


class Job:
    """One command, with the outputs that it starts from and those that it gives when left alone."""

    outputs = ("[!.]*",)

    def __init__(self, root: Path, name: str, arguments: list[str]) -> None:
        self.root, self.folder, self._arguments, self._flags = root, root / "out", arguments, []
        self._before, self.previous, self.expected = root / f"before-{name}", {}, {}
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.prepare()
        self.previous = self.visible()
        shutil.copytree(self.folder, self._before)
        self.reset(replacing=True)
        started = time.monotonic()
        self.run(None)
        self.seconds, self.expected = time.monotonic() - started, self.visible()

    def prepare(self) -> None:
        """Make the outputs that are to be replaced."""
        self._flags = ["--whiten"]
        self.run(None)

    def reset(self, replacing: bool) -> None:
        shutil.rmtree(self.folder)
        shutil.copytree(self._before, self.folder) if replacing else self.folder.mkdir()
        self._flags = ["--overwrite"] if replacing else []

    def visible(self) -> Digests:
        paths = (path for pattern in self.outputs for path in self.folder.glob(pattern))
        found = {str(path.relative_to(self.folder)): digest(path) for path in paths}
        return {name: value for name, value in found.items() if value}

    def run(self, kill_after: float | None) -> dict | None:
        """Return the summary, or None if it was killed."""
        job = PROCESSES.Process(target=command, args=([*self._arguments, *self._flags], self.root))
        job.start()
        if kill_after is not None:
            job.join(kill_after)
            job.kill()
        while job.is_alive():
            self.check_visible()
            job.join(0.02)
        self.check_visible()
        return None if job.exitcode < 0 else json.loads((self.root / "summary.json").read_text())

    def check_visible(self) -> None:
        for name, value in self.visible().items() if self.expected else ():
            if value not in (self.expected.get(name), self.previous.get(name)):
                sys.exit(f"FAILED: a partial {name} was visible")

    def check_finished(self, summary: dict) -> str:
        """Return how far the killed runs had come."""
        if len(list(self.folder.iterdir())) != len(self.expected):
            sys.exit(f"FAILED: files were left behind: {list(self.folder.iterdir())}")
        if "already exists" in summary.get("error", ""):
            return "were complete already"
        if "error" in summary or summary["warnings"]:
            sys.exit(f"FAILED: {summary}")
        if summary["rows_read"]:
            return "started again" if summary["rows_read"] == ROWS else "resumed in pass 1"
        return "resumed in pass 2" if summary["rows_written"] else "resumed while publishing"


class Night(Job):
    """The second night of a job whose first input is archived, and so cannot be read again."""

    outputs = ("model.h5", "models/*", "scores/*")

    def prepare(self) -> None:
        settings = 'inputs = "day-*.h5"\noutput = "out"\nn_components = 8\nkeep_missing = true\n'
        (self.root / "job.toml").write_text(settings + "checkpoint_every = 0.02")
        write_input(self.root / "day-1.h5", 1)
        self.run(None)
        (self.root / "day-1.h5").unlink()
        write_input(self.root / "day-2.h5", 2)

    def reset(self, replacing: bool) -> None:
        super().reset(replacing=True)
        self._flags = []

    def check_visible(self) -> None:
        super().check_visible()
        if self.expected and not self.visible().keys() >= self.previous.keys():
            sys.exit("FAILED: an earlier night's file was lost")

    def check_finished(self, summary: dict) -> str:
        history = map(json.loads, (self.folder / "history.jsonl").read_text().splitlines())
        published = [run["run"] for run in history if run["status"] == "published"]
        left = [*self.folder.glob("state/new-*"), *self.folder.glob(".*")]
        if summary.get("rows") != 2 * ROWS or published != [1, 2]:
            sys.exit(f"FAILED: {summary}, after publishing {published}")
        return f"nights were {summary['status']}" + (", with litter" if left else "")


def write_input(path: Path, seed: int) -> None:
    data = np.random.default_rng(seed).integers(999, size=(ROWS, COLUMNS), dtype="i2")
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=data, chunks=(7001, 32), compression=1)


def trial(job: Job, dice: random.Random, tally: Counter) -> None:
    job.reset(replacing=dice.random() < 0.5)
    for _ in range(dice.choice([1, 1, 2])):
        if summary := job.run(dice.uniform(0, job.seconds)):
            break  # it finished first
        tally["kills"] += 1
    summary = summary or job.run(None)
    if job.visible() != job.expected:
        sys.exit(f"FAILED: the rerun's bits differ. It said {summary}")
    tally[job.check_finished(summary)] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--formats", nargs="+", default=["zarr", "h5", "npy"])
    parser.add_argument("--scheduler", help="run `reduce` on this Dask cluster")
    arguments = parser.parse_args()

    PROCESSES.set_forkserver_preload([*IMPORTS, "streampca.io.readers.hdf5", "numcodecs"])
    dice, tally = random.Random(arguments.seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_input(root / "data.h5", arguments.seed)
        line = ["reduce", "data.h5", "-k", "8", "--checkpoint-every", "0.02"]
        line += ["--scheduler", arguments.scheduler] if arguments.scheduler else []
        jobs = [Job(root, each, [*line, "-o", f"out/scores.{each}"]) for each in arguments.formats]
        night = Night(root, "night", ["run", "job.toml"])
        while tally["kills"] < arguments.kills:
            trial(dice.choice([night, dice.choice(jobs)]), dice, tally)
    kills = tally.pop("kills")
    stages = ", ".join(f"{count} {stage}" for stage, count in sorted(tally.items()))
    print(f"{kills} kills, and identical bits every time. Of the last runs, {stages}.")


if __name__ == "__main__":
    main()
