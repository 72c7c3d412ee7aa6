"""The `Source` interface, through which every format is read, and what its subclasses share.

`Axes` flattens an array of any rank into the matrix that a source presents. `reading` and
`computing` translate other libraries' errors.
"""

import errno
import math
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Block, zeros
from streampca.errors import InputError, RunError, StreamPCAError
from streampca.findings import Finding, finding
from streampca.storage.places import LocalPlace, Watched
from streampca.stored import STAMP_KEYS

Rectangle = tuple[slice, slice]  # rows and columns
Read = Callable[[slice, slice, Array], Block]  # see `Source.open`
Stamp = Mapping[str, str]  # the ids of the model and the input that streampca made an array from

# These errors are the machine's rather than the file's, and may well be gone on the next run.
_TRANSIENT_ERRORS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}
_NO_ROOM_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

Box = tuple[slice, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    """Picklable description of a matrix, which opens its file in the process that reads it."""

    name: str  # for messages, as in "/X in data.h5"
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    chunks: tuple[int, int] | None = None  # to read any value of a chunk is to decode it all
    address: str | None = None  # of the file or store; None for an array in memory
    dataset: str | None = None
    watched: tuple[Watched, ...] = ()  # every file that the values depend on
    row_offset: int = 0  # how many rows of `name` come before these, for messages
    notes: tuple[Finding, ...] = ()  # warnings for the user
    stamp: Stamp = field(default_factory=dict)
    gaps: str = ""  # the stored values that stand for one, for messages
    cut: str = ""  # a digest of which stored rows it gives, unless it gives them all
    revised: int = 0  # the last `READING_REVISION` that changed its values

    # A process needs this much memory to load the libraries that only this format uses.
    import_bytes: ClassVar[int] = 0
    # A plain source lends its values as they are stored, so a long block takes little memory.
    is_plain: ClassVar[bool] = False

    @property
    def all_columns(self) -> slice:
        return slice(0, self.shape[1])

    @property
    def is_sparse(self) -> bool:
        return False

    @property
    def column_run(self) -> int:
        """Number of adjacent columns that cost as much to read as any one of them."""
        return self.shape[1]

    @property
    def is_remote(self) -> bool:
        """Whether reading it means waiting for requests."""
        return any(each.place.most_requests > 1 for each in self.watched)

    @property
    def is_costly(self) -> bool:
        """Whether reading it takes far longer than copying its values would."""
        return False

    @property
    def fetched_bytes(self) -> int:
        """The most that it fetches ahead once it is open, if it `is_remote`."""
        return sum(each.size for each in self.watched)

    def stored_row(self, row: int) -> int:
        """Return the position of `row` among the stored rows, counted from `row_offset`."""
        return row

    def needing(self, columns: Array) -> "Source":
        """Return a source that may skip the columns outside the mask `columns`.

        The values that it gives for those columns are arbitrary.
        """
        return self

    def counted(self) -> "Source":
        """Return a source whose row count is exact, computing the rows if need be."""
        return self

    def for_few_rows(self) -> "Source":
        """Return a source for scattered reads, which does not group small chunks by rows."""
        return self

    def most_values(self, rows: int) -> int:
        """Return the most values that a block of this many rows can store."""
        return rows * self.shape[1]

    def values_read(self, rows: int) -> int:
        """Return `most_values`, plus the values of columns read only for row totals or norms."""
        return self.most_values(rows)

    def band_rows(self, tile_rows: int) -> int:
        """Return the height of a band, the run of rows that is best read together.

        A band holds whole chunks. Where chunks are shorter than a tile, it is about as tall as a
        tile.
        """
        chunk_rows = self.chunks[0] if self.chunks else 1
        return chunk_rows * max(tile_rows // chunk_rows, 1)

    def read_rows(self, tile_rows: int) -> int:
        """Return the most rows that are worth reading at once."""
        return self.band_rows(tile_rows)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        """Return the size of the buffer for a read of up to `rows` rows.

        The read takes `columns` columns, or all of them by default.
        """
        return rows * (columns or self.shape[1]) * self.dtype.itemsize

    def library_bytes(self, rows: int) -> int:
        """Return the bytes allocated outside the buffer during a read of up to `rows` rows."""
        return 0

    def read_once(self, start: int, stop: int) -> Block:
        """Open the source, read the rows `start:stop`, and return them. Do not modify them."""
        with self.open() as read:
            buffer = zeros((self.buffer_bytes(stop - start),), np.uint8)
            return read(slice(start, stop), self.all_columns, buffer)

    @abstractmethod
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> AbstractContextManager[Read]:
        """Open the source for one thread, and yield a function `read(rows, columns, buffer)`.

        `read` returns that rectangle, sparse or dense in either memory order. `rows` lies within
        one band (see `band_rows`), and `buffer` is a flat uint8 array of at least `buffer_bytes`.
        The block returned is a view of the buffer or of the source's own memory: it must not be
        written to, and it is valid until the next read.

        `upcoming` promises that just those rectangles will be read, in that order, so that they can
        be fetched ahead.
        """

    def portable(self, start: int, stop: int) -> "Source":
        """Return an equivalent source for these rows that is cheap to send to a worker."""
        return self

    def portable_bytes(self, rows: int) -> int:
        """Return the bytes of data that `portable` embeds for this many rows."""
        return 0

    def common_fields(self, **changes: Any) -> dict[str, Any]:
        """Return the fields of `Source`, with `changes`, to build a source of the same array."""
        return {each.name: getattr(self, each.name) for each in fields(Source)} | changes

    def check_same_file(self) -> None:
        """Raise `InputError` if a local file differs from the one that the job began with.

        Meant as a quick check after reading, on the machine that read. Folders and URLs cost more
        to check, and are skipped.
        """
        for watched in self.watched:
            place = watched.place
            if isinstance(place, LocalPlace) and place.path.is_file() and watched.has_changed():
                raise InputError(
                    f"{place}, as seen from {socket.gethostname()}, is not the file that "
                    "the job began with. Give every worker the same file at the same path."
                )


@dataclass(frozen=True, kw_only=True, eq=False)
class View(Source):
    """Source that changes the rows of another, `stored`, as they are read."""

    stored: Source

    @property
    def is_sparse(self) -> bool:
        return self.stored.is_sparse

    @property
    def fetched_bytes(self) -> int:
        return self.stored.fetched_bytes

    def stored_row(self, row: int) -> int:
        return self.stored.stored_row(row)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return self.stored.buffer_bytes(rows)

    def band_rows(self, tile_rows: int) -> int:
        return self.stored.band_rows(tile_rows)

    def read_rows(self, tile_rows: int) -> int:
        return self.stored.read_rows(tile_rows)

    def portable(self, start: int, stop: int) -> Source:
        return replace(self, stored=self.stored.portable(start, stop))

    def portable_bytes(self, rows: int) -> int:
        return self.stored.portable_bytes(rows)


def innermost(source: Source) -> Source:
    """Return the source beneath all views."""
    return innermost(source.stored) if isinstance(source, View) else source


def with_innermost(source: Source, other: Source) -> Source:
    """Rebuild the views of `source` around `other`, in place of its innermost source."""
    if isinstance(source, View):
        return replace(source, stored=with_innermost(source.stored, other))
    return other


def shape_of(rows: slice, columns: slice) -> tuple[int, int]:
    return rows.stop - rows.start, columns.stop - columns.start


def split_rows(start: int, stop: int, step: int) -> Iterator[slice]:
    """Split the rows from `start` up to `stop` at every multiple of `step`."""
    for first in range(start - start % step, stop, step):
        yield slice(max(first, start), min(first + step, stop))


def aligned(n_bytes: int) -> int:
    """Round up to a multiple of 64 bytes, where the next array may start in a buffer."""
    return -(-n_bytes // 64) * 64


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Translate any library's error about a stored file into a `StreamPCAError`."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(
            f"{place} is not there, as seen from {socket.gethostname()}. Keep it in place while "
            "the job runs, at the same path on every worker."
        ) from error
    except PermissionError as error:
        raise InputError(f"{place} cannot be read: permission denied. Ask for access.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRORS:
            raise RunError(f"Reading {place} failed: {error}. Run the job again.") from error
        if isinstance(error, OSError) and error.errno in _NO_ROOM_ERRORS:
            raise RunError(
                f"The scratch copy of {place} does not fit on the output's disk. Make room, and "
                "run the same command again."
            ) from error
        cause = " ".join(str(error).split()).rstrip(".") or repr(error)
        raise InputError(
            f"{place} is truncated or corrupt: {cause}. Copy or write it again."
        ) from error


@contextmanager
def computing(name: str) -> Iterator[None]:
    """Translate a failure of a data frame's own library into an `InputError`."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{name} could not give its rows: {cause}. Check that its own library can read it."
        ) from error


def stamp_in(attributes: Mapping[str, Any]) -> Stamp:
    """Return the stamp that streampca left in an array's or a file's attributes, if any."""
    if "streampca_version" not in attributes:
        return {}
    found = {name: attributes[name] for name in STAMP_KEYS if name in attributes}
    return {
        key: text.decode() if isinstance(text, bytes) else str(text) for key, text in found.items()
    }


def unwritten_note(name: str, unwritten: int, total: int, fill: object) -> tuple[Finding, ...]:
    """Return the doubt about an array that lacks some chunks, or nothing if it has them all."""
    missing = (
        f"{unwritten:,} of {wording.count(total, 'chunk')} {'was' if unwritten == 1 else 'were'}"
    )
    return (finding("missing-chunks", input=name, missing=missing, fill=fill),) if unwritten else ()


def with_harmless_fill(
    notes: Iterable[Finding], markers: Collection[Any] | None = None
) -> tuple[Finding, ...]:
    """Turn doubts about missing chunks into facts: all, or those that read as NaN or `markers`."""

    def is_harmless(fill: Any) -> bool:
        return markers is None or fill != fill or fill in markers

    return tuple(
        each.as_fact()
        if each.name == "missing-chunks" and is_harmless(each.details["fill"])
        else each
        for each in notes
    )


@dataclass(frozen=True)
class Axes:
    """Flattening of an array into a matrix: `sample` axes to rows, the others to columns.

    Both groups of axes flatten in C order.
    """

    shape: tuple[int, ...]
    sample: tuple[int, ...] = (0,)

    @classmethod
    def chosen(
        cls,
        given: Sequence[int | str],
        shape: tuple[int, ...],
        dimensions: Sequence[str | None],
        name: str,
        may_be_all: bool = False,
    ) -> "Axes":
        """Resolve the numbers or names given to `--sample-axes`, or raise `InputError`."""
        sample = tuple(_axis(item, dimensions, name) for item in given)
        if len(set(sample)) < len(sample) or (len(sample) == len(shape) and not may_be_all):
            raise InputError(
                f"{name} has {len(shape)} axes. Name each at most once in --sample-axes, and "
                "leave at least one for the columns, unless --variables gives those."
            )
        return cls(shape, sample)

    @cached_property
    def others(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.sample)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """Axes in the matrix's order: the sample axes, then the others."""
        return self.sample + self.others

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """Position of each stored axis in `order`, which is the inverse permutation."""
        return tuple(self.order.index(axis) for axis in range(len(self.shape)))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.lengths(self.sample)), math.prod(self.lengths(self.others))

    def lengths(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def matrix_chunks(self, chunks: Sequence[int]) -> tuple[int, int]:
        """Return the shortest runs of rows and of columns that split no chunk."""

        def run(axes: tuple[int, ...]) -> int:
            while len(axes) > 1 and self.shape[axes[0]] == 1:
                axes = axes[1:]
            return max(chunks[axes[0]] * math.prod(self.lengths(axes[1:])), 1) if axes else 1

        return run(self.sample), run(self.others)

    def boxes(self, rows: slice, columns: slice) -> Iterator[tuple[tuple[slice, slice], Box]]:
        """Yield the boxes of the array that make up a rectangle of the matrix.

        Each item is a part of the rectangle, counted from its corner, and the box that holds that
        part, with its axes in `order`.
        """
        across = list(_boxes(columns.start, columns.stop, self.lengths(self.others), 0))
        for in_rows, row_box in _boxes(rows.start, rows.stop, self.lengths(self.sample), 0):
            for in_columns, column_box in across:
                yield (in_rows, in_columns), row_box + column_box


def _boxes(start: int, stop: int, shape: tuple[int, ...], done: int) -> Iterator[tuple[slice, Box]]:
    """Split a flat range of an array into boxes, and yield each after its span of the range.

    The range is the end of one slab, whole slabs, and the start of another. Spans are counted from
    `done`.
    """
    if not shape:
        yield slice(done, done + 1), ()
        return
    slab = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, slab)
        whole = (stop - start) // slab
        if whole and not within:
            length = whole * slab
            box = slice(index, index + whole), *(slice(0, side) for side in shape[1:])
            yield slice(done, done + length), box
        else:
            length = min(stop - start, slab - within)
            for span, box in _boxes(within, within + length, shape[1:], done):
                yield span, (slice(index, index + 1), *box)
        start, done = start + length, done + length


def _axis(item: int | str, dimensions: Sequence[str | None], name: str) -> int:
    """Return the number of the axis that `item` names or numbers, or raise `InputError`."""
    rank = len(dimensions)
    if item in dimensions:
        return dimensions.index(item)
    if str(item).removeprefix("-").isdecimal() and -rank <= int(item) < rank:
        return int(item) % rank
    known = [f"{axis} ({each})" if each else axis for axis, each in enumerate(dimensions)]
    raise InputError(
        f"{name} has no axis {item!r}. Give --sample-axes from among {wording.some(known)}."
    )
