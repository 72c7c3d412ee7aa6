"""This module stacks sources by rows, and cuts the stack into the segments that workers take."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress

import numpy as np

from streampca.core.arrays import ROW_INFO, Array, TileSize, are_small_integers, with_markers
from streampca.core.model.data import Origin
from streampca.core.prepare.column_steps import CenterBy
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.errors import BadValueError, InputChangedError, InputError, blaming
from streampca.io.sources.source import Source, reading
from streampca.io.sources.views.with_row_info import WithRowInfo
from streampca.sizes import SIZES
from streampca.storage.overlap import overlapped
from streampca.storage.places import Watched
from streampca.storage.sampling import sample_digest
from streampca.stored import fingerprint, origins_fingerprint
from streampca.version import READING_REVISION

_LANDMARKS = 4
_MOST_SPARSE_VALUES, _LEAST_SPARSE_ROWS = 1 << 21, 256  # of a tile
_LONG_TILE_BYTES = 1 << 23


@dataclass(frozen=True)
class Piece:
    """A piece is the rows from `start` up to `stop` of one source."""

    source: Source
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def counted(self) -> "Piece":
        """Return the piece with its true length, as for `Source.counted`."""
        source = self.source.counted()
        return self if source is self.source else Piece(source, 0, source.shape[0])


@dataclass(frozen=True)
class Segment:
    """A segment is the rows of one task, with all that a worker needs to read them."""

    first_row: int  # among all the rows of the job
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @classmethod
    def joining(cls, first_row: int, segments: Iterable["Segment"]) -> "Segment":
        """Make one of neighbouring segments, with one piece for each run of a source's rows."""
        pieces: list[Piece] = []
        for piece in (piece for segment in segments for piece in segment.pieces):
            follows = (
                pieces and pieces[-1].source is piece.source and pieces[-1].stop == piece.start
            )
            pieces.append(Piece(piece.source, pieces.pop().start, piece.stop) if follows else piece)
        return cls(first_row, tuple(pieces))

    def with_sources(self, swap: "Swap") -> "Segment":
        """Return the same rows, with each piece read from the source that `swap` gives for it."""
        return Segment(self.first_row, tuple(replace(p, source=swap(p)) for p in self.pieces))


Swap = Callable[[Piece], Source]


class Pieces:
    """Pieces of sources know where their rows come from. `Uncounted` rows have none."""

    pieces: tuple[Piece, ...] = ()
    sources: tuple[Source, ...] = ()
    steps = NO_STEPS

    def row_info(self) -> Iterator[Array]:
        """Yield the rows' weights and groups, if they have any, as blocks of `ROW_INFO`."""
        for piece in self.pieces:
            if isinstance(piece.source, WithRowInfo) and piece.source.row_info:
                yield from piece.source.row_info.blocks(piece.start, piece.stop)

    @cached_property
    def masked(self) -> int:
        """This is the number of rows that a mask, or a weight of zero, leaves out."""
        return sum(int(np.count_nonzero(~(row_info["weight"] > 0))) for row_info in self.row_info())

    def row_info_digest(self) -> str | None:
        """Return a digest of the rows' weights and groups, or None if they change nothing."""
        digest, matters = hashlib.sha256(), bool(self.steps.get(CenterBy))
        for row_info in self.row_info():
            digest.update(row_info.tobytes())
            matters |= row_info.dtype != ROW_INFO
            matters |= bool((row_info["weight"] != 1).any() or row_info["group"].any())
        return digest.hexdigest()[:16] if matters else None

    def notes(self) -> list[str]:
        """Return the sources' warnings, and one for each input that is given more than once."""
        notes = [str(note) for source in self.sources for note in source.notes]
        seen: set[object] = set()
        for source in self.sources:
            if source.address and source.shape[0]:
                key = source.address, source.dataset, source.row_offset
                if key in seen:
                    notes.append(f"{source.name} is given more than once, so its rows count again.")
                seen.add(key)
        return list(dict.fromkeys(notes))

    def origins(self) -> tuple[Origin, ...]:
        """Return an origin for each run of an array's rows, however many sources read it."""
        origins: list[Origin] = []
        for piece in self.pieces:
            source = piece.source
            if source.address:
                seen = [each.fingerprint for each in source.watched]
                seen += filter(None, [source.cut])
                start = source.stored_row(piece.start) if piece.rows else piece.start
                stop = source.stored_row(piece.stop - 1) + 1 if piece.rows else piece.stop
                origin = Origin(
                    path=source.address,
                    dataset=source.dataset,
                    start=source.row_offset + start,
                    stop=source.row_offset + stop,
                    fingerprint=fingerprint([*seen, READING_REVISION] if source.revised else seen),
                )
                last = origins[-1] if origins else None
                if last and replace(last, start=last.stop, stop=origin.stop) == origin:
                    origin = replace(origins.pop(), stop=origin.stop)
                origins.append(origin)
        return tuple(origins)

    def identity(self) -> str | None:
        """Return a digest that lasts as long as the rows do, or None if any are in memory."""
        has_files = self.sources and all(source.address for source in self.sources)
        return origins_fingerprint(self.origins()) if has_files else None

    def sample_digest(self) -> str:
        """Return a digest of some of the inputs' bytes, for a checkpoint to know them by."""
        with reading(self.sources[0].name):
            return sample_digest([watched.place for watched in self.watched()])

    def addresses(self) -> set[str]:
        """Return the address of every file and store that the values come from."""
        stores = {source.address for source in self.sources if source.address}
        return stores | {watched.place.address for watched in self.watched()}

    def watched(self) -> list[Watched]:
        return list(dict.fromkeys(seen for source in self.sources for seen in source.watched))

    def landmarks(self) -> list[Watched]:
        """Choose a few files, spread over the inputs, by which to check that a worker sees them."""
        everything = self.watched()
        chosen = everything[:: max(len(everything) // _LANDMARKS, 1)] + everything[-1:]
        return [watched.landmark() for watched in dict.fromkeys(chosen)]

    def check_unchanged(self) -> None:
        """Raise an error if any input has changed or gone missing since it was opened."""
        everything = self.watched()
        in_flight = max((watched.place.most_requests for watched in everything), default=1)
        changes = overlapped(Watched.was_touched, everything, in_flight)
        for watched in compress(everything, changes):
            with blaming(next(each.address for each in self.sources if watched in each.watched)):
                if watched.is_gone():  # it may come back unchanged, as a mount does
                    raise InputError(
                        f"{watched.place} went missing while it was being read. Put it back, and "
                        "run the same command again."
                    )
                raise InputChangedError(
                    f"{watched.place} changed while it was being read, so the result is "
                    "discarded. Run again once nothing is writing to it."
                )


class Stack(Pieces):
    """A stack is pieces of equal width, one below another, that are read as a single matrix.

    It holds the `steps` that prepare its rows, and describes its tiles as they come out of those.
    """

    def __init__(self, pieces: Sequence[Piece], steps: Steps = NO_STEPS) -> None:
        self.pieces, self.steps = tuple(pieces), steps
        self.sources = tuple(piece.source for piece in pieces)
        first = self.sources[0]
        *self._starts, self.rows = accumulate((piece.rows for piece in pieces), initial=0)
        self.columns = first.shape[1]
        self.is_sparse = all(source.is_sparse for source in self.sources) and steps.keeps_sparse
        self.holds_small_integers = not steps and any(
            are_small_integers(source.dtype) and not source.is_sparse for source in self.sources
        )
        first_bytes = first.values_read(first.shape[0]) * first.dtype.itemsize
        self.row_bytes = first_bytes // max(first.shape[0], 1)
        others = len({source.name for source in self.sources}) - 1
        self.name = f"{first.name} (and {others:,} more)" if others else first.name

    @classmethod
    def of(cls, sources: Iterable[Source], steps: Steps = NO_STEPS) -> "Stack":
        """Stack all the rows of each source."""
        return cls([Piece(source, 0, source.shape[0]) for source in sources], steps)

    def between(self, start: int, stop: int) -> "Stack":
        """Return the rows from `start` up to `stop` as a stack of their own."""
        pieces = []
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            piece, shift = self.pieces[index], self.pieces[index].start - self._starts[index]
            first, last = max(start + shift, piece.start), min(stop + shift, piece.stop)
            if first < last:
                pieces.append(Piece(piece.source, first, last))
        return Stack(pieces or [Piece(self.sources[0], 0, 0)], self.steps)

    def tiles(self, rows: int) -> TileSize:
        """Return the size of the largest tile, which has at most `rows` rows.

        Tiles are made shorter where reading one takes very many values, as can happen with sparse
        rows, or with rows of which far more columns are read than kept.
        """

        def is_large(source: Source) -> bool:
            if source.is_sparse:
                return source.values_read(rows) > _MOST_SPARSE_VALUES
            return source.values_read(rows) > max(source.most_values(rows), _MOST_SPARSE_VALUES)

        rows = min(rows, SIZES.tile_rows_cap)
        while rows > _LEAST_SPARSE_ROWS and any(map(is_large, self.sources)):
            rows //= 2
        sparse = [self._values_made(each, rows) for each in self.sources if each.is_sparse]
        most = max(sparse, default=None) if self.steps.keeps_sparse else None
        itemsize = 8 if self.steps else max(source.dtype.itemsize for source in self.sources)
        dense, integers = not self.is_sparse, self.holds_small_integers
        return TileSize(rows, self.columns, dense, most, integers, itemsize)

    def long_tiles(self, part_rows: int, result_row_bytes: int = 0) -> TileSize:
        """Do as `tiles`, but join several into one where nothing has to copy their values.

        Each tile costs the interpreter the same, during which no other thread can run Python.
        """
        part = self.tiles(part_rows)
        if self.steps or not all(source.is_plain for source in self.sources):
            return part
        row_bytes = max(self.columns * part.itemsize, result_row_bytes)
        fitting = _LONG_TILE_BYTES // (part.rows * row_bytes)
        parts = max(min(fitting, SIZES.most_tile_parts, -(-self.rows // part.rows)), 1)
        return replace(part, rows=part.rows * parts, parts=parts)

    def preparing_bytes(self, rows: int) -> int:
        """Return the memory that a worker needs to put tiles of `rows` rows through the steps."""
        most = 0
        for source in self.sources:
            if isinstance(source, WithRowInfo):
                read, made = source.values_read(rows), self._values_made(source, rows)
                dense_read = rows * source.stored.shape[1] if source.is_sparse else None
                most = max(most, self.steps.working_bytes(read, made, dense_read))
        return most

    def band_start(self, row: int, tile_rows: int) -> int:
        """Return the first row of the band that holds `row`, but not one before its piece."""
        piece, in_source = self._find(row)
        return row - min(in_source % piece.source.band_rows(tile_rows), in_source - piece.start)

    def segments(self, tile_rows: int, least_rows: int) -> Iterator[Segment]:
        """Cut the rows into segments, of which all but the last have at least `least_rows`.

        Cuts fall only between bands, so that no chunk is split.
        """
        pieces: list[Piece] = []
        first_row = rows = 0
        for piece in self.pieces:
            band, start = piece.source.band_rows(tile_rows), piece.start
            while start < piece.stop:
                stop = min(-(-(start + least_rows - rows) // band) * band, piece.stop)
                pieces.append(Piece(piece.source, start, stop))
                rows += stop - start
                start = stop
                if rows >= least_rows:
                    yield Segment(first_row, tuple(pieces))
                    pieces, first_row, rows = [], first_row + rows, 0
        if pieces:
            yield Segment(first_row, tuple(pieces))

    def locate(self, error: BadValueError) -> BadValueError:
        """Restate a position among all the rows as one in the source that holds it."""
        source = self._find(error.row)[0].source
        error = error.moved(self.stored_row(error.row) - error.row, source.name)
        return with_markers(error, source.gaps)

    def stored_row(self, row: int) -> int:
        """Return where one of its rows lies in the input that holds it."""
        piece, in_source = self._find(row)
        return piece.source.row_offset + piece.source.stored_row(in_source)

    def _values_made(self, source: Source, rows: int) -> int:
        """Return the most values that a tile of a source stores after the steps."""
        whole = rows * self.columns
        if not self.steps.keeps_sparse:
            return whole
        return min(source.most_values(rows) + self.steps.values_added(rows), whole)

    def _find(self, row: int) -> tuple[Piece, int]:
        """Return the piece that holds a row of the stack, and that row's index in its source."""
        index = bisect_right(self._starts, row) - 1
        piece = self.pieces[index]
        return piece, piece.start + row - self._starts[index]
