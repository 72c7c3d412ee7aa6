"""Reductions that search for exact nearest neighbours, among rows and among their scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from streampca.core.arrays import Array, Floats, Tile, as_dense
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import PanelMap, tiles
from streampca.core.model.affine import AffineMap, map_working_bytes
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.errors import BadValueError
from streampca.sizes import SIZES

NEIGHBOURS = 10
METRICS = ("cosine", "inner_product", "distance")

_VALUES_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 17, 256  # so that their products stay in the cache
_TIED = 1e-12


@dataclass(frozen=True, eq=False)
class Points:
    """Some rows with their numbers, both prepared and centred, and as scores."""

    rows: Array
    centred: Floats
    scores: Floats

    def at(self, chosen: Any) -> "Points":
        return Points(self.rows[chosen], self.centred[chosen], self.scores[chosen])


@dataclass(frozen=True, eq=False)
class _PointsReduction(Reduction[Any]):
    """Base of the reductions that see each row both as it is and as scores."""

    project: AffineMap

    @property
    def _step(self) -> int:
        return min(max(_VALUES_AT_ONCE // self.tiles.columns, 1), _MOST_ROWS_AT_ONCE)

    def _points_in(self, given: Iterable[Tile]) -> Iterator[Points]:
        """Yield the rows that have scores, a few at a time. Each lasts only until the next."""
        scratch = np.empty(self._step * (self.tiles.columns + len(self.project.bias)))
        for tile in given:
            count = tile.values.shape[0]
            rows = tile.first_row + (np.arange(count) if tile.kept is None else tile.kept)
            for cut in tiles(0, count, self._step):
                values = tile.values[cut]
                try:
                    mapped = self.project.map(as_dense(values), scratch)
                except BadValueError as error:
                    raise error.moved(cut.start) from None
                points = Points(rows[cut], mapped.shifted.dense, mapped.result)
                yield points if mapped.dropped is None else points.at(~mapped.dropped)

    @property
    def _point_bytes(self) -> int:
        return 8 * (self.tiles.columns + len(self.project.bias) + 1)

    @property
    def _mapping_bytes(self) -> int:
        few = type(self.tiles)(self._step, self.tiles.columns)
        mapping = map_working_bytes(few, len(self.project.bias), self.project.missing)
        return mapping + 3 * self._step * self._point_bytes


@dataclass(frozen=True, eq=False)
class QueryReduction(_PointsReduction):
    """Reduction that gathers the rows whose numbers are `wanted`."""

    wanted: Array

    result_type = Points

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Points]:
        def gather(given: Iterable[Tile]) -> Points:
            widths = self.tiles.columns, len(self.project.bias)
            none = Points(np.empty(0, np.int64), *(np.empty((0, width)) for width in widths))
            found = (each.at(np.isin(each.rows, self.wanted)) for each in self._points_in(given))
            return _joined([none, *found])

        return gather

    @staticmethod
    def merge(first: Points, second: Points) -> Points:
        return _joined([first, second])

    @property
    def footprint(self) -> Footprint:
        result = len(self.wanted) * self._point_bytes
        working = {"tiles": self._mapping_bytes, "queries": result}
        return Footprint(result, working, shared=self.project.matrix.nbytes)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Each query's nearest rows so far, nearest first, and the earlier of equals.

    The arrays are (spaces, metrics, queries, neighbours). The first space is that of the rows
    themselves, and the others are the rungs of the ladder.
    """

    closeness: Floats  # in their own space
    truth: Floats  # and in the first
    searched: int

    def recall(self) -> Floats:
        """Return, by rung and metric, the share that are as close as the last true neighbour.

        So a row that ties with that one is as good, however rounding has ordered them.
        """
        sizes = np.abs(self.truth[0]).max(axis=-1, keepdims=True)
        rounding = _TIED * (sizes + np.median(sizes, axis=1, keepdims=True))
        return (self.truth[1:] >= self.truth[0, ..., -1:] - rounding).mean(axis=(2, 3))  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class SearchReduction(_PointsReduction):
    """Reduction that compares every row with every query but itself."""

    ladder: tuple[int, ...]  # rising counts of leading scores
    count: int  # of the queries, at most
    queries: Points | None = None  # which a plan can do without

    result_type = Neighbours

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Neighbours]:
        queries = self.queries
        assert queries is not None
        compare = _Comparer(queries, self.project, self.ladder)
        count = len(queries.rows)
        shape = len(self.ladder) + 1, len(METRICS), count, NEIGHBOURS

        def search(given: Iterable[Tile]) -> Neighbours:
            best, searched = np.full((2, *shape), -np.inf), 0
            closeness, truth = best.reshape(2, -1, NEIGHBOURS)
            for points in self._points_in(given):
                own = np.flatnonzero(np.isin(points.rows, queries.rows))
                selves = own, queries.rows.searchsorted(points.rows[own])
                true = compare.as_rows(points)
                least = closeness[:, -1].reshape(-1, count).copy()
                waiting: list[_Candidates] = []
                for at, values in enumerate(chain(true, compare.as_scores(points))):
                    metric = at % len(METRICS)
                    new = _candidates(values, true[metric], least[at], selves, at * count)
                    # They are admitted together, but the plan has room for one for each query.
                    if waiting and sum(len(each.lists) for each in (*waiting, new)) > count:
                        _admit(closeness, truth, waiting)
                        waiting = []
                    waiting.append(new)
                _admit(closeness, truth, waiting)
                searched += len(points.rows)
            return Neighbours(best[0], best[1], searched)

        return search

    @staticmethod
    def merge(first: Neighbours, second: Neighbours) -> Neighbours:
        closeness = np.concatenate([first.closeness, second.closeness], -1)
        order = np.argsort(-closeness, kind="stable")[..., :NEIGHBOURS]
        truth = np.concatenate([first.truth, second.truth], -1)
        best = (np.take_along_axis(each, order, -1) for each in (closeness, truth))
        return Neighbours(next(best), next(best), first.searched + second.searched)

    @property
    def footprint(self) -> Footprint:
        """Memory, with four more results for a merge, and every row a candidate."""
        result = 16 * (len(self.ladder) + 1) * len(METRICS) * self.count * NEIGHBOURS
        queries = self.count * self._point_bytes
        working = {
            "tiles": self._mapping_bytes,
            "queries": 2 * queries,
            "comparisons": 4 * result + 120 * self.count * (self._step + NEIGHBOURS),
        }
        return Footprint(result, working, shared=self.project.matrix.nbytes + queries)

    @property
    def least_segment_rows(self) -> int:
        return SIZES.shortest_search_segment


class _Comparer:
    """Similarities of rows to the queries, in the order of the axes of `Neighbours`.

    It leaves out whatever is the same for all of a query's neighbours, such as its own length.
    """

    def __init__(self, queries: Points, project: AffineMap, ladder: tuple[int, ...]) -> None:
        self._kernel, self._project = new_kernel(), project
        self._rungs = [slice(*each) for each in zip((0, *ladder), ladder, strict=False)]
        self._scores = np.ascontiguousarray(queries.scores.T)
        self._centred = np.ascontiguousarray(queries.centred.T)
        self._mean_products = self._kernel.times(queries.centred + project.shift, project.shift)

    def as_scores(self, points: Points) -> Iterator[Floats]:
        kernel = self._kernel
        products, squares = np.zeros((len(points.rows), len(self._mean_products))), 0.0
        for rung in self._rungs:
            scores = np.ascontiguousarray(points.scores[:, rung])
            products += kernel.times(scores, self._scores[rung])
            squares = squares + kernel.squared_lengths(scores)[:, None]  # type: ignore[assignment]
            # On one axis, half of the rows tie. Rounding must not choose among them.
            cosines = np.sign(products) if rung.stop == 1 else products * _inverse_roots(squares)
            yield cosines
            if self._project.unit_length:  # on the sphere, all three put the rows in one order
                yield from (cosines, cosines)
            else:
                yield from (products, products - squares / 2)

    def as_rows(self, points: Points) -> list[Floats]:
        """Compare the rows themselves. Distances are about the mean, where nothing cancels."""
        kernel, mean = self._kernel, self._project.shift
        centred = kernel.times(points.centred, self._centred)
        products = centred + kernel.times(points.centred, mean)[:, None]
        squares = kernel.squared_lengths(points.centred + mean)[:, None]
        cosines = (products + self._mean_products) * _inverse_roots(squares)
        return [cosines, products, centred - kernel.squared_lengths(points.centred)[:, None] / 2]


def _inverse_roots(squares: Any) -> Floats:
    return 1 / np.sqrt(np.where(squares > 0, squares, np.inf))


class _Candidates(NamedTuple):
    """Rows that are closer than a query's last neighbour, in the order of their numbers."""

    lists: Array  # the flat index of each one's space, metric and query
    closeness: Floats
    truth: Floats


def _candidates(
    values: Floats, true: Floats, least: Floats, selves: tuple[Array, Array], first_list: int
) -> _Candidates:
    """Find the rows that beat `least`, the closeness of each query's last neighbour.

    `values` and `true` are (rows, queries), and `selves` are their places where a row is the query.
    """
    is_closer = values > least
    if len(values) > NEIGHBOURS and np.count_nonzero(is_closer) > 2 * NEIGHBOURS * len(least):
        # So many must first beat each other. One more stays, in case it is the query itself.
        is_closer &= values >= np.partition(values, -NEIGHBOURS - 1, axis=0)[-NEIGHBOURS - 1]
    is_closer[selves] = False
    places = np.flatnonzero(is_closer)
    return _Candidates(first_list + places % len(least), values.take(places), true.take(places))


def _admit(closeness: Floats, truth: Floats, found: Sequence[_Candidates]) -> None:
    """Put candidates among the neighbours, in place. Those are (lists, neighbours)."""
    lists, values, true = map(np.concatenate, zip(*found, strict=True))
    if not lists.size:
        return
    order = lists.argsort(kind="stable")
    changed, starts, counts = np.unique(lists[order], return_index=True, return_counts=True)
    at = np.arange(len(starts)).repeat(counts), np.arange(len(lists)) - starts.repeat(counts)
    shape = len(starts), counts.max()
    more = Neighbours(np.full(shape, -np.inf), np.zeros(shape), 0)
    more.closeness[at], more.truth[at] = values[order], true[order]
    best = SearchReduction.merge(Neighbours(closeness[changed], truth[changed], 0), more)
    closeness[changed], truth[changed] = best.closeness, best.truth


def _joined(parts: list[Points]) -> Points:
    return Points(
        *map(np.concatenate, zip(*((p.rows, p.centred, p.scores) for p in parts), strict=True))
    )
