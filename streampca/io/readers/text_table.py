"""What CSV and JSON Lines share: batches of lines are parsed, once, into scratch space.

Parsing costs more than the PCA. Only the end of a file tells which rows are its footer, so every
row is stored, and the last are cut off afterwards.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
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
from streampca.io.labelled import FLAWS, NUMBERS, VECTORS, Request, Rows, Table, Taken
from streampca.io.readers.csv_layout import Cells
from streampca.io.readers.text import open_text
from streampca.io.sources.source import reading
from streampca.io.spelling import COUNTER
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import Watched, overlapped

LONGEST_LINE = 1 << 24

_BYTES_A_CHARACTER = 56  # at the peak of parsing a batch of one-digit numbers
_LONGEST_FOOTER = 100  # in lines, besides those of `skip_footer`
_LAST_ROWS_KEPT = 8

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
    encoding: str  # as `inspect` shows it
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
        threads = scratch.reserve(name, thread_bytes, self.most_threads)
        names = [self.fields[at].name for at in label_places] + [FLAWS] * options.defers_errors
        spill = arrow.LabelSpill(scratch.new_file(), names, name)
        parse = partial(self._parse, taken=taken, label_places=label_places)
        end, notes = _End(self.name, options.skip_footer, options.defers_errors), list[Finding]()

        def blocks() -> Iterator[Array]:
            with reading(self.name), open_text(place, options.encoding) as text:
                for parsed in overlapped(parse, self._batches(text), threads):
                    end.add(parsed)
                    notes.extend(() if notes else parsed.notes)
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
            notes=(*self.row_notes, *notes, *last_notes),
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


class _LastRow(NamedTuple):
    position: int
    line: int
    name: str
    values: Any  # an array, or None for vectors
    is_flawed: bool


class _End:
    """Where a table ends, going by the batches so far: above its footer and its empty rows."""

    def __init__(self, name: str, skipped: int, defers_errors: bool) -> None:
        self._name, self._skipped, self._defers_errors = name, skipped, defers_errors
        self._rows = deque[_LastRow](maxlen=skipped + _LAST_ROWS_KEPT)  # neither empty nor prose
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
                self._sums = self._sums + np.nansum(matrix, axis=0)
        for row in np.flatnonzero(is_row)[-self._skipped - _LAST_ROWS_KEPT :].tolist():
            name, values = parsed.names[row].as_py(), None if matrix is None else matrix[row].copy()
            self._rows.append(
                _LastRow(self._count + row, int(lines[row]), name or "", values, row in flaws)
            )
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
                cut = sum(np.nan_to_num(each.values) for each in list(self._rows)[len(kept) :])
                if is_total(last.values, self._sums - cut):
                    notes.append(
                        finding(
                            "samples.total-line",
                            input=self._name,
                            line=last.line,
                            count=self._lines_from(last.line),
                        )
                    )
        return count, notes

    def _lines_from(self, line: int) -> int:
        return self._last_line - line + 1
