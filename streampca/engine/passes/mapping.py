"""The mapping pass, which takes each segment through an affine map into the outputs.

Tasks write the chunks that are all their own. The coordinator joins the rest, and publishes.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from streampca.core.arrays import Array, TileSize, zeros
from streampca.core.kernels.device import device_bytes
from streampca.core.kernels.libraries import single_thread
from streampca.core.model.affine import (
    VALUES,
    AffineMap,
    kernels_write,
    map_tile_rows,
    map_working_bytes,
    monitor_working_bytes,
)
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.passes.tiling import (
    TileReader,
    blas_thread_bytes,
    least_segment_rows,
    opening_ahead_bytes,
    outgoing_bytes,
    reader_here,
    tiles_here,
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
from streampca.io.sources.stack import Segment, Stack, Swap
from streampca.io.writers.memory import MemoryWriter
from streampca.io.writers.writer import ChunkFiller, Handed, Headings, RowCounts, Writer, Written
from streampca.options.table import Missing
from streampca.sizes import SIZES
from streampca.storage.disk import writing

_CHUNK_COPIES = 3  # being filled, padded, and on its way to the store
_LARGE_SPARSE_TILE = 1 << 20  # stored values, past which mapping halves it to save memory
_CHUNKS_WANTED = 1024
_MOST_PACKED_COLUMNS = 16_384  # BLAS takes wider operands a part at a time
_CHUNKS_AN_UNALIGNED_SEGMENT = 4


@dataclass(frozen=True)
class Delivery:
    """One output to fill, with the rows that it is made from."""

    index: int  # among all of the job's
    name: str
    address: str | None  # of the input to blame for an error, if it has just one
    rows: Stack
    written: Written  # by an earlier run
    open: Callable[[], Writer]  # called when its turn comes
    publish: Callable[[Writer, Written], None]
    headings: Headings | None = None  # unless it stays in memory


@dataclass(frozen=True)
class Part:
    """One task's share of an output. Rows before `first_wanted` are written already."""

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
    """The task that maps the rows of a `Part`, and writes the chunks that are all its own."""

    affine: AffineMap
    tiles: TileSize
    record: np.dtype[Any]
    reader: TileReader

    def worker(self, workplace: Workplace) -> Callable[[Part], tuple[list[Handed], int]]:
        affine, read = self.affine, self.reader.start()
        scratch = affine.new_scratch(self.tiles)
        mapped = zeros((self.tiles.rows,), self.record)

        def fill(part: Part) -> tuple[list[Handed], int]:
            """Return what was written or is handed back, and how many gaps were filled."""
            if isinstance(part.writer, MemoryWriter):
                return fill_in_place(part.writer.records, part.segment)
            row, imputed = part.segment.first_row, 0
            filler = ChunkFiller(part.writer, max(row, part.first_wanted), part.write)
            for rows, tile in read(part.segment):
                imputed += affine.apply_to_tile(tile, mapped[:rows], self.tiles, scratch)
                with writing(part.name):
                    filler.put(mapped[max(part.first_wanted - row, 0) : rows])
                row += rows
                workplace.advance(rows)
            return filler.take_handed(last=True), imputed

        def fill_in_place(records: Array, segment: Segment) -> tuple[list[Handed], int]:
            row, imputed = segment.first_row, 0
            for rows, tile in read(segment):
                imputed += affine.apply_to_tile(
                    tile, records[row : row + rows], self.tiles, scratch
                )
                row += rows
                workplace.advance(rows)
            return [Written(row, checksum=0)], imputed

        return fill


def mapped_tiles(rows: Stack, affine: AffineMap) -> Iterator[tuple[int, Array]]:
    """Yield each tile's first row and its float64 records, made in this thread."""
    tiles = tiles_for(rows, len(affine.bias))
    records = np.empty(tiles.rows, affine.record(np.dtype(np.float64)))
    scratch = affine.new_scratch(tiles)
    for count, tile in tiles_here(rows, tiles):
        with single_thread():
            affine.apply_to_tile(tile, records[:count], tiles, scratch)
        yield tile.first_row, records[:count]


def tiles_for(rows: Stack, columns_out: int) -> TileSize:
    """Return the size of the tiles in which `rows` are mapped to `columns_out` columns."""
    tiles = rows.tiles(map_tile_rows(rows.columns, columns_out, rows.is_sparse))
    is_large = (tiles.sparse_values or 0) > _LARGE_SPARSE_TILE
    return rows.tiles(max(tiles.rows // 2, 1)) if is_large else tiles


@dataclass(frozen=True, kw_only=True)
class MapPass(Pass):
    """The pass that takes each segment of `rows` through an affine map, into the outputs."""

    rows: Stack
    record: np.dtype[Any]  # what is written for each row, from `record_type`
    unit_length: bool  # as for the affine map
    missing: Missing
    skips_rows: bool  # whether some may be masked, and so are mapped apart from the others
    table_bytes: int  # of the steps that it applies or undoes
    writer: type[Writer]
    workers_write: bool  # whether workers on other machines can, or must hand their rows back
    output_shapes: Sequence[tuple[int, ...]]  # in which each output stores its rows
    label_bytes: int
    writes_remotely: bool = False  # so that each chunk is a request

    @cached_property
    def tiles(self) -> TileSize:
        part = tiles_for(self.rows, self.record[VALUES].shape[0])
        if not kernels_write(self.record, self.unit_length):
            return part
        return self.rows.long_tiles(part.rows, self.record.itemsize)

    def chunk_rows(self, rows: Stack, shape: tuple[int, ...]) -> int:
        """Return the rows in a chunk of the output that stores `rows` in this shape."""
        return self.writer.chunk_rows(self._aligned_rows(rows), shape)

    def _aligned_rows(self, rows: Stack) -> int:
        """Return the rows in an output's chunk: aligned with its input's, and at most 2 MiB."""
        wanted = max(least_segment_rows(self.tiles), rows.rows // _CHUNKS_WANTED)
        most = max(min(wanted, SIZES.output_chunk_bytes // max(self.record.itemsize, 1)), 1)
        band = rows.sources[0].band_rows(self.tiles.rows)
        if band <= most:
            return max(min(most - most % band, rows.rows), 1)
        fewest = math.ceil(band / most)
        even = (band // parts for parts in range(fewest, 4 * fewest) if band % parts == 0)
        return max(min(next(even, most), rows.rows), 1)

    def demand(self, distributed: bool) -> Demand:
        """Return what the pass needs.

        Where rows are skipped, the kept ones take a second record each, and a float64 row. A task
        hands back up to two part-filled chunks, or all its rows if it cannot write. The shared
        matrix is float64.
        """
        rows, tiles, row_bytes = self.rows, self.tiles, self.record.itemsize
        (columns,), is_monitored = self.record[VALUES].shape, len(self.record.names or ()) > 1
        chunk_bytes = min(max(SIZES.output_chunk_bytes, row_bytes), max(rows.rows, 1) * row_bytes)
        chunk_rows = max(self.chunk_rows(rows, shape) for shape in set(self.output_shapes))
        chunk_bytes = max(chunk_bytes, chunk_rows * row_bytes)
        segments = partial(_segments, rows, tiles, chunk_rows)
        largest = max(map(math.prod, self.output_shapes))
        hands_back_all = distributed and not self.workers_write
        longest = max(segment.rows for segment in segments()) if hands_back_all else 0
        kept_row_bytes = row_bytes + 8 * columns if self.skips_rows else 0
        # The matrix has a few vectors beside it, along each side.
        matrix_bytes = 8 * (rows.columns + 4) * (columns + 4)
        on_device = device_bytes(tiles, columns, matrix_bytes, has_gram=False)
        working = {
            STAGING: on_device.staging,
            "tiles": map_working_bytes(tiles.part, columns, self.missing)
            + tiles.rows * (row_bytes + kept_row_bytes),
            "diagnostics": monitor_working_bytes(tiles, columns) if is_monitored else 0,
            "steps": rows.preparing_bytes(tiles.rows),
            "requests": opening_ahead_bytes(rows.sources),
            "output chunks": _CHUNK_COPIES * chunk_bytes,
        }
        coordinator = {
            "output chunks": _CHUNK_COPIES * chunk_bytes,
            "row labels": self.label_bytes if self.writer.holds_labels else 0,
            "writing the table": self.writer.finishing_bytes(largest, columns),
        }
        return Demand(
            sources=rows.sources,
            tile_rows=tiles.rows,
            tasks=max(sum(1 for _ in segments()), len(self.output_shapes)),
            thread_bytes=blas_thread_bytes(min(columns, _MOST_PACKED_COLUMNS)),
            working=Memory(working),
            task_bytes=max(longest * row_bytes, 2 * chunk_bytes),
            coordinator=Memory(coordinator),
            device_bytes=on_device.held,
            shared_bytes=matrix_bytes + self.table_bytes,
            outgoing_bytes=outgoing_bytes(rows, segments()),
            groupable=not hands_back_all,
            writes_remotely=self.writes_remotely,
        )

    def task(self, affine: AffineMap, schedule: Schedule) -> MappingTask:
        steps, tiles = self.rows.steps, self.tiles
        reader = TileReader(steps, tiles.rows, schedule.block_rows, schedule.buffer_bytes)
        return MappingTask(affine, tiles, self.record, reader)

    @property
    def is_one_task(self) -> bool:
        return self.rows.rows <= least_segment_rows(self.tiles)

    def run_here(self, affine: AffineMap, writer: Writer) -> None:
        """Do all of a pass that `is_one_task` in this thread, with nothing to schedule."""
        task = MappingTask(affine, self.tiles, self.record, reader_here(self.rows, self.tiles))
        part = Part(self.rows.name, writer, Segment(0, self.rows.pieces), 0, write=True)
        try:
            with single_thread():
                task.worker(Workplace(map, lambda rows: None))(part)
        except BadValueError as error:
            raise self.rows.locate(error) from None

    def first_row(self, delivery: Delivery) -> int:
        """Return where an output resumes: at the start of a band, so that tiles are cut alike."""
        done, rows = delivery.written.stop, delivery.rows
        return done if done == rows.rows else rows.band_start(done, self.tiles.rows)

    def parts(
        self, deliveries: Sequence[Delivery], schedule: Schedule, distributed: bool
    ) -> Iterator[Part]:
        """Cut what is left of each output into tasks, opening it when its turn comes."""
        write = self.workers_write or not distributed
        rows_left = sum(each.rows.rows - self.first_row(each) for each in deliveries)
        for delivery in deliveries:
            writer, rows, row = delivery.open(), delivery.rows, self.first_row(delivery)
            # Machines cannot share a single file, so one task writes it all.
            is_one_task = write and distributed and not writer.distributed
            step = max(rows.rows, 1) if is_one_task else writer.layout.chunk_rows
            segments = _segments(rows.between(row, rows.rows), self.tiles, step)
            for first in segments:
                more = (
                    schedule.pace.segments_a_task(rows_left // max(first.rows, 1), first.rows) - 1
                )
                joined = Segment.joining(row, [first, *islice(segments, more)])
                row, rows_left = row + joined.rows, rows_left - joined.rows
                yield Part(delivery.name, writer, joined, delivery.written.stop, write)


def _segments(rows: Stack, tiles: TileSize, chunk_rows: int) -> Iterator[Segment]:
    """Cut `rows` into at least one segment, of whole output chunks where the bands allow."""
    if not rows.rows:
        return iter([Segment(0, ())])
    chunks = math.ceil(least_segment_rows(tiles) / chunk_rows)
    band = rows.sources[0].band_rows(tiles.rows)
    if len(rows.sources) > 1 or (band % chunk_rows and chunk_rows % band):
        chunks = max(chunks, _CHUNKS_AN_UNALIGNED_SEGMENT)  # most chunks still have one owner
    return rows.segments(tiles.rows, chunks * chunk_rows)


@dataclass
class Counts:
    """Counts of what a run has written to the outputs that it has finished."""

    rows: RowCounts = field(default_factory=RowCounts)
    rows_dropped: int = 0
    values_imputed: int = 0


class OutputCollector:
    """The taker of tasks' results in order, which joins their ends and publishes outputs."""

    def __init__(
        self, deliveries: Sequence[Delivery], executor: Executor, checkpoint: Checkpoint
    ) -> None:
        self._waiting = deque(deliveries)
        self._executor, self._checkpoint = executor, checkpoint
        self._filler: ChunkFiller | None = None
        self._finishing: Generator[int, None, None] | None = None
        self._awaited = 0.0  # the rows that its next step needs
        self._written = self.current.written
        self.counts = Counts()

    @property
    def current(self) -> Delivery:
        """The output that is being filled."""
        return self._waiting[0]

    def take(self, part: Part, handle: Handle) -> None:
        """Write what one task handed back, and publish the output if that completes it."""
        filler = self._filler = self._filler or ChunkFiller(part.writer, self._written.stop)
        results, imputed = self._executor.fetch(handle)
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

        with writing(part.name):
            self._keep_up(part.writer)
        if self._written.stop == self.current.rows.rows:
            self.current.publish(part.writer, self._written)
            self.counts.rows_dropped += self._written.counts.blank - self.current.rows.masked
            self.counts.rows = self.counts.rows.plus(self._written.counts)
            self._waiting.popleft()
            self._filler, self._finishing, self._awaited = None, None, 0
            self._written = self.current.written if self._waiting else Written(0, 0)

    def save(self) -> None:
        """Record in the checkpoint how far the outputs have come."""
        if self._waiting and (self._written.stop or self.current.index):
            self._checkpoint.save(output=self.current.index, written=self._written)

    def close(self) -> None:
        """Let go of an output that was left unfinished."""
        if self._finishing:
            with suppress(OSError):  # the first error is the one to report
                self._finishing.close()

    def _keep_up(self, writer: Writer) -> None:
        """Finish as much of the output as is written, while the workers map the next rows."""
        if headings := self.current.headings:
            self._finishing = self._finishing or writer.finishing(headings)
            while self._awaited <= self._written.stop:
                self._awaited = next(self._finishing, math.inf)

    def _count(self, chunk: Written) -> None:
        self._written = self._written.followed_by(chunk)
