"""These plots show how the variance is shared among the components."""

import numpy as np

from streampca.core.model.data import Model, axis_shares
from streampca.reporting.components import noise_floor, tied_runs
from streampca.reporting.drawing.style import (
    BLUE,
    GREY,
    INK,
    MOST_MARKED,
    ORANGE,
    RED,
    Axes,
    ticker,
)
from streampca.verbs import summaries

_DEEPEST_FLOOR = 100  # times below the last point, past which it would squash the others
_FEWEST_ON_LOG_SCALE = 40  # which is enough to show where the noise levels off


def draw_scree(axes: Axes, model: Model, log: bool = False) -> None:
    """Draw each component's share of the variance, and of some that were not kept, if known."""
    kept, total = model.n_components, model.total_variance or 1
    count = max(kept + max(kept // 2, 5), _FEWEST_ON_LOG_SCALE if log else 0)
    shares, rounding = model.spectrum[:count] / total, model.rounding_floor / total
    log = log and shares[0] > 0
    if log:
        shares = np.maximum(shares, rounding)  # zeros lie on the floor, not out of sight
    numbers = np.arange(1, len(shares) + 1)
    axes.plot(numbers, shares, color=GREY, linewidth=1)
    remarks = [*summaries.cautions(model), *["not kept"] * (len(shares) - kept)]
    marked, runs = np.array(remarks[:MOST_MARKED], object), tied_runs(model)
    for first, last in runs:
        own = marked[first : last + 1]
        own[own == ""] = "not separated"
    errors = np.append(model.sampling_error / total, np.zeros(len(shares) - kept))
    colours = {"": BLUE, "not separated": ORANGE, "below the rounding floor": RED, "not kept": GREY}
    for remark, colour in colours.items():
        if (at := np.flatnonzero(marked == remark)).size:
            style = {"fmt": "o", "markersize": 3.5, "color": colour, "label": remark or "kept"}
            axes.errorbar(numbers[at], shares[at], None if log else errors[at], **style)
    for first, last in runs[:MOST_MARKED]:
        axes.axvspan(first + 0.65, last + 1.35, color=ORANGE, alpha=0.15, linewidth=0)
    if model.varimax is not None:
        rotated = axis_shares(model)[:MOST_MARKED]
        axes.plot(
            numbers[: len(rotated)], rotated, "x", color=INK, markersize=4, label="after varimax"
        )
    floor = (noise_floor(model) or 0) / total
    if floor > (shares[-1] / _DEEPEST_FLOOR if log else 0):
        axes.axhline(floor, color=INK, linestyle="--", linewidth=0.8, label="noise floor")
    axes.legend(frameon=False)
    _by_component(axes, "Share of the variance", log)


def draw_cumulative(axes: Axes, model: Model) -> None:
    shares = np.append(0, axis_shares(model).cumsum())
    axes.plot(shares, color=BLUE, marker="o" if len(shares) <= 60 else "", markersize=4)
    _by_component(axes, "Cumulative share", log=False)
    axes.set_ylim(0, 1.02)


def _by_component(axes: Axes, measure: str, log: bool) -> None:
    """Label and format axes that show a share, called `measure`, against the component."""
    axes.set(xlabel="Component", ylabel=measure)
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if log:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        if np.divide(*axes.get_ylim()) > 0.01:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
