"""A few numbers by which a set of rows is recognised, in any order and in any files.

Each row's values are hashed. The count and the sum of the hashes tell whether two sets are the
same. The smallest hashes are a sample that any two sets draw alike, so they show shared rows.
"""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from streampca.core.arrays import Array, Block, Tile, is_sparse
from streampca.core.kernels.kernel import PanelMap
from streampca.core.reductions.reduction import Footprint, Reduction

_SAMPLED, _FEWEST_TELLING = 16, 4
_VALUES_AT_ONCE = 1 << 15  # so that they stay in the cache
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Sketch:
    """The count of some rows, the sum of their hashes, and the smallest of those in order."""

    rows: int = 0
    total: int = 0
    least: tuple[int, ...] = ()

    def __add__(self, other: "Sketch") -> "Sketch":
        least = heapq.nsmallest(_SAMPLED, self.least + other.least)
        return Sketch(self.rows + other.rows, (self.total + other.total) % 2**64, tuple(least))

    @classmethod
    def of_all(cls, parts: Iterable["Sketch"]) -> "Sketch":
        return reduce(cls.__add__, parts, cls())

    @property
    def text(self) -> str:
        """Its stored form."""
        return f"{self.rows}:{np.array([self.total, *self.least], '>u8').tobytes().hex()}"

    @staticmethod
    @lru_cache(1 << 16)
    def parsed(text: str) -> "Sketch":
        rows, _, digits = text.partition(":")
        total, *least = np.frombuffer(bytes.fromhex(digits), ">u8").tolist()
        return Sketch(int(rows), total, tuple(least))

    @property
    def distinctive(self) -> tuple[int, ...]:
        """Its sample, unless rows recur in that by themselves, as those of small counts do."""
        return self.least if len(set(self.least)) == len(self.least) else ()

    def share_within(self, others: Sequence["Sketch"]) -> float:
        """Estimate the share of these rows that are among the others', or 0 if none can tell."""
        reach = min((each.least[-1] for each in others if each.rows > _SAMPLED), default=2**64)
        sample = [each for each in self.distinctive if each <= reach]
        if len(sample) < max(min(_FEWEST_TELLING, self.rows), 1):
            return 0.0
        theirs = {value for each in others for value in each.least}
        return sum(each in theirs for each in sample) / len(sample)


@dataclass(frozen=True, eq=False)
class SketchReduction(Reduction[Sketch]):
    """Reduction to a `Sketch`. Columns that have `names` may come in any order."""

    names: Sequence[str] | None = None

    result_type = Sketch

    @staticmethod
    def merge(first: Sketch, second: Sketch) -> Sketch:
        return first + second

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Sketch]:
        factors = self._factors()

        def sketch_of(tile: Tile) -> Sketch:
            hashes = scrambled(_weighted_bits(tile.values, factors))
            least = np.partition(hashes, min(_SAMPLED, len(hashes)) - 1)[:_SAMPLED]
            return Sketch(len(hashes), int(hashes.sum()), tuple(sorted(least.tolist())))

        return lambda tiles: Sketch.of_all(map(sketch_of, tiles))

    @property
    def footprint(self) -> Footprint:
        values = max(_VALUES_AT_ONCE, self.tiles.columns, self.tiles.sparse_values or 0)
        return Footprint(1024, {"hashing": 24 * values + 32 * self.tiles.rows})

    def _factors(self) -> Array:
        """Return an odd number for each column."""
        if not self.names:
            return scrambled(np.arange(1, self.tiles.columns + 1, dtype=np.uint64)) | np.uint64(1)
        return hashed_texts(self.names) | np.uint64(1)


def scrambled(words: Array) -> Array:
    """Scramble words one to one, as SplitMix64 does, so that the smallest are a fair sample."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)  # type: ignore[no-any-return]


def hashed_texts(texts: Iterable[str]) -> Array:
    encoded = (text.encode(errors="replace") for text in texts)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded)
    return np.frombuffer(digests, "<u8")


def _weighted_bits(values: Block, factors: Array) -> Array:
    """Return for each row the sum of its values' bits times `factors`, modulo 2⁶⁴."""
    if is_sparse(values):
        parts = _bits(values.data), values.indices, values.indptr
        return type(values)(parts, shape=values.shape) @ factors  # type: ignore[no-any-return]
    step = max(_VALUES_AT_ONCE // values.shape[1], 1)
    starts = range(0, values.shape[0], step)
    return np.concatenate(
        [np.einsum("ij,j", _bits(values[at : at + step]), factors) for at in starts]
    )


def _bits(values: Array) -> Array:
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # which makes −0 into 0
    bits ^= bits >> _HALF  # or a product would lose most of the sign and the exponent
    return bits
