"""This module describes a table's columns as a `Matrix`, whatever format holds the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.errors import InputError
from streampca.io.readers.matrix import ROW_LABELS, Matrix, PerRow, Reading, Rows, not_there
from streampca.storage.disk import Scratch

NUMBERS = "numbers"

# read(places, label_places, scratch) opens the data columns and the label columns at those places.
ReadTable = Callable[[Array, Sequence[int], Scratch], Rows]


@dataclass(frozen=True)
class Field:
    """A field is one column of a table."""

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
    index_names: Sequence[str] = (),  # of row labels that `read` gives unasked
) -> Matrix:
    """Describe a table. Columns that options name as row labels are not part of the data.

    `named` says whether the fields' names are the file's own, and `detail` ends the description of
    the layout.
    """
    others = {place: each.holds for place, each in enumerate(fields) if each.holds != NUMBERS}
    names = [each.name for each in fields]
    if reading.is_turned:
        from streampca.io.readers.tables.turned import turned_matrix  # which builds on this module

        matrix = turned_matrix(name, names, others, read, reading)
        return replace(matrix, notes=(*notes, *matrix.notes))
    check_table_options(name, reading, has_mask=mask is not None)
    index_only = [each for each in index_names if each not in names]
    own_labels = [*index_names, *(each.name for each in fields if each.holds == ROW_LABELS)]
    named_places, per_row = labelling(names + index_only, name, reading)
    others |= {place: ROW_LABELS for place in named_places if place < len(fields)}
    label_places = [place for place, holds in others.items() if holds == ROW_LABELS]
    # A column that only a condition names stays what it was, as if the table had been cut.
    compared = {named.label for named in per_row.get("where", ())}
    label_places += [
        at for at, each in enumerate(names) if each in compared and at not in label_places
    ]
    if mask is not None and len(mask) != len(fields):
        raise InputError(
            f"--column-mask has {wording.count(len(mask), 'value')}, and {name} has "
            f"{wording.count(len(fields), 'column')}. Give one value for each."
        )
    return Matrix(
        name=name,
        rows=rows,
        columns=Columns(len(fields), tuple(names) if named else None),
        layout=f"rows are the table's rows; columns are its number columns{detail}",
        read=lambda places, scratch: read(places, label_places, scratch),
        others=others,
        per_row=per_row,
        own_labels=own_labels,
        number_labels={fields[at].name for at in label_places if fields[at].holds == NUMBERS},
        known_labels=names + index_only if reading.compared else (),
        is_table=True,
        mask=mask,
        notes=notes,
    )


def check_table_options(name: str, reading: Reading, has_mask: bool = False) -> None:
    """Refuse the options that make sense only for an array."""
    options = reading.options
    if options.sample_axes not in (None, (0,), ("0",)) and "sample_axes" not in reading.inherited:
        raise InputError(
            f"{name} is a table. Drop --sample-axes, or give 1 if its samples are its columns."
        )
    if options.column_mask and not has_mask:
        raise InputError(
            f"There is no array {options.column_mask!r} beside {name} for --column-mask. Choose a "
            "table's columns with --columns or --exclude."
        )
    if options.name_in("column_weights"):
        raise InputError(
            f"{name} is a table, with no latitudes or arrays beside it for --column-weights. "
            "From Python, column_weights can be the weights themselves."
        )


def labelling(names: Sequence[str], table: str, reading: Reading) -> tuple[list[int], PerRow]:
    """Return the places of the columns that label the rows, and the labels that options name."""

    def find(option: str, name: str) -> str | None:
        if names.count(name) > 1:
            raise InputError(f"{table} has several columns named {name!r}. Rename all but one.")
        return name if name in names else None

    per_row = reading.per_row(find, f"{table} has no column", lambda: names)
    asked = (each for option in per_row if option != "where" for each in per_row[option])
    labels = [each.label for each in asked if not each.is_supplied]
    if ids := reading.options.id_column:
        if find("id_column", ids):
            labels.append(ids)
        elif "id_column" not in (*reading.inherited, *per_row):
            raise not_there("id_column", ids, f"{table} has no column", names)
    labels += [name for name in reading.carried if name in names]
    return [names.index(name) for name in labels], per_row


def spelt(name: object) -> str:
    """Return a pandas column's name as text, with any levels joined by slashes."""
    return "/".join(map(str, name)) if isinstance(name, tuple) else str(name)
