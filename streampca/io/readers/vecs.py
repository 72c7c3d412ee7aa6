"""The reader of the vectors that nearest-neighbour benchmarks ship, as `.fvecs` and `.fbin`.

In a `.*vecs` file each vector follows its length. A `.*bin` file starts with the count and the
length. Only the suffix tells the type of the values.
"""

import os
import re

import numpy as np

from streampca.errors import InputError
from streampca.io.labelled import LabelledArray, Request
from streampca.io.sources.files import plain_source
from streampca.io.sources.source import Axes, Source
from streampca.storage.places import Place, Watched, read_range

_TYPES = {"f": "<f4", "f16": "<f2", "i": "<i4", "b": "u1", "u8": "u1", "i8": "i1"}
_LENGTH_BYTES = 4
_LENGTHS_CHECKED = 8  # a vector of another length moves all those after it


def read(place: Place, request: Request) -> LabelledArray:
    """Describe the file's vectors. Any name is ignored, so that it can stack with others."""
    watched = Watched.of(place)
    kind, layout, more = re.findall(r"\.([fbiu]\d*)(vecs|bin)(\.\w+)?$", str(place).lower())[0]
    if more in (".gz", ".bz2", ".xz", ".zst"):
        raise InputError(f"{place} is compressed, and vectors are read in place. Decompress it.")
    dtype = np.dtype(_TYPES[kind])
    with place.open() as file:
        size = file.seek(0, os.SEEK_END)

        def count_at(offset: int) -> int:
            return int.from_bytes(read_range(file, offset, _LENGTH_BYTES).tobytes(), "little")

        if layout == "bin":
            rows, length, offset = count_at(0), count_at(_LENGTH_BYTES), 2 * _LENGTH_BYTES
            step = length * dtype.itemsize
            if size - offset != rows * step:
                held = max(size - offset, 0) // max(step, 1)
                raise ValueError(f"it promises {rows:,} rows of {length:,}, and holds {held:,}")
        else:
            length, offset = count_at(0), _LENGTH_BYTES
            rows, rest = divmod(size, step := offset + length * dtype.itemsize)
            checked = {(rows - 1) * at // _LENGTHS_CHECKED for at in range(_LENGTHS_CHECKED + 1)}
            if rest or any(count_at(row * step) != length for row in checked):
                raise ValueError(f"its first vector has {length:,} values, and not all others do")

    def open_values(axes: Axes) -> list[Source]:
        origin = {"name": str(place), "address": place.address, "watched": (watched,)}
        strides = step, dtype.itemsize
        return [plain_source(axes, strides, dtype=dtype, place=place, offset=offset, **origin)]

    return LabelledArray(name=str(place), shape=(rows, length), open=open_values)
