"""The reading of a segment as tiles, whose edges never depend on how much is read at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

import numpy as np

from streampca.core.arrays import Array, Block, Reusable, Tile, TileSize, zeros
from streampca.core.kernels.kernel import tiles
from streampca.core.prepare.steps import Steps
from streampca.io.sources.source import Read, Source
from streampca.io.sources.stack import Piece, Segment, Stack
from streampca.sizes import SIZES
from streampca.storage.fetching import AHEAD_BYTES, MOST_IN_FLIGHT, with_copies

_LEAST_SEGMENT_ROWS, _MOST_SEGMENT_TILES = 64, 1024


def least_segment_rows(tiles: TileSize) -> int:
    """Return a length at which a task's overhead vanishes, yet segments still share out evenly."""
    values = tiles.rows * tiles.columns if tiles.dense else 4 * (tiles.sparse_values or 1)
    count = min(SIZES.segment_values // values, _MOST_SEGMENT_TILES)
    return tiles.rows * max(count, _LEAST_SEGMENT_ROWS // tiles.rows, 1)


def blas_thread_bytes(columns: int) -> int:
    """Return the memory for a thread's stack, and the buffers in which it packs its operands.

    Those of BLAS take 3,072 bytes, or 384 float64 values, for each column. Those of a compiled
    kernel take under 5 MB at any width.
    """
    return 4_000_000 + 3_072 * max(columns, 1024)


def outgoing_bytes(rows: Stack, segments: Iterable[Segment]) -> int:
    """Return the most bytes that one of `segments` has in arrays that no other process can open."""

    def portable_bytes(segment: Segment) -> int:
        return sum(piece.source.portable_bytes(piece.rows) for piece in segment.pieces)

    has_any = any(source.portable_bytes(1) for source in rows.sources)
    return max(map(portable_bytes, segments), default=0) if has_any else 0


@dataclass(frozen=True)
class TileReader:
    """A picklable recipe for one worker's reading."""

    steps: Steps
    tile_rows: int
    block_rows: int  # the most to read at a time
    buffer_bytes: int

    def start(self) -> Callable[[Segment], Iterator[tuple[int, Tile]]]:
        """Allocate the buffers, and return a function that reads a segment as prepared tiles.

        Each tile comes with the number of rows read for it, some of which the steps may have
        dropped. It is valid only until the next.
        """
        buffer, scratch = zeros((self.buffer_bytes,), np.uint8), Reusable()

        def read(segment: Segment) -> Iterator[tuple[int, Tile]]:
            row = segment.first_row
            for block in _read(segment, self.tile_rows, self.block_rows, buffer):
                yield block.shape[0], self.steps.apply(block, row, scratch)
                row += block.shape[0]

        return read


def reader_here(rows: Stack, largest: TileSize) -> TileReader:
    """Return a reader of `rows` for use in this thread, with no plan."""
    lengths = [min(each.source.read_rows(largest.rows), each.rows) for each in rows.pieces]
    needs = (source.buffer_bytes(n) for source, n in zip(rows.sources, lengths, strict=True))
    return TileReader(rows.steps, largest.rows, max(*lengths, largest.rows), max(needs))


def tiles_here(rows: Stack, largest: TileSize) -> Iterator[tuple[int, Tile]]:
    """Yield each prepared tile of `rows` with the rows read for it, in this thread, unplanned."""
    return reader_here(rows, largest).start()(Segment(0, rows.pieces))


def opening_ahead_bytes(sources: Sequence[Source]) -> int:
    """Return the memory for what a worker fetches of the sources after the one that it reads."""
    sizes = (each.fetched_bytes for each in sources[1:] if each.is_remote)
    return with_copies(min(sum(size for size in sizes if size <= AHEAD_BYTES), AHEAD_BYTES))


def _read(segment: Segment, tile_rows: int, block_rows: int, buffer: Array) -> Iterator[Block]:
    """Yield the raw values of each tile in a segment, reading a block of tiles at a time."""
    opened, waiting = (
        deque[tuple[Piece, list[list[slice]], Read, ExitStack]](),
        deque(segment.pieces),
    )

    def open_next() -> None:
        piece, exits = waiting.popleft().counted(), ExitStack()
        blocks, columns = list(_blocks(piece, tile_rows, block_rows)), piece.source.all_columns
        upcoming = [(slice(block[0].start, block[-1].stop), columns) for block in blocks]
        opened.append((piece, blocks, exits.enter_context(piece.source.open(upcoming)), exits))

    def is_next_due() -> bool:
        """Tell whether to open another already, which starts its requests."""
        if not (waiting and waiting[0].source.is_remote and len(opened) < MOST_IN_FLIGHT):
            return False
        ahead = sum(piece.source.fetched_bytes for piece, *_ in islice(opened, 1, None))
        return ahead + waiting[0].source.fetched_bytes <= AHEAD_BYTES

    try:
        while opened or waiting:
            while not opened or is_next_due():
                open_next()
            piece, blocks, read, exits = opened[0]
            with exits:
                for block in blocks:
                    first, is_cut = block[0].start, len(block) > 1  # a sparse slice is a copy
                    values = read(slice(first, block[-1].stop), piece.source.all_columns, buffer)
                    for tile in block:
                        yield values[tile.start - first : tile.stop - first] if is_cut else values
            opened.popleft()
            piece.source.check_same_file()
    finally:
        for *_, exits in opened:
            exits.close()


def _blocks(piece: Piece, tile_rows: int, block_rows: int) -> Iterator[list[slice]]:
    """Yield the rows of a piece's tiles, grouped into the blocks that are read at once."""
    band = piece.source.band_rows(tile_rows)
    step = -(-min(block_rows, piece.source.read_rows(tile_rows)) // tile_rows)
    for start in range(piece.start - piece.start % band, piece.stop, band):
        cuts = list(tiles(max(start, piece.start), min(start + band, piece.stop), tile_rows))
        yield from (cuts[index : index + step] for index in range(0, len(cuts), step))
