"""Summaries that follow the order of rows or of runs.

Scores become time series where the rows lie along time, or images where they lie on a grid. A
control chart follows T² and SPE along any number of rows, and keeps the worst of them. A nightly
job's history gives its drift from run to run.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
from streampca.core.labels.columns import Coordinate, Grid, along_one_axis
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, as_numbers, safe_name
from streampca.core.model.affine import MEASURES
from streampca.core.model.diagnostics import monitor_of
from streampca.reporting.pictures import (
    MOST_PIXELS,
    Picture,
    breaks_in,
    cell_text,
    picture_on,
    shown_axes,
)
from streampca.reporting.scores import Scores
from streampca.verbs.summaries import Record

_MOST_STEPS, _MOST_SHARED_TIMES, _SHORTEST_RUN = 1500, 200_000, 8
_TIME_NAME = re.compile(r"(.*_)?(t|time|date|datetime|timestamp|year)s?", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")

MEASURE_TITLES: Mapping[str, str] = {"t2": "T²", "spe": "SPE"}

_MOST_BUCKETS, _WORST_ROWS = 800, 20

_MOST_NIGHTS = 2000
_MEASURES = {
    "Largest angle, in degrees": ("drift", "max_angle"),
    "Shift of the mean, in standard deviations": ("drift", "mean_shift"),
    "Share of new rows that are outliers": ("tonight", "outlier_fraction"),
    "Share of their variance that the old model explains": ("tonight", "explained"),
}


@dataclass(frozen=True)
class TimeSeries:
    """Scores along time, in buckets of `bucket_rows` consecutive rows."""

    title: str  # of the time
    times: Array  # `datetime64` or numbers
    bucket_rows: int
    means: Mapping[int, Floats]  # for each component, with NaN where no row has scores
    lows: Mapping[int, Floats]
    highs: Mapping[int, Floats]
    members: int = 1  # of an ensemble, whose rows at one time are in one bucket


@np.errstate(invalid="ignore")
def time_series_of(scores: Scores, components: Sequence[int]) -> TimeSeries | None:
    """Return the scores along the first time that keeps rising, or else that members share."""
    step = -(-scores.stack.rows // _MOST_STEPS)
    clocks = [e for e in scores.row_labels if e.dtype.kind == "M" or _TIME_NAME.fullmatch(e.name)]
    for labels in clocks:
        if (instants := _rising_times(labels, step)) is not None:
            buckets = Labels.of_range("", range(labels.shape[0])).converted(
                lambda n: n // step, int
            )
            return _bucketed(scores, components, labels, instants, buckets, step)
    for labels in clocks:
        if (shared := _shared_times(labels, scores.grid)) is not None:
            return _of_ensemble(scores, components, labels, shared)
    return None


def _of_ensemble(
    scores: Scores, components: Sequence[int], labels: Labels, shared: Array
) -> TimeSeries:
    step = -(-len(shared) // _MOST_STEPS)
    buckets = labels.converted(lambda block: shared.searchsorted(as_times(block)) // step, int)  # type: ignore[arg-type]
    series = _bucketed(scores, components, labels, shared[::step], buckets, step)
    return replace(series, members=-(-labels.shape[0] // len(shared)))


def _bucketed(
    scores: Scores,
    components: Sequence[int],
    labels: Labels,
    instants: Array,
    buckets: Labels,
    step: int,
) -> TimeSeries:
    """Return the mean and the range of the rows in each bucket, which starts at its instant."""
    shape = len(components), len(instants)
    counts, sums, (lows, highs) = np.zeros(shape[1]), np.zeros(shape), np.full((2, *shape), np.nan)
    for _, values, places in scores.blocks(components, buckets):
        values, at = values[order := places.argsort(kind="stable")], places[order].astype(int)
        if (starts := np.flatnonzero(np.diff(at, prepend=-1))).size:
            counts[at := at[starts]] += np.diff(starts, append=len(values))
            sums[:, at] += np.add.reduceat(values, starts).T
            lows[:, at] = np.fmin(lows[:, at], np.minimum.reduceat(values, starts).T)
            highs[:, at] = np.fmax(highs[:, at], np.maximum.reduceat(values, starts).T)
    units = "UTC" if labels.zone else labels.attributes.get("units")
    if instants.dtype.kind == "M" and not times.same_calendar(labels.calendar, times.GREGORIAN):
        instants, units = times.as_years(instants, labels.calendar), "year"
    breaks = np.flatnonzero(breaks_in(instants)) + 1
    broken = (np.insert(each, breaks, np.nan, axis=1) for each in (sums / counts, lows, highs))
    means, least, most = (dict(zip(components, each, strict=True)) for each in broken)
    title = f"{labels.name} ({units})" if units else labels.name
    return TimeSeries(
        title, np.insert(instants, breaks, instants[breaks]), step, means, least, most
    )


def _shared_times(labels: Labels, grid: Grid | None) -> Array | None:
    """Return the distinct times of an ensemble: along an axis, or in runs that start again."""
    distinct, restarts = None, 0
    for block in labels.blocks():
        values = as_times(block)
        if values is None or (distinct is not None and values.dtype.kind != distinct.dtype.kind):
            return None
        distinct = np.unique(values if distinct is None else np.concatenate([distinct, values]))
        restarts += int((values[1:] <= values[:-1]).sum())
        if len(distinct) > _MOST_SHARED_TIMES:
            return None
    is_axis = grid and safe_name(labels.name) in [safe_name(each or "") for each in grid.dimensions]
    is_ensemble = is_axis or _SHORTEST_RUN * (restarts + 1) <= labels.shape[0]
    return distinct if is_ensemble and distinct is not None and len(distinct) > 1 else None


def _rising_times(labels: Labels, step: int) -> Array | None:
    """Return every `step`th of these labels, if they are times that keep rising.

    A clock may be too coarse to tell all the rows apart, but not so coarse as to group them.
    """
    kept, last, first_row, repeats = [], None, 0, 0
    for block in labels.blocks():
        values = as_times(block)
        if values is None or (last is not None and values.dtype.kind != last.dtype.kind):
            return None
        joined = values if last is None else np.concatenate([last, values])
        if not (joined[1:] >= joined[:-1]).all():
            return None
        repeats += int((joined[1:] == joined[:-1]).sum())
        kept.append(values[-first_row % step :: step].copy())
        last, first_row = values[-1:], first_row + len(values)
    if first_row - repeats < max(min(first_row / 2, _MOST_STEPS), 2):
        return None
    return np.concatenate(kept)


def as_times(block: Array) -> Array | None:
    """Convert labels, even text, to `datetime64` or numbers, or return None if any is missing.

    None is also returned for text that starts like a date but does not parse.
    """
    values = np.ma.getdata(block)
    if np.ma.is_masked(block) or not len(block):
        return None
    if values.dtype == TEXT and _DATE.match(values[0]):
        try:
            return np.array([text.removesuffix("Z") for text in values], "M8[us]")
        except ValueError:
            return None
    if values.dtype.kind == "M":
        return values
    numbers = as_numbers(values)
    if ((numbers > 1800_00_00) & (numbers < 2200_00_00) & (numbers % 1 == 0)).all():
        with suppress(ValueError):  # which then are no dates such as 20200601
            return np.array(
                [
                    f"{n // 10_000}-{n // 100 % 100:02}-{n % 100:02}"
                    for n in numbers.astype(int).tolist()
                ],
                "M8[us]",
            )
    return numbers


@np.errstate(invalid="ignore")
def images_of(scores: Scores, components: Sequence[int]) -> dict[int, Picture] | None:
    """Return each component's scores as a picture, if the rows lie on two or more long axes.

    Along any further axes, the middle slice is taken.
    """
    if not scores.grid or sum(length > 1 for length in scores.grid.shape) < 2:
        return None
    grid = _with_coordinates(scores.grid, scores.row_labels)
    shown = shown_axes(grid)
    step = int(np.ceil(np.sqrt(grid.shape[shown[0]] * grid.shape[shown[1]] / MOST_PIXELS)))
    # A block of cells has the coordinates of its middle one.
    picked = [np.array([length // 2]) for length in grid.shape]
    for axis in shown:
        picked[axis] = np.minimum(
            np.arange(0, grid.shape[axis], step) + step // 2, grid.shape[axis] - 1
        )
    shape, others = tuple(map(len, picked)), [at for at in range(len(picked)) if at not in shown]
    counts, sums = np.zeros(np.prod(shape)), np.zeros((len(components), np.prod(shape)))
    for rows, values, _ in scores.blocks(components):
        cells = np.unravel_index(rows, grid.shape)
        here = np.ones(len(rows), bool)
        for axis in others:
            here &= cells[axis] == picked[axis][0]
        blocks = [cell[here] // step if axis in shown else 0 for axis, cell in enumerate(cells)]
        flat = np.ravel_multi_index(blocks, shape)
        counts += np.bincount(flat, minlength=len(counts))
        for total, own in zip(sums, values[here].T, strict=True):
            total += np.bincount(flat, own, len(counts))
    coordinates = {
        name: Coordinate(each.axes, each.values[picked[each.axes[0]]], each.attributes)
        for name, each in grid.coordinates.items()
    }
    coarse = Grid(shape, grid.dimensions, coordinates)
    where = cell_text(grid, {axis: int(picked[axis][0]) for axis in others if grid.shape[axis] > 1})
    return {
        component: replace(picture_on(coarse, (total / counts).reshape(shape)), where=where)
        for component, total in zip(components, sums, strict=True)
    }


def _with_coordinates(grid: Grid, labels: Sequence[Labels]) -> Grid:
    """Give each axis the row label that has its name, as numbers even if they were read as text."""
    names, coordinates = [safe_name(name or "") for name in grid.dimensions], {}
    for each in (each for each in labels if safe_name(each.name) in names):
        if (found := along_one_axis(each, grid)) and names[found[0]] == safe_name(each.name):
            axis, values = found[0], np.ma.getdata(found[1])
            numbers = as_numbers(values)
            values = values if np.isnan(numbers).any() else numbers
            coordinates[each.name] = Coordinate((axis,), values, each.attributes)
    return replace(grid, coordinates=coordinates)


class Series:
    """One diagnostic along the rows, in buckets of consecutive rows.

    `largest` and `sums` have a value for each bucket, and `worst` for each of the chart's
    `worst_rows`. `past` counts the rows that are past the control limit.
    """

    def __init__(self, limit: float, buckets: int) -> None:
        self.limit, self.past = limit, 0
        self.largest, self.sums = np.full(buckets, np.nan), np.zeros(buckets)
        self.worst: Floats = np.empty(0)

    @np.errstate(all="ignore")
    def excess(self, values: Floats) -> Floats:
        """Return values as multiples of the control limit, with 0 where that is undefined."""
        return np.nan_to_num(values / self.limit, posinf=np.inf)


class ControlChart:
    """A series for each diagnostic, and the rows that are farthest past a control limit."""

    def __init__(self, rows: int, limits: Mapping[str, float]) -> None:
        self.bucket_rows = -(-rows // _MOST_BUCKETS)
        buckets = -(-rows // self.bucket_rows)
        self.rows_in_bucket = np.zeros(buckets, int)
        self.series = {name: Series(limit, buckets) for name, limit in limits.items()}
        self.worst_rows: Array = np.empty(0, int)

    def add(self, rows: Array, measures: Mapping[str, Floats]) -> None:
        """Add the measures of one or more rows, which are given by their numbers."""
        buckets, length = rows // self.bucket_rows, len(self.rows_in_bucket)
        self.rows_in_bucket += np.bincount(buckets, minlength=length)
        for name, series in self.series.items():
            values = measures[name]
            np.fmax.at(series.largest, buckets, values)
            series.sums += np.bincount(buckets, values, length)
            series.past += int((values > series.limit).sum())
            series.worst = np.append(series.worst, values)
        excess = np.max([each.excess(each.worst) for each in self.series.values()], axis=0)
        least = np.partition(excess, -min(_WORST_ROWS, len(excess)))[-_WORST_ROWS:].min()
        kept = np.flatnonzero(excess >= least)
        kept = kept[np.argsort(-excess[kept], kind="stable")[:_WORST_ROWS]]
        self.worst_rows = np.append(self.worst_rows, rows)[kept]
        for series in self.series.values():
            series.worst = series.worst[kept]


def control_chart(scores: Scores, confidence: float) -> ControlChart | None:
    """Chart the stored T² and SPE, or else T² alone, computed from the scores.

    Return None for normalised scores with no stored diagnostics, from which T² cannot be computed.
    """
    monitor, stored = monitor_of(scores.model, confidence), scores.labels.keys() >= set(MEASURES)
    if scores.have_unit_length and not stored:
        return None
    limits = {name: monitor.limits[name] for name in (MEASURES if stored else ["t2"])}
    chart = ControlChart(scores.stack.rows, limits)
    computed = (
        (block.rows, {"t2": monitor.squares(block.values) @ monitor.to_t2})
        for block in scores.blocks(slice(None))
    )
    for rows, measures in _stored_measures(scores) if stored else computed:
        if rows.size:
            chart.add(rows, measures)
    return chart


def _stored_measures(scores: Scores) -> Iterator[tuple[Array, dict[str, Floats]]]:
    """Yield, for each block, the numbers of the rows that have measures, and the measures."""
    columns = (scores.labels[name].in_blocks_of(LABELS_AT_ONCE) for name in MEASURES)
    for number, blocks in enumerate(zip(*columns, strict=True)):
        values = np.array([np.ma.filled(each, np.nan).astype(np.float64) for each in blocks])
        known = np.flatnonzero(~np.isnan(values).any(axis=0))
        rows = number * LABELS_AT_ONCE + known
        yield rows, dict(zip(MEASURES, values[:, known], strict=True))


@dataclass(frozen=True)
class PastRun:
    """One run of a nightly job: its measures of drift, by their plots' titles, and its alerts."""

    run: int
    time: str
    measures: Mapping[str, float | None]
    alerts: list[str]


def nights_in(runs: Iterable[Record]) -> list[PastRun]:
    """Return the latest runs that measured anything, oldest first.

    A run that was held takes the number that it would have been published under.
    """
    nights = (
        PastRun(
            run["run"] + 1 if run["status"] == "held" else run["run"],
            run["time"],
            {title: (run[part] or {}).get(key) for title, (part, key) in _MEASURES.items()},
            [alert["message"] for alert in run["alerts"]],
        )
        for run in runs
        if run.get("drift") or run.get("tonight")
    )
    return list(deque(nights, _MOST_NIGHTS))
