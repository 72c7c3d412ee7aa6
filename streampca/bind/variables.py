"""`--variables` sets several arrays of one input side by side, as for combined EOFs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray, Spans
from streampca.bind.notes import unapplied_scale
from streampca.bind.spec import VARIABLE, Spec
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Coordinate, Grid, position_in, shared_attributes
from streampca.core.labels.labels import TEXT, Labels
from streampca.core.labels.units import canonical_units
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import Deferred, Rows
from streampca.io.sources.stack import Joined
from streampca.io.sources.views import selected
from streampca.storage.disk import Scratch


def side_by_side(arrays: Mapping[str, BoundArray], owner: str, spec: Spec) -> BoundArray:
    """Describe the variables of `owner` as one matrix, whose rows are labelled as the first's."""
    names, parts = list(arrays), list(arrays.values())
    name, first = f"{', '.join(names)} in {owner}", parts[0]
    _check_alike(parts)
    *starts, _ = edges = list(accumulate((each.columns.total for each in parts), initial=0))

    def read(places: Array, labels: Sequence[int], scratch: Scratch) -> Rows:
        owners = np.searchsorted(edges, places, "right") - 1
        opened = [
            parts[at].values.read(places[owners == at] - starts[at], labels, scratch)
            for at in np.unique(owners)
        ]
        if any(source.is_sparse for rows in opened for source in rows.sources):
            raise InputError(f"{name}: --variables is for dense arrays. Name one with --dataset.")
        joined = Joined.of(name, ",".join(names), [rows.sources for rows in opened])
        order = np.argsort(np.argsort(owners, kind="stable"))
        return Rows([selected(source, order) for source in joined], opened[0].labels)

    column_labels: dict[str, Any] = {}
    for variable, start, part in zip(names, starts, parts, strict=True):
        own = Labels.of(VARIABLE, np.array([variable], TEXT)).repeated(part.columns.total, 1)
        found = {VARIABLE: [(0, own)], **_positions(part, parts), **part.column_labels}
        for label, spans in found.items():
            column_labels.setdefault(label, []).extend((start + at, each) for at, each in spans)
    notes = [_of_all(note, name) for each in parts for note in each.notes]
    notes += _unit_notes(arrays, name, spec)
    if len(scales := {unapplied_scale(each.notes): each.name for each in parts}) > 1:
        spelt = wording.some([f"{scale} for {each}" for scale, each in scales.items()])
        notes.append(finding("units.scale", scales=spelt))
    for label, spans in column_labels.items():
        covered = {at for at, _ in spans}
        whole = [variable for variable, at in zip(names, starts, strict=True) if at not in covered]
        spelt = wording.some(whole)
        note = finding("unlabelled-variable", input=name, label=label, variables=spelt)
        notes += [note] if whole and not spec.width else []
    revised = max(each.array.revised for each in parts)
    masks = [each.mask for each in parts if each.mask is not None]
    return replace(
        first,
        name=name,
        columns=_columns(arrays),
        columns_text=", ".join(
            f"{key}: {each.columns_text}" if each.columns_text else key
            for key, each in arrays.items()
        ),
        values=Deferred(read),
        row_table=replace(first.row_table, owner=name),
        mask=np.concatenate(masks) if masks else None,
        column_labels=column_labels,
        known_labels=(*first.known_labels, VARIABLE),
        array=replace(first.array, is_one_of_several=False, revised=revised),
        variables=tuple(names),
        notes=tuple(notes),
    )


def _of_all(note: Finding, name: str) -> Finding:
    """Word a doubt about the sample axes, which the variables share, as one about them all."""
    is_shared = note.name == "sample-axes"
    return finding(note.key, **{**note.details, "input": name}) if is_shared else note


def _positions(part: BoundArray, parts: Sequence[BoundArray]) -> dict[str, Spans]:
    """Return a variable's latitudes and longitudes under the others' names for them."""
    if not (grid := part.columns.grid):
        return {}
    own = {position_in(name, each.attributes): name for name, each in grid.coordinates.items()}
    found: dict[str, Spans] = {}
    for other in parts:
        for label, spans in other.column_labels.items():
            position = position_in(label, spans[0][1].attributes)
            if position and position in own:
                values = grid.in_each_cell(own[position]).ravel()
                attributes = grid.coordinates[own[position]].attributes
                found[label] = [(0, Labels.of(label, values, attributes=attributes))]
    return found


def _check_alike(parts: Sequence[BoundArray]) -> None:
    first = parts[0]
    for part in parts:
        if part.is_table:
            raise InputError(f"{part.name} is a table. Choose its columns with --columns instead.")
        if first.rows_text != part.rows_text:
            raise InputError(
                f"For {first.name} the rows are {first.rows_text}, and for {part.name} the rows "
                f"are {part.rows_text}. Give --variables arrays that share their sample axes."
            )


def _unit_notes(arrays: Mapping[str, BoundArray], name: str, spec: Spec) -> list[Finding]:
    options, units = spec.options, {each.columns.units for each in arrays.values()} - {None}
    is_seen_to = options.standardize or spec.width or options.column_weights is not None
    is_by_area = options.name_in("column_weights") == "coslat" and not options.standardize
    note = finding("variable-units", input=name, units=wording.some(sorted(map(str, units))))
    differ = len({canonical_units(str(each)) for each in units}) > 1
    return [note] if differ and (is_by_area or not is_seen_to) else []


def _columns(arrays: Mapping[str, BoundArray]) -> Columns:
    parts = {variable: each.columns for variable, each in arrays.items()}
    weights = [each.weights for each in parts.values() if each.weights is not None]
    units = dict.fromkeys(each.units for each in parts.values())
    spelt = ", ".join(f"{name}: {parts[name].units}" for name in sorted(parts))
    columns = Columns(
        total=sum(each.total for each in parts.values()),
        weights=np.concatenate(weights) if weights else None,
        units=spelt if len(units) > 1 else next(iter(units)),
        attributes=shared_attributes(parts.values()),
    )
    if not any(each.columns_text for each in arrays.values()):  # all their axes are sample axes
        return replace(columns, names=tuple(parts))
    if not all(each.names for each in parts.values()):
        grids = {name: each.grid or Grid((each.total,), (None,)) for name, each in parts.items()}
        return replace(columns, grid=_one_grid(grids))
    names = (f"{variable}/{name}" for variable, each in parts.items() for name in each.names or ())
    return replace(columns, names=tuple(names))


def _one_grid(grids: Mapping[str, Grid]) -> Grid:
    """Give a shared grid an axis of variables, or else list the cells of all along one axis."""
    first, variables = next(iter(grids.values())), np.array(list(grids), TEXT)
    if all(each.shape == first.shape and not first.difference(each) for each in grids.values()):
        moved = {
            name: replace(each, axes=tuple(axis + 1 for axis in each.axes))
            for name, each in first.coordinates.items()
        }
        coordinates = {VARIABLE: Coordinate((0,), variables), **moved}
        shape, dimensions = (len(grids), *first.shape), (VARIABLE, *first.dimensions)
        return Grid(shape, dimensions, coordinates, first.projection)
    sizes = [int(np.prod(each.shape)) for each in grids.values()]
    coordinates = {VARIABLE: Coordinate((0,), variables.repeat(sizes))}
    for grid, stop, size in zip(grids.values(), accumulate(sizes), sizes, strict=True):
        for name, each in grid.coordinates.items():
            if each.values.dtype.kind in "iuf":
                blank = Coordinate((0,), np.full(sum(sizes), np.nan), each.attributes)
                values = coordinates.setdefault(name, blank).values
                values[stop - size : stop] = grid.in_each_cell(name).ravel()
    return Grid((sum(sizes),), ("column",), coordinates)
