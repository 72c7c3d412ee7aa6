"""A few bytes of metadata can declare any size. These limits refuse one before it has a cost."""

from collections.abc import Iterable

import psutil

from streampca import wording
from streampca.errors import InputError
from streampca.options.table import Options

MOST_COLUMNS = 2**31 - 1
MOST_ROWS, MOST_VALUES = 10**12, 10**16
DEEPEST_GROUP = 100
LONGEST_NAME = 65_536  # of a column or a group, in characters

# For each column, this is the least that choosing among them takes, and that using them all does.
_CHOOSING_BYTES, _USING_BYTES = 24, 100
_ALWAYS_DESCRIBED = 1 << 18  # columns, for which the plan gives the exact need


def check_shape(name: str, rows: int, columns: int, options: Options) -> None:
    """Refuse a shape that is past the limits, or whose mere list of columns is over the budget."""
    limits = {"columns": (columns, MOST_COLUMNS), "rows": (rows, MOST_ROWS)}
    for what, (count, most) in (limits | {"values": (rows * columns, MOST_VALUES)}).items():
        if count > most:
            raise InputError(
                f"{name} has {count:,} {what}, and the limit is {most:,}. Check its shape and "
                "--sample-axes."
            )
    if columns <= _ALWAYS_DESCRIBED:
        return
    budget = options.memory or psutil.virtual_memory().total
    is_chosen = options.columns or options.exclude or options.column_mask or options.where
    if columns * (_CHOOSING_BYTES if is_chosen else _USING_BYTES) > budget:
        components = options.n_components if isinstance(options.n_components, int) else 1
        needed = 200_000_000 + columns * (400 + 32 * components)
        raise InputError(
            f"{name} needs about {wording.size(needed)} of memory for its {columns:,} columns, and "
            f"the budget is {wording.size(budget)}. Raise --memory to {-(-needed // 10**6)}MB or "
            "more, or check --sample-axes."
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
