"""Tables in JSON Lines: an object or a list in each line.

An object's keys name the columns. Those of the objects within it are joined to them by dots.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import numpy as np

from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io import spelling
from streampca.io.arrow import pa
from streampca.io.labelled import NUMBERS, VECTORS, Field, Request, Taken
from streampca.io.readers.text import open_text
from streampca.io.readers.text_table import LONGEST_LINE, Batch, Flaw, Parsed, TextTable
from streampca.sizes import SIZES
from streampca.storage.places import Watched

_BARE = "vectors"  # the name of the column, where each line is just a list of numbers
_NUMBER_TYPES = {int, float, bool, type(None)}
_COMMENTS, _LINES_JUDGED = ("#", "//", "```"), 9
_MOST_KEYS_SEARCHED = 16
_CELLS_KEPT, _CHARACTERS_KEPT = 64, 40  # of each column of text, since there may be many files
_FIRST_CELL = re.compile(r".*\}[\t;|,] *[-\d.]+\n")  # of a table that has an object in each row
_START = re.compile(r'\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*[-\d])|\[[ \t]*\n')


def are_json(lines: Sequence[str]) -> bool:
    """Tell whether a file's first lines are JSON, in lines or not. A title may lie above either."""
    first = list(islice(filter(_is_filled, lines), _LINES_JUDGED))
    records = [line.lstrip()[0] for line in first if _record(line) is not None]
    if 2 * records.count("{") >= max(len(first), 1):
        return True
    if first and _record(first[0]) is not None:
        return 2 * len(records) >= len(first)
    start = "".join(first).lstrip()
    return bool(_START.match(start)) and not _FIRST_CELL.match(start)


def _is_filled(line: str) -> bool:
    return bool(start := line.lstrip()[:3]) and not start.startswith(_COMMENTS)


class JsonTable(TextTable):
    """A file of JSON Lines, whose columns are the keys in its first lines, and any asked for."""

    fields: list[Field]
    description, revised = "JSON Lines", 2

    def __init__(self, watched: Watched, request: Request, lines: list[str]) -> None:
        super().__init__(watched, request, lines)
        columns: dict[str, list[Any]] = defaultdict(list)
        filled = list(filter(_is_filled, lines[self._options.skip_rows or 0 :]))
        for at, line in enumerate(filled):
            if (record := _record(line)) is None and not at:
                raise InputError(
                    f"{self.name} is JSON, but its first line is no row of a table. Write an "
                    "object or a list of numbers in each line, as pandas does with "
                    "to_json(orient='records', lines=True). If that line is a title, give "
                    "--skip-rows."
                )
            for key, value in (record or {}).items():
                columns[key] += [] if self._is_gap(value) else [value]
        self.has_names = not filled[0].lstrip().startswith("[")
        self.fields, self._places, self._texts = [], dict[str, int](), dict[str, Any]()
        for key, values in columns.items():
            self._learn(key, values)
        self.blank_names = {key for key, values in columns.items() if not values}

    def _is_gap(self, value: Any) -> bool:
        return value is None or (type(value) is str and value.strip() in self._cells.missing)

    def _learn(self, key: str, values: list[Any], is_named: bool = False) -> None:
        """Add a column or describe it anew, by what most of its first values are."""
        place = self._places.setdefault(key, len(self._places))
        lengths = Counter(len(each) for each in values if _is_list_of_numbers(each) and each)
        # Postgres writes pgvector's lists as text, and some programs quote each number.
        spelt = [str(each) for each in values if type(each) in (str, list)]
        if 2 * sum(type(each) in _NUMBER_TYPES for each in values) >= len(values):
            holds = NUMBERS
        elif 2 * lengths.total() > len(values):
            holds, self._lengths[place] = VECTORS, lengths.most_common(1)[0][0]
        elif length := spelling.vector_length(spelt, is_named):
            holds, self._lengths[place] = VECTORS, length
        elif str in map(type, values):
            holds = "text"
            self._texts[key] = [_start_of(str(each)) for each in values[:_CELLS_KEPT]]
        else:
            holds = "other values"
        self.fields[place : place + 1] = [Field(key, holds)]

    def look_for(self, columns: Collection[str], vectors: Collection[str]) -> None:
        sought = {key for key in columns if key in self.blank_names or key not in self._places}
        if not (sought := sought | {key for key in vectors if key not in self.vectors}):
            return
        with open_text(self._watched.place, self._options.encoding) as text:
            for _, lines in self._batches(text):
                found = defaultdict[str, list[Any]](list)
                for record in filter(None, map(_record, filter(_may_hold(sought), lines))):
                    for key in sought.intersection(record):
                        found[key] += [] if self._is_gap(record[key]) else [record[key]]
                for key in sorted(key for key in found if found[key]):
                    self._learn(key, found[key], key in vectors)
                    sought.remove(key)
                    self.blank_names = {*self.blank_names} - {key}
                if not sought:
                    return

    def first_texts(self, places: Sequence[int]) -> list[list[str]]:
        return [self._texts[self.fields[at].name] for at in places]

    def _may_be_numbers(self, place: int) -> bool:
        return self.fields[place].holds == NUMBERS

    def _batches(self, text: IO[str]) -> Iterator[Batch]:
        first = 1 + sum(1 for _ in islice(text, self._options.skip_rows or 0))
        most_rows = max(SIZES.arrow_batch_values // len(self.fields), 1)  # if most keys are absent
        lines, characters = list[str](), 0
        while line := text.readline(LONGEST_LINE):
            lines.append(line)
            characters += len(line)
            if characters >= self._batch_characters or len(lines) >= most_rows:
                yield range(first, first + len(lines)), lines
                first, lines, characters = first + len(lines), [], 0
        yield range(first, first + len(lines)), lines

    def _parse(self, batch: Batch, taken: Taken, label_places: Sequence[int]) -> Parsed:
        keys = [self.fields[at].name for at in taken.places]
        naming = "" if taken.is_vectors else self.fields[self._naming_place].name
        label_keys = [naming, *(self.fields[at].name for at in label_places)]
        rows, labels, lines, flaws, notes = list[Any](), [], [], {}, dict[str, Finding]()
        for line, text in zip(*batch, strict=True):
            if not _is_filled(text):
                continue
            if (record := _record(text)) is None:
                record, flaws[len(rows)] = {}, self._no_row(line, text)
            values = list(map(record.get, keys))
            for at in (
                range(len(keys)) if taken.is_vectors or not _is_list_of_numbers(values) else ()
            ):
                values[at], problem = self._tidied(values[at], taken)
                if problem:
                    message = f"{self.name}: line {line}, key {keys[at]!r} {problem}"
                    flaws.setdefault(len(rows), Flaw(message))
            if not (taken.is_vectors or record.keys() <= self._places.keys()):
                notes = {each.key: each for each in self._late_notes(record, line)} | notes
            rows.append(values[0] if taken.is_vectors else values)
            labels.append([_as_text(record.get(key)) for key in label_keys])
            lines.append(line)
        names, *columns = (
            pa.array([each[at] for each in labels], pa.string()) for at in range(len(label_keys))
        )
        if taken.is_vectors:
            data = pa.array(rows, pa.list_(pa.float64()))
        else:
            data = np.array(rows, np.float64).reshape(len(rows), taken.width)
        return Parsed(
            data,
            columns,
            names,
            np.array(lines),
            np.zeros(len(rows), bool),
            flaws,
            [*notes.values()],
        )

    def _late_notes(self, record: dict[str, Any], line: int) -> Iterator[Finding]:
        """Doubt the numbers and vectors under keys that are no columns."""
        for key in sorted(record.keys() - self._places.keys()):
            if type(value := record[key]) in (int, float):
                yield finding("late-keys", input=self.name, line=line, key=key)
            elif _is_vector(value):
                yield finding("late-keys.lists", input=self.name, line=line, key=key)

    def _tidied(self, value: Any, taken: Taken) -> tuple[Any, str | None]:
        """Return a value as a number or a vector, or None; and then anything that is wrong."""
        if self._is_gap(value):
            return None, None
        if not taken.is_vectors:
            number = self._cells.number(value.strip()) if type(value) is str else value
            if number is not None and type(number) in _NUMBER_TYPES:
                return number, None
            remedy = (
                f"If it marks a gap, give --na-values {value[:40]!r}."
                if type(value) is str
                else "Correct it."
            )
            return None, f"holds {repr(value)[:60]}, which is not a plain number. {remedy}"
        if type(value) is list and value and type(value[0]) is str:
            value = str(value)
        if type(value) is str:
            if problem := spelling.list_problem(value, taken.width):
                return None, problem
            value = list(map(self._cells.number, spelling.list_items(value) or ()))
        if not _is_list_of_numbers(value):
            return None, f"holds {repr(value)[:60]}, which is no list of numbers. Correct it."
        if len(value) != taken.width:
            return None, spelling.wrong_length(len(value), taken.width)
        return np.array(value, np.float64), None

    def _no_row(self, line: int, text: str) -> Flaw:
        message = (
            f"{self.name}: line {line} is no whole object or list of JSON: {text.strip()[:60]!r}. "
            "Correct it, or check that the file was copied in full."
        )
        return Flaw(message, is_in_a_cell=False)


def _record(line: str) -> dict[str, Any] | None:
    """Return a line's values by their columns' names, or None if it is no row."""
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        if type(value) is dict:
            return _flattened(value) if {dict, list} & {*map(type, value.values())} else value
        if _is_list_of_numbers(value):
            return {_BARE: value}
        if type(value) is list and type(value[0]) not in (dict, list):  # such as an id, then data
            return _flattened({str(at): each for at, each in enumerate(value)})
    return None


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        is_wrapped = type(value) is list and len(value) == 1 and type(value[0]) in (dict, list)
        own = value[0] if is_wrapped else value  # as services answer with a batch of one
        inner = _flattened(own, f"{prefix}{key}.") if type(own) is dict else {prefix + key: own}
        for name, each in inner.items():
            while name in flat:  # as "a.b" is, beside an object "a" with the key "b"
                name += "_"
            flat[name] = each
    return flat


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and {*map(type, value)} <= _NUMBER_TYPES


def _is_vector(value: Any) -> bool:
    if _is_list_of_numbers(value):
        return bool(value)
    return type(value) in (str, list) and bool(spelling.vector_length([str(value)]))


def _may_hold(keys: Collection[str]) -> Callable[[str], Any]:
    """Return a test that spares most lines with no value for any of `keys` from being parsed."""
    last_words = [re.search(r"\w*$", key, re.ASCII)[0] for key in keys]  # type: ignore[index]
    if len(keys) > _MOST_KEYS_SEARCHED or any(map(str.isdecimal, keys)):  # or a list's places
        return bool
    return re.compile(rf'({"|".join(last_words)})"\s*:\s*[^n\s]').search


def _start_of(text: str) -> str:
    return text if len(text) <= _CHARACTERS_KEPT else f"{text[:_CHARACTERS_KEPT]}…"


def _as_text(value: Any) -> str | None:
    """Spell a label. Half of a surrogate pair, which JSON allows, becomes a question mark."""
    if value is None:
        return None
    text = value if type(value) is str else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()
