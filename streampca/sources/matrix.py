"""One input, described: what every format gives, before any of its rows are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streampca.core.arrays import Array
from streampca.core.columns import Columns
from streampca.core.labels import Labels
from streampca.options import Options
from streampca.sources.scratch import Scratch
from streampca.sources.source import Source

ROW_LABELS = "row labels"


@dataclass(frozen=True)
class Reading:
    """How to read an input. What came from a model is dropped where it does not apply."""

    options: Options = field(default_factory=Options)
    inherited: frozenset[str] = frozenset()  # the options that did
    preferred: str | None = None  # the dataset to take, if it is there and none is named
    aside: str | None = None  # an array that is not the data
    rank: int | None = None  # of the arrays that inherited sample axes are meant for
    about: Any = None  # `Annotations` that replace the file's own

    def sample_axes(self, dimensions: Sequence[str | None]) -> tuple[int | str, ...] | None:
        axes = self.options.sample_axes
        if axes is None or "sample_axes" not in self.inherited:
            return axes
        names = [axis for axis in axes if not str(axis).removeprefix("-").isdecimal()]
        numbers_apply = len(names) == len(axes) or len(dimensions) == self.rank
        return axes if numbers_apply and all(name in dimensions for name in names) else None


@dataclass(frozen=True)
class Rows:
    sources: Sequence[Source]
    labels: Sequence[Labels] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrix:
    name: str
    rows: int | None  # unknown where only reading them tells
    columns: Columns
    layout: str  # what was taken as rows and columns
    read: Callable[[Array, Scratch], Rows]  # the columns at these places, in this order
    others: Mapping[int, str] = field(default_factory=dict)  # what columns hold, if not numbers
    mask: Array | None = None  # from `--column-mask`
    is_table: bool = False
    is_text: bool = False
    has_usual_axes: bool = True  # whether its samples are where the format has them by default
    alias: str | None = None  # of the column of lists that holds them, which `--columns` accepts
    units: str | None = None
    notes: tuple[str, ...] = ()
