"""The adapter for Dask's arrays."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array
import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.io.adapters.arrays import describe
from streampca.io.objects import Score
from streampca.io.sources.dask_blocks import client_of

__all__ = ["computed", "describe", "map_blocks"]


def map_blocks(value: Any, score: Score, sample_axes: Sequence[int], labelled: bool) -> Any:
    """Return a 2-D Dask array, with a block for each along the first of the sample axes."""
    first, *inner = sample_axes
    no_rows = [0 if axis == first else length for axis, length in enumerate(value.shape)]
    width = score(np.empty(no_rows), "").matrix.shape[1]
    whole = value.rechunk({axis: -1 for axis in range(value.ndim) if axis != first})
    rows_each = math.prod(value.shape[axis] for axis in inner)
    numbers = dask.array.arange(whole.numblocks[first], chunks=1)
    return dask.array.blockwise(  # type: ignore[no-untyped-call]
        partial(_score_block, score),
        (first, value.ndim),
        *(whole, range(value.ndim), numbers, (first,)),
        new_axes={value.ndim: width},
        adjust_chunks={first: tuple(rows * rows_each for rows in whole.chunks[first])},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0, 0)),
        token="streampca-scores",
    )


def _score_block(score: Score, block: Any, number: Array) -> Floats:
    return score(block, f"Block {number[0]} of the array").matrix


def computed(collection: Any) -> Any:
    """Compute a Dask collection, on the cluster that holds its data if one does."""
    return collection.compute(scheduler=client_of(collection))
