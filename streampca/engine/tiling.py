"""Reading a segment as tiles. Where tiles are cut never depends on how much is read at once."""

from collections.abc import Iterable, Iterator

from streampca.core.arrays import Array
from streampca.core.blocks import Block, Tiles
from streampca.core.gram import tiles
from streampca.sources.stack import Piece, Segment

_SEGMENT_VALUES = 1 << 22
_LEAST_SEGMENT_ROWS, _MOST_SEGMENT_TILES = 64, 1024


def least_segment_rows(tiles: Tiles) -> int:
    """Long enough that a task's overhead vanishes, and short enough to share out evenly."""
    values = tiles.rows * tiles.columns if tiles.dense else 4 * (tiles.sparse_values or 1)
    count = min(_SEGMENT_VALUES // values, _MOST_SEGMENT_TILES)
    return tiles.rows * max(count, _LEAST_SEGMENT_ROWS // tiles.rows, 1)


def blas_thread_bytes(columns: int) -> int:
    """A thread's stack, and the buffers in which BLAS packs its operands."""
    return 4_000_000 + 3_072 * max(columns, 1024)


def outgoing_bytes(segments: Iterable[Segment]) -> int:
    """The most that one of `segments` has in arrays which no other process can open."""
    return max(
        (
            sum(piece.source.portable_bytes(piece.rows) for piece in segment.pieces)
            for segment in segments
        ),
        default=0,
    )


def read_tiles(segment: Segment, tile_rows: int, block_rows: int, buffer: Array) -> Iterator[Block]:
    """Each tile in turn, valid until the next. Reads at most `block_rows` at a time."""
    for piece in segment.pieces:
        blocks, columns = list(_blocks(piece, tile_rows, block_rows)), piece.source.all_columns
        spans = [slice(block[0].start, block[-1].stop) for block in blocks]
        with piece.source.open([(rows, columns) for rows in spans]) as read:
            for block, rows in zip(blocks, spans, strict=True):
                first, values = rows.start, read(rows, columns, buffer)
                for tile in block:  # a slice of a sparse block is a copy
                    yield values[tile.start - first : tile.stop - first] if block[1:] else values
        piece.source.check_same_file()


def _blocks(piece: Piece, tile_rows: int, block_rows: int) -> Iterator[list[slice]]:
    band = piece.source.band_rows(tile_rows)
    step = -(-min(block_rows, piece.source.read_rows(tile_rows)) // tile_rows)
    for start in range(piece.start - piece.start % band, piece.stop, band):
        cuts = list(tiles(max(start, piece.start), min(start + band, piece.stop), tile_rows))
        yield from (cuts[index : index + step] for index in range(0, len(cuts), step))
