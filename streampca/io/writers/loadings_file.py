"""Export of loadings through the writers of scores: a row for each column, or a map for each PC."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.labels.columns import Columns, cropped
from streampca.core.labels.labels import TEXT, Labels, as_numbers
from streampca.core.model.affine import VALUES
from streampca.core.model.data import (
    Model,
    axis_shares,
    axis_variances,
    score_names,
    widened,
)
from streampca.core.model.loadings import covariance_units
from streampca.errors import InputError
from streampca.io.writers.writer import Headings, Layout, Writer, writer_for
from streampca.storage.targets import Target
from streampca.version import __version__

_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class LoadingTable:
    """A row of `values` for each of the `columns` that is `used`."""

    columns: Columns
    used: Array
    values: Floats
    attributes: Mapping[str, str]
    units: str | None
    variances: Mapping[str, Floats] = field(default_factory=dict)  # to label the components with

    @classmethod
    def of(cls, model: Model, values: Floats, scaling: str) -> "LoadingTable":
        """Describe a model's loadings. `scaling` names what they are."""
        return cls(
            model.selection,
            model.used,
            values,
            {"model_id": model.id, "scaling": scaling},
            covariance_units(model) if scaling == "covariance" else None,
            {
                "explained_variance": axis_variances(model),
                "explained_variance_ratio": axis_shares(model),
            },
        )


def write_loadings(table: LoadingTable, target: Target, work: Path) -> None:
    """Stage the values in the format of `target`."""
    kind, values, count = writer_for(target), table.values, table.values.shape[1]
    if _holds_maps(kind):
        columns, places = _map_of(table.columns)
        headings = Headings(_component_labels(count, table.variances), columns, own_names=True)
        values = widened(values, places[table.used], len(columns), np.nan).T
    else:
        labels = _column_labels(table.columns.only(table.used))
        headings = Headings(labels, Columns(count, score_names(count)))
    grid = None if headings.columns.names else headings.columns.grid
    layout = Layout(
        name="loadings",
        column_dimension="column",
        shape=(len(values), values.shape[1]),
        cells=grid.shape if grid else values.shape[1:],
        samples=values.shape[:1],
        dtype=np.dtype("<f8"),
        chunk_rows=min(max(_CHUNK_VALUES // values.shape[1], 1), len(values)),
        attributes={"streampca_version": __version__, **table.attributes},
        descriptions={"units": table.units} if table.units else {},
    )
    writer = kind.create(target, work, layout, headings)
    for start in range(0, len(values), layout.chunk_rows):
        records = np.empty(len(rows := values[start : start + layout.chunk_rows]), layout.record)
        records[VALUES] = rows
        writer.write(start, records)
    list(writer.finishing(headings))


def loadings_bytes(columns: Columns, count: int, target: Target) -> int:
    """Return the memory that making and writing the loadings takes, with their labels."""
    kind, size = writer_for(target), len(columns)
    if kind.holds_only_scores:
        raise InputError(f"{target} can only hold scores. Choose another format, such as .csv.")
    width = columns.total if _holds_maps(kind) and not columns.names else size
    chunks = 3 * 8 * max(_CHUNK_VALUES, width)
    return (
        8 * count * (3 * size + width + 4 * count)
        + 200 * width
        + chunks
        + kind.finishing_bytes(size, count)
    )


def _holds_maps(kind: type[Writer]) -> bool:
    return kind.holds_axes and kind.holds_labels


def _map_of(columns: Columns) -> tuple[Columns, Array]:
    """Return the cells to store, and each column's place among them. A region is cropped."""
    if columns.names:
        return columns, np.arange(len(columns))
    if not columns.grid or columns.index is None:
        return Columns(columns.total, grid=columns.grid), columns.places
    grid, places = cropped(columns.grid, columns.places)
    return Columns(math.prod(grid.shape), grid=grid), places


def _component_labels(count: int, variances: Mapping[str, Floats]) -> list[Labels]:
    numbers = np.arange(1, count + 1)
    return [
        Labels.of("component", numbers, dimensions=("component",)),
        Labels.of("pc", numbers),
        *(Labels.of(name, values) for name, values in variances.items()),
    ]


def _column_labels(columns: Columns) -> list[Labels]:
    """Return each column's name, or else its cell of the grid, or else its position."""
    if columns.names:
        ids = [Labels.of("id", np.array(columns.ids, TEXT))] if columns.ids else []
        if columns.alleles:
            ids = [Labels.of("alleles", np.array(columns.alleles, TEXT))]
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
