"""A kernel does the arithmetic on one tile, whether with compiled code or with BLAS."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Block, Split, TileSize
from streampca.core.kernels.gram import PanelMap


class Affine(NamedTuple):
    """This is the map (rows − shift) @ matrix + bias, in which `ignored` columns count as zero."""

    matrix: Floats
    shift: Floats | None = None
    bias: Floats | None = None
    ignored: Array | None = None


class Lengths(NamedTuple):
    """This asks for the squared length of each (row − remainder) · gains, added to `squares`."""

    squares: Floats
    remainder: Floats
    gains: Floats


class Kernel(ABC):
    """A kernel serves one thread, which may share its wide products out by `panel_map`.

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
        gram: Floats,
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
        """Split `block` as `Split.of` does."""

    @abstractmethod
    def add_split_gram(self, gram: Floats, tile: Split) -> Floats:
        """Do as `add_gram` for a split tile, and flag the sparse columns that underflow."""

    @abstractmethod
    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        """Set the row-major `out` to `rows @ matrix`."""

    @abstractmethod
    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        """Add `rows @ matrix` to the row-major `out`."""

    @abstractmethod
    def squared_lengths(self, rows: Floats) -> Floats:
        """Return the sum of each row's squares."""

    @abstractmethod
    def unshuffle(self, planes: Array, out: Array) -> None:
        """Fill the contiguous `out` from its values' first bytes, then their second, and so on."""

    def map_at_once(
        self, values: Array, affine: Affine, out: Array, lengths: Lengths | None = None
    ) -> bool:
        """Map the rows into a float32 or float64 `out` in one walk, and tell if all is finite.

        If not, or if the kernel has no such walk, the caller must go step by step. That gives the
        same bits.
        """
        return False

    def times(self, rows: Block, matrix: Floats) -> Floats:
        """Return `rows @ matrix` in float64. Either or both may be a vector."""
        left = rows if rows.ndim == 2 else rows[None]
        right = np.asarray(matrix if matrix.ndim == 2 else matrix[:, None], np.float64)
        out = np.zeros((left.shape[0], right.shape[1]))
        (self.multiply if isinstance(left, np.ndarray) else self.add_sparse_product)(
            left, right, out
        )
        return out.reshape(rows.shape[:-1] + matrix.shape[1:])
