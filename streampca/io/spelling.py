"""How text spells numbers, missing values and lists of numbers."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from streampca.errors import InputError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)")
COUNTER = re.compile(
    r"__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
)  # HTSeq's
FORMULA_START = r"\s*[=+\-@]|[\t\r]"  # of a cell that a spreadsheet would run

# Arrow's regular expressions take these too. Each is replaced by its group.
LIST_IN_A_CALL = r"(?s)^(?:array|tensor)\((\[.*\])[^\]]*\)$"  # with any dtype after the list
SCALAR_IN_A_CALL = r"np\.\w+\(([^()]*)\)"
LIST_MARKS = ",;|'\""  # which lie between a list's items, as spaces do
ELLIPSIS, NULL_LIST = "...", r"\N"  # the second as Postgres writes it

_LIST = re.compile(r"\[\[([^\[\]]*)\]\]|\[([^\[\]]*)\]|\{([^{}]*)\}|\(([^()]*)\)")
_BARE_LIST = re.compile(r"[^\s,;|]+(?:([,;| ]) *[^\s,;|]+)(?:\1 *[^\s,;|]+)*")  # with one separator
_ONE_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([, ]\d{3})+(\.\d+)?")  # in groups of three digits
_SHORTEST_IN_DIGITS = 8  # of a bare list, since a telephone number has fewer groups
_ELIDED_LENGTH = 1001  # the least at which NumPy and PyTorch leave values out
_SHORTEST_LIST, _SHORTEST_TUPLE = 3, 5  # since shorter ones are intervals, places and colours


def list_items(cell: str) -> list[str] | None:
    """Split a list of numbers, as Python, NumPy or Postgres spells it, or with no brackets.

    Return None for any other text.
    """
    cell = re.sub(SCALAR_IN_A_CALL, r"\1", re.sub(LIST_IN_A_CALL, r"\1", cell))
    if found := _LIST.fullmatch(cell):
        cell = "".join(filter(None, found.groups()))
    elif not _BARE_LIST.fullmatch(cell):
        return None
    items = re.sub(f"[{LIST_MARKS}]", " ", cell).split()
    words = {each for each in items if not NUMBER.fullmatch(each)}
    return items if words <= {*MISSING, ELLIPSIS} else None


def vector_length(cells: Iterable[str], is_named: bool = False) -> int:
    """Return the usual length of a column's lists of numbers, or 0 unless most cells have that.

    Short lists count only if the column `is_named` as the data.
    """

    def length(cell: str) -> int:
        items = (cell[-1] in "]})0123456789.nN" and list_items(cell)) or ()
        if ELLIPSIS in items:
            return _ELIDED_LENGTH
        return len(items) if items and (is_named or len(items) >= _shortest(cell)) else 0

    lengths = Counter(length(cell) for cell in cells if cell not in (*MISSING, NULL_LIST, "[]"))
    usual, count = max(lengths.items(), key=lambda each: each[1], default=(0, 0))
    return usual if 3 * count >= 2 * lengths.total() else 0


def _shortest(cell: str) -> float:
    """Return the fewest values that make a list of this spelling a vector."""
    if cell[-1] in "]})" and not ("'" in cell or '"' in cell):
        return _SHORTEST_TUPLE if cell[0] == "(" else _SHORTEST_LIST
    if "." in cell and not _ONE_NUMBER.fullmatch(cell):
        return _SHORTEST_TUPLE
    return math.inf if cell[-1] in "]})" else _SHORTEST_IN_DIGITS  # whole numbers in quotes are ids


def list_problem(cell: str, length: int) -> str | None:
    """Say why a cell is no list of `length` numbers, in words that follow the cell's location."""
    if (items := list_items(cell)) is None:
        remedy = "Correct it, or give --na-values if it marks a gap."
        return f"holds {cell[:60]!r}, which is no list of numbers. {remedy}"
    if ELLIPSIS in items:
        return (
            "holds a list that was printed with '...' in place of most values, so those are lost. "
            "Write the table again, with each array's tolist(), or as Parquet."
        )
    return wrong_length(len(items), length) if len(items) != length else None


def wrong_length(found: int, length: int) -> str:
    return f"holds a list of length {found:,}, and the others have {length:,}. Make them alike."


def no_number(name: str, cause: Exception) -> InputError:
    """Return the error for a word in a column of text that is taken as numbers."""
    return InputError(
        f"{name} has a word among numbers that are held as text: {str(cause)[:120]}. Correct it, "
        "or leave that column out."
    )
