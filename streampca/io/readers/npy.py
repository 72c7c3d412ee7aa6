"""The reader of NumPy's `.npy` files."""

import math
import os
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from streampca.core.arrays import Order, check_numbers
from streampca.io.labelled import LabelledArray, Listed, Request
from streampca.io.sources.files import packed_strides, plain_source
from streampca.io.sources.source import Axes, Source
from streampca.storage.places import Place, Watched


def list_arrays(place: Place) -> list[Listed]:
    shape, order, dtype, _ = _header(place)
    return [Listed.of("/", shape, dtype, encoding="column-major" if order == "F" else "")]


def read(place: Place, request: Request) -> LabelledArray:
    """Describe the file's one array. Any name is ignored, so that it can stack with others."""
    watched = Watched.of(place)
    shape, order, dtype, offset = _header(place)
    check_numbers(shape, dtype, str(place))

    def opener(axes: Axes) -> list[Source]:
        source = plain_source(
            axes,
            packed_strides(shape, dtype.itemsize, order),
            name=str(place),
            dtype=dtype,
            address=place.address,
            watched=(watched,),
            place=place,
            offset=offset,
        )
        return [source]

    return LabelledArray(name=str(place), shape=shape, open=opener)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], Order, np.dtype[Any]]:
    """Read the start of a `.npy` file, and return the array's shape, order and type."""
    if npy_format.read_magic(file) == (1, 0):
        shape, is_column_major, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, is_column_major, dtype = npy_format.read_array_header_2_0(file)
    return shape, "F" if is_column_major else "C", dtype


def _header(place: Place) -> tuple[tuple[int, ...], Order, np.dtype[Any], int]:
    """Return what `read_header` does, and the offset of the values in bytes."""
    with place.open() as file:
        shape, order, dtype = read_header(file)
        offset = file.tell()
        stored, promised = file.seek(0, os.SEEK_END) - offset, math.prod(shape) * dtype.itemsize
    # More bytes than promised mean that arrays were appended, whose rows would be lost.
    if stored != promised and not dtype.hasobject:
        raise ValueError(f"its header promises {promised:,} bytes of values, but {stored:,} follow")
    return shape, order, dtype, offset
