"""Pass 1: the moments of each segment, merged in a fixed tree."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from streampca.core import moments as core_moments
from streampca.core.accumulator import Accumulator
from streampca.core.arrays import zeros
from streampca.core.gram import panels, tile_rows
from streampca.core.moments import Moments
from streampca.engine.executor import Handle, Workplace
from streampca.engine.merge_tree import MergeTree, merge_at, most_waiting
from streampca.engine.passes import Runner
from streampca.engine.schedule import Demand, Schedule
from streampca.engine.tiling import (
    blas_thread_bytes,
    least_segment_rows,
    outgoing_bytes,
    read_tiles,
)
from streampca.errors import BadValueError
from streampca.options import Precision
from streampca.sources.stack import Segment, Stack, Swap
from streampca.sources.stream import Stream

_LONGEST_FOR_WIDTH = 32_768  # so that an interruption loses minutes at most
_SHELF_COPY_BYTES = 16 << 20  # NumPy writes an array to a zip file in pieces of this size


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
class MomentsTask:
    columns: int
    precision: Precision
    block_rows: int
    buffer_bytes: int

    def worker(self, workplace: Workplace) -> Callable[[Subtree], Moments]:
        accumulator = Accumulator(self.columns, self.precision, workplace.panel_map)
        buffer = zeros((self.buffer_bytes,), np.uint8)
        most_rows = tile_rows(self.columns, self.precision)

        def moments_of(segment: Segment) -> Moments:
            accumulator.start()
            try:
                for tile in read_tiles(segment, most_rows, self.block_rows, buffer):
                    accumulator.add(tile)
                    workplace.advance(len(tile))
            except BadValueError as error:
                raise error.moved(segment.first_row) from None
            return core_moments.finish(accumulator)

        return lambda subtree: _merged(subtree.segments, moments_of)


def _merged(segments: tuple[Segment, ...], moments_of: Callable[[Segment], Moments]) -> Moments:
    half = len(segments) // 2
    if not half:
        return moments_of(segments[0])
    first, second = _merged(segments[:half], moments_of), _merged(segments[half:], moments_of)
    return merge_at(segments[0].first_row, first, second)


def demand(rows: Stack | Stream, precision: Precision) -> Demand:
    columns, most_rows = rows.columns, tile_rows(rows.columns, precision)
    moments_bytes = 8 * columns * (columns + 8)
    tasks = _count_segments(rows, precision)
    if isinstance(rows, Stream):
        outgoing = copy_bytes = 8 * columns * rows.segment_rows(most_rows)
    else:
        outgoing, copy_bytes = outgoing_bytes(_segments(rows, precision)), 0
    levels = math.inf if tasks is None else (tasks - 1).bit_length()
    waiting_bytes = int(min(most_waiting(columns), levels, 64)) * moments_bytes
    return Demand(
        sources=rows.sources,
        tile_rows=most_rows,
        tasks=tasks,
        panels=len(panels(columns)),
        thread_bytes=blas_thread_bytes(columns),
        working_bytes=Accumulator.working_bytes(columns, precision),
        task_bytes=moments_bytes + copy_bytes,
        coordinator_bytes=waiting_bytes + 2 * min(moments_bytes, _SHELF_COPY_BYTES) + copy_bytes,
        outgoing_bytes=outgoing,
    )


def run(
    rows: Stack | Stream, precision: Precision, schedule: Schedule, runner: Runner, label: str
) -> tuple[Moments, int]:
    """The moments of `rows`, and how many of them this run had to read."""
    tree = MergeTree(runner.executor, runner.checkpoint, rows.columns)
    resumed = tree.rows
    task = MomentsTask(rows.columns, precision, schedule.block_rows, schedule.buffer_bytes)
    left = islice(_segments(rows, precision), tree.segments, None)

    def take(subtree: Subtree, handle: Handle) -> None:
        tree.add(handle, subtree.rows, len(subtree.segments))

    try:
        with runner.observer.progress(label, rows.rows, resumed, rows.row_bytes) as progress:
            subtrees = _subtrees(
                left, tree.segments, _count_segments(rows, precision) or 0, schedule
            )
            runner.run(task, subtrees, schedule, progress, take=take, save=tree.save)
        if len(panels(rows.columns)) > 1:
            tree.save()  # a solve this wide takes a while
        moments = tree.finish() if tree.rows else Moments.of(np.empty((0, rows.columns)))
    except BadValueError as error:
        raise rows.locate(error) from None
    return moments, moments.count - resumed


def _segments(rows: Stack | Stream, precision: Precision) -> Iterator[Segment]:
    most_rows = tile_rows(rows.columns, precision)
    if isinstance(rows, Stream):
        return rows.segments(most_rows)
    # Segments grow with the width, so that a Gram matrix is small beside the rows behind it.
    for_width = min(max(8 * rows.columns, 8192), _LONGEST_FOR_WIDTH)
    return rows.segments(most_rows, max(least_segment_rows(rows.columns, most_rows), for_width))


def _count_segments(rows: Stack | Stream, precision: Precision) -> int | None:
    return None if isinstance(rows, Stream) else sum(1 for _ in _segments(rows, precision))


def _subtrees(
    segments: Iterator[Segment], position: int, total: int, schedule: Schedule
) -> Iterator[Subtree]:
    """Group segments by powers of two, each group starting at a multiple of its size."""
    while group := tuple(
        islice(segments, math.gcd(position, schedule.segments_a_task(total - position)))
    ):
        position += len(group)
        yield Subtree(group)
