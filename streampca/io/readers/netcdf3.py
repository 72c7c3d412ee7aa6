"""The reader of NetCDF 3 files, in the classic, 64-bit offset and 64-bit data formats.

SciPy's reader keeps the variables' offsets to itself, maps the file, and lacks the last of these.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE
from streampca.io.conventions.choosing import list_store, requested_array
from streampca.io.conventions.store import Node, Store
from streampca.io.labelled import LabelledArray, Listed, Request
from streampca.io.sources.files import packed_strides, plain_source
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import apply_conventions
from streampca.storage.places import Place, Watched, read_range

_TYPES = dict(
    enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1)
)


def read(place: Place, request: Request) -> LabelledArray:
    return requested_array(Netcdf3Store(place), request)


def list_arrays(place: Place) -> list[Listed]:
    return list_store(Netcdf3Store(place))


@dataclass(frozen=True)
class _StoredVariable(Node):
    """A variable, with its offset in the file and its strides, in bytes."""

    shape: tuple[int, ...] = ()
    offset: int = 0
    strides: tuple[int, ...] = ()


class Netcdf3Store(Store):
    """A NetCDF 3 file, whose header is read once. It has no groups."""

    def __init__(self, place: Place) -> None:
        self.place, self._watched = place, Watched.of(place)
        with place.open() as file:
            header = _Header(file)
            self._root = Node("/", header.attributes)
            self._variables = {variable.path: variable for variable in header.variables()}

    def node(self, path: str) -> Node | None:
        return self._root if path == "/" else self._variables.get(path)

    def listing(self) -> list[Listed]:
        variables = self._variables.values()
        return [Listed.of(each.path, each.shape, each.dtype, each.dimensions) for each in variables]

    def names_in(self, path: str) -> list[str]:
        return [each.name for each in self._variables.values()]

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        variable = self._variables[node.path]
        source = plain_source(
            axes,
            variable.strides,
            name=self.name_of(node),
            dtype=node.dtype,
            address=self.place.address,
            dataset=node.path,
            watched=(self._watched,),
            place=self.place,
            offset=variable.offset,
        )
        return [apply_conventions(source, node.attributes, is_netcdf=True)]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        variable = self._variables[path]
        dtype, (length, *rest) = variable.dtype, variable.shape or (1,)
        slab = math.prod(rest) * dtype.itemsize
        stride = variable.strides[0] if variable.strides else slab
        with self.place.open() as file:
            for start in range(0, length, LABELS_AT_ONCE):
                count, first = min(LABELS_AT_ONCE, length - start), variable.offset + start * stride
                # Along the record dimension, the other variables lie in between.
                if stride == slab:
                    runs = [(first, count * slab)]
                else:
                    runs = [(first + index * stride, slab) for index in range(count)]
                data = np.concatenate([read_range(file, *run) for run in runs])
                yield data.view(dtype).reshape(count, *rest)


class _Header:
    """A header, parsed in order: up to the variables at first, and those on request."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self._position = 0
        version = self._bytes(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        self._records = self._count()
        self._dimensions = [(self._name(), self._count()) for _ in self._list()]
        self.attributes = self._attributes()

    def variables(self) -> Iterator[_StoredVariable]:
        """Read the rest of the header, and yield the variables. Refuse a truncated file."""
        found = [self._variable() for _ in self._list()]
        in_records = [each for each in found if each.shape[:1] == (0,)]
        slabs = [math.prod(each.shape[1:]) * each.dtype.itemsize for each in in_records]
        # Each variable's share of a record is padded to four bytes, unless it is the only one.
        record_bytes = slabs[0] if len(slabs) == 1 else sum(slab + -slab % 4 for slab in slabs)
        records = self._records
        if records == 256**self._count_bytes - 1:  # a writer that streams cannot know the count
            first = min((each.offset for each in in_records), default=self._size)
            records = -((first - self._size) // max(record_bytes, 1))
        for variable in found:
            shape, strides = variable.shape, variable.strides
            if shape[:1] == (0,):
                shape, strides = (records, *shape[1:]), (record_bytes, *strides[1:])
            last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            if all(shape) and variable.offset + last + variable.dtype.itemsize > self._size:
                raise EOFError(f"it ends before its variable {variable.path[1:]} does")
            yield replace(variable, shape=shape, strides=strides)

    def _variable(self) -> _StoredVariable:
        """Read the next variable's entry, in which the record dimension has a length of zero."""
        path = f"/{self._name()}"
        dimensions = [self._dimensions[self._count()] for _ in range(self._count())]
        attributes, dtype = self._attributes(), self._type()
        self._count()  # its size, which overflows for large variables
        offset = self._number(self._offset_bytes)
        names = tuple(name for name, _ in dimensions)
        shape = tuple(length for _, length in dimensions)
        strides = packed_strides(shape, dtype.itemsize) if shape else ()
        return _StoredVariable(path, attributes, shape, dtype, names, offset, strides)

    def _attributes(self) -> dict[str, Any]:
        attributes = {}
        for _ in self._list():
            name, dtype = self._name(), self._type()
            data = self._bytes(self._count() * dtype.itemsize)
            attributes[name] = data.rstrip(b"\0") if dtype == "S1" else np.frombuffer(data, dtype)
        return attributes

    def _list(self) -> range:
        """Read the start of a list, and return a range over its items."""
        self._number(4)  # a tag that says what the list is of
        return range(self._count())

    def _type(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self._number(4)])

    def _name(self) -> str:
        return self._bytes(self._count()).decode(errors="backslashreplace")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size))

    def _bytes(self, size: int) -> bytes:
        """Read the next `size` bytes, and skip the padding up to a multiple of four."""
        start, self._position = self._position, self._position + size + -size % 4
        if start + size > self._size:
            raise EOFError("it ends inside its header")
        return read_range(self._file, start, size).tobytes()
