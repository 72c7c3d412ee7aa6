"""An input as a matrix with labelled rows and weighted columns, before any columns are chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from streampca import wording
from streampca.bind.axes import (
    AxisGroup,
    as_mask,
    check_size,
    chosen_axes,
    column_label,
    columns_of,
)
from streampca.bind.axis_notes import sample_axis_notes
from streampca.bind.notes import (
    array_notes,
    attribute_notes,
    declared_markers,
    stored_scale,
)
from streampca.bind.row_table import RowTable, label_names
from streampca.bind.spec import COLUMN, Spec, missing_numbers
from streampca.bind.tables import settled
from streampca.bind.times import own_name, time_notes
from streampca.bind.turned import turned
from streampca.bind.weights import named_weights
from streampca.core.arrays import Array
from streampca.core.labels.columns import (
    DESCRIPTIONS,
    LEVEL,
    Columns,
)
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import (
    NUMBERS,
    ROW_LABELS,
    Deferred,
    LabelledArray,
    Rows,
    Table,
    attribute_text,
    not_found,
)
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import with_gap_values
from streampca.options.table import Role
from streampca.storage.disk import Scratch

_UNITS = ("units", "unit", "Units", "UNITS")  # the attributes that may give them

# Each span is some labels of the columns, with the position of the first column that they are for.
Spans = Sequence[tuple[int, Labels]]


@dataclass(frozen=True, kw_only=True, eq=False)
class BoundArray:
    """An input as a matrix with labelled rows and columns, before any columns are chosen.

    Attributes
    ----------
    array
        What it was made from, which is closed by now.
    rows_text, columns_text
        What was taken as each, for `layout`.
    others
        What any columns hold that are no data, by their positions.
    mask
        From `--column-mask`.
    column_labels
        Those that conditions go by.
    known_labels
        The names of all its labels, if a condition names another.
    is_turned
        Whether it is a table whose samples are its columns.
    has_usual_axes
        Whether its samples are where its format has them by default.
    variables
        The arrays that it sets side by side, if several.
    stored
        Its values as the reader opened them, if they are one source that needs no converting.
    """

    array: LabelledArray
    name: str
    values: Deferred
    row_table: RowTable
    columns: Columns
    rows_text: str
    columns_text: str
    others: Mapping[int, str] = field(default_factory=dict)
    mask: Array | None = None
    column_labels: Mapping[str, Spans] = field(default_factory=dict)
    known_labels: Sequence[str] = ()
    is_text: bool = False
    is_turned: bool = False
    has_usual_axes: bool = True
    variables: tuple[str, ...] = ()
    notes: tuple[Finding, ...] = ()
    stored: Source | None = None

    @property
    def address(self) -> str | None:
        return self.array.place.address if self.array.place else None

    @property
    def is_table(self) -> bool:
        """Whether its columns are a table's."""
        return bool(self.array.fields)

    @property
    def layout(self) -> str:
        return f"rows are {self.rows_text}; columns are {self.columns_text}"


def bind_array(array: LabelledArray, spec: Spec, keys: Sequence[str] = ()) -> BoundArray:
    """Apply `spec` to an array that is still open. `keys` are the partition keys in its path."""
    array = settled(array, spec)
    if not (table := array.table):
        return with_markers(_of_axes(array, spec, keys), spec)
    notes = *array.notes, *attribute_notes(array, spec)
    if (column := _chosen_vectors(table, spec)) is not None:
        bound = _of_table(replace(table.vectors_as_array(column), place=array.place), spec, keys)
    elif spec.turns_tables:
        bound = _of_axes(
            turned(array, spec), spec.with_options(id_column=None, sample_axes=None), keys
        )
        bound = replace(bound, is_turned=True, has_usual_axes=False)
    else:
        bound = _of_table(array, spec, keys)
    return with_markers(replace(bound, is_text=table.is_text, notes=(*notes, *bound.notes)), spec)


def with_markers(bound: BoundArray, spec: Spec) -> BoundArray:
    """Take as missing the numbers of `--na-values`, and any that the input declares as CF does not.

    Text is matched as it is parsed instead.
    """
    given, own = missing_numbers(spec.options), declared_markers(bound.array, spec)
    if bound.is_text or not (numbers := [*given, *sorted(own.difference(given))]):
        return bound
    markers = [*numbers, *map(float, bound.array.declared.unpacked(numbers))]
    values, revised = bound.values, 2 if own.difference(given) else 1

    def unsettled(notes: Sequence[Finding]) -> tuple[Finding, ...]:
        return tuple(each for each in notes if not (given and each.name == "valid-range"))

    def read(columns: Array, label_columns: Sequence[int], scratch: Scratch) -> Rows:
        sources, labels = values.read(columns, label_columns, scratch)
        # The zeros of a sparse matrix are not stored, so no attribute can be about them.
        known = [m for m in markers if m or m in given or not any(s.is_sparse for s in sources)]
        marked = (with_gap_values(source, known, revised) for source in sources)
        return Rows([replace(each, notes=unsettled(each.notes)) for each in marked], labels)

    array = replace(bound.array, revised=2) if revised == 2 else bound.array
    return replace(bound, array=array, values=Deferred(read), notes=unsettled(bound.notes))


def _of_axes(array: LabelledArray, spec: Spec, keys: Sequence[str]) -> BoundArray:
    """Bind an array, whose sample axes are flattened to rows and the others to columns."""
    if spec.revision < 2:  # which went by the times as they are stamped
        array = replace(array, declared=replace(array.declared, bounds={}))
    axes, axis_notes = chosen_axes(array, spec)
    check_size(array.name, *axes.matrix_shape, spec.options)
    values = Deferred.of(opened := array.open(axes))
    samples, features = AxisGroup(array, axes.sample), AxisGroup(array, axes.others)
    row_table, mask = RowTable.of_array(samples, spec, keys), features.named_by("column_mask", spec)
    found = {name: column_label(name, samples, features) for name in spec.compared}
    column_labels = {name: [(0, labels)] for name, labels in found.items() if labels}
    # A label of the columns wins over one that any input's rows would have.
    shadowed = [
        r for r in row_table.with_role(Role.FILTER) if r.is_supplied and r.name in column_labels
    ]
    row_table = replace(
        row_table, references=[r for r in row_table.references if r not in shadowed]
    )
    labelled = {COLUMN, *column_labels, *(each.name for each in row_table.with_role(Role.FILTER))}
    weights, weight_notes = named_weights(spec.options.name_in("column_weights"), samples, features)
    descriptions = _descriptions(array.attributes) | stored_scale(array)
    if levels := sorted(array.declared.levels):
        descriptions[LEVEL] = ", ".join(f"{each:g}" for each in levels)
    dated = [each.label for each in row_table.references if each.goes_by_middles]
    dated += [own_name(name, array) for name in column_labels]
    return BoundArray(
        array=replace(array, revised=2) if row_table.middles else array,
        name=array.name,
        values=values,
        stored=opened[0] if isinstance(opened, list) and len(opened) == 1 else None,
        row_table=row_table,
        columns=replace(
            columns_of(samples, features),
            weights=weights,
            units=descriptions.get("units"),
            attributes=descriptions or None,
        ),
        rows_text=str(samples),
        columns_text=str(features) if axes.others else "",
        mask=as_mask(mask, array.name) if mask else None,
        column_labels=column_labels,
        known_labels=() if labelled >= {*spec.compared} else label_names(array),
        has_usual_axes=axes.sample == (array.sample_axis,)
        or not (axes.sample or spec.options.sample_axes),
        notes=(
            *array.notes,
            *weight_notes,
            *axis_notes,
            *array_notes(axes, features, spec),
            *sample_axis_notes(samples, features, opened, spec),
            *time_notes(array, dated),
        ),
    )


def _of_table(array: LabelledArray, spec: Spec, keys: Sequence[str]) -> BoundArray:
    """Bind a table's number columns or its vectors. Columns that are labels are no data."""
    assert array.table is not None
    table, name, width = array.table, array.name, array.shape[1]
    mask = _table_mask(array, spec)
    if array.vector_column is not None and not width:
        raise InputError(f"{name} has no values. Give a table that has some.")
    row_table, names = RowTable.of_table(array, spec, keys), [each.name for each in table.fields]
    # A column that only a condition names stays what it was, as if the table had been cut.
    named = {each.label for each in row_table.references if each.role != Role.FILTER}
    named |= {spec.options.id_column or "", *spec.carried} - {""}
    labels = {at for at in row_table.table_columns if names[at] in named | {*row_table.own}}
    bound = BoundArray(
        array=array,
        name=name,
        values=Deferred.of(array.open(Axes(array.shape))),
        row_table=row_table,
        columns=Columns(width, tuple(names) if array.fields and table.has_names else None),
        rows_text="the table's rows",
        columns_text=f"its number columns{table.header_clause}",
        known_labels=label_names(array) if spec.compared else (),
        mask=mask,
    )
    if (column := array.vector_column) is None:
        others = {at: each.holds for at, each in enumerate(table.fields) if each.holds != NUMBERS}
        return replace(bound, others=others | dict.fromkeys(labels, ROW_LABELS))
    read = column, *(names[at] for at in labels), *spec.aside
    unread = [repr(each) for each in names if each not in read]
    note = finding(
        "other-columns.vectors",
        count=wording.count(len(unread), "column"),
        vectors=column,
        verb="are" if unread[1:] else "is",
        columns=wording.some(unread),
    )
    columns_text = f"the {width:,} values of {column!r}"
    return replace(bound, columns_text=columns_text, notes=(note,) if unread else ())


def _chosen_vectors(table: Table, spec: Spec) -> str | None:
    """Return the column of vectors that is a table's data, or None for its number columns."""
    options, vectors = spec.options, table.vectors
    if not vectors:
        return None
    asked = options.columns if options.columns and len(options.columns) == 1 else ()
    for name in (options.dataset, *asked, spec.fallback):
        if name == "/" or (isinstance(name, str) and name.lstrip("/") in vectors):
            return name.lstrip("/") or None
    if options.dataset:
        raise not_found(options.dataset, table.listing(), table.name)
    aside = {options.id_column, *spec.named, *spec.carried, *(options.exclude or ())}
    numbers = [
        each.name for each in table.fields if each.holds == NUMBERS and each.name not in aside
    ]
    lengths = {name: table.vector_length(at) for name, at in vectors.items() if name not in aside}
    if spec.width and numbers:  # a model's vectors have its length
        lengths = {name: length for name, length in lengths.items() if length == spec.width}
    if not lengths or set(options.columns or ()) & set(numbers):
        return None
    if len(lengths) == 1 and (not numbers or max(lengths.values()) > 4 * len(numbers)):
        return next(iter(lengths))
    raise InputError(
        f"{table.name} holds more than one thing that could be the data. Name a column of lists "
        f"with --dataset ({wording.some(list(lengths))}), or give --dataset '/' for the number "
        "columns."
    )


def _table_mask(array: LabelledArray, spec: Spec) -> Array | None:
    """Return any `--column-mask`, and refuse the options that make sense only for an array."""
    options, name = spec.options, array.name
    if options.sample_axes not in (None, (0,), ("0",)) and "sample_axes" not in spec.inherited:
        raise InputError(
            f"{name} is a table. Drop --sample-axes, or give 1 if its samples are its columns."
        )
    if options.name_in("column_weights"):
        raise InputError(
            f"{name} is a table, with no latitudes or arrays beside it for --column-weights. "
            "From Python, column_weights can be the weights themselves."
        )
    if not options.column_mask:
        return None
    if not (found := array.find(options.column_mask, ())):
        raise InputError(
            f"There is no array {options.column_mask!r} beside {name} for --column-mask. Choose a "
            "table's columns with --columns or --exclude."
        )
    if len(mask := as_mask(found, name)) != array.shape[1]:
        raise InputError(
            f"--column-mask has {wording.count(len(mask), 'value')}, and {name} has "
            f"{wording.count(array.shape[1], 'column')}. Give one value for each."
        )
    return mask


def _descriptions(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return what an array's attributes say that its values are."""
    text_of = partial(attribute_text, attributes)
    found = {key: text_of(key) for key in DESCRIPTIONS}
    found["units"] = next(filter(None, map(text_of, _UNITS)), None)
    return {key: text for key, text in found.items() if text}
