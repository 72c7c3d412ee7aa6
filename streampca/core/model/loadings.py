"""Loadings, which tie each column to each score: their scalings, xarray form and varimax rotation.

Varimax rotates the loadings until each component has a few large ones, and the rest near zero. Its
criterion is the variance of each component's squared loadings, summed (Kaiser, 1958).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.kernels.libraries import single_thread
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, Coordinate, Grid
from streampca.core.model.data import (
    EPSILON,
    Model,
    axis_shares,
    axis_variances,
    column_gains,
    restored_columns,
    restored_places,
    score_mixing,
    score_spreads,
    unweighting,
    widened,
)
from streampca.core.prepare.steps import are_constant
from streampca.errors import InputError
from streampca.options.table import LoadingScale
from streampca.sizes import SIZES

_ALL = slice(None)
_CLEAR_OF_ROUNDING = 1e6  # times the rounding, past which a variance has six good digits

_ROUGH_RISE = 1e-5  # in the criterion, at which R's `varimax` stops
_DAMPING = 0.1  # of a typical singular value of the gradient
_FLAT = 1e-11  # of the criterion's slope and curvature, for each column
_NEARLY_FLAT = 1e-7


def loadings(model: Model, scaling: LoadingScale = "unit", chosen: slice = _ALL) -> Floats:
    """Return the n × k loadings, or those of the `chosen` scores.

    Covariances and correlations are those of each prepared column, before any column weights, with
    each score at unit variance. They are NaN where the model cannot tell them.
    """
    with single_thread():
        if scaling == "unit":
            return _unit_vectors(model, chosen)
        covariances = _covariances(model, chosen)
    if scaling == "covariance":
        return covariances * unweighting(model)[:, None]
    return np.clip(covariances / _column_spreads(model)[:, None], -1, 1)


def patterns(model: Model, chosen: slice = _ALL) -> Floats:
    """Return the unit loadings without the column weights, as a map shows them."""
    return loadings(model, "unit", chosen) * unweighting(model)[:, None]


def covariance_units(model: Model) -> str | None:
    """Return the units of the covariances, which are the input's own if no step changes those."""
    is_scaled = model.options["standardize"] or model.options.get("normalize") == "binomial"
    is_kept = not is_scaled and all(step.keeps_units for step in model.steps)
    return (model.selection.attributes or {}).get("units") if is_kept else None


@np.errstate(all="ignore")
def are_varying(model: Model) -> Array:
    """Tell which columns vary by enough for their loadings to be more than rounding noise."""
    assert model.column_variances is not None
    variances, weight = model.column_variances, model.total_weight
    magnitudes = np.abs(model.mean) + model.steps.taken_off(len(model.selection))[model.used]
    constant = are_constant(variances * weight, weight, magnitudes * column_gains(model))
    return ~constant & (variances > least_square(model))


def least_square(model: Model) -> float:
    """Return the squared loading that rounding an eigenvector's entries could account for."""
    return min(model.rounding_floor, _CLEAR_OF_ROUNDING * EPSILON**2 * float(model.spectrum[0]))


def _unit_vectors(model: Model, chosen: slice) -> Floats:
    if model.varimax is not None:
        mixing = score_mixing(model, whitened=False)
        assert mixing is not None
        return model.components.T @ mixing.dual[:, chosen]
    if model.rotation is not None:
        return model.components.T @ model.rotation[:, chosen]
    return model.components[chosen].T.copy()


def _covariances(model: Model, chosen: slice) -> Floats:
    """Return the covariances of the weighted columns. A score of only rounding noise has zeros."""
    variances, spreads = (
        np.where(model.below_floor, 0, model.explained_variance),
        score_spreads(model),
    )
    gains = np.divide(1, spreads, out=np.zeros(len(spreads)), where=variances > 0)
    mixing, indices = score_mixing(model), np.arange(len(gains))
    turn = mixing.forward[:, chosen] if mixing else indices[:, None] == indices[chosen]
    to_scores = gains[:, None] * turn
    products: Floats = model.components.T @ (variances[:, None] * to_scores)
    squares = variances @ to_scores**2
    if not model.options["center"]:  # so those are second moments, which hold the means
        means = _scaled_means(model)
        score_means = model.components @ means @ to_scores
        products -= np.outer(means, score_means)
        noise = _CLEAR_OF_ROUNDING * model.rounding_floor * (to_scores**2).sum(axis=0)
        squares = np.where(squares - score_means**2 >= noise, squares - score_means**2, np.nan)
    products /= np.sqrt(np.where(squares == 0, np.inf, squares))
    return products


def _column_spreads(model: Model) -> Floats:
    """Return the standard deviation of each weighted column, or NaN if it is constant."""
    if (variances := model.column_variances) is None:
        raise InputError(
            "The model is too old to hold its columns' variances, which correlations need. Solve "
            "it again with merge."
        )
    is_known = are_varying(model)
    if not model.options["center"]:
        variances, squares = variances - _scaled_means(model) ** 2, variances
        is_known &= variances > _CLEAR_OF_ROUNDING * EPSILON * squares
    return np.sqrt(np.where(is_known, variances, np.nan))


def _scaled_means(model: Model) -> Floats:
    """Return the vector whose outer product the means add to an uncentred covariance."""
    degrees = model.total_weight - model.options["ddof"]
    return model.data_mean * column_gains(model) * np.sqrt(model.total_weight / degrees)  # type: ignore[no-any-return]


def components_as_xarray(model: Model, scaling: LoadingScale | None) -> Any:
    """Return the loadings as a `DataArray`, or with no `scaling` the components without weights.

    Columns that the model does not use are NaN.
    """
    columns = restored_columns(model)
    cells = blank_cells(columns)
    coordinates = dict(cells.coords)
    coordinates["component"] = np.arange(1, model.n_components + 1)
    coordinates.setdefault("pc", ("component", coordinates["component"]))
    attributes = {"model_id": model.id, **cells.attrs}
    if scaling is None:  # a nightly job's rotation has never been a part of these
        model = replace(model, rotation=None)
    elif scaling == "covariance" and (units := covariance_units(model)):
        attributes["units"] = units
    coordinates["explained_variance"] = "component", axis_variances(model).copy()
    coordinates["explained_variance_ratio"] = "component", axis_shares(model)
    found = loadings(model, scaling) if scaling else patterns(model)
    values = widened(found, restored_places(model), len(columns), np.nan).T
    return type(cells)(
        values.reshape(model.n_components, *cells.shape),
        coordinates,
        ["component", *cells.dims],
        name="loadings" if scaling else "components",
        attrs=attributes,
    )


def blank_cells(columns: Columns) -> Any:
    """Return a blank `DataArray` with a cell for each column: on their grid, or by their names."""
    try:
        import xarray
    except ImportError:
        raise InputError("to_xarray needs xarray. Run: pip install xarray") from None

    grid = (None if columns.names else columns.grid) or Grid((len(columns),), ("column",))
    dimensions = [name or f"dim_{axis}" for axis, name in enumerate(grid.dimensions)]
    coordinates: dict[str, Any] = {
        name: ([dimensions[axis] for axis in each.axes], *_decoded(each))
        for name, each in grid.coordinates.items()
    }
    if columns.names:
        coordinates["column"] = list(columns.names)
    attributes = {}
    if projection := grid.projection:
        coordinates[projection.name] = (), 0, dict(projection.attributes)
        attributes["grid_mapping"] = projection.name
    return xarray.DataArray(np.empty(grid.shape, bool), coordinates, dimensions, attrs=attributes)


def _decoded(coordinate: Coordinate) -> tuple[Any, dict[str, str]]:
    """Return a coordinate's values and attributes, with cftime dates for an unusual calendar."""
    attributes = dict(coordinate.attributes)
    if coordinate.values.dtype.kind != "M":
        return coordinate.values, attributes
    calendar = attributes.pop("calendar", times.GREGORIAN)
    if times.same_calendar(calendar, times.GREGORIAN):
        return coordinate.values, attributes
    return times.as_dates(coordinate.values, calendar), attributes


def flipped(model: Model, numbers: Sequence[int]) -> Model:
    """Return the model with the other sign in the scores of these numbers, which count from 1."""
    signs = np.ones(model.n_components)
    for number in numbers:
        if not isinstance(number, int | np.integer) or not 1 <= number <= len(signs):
            raise InputError(
                f"The model has no component {number!r}. Give one from 1 to {len(signs)}."
            )
        signs[number - 1] = -1
    if model.varimax is not None:
        return replace(model, varimax=model.varimax * signs)
    if model.rotation is not None:
        return replace(model, rotation=model.rotation * signs)
    return replace(model, components=model.components * signs[:, None])


def is_varimax_of_components(model: Model) -> bool:
    """Tell whether any varimax rotation still belongs to the components, as after no flip."""
    if model.varimax is None or model.options.get("varimax_converged") is False:
        return True
    normalised = _kaiser_normalised(model)[1]
    rank = normalised.shape[1]
    with single_thread():
        return not _best_plane_rotation(normalised @ model.varimax[:rank, :rank], _NEARLY_FLAT)


def varimax_bytes(columns: int, count: int) -> int:
    """Return the memory that rotating `count` components takes."""
    return 8 * count * (6 * columns + 16 * count)


def with_varimax(model: Model) -> Model:
    """Return the model with the rotation of its components, ordered by variance.

    Components that are only rounding noise stay as they are.
    """
    rank, rotation = int((~model.below_floor).sum()), np.eye(model.n_components)
    variances = model.explained_variance[:rank]
    (loadings, normalised), has_converged = _kaiser_normalised(model), True
    if rank > 1:
        with single_thread():
            found, has_converged = _maximised(normalised)
            found = found[:, np.argsort(-(variances @ found**2), kind="stable")]
            rotated = loadings @ found
        largest = rotated[np.abs(rotated).argmax(axis=0), np.arange(rank)]
        rotation[:rank, :rank] = found * np.sign(largest)
    unsettled = {} if has_converged else {"varimax_converged": False}
    return replace(model, varimax=rotation, options={**model.options, **unsettled})


def _kaiser_normalised(model: Model) -> tuple[Floats, Floats]:
    """Return the loadings that are rotated, and their rows at length 1.

    That gives every column the same say, so those that the components hold nothing of get no row.
    """
    rank = int((~model.below_floor).sum())
    loadings = model.components[:rank].T * np.sqrt(model.explained_variance[:rank])
    communalities = np.einsum("nk,nk->n", loadings, loadings)
    counts = are_varying(model) & (communalities > least_square(model))
    return loadings, loadings[counts] / np.sqrt(communalities[counts, None])


def _maximised(loadings: Floats) -> tuple[Floats, bool]:
    """Return the rotation that maximises the criterion, and whether the search has converged.

    There may be several maxima, so it takes R's own steps for as long as R would. Those can stall
    at a saddle or swing about the top, so from there on each is damped and follows an exact turn.
    """
    rotation, height = np.eye(loadings.shape[1]), 0.0
    for _ in range(SIZES.most_varimax_iterations):
        last, (rotation, height) = height, _stepped(loadings, rotation, 0)
        if height <= last * (1 + _ROUGH_RISE):
            break
    for _ in range(SIZES.most_varimax_iterations):
        if not (turn := _best_plane_rotation(loadings @ rotation)):
            return rotation, True
        pair, plane = turn
        rotation[:, pair] = rotation[:, pair] @ plane
        rotation = _stepped(loadings, rotation, _DAMPING * len(loadings) / len(rotation) ** 2)[0]
    return rotation, False


def _stepped(loadings: Floats, rotation: Floats, damping: float) -> tuple[Floats, float]:
    """Return the rotation nearest to the criterion's gradient, and the height that it reaches."""
    rotated = loadings @ rotation
    squares = rotated**2
    gradient = loadings.T @ (rotated * (squares - squares.mean(axis=0)))
    left, singular, right = np.linalg.svd(gradient + damping * rotation)
    return left @ right, float(singular.sum())


def _best_plane_rotation(loadings: Floats, flat: float = _FLAT) -> tuple[list[int], Floats] | None:
    """Return the pair of components that gains most from a rotation, with that, or None.

    In the plane of a pair, the criterion is a constant plus slope · sin 4θ + curvature · cos 4θ.
    """
    columns, squares = len(loadings), loadings**2
    products, thirds, fourths = (
        loadings.T @ loadings,
        (squares * loadings).T @ loadings,
        squares.T @ squares,
    )
    gaps = np.subtract.outer(products.diagonal(), products.diagonal())
    slopes = 4 * (thirds - thirds.T - gaps * products / columns)
    curvatures = np.add.outer(fourths.diagonal(), fourths.diagonal()) - 6 * fourths
    curvatures -= (gaps**2 - 4 * products**2) / columns
    is_open = np.triu(np.maximum(np.abs(slopes), -curvatures) > flat * columns, 1)
    if not is_open.any():
        return None
    angles = np.arctan2(slopes, curvatures) / 4
    gains = np.where(is_open, np.hypot(slopes, curvatures) * np.sin(2 * angles) ** 2, -1)
    first, second = map(int, np.unravel_index(gains.argmax(), gains.shape))
    cosine, sine = np.cos(angles[first, second]), np.sin(angles[first, second])
    return [first, second], np.array([[cosine, -sine], [sine, cosine]])
