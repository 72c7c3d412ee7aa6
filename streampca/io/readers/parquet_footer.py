"""The footer of a Parquet file, and the little that is kept of it, since there may be thousands."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np

from streampca.core.arrays import Array
from streampca.io.arrow import pa, pq
from streampca.io.readers.parquet_pages import SplicedFile, decoding_bytes, span_of
from streampca.sizes import SIZES
from streampca.storage.fetching import Span, Stream, lanes_for, most_held_bytes, overlapped
from streampca.storage.places import LocalPlace, Watched

BUFFER_BYTES = 1 << 16  # for each column. Without one, Arrow reads a whole column chunk at once.

_USUAL_PAGES_BYTES = 5 << 20  # for a page and a dictionary of about a megabyte each
_BYTES_A_CHUNK = 1000  # in a parsed footer, for each column of each row group
_MOST_RECENT, _RECENT_BYTES = 8, 1 << 22
_TAIL_BYTES = 1 << 16  # that Arrow reads at least, to find the footer


class RowGroup(NamedTuple):
    rows: int
    span: Span


class Extents(NamedTuple):
    """Where a file's row groups are, and the most that each leaf column takes in any of them.

    A small file's columns are not told apart, and so it has no `paths`.
    """

    groups: Sequence[RowGroup]
    tail: Span  # that is read for the footer
    paths: tuple[str, ...]
    stored: Array
    decoding: Array  # the memory for its pages

    @classmethod
    def of(cls, file: Watched, stored: Any) -> "Extents":
        """Measure a file, given its footer."""
        size = file.size
        groups = list(map(stored.row_group, range(stored.num_row_groups)))
        tail = max(size - max(stored.serialized_size + 8, _TAIL_BYTES), 0), size
        unpacked = sum(each.total_byte_size for each in groups)
        most_bytes = SIZES.small_parquet_bytes
        if len(groups) == 1 and size <= most_bytes and unpacked <= 4 * most_bytes:
            whole = RowGroup(groups[0].num_rows, (0, size))
            return cls([whole], tail, (), np.array([size]), np.array([2 * (unpacked + size)]))

        leaves, found = range(stored.num_columns), []
        most, largest = np.zeros((2, len(leaves)), np.int64), np.zeros(len(leaves), int)
        for at, group in enumerate(groups):
            chunks = map(group.column, leaves)
            table = [(*span_of(each), each.total_uncompressed_size) for each in chunks]
            starts, stops, whole_sizes = np.array(table, np.int64).reshape(-1, 3).T
            sizes = np.array([stops - starts, 2 * whole_sizes + stops - starts])
            largest[sizes[1] > most[1]] = at
            np.maximum(most, sizes, out=most)
            span = int(starts.min(initial=size)), int(stops.max(initial=0))
            found.append(RowGroup(group.num_rows, span))

        def measured(leaf: int) -> int:
            with file.place.open() as raw:
                chunk = groups[largest[leaf]].column(leaf)
                return decoding_bytes(raw, chunk, is_slow=file.place.most_requests > 1)

        # Where a column's largest chunk is large, its pages are measured, and stand for the rest.
        large, decoding = np.flatnonzero(most[1] > _USUAL_PAGES_BYTES).tolist(), most[1].copy()
        pages = list(overlapped(measured, large, file.place.most_requests if large[1:] else 1))
        decoding[large] = np.clip(pages, _USUAL_PAGES_BYTES, decoding[large])
        decoding += np.minimum(most[1], BUFFER_BYTES)
        paths = _shared(tuple(stored.schema.column(leaf).path for leaf in leaves))
        return cls(found, tail, paths, most[0], decoding)

    def leaves_of(self, names: Sequence[str], are_nested: bool) -> tuple[int, ...]:
        """Return the footer's numbers for some columns, or for the parts of a nested one."""
        if are_nested and names:
            inside = f"{names[0]}."
            return tuple(at for at, path in enumerate(self.paths) if f"{path}.".startswith(inside))
        numbers = {path: at for at, path in enumerate(self.paths)}
        return tuple(numbers[name] for name in names if name in numbers) if numbers else ()

    def decoding_bytes(self, leaves: Sequence[int]) -> int:
        """Return the memory for these columns' pages, and for this footer and the one before."""
        footers = 2 * _BYTES_A_CHUNK * len(self.groups) * len(self.paths)
        return footers + int((self.decoding[list(leaves)] if self.paths else self.decoding).sum())

    def stored_bytes(self, leaves: Sequence[int]) -> list[int]:
        return list((self.stored[list(leaves)] if self.paths else self.stored).tolist())

    def fetched_bytes(self, leaves: Sequence[int]) -> int:
        """Return the most that `opened` holds of these columns of one row group."""
        return most_held_bytes(self.stored_bytes(leaves))


@lru_cache(8)
def _shared(paths: tuple[str, ...]) -> tuple[str, ...]:
    return paths


# Each row group is a source of its own, and the footer describes them all.
_recent: dict[Watched, Any] = {}
_lock = threading.Lock()


def footer(file: Watched, raw: IO[bytes] | None = None) -> Any:
    """Return a file's parsed footer. It is read, from any open `raw`, unless it was lately."""
    if stored := _recent.get(file):
        return stored
    with opened(file, raw=raw) as parsed, _lock:
        _recent[file] = stored = parsed.metadata
        chunks = [each.num_row_groups * each.num_columns for each in _recent.values()]
        kept = _MOST_RECENT if sum(chunks) * _BYTES_A_CHUNK < _RECENT_BYTES else 2
        for old in list(_recent)[:-kept]:
            del _recent[old]
    return stored


def streams_of(stored: Any, groups: Iterable[int], leaves: Iterable[int]) -> Iterator[Stream]:
    """Yield what Arrow reads for each of these leaf columns in these row groups, given a footer."""
    for leaf in leaves:
        yield [span_of(stored.row_group(at).column(leaf)) for at in groups]


@contextmanager
def opened(
    file: Watched,
    stored: Any = None,
    streams: Iterable[Stream] = (),
    raw: IO[bytes] | None = None,
    skips: Sequence[tuple[int, int, int]] = (),
) -> Iterator[Any]:
    """Open a file for Arrow, which is going to read the `streams`.

    `stored` is its footer, and `raw` the file itself, if they are at hand. The pages in `skips`
    are left out, as by `SplicedFile`.
    """
    with ExitStack() as exits:
        if isinstance(place := file.place, LocalPlace) and not (raw or skips):
            raw = exits.enter_context(pa.OSFile(bytes(place.path)))
        raw = raw or exits.enter_context(place.open_for(() if skips else lanes_for(streams)))
        yield pq.ParquetFile(
            SplicedFile(raw, skips) if skips else raw,
            metadata=stored,
            buffer_size=0 if isinstance(raw, pa.BufferReader) else BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's year 9999 overflows
            page_checksum_verification=True,
        )
