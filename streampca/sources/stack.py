"""Several sources stacked by rows, and the segments of rows that workers take."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.model import Origin
from streampca.errors import BadValueError, InputError
from streampca.sources.places import fingerprint
from streampca.sources.source import Source


@dataclass(frozen=True)
class Piece:
    """Rows `start` up to `stop` of one source."""

    source: Source
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Segment:
    """One task's rows: all that a worker needs to read them."""

    first_row: int  # among all the rows of the job
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


class Stack:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = tuple(pieces)
        self.sources = tuple(piece.source for piece in pieces)
        first = self.sources[0]
        for source in self.sources:
            if source.shape[1] != first.shape[1]:
                raise InputError(
                    f"{source.name} has {wording.count(source.shape[1], 'column')}, but "
                    f"{first.name} has {first.shape[1]:,}. Inputs are stacked by rows, so give "
                    "inputs of one width."
                )
        *self._starts, self.rows = accumulate((piece.rows for piece in pieces), initial=0)
        self.columns = first.shape[1]
        self.dtypes: set[np.dtype[Any]] = {source.dtype for source in self.sources}
        self.row_bytes = self.columns * first.dtype.itemsize
        others = len(pieces) - 1
        self.name = f"{first.name} (and {others:,} more)" if others else first.name

    @classmethod
    def of(cls, sources: Iterable[Source]) -> "Stack":
        return cls([Piece(source, 0, source.shape[0]) for source in sources])

    def between(self, start: int, stop: int) -> "Stack":
        """The rows from `start` up to `stop`, as a stack of their own."""
        pieces = [
            Piece(
                piece.source,
                piece.start + max(start - at, 0),
                min(piece.start + stop - at, piece.stop),
            )
            for at, piece in zip(self._starts, self.pieces, strict=True)
            if max(start, at) < min(stop, at + piece.rows)
        ]
        return Stack(pieces or [Piece(self.sources[0], 0, 0)])

    def band_start(self, row: int, tile_rows: int) -> int:
        """The first row of the band that holds `row`."""
        piece, in_source = self._find(row)
        return row - min(in_source % piece.source.band_rows(tile_rows), in_source - piece.start)

    def segments(self, tile_rows: int, least_rows: int) -> Iterator[Segment]:
        """Runs of at least `least_rows` rows, cut only between bands so that no chunk is split."""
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
        piece, in_source = self._find(error.row)
        return error.moved(in_source - error.row, piece.source.name)

    def notes(self) -> list[str]:
        notes = [note for source in self.sources for note in source.notes]
        seen = set()
        for source in self.sources:
            if source.address and (source.address, source.dataset) in seen:
                notes.append(f"{source.name} is given more than once, so its rows count again.")
            seen.add((source.address, source.dataset))
        return list(dict.fromkeys(notes))

    def origins(self) -> tuple[Origin, ...]:
        return tuple(
            Origin(
                path=piece.source.address,
                dataset=piece.source.dataset,
                start=piece.start,
                stop=piece.stop,
                fingerprint=fingerprint(seen.fingerprint for seen in piece.source.watched),
            )
            for piece in self.pieces
            if piece.source.address
        )

    def identity(self) -> str | None:
        """A digest that stays the same as long as the rows do. Arrays in memory have none."""
        origins = self.origins()
        return fingerprint(enumerate(origins)) if len(origins) == len(self.pieces) else None

    def addresses(self) -> set[str]:
        """Every file and store that the values come from."""
        stores = {source.address for source in self.sources if source.address}
        return stores | {seen.place.address for source in self.sources for seen in source.watched}

    def check_unchanged(self) -> None:
        for watched in dict.fromkeys(seen for source in self.sources for seen in source.watched):
            if watched.has_changed():
                raise InputError(
                    f"{watched.place} changed while it was being read, so the result is "
                    "discarded. Run again once nothing is writing to it."
                )

    def _find(self, row: int) -> tuple[Piece, int]:
        index = bisect_right(self._starts, row) - 1
        piece = self.pieces[index]
        return piece, piece.start + row - self._starts[index]
