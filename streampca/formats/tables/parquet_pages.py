"""A Parquet page is decoded whole, and only its own header gives its size. This reads those.

The headers are in Thrift's compact protocol, of which just enough is followed to step over one.
"""

import io
from typing import IO, Any

from streampca.storage.places import read_range

_MOST_PAGES = 16  # of a column chunk, since a writer keeps to one size
_LONGEST_HEADER = 1 << 14
_DICTIONARY_PAGE = 2
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS = (4, 5, 6)


def decoding_bytes(file: IO[bytes], chunk: Any) -> int:
    """Return the memory for a column chunk's largest page and its dictionary.

    Each is held as stored, unpacked, and once more while a buffer grows.
    """
    offset = chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    offset = offset or chunk.data_page_offset
    stop, dictionary, largest = offset + chunk.total_compressed_size, 0, 0
    for _ in range(_MOST_PAGES):
        if offset >= stop:
            break
        header = io.BytesIO(read_range(file, offset, min(stop - offset, _LONGEST_HEADER)).data)
        try:
            numbers = _numbers_in(header)
            kind, unpacked, stored = numbers[1], numbers[2], numbers[3]
        except (LookupError, RecursionError):  # as with long statistics, or encryption
            return int(2 * chunk.total_uncompressed_size + chunk.total_compressed_size)
        if kind == _DICTIONARY_PAGE:
            dictionary = 2 * unpacked + stored
        else:
            largest = max(largest, 2 * unpacked + stored)
        offset += header.tell() + max(stored, 0)
    return dictionary + largest


def _numbers_in(header: IO[bytes]) -> dict[int, int]:
    """Read one struct, and return its integers by the numbers of their fields."""
    numbers, field = {}, 0
    while mark := header.read(1)[0]:
        step, kind = divmod(mark, 16)
        field = field + step if step else _signed(header)
        if kind in _INTEGERS:
            numbers[field] = _signed(header)
        elif kind == _STRUCT:
            _numbers_in(header)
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
