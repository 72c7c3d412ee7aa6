"""This module gives results in memory the kind of their input, with its labels."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT, Labels
from streampca.core.model.affine import VALUES
from streampca.core.model.data import score_names
from streampca.core.model.monitor import MEASURES, Diagnostics, Monitor
from streampca.errors import InputError
from streampca.io.readers.frames.pandas_frames import level_names
from streampca.io.readers.libraries import is_arrow_frame, is_instance, is_xarray
from streampca.io.readers.tables.table import spelt
from streampca.io.writers.writer import unique_names


def like_input(data: Any, rows: PreparedRows, records: Array, monitor: Monitor | None) -> Any:
    """Return scores, or with a `monitor` the diagnostics, as the kind of object that `data` is."""
    found = monitor and diagnostics_of(monitor, *(records[name].copy() for name in MEASURES))
    kept = _kept(rows)
    if is_xarray(data):
        return _on_grid(data, rows, found) if found else scores_on_grid(data, rows, records[VALUES])
    if found:
        columns = {
            name: np.broadcast_to(each, len(records)) for name, each in _named(found).items()
        }
    else:
        columns = dict(zip(score_names(records[VALUES].shape[1]), records[VALUES].T, strict=True))
    if is_arrow_frame(data):
        return _as_arrow(data, rows.labels(), kept, columns)
    if is_instance(data, "anndata", "AnnData"):
        data = data.obs
    if is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series"):
        frame = data if data.ndim > 1 else data.to_frame()
        frame = frame.T if rows.inputs.matched[0][0].is_turned else frame
        return _as_pandas(frame, rows.labels(), kept, columns)
    if rows.labels():
        raise InputError(
            f"{rows.inputs.name} is not one frame or DataArray, which labelled results could be "
            "like. Write them with streampca.transform, which keeps the labels."
        )
    return found or records[VALUES]


def diagnostics_of(monitor: Monitor, t2: Any, spe: Any) -> Diagnostics:
    return Diagnostics(t2, spe, monitor.limits["t2"], monitor.limits["spe"], monitor.confidence)


def _named(found: Diagnostics) -> dict[str, Any]:
    return {name: getattr(found, name) for name in (*MEASURES, "t2_limit", "spe_limit", "outliers")}


def _as_pandas(
    frame: Any, labels: list[Labels], kept: Array | None, columns: Mapping[str, Array]
) -> Any:
    places = {spelt(name): at for at, name in enumerate(frame.columns)}
    in_index = {*level_names(frame.index), "obs_names"} - places.keys()
    labels = [each for each in labels if each.name not in in_index]
    rows = slice(None) if kept is None else kept
    own = [
        frame.iloc[rows, places[each.name]].array if each.name in places else _filled(each)
        for each in labels
    ]
    names = unique_names((each.name for each in labels), list(columns))
    all_columns = {**dict(zip(names, own, strict=True)), **columns}
    return sys.modules["pandas"].DataFrame(all_columns, frame.index[rows])


def _as_arrow(
    data: Any, labels: list[Labels], kept: Array | None, columns: Mapping[str, Array]
) -> Any:
    from streampca.io.readers.tables.arrow import pa

    names = unique_names((each.name for each in labels), list(columns))
    is_polars = is_instance(data, "polars", "DataFrame")
    table = pa.table({name: np.ascontiguousarray(each) for name, each in columns.items()})
    for at, (name, each) in enumerate(zip(names, labels, strict=True)):
        if each.name in (data.columns if is_polars else getattr(data, "column_names", ())):
            own = data[each.name]
            own = own if kept is None else own.gather(kept) if is_polars else own.take(kept)
        else:
            own = pa.array(_filled(each), pa.string() if each.dtype == TEXT else None)
        table = table.add_column(at, name, pa.chunked_array(own) if is_polars else own)
    return sys.modules["polars"].from_arrow(table) if is_polars else table


def scores_on_grid(data: Any, rows: PreparedRows, scores: Array) -> Any:
    """Return scores as a `DataArray` along the sample axes of `data`, and then `component`."""
    numbers = np.arange(1, scores.shape[1] + 1)
    blank = _samples_of(data, rows).expand_dims(component=numbers, axis=-1)
    return blank.copy(data=scores.reshape(blank.shape)).rename("scores")


def _on_grid(data: Any, rows: PreparedRows, found: Diagnostics) -> Any:
    blank = _samples_of(data, rows)
    shaped = {
        name: blank.copy(data=each.reshape(blank.shape)) if isinstance(each, np.ndarray) else each
        for name, each in _named(found).items()
    }
    return sys.modules["xarray"].Dataset(shaped, attrs={"confidence": found.confidence})


def _samples_of(data: Any, rows: PreparedRows) -> Any:
    """Return a blank `DataArray` with a cell for each row, and the coordinates of those."""
    dimensions, kept = rows.inputs.matched[0][0].row_dimensions, _kept(rows)
    own = {name: each for name, each in data.coords.items() if {*each.dims} <= {*dimensions}}
    cells = np.empty([data.sizes[each] for each in dimensions], bool)
    blank = sys.modules["xarray"].DataArray(cells, dims=dimensions).assign_coords(own)
    if kept is None:
        return blank
    return (blank.stack(sample=dimensions) if dimensions[1:] else blank)[kept]


def _kept(rows: PreparedRows) -> Array | None:
    numbers = rows.opened[0].kept
    return numbers.values() if numbers else None


def _filled(labels: Labels) -> Array:
    values = labels.values()
    return np.array(values.tolist(), object) if np.ma.is_masked(values) else np.ma.getdata(values)
