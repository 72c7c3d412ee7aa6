"""A bundle is a flat set of named arrays, each of which lies whole at some offset."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from streampca.core.arrays import Array, Order
from streampca.io.conventions.store import Node, Store, block_slices
from streampca.io.labelled import Listed
from streampca.io.sources.files import packed_strides, plain_source
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import Widened, widen
from streampca.storage.places import Place, Watched


@dataclass(frozen=True)
class Bundled(Node):
    """This is one array of a bundle. A bfloat16 one has the `dtype` that it is read as."""

    shape: tuple[int, ...] = ()
    order: Order = "C"
    is_bfloat16: bool = False
    encoding: str = ""

    @property
    def stored_type(self) -> np.dtype[Any]:
        return np.dtype("<u2") if self.is_bfloat16 else self.dtype


class FlatStore(Store):
    """This store has no groups. Its arrays are `members`, by their paths."""

    members: Mapping[str, Bundled]

    def __init__(self, place: Place) -> None:
        self.place, self._watched, self._root = place, Watched.of(place), Node("/")

    @abstractmethod
    def located(self, member: Bundled) -> tuple[Place, int]:
        """Return the file in which an array's plain bytes lie, and their offset."""

    @abstractmethod
    def opened(self, member: Bundled) -> AbstractContextManager[IO[bytes]]:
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
