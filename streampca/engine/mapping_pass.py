"""Pass 2: each segment through an affine map, into the outputs."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from streampca.core.affine import AffineMap, map_tile_rows, map_working_bytes
from streampca.core.arrays import zeros
from streampca.engine.executor import Handle, Workplace
from streampca.engine.job import Job
from streampca.engine.passes import Runner
from streampca.engine.schedule import Demand, Schedule
from streampca.engine.tiling import (
    blas_thread_bytes,
    least_segment_rows,
    outgoing_bytes,
    read_tiles,
)
from streampca.errors import BadValueError
from streampca.outputs.disk import writing
from streampca.outputs.filling import ChunkFiller, Handed, Written
from streampca.outputs.writers import Writer
from streampca.sources.stack import Segment, Stack, Swap

_CHUNK_BYTES = 1 << 21
_CHUNK_COPIES = 3  # being filled, padded, and on its way to the store
_CHUNKS_WANTED = 1024
_CHUNKS_AN_UNALIGNED_SEGMENT = 4


@dataclass(frozen=True)
class Delivery:
    """One output to fill."""

    index: int  # among all of the job's
    name: str
    rows: Stack
    written: Written  # by an earlier run
    open: Callable[[], Writer]  # called when its turn comes
    publish: Callable[[Written], None]


@dataclass(frozen=True)
class Part:
    """One task's share of an output. Rows before `first_wanted` are there already."""

    name: str
    writer: Writer
    segment: Segment
    first_wanted: int
    write: bool  # or hand every row back

    @property
    def rows(self) -> int:
        return self.segment.rows

    def with_sources(self, swap: Swap) -> "Part":
        return replace(self, segment=self.segment.with_sources(swap))


@dataclass(frozen=True)
class MappingTask:
    affine: AffineMap
    dtype: np.dtype[Any]
    block_rows: int
    buffer_bytes: int

    def worker(self, workplace: Workplace) -> Callable[[Part], list[Handed]]:
        affine = self.affine
        buffer = zeros((self.buffer_bytes,), np.uint8)
        scratch = affine.new_scratch()
        mapped = zeros((affine.tile_rows, len(affine.bias)), self.dtype)

        def fill(part: Part) -> list[Handed]:
            row = part.segment.first_row
            filler = ChunkFiller(part.writer, max(row, part.first_wanted), part.write)
            for tile in read_tiles(part.segment, affine.tile_rows, self.block_rows, buffer):
                try:
                    affine.apply_to_tile(tile, mapped[: len(tile)], scratch)
                except BadValueError as error:
                    raise error.moved(row) from None
                with writing(part.name):
                    filler.put(mapped[max(part.first_wanted - row, 0) : len(tile)])
                row += len(tile)
                workplace.advance(len(tile))
            return filler.take_handed(last=True)

        return fill


def chunk_rows(rows: Stack, columns_out: int, dtype: np.dtype[Any]) -> int:
    """Rows in an output's chunk: aligned with the input's where possible, and at most 2 MiB."""
    tile_rows = map_tile_rows(rows.columns, columns_out)
    wanted = max(least_segment_rows(rows.columns, tile_rows), rows.rows // _CHUNKS_WANTED)
    most = max(min(wanted, _CHUNK_BYTES // (columns_out * dtype.itemsize)), 1)
    band = rows.sources[0].band_rows(tile_rows)
    if band <= most:
        return max(min(most - most % band, rows.rows), 1)
    fewest = math.ceil(band / most)
    even = (band // parts for parts in range(fewest, 4 * fewest) if band % parts == 0)
    return max(min(next(even, most), rows.rows), 1)


def demand(job: Job, columns_out: int, distributed: bool) -> Demand:
    rows = job.rows
    assert isinstance(rows, Stack)
    tile_rows = map_tile_rows(rows.columns, columns_out)
    row_bytes = columns_out * job.dtype.itemsize
    chunk_bytes = min(max(_CHUNK_BYTES, row_bytes), max(rows.rows, 1) * row_bytes)

    def segments() -> Iterator[Segment]:
        return _segments(rows, tile_rows, chunk_rows(rows, columns_out, job.dtype))

    hand_back_all = distributed and not job.workers_write
    longest = max(segment.rows for segment in segments()) if hand_back_all else 0
    return Demand(
        sources=rows.sources,
        tile_rows=tile_rows,
        tasks=max(sum(1 for _ in segments()), len(job.stems)),
        thread_bytes=blas_thread_bytes(columns_out),
        working_bytes=map_working_bytes(rows.columns, columns_out)
        + tile_rows * row_bytes
        + _CHUNK_COPIES * chunk_bytes,
        task_bytes=max(longest * row_bytes, 2 * chunk_bytes),
        coordinator_bytes=_CHUNK_COPIES * chunk_bytes,
        shared_bytes=8 * rows.columns * columns_out,
        outgoing_bytes=outgoing_bytes(segments()),
        groupable=not hand_back_all,
    )


def run(
    job: Job,
    affine: AffineMap,
    deliveries: Sequence[Delivery],
    schedule: Schedule,
    runner: Runner,
    label: str,
) -> None:
    tile_rows = affine.tile_rows
    task = MappingTask(affine, job.dtype, schedule.block_rows, schedule.buffer_bytes)
    collector = _Collector(deliveries, runner)
    write = job.workers_write or not runner.executor.distributed

    def first_row(delivery: Delivery) -> int:
        """Resume from the start of a band, so that the tiles are cut as they were."""
        done = delivery.written.stop
        return done if done == delivery.rows.rows else delivery.rows.band_start(done, tile_rows)

    def parts() -> Iterator[Part]:
        rows_left = total - done
        for delivery in deliveries:
            writer, rows, row = delivery.open(), delivery.rows, first_row(delivery)
            # Machines cannot share a single file, so one task writes it all.
            whole = write and runner.executor.distributed and not writer.distributed
            step = max(rows.rows, 1) if whole else writer.layout.chunk_rows
            segments = _segments(rows.between(row, rows.rows), tile_rows, step)
            for first in segments:
                more = schedule.segments_a_task(rows_left // max(first.rows, 1)) - 1
                group = (first, *islice(segments, more))
                joined = Segment(row, tuple(piece for each in group for piece in each.pieces))
                row, rows_left = row + joined.rows, rows_left - joined.rows
                yield Part(delivery.name, writer, joined, delivery.written.stop, write)

    total = sum(delivery.rows.rows for delivery in deliveries)
    done = sum(map(first_row, deliveries))
    try:
        with runner.observer.progress(label, total, done, deliveries[0].rows.row_bytes) as progress:
            runner.run(task, parts(), schedule, progress, take=collector.take, save=collector.save)
    except BadValueError as error:
        raise collector.current.rows.locate(error) from None


class _Collector:
    """Takes the tasks' results in order: joins the rows handed back, and publishes outputs."""

    def __init__(self, deliveries: Sequence[Delivery], runner: Runner) -> None:
        self._waiting = deque(deliveries)
        self._runner = runner
        self._filler: ChunkFiller | None = None
        self._written = self.current.written

    @property
    def current(self) -> Delivery:
        return self._waiting[0]

    def take(self, part: Part, handle: Handle) -> None:
        filler = self._filler = self._filler or ChunkFiller(part.writer, self._written.stop)
        for handed in self._runner.executor.fetch(handle):
            if isinstance(handed, Written):
                filler.skip_to(handed.stop)
                self._count(handed)
                continue
            with writing(part.name):
                filler.put(handed)
            for joined in filler.take_handed():
                assert isinstance(joined, Written)
                self._count(joined)

        if self._written.stop == self.current.rows.rows:
            self.current.publish(self._written)
            self._waiting.popleft()
            self._filler = None
            self._written = self.current.written if self._waiting else Written(0, 0)

    def save(self) -> None:
        if self._waiting and (self._written.stop or self.current.index):
            self._runner.checkpoint.save(output=self.current.index, written=self._written)

    def _count(self, chunk: Written) -> None:
        self._written = Written(chunk.stop, self._written.checksum + chunk.checksum)


def _segments(rows: Stack, tile_rows: int, chunk_rows: int) -> Iterator[Segment]:
    """At least one segment, each of whole output chunks wherever the input's bands allow."""
    if not rows.rows:
        return iter([Segment(0, ())])
    chunks = math.ceil(least_segment_rows(rows.columns, tile_rows) / chunk_rows)
    band = rows.sources[0].band_rows(tile_rows)
    if len(rows.sources) > 1 or (band % chunk_rows and chunk_rows % band):
        chunks = max(chunks, _CHUNKS_AN_UNALIGNED_SEGMENT)  # most chunks still have one owner
    return rows.segments(tile_rows, chunks * chunk_rows)
