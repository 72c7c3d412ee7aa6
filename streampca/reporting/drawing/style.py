"""The plots share these colours and titles, and get matplotlib from here."""

from typing import Any

from streampca.core.model.data import Model, axis_shares
from streampca.errors import missing_extra

try:
    import matplotlib
    from matplotlib import colors, dates, figure, lines, patches, style, ticker
except ImportError:
    raise missing_extra("A plot or a report", "plot") from None

__all__ = ["colors", "dates", "figure", "lines", "matplotlib", "patches", "style", "ticker"]

Axes = Any

BLUE, RED, ORANGE, GREY, INK = "#2b6cb0", "#c53030", "#dd7a1e", "#a0aab8", "#1d2733"
BLANK = "#c9ced6"  # for a cell or a row that has no value
MOST_MARKED = 200
USERS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes() -> Axes:
    """Return axes in a new figure of pyplot's, so that a notebook shows it."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def component_title(model: Model, index: int) -> str:
    rotated = "" if model.varimax is None else ", varimax"
    percent = 100 * axis_shares(model)[index]
    return f"PC{index + 1} ({percent:{'.1f' if percent >= 1 else '.2g'}}%{rotated})"


def label_along(axis: Any, title: str, places: Any) -> None:
    """Title an axis with the user's text, and spell its ticks briefly if `places` are times."""
    axis.set_label_text(title, **USERS_TEXT)
    if places.dtype.kind == "M":
        axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        axis.get_major_formatter().set_useOffset(False)


def add_colour_bar(axes: Axes, mappable: Any, title: str, **options: Any) -> Any:
    """Add a bar that is as tall as the axes, whatever their aspect."""
    bar = axes.figure.colorbar(mappable, cax=axes.inset_axes((1.03, 0, 0.035, 1)), **options)
    bar.set_label(title, **USERS_TEXT)
    bar.outline.set_visible(False)
    return bar
