"""The report's figures are drawn as SVG, to be put straight into the page."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product

from markupsafe import Markup

from streampca.core.model.data import Model
from streampca.reporting import plots
from streampca.reporting.maps import has_pictures, variables_of
from streampca.reporting.nights import PastRun
from streampca.reporting.scores import ControlChart, Densities

from matplotlib import style  # isort: skip (`plots` says which extra is missing)
from matplotlib.backends import backend_svg  # isort: skip
from matplotlib.figure import Figure  # isort: skip

_WIDTH_INCHES, _PANELS_ACROSS, _MOST_LOADINGS, _MOST_MAPS = 11, 3, 6, 12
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
    """Return the indices of the components that each density plot shows."""
    return [pair for pair in _SCORE_AXES if pair[1] < model.n_components] or [(0,)]


def draw_all(
    model: Model, densities: Densities | None, chart: ControlChart | None, nights: Sequence[PastRun]
) -> dict[str, Markup]:
    """Draw each figure for which there is data, and return them by their names in the template."""
    panels = [partial(draw, model=model) for draw in (plots.draw_scree, plots.draw_cumulative)]
    figures = {"scree": _svg(panels, 2, 3.1)}
    shown = product(range(min(model.n_components, _MOST_LOADINGS)), variables_of(model))
    loadings = partial(plots.draw_loadings, model=model)
    panels = [partial(loadings, index=at, variable=each) for at, each in islice(shown, _MOST_MAPS)]
    figures["loadings"] = _svg(panels, _PANELS_ACROSS, 2.9 if has_pictures(model) else 2.6)
    if densities:
        draw = partial(plots.draw_density, model=model, densities=densities)
        panels = [partial(draw, shown=shown) for shown in densities.counts]
        figures["scores"] = _svg(panels, _PANELS_ACROSS, 2.9)
    if chart:
        panels = [partial(plots.draw_control, chart=chart, name=name) for name in chart.series]
        figures["diagnostics"] = _svg(panels, 1, 2.1)
    if nights:
        titles = nights[0].measures
        panels = [partial(plots.draw_nights, nights=nights, title=title) for title in titles]
        figures["drift"] = _svg(panels, 2, 2.2)
    return figures


def _svg(panels: Sequence[Callable[[plots.Axes], None]], across: int, inches: float) -> Markup:
    """Draw the panels in a grid that is `across` of them wide. `inches` is the height of each."""
    down, text = -(-len(panels) // across), io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_WIDTH_INCHES, inches * down), layout="constrained")
        for number, draw in enumerate(panels, 1):
            draw(figure.add_subplot(down, across, number))
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        backend_svg.FigureCanvasSVG(figure).print_figure(text, format="svg", metadata=unsigned)
    return Markup("".join(text.getvalue().partition("<svg")[1:]))  # matplotlib has escaped it
