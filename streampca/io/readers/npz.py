"""The reader of NumPy's `.npz` files, and of the sparse matrices that SciPy saves as those."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO
from zipfile import ZipFile

from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.io.conventions.choosing import list_store, requested_array
from streampca.io.conventions.store import FlatArray, FlatStore, Node
from streampca.io.labelled import Deferred, LabelledArray, Listed, Opened, Request, Rows
from streampca.io.readers.npy import read_header
from streampca.io.sources.source import Axes
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Place, ZipPlace

_UNPACKING_BYTES = 1 << 20


def read(place: Place, request: Request) -> LabelledArray:
    array = requested_array(store := _NpzStore(place), request)

    def open_values(axes: Axes) -> Opened:
        def unpacked(columns: Array, labels: Sequence[int], scratch: Scratch) -> Rows:
            store.unpack(scratch)
            return Deferred.of(array.open(axes)).read(columns, labels, scratch)

        array.open(axes)  # from which the store learns what it has to unpack or check
        return Deferred(unpacked)

    return replace(array, open=open_values)


def list_arrays(place: Place) -> list[Listed]:
    return list_store(_NpzStore(place))


class _NpzStore(FlatStore):
    """An `.npz` file, which notes the compressed arrays that are asked for, to unpack them."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._zip, self.members, self._starts = ZipPlace.inside(place), {}, {}
        self.compressed: dict[str, tuple[Place, int]] = {}  # as `located` gives them
        self._is_checked: dict[str, bool] = {}  # of the arrays that are read in place
        for entry in self._zip.walk():
            with (self._zip / entry.key).open() as file:
                shape, order, dtype = read_header(file)
                start = file.tell()
            if not dtype.hasobject and entry.size - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"its array {entry.key} has another size than its header promises")
            path = f"/{entry.key.removesuffix('.npy')}"
            if not dtype.hasobject:  # which would have to be unpickled
                self.members[path] = FlatArray(path, shape=shape, dtype=dtype, order=order)
                self._starts[path] = start
        if self.members.keys() >= {"/format", "/shape", "/data"}:
            self._root = self._sparse_root()

    def located(self, member: FlatArray) -> tuple[Place, int]:
        file, start = self._file(member), self._starts[member.path]
        if (offset := file.stored_offset()) is not None:
            self._is_checked.setdefault(member.path, False)
            return self.place, offset + start
        return self.compressed.setdefault(member.path, (file, start))

    @contextmanager
    def opened(self, member: FlatArray) -> Iterator[IO[bytes]]:
        self._check(member.path)
        with self._file(member).open() as file:
            file.seek(self._starts[member.path])
            yield file

    def unpack(self, scratch: Scratch) -> None:
        """Copy the noted arrays to scratch space, since each seek in a zip starts from the top."""
        for name in list(self._is_checked):
            self._check(name)
        for name in self.compressed:
            scratch.reserve(str(self.place), _UNPACKING_BYTES, 1)
            path = scratch.new_folder() / "values"
            with self.opened(self.members[name]) as packed, path.open("wb") as plain:
                shutil.copyfileobj(packed, plain)
            self.compressed[name] = LocalPlace.of(path), 0

    def _check(self, name: str) -> None:
        """Compare an uncompressed array with its checksum, which reading in place passes over."""
        file = self._file(self.members[name])
        if not self._is_checked.get(name) and file.stored_offset() is not None:
            with self.place.open() as raw, ZipFile(raw) as archive, archive.open(file.key) as array:
                while array.read(_UNPACKING_BYTES):
                    pass
        self._is_checked[name] = True

    def _file(self, member: FlatArray) -> ZipPlace:
        return self._zip / f"{member.path[1:]}.npy"

    def _sparse_root(self) -> Node:
        kind = str(self.labels(self.members["/format"]).values().ravel()[0])
        if kind not in ("csr", "csc"):
            raise InputError(f"{self.place} is a sparse {kind} matrix. Save its tocsr() instead.")
        return Node("/", {"encoding-type": kind})
