"""The one way to copy values to scratch space, for inputs that cannot be read twice or by rows."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.io.labelled import Deferred
from streampca.io.sources.files import FlatSource, packed_strides, plain_source
from streampca.io.sources.source import Axes, Source
from streampca.storage.disk import Scratch, writing
from streampca.storage.places import LocalPlace, Place, Watched

_VALUES_AT_ONCE = 1 << 20


def read_in_order(
    place: Place,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    blocks: Callable[[], Iterable[Array]],
) -> Callable[[Axes], Deferred]:
    """Return the `open` of an array that can only be read from start to end, as if compressed.

    `blocks` yields its values in C order, in pieces of any shape. They are copied to scratch space,
    where any of the axes can be read as rows.
    """
    name, watched = str(place), Watched.of(place)

    def convert(axes: Axes, scratch: Scratch) -> list[Source]:
        values = (block.astype(dtype, copy=False).reshape(-1, 1) for block in blocks())
        (copy,) = copy_to_scratch(values, 1, scratch, name)
        if (count := copy.shape[0]) != math.prod(shape):
            raise ValueError(f"it promises {math.prod(shape):,} values, and has {count:,}")
        strides = packed_strides(shape, dtype.itemsize)
        origin = {"name": name, "address": place.address, "watched": (watched,)}
        return [plain_source(axes, strides, dtype=dtype, place=copy.place, offset=0, **origin)]

    return lambda axes: Deferred.converting(partial(convert, axes))


def copy_to_scratch(
    blocks: Iterable[Array], columns: int, scratch: Scratch, name: str, **fields: Any
) -> list[FlatSource]:
    """Write blocks of rows to one file, and return a source for each run of one dtype.

    With no blocks, there is one empty source. `fields` are further fields of each source.
    """
    path, step = scratch.new_folder() / "values", max(_VALUES_AT_ONCE // (columns or 1), 1)
    sources: list[FlatSource] = []

    def add(rows: int, dtype: np.dtype[Any], offset: int) -> None:
        before = sum(each.shape[0] for each in sources)
        fields.update(shape=(rows, columns), dtype=dtype, row_offset=before, offset=offset)
        sources.append(FlatSource(name=name, place=LocalPlace.of(path), **fields))

    with writing(f"A scratch copy of {name}"), path.open("wb") as file:
        for dtype, run in groupby(blocks, key=lambda block: block.dtype):
            offset, rows = file.tell(), 0
            for block in run:
                rows += len(block)
                for start in range(0, len(block), step):
                    file.write(
                        np.ascontiguousarray(block[start : start + step]).view(np.uint8).data
                    )
            add(rows, dtype, offset)
    if not sources:
        add(0, fields.get("dtype", np.dtype(np.float64)), 0)
    return sources
