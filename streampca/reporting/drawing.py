"""The plots, each drawn on the matplotlib axes that it is given.

After the style that they share come the plots of variance, of loadings and scores in the data's own
shape, of the plane of two components, and of monitoring. Importing this module imports matplotlib.
"""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.model.data import Model, axis_shares
from streampca.core.model.loadings import loadings
from streampca.errors import InputError, missing_extra
from streampca.options.table import LoadingScale
from streampca.reporting.clouds import MOST_CATEGORIES, Cloud, Colouring, Densities, Scatter, Shown
from streampca.reporting.components import (
    Bars,
    Curve,
    Pattern,
    column_name,
    noise_floor,
    strongest,
    tied_runs,
)
from streampca.reporting.pictures import Picture, Side, degrees_text
from streampca.reporting.series import MEASURE_TITLES, ControlChart, PastRun, TimeSeries
from streampca.verbs import summaries
from streampca.verbs.relating import Relations

try:
    import matplotlib
    import matplotlib.style
    from matplotlib import colors, dates, figure, lines, patches, ticker
except ImportError:
    raise missing_extra("A plot or a report", "plot") from None


Axes = Any

BLUE, RED, ORANGE, GREY, INK = "#2b6cb0", "#c53030", "#dd7a1e", "#a0aab8", "#1d2733"
GREEN = "#1a7f4b"  # for what had no part in the fit
BLANK = "#c9ced6"  # for a cell or a row that has no value
MOST_MARKED = 200
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_RASTER_DPI = 150
_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the browser has the fonts for any script
    "svg.hashsalt": "streampca",  # the same model gives the same bytes
    "font.size": 9,
    "legend.fontsize": 8,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 8),
}

_LABEL_POINTS, _LETTER_WIDTH, _LABEL_PADDING = 7, 0.62, 2.5
_BACKING = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
_DIRECTIONS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])

_DEEPEST_FLOOR = 100  # times below the last point, past which it would squash the others
_FEWEST_ON_LOG_SCALE = 40  # which is enough to show where the noise levels off

_HOT = 2  # times the span of the other pixels
_PIXELS_TO_A_HOT_ONE, _FEWEST_TRIMMED = 200, 30
_TICKS = 5
_LONGEST_ASPECT = 8  # past which a picture is stretched, rather than drawn as a sliver

MOST_ARROWS = 16

_ARROWS_TRIED, _ARROW_SPACING = 100, 0.15  # as a share of the longest
_MOST_NAMED, _FARTHEST_NAMED = 80, 8
_PAIRED = matplotlib.colormaps["tab20"].colors  # type: ignore[attr-defined]
_PALETTE = [
    *_PAIRED[::2],
    *(each for each in _PAIRED[1::2] if len(set(each)) > 1),  # grey is for rows with no category
    *matplotlib.colormaps["tab20b"].colors[::4],  # type: ignore[attr-defined]
    *matplotlib.colormaps["tab20b"].colors[2::4],  # type: ignore[attr-defined]
    (0, 0, 0),
]


def as_svg(draw: Callable[[Axes], None], inches: tuple[float, float]) -> str:
    """Draw one panel in the report's style, and return it as an `<svg>` element."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        page, text = figure.Figure(inches, layout="constrained"), io.StringIO()
        draw(page.subplots())
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        page.savefig(text, format="svg", dpi=_RASTER_DPI, metadata=unsigned)
        page.clear()
    return "".join(text.getvalue().partition("<svg")[1:])


def new_axes() -> Axes:
    """Return axes in a new pyplot figure, so that a notebook shows it."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _component_title(model: Model, index: int) -> str:
    """Return a title such as "PC1 (42.0%)"."""
    rotated = "" if model.varimax is None else ", varimax"
    percent = 100 * axis_shares(model)[index]
    return f"PC{index + 1} ({percent:{'.1f' if percent >= 1 else '.2g'}}%{rotated})"


def _label_axis(axis: Any, title: str, positions: Any) -> None:
    """Title an axis with the user's text, and use concise dates if `positions` are times."""
    axis.set_label_text(title, **_LITERAL_TEXT)
    if positions.dtype.kind == "M":
        axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        axis.get_major_formatter().set_useOffset(False)


def _add_colour_bar(axes: Axes, mappable: Any, title: str, **options: Any) -> Any:
    """Add a bar that is as tall as the axes, whatever their aspect."""
    bar = axes.figure.colorbar(mappable, cax=axes.inset_axes((1.03, 0, 0.035, 1)), **options)
    bar.set_label(title, **_LITERAL_TEXT)
    bar.outline.set_visible(False)
    return bar


class LabelPlacer:
    """Writer of point labels where they overlap least. The axes' limits must be final."""

    def __init__(self, axes: Axes) -> None:
        axes.autoscale_view()
        axes.apply_aspect()
        self._axes, self._scale = axes, 72 / axes.figure.dpi
        self._taken = np.empty((0, 2, 2))  # the lowest and highest corner of each, in points

    def write(
        self,
        names: Sequence[str],
        positions: Floats,
        colour: str,
        outwards: bool = False,
        optional: bool = False,
    ) -> None:
        """Write each name beside its position, on the side where it is least in the way.

        With `outwards`, the positions are the tips of arrows, which are in the way too. An
        `optional` name is left out if it has no room.
        """
        points = self._axes.transData.transform(positions) * self._scale
        self._taken = np.concatenate([self._taken, points[:, None] + [[-2], [2]]])
        frame = self._axes.bbox.get_points() * self._scale
        for name, position, point in zip(names, positions, points, strict=True):
            text = wording.shortened(name, 20)
            half = np.array([_LETTER_WIDTH * len(text), 1.1]) * _LABEL_POINTS / 2
            centres = point + _DIRECTIONS * (half + _LABEL_PADDING)
            boxes = np.stack([centres - half, centres + half], axis=1)
            outside = 4 * half.prod() - _overlaps(boxes, frame[None])
            costs = _overlaps(boxes, self._taken) + 2 * outside + 1e-3 * np.arange(len(boxes))
            if outwards:
                costs -= (
                    half.prod()
                    * (_DIRECTIONS @ position)
                    / np.hypot(*_DIRECTIONS.T)
                    / (np.hypot(*position) or 1)
                )
            across, up = _DIRECTIONS[best := costs.argmin()]
            if optional and costs[best] > half.prod() / 2:
                continue
            self._taken = np.concatenate([self._taken, boxes[best, None]])
            self._axes.annotate(
                text,
                position,
                (_LABEL_PADDING * across, _LABEL_PADDING * up),
                textcoords="offset points",
                ha=("center", "left", "right")[across],
                va=("center", "bottom", "top")[up],
                fontsize=_LABEL_POINTS,
                color=colour,
                bbox=None if optional or colour == INK else _BACKING,
                **_LITERAL_TEXT,
            )


def _overlaps(boxes: Floats, others: Floats) -> Floats:
    """Return the area that each of `boxes` shares with the others."""
    lows, highs = (
        np.maximum(boxes[:, None, 0], others[:, 0]),
        np.minimum(boxes[:, None, 1], others[:, 1]),
    )
    return (highs - lows).clip(0).prod(axis=2).sum(axis=1)  # type: ignore[no-any-return]


def draw_scree(axes: Axes, model: Model, log: bool = False) -> None:
    """Draw each component's share of the variance, and of some that were not kept, if known."""
    kept, total = model.n_components, model.total_variance or 1
    count = _scree_count(model, log)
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
    if floor := shown_noise_floor(model):
        axes.axhline(floor / total, color=INK, linestyle="--", linewidth=0.8, label="noise floor")
    axes.legend(frameon=False)
    _format_share_axes(axes, "Share of the variance", log)


def shown_noise_floor(model: Model) -> float | None:
    """Return the noise floor, unless it lies so far below the scree that it would squash it."""
    floor, shown = noise_floor(model), model.spectrum[: _scree_count(model, log=True)]
    return floor if floor and floor > shown[-1] / _DEEPEST_FLOOR else None


def _scree_count(model: Model, log: bool) -> int:
    kept = model.n_components
    return max(kept + max(kept // 2, 5), _FEWEST_ON_LOG_SCALE if log else 0)


def draw_cumulative(axes: Axes, model: Model) -> None:
    """Draw the running sum of the components' shares of the variance."""
    shares = np.append(0, axis_shares(model).cumsum())
    axes.plot(shares, color=BLUE, marker="o" if len(shares) <= 60 else "", markersize=4)
    _format_share_axes(axes, "Cumulative share", log=False)
    axes.set_ylim(0, 1.02)


def _format_share_axes(axes: Axes, measure: str, log: bool) -> None:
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


def draw_loadings(axes: Axes, model: Model, index: int, pattern: Pattern) -> None:
    """Draw one component's loadings as a picture, a curve or bars."""
    title, shape = _component_title(model, index), pattern.shape
    title += f" of {wording.shortened(pattern.variable, 20)}" if pattern.variable else ""
    measure = wording.shortened(pattern.measure)
    if isinstance(shape, Picture):
        _draw_picture(axes, shape, title, measure)
        return
    (_draw_curve if isinstance(shape, Curve) else _draw_bars)(axes, shape, measure)  # type: ignore[arg-type]
    axes.set_title(title, **_LITERAL_TEXT)


def draw_score_image(axes: Axes, model: Model, index: int, picture: Picture) -> None:
    """Draw one component's scores on the grid of their rows."""
    is_signed = (picture.values < 0).any() == (picture.values > 0).any()  # or not centred
    _draw_picture(axes, picture, _component_title(model, index), "Score", bool(is_signed))


def draw_time_series(axes: Axes, model: Model, index: int, series: TimeSeries) -> None:
    """Draw one component's scores along time, with their range where rows share a point."""
    if series.bucket_rows * series.members > 1:
        label = f"range of {series.members:,} members"
        label = label if series.members > 1 else f"range of {series.bucket_rows:,} rows"
        bounds = series.lows[index], series.highs[index]
        axes.fill_between(
            series.times, *bounds, color=GREY, linewidth=0, label=label, rasterized=True
        )
        axes.legend(frameon=False, loc="upper right")
    marker = "." if len(series.times) <= MOST_MARKED else ""
    axes.plot(
        series.times, series.means[index], color=BLUE, linewidth=0.9, marker=marker, markersize=4
    )
    axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    axes.set(ylabel="Score", title=_component_title(model, index))
    _label_axis(axes.xaxis, wording.shortened(series.title), series.times)


def _draw_bars(axes: Axes, bars: Bars, measure: str) -> None:
    positions = np.arange(len(bars.names))
    axes.barh(positions, bars.values, color=[RED if value > 0 else BLUE for value in bars.values])
    axes.set_yticks(
        positions, [wording.shortened(name, 22) for name in bars.names], **_LITERAL_TEXT
    )
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_xlabel(measure, **_LITERAL_TEXT)


def _draw_curve(axes: Axes, curve: Curve, measure: str) -> None:
    marker = "." if np.isfinite(curve.values).sum() <= 40 else ""
    axes.plot(curve.positions, curve.values, color=BLUE, linewidth=1, marker=marker)
    axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    axes.set_ylabel(measure, **_LITERAL_TEXT)
    _label_axis(axes.xaxis, wording.shortened(curve.title), curve.positions)
    if curve.positions[0] > curve.positions[-1]:  # as wavenumbers are printed
        axes.invert_xaxis()


def _draw_picture(
    axes: Axes, picture: Picture, title: str, measure: str, is_signed: bool = True
) -> None:
    """Draw a picture in red and blue about zero, or else by a scale that spans just its values."""
    (down, across), known = picture.sides, picture.values[np.isfinite(picture.values)]
    ends = _colour_ends(known, is_signed)
    image = axes.imshow(
        picture.values,
        cmap=matplotlib.colormaps["RdBu_r" if is_signed else "viridis"].with_extremes(bad=BLANK),
        vmin=ends[0],
        vmax=ends[1],
        extent=(*across.ends, *down.ends),
        origin="lower",
        aspect=_aspect(down, across),
        interpolation="none",
    )
    if down.points_down:
        axes.invert_yaxis()
    for axis, side in ((axes.yaxis, down), (axes.xaxis, across)):
        _format_side(axis, side)
    axes.spines[:].set(visible=True, color=GREY)
    where = f" at {wording.shortened(picture.where)}" if picture.where else ""
    axes.set_title(title + where, **_LITERAL_TEXT)
    is_cut = (known < ends[0]).any() + 2 * (known > ends[1]).any()
    _add_colour_bar(axes, image, measure, extend=("neither", "min", "max", "both")[is_cut])


def _colour_ends(values: Floats, is_signed: bool) -> tuple[float, float]:
    """Return the ends of a picture's scale, short of a few pixels that would wash out the rest."""
    ordered = np.sort(np.abs(values) if is_signed else values) if values.size else np.zeros(1)
    few = len(ordered) // _PIXELS_TO_A_HOT_ONE + (len(ordered) > _FEWEST_TRIMMED)
    low, high = (0 if is_signed else ordered[few]), ordered[-1 - few]
    reach = _HOT * (high - low) or np.inf
    high = high if ordered[-1] > low + reach else ordered[-1]
    if is_signed:
        return -high or -1, high or 1
    return (low if ordered[0] < high - reach else ordered[0]), high


def _aspect(down: Side, across: Side) -> float | str:
    """Return the true ratio of a unit's height to its width, or "auto" where there is none."""
    height, width = (side.ends[1] - side.ends[0] for side in (down, across))
    ratio = 1.0
    if down.position and across.position:  # a degree of longitude shrinks towards the poles
        ratio /= max(math.cos(math.radians(sum(down.ends) / 2)), 0.3)
    elif len({(s.is_numbered, s.units, s.position, s.texts is None) for s in (down, across)}) > 1:
        return "auto"
    return ratio if 1 / _LONGEST_ASPECT <= ratio * height / width <= _LONGEST_ASPECT else "auto"


def _format_side(axis: Axes, side: Side) -> None:
    """Give a side its name and ticks. One that has no coordinate gets none."""
    units = f" ({side.units})" if side.units and not side.position else ""
    axis.set_label_text(wording.shortened(side.name + units), **_LITERAL_TEXT)
    if side.position:
        axis.set_major_locator(ticker.MaxNLocator(_TICKS + 1, steps=[1, 1.5, 2, 3, 6, 10]))
        axis.set_major_formatter(lambda degrees, _: degrees_text(degrees, side.position))
    elif side.is_numbered:
        axis.set_major_locator(ticker.MaxNLocator(_TICKS))
    elif side.texts is None:
        axis.set_ticks([])
    else:
        positions = np.unique(np.linspace(0, len(side.texts) - 1, _TICKS - 1).round().astype(int))
        axis.set_ticks(
            positions, [wording.shortened(side.texts[at], 10) for at in positions], **_LITERAL_TEXT
        )


def legend_of(colouring: Colouring) -> list[tuple[str, str]]:
    """Return each category's name and colour, or nothing for a colouring by numbers."""
    names = [wording.shortened(name, 32) for name in colouring.categories or ()]
    entries = list(zip(names, map(colors.to_hex, _PALETTE), strict=False))
    return entries + ([("other or none", BLANK)] if colouring.others else [])


def draw_scores(axes: Axes, model: Model, cloud: Cloud, shown: Shown) -> None:
    """Draw the scores along the one or two components in `shown`."""
    _title_axes(axes, model, shown)
    if isinstance(cloud, Densities):
        (_draw_density if shown[1:] else _draw_histogram)(axes, cloud, shown)
        return
    positions = _draw_points(axes, cloud, shown)
    _label_rows(LabelPlacer(axes), cloud, positions, _MOST_NAMED)


def draw_legend(axes: Axes, colouring: Colouring | None) -> None:
    """Draw the legend of a colouring by categories. Do nothing for any other."""
    if colouring and (entries := legend_of(colouring)):
        marks = [lines.Line2D([], [], marker="o", linestyle="", color=each) for _, each in entries]
        position = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "ncols": 1 + len(marks) // 20}
        legend = axes.legend(marks, [" "] * len(marks), frameon=False, fontsize="small", **position)
        texts = legend.get_title(), *legend.get_texts()
        legend.set_title(" ")
        for text, name in zip(texts, (colouring.title, *(n for n, _ in entries)), strict=True):
            text.set(text=wording.shortened(name), **_LITERAL_TEXT)


def draw_biplot(
    axes: Axes, model: Model, cloud: Cloud, shown: Shown, related: Relations | None = None
) -> None:
    """Draw the scores, and over them each column's covariances with them, at any one scale."""
    _title_axes(axes, model, shown)
    if isinstance(cloud, Densities):
        _draw_density(axes, cloud, shown, is_faint=True)
    else:
        positions = _draw_points(axes, cloud, shown, alpha=0.5)
    names, tips = _arrows(model, shown, "covariance")
    axes.autoscale_view()
    reach = np.abs([axes.get_xlim(), axes.get_ylim()]).max(axis=1)
    tips *= 0.9 / ((np.abs(tips).max(axis=0) / reach).max() or 1)
    _draw_arrows(axes, tips)
    other_names, others = _supplementary_arrows(model, related, shown)
    _draw_arrows(axes, others := others * np.hypot(*tips.T).max(), GREEN)
    groups = dict(islice(related.groups.items(), MOST_CATEGORIES)) if related else {}
    means = np.array([each[list(shown)] for each in groups.values()]).reshape(-1, 2)
    if groups:
        axes.plot(*means.T, "s", color=GREEN, markeredgecolor="white")
    axes.update_datalim([(0, 0), *1.2 * tips, *1.2 * others])
    axes.set_autoscale_on(True)
    axes.set_aspect("equal", "datalim")  # so that angles are true
    (placer := LabelPlacer(axes)).write(names, tips, RED, outwards=True)
    placer.write(other_names, others, GREEN, outwards=True)
    placer.write(list(groups), means, GREEN)
    if isinstance(cloud, Scatter):
        _label_rows(placer, cloud, positions, _MOST_NAMED - 2 * len(names), optional=True)


def draw_correlation_circle(
    axes: Axes, model: Model, shown: Shown, related: Relations | None = None
) -> None:
    """Draw each column's correlations with two scores.

    A column on the unit circle is wholly explained by those two.
    """
    _title_axes(axes, model, shown)
    names, tips = _arrows(model, shown, "correlation")
    axes.add_patch(patches.Circle((0, 0), 1, fill=False, color=GREY))
    _draw_zero_lines(axes)
    _draw_arrows(axes, tips)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.1, 1.1), aspect="equal")
    other_names, others = _supplementary_arrows(model, related, shown)
    _draw_arrows(axes, others, GREEN)
    (placer := LabelPlacer(axes)).write(names, tips, RED, outwards=True)
    placer.write(other_names, others, GREEN, outwards=True)


def _title_axes(axes: Axes, model: Model, shown: Shown) -> None:
    for axis, index in zip((axes.xaxis, axes.yaxis), shown, strict=False):
        axis.set_label_text(_component_title(model, index))


def _draw_zero_lines(axes: Axes) -> None:
    """Draw the lines through the origin, without bringing it into view."""
    for ends, transform in (
        (([0, 1], [0, 0]), axes.get_yaxis_transform()),
        (([0, 0], [0, 1]), axes.get_xaxis_transform()),
    ):
        axes.add_artist(
            lines.Line2D(*ends, color=BLANK, linewidth=0.8, zorder=0, transform=transform)
        )


def _draw_points(axes: Axes, scatter: Scatter, shown: Shown, alpha: float = 1) -> Floats:
    """Draw a point for each row, and return their positions. One component is drawn by rank."""
    across = scatter.values[shown[0]]
    up = scatter.values[shown[1]] if shown[1:] else across.argsort().argsort() + 1.0
    if not shown[1:]:
        axes.set_ylabel("Rank")
    order = np.random.default_rng(0).permutation(scatter.rows)  # so that no category lies on top
    style: dict[str, Any] = {"color": BLUE}
    if scatter.colouring and scatter.colours is not None:
        style = {"c": scatter.colours[order], "plotnonfinite": True}
        style |= _colour_scale(scatter.colouring)
    size, is_raster = np.clip(6000 / max(scatter.rows, 1), 4, 16), scatter.rows > MOST_MARKED
    drawn = axes.scatter(
        across[order], up[order], size, linewidths=0, alpha=alpha, rasterized=is_raster, **style
    )
    _add_value_bar(axes, drawn, scatter.colouring)
    _draw_zero_lines(axes)
    axes.margins(0.1 if scatter.names else 0.05)
    return np.column_stack([across, up])


def _label_rows(
    placer: LabelPlacer, scatter: Scatter, positions: Floats, most: int, optional: bool = False
) -> None:
    """Name all the rows if there are at most `most`, and otherwise those farthest out."""
    if not scatter.names:
        return
    chosen: Array = np.arange(scatter.rows)
    if scatter.rows > most:
        spreads = positions.std(axis=0)
        distances = np.hypot(
            *((positions - positions.mean(axis=0)) / np.where(spreads, spreads, 1)).T
        )
        chosen = strongest(distances, 0 if scatter.colouring else _FARTHEST_NAMED)
    optional = optional or scatter.rows > most
    placer.write([scatter.names[at] for at in chosen], positions[chosen], INK, optional=optional)


def _draw_histogram(axes: Axes, densities: Densities, shown: Shown) -> None:
    counts, edges = densities.counts[shown], densities.edges[shown[0]]
    axes.set(ylabel="Rows", yscale="symlog")
    if not (colouring := densities.colouring):
        axes.stairs(counts, edges, fill=True, color=BLUE)
        return
    if colouring.categories is not None:  # each has an outline, over all the rows in grey
        axes.stairs(counts, edges, fill=True, color=BLANK)
        for own, (_, colour) in zip(densities.colours[shown], legend_of(colouring), strict=False):
            axes.stairs(own, edges, color=colour)
        return
    scale = matplotlib.cm.ScalarMappable(**_colour_scale(colouring))
    colours = scale.to_rgba(np.ma.masked_invalid(densities.colours[shown]))
    axes.bar(edges[:-1], counts, np.diff(edges), align="edge", color=colours)
    _add_value_bar(axes, scale, colouring)


def _draw_density(axes: Axes, densities: Densities, shown: Shown, is_faint: bool = False) -> None:
    counts, edges = densities.counts[shown].T, [densities.edges[index] for index in shown]
    by_count = colors.LogNorm(1, max(counts.max(), 10))
    placing = {
        "extent": (*edges[0][[0, -1]], *edges[1][[0, -1]]),
        "origin": "lower",
        "aspect": "auto",
        "interpolation": "none",
    }
    if colouring := densities.colouring:
        numbers = densities.colours[shown].T
        opacity = np.where(counts, 0.55 + 0.45 * by_count(np.maximum(counts, 1)).filled(), 0)
        scale = matplotlib.cm.ScalarMappable(**_colour_scale(colouring))
        pixels = scale.to_rgba(np.ma.masked_invalid(numbers))
        pixels[..., 3] = opacity * (0.5 if is_faint else 1)
        axes.imshow(pixels, **placing)
        _add_value_bar(axes, scale, colouring)
    elif is_faint:
        axes.imshow(np.ma.masked_equal(counts, 0), "Blues", by_count, alpha=0.7, **placing)
    else:
        image = axes.imshow(np.ma.masked_equal(counts, 0), norm=by_count, **placing)
        _add_colour_bar(axes, image, "Rows", format="%g").minorticks_off()


def _colour_scale(colouring: Colouring) -> dict[str, Any]:
    """Return the colour map and the norm for the numbers of a colouring."""
    if colouring.categories is not None:
        table, ends = colors.ListedColormap(_PALETTE), (-0.5, len(_PALETTE) - 0.5)
    else:
        table, ends = matplotlib.colormaps["viridis"], colouring.ends  # type: ignore[assignment]
    return {"cmap": table.with_extremes(bad=BLANK), "norm": colors.Normalize(*ends)}


def _add_value_bar(axes: Axes, scale: Any, colouring: Colouring | None) -> None:
    if colouring and colouring.categories is None:
        bar = _add_colour_bar(
            axes, scale, title := wording.shortened(colouring.title), extend="both"
        )
        if colouring.are_days:
            _label_axis(bar.ax.yaxis, title, np.empty(0, "M8[D]"))


def _arrows(model: Model, shown: Shown, scaling: LoadingScale) -> tuple[list[str], Floats]:
    """Return the names and the loadings of the columns that lie most in this plane.

    Where there are too many to draw, those that would overlap a longer arrow are skipped. So are
    short ones, if several would crowd the centre.
    """
    tips = np.nan_to_num(np.hstack([loadings(model, scaling, slice(at, at + 1)) for at in shown]))
    lengths = np.hypot(*tips.T)
    longest, *others = strongest(
        lengths, min(_ARROWS_TRIED, int(np.count_nonzero(lengths)) or 1)
    ).tolist()
    chosen, least = [longest], _ARROW_SPACING * np.hypot(*tips[longest]) * (len(tips) > MOST_ARROWS)
    short = {at for at in others if lengths[at] < _ARROW_SPACING * lengths[longest]}
    for at in (each for each in others if len(short) < 3 or each not in short):
        if len(chosen) < MOST_ARROWS and np.hypot(*(tips[chosen] - tips[at]).T).min() >= least:
            chosen.append(at)
    return [column_name(model, at) for at in chosen], tips[chosen]


def hides_arrows(model: Model, shown: Shown, has_biplot: bool) -> bool:
    """Tell whether the biplot or the circle leaves out some column."""
    scalings: list[LoadingScale] = ["covariance"] if has_biplot else []
    scalings += [] if model.column_variances is None else ["correlation"]
    return any(len(_arrows(model, shown, each)[0]) < len(model.mean) for each in scalings)


def _supplementary_arrows(
    model: Model, related: Relations | None, shown: Shown
) -> tuple[list[str], Floats]:
    """Return the names and the correlations of the other columns that lie most in this plane."""
    if not related:
        return [], np.zeros((0, 2))
    if related.correlation.shape[1] <= max(shown):
        raise InputError(
            "The supplementary columns are related to fewer scores. Give this model's."
        )
    tips = np.nan_to_num(related.correlation[:, list(shown)])
    names = related.column_names or [f"column {at}" for at in related.column_index]
    others = np.flatnonzero(~np.isin(names, model.column_names or ()))
    chosen = others[strongest(np.hypot(*tips[others].T), MOST_ARROWS)]
    return [names[at] for at in chosen], tips[chosen]


def _draw_arrows(axes: Axes, tips: Floats, colour: str = RED) -> None:
    style = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.003, "headwidth": 6}
    if len(tips):
        axes.quiver(*np.zeros_like(tips).T, *tips.T, color=colour, alpha=0.8, **style)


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
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))


def draw_nights(axes: Axes, nights: Sequence[PastRun], title: str) -> None:
    """Draw the measure called `title` for each run, and mark the runs that raised an alert."""
    runs = np.array([night.run for night in nights])
    values = np.array([night.measures[title] for night in nights], float)
    marker = "." if len(runs) <= MOST_MARKED else ""
    axes.plot(runs, values, color=BLUE, linewidth=1, marker=marker)
    if alerted := [at for at, night in enumerate(nights) if night.alerts][-MOST_MARKED:]:
        axes.plot(runs[alerted], values[alerted], "o", color=RED, markersize=4, label="alert")
        axes.legend(frameon=False)
    axes.set(xlabel="Run", title=title)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
