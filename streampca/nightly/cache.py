"""The cache of each input's sums, and of the sums of fixed groups of inputs.

An input's name alone decides whether a group starts at it. So a new, late or deleted input changes
only the few groups above it, and the same inputs give the same bits whatever the job's history.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from streampca.core.reductions.reduction import Reduction, Result, Tally, weighed
from streampca.errors import BadValueError
from streampca.storage.disk import ArrayFolder, remove
from streampca.storage.urls import Url
from streampca.stored import fingerprint, pack, unpack

_BITS_A_LEVEL = 3  # for groups of about 8
_GROUP, _SQUARED_WEIGHT = "group-", "squared_weight"
_NO_AGE = timedelta()
_LEAST_WEIGHT = 2.0**-100  # since weights are divided by


class Ages(NamedTuple):
    """Age of each input, by name in `of`, which gives it the weight 2^(−age / half-life)."""

    half_life: timedelta
    of: Mapping[str, timedelta]


class Lost(Exception):
    """Signal that the named inputs' sums are absent or damaged, so they must be read again."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


@dataclass(frozen=True)
class Clash(Exception):
    """Signal that a column is all missing in the named input, but has values in others."""

    name: str
    error: BadValueError


class SumCache:
    """A job's sums between runs, each under a digest of all that decides it."""

    def __init__(self, folder: Path, stored: Mapping[str, Url] | None = None) -> None:
        """Open the sums in `folder`. Those that are `stored` elsewhere are fetched when wanted."""
        self._arrays, self._stored = ArrayFolder(folder), dict(stored or {})
        self.in_use: set[str] = set()
        self.rows_read: Counter[str] = Counter()  # for each input that this run had to sum
        self.effective_rows: float | None = None  # (Σw)² / Σw², if the last merge weighed them

    def has(self, key: str) -> bool:
        return self.is_stored(key) or self.path(key).exists()

    def is_stored(self, key: str) -> bool:
        """Tell whether the sums under `key` are in the job's object store."""
        return key in self._stored

    def path(self, key: str) -> Path:
        return self._arrays.path(key)

    def keys(self, of_inputs: bool = False) -> set[str]:
        keys = self._arrays.keys() | self._stored.keys()
        return {key for key in keys if not (of_inputs and key.startswith(_GROUP))}

    def put(self, key: str, result: Any, **extra: float) -> None:
        self._stored.pop(key, None)
        # A group that a crash has damaged is merged again, but an input's file may be gone.
        self._arrays.put(key, pack(result) | extra, durably=not key.startswith(_GROUP))

    def get(self, key: str, kind: type[Result]) -> Result | None:
        """Return the sums under `key`, or None if they are absent. Damaged ones are deleted."""
        if self.is_stored(key) and not self.path(key).exists():
            with suppress(FileNotFoundError):
                self._stored[key].download(self.path(key))
        try:
            with self._arrays.open(key) as arrays:
                return unpack(kind, arrays)
        except MemoryError:
            raise
        except Exception:  # zipfile raises many kinds
            remove(self.path(key))
            self._stored.pop(key, None)
            return None

    def merged(
        self, keys: Mapping[str, str], reduction: Reduction[Result], ages: Ages | None = None
    ) -> Result:
        """Return the total of the inputs' sums. `keys` gives their keys by name, in order."""
        leaves = [
            _Group(key, name, (), ages.of[name] if ages else _NO_AGE) for name, key in keys.items()
        ]
        root = _Group.of(leaves, ages and ages.half_life)
        self.in_use |= root.keys()
        total = self._sum_of(root, reduction)
        if ages and isinstance(total, Tally) and total.weight:
            self.effective_rows = total.weight**2 / self._squared_weight(root, total)
        return total

    def keep_only(self, keys: Collection[str]) -> None:
        self._arrays.keep_only(keys)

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
        squared = 0.0
        for part in group.parts:
            own = self._sum_of(part, reduction)
            if group.half_life:
                factor = max(2 ** ((group.age - part.age) / group.half_life), _LEAST_WEIGHT)
                squared += factor**2 * self._squared_weight(part, own)
                own = weighed(own, factor)
            try:
                total = own if total is None else reduction.merge(total, own)
            except BadValueError as error:
                raise Clash(part.name if error.row else group.name, error) from None
            del own
        assert total is not None
        self.put(group.key, total, **{_SQUARED_WEIGHT: squared} if group.half_life else {})
        return total

    def _squared_weight(self, group: "_Group", sums: object) -> float:
        if not group.parts:
            return sums.weight if isinstance(sums, Tally) else 0.0
        with self._arrays.open(group.key) as arrays:
            return float(arrays[_SQUARED_WEIGHT])


@dataclass(frozen=True)
class _Group:
    """Node of the tree of sums. One with no parts is a single input."""

    key: str
    name: str  # of its first input
    parts: tuple["_Group", ...]
    age: timedelta  # of its newest input, which weighs 1 in its sums
    half_life: timedelta | None = None

    @classmethod
    def of(cls, leaves: Sequence["_Group"], half_life: timedelta | None) -> "_Group":
        """Build the tree over `leaves`, cutting before each name of the highest level."""
        if len(leaves) == 1:
            return leaves[0]
        levels = [_level(leaf.name) for leaf in leaves[1:]]
        top = max(levels)
        cuts = [0, *(at for at, level in enumerate(levels, 1) if level == top), len(leaves)]
        parts = tuple(cls.of(leaves[start:stop], half_life) for start, stop in pairwise(cuts))
        forgetting = [half_life.total_seconds()] if half_life else []
        key = _GROUP + fingerprint([*enumerate(part.key for part in parts), *forgetting])
        return cls(key, leaves[0].name, parts, min(part.age for part in parts), half_life)

    def keys(self) -> set[str]:
        return {self.key}.union(*(part.keys() for part in self.parts))


@lru_cache(1 << 16)
def _level(name: str) -> int:
    """Return the highest level at which a group starts at a name, from its hash's last zeros."""
    number = int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest())
    return ((number & -number).bit_length() - 1) // _BITS_A_LEVEL
