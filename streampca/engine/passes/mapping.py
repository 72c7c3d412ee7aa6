"""The last pass: each segment through an affine map, into the outputs."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from streampca.core.arrays import Array, zeros
from streampca.core.blocks import TileSize
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.labels.labels import LABEL_BYTES
from streampca.core.model.affine import (
    AffineMap,
    map_tile_rows,
    map_working_bytes,
    monitor_working_bytes,
)
from streampca.engine.executors.executor import Handle, Workplace
from streampca.engine.job import Job
from streampca.engine.passes.tiling import (
    TileReader,
    blas_thread_bytes,
    least_segment_rows,
    outgoing_bytes,
    tiles_here,
)
from streampca.engine.runner import Runner
from streampca.engine.schedule import Demand, Schedule
from streampca.errors import BadValueError, InputError, blaming
from streampca.outputs.filling import ChunkFiller, Handed, RowCounts, Written
from streampca.outputs.formats import writer_for
from streampca.outputs.writer import Writer
from streampca.sources.stack import Segment, Stack, Swap
from streampca.storage.disk import writing

_CHUNK_BYTES = 1 << 21
_CHUNK_COPIES = 3  # being filled, padded, and on its way to the store
_CHUNKS_WANTED = 1024
_MOST_PACKED_COLUMNS = 16_384  # BLAS takes wider operands a part at a time
_CHUNKS_AN_UNALIGNED_SEGMENT = 4


@dataclass(frozen=True)
class Delivery:
    """One output to fill."""

    index: int  # among all of the job's
    name: str
    rows: Stack
    written: Written  # by an earlier run
    open: Callable[[], Writer]  # called when its turn comes
    publish: Callable[[Writer, Written], None]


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


@dataclass
class Counts:
    """Of the outputs that a run has finished."""

    rows: RowCounts = field(default_factory=RowCounts)
    rows_dropped: int = 0
    values_imputed: int = 0


@dataclass(frozen=True)
class MappingTask:
    affine: AffineMap
    tiles: TileSize
    dtype: np.dtype[Any]
    reader: TileReader

    def worker(self, workplace: Workplace) -> Callable[[Part], tuple[list[Handed], int]]:
        affine, read = self.affine, self.reader.start()
        scratch = affine.new_scratch(self.tiles)
        mapped = zeros((self.tiles.rows,), affine.record(self.dtype))

        def fill(part: Part) -> tuple[list[Handed], int]:
            """Also returns how many gaps it filled."""
            row, imputed = part.segment.first_row, 0
            filler = ChunkFiller(part.writer, max(row, part.first_wanted), part.write)
            for rows, tile in read(part.segment):
                imputed += affine.apply_to_tile(tile, mapped[:rows], scratch)
                with writing(part.name):
                    filler.put(mapped[max(part.first_wanted - row, 0) : rows])
                row += rows
                workplace.advance(rows)
            return filler.take_handed(last=True), imputed

        return fill


def map_here(rows: Stack, affine: AffineMap) -> Array:
    """The float64 records of `rows`, by this thread and with no plan."""
    tiles = tiles_for(rows, len(affine.bias))
    results = np.empty(rows.rows, affine.record(np.dtype(np.float64)))
    scratch = affine.new_scratch(tiles)
    with single_thread():
        for count, tile in tiles_here(rows, tiles):
            affine.apply_to_tile(tile, results[tile.first_row : tile.first_row + count], scratch)
    return results


def tiles_for(rows: Stack, columns_out: int) -> TileSize:
    return rows.tiles(map_tile_rows(rows.columns, columns_out, rows.is_sparse))


def chunk_rows(rows: Stack, tiles: TileSize, row_bytes: int) -> int:
    """Rows in an output's chunk: aligned with the input's where possible, and at most 2 MiB."""
    wanted = max(least_segment_rows(tiles), rows.rows // _CHUNKS_WANTED)
    most = max(min(wanted, _CHUNK_BYTES // row_bytes), 1)
    band = rows.sources[0].band_rows(tiles.rows)
    if band <= most:
        return max(min(most - most % band, rows.rows), 1)
    fewest = math.ceil(band / most)
    even = (band // parts for parts in range(fewest, 4 * fewest) if band % parts == 0)
    return max(min(next(even, most), rows.rows), 1)


def demand(job: Job, columns_out: int, distributed: bool) -> Demand:
    assert job.target is not None
    rows, writer = job.stack, writer_for(job.target)
    tiles, row_bytes = tiles_for(rows, columns_out), job.row_bytes_out(columns_out)
    chunk_bytes = min(max(_CHUNK_BYTES, row_bytes), max(rows.rows, 1) * row_bytes)

    def segments() -> Iterator[Segment]:
        return _segments(rows, tiles, chunk_rows(rows, tiles, row_bytes))

    hand_back_all = distributed and not job.workers_write
    longest = max(segment.rows for segment in segments()) if hand_back_all else 0
    missing = "drop" if job.verb == "inverse" else job.options.missing
    labelled = writer.holds_labels and any(output.labels for output in job.outputs)
    longest_output = max(output.rows.rows for output in job.outputs)
    return Demand(
        sources=rows.sources,
        tile_rows=tiles.rows,
        tasks=max(sum(1 for _ in segments()), len(job.stems)),
        thread_bytes=blas_thread_bytes(min(columns_out, _MOST_PACKED_COLUMNS)),
        working_bytes=map_working_bytes(tiles, columns_out, missing)
        + monitor_working_bytes(tiles, columns_out) * job.options.diagnostics
        + rows.preparing_bytes(tiles.rows)
        + tiles.rows * (row_bytes + (row_bytes + 8 * columns_out) * bool(job.row_info))
        + _CHUNK_COPIES * chunk_bytes,
        task_bytes=max(longest * row_bytes, 2 * chunk_bytes),
        coordinator_bytes=_CHUNK_COPIES * chunk_bytes
        + LABEL_BYTES * labelled
        + writer.finishing_bytes(longest_output, columns_out),
        shared_bytes=8 * (rows.columns + 4) * (columns_out + 4)
        + job.mapping_table_bytes(columns_out),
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
) -> Counts:
    tiles = tiles_for(job.stack, len(affine.bias))
    reader = TileReader(job.stack.steps, tiles.rows, schedule.block_rows, schedule.buffer_bytes)
    task = MappingTask(affine, tiles, job.dtype, reader)
    collector = _Collector(deliveries, runner)
    write = job.workers_write or not runner.executor.distributed

    def first_row(delivery: Delivery) -> int:
        """Resume from the start of a band, so that the tiles are cut as they were."""
        done = delivery.written.stop
        return done if done == delivery.rows.rows else delivery.rows.band_start(done, tiles.rows)

    def parts() -> Iterator[Part]:
        rows_left = total - done
        for delivery in deliveries:
            writer, rows, row = delivery.open(), delivery.rows, first_row(delivery)
            # Machines cannot share a single file, so one task writes it all.
            whole = write and runner.executor.distributed and not writer.distributed
            step = max(rows.rows, 1) if whole else writer.layout.chunk_rows
            segments = _segments(rows.between(row, rows.rows), tiles, step)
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
    except InputError as error:
        rows = collector.current.rows
        with blaming(rows.sources[0].address if job.stems else None):
            raise rows.locate(error) if isinstance(error, BadValueError) else error from None
    return collector.counts


class _Collector:
    """Takes the tasks' results in order: joins the rows handed back, and publishes outputs."""

    def __init__(self, deliveries: Sequence[Delivery], runner: Runner) -> None:
        self._waiting = deque(deliveries)
        self._runner = runner
        self._filler: ChunkFiller | None = None
        self._written = self.current.written
        self.counts = Counts()

    @property
    def current(self) -> Delivery:
        return self._waiting[0]

    def take(self, part: Part, handle: Handle) -> None:
        filler = self._filler = self._filler or ChunkFiller(part.writer, self._written.stop)
        results, imputed = self._runner.executor.fetch(handle)
        self.counts.values_imputed += imputed
        for handed in results:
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
            self.current.publish(part.writer, self._written)
            self.counts.rows_dropped += self._written.counts.blank - self.current.rows.masked
            self.counts.rows = self.counts.rows.plus(self._written.counts)
            self._waiting.popleft()
            self._filler = None
            self._written = self.current.written if self._waiting else Written(0, 0)

    def save(self) -> None:
        if self._waiting and (self._written.stop or self.current.index):
            self._runner.checkpoint.save(output=self.current.index, written=self._written)

    def _count(self, chunk: Written) -> None:
        self._written = self._written.followed_by(chunk)


def _segments(rows: Stack, tiles: TileSize, chunk_rows: int) -> Iterator[Segment]:
    """At least one segment, each of whole output chunks wherever the input's bands allow."""
    if not rows.rows:
        return iter([Segment(0, ())])
    chunks = math.ceil(least_segment_rows(tiles) / chunk_rows)
    band = rows.sources[0].band_rows(tiles.rows)
    if len(rows.sources) > 1 or (band % chunk_rows and chunk_rows % band):
        chunks = max(chunks, _CHUNKS_AN_UNALIGNED_SEGMENT)  # most chunks still have one owner
    return rows.segments(tiles.rows, chunks * chunk_rows)
