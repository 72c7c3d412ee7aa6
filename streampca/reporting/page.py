"""The report: one self-contained HTML page.

Its figures are grids of panels, each an SVG of its own so that they can wrap. A page gets passed
around, so it shows the names of files but not where they lie.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from markupsafe import Markup

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import limit_notes
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import reader_here
from streampca.engine.plan import Budget, reporting_bytes
from streampca.errors import InputError
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.reporting import drawing
from streampca.reporting.clouds import Cloud, Densities, Scatter, Shown, cloud_of, colouring_of
from streampca.reporting.components import (
    Bars,
    component_rows,
    pattern_of,
    tied_runs,
    variables_of,
)
from streampca.reporting.drawing import Axes, legend_of
from streampca.reporting.pictures import Picture
from streampca.reporting.scores import Scores
from streampca.reporting.series import (
    MEASURE_TITLES,
    ControlChart,
    PastRun,
    TimeSeries,
    control_chart,
    images_of,
    nights_in,
    time_series_of,
)
from streampca.reporting.templating import render
from streampca.storage.disk import writing
from streampca.storage.targets import Target, check_apart, published, target_named
from streampca.verbs import summaries
from streampca.verbs.relating import Relations
from streampca.verbs.summaries import Record

Panel = Callable[[Axes], None]

_WIDTH_INCHES = 11
_MOST_DRAWN, _MOST_PATTERNS = 6, 12
_PLANES = ((0, 1), (0, 2), (1, 2), (2, 3), (4, 5), (6, 7))

Facts = list[tuple[str, str]]

_MOST_COMPONENTS, _MOST_LISTED = 200, 50

# The folders of a path that starts at a root, a home, a drive, a URL's scheme or a parent. A name
# may hold spaces, so it ends only where prose must have begun. "/a/b in FILE" is an array's name.
_FOLDERS = re.compile(
    r"""(?<![^\s('"=@])(~\w*|[\w+.-]+:|\.\.)?[/\\]"""
    r"""(?:(?:(?! in |[,:;.] | /|\.\w+ )[^/\\\n])*[/\\])+(?![^\s/.]* in )"""
)


@dataclass(frozen=True)
class ScoreViews:
    """Summaries of the scores that the figures show. All are empty in a report without scores."""

    cloud: Cloud | None = None
    chart: ControlChart | None = None
    series: TimeSeries | None = None
    images: dict[int, Picture] = field(default_factory=dict)
    related: Relations | None = None

    @classmethod
    def of(cls, scores: Scores, confidence: float, color_by: Any) -> "ScoreViews":
        """Read the scores, and compute every summary that applies to them."""
        leading = range(min(scores.model.n_components, _MOST_DRAWN))
        cloud = cloud_of(scores, _planes_of(scores.model), colouring_of(scores, color_by))
        is_image = scores.grid and sum(length > 1 for length in scores.grid.shape) > 2
        series = None if is_image else time_series_of(scores, leading)
        images = {} if series else images_of(scores, leading) or {}
        return cls(cloud, control_chart(scores, confidence), series, images)


@dataclass(frozen=True)
class PanelGrid:
    """The panels of one figure, and how many of them lie across a wide window."""

    svg: Markup
    across: int


def _draw_figures(
    model: Model, views: ScoreViews, nights: Sequence[PastRun]
) -> dict[str, PanelGrid]:
    """Draw each figure for which there is data, and return them by their names in the template."""
    scree = partial(drawing.draw_scree, model=model)
    panels: list[Panel] = [
        scree,
        partial(scree, log=True),
        partial(drawing.draw_cumulative, model=model),
    ]
    grids = {"scree": _panel_grid(panels, 3, 2.9), "loadings": _loadings_figure(model, views)}
    if cloud := views.cloud:
        is_roomy = cloud.colouring or (isinstance(cloud, Scatter) and cloud.names)
        draw = partial(drawing.draw_scores, model=model, cloud=cloud)
        panels = [partial(draw, shown=shown) for shown in _planes_of(model)]
        fills_rows = panels[: 3 if len(panels) < 6 else 6]
        grids["scores"] = (
            _panel_grid(panels[:4], 2, 4.2) if is_roomy else _panel_grid(fills_rows, 3, 2.9)
        )
    if panels := _table_panels(model, views):
        grids["biplot"] = _panel_grid(panels, 2, 4.6)
    if chart := views.chart:
        panels = [partial(drawing.draw_control, chart=chart, name=name) for name in chart.series]
        grids["diagnostics"] = _panel_grid(panels, 2, 2.6)
    if nights:
        draw = partial(drawing.draw_nights, nights=nights)
        grids["drift"] = _panel_grid(
            [partial(draw, title=title) for title in nights[0].measures], 2, 2.2
        )
    return grids


def _planes_of(model: Model) -> list[Shown]:
    """Return the pairs of components to plot, or the only component."""
    return [pair for pair in _PLANES if pair[1] < model.n_components] or [(0,)]


def _loadings_figure(model: Model, views: ScoreViews) -> PanelGrid:
    """Draw the leading loadings, each followed by its scores if those have a time or a grid."""
    variables: Sequence[str | None] = variables_of(model)[:_MOST_PATTERNS] or [None]
    count = min(model.n_components, _MOST_DRAWN, _MOST_PATTERNS // len(variables))
    panels: list[Panel] = []
    is_wide = False
    for index in range(count):
        own: dict[str, Any] = {"model": model, "index": index}
        for variable in variables:
            pattern = pattern_of(model, index, variable=variable)
            panels.append(partial(drawing.draw_loadings, **own, pattern=pattern))
            is_wide |= _is_wide(pattern.shape)
        if views.images:
            panels.append(partial(drawing.draw_score_image, **own, picture=views.images[index]))
        elif views.series:
            panels.append(partial(drawing.draw_time_series, **own, series=views.series))
    each = len(panels) // count
    across = each if each in (2, 3) else 2 if is_wide or 4 in (each, len(panels)) else 3
    return _panel_grid(panels, across, 2.9 if across == 2 else 2.7)


def _is_wide(shape: Picture | Any) -> bool:
    """Tell whether loadings are a curve or a map, which want more width than bars or an image."""
    return (
        bool(shape.sides[1].position) if isinstance(shape, Picture) else not isinstance(shape, Bars)
    )


def _table_panels(model: Model, views: ScoreViews) -> list[Panel]:
    """Return the biplot and the correlation circle, unless the columns form a curve or grid."""
    if model.n_components < 2 or not (
        views.related or isinstance(pattern_of(model, 0).shape, Bars)
    ):
        return []
    panels: list[Panel] = []
    plane: dict[str, Any] = {"model": model, "shown": (0, 1), "related": views.related}
    if views.cloud:
        panels.append(partial(drawing.draw_biplot, cloud=views.cloud, **plane))
    if model.column_variances is not None:
        panels.append(partial(drawing.draw_correlation_circle, **plane))
    return panels


def _panel_grid(panels: Sequence[Panel], across: int, inches: float) -> PanelGrid:
    """Draw the panels for a grid that is `across` of them wide. `inches` is the height of each."""
    size = _WIDTH_INCHES / across, inches
    svg = "".join(drawing.as_svg(draw, size) for draw in panels)
    return PanelGrid(Markup(svg), across)  # matplotlib has escaped it


def report_target(name: PathLike, options: Options, others: Collection[str]) -> Target:
    """Return the report's target, checked as far as can be done without writing.

    `others` are the job's own addresses, which the report must not replace.
    """
    target = target_named(name)
    if target.suffix not in (".html", ".htm"):
        raise InputError(f"{target} is to hold a report. End its name in .html.")
    target.check_writable()
    check_apart([target], others)
    target.check_replaceable(options.overwrite)
    return target


def write_report(
    model: Model,
    scores: Any,
    target: Target,
    options: Options,
    observer: Observer,
    budget: Budget | None = None,
    runs: Iterable[Record] = (),
    related: Relations | None = None,
) -> None:
    """Write and publish the page for a model, and for its scores unless they are None.

    `budget` is None where a job's plan has allowed for the report. `runs` are a nightly job's
    history, and `related` has supplementary columns and categories.
    """
    with published(target, options.overwrite) as work:
        with nullcontext() if scores is None else Scores.open(model, scores, observer) as opened:
            needed_bytes = reporting_bytes(model.input_columns)
            if opened:
                needed_bytes += reader_here(opened.stack, opened.tiles).buffer_bytes
            if budget:
                budget.check_fits(str(target), needed_bytes)
            page = _render_page(model, opened, options, runs, related)
        with writing(target):
            target.staged(work).write_text(page, encoding="utf-8", errors="replace")


def _render_page(
    model: Model,
    scores: Scores | None,
    options: Options,
    runs: Iterable[Record],
    related: Relations | None,
) -> str:
    views = ScoreViews.of(scores, options.confidence, options.color_by) if scores else ScoreViews()
    views = replace(views, related=related)
    cloud, chart = views.cloud, views.chart
    short, left_out = _short_paths(each.path for each in model.inputs), _left_out(model)
    inputs = [summaries.origin_text(replace(each, path=short[each.path])) for each in model.inputs]
    provenance = summaries.provenance_lines(model) + _listed("Input", inputs)
    if scores and cloud:
        if unscored := scores.stack.rows - cloud.rows:
            left_out.append(("Rows with no scores", f"{unscored:,}"))
        stored = _short_paths(filter(None, (each.address for each in scores.stack.sources)))
        provenance.append(("Scores", wording.some(list(stored.values()), 3) or scores.stack.name))
    nights = nights_in(runs)
    alerts = [(night.time, text) for night in nights for text in night.alerts]
    warnings = [*model.notes, *(limit_notes(model, options.confidence) if chart else ())]
    files = list(dict.fromkeys(PurePath(origin.path).name for origin in model.inputs))
    figures = _draw_figures(model, views, nights)
    return render(
        "report.html",
        title=wording.some(files, 1) or "data in memory",
        model=model,
        size=wording.count(model.n_components, "component"),
        components=component_rows(model, _MOST_COMPONENTS),
        figures=figures,
        views=views,
        cloud=cloud,
        is_density=isinstance(cloud, Densities),
        legend=legend_of(cloud.colouring) if cloud and cloud.colouring else [],
        noise_floor=drawing.shown_noise_floor(model),
        has_ties=bool(tied_runs(model)),
        chart=chart,
        alerts=_without_folders(alerts[::-1][:_MOST_LISTED], short),
        confidence=options.confidence,
        hides_arrows="biplot" in figures and drawing.hides_arrows(model, (0, 1), bool(cloud)),
        titles=MEASURE_TITLES,
        worst_labels=scores.labels_of(chart.worst_rows) if scores and chart else None,
        left_out=left_out + _without_folders(_listed("Warning", warnings), short),
        provenance=provenance,
    )


def _left_out(model: Model) -> Facts:
    """Count the rows, the columns and the variance that the model leaves out."""
    counts = {
        "Rows masked": model.rows_masked,
        "Rows dropped for gaps": model.rows_dropped,
        "Columns not selected": model.input_columns - len(model.selection),
        "Columns left out for gaps": len(model.selection) - len(model.mean),
    }
    unexplained = max(1 - model.explained_variance_ratio.sum(), 0) if model.total_variance else 0
    return [
        *((name, f"{count:,}") for name, count in counts.items() if count),
        ("Variance not explained", f"{unexplained:.2%}"),
    ]


def _short_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map paths to the shortest endings that tell them apart: a name, or more for partitions."""
    parts = {path: path.split("/") for path in paths}
    depth = 1
    while len({tuple(each[-depth:]) for each in parts.values()}) < len(parts):
        depth += 1
    return {path: "/".join(each[2:][-depth:] or each[-1:]) for path, each in parts.items()}


def _without_folders(facts: Facts, short_paths: Mapping[str, str]) -> Facts:
    """Shorten the known paths in each text, and cut any other absolute path to its name."""

    def shorten(text: str) -> str:
        for path, short in short_paths.items():
            text = text.replace(path, short)
        return _FOLDERS.sub("", text)

    return [(name, shorten(text)) for name, text in facts]


def _listed(name: str, texts: Sequence[str]) -> Facts:
    """Return a fact for each of the first `_MOST_LISTED` texts, and one that counts the rest."""
    if len(texts) > _MOST_LISTED:
        texts = [*texts[:_MOST_LISTED], f"and {len(texts) - _MOST_LISTED:,} more"]
    return [(name, text) for text in texts]
