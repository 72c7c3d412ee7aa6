"""HDF5 keeps a model's text in heaps that have no checksum, and can loop for ever in a bad one."""

import io
import struct
from typing import IO, Any

_SIGNATURE = b"GCOL\1"
_HEADER = struct.Struct("<H6xQ")  # of an object: its index and size. The heap's own is as long.


class HeapChecker(io.RawIOBase):
    """This file passes on the bytes of another, but raises `ValueError` at a damaged heap."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw = raw

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, view = self._raw.tell(), memoryview(buffer).cast("B")
        count: int = self._raw.readinto(view)  # type: ignore[attr-defined]
        if count > _HEADER.size and view[:5] == _SIGNATURE:
            self._walk(start + _HEADER.size, start + _HEADER.unpack_from(view)[1])
            self._raw.seek(start + count)
        return count

    def _walk(self, position: int, end: int) -> None:
        """Step through the objects, as HDF5 will. The one of index 0 is the free space."""
        while position + _HEADER.size <= end:
            self._raw.seek(position)
            index, size = _HEADER.unpack(self._raw.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
            position += _HEADER.size + -(-size // 8) * 8 if index else size
            if position > end or (position < end and not index):
                raise ValueError("its text attributes are out of place")
