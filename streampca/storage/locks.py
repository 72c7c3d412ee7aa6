"""A lock keeps two runs from writing to one place. It dies with the process that holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from streampca.errors import InputError, OutputBusyError


@contextmanager
def locked(folder: Path, output: object, remedy: str = "") -> Iterator[None]:
    """Make `folder` and hold its lock, or refuse at once. `remedy` is one besides waiting."""
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise OutputBusyError(
            f"Another run is writing {output}. Wait for it to end{remedy}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror} for {folder}. Choose another output."
        ) from error
    try:
        yield
    finally:
        lock.release()
