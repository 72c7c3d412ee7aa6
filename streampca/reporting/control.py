"""A control chart follows T² and SPE along any number of rows, and keeps the worst of them."""

from collections.abc import Iterator, Mapping

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.labels.labels import LABELS_AT_ONCE
from streampca.core.model.affine import MEASURES
from streampca.core.model.diagnostics import monitor_of
from streampca.reporting.scores import Scores

MEASURE_TITLES: Mapping[str, str] = {"t2": "T²", "spe": "SPE"}

_MOST_BUCKETS, _WORST_ROWS = 800, 20


class Series:
    """A series follows one measure along the rows, in buckets of consecutive ones.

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
    """A chart holds a series for each measure, and the rows that are farthest past a limit."""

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
    """Chart the stored T² and SPE, or else T² alone, which scores give unless normalised."""
    monitor, stored = monitor_of(scores.model, confidence), scores.labels.keys() >= set(MEASURES)
    if scores.have_unit_length and not stored:
        return None
    limits = {name: monitor.limits[name] for name in (MEASURES if stored else ["t2"])}
    chart = ControlChart(scores.stack.rows, limits)
    computed = (
        (block.rows, {"t2": monitor.squares(block.values) @ monitor.to_t2})
        for block in scores.blocks(slice(None))
    )
    for places, measures in _stored_measures(scores) if stored else computed:
        if places.size:
            chart.add(places, measures)
    return chart


def _stored_measures(scores: Scores) -> Iterator[tuple[Array, dict[str, Floats]]]:
    """Yield, for each block, the numbers of the rows that have measures, and the measures."""
    columns = (scores.labels[name].in_blocks_of(LABELS_AT_ONCE) for name in MEASURES)
    for number, blocks in enumerate(zip(*columns, strict=True)):
        values = np.array([np.ma.filled(each, np.nan).astype(np.float64) for each in blocks])
        known = np.flatnonzero(~np.isnan(values).any(axis=0))
        rows = number * LABELS_AT_ONCE + known
        yield rows, dict(zip(MEASURES, values[:, known], strict=True))
