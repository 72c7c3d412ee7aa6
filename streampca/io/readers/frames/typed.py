"""In a table whose columns have types, the data is its number columns or one column of vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.errors import InputError
from streampca.io.readers import catalog
from streampca.io.readers.catalog import Listed
from streampca.io.readers.matrix import ROW_LABELS, Matrix, Reading, Rows
from streampca.io.readers.tables.table import (
    NUMBERS,
    Field,
    check_table_options,
    labelling,
    table_matrix,
)
from streampca.io.sources.stack import Uncounted
from streampca.io.sources.views import selected
from streampca.storage.disk import Scratch

VECTORS = "lists of numbers"
SPARK_VECTOR = ("type", "size", "indices", "values")  # the fields of one, dense or sparse
_MOST_COLUMNS_UNCOUNTED = 4096  # past this, the count of rows chooses the route


class Taken(NamedTuple):
    """These are the columns that hold the data: some of numbers, or one of vectors."""

    places: tuple[int, ...]
    width: int
    is_vectors: bool = False


class TypedTable(ABC):
    """A typed table is a file or a frame. It chooses and describes its data, and reads that."""

    name: str
    rows: int | None
    fields: Sequence[Field]
    index_names: Sequence[str] = ()  # of the row labels that `read` gives unasked
    prefers_numbers = False  # where vectors could be the data too

    @abstractmethod
    def vector_length(self, place: int) -> int:
        """Return the length of the first vector in a column, or 0 if all are null."""

    @abstractmethod
    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows: ...

    def once(self, taken: Taken) -> Uncounted | None:
        """Return the rows for a single pass, if that is cheaper than `read`."""
        return None

    def dtype(self, taken: Taken) -> np.dtype[np.floating]:
        return np.dtype(np.float64)

    @property
    def vectors(self) -> dict[str, int]:
        """These are the places of the columns of vectors, by their names."""
        return {each.name: at for at, each in enumerate(self.fields) if each.holds == VECTORS}

    def listing(self, encoding: str = "") -> list[Listed]:
        listed = [Listed.of_table("/", self.rows, self.fields, encoding)]
        for name, place in self.vectors.items():
            taken = Taken((place,), self.vector_length(place), True)
            entry = Listed.of(name, (), self.dtype(taken))
            listed.append(replace(entry, shape=(self.rows, taken.width)))
        return listed

    def dataset(self, taken: Taken) -> str | None:
        """Name what is read, as a model records it."""
        if taken.is_vectors:
            return f"/{self.fields[taken.places[0]].name}"
        return "/" if self.vectors else None

    def matrix(self, reading: Reading) -> Matrix:
        column = self._chosen_vectors(reading)
        matrix = self._of_numbers(reading) if column is None else self._of_vectors(column, reading)
        return replace(matrix, takes_dataset=bool(self.vectors))

    def _chosen_vectors(self, reading: Reading) -> str | None:
        """Return the column of vectors to read, or None to read the number columns."""
        options, vectors = reading.options, self.vectors
        asked = options.columns if options.columns and len(options.columns) == 1 else ()
        for name in (options.dataset, *asked, reading.preferred):
            if name == "/" or (isinstance(name, str) and name.lstrip("/") in vectors):
                return name.lstrip("/") or None
        if options.dataset and vectors:
            raise catalog.not_found(options.dataset, self.listing(), self.name)
        aside = {options.id_column, *reading.named, *reading.carried, *(options.exclude or ())}
        numbers = [each.name for each in self.fields if each.holds == NUMBERS]
        numbers = [name for name in numbers if name not in aside]
        lengths = {
            name: self.vector_length(at) for name, at in vectors.items() if name not in aside
        }
        if reading.width and numbers:  # a model's vectors have its length
            lengths = {name: length for name, length in lengths.items() if length == reading.width}
        if not lengths or (numbers and options.columns and self.prefers_numbers):
            return None
        if set(options.columns or ()) & set(numbers):
            return None
        if len(lengths) == 1 and (not numbers or max(lengths.values()) > 4 * len(numbers)):
            return next(iter(lengths))
        if numbers and self.prefers_numbers:
            return None
        raise InputError(
            f"{self.name} holds more than one thing that could be the data. Name a column of lists "
            f"with --dataset ({wording.some(list(lengths))}), or give --dataset / for the number "
            "columns."
        )

    def _of_numbers(self, reading: Reading) -> Matrix:
        def taken(places: Array) -> Taken:
            return Taken(tuple(places.tolist()), len(places))

        def read(places: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
            return self.read(taken(places), label_places, scratch)

        matrix = table_matrix(
            self.name, self.fields, self.rows, read, reading, index_names=self.index_names
        )
        if matrix.is_turned:
            return matrix
        return replace(matrix, once=lambda places: self._once_if_narrow(taken(places)))

    def _of_vectors(self, column: str, reading: Reading) -> Matrix:
        name, place = f"{column} in {self.name.replace('The ', 'the ', 1)}", self.vectors[column]
        check_table_options(name, reading)
        if not (width := self.vector_length(place)):
            raise InputError(f"{name} has no values. Give a table that has some.")
        names, taken = [each.name for each in self.fields], Taken((place,), width, True)
        index_only = [each for each in self.index_names if each not in names]
        named, per_row = labelling(names + index_only, self.name, reading)
        own = [at for at, each in enumerate(self.fields) if each.holds == ROW_LABELS]
        labels = sorted({*own, *(at for at in named if at < len(names))})
        compared = {each.label for each in per_row.get("where", ())}
        known = column, *(names[at] for at in labels), *reading.aside
        unread = [repr(each) for each in names if each not in known]
        note = (
            f"{wording.count(len(unread), 'column')} beside the lists in {column!r} "
            f"{'is' if len(unread) == 1 else 'are'} left out: {wording.some(unread)}. --carry "
            "takes them to the scores."
        )
        labels += [at for at, each in enumerate(names) if each in compared and at not in labels]

        def read(places: Array, scratch: Scratch) -> Rows:
            rows = self.read(taken, labels, scratch)
            return replace(rows, sources=[selected(source, places) for source in rows.sources])

        def once(places: Array) -> Uncounted | None:
            return self._once_if_narrow(taken) if np.array_equal(places, range(width)) else None

        return Matrix(
            name=name,
            rows=self.rows,
            columns=Columns(width),
            layout=f"rows are the table's rows; columns are the {width:,} values of {column!r}",
            read=read,
            once=once,
            per_row=per_row,
            own_labels=[*self.index_names, *(names[at] for at in own)],
            known_labels=[each for each in names + index_only if each != column],
            alias=column,
            notes=(note,) if unread else (),
        )

    def _once_if_narrow(self, taken: Taken) -> Uncounted | None:
        return self.once(taken) if taken.width <= _MOST_COLUMNS_UNCOUNTED else None
