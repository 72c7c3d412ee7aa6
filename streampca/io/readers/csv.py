"""The reader of CSV and TSV.

Parsing costs more than the PCA, so a file is parsed only once, into scratch space.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, is_total
from streampca.core.labels.labels import Labels
from streampca.errors import EmptyPartError, InputError
from streampca.findings import finding
from streampca.io import arrow
from streampca.io.arrow import pa, pc
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import (
    NUMBERS,
    LabelledArray,
    Listed,
    Request,
    Rows,
    Table,
    Taken,
    TextOptions,
)
from streampca.io.readers.csv_dialect import line_offsets, sniff
from streampca.io.readers.csv_layout import Cells, find_layout
from streampca.io.readers.text import not_text, open_text
from streampca.io.sources.source import reading
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, Watched, overlapped

_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_LINES = 24  # at least
_LONGEST_LINE = 1 << 24
_LONGEST_QUOTED = 1 << 20
_BYTES_A_CHARACTER = 56  # at the peak of parsing a batch of one-digit numbers
_MOST_THREADS = 4
_DECIMAL_COMMAS = r"[-+]?\d*,\d+([eE].*)?|.*[;\t].*|\d+ +-?\d+"  # or rows that were split at them


def list_arrays(place: Place) -> list[Listed]:
    table = _TextTable(place, TextOptions())
    encoding = f"text, {table.dialect}"
    return [Listed.of_table("/", None, table.layout.fields, encoding)]


def read(place: Place, request: Request) -> LabelledArray:
    table = _TextTable(place, request.text)
    return table.as_array(notes=table.layout.notes)


class _TextTable(Table):
    """A text file, whose dialect and layout are learnt from its first lines."""

    is_text = True

    def __init__(self, place: Place, options: TextOptions) -> None:
        self._place, self._options, self._watched = place, options, Watched.of(place)
        with open_text(place, options.encoding) as text:
            lines = _sample(text, options.skip_rows or 0)
        if place.dataset and not any(lines):
            raise EmptyPartError(f"{place} is empty. Check that it was copied in full.")
        if any("\0" in line for line in lines):
            raise not_text(place, options.encoding)
        self.dialect = sniff(lines, options)
        self.layout = find_layout(str(place), lines, self.dialect, options)
        self._batch_characters = max(SIZES.csv_batch_characters, 8 * max(map(len, lines)))
        self._cells, self.name, self.rows = Cells(options), str(place), None
        self._may_be_bare = options.decimal == "."
        self.fields, self.has_names = self.layout.fields, self.layout.named
        self.header_clause, self.former_names = self.layout.detail, self.layout.top_names

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        """Parse the whole file into scratch space, and return the rows that are stored there."""
        name, fields = self.name, self.fields
        thread_bytes = _BYTES_A_CHARACTER * self._batch_characters
        threads = scratch.reserve(name, thread_bytes, _MOST_THREADS)
        label_names = [fields[place].name for place in label_places]
        spill = arrow.LabelSpill(scratch.new_file(), label_names, name)
        parse = partial(self._parse, places=np.array(taken.places), label_places=label_places)
        notes = []

        def blocks() -> Iterator[Array]:
            empty = trailing = 0
            sums, last = np.zeros(taken.width), np.zeros(taken.width)
            with reading(name), open_text(self._place, self._options.encoding) as text:
                for values, labels, is_filled in overlapped(parse, self._batches(text), threads):
                    yield values
                    spill.write(labels, len(values))
                    empty += len(is_filled) - len(values)
                    trailing += len(is_filled)
                    if len(values):
                        trailing = int(is_filled[::-1].argmax())
                        with np.errstate(all="ignore"):
                            sums, last = sums + np.nansum(values, axis=0), values[-1]
            if empty > trailing:
                count = wording.count(empty - trailing, "row")
                notes.append(finding("empty-rows", input=name, count=count))
            if spill.rows > 3 and is_total(last, sums):
                notes.append(finding("samples.totals", input=name))

        stored = {"address": self._place.address, "watched": (self._watched,)}
        (source,) = copy_to_scratch(blocks(), taken.width, scratch, name, **stored)
        source = replace(source, notes=tuple(notes))
        return Rows([source], [self._labels(spill, *each) for each in enumerate(label_names)])

    def _batches(self, text: IO[str]) -> Iterator[tuple[range, str]]:
        """Yield whole rows of text for one thread to parse, each time after their line numbers."""
        line, quote = self.layout.lines_before + 1, self.dialect.quote
        for _ in range(self.layout.lines_before):
            text.readline()
        while batch := text.read(self._batch_characters) + text.readline(_LONGEST_LINE):
            # A quoted cell may hold line breaks. A stray quote must not swallow the whole file.
            more, extra, quotes = [], 0, batch.count(quote) if quote else 0
            while quotes % 2 and extra < _LONGEST_QUOTED and (following := text.readline()):
                more.append(following)
                extra, quotes = extra + len(following), quotes + following.count(quote or "")
            batch += "".join(more)
            lines = range(line, line + batch.count("\n", 0, -1) + 1)
            yield lines, batch
            line = lines.stop

    def _parse(
        self, batch: tuple[range, str], places: Array, label_places: Sequence[int]
    ) -> tuple[Array, list[Any], Array]:
        """Return a batch's float64 values, its labels as text, and which rows are not empty."""
        (text_lines, text), width = batch, len(self.fields)
        rows = self.dialect.split(text)
        lines = text_lines.start + np.arange(len(rows))
        if len(rows) < len(text_lines):
            lines = text_lines.start + line_offsets(rows)[:-1]
            self._check_no_rows_in_cells(rows, lines)

        cells, offsets = rows.values, arrow.as_numpy(rows.offsets)
        starts, is_whole = offsets[:-1], np.diff(offsets) == width
        is_filled = is_whole
        values = self._bare_numbers(cells, starts, places) if is_whole.all() else None
        if values is None:
            cells = pc.utf8_trim_whitespace(cells)
            is_filled = np.add.reduceat(arrow.as_numpy(pc.binary_length(cells)), starts) > 0
            for row in np.flatnonzero(is_filled & ~is_whole):
                raise self._ragged(rows[row].as_py(), lines[row])
            starts = starts[is_filled]
            values = self._numbers(_cells_at(cells, starts, places), lines[is_filled], places)
        if self._cells.missing_numbers:
            values = np.where(np.isin(values, self._cells.missing_numbers), np.nan, values)
        labels = [pc.utf8_trim_whitespace(cells.take(starts + place)) for place in label_places]
        return values.reshape(-1, len(places)), labels, is_filled[is_whole]

    def _bare_numbers(self, cells: Any, starts: Array, places: Array) -> Array | None:
        """Parse the usual numbers, which need no tidying, or return None and never try again."""
        if self._may_be_bare:
            with suppress(pa.ArrowInvalid):
                return arrow.numbers(_cells_at(cells, starts, places).cast(pa.float64()))
        self._may_be_bare = False
        return None

    def _check_no_rows_in_cells(self, rows: Any, lines: Array) -> None:
        """Refuse a stray quote, which makes one cell of all the rows up to the next quote."""
        delimiter, fields = self.dialect.delimiter, self.fields
        numbers = sum(each.holds == NUMBERS for each in fields)
        is_broken = pc.match_substring(rows.values, "\n")
        owners = rows.value_parent_indices().filter(is_broken).to_pylist()
        for row, cell in zip(owners, rows.values.filter(is_broken).to_pylist(), strict=True):
            parts = cell.replace("\n", delimiter).split(delimiter)
            found = sum(self._cells.is_value(part.strip()) for part in parts[1:-1])
            if cell.count(delimiter) >= len(fields) - 1 and found >= numbers:
                raise InputError(
                    f"{self._place}: a quote in line {lines[row]} is not closed there, and takes "
                    "in the rows after it. Close it, or remove it."
                )

    def _ragged(self, cells: list[str], line: int) -> InputError:
        """Return the error for a row of the wrong length."""
        return InputError(
            f"{self._place}: line {line} has {wording.count(len(cells), 'field')} where the others "
            f"have {len(self.fields):,}: {self.dialect.delimiter.join(cells)[:60]!r}. Correct or "
            "remove that line. If it is split at the wrong places, give --delimiter, or "
            "--decimal , for decimal commas. If it is a title, give --skip-rows."
        )

    def _numbers(self, cells: Any, lines: Array, places: Array) -> Array:
        """Parse the cells of these lines and columns, row after row, with NaN where missing."""
        if (numbers := self._cells.as_floats(cells)) is not None:
            return arrow.numbers(numbers)
        for at, cell in enumerate(cells.to_pylist()):
            if not self._cells.is_value(cell):
                row, column = divmod(at, len(places))
                raise self._not_a_number(cell, lines[row], places[column])
        raise ValueError("a number cannot be parsed")

    def _not_a_number(self, cell: str, line: int, place: int) -> InputError:
        """Return the error for a cell, with the likeliest remedy."""
        name = self.layout.fields[place].name
        if cell.startswith("#") and place == 0 and not cell[1:2].isupper():  # unlike #DIV/0!
            remedy = "If that line is a comment, remove it."
        elif self._options.decimal == "." and re.fullmatch(_DECIMAL_COMMAS, cell):
            remedy = "For decimal commas, give --decimal ','. Remove any thousands separators."
        elif self._options.decimal == "," and "." in cell:
            remedy = "For decimal points, give --decimal '.'. Remove any thousands separators."
        elif re.fullmatch(r"[-+.\deE]+( +[-+.\deE]+)+", cell):
            remedy = "If spaces separate the fields, give --delimiter ' '."
        else:
            remedy = (
                f"If it marks a gap, give --na-values {cell[:40]!r}. Otherwise correct it, or "
                f"leave the column out with --exclude {name!r}."
            )
            if not self.layout.named and line == self.layout.lines_before + 1:
                remedy += " If that line names the columns, give --header."
        column = repr(name) if self.layout.named else f"{place} (counting from 0)"
        return InputError(
            f"{self._place}: line {line}, column {column} holds {cell[:60]!r}, which is not a "
            f"plain number. {remedy}"
        )

    def _labels(self, spill: arrow.LabelSpill, at: int, name: str) -> Labels:
        """Return a column of the scratch file of labels.

        They are numbers if every one would be written back just as it is spelt, and otherwise text.
        Numbers with decimal commas are always numbers, since no output has such commas.
        """
        cells = partial(spill.batches, at)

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
            return arrow.labels(name, pa.float64(), spill.rows, numbers, self.name)
        kind = next(filter(survives, (pa.int64(), pa.float64())), pa.string())
        return arrow.labels(name, kind, spill.rows, cells, self.name)


def _cells_at(cells: Any, row_starts: Array, places: Array) -> Any:
    return cells.take(np.add.outer(row_starts, places).ravel())


def _sample(text: IO[str], skipped: int) -> list[str]:
    """Return the first lines, enough to tell the layout by. Stop at any sign of binary data."""
    lines: list[str] = []
    characters = 0
    while characters < _SAMPLE_CHARACTERS or len(lines) < _SAMPLE_LINES + skipped:
        if not (line := text.readline(_LONGEST_LINE)):
            break
        lines.append(line)
        characters += len(line)
        if "\0" in line:
            break
    return lines or [""]
