"""Every format describes an input as a `Matrix`, before any of its rows are read."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import Labels, safe_name
from streampca.errors import InputError
from streampca.options.parsing import flag
from streampca.options.table import PER_ROW, Options
from streampca.sources.source import Source
from streampca.storage.scratch import Scratch

ROW_LABELS = "row labels"


class Named(NamedTuple):
    """This is the row label that a per-row option names."""

    label: str
    part: str | None = None  # of a time, such as its month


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

    @property
    def gap_numbers(self) -> list[float]:
        """These are the numbers among `--na-values`."""
        numbers = []
        for each in self.options.na_values or ():
            with suppress(ValueError):
                numbers.append(float(each))
        return numbers

    def sample_axes(self, dimensions: Sequence[str | None]) -> tuple[int | str, ...] | None:
        """Return the axes that run over the rows, or None to take the format's usual ones."""
        axes = self.options.sample_axes
        if axes is None or "sample_axes" not in self.inherited:
            return axes
        names = [axis for axis in axes if not str(axis).removeprefix("-").isdecimal()]
        numbers_apply = len(names) == len(axes) or len(dimensions) == self.rank
        return axes if numbers_apply and all(name in dimensions for name in names) else None

    def per_row(
        self, find: Callable[[str, str], str | None], owner: str, known: Sequence[str] = ()
    ) -> dict[str, Named]:
        """Return the row label that each per-row option names, and refuse any that is not there.

        `find` takes an option and a name to try, and returns the name of those row labels, or None.
        `owner` and `known` word the refusal, as for `not_there`.
        """
        per_row = {}
        for option in PER_ROW:
            if not (name := self.options.name_in(option)):
                continue
            tries: list[tuple[str, str | None]] = [(name, None)]
            time, _, part = name.rpartition(".")
            if option == "center_by" and time and part in times.PARTS:
                tries.append((time, part))
            if option in self.inherited:  # as another format, or a file of scores, would call it
                tries += [(each.rpartition("/")[2], part) for each, part in tries]
                tries += [(safe_name(each), part) for each, part in tries]
            found = (Named(label, part) for each, part in tries if (label := find(option, each)))
            if named := next(found, None):
                per_row[option] = named
            elif option not in self.inherited:
                raise not_there(option, name, owner, known)
        return per_row


@dataclass(frozen=True)
class Rows:
    """These are the opened rows of one input: its sources in order, and its row labels."""

    sources: Sequence[Source]
    labels: Sequence[Labels] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrix:
    """A matrix is one input as its metadata describes it. Nothing slow is done until `read`."""

    name: str
    rows: int | None  # unknown where only reading them tells
    columns: Columns
    layout: str  # what was taken as rows and columns
    read: Callable[[Array, Scratch], Rows]  # opens the columns at these places, in this order
    others: Mapping[int, str] = field(default_factory=dict)  # what columns hold, if not numbers
    mask: Array | None = None  # from `--column-mask`
    per_row: Mapping[str, Named] = field(default_factory=dict)  # by option
    is_logged: bool = False  # by its file's own account
    is_table: bool = False
    is_text: bool = False
    has_usual_axes: bool = True  # whether its samples are where the format has them by default
    alias: str | None = None  # of the column of lists that holds them, which `--columns` accepts
    address: str | None = None  # of its file
    row_shape: str = ""  # as `layout` gives it, if it does
    takes_dataset: bool = False  # whether `--dataset` has a say in what is read
    revised: bool = False  # as for a `Source`
    former_names: tuple[str, ...] | None = None  # that an older model may know its columns by
    notes: tuple[str, ...] = ()


def not_there(option: str, wanted: str, owner: str, known: Sequence[str] = ()) -> InputError:
    """Return the error for an option that names something which the input lacks.

    `owner` opens the sentence, as in "data.csv has no column". `known` are the names to suggest.
    """
    guess = wording.did_you_mean(wanted.rpartition("/")[2], known)
    remedy = guess or f"Give one of {wording.some(known)}."
    if not known:
        remedy = "Give the name of an array in the same file, as `streampca inspect` lists them."
    if option == "center_by" and "." in wanted:
        remedy += f" After a time's name can come .{', .'.join(times.PARTS)}."
    return InputError(f"{owner} {wanted!r} for {flag(option)}. {remedy}")
