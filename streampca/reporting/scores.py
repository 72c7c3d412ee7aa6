"""This module boils any number of scores down to what a plot can show, in a few passes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.kernels.gram import passing_tile_rows
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.core.model.data import Model, score_names
from streampca.core.model.diagnostics import monitor_of
from streampca.core.model.monitor import MEASURES
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import tiles_here
from streampca.inputs.opening import find_inputs, list_arrays
from streampca.inputs.prepared import PreparedRows
from streampca.storage.places import Place
from streampca.verbs.in_memory import opened_scores

_FARTHEST = 10  # standard deviations. Beyond them, one row would squeeze the rest into a bin.
_FEWEST_BINS, _MOST_BINS = 30, 150
_MOST_BUCKETS, _WORST_ROWS, _MOST_LABELS = 800, 20, 4


@dataclass(frozen=True)
class Densities:
    """These are histograms of the scores, each along one or two components."""

    rows: int
    beyond: int  # rows that are counted in a bin at the edge
    edges: Mapping[int, Floats]  # for each component, counted from 0
    counts: Mapping[tuple[int, ...], Array]  # for each set of axes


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


class Scores:
    """These are a model's scores, open for reading a tile at a time, with their row labels."""

    def __init__(self, model: Model, rows: PreparedRows) -> None:
        self._model, self.stack = model, rows.stack
        self._labels = {each.name: each for each in rows.labels()}
        self.tiles = rows.stack.tiles(passing_tile_rows(rows.stack.columns))

    @classmethod
    @contextmanager
    def open(
        cls, model: Model, scores: Any, observer: Observer | None = None
    ) -> Iterator["Scores"]:
        """Open anything that `inverse` takes, with the labels and measures stored beside it."""
        first = find_inputs(scores)[0] if not isinstance(scores, Iterator) else None
        tables = list_arrays(first) if isinstance(first, Place) else []
        beside = {column.name: None for table in tables for column in table.columns}
        own = {*score_names(model.n_components), "scores"}
        carried = [name for name in beside | dict.fromkeys(MEASURES) if name not in own]
        with opened_scores(model, scores, carried, observer) as rows:
            yield cls(model, rows)

    def densities(self, axes: Sequence[tuple[int, ...]]) -> Densities:
        """Count the scores in bins along each set of components, in two passes."""
        components = sorted({component for each in axes for component in each})
        rows, lows, highs = self._extent(components)
        bins = int(np.clip(np.sqrt(rows), _FEWEST_BINS, _MOST_BINS))
        counts, beyond = {each: np.zeros((bins,) * len(each), np.int64) for each in axes}, 0
        for _, values in self._blocks(components):
            beyond += int(((values < lows) | (values > highs)).any(axis=1).sum())
            places = ((values - lows) * (bins / (highs - lows))).clip(0, bins - 1).astype(np.intp)
            for each, table in counts.items():
                own = tuple(places[:, components.index(component)] for component in each)
                np.add.at(table.reshape(-1), np.ravel_multi_index(own, table.shape), 1)
        edges = np.linspace(lows, highs, bins + 1).T
        return Densities(rows, beyond, dict(zip(components, edges, strict=True)), counts)

    def control_chart(self, confidence: float) -> ControlChart:
        """Chart the stored T² and SPE, or else T² alone, which the scores suffice to compute."""
        monitor = monitor_of(self._model, confidence)
        stored = self._labels.keys() >= set(MEASURES)
        limits = {name: monitor.limits[name] for name in (MEASURES if stored else ["t2"])}
        chart = ControlChart(self.stack.rows, limits)
        computed = (
            (at, {"t2": monitor.squares(each) @ monitor.to_t2})
            for at, each in self._blocks(slice(None))
        )
        for places, measures in self._stored_measures() if stored else computed:
            if places.size:
                chart.add(places, measures)
        return chart

    def labels_of(self, rows: Array) -> dict[str, list[str]]:
        """Return some labels of these rows as text, and their files if there are several."""
        named = [each for name, each in self._labels.items() if name not in MEASURES]
        texts = {each.name: _texts_at(each, rows) for each in named[:_MOST_LABELS]}
        if len({source.name for source in self.stack.sources}) > 1:
            pieces = [self.stack.between(row, row + 1).pieces[0] for row in rows]
            texts["File"] = [PurePath(piece.source.address or "").name for piece in pieces]
            texts["Row there"] = [str(piece.source.row_offset + piece.start) for piece in pieces]
        return texts

    def _blocks(self, components: list[int] | slice) -> Iterator[tuple[Array, Floats]]:
        """Yield, for each tile, the numbers of the rows with finite scores, and those scores."""
        for _, tile in tiles_here(self.stack, self.tiles):
            values = tile.values[:, components].astype(np.float64)
            known = np.flatnonzero(np.isfinite(values).all(axis=1))
            yield tile.first_row + known, values if len(known) == len(values) else values[known]

    def _stored_measures(self) -> Iterator[tuple[Array, dict[str, Floats]]]:
        """Yield, for each block, the numbers of the rows that have measures, and the measures."""
        columns = (self._labels[name].in_blocks_of(LABELS_AT_ONCE) for name in MEASURES)
        for number, blocks in enumerate(zip(*columns, strict=True)):
            values = np.array([np.ma.filled(each, np.nan).astype(np.float64) for each in blocks])
            known = np.flatnonzero(~np.isnan(values).any(axis=0))
            rows = number * LABELS_AT_ONCE + known
            yield rows, dict(zip(MEASURES, values[:, known], strict=True))

    def _extent(self, components: list[int]) -> tuple[int, Floats, Floats]:
        """Return how many rows have scores, and each component's lowest and highest bin edge."""
        rows, sums, squares = 0, np.zeros(len(components)), np.zeros(len(components))
        lows, highs = sums + np.inf, sums - np.inf
        for _, values in self._blocks(components):
            by_component = np.ascontiguousarray(values.T)
            rows, sums = rows + len(values), sums + by_component.sum(axis=1)
            squares += np.einsum("ij,ij->i", by_component, by_component)
            lows = np.minimum(lows, by_component.min(axis=1, initial=np.inf))
            highs = np.maximum(highs, by_component.max(axis=1, initial=-np.inf))
        means = sums / max(rows, 1)
        reach = _FARTHEST * np.sqrt(np.maximum(squares / max(rows, 1) - means**2, 0))
        lows, highs = np.maximum(lows, means - reach), np.minimum(highs, means + reach)
        spread = lows < highs
        half = np.maximum(np.abs(means), 1)
        return rows, np.where(spread, lows, means - half), np.where(spread, highs, means + half)


def _texts_at(labels: Labels, rows: Array) -> list[str]:
    texts, start = np.full(len(rows), "", object), 0
    for block in labels.blocks():
        if (here := (start <= rows) & (rows < start + len(block))).any():
            texts[here] = np.ma.filled(labels.as_text(block[rows[here] - start]), "")
        start += len(block)
    return list(texts)
