"""The model file is plain HDF5, laid out as `docs/files.md` says."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from streampca.core.labels.columns import Columns, Coordinate, Grid
from streampca.core.model.data import Model, Origin, check_consistent
from streampca.core.model.diagnostics import CALIBRATION
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.moments import Moments
from streampca.core.reductions.regression import JointMoments
from streampca.errors import InputError, StreamPCAError
from streampca.io.writers.heap_check import HeapChecker
from streampca.io.writers.stored_arrays import read_array, write_array
from streampca.stored import pack, unpack

FORMAT_VERSION = 4

_ARRAYS = (
    "components",
    "explained_variance",
    "explained_variance_ratio",
    "mean",
    "mean_remainder",
    "scale",
)
_OPTIONAL_ARRAYS = ("data_mean", "residuals", "spectrum", "column_variances", "rotation", "varimax")
_NUMBERS = ("rows", "total_variance", "rounding_floor")
_STEP_DEFAULTS = {"total": None, "log1p": False, "unit_length": False}


def write_model(model: Model, path: Path) -> None:
    """Write a model to a local path. The file holds no time, so a job always gives equal bytes."""
    # The 1.8 format puts a checksum on metadata, and any HDF5 since 2008 reads it.
    with (
        path.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file,
    ):
        file.attrs["format_version"] = _oldest_format_for(model)
        file.attrs["streampca_version"] = model.version
        file.attrs["model_id"] = model.id
        file.attrs["options"] = json.dumps(dict(model.options))
        file.attrs["inputs"] = json.dumps([pack(origin) for origin in model.inputs])
        file.attrs["notes"] = json.dumps(model.notes)
        for name in (*_NUMBERS, "input_columns", "rows_dropped", "rows_masked", "total_weight"):
            file.attrs[name] = getattr(model, name)
        if model.squared_variances is not None:
            file.attrs["squared_variances"] = model.squared_variances
        for name in (*_ARRAYS, *_OPTIONAL_ARRAYS, "column_index", "column_names", "column_weights"):
            write_array(file, name, getattr(model, name))
        _write_selection(file.create_group("selection"), model)
        if model.steps:
            _write_steps(file.create_group("steps"), _STEP_DEFAULTS | model.steps.stored())
        if model.moments is not None:
            group = file.create_group("moments")
            for name, array in pack(model.moments).items():
                write_array(group, name, np.asarray(array))


def _oldest_format_for(model: Model) -> int:
    """Return the oldest format version whose readers understand all of this model.

    A reader that passed over steps, weights, a rotation or normalising would give wrong scores,
    and one that passed over a calibration other limits.
    """
    if model.varimax is not None or any(map(model.options.get, ("normalize_scores", CALIBRATION))):
        return 4
    if model.rotation is not None:
        return 3
    return 2 if model.steps or model.column_weights is not None else 1


def _write_selection(group: h5py.Group, model: Model) -> None:
    columns = model.selection
    write_array(group, "index", columns.index)
    write_array(group, "names", columns.names)
    write_array(group, "ids", columns.ids)
    write_array(group, "gaps", model.gaps)
    write_array(group, "weights", columns.weights)
    if columns.units:
        group.attrs["units"] = json.dumps(columns.units)
    if columns.attributes:
        group.attrs["attributes"] = json.dumps(dict(columns.attributes))
    if grid := columns.grid:
        described = []
        for number, (name, each) in enumerate(grid.coordinates.items()):
            values, times = each.values, None
            if values.dtype.kind == "M":  # HDF5 has no type for times
                values, times = values.view("i8"), values.dtype.str
            write_array(group, f"coordinate{number}", values)
            described.append(
                {"name": name, "axes": each.axes, "attributes": {**each.attributes}, "times": times}
            )
        layout = {"shape": grid.shape, "dimensions": grid.dimensions, "coordinates": described}
        group.attrs["grid"] = json.dumps(layout)


def _write_steps(group: h5py.Group, stored: Mapping[str, Any]) -> None:
    for name, part in stored.items():
        if isinstance(part, dict):
            _write_steps(group.create_group(name), part)
        elif part is not None:
            write_array(group, name, part if isinstance(part, tuple) else np.asarray(part))


def is_model(raw: IO[bytes]) -> bool:
    try:
        with h5py.File(raw, "r") as file:
            return "format_version" in file.attrs and "streampca_version" in file.attrs
    except OSError:
        return False


def read_model(raw: IO[bytes], name: object, *, with_moments: bool = True) -> Model:
    """Read a model from an open file, which errors call `name`.

    `with_moments=False` saves the moments' 8n² bytes, where only the components are needed.
    """
    with _open(raw, name) as file:
        moments = None
        if with_moments and "moments" in file:
            group = file["moments"]
            arrays = {key: read_array(array) for key, array in group.items()}
            kind = JointMoments if "design" in group.attrs else Moments
            moments = unpack(kind, dict(group.attrs) | arrays)
        parts: dict[str, Any] = {key: file.attrs[key].item() for key in _NUMBERS}
        parts |= {key: read_array(file[key]) for key in _ARRAYS}
        parts |= {"data_mean": parts["mean"], "spectrum": parts["explained_variance"]}
        parts |= {key: read_array(file[key]) for key in _OPTIONAL_ARRAYS if key in file}
        group = file.get("selection", {})
        selection = _read_selection(group, int(file.attrs["input_columns"]))
        used = np.searchsorted(selection.places, read_array(file["column_index"]))
        # In a file with no counts of gaps, a column was only left out if it was all missing.
        implied_gaps = np.where(np.isin(np.arange(len(selection)), used), 0, parts["rows"])
        model = Model(
            **parts,
            selection=selection,
            used=used,
            gaps=read_array(group["gaps"]) if group else implied_gaps,
            rows_dropped=int(file.attrs.get("rows_dropped", 0)),
            rows_masked=int(file.attrs.get("rows_masked", 0)),
            squared_variances=file.attrs.get("squared_variances"),
            total_weight=float(file.attrs.get("total_weight", parts["rows"])),
            steps=Steps.from_stored(_read_steps(file["steps"])) if "steps" in file else NO_STEPS,
            options=json.loads(file.attrs["options"]),
            inputs=tuple(unpack(Origin, origin) for origin in json.loads(file.attrs["inputs"])),
            notes=tuple(json.loads(file.attrs["notes"])),
            version=file.attrs["streampca_version"],
            moments=moments,
        )
        check_consistent(model)
        if model.id != file.attrs["model_id"]:
            raise ValueError("its arrays are not those that its id was made from")
        return model


def _read_selection(group: Any, total: int) -> Columns:
    names = tuple(read_array(group["names"])) if "names" in group else None
    index = read_array(group["index"]) if "index" in group else None
    weights = read_array(group["weights"]) if "weights" in group else None
    ids = tuple(read_array(group["ids"])) if "ids" in group else None
    attributes = group.attrs if group else {}
    grid = _read_grid(group) if "grid" in attributes else None
    units, described = (json.loads(attributes.get(key, "null")) for key in ("units", "attributes"))
    return Columns(total, names, grid, index, weights, ids, units, described)


def _read_grid(group: h5py.Group) -> Grid:
    layout, coordinates = json.loads(group.attrs["grid"]), {}
    for number, each in enumerate(layout["coordinates"]):
        values = read_array(group[f"coordinate{number}"])
        values = values.view(each["times"]) if each["times"] else values
        coordinates[each["name"]] = Coordinate(tuple(each["axes"]), values, each["attributes"])
    return Grid(tuple(layout["shape"]), tuple(layout["dimensions"]), coordinates)


def _read_steps(group: h5py.Group) -> dict[str, Any]:
    parts = {name: np.asarray(value).item() for name, value in group.attrs.items()}
    for name, part in group.items():
        if isinstance(part, h5py.Group):
            parts[name] = _read_steps(part)
        else:
            parts[name] = tuple(read_array(part)) if part.dtype.kind == "S" else read_array(part)
    return parts


@contextmanager
def _open(raw: IO[bytes], name: object) -> Iterator[h5py.File]:
    """Open a model file, and refuse it if it is too new or proves damaged while it is read."""
    try:
        with h5py.File(HeapChecker(raw), "r", rdcc_nbytes=0) as file:
            version = file.attrs.get("format_version")
            if not isinstance(version, np.integer):
                raise InputError(
                    f"{name} is not a streampca model. Give a file that fit, reduce or merge wrote."
                )
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{name} has model format {version}, and this streampca reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade streampca."
                )
            yield file
    except StreamPCAError:
        raise
    except (OSError, LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{name} is damaged or is not a streampca model: {error}. Give a whole copy of a file "
            "that fit, reduce or merge wrote."
        ) from error
