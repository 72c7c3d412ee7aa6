"""The `RowTable`: all of one input's row labels, and what the options do with each."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca.bind.axes import NOT_BESIDE, AxisGroup, flattened, row_coordinates
from streampca.bind.groups import Groups
from streampca.bind.spec import FILE, Spec, missing_numbers, not_there
from streampca.bind.times import are_alike, middles_of, own_name, the_time
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Grid, cut_grid, grid_in
from streampca.core.labels.labels import TEXT, Labels, as_numbers, safe_name
from streampca.errors import InputError
from streampca.io.labelled import NUMBERS, ROW_LABELS, LabelledArray, Rows
from streampca.io.sources.row_views import RowRecords
from streampca.options.table import NAMING_LABELS, ROWS, Options, Role
from streampca.storage.disk import Scratch
from streampca.stored import SAMPLE_AXES

COMPUTED = re.compile(r"row_total|row_nonzero|row_share\((.+)\)")  # from a row's own values

# Given an option and a name to try, this returns the name of those row labels, or None.
_Find = Callable[[str, str], str | None]


class Reference(NamedTuple):
    """A row label that an option names."""

    option: str
    name: str  # as the option has it
    label: str  # as the input has it
    part: str | None = None  # of a time, such as its month
    is_supplied: bool = False  # whether the input lacks it, and it is `FILE`, `COMPUTED` or a key

    @property
    def role(self) -> Role | None:
        return ROWS[self.option].role

    @property
    def goes_by_middles(self) -> bool:
        """Whether it takes a time that has bounds for the middle of those."""
        return bool(self.part) or self.role in (Role.FILTER, Role.BASELINE)


@dataclass(frozen=True, kw_only=True)
class RowTable:
    """The row labels of one input.

    Binding settles which labels there are. Those that must be read with the values, computed or
    supplied are added when the input is opened.

    Attributes
    ----------
    owner
        The input's name, for messages.
    count
        The number of rows, or None until that is known.
    labels
        Those at hand, in the order in which they are written.
    middles
        Those of the bounds of some times, under the times' names, where that makes a difference.
    spells_parts
        Whether the parts of times that steps go by are written, since the times do not tell them.
    references
        Each label that an option names.
    own
        The names of the labels that the input gives unasked, such as its coordinates.
    table_columns
        The positions of a table's columns that are to be read as labels.
    numbers_as_text
        The names of those that hold numbers, and are read as text.
    dimensions, grid
        The names of the sample axes; and their grid, if there are several and the rows fill it.
    kept, left_out
        If conditions have chosen the rows, their positions in the input and the count of others.
    """

    owner: str
    count: int | None
    labels: Sequence[Labels] = ()
    middles: Sequence[Labels] = ()
    spells_parts: bool = False
    references: Sequence[Reference] = ()
    own: Collection[str] = ()
    table_columns: Sequence[int] = ()
    numbers_as_text: Collection[str] = ()
    dimensions: tuple[str | None, ...] = ()
    grid: Grid | None = None
    kept: Labels | None = None
    left_out: int = 0

    @classmethod
    def of_array(cls, samples: AxisGroup, spec: Spec, keys: Sequence[str]) -> "RowTable":
        """Find an array's labels: its coordinates, and the arrays beside it that `spec` names.

        `keys` are the partition keys in its path.
        """
        array, count = samples.array, math.prod(samples.shape)
        labels = row_coordinates(samples, array.coordinates)
        for time in () if samples.axes else array.declared.scalar_times:
            labels.append(replace(flattened(time), dimensions=(time.name,)))
        own = [each.name for each in labels]
        if ids := samples.named_by("id_column", spec, is_supplied(spec.options.id_column or "")):
            labels = [each for each in labels if each.name != ids.name] + [flattened(ids)]
        present = {each.name for each in labels}
        for found in [samples.find(name) for name in spec.carried if name not in present]:
            if found and found.shape in ((count,), samples.shape):
                labels.append(flattened(found))

        def find(option: str, name: str) -> str | None:
            taken = [each.name for each in labels]
            if name in taken:
                return name
            if not (found := samples.find(name)):
                return other if (other := own_name(name, array)) in taken else None
            if spread := row_coordinates(samples, [found]):
                found = spread[0]
            elif ROWS[option].role == Role.FILTER and not samples.fits(found):
                return None  # so it may label the columns
            found = flattened(samples.checked(found, option))
            labels.append(replace(found, name=name) if found.name in taken else found)
            return labels[-1].name

        owner, known = NOT_BESIDE.format(array.name), partial(label_names, array)
        references = references_in(spec, find, keys, owner, known)
        middles = list(_middles(samples, references, labels))
        return cls(
            owner=array.name,
            count=count,
            references=references,
            labels=labels,
            middles=middles,
            spells_parts=bool(middles),
            own=own,
            dimensions=samples.dimensions,
            grid=samples.grid if samples.axes[1:] else None,
        )

    @classmethod
    def of_table(cls, array: LabelledArray, spec: Spec, keys: Sequence[str]) -> "RowTable":
        """Find a table's labels: its index, and the columns that `spec` names."""
        assert array.table is not None
        table, known = array.table, label_names(array, with_vectors=True)
        names, owner = [each.name for each in table.fields], f"{table.name} has no column"

        def find(option: str, name: str) -> str | None:
            if known.count(name) > 1:
                raise InputError(
                    f"{table.name} has several columns named {name!r}. Rename all but one."
                )
            return name if name in known else None

        references, ids = (
            references_in(spec, find, keys, owner, lambda: known),
            spec.options.id_column,
        )
        stored = [each for each in references if not each.is_supplied]
        asked = [each.label for each in stored if each.role != Role.FILTER]
        if spec.scores:  # a time goes along, even where its part has a column of its own
            asked += [each.name.rpartition(".")[0] for each in stored if "." in each.name]
        if ids and find("id_column", ids):
            asked.append(ids)
        elif ids and "id_column" not in (*spec.inherited, *(each.option for each in references)):
            raise not_there("id_column", ids, owner, known)
        index = [at for at, each in enumerate(table.fields) if each.holds == ROW_LABELS]
        named = [names.index(name) for name in (*asked, *spec.carried) if name in names]
        # Labels keep the table's order, except that those taken out of the data come last.
        numbers = [at for at in named if array.fields and table.fields[at].holds == NUMBERS]
        compared = {each.label for each in stored if each.role == Role.FILTER}
        columns = [
            *sorted({*index, *named} - {*numbers}),
            *numbers,
            *(at for at, name in enumerate(names) if name in compared),
        ]
        as_text = (table.fields[at] for at in columns if table.is_text)
        return cls(
            owner=array.name,
            count=table.rows,
            references=references,
            own=[*table.index_names, *(names[at] for at in index)],
            table_columns=list(dict.fromkeys(columns)),
            numbers_as_text={each.name for each in as_text if each.holds == NUMBERS},
        )

    def with_role(self, *roles: Role) -> list[Reference]:
        return [each for each in self.references if each.role in roles]

    @property
    def supplied(self) -> list[str]:
        """The names of the labels that options name, and that the input does not have itself."""
        return list(dict.fromkeys(each.label for each in self.references if each.is_supplied))

    @property
    def filters(self) -> dict[str, Reference]:
        """The labels that conditions go by, but for those that have chosen whole inputs."""
        return {
            each.name: each
            for each in self.with_role(Role.FILTER)
            if not each.is_supplied or COMPUTED.fullmatch(each.label)
        }

    def resolve(self, reference: Reference, options: Options) -> Labels:
        """Return the labels that an option names: as numbers where they are, or as their part."""
        labels = self.stored(reference)
        if reference.part:
            return part_of(labels, reference.part, self.owner, reference.option)
        if labels.name not in self.numbers_as_text:
            return labels
        markers = missing_numbers(options)

        def numbers(block: Array) -> Array:
            values = as_numbers(block, options.decimal) if block.dtype == TEXT else block
            return np.ma.masked_where(np.isin(values, markers), values)

        return labels.converted(numbers, np.float64 if labels.dtype == TEXT else labels.dtype)

    def stored(self, reference: Reference) -> Labels:
        """Return the labels that an option names, as the input has them, or their `middles`."""
        known = *(self.middles if reference.goes_by_middles else ()), *self.labels
        return next(each for each in known if each.name == reference.label)

    def plus(self, labels: Iterable[Labels]) -> "RowTable":
        return replace(self, labels=[*self.labels, *labels])

    def renamed(self, old: str, new: str) -> "RowTable":
        """Give a label, and any axis that it names, a name that no other has."""
        if any(each.name == new for each in self.labels):
            return self

        def name(given: Any) -> Any:
            return new if given == old else given

        def named(labels: Sequence[Labels]) -> list[Labels]:
            return [
                replace(each, name=name(each.name), dimensions=tuple(map(name, each.dimensions)))
                for each in labels
            ]

        grid = self.grid
        return replace(
            self,
            labels=named(self.labels),
            middles=named(self.middles),
            references=[each._replace(label=name(each.label)) for each in self.references],
            own=list(map(name, self.own)),
            grid=grid and replace(grid, dimensions=tuple(map(name, grid.dimensions))),
        )

    def opened(self, rows: Rows, file: str, partition: Mapping[str, Labels]) -> "RowTable":
        """Add the labels that came with `rows`, and any wanted that hold for the whole input."""
        count, table = sum(source.shape[0] for source in rows.sources), self.plus(rows.labels)
        wanted = {*self.supplied, *(key for key in partition if key in self.own)}
        wanted -= {each.name for each in table.labels}
        known = {FILE: Labels.of(FILE, np.array([file], TEXT), are_categories=True), **partition}
        # Flat scores have their grid in their stamp.
        stamp = rows.sources[0].stamp if rows.sources else {}
        grid = self.grid or grid_in(stamp.get(SAMPLE_AXES), count)
        return replace(table, count=count, grid=grid).plus(
            each.repeated(count, 1) if count else each.between(0, 0)
            for name, each in known.items()
            if name in wanted
        )

    def only(self, kept: Labels) -> "RowTable":
        """Return the table of just the rows at these positions."""
        return replace(
            self,
            count=kept.shape[0],
            labels=[each.at(kept) for each in self.labels],
            middles=[each.at(kept) for each in self.middles],
            grid=cut_grid(self.grid, kept) if self.grid else None,
            kept=kept,
            left_out=(self.count or 0) - kept.shape[0],
        )

    def written(self, options: Options) -> list[Labels]:
        """Return the labels that go beside the results.

        Those are the input's own, the ids, the carried ones, and those that `inverse` needs.
        """
        carried, ids = self.with_role(Role.CARRY), options.id_column or ""
        wanted = {each.label for each in self.with_role(Role.GROUP, Role.COVARIATE)}
        wanted |= {ids, ids.rpartition("/")[2], *(each.label for each in carried if not each.part)}
        used_up = {each.label for each in self.with_role(Role.MASK, Role.WEIGHT)}
        used_up |= {each.label for each in self.references} - {*self.own}
        adjusting = self.with_role(Role.GROUP, Role.COVARIATE) if self.spells_parts else []
        parts = {(each.label, each.part): each for each in (*carried, *adjusting) if each.part}
        return [
            *(each for each in self.labels if each.name not in used_up - wanted),
            *(self.resolve(each, options) for each in parts.values()),
        ]


def labelled_alike(tables: Sequence[RowTable]) -> list[RowTable]:
    """Give the times of all inputs the first one's name, and have all or none spell their parts."""
    clocks = [the_time(table.labels) for table in tables]
    name = next((each.name for each in clocks if each), "")
    spells_parts = any(table.spells_parts for table in tables)
    return [
        replace(table.renamed(time.name, name) if time else table, spells_parts=spells_parts)
        for table, time in zip(tables, clocks, strict=True)
    ]


def _middles(
    samples: AxisGroup, references: Sequence[Reference], labels: Sequence[Labels]
) -> Iterator[Labels]:
    """Yield for each row the middle of its time's bounds, where `references` would differ by it."""
    array = samples.array
    for name in array.declared.bounds:
        parts = {each.part for each in references if each.label == name and each.goes_by_middles}
        if not (parts and (middles := middles_of(array, name))):
            continue
        (stamps,) = (each for each in labels if each.name == name)
        for each in row_coordinates(samples, [middles]) if samples.axes else [flattened(middles)]:
            # The blocks of a lazy object are bound one by one, and must all get the same labels.
            if not (array.place and all(are_alike(stamps, each, part) for part in parts)):
                yield each


def is_supplied(name: str) -> bool:
    """Tell whether every input has a row label of this name."""
    return name == FILE or bool(COMPUTED.fullmatch(name))


def label_names(array: LabelledArray, with_vectors: bool = False) -> list[str]:
    """Return the names of all that could label an input's rows or columns."""
    if table := array.table:
        names = [each.name for each in table.fields]
        names += [each for each in table.index_names if each not in names]
        return [each for each in names if with_vectors or each != array.vector_column]
    own = *array.coordinates, *array.declared.scalar_times
    return [*(each.name for each in own), *array.findable()]


def references_in(
    spec: Spec, find: _Find, keys: Sequence[str], owner: str, known: Callable[[], Iterable[str]]
) -> list[Reference]:
    """Find the row labels that each option names, and refuse any that is not there.

    A condition may be on the columns, so its name is passed over here.

    Parameters
    ----------
    keys
        The partition keys in the input's path.
    owner, known
        Word a refusal, as for `not_there`.
    """

    def reference(option: str, name: str) -> Reference | None:
        role, is_inherited = ROWS[option].role, option in spec.inherited
        tries: list[tuple[str, str | None]] = [(name, None)]
        time, _, part = name.rpartition(".")
        if role not in (Role.MASK, Role.WEIGHT) and time and part in times.PARTS:
            tries.append((time, part))
        if is_inherited:  # as another format, or a file of scores, would call it
            tries += [(each.rpartition("/")[2], part) for each, part in tries]
            tries += [(safe_name(each), part) for each, part in tries]
        if spec.scores:  # whose times may not tell a part that they spell
            tries.sort(key=lambda each: bool(each[1]))
        for each, own_part in tries:
            if label := find(option, each):
                return Reference(option, name, label, own_part)
        # The file and totals of scores are not those of the rows behind them.
        may_supply = not (spec.scores and is_inherited)
        for each, own_part in tries:
            if each in keys or (may_supply and is_supplied(each)):
                return Reference(option, name, each, own_part, is_supplied=True)
        return None

    references: list[Reference] = []
    for option in NAMING_LABELS:
        found = {name: reference(option, name) for name in spec.options.names_in(option)}
        lacking = [name for name in found if not found[name] and ROWS[option].role != Role.FILTER]
        if lacking and option not in spec.inherited:
            raise not_there(option, lacking[0], owner, [*known(), *keys])
        references += () if lacking else filter(None, found.values())
    if (ids := spec.options.id_column) and (is_supplied(ids) or ids in keys):
        references += filter(None, [reference("id_column", ids)])
    return references


def part_of(labels: Labels, part: str, owner: str, option: str) -> Labels:
    """Return a part of some times, such as their months."""
    groups = Groups(option=option)

    def parts(block: Array) -> Array:
        names, places = groups.names_in(block, labels, part, owner)
        values = np.array(names, TEXT) if part == "season" else np.array([*names[:-1], 0], np.int64)
        return np.ma.array(values[places], mask=places == len(names) - 1)

    dtype = TEXT if part == "season" else np.int64
    name = f"{labels.name}.{part}"
    return labels.converted(parts, dtype, name=name, are_categories=part != "year")


def spilled(blocks: Iterable[Array], dtype: np.dtype[Any], scratch: Scratch) -> RowRecords:
    """Write a record for each row to scratch space, where it takes no memory."""
    with (path := scratch.new_file()).open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return RowRecords(path, dtype)
