"""One interface to the named arrays of HDF5, Zarr, NetCDF 3, `.npz` and safetensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from streampca.core.arrays import Array, Order
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, plain
from streampca.io.labelled import Listed, attribute_text
from streampca.io.sources.files import packed_strides, plain_source
from streampca.io.sources.source import Axes, Source, reading
from streampca.io.sources.views import Widened, widen
from streampca.storage.places import Place, Watched


@dataclass(frozen=True)
class Node:
    """An array, or a group, which has no shape.

    Its attributes can be read only while its store is open.
    """

    path: str  # absolute, so it starts with "/"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] = TEXT
    dimensions: tuple[str | None, ...] = ()

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> str:
        """Path of the enclosing group, or an empty string if that is the root."""
        return self.path.rpartition("/")[0]

    @property
    def is_bare_dimension(self) -> bool:
        """Whether the node is NetCDF 4's placeholder for a dimension.

        NetCDF 4 keeps a dimension that has no coordinate as an array with no values.
        """
        return (self.text("NAME") or "").startswith("This is a netCDF dimension")

    def text(self, attribute: str) -> str | None:
        """Return an attribute as a string, or None if it is absent or is not text."""
        return attribute_text(self.attributes, attribute)


class Store(ABC):
    """A tree of named arrays in one file or folder."""

    place: Place

    @abstractmethod
    def node(self, path: str) -> Node | None:
        """Return the array or group at `path`, or None if there is neither."""

    @abstractmethod
    def listing(self) -> list[Listed]:
        """List every array in the store, the parts of sparse matrices and tables included."""

    @abstractmethod
    def names_in(self, path: str) -> list[str]:
        """Return the names directly inside a group."""

    @abstractmethod
    def sources(self, node: Node, axes: Axes) -> list[Source]:
        """Return an array of numbers as sources to stack, decoded as its attributes say."""

    @abstractmethod
    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        """Yield an array of any type, or one field of it, as stored and in blocks of rows.

        It still works after the store is closed.
        """

    def fill(self, node: Node) -> Any:
        """Return what an array reads as where it was not written, if the format has such parts."""
        return None

    def name_of(self, node: Node) -> str:
        return str(self.place) if node.path == "/" else f"{node.path} in {self.place}"

    def array(self, path: str) -> Node | None:
        """Return the array at `path`, or None if there is a group or nothing."""
        node = self.node(path)
        return node if node and node.shape is not None else None

    def labels(self, node: Node, field: str | None = None, **details: Any) -> Labels:
        """Return an array, or one field of it, as labels that are read on demand.

        `details` are further fields of `Labels`, and may replace the name and the dimensions.
        """
        assert node.shape is not None
        dtype = node.dtype[field] if field else node.dtype
        path, where = node.path, self.name_of(node)

        def blocks() -> Iterator[Array]:
            with reading(where):
                yield from map(plain, self.blocks(path, field))

        details = {"name": field or node.name, "dimensions": node.dimensions} | details
        kind = plain(np.empty(0, dtype.base)).dtype
        return Labels(shape=node.shape + dtype.shape, dtype=kind, blocks=blocks, **details)


def block_slices(rows: int, chunk_rows: int, row_values: int) -> Iterator[slice]:
    """Cut `rows` into slices of whole chunks, of about `LABELS_AT_ONCE` values where they fit."""
    step = chunk_rows * max(LABELS_AT_ONCE // (chunk_rows * max(row_values, 1)), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def join_path(folder: str, name: str) -> str:
    """Return the absolute path of `name` in `folder`, or `name` itself if that is absolute."""
    return name if name.startswith("/") else "/" + f"{folder}/{name}".strip("/")


@dataclass(frozen=True)
class FlatArray(Node):
    """One array of a `FlatStore`. A bfloat16 one has the `dtype` that it is read as."""

    shape: tuple[int, ...] = ()
    order: Order = "C"
    is_bfloat16: bool = False
    encoding: str = ""

    @property
    def stored_type(self) -> np.dtype[Any]:
        return np.dtype("<u2") if self.is_bfloat16 else self.dtype


class FlatStore(Store):
    """A store with no groups, whose `members` each lie whole at some offset, as in `.npz`."""

    members: Mapping[str, FlatArray]

    def __init__(self, place: Place) -> None:
        self.place, self._watched, self._root = place, Watched.of(place), Node("/")

    @abstractmethod
    def located(self, member: FlatArray) -> tuple[Place, int]:
        """Return the file in which an array's plain bytes lie, and their offset."""

    @abstractmethod
    def opened(self, member: FlatArray) -> AbstractContextManager[IO[bytes]]:
        """Return a file from which an array's bytes are read next."""

    def node(self, path: str) -> Node | None:
        return self._root if path == "/" else self.members.get(path)

    def listing(self) -> list[Listed]:
        return [
            Listed.of(each.path, each.shape, each.dtype, encoding=each.encoding)
            for each in self.members.values()
        ]

    def names_in(self, path: str) -> list[str]:
        return [each.name for each in self.members.values()]

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        member = self.members[node.path]
        place, offset = self.located(member)
        source = plain_source(
            axes,
            packed_strides(member.shape, member.stored_type.itemsize, member.order),
            name=self.name_of(node),
            dtype=member.stored_type,
            address=self.place.address,
            dataset=node.path,
            watched=(self._watched,),
            place=place,
            offset=offset,
        )
        if member.is_bfloat16:
            source = Widened(**source.common_fields(dtype=member.dtype), stored=source)
        return [source]

    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        member = self.members[path]
        member = replace(member, shape=member.shape or (1,))
        (length, *rest), dtype = member.shape, member.stored_type
        whole_rows = 1 if member.order == "C" else max(length, 1)
        with self.opened(member) as file:
            for rows in block_slices(length, whole_rows, math.prod(rest)):
                shape = min(rows.stop, length) - rows.start, *rest
                data = file.read(math.prod(shape) * dtype.itemsize)
                block = np.ndarray(shape, dtype, data, order=member.order)
                yield widen(block, np.empty(shape, np.float32)) if member.is_bfloat16 else block
