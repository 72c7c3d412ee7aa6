"""Every format describes an input as a `Matrix`, before any of its rows are read."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, Grid
from streampca.core.labels.labels import Labels, safe_name
from streampca.errors import InputError
from streampca.io.sources.source import Source
from streampca.io.sources.stack import Uncounted
from streampca.options.conditions import Condition
from streampca.options.parsing import flag
from streampca.options.table import CARRYING, NAMING_LABELS, Options
from streampca.storage.disk import Scratch

ROW_LABELS = "row labels"
# These labels are there for any input that has none of its own by their names.
FILE, COLUMN = "file", "column"
COMPUTED = re.compile(r"row_total|row_nonzero|row_share\((.+)\)")
# Each span is some labels of the columns, with the place of the first column that they are for.
Spans = Sequence[tuple[int, Labels]]


class Named(NamedTuple):
    """This is a row label that an option names."""

    name: str  # as the option has it
    label: str  # as the input has it
    part: str | None = None  # of a time, such as its month
    is_supplied: bool = False  # whether the input lacks it, and it is `FILE`, `COMPUTED` or a key


PerRow = Mapping[str, Sequence[Named]]  # by option


@dataclass(frozen=True)
class Reading:
    """A reading says how to read an input.

    Options that are inherited from a model are dropped where they do not apply, whereas those that
    the user gave are refused.
    """

    options: Options = field(default_factory=Options)
    inherited: frozenset[str] = frozenset()  # the options that came from a model
    preferred: str | None = None  # the dataset to take, if it is there and none is named
    aside: tuple[str | None, ...] = ()  # arrays that are not the data
    rank: int | None = None  # of the arrays that inherited sample axes are meant for
    carried: tuple[str, ...] = ()  # to read as row labels, if they are there
    about: Any = None  # `Annotations` that replace the file's own
    repeated: tuple[Condition, ...] = ()  # a model's conditions on columns
    width: int | None = None  # of the inputs that a model was fitted on
    one_of_many: bool = False  # whether there are other inputs, or may be on another night
    scores: int | None = None  # in each row, if the input is a model's scores
    turns_tables: bool = False  # whether inherited sample axes are meant for a table
    partition_keys: tuple[str, ...] = ()  # that this input's path has
    known_files: tuple[str, ...] = ()  # the values of the label `file` that a model has means for

    @property
    def compared(self) -> list[str]:
        """These are the names of the labels that conditions go by."""
        return list(dict.fromkeys(each.name for each in (*self.options.conditions, *self.repeated)))

    @property
    def named(self) -> set[str]:
        """These are the names that the options give to anything but the data."""
        options = "column_mask", "column_weights", *NAMING_LABELS
        return {name for option in options for name in self.options.names_in(option)}

    @property
    def is_turned(self) -> bool:
        """This is whether a table's samples are its columns."""
        applies = self.turns_tables or "sample_axes" not in self.inherited
        return applies and self.options.sample_axes in ((1,), ("1",), (-1,), ("-1",))

    @property
    def gap_numbers(self) -> list[float]:
        """These are the numbers among `--na-values`."""
        numbers = []
        for each in self.options.na_values or ():
            with suppress(ValueError):
                numbers.append(float(each))
        return numbers

    def sample_axes(
        self, dimensions: Sequence[str | None], moments: Sequence[str] = ()
    ) -> tuple[int | str, ...] | None:
        """Return the axes that run over the rows, or None to take the format's usual ones.

        `moments` are the names of scalar times, which can stand for an axis.
        """
        axes = self.options.sample_axes
        if axes is None or "sample_axes" not in self.inherited:
            return axes
        names = [axis for axis in axes if not str(axis).removeprefix("-").isdecimal()]
        numbers_apply = len(names) == len(axes) or len(dimensions) == self.rank
        return axes if numbers_apply and {*names} <= {*dimensions, *moments} else None

    def per_row(
        self,
        find: Callable[[str, str], str | None],
        owner: str,
        known: Callable[[], Iterable[str]] = tuple,
    ) -> PerRow:
        """Return the row labels that each option names, and refuse any that is not there.

        `find` takes an option and a name to try, and returns the name of those row labels, or None.
        `owner` and `known` word the refusal, as for `not_there`. A condition may be on the columns,
        so its name is passed over here.
        """
        per_row = {}
        for option in NAMING_LABELS:
            found = {name: self._find(option, name, find) for name in self.options.names_in(option)}
            lacking = [name for name, named in found.items() if not named and option != "where"]
            if lacking and option not in self.inherited:
                raise not_there(option, lacking[0], owner, [*known(), *self.partition_keys])
            if any(found.values()) and not lacking:
                per_row[option] = list(filter(None, found.values()))
        ids = self.options.id_column
        if (
            ids
            and (is_supplied(ids) or ids in self.partition_keys)
            and (named := self._find("id_column", ids, find))
        ):
            per_row["id_column"] = [named]
        return per_row

    def _find(self, option: str, name: str, find: Callable[[str, str], str | None]) -> Named | None:
        tries: list[tuple[str, str | None]] = [(name, None)]
        time, _, part = name.rpartition(".")
        if option not in ("row_mask", "weights") and time and part in times.PARTS:
            tries.append((time, part))
        if option in self.inherited:  # as another format, or a file of scores, would call it
            tries += [(each.rpartition("/")[2], part) for each, part in tries]
            tries += [(safe_name(each), part) for each, part in tries]
        for each, own_part in tries:
            if label := find(option, each):
                return Named(name, label, own_part)
        for each, own_part in tries:
            # The file and totals of scores are not those of the rows behind them.
            is_of_scores = self.scores and option in self.inherited
            if each in self.partition_keys or (is_supplied(each) and not is_of_scores):
                return Named(name, each, own_part, is_supplied=True)
        return None


def is_supplied(name: str) -> bool:
    """Tell whether any input has a row label of this name."""
    return name == FILE or bool(COMPUTED.fullmatch(name))


@dataclass(frozen=True)
class Rows:
    """These are the opened rows of one input: its sources in order, and its row labels."""

    sources: Sequence[Source]
    labels: Sequence[Labels] = ()
    kept: Labels | None = None  # their numbers in the input, if conditions have chosen them
    left_out: int = 0  # by those
    grid: Grid | None = None  # of the sample axes, if there are several and the rows fill it

    @property
    def count(self) -> int:
        return sum(source.shape[0] for source in self.sources)


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrix:
    """A matrix is one input as its metadata describes it. Nothing slow is done until `read`."""

    name: str
    rows: int | None  # unknown where only reading them tells
    columns: Columns
    layout: str  # what was taken as rows and columns
    read: Callable[[Array, Scratch], Rows]  # opens the columns at these places, in this order
    # This opens them for a single pass instead, if it can, and that is cheaper.
    once: Callable[[Array], Uncounted | None] = lambda places: None
    others: Mapping[int, str] = field(default_factory=dict)  # what columns hold, if not numbers
    mask: Array | None = None  # from `--column-mask`
    per_row: PerRow = field(default_factory=dict)
    own_labels: Collection[str] = ()  # the names of the row labels that it gives unasked
    number_labels: Collection[str] = ()  # those that are numbers, even if they are read as text
    column_labels: Mapping[str, Spans] = field(default_factory=dict)  # that conditions go by
    known_labels: Sequence[str] = ()  # the names of all that it has, if a condition names another
    is_logged: bool = False  # by its file's own account
    is_table: bool = False
    is_text: bool = False
    is_turned: bool = False  # whether it is a table whose samples are its columns
    has_usual_axes: bool = True  # whether its samples are where the format has them by default
    variables: tuple[str, ...] = ()  # that it sets side by side
    alias: str | None = None  # of the column of lists that holds them, which `--columns` accepts
    address: str | None = None  # of its file
    row_shape: str = ""  # as `layout` gives it, if it does
    row_dimensions: tuple[str | None, ...] = ()  # the names of the sample axes
    row_grid: Grid | None = None  # of the sample axes, if there are several
    takes_dataset: bool = False  # whether `--dataset` has a say in what is read
    revised: bool = False  # as for a `Source`
    former_names: tuple[str, ...] | None = None  # that an older model may know its columns by
    notes: tuple[str, ...] = ()


def not_there(option: str, wanted: str, owner: str, known: Iterable[str] = ()) -> InputError:
    """Return the error for an option that names something which the input lacks.

    `owner` opens the sentence, as in "data.csv has no column". `known` are the names to suggest.
    """
    names = list(dict.fromkeys(known))
    remedy: str | None
    if option in ("where", *CARRYING, "regress_out"):
        others = [FILE, *([COLUMN] if option == "where" else []), "row_total", "row_nonzero"]
        guess = wording.did_you_mean(wanted.rpartition("/")[2], names + others)
        listed = filter(None, [wording.some(names, 40), *others, "row_share(PATTERN)"])
        remedy = f"{guess or ''} The labels are {', '.join(listed)}.".lstrip()
    elif names:
        remedy = wording.did_you_mean(wanted.rpartition("/")[2], names)
        remedy = remedy or f"Give one of {wording.some(names)}."
    else:
        remedy = "Give the name of an array in the same file, as `streampca inspect` lists them."
    if option in NAMING_LABELS and "." in wanted:
        remedy += f" After a time's name can come .{', .'.join(times.PARTS)}."
    return InputError(f"{owner} {wanted!r} for {flag(option)}. {remedy}")
