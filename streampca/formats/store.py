"""Files that hold a tree of named arrays. CF, AnnData and the like are read from these."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, plain
from streampca.formats.catalog import Listed
from streampca.sources.axes import Axes
from streampca.sources.source import Source, reading
from streampca.storage.places import Place


@dataclass(frozen=True)
class Node:
    """An array, or a group, which has no shape. Its attributes last while its store is open."""

    path: str  # from "/"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] = TEXT
    dimensions: tuple[str | None, ...] = ()

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_bare_dimension(self) -> bool:
        """NetCDF 4 keeps a dimension that has no coordinate as an array with no values."""
        return (self.text("NAME") or "").startswith("This is a netCDF dimension")

    def text(self, attribute: str) -> str | None:
        """An attribute, if it is text."""
        value = self.attributes.get(attribute)
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return value if isinstance(value, str) else None


class Store(ABC):
    place: Place

    @abstractmethod
    def node(self, path: str) -> Node | None: ...

    @abstractmethod
    def listing(self) -> list[Listed]:
        """Every array."""

    @abstractmethod
    def sources(self, node: Node, axes: Axes) -> list[Source]:
        """An array of numbers, decoded as its attributes say."""

    @abstractmethod
    def blocks(self, path: str, field: str | None) -> Iterator[Array]:
        """An array of any type as stored, or one field of it. Works after the store is closed."""

    def name_of(self, node: Node) -> str:
        return str(self.place) if node.path == "/" else f"{node.path} in {self.place}"

    def array(self, path: str) -> Node | None:
        node = self.node(path)
        return node if node and node.shape is not None else None

    def labels(self, node: Node, field: str | None = None, **details: Any) -> Labels:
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
    step = chunk_rows * max(LABELS_AT_ONCE // (chunk_rows * max(row_values, 1)), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def joined(folder: str, name: str) -> str:
    return name if name.startswith("/") else "/" + f"{folder}/{name}".strip("/")
