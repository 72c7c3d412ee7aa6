"""The report's figures, as SVG to put straight into the page."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial

from markupsafe import Markup

from streampca.core.model.data import Model
from streampca.reporting import plots
from streampca.reporting.maps import has_pictures
from streampca.reporting.nights import PastRun
from streampca.reporting.scores import ControlChart, Densities

from matplotlib import style  # isort: skip (`plots` says which extra is missing)
from matplotlib.backends import backend_svg  # isort: skip
from matplotlib.figure import Figure  # isort: skip

_WIDTH_INCHES, _PANELS_ACROSS, _MOST_LOADINGS = 11, 3, 6
_SCORE_AXES = ((0, 1), (0, 2), (1, 2), (2, 3), (4, 5), (6, 7))
_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the browser has the fonts for any script
    "svg.hashsalt": "streampca",  # the same model gives the same bytes
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 8),
}


def score_axes(model: Model) -> list[tuple[int, ...]]:
    """The components of each density plot."""
    return [pair for pair in _SCORE_AXES if pair[1] < model.n_components] or [(0,)]


def variance_figure(model: Model) -> Markup:
    draws = plots.draw_scree, plots.draw_cumulative
    return svg([partial(draw, model=model) for draw in draws], 2, 3.1)


def loadings_figure(model: Model) -> Markup:
    indices = range(min(model.n_components, _MOST_LOADINGS))
    panels = [partial(plots.draw_loadings, model=model, index=index) for index in indices]
    return svg(panels, _PANELS_ACROSS, 2.9 if has_pictures(model) else 2.6)


def scores_figure(model: Model, densities: Densities) -> Markup:
    draw = partial(plots.draw_density, model=model, densities=densities)
    return svg([partial(draw, shown=each) for each in densities.counts], _PANELS_ACROSS, 2.9)


def control_figure(chart: ControlChart) -> Markup:
    return svg([partial(plots.draw_control, chart=chart, name=n) for n in chart.series], 1, 2.1)


def drift_figure(nights: Sequence[PastRun]) -> Markup:
    draw = partial(plots.draw_nights, nights=nights)
    return svg([partial(draw, title=title) for title in nights[0].measures], 2, 2.2)


def svg(panels: Sequence[Callable[[plots.Axes], None]], across: int, inches: float) -> Markup:
    """`inches` is the height of a panel."""
    down, text = -(-len(panels) // across), io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_WIDTH_INCHES, inches * down), layout="constrained")
        for number, draw in enumerate(panels, 1):
            draw(figure.add_subplot(down, across, number))
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        backend_svg.FigureCanvasSVG(figure).print_figure(text, format="svg", metadata=unsigned)
    return Markup("".join(text.getvalue().partition("<svg")[1:]))  # matplotlib has escaped it
