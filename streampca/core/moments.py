"""`Moments`: all that PCA needs to know of some rows, in a form that merges."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streampca.core import bad_values
from streampca.core.accumulator import Accumulator
from streampca.core.arrays import Array, Floats, as_matrix
from streampca.core.blas_threads import single_thread
from streampca.core.gram import tile_rows, tiles
from streampca.core.pooling import pool_means
from streampca.errors import InputError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Moments:
    """The count, mean and centred Gram matrix of some rows.

    Make them with `Moments.of(rows)`, pool them with `+`, and solve them with `streampca.fit`.
    They take 8n² bytes for n columns, however many rows they stand for.

    Attributes
    ----------
    count : int
        Rows seen.
    weight : float
        Their total weight, at 1 a row.
    shift, remainder : ndarray of shape (n,)
        The column means, as a float64 and what rounding left over.
    gram : ndarray of shape (n, n)
        The upper triangle of (A − mean)ᵀ(A − mean), with zeros below it.
    gaps : ndarray of shape (n,)
        Missing values in each column. A column that is all gaps has zeros in the arrays above.
    mixed : bool
        Whether any of the rows were summed with `precision="mixed"`.
    """

    count: int
    weight: float
    shift: Floats
    remainder: Floats
    gram: Floats
    gaps: NDArray[np.int64]
    mixed: bool

    @classmethod
    def of(cls, rows: ArrayLike) -> "Moments":
        """The moments of a 2-D array in memory, which may have no rows."""
        matrix = as_matrix(rows)
        accumulator = Accumulator(matrix.shape[1], "float64")
        accumulator.start()
        with single_thread():
            for tile in tiles(0, len(matrix), tile_rows(matrix.shape[1])):
                accumulator.add(matrix[tile])
            return finish(accumulator)

    @property
    def columns(self) -> int:
        return len(self.shift)

    @property
    def mean(self) -> Floats:
        return np.where(self.gaps == self.count, np.nan, self.shift)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        return absorb(self, replace(other, gram=other.gram.copy()))

    def __radd__(self, other: int) -> "Moments":
        """Let `sum()` start from its 0."""
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"<Moments of {self.count:,} rows and {self.columns:,} columns>"


def finish(accumulator: Accumulator) -> Moments:
    shift, remainder, gram = accumulator.finish()
    gaps = np.zeros(len(shift), np.int64)
    gaps[accumulator.missing_columns] = accumulator.count
    return Moments(
        count=accumulator.count,
        weight=float(accumulator.count),
        shift=shift,
        remainder=remainder,
        gram=gram,
        gaps=gaps,
        mixed=accumulator.precision == "mixed",
    )


@np.errstate(all="ignore")  # the solve refuses sums that overflowed
def absorb(first: Moments, second: Moments) -> Moments:
    """`first + second` without a third Gram matrix: `second` gives up its own to the result."""
    if first.columns != second.columns:
        raise InputError(
            f"Moments of {first.columns:,} and of {second.columns:,} columns cannot be pooled. "
            "Give rows of one width."
        )
    np.add(first.gram, second.gram, out=second.gram)
    if not (first.count and second.count):
        return replace(first if first.count else second, gram=second.gram)

    disagree = np.flatnonzero((first.gaps > 0) != (second.gaps > 0))
    if disagree.size:
        column = int(disagree[0])
        raise bad_values.gap(0 if first.gaps[column] else first.count, column)

    with single_thread():
        shift, remainder = pool_means(
            second.gram,
            np.array([first.weight, second.weight]),
            np.stack([first.shift, second.shift]),
            np.stack([first.remainder, second.remainder]),
        )
    return Moments(
        count=first.count + second.count,
        weight=first.weight + second.weight,
        shift=shift,
        remainder=remainder,
        gram=second.gram,
        gaps=first.gaps + second.gaps,
        mixed=first.mixed or second.mixed,
    )


def pack(moments: Moments) -> dict[str, Array]:
    """Plain arrays, for storing."""
    arrays = {field.name: np.asarray(getattr(moments, field.name)) for field in fields(Moments)}
    return arrays | {"mixed": np.asarray(moments.mixed, np.int8)}


def unpack(arrays: Mapping[str, Any]) -> Moments:
    return Moments(
        count=int(arrays["count"]),
        weight=float(arrays["weight"]),
        shift=arrays["shift"],
        remainder=arrays["remainder"],
        gram=arrays["gram"],
        gaps=arrays["gaps"],
        mixed=bool(arrays["mixed"]),
    )
