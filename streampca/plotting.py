"""These functions draw the report's plots, and import matplotlib when they are called.

`model` is a `Model` or a path, and `scores` is a path, a list of paths or an array. Components
count from 1. Each draws on `ax`, or in a new figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import Any

from streampca.core.model.data import Model
from streampca.core.model.monitor import MEASURES
from streampca.errors import InputError
from streampca.options.parsing import parse_options
from streampca.options.readers import PathLike
from streampca.options.spelling import called_from_python
from streampca.outputs.saved_models import as_model
from streampca.reporting.scores import Scores


def plot_scree(model: Model | PathLike, *, cumulative: bool = False, ax: Any = None) -> Any:
    """Plot each component's share of the variance with its sampling error, or the running sum."""
    from streampca.reporting import plots

    draw, model = plots.draw_cumulative if cumulative else plots.draw_scree, as_model(model)
    draw(ax := ax or plots.new_axes(), model)
    return ax


def plot_loadings(model: Model | PathLike, component: int = 1, *, ax: Any = None) -> Any:
    """Plot the largest loadings by name, or all as a picture if the columns lie on a grid."""
    from streampca.reporting import plots

    index = plots.index_of(model := as_model(model), component)
    plots.draw_loadings(ax := ax or plots.new_axes(), model, index)
    return ax


@called_from_python
def plot_scores(
    model: Model | PathLike, scores: Any, components: Sequence[int] | None = None, *, ax: Any = None
) -> Any:
    """Plot the density of all the scores along one or two components, in bounded memory."""
    from streampca.reporting import plots

    model = as_model(model)
    components = (1, 2)[: model.n_components] if components is None else components
    shown = tuple(plots.index_of(model, number) for number in components)
    if len(shown) not in (1, 2):
        raise InputError(f"A plot cannot show {len(shown)} components. Give one or two.")
    with Scores.open(model, scores) as opened:
        densities = opened.densities([shown])
    plots.draw_density(ax := ax or plots.new_axes(), model, densities, shown)
    return ax


@called_from_python
def plot_diagnostics(
    model: Model | PathLike,
    scores: Any,
    measure: str = "t2",
    *,
    confidence: float = 0.99,
    ax: Any = None,
) -> Any:
    """Plot the control chart of `"t2"`, or of `"spe"` for scores written with diagnostics."""
    from streampca.reporting import plots

    options = parse_options({"confidence": confidence}, ["confidence"])
    with Scores.open(as_model(model), scores) as opened:
        chart = opened.control_chart(options.confidence)
    if measure not in chart.series:
        remedy = "Write them with --diagnostics." if measure in MEASURES else "Give t2 or spe."
        raise InputError(f"The scores have no {measure}. {remedy}")
    plots.draw_control(ax := ax or plots.new_axes(), chart, measure)
    return ax
