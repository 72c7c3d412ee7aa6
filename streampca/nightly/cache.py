"""The cache keeps each input's sums on disk, and those of fixed groups of inputs.

An input's name alone decides whether a group starts at it. So a new, late or deleted input changes
only the few groups above it, and the same inputs give the same bits whatever the job's history.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from streampca.core.reductions.reduction import Reduction, Result
from streampca.errors import BadValueError
from streampca.storage.array_folder import ArrayFolder
from streampca.storage.disk import remove
from streampca.stored import fingerprint, pack, unpack

_BITS_A_LEVEL = 3  # for groups of about 8


class Lost(Exception):
    """The sums of the named inputs are absent or damaged, so those must be read again."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


@dataclass(frozen=True)
class Clash(Exception):
    """A column is all missing in the named input, and other inputs have values there."""

    name: str
    error: BadValueError


class SumCache:
    """This holds a job's sums between runs, each under a digest of all that decides it."""

    def __init__(self, folder: Path) -> None:
        self._arrays = ArrayFolder(folder)
        self.in_use: set[str] = set()
        self.rows_read: Counter[str] = Counter()  # for each input that this run had to sum

    def has(self, key: str) -> bool:
        return self._arrays.path(key).exists()

    def put(self, key: str, result: Any) -> None:
        self._arrays.put(key, pack(result), durably=True)

    def get(self, key: str, kind: type[Result]) -> Result | None:
        """Return the sums under `key`, or None if they are absent. Damaged ones are deleted."""
        try:
            with self._arrays.open(key) as arrays:
                return unpack(kind, arrays)
        except MemoryError:
            raise
        except Exception:  # zipfile raises many kinds
            remove(self._arrays.path(key))
            return None

    def merged(self, keys: Mapping[str, str], reduction: Reduction[Result]) -> Result:
        """Return the total of the inputs' sums. `keys` gives their keys by name, in order."""
        root = _Group.of([_Group(key, name) for name, key in keys.items()])
        self.in_use |= root.keys()
        return self._sum_of(root, reduction)

    def clear_unused(self) -> None:
        """Delete all the sums that are not `in_use`."""
        self._arrays.keep_only(self.in_use)

    def _sum_of(self, group: "_Group", reduction: Reduction[Result]) -> Result:
        """Return a group's sums, merging and storing them first if they are not in the cache."""
        total = self.get(group.key, reduction.result_type)
        if total is not None:
            return total
        if not group.parts:
            raise Lost([group.name])
        for part in group.parts:  # first to the disk, so that only two are ever in memory
            if not self.has(part.key):
                self._sum_of(part, reduction)
        total = self._sum_of(group.parts[0], reduction)
        for part in group.parts[1:]:
            try:
                total = reduction.merge(total, self._sum_of(part, reduction))
            except BadValueError as error:
                raise Clash(part.name if error.row else group.name, error) from None
        self.put(group.key, total)
        return total


@dataclass(frozen=True)
class _Group:
    """A group is a node of the tree of sums. One with no parts is a single input."""

    key: str
    name: str  # of its first input
    parts: tuple["_Group", ...] = ()

    @classmethod
    def of(cls, leaves: Sequence["_Group"]) -> "_Group":
        """Build the tree over `leaves`, cutting before each name of the highest level."""
        if len(leaves) == 1:
            return leaves[0]
        levels = [_level(leaf.name) for leaf in leaves[1:]]
        top = max(levels)
        cuts = [0, *(at for at, level in enumerate(levels, 1) if level == top), len(leaves)]
        parts = tuple(cls.of(leaves[start:stop]) for start, stop in pairwise(cuts))
        return cls("group-" + fingerprint(enumerate(p.key for p in parts)), leaves[0].name, parts)

    def keys(self) -> set[str]:
        return {self.key}.union(*(part.keys() for part in self.parts))


def _level(name: str) -> int:
    """Return the highest level at which a group starts at a name, from its hash's last zeros."""
    number = int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest())
    return ((number & -number).bit_length() - 1) // _BITS_A_LEVEL
