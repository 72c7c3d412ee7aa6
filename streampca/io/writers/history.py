"""A nightly job's history file, which holds one line of JSON for each run."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

HISTORY, CURRENT_MODEL, MANIFEST = "history.jsonl", "model.h5", "manifest.json"  # side by side


def append_run(path: Path, record: Mapping[str, Any]) -> None:
    """Append a record durably, on a line of its own even if a crash has torn the last one."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(separator + json.dumps(record).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_history(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the runs, oldest first, and skip any line that a crash has torn."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from runs_in(file)


def runs_in(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the record on each line, and skip any line that is not a JSON object."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict):
                yield record
