"""The report is one HTML page that needs nothing beside it."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import limit_notes
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import reader_here
from streampca.engine.plan import Budget, reporting_bytes
from streampca.errors import InputError
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.reporting import figures
from streampca.reporting.clouds import Densities
from streampca.reporting.components import component_rows, noise_floor
from streampca.reporting.control import MEASURE_TITLES
from streampca.reporting.drawing.planes import MOST_ARROWS, legend_of
from streampca.reporting.nights import nights_in
from streampca.reporting.scores import Scores
from streampca.reporting.short_paths import ShortPaths
from streampca.reporting.templating import filled
from streampca.storage.disk import writing
from streampca.storage.targets.claims import published, target_named
from streampca.storage.targets.target import Target, check_apart
from streampca.verbs import summaries
from streampca.verbs.summaries import Record

Facts = list[tuple[str, str]]

_MOST_COMPONENTS, _MOST_LISTED = 200, 50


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
) -> None:
    """Write and publish the page for a model, and for its scores unless they are None.

    `budget` is None where a job's plan has allowed for the report. `runs` are a nightly job's
    history.
    """
    with published(target, options.overwrite) as work:
        with nullcontext() if scores is None else Scores.open(model, scores, observer) as opened:
            needed_bytes = reporting_bytes(model.input_columns)
            if opened:
                needed_bytes += reader_here(opened.stack, opened.tiles).buffer_bytes
            if budget:
                budget.check_fits(str(target), needed_bytes)
            page = _page(model, opened, options, runs)
        with writing(target):
            target.staged(work).write_text(page, encoding="utf-8", errors="replace")


def _page(model: Model, scores: Scores | None, options: Options, runs: Iterable[Record]) -> str:
    views = (
        figures.Views.of(scores, options.confidence, options.color_by)
        if scores
        else figures.Views()
    )
    cloud, chart = views.cloud, views.chart
    short, left_out = ShortPaths(each.path for each in model.inputs), _left_out(model)
    inputs = [
        summaries.origin_text(replace(each, path=short.of(each.path))) for each in model.inputs
    ]
    provenance = summaries.provenance_lines(model) + _listed("Input", inputs)
    if scores and cloud:
        left_out.append(("Rows with no scores", f"{scores.stack.rows - cloud.rows:,}"))
        stored = ShortPaths(filter(None, (each.address for each in scores.stack.sources)))
        provenance.append(("Scores", wording.some(stored.all, 3) or scores.stack.name))
    nights = nights_in(runs)
    alerts = [(night.time, text) for night in nights for text in night.alerts]
    warnings = [*model.notes, *(limit_notes(model, options.confidence) if chart else ())]
    files = list(dict.fromkeys(PurePath(origin.path).name for origin in model.inputs))
    return filled(
        "report.html",
        title=wording.some(files, 1) or "data in memory",
        model=model,
        size=wording.count(model.n_components, "component"),
        components=component_rows(model, _MOST_COMPONENTS),
        figures=figures.draw_all(model, views, nights),
        views=views,
        cloud=cloud,
        is_density=isinstance(cloud, Densities),
        legend=legend_of(cloud.colouring) if cloud and cloud.colouring else [],
        noise_floor=noise_floor(model),
        chart=chart,
        alerts=_shortened(alerts[::-1][:_MOST_LISTED], short),
        confidence=options.confidence,
        most_arrows=MOST_ARROWS,
        titles=MEASURE_TITLES,
        worst_labels=scores.labels_of(chart.worst_rows) if scores and chart else None,
        left_out=left_out + _shortened(_listed("Warning", warnings), short),
        provenance=provenance,
    )


def _left_out(model: Model) -> Facts:
    counts = {
        "Rows masked": model.rows_masked,
        "Rows dropped for gaps": model.rows_dropped,
        "Columns not selected": model.input_columns - len(model.selection),
        "Columns left out for gaps": len(model.selection) - len(model.mean),
    }
    unexplained = max(1 - model.explained_variance_ratio.sum(), 0) if model.total_variance else 0
    return [
        *((name, f"{count:,}") for name, count in counts.items()),
        ("Variance not explained", f"{unexplained:.2%}"),
    ]


def _shortened(facts: Facts, short: ShortPaths) -> Facts:
    return [(name, short.in_text(text)) for name, text in facts]


def _listed(name: str, texts: Sequence[str]) -> Facts:
    """Return a fact for each of the first `_MOST_LISTED` texts, and one that counts the rest."""
    if len(texts) > _MOST_LISTED:
        texts = [*texts[:_MOST_LISTED], f"and {len(texts) - _MOST_LISTED:,} more"]
    return [(name, text) for text in texts]
