"""What each column of a compressed Arrow batch unpacks to, which pyarrow does not tell.

The metadata is in flatbuffers, whose fields go by their numbers in Arrow's `Message.fbs` and
`File.fbs`. Each compressed buffer starts with its plain length.
"""

import os
import struct
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from streampca.io.arrow import pa

_BATCHES_COMPARED = 16  # since writers make them alike
_RECORD_BATCH = 3  # among the kinds of message


class _Flatbuffer(NamedTuple):
    """A table of flatbuffers, at a position in `data`."""

    data: bytes
    start: int

    def _at(self, layout: str, position: int) -> int:
        return int(struct.unpack_from(f"<{layout}", self.data, position)[0])

    def position(self, field: int) -> int:
        """Return where a field lies, or 0 if it is absent."""
        index, entry = self.start - self._at("i", self.start), 4 + 2 * field
        offset = self._at("H", index + entry) if entry < self._at("H", index) else 0
        return offset and self.start + offset

    def number(self, field: int, layout: str) -> int:
        return (at := self.position(field)) and self._at(layout, at)

    def child(self, field: int) -> "_Flatbuffer":
        return self._replace(start=self.position(field) + self.number(field, "I"))

    def vector(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.position(field):
            return []
        start = self.child(field).start
        stop = start + 4 + self._at("I", start) * struct.calcsize(f"<{layout}")
        return list(struct.iter_unpack(f"<{layout}", self.data[start + 4 : stop]))


def unpacked_bytes(file: IO[bytes], schema: Any) -> list[int]:
    """Return the most bytes that each column takes once unpacked, or 0 if it is not compressed.

    It goes by the longest of the first batches. One is still held while the next is unpacked.
    """
    batches = list(islice(_batches(file), _BATCHES_COMPARED))
    batch, body = max(batches, key=lambda each: each[0].number(0, "q"), default=(None, 0))
    if not batch or not batch.position(3):
        return [0] * len(schema)
    buffers, variadic = iter(batch.vector(2, "qq")), iter(batch.vector(4, "q"))

    def size(kind: Any) -> int:
        kind = getattr(kind, "storage_type", kind)
        is_view = pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)
        count = kind.num_buffers + (next(variadic)[0] if is_view else 0)
        lacks_validity = pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
        own = islice(buffers, count - (lacks_validity or pa.types.is_null(kind)))
        lengths = [_number_at(file, body + offset, "q") for offset, length in own if length]
        children = (kind.field(at).type for at in range(kind.num_fields))
        return sum(max(each, 0) for each in lengths) + sum(map(size, children))

    return [min(len(batches), 2) * size(each.type) for each in schema]


def _batches(file: IO[bytes]) -> Iterator[tuple[_Flatbuffer, int]]:
    """Yield the metadata of each record batch, and the offset of its body."""
    size, offset = file.seek(0, os.SEEK_END), 0
    file.seek(0)
    if file.read(6) == b"ARROW1":  # whose footer tells where the first lies
        length = _number_at(file, size - 10, "i")
        blocks = _root_at(file, size - 10 - length, length).vector(3, "qi4xq")
        offset = blocks[0][0] if blocks else size
    while offset + 8 <= size and _number_at(file, offset, "i") == -1:
        if (length := _number_at(file, offset + 4, "i")) <= 0:
            return
        message, body = _root_at(file, offset + 8, length), offset + 8 + length
        if message.number(1, "B") == _RECORD_BATCH:
            yield message.child(2), body
        offset = body + max(message.number(3, "q"), 0)


def _root_at(file: IO[bytes], offset: int, length: int) -> _Flatbuffer:
    file.seek(offset)
    data = file.read(length)
    return _Flatbuffer(data, int.from_bytes(data[:4], "little"))


def _number_at(file: IO[bytes], offset: int, layout: str) -> int:
    file.seek(offset)
    return int(struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))[0])
