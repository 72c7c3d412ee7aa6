"""Formatting of sizes, counts and lists for messages."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_ROW_DETAILS = " In the rows: "
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def size(n_bytes: float) -> str:
    """Format a size in decimal units, as `--memory` reads them."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= scale:
            value = n_bytes / scale
            return f"{value:,.{0 if value >= 100 else 1}f} {unit}"
    return f"{n_bytes:.0f} B"


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 row" or "1,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape(lengths: Sequence[int | None]) -> str:
    """Format a shape, as in "1,000 x 20", with "?" for an unknown length."""
    return " x ".join("?" if length is None else f"{length:,}" for length in lengths) or "scalar"


def some(items: Sequence[object], most: int = 10) -> str:
    """List the first `most` items, and count the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def with_row_details(note: str, details: str) -> str:
    """End a warning with details that quote rows' ids or values, which a model must not keep."""
    return f"{note}{_ROW_DETAILS}{details}."


def without_row_details(note: str) -> str:
    """Remove what `with_row_details` appended."""
    return note.partition(_ROW_DETAILS)[0]


def shortened(text: object, most: int = 40) -> str:
    """Return text on one line and printable, cut to `most` characters."""
    line = "".join(each if each.isprintable() else " " for each in str(text)[: most + 1])
    return line if len(line) <= most else line[: most - 1] + "…"


def printable(text: str) -> str:
    """Escape all that a terminal would obey or fail to encode, except line ends."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape line ends too, so that no name in the text can pass for a line of ours."""
    return printable(text).replace("\n", "\\n")


def either(words: Sequence[str]) -> str:
    """Join alternatives, as in "a, b or c"."""
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def did_you_mean(word: str, known: Iterable[str], spelling: str = "{!r}") -> str | None:
    """Suggest the known word that is closest to a mistyped one, if any is close."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"Did you mean {spelling.format(nearest[0])}?" if nearest else None
