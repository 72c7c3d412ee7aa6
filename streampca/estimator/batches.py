"""The state of `partial_fit`: most of the rows seen as moments, and the latest as rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import assert_all_finite

from streampca.core.arrays import Block, Floats, is_sparse
from streampca.core.kernels.kernel import tiles
from streampca.core.reductions.moments import Moments, absorb
from streampca.errors import BadValueError
from streampca.fitting.fit import is_wide
from streampca.storage.fetching import overlapped

# Moments cost n² to make and to pool, so a piece needs many rows. Threads need several pieces.
_PIECE_ROWS, _PIECE_VALUES = 4096, 1 << 22
_MOST_WAITING_ROWS = 1024
_MOST_BYTES_IN_FLIGHT = 1 << 29


@dataclass(frozen=True)
class Batches:
    """The rows so far. Adding makes a new value, so a refused batch leaves no trace."""

    moments: Moments | None = None
    waiting: tuple[tuple[Block, Floats], ...] = ()  # rows and their weights
    waiting_rows: int = 0

    @property
    def rows(self) -> int:
        return self.waiting_rows + (self.moments.count if self.moments else 0)

    def plus(self, rows: Block, weights: Floats | None, workers: int) -> "Batches":
        """Add a batch. It waits as a copy while the rows are few, or too few for their width."""
        count, columns = rows.shape
        weights = np.ones(count) if weights is None else weights
        total = self.waiting_rows + count
        if not count:
            return self
        if total < _MOST_WAITING_ROWS or (not self.moments and is_wide(total, columns)):
            assert_all_finite(rows, input_name="X")
            return Batches(self.moments, (*self.waiting, (rows.copy(), weights.copy())), total)
        summed = replace(self, moments=_pooled(self.moments, rows, weights, workers))
        return summed.flushed(workers)

    def flushed(self, workers: int) -> "Batches":
        """Return these batches with the waiting rows summed into the moments."""
        if not self.waiting:
            return self
        return Batches(_pooled(self.moments, *self._joined(), workers))

    def as_data(self, workers: int) -> tuple[Any, Floats | None]:
        """Return what to give `fit`: the moments if there are any, or else rows and weights."""
        return (self.flushed(workers).moments, None) if self.moments else self._joined()

    def _joined(self) -> tuple[Block, Floats]:
        blocks, weights = zip(*self.waiting, strict=True)
        if not any(map(is_sparse, blocks)):
            return np.concatenate(blocks), np.concatenate(weights)
        rows = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, blocks)), "csr")
        return rows, np.concatenate(weights)


def _pooled(total: Moments | None, rows: Block, weights: Floats, workers: int) -> Moments:
    """Return `total` with the rows summed into it, and refuse any that are not finite.

    The moments of each piece in flight take 8n² bytes.
    """
    count, columns = rows.shape
    pieces = list(tiles(0, count, max(_PIECE_ROWS, _PIECE_VALUES // columns)))
    in_flight = max(min(workers, len(pieces), _MOST_BYTES_IN_FLIGHT // (8 * columns**2)), 1)
    try:
        for part in overlapped(lambda at: Moments.of(rows[at], weights[at]), pieces, in_flight):
            if part.gaps.any() or not weights.all():  # the sums pass over those values
                assert_all_finite(rows, input_name="X")
            total = absorb(total, part) if total else part
    except BadValueError:
        assert_all_finite(rows, input_name="X")
        raise
    assert total is not None
    return total
