"""NumPy's `.npy` files."""

import math
import os
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from streampca.core.arrays import check_matrix
from streampca.sources.catalog import Listed
from streampca.sources.flat import FlatSource
from streampca.sources.places import Place, Watched
from streampca.sources.source import Source


def list_arrays(place: Place) -> list[Listed]:
    shape, fortran_order, dtype, _ = _header(place)
    encoding = "column-major" if fortran_order else ""
    return [Listed("/", shape, str(dtype), dtype.kind in "biuf", encoding=encoding)]


def open_sources(place: Place, dataset: str | None, preferred: str | None) -> list[Source]:
    """The file's one array. `dataset` is ignored, so `.npy` files can be stacked with others."""
    watched = Watched.of(place)
    shape, fortran_order, dtype, offset = _header(place)
    check_matrix(shape, dtype, str(place))
    source = FlatSource(
        name=str(place),
        shape=(shape[0], shape[1]),
        dtype=dtype,
        address=place.address,
        watched=(watched,),
        place=place,
        offset=offset,
        order="F" if fortran_order else "C",
    )
    return [source]


def _header(place: Place) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    with place.open() as file:
        if npy_format.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        offset = file.tell()
        stored, promised = file.seek(0, os.SEEK_END) - offset, math.prod(shape) * dtype.itemsize
    # More bytes than promised mean that arrays were appended, whose rows would be lost.
    if stored != promised and not dtype.hasobject:
        raise ValueError(f"its header promises {promised:,} bytes of values, but {stored:,} follow")
    return shape, fortran_order, dtype, offset
