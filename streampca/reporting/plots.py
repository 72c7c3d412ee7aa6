"""Each plot draws on the axes that it is given. Importing this module imports matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.errors import InputError, missing_extra
from streampca.reporting.components import column_name, strongest
from streampca.reporting.maps import Picture, has_pictures, label_at, picture_of
from streampca.reporting.nights import PastRun
from streampca.reporting.scores import ControlChart, Densities
from streampca.verbs import summaries

try:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError:
    raise missing_extra("A plot or a report", "plot") from None

Axes = Any

MEASURE_TITLES: Mapping[str, str] = {"t2": "T²", "spe": "SPE"}
BLUE, RED, ORANGE, GREY = "#2b6cb0", "#c53030", "#dd7a1e", "#a0aab8"

_MOST_MARKED, _MOST_BARS, _TICKS = 200, 12, 5
_USERS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes() -> Axes:
    """Return axes in a new figure of pyplot's, so that a notebook shows it."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def index_of(model: Model, number: Any) -> int:
    """Return the index of a component that the user counts from 1, or refuse the number."""
    if not isinstance(number, int | np.integer) or not 1 <= number <= model.n_components:
        raise InputError(
            f"The model has no component {number!r}. Give one from 1 to {model.n_components}."
        )
    return int(number) - 1


def draw_scree(axes: Axes, model: Model) -> None:
    """Draw each component's share of the variance, and of some that were not kept, if known."""
    kept, total = model.n_components, model.total_variance or 1
    shares = model.spectrum[: kept + max(kept // 2, 5)] / total
    numbers = np.arange(1, len(shares) + 1)
    axes.plot(numbers, shares, color=GREY, linewidth=1)
    remarks = [*summaries.cautions(model), *["not kept"] * (len(shares) - kept)]
    marked = np.array(remarks[:_MOST_MARKED])
    errors = np.append(model.sampling_error / total, np.zeros(len(shares) - kept))
    colours = {"": BLUE, "not separated": ORANGE, "below the rounding floor": RED, "not kept": GREY}
    for remark, colour in colours.items():
        if (at := np.flatnonzero(marked == remark)).size:
            style = {"fmt": "o", "markersize": 4, "color": colour, "label": remark or "kept"}
            axes.errorbar(numbers[at], shares[at], errors[at], **style)
    axes.legend(frameon=False)
    _by_component(axes, "Share of the variance")


def draw_cumulative(axes: Axes, model: Model) -> None:
    shares = np.append(0, model.explained_variance_ratio.cumsum())
    axes.plot(shares, color=BLUE, marker="o" if len(shares) <= 60 else "", markersize=4)
    _by_component(axes, "Cumulative share")
    axes.set_ylim(0, 1.02)


def draw_loadings(axes: Axes, model: Model, index: int, variable: int | None = None) -> None:
    title = _component_title(model, index)
    if has_pictures(model):
        _draw_picture(axes, picture_of(model, index, variable), title)
        return
    positions = strongest(model, index, _MOST_BARS)
    positions = positions[np.argsort(model.components[index, positions])]
    values, places = model.components[index, positions], np.arange(len(positions))
    axes.barh(places, values, color=[RED if value > 0 else BLUE for value in values])
    names = [wording.shortened(column_name(model, at), 22) for at in positions]
    axes.set_yticks(places, names, **_USERS_TEXT)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_title(title)


def draw_density(axes: Axes, model: Model, densities: Densities, shown: tuple[int, ...]) -> None:
    """Draw a histogram of the scores along the one or two components in `shown`."""
    counts, edges = densities.counts[shown], [densities.edges[index] for index in shown]
    axes.set_xlabel(_component_title(model, shown[0]))
    if len(shown) == 1:
        axes.stairs(counts, edges[0], fill=True, color=BLUE)
        axes.set(ylabel="Rows", yscale="symlog")
        return
    image = axes.imshow(
        np.ma.masked_equal(counts.T, 0),
        norm=LogNorm(1, max(counts.max(), 10)),
        extent=(*edges[0][[0, -1]], *edges[1][[0, -1]]),
        origin="lower",
        aspect="auto",
        interpolation="none",
    )
    axes.set_ylabel(_component_title(model, shown[1]))
    axes.figure.colorbar(image, ax=axes, format="%g", pad=0.02).minorticks_off()


@np.errstate(invalid="ignore")
def draw_control(axes: Axes, chart: ControlChart, name: str) -> None:
    """Draw the control chart of the measure `name`, with a point for each bucket of rows."""
    series, step = chart.series[name], chart.bucket_rows
    rows, means = np.arange(len(series.sums)) * step, series.sums / chart.rows_in_bucket
    if step > 1:
        label = f"largest of {step:,} rows"
        axes.plot(rows, series.largest, color=GREY, linewidth=0.7, label=label)
    axes.plot(rows, means, color=BLUE, linewidth=0.9, label="their mean" if step > 1 else None)
    if np.isfinite(series.limit):
        axes.axhline(series.limit, color=RED, linestyle="--", linewidth=1, label="control limit")
    if (series.largest > 0).any():
        axes.set_yscale("log")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.97))
    axes.set(xlabel="Row", ylabel=MEASURE_TITLES[name])


def draw_nights(axes: Axes, nights: Sequence[PastRun], title: str) -> None:
    """Draw the measure called `title` for each run, and mark the runs that raised an alert."""
    runs = np.array([night.run for night in nights])
    values = np.array([night.measures[title] for night in nights], float)
    marker = "." if len(runs) <= _MOST_MARKED else ""
    axes.plot(runs, values, color=BLUE, linewidth=1, marker=marker)
    if alerted := [at for at, night in enumerate(nights) if night.alerts][-_MOST_MARKED:]:
        axes.plot(runs[alerted], values[alerted], "o", color=RED, markersize=4, label="alert")
        axes.legend(frameon=False)
    axes.set(xlabel="Run", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_picture(axes: Axes, picture: Picture, title: str) -> None:
    (down, across), largest = picture.sides, np.abs(np.nan_to_num(picture.values)).max() or 1
    image = axes.imshow(
        picture.values,
        cmap=colormaps["RdBu_r"].with_extremes(bad="#c9ced6"),
        vmin=-largest,
        vmax=largest,
        extent=(-0.5, across.length - 0.5, down.length - 0.5, -0.5),
        aspect="equal" if 1 / 3 <= down.length / across.length <= 3 else "auto",
        interpolation="none",
    )
    if down.rises:
        axes.invert_yaxis()
    for axis, side in ((axes.yaxis, down), (axes.xaxis, across)):
        places = np.unique(np.linspace(0, side.length - 1, _TICKS).round().astype(int))
        labels = [wording.shortened(label_at(side, place), 10) for place in places]
        axis.set_ticks(places, labels, **_USERS_TEXT)
        axis.set_label_text(wording.shortened(side.name), **_USERS_TEXT)
    where = f" at {wording.shortened(picture.where)}" if picture.where else ""
    axes.set_title(title + where, **_USERS_TEXT)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))


def _by_component(axes: Axes, measure: str) -> None:
    """Label and format axes that show a share, called `measure`, against the component."""
    axes.set(xlabel="Component", ylabel=measure)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _component_title(model: Model, index: int) -> str:
    return f"PC{index + 1} ({model.explained_variance_ratio[index]:.1%})"
