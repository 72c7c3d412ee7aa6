"""What the options settle about a table as a whole: its footer, and numbers held as text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from streampca import wording
from streampca.bind.row_table import RowTable, spilled
from streampca.bind.spec import Spec
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import FLAWS, NUMBERS, VECTORS, Field, LabelledArray, Rows, Table, Taken
from streampca.io.sources.row_views import SomeRows
from streampca.io.sources.source import Source, split_rows
from streampca.io.spelling import MISSING, NUMBER, vector_length
from streampca.storage.disk import Scratch

ID_NAME = re.compile(r"(\w+[_ ])?id|index|date|time(stamp)?|row_?(number|names?)", re.IGNORECASE)

_MOST_TEXT_COLUMNS = 256  # that are looked into
_LEAST_SHARE = 0.8  # of a column's cells that must be numbers, since a stray word makes it text
_SHORTEST_CODE = 4  # in digits, as of a year or a postcode
_ABOUT_ROWS = {"samples.codes": 0, "samples.total-line": -1, "samples.counters": -1}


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
    _take_as_data(table, set(wanted or ()), vectors)
    array = replace(array, notes=tuple(_graded(n, spec) for n in array.notes if _applies(n, spec)))
    if not footer or table.is_text:  # whose reader leaves it unparsed
        return array
    short = _WithoutFooter(table, footer).as_array()
    return replace(array, shape=short.shape, open=short.open, table=short.table)


def _applies(note: Finding, spec: Spec) -> bool:
    """Tell whether a finding still holds, once the options or a model have chosen the columns."""
    if note.key != "id-column.serial":
        return True
    options = spec.options
    is_chosen = spec.wanted or options.columns or spec.turns_tables or options.dataset
    aside = {options.id_column, *spec.named, *spec.carried, *map(str, options.exclude or ())}
    return not is_chosen and note.details["column"] not in aside


def _graded(note: Finding, spec: Spec) -> Finding:
    """Return a doubt as a fact, if only another input or a model could make it matter."""
    is_alone = not spec.one_of_many
    harmless = {
        "pickled-names": is_alone and not spec.wanted,
        "skipped-rows": is_alone and "skip_rows" not in spec.inherited,
    }
    return note.as_fact() if harmless.get(note.key) else note


def _text_places(table: Table) -> list[int]:
    return [at for at, each in enumerate(table.fields) if each.holds.startswith("text")]


def _take_as_data(table: Table, names: set[int | str], vectors: set[str]) -> None:
    """Take the columns of text with these `names` as numbers, or as `vectors`, if they are such."""
    fields, either = list(table.fields), names | vectors
    places = [at for at in _text_places(table) if fields[at].name in either]
    for at, cells in zip(places, table.first_texts(places) if places else (), strict=False):
        if fields[at].name in vectors and vector_length(cells):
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
    names = []
    for at, cells in zip(texts, table.first_texts(texts) if texts else (), strict=False):
        if vector_length(cells):
            return [finding("numbers-as-text.lists", input=table.name, name=table.fields[at].name)]
        if _are_measurements(table.fields[at].name, _filled(cells)):
            names.append(table.fields[at].name)
    if not names:
        return []
    spelt = wording.some([repr(each) for each in names])
    return [finding("numbers-as-text", input=table.name, columns=spelt, names=",".join(names))]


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


class _WithoutFooter(Table):
    """A table less its last `footer` rows."""

    def __init__(self, whole: Table, footer: int) -> None:
        self._whole, self._footer = whole, footer
        self.name, self.fields, self.index_names = whole.name, whole.fields, whole.index_names
        self.has_names = whole.has_names
        self.rows = None if whole.rows is None else max(whole.rows - footer, 0)

    def vector_length(self, place: int) -> int:
        return self._whole.vector_length(place)

    def first_texts(self, places: Sequence[int]) -> Sequence[Sequence[str]]:
        return self._whole.first_texts(places)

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
    is_turned = bool(table.dimensions)
    if is_turned or not (
        table.kept and any(n.key in _ABOUT_ROWS for s in sources for n in s.notes)
    ):
        return sources, table
    ends = [int(block[at]) for block in table.kept.blocks() if len(block) for at in (0, -1)]
    total = (table.count or 0) + table.left_out
    gone = {key for key, row in _ABOUT_ROWS.items() if row % total not in ends}
    return [
        replace(each, notes=tuple(note for note in each.notes if note.key not in gone))
        for each in sources
    ], table
