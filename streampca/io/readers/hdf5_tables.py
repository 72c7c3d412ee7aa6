"""Tables in HDF5: compound datasets, and both formats of pandas' `HDFStore`."""

import math
import pickletools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, carve
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import (
    NUMBERS,
    ROW_LABELS,
    Field,
    LabelledArray,
    Listed,
    Rows,
    Table,
    Taken,
    column_name,
)
from streampca.io.readers.hdf5_storage import StorageInfo, examine, is_set, open_file, read_rows
from streampca.io.sources.source import Read, Rectangle, Source, reading
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, Watched

_LIBRARY_BYTES = 6_000_000
_PICKLED, _CATEGORIES = "pickled objects", "categories"


@dataclass(frozen=True)
class _Column:
    """One value of each record of a dataset, or of each row of a plain dataset.

    `holds` says what kind of values it has, as in `Field`.
    """

    name: str
    holds: str
    dataset: str
    dtype: np.dtype[Any]
    field: str | None = None
    element: int = 0  # its flat position, where the field or the row is an array
    times: np.dtype[Any] | None = None  # the type of the times that its integers stand for


@dataclass(frozen=True, kw_only=True, eq=False)
class RecordSource(Source):
    """A table's columns of numbers, gathered from the datasets that hold them.

    `record_bytes` is the size of one row of all those datasets together, and `stored_chunk_bytes`
    is that of their largest chunk.
    """

    place: Place
    columns: tuple[_Column, ...]
    record_bytes: int
    stored_chunk_bytes: int

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        """Return the size of whole rows, since all columns are read however few are wanted."""
        return super().buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        """Allow for three copies of the records as they are gathered, and for decoding a chunk.

        HDF5 takes four times a chunk's size to decode it, as `Hdf5Source.library_bytes` explains.
        """
        return 3 * rows * self.record_bytes + 4 * self.stored_chunk_bytes + _LIBRARY_BYTES

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        parts: dict[str, dict[str | None, list[tuple[int, int]]]] = defaultdict(dict)
        for position, each in enumerate(self.columns):
            parts[each.dataset].setdefault(each.field, []).append((position, each.element))

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype)
            for path, fields in parts.items():
                with reading(self.name):
                    records = read_rows(file[path], rows, [each for each in fields if each])
                for field, pairs in fields.items():
                    positions, elements = map(list, zip(*pairs, strict=True))
                    values = records if field is None else records[field]
                    block[:, positions] = values.reshape(len(block), -1)[:, elements]
            return block[:, columns]

        with open_file(self.place) as file:
            yield read


class Hdf5Table(Table):
    """A compound dataset or the group of a pandas frame, with its columns in order."""

    rows: int

    def __init__(self, store: Store, node: Node, rows: int, columns: Sequence[_Column]) -> None:
        self.store, self.node, self.columns = store, node, columns
        self.name, self.rows = store.name_of(node), rows
        self.fields = [Field(column.name, column.holds) for column in columns]

    def holds(self, path: str) -> bool:
        """Tell whether the array at `path` is one of the parts of this pandas frame."""
        inside = path.removeprefix(f"{self.node.path}/")
        return inside != path and ("/" not in inside or inside.startswith(("_i_", "meta/")))

    def listed(self, arrays: Sequence[Listed]) -> Listed:
        """Describe this pandas frame as one entry of a listing."""
        return Listed.of_table(self.node.path, self.rows, self.fields, "pandas")

    def described(self) -> LabelledArray:
        """Describe the table, with its attributes and the arrays at its file's root."""
        store, self._watched = self.store, Watched.of(self.store.place)
        unnamed = [each.name for each in self.columns if each.name.startswith("values_block_")]
        note = finding("pickled-names", input=self.name, names=wording.some(unnamed, 3))

        def find(name: str, along: object) -> Labels | None:
            return store.labels(node) if (node := store.array(join_path("", name))) else None

        notes = (note,) if unnamed else ()
        return self.as_array(attributes=self.node.attributes, find=find, notes=notes)

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        labels = [self._labels(self.columns[place]) for place in label_places]
        for each in labels:  # refuse unreadable labels now, not after the fit
            next(each.blocks(), None)
        columns = tuple(self.columns[place] for place in taken.places)
        return Rows([self._source(self.name, columns, self._watched)], labels)

    def _source(self, name: str, columns: tuple[_Column, ...], watched: Watched) -> Source:
        """Return a source of these columns, and refuse a table that is linked from another file."""
        place, storage = self.store.place, StorageInfo()
        with open_file(place) as file:
            datasets = [file[path] for path in dict.fromkeys(each.dataset for each in columns)]
            for dataset in datasets:
                if dataset.file.filename != file.filename:
                    raise InputError(
                        f"{name} is a link to a table in another file. Give that file."
                    )
                examine(dataset, place, storage)
            record_bytes = sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in datasets)
        return RecordSource(
            name=name,
            shape=(self.rows, len(columns)),
            dtype=np.result_type(*{column.dtype for column in columns}),
            chunks=(storage.chunk_rows, len(columns)) if storage.chunk_bytes else None,
            address=place.address,
            dataset=self.node.path,
            watched=(watched, *storage.watched),
            notes=tuple(storage.notes),
            place=place,
            columns=columns,
            record_bytes=record_bytes,
            stored_chunk_bytes=storage.chunk_bytes,
        )

    def _labels(self, column: _Column) -> Labels:
        """Return a column as labels. Pickles and bare category codes are refused when read."""
        store = self.store

        def blocks() -> Iterator[Array]:
            if column.holds == _PICKLED:
                raise InputError(
                    f"The column {column.name!r} of {store.name_of(self.node)} is pickled, and so "
                    "is never read. Write the frame again with format='table'."
                )
            if column.holds == _CATEGORIES:
                raise InputError(
                    f"The column {column.name!r} of {store.name_of(self.node)} holds only the "
                    "codes of categories. Write it as text, or give --id-column another."
                )
            for block in stored.blocks():
                values = block.reshape(len(block), -1)[:, column.element]
                yield values.view(column.times) if column.times else values

        dtype = np.dtype([(column.field, column.dtype)]) if column.field else column.dtype
        stored = store.labels(Node(column.dataset, shape=(self.rows,), dtype=dtype), column.field)
        return replace(stored, name=column.name, dtype=column.times or stored.dtype, blocks=blocks)


def table_at(store: Store, node: Node) -> LabelledArray | None:
    """Describe the table at `node`, or return None if there is none.

    A pandas frame may be named by its group, or by the dataset `table` inside that.
    """
    parent = store.node(node.parent or "/") if node.name == "table" else None
    table = pandas_frame(store, parent or node)
    if table is None and node.dtype.names and node.shape and len(node.shape) == 1:
        table = Hdf5Table(store, node, node.shape[0], compound_columns(node.path, node.dtype))
    return table.described() if table else None


def compound_columns(path: str, dtype: np.dtype[Any]) -> list[_Column]:
    """Return a column for each field of `dtype`, or for each element if the field is an array."""
    columns = []
    for name in dtype.names or ():
        base, count = dtype[name].base, math.prod(dtype[name].shape)
        for element in range(count):
            label = f"{name}[{element}]" if dtype[name].shape else name
            columns.append(_Column(label, _holds(base), path, base, name, element))
    return columns


def pandas_frame(store: Store, group: Node) -> Hdf5Table | None:
    """Return the frame that pandas stored in `group`, or None if it has none or an empty one."""
    kind = group.text("pandas_type")
    if kind == "frame_table" and (table := store.array(join_path(group.path, "table"))):
        if not table.dtype.names:
            raise InputError(
                f"{store.name_of(group)} has a column of a type that h5py cannot read, such as "
                "datetime.date. Write it again with datetime64."
            )
        return Hdf5Table(
            store, group, (table.shape or (0,))[0], _table_columns(store, group, table)
        )
    if kind == "frame":
        return _fixed_frame(store, group)
    return None


def _holds(dtype: np.dtype[Any], kind: str | None = None) -> str:
    """Say what a column holds. `kind` is pandas' word for what its values stand for."""
    if kind and kind.startswith(("datetime", "timedelta", "date", "period")):
        return "times"
    is_enumerated = "enum" in (dtype.metadata or {}) and dtype.kind != "b"
    if kind == "category" or is_enumerated:
        return _CATEGORIES
    return NUMBERS if dtype.kind in "biuf" else "text" if dtype.kind in "SUO" else "other values"


def _times(kind: str | None) -> np.dtype[Any] | None:
    """Return the type that a `kind` such as "datetime64[us, UTC]" names, or None if not a time."""
    if not (kind and kind.startswith("datetime64")):
        return None
    return np.dtype(f"M8[{kind.partition('[')[2].partition(',')[0].rstrip(']') or 'ns'}]")


def _table_columns(store: Store, group: Node, table: Node) -> list[_Column]:
    """Return the columns of a frame in pandas' "table" format, in order, with the index last."""
    levels = literal_in(group.attributes.get("levels"))
    index_fields = levels if isinstance(levels, list) else ["index"]
    by_field = defaultdict(list)
    for column in compound_columns(table.path, table.dtype):
        by_field[column.field].append(column)

    columns = []
    for field, members in by_field.items():
        if field == "index" and field not in index_fields:
            continue  # mere row numbers, where the real index has several levels
        names = literal_in(table.attributes.get(f"{field}_kind"))
        if not (isinstance(names, list) and len(names) == len(members)):
            names = [member.name for member in members]
        kind = table.text("index_kind") if field == "index" else table.text(f"{field}_dtype")
        kind = "category" if table.text(f"{field}_meta") == "category" else kind
        for member, name in zip(members, names, strict=True):
            holds = ROW_LABELS if field in index_fields else _holds(member.dtype, kind)
            columns.append(replace(member, name=column_name(name), holds=holds, times=_times(kind)))

    match literal_in(group.attributes.get("non_index_axes")):
        case [(1, list() as names)]:
            order = {column_name(name): position for position, name in enumerate(names)}
        case [(0, _)]:
            raise InputError(
                f"{store.name_of(group)} is stored by columns. Write it again without `axes`."
            )
        case _:
            order = {}
    return sorted(columns, key=lambda each: (each.holds == ROW_LABELS, order.get(each.name, 0)))


def _fixed_frame(store: Store, group: Node) -> Hdf5Table | None:
    """Return a frame in pandas' "fixed" format, or None if a block of it is absent or empty.

    That format stores one array for each block of columns of the same type.
    """

    def names_in(key: str) -> list[str]:
        """Return the column names stored under `key`, with their levels joined if several."""
        levels = int(group.attributes.get(f"{key}_nlevels", 0))
        parts = [[f"{key}_level{n}", f"{key}_label{n}"] for n in range(levels)] or [[key]]
        nodes = [[store.array(join_path(group.path, name)) for name in part] for part in parts]
        if any(node is None or node.text("kind") == "object" for part in nodes for node in part):
            raise InputError(
                f"The column names of {store.name_of(group)} are pickled, and so are never read. "
                "Write the frame again with names that are all text."
            )
        values = [[store.labels(node).values() for node in part if node] for part in nodes]
        by_level = [(each[0][each[1]] if levels else each[0]).tolist() for each in values]
        return [column_name(name if levels else name[0]) for name in zip(*by_level, strict=True)]

    index = store.array(join_path(group.path, "axis1"))
    first_level = store.array(join_path(group.path, "axis1_label0"))
    rows = ((index or first_level or group).shape or (0,))[0]
    columns = []
    for number in range(int(group.attributes.get("nblocks", 0))):
        block = store.array(join_path(group.path, f"block{number}_values"))
        if block is None or "shape" in block.attributes:  # how pandas stores an empty array
            return None
        kind = block.text("value_type")
        holds = _PICKLED if block.text("CLASS") == "VLARRAY" else _holds(block.dtype, kind)
        if holds == NUMBERS and not is_set(block.attributes, "transposed"):
            raise InputError(
                f"{store.name_of(group)} is stored by columns. Write it again with format='table'."
            )
        for element, name in enumerate(names_in(f"block{number}_items")):
            columns.append(
                _Column(name, holds, block.path, block.dtype, None, element, _times(kind))
            )
    order = {name: position for position, name in enumerate(names_in("axis0"))}
    columns.sort(key=lambda each: order.get(each.name, 0))
    if index and index.text("CLASS") != "VLARRAY":
        times = _times(index.text("kind"))
        named = index.text("name")  # "N." is a pickled None
        label = named if named and named != "N." else "index"
        columns.append(_Column(label, ROW_LABELS, index.path, index.dtype, times=times))
    return Hdf5Table(store, group, rows, columns)


_VALUES = ("STRING", "UNICODE", "INT", "LONG", "FLOAT")  # PyTables writes protocol 0
_MARK = object()


def literal_in(attribute: object) -> Any:
    """Return the value in `attribute` if it is a pickle of plain values, and otherwise None."""
    if not isinstance(attribute, bytes):
        return None
    stack: list[Any] = []
    memo: dict[Any, Any] = {}

    def since_mark() -> list[Any]:
        items = []
        while (item := stack.pop()) is not _MARK:
            items.append(item)
        return items[::-1]

    try:
        for instruction, argument, _ in pickletools.genops(bytes(attribute)):
            match instruction.name:
                case "MARK":
                    stack.append(_MARK)
                case "LIST" | "TUPLE" as kind:
                    stack.append(since_mark() if kind == "LIST" else tuple(since_mark()))
                case "APPEND":
                    item = stack.pop()
                    stack[-1].append(item)
                case "PUT":
                    memo[argument] = stack[-1]
                case "GET":
                    stack.append(memo[argument])
                case "STOP":
                    return stack.pop()
                case name if name in _VALUES:
                    stack.append(argument)
                case _:
                    return None
    except (ValueError, LookupError, AttributeError):
        pass
    return None
