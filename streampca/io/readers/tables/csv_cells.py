"""This module tells what a text table's cells hold, and from that what each of its rows is."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from streampca.options.table import Options

GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
BOOLEANS = {
    spelling: str(int(value))
    for value in (True, False)
    for spelling in (str(value), str(value).upper(), str(value).lower())
}

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)")
# These are meant as numbers: 1,5 or 1 234.5, $12, 12%, (12), 12 kg, and wrongly split rows.
_FORMATTED_NUMBER = re.compile(
    r"[-+−(<>'=]*[$€£¥]?\s?[-−]?\d([\d.,'’\s]*\d)?([eE][-+]?\d+)?(\s?[%$€£)]|\s[^\W\d]{1,3}|-)?"  # noqa: RUF001
    r"|.*[;\t]\s*-?\d+|\d+[;\t].*|[-+.\deE]+(\s+[-+.\deE]+)+"
)
_DATE = re.compile(
    r"\d{1,2}\.\d{1,2}\.(\d\d){1,2}|\d+(\.\d+){3}|\d{4}-\d\d-\d\d.*|\d+ [A-Z][a-z]{2}"
)


class TextRow(NamedTuple):
    line: int  # the first, counting from 1
    last_line: int
    cells: list[str]


class Cells:
    """This tells whether a cell holds a number, a gap or a word, given the options."""

    def __init__(self, options: Options) -> None:
        self.gaps = frozenset((*GAPS, *map(str, options.na_values or ())))
        self._swap = str.maketrans(",.", ".,") if options.decimal == "," else {}
        # -999 also stands for -999.0, as a column of floats spells it.
        self.gap_values = [value for gap in self.gaps if (value := self.number(gap)) is not None]

    def number(self, cell: str) -> float | None:
        plain = BOOLEANS.get(cell) or cell.translate(self._swap)
        return float(plain) if _NUMBER.fullmatch(plain) else None

    def is_value(self, cell: str) -> bool:
        return cell in self.gaps or self.number(cell) is not None

    def is_word(self, cell: str) -> bool:
        """Tell whether a cell is text, and not a gap or something that is meant as a number."""
        if self.is_value(cell):
            return False
        return not _FORMATTED_NUMBER.fullmatch(cell) or bool(_DATE.fullmatch(cell))

    def are_numbers(self, cells: Sequence[str]) -> bool:
        """Tell whether a column is meant as numbers, though some of its cells may not be."""
        distinct = set(cells) - self.gaps
        words = set(filter(self.is_word, distinct))
        in_cells = sum(cell in words for cell in cells), sum(cell in distinct for cell in cells)
        return 2 * len(words) <= len(distinct) or 2 * in_cells[0] <= in_cells[1]


class RowClassifier:
    """This tells titles, headers and data apart, by what a row has in the number columns.

    It learns which columns those are from `rows`, of which most must be data.
    """

    def __init__(self, rows: Sequence[TextRow], width: int, cells: Cells) -> None:
        self.width, self.cells = width, cells
        whole = [row.cells for row in rows if len(row.cells) == width]
        self.numeric = {at for at in range(width) if cells.are_numbers([row[at] for row in whole])}

    def number_cells(self, row: TextRow) -> list[str]:
        """Return a row's cells in the number columns, or none if it is too short for a header."""
        short = self.width - len(row.cells)
        padded = [""] * short + row.cells
        return [padded[place] for place in sorted(self.numeric)] if short <= 1 else []

    def numbers(self, row: TextRow) -> list[float]:
        values = map(self.cells.number, self.number_cells(row))
        return [value for value in values if value is not None]

    def is_header(self, row: TextRow) -> bool:
        under = self.number_cells(row)
        words = list(filter(self.cells.is_word, under))
        filled, width = sum(map(bool, row.cells)), self.width
        only_one = filled == 1 and (width > 2 or len(row.cells) < width)
        # One word several times over, beside numbers, is a marker of gaps.
        enough = len(words) == len(under) or 2 * len(set(words)) >= len(under)
        return bool(words) and enough and not only_one

    def is_only_words(self, row: TextRow) -> bool:
        return self.is_header(row) and not self.numbers(row)

    def is_data(self, row: TextRow) -> bool:
        return len(row.cells) == self.width and all(
            map(self.cells.is_value, self.number_cells(row))
        )

    def heading(self, rows: list[TextRow]) -> list[TextRow]:
        return list(takewhile(lambda row: not self.is_data(row), rows[:-1]))

    def is_title(self, row: TextRow) -> bool:
        has_numbers = any(self.cells.number(cell) is not None for cell in row.cells)
        is_row = len(row.cells) == self.width and any(row.cells[1:])
        return not (has_numbers or is_row or row.cells[0] in self.cells.gaps)

    def is_part_of_table(self, row: TextRow, has_header: bool) -> bool:
        """Tell whether a skipped row looks like data, or like the header that the table lacks."""
        if not (self.numeric and len(row.cells) == self.width > 1):
            return False
        is_data = len(self.numbers(row)) == len(self.numeric)
        return is_data or (not has_header and self.is_header(row))
