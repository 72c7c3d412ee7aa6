"""Files that differ only in their values, as shards of one length do, and so are bound once.

Describing a small HDF5 file costs ten times what summing it does. If all its bytes but the values
are those of an earlier file, then so is its description.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from streampca.bind.arrays import BoundArray
from streampca.bind.opening import Input, bind_input
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.io.formats import refers_elsewhere, telling_suffix
from streampca.io.labelled import Deferred, Rows
from streampca.io.sources.files import FlatSource
from streampca.io.sources.source import Source, View
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Watched, read_range

_MOST_KINDS, _MOST_METADATA_BYTES = 256, 1 << 16


@dataclass
class _Original:
    """A file that was bound in full. It is looked into only once another has the same size."""

    bound: BoundArray
    stored: FlatSource

    def is_like(self, other: Watched) -> bool:
        return _metadata_digest(other, self.stored) == self._digest and self._stands_alone

    @cached_property
    def _digest(self) -> bytes:
        return _metadata_digest(self.stored.watched[0], self.stored)

    @cached_property
    def _stands_alone(self) -> bool:
        """Whether it has no link, which from another folder would lead to another file."""
        return not refers_elsewhere(self.stored.place)


class Lookalikes:
    """Binder of many inputs by one `spec`, which remembers a file of each size."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._originals = spec, dict[object, _Original]()

    def bind(self, item: Input) -> BoundArray:
        """Return what `bind_input` would."""
        if not (isinstance(item, LocalPlace) and item.is_file()) or item.logged or item.notes:
            return bind_input(item, self._spec)
        with suppress(OSError, EOFError, InputError):  # the long way explains any that matters
            original = self._originals.get(_kind_of(file := Watched.of(item)))
            if original and original.is_like(file):
                return _moved(original.bound, file)
        bound = bind_input(item, self._spec)
        if stored := _bare_matrix(bound):
            kind = _kind_of(stored.watched[0])
            if kind in self._originals or len(self._originals) < _MOST_KINDS:
                self._originals[kind] = _Original(bound, stored)
        return bound


def _bare_matrix(bound: BoundArray) -> FlatSource | None:
    """Return the stored values if they are nearly all of their file, and have no labels or notes.

    Labels and notes are tied to their own file, and some come from a look at the values.
    """
    array, stored = bound.array, bound.stored
    is_labelled = array.coordinates or bound.row_table.labels or bound.columns.names
    if is_labelled or bound.notes or bound.variables or array.dimensions != (None, None):
        return None
    if not isinstance(stored, FlatSource) or stored.notes or len(stored.watched) != 1:
        return None
    is_own = stored.place == array.place and bound.name.endswith(str(array.place))
    is_small = stored.watched[0].size - _value_bytes(stored) <= _MOST_METADATA_BYTES
    return stored if is_own and is_small else None


def _kind_of(file: Watched) -> object:
    """Return all that binding goes by, besides a file's bytes."""
    place = file.place
    return file.size, telling_suffix(place), tuple(place.partition), place.own_keys


def _value_bytes(stored: FlatSource) -> int:
    return stored.shape[0] * stored.shape[1] * stored.dtype.itemsize


def _metadata_digest(file: Watched, stored: FlatSource) -> bytes:
    """Digest the bytes before and after those that `stored` takes in a file of the same size."""
    end = stored.offset + _value_bytes(stored)
    with file.place.open() as raw:
        digest = hashlib.sha256(read_range(raw, 0, stored.offset).data)
        digest.update(read_range(raw, end, file.size - end).data)
    return digest.digest()


def _moved(bound: BoundArray, file: Watched) -> BoundArray:
    """Return the same description of another file."""
    place, values = file.place, bound.values
    name = bound.name.removesuffix(str(bound.array.place)) + str(place)
    common: dict[str, Any] = {"name": name, "address": place.address, "watched": (file,)}

    def moved(source: Source) -> Source:
        own = {"stored": moved(source.stored)} if isinstance(source, View) else {"place": place}
        return replace(source, **common, **own)

    def read(columns: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
        return Rows(list(map(moved, values.read(columns, label_places, scratch).sources)))

    return replace(
        bound,
        name=name,
        array=replace(bound.array, name=name, place=place),
        values=Deferred(read),
        stored=None,
        row_table=replace(bound.row_table, owner=name),
    )
