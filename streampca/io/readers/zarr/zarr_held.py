"""This module describes an open Zarr array in any store, as the path of that store would."""

import io
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import StorePath

from streampca.core.arrays import Array, check_numbers
from streampca.errors import InputError
from streampca.io.readers import store_matrix
from streampca.io.readers.matrix import Matrix, Reading
from streampca.io.readers.store import Node
from streampca.io.readers.zarr.zarr import ZarrStore, interpret
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Axes, Source, stamp_in
from streampca.storage.places import FileEntry, Place
from streampca.storage.urls import RangeFile


def held_matrix(array: Any, name: str, reading: Reading) -> Matrix:
    check_numbers(array.shape, array.dtype, name)
    store = _OpenZarr(array, name)
    if not (node := store.node(f"/{array.path}")):
        raise InputError(f"{name} has no metadata in its store. Check that it is still there.")
    return store_matrix.matrix_at(store, node, reading)


class _OpenZarr(ZarrStore):
    """This store reads metadata and labels itself, and leaves the values to the open array."""

    def __init__(self, array: Any, name: str) -> None:
        super().__init__(_InStore(array.store, name))
        self._array, self._name = array, name

    def name_of(self, node: Node) -> str:
        return self._name if node.path == f"/{self._array.path}" else super().name_of(node)

    def _by_zarr(self, path: str) -> Any:
        # zarr's event loop cannot wait for itself, so it must not read through `_InStore`.
        checked = interpret(self._metadata(path), self.name_of(Node(path))).metadata
        return zarr.Array(zarr.AsyncArray(checked, StorePath(self._array.store, path.strip("/"))))

    def sources(self, node: Node, axes: Axes) -> list[Source]:
        try:
            notes = self._stored(node, axes).notes
        except InputError:  # zarr can read more layouts and stores than can be counted
            notes = (f"Missing chunks of {self._name} cannot be counted, and read as its fill.",)
        source = array_source(self._array, self._name, axes)
        dataset = node.path if self._array.path else None
        source = replace(source, dataset=dataset, notes=notes, stamp=stamp_in(node.attributes))
        return [self._with_conventions(source, node, self._array.fill_value)]


@dataclass(frozen=True, eq=False)
class _InStore(Place):
    """This place is a key in one of zarr's own stores."""

    store: Any
    name: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.name}'s store/{self.key}".rstrip("/")

    def __truediv__(self, key: str) -> "_InStore":
        return replace(self, key=f"{self.key}/{key}".strip("/"))

    @property
    def address(self) -> str:
        return str(self)

    def is_file(self) -> bool:
        return bool(self.key and sync(self.store.exists(self.key)))

    def is_folder(self) -> bool:
        return not self.is_file()

    def folders(self) -> list[str]:
        return self._listed(self.store.list_dir, self.key)

    def walk(self) -> Iterator[FileEntry]:
        prefix = f"{self.key}/".lstrip("/")
        keys = dict.fromkeys(self._listed(self.store.list_prefix, prefix))
        return (FileEntry(key.removeprefix(prefix), 0, 0) for key in keys)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(RangeFile(self, sync(self.store.getsize(self.key))))

    def read(self, buffer: Array | None = None) -> Array:
        return self._get(None)

    def read_range(self, offset: int, size: int, buffer: Array | None = None) -> Array:
        return self._get(RangeByteRequest(offset, offset + size))

    def _get(self, part: RangeByteRequest | None) -> Array:
        found = sync(self.store.get(self.key, default_buffer_prototype(), part))
        if found is None:
            raise FileNotFoundError(str(self))
        return np.frombuffer(found.to_bytes(), np.uint8)

    def _listed(self, lister: Any, prefix: str) -> list[str]:
        async def gathered(keys: AsyncIterator[str]) -> list[str]:
            return [key async for key in keys]

        try:
            return sync(gathered(lister(prefix)))
        except (OSError, NotImplementedError):  # as on a web server
            return []
