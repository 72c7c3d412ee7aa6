"""What the report says of each component: how far it stands out, and what it is made of.

A component's loadings take the shape of the columns: a picture, a curve, or bars by name.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from streampca import wording
from streampca.bind.spec import VARIABLE
from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
from streampca.core.labels.columns import Coordinate, Grid
from streampca.core.model.data import (
    Model,
    axis_shares,
    axis_variances,
    input_record,
    sample_size,
    widened,
)
from streampca.core.model.loadings import covariance_units, loadings, patterns
from streampca.core.prepare.column_steps import Poisson
from streampca.core.solve.scaling import noise_edge
from streampca.errors import InputError
from streampca.options.table import LoadingScale
from streampca.reporting.pictures import (
    Picture,
    breaks_in,
    cell_text,
    coordinate_along,
    has_picture,
    picture_on,
)
from streampca.verbs import summaries

_COLUMNS_NAMED = 3

_MOST_BARS = 12
_MOST_STEPS = 1500  # of a curve
_FEWEST_UNMARKED = 25  # columns, for a curve where nothing but their order suggests one
_NUMBERED = re.compile(r"(\D*?)(-?\d+\.?\d*(?:[eE][-+]?\d+)?)(\D*|\s*cm\^?-1)")


@dataclass(frozen=True)
class ComponentRow:
    """Row of the table of components: variance, any caution, and the strongest columns."""

    number: int
    variance: float
    sampling_error: float | None  # which a rotated one lacks
    share: float
    cumulative: float
    caution: str
    columns: str


def component_rows(model: Model, most: int) -> list[ComponentRow]:
    """Return the table's rows for up to `most` leading components."""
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
    """Return the first and last index of each run of components that North's rule finds tied."""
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
    index, grid = int(model.column_index[position]), model.selection.grid
    if not grid or not (grid.coordinates or grid.shape[1:]):
        return f"column {index}"
    cell = dict(enumerate(map(int, np.unravel_index(index, grid.shape))))
    if not grid.coordinates and not any(grid.dimensions):
        return str(list(cell.values()))
    return wording.shortened(
        cell_text(grid, {a: at for a, at in cell.items() if grid.shape[a] > 1}), 60
    )


@dataclass(frozen=True)
class Curve:
    """Values along one coordinate, with NaN wherever the line breaks."""

    title: str  # of the coordinate
    positions: Array  # numbers or `datetime64`, in the input's direction
    values: Floats


@dataclass(frozen=True)
class Bars:
    """The largest loadings of each sign with their columns' names, in ascending order."""

    names: list[str]
    values: Floats


@dataclass(frozen=True)
class Pattern:
    """One component's loadings, ready to draw."""

    shape: Picture | Curve | Bars
    measure: str  # what the values are
    variable: str | None


def variables_of(model: Model) -> list[str]:
    """Return the names of the variables that were set side by side, if they have grids."""
    grid = None if model.column_names else model.selection.grid
    own = grid.coordinates.get(VARIABLE) if grid and input_record(model).variables else None
    return list(dict.fromkeys(own.values.tolist())) if own else []


def pattern_of(
    model: Model, index: int, scaling: LoadingScale | None = None, variable: str | None = None
) -> Pattern:
    """Arrange a component's loadings as a picture, a curve or bars.

    Of several variables, the default is the one that holds most of the component. With no
    `scaling`, the values are covariances if those have units, or else the unit vector without the
    column weights.
    """
    units, chosen = covariance_units(model), slice(index, index + 1)
    scaling = scaling or ("covariance" if units else None)
    (values,) = (loadings(model, scaling, chosen) if scaling else patterns(model, chosen)).T
    measure = {"covariance": "Covariance", "correlation": "Correlation"}.get(
        scaling or "", "Loading"
    )
    measure += f" ({units})" if units and scaling == "covariance" else ""
    if not scaling and (poisson := model.steps.get(Poisson)):  # or large peaks would look small
        values = values * np.sqrt(poisson.totals[model.used])
        values, measure = (
            values / (np.sqrt(np.nansum(values**2)) or 1),
            "Loading, scaled back to counts",
        )
    if variable is not None and variable not in (known := variables_of(model)):
        remedy = f"Give {wording.either(known)}." if known else "It has no maps of several."
        raise InputError(f"The model has no variable {variable!r}. {remedy}")
    if model.column_names:
        return Pattern(_named_curve(model, values) or _bars(model, values), measure, None)

    grid = model.selection.grid or Grid((model.input_columns,), (None,))
    cube = widened(values, model.column_index, model.input_columns, np.nan).reshape(grid.shape)
    selected = np.zeros(grid.shape, bool)
    selected.flat[model.selection.places] = True
    if variables := variables_of(model):
        owners = grid.coordinates[VARIABLE].values
        variable = variable or max(variables, key=lambda name: np.nansum(cube[owners == name] ** 2))
        own = np.flatnonzero(owners == variable)
        grid, cube, selected = _along_first_axis(grid, own), cube[own], selected[own]
    if has_picture(grid):
        return Pattern(picture_on(grid, cube, selected & ~np.isnan(cube)), measure, variable)
    curve = _grid_curve(grid, cube.ravel(), selected.ravel(), is_forced=bool(variables))
    return Pattern(curve or _bars(model, values), measure, variable)


def _along_first_axis(grid: Grid, kept: Array) -> Grid:
    """Return one variable's part of a grid, without the coordinates that only others have."""
    cut = {
        name: replace(each, values=each.values[kept]) if each.axes == (0,) else each
        for name, each in grid.coordinates.items()
        if name != VARIABLE
    }
    own = {name: each for name, each in cut.items() if (each.values == each.values).any()}
    return Grid((len(kept), *grid.shape[1:]), grid.dimensions, own)


def _bars(model: Model, values: Floats) -> Bars:
    """Return the largest loadings of each sign, in equal numbers as far as there are such."""
    order = strongest(values, len(values))
    is_positive = values[order] > 0
    ranks = np.where(is_positive, is_positive.cumsum(), (~is_positive).cumsum())
    ranks[~(np.abs(values[order]) > 0)] = len(values)
    positions = order[np.argsort(ranks, kind="stable")[:_MOST_BARS]]
    positions = positions[np.argsort(values[positions])]
    return Bars([column_name(model, at) for at in positions], values[positions])


def _grid_curve(grid: Grid, values: Floats, selected: Array, is_forced: bool) -> Curve | None:
    """Return the curve along a grid's one long axis, or None for few columns with no coordinate."""
    name, own = coordinate_along(grid, int(np.argmax(grid.shape)))
    if own is None or own.values.dtype.kind not in "iufM" or not _is_monotonic(own.values):
        if not is_forced and selected.sum() < _FEWEST_UNMARKED:
            return None
        name, own = "Column, from 0", Coordinate((0,), np.arange(len(values)))
    positions, units = own.values, own.attributes.get("units")
    calendar = own.attributes.get("calendar", times.GREGORIAN)
    if positions.dtype.kind == "M" and not times.same_calendar(calendar, times.GREGORIAN):
        positions, units = times.as_years(positions, calendar), "year"
    inside = np.flatnonzero(selected)
    span = slice(inside[0], inside[-1] + 1) if inside.size else slice(None)
    return _thinned(f"{name} ({units})" if units else name, positions[span], values[span])


def _named_curve(model: Model, values: Floats) -> Curve | None:
    """Return the curve along names such as 900 or nm_900, if their numbers measure something."""
    found = [_NUMBERED.fullmatch(name.strip()) for name in model.column_names or ()]
    matches = [each for each in found if each]
    if len(matches) < max(len(found), 3) or len({each.group(1, 3) for each in matches}) > 1:
        return None
    positions = np.array([float(each[2]) for each in matches])
    words = " ".join(matches[0].group(1, 3)).strip(" _.-")
    is_padded = any(re.match(r"0\d", each[2]) for each in matches)  # as ids are
    if is_padded or not (
        _is_monotonic(positions) and _are_measurements(positions, has_words=bool(words))
    ):
        return None
    title = "Column" if words in ("", "X") else words  # R puts an X before a number
    breaks = np.flatnonzero(breaks_in(positions)) + 1
    return _thinned(
        title, np.insert(positions, breaks, positions[breaks]), np.insert(values, breaks, np.nan)
    )


def _are_measurements(positions: Floats, has_words: bool) -> bool:
    """Tell wavelengths and the like from ids, whose steps are uneven, and from counts like Q7."""
    steps, is_few = np.abs(np.diff(positions)), len(positions) < _FEWEST_UNMARKED
    are_even = np.abs(np.log(steps / np.median(steps))) < np.log(2.5)
    are_counts = np.abs(positions).min() <= _FEWEST_UNMARKED and np.median(steps) == 1
    if has_words:
        return not (is_few or are_counts) and are_even.mean() > 0.9
    return bool(are_even.all() and not are_counts if is_few else are_even.mean() > 0.9)


def _is_monotonic(positions: Array) -> bool:
    return bool((positions[1:] > positions[:-1]).all() or (positions[1:] < positions[:-1]).all())


def _thinned(title: str, positions: Array, values: Floats) -> Curve:
    """Keep only the lowest and the highest of each run of a long curve, so that no peak is lost."""
    if len(values) <= 2 * _MOST_STEPS:
        return Curve(title, positions, values)
    starts = np.arange(0, len(values), -(-len(values) // _MOST_STEPS))
    extremes = np.column_stack([each.reduceat(values, starts) for each in (np.fmin, np.fmax)])
    return Curve(title, positions[starts].repeat(2), extremes.ravel())
