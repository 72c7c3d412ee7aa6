"""This module says what each component is made of, and how far it stands out."""

from dataclasses import dataclass

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.model.data import Model, axis_shares, axis_variances, sample_size
from streampca.core.model.loadings import loadings
from streampca.core.solve.scaling import noise_edge
from streampca.reporting.pictures import place_text
from streampca.verbs import summaries

_COLUMNS_NAMED = 3


@dataclass(frozen=True)
class ComponentRow:
    """A row gives one component's variance, any caution about it, and its strongest columns."""

    number: int
    variance: float
    sampling_error: float | None  # which a rotated one lacks
    share: float
    cumulative: float
    caution: str
    columns: str


def component_rows(model: Model, most: int) -> list[ComponentRow]:
    variances, shares, errors = axis_variances(model), axis_shares(model), model.sampling_error
    is_rotated = model.varimax is not None or model.rotation is not None
    cautions = summaries.cautions(model)
    for first, last in tied_runs(model):
        for index in range(first, min(last + 1, int((~model.below_floor).sum()))):
            cautions[index] = f"not separated: PC{first + 1} to PC{last + 1}"
    rows = []
    for index, caution in enumerate(cautions[:most]):
        (values,) = loadings(model, "unit", slice(index, index + 1)).T
        largest = strongest(values, _COLUMNS_NAMED)
        rows.append(
            ComponentRow(
                number=index + 1,
                variance=variances[index],
                sampling_error=None if is_rotated else errors[index],
                share=shares[index],
                cumulative=shares[: index + 1].sum(),
                caution="" if is_rotated and not model.below_floor[index] else caution,
                columns=", ".join(
                    f"{column_name(model, at)} ({values[at]:+.2f})" for at in largest
                ),
            )
        )
    return rows


def tied_runs(model: Model) -> list[tuple[int, int]]:
    """Return the first and last index of each run of components that North's rule cannot part."""
    spectrum = model.spectrum[: model.n_components + 1]
    gaps = -np.diff(spectrum)
    are_tied = (gaps <= model.sampling_error[: len(gaps)]) & ~model.below_floor[: len(gaps)]
    edges = np.flatnonzero(np.diff(are_tied, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def noise_floor(model: Model) -> float | None:
    """Return the variance up to which a component could be white noise, or rounding."""
    variances = model.column_variances
    columns = (
        len(model.mean) if variances is None else int((variances > model.rounding_floor).sum())
    )
    rows = sample_size(model) - model.options["center"]
    edge = noise_edge(model.spectrum, model.total_variance, rows, columns) if columns else None
    if edge is None and model.spectrum[-1] > model.rounding_floor:
        return None
    return max(edge or 0, model.rounding_floor)


def strongest(values: Floats, count: int) -> Array:
    """Return the positions of the `count` values of largest magnitude, in order."""
    return np.argsort(-np.abs(values), kind="stable")[:count]


def column_name(model: Model, position: int) -> str:
    """Return a short name for one of the model's columns: its own, its cell's, or its number."""
    if model.column_names:
        return wording.shortened(model.column_names[position])
    place, grid = int(model.column_index[position]), model.selection.grid
    if not grid or not (grid.coordinates or grid.shape[1:]):
        return f"column {place}"
    cell = dict(enumerate(map(int, np.unravel_index(place, grid.shape))))
    if not grid.coordinates and not any(grid.dimensions):
        return str(list(cell.values()))
    return wording.shortened(
        place_text(grid, {a: at for a, at in cell.items() if grid.shape[a] > 1}), 60
    )
