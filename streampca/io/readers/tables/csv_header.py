"""This module finds the row that names a text table's columns, even where the names are numbers."""

from collections.abc import Callable
from itertools import pairwise, takewhile

from streampca.errors import InputError
from streampca.io.readers.tables.csv_cells import RowClassifier, TextRow
from streampca.options.table import Options

_YEARS = range(1800, 2201)


def header_position(
    name: str, rows: list[TextRow], classifier: RowClassifier, options: Options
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
        if not _could_be_names(list(map(classifier.numbers, rows[position:][:50])), unnamed_first):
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
    return are_whole(numbers) or _are_in_order(numbers)


def are_whole(values: list[float]) -> bool:
    return all(value.is_integer() for value in values)


def _are_in_order(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _could_be_names(numbers: list[list[float]], unnamed_first: bool) -> bool:
    """Tell whether the first row's numbers run in order, in a way that sets it apart.

    `numbers` has those of each row. `unnamed_first` says whether the first row lacks its first
    cell.
    """
    first, *rest = numbers

    def years(values: list[float]) -> bool:
        return are_whole(values) and all(int(value) in _YEARS for value in values)

    def sets_it_apart(test: Callable[[list[float]], bool]) -> bool:
        return test(first) and 2 * sum(map(test, rest)) < len(rest)

    if len(first) < 2 or not rest or not _are_in_order(first):
        return False
    counts = are_whole(first) and len({b - a for a, b in pairwise(first)}) == 1
    if counts and (unnamed_first or first[:3] == [0, 1, 2] or not all(map(are_whole, rest))):
        return True
    long = len(first) >= 8 or (counts and len(first) > 3)
    return (
        sets_it_apart(years)
        or (long and sets_it_apart(_are_in_order))
        or (len(first) > 2 and sets_it_apart(are_whole))
    )
