"""This module reads CSV and TSV.

Parsing costs more than the PCA, so a file is parsed only once, into scratch space.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.io import arrow
from streampca.io.arrow import pa, pa_csv, pc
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
from streampca.io.readers.csv_dialect import LONGEST_LINE, sniff
from streampca.io.readers.csv_layout import BOOLEANS, Cells, find_layout
from streampca.io.readers.text import not_text, open_text
from streampca.io.sources.source import reading
from streampca.sizes import SIZES
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, Watched, overlapped

_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_LINES = 24  # at least
_LONGEST_QUOTED = 1 << 20
_BYTES_A_CHARACTER = 56  # at the peak of parsing a batch of one-digit numbers
_BYTES_A_COLUMN = 4000
_MOST_THREADS = 4
_DECIMAL_COMMAS = r"[-+]?\d*,\d+([eE].*)?|.*[;\t].*|\d+ +-?\d+"  # or rows that were split at them


def list_arrays(place: Place) -> list[Listed]:
    table = _TextTable(place, TextOptions())
    encoding = f"text, {table.dialect}"
    return [Listed.of_table("/", None, table.layout.fields, encoding)]


def read(place: Place, request: Request) -> LabelledArray:
    table = _TextTable(place, request.text)
    return table.as_array(notes=table.layout.notes)


@dataclass(frozen=True)
class _LineBatch:
    """A batch holds whole rows of the text, which one thread parses at a time."""

    first_line: int
    text: str

    def line_at(self, offset: int) -> int:
        """Return the file's line number at an offset in `text`, or the first if it is negative."""
        return self.first_line + self.text.count("\n", 0, max(offset, 0))


@dataclass(frozen=True)
class _Parsed:
    """This is a parsed batch, without its blank rows. `values` is C-ordered float64."""

    values: Array
    labels: list[Any]  # Arrow's columns of text
    blank_rows: int


class _TextTable(Table):
    """A text table learns its dialect and layout from its first lines, and parses on `read`."""

    is_text = True

    def __init__(self, place: Place, options: TextOptions) -> None:
        self._place, self._options, self._watched = place, options, Watched.of(place)
        with open_text(place, options.encoding) as text:
            lines = _sample(text, options.skip_rows or 0)
        if any("\0" in line for line in lines):
            raise not_text(place, options.encoding)
        self.dialect = sniff(lines, options)
        self.layout = find_layout(str(place), lines, self.dialect, options)
        self._batch_characters = max(SIZES.csv_batch_characters, 8 * max(map(len, lines)))
        self._cells, self.name, self.rows = Cells(options), str(place), None
        self.fields, self.has_names = self.layout.fields, self.layout.named
        self.header_clause, self.former_names = self.layout.detail, self.layout.top_names

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        """Parse the whole file into scratch space, and return the rows that are stored there."""
        name, fields = self.name, self.fields
        thread_bytes = _BYTES_A_CHARACTER * self._batch_characters + _BYTES_A_COLUMN * len(fields)
        threads = scratch.reserve(name, thread_bytes, _MOST_THREADS)
        label_names = [fields[place].name for place in label_places]
        spill = arrow.LabelSpill(scratch.new_file(), label_names, name)
        parse = partial(self._parse, places=np.array(taken.places), label_places=label_places)
        notes = []

        def blocks() -> Iterator[Array]:
            blank_rows, sums, last = 0, np.zeros(taken.width), np.zeros(taken.width)
            with reading(name), open_text(self._place, self._options.encoding) as text:
                for parsed in overlapped(parse, self._batches(text), threads):
                    yield parsed.values
                    spill.write(parsed.labels, len(parsed.values))
                    blank_rows += parsed.blank_rows
                    if len(parsed.values):
                        with np.errstate(all="ignore"):
                            sums, last = sums + np.nansum(parsed.values, axis=0), parsed.values[-1]
            if blank_rows:
                notes.append(f"skipped {wording.count(blank_rows, 'row')} with every field empty")
            if spill.rows > 3 and _is_total(last, sums):
                notes.append("its last row is the sum of the others. If that is a total, remove it")

        stored = {"address": self._place.address, "watched": (self._watched,)}
        (source,) = copy_to_scratch(blocks(), taken.width, scratch, name, **stored)
        source = replace(source, notes=tuple(f"{name}: {note}." for note in notes))
        return Rows([source], [_labels(spill, *each, name) for each in enumerate(label_names)])

    def _batches(self, text: IO[str]) -> Iterator[_LineBatch]:
        line, quote = self.layout.lines_before + 1, self.dialect.quote
        for _ in range(self.layout.lines_before):
            text.readline()
        while batch := text.read(self._batch_characters) + text.readline(LONGEST_LINE):
            # A quoted cell may hold line breaks. A stray quote must not swallow the whole file.
            more, extra, is_open = [], 0, batch.count(quote) % 2
            while is_open and extra < _LONGEST_QUOTED and (following := text.readline()):
                more.append(following)
                extra, is_open = extra + len(following), (is_open + following.count(quote)) % 2
            batch += "".join(more)
            yield _LineBatch(line, batch)
            line += batch.count("\n")

    def _parse(self, batch: _LineBatch, places: Array, label_places: Sequence[int]) -> _Parsed:
        batch = replace(batch, text=self.dialect.tidied(batch.text))
        table = self._split(batch)
        columns = [column.combine_chunks() for column in table.columns]
        if self.dialect.quote in batch.text and len(table) < batch.text.count("\n"):
            self._check_no_rows_in_cells(columns, batch)
        cells = pc.utf8_trim_whitespace(pa.concat_arrays([columns[place] for place in places]))
        shape = len(places), len(table)

        blank = arrow.as_numpy(pc.equal(pc.binary_length(cells), 0)).reshape(shape).all(axis=0)
        for column in columns if blank.any() else ():
            blank &= arrow.as_numpy(pc.equal(pc.utf8_trim_whitespace(column), ""))
        values = self._numbers(cells, batch, places).reshape(shape).T[~blank]
        values[np.isin(values, self._cells.gap_values)] = np.nan
        labels = [columns[place].filter(~blank) for place in label_places]
        return _Parsed(np.ascontiguousarray(values), labels, int(blank.sum()))

    def _check_no_rows_in_cells(self, columns: list[Any], batch: _LineBatch) -> None:
        """Refuse a stray quote, which makes one cell of all the rows up to the next quote."""
        delimiter, fields = self.dialect.delimiter, self.layout.fields
        numbers = sum(each.holds == NUMBERS for each in fields)
        for column in columns:
            for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
                parts = cell.replace("\n", delimiter).split(delimiter)
                found = sum(self._cells.is_value(part.strip()) for part in parts[1:-1])
                if cell.count(delimiter) >= len(fields) - 1 and found >= numbers:
                    start = self.dialect.quote + cell.partition("\n")[0] + "\n"
                    line = batch.line_at(batch.text.find(start))
                    raise InputError(
                        f"{self._place}: a quote in line {line} is not closed there, and takes in "
                        "the rows after it. Close it, or remove it."
                    )

    def _split(self, batch: _LineBatch) -> Any:
        """Split a batch into an Arrow table of text, and refuse a row of the wrong length."""
        names, dialect = [str(place) for place in range(len(self.layout.fields))], self.dialect
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t{dialect.delimiter}{dialect.quote}"):
                return "skip"
            ragged.append((row.text, row.actual_columns))
            return "error"

        data = batch.text.encode()
        try:
            return pa_csv.read_csv(
                pa.BufferReader(data),
                pa_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pa_csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quote,
                    escape_char=dialect.escape or False,
                    newlines_in_values=True,
                    invalid_row_handler=on_ragged,
                ),
                pa_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            if not ragged:
                raise
        text, count = ragged[0]
        line = batch.first_line + f"\n{batch.text}\n".partition(f"\n{text.rstrip()}")[0].count("\n")
        raise InputError(
            f"{self._place}: line {line} has {wording.count(count, 'field')} where the others have "
            f"{len(names):,}: {text[:60]!r}. Correct or remove that line. If it is split at the "
            "wrong places, give --delimiter, or --decimal , for decimal commas. If it is a title, "
            "give --skip-rows."
        )

    def _numbers(self, cells: Any, batch: _LineBatch, places: Array) -> Array:
        """Parse `cells`, which run column after column, as float64 with NaN for gaps."""
        plain = pc.if_else(pc.is_in(cells, pa.array(self._cells.gaps)), None, cells)
        if self._options.decimal == ",":  # a point may then part thousands, so it must fail
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "_"), ",", ".")
        with suppress(pa.ArrowInvalid):
            return arrow.numbers(plain.cast(pa.float64()))
        with suppress(pa.ArrowInvalid):
            digits = pa.array(BOOLEANS.values()).take(pc.index_in(plain, pa.array(BOOLEANS)))
            return arrow.numbers(pc.coalesce(digits, plain).cast(pa.float64()))
        by_row = np.array(cells.to_pylist(), object).reshape(len(places), -1).T
        for row in by_row:
            for place, cell in zip(places, row, strict=True):
                if not self._cells.is_value(cell):
                    raise self._not_a_number(cell, int(place), batch)
        raise ValueError("a number cannot be parsed")

    def _not_a_number(self, cell: str, place: int, batch: _LineBatch) -> InputError:
        """Return the error for a cell, with its line and the likeliest remedy."""
        edge = rf"[\s{re.escape(self.dialect.delimiter + self.dialect.quote)}]"
        found = re.search(rf"(?<={edge}){re.escape(cell)}(?={edge})", f"\n{batch.text}\n")
        line = batch.line_at(found.start() - 1) if found else batch.first_line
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


def _sample(text: IO[str], skipped: int) -> list[str]:
    """Return the first lines, enough to tell the layout by. Stop at any sign of binary data."""
    lines: list[str] = []
    characters = 0
    while characters < _SAMPLE_CHARACTERS or len(lines) < _SAMPLE_LINES + skipped:
        if not (line := text.readline(LONGEST_LINE)):
            break
        lines.append(line)
        characters += len(line)
        if "\0" in line:
            break
    return lines or [""]


@np.errstate(all="ignore")
def _is_total(last: Array, sums: Array) -> bool:
    """Tell whether the last row is the total of the others. `sums` include that row.

    Most columns must agree, and only roughly, since a spreadsheet may round its totals and leave
    some out.
    """
    given = np.isfinite(last) & (last != 0)
    agree = np.isclose(2 * last[given], sums[given], rtol=1e-3, atol=0)
    return bool(2 * agree.sum() > len(last))


def _labels(spill: arrow.LabelSpill, at: int, name: str, table: str) -> Labels:
    """Return a column of the scratch file of labels.

    They are numbers if every one would be written back just as it is spelt, and otherwise text.
    """

    def cells() -> Iterator[Any]:
        return map(pc.utf8_trim_whitespace, spill.batches(at))

    def survives(kind: Any) -> bool:
        try:
            spellings = ((each, each.cast(kind).cast(pa.string())) for each in cells())
            return all(
                pc.replace_substring_regex(one, r"\.0$", "").equals(other)
                for one, other in spellings
            )
        except pa.ArrowInvalid:
            return False

    kind = next(filter(survives, (pa.int64(), pa.float64())), pa.string())
    return arrow.labels(name, kind, spill.rows, cells, table)
