"""Tables in CSV, TSV and the like."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.io import arrow, spelling
from streampca.io.arrow import pa, pc
from streampca.io.labelled import NUMBERS, VECTORS, Request, Taken
from streampca.io.readers.csv_dialect import line_offsets, sniff
from streampca.io.readers.csv_layout import find_layout, with_phrase_whole
from streampca.io.readers.text import open_text
from streampca.io.readers.text_table import LONGEST_LINE, Batch, Flaw, Parsed, TextTable
from streampca.storage.places import Watched

_LONGEST_QUOTED, _CELLS_JUDGED = 1 << 20, 16
_MOST_TYPED_COLUMNS = 1024  # past which a batch has too few rows to repay Arrow's work for each
_IRREGULAR_BATCHES, _F8 = 8, np.dtype(np.float64)
_DECIMAL_COMMAS = r"[-+]?\d*,\d+([eE].*)?|.*[;\t].*|\d+ +-?\d+"  # or rows that were split at them
_PROSE = re.compile(r"[#*(]|[-=_]{3}|\w+( \w+)?:\s")  # how a note starts, and no row's name does
_ESCAPED = rf"^'({spelling.FORMULA_START})"  # by our own writer


class CsvTable(TextTable):
    """A file of delimited or aligned cells."""

    most_threads = 4

    def __init__(self, watched: Watched, request: Request, lines: list[str]) -> None:
        super().__init__(watched, request, lines)
        options, self._revision = request.text, request.revision
        self.dialect, is_revised = sniff(lines, options, self._revision)
        self.layout = layout = find_layout(self.name, lines, self.dialect, options, self._revision)
        self.description, self._may_be_bare = f"text, {self.dialect}", options.decimal == "."
        self.fields, self.has_names, self._lengths = layout.fields, layout.named, {**layout.lengths}
        self.header_clause, self.former_names = layout.detail, layout.top_names
        self.notes = layout.notes + (() if options.defers_errors else layout.row_notes)
        self.row_notes = layout.row_notes if options.defers_errors else ()
        is_plain = (
            not (self.dialect.is_aligned or self.dialect.has_bare_lists) and self._may_be_bare
        )
        is_narrow = len(self.fields) <= _MOST_TYPED_COLUMNS
        self._may_be_regular = _IRREGULAR_BATCHES if is_plain and is_narrow else 0
        self.revised = 2 if is_revised or layout.is_revised else 0

    def look_for(self, columns: Collection[str], vectors: Collection[str]) -> None:
        for place, each in enumerate(self.fields):
            if each.name not in vectors or each.holds == VECTORS:
                continue
            if not (cells := self._first_filled(place)):
                self.blank_names = {*self.blank_names, each.name}
            elif length := spelling.vector_length(cells, is_named=True):
                self.take_as_vectors(each.name, length)

    def _first_filled(self, place: int) -> list[str]:
        """Return a column's first few cells that are not missing, however far down they are."""
        gaps = [*self._cells.missing, spelling.NULL_LIST]
        with open_text(self._watched.place, self._options.encoding) as text:
            for _, batch in self._batches(text):
                rows = self.dialect.split(batch)
                whole = rows.filter(pc.equal(rows.value_lengths(), len(self.fields)))
                cells = pc.utf8_trim_whitespace(pc.list_element(whole, place))
                if len(filled := arrow.with_nulls(cells, gaps).drop_null()):
                    return list(filled[:_CELLS_JUDGED].to_pylist())
        return []

    def _batches(self, text: IO[str]) -> Iterator[Batch]:
        """Yield whole rows of text for one thread to parse, each time after their line numbers."""
        line, quote = self.layout.lines_before + 1, self.dialect.quote
        for _ in range(self.layout.lines_before):
            text.readline()
        while batch := text.read(self._batch_characters) + text.readline(LONGEST_LINE):
            # A quoted cell may hold line breaks. A stray quote must not swallow the whole file.
            more, extra, quotes = [], 0, batch.count(quote) if quote and quote in batch else 0
            while quotes % 2 and extra < _LONGEST_QUOTED and (following := text.readline()):
                more.append(following)
                extra, quotes = extra + len(following), quotes + following.count(quote or "")
            batch += "".join(more)
            breaks = np.frombuffer(batch.encode(), np.uint8)[:-1] == ord("\n")  # `count` is slower
            lines = range(line, line + int(np.count_nonzero(breaks)) + 1)
            yield lines, batch
            line = lines.stop

    def _parse(self, batch: Batch, taken: Taken, label_places: Sequence[int]) -> Parsed:
        (text_lines, text), width, places = batch, len(self.fields), np.array(taken.places)
        if self._may_be_regular > 0 and (parsed := self._parse_regular(batch, taken, label_places)):
            return parsed
        rows = self.dialect.split(text)
        lines = text_lines.start + np.arange(len(rows))
        if len(rows) < len(text_lines):
            lines = text_lines.start + line_offsets(rows)[:-1]
            self._check_no_rows_in_cells(rows, lines)
        if self.layout.has_phrases and pc.greater(rows.value_lengths(), width).true_count:
            joined = (with_phrase_whole(row, width, self._cells) for row in rows.to_pylist())
            rows = pa.array(joined, rows.type)

        cells, offsets = rows.values, arrow.as_numpy(rows.offsets)
        starts, is_whole = offsets[:-1], np.diff(offsets) == width
        is_empty, flaws = np.zeros(len(rows), bool), dict[int, Flaw]()
        is_plain = is_whole.all() and not taken.is_vectors
        if (values := self._bare_numbers(cells, starts, places) if is_plain else None) is None:
            cells = pc.utf8_trim_whitespace(cells)
            is_empty = np.add.reduceat(arrow.as_numpy(pc.binary_length(cells)), starts) == 0
            # A blank line is no row, but a line of delimiters is one of gaps.
            has_gaps = taken.is_vectors or (width > 1 and self._revision >= 2)
            kept = np.flatnonzero(~is_empty | (is_whole & has_gaps))
            starts = np.where(is_whole & ~is_empty, starts, len(cells))[kept]
            cells = pa.concat_arrays([cells, pa.nulls(width, cells.type)])  # for all other rows
            lines, is_empty, own = lines[kept], is_empty[kept], _cells_at(cells, starts, places)
            values, messages = (self._lists if taken.is_vectors else self._numbers)(
                own, lines, places
            )
            for row in sorted({*messages, *np.flatnonzero(~is_whole[kept]).tolist()}):
                spelt = [each.strip() for each in rows[kept[row]].as_py()]
                message = messages.get(row) or self._ragged(spelt, lines[row])
                flaws[row] = Flaw(message, row in messages, self._is_prose(spelt))
        names, *labels = (cells.take(starts + at) for at in (self._naming_place, *label_places))
        values = values if taken.is_vectors else values.reshape(len(lines), len(places))
        return Parsed(
            values, self._tidied(labels), pc.utf8_trim_whitespace(names), lines, is_empty, flaws
        )

    def _parse_regular(self, batch: Batch, taken: Taken, labels: Sequence[int]) -> Parsed | None:
        """Have Arrow convert whole rows of plain numbers as it splits them, in half the time.

        Return None for any other batch. After a few of those, it is tried no more.
        """
        (lines, text), places, naming = batch, taken.places, self._naming_place
        if taken.is_vectors or not places or set(places).intersection(labels):
            return None
        kinds = dict.fromkeys([*labels, naming], pa.string()) | dict.fromkeys(places, pa.float64())
        with suppress(pa.ArrowInvalid):
            table = self.dialect.typed(text, len(self.fields), kinds, self._cells.missing)
            values = arrow.matrix_of(table.select(list(map(str, places))), taken, _F8, self.name, 0)
            if (
                len(values) == len(lines)
                and not np.isnan(values[np.isnan(values[:, 0])]).all(1).any()
            ):
                own = [table[str(at)].combine_chunks() for at in labels]
                # A number is no name, such as that of a row of totals.
                names = table[str(naming)].combine_chunks()
                names = pa.nulls(len(lines)) if naming in places else pc.utf8_trim_whitespace(names)
                starts, is_empty = np.arange(lines.start, lines.stop), np.zeros(len(lines), bool)
                return Parsed(values, self._tidied(own), names, starts, is_empty, {})
        self._may_be_regular -= 1
        return None

    def _tidied(self, labels: Sequence[Any]) -> list[Any]:
        trimmed = list(map(pc.utf8_trim_whitespace, labels))
        if self.layout.holds_scores:
            return [pc.replace_substring_regex(each, _ESCAPED, r"\1") for each in trimmed]
        return trimmed

    def _is_prose(self, cells: list[str]) -> bool:
        """Tell a note, such as a table's source, from a row that is damaged or cut short."""
        is_row = len(cells) == len(self.fields) and any(cells[1:])
        if is_row or any(self._cells.number(cell) is not None for cell in cells):
            return False
        is_out_of_place = self.fields[0].holds == NUMBERS and re.search(r"[^\W\d]{3}", cells[0])
        return bool(_PROSE.match(cells[0]) or (is_out_of_place and len(self.fields) > 1))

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
        is_list = pc.match_substring_regex(rows.values, r"^\w*\(?[\[{][-+\s\d.,eEnaif]*[\]}]")
        is_broken = pc.and_not(pc.match_substring(rows.values, "\n"), is_list)
        owners = rows.value_parent_indices().filter(is_broken).to_pylist()
        for row, cell in zip(owners, rows.values.filter(is_broken).to_pylist(), strict=True):
            parts = re.sub(r"\n\s*", delimiter, cell).split(delimiter)  # paragraphs are no gaps
            found = sum(self._cells.is_value(part.strip()) for part in parts[1:-1])
            is_prose = 2 * found * len(fields) < numbers * len(parts[1:-1])
            if cell.count(delimiter) >= len(fields) - 1 and found >= numbers and not is_prose:
                raise InputError(
                    f"{self.name}: a quote in line {lines[row]} is not closed there, and takes "
                    "in the rows after it. Close it, or remove it."
                )

    def _ragged(self, cells: list[str], line: int) -> str:
        """Return the message for a row of the wrong length."""
        return (
            f"{self.name}: line {line} has {wording.count(len(cells), 'field')} where the others "
            f"have {len(self.fields):,}: {self.dialect.delimiter.join(cells)[:60]!r}. Correct or "
            "remove that line. If it is split at the wrong places, give --delimiter, or "
            "--decimal , for decimal commas. If it is a title, give --skip-rows."
        )

    def _numbers(self, cells: Any, lines: Array, places: Array) -> tuple[Array, dict[int, str]]:
        """Parse these lines and columns, row after row. Give a message for each row that fails."""
        if (numbers := self._cells.as_floats(cells)) is not None:
            return arrow.numbers(numbers), {}
        is_wrong = self._cells.are_no_values(cells)
        wrong = np.flatnonzero(arrow.as_numpy(is_wrong))
        firsts = wrong[np.unique(wrong // len(places), return_index=True)[1]]
        messages = {}
        for at, cell in zip(firsts.tolist(), cells.take(firsts).to_pylist(), strict=True):
            row, column = divmod(at, len(places))
            messages[row] = self._not_a_number(cell, lines[row], places[column])
        if (numbers := self._cells.as_floats(pc.if_else(is_wrong, None, cells))) is None:
            raise ValueError("a number cannot be parsed")
        return arrow.numbers(numbers), messages

    def _lists(self, cells: Any, lines: Array, places: Array) -> tuple[Any, dict[int, str]]:
        """Do as `_numbers`, for one column of vectors."""
        cells = arrow.with_nulls(cells, [*self._cells.missing, spelling.NULL_LIST])
        length = self._lengths[places[0]]
        if (lists := arrow.parsed_lists(cells, length)) is not None:
            return lists, {}
        texts, messages = cells.to_pylist(), {}
        for row, cell in enumerate(texts):
            if problem := cell and spelling.list_problem(cell, length):
                messages[row] = f"{self._location(lines[row], places[0])} {problem}"
                texts[row] = None
        if (lists := arrow.parsed_lists(pa.array(texts, pa.string()), length)) is None:
            raise ValueError("a list cannot be parsed")
        return lists, messages

    def _location(self, line: int, place: int) -> str:
        column = repr(self.fields[place].name) if self.has_names else f"{place} (counting from 0)"
        return f"{self.name}: line {line}, column {column}"

    def _not_a_number(self, cell: str, line: int, place: int) -> str:
        """Return the message for a cell, with the likeliest remedy."""
        name = self.layout.fields[place].name
        if cell.startswith("#") and place == 0 and not cell[1:2].isupper():  # unlike #DIV/0!
            remedy = "If that line is a comment, remove it."
        elif len(self.fields) > 1 and _is_a_list(cell):
            remedy = (
                f"If such lists are the data, give --dataset {name!r}. If not, give --exclude "
                f"{name!r}."
            )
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
        where = self._location(line, place)
        return f"{where} holds {cell[:60]!r}, which is not a plain number. {remedy}"


def _is_a_list(cell: str) -> bool:
    """Tell a list from a number with a decimal comma or with spaces, and from a row of those."""
    has_points = cell.count(".") > 1 and "," not in cell
    return bool(spelling.vector_length([cell], is_named=has_points))


def _cells_at(cells: Any, row_starts: Array, places: Array) -> Any:
    return cells.take(np.add.outer(row_starts, np.array(places, int)).ravel())
