"""A pass that sums: one result for each segment of the rows, taken in order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from streampca.core.blocks import Tile, TileSize
from streampca.core.kernels.gram import panels
from streampca.core.reductions.reduction import Reduction
from streampca.engine.executors.executor import Handle, Workplace
from streampca.engine.passes.merge_tree import merge_at, most_waiting
from streampca.engine.passes.tiling import (
    TileReader,
    blas_thread_bytes,
    least_segment_rows,
    outgoing_bytes,
)
from streampca.engine.runner import Runner
from streampca.engine.schedule import Demand, Schedule
from streampca.errors import BadValueError
from streampca.inputs.stream import Stream
from streampca.sources.stack import Segment, Stack, Swap

_SHORTEST_FOR_WIDTH = 16_384
_LONGEST_FOR_WIDTH = 32_768  # so that an interruption loses minutes at most
_SHELF_COPY_BYTES = 16 << 20  # NumPy writes an array to a zip file in pieces of this size


class Collector(Protocol):
    """Takes the results. It counts those that it has from a checkpoint too."""

    @property
    def rows(self) -> int: ...

    @property
    def segments(self) -> int: ...

    def add(self, handle: Handle, rows: int, segments: int) -> None: ...

    def save(self) -> None: ...


@dataclass(frozen=True)
class Subtree:
    """Segments that make a whole subtree of the merge tree, and so can be one task."""

    segments: tuple[Segment, ...]

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    def with_sources(self, swap: Swap) -> "Subtree":
        return Subtree(tuple(segment.with_sources(swap) for segment in self.segments))


@dataclass(frozen=True)
class SummingTask:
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

        return lambda subtree: self._merged(subtree.segments, sum_of)

    def _merged(self, segments: tuple[Segment, ...], sum_of: Callable[[Segment], Any]) -> Any:
        half = len(segments) // 2
        if not half:
            return sum_of(segments[0])
        first, second = self._merged(segments[:half], sum_of), self._merged(segments[half:], sum_of)
        starts = segments[0].first_row, segments[half].first_row
        return merge_at(self.reduction.merge, starts, first, second)


def demand(rows: Stack | Stream, reduction: Reduction[Any]) -> Demand:
    tiles, result_bytes = reduction.tiles, reduction.result_bytes
    tasks = _count_segments(rows, reduction)
    if isinstance(rows, Stream):
        outgoing = copy_bytes = 8 * tiles.columns * rows.segment_rows(tiles.rows)
    else:
        outgoing, copy_bytes = outgoing_bytes(_segments(rows, reduction)), 0
    levels = math.inf if tasks is None else (tasks - 1).bit_length()
    waiting_bytes = int(min(most_waiting(result_bytes), levels, 64)) * result_bytes
    return Demand(
        sources=rows.sources,
        tile_rows=tiles.rows,
        tasks=tasks,
        panels=len(panels(reduction.gram_size or 1)),
        thread_bytes=blas_thread_bytes(reduction.gram_size),
        working_bytes=reduction.working_bytes + rows.preparing_bytes(tiles.rows),
        task_bytes=result_bytes + copy_bytes,
        coordinator_bytes=waiting_bytes + 2 * min(result_bytes, _SHELF_COPY_BYTES) + copy_bytes,
        shared_bytes=reduction.shared_bytes + rows.steps.nbytes,
        outgoing_bytes=outgoing,
        import_bytes=reduction.import_bytes,
    )


def run(
    rows: Stack | Stream,
    reduction: Reduction[Any],
    collector: Collector,
    schedule: Schedule,
    runner: Runner,
    label: str,
    unit: str = "rows",
) -> int:
    """Returns how many of the rows this run had to read."""
    resumed, done = collector.rows, collector.segments
    reader = TileReader(
        rows.steps, reduction.tiles.rows, schedule.block_rows, schedule.buffer_bytes
    )
    task = SummingTask(reduction, reader)
    left = islice(_segments(rows, reduction), done, None)
    subtrees = _subtrees(left, done, _count_segments(rows, reduction) or 0, schedule)

    def take(subtree: Subtree, handle: Handle) -> None:
        collector.add(handle, subtree.rows, len(subtree.segments))

    with runner.observer.progress(label, rows.rows, resumed, rows.row_bytes, unit) as progress:
        runner.run(task, subtrees, schedule, progress, take=take, save=collector.save)
    return collector.rows - resumed


def segment_rows(tiles: TileSize, gram_size: int = 0) -> int:
    """Segments grow with a Gram matrix, so that it is small beside the rows behind it."""
    for_width = min(max(8 * gram_size, _SHORTEST_FOR_WIDTH), _LONGEST_FOR_WIDTH) if gram_size else 0
    return max(least_segment_rows(tiles), for_width)


def _segments(rows: Stack | Stream, reduction: Reduction[Any]) -> Iterator[Segment]:
    tiles = reduction.tiles
    if isinstance(rows, Stream):
        return rows.segments(tiles.rows)
    least = max(segment_rows(tiles, reduction.gram_size), reduction.least_segment_rows)
    return rows.segments(tiles.rows, least)


def _count_segments(rows: Stack | Stream, reduction: Reduction[Any]) -> int | None:
    return None if isinstance(rows, Stream) else sum(1 for _ in _segments(rows, reduction))


def _subtrees(
    segments: Iterator[Segment], position: int, total: int, schedule: Schedule
) -> Iterator[Subtree]:
    """Group segments by powers of two, each group starting at a multiple of its size."""
    while group := tuple(
        islice(segments, math.gcd(position, schedule.segments_a_task(total - position)))
    ):
        position += len(group)
        yield Subtree(group)
