"""Tables in JSON Lines: an object or a list in each line.

An object's keys name the columns. Those of the objects within it are joined to them by dots.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import numpy as np

from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io import spelling
from streampca.io.arrow import pa
from streampca.io.labelled import NUMBERS, VECTORS, Field, Request, Taken
from streampca.io.readers.text_table import LONGEST_LINE, Batch, Flaw, Parsed, TextTable
from streampca.sizes import SIZES
from streampca.storage.places import Watched

_BARE = "vectors"  # the name of the column, where each line is just a list of numbers
_NUMBER_TYPES = {int, float, bool, type(None)}
_COMMENTS, _LINES_JUDGED = ("#", "//", "```"), 9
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
    """A file of JSON Lines, whose columns are the keys in its first lines."""

    encoding, revised = "JSON Lines", 2

    def __init__(self, watched: Watched, request: Request, lines: list[str]) -> None:
        super().__init__(watched, request, lines)
        self._columns: dict[str, list[Any]] = defaultdict(list)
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
                self._columns[key] += [] if value is None else [value]
        self.fields = [Field(key, self._holds(at, key)) for at, key in enumerate(self._columns)]
        self.has_names = not filled[0].lstrip().startswith("[")
        self._keys = set(self._columns)
        self._columns = {  # only text is looked at again
            each.name: [
                str(cell)[:_CHARACTERS_KEPT] for cell in self._columns[each.name][:_CELLS_KEPT]
            ]
            for each in self.fields
            if each.holds == "text"
        }

    def _holds(self, place: int, key: str) -> str:
        """Say what most of a column's first values are, and note the length of any vectors."""
        values = self._columns[key]
        values = [
            each for each in values if not (type(each) is str and each in self._cells.missing)
        ]
        lengths = Counter(len(each) for each in values if _are_numbers(each) and each)
        if 2 * sum(type(each) in _NUMBER_TYPES for each in values) >= len(values):
            return NUMBERS
        if 2 * lengths.total() > len(values):
            self._lengths[place] = lengths.most_common(1)[0][0]
            return VECTORS
        texts = [each for each in values if type(each) is str]
        if length := spelling.vector_length(texts):  # as Postgres writes pgvector's
            self._lengths[place] = length
            return VECTORS
        return "text" if texts else "other values"

    def first_texts(self, places: Sequence[int]) -> list[list[str]]:
        return [self._columns[self.fields[at].name] for at in places]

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
        rows, labels, lines, flaws, notes = list[Any](), [], [], {}, list[Finding]()
        for line, text in zip(*batch, strict=True):
            if not _is_filled(text):
                continue
            if (record := _record(text)) is None:
                record, flaws[len(rows)] = {}, self._no_row(line, text)
            values = list(map(record.get, keys))
            for at in range(len(keys)) if taken.is_vectors or not _are_numbers(values) else ():
                values[at], problem = self._tidied(values[at], taken)
                if problem:
                    message = f"{self.name}: line {line}, key {keys[at]!r} {problem}"
                    flaws.setdefault(len(rows), Flaw(message))
            if not (taken.is_vectors or notes or record.keys() <= self._keys):
                late = (key for key in record if key not in self._keys)
                for key in islice((each for each in late if type(record[each]) in (int, float)), 1):
                    notes.append(finding("late-keys", input=self.name, line=line, key=key))
            rows.append(values[0] if taken.is_vectors else values)
            labels.append([_as_text(record.get(key)) for key in label_keys])
            lines.append(line)
        names, *columns = (
            pa.array([each[at] for each in labels], pa.string()) for at in range(len(label_keys))
        )
        if taken.is_vectors:
            data = pa.array(rows, pa.list_(pa.float64()))
        else:
            data = np.array(rows, np.float64).reshape(-1, taken.width)
        return Parsed(
            data, columns, names, np.array(lines), np.zeros(len(rows), bool), flaws, notes
        )

    def _tidied(self, value: Any, taken: Taken) -> tuple[Any, str | None]:
        """Return a value as a number or a vector, or None; and then anything that is wrong."""
        if value is None or (type(value) is str and value.strip() in self._cells.missing):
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
        if type(value) is str:
            if problem := spelling.list_problem(value, taken.width):
                return None, problem
            value = list(map(self._cells.number, spelling.list_items(value) or ()))
        if not _are_numbers(value):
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
        if _are_numbers(value):
            return {_BARE: value}
        if type(value) is list and type(value[0]) not in (dict, list):  # such as an id, then data
            return _flattened({str(at): each for at, each in enumerate(value)})
    return None


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        is_wrapped = type(value) is list and len(value) == 1 and type(value[0]) in (dict, list)
        own = value[0] if is_wrapped else value  # as services answer with a batch of one
        flat.update(
            _flattened(own, f"{prefix}{key}.") if type(own) is dict else {prefix + key: own}
        )
    return flat


def _are_numbers(value: Any) -> bool:
    return type(value) is list and {*map(type, value)} <= _NUMBER_TYPES


def _as_text(value: Any) -> str | None:
    """Spell a label. Half of a surrogate pair, which JSON allows, becomes a question mark."""
    if value is None:
        return None
    text = value if type(value) is str else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()
