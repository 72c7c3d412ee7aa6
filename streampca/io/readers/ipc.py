"""The reader of Arrow's IPC files, which Feather's are too, and its stored streams."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from streampca.io.adapters.arrow import ArrowFrame, RecordBatches
from streampca.io.arrow import BYTES_A_BATCH_VALUE, batch_rows, pa
from streampca.io.labelled import LabelledArray, Listed, Request, Rows, Taken
from streampca.io.readers.ipc_sizes import unpacked_bytes
from streampca.io.sources.source import reading
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Place, Watched

_MOST_BYTES_GLANCED_AT = 1 << 25


def list_arrays(place: Place) -> list[Listed]:
    return _IpcTable(place).listing("Arrow")


def read(place: Place, request: Request) -> LabelledArray:
    return _IpcTable(place).as_array()


class _StoredBatches(RecordBatches):
    """A file's record batches. A local file is mapped, since one batch may be all of it."""

    def __init__(self, place: Place) -> None:
        self._place = place
        with self._opened() as (reader, _):
            self.schema = reader.schema

    def take(self, places: Sequence[int], rows: int) -> Iterator[Any]:
        stored = sorted(set(places))
        with self._opened(stored) as (reader, pages):
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in (
                map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            ):
                batch.validate()
                for column in filter(_is_dictionary, batch.columns):
                    column.dictionary.validate(full=True)
                wanted = batch.select(np.searchsorted(stored, places).tolist())
                for start in range(0, len(batch), rows):
                    yield _validated(wanted.slice(start, rows))
                    if pages:  # or they would count as resident
                        pages.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def _opened(self, places: Sequence[int] = ()) -> Iterator[tuple[Any, mmap.mmap | None]]:
        """Open a reader, which decompresses only the columns at `places` if any are given."""
        options = pa.ipc.IpcReadOptions(included_fields=list(places), use_threads=False)
        with self._place.open() as file:
            opener = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
            file.seek(0)
            if isinstance(self._place, LocalPlace) and hasattr(mmap, "MADV_DONTNEED"):
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                yield opener(pa.py_buffer(pages), options=options), pages
            else:
                yield opener(file, options=options), None


def _is_dictionary(column: Any) -> bool:
    return bool(pa.types.is_dictionary(column.type))


def _validated(batch: Any) -> Any:
    """Check a few rows' offsets, which Arrow would otherwise follow out of the file.

    A dictionary is checked once for its whole batch, and its indices as they are looked up.
    """
    for column in batch.columns:
        (column.indices if _is_dictionary(column) else column).validate(full=True)
    return batch


class _IpcTable(ArrowFrame):
    """A frame that is a file, by which a checkpoint and a model know its rows."""

    def __init__(self, place: Place) -> None:
        self._file = Watched.of(place)
        super().__init__(str(place), _StoredBatches(place))

    @cached_property
    def _unpacked_bytes(self) -> list[int]:
        with self._explaining(), self._file.place.open() as file:
            return unpacked_bytes(file, self.schema)

    def first_cells(self, places: Sequence[int]) -> list[Any]:
        """Pass over the largest columns, if unpacking them all would take much memory."""
        by_size = sorted(places, key=self._unpacked_bytes.__getitem__)
        totals = np.cumsum([self._unpacked_bytes[at] for at in by_size])
        small = by_size[: totals.searchsorted(_MOST_BYTES_GLANCED_AT)]
        found = dict(zip(small, super().first_cells(small) if small else (), strict=False))
        return [found.get(at, pa.nulls(0)) for at in places]

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        held = sum(self._unpacked_bytes[at] for at in {*taken.places, *label_places})
        scratch.reserve(self.name, held + BYTES_A_BATCH_VALUE * batch_rows(taken) * taken.width, 1)
        return super().read(taken, label_places, scratch)

    def once(self, taken: Taken) -> None:
        return None

    def _explaining(self) -> AbstractContextManager[None]:
        return reading(self.name)

    def _source_fields(self, taken: Taken) -> dict[str, Any]:
        stored = {"address": self._file.place.address, "watched": (self._file,)}
        return super()._source_fields(taken) | stored
