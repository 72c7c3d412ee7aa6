"""A job skips an output that exists if that is just what it would write. This module tells."""

import csv
import io
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from streampca.core.arrays import Array
from streampca.core.model.affine import VALUES, AffineMap
from streampca.engine.passes.mapping import map_here
from streampca.errors import InputError
from streampca.formats.matrix import Reading
from streampca.inputs.opening import open_input
from streampca.outputs.writer import Layout
from streampca.projection.destination import Output
from streampca.storage import paths
from streampca.storage.places import Place
from streampca.storage.scratch import Scratch

_ROWS_SPOT_CHECKED = 16


def is_finished(output: Output, layout: Layout, affine: AffineMap) -> bool:
    """Tell whether the output exists, and this model made it from this input."""
    suffix, (rows, columns) = output.target.suffix, layout.shape
    with suppress(InputError, OSError, ValueError, csv.Error):
        place = paths.single(output.target.location)
        if suffix == ".csv":
            return _passes_spot_check(_first_rows(place, layout), place, output, layout, affine)
        matrix = open_input(place, Reading(preferred=f"/{layout.name}"))
        # A table starts with its labels, and ends with any diagnostics.
        extra = matrix.columns.total - columns - (len(layout.limits) if matrix.is_table else 0)
        if matrix.rows != rows or extra < 0 or (extra and not matrix.is_table):
            return False
        found = matrix.read(np.arange(columns) + extra, Scratch(Path(), _no_conversion)).sources[0]
        dtype = np.promote_types(layout.dtype, "f4") if suffix == ".parquet" else layout.dtype
        if found.notes or found.dtype != dtype:
            return False
        if suffix == ".npy":
            head = (
                found.read_once(0, min(rows, _ROWS_SPOT_CHECKED))
                if rows
                else np.empty((0, columns))
            )
            return _passes_spot_check(head, place, output, layout, affine)
        return all(
            found.stamp.get(key) == layout.attributes[key] for key in ("model_id", "input_id")
        )
    return False


def _no_conversion(name: str, bytes_each: int, most_threads: int) -> int:
    raise InputError(f"{name} is not as streampca writes it.")


def _first_rows(place: Place, layout: Layout) -> Array:
    with io.TextIOWrapper(place.open(), "utf-8", newline="") as text:
        names, *rows = islice(csv.reader(text), 1 + _ROWS_SPOT_CHECKED)
    stop = len(names) - len(layout.limits)
    if names[stop:] != list(layout.limits):
        raise ValueError(names)
    values = [row[stop - layout.shape[1] : stop] for row in rows]
    return np.array(values, float).reshape(len(rows), layout.shape[1])


def _passes_spot_check(
    head: Array, place: Place, output: Output, layout: Layout, affine: AffineMap
) -> bool:
    """Tell whether a file with no room for a stamp is newer than its input, and begins alike."""
    arrived = max((watched.place.arrived() for watched in output.rows.watched()), default=0)
    is_older = arrived > next(place.walk()).modified_ns
    if is_older or len(head) != min(layout.shape[0], _ROWS_SPOT_CHECKED):
        return False
    if not len(head):
        return True
    expected = map_here(output.rows.between(0, len(head)), affine)[VALUES]
    largest = np.abs(np.nan_to_num(expected)).max(axis=0)
    tolerance = max(2 * float(np.finfo(layout.dtype).eps), 1e-10) * largest
    return bool(np.isclose(head, expected, rtol=0, atol=tolerance, equal_nan=True).all())
