"""Files that are not in the page cache, and reading them past it.

Filling the cache can cost as much processor time as the fit itself, and a file larger than memory
only empties it of everyone's data. A direct read costs next to none. But where the disk is what a
job waits for, a file that fits is better cached, for the next pass or the next run.
"""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from streampca.core.arrays import Array

_BLOCK = 4096  # to which a direct read's offset, length and memory must all be aligned
SLACK_BYTES = 3 * _BLOCK  # that a buffer needs for that

_LEAST_DIRECT_BYTES = 1 << 20
_SLOW_BYTES_A_SECOND, _SLOW_READS = 3e8, 8  # so many more slow than quick reads mark a disk

_slow_reads: dict[int, int] = {}  # by device
_random = random.Random()


def is_uncached(path: Path, start: int, stop: int) -> bool:
    """Tell whether a byte in this range would have to come from the disk, if the system says.

    Asking fetches the byte's page, so each time it is another.
    """
    with suppress(AttributeError, OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        try:
            os.preadv(file.fileno(), [bytearray(1)], _random.randrange(start, stop), os.RWF_NOWAIT)
        except BlockingIOError:
            return True
    return False


class DirectReader:
    """Reader of long ranges of one large file, for one thread."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor, status = path, descriptor, os.fstat(descriptor)
        self._device, self._size = status.st_dev, status.st_size

    def read(self, offset: int, size: int, buffer: Array) -> Array | None:
        """Return the bytes, from somewhere in `buffer`, or None to have them read as usual."""
        if size < _LEAST_DIRECT_BYTES or len(buffer) < size + SLACK_BYTES:
            return None
        slow = _slow_reads.get(self._device, 0)
        if slow >= _SLOW_READS and self._size < _memory_bytes() / 2:
            return None
        if not is_uncached(self._path, offset, offset + size):
            return None
        before = offset % _BLOCK
        room = buffer[-buffer.ctypes.data % _BLOCK :][: -(-(before + size) // _BLOCK) * _BLOCK]
        started = time.monotonic()
        try:
            count = os.preadv(self._descriptor, [room.data], offset - before)
        except OSError:  # the usual read will tell whether the fault is the file's
            return None
        is_slow = size < _SLOW_BYTES_A_SECOND * (time.monotonic() - started)
        _slow_reads[self._device] = max(_slow_reads.get(self._device, 0) + 2 * is_slow - 1, 0)
        return room[before : before + size] if count >= before + size else None


@contextmanager
def direct_reader(path: Path) -> Iterator[DirectReader | None]:
    """Yield a reader for a large file, or None where its file system has no direct reads."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except (AttributeError, OSError):
        yield None
        return
    try:
        yield DirectReader(path, descriptor)
    finally:
        os.close(descriptor)


@cache
def _memory_bytes() -> int:
    return int(psutil.virtual_memory().total)
