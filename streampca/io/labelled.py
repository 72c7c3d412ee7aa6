"""What every input is described as: a `LabelledArray`, in xarray's data model.

A reader or an adapter makes one from metadata alone. A table is the 2-D case. A few bytes of
metadata can declare any size, so the limits here refuse one before it has a cost.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Projection
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.findings import Finding
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.stack import Uncounted
from streampca.io.sources.views import selected
from streampca.storage.disk import Scratch
from streampca.storage.places import Place
from streampca.version import READING_REVISION

# What a table's column may hold. Any other word, such as "text", is only shown.
NUMBERS, VECTORS, ROW_LABELS = "numbers", "lists of numbers", "row labels"
FLAWS = "\0flaws"  # a row label: why a row could not be parsed, with `TextOptions.defers_errors`
SPARK_VECTOR = ("type", "size", "indices", "values")  # the fields of one, dense or sparse

_MOST_COLUMNS_UNCOUNTED = 4096  # past this, the count of rows chooses the route


@dataclass(frozen=True)
class TextOptions:
    """How a text table is written. None means that the reader finds out."""

    delimiter: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    header: bool | None = None
    skip_rows: int | None = None
    na_values: tuple[int | str, ...] = ()
    skip_footer: int = 0
    defers_errors: bool = False  # whether a row that holds stray text may yet be left out


@dataclass(frozen=True)
class Request:
    """All that a reader is told: which array is wanted, and how any text is written."""

    name: str | None = None  # of the array, which must then be there
    fallback: str | None = None  # the array to take if it is there and none is named
    aside: Collection[str] = ()  # arrays that are known not to be the data
    text: TextOptions = TextOptions()
    revision: int = READING_REVISION  # lower for a stored model, which reads its inputs as it did


class Rows(NamedTuple):
    """An input's opened rows: sources to stack, and any labels that were read with them."""

    sources: Sequence[Source]
    labels: Sequence[Labels] = ()


class Deferred(NamedTuple):
    """Values that open only once the wanted columns are known, and scratch space is at hand.

    Attributes
    ----------
    read
        Takes the positions of the data's columns, those of any table's columns that are wanted as
        row labels, and the scratch space.
    once
        Takes the first of those, and opens the rows for a single pass if that is cheaper.
    """

    read: Callable[[Array, Sequence[int], Scratch], Rows]
    once: Callable[[Array], Uncounted | None] = lambda columns: None

    @classmethod
    def converting(cls, convert: Callable[[Scratch], Sequence[Source]]) -> "Deferred":
        """Return values that `convert` first copies to scratch space, with all their columns."""
        return cls(
            lambda columns, _, scratch: Rows([selected(s, columns) for s in convert(scratch)])
        )

    @classmethod
    def of(cls, opened: "Opened") -> "Deferred":
        return opened if isinstance(opened, Deferred) else cls.converting(lambda _: opened)


Opened = list[Source] | Deferred


@dataclass(frozen=True, kw_only=True)
class Declared:
    """What a convention says of an array, besides its dimensions and coordinates."""

    scalar_times: Sequence[Labels] = ()  # that hold for the whole array
    levels: Sequence[float] = ()  # heights, depths or pressures that do too
    column_ids: Labels | None = None  # such as genes', besides their names
    alleles: Labels | None = None  # of variants, as `Columns` has them
    axis_meanings: Mapping[int, str] = field(default_factory=dict)  # of axes that have no name
    navigation_axes: tuple[int, ...] = ()  # HyperSpy's, which are not the signal's
    projection: Projection | None = None
    is_variable: bool = False  # one of those that a dataset sets side by side unasked
    masks: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # with their shapes
    markers: tuple[float, ...] = ()  # of missing values, besides those that attributes give
    applied: tuple[str, ...] = ()  # the attributes, besides CF's, that `open` applies
    is_logged: Callable[[], bool] = lambda: False  # which may read its first values
    has_own_pca: bool = False  # so that it is a finished dataset, and not on its way to one
    # The decoded CF bounds of each time that names some, or None where the input lacks them.
    bounds: Mapping[str, Labels | None] = field(default_factory=dict)
    unread_units: Mapping[str, str] = field(default_factory=dict)  # how those of some times end
    has_revised_times: bool = False  # which `READING_REVISION` 0 decoded otherwise
    # Given markers of missing values as a file stores them, what they are among these values.
    unpacked: Callable[[Sequence[float]], Sequence[float]] = lambda markers: ()


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledArray:
    """An input as its metadata describes it. Only the first three fields must be given.

    Attributes
    ----------
    name
        For messages.
    shape
        A table's first length is None if only reading it tells.
    open
        Takes the choice of sample axes, and returns the values as a matrix.
    dimensions
        A name or None for each axis.
    coordinates
        Each lies along some of the named dimensions.
    attributes
        As stored. Units are taken from them.
    sample_axis
        The axis that runs over the samples, unless the user names others.
    find, findable
        Look up an array beside this one, given its name and the dimensions that it should lie
        along; and list the names to suggest.
    table, vector_column
        The table whose columns are the array's, or one of whose columns holds its rows.
    is_one_of_several
        Whether the name in the request had a say in what was read.
    revised
        The last `READING_REVISION` that changed its values, rows, columns or labels, or else 0.
    place, close
        Where it is stored, and how to let go of that. After `close`, only what `open` and `find`
        have returned can be used.
    """

    name: str
    shape: tuple[Any, ...]
    open: Callable[[Axes], Opened]
    dimensions: tuple[str | None, ...] = ()
    coordinates: Sequence[Labels] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    sample_axis: int = 0
    find: Callable[[str, tuple[str | None, ...]], Labels | None] = lambda name, dimensions: None
    findable: Callable[[], Iterable[str]] = tuple
    declared: Declared = Declared()
    table: "Table | None" = None
    vector_column: str | None = None
    notes: tuple[Finding, ...] = ()
    is_one_of_several: bool = False
    revised: int = 0
    place: Place | None = None
    close: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimensions", self.dimensions or (None,) * len(self.shape))

    @property
    def fields(self) -> "Sequence[Field]":
        """The array's columns if they are a table's, and otherwise none."""
        return self.table.fields if self.table and self.vector_column is None else ()


@dataclass(frozen=True)
class Field:
    """One column of a table."""

    name: str
    holds: str = NUMBERS


class Taken(NamedTuple):
    """The columns of a table that hold the data: some of numbers, or one of vectors."""

    places: tuple[int, ...]
    width: int
    is_vectors: bool = False


class Table(ABC):
    """Named columns of different types, in a file or a frame."""

    name: str
    rows: int | None
    fields: Sequence[Field]
    index_names: Sequence[str] = ()  # of the row labels that `read` gives unasked
    # Only text tables change these.
    is_text = False  # so that its labels come as text, and it applies `na_values` itself
    has_names = True
    header_clause = ""  # ends the sentence that says how it is read
    former_names: tuple[str, ...] | None = None  # that a stored model may know its columns by

    @abstractmethod
    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        """Open the data, with the index and the columns at `label_places` as row labels."""

    def once(self, taken: Taken) -> Uncounted | None:
        """Open the data for a single pass, if that is cheaper than `read`."""
        return None

    def vector_length(self, place: int) -> int:
        """Return the length of the first vector in a column, or 0 if all are null."""
        return 0

    def first_texts(self, places: Sequence[int]) -> Sequence[Sequence[str]]:
        """Return the first cells that are not null in these columns of text, if that is cheap."""
        return ()

    def dtype(self, taken: Taken) -> np.dtype[np.floating]:
        return np.dtype(np.float64)

    @property
    def vectors(self) -> dict[str, int]:
        """The position of each column of vectors, by its name."""
        return {each.name: at for at, each in enumerate(self.fields) if each.holds == VECTORS}

    def name_of(self, taken: Taken) -> str:
        """Name what is read, for messages."""
        if not taken.is_vectors:
            return self.name
        return f"{self.fields[taken.places[0]].name} in {self.name.replace('The ', 'the ', 1)}"

    def dataset(self, taken: Taken) -> str | None:
        """Name what is read, as a model records it."""
        if taken.is_vectors:
            return f"/{self.fields[taken.places[0]].name}"
        return "/" if self.vectors else None

    def listing(self, encoding: str = "") -> "list[Listed]":
        """List the table, and each of its columns of vectors."""
        listed = [Listed.of_table("/", self.rows, self.fields, encoding)]
        for name, place in self.vectors.items():
            taken = Taken((place,), self.vector_length(place), True)
            entry = Listed.of(name, (), self.dtype(taken))
            listed.append(replace(entry, shape=(self.rows, taken.width)))
        return listed

    def as_array(self, **details: Any) -> LabelledArray:
        """Describe the table as the array of its columns. `details` set further fields of that."""

        def taken(columns: Array) -> Taken:
            return Taken(tuple(columns.tolist()), len(columns))

        values = Deferred(
            read=lambda columns, labels, scratch: self.read(taken(columns), labels, scratch),
            once=lambda columns: self._once_if_narrow(taken(columns)),
        )
        return LabelledArray(
            name=self.name,
            shape=(self.rows, len(self.fields)),
            open=lambda axes: values,
            table=self,
            is_one_of_several=bool(self.vectors),
            **details,
        )

    def vectors_as_array(self, column: str) -> LabelledArray:
        """Describe one column of vectors as an array with a row for each."""
        place = self.vectors[column]
        taken = Taken((place,), self.vector_length(place), is_vectors=True)

        def read(columns: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
            sources, labels = self.read(taken, label_places, scratch)
            return Rows([selected(source, columns) for source in sources], labels)

        def once(columns: Array) -> Uncounted | None:
            is_whole = np.array_equal(columns, range(taken.width))
            return self._once_if_narrow(taken) if is_whole else None

        return LabelledArray(
            name=self.name_of(taken),
            shape=(self.rows, taken.width),
            open=lambda axes: Deferred(read, once),
            table=self,
            vector_column=column,
            is_one_of_several=True,
        )

    def _once_if_narrow(self, taken: Taken) -> Uncounted | None:
        return self.once(taken) if taken.width <= _MOST_COLUMNS_UNCOUNTED else None


@dataclass(frozen=True)
class Listed:
    """One array or table, as `streampca inspect` shows it."""

    name: str
    shape: tuple[int | None, ...]  # a text table's rows are not counted
    dtype: str
    numeric: bool
    chunks: tuple[int, ...] | None = None
    encoding: str = ""
    dimensions: tuple[str | None, ...] = ()
    columns: tuple[Field, ...] = ()

    @classmethod
    def of(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        dimensions: tuple[str | None, ...] = (),
        chunks: tuple[int, ...] | None = None,
        encoding: str = "",
    ) -> "Listed":
        numeric = dtype.kind in "biuf"
        spelt = dtype.name if numeric else "text" if dtype.kind in "OSUT" else str(dtype)[:40]
        return cls(name, shape, spelt, numeric, chunks, encoding, dimensions)

    @classmethod
    def of_table(
        cls, name: str, rows: int | None, fields: Sequence[Field], encoding: str
    ) -> "Listed":
        """Describe a table. Its row labels do not count towards its width."""
        numeric = any(each.holds == NUMBERS for each in fields)
        width = sum(each.holds != ROW_LABELS for each in fields)
        return cls(name, (rows, width), "table", numeric, None, encoding, (), tuple(fields))

    def __str__(self) -> str:
        return f"{self.name} ({wording.shape(self.shape)} {self.dtype})"


def not_found(name: str, arrays: Sequence[Listed], place: object) -> InputError:
    """Return the error for a dataset that is not among `arrays`, with a guess at what was meant."""
    guess = wording.did_you_mean(name, (array.name for array in arrays), "--dataset {}")
    remedy = guess or "Name one with --dataset."
    return InputError(f"{place} has no array {name!r}{contents_clause(arrays)}. {remedy}")


def contents_clause(arrays: Sequence[Listed]) -> str:
    return f"; it has {wording.some(arrays)}" if arrays else "; it has no arrays at all"


def column_name(name: object) -> str:
    """Return a pandas column's name as text, with any levels joined by slashes."""
    return "/".join(map(str, name)) if isinstance(name, tuple) else str(name)


def attribute_text(attributes: Mapping[str, Any], key: str) -> str | None:
    """Return an attribute as a string, or None if it is absent or is not text."""
    value = attributes.get(key)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else None


def is_mask(name: object) -> bool:
    """Tell whether an array's name says that it masks another."""
    return str(name).lower().rpartition("_")[2] == "mask"


MOST_COLUMNS = 2**31 - 1
MOST_ROWS, MOST_VALUES = 10**12, 10**16
DEEPEST_GROUP = 100
LONGEST_NAME = 65_536  # of a column or a group, in characters


def check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse a matrix that is past the limits."""
    limits = {"columns": (columns, MOST_COLUMNS), "rows": (rows, MOST_ROWS)}
    for what, (count, most) in (limits | {"values": (rows * columns, MOST_VALUES)}).items():
        if count > most:
            raise InputError(
                f"{name} has {count:,} {what}, and the limit is {most:,}. Check its shape and "
                "--sample-axes."
            )


def is_too_deep(path: str) -> bool:
    return path.strip("/").count("/") > DEEPEST_GROUP


def check_depth(path: str, place: object) -> None:
    if is_too_deep(path):
        raise InputError(
            f"{place} has groups over {DEEPEST_GROUP} deep, which is the limit. Name an array "
            "above those with --dataset, or copy the data to a file of its own."
        )


def check_name_lengths(names: Iterable[str], what: str) -> None:
    """Refuse a name that is too long for a model to store. `what` opens a sentence."""
    if len(longest := max(names, key=len, default="")) > LONGEST_NAME:
        raise InputError(
            f"{what} whose name has {len(longest):,} characters, and the limit is "
            f"{LONGEST_NAME:,}: {wording.shortened(longest)!r}. Shorten it."
        )
