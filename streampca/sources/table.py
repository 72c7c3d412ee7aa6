"""From a table's columns to a `Matrix`, whatever format holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.columns import Columns
from streampca.errors import InputError
from streampca.sources.matrix import ROW_LABELS, Matrix, Reading, Rows
from streampca.sources.scratch import Scratch

NUMBERS = "numbers"

# read(places, label_places, scratch) gives those columns as rows, and those as their labels.
ReadTable = Callable[[Array, Sequence[int], Scratch], Rows]


@dataclass(frozen=True)
class Field:
    name: str
    holds: str = NUMBERS  # or what it holds instead, such as "text", or `ROW_LABELS` for an index


def table_matrix(
    name: str,
    fields: Sequence[Field],
    rows: int | None,
    read: ReadTable,
    reading: Reading,
    *,
    named: bool = True,
    detail: str = "",
    mask: Array | None = None,
    notes: tuple[str, ...] = (),
) -> Matrix:
    check_table_options(name, reading, has_mask=mask is not None)
    others = {place: each.holds for place, each in enumerate(fields) if each.holds != NUMBERS}
    if (ids := id_place([each.name for each in fields], name, reading)) is not None:
        others[ids] = ROW_LABELS
    label_places = [place for place, holds in others.items() if holds == ROW_LABELS]
    if mask is not None and len(mask) != len(fields):
        raise InputError(
            f"--column-mask has {wording.count(len(mask), 'value')}, and {name} has "
            f"{wording.count(len(fields), 'column')}. Give one value for each."
        )
    return Matrix(
        name=name,
        rows=rows,
        columns=Columns(len(fields), tuple(each.name for each in fields) if named else None),
        layout=f"rows are the table's rows; columns are its number columns{detail}",
        read=lambda places, scratch: read(places, label_places, scratch),
        others=others,
        is_table=True,
        mask=mask,
        notes=notes,
    )


def check_table_options(name: str, reading: Reading, has_mask: bool = False) -> None:
    options = reading.options
    if options.sample_axes not in (None, (0,), ("0",)) and "sample_axes" not in reading.inherited:
        raise InputError(f"{name} is a table, whose rows are the samples. Drop --sample-axes.")
    if options.column_mask and not has_mask:
        raise InputError(
            f"There is no array {options.column_mask!r} beside {name} for --column-mask. Choose a "
            "table's columns with --columns or --exclude."
        )


def id_place(names: Sequence[str], table: str, reading: Reading) -> int | None:
    wanted = reading.options.id_column
    if wanted is None or (wanted not in names and "id_column" in reading.inherited):
        return None
    if wanted not in names:
        nearest = get_close_matches(wanted, names, n=1)
        remedy = (
            f"Did you mean {nearest[0]!r}?" if nearest else f"Give one of {wording.some(names)}."
        )
        raise InputError(f"{table} has no column {wanted!r} for --id-column. {remedy}")
    if names.count(wanted) > 1:
        raise InputError(f"{table} has several columns named {wanted!r}. Rename all but one.")
    return names.index(wanted)


def spelt(name: object) -> str:
    """A pandas column's name, which may have several levels."""
    return "/".join(map(str, name)) if isinstance(name, tuple) else str(name)
