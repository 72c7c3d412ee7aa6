"""Export of loadings through the writers of scores: a row for each column, or a map for each PC."""

from pathlib import Path
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import TEXT, Labels, as_numbers
from streampca.core.model.affine import VALUES
from streampca.core.model.data import (
    Model,
    axis_shares,
    axis_variances,
    restored_columns,
    restored_places,
    score_names,
    widened,
)
from streampca.core.model.loadings import covariance_units
from streampca.io.writers.writer import Headings, Layout, Writer, writer_for
from streampca.storage.targets import Target
from streampca.version import __version__

_CHUNK_VALUES = 1 << 18


def write_loadings(model: Model, values: Floats, scaling: str, target: Target, work: Path) -> None:
    """Stage the n × k `values` in the format of `target`. `scaling` names what they are."""
    kind, count = writer_for(target), model.n_components
    if _holds_maps(kind):
        columns = restored_columns(model)
        headings = Headings(_component_labels(model), columns, own_names=True)
        values = widened(values, restored_places(model), len(columns), np.nan).T
    else:
        headings = Headings(_column_labels(model), Columns(count, score_names(count)))
    grid = None if headings.columns.names else headings.columns.grid
    units = covariance_units(model) if scaling == "covariance" else None
    layout = Layout(
        name="loadings",
        column_dimension="column",
        shape=(len(values), values.shape[1]),
        cells=grid.shape if grid else values.shape[1:],
        samples=values.shape[:1],
        dtype=np.dtype("<f8"),
        chunk_rows=min(max(_CHUNK_VALUES // values.shape[1], 1), len(values)),
        attributes={"streampca_version": __version__, "model_id": model.id, "scaling": scaling},
        descriptions={"units": units} if units else {},
    )
    writer = kind.create(target, work, layout, headings)
    for start in range(0, len(values), layout.chunk_rows):
        records = np.empty(len(rows := values[start : start + layout.chunk_rows]), layout.record)
        records[VALUES] = rows
        writer.write(start, records)
    writer.finish(headings)


def loadings_bytes(model: Model, target: Target) -> int:
    """Return the memory that making and writing the loadings takes, with their labels."""
    kind, size, count = writer_for(target), len(model.mean), model.n_components
    width = len(restored_columns(model)) if _holds_maps(kind) else size
    chunks = 3 * 8 * max(_CHUNK_VALUES, width)
    return (
        8 * count * (3 * size + width + 4 * count)
        + 200 * width
        + chunks
        + kind.finishing_bytes(size, count)
    )


def _holds_maps(kind: type[Writer]) -> bool:
    return kind.holds_axes and kind.holds_labels


def _component_labels(model: Model) -> list[Labels]:
    """Return each component's number, explained variance and share of the variance."""
    numbers = np.arange(1, model.n_components + 1)
    return [
        Labels.of("component", numbers, dimensions=("component",)),
        Labels.of("pc", numbers),
        Labels.of("explained_variance", axis_variances(model)),
        Labels.of("explained_variance_ratio", axis_shares(model)),
    ]


def _column_labels(model: Model) -> list[Labels]:
    """Return each column's name, or else its cell of the grid, or else its position."""
    columns = model.selection.only(model.used)
    if columns.names:
        ids = [Labels.of("id", np.array(columns.ids, TEXT))] if columns.ids else []
        return [Labels.of("column", _as_typed(columns.names)), *ids]
    if not (grid := columns.grid):
        return [Labels.of("column", columns.places)]
    cells, labels = np.unravel_index(columns.places, grid.shape), []
    for axis, name in enumerate(grid.dimensions):
        if not any(each.axes == (axis,) for each in grid.coordinates.values()):
            labels.append(Labels.of(name or f"dim_{axis}", cells[axis]))
    return labels + [
        Labels.of(name, grid.in_each_cell(name)[cells], attributes=each.attributes)
        for name, each in grid.coordinates.items()
    ]


def _as_typed(names: tuple[str, ...]) -> Array:
    """Return names as numbers if all are, such as wavelengths, and none would lose a digit."""
    texts = np.array(names, TEXT)
    numbers: Any = as_numbers(texts)
    spelt = (np.format_float_positional(each, trim="-") for each in numbers)
    plain = (name.rstrip("0").rstrip(".") if "." in name else name for name in names)
    if not (np.isfinite(numbers).all() and all(map(str.__eq__, spelt, plain))):
        return texts
    is_whole = all("." not in name for name in names) and np.abs(numbers).max() < 2**53
    return numbers.astype(np.int64) if is_whole else numbers  # type: ignore[no-any-return]
