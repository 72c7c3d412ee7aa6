"""This module reads Arrow's batches: where they are if they are in memory, or else as they come."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.io.readers.frames import arrow_columns
from streampca.io.readers.frames.arrow_columns import BYTES_A_BATCH_VALUE, ArrowTable, batch_rows
from streampca.io.readers.frames.batches import RecordBatches
from streampca.io.readers.frames.label_spill import LabelSpill
from streampca.io.readers.frames.typed import Taken
from streampca.io.readers.matrix import Rows
from streampca.io.readers.tables import arrow
from streampca.io.sources.files import FlatSource
from streampca.io.sources.memory import HeldSource
from streampca.io.sources.source import Read, Rectangle, computing
from streampca.io.sources.stack import BlockStream, Uncounted
from streampca.storage.disk import Scratch, writing
from streampca.storage.places import LocalPlace


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrowSource(HeldSource):
    """This source reads an Arrow table of just the columns that are `taken`."""

    taken: Taken

    def library_bytes(self, rows: int) -> int:
        return 24 * rows * self.shape[1]  # as its chunks are joined, cast and set side by side

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            part = self.array.slice(rows.start, rows.stop - rows.start).columns
            values = arrow_columns.matrix_of(part, self.taken, self.dtype, self.name, rows.start)
            block = carve(buffer, values.shape, self.dtype, "C" if self.taken.is_vectors else "F")
            block[...] = values
            return block[:, columns]

        yield read


def no_rows_note(name: str) -> str:
    return f"{name} has no rows. If it is a reader or a query's result, it can be read only once."


class ArrowFrame(ArrowTable):
    """This is a frame of any library. One that is not in memory is copied to scratch space."""

    def __init__(self, name: str, batches: RecordBatches) -> None:
        super().__init__(
            name, batches.schema, None if batches.table is None else len(batches.table)
        )
        self._batches = batches

    def vector_length(self, place: int) -> int:
        def columns() -> Iterator[Any]:
            yield from (batch.column(0) for batch in self._batches.peek(place))

        with self._explaining():
            return arrow_columns.first_length(self.schema.field(place).type, columns())

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        if (table := self._batches.table) is None:
            return self._converted(taken, label_places, scratch)
        source = ArrowSource(
            **self._source_fields(taken),
            shape=(len(table), taken.width),
            array=table.select(taken.places),
            taken=taken,
        )
        return Rows([source], [*self.range_labels(len(table)), *map(self._labels, label_places)])

    def once(self, taken: Taken) -> Uncounted | None:
        if self._batches.table is not None:
            return None
        blocks = (values for values, _ in self._blocks(taken, ()))
        return BlockStream(self.name_of(taken), taken.width, self.dtype(taken).itemsize, blocks)

    def _explaining(self) -> AbstractContextManager[None]:
        return computing(self.name)

    def _source_fields(self, taken: Taken) -> dict[str, Any]:
        dataset = self.dataset(taken)
        return {"name": self.name_of(taken), "dtype": self.dtype(taken), "dataset": dataset}

    def _converted(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        scratch.reserve(self.name, BYTES_A_BATCH_VALUE * batch_rows(taken) * taken.width, 1)
        folder = scratch.new_folder()
        with writing(f"A scratch copy of {self.name}"), (folder / "values").open("wb") as file:
            spill = LabelSpill(folder / "labels", [*map(self.label_name, label_places)], self.name)
            for values, labels in self._blocks(taken, label_places):
                file.write(np.ascontiguousarray(values).data)
                spill.write(labels, len(values))
        source = FlatSource(
            **self._source_fields(taken),
            shape=(spill.rows, taken.width),
            notes=() if spill.rows else (no_rows_note(self.name),),
            place=LocalPlace.of(folder / "values"),
            offset=0,
        )
        return Rows([source], [*self.range_labels(spill.rows), *spill.labels()])

    def _blocks(self, taken: Taken, label_places: Sequence[int]) -> Iterator[tuple[Array, Any]]:
        """Yield a few rows at a time: their values, and their labels as Arrow's columns."""
        places = list(dict.fromkeys([*taken.places, *label_places]))
        name, dtype, step, row = self.name_of(taken), self.dtype(taken), batch_rows(taken), 0
        with self._explaining():
            for batch in self._batches.take(places, step):
                for start in range(0, len(batch), step):
                    columns = batch.slice(start, step).columns
                    data = columns[: len(taken.places)]
                    values = arrow_columns.matrix_of(data, taken, dtype, name, row)
                    yield values, [columns[places.index(place)] for place in label_places]
                    row += len(values)

    def _labels(self, place: int) -> Labels:
        column, name = self._batches.table.column(place), self.label_name(place)

        def columns() -> Iterator[Any]:
            for chunk in column.chunks:
                starts = range(0, len(chunk), LABELS_AT_ONCE)
                yield from (chunk.slice(start, LABELS_AT_ONCE) for start in starts)

        are_categories = self.fields[place].holds == "categories"
        return arrow.labels(name, column.type, len(column), columns, self.name, are_categories)
