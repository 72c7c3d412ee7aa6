"""This module finds a text table's titles and header, and which of its columns hold numbers.

DuckDB has opinions on these too, but it passes over short rows, and takes a row with one stray word
for a header and a column with one for text. Each of those would lose data in silence.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from streampca import wording
from streampca.errors import InputError
from streampca.io.readers.matrix import ROW_LABELS
from streampca.io.readers.tables.csv_cells import Cells, RowClassifier, TextRow
from streampca.io.readers.tables.csv_dialect import Dialect
from streampca.io.readers.tables.csv_header import are_whole, header_position
from streampca.io.readers.tables.table import NUMBERS, Field
from streampca.options.table import Options

_INDEX_NAME = re.compile(r"|Unnamed: [\d.]+")
_MOST_LEVELS = 8


@dataclass(frozen=True)
class TextLayout:
    """A layout says what a text table's columns are, and where its data starts."""

    fields: Sequence[Field]
    named: bool
    lines_before: int  # those that come before the first row of data
    detail: str  # on the header, to end `Matrix.layout`
    notes: tuple[str, ...]
    top_names: tuple[str, ...] | None = None  # the first level, where the names have several


def find_layout(name: str, lines: list[str], dialect: Dialect, options: Options) -> TextLayout:
    """Work out the layout from a file's first lines, whose later half is taken to be data."""
    rows = _rows(lines, dialect, options.skip_rows or 0)
    if not rows:
        raise InputError(f"{name} has no rows. Check that it is the right file.")
    cells, later = Cells(options), rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
    classifier = RowClassifier(later, width, cells)

    as_split = rows
    rows = _with_titles_whole(rows, classifier) if dialect.is_aligned else rows
    if options.header is not False and (layout := _in_levels(name, rows, classifier, options)):
        return layout

    position = header_position(name, rows, classifier, options)
    header = None if position is None else rows[position]
    body = rows if position is None else rows[position + 1 :]
    # Without a header these are titles. Below one, they are units or more levels of names.
    is_preamble = classifier.is_title if header is None else classifier.is_only_words
    preamble = list(takewhile(is_preamble, body[:-1])) if options.skip_rows is None else []
    notes = [
        f"{name}: line {row.line} has no numbers, so it is taken as part of the heading. If it "
        f"names the columns, give --skip-rows {row.line - 1} --header."
        for row in preamble
        if header or (len(row.cells) == width and 0 not in classifier.numeric)
    ]
    if dialect.is_aligned and options.header is not False and options.skip_rows is None:
        notes += _uneven_header_notes(name, as_split, classifier, header)
    classifier = RowClassifier(body[len(preamble) :], width, cells)
    skipped_rows = _rows(lines[: options.skip_rows or 0], dialect, 0)
    if lost := [row.line for row in skipped_rows if classifier.is_part_of_table(row, bool(header))]:
        notes.append(
            f"{name}: --skip-rows skips lines that look like part of the table: "
            f"{wording.some(lost)}. If they are, give a lower one."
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
    )


def _rows(lines: list[str], dialect: Dialect, skipped: int) -> list[TextRow]:
    """Split the lines after the first `skipped` into stripped cells, leaving out blank rows."""
    rows, line = [], skipped
    for lines_read, cells in dialect.rows(lines[skipped:]):
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            rows.append(TextRow(line + 1, skipped + lines_read, stripped))
        line = skipped + lines_read
    return rows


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
) -> list[str]:
    """Warn if an aligned table has no line of names, but has one above it with too many words."""
    heading = classifier.heading(rows)
    if not heading or (header and not classifier.is_data(header)):
        return []
    row = heading[-1]
    note = (
        f"{name}: line {row.line} has {len(row.cells)} words for {classifier.width} columns, so it "
        "is taken as a title. If it names the columns, put quotes around each name that has a "
        f"space. If not, give --skip-rows {row.line}."
    )
    return [note] if len(row.cells) > classifier.width and row.cells[0][:1] != "#" else []


def _in_levels(
    name: str, rows: list[TextRow], classifier: RowClassifier, options: Options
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
    options: Options,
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
                f"{name}: line {row.line} is taken as a further level of names, since those above "
                f"it repeat. If it is data, give --skip-rows {levels[0].line - 1}."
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
    tests = are_whole, lambda values: 2 * len(set(values)) <= len(values)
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
