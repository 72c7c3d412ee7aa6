"""What CSV and JSON Lines share: batches of lines are parsed, once, into scratch space.

Parsing costs more than the PCA. Only the end of a file tells which rows are its footer, so every
row is stored, and the last are cut off afterwards.
"""

import re
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import IO, Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, is_total
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io import arrow
from streampca.io.arrow import pa, pc
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import FLAWS, NUMBERS, VECTORS, Field, Request, Rows, Table, Taken
from streampca.io.readers.csv_layout import Cells
from streampca.io.readers.text import open_text
from streampca.io.sources.source import reading
from streampca.io.spelling import COUNTER
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.fetching import AHEAD_BYTES, overlapped, with_copies
from streampca.storage.places import Watched

LONGEST_LINE = 1 << 24

_BYTES_A_CHARACTER = 56  # at the peak of parsing a batch of one-digit numbers
_LONGEST_FOOTER = 100  # in lines, besides those of `skip_footer`
_FIRST_ROWS_KEPT, _LAST_ROWS_KEPT = 4, 8
_CAN_BE_COMPARED = re.compile("[^<>=!]+")  # the name of a column, in a condition
_SUMMARY = re.compile(
    r"(grand |sub-?)?totals?|sum|all|overall|average|avg|mean|median|min(imum)?|max(imum)?|count"
    r"|st(d|dev)|sd",
    re.IGNORECASE,
)

Batch = tuple[range, Any]  # line numbers, and their text


class Flaw(NamedTuple):
    """Why a row cannot be parsed."""

    message: str
    is_in_a_cell: bool = True  # so that the row's labels can still be trusted
    is_prose: bool = False  # so that it is a footer, if no row follows


class Parsed(NamedTuple):
    """The rows of a batch.

    Attributes
    ----------
    values
        A float64 matrix, or Arrow's lists. What is missing or flawed is NaN, or null.
    labels, names
        Arrow's text: of each label that is asked for, and of the first column that has no numbers.
    lines
        The line in which each row starts.
    is_empty
        Whether each row has nothing but delimiters.
    flaws
        By row, in order.
    """

    values: Any
    labels: list[Any]
    names: Any
    lines: Array
    is_empty: Array
    flaws: Mapping[int, Flaw]
    notes: Sequence[Finding] = ()


class TextTable(Table):
    """A text file, whose columns are learnt from its first lines."""

    is_text = True
    description: str  # of its format, as `inspect` shows it
    blank_names: Collection[str] = ()  # of columns whose kind only later lines can tell
    notes: tuple[Finding, ...] = ()
    row_notes: tuple[Finding, ...] = ()  # about rows that a condition may yet leave out
    revised = 0
    most_threads = 1

    def __init__(self, watched: Watched, request: Request, lines: list[str]) -> None:
        self._watched, self._options, self._cells = watched, request.text, Cells(request.text)
        self.name, self.rows, self._lengths = str(watched.place), None, dict[int, int]()
        self._batch_characters = max(SIZES.csv_batch_characters, 8 * max(map(len, lines)))

    @abstractmethod
    def _batches(self, text: IO[str]) -> Iterator[Batch]:
        """Yield whole rows for one thread to parse."""

    @abstractmethod
    def _parse(self, batch: Batch, taken: Taken, label_places: Sequence[int]) -> Parsed: ...

    @abstractmethod
    def look_for(self, columns: Collection[str], vectors: Collection[str]) -> None:
        """Read on until it shows what these hold, if the first lines have no value for them.

        `vectors` are named as the data, so any lists in them count, however short.
        """

    def take_as_vectors(self, name: str, length: int) -> None:
        """Make a column, which is added if need be, one of vectors."""
        names = [each.name for each in self.fields]
        place = names.index(name) if name in names else len(names)
        self.fields = [*self.fields[:place], Field(name, VECTORS), *self.fields[place + 1 :]]
        self._lengths[place] = length

    def _may_be_numbers(self, place: int) -> bool:
        """Tell whether a column of labels can be given as numbers, if all of them are such."""
        return True

    @property
    def _naming_place(self) -> int:
        texts = (at for at, each in enumerate(self.fields) if each.holds not in (NUMBERS, VECTORS))
        return next(texts, 0)

    def vector_length(self, place: int) -> int:
        return self._lengths[place]

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        """Parse the whole file into scratch space, and return the rows that are stored there."""
        name, options, place = self.name_of(taken), self._options, self._watched.place
        thread_bytes = _BYTES_A_CHARACTER * self._batch_characters
        thread_bytes += (
            with_copies(min(self._watched.size, AHEAD_BYTES)) if place.most_requests > 1 else 0
        )
        threads = scratch.reserve(name, thread_bytes, self.most_threads)
        names = [self.fields[at].name for at in label_places] + [FLAWS] * options.defers_errors
        spill = arrow.LabelSpill(scratch.new_file(), names, name)
        parse = partial(self._parse, taken=taken, label_places=label_places)
        naming, headings = self.fields[self._naming_place], [self.fields[at] for at in taken.places]
        end = _End(self.name, options.skip_footer, options.defers_errors, naming, headings)
        notes: dict[str, Finding] = {}  # the first of each kind

        def blocks() -> Iterator[Array]:
            with reading(self.name), open_text(place, options.encoding, self._watched.size) as text:
                for parsed in overlapped(parse, self._batches(text), threads, queued=2):
                    end.add(parsed)
                    for note in parsed.notes:
                        notes.setdefault(note.key, note)
                    flaws = [_as_column(parsed)] if options.defers_errors else []
                    spill.write([*parsed.labels, *flaws], len(parsed.lines))
                    yield from self._matrices(parsed.values, taken)

        stored = {"address": place.address, "watched": (self._watched,)}
        (source,) = copy_to_scratch(blocks(), taken.width, scratch, name, **stored)
        count, last_notes = end.found()
        source = replace(
            source,
            shape=(count, taken.width),
            dataset=self.dataset(taken),
            notes=(*self.row_notes, *notes.values(), *last_notes),
            revised=2 if end.first_empty < count else self.revised,
        )
        labels = [self._labels(spill, at, own, count) for at, own in enumerate(label_places)]
        return Rows(
            [source], [*labels, *(each.between(0, count) for each in spill.labels()[len(labels) :])]
        )

    def _matrices(self, values: Any, taken: Taken) -> Iterator[Array]:
        """Yield a batch's values with NaN for the markers. A null list takes no room until now."""
        parts, markers = [values], self._cells.missing_numbers
        if taken.is_vectors:
            step = arrow.batch_rows(taken)
            parts = [values[start : start + step] for start in range(0, len(values), step)]
        for part in parts:
            matrix = (
                arrow.matrix_of([part], taken, self.dtype(taken), self.name, 0)
                if taken.is_vectors
                else part
            )
            yield np.where(np.isin(matrix, markers), np.nan, matrix) if markers else matrix

    def _labels(self, spill: arrow.LabelSpill, at: int, place: int, count: int) -> Labels:
        """Return the first `count` labels of a column of the scratch file.

        They are numbers if every one would be written back just as it is spelt, and otherwise text.
        Numbers with decimal commas are always numbers, since no output has such commas.
        """
        name = self.fields[place].name

        def cells() -> Iterator[Any]:
            left = count
            for batch in spill.batches(at):
                if left > 0:
                    yield batch[:left]
                left -= len(batch)

        def numbers() -> Iterator[Any]:
            return map(self._cells.as_floats, cells())

        def survives(kind: Any) -> bool:
            try:
                spellings = ((each, each.cast(kind).cast(pa.string())) for each in cells())
                return all(
                    pc.replace_substring_regex(one, r"\.0$", "").equals(other)
                    for one, other in spellings
                )
            except pa.ArrowInvalid:
                return False

        if (
            self._options.decimal == ","
            and all(each is not None for each in numbers())
            and any(pc.match_substring(each, ",").true_count for each in cells())
        ):
            return arrow.labels(name, pa.float64(), count, numbers, self.name)
        kinds = (pa.int64(), pa.float64()) if self._may_be_numbers(place) else ()
        kind = next(filter(survives, kinds), pa.string())
        return arrow.labels(name, kind, count, cells, self.name)


def _as_column(parsed: Parsed) -> Any:
    """Return the message of each row's flaw, or null."""
    if not parsed.flaws:
        return pa.nulls(len(parsed.lines), pa.string())
    flaws = map(parsed.flaws.get, range(len(parsed.lines)))
    return pa.array([each and each.message for each in flaws], pa.string())


class _EndRow(NamedTuple):
    position: int
    line: int
    name: str
    values: Any  # an array, or None for vectors
    is_flawed: bool


class _End:
    """Where a table ends, going by the batches so far: above its footer and its empty rows."""

    def __init__(
        self, name: str, skipped: int, defers_errors: bool, naming: Field, data: Sequence[Field]
    ) -> None:
        self._naming, self._data, self._first_rows = naming, data, list[_EndRow]()
        self._name, self._skipped, self._defers_errors = name, skipped, defers_errors
        self._rows = deque[_EndRow](maxlen=skipped + _LAST_ROWS_KEPT)  # neither empty nor prose
        self._count = self._last_line = 0
        self._sums: Any = 0.0
        self._first_flaw: tuple[int, int, str] | None = None  # its row, its line and its message
        self.first_empty = np.inf

    def add(self, parsed: Parsed) -> None:
        """Take in the next batch. Refuse a flaw once it is too far from the end for a footer."""
        lines, flaws, is_row = parsed.lines, parsed.flaws, ~parsed.is_empty
        if is_row.any():
            self._last_line = int(lines[is_row][-1])
        if not is_row.all():
            self.first_empty = min(self.first_empty, self._count + int(is_row.argmin()))
        for row, flaw in flaws.items():
            is_row[row] = not flaw.is_prose
            if not (self._first_flaw or (self._defers_errors and flaw.is_in_a_cell)):
                self._first_flaw = self._count + row, int(lines[row]), flaw.message
        if (
            self._first_flaw
            and self._last_line - self._first_flaw[1] > self._skipped + _LONGEST_FOOTER
        ):
            raise InputError(self._first_flaw[2])

        matrix = parsed.values if isinstance(parsed.values, np.ndarray) else None
        if matrix is not None:
            with np.errstate(all="ignore"):
                sums = matrix.sum(axis=0)
                self._sums = self._sums + (np.nansum(matrix, 0) if np.isnan(sums).any() else sums)

        def end_row(row: int) -> _EndRow:
            name, values = parsed.names[row].as_py(), None if matrix is None else matrix[row].copy()
            return _EndRow(self._count + row, int(lines[row]), name or "", values, row in flaws)

        rows = np.flatnonzero(is_row)
        self._first_rows += map(end_row, rows[: _FIRST_ROWS_KEPT - len(self._first_rows)].tolist())
        self._rows += map(end_row, rows[-self._skipped - _LAST_ROWS_KEPT :].tolist())
        self._count += len(lines)

    def found(self) -> tuple[int, list[Finding]]:
        """Return the number of rows, and any findings about the last ones."""
        kept = [each for each in self._rows if each.line <= self._last_line - self._skipped]
        count = kept[-1].position + 1 if kept else 0
        if self._first_flaw and (self._first_flaw[0] < count or not kept):
            row, line, message = self._first_flaw
            is_last = row and all(each.is_flawed for each in kept if each.position >= row)
            remedy = f" If it starts a footer, give --skip-footer {self._lines_from(line)}."
            raise InputError(message + (remedy if is_last else ""))
        if not kept:
            if self._rows:
                raise InputError(
                    f"--skip-footer leaves no row of {self._name}. Give a smaller number."
                )
            return 0, []

        last, notes = kept[-1], []
        if last.line < self._last_line:
            notes.append(finding("footer", input=self._name, line=last.line))
        if counters := list(takewhile(lambda row: COUNTER.fullmatch(row.name), kept[::-1])):
            names, lines = (
                [each.name for each in counters[::-1]],
                self._lines_from(counters[-1].line),
            )
            notes.append(
                finding(
                    "samples.counters", input=self._name, names=wording.some(names), count=lines
                )
            )
        if count > 3 and last.values is not None:
            with np.errstate(all="ignore"):
                notes += self._total_notes(kept, count)
        return count, notes

    def _total_notes(self, kept: list[_EndRow], count: int) -> list[Finding]:
        """Doubt a row at either end that is the sum of all but such rows as averages."""
        first = [each for each in self._first_rows if each.position < kept[0].position]
        ends, cut = [*first, *kept], list(self._rows)[len(kept) :]
        named = {each.position: each for each in ends if _SUMMARY.fullmatch(each.name.rstrip(":"))}
        for row in (ends[-1], ends[0], *named.values()):
            others = [each for each in named.values() if each is not row]
            for aside in (others, [])[: 1 + bool(others)]:
                sums = self._sums - sum(np.nan_to_num(each.values) for each in (*cut, *aside))
                if count - len(aside) > 3 and is_total(row.values, sums):
                    return [self._total_note(row, aside, is_last=row is ends[-1] and not aside)]
        return []

    def _total_note(self, total: _EndRow, others: list[_EndRow], is_last: bool) -> Finding:
        """Return the doubt, with a condition that only these rows fail."""
        rows, sizes = [total, *others], np.nan_to_num(np.abs(total.values))
        are_named = all(_SUMMARY.fullmatch(each.name.rstrip(":")) for each in rows)
        if are_named and _CAN_BE_COMPARED.fullmatch(self._naming.name):
            label, values = self._naming.name, [each.name for each in rows]
        else:  # any other name may be a sample's too
            usable = [bool(_CAN_BE_COMPARED.fullmatch(each.name)) for each in self._data]
            label = self._data[place := int(np.argmax(sizes * usable))].name
            values = [repr(float(each.values[place])).removesuffix(".0") for each in rows]
        return finding(
            "samples.total-line" if is_last else "samples.total-row",
            input=self._name,
            line=total.line,
            count=self._lines_from(total.line),
            condition=f"{label}!={','.join(values)}",
            row=total.position,
        )

    def _lines_from(self, line: int) -> int:
        return self._last_line - line + 1
