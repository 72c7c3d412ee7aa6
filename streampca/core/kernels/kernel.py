"""The interface of a kernel, and the rules that make any kernel's sums repeatable.

Tile and panel sizes fix the order of every sum, so they depend on the width alone, never on the
CPU, the budget or the number of workers.

A column whose squares underflow is flagged, so that it does not pass for a constant one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streampca.core.arrays import Array, Block, Floats, Split, TileSize
from streampca.sizes import SIZES

# Calls a function on each panel, in any order: the built-in `map`, or a thread pool's.
PanelMap = Callable[[Callable[[slice], None], Iterable[slice]], Iterable[None]]

# What a kernel adds to: an array, or what its `resident` has made of one. Of that, a caller may
# only take the `diagonal()`, and set entries.
Sums = Any

_PANEL_COLUMNS = 512
_WIDEST_WITHOUT_PANELS = 1024
_TILE_VALUES = 1 << 19
_MOST_PASSING_VALUES = 1 << 22

SPARSE_TILE_ROWS = 2048

# A sum of squares below this may have lost digits to underflow.
UNDERFLOW_LIMIT = 1e-280
# Such a sum is raised to this if its column varies. No other sum notices it, but it is not zero.
UNDERFLOW_SENTINEL = 1e-300


class Affine(NamedTuple):
    """The map (rows − shift) @ matrix + bias, in which `ignored` columns count as zero."""

    matrix: Floats
    shift: Floats | None = None
    bias: Floats | None = None
    ignored: Array | None = None


class Lengths(NamedTuple):
    """A request for the squared length of each (row − remainder) · gains, added to `squares`."""

    squares: Floats
    remainder: Floats
    gains: Floats


class Centring(NamedTuple):
    """The subtraction from each row of its group's row of `means`, which leaves `gaps` at zero."""

    means: Floats
    groups: Array | None  # or there is just one
    weights: Floats
    gaps: Array | None = None


class Kernel(ABC):
    """The arithmetic on one tile, for one thread, which may share wide products by `panel_map`.

    Dense `values` may have any real type and any strides, and are never changed. A `shift` comes
    off each row first, and `weights` say how many times each row counts. Nothing is checked: a
    value that is not finite shows in the results.
    """

    name: str

    def __init__(self, panel_map: PanelMap = map) -> None:
        self._panel_map = panel_map

    @abstractmethod
    def gram_bytes(self, tiles: TileSize, mixed: bool) -> int:
        """Return the memory that adding such tiles to a Gram matrix takes, besides their splits."""

    @abstractmethod
    def sum_columns(
        self, values: Array, shift: Floats | None = None, weights: Floats | None = None
    ) -> Floats:
        """Return the sum of each column."""

    @abstractmethod
    def add_gram(
        self,
        gram: Sums,
        values: Array,
        shift: Floats | None = None,
        weights: Floats | None = None,
        *,
        sign: int = 1,
        mixed: bool = False,
    ) -> Floats:
        """Add `sign` · rowsᵀ rows to the upper triangle of `gram`, and return the column sums.

        Unweighted small integers need a whole shift within their range, and are summed exactly.
        With `mixed`, other unweighted rows are multiplied in float32 where its range allows.
        """

    @abstractmethod
    def split(self, block: Block, scratch: Floats, fullest: float) -> Split:
        """Move the columns that store over the share `fullest` of their rows into `scratch`."""

    @abstractmethod
    def add_split_gram(self, gram: Sums, tile: Split) -> Floats:
        """Add a split tile's products to `gram`, and return the column sums.

        Sparse columns whose squares underflow are flagged.
        """

    @abstractmethod
    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        """Set the row-major `out` to `rows @ matrix`."""

    @abstractmethod
    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        """Add `rows @ matrix` to the row-major `out`."""

    @abstractmethod
    def add_transposed_product(
        self, rows: Block, matrix: Floats, out: Floats, shift: Floats | None = None
    ) -> None:
        """Add `rows.T @ matrix` to the row-major `out`. Only dense rows may have a `shift`."""

    @abstractmethod
    def subtract_means(self, values: Array, by: Centring, out: Floats) -> tuple[Floats, Floats]:
        """Centre the rows into the row-major `out`, which may be `values` itself.

        Return the weighted sums of what is left, by group, and those of its squares, in all.
        """

    @abstractmethod
    def squared_lengths(self, rows: Floats) -> Floats:
        """Return the sum of each row's squares."""

    @abstractmethod
    def unshuffle(self, planes: Array, out: Array) -> None:
        """Fill the contiguous `out` from its values' first bytes, then their second, and so on."""

    def widen(self, values: Array, out: Floats) -> Floats:
        """Copy `values` into the contiguous, row-major `out`, and return that."""
        out[...] = values
        return out

    def measure_rows(self, rows: Floats) -> Floats:
        """Return, as three vectors, each row's mean in two terms and its squares about that."""
        shifts = rows.mean(axis=1)
        centred = rows - shifts[:, None]
        remainders = centred.mean(axis=1)
        centred -= remainders[:, None]
        return np.stack([shifts, remainders, self.squared_lengths(centred)])

    def rescale_rows(self, rows: Floats, divisors: Floats, means: Floats | None = None) -> None:
        """Take any `means`, in two terms, off the rows in place, and then divide them."""
        for term in () if means is None else means:
            rows -= term[:, None]
        rows /= divisors[:, None]

    def map_at_once(
        self, values: Array, affine: Affine, out: Array, lengths: Lengths | None = None
    ) -> bool:
        """Map the rows into a float32 or float64 `out` in one walk, and tell if all is finite.

        If not, or if the kernel has no such walk, the caller must go step by step. On the CPU that
        gives the same bits.
        """
        return False

    def resident(self, sums: Floats) -> Sums:
        """Return what to add to in place of `sums`, until it is `collected`."""
        return sums

    def collected(self, sums: Sums) -> Floats:
        """Return the array that was made `resident`, with all that has been added since."""
        return sums  # type: ignore[no-any-return]

    def add_round_trip(
        self, values: Array, affine: Affine, weights: Floats | None, sums: Sums
    ) -> bool:
        """Add the shifted rows' transpose times their weighted scores to resident `sums`.

        Return False, with nothing added, if a score is not finite or the kernel has no such walk.
        """
        return False

    def leading_eigenpairs(self, matrix: Floats, count: int) -> tuple[Floats, Floats] | None:
        """Solve an upper triangle for all its values and `count` vectors, or leave it to LAPACK."""
        return None

    def times(self, rows: Block, matrix: Floats) -> Floats:
        """Return `rows @ matrix` in float64. Either or both may be a vector."""
        left = rows if rows.ndim == 2 else rows[None]
        right = np.asarray(matrix if matrix.ndim == 2 else matrix[:, None], np.float64)
        out = np.zeros((left.shape[0], right.shape[1]))
        (self.multiply if isinstance(left, np.ndarray) else self.add_sparse_product)(
            left, right, out
        )
        return out.reshape(rows.shape[:-1] + matrix.shape[1:])


def tile_rows(columns: int) -> int:
    """Return how many rows to multiply at once.

    They are enough to hide the cost of a call, and few enough to stay in the cache.
    """
    return min(max(_TILE_VALUES // columns // 1024, 1) * 1024, SIZES.most_tile_rows)


def passing_tile_rows(columns: int) -> int:
    """Return the rows of a tile for a pass that makes no Gram matrix.

    Such a pass may meet millions of columns, so its tiles can be as short as one row.
    """
    return min(tile_rows(columns), 4096, max(_MOST_PASSING_VALUES // columns, 1))


def tiles(start: int, stop: int, most_rows: int) -> Iterator[slice]:
    """Cut a range of rows evenly into the fewest tiles of at most `most_rows`."""
    rows = stop - start
    count = -(-rows // most_rows)
    for index in range(count):
        yield slice(start + rows * index // count, start + rows * (index + 1) // count)


def panels(columns: int) -> list[slice]:
    """Cut a Gram matrix's columns into ranges that threads can fill apart, the costliest first."""
    width = columns if columns <= _WIDEST_WITHOUT_PANELS else _PANEL_COLUMNS
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


def flag_underflow(
    gram: Sums, rows: Array, shift: Floats | None = None, columns: Array | None = None
) -> None:
    """Flag the columns whose squares are tiny although `rows` differ from `shift`, or from zero.

    `rows` holds the values of all the columns, or just of `columns`.
    """
    squares = gram.diagonal() if columns is None else gram.diagonal()[columns]
    tiny = np.flatnonzero(squares < UNDERFLOW_LIMIT)
    if tiny.size:
        span = slice(tiny[0], tiny[-1] + 1)  # a view, where picking the columns would copy them
        centre = 0.0 if shift is None else shift[span]
        differs = np.not_equal(rows[:, span], centre, signature="dd->?")  # as they were summed
        varying = np.intersect1d(tiny, span.start + np.flatnonzero(differs.any(axis=0)))
        flag_varying(gram, varying if columns is None else columns[varying])


def flag_varying(gram: Sums, columns: Array) -> None:
    """Raise these columns' entries on the diagonal of `gram` to at least `UNDERFLOW_SENTINEL`."""
    gram[columns, columns] = np.maximum(gram.diagonal()[columns], UNDERFLOW_SENTINEL)
