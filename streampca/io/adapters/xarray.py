"""The adapter for xarray's `DataArray` and `Dataset`, on Dask or not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import xarray

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, Projection
from streampca.core.labels.labels import TEXT, Labels
from streampca.core.model.loadings import blank_cells
from streampca.errors import InputError
from streampca.findings import Finding
from streampca.io.adapters.arrays import held_array
from streampca.io.conventions import cf
from streampca.io.conventions.attributes import CF_MARKERS, float_limits, numbers_in
from streampca.io.labelled import Declared, LabelledArray, Request, is_mask
from streampca.io.objects import Results, Score, label_values
from streampca.io.sources.views import (
    RANGE_ATTRIBUTES,
    Packing,
    is_empty_range,
    netcdf_fill,
    unused_range_note,
)

_DECODED = ("scale_factor", "add_offset", "_Unsigned")  # which xarray moves into `encoding`
_UNDECODED = {"units": "", "calendar": "standard"}  # which a time's bounds share with it


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    """Describe a `DataArray`, or the variable of a `Dataset` that `request` names."""
    if isinstance(value, xarray.Dataset):
        variable = _variable(value, name, request)
        own = f"{request.name} in {name.lower()}"
        array = _described(variable, own, request, client, value)
        declared = replace(array.declared, is_variable=len(_data_names(value, request)) > 1)
        return replace(array, declared=declared, is_one_of_several=True)
    return _described(value, name, request, client, value.coords)


def _described(value: Any, name: str, request: Request, client: Any, beside: Any) -> LabelledArray:
    """Describe a `DataArray`. What its attributes refer to is looked up in `beside`."""
    packing = {key: each for key, each in value.attrs.items() if key not in RANGE_ATTRIBUTES}
    notes: tuple[Finding, ...] = ()
    try:
        packing |= _valid_range(value, name) if len(packing) < len(value.attrs) else {}
    except ValueError as cause:
        notes = (unused_range_note(name, cause),)
    if markers := _markers_left(value, name):
        packing["missing_value"] = [*np.ravel(packing.get("missing_value", [])), *markers]
    # `data` would load an array that is still in its file.
    values = value.data if value.chunks else _Lazy(value.variable)
    dataset, is_float = f"/{value.name}" if value.name else None, value.dtype.kind == "f"
    array = held_array(values, name, client, packing, dataset=dataset, is_netcdf=is_float)
    return replace(_with_coordinates(array, value, beside, request.revision), notes=notes)


def variables(value: Any, request: Request) -> list[str]:
    """Name the variables of a `Dataset` that hold data. A `DataArray` has none."""
    if not isinstance(value, xarray.Dataset):
        return []
    if names := _data_names(value, request):
        return names
    raise InputError(
        "The dataset has no variable of two or more dimensions. If each variable is a column, "
        "give its to_dataframe()."
    )


def wrap(value: Any, results: Results) -> Any:
    """Return a `DataArray` along the sample axes of `value`, or for diagnostics a `Dataset`."""
    blank = _samples_of(_with_mapping(value), results)
    if results.diagnostics:
        shaped = {
            name: blank.copy(data=each.reshape(blank.shape)) if np.ndim(each) else each
            for name, each in results.diagnostics.items()
        }
        return xarray.Dataset(shaped, attrs=results.attributes)
    if results.name == "scores":
        cells = xarray.DataArray(
            numbers := np.arange(len(results.columns)) + 1, {"component": numbers}
        )
    else:
        cells = blank_cells(results.columns)
    mapping = _mapping_of(cells) or (_mapping_of(value) if blank.ndim > 1 else "")
    coordinates = blank.coords.merge(cells.coords).coords
    return xarray.DataArray(
        results.matrix.reshape(*blank.shape, *cells.shape),
        coordinates,
        (*blank.dims, *cells.dims),
        results.name,
        {**results.attributes, **({"grid_mapping": mapping} if mapping in coordinates else {})},
    )


def map_blocks(value: Any, score: Score, sample_axes: Sequence[Any], labelled: bool) -> Any:
    """Return what `wrap` would, on Dask. Unless `labelled`, return a 2-D Dask array instead."""
    import dask.array

    value = _with_mapping(value)
    arrays = {**value.data_vars} if isinstance(value, xarray.Dataset) else {None: value}
    arrays |= value.coords
    scored = partial(_scored, score, labelled, {key: each.encoding for key, each in arrays.items()})
    value = value.chunk({name: -1 for name in value.dims if name not in sample_axes}).unify_chunks()
    none = value.isel(dict.fromkeys(sample_axes, slice(0)))
    trial = scored(xarray.zeros_like(none).compute(), "")
    coordinates = {
        name: each
        for name, each in value.coords.items()
        if name in trial.coords and {*each.dims} <= {*sample_axes}
    }

    def at_full_size(empty: Any) -> Any:
        if not {*empty.dims} & {*sample_axes}:
            return empty
        chunks = [
            value.chunksizes[name] if name in sample_axes else (size,)
            for name, size in empty.sizes.items()
        ]
        values = dask.array.empty(tuple(map(sum, chunks)), empty.dtype, chunks=tuple(chunks))
        return xarray.Variable(empty.dims, values, empty.attrs)

    def in_full(empty: Any) -> Any:
        others = {
            name: at_full_size(each.variable)
            for name, each in empty.coords.items()
            if name not in coordinates
        }
        return xarray.DataArray(at_full_size(empty.variable), others, name=empty.name)

    if isinstance(trial, xarray.DataArray):
        found = value.map_blocks(scored, template=in_full(trial).assign_coords(coordinates))
        return (
            found if labelled else found.data.reshape(math.prod(found.shape[:-1]), found.shape[-1])
        )
    template = trial.map(in_full, keep_attrs=True).assign_coords(coordinates)
    limits = {name: each.variable for name, each in trial.items() if not each.ndim}
    each = partial(_without, list(limits), scored)
    return value.map_blocks(each, template=template.drop_vars(limits)).assign(limits)


def _scored(
    score: Score,
    labelled: bool,
    encodings: dict[Any, Any],
    block: Any,
    name: str = "A part of the input",
) -> Any:
    """Score a block, having given it back its encoding, which may tell of markers and bounds."""
    block = block.copy(deep=False)
    for variable, encoding in encodings.items():
        (block if variable is None else block[variable]).encoding = encoding
    results = score(block, name)
    flat = {"name": "scores", "columns": Columns(results.matrix.shape[1]), "diagnostics": {}}
    return wrap(block, results if labelled else replace(results, **flat))  # type: ignore[arg-type]


def _without(names: list[str], scored: Callable[[Any], Any], block: Any) -> Any:
    return scored(block).drop_vars(names)


def _samples_of(data: Any, results: Results) -> Any:
    """Return a blank `DataArray` with a cell for each row, and the coordinates of those."""
    dimensions = results.sample_dimensions
    own = {name: each for name, each in data.coords.items() if {*each.dims} <= {*dimensions}}
    cells = np.empty([data.sizes[each] for each in dimensions], bool)
    blank = xarray.DataArray(cells, dims=dimensions).assign_coords(own)
    if results.kept is not None:
        blank = (blank.stack(sample=dimensions) if dimensions[1:] else blank)[results.kept]
    for labels in results.labels:
        if labels.name not in {*data.coords, *data.dims}:  # such as `row_total`
            values = label_values(labels)
            values = values.astype(object) if values.dtype == TEXT else values
            blank.coords[labels.name] = blank.dims, values.reshape(blank.shape)
    return blank


def _variable(data: Any, owner: str, request: Request) -> Any:
    """Return the variable that `request` names, with those that are set aside as coordinates."""
    if request.name not in data.data_vars:
        known = list(map(str, data.data_vars))
        remedy = wording.did_you_mean(str(request.name), known)
        raise InputError(
            f"{owner} has no {request.name!r} for --variables. "
            + (remedy or f"Give one of {wording.some(known)}.")
        )
    labels = (_aside(data, request) & {*data.data_vars}) - {request.name}
    return data.set_coords([each for each in data.data_vars if each in labels])[request.name]


def _data_names(data: Any, request: Request) -> list[str]:
    aside = _aside(data, request)
    return [name for name, each in data.items() if each.ndim > 1 and name not in aside]


def _mapping_of(data: Any) -> str:
    """Return the name of the variable that holds an object's projection, or else ""."""
    arrays = data.values() if isinstance(data, xarray.Dataset) else [data]
    return next(filter(None, (cf.mapping_name(_named_by(a, "grid_mapping")) for a in arrays)), "")


def _with_mapping(data: Any) -> Any:
    """Make a `Dataset`'s projection a coordinate, so that it goes along to the results."""
    name = _mapping_of(data)
    return data.set_coords(name) if name in getattr(data, "data_vars", ()) else data


def _aside(data: Any, request: Request) -> set[Any]:
    return {*request.aside, *(_bounds_of(name, data.variables) for name in data.variables)}


def _bounds_of(name: Any, beside: Any) -> str:
    return cf.bounds_name(str(name), beside[name].attrs | beside[name].encoding, beside)


def _named_by(variable: Any, attribute: str) -> Any:
    """Return an attribute that names other variables, which xarray may move to the encoding."""
    return (variable.attrs | variable.encoding).get(attribute)


def _markers_left(array: Any, name: str) -> list[Any]:
    """Return the markers of missing values that xarray may have left among an array's values.

    It knows no default fill, and misses a marker that was written in another type than the values.
    """
    if (stored := _stored_type(array)) is None:
        return []
    fill = None if "_FillValue" in {*array.encoding, *array.attrs} else netcdf_fill(stored)
    missing = {"missing_value": array.encoding.get("missing_value", [])}
    return _unpacked(Packing.of(missing, stored, fill, name).markers, array)


def _given_markers(array: Any, numbers: Sequence[float]) -> list[Any]:
    """Return what the user's markers, which are stored values, have been unpacked to."""
    stored, is_packed = _stored_type(array), array.encoding.keys() & {"scale_factor", "add_offset"}
    if stored is None or not is_packed:
        return []
    return _unpacked(Packing().marking(numbers, stored).markers, array)


def _stored_type(array: Any) -> np.dtype[Any] | None:
    """Return the type of the numbers in an array's file, if markers can be traced from there."""
    stored = np.dtype(array.encoding.get("dtype", object))
    are_numbers = stored.kind in "iuf" and array.dtype.kind in "iuf"
    return stored if are_numbers and "_Unsigned" not in array.encoding else None


def _unpacked(stored: Array, array: Any) -> list[Any]:
    values = stored.astype(array.dtype)
    if array.dtype.kind == "f":  # by xarray's own steps, for the same rounding
        values *= np.ravel(array.encoding.get("scale_factor", 1))[0]
        values += np.ravel(array.encoding.get("add_offset", 0))[0]
    return list(values)


def _valid_range(array: Any, name: str) -> dict[str, Any]:
    """Return the valid range of the values as they are now, since xarray leaves it as stored.

    Arithmetic keeps an array's attributes, and drops its encoding.
    """
    encoding = array.encoding
    if is_empty_range(array.attrs):
        return {}
    if "dtype" not in encoding:
        raise ValueError("its values may have been changed since it was read from a file")
    if not (decoded := {key: encoding[key] for key in _DECODED if key in encoding}):
        return {key: array.attrs[key] for key in RANGE_ATTRIBUTES if key in array.attrs}
    dtype = np.dtype(encoding["dtype"])
    packing = Packing.of(decoded, dtype, None, name).within_range(array.attrs, dtype)
    ends = np.array([np.nan if end is None else end for end in (packing.low, packing.high)], "f8")
    # Unpacking has rounded the values, so the ends need a little room.
    ends += np.array([-1, 1]) * (1e-6 * np.abs(ends) if dtype.kind == "f" else 0.5)
    return {
        "valid_range": (ends * packing.factor + packing.offset)[:: -1 if packing.factor < 0 else 1]
    }


class _Lazy:
    """An xarray variable, of which a slice loads just that part as a NumPy array."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self.chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks")

    def __getitem__(self, box: Any) -> Array:
        return np.asarray(self._variable[box].values)


def _with_coordinates(
    described: LabelledArray, array: Any, beside: Any, revision: int
) -> LabelledArray:
    @cache
    def labels(name: str) -> Labels:
        return _as_labels(array.coords[name], {}, revision)

    def bounds(time: Any) -> Labels | None:
        if (name := _bounds_of(time.name, beside)) not in beside:
            return None
        shared = {key: _named_by(time, key) or each for key, each in _UNDECODED.items()}
        ends = beside[name].transpose(*time.dims, ..., missing_dims="ignore")
        return _as_labels(ends, shared, revision) if ends.shape == (*time.shape, 2) else None

    names = [name for name in array.coords if _is_label(array, name)]
    names.sort(key=lambda name: name not in array.dims)
    masks = {name: array.coords[name].shape for name in names if is_mask(name)}
    scalars = [name for name, each in array.coords.items() if _is_time(each, revision)]
    dated = {name: array[name] for name in (*names, *scalars) if labels(name).dtype.kind == "M"}
    mapping = _mapping_of(array)
    methods = str(array.attrs.get("cell_methods", ""))
    return replace(
        described,
        dimensions=tuple(map(str, array.dims)),
        coordinates=[labels(name) for name in names],
        attributes=array.attrs,
        find=lambda name, along: labels(name) if name in names else None,
        declared=Declared(
            scalar_times=list(map(labels, scalars)),
            levels=[
                float(each)
                for name, each in array.coords.items()
                if not each.ndim and each.dtype.kind in "iuf"
                if cf.is_vertical(str(name), each.attrs)
            ],
            bounds={
                str(name): bounds(each)
                for name, each in dated.items()
                if _bounds_of(name, beside) and cf.is_spanned(str(name), methods)
            },
            unread_units={
                str(name): times.not_understood(str(each.attrs.get("units", "")))
                for name, each in dated.items()
            },
            projection=Projection.of(mapping, beside[mapping].attrs) if mapping in beside else None,
            masks=masks,
            markers=tuple(
                float_limits(n for key in CF_MARKERS for n in numbers_in(array.encoding.get(key)))
            ),
            unpacked=partial(_given_markers, array),
        ),
    )


def _as_labels(variable: Any, defaults: dict[str, str], revision: int) -> Labels:
    """Return a variable as labels, and decode any times that xarray has left as numbers."""
    values = np.atleast_1d(variable.values)
    attributes = defaults | {
        key: text for key, text in variable.attrs.items() if isinstance(text, str)
    }
    if values.size and hasattr(values.flat[0], "calendar"):
        values, attributes["calendar"] = times.from_dates(values)
    elif not values.size and values.dtype == TEXT and (defaults or _had_dates(variable)):
        values = values.astype("M8[us]")  # as in the trial of `map_blocks`, which has no dates
    labels = Labels.of(str(variable.name), values, dimensions=variable.dims, attributes=attributes)
    if values.dtype.kind not in "iuf" or revision < 2:
        return labels
    return cf.as_times(labels, attributes.get("calendar", "standard").lower(), revision)


def _had_dates(empty: Any) -> bool:
    """Tell whether a coordinate that has been cut to no values is one of cftime's dates."""
    is_indexed = any(isinstance(each, xarray.CFTimeIndex) for each in empty.indexes.values())
    return bool(_named_by(empty, "bounds")) or (is_indexed and empty.name in empty.dims)


def _is_time(coordinate: Any, revision: int) -> bool:
    """Tell whether a coordinate is one moment, which holds for the whole array."""
    return coordinate.ndim == 0 and _as_labels(coordinate, {}, revision).dtype.kind == "M"


def _is_label(array: Any, name: str) -> bool:
    """Tell whether a coordinate can label an axis, which a scalar or a multi-index cannot."""
    is_multi_index = name in array.dims and getattr(array.indexes.get(name), "nlevels", 1) > 1
    return array.coords[name].ndim > 0 and not is_multi_index
