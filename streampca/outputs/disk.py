"""Small operations on the local disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streampca.errors import RunError


@contextmanager
def writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Writing {name} failed: {error.strerror or error}. Any previous output is intact. "
            "Remove the cause and run the same command again."
        ) from error


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path, recursively: bool = False) -> None:
    """Have a file or a folder's listing reach the disk."""
    is_folder = path.is_dir()
    if is_folder and recursively:
        for child in path.iterdir():
            sync(child, recursively=True)
    if is_folder and os.name == "nt":
        return  # Windows cannot open a folder, and needs no such call
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
