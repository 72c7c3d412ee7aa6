"""This module tells arrays that scikit-learn can check from data that has to be streamed."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.reductions.moments import checked_weights
from streampca.errors import InputError
from streampca.io.objects import is_arrow_frame, is_dask_frame, is_instance


def is_streamed(data: Any) -> bool:
    """Tell whether `data` is something that `np.asarray` would load whole, or not understand."""
    if isinstance(data, list | tuple):
        return bool(data) and (isinstance(data[0], str | os.PathLike) or _is_chunked(data[0]))
    if is_dask_frame(data) or is_arrow_frame(data):
        in_memory = is_instance(data, "polars", "DataFrame") or is_instance(
            data, "pyarrow", "Table"
        )
        return not in_memory
    is_map = isinstance(data, np.memmap) and data.ndim == 2
    is_named = isinstance(data, str | os.PathLike | Iterator)
    return is_named or is_map or _is_chunked(data) or is_instance(data, "anndata", "AnnData")


def row_weights(given: Any, rows: int | None) -> Floats | str | None:
    """Return `sample_weight` as a checked weight for each row, a name, or None.

    `rows` is None for streamed data, whose weights may also be named.
    """
    if given is None or (rows is None and isinstance(given, str)):
        return given
    if np.isscalar(given):
        if rows is None or isinstance(given, str):
            raise InputError(f"sample_weight cannot be {given!r} here. Give one for each row.")
        given = np.full(rows, given)
    return checked_weights(given, rows, "sample_weight")


def _is_chunked(data: Any) -> bool:
    return hasattr(type(data), "chunks") and len(getattr(data, "shape", ())) >= 2
