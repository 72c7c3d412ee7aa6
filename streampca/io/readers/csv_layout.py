"""The layout of a text table: its titles and header, and which of its columns hold numbers.

Libraries that guess these pass over short rows, and take a row with one stray word for a header and
a column with one for text. Each of those would lose data in silence.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from streampca import wording
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.arrow import pa, pc, with_nulls
from streampca.io.labelled import NUMBERS, ROW_LABELS, VECTORS, Field, TextOptions
from streampca.io.readers.csv_dialect import Dialect, line_offsets
from streampca.io.spelling import (
    FORMULA_START,
    MISSING,
    NULL_LIST,
    NUMBER,
    list_items,
    vector_length,
)

_BOOLEANS = {
    spelling: str(int(value))
    for value in (True, False)
    for spelling in (str(value), str(value).upper(), str(value).lower())
}

# Meant as numbers: 1,5 or 1 234.5, $12, 12%, (12), 12 kg, and wrongly split rows.
_FORMATTED_NUMBER = re.compile(
    r"[-+−(<>'=]*[$€£¥]?\s?[-−]?\d([\d.,'’\s]*\d)?([eE][-+]?\d+)?(\s?[%$€£)]|\s[^\W\d]{1,3}|-)?"  # noqa: RUF001
    r"|.*[;\t]\s*-?\d+|\d+[;\t].*|[-+.\deE]+(\s+[-+.\deE]+)+"
)
_DATE = re.compile(
    r"\d{1,2}\.\d{1,2}\.(\d\d){1,2}|\d+(\.\d+){3}|\d{4}-\d\d-\d\d.*|\d+ [A-Z][a-z]{2}"
)
_PERIOD = re.compile(
    rf"{_DATE.pattern}|\d+/\d+/\d+.*|\d{{4}}([-/]\d\d|[- ]?[QM]\d\d?)|(\d+-)?[A-Z][a-z]{{2}}[- ]\d+"
)
_SIGN_OF_A_LIST = re.compile(r"[\]})]|[,;| ]-?\d")
_COMMENT_MARK = r"^# (?!of )"  # which NumPy puts before a header
_MOST_CODE_ROWS, _FEWEST_DATES = 4, 8
_INDEX_NAME = re.compile(r"|Unnamed: [\d.]+")
_MOST_LEVELS = 8
_SERIAL_DAYS = 25_569, 54_789  # 1970 to 2050
_STEPS_OF_DATES = {0, 1, 2, 3, 4}, {-1, -2, -3, -4}, {7}, {28, 29, 30, 31}  # with holidays
_YEARS = range(1800, 2201)


class TextRow(NamedTuple):
    """A row of stripped cells, with the lines that it spans."""

    line: int  # the first, counting from 1
    last_line: int
    cells: list[str]


_PLAIN_NUMBERS = re.compile(r"(?:-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?\0)*+")


class Cells:
    """The spelling of numbers and of missing values, by which both are told from words."""

    def __init__(self, options: TextOptions) -> None:
        self.missing = frozenset((*MISSING, *map(str, options.na_values or ())))
        self._swap = str.maketrans(",.", ".,") if options.decimal == "," else {}
        # -999 also stands for -999.0, as a column of floats spells it.
        self.missing_numbers = [each for each in map(self.number, self.missing) if each is not None]

    def number(self, cell: str) -> float | None:
        plain = _BOOLEANS.get(cell) or cell.translate(self._swap)
        return float(plain) if NUMBER.fullmatch(plain) else None

    def as_floats(self, cells: Any) -> Any:
        """Cast Arrow's text to float64, with nulls where missing. Return None if any cell fails."""
        plain = with_nulls(cells, self.missing)
        if self._swap:  # a point may then part thousands, so it must fail
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "_"), ",", ".")
        with suppress(pa.ArrowInvalid):
            return plain.cast(pa.float64())
        with suppress(pa.ArrowInvalid):
            digits = pa.array(_BOOLEANS.values()).take(pc.index_in(plain, pa.array(_BOOLEANS)))
            return pc.coalesce(digits, plain).cast(pa.float64())
        return None

    def are_no_values(self, cells: Any) -> Any:
        """Tell which of Arrow's cells `as_floats` fails on."""
        number = NUMBER.pattern.replace(r"\.", ",") if self._swap else NUMBER.pattern
        is_number = pc.match_substring_regex(cells, f"(?i)^({number}|[-+]?nan)$")
        is_word = pc.is_in(cells, pa.array([*self.missing, *_BOOLEANS]))
        return pc.invert(pc.or_(is_number, is_word)).fill_null(False)

    def is_value(self, cell: str) -> bool:
        return cell in self.missing or self.number(cell) is not None

    def is_word(self, cell: str) -> bool:
        """Tell whether a cell is text, and neither missing nor meant as a number."""
        if self.is_value(cell):
            return False
        return not _FORMATTED_NUMBER.fullmatch(cell) or bool(_DATE.fullmatch(cell))

    def are_numbers(self, cells: Sequence[str]) -> bool:
        """Tell whether a column is meant as numbers, though some of its cells may not be."""
        distinct = set(cells) - self.missing
        if not self._swap and _PLAIN_NUMBERS.fullmatch("\0".join([*distinct, ""])):
            return True
        words = set(filter(self.is_word, distinct))
        in_cells = sum(cell in words for cell in cells), sum(cell in distinct for cell in cells)
        return 2 * len(words) <= len(distinct) or 2 * in_cells[0] <= in_cells[1]


class RowClassifier:
    """A test of whether a row is a title, a header or data, by its cells in the number columns.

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
        # One word several times over, beside numbers, marks missing values.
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
        return not (has_numbers or is_row or row.cells[0] in self.cells.missing)

    def is_part_of_table(self, row: TextRow, has_header: bool) -> bool:
        """Tell whether a skipped row looks like data, or like the header that the table lacks."""
        if not (self.numeric and len(row.cells) == self.width > 1):
            return False
        is_data = len(self.numbers(row)) == len(self.numeric)
        return is_data or (not has_header and self.is_header(row))


@dataclass(frozen=True)
class TextLayout:
    """The columns of a text table, and the line at which its data starts."""

    fields: Sequence[Field]
    named: bool
    lines_before: int  # those that come before the first row of data
    detail: str  # where the header is, as a clause of the summary
    notes: tuple[Finding, ...]
    top_names: tuple[str, ...] | None = None  # the first level, where the names have several
    lengths: Mapping[int, int] = field(default_factory=dict)  # of each column's vectors
    row_notes: tuple[Finding, ...] = ()  # about its first rows
    has_phrases: bool = False  # whether a row's name may hold the spaces that part the cells
    holds_scores: bool = False  # and so has an apostrophe before any label like a formula
    is_revised: bool = False  # whether revision 1 found another layout


def find_layout(
    name: str, lines: list[str], dialect: Dialect, options: TextOptions, revision: int
) -> TextLayout:
    """Work out the layout from a file's first lines, whose later half is taken to be data."""
    rows = _rows(lines, dialect, options.skip_rows or 0)
    if not rows:
        raise InputError(f"{name} has no rows. Check that it is the right file.")
    cells, later = Cells(options), rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
    skipped_rows = _rows(lines[: options.skip_rows or 0], dialect, 0)
    if revision < 2:
        return _layout(
            name, rows, skipped_rows, RowClassifier(later, width, cells), dialect, options, revision
        )

    may_have_lists = _SIGN_OF_A_LIST.search("\n".join(cell for row in later for cell in row.cells))
    whole = [row.cells for row in later if may_have_lists and len(row.cells) == width]
    lengths = {at: vector_length(column) for at, column in enumerate(zip(*whole, strict=True))}
    if lengths := {at: length for at, length in lengths.items() if length}:
        rows, options = _with_lists_as_numbers(rows, width, lengths, cells, options)
    classifier = RowClassifier(rows[len(rows) // 2 :], width, cells)
    is_spaced = dialect.is_aligned or dialect.delimiter == " "
    if has_phrases := is_spaced and width > 2 and classifier.numeric == {*range(1, width)}:
        rows = [row._replace(cells=with_phrase_whole(row.cells, width, cells)) for row in rows]
    layout = _layout(name, rows, skipped_rows, classifier, dialect, options, revision)

    names = [re.sub(rf"^'({FORMULA_START})", r"\1", each.name) for each in layout.fields]
    names[0] = re.sub(_COMMENT_MARK, "", names[0])
    fields = [
        Field(own, VECTORS if at in lengths and each.holds == NUMBERS else each.holds)
        for at, (own, each) in enumerate(zip(names, layout.fields, strict=True))
    ]
    body = [row for row in rows if row.line > layout.lines_before and len(row.cells) == width]
    if lengths and not (names[-1] or any(row.cells[-1] for row in body)):
        fields[-1] = Field("", "empty cells")  # where each line ends in a delimiter
    return replace(
        layout,
        notes=(*layout.notes, *(() if lengths else _serial_date_notes(name, body, fields, cells))),
        fields=fields,
        lengths=lengths,
        row_notes=_code_notes(name, body, fields),
        has_phrases=has_phrases,
        holds_scores="PC1" in names,
        is_revised=layout.is_revised or fields != list(layout.fields),
    )


def _with_lists_as_numbers(
    rows: list[TextRow], width: int, lengths: Mapping[int, int], cells: Cells, options: TextOptions
) -> tuple[list[TextRow], TextOptions]:
    """Put a number in place of each list. Anything else above the first list is then a header."""

    def is_list(cell: str) -> bool:
        return cell[:1] in tuple("[{(") or cell == NULL_LIST or list_items(cell) is not None

    def masked(row: TextRow) -> TextRow:
        own = ["0.5" if at in lengths and is_list(c) else c for at, c in enumerate(row.cells)]
        return row._replace(cells=own)

    start = next(at for at, row in enumerate(rows) if len(row.cells) == width)
    first, others = rows[start].cells[min(lengths)], rows[start].cells[: min(lengths)]
    may_be_data = first in cells.missing or any(cells.number(cell) is not None for cell in others)
    if is_list(first) and options.header is None:
        options = replace(options, header=False)
    elif options.header is not False and not (is_list(first) or may_be_data):
        rows, options = (
            rows[start:],
            replace(options, header=True, skip_rows=options.skip_rows or 0),
        )
    return list(map(masked, rows)), options


def with_phrase_whole(row: list[str], width: int, cells: Cells) -> list[str]:
    """Join the words that start a row of word vectors, unless the last could be one value more."""
    extra = len(row) - width
    if extra < 1 or row[0] == "#" or cells.is_value(row[extra]):
        return row
    are_numbers = all(cells.number(cell) is not None for cell in row[extra + 1 :])
    return [" ".join(row[: extra + 1]), *row[extra + 1 :]] if are_numbers else row


def _serial_date_notes(
    name: str, body: list[TextRow], fields: Sequence[Field], cells: Cells
) -> Iterator[Finding]:
    """Doubt a column of days as a spreadsheet counts them, which may have little variance."""
    for at, column in enumerate(fields if len(body) > _FEWEST_DATES else ()):
        first = cells.number(body[0].cells[at]) or 0
        if column.holds == NUMBERS and _SERIAL_DAYS[0] <= first < _SERIAL_DAYS[1]:
            days = [cells.number(row.cells[at]) or 0.0 for row in body[:-1][:100]]
            steps = {later - earlier for earlier, later in pairwise(days)}
            if _are_whole(days) and any(steps <= each for each in _STEPS_OF_DATES) and any(steps):
                yield finding("id-column.serial", input=name, column=column.name)


def _code_notes(name: str, body: list[TextRow], fields: Sequence[Field]) -> tuple[Finding, ...]:
    """Doubt first rows that have a word where all the others have a date, as FRED's codes do."""
    for at, column in enumerate(fields):
        if column.holds in (NUMBERS, VECTORS) or not body:
            continue
        labels = [row.cells[at] for row in body]
        words = list(
            takewhile(lambda cell: cell[:1].isalpha() and not _PERIOD.fullmatch(cell), labels)
        )
        dates = labels[len(words) : -1]  # since the last line may be a footer, or cut short
        is_dated = len(dates) >= _FEWEST_DATES and all(map(_PERIOD.fullmatch, dates[:100]))
        if is_dated and 0 < len(words) <= _MOST_CODE_ROWS and set(words).isdisjoint(MISSING):
            condition = f"{column.name}!={','.join(words)}"
            return (finding("samples.codes", input=name, line=body[0].line, condition=condition),)
        break
    return ()


def _layout(
    name: str,
    rows: list[TextRow],
    skipped_rows: list[TextRow],
    classifier: RowClassifier,
    dialect: Dialect,
    options: TextOptions,
    revision: int,
) -> TextLayout:
    """Find the titles, the header and the number columns among `rows`."""
    cells, width, later = classifier.cells, classifier.width, rows[len(rows) // 2 :]
    as_split = rows
    rows = _with_titles_whole(rows, classifier) if dialect.is_aligned else rows
    if options.header is not False and (layout := _in_levels(name, rows, classifier, options)):
        return layout

    position = _header_position(name, rows, classifier, options, revision)
    header = None if position is None else rows[position]
    body = rows if position is None else rows[position + 1 :]
    # Without a header these are titles. Below one, they are units or more levels of names.
    is_preamble = classifier.is_title if header is None else classifier.is_only_words
    preamble = list(takewhile(is_preamble, body[:-1])) if options.skip_rows is None else []
    notes = [
        finding("header.words", input=name, line=row.line, before=row.line - 1)
        for row in preamble
        if header or (len(row.cells) == width and 0 not in classifier.numeric)
    ]
    if header and len(set(filter(None, header.cells))) >= width - 1:  # so those below are units
        notes = [each.as_fact() for each in notes]
    if dialect.is_aligned and options.header is not False and options.skip_rows is None:
        notes += _uneven_header_notes(name, as_split, classifier, header)
    classifier = RowClassifier(body[len(preamble) :], width, cells)
    if lost := [row.line for row in skipped_rows if classifier.is_part_of_table(row, bool(header))]:
        notes.append(
            finding("skipped-rows", input=name, lines=wording.some(lost), before=lost[0] - 1)
        )

    names = [str(place) for place in range(width)]
    if header:
        # R writes no name above the row names, and some programs end only the rows with a comma.
        short = width - len(header.cells)
        trailing = all(not row.cells[-1] for row in later)
        names = (header.cells + [""] * short if trailing else [""] * short + header.cells)[:width]
    numeric = classifier.numeric
    fields = [Field(each, NUMBERS if at in numeric else "text") for at, each in enumerate(names)]
    unnamed = len(list(takewhile(_INDEX_NAME.fullmatch, names[:-1]))) if header else 0
    fields[:unnamed] = [Field(each, ROW_LABELS) for each in _row_names(names[:unnamed])]
    skipped = preamble[-1] if preamble else header
    return TextLayout(
        fields=fields,
        named=header is not None,
        lines_before=skipped.last_line if skipped else options.skip_rows or 0,
        detail=f", named in line {header.line}" if header else ", with no header",
        notes=tuple(notes),
        is_revised=revision > 1
        and bool(header)
        and position != _header_position(name, rows, classifier, options, 1),
    )


def _rows(lines: list[str], dialect: Dialect, skipped: int) -> list[TextRow]:
    """Split the lines after the first `skipped` into stripped cells, leaving out blank rows."""
    split = dialect.split("".join(lines[skipped:]))
    spans = pairwise((skipped + line_offsets(split)).tolist())
    rows = (
        TextRow(before + 1, last, [cell.strip() for cell in cells])
        for (before, last), cells in zip(spans, split.to_pylist(), strict=True)
    )
    return [row for row in rows if any(row.cells)]


def _with_titles_whole(rows: list[TextRow], classifier: RowClassifier) -> list[TextRow]:
    """Make one cell of each title above an aligned table, which its spaces have cut into words.

    NumPy puts a `#` before the header, and word vectors may start with their count and length.
    pandas leaves its index unnamed, and that may be several words, as a date and a time are.
    """
    width, heading = classifier.width, classifier.heading(rows)
    labels = min(classifier.numeric, default=0)

    def whole(row: TextRow) -> TextRow:
        first, *rest = cells = row.cells
        if first.startswith("#"):
            cells = list(filter(None, [first.lstrip("#"), *rest]))
            is_title = not (len(cells) == width and row is heading[-1])
        elif labels > 1 and len(cells) == width - labels and row in heading[-2:]:
            cells, is_title = [""] * labels + cells, False
        else:
            is_shape = width > 3 and first.isdecimal() and rest == [str(width - 1)]
            has_words = any(map(classifier.cells.is_word, rest))
            is_title = is_shape or (has_words and len(cells) not in (width - 1, width))
        return row._replace(cells=[" ".join(["#", *cells])] if is_title else cells)

    return [*map(whole, heading), *rows[len(heading) :]]


def _uneven_header_notes(
    name: str, rows: list[TextRow], classifier: RowClassifier, header: TextRow | None
) -> list[Finding]:
    """Warn if an aligned table has no line of names, but has one above it with too many words."""
    heading = classifier.heading(rows)
    if not heading or (header and not classifier.is_data(header)):
        return []
    row = heading[-1]
    words, columns = len(row.cells), classifier.width
    note = finding("header.uneven", input=name, line=row.line, words=words, columns=columns)
    return [note] if len(row.cells) > classifier.width and row.cells[0][:1] != "#" else []


def _in_levels(
    name: str, rows: list[TextRow], classifier: RowClassifier, options: TextOptions
) -> TextLayout | None:
    """Return the layout if the header has several levels, as pandas writes it.

    A row that holds only the index's names may end it.
    """
    width, is_word = classifier.width, classifier.cells.is_word
    top = list(takewhile(lambda row: len(row.cells) == width, rows[:-1][:_MOST_LEVELS]))
    words = list(takewhile(classifier.is_only_words, top))
    if not (words or (top and _repeat_a_name(top[:1], classifier))):
        return None
    for depth, row in enumerate(top[2:], 2):
        count = len(list(takewhile(bool, row.cells)))
        if 0 < count < width and not any(row.cells[count:]) and _is_name(row.cells[0], is_word):
            is_index = depth <= len(words) or _has_other_labels(rows, is_word)
            return _layout_of_levels(top[:depth], row, classifier) if is_index else None
    return _in_levels_without_index(name, rows, top, words, classifier, options)


def _in_levels_without_index(
    name: str,
    rows: list[TextRow],
    top: list[TextRow],
    words: list[TextRow],
    classifier: RowClassifier,
    options: TextOptions,
) -> TextLayout | None:
    """Tell levels from a row of units, or of data, by going on while columns share a name.

    `top` are the rows that could be levels, and `words` are the first of those, with no numbers.
    """
    is_word = classifier.cells.is_word

    def is_unlabelled(row: TextRow) -> bool:
        if row.cells[0]:
            return _has_other_labels(rows, is_word) and _is_name(row.cells[0], is_word)
        return all(each.cells[0] for each in rows[len(rows) // 2 :])

    levels, notes = words or list(filter(is_unlabelled, top[:1])), []
    for row in top[len(levels) :] if levels else ():
        if not _repeat_a_name(levels, classifier) or not all(row.cells[1:]):
            break
        if not is_unlabelled(row):
            if not words or options.skip_rows is not None or not _stands_out(row, rows, classifier):
                break
            notes.append(
                finding("header.level", input=name, line=row.line, before=levels[0].line - 1)
            )
        levels = [*levels, row]
    if levels != words and _repeat_a_name(levels, classifier):
        levels, notes = words, []
    if not (levels[1:] and _repeat_a_name(levels[:1], classifier)):
        return None
    if all(map(is_unlabelled, levels)):  # their first cells name the levels, above the index
        levels = [row._replace(cells=["", *row.cells[1:]]) for row in levels]
    return replace(_layout_of_levels(levels, None, classifier), notes=tuple(notes))


def _has_other_labels(rows: list[TextRow], is_word: Callable[[str], bool]) -> bool:
    """Tell whether the data's rows start with something other than a name, such as a date."""
    return bool(rows[-1].cells[0]) and not _is_name(rows[-1].cells[0], is_word)


def _repeat_a_name(levels: list[TextRow], classifier: RowClassifier) -> bool:
    by_column = zip(*map(classifier.number_cells, levels), strict=True)
    names = [each for each in by_column if each[0]]
    return len(set(names)) < len(names)


def _stands_out(row: TextRow, rows: list[TextRow], classifier: RowClassifier) -> bool:
    """Tell whether a row's numbers are whole or come in pairs, as those of no later row do."""
    own, *later = (classifier.numbers(each) for each in rows if each.line >= row.line)
    tests = _are_whole, lambda values: 2 * len(set(values)) <= len(values)
    return any(test(own) and not any(map(test, later)) for test in tests)


def _is_name(cell: str, is_word: Callable[[str], bool]) -> bool:
    return is_word(cell) and not cell[0].isdecimal()


def _layout_of_levels(
    levels: list[TextRow], index: TextRow | None, classifier: RowClassifier
) -> TextLayout:
    """Return the layout with each column's levels joined by slashes, as for a frame itself."""
    by_column = zip(*(row.cells for row in levels), strict=True)
    names = ["/".join(filter(None, parts)) for parts in by_column]
    fields = [
        Field(name, NUMBERS if at in classifier.numeric else "text")
        for at, name in enumerate(names)
    ]
    unnamed = len(list(takewhile(lambda name: not name, names)))
    labels = list(takewhile(bool, index.cells)) if index else _row_names([""] * unnamed)
    fields[: len(labels)] = [Field(name, ROW_LABELS) for name in labels]
    return TextLayout(
        fields=fields,
        named=True,
        lines_before=(index or levels[-1]).last_line,
        detail=f", named in lines {levels[0].line} to {levels[-1].line}",
        notes=(),
        top_names=tuple(levels[0].cells),
    )


def _row_names(names: Sequence[str]) -> list[str]:
    return [each or "row_names" + "_" * at for at, each in enumerate(names)]


def _header_position(
    name: str, rows: list[TextRow], classifier: RowClassifier, options: TextOptions, revision: int
) -> int | None:
    """Return the index of the row that names the columns, or None if no row does.

    A first row that could equally be data or names is refused.
    """
    if options.header is False:
        return None
    if not classifier.numeric or (options.header and options.skip_rows is not None):
        return 0
    width = classifier.width
    for position, row in enumerate(rows):
        if classifier.is_header(row):
            if options.skip_rows is not None:
                return position
            # A title may have commas too. Of the lines in a heading, the names are the fullest.
            heading = [row, *takewhile(classifier.is_only_words, rows[position + 1 : -1])]
            fullness = [
                sum(map(bool, each.cells[-width:][1:])) - each.cells[0].startswith("# ")
                for each in heading
            ]
            return position + fullness.index(max(fullness))
        under = classifier.number_cells(row)
        if 2 * sum(map(bool, under)) <= len(under) or classifier.is_title(row):
            continue
        if options.header:
            return position
        unnamed_first = len(row.cells) < width or not row.cells[0]
        numbers = list(map(classifier.numbers, rows[position:][:50]))
        are_ids = revision > 1 and _could_be_ids(under, numbers[1:])
        if not (are_ids or _could_be_names(numbers, unnamed_first)):
            return None
        if not row.cells[0] or (unnamed_first and _have_labels(rows[position + 1 :], classifier)):
            return position  # as pandas and R head their row names
        raise InputError(
            f"{name}: line {row.line} could be a row of data, or names that are numbers, such as "
            "years or wavelengths. Say which with --no-header or --header."
        )
    return None


def _have_labels(rows: list[TextRow], classifier: RowClassifier) -> bool:
    """Tell whether the rows start with names, with whole numbers, or with numbers in order."""
    numbers = [each for row in rows if (each := classifier.cells.number(row.cells[0])) is not None]
    return _are_whole(numbers) or _are_in_order(numbers)


def _are_whole(values: list[float]) -> bool:
    return all(value.is_integer() for value in values)


def _are_in_order(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _could_be_ids(first: list[str], rest: list[list[float]]) -> bool:
    """Tell whether a row is distinct whole numbers, as genes' ids are, and unlike the `rest`."""
    ids, rest = list(filter(None, first)), list(filter(None, rest))
    if len(set(ids)) < max(len(ids), 2) or not all(map(str.isdecimal, ids)) or len(rest) < 2:
        return False
    largest = max(abs(value) for row in rest for value in row)
    dwarf_the_rest = 2 * sum(float(each) > 10 * largest for each in ids) > len(ids) > 2
    return not any(map(_are_whole, rest)) or (dwarf_the_rest and len(rest) >= _FEWEST_DATES)


def _could_be_names(numbers: list[list[float]], unnamed_first: bool) -> bool:
    """Tell whether the first row's numbers run in order, in a way that sets it apart.

    `numbers` has those of each row. `unnamed_first` says whether the first row lacks its first
    cell.
    """
    first, *rest = numbers

    def years(values: list[float]) -> bool:
        return _are_whole(values) and all(int(value) in _YEARS for value in values)

    def sets_it_apart(test: Callable[[list[float]], bool]) -> bool:
        return test(first) and 2 * sum(map(test, rest)) < len(rest)

    if len(first) < 2 or not rest or not _are_in_order(first):
        return False
    counts = _are_whole(first) and len({b - a for a, b in pairwise(first)}) == 1
    if counts and (unnamed_first or first[:3] == [0, 1, 2] or not all(map(_are_whole, rest))):
        return True
    long = len(first) >= 8 or (counts and len(first) > 3)
    return (
        sets_it_apart(years)
        or (long and sets_it_apart(_are_in_order))
        or (len(first) > 2 and sets_it_apart(_are_whole))
    )
