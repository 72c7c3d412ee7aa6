"""A few bytes of metadata can declare any size. These limits refuse one before it has a cost."""

from collections.abc import Iterable

from streampca import wording
from streampca.errors import InputError

MOST_COLUMNS = 2**31 - 1
MOST_ROWS, MOST_VALUES = 10**12, 10**16
DEEPEST_GROUP = 100
LONGEST_NAME = 65_536  # of a column or a group, in characters


def check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse a matrix that is past the limits."""
    limits = {"columns": (columns, MOST_COLUMNS), "rows": (rows, MOST_ROWS)}
    for what, (count, most) in (limits | {"values": (rows * columns, MOST_VALUES)}).items():
        if count > most:
            raise InputError(
                f"{name} has {count:,} {what}, and the limit is {most:,}. Check its shape and "
                "--sample-axes."
            )


def is_too_deep(path: str) -> bool:
    return path.strip("/").count("/") > DEEPEST_GROUP


def check_depth(path: str, place: object) -> None:
    if is_too_deep(path):
        raise InputError(
            f"{place} has groups over {DEEPEST_GROUP} deep, which is the limit. Name an array "
            "above those with --dataset, or copy the data to a file of its own."
        )


def check_name_lengths(names: Iterable[str], what: str) -> None:
    """Refuse a name that is too long for a model to store. `what` opens a sentence."""
    if len(longest := max(names, key=len, default="")) > LONGEST_NAME:
        raise InputError(
            f"{what} whose name has {len(longest):,} characters, and the limit is "
            f"{LONGEST_NAME:,}: {wording.shortened(longest)!r}. Shorten it."
        )
