"""What every format provides."""

import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, zeros
from streampca.errors import InputError, RunError, StreamPCAError
from streampca.sources.places import LocalPlace, Watched

# read(rows, columns, buffer) returns that rectangle, in either memory order.
#
# `rows` lies within one band (see `Source.band_rows`). `buffer` is a flat uint8
# array of at least `Source.buffer_bytes`. The block returned is a view of it or of the source's
# own memory: it must not be written to, and it is valid until the next read.
Read = Callable[[slice, slice, Array], Array]

# What an array that streampca wrote says of where it came from.
Stamp = Mapping[str, str]

# Errors of the machine rather than of the file, which may well be gone on the next run.
_PASSING_ERRORS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    """A 2-D array: a picklable description, which opens its file wherever it is read."""

    name: str  # for messages, as in "/X in data.h5"
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    chunks: tuple[int, int] | None = None  # to read any value of a chunk is to decode it all
    address: str | None = None  # of the file or store; None for an array in memory
    dataset: str | None = None
    watched: tuple[Watched, ...] = ()  # all that the values depend on
    row_offset: int = 0  # where `name` has rows before these, for messages
    notes: tuple[str, ...] = ()  # warnings for the user
    stamp: Stamp = field(default_factory=dict)

    @property
    def all_columns(self) -> slice:
        return slice(0, self.shape[1])

    def band_rows(self, tile_rows: int) -> int:
        """Rows best read together: whole chunks, and about a tile where the chunks are shorter."""
        chunk_rows = self.chunks[0] if self.chunks else 1
        return chunk_rows * max(tile_rows // chunk_rows, 1)

    def buffer_bytes(self, rows: int) -> int:
        """The buffer that a read of up to `rows` rows needs from its caller."""
        return rows * self.shape[1] * self.dtype.itemsize

    def library_bytes(self, rows: int) -> int:
        """What libraries allocate during such a read, outside that buffer."""
        return 0

    def head(self, rows: int) -> Array:
        """The first few rows, which must lie within one band."""
        with self.open() as read:
            buffer = zeros((self.buffer_bytes(rows),), np.uint8)
            return read(slice(0, rows), self.all_columns, buffer)

    @abstractmethod
    def open(self, upcoming: Iterable[slice] | None = None) -> AbstractContextManager[Read]:
        """A reader for one thread.

        `upcoming` promises that just those rows will be read, in that order and with all their
        columns, so that they can be fetched ahead.
        """

    def portable(self, start: int, stop: int) -> "Source":
        """A source that reads these rows alike, and is cheap to send to another process."""
        return self

    def portable_bytes(self, rows: int) -> int:
        """The values that `portable` has to carry along."""
        return 0

    def check_same_file(self) -> None:
        """A quick check after reading, where the reading was done. Folders and URLs cost more."""
        for watched in self.watched:
            if (
                isinstance(watched.place, LocalPlace)
                and watched.place.is_file()
                and watched.has_changed()
            ):
                raise InputError(
                    f"{watched.place}, as seen from {socket.gethostname()}, is not the file that "
                    "the job began with. Give every worker the same file at the same path."
                )


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn whatever a library raises about a stored file into one of our errors."""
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
        if isinstance(error, OSError) and error.errno in _PASSING_ERRORS:
            raise RunError(f"Reading {place} failed: {error}. Run the job again.") from error
        raise InputError(
            f"{place} is truncated or corrupt: {str(error).rstrip('.') or repr(error)}. "
            "Copy or write it again."
        ) from error


def stamp_in(attributes: Mapping[str, Any]) -> Stamp:
    """The stamp among the attributes of an array, or of the file that holds it."""
    if "streampca_version" not in attributes:
        return {}
    return {name: str(attributes[name]) for name in ("model_id", "input_id") if name in attributes}


def unwritten_note(name: str, unwritten: int, total: int, fill: object) -> tuple[str, ...]:
    if not unwritten:
        return ()
    return (
        f"{name}: {unwritten:,} of {wording.count(total, 'chunk')} "
        f"{'was' if unwritten == 1 else 'were'} never written or went missing, and read as the "
        f"fill value {fill}. If you do not expect that, the data is incomplete.",
    )
