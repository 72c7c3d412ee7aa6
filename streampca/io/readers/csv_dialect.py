"""The dialect of a text table, and the splitting of its lines into cells."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.io import arrow
from streampca.io.arrow import pa, pa_csv, pc
from streampca.io.labelled import TextOptions
from streampca.io.spelling import vector_length

_DELIMITERS = "\t;|,"  # of two that fit equally, the first is less likely to be part of a cell
_NUMBER_LIKE = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_WORD = re.compile(rb'"([^"]*)"(?!\S)|(\S+)')
_QUOTED = rf'(?<![^\s{_DELIMITERS}])"[^"]*(?:""[^"]*)*"(?![^\s{_DELIMITERS}])'
_ITEMS = r"[-+\s\d.,eE]*(?:(?:nan|NULL|None|inf|np\.\w+\([^()]*\))[-+\s\d.,eE]*)*"
# Three values or more, unlike a citation. The last list in a file's first lines may be cut short.
_LIST = rf"[\[{{](?=\s*(?:[^\s,\]}}]{{1,40}}[\s,]+){{2}}){_ITEMS}(?:[\]}}]|\Z)"
_LINES_TRIED = 16
_ROW_END = b"\xff"  # which UTF-8 never has
_LINE_BREAK = b"\r" + _ROW_END + b"\r"


@dataclass(frozen=True)
class Dialect:
    """The way in which cells are separated and quoted."""

    delimiter: str
    quote: str | None = '"'
    escape: str | None = None  # where a quote is not simply doubled
    is_aligned: bool = False  # whether any run of spaces or tabs separates cells
    has_bare_lists: bool = False  # whether a list of numbers is one cell, though not in quotes

    def __str__(self) -> str:
        return f"split at {'runs of spaces' if self.is_aligned else repr(self.delimiter)}"

    def typed(self, text: str, width: int, kinds: Mapping[int, Any], nulls: Iterable[str]) -> Any:
        """Parse rows of `width` cells to a table with these types, by their places as its names."""
        data = text.encode()
        return pa_csv.read_csv(
            pa.BufferReader(data),
            pa_csv.ReadOptions(
                column_names=list(map(str, range(width))),
                use_threads=False,
                block_size=len(data) + 1,
            ),
            self._parsing(),
            pa_csv.ConvertOptions(
                column_types={str(at): kind for at, kind in kinds.items()},
                include_columns=list(map(str, kinds)),
                null_values=list(nulls),
            ),
        )

    def _parsing(self) -> Any:
        return pa_csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char=self.quote or False,
            escape_char=self.escape or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
        )

    def split(self, text: str) -> Any:
        """Parse lines into an Arrow array with a list of cells for each row, blank or not.

        Arrow wants rows of one length, which titles lack, and spends kilobytes on each column. So
        it is given one column, with a line for each cell and a marker after each row.
        """
        if self.has_bare_lists:
            before = r"(?<!\S)" if self.is_aligned else rf"(?<![^\n{re.escape(self.delimiter)}]) *"
            text = re.sub(f"{before}({_LIST})", r'"\1"', text)
        data, delimiter = text.removesuffix("\n").encode() + b"\n", self.delimiter.encode()
        if self.is_aligned:
            data = b"\n".join(delimiter.join(_words(line)) for line in data.split(b"\n"))
        column = data.replace(b"\n", _LINE_BREAK).replace(delimiter, b"\r")
        n_lines = (len(column) - len(data)) // (len(_LINE_BREAK) - 1)
        table = pa_csv.read_csv(
            pa.BufferReader(column),
            pa_csv.ReadOptions(
                column_names=["cell"], use_threads=False, block_size=len(column) + 1
            ),
            self._parsing(),
            pa_csv.ConvertOptions(column_types={"cell": pa.binary()}),
        )
        cells = table["cell"].combine_chunks()
        is_end = arrow.as_numpy(pc.equal(cells, _ROW_END))
        # The last cell ends a row even if it is no marker, as after a quote that is never closed.
        ends = np.flatnonzero(is_end[:-1])
        cells = cells.filter(~is_end)
        if len(ends) + is_end[-1] < n_lines:  # quotes have kept some of the line breaks
            cells = pc.replace_substring(cells, _LINE_BREAK, b"\n")
        _, starts, characters = cells.buffers()
        restored = pa.py_buffer(characters.to_pybytes().replace(b"\r", delimiter))
        cells = pa.StringArray.from_buffers(len(cells), starts, restored)
        return pa.ListArray.from_arrays(np.r_[0, ends - np.arange(len(ends)), len(cells)], cells)


_ALIGNED = Dialect("\t", quote=None, is_aligned=True)


def _words(line: bytes) -> list[bytes]:
    if b'"' not in line:
        return line.split()
    return [word or quoted.replace(b"\t", b" ") for quoted, word in _WORD.findall(line)]


def line_offsets(rows: Any) -> Array:
    """Return how many lines come before each row of `Dialect.split`, and then their total."""
    breaks = np.r_[0, arrow.as_numpy(pc.count_substring(rows.values, "\n")).cumsum()]
    return np.asarray(np.arange(len(rows) + 1) + breaks[arrow.as_numpy(rows.offsets)])


def sniff(lines: list[str], options: TextOptions, revision: int) -> tuple[Dialect, bool]:
    """Find the dialect of a file's first lines, and tell whether revision 1 may have missed it."""
    lines = [line for line in lines[options.skip_rows or 0 :] if line.strip()]
    found, is_revised = _outside_brackets(lines, options, revision)
    if revision < 2 or found.is_aligned or found.has_bare_lists:
        return found, is_revised
    last = lines[len(lines) // 2 :][:_LINES_TRIED]
    if options.delimiter == " " and last and all("\t" in line for line in last):
        is_even = len(_later_widths(_ALIGNED.split("".join(lines)))) == 1
        return (_ALIGNED, True) if is_even else (found, is_revised)
    outer = None if options.delimiter else _around_lists(last, found)
    return (_with_quoting(outer, "".join(lines)), True) if outer else (found, is_revised)


def _around_lists(lines: list[str], found: Dialect) -> str | None:
    """Return any other delimiter that sets apart a list, whose own separator has been `found`."""
    text = "".join(lines)
    for each in _DELIMITERS.replace(found.delimiter, ""):
        # Beside whole numbers it could be a decimal comma, or part of a name such as TP53|7157.
        edge = "\t" if each == "\t" else rf"[{each}] *-?\d*\.\d|\.\d+[{each}]"
        if all(each in line for line in lines) and re.search(edge, text):
            rows = Dialect(each).split(text).to_pylist()
            columns = zip(*rows, strict=True) if len({*map(len, rows)}) == 1 else ()
            lists = (own for own in columns if found.delimiter in own[0])
            if any(vector_length(map(str.strip, own)) for own in lists):
                return each
    return None


def _outside_brackets(
    lines: list[str], options: TextOptions, revision: int
) -> tuple[Dialect, bool]:
    text = "".join(lines)
    if not any(each in text for each in '"[{'):
        return _best(lines, options), False
    # Delimiters in quotes or in a list of numbers say nothing about the table.
    unquoted = re.sub(_QUOTED, '"x"', text)
    bare, count = re.subn(rf"(?<![^\s{_DELIMITERS}]){_LIST}", "0", unquoted)
    has_bare_lists = revision >= 2 and 2 * count >= bare.count("\n")
    outside = bare if has_bare_lists else unquoted
    former = _best(lines, options)
    if not has_bare_lists and (outside == text or former.delimiter in _later_half(outside)):
        return former, False
    found = _best(outside.splitlines(keepends=True), options)
    if not found.is_aligned and found.delimiter != " ":
        found = _with_quoting(found.delimiter, text)
    found = replace(found, has_bare_lists=has_bare_lists)
    return found, found != former


def _later_half(text: str) -> str:
    """Return the lines that lie below any titles."""
    return text.split("\n", text.count("\n") // 2)[-1]


def _best(lines: list[str], options: TextOptions) -> Dialect:
    """Return the dialect that fits best, keeping to any delimiter that the options give."""
    text = "".join(lines)
    if options.decimal == ",":
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    later = text.split("\n", len(lines) // 2)[-1]  # below any titles
    unquoted = re.sub(r'(?<!\S)"[^"\n]*"(?!\S)', "", later)
    delimiters = options.delimiter or [each for each in _DELIMITERS if each in unquoted]
    unsplit = Dialect(";" if options.decimal == "," else ",")
    dialects = [_with_quoting(each, text) for each in delimiters]
    found = max(dialects, key=lambda each: _fit(each.split(text)), default=unsplit)
    if options.delimiter not in (None, " ") or not lines:
        return found

    aligned, spaced, delimited = (
        _later_widths(each.split(text)) for each in (_ALIGNED, Dialect(" "), found)
    )
    if options.delimiter:  # two spaces may then stand either side of an empty cell
        is_padded = all(line.startswith(" ") for line in lines[len(lines) // 2 :])
        return _ALIGNED if len(aligned) == 1 and (len(delimited) > 1 or is_padded) else found
    tabs_only_pad = found.delimiter == "\t" and len(delimited) > 1 and len(aligned) == 1
    if dialects and delimited[0] > 1 and not (tabs_only_pad and aligned[0] > 1):
        return found
    if aligned[0] == 1:
        return _with_quoting(unsplit.delimiter, text)
    return Dialect(" ") if len(aligned) > 1 and len(spaced) == 1 else _ALIGNED


def _with_quoting(delimiter: str, text: str) -> Dialect:
    """Return the dialect with this delimiter, and with the quoting that `text` shows."""
    edge = re.escape(delimiter) + r"\n"

    def lines_quoted_by(quote: str) -> int:
        cell = re.compile(rf"(?<![^{edge}])({quote}[^{quote}]*{quote})+(?![^{edge}])")
        return sum(bool(cell.search(line)) for line in text.split("\n") if quote in line)

    # Stray apostrophes are common, and the rows between two of them would become one cell.
    is_single = 2 * lines_quoted_by("'") > text.count("\n") and not lines_quoted_by('"')
    quote = "'" if is_single else '"'
    is_escaped = re.search(rf"\\{quote}[^{edge}]", text)
    is_doubled = is_escaped and re.search(rf"[^\\{edge}]{quote}{quote}", text)
    return Dialect(delimiter, quote, "\\" if is_escaped and not is_doubled else None)


def _later_widths(rows: Any) -> list[int]:
    """Return the lengths of the later rows, which are no titles, with the commonest first."""
    widths = Counter(rows[len(rows) // 2 :].value_lengths().to_pylist())
    return [width for width, _ in widths.most_common()]


def _fit(rows: Any) -> tuple[bool, bool, int, int]:
    """Rank a split: it should give several columns, numbers, and many rows of one length."""
    width = _later_widths(rows)[0]
    whole = rows.filter(pc.equal(rows.value_lengths(), width))
    numbers = pc.match_substring_regex(whole.flatten(), _NUMBER_LIKE).true_count
    return width > 1, numbers >= len(whole) / 2, len(whole), numbers
