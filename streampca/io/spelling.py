"""How text spells numbers, missing values and lists of numbers."""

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
ELLIPSIS, NULL_LIST = "...", r"\N"  # the second as Postgres writes it

_LIST = re.compile(r"\[\[([^\[\]]*)\]\]|\[([^\[\]]*)\]|\{([^{}]*)\}|\(([^()]*)\)")
_ELIDED_LENGTH = 1001  # the least at which NumPy and PyTorch leave values out
_SHORTEST_LIST, _SHORTEST_TUPLE = 3, 5  # since shorter ones are intervals, places and colours


def list_items(cell: str) -> list[str] | None:
    """Split a list of numbers, as Python, NumPy or Postgres spells it, or else return None."""
    cell = re.sub(SCALAR_IN_A_CALL, r"\1", re.sub(LIST_IN_A_CALL, r"\1", cell))
    if not (found := _LIST.fullmatch(cell)):
        return None
    items = "".join(filter(None, found.groups())).replace(",", " ").split()
    words = {each for each in items if not NUMBER.fullmatch(each)}
    return items if words <= {*MISSING, ELLIPSIS} else None


def vector_length(cells: Iterable[str]) -> int:
    """Return the usual length of a column's lists of numbers, or 0 unless most cells have that."""

    def length(cell: str) -> int:
        items = (cell[-1] in "]})" and list_items(cell)) or ()
        if ELLIPSIS in items:
            return _ELIDED_LENGTH
        return (
            len(items)
            if len(items) >= (_SHORTEST_TUPLE if cell[0] == "(" else _SHORTEST_LIST)
            else 0
        )

    lengths = Counter(length(cell) for cell in cells if cell not in (*MISSING, NULL_LIST, "[]"))
    usual, count = max(lengths.items(), key=lambda each: each[1], default=(0, 0))
    return usual if 3 * count >= 2 * lengths.total() else 0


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
