"""The summing pass, which makes one result for each segment of the rows and merges them in order.

Results merge in a binary tree whose shape depends only on their number. Two neighbours merge as
soon as they span equally many segments, like the digits of a binary counter. So at most
log₂(segments) wait, and they are all that a checkpoint has to save.
"""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise, takewhile
from typing import Any, Generic, Protocol

from streampca.core.arrays import Tile, TileSize
from streampca.core.kernels.device import current_device, device_bytes
from streampca.core.kernels.kernel import panels
from streampca.core.reductions.reduction import Reduction, Result
from streampca.engine.checkpoint import Checkpoint, Span
from streampca.engine.passes.tiling import (
    TileReader,
    blas_thread_bytes,
    least_segment_rows,
    opening_ahead_bytes,
    outgoing_bytes,
)
from streampca.engine.plan import (
    STAGING,
    Demand,
    Executor,
    Handle,
    Memory,
    Pass,
    Schedule,
    Workplace,
)
from streampca.errors import BadValueError
from streampca.io.sources.stack import Segment, Stack, Swap, Uncounted
from streampca.sizes import SIZES
from streampca.stored import pack, unpack

_LONG_SEGMENT_VALUES, _FEWEST_LONG_SEGMENTS = 1 << 24, 32
_SPILL_COPY_BYTES = 16 << 20  # NumPy writes an array to a zip file in pieces of this size


class Collector(Protocol):
    """A receiver of a pass's results. Its counts include what it found in a checkpoint."""

    @property
    def rows(self) -> int: ...

    @property
    def segments(self) -> int: ...

    def add(self, handle: Handle, rows: int, segments: int) -> None: ...

    def save(self) -> None: ...


def most_waiting(result_bytes: int) -> int:
    """Return how many results of this size may wait in memory."""
    room = SIZES.waiting_device_result_bytes if current_device() else SIZES.waiting_result_bytes
    return max(room // result_bytes, 1)


def merge_at(
    merge: Callable[[Result, Result], Result],
    starts: tuple[int, int],
    first: Result,
    second: Result,
) -> Result:
    """Merge the results of neighbouring rows, using up `second`.

    `starts` are their first rows. An error from `merge` gives row 0 to blame the first result, or
    another to blame the second, and is moved to that one's first row.
    """
    try:
        return merge(first, second)
    except BadValueError as error:
        start = starts[1] if error.row else starts[0]
        raise error.moved(start - error.row) from None


@dataclass
class _WaitingResult:
    """A merged result that waits for its neighbour, behind a handle or on disk or both."""

    span: Span
    handle: Handle | None
    spilled: bool = False


class MergeTree(Generic[Result]):
    """A summing pass's merged results so far, starting from those in the checkpoint."""

    def __init__(
        self,
        reduction: Reduction[Result],
        pass_key: str,
        executor: Executor,
        checkpoint: Checkpoint,
    ) -> None:
        self._reduction, self._pass_key = reduction, pass_key
        self._executor, self._checkpoint = executor, checkpoint
        spans = (span for span in self._checkpoint.state.spans if span.pass_key == pass_key)
        self._nodes = [_WaitingResult(span, None, spilled=True) for span in spans]
        self._most_waiting = most_waiting(reduction.footprint.result)
        self._saved_rows = self.rows
        self._is_consistent = True  # not while a merge is under way, nor after one has failed

    @property
    def rows(self) -> int:
        return sum(node.span.rows for node in self._nodes)

    @property
    def segments(self) -> int:
        return sum(node.span.segments for node in self._nodes)

    def add(self, handle: Handle, rows: int, segments: int = 1) -> None:
        """Take the result of the next `rows` rows, and merge all that can be merged now."""
        nodes = self._nodes
        nodes.append(_WaitingResult(Span(self._pass_key, self.rows, rows, segments), handle))
        while len(nodes) > 1 and nodes[-2].span.segments == nodes[-1].span.segments:
            self._merge_last_two()
        if not self._executor.distributed:
            for node in nodes[: -self._most_waiting]:
                self._spill(node)
                node.handle = None

    def save(self) -> None:
        """Spill the waiting results to disk, and name them in the checkpoint.

        On a cluster the latest merges may be queued behind long tasks, and are left for next time.
        """
        if not self._is_consistent:
            return
        executor, checkpoint = self._executor, self._checkpoint
        ready = list(takewhile(lambda node: executor.is_ready(node.handle), self._nodes))
        # On a cluster this also ends each result's history: the scheduler can forget the tasks
        # behind it, and a lost worker costs only what was done since.
        for node in ready if checkpoint.resumable or executor.distributed else ():
            self._spill(node)
            if executor.distributed:
                node.handle = None
        if (rows := sum(node.span.rows for node in ready)) >= self._saved_rows:
            self._saved_rows = rows
            checkpoint.save(spans=tuple(node.span for node in ready))
        else:
            checkpoint.save()
        self._clear_spilled()

    def finish(self) -> Result:
        """Merge all the waiting results, and return the total. The tree is then used up."""
        while len(self._nodes) > 1:
            self._merge_last_two()
        self._is_consistent = False
        result: Result = self._executor.fetch(self._take(self._nodes.pop()))
        return result

    def _merge_last_two(self) -> None:
        self._is_consistent = False
        second, first = self._nodes.pop(), self._nodes.pop()
        span = first.span._replace(
            rows=first.span.rows + second.span.rows,
            segments=first.span.segments + second.span.segments,
        )
        merge = partial(merge_at, self._reduction.merge, (span.first_row, second.span.first_row))
        merged = self._executor.combine(merge, self._take(first), self._take(second))
        self._nodes.append(_WaitingResult(span, merged))
        self._is_consistent = True
        if first.spilled:
            self._clear_spilled()

    def _take(self, node: _WaitingResult) -> Handle:
        if node.handle is not None:
            return node.handle
        with self._checkpoint.spilled.open(node.span.key) as arrays:
            return unpack(self._reduction.result_type, arrays)

    def _spill(self, node: _WaitingResult) -> None:
        if not node.spilled:
            arrays = pack(self._executor.fetch(node.handle))
            self._checkpoint.spilled.put(node.span.key, arrays, durably=False)
            node.spilled = True

    def _clear_spilled(self) -> None:
        self._checkpoint.clear_spilled([node.span.key for node in self._nodes])


@dataclass(frozen=True)
class Subtree:
    """Segments that make a whole subtree of the merge tree, and so can be one task."""

    whole: Segment  # all of their rows, which is far less to send than each of them
    cuts: Sequence[int] = ()  # among those rows

    @property
    def rows(self) -> int:
        return self.whole.rows

    def segments(self) -> list[Segment]:
        if not self.cuts:
            return [self.whole]
        rows, first = Stack(self.whole.pieces), self.whole.first_row
        spans = pairwise([0, *self.cuts, rows.rows])
        return [Segment(first + start, rows.between(start, stop).pieces) for start, stop in spans]

    def with_sources(self, swap: Swap) -> "Subtree":
        return Subtree(self.whole.with_sources(swap), self.cuts)


@dataclass(frozen=True)
class SummingTask:
    """Task that reduces each segment of a `Subtree`, and merges them as the tree would."""

    reduction: Reduction[Any]
    reader: TileReader

    def worker(self, workplace: Workplace) -> Callable[[Subtree], Any]:
        reducer, read = self.reduction.reducer(workplace.panel_map), self.reader.start()

        def sum_of(segment: Segment) -> Any:
            current: Tile | None = None  # while the reducer has it

            def tiles() -> Iterator[Tile]:
                nonlocal current
                for rows, current in read(segment):
                    if current.values.shape[0]:
                        yield current
                    current = None
                    workplace.advance(rows)

            try:
                return reducer(tiles())
            except BadValueError as error:
                raise current.placed(error) if current else error from None

        return lambda subtree: self._merged(subtree.segments(), sum_of)

    def _merged(self, segments: list[Segment], sum_of: Callable[[Segment], Any]) -> Any:
        half = len(segments) // 2
        if not half:
            return sum_of(segments[0])
        first, second = self._merged(segments[:half], sum_of), self._merged(segments[half:], sum_of)
        starts = segments[0].first_row, segments[half].first_row
        return merge_at(self.reduction.merge, starts, first, second)


@dataclass(frozen=True, kw_only=True)
class SumPass(Pass, Generic[Result]):
    """Pass that sums a reduction over each segment of `rows`, and merges the results in order."""

    rows: Stack | Uncounted
    reduction: Reduction[Result]
    remembered: bool = False  # whether the checkpoint keeps its result for a later run
    number: int | None = None  # of a pass that is run several times
    choice: str | None = None  # a digest of its columns, if they are not yet known to be the job's
    groupable: bool = True  # whether a task of several segments has no larger a result
    unit: str = "rows"  # for its progress

    @property
    def key(self) -> str:
        """Name by which the checkpoint knows the pass."""
        return f"{self.name}{self.number or ''}"

    def demand(self, distributed: bool) -> Demand:
        """Return what the pass needs.

        A stream's segments are copied as float64. At most one result waits at each level of the
        merge tree, and a stream of unknown length is allowed 64 levels.
        """
        rows, reduction, footprint = self.rows, self.reduction, self.reduction.footprint
        tiles, result_bytes = reduction.tiles, footprint.result
        if isinstance(rows, Uncounted):
            tasks, copy_bytes = rows.segment_count, rows.copied_bytes(tiles.rows)
            outgoing = copy_bytes
        else:
            tasks, copy_bytes = len(self._edges) - 1, 0
            outgoing = outgoing_bytes(rows, self._segments())
        levels = math.inf if tasks is None else (tasks - 1).bit_length()
        waiting = int(min(most_waiting(result_bytes), levels, 64))
        arrays, has_gram = result_bytes + footprint.shared, bool(reduction.gram_size)
        results = 0 if has_gram else min(result_bytes // (8 * tiles.columns), tiles.columns)
        on_device = device_bytes(tiles, results, arrays, has_gram)
        working = {
            **footprint.working,
            STAGING: on_device.staging,
            "steps": rows.preparing_bytes(tiles.rows),
            "requests": opening_ahead_bytes(rows.sources),
        }
        coordinator = {
            "results waiting to merge": waiting * result_bytes,
            "checkpoints": 2 * min(result_bytes, _SPILL_COPY_BYTES),
            "copied rows": copy_bytes,
        }
        return Demand(
            sources=rows.sources,
            tile_rows=tiles.rows,
            tasks=tasks,
            panels=1 if on_device.held else len(panels(reduction.gram_size or 1)),
            device_bytes=on_device.held,
            thread_bytes=blas_thread_bytes(reduction.gram_size),
            working=Memory(working),
            task_bytes=result_bytes + copy_bytes,
            coordinator=Memory(coordinator),
            shared_bytes=footprint.shared + rows.steps.nbytes,
            outgoing_bytes=outgoing,
            groupable=self.groupable,
        )

    def task(self, schedule: Schedule) -> SummingTask:
        steps, tile_rows = self.rows.steps, self.reduction.tiles.rows
        reader = TileReader(steps, tile_rows, schedule.block_rows, schedule.buffer_bytes)
        return SummingTask(self.reduction, reader)

    def subtrees(self, done: int, schedule: Schedule) -> Iterator[Subtree]:
        """Group the segments after the first `done` by powers of two, aligned as in the tree."""
        if isinstance(self.rows, Uncounted):
            yield from map(Subtree, self._segments())
            return
        edges = self._edges
        while left := len(edges) - 1 - done:
            start = edges[done]
            count = math.gcd(done, schedule.pace.segments_a_task(left, edges[done + 1] - start))
            *cuts, stop = edges[done + 1 : done + 1 + count]
            whole = Segment(start, self.rows.between(start, stop).pieces)
            yield Subtree(whole, [cut - start for cut in cuts])
            done += count

    @cached_property
    def _edges(self) -> Sequence[int]:
        return array("q", accumulate((each.rows for each in self._segments()), initial=0))

    def _segments(self) -> Iterator[Segment]:
        reduction, tiles = self.reduction, self.reduction.tiles
        if isinstance(self.rows, Uncounted):
            return self.rows.segments(tiles.rows)
        least = max(segment_rows(tiles, reduction.gram_size), reduction.least_segment_rows)
        return self.rows.segments(tiles.rows, max(least, _long_segment_rows(self.rows, tiles)))


def segment_rows(tiles: TileSize, gram_size: int = 0) -> int:
    """Return the least rows in a segment, for a Gram matrix of side `gram_size` if there is one.

    Segments grow with the matrix, so that it is small beside the rows behind it.
    """
    for_width = (
        min(max(8 * gram_size, SIZES.shortest_wide_segment), SIZES.longest_wide_segment)
        if gram_size
        else 0
    )
    for_width *= SIZES.device_factor if current_device() else 1
    return max(least_segment_rows(tiles), for_width)


def _long_segment_rows(rows: Stack, tiles: TileSize) -> int:
    """Return a length that suits long tiles, as far as that leaves enough segments to share out."""
    if tiles.parts == 1:
        return 0
    return min(_LONG_SEGMENT_VALUES // tiles.columns, rows.rows // _FEWEST_LONG_SEGMENTS)
