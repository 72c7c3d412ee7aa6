"""The reader of safetensors: the length of a JSON header, that header, and plain bytes."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from streampca.io.conventions.choosing import list_store, requested_array
from streampca.io.conventions.store import FlatArray, FlatStore
from streampca.io.labelled import LabelledArray, Listed, Request
from streampca.storage.places import Place, read_range

_LONGEST_HEADER = 100_000_000  # as the format has it
_TYPES = {"BOOL": "?", "BF16": "<f4"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
del _TYPES["F8"]


def read(place: Place, request: Request) -> LabelledArray:
    return requested_array(_SafetensorsStore(place), request)


def list_arrays(place: Place) -> list[Listed]:
    return list_store(_SafetensorsStore(place))


class _SafetensorsStore(FlatStore):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        with place.open() as file:
            size, length = file.seek(0, os.SEEK_END), int(read_range(file, 0, 8).view("<u8")[0])
            if length > min(size - 8, _LONGEST_HEADER):
                raise EOFError("it ends inside its header")
            header = json.loads(read_range(file, 8, length).tobytes())
        header.pop("__metadata__", None)
        self.members, self._offsets = {}, {}
        for name, entry in header.items():
            kind, (start, stop) = entry["dtype"], entry["data_offsets"]
            member = FlatArray(
                f"/{name}",
                shape=tuple(entry["shape"]),
                dtype=np.dtype(_TYPES.get(kind, "V1")),
                is_bfloat16=kind == "BF16",
                encoding="" if kind in _TYPES.keys() - {"BF16"} else kind,
            )
            promised = math.prod(member.shape) * member.stored_type.itemsize
            if (
                start < 0
                or 8 + length + stop > size
                or (kind in _TYPES and stop - start != promised)
            ):
                raise EOFError(f"it lacks some of the bytes of its tensor {name}")
            self.members[member.path], self._offsets[member.path] = member, 8 + length + start

    def located(self, member: FlatArray) -> tuple[Place, int]:
        return self.place, self._offsets[member.path]

    @contextmanager
    def opened(self, member: FlatArray) -> Iterator[IO[bytes]]:
        with self.place.open() as file:
            file.seek(self._offsets[member.path])
            yield file
