"""These functions draw the report's plots, and import matplotlib when they are called.

`model` is a `Model` or a path, and `scores` is a path, a list of paths or an array. Components
count from 1. Each draws on `ax`, or in a new figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.core.model.data import Model
from streampca.core.model.monitor import MEASURES
from streampca.credentials import StorageOptions
from streampca.errors import InputError
from streampca.io.writers.model_file import as_model
from streampca.options.parsing import parse_options
from streampca.options.readers import PathLike
from streampca.options.spelling import called_from_python
from streampca.options.table import LoadingScale
from streampca.reporting.clouds import Cloud, Shown, cloud_of, colouring_of
from streampca.reporting.components import pattern_of
from streampca.reporting.scores import Scores
from streampca.reporting.series import control_chart, images_of, time_series_of


@called_from_python
def plot_scree(
    model: Model | PathLike,
    *,
    cumulative: bool = False,
    log: bool = False,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot each component's share of the variance with the noise floor, or the running sum."""
    from streampca.reporting import drawing

    model = as_model(model)
    if cumulative and log:
        raise InputError("The running sum has no logarithmic form. Drop cumulative or log.")
    if cumulative:
        drawing.draw_cumulative(ax := _axes(ax), model)
    else:
        drawing.draw_scree(ax := _axes(ax), model, log)
    return ax


@called_from_python
def plot_loadings(
    model: Model | PathLike,
    component: int = 1,
    *,
    scaling: LoadingScale | None = None,
    variable: str | None = None,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot a component as a map, an image or a curve, or else its largest loadings by name.

    By default it shows covariances where those have units. `variable` picks one of several.
    """
    from streampca.reporting import drawing

    index = _index_of(model := as_model(model), component)
    parse_options({"scaling": scaling}, ["scaling"])
    pattern = pattern_of(model, index, scaling, variable)
    drawing.draw_loadings(ax := _axes(ax), model, index, pattern)
    return ax


@called_from_python
def plot_scores(
    model: Model | PathLike,
    scores: Any,
    components: Sequence[int] | None = None,
    *,
    color_by: Any = None,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the scores along one or two components: as named points, or if many as a density.

    `color_by` is the name of a label among the scores, or a value for each row.
    """
    from streampca.reporting import drawing

    model = as_model(model)
    shown = _shown(
        model, (1, 2)[: model.n_components] if components is None else components, fewest=1
    )
    cloud = _cloud(model, scores, shown, color_by)
    drawing.draw_scores(ax := _axes(ax), model, cloud, shown)
    drawing.draw_legend(ax, cloud.colouring)
    return ax


@called_from_python
def plot_biplot(
    model: Model | PathLike,
    scores: Any,
    components: Sequence[int] = (1, 2),
    *,
    color_by: Any = None,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the scores as `plot_scores` does, with an arrow for each of the strongest columns."""
    from streampca.reporting import drawing

    shown = _shown(model := as_model(model), components, fewest=2)
    cloud = _cloud(model, scores, shown, color_by)
    drawing.draw_biplot(ax := _axes(ax), model, cloud, shown)
    drawing.draw_legend(ax, cloud.colouring)
    return ax


@called_from_python
def plot_correlation_circle(
    model: Model | PathLike,
    components: Sequence[int] = (1, 2),
    *,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the strongest columns' correlations with two scores, inside the unit circle."""
    from streampca.reporting import drawing

    shown = _shown(model := as_model(model), components, fewest=2)
    drawing.draw_correlation_circle(ax := _axes(ax), model, shown)
    return ax


@called_from_python
def plot_time_series(
    model: Model | PathLike,
    scores: Any,
    component: int = 1,
    *,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot one component's scores against the time that labels their rows."""
    from streampca.reporting import drawing

    index = _index_of(model := as_model(model), component)
    with Scores.open(model, scores) as opened:
        if not (series := time_series_of(opened, [index])):
            raise InputError(
                f"{opened.stack.name} has no time that rises along its rows. Write the scores with "
                "one in --carry, from rows in its order."
            )
    drawing.draw_time_series(ax := _axes(ax), model, index, series)
    return ax


@called_from_python
def plot_score_image(
    model: Model | PathLike,
    scores: Any,
    component: int = 1,
    *,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot one component's scores on the grid of their sample axes, unfolded or not."""
    from streampca.reporting import drawing

    index = _index_of(model := as_model(model), component)
    with Scores.open(model, scores) as opened:
        if not (images := images_of(opened, [index])):
            raise InputError(
                f"The rows of {opened.stack.name} fill no grid. Write the scores of an array with "
                "two or more --sample-axes."
            )
    drawing.draw_score_image(ax := _axes(ax), model, index, images[index])
    return ax


@called_from_python
def plot_diagnostics(
    model: Model | PathLike,
    scores: Any,
    measure: str = "t2",
    *,
    confidence: float = 0.99,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the control chart of `"t2"`, or of `"spe"` for scores written with diagnostics."""
    from streampca.reporting import drawing

    options = parse_options({"confidence": confidence}, ["confidence"])
    with Scores.open(as_model(model), scores) as opened:
        chart = control_chart(opened, options.confidence)
    if not chart or measure not in chart.series:
        remedy = "Write them with --diagnostics." if measure in MEASURES else "Give t2 or spe."
        raise InputError(f"The scores have no {measure}. {remedy}")
    drawing.draw_control(ax := _axes(ax), chart, measure)
    return ax


def _axes(given: Any) -> Any:
    from streampca.reporting.drawing import new_axes

    return given or new_axes()


def _cloud(model: Model, scores: Any, shown: Shown, color_by: Any) -> Cloud:
    with Scores.open(model, scores) as opened:
        return cloud_of(opened, [shown], colouring_of(opened, color_by))


def _shown(model: Model, components: Sequence[int], fewest: int) -> Shown:
    shown = tuple(_index_of(model, number) for number in np.atleast_1d(components).tolist())
    if not fewest <= len(shown) <= 2:
        wanted = "one or two" if fewest == 1 else "two"
        raise InputError(f"This plot cannot show {len(shown)} components. Give {wanted}.")
    return shown


def _index_of(model: Model, number: Any) -> int:
    """Return the index of a component that the user counts from 1, or refuse the number."""
    if not isinstance(number, int | np.integer) or not 1 <= number <= model.n_components:
        raise InputError(
            f"The model has no component {number!r}. Give one from 1 to {model.n_components}."
        )
    return int(number) - 1
