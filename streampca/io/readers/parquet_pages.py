"""The headers of Parquet's pages.

A page is decoded whole, and only its own header gives its size. The headers are in Thrift's compact
protocol, of which just enough is followed to step over one.
"""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from streampca.storage.places import read_range

_MOST_PAGES = 16  # of a column chunk to measure, since a writer keeps to one size
_LONGEST_HEADER = 1 << 14
_DICTIONARY_PAGE = 2
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS = (4, 5, 6)
_UNREADABLE = (LookupError, RecursionError)  # as with long statistics, or encryption


class _Page(NamedTuple):
    offset: int
    decoding_bytes: int  # as stored, unpacked, and once more while a buffer grows
    values: int | None  # None for a dictionary


class PageIndex(NamedTuple):
    """The pages of a column chunk that begin with a row."""

    first_rows: list[int]
    offsets: list[int]
    stop: int  # of the chunk

    def start_for(self, row: int) -> int:
        """Return the row from which to decode, to get to `row`."""
        return self.first_rows[bisect_right(self.first_rows, row) - 1]

    def skipping_to(self, start: int) -> tuple[int, int, int]:
        """Return what `SplicedFile` needs to begin the chunk at such a row."""
        return self.offsets[0], self.offsets[self.first_rows.index(start)], self.stop


class SplicedFile(io.RawIOBase):
    """A view of a file in which some column chunks lack their first pages of data, and end early.

    Arrow cannot start in the middle of a chunk, but it takes a dictionary and then any pages. Each
    of `skips` gives the offsets of a chunk's first such page, of the first wanted, and of its end.
    """

    def __init__(self, file: IO[bytes], skips: Sequence[tuple[int, int, int]]) -> None:
        self._file, self._skips, self._position = file, sorted(skips), 0
        self._stops = [stop for *_, stop in self._skips]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        is_from_here = whence == io.SEEK_CUR
        self._position = (
            self._position + offset if is_from_here else self._file.seek(offset, whence)
        )
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        first, wanted, stop = self._skips[bisect_right(self._stops, start)]
        before = min(max(first - start, 0), size)
        moved = start + before + wanted - first
        data = self._range(start, before) + self._range(moved, min(size - before, stop - moved))
        self._position += len(data)
        return data

    def _range(self, offset: int, size: int) -> bytes:
        return read_range(self._file, offset, size).tobytes() if size > 0 else b""


def decoding_bytes(file: IO[bytes], chunk: Any, is_slow: bool = False) -> int:
    """Return the memory for a column chunk's largest page and its dictionary.

    Each page takes a read, so where that `is_slow`, the first with values stands for the others.
    """
    try:
        count = 1 + chunk.has_dictionary_page if is_slow else _MOST_PAGES
        pages = list(islice(_walk(file, chunk), count))
    except _UNREADABLE:
        return int(2 * chunk.total_uncompressed_size + chunk.total_compressed_size)
    largest = max((each.decoding_bytes for each in pages if each.values is not None), default=0)
    return largest + sum(each.decoding_bytes for each in pages if each.values is None)


def pages_of(file: IO[bytes], chunk: Any, rows: int, width: int) -> PageIndex | None:
    """Find a chunk's pages, or return None unless each of its rows has `width` values."""
    with suppress(*_UNREADABLE):
        pages, values = PageIndex([], [], span_of(chunk)[1]), 0
        for page in _walk(file, chunk):
            if page.values and values % width == 0:
                pages.first_rows.append(values // width)
                pages.offsets.append(page.offset)
            values += page.values or 0
        return pages if values == rows * width else None
    return None


def span_of(chunk: Any) -> tuple[int, int]:
    """Return the offsets of a column chunk's start and end."""
    start = (
        chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    ) or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def _walk(file: IO[bytes], chunk: Any) -> Iterator[_Page]:
    offset, stop = span_of(chunk)
    while offset < stop:
        header = io.BytesIO(read_range(file, offset, min(stop - offset, _LONGEST_HEADER)).data)
        numbers = _numbers_in(header)
        kind, unpacked, stored = numbers[1], numbers[2], numbers[3]
        values = None if kind == _DICTIONARY_PAGE else (numbers.get(5) or numbers[8])[1]
        yield _Page(offset, 2 * unpacked + stored, values)
        offset += header.tell() + max(stored, 0)


def _numbers_in(header: IO[bytes]) -> dict[int, Any]:
    """Read one struct, and return its integers and structs by the numbers of their fields."""
    numbers, field = dict[int, Any](), 0
    while mark := header.read(1)[0]:
        step, kind = divmod(mark, 16)
        field = field + step if step else _signed(header)
        if kind in _INTEGERS:
            numbers[field] = _signed(header)
        elif kind == _STRUCT:
            numbers[field] = _numbers_in(header)
        elif kind == _BINARY:
            header.read(min(_unsigned(header), _LONGEST_HEADER))
        else:
            header.read({_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind])
    return numbers


def _unsigned(header: IO[bytes]) -> int:
    number = shift = 0
    while (byte := header.read(1)[0]) >= 128:
        number, shift = number | (byte - 128) << shift, shift + 7
    return number | byte << shift


def _signed(header: IO[bytes]) -> int:
    number = _unsigned(header)
    return number >> 1 ^ -(number & 1)
