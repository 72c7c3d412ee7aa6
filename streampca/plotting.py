"""The report's plots as public functions. Each imports matplotlib only when it is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.core.model.affine import MEASURES
from streampca.core.model.data import Model
from streampca.credentials import StorageOptions
from streampca.errors import InputError
from streampca.io.writers.model_file import as_model
from streampca.options.parsing import called_from_python, parse_options
from streampca.options.readers import PathLike
from streampca.options.table import LoadingScale
from streampca.reporting.clouds import Cloud, Shown, cloud_of, colouring_of
from streampca.reporting.components import pattern_of
from streampca.reporting.scores import Scores
from streampca.reporting.series import control_chart, images_of, time_series_of
from streampca.verbs.relating import Relations


@called_from_python
def plot_scree(
    model: Model | PathLike,
    *,
    cumulative: bool = False,
    log: bool = False,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot each component's share of the variance, with the noise floor.

    Components that North's rule cannot separate from a neighbour are marked.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    cumulative : bool, default False
        Plot the running sum of the shares instead.
    log : bool, default False
        Use a logarithmic scale. It cannot be combined with `cumulative`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_scree(model, log=True)
    """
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
    """Plot one component's loadings in the shape of the input's columns.

    Columns on a grid give a map or an image, and columns along one coordinate give a curve.
    Otherwise the largest loadings are shown as bars, by name.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    component : int, default 1
        The component to show, counting from 1.
    scaling : {"unit", "covariance", "correlation"}, optional
        Whether to show the unit vector, or each column's covariance or correlation with the
        standardised score. By default, covariances if they have units, and otherwise the unit
        vector without any column weights.
    variable : str, optional
        The variable to show, for a model of several. By default, the one that holds most of the
        component.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_loadings(model, component=2, scaling="correlation")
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
    """Plot the scores along one or two components.

    Up to 3,000 rows are drawn as points, named by their labels. More are drawn as a density.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    scores : path-like, list of path-like, array or data frame
        The model's scores. Files are read a block at a time, so they may be larger than memory.
    components : sequence of int, optional
        One or two components, counting from 1. By default, the first two.
    color_by : str or array-like, optional
        The name of a label that is stored with the scores, or a value for each row. Text, and
        whole numbers with up to 20 values, are categories. Other numbers and times get a scale.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_scores(model, model.transform(rows), (1, 3), color_by=rows[:, 7])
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
    supplementary: Relations | None = None,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the scores as `plot_scores` does, with an arrow for each of the strongest columns.

    The arrows show the columns' covariances with the two scores, all at one arbitrary scale.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    scores : path-like, list of path-like, array or data frame
        The model's scores. Files are read a block at a time, so they may be larger than memory.
    components : pair of int, default (1, 2)
        The components along the horizontal and the vertical axis, counting from 1.
    supplementary : Relations, optional
        From `streampca.relate`: other columns to draw as green arrows, and categories as squares.
    color_by : str or array-like, optional
        The name of a label that is stored with the scores, or a value for each row. Text, and
        whole numbers with up to 20 values, are categories. Other numbers and times get a scale.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_biplot(model, model.transform(rows))
    """
    from streampca.reporting import drawing

    shown = _shown(model := as_model(model), components, fewest=2)
    cloud = _cloud(model, scores, shown, color_by)
    drawing.draw_biplot(ax := _axes(ax), model, cloud, shown, _checked(supplementary))
    drawing.draw_legend(ax, cloud.colouring)
    return ax


@called_from_python
def plot_correlation_circle(
    model: Model | PathLike,
    components: Sequence[int] = (1, 2),
    *,
    supplementary: Relations | None = None,
    ax: Any = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Plot the strongest columns' correlations with two scores, inside the unit circle.

    A column whose arrow reaches the circle is wholly explained by the two components.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    components : pair of int, default (1, 2)
        The components along the horizontal and the vertical axis, counting from 1.
    supplementary : Relations, optional
        From `streampca.relate`: other columns to draw as green arrows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_correlation_circle(model, components=(1, 2))
    """
    from streampca.reporting import drawing

    shown = _shown(model := as_model(model), components, fewest=2)
    drawing.draw_correlation_circle(ax := _axes(ax), model, shown, _checked(supplementary))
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
    """Plot one component's scores against the time that labels their rows.

    The scores must have a label that is a time and rises along the rows. A long series is drawn
    as the mean and the range of consecutive rows, and an ensemble as those of its members.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    scores : path-like, list of path-like, array or data frame
        The model's scores. Files are read a block at a time, so they may be larger than memory.
    component : int, default 1
        The component to show, counting from 1.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import streampca
    >>> model = streampca.reduce("tas-*.nc", "pcs.nc", n_components=2)
    >>> ax = streampca.plot_time_series(model, "pcs.nc", component=2)
    """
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
    """Plot one component's scores as an image, on the grid of their sample axes.

    The scores must come from an array with two or more sample axes, and need not be unfolded.
    Along any axes beyond two, the middle slice is shown.

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    scores : path-like, list of path-like, array or data frame
        The model's scores. Files are read a block at a time, so they may be larger than memory.
    component : int, default 1
        The component to show, counting from 1.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import streampca
    >>> model = streampca.reduce("cube.nc", "pixels.nc", n_components=2, sample_axes="y,x")
    >>> ax = streampca.plot_score_image(model, "pixels.nc", component=1)
    """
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
    """Plot the control chart of Hotelling's T² or of the squared prediction error (SPE).

    Parameters
    ----------
    model : Model or path-like
        A fitted model, or the path or URL of a model file.
    scores : path-like, list of path-like, array or data frame
        The model's scores. Files are read a block at a time, so they may be larger than memory.
    measure : {"t2", "spe"}, default "t2"
        The diagnostic to show. SPE needs scores that were written with ``diagnostics=True``, and
        so does T² if the scores are normalised.
    confidence : float, default 0.99
        The confidence level of the control limit.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    storage_options : dict, optional
        Options for fsspec, such as credentials, with which any URL is opened.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> rows = np.random.default_rng(0).normal(size=(500, 8)) * np.arange(1, 9)
    >>> model = streampca.fit(rows, n_components=3)
    >>> ax = streampca.plot_diagnostics(model, model.transform(rows), confidence=0.95)
    """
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


def _checked(supplementary: object) -> Relations | None:
    if not isinstance(supplementary, Relations | None):
        raise InputError("supplementary is no result of streampca.relate. Give one.")
    return supplementary


def _cloud(model: Model, scores: Any, shown: Shown, color_by: Any) -> Cloud:
    with Scores.open(model, scores) as opened:
        return cloud_of(opened, [shown], colouring_of(opened, color_by))


def _shown(model: Model, components: Sequence[int], fewest: int) -> Shown:
    """Return the indices of components that count from 1, of which there must be `fewest` to 2."""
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
