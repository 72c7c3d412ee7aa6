"""What the options settle about a table as a whole: its footer, and numbers held as text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from streampca import wording
from streampca.bind.row_table import RowTable, spilled
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import (
    FLAWS,
    NUMBERS,
    VECTORS,
    Deferred,
    Field,
    LabelledArray,
    Rows,
    Table,
    Taken,
)
from streampca.io.sources.row_views import SomeRows
from streampca.io.sources.source import Axes, Source, split_rows
from streampca.io.spelling import MISSING, NUMBER, vector_length
from streampca.storage.disk import Scratch

if TYPE_CHECKING:
    from streampca.io.readers.text_table import TextTable

ID_NAME = re.compile(r"(\w+[_ ])?id|index|date|time(stamp)?|row_?(number|names?)", re.IGNORECASE)

_MOST_TEXT_COLUMNS = 256  # that are looked into
_LEAST_SHARE = 0.8  # of a column's cells that must be numbers, since a stray word makes it text
_SHORTEST_CODE = 4  # in digits, as of a year or a postcode
_ABOUT_ROWS = {"samples.codes": 0, "samples.counters": -1}  # and those that give their `row`
_PLACES = re.compile(r"[-\d:]*|@.*")  # an item of `--columns` that is no name
_Noted = TypeVar("_Noted", LabelledArray, Source)


def settled(array: LabelledArray, spec: Spec) -> LabelledArray:
    """Leave out a table's footer, and take the columns of text that are asked for as numbers."""
    footer, table = spec.options.skip_footer, array.table
    if not table:
        idle = finding("idle-footer", input=array.name)
        return replace(array, notes=(*array.notes, idle)) if footer else array
    wanted = spec.wanted.columns.names if spec.wanted else spec.options.columns
    vectors = {(spec.options.dataset or spec.fallback or "").lstrip("/")}
    if spec.width and not (wanted or array.place or table.vectors or any(vectors)):
        vectors = {each.name for each in table.fields}  # a model does not record a frame's
    if table.is_text:
        return _settled_text(array, cast("TextTable", table), spec, set(wanted or ()), vectors)
    _take_as_data(table, set(wanted or ()), vectors)
    array = _with_notes_settled(array, spec)
    if not (any(vectors) or any(each.holds == NUMBERS for each in table.fields)):
        vectors = set(table.vectors)
    lists = [at for name, at in table.vectors.items() if name in vectors]
    if array.place and lists and not any(map(table.vector_length, lists)):
        table = _WithNullVectors(table, _length_elsewhere(table, spec))
    if footer:
        table = _WithoutFooter(table, footer)
    if table is array.table:
        return array
    changed = table.as_array()
    return replace(array, shape=changed.shape, open=changed.open, table=table)


def _settled_text(
    array: LabelledArray, table: "TextTable", spec: Spec, wanted: set[int | str], vectors: set[str]
) -> LabelledArray:
    """Do as `settled` for a text file, whose reader has seen only its first lines."""
    options = spec.options
    if spec.revision >= 2:
        is_known = table.vectors and not options.dataset
        named = set() if is_known else {(options.dataset or spec.fallback or "").lstrip("/")} - {""}
        excluded = set(() if table.vectors else options.exclude or ())
        absent = excluded.difference(each.name for each in table.fields)
        columns = {each for each in map(str, wanted | absent) if not _PLACES.fullmatch(each)}
        if not (wanted or table.vectors):
            columns |= set(table.blank_names).difference(excluded)
        table.look_for(set() if options.dataset and named else columns, named)
        lacked = named.difference(each.name for each in table.fields)
        may_lack = options.dataset and spec.one_of_many
        for name in named & {*table.blank_names, *(lacked if may_lack else ())}:
            table.take_as_vectors(name, _length_elsewhere(table, spec))
    _take_as_data(table, wanted, vectors)
    values = Deferred.of(array.open(Axes(array.shape)))

    def read(columns: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
        sources, labels = values.read(columns, label_places, scratch)
        return Rows([_with_notes_settled(each, spec) for each in sources], labels)

    shape = table.rows, len(table.fields)
    array = replace(array, shape=shape, open=lambda axes: values._replace(read=read))
    return _with_notes_settled(array, spec)


class NoVectorsError(InputError):
    """Refusal of a table whose vectors are all null, until `Spec.wanted` gives their length."""


def _length_elsewhere(table: Table, spec: Spec) -> int:
    """Return the length of the vectors that are wanted, for a table in which all are null."""
    if not spec.wanted:
        raise NoVectorsError(
            f"{table.name} has no values in the column of lists. Check its name, or give a table "
            "that has some."
        )
    return spec.wanted.columns.total


def _with_notes_settled(owner: _Noted, spec: Spec) -> _Noted:
    graded = (_graded(each, spec) for each in owner.notes)
    return replace(owner, notes=tuple(n for n in graded if _applies(n, spec)))


def _applies(note: Finding, spec: Spec) -> bool:
    """Tell whether a finding still holds, once the options or a model have chosen the columns."""
    options = spec.options
    if note.name == "late-keys":
        is_open = not options.columns or any(str(each).endswith(":") for each in options.columns)
        is_numbers = note.key == "late-keys.lists" and (options.columns or options.dataset == "/")
        return is_open and not (spec.wanted or is_numbers)
    if note.key == "samples.total-row":  # where features are rows, no row is left out
        return note.details["condition"] not in map(str, options.conditions)
    if note.key != "id-column.serial":
        return True
    is_chosen = spec.wanted or options.columns or spec.turns_tables or options.dataset
    aside = {options.id_column, *spec.named, *spec.carried, *map(str, options.exclude or ())}
    return not is_chosen and note.details["column"] not in aside


def _graded(note: Finding, spec: Spec) -> Finding:
    """Suit a doubt to the other inputs. It is a fact if only they could make it matter."""
    is_alone = not spec.one_of_many
    if note.key == "samples.total-line" and not is_alone:  # since others may have no footer
        return finding("samples.total-row", **note.details)
    harmless = {
        "pickled-names": is_alone and not spec.wanted,
        "skipped-rows": is_alone and "skip_rows" not in spec.inherited,
    }
    return note.as_fact() if harmless.get(note.key) else note


def _text_places(table: Table) -> list[int]:
    return [at for at, each in enumerate(table.fields) if each.holds.startswith("text")]


def _take_as_data(table: Table, names: set[int | str], vectors: set[str]) -> None:
    """Take the columns of text with these `names` as numbers, or as `vectors`, if they are such."""
    fields = list(table.fields)
    numbered = {str(at): each.name for at, each in enumerate(fields)} | {
        f.name: f.name for f in fields
    }
    names = {numbered.get(str(each), each) for each in names}
    either = names | vectors
    places = [at for at in _text_places(table) if fields[at].name in either]
    for at, cells in zip(places, table.first_texts(places) if places else (), strict=False):
        if fields[at].name in vectors and vector_length(cells, is_named=len(vectors) == 1):
            fields[at] = Field(fields[at].name, VECTORS)
        elif fields[at].name in names and not _has_many_words(_filled(cells)):
            fields[at] = Field(fields[at].name, NUMBERS)
    table.fields = fields


def _has_many_words(cells: Sequence[str]) -> bool:
    return sum(map(bool, map(NUMBER.fullmatch, cells))) < _LEAST_SHARE * len(cells)


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell not in MISSING]


def text_notes(table: Table, places: Iterable[int]) -> list[Finding]:
    """Doubt those columns of text at `places` that seem to hold measurements."""
    places = set(places)
    texts = [at for at in _text_places(table) if at in places][:_MOST_TEXT_COLUMNS]
    found = []
    for at, cells in zip(texts, table.first_texts(texts) if texts else (), strict=False):
        if vector_length(cells):
            details = {"name": table.fields[at].name, "item": _as_item(table, at)}
            return [finding("numbers-as-text.lists", input=table.name, **details)]
        if _are_measurements(table.fields[at].name, _filled(cells)):
            found.append(at)
    if not found:
        return []
    spelt = wording.some([repr(table.fields[at].name) for at in found])
    names = ",".join(_as_item(table, at) for at in found)
    return [finding("numbers-as-text", input=table.name, columns=spelt, names=names)]


def _as_item(table: Table, place: int) -> str:
    """Spell a column for a list in quotes: by its name, or by its place if the name cannot be."""
    name = table.fields[place].name
    return str(place) if re.search(r"[,'\\]|^[@\s]|\s$", name) else name


def _are_measurements(name: str, cells: Sequence[str]) -> bool:
    """Tell whether text is mostly numbers, and unlike ids, years and codes."""
    numbers = list(filter(NUMBER.fullmatch, cells))
    if not numbers or _has_many_words(cells) or ID_NAME.fullmatch(name):
        return False
    if not all(map(str.isdecimal, numbers)):
        return any("." in each or each[0] == "-" for each in numbers)  # since 12e4 may be a hash
    is_padded = any(each[0] == "0" and each[1:] for each in numbers)
    are_long = min(map(len, numbers)) >= _SHORTEST_CODE
    return not (is_padded or are_long or len(set(numbers)) in (1, len(numbers)))


class _Altered(Table):
    """A table that is like another, but for what a subclass changes."""

    def __init__(self, whole: Table) -> None:
        self._whole, self.rows, self.has_names = whole, whole.rows, whole.has_names
        self.name, self.fields, self.index_names = whole.name, whole.fields, whole.index_names

    def vector_length(self, place: int) -> int:
        return self._whole.vector_length(place)

    def first_texts(self, places: Sequence[int]) -> Sequence[Sequence[str]]:
        return self._whole.first_texts(places)

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        return self._whole.read(taken, label_places, scratch)


class _WithNullVectors(_Altered):
    """A table whose vectors are all null, and so have the `length` of those elsewhere."""

    def __init__(self, whole: Table, length: int) -> None:
        super().__init__(whole)
        self._length = length

    def vector_length(self, place: int) -> int:
        return self._whole.vector_length(place) or self._length


class _WithoutFooter(_Altered):
    """A table less its last `footer` rows."""

    def __init__(self, whole: Table, footer: int) -> None:
        super().__init__(whole)
        self._footer = footer
        self.rows = None if whole.rows is None else max(whole.rows - footer, 0)

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        sources, labels = self._whole.read(taken, label_places, scratch)
        count = left = max(sum(each.shape[0] for each in sources) - self._footer, 0)
        if not count:
            raise InputError(f"--skip-footer leaves no row of {self.name}. Give a smaller number.")
        kept = []
        for source in sources:
            if 0 < left < source.shape[0]:
                numbers = spilled(_counting(left), np.dtype(np.int64), scratch)
                kept.append(SomeRows.of(source, numbers, left, 0))
            elif left > 0:
                kept.append(source)
            left -= source.shape[0]
        return Rows(kept, [each.between(0, count) for each in labels])


def _counting(count: int) -> Iterator[np.ndarray]:
    for rows in split_rows(0, count, LABELS_AT_ONCE):
        yield np.arange(rows.start, rows.stop, dtype=np.int64)


def refuse_flaws(labels: Iterable[Labels]) -> None:
    """Raise the error of the first row that a reader could not parse, if `labels` have one."""
    for each in labels:
        for block in each.blocks() if each.name == FLAWS else ():
            for message in np.ma.compressed(block):
                raise InputError(message)


def checked_rows(sources: Sequence[Source], table: RowTable) -> tuple[Sequence[Source], RowTable]:
    """Refuse flaws in the rows that conditions have kept, and drop the doubts about other rows."""
    refuse_flaws(table.labels)
    table = replace(table, labels=[each for each in table.labels if each.name != FLAWS])
    if table.dimensions or not (kept := table.kept):  # the first, as where a table is turned
        return sources, table
    total = (table.count or 0) + table.left_out

    def is_left_out(note: Finding) -> bool:
        row = note.details.get("row") if note.name == "samples" else None
        if (row := _ABOUT_ROWS.get(note.key, row)) is None:
            return False
        return not any(row % total in block for block in kept.blocks())

    return [
        replace(each, notes=tuple(filterfalse(is_left_out, each.notes))) if each.notes else each
        for each in sources
    ], table
