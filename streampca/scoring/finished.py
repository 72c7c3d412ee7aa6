"""A job skips an output that exists if that is just what it would write. This module tells."""

import csv
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np

from streampca.bind.opening import bind_input
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.model.affine import AffineMap
from streampca.engine.passes.mapping import mapped_tiles
from streampca.errors import InputError
from streampca.io.sources.source import Source
from streampca.io.writers.writer import Layout
from streampca.options.table import Options
from streampca.scoring.destination import Output
from streampca.storage.disk import Scratch, has_stamp, stamp, was_altered
from streampca.storage.places import LocalPlace, Place

_WITHOUT_IDS = (".npy", ".csv")  # whose formats have no room for ids

# This returns the rows from a start up to a stop, which follow those of the last call.
_Next = Callable[[int, int], Array]

_CELLS_AT_ONCE = 1 << 15


def is_finished(output: Output, layout: Layout, affine: AffineMap) -> bool:
    """Tell whether the output exists, and this model made it whole from this input."""
    with suppress(InputError, OSError, ValueError, csv.Error):
        place = output.target.place
        path = place.path if isinstance(place, LocalPlace) else None
        if output.target.suffix in _WITHOUT_IDS:
            if _is_older_than_its_input(place, output):
                return False
            is_vouched_for = bool(path and has_stamp(path, stamp_text(layout)))
        else:
            ids = _stored(place, layout, output.target.suffix).stamp
            if any(ids.get(key) != layout.attributes[key] for key in ("model_id", "input_id")):
                return False
            is_vouched_for = not (
                path and (_is_older_than_its_input(place, output) or was_altered(path))
            )
        if not is_vouched_for:
            _check_rows(place, output, layout, affine)
            if path:
                stamp(path, stamp_text(layout))
        return True
    return False


def stamp_text(layout: Layout) -> str:
    return "{model_id} {input_id}".format_map(layout.attributes)


def _stored(place: Place, layout: Layout, suffix: str) -> Source:
    """Open an output's values, or raise `ValueError` unless they are whole and fit the layout."""
    axes = {"sample_axes": tuple(range(len(layout.samples)))} if layout.samples[1:] else {}
    bound = bind_input(place, Spec(Options().updated(axes), fallback=f"/{layout.name}"))
    rows, columns = layout.shape
    # A table starts with its labels, and ends with any diagnostics.
    extra = bound.columns.total - columns - (len(layout.limits) if bound.is_table else 0)
    if bound.row_table.count != rows or extra < 0 or (extra and not bound.is_table):
        raise ValueError("it has another shape")
    found = bound.values.read(np.arange(columns) + extra, (), Scratch.none()).sources[0]
    dtype = np.promote_types(layout.dtype, "f4") if suffix == ".parquet" else layout.dtype
    if found.notes or found.dtype != dtype:
        raise ValueError("it has another type, or missing chunks")
    return found


def _is_older_than_its_input(place: Place, output: Output) -> bool:
    arrived = max((watched.place.arrived() for watched in output.rows.watched()), default=0)
    return arrived > max((entry.modified_ns for entry in place.walk()), default=0)


def _check_rows(place: Place, output: Output, layout: Layout, affine: AffineMap) -> None:
    """Compute all the rows again, and raise `ValueError` unless the output has them."""
    opened = _csv_rows if output.target.suffix == ".csv" else _array_rows
    with opened(place, output, layout) as read:
        for first, records in mapped_tiles(output.rows, affine):
            if not _are_close(read(first, first + len(records)), records, layout):
                raise ValueError("it has other values")


@contextmanager
def _array_rows(place: Place, output: Output, layout: Layout) -> Iterator[_Next]:
    yield _stored(place, layout, output.target.suffix).read_once


@contextmanager
def _csv_rows(place: Place, output: Output, layout: Layout) -> Iterator[_Next]:
    """Read the numbers of a CSV file, and raise `ValueError` if it is cut short or goes on."""
    width = layout.shape[1] + len(layout.limits)

    def read(start: int, stop: int) -> Array:
        values, step = np.empty((stop - start, width)), max(_CELLS_AT_ONCE // width, 1)
        for part in np.split(values, range(step, len(values), step)):
            cells = [row[len(output.labels) :] for row in islice(rows, len(part))]
            part[...] = np.array(cells, float).reshape(part.shape)
        return values

    with place.open() as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        is_whole, _ = file.read(1) == b"\n", file.seek(0)
        rows = csv.reader(io.TextIOWrapper(file, "utf-8", newline=""))
        names = next(rows, [])
        own = [name.lstrip("'").rstrip("_") for name in names[: len(output.labels)]]
        is_alike = own == [each.name.lstrip("'").rstrip("_") for each in output.labels]
        if not (is_whole and is_alike and names[len(own) + layout.shape[1] :] == [*layout.limits]):
            raise ValueError("it is cut short, or has other columns")
        yield read
        if next(rows, None):
            raise ValueError("it has more rows")


def _are_close(found: Array, records: Array, layout: Layout) -> bool:
    """Compare with freshly mapped rows, allowing for the rounding of another kernel."""
    expected = np.column_stack([records[name] for name in layout.arrays])
    sizes = np.abs(np.nan_to_num(expected)).max(axis=0)
    values = sizes[: layout.shape[1]]
    tolerance = 1e-10 * sizes
    tolerance[: len(values)] += float(np.finfo(layout.dtype).eps) * values
    tolerance[len(values) :] += 1e-10 * (values @ values)  # SPE is a difference of such squares
    tolerance += float(np.finfo(layout.dtype).smallest_subnormal)
    own = slice(found.shape[1])  # an array has any measures beside it
    close = np.isclose(found, expected[:, own], rtol=0, atol=tolerance[own], equal_nan=True)
    return bool(close.all())
