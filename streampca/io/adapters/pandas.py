"""The adapter for pandas. A frame is read where it is, with its index's levels as row labels."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.io import spelling
from streampca.io.adapters import arrays
from streampca.io.labelled import (
    NUMBERS,
    SPARK_VECTOR,
    VECTORS,
    Field,
    LabelledArray,
    Request,
    Rows,
    Table,
    Taken,
    column_name,
)
from streampca.io.objects import Results, label_values
from streampca.io.sources.memory import HeldSource
from streampca.io.sources.source import Read, Rectangle
from streampca.io.spelling import MISSING, no_number
from streampca.io.writers.writer import unique_names
from streampca.storage.disk import Scratch

_KINDS = {"b": NUMBERS, "i": NUMBERS, "u": NUMBERS, "f": NUMBERS, "M": "times", "m": "times"}
_CELLS_AT_ONCE, _CELLS_GLANCED_AT = 1024, 256


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    """Describe a frame, a series of vectors or a list of named series as a table."""
    if isinstance(value, list | tuple):
        if not is_default(value[0].index):
            return PandasTable(name, sys.modules["pandas"].DataFrame(list(value))).as_array()
    elif (table := PandasTable(name, _as_frame(value))).vectors or value.ndim > 1:
        return table.as_array()
    return arrays.describe(value, name, request, client)


def wrap(value: Any, results: Results) -> Any:
    """Return a frame with the index of `value`, its columns that are labels, and the results."""
    if isinstance(value, list | tuple):
        value = sys.modules["pandas"].DataFrame(list(value))
    frame, columns, kept = _as_frame(value), results.as_columns(), results.kept
    if results.is_turned:  # of which only some columns are samples, which the first label names
        frame = frame.T[frame.columns.map(column_name).isin(results.labels[0].values())]
        kept = None
    places = {column_name(name): at for at, name in enumerate(frame.columns)}
    in_index = {*level_names(frame.index), "obs_names"} - places.keys()
    labels = [each for each in results.labels if each.name not in in_index]
    rows = slice(None) if kept is None else kept
    own = [
        frame.iloc[rows, places[each.name]].array if each.name in places else label_values(each)
        for each in labels
    ]
    names = unique_names((each.name for each in labels), list(columns))
    all_columns = {**dict(zip(names, own, strict=True)), **columns}
    return sys.modules["pandas"].DataFrame(all_columns, frame.index[rows])


def _as_frame(value: Any) -> Any:
    return value if value.ndim > 1 else value.to_frame()


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameSource(HeldSource):
    """The columns that are `taken` of a pandas frame, which is its `array`."""

    taken: Taken

    def library_bytes(self, rows: int) -> int:
        """Allow for three float64 copies of a block, as pandas slices and converts it."""
        return 24 * rows * self.shape[1]

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows, None if self.taken.is_vectors else columns)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        places = np.array(self.taken.places)
        is_text = np.array([each.kind in "OU" for each in self.array.dtypes.to_numpy()[places]])

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            part = self.array.iloc[rows].iloc[:, places[columns]]
            block = carve(buffer, part.shape, self.dtype, "F")
            if not is_text[columns].any():
                block[...] = part.to_numpy(self.dtype, na_value=np.nan)
                return block
            try:
                is_gap = (part.isna() | part.isin(MISSING)).to_numpy(bool)
                block[...] = np.where(is_gap, np.nan, part.to_numpy(object))
            except (TypeError, ValueError) as error:
                raise no_number(self.name, error) from error
            return block

        yield self._read_vectors if self.taken.is_vectors else read

    def _read_vectors(self, rows: slice, columns: slice, buffer: Array) -> Array:
        from streampca.io.arrow import matrix_of, pa

        cells = self.array.iloc[rows, self.taken.places[0]]
        block, first = carve(buffer, (len(cells), self.shape[1]), self.dtype), rows.start
        try:
            column = pa.array(list(map(_plain_vector, cells)), from_pandas=True)
            is_blank = column.null_count == len(column)
            block[...] = (
                np.nan
                if is_blank
                else matrix_of([column], self.taken, self.dtype, self.name, self.row_offset + first)
            )
        except (pa.ArrowException, AttributeError) as error:
            raise InputError(
                f"{self.name} holds something other than vectors of one type, at or after row "
                f"{self.row_offset + first} (counting from 0). Make them alike."
            ) from error
        return block[:, columns]


class PandasTable(Table):
    """A pandas frame. `cells` holds the first value of each column of objects."""

    def __init__(self, name: str, frame: Any, cells: dict[int, Any] | None = None) -> None:
        self.name, self.rows, self._frame = name, len(frame), frame
        cells = first_cells(frame) if cells is None else cells
        self._vectors = {at: cell for at, cell in cells.items() if vector_length(cell)}
        self.fields = [
            Field(column_name(label), VECTORS if at in self._vectors else _holds(dtype))
            for at, (label, dtype) in enumerate(frame.dtypes.items())
        ]
        self.index_names = [] if is_default(frame.index) else level_names(frame.index)

    def vector_length(self, place: int) -> int:
        if place in self._vectors:
            return vector_length(self._vectors[place])
        return spelling.vector_length(self.first_texts([place])[0], is_named=True)

    def first_texts(self, places: Sequence[int]) -> list[list[str]]:
        return first_texts(self._frame.iloc[:_CELLS_GLANCED_AT, list(places)])

    def dtype(self, taken: Taken) -> np.dtype[Any]:
        kinds = self._frame.dtypes.iloc[list(taken.places)]
        if taken.is_vectors:
            kinds = [getattr(self._vectors.get(taken.places[0]), "dtype", None)]
        is_short = all(kind in (np.float16, np.float32) for kind in kinds)
        return np.dtype(np.float32 if is_short else np.float64)

    def source_fields(self, taken: Taken) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype(taken), "dataset": self.dataset(taken)}

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        frame, shape = self._frame, (len(self._frame), taken.width)
        source = FrameSource(**self.source_fields(taken), shape=shape, array=frame, taken=taken)
        levels = enumerate(self.index_names)
        labels = [series_labels(frame.index.get_level_values(at), name) for at, name in levels]
        labels += [series_labels(frame.iloc[:, at], self.fields[at].name) for at in label_places]
        return Rows([source], labels)


def object_places(frame: Any) -> list[int]:
    """Return the places of the columns whose type does not say whether they hold vectors."""
    names = map(str, frame.dtypes)
    return [at for at, name in enumerate(names) if name == "object" or "list<" in name]


def first_cells(frame: Any) -> dict[int, Any]:
    """Return the first value that is there in each of those columns."""
    cells = {}
    for at in object_places(frame):
        for start in range(0, len(frame), _CELLS_AT_ONCE):
            if len(present := frame.iloc[start : start + _CELLS_AT_ONCE, at].dropna()):
                cells[at] = _plain_vector(present.iloc[0])
                break
    return cells


def first_texts(frame: Any) -> list[list[str]]:
    """Return the first values that are there in each column, as text. Categories give none."""
    columns = (each for _, each in frame.iloc[:_CELLS_GLANCED_AT].items())
    return [[] if each.dtype.name == "category" else [*map(str, each.dropna())] for each in columns]


def vector_length(cell: Any) -> int:
    """Return the length of a cell that is a vector of numbers, or else 0."""
    if isinstance(cell, dict) and cell.keys() == {*SPARK_VECTOR}:
        return len(cell["values"]) if cell["type"] else int(cell["size"])
    is_sequence = isinstance(cell, list | tuple) or (
        isinstance(cell, np.ndarray) and cell.ndim == 1
    )
    return len(cell) if is_sequence and all(isinstance(each, Real) for each in cell) else 0


def level_names(index: Any) -> list[str]:
    unnamed = ["index"] if index.nlevels == 1 else [f"level_{n}" for n in range(index.nlevels)]
    return [str(name or default) for name, default in zip(index.names, unnamed, strict=True)]


def is_default(index: Any) -> bool:
    """Tell whether this is the index that pandas makes up where it is given none."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def series_labels(series: Any, name: str) -> Labels:
    """Return a pandas series or index as labels, masked where its values are missing."""
    if series.dtype.kind == "M":
        if hasattr(series.dtype, "pyarrow_dtype"):
            series = series.array.__arrow_array__().to_pandas(date_as_object=False)
        zone = getattr(series.dtype, "tz", None)
        return Labels.of(name, series.to_numpy(f"M8[{series.array.unit}]"), zone=zone and str(zone))
    absent = np.asarray(series.isna())
    if base := getattr(series.dtype, "numpy_dtype", None):  # a nullable number, or a string
        is_number = base.kind in "biuf"
        values = series.to_numpy(base, na_value=0) if is_number else series.to_numpy(object)
    else:
        values = np.asarray(series)
    values = np.ma.array(values, mask=absent) if absent.any() else values
    return Labels.of(name, values, are_categories=series.dtype.name == "category")


def _holds(dtype: Any) -> str:
    return _KINDS.get(dtype.kind, "text or other objects")


def _plain_vector(cell: Any) -> Any:
    return cell.toArray() if hasattr(cell, "toArray") else cell  # as Spark's `toPandas` gives it
