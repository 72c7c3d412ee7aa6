"""Preprocessing steps: what one declares, and the pipeline that applies them.

To add a step, subclass `RowStep` in `row_steps.py` or `ColumnStep` in `column_steps.py`, and name a
row of the table of options. Nothing else has to list it.

Masked rows are left out first. Then come the row steps, the choice of columns and the column steps,
each kind in the order of its definitions. Centring, standardising and column weights are left to
the solve, which shares the functions at the end with the steps that standardise early.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from itertools import chain
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Picking,
    RawBlock,
    Reusable,
    Tile,
    TileSize,
    is_sparse,
    take_columns,
    with_values,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.needs import COUNTS, KEPT_ROWS, RAW_COUNTS, JobPart, Need
from streampca.core.reductions.census import CENSUS_LABELS
from streampca.core.reductions.moments import MomentsReduction
from streampca.core.reductions.reduction import Means, Reduction
from streampca.core.reductions.regression import Design
from streampca.errors import BadValueError, InputError
from streampca.options.parsing import flag
from streampca.options.table import FILLING, Missing, Options
from streampca.stored import pack, stored_names, unpack, values_digest

# Bytes for each value of a tile, besides what the steps themselves allocate.
_COPY_BYTES = 16  # a float64 copy, and the one of the tile before, which is not yet let go
_MASK_BYTES = 2
_SPARSE_READ_BYTES = 28  # such copies with their indices, and a factor for each value
_SPARSE_MADE_BYTES = 24

_MOST_ROUNDINGS = 1000


class Undoing(Enum):
    """What `inverse` can do about a step."""

    EXACT = auto()  # `Step.undo` takes it back
    SKIPPED = auto()  # it left most values as they were, so earlier steps are still undone
    IMPOSSIBLE = auto()  # the restored rows stay as they were after it


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """One change that every tile goes through between the input and the arithmetic.

    It is a frozen dataclass. Its fields hold all that it was given or has learnt, since they
    are what the model stores and what its id digests. The class attributes default to the answer
    that is safe for any step.
    """

    option: ClassVar[str]  # the name of the row of the table that asks for it
    choice: ClassVar[str | None] = None  # the value that asks for it, if not any does
    stored_name: ClassVar[str]  # in model files and digests, so it must never change
    keeps_sparse: ClassVar[bool] = False  # or sparse tiles are made dense before it
    undoing: ClassVar[Undoing] = Undoing.IMPOSSIBLE
    keeps_units: ClassVar[bool] = False  # whether the values are still in the input's units
    for_counts: ClassVar[bool] = False  # whether it takes the values for counts
    needs_labels: ClassVar[bool] = False  # of each row, which its option names
    # The temporaries that it allocates for each value of a dense tile: by default, a float64 and
    # a mask. For a sparse tile, the plan has allowed for that much already.
    dense_bytes: ClassVar[int] = 9
    sparse_bytes: ClassVar[int] = 0
    changes_values: ClassVar[bool] = True  # that an input has; if not, it is no part of model ids

    # What it asks of the rest of the job and does for it, as `core.needs` compares them.
    needs: ClassVar[Sequence[Need]] = ()
    provides: ClassVar[Sequence[Need]] = ()
    precludes: ClassVar[Mapping[Need, str]] = {}

    def __init_subclass__(cls) -> None:
        if (cls.undoing == Undoing.EXACT) == (cls.undo is Step.undo):
            raise TypeError(f"{cls.__name__} must define `undo` if, and only if, it is EXACT.")

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        """Tell whether the options ask for this step."""
        value = getattr(options, cls.option)
        return value == cls.choice if cls.choice else value is not None and value is not False

    @classmethod
    def spelt(cls) -> str:
        """Return how the command line asks for this step."""
        return f"{flag(cls.option)} {cls.choice or ''}".rstrip()

    @classmethod
    def as_part(cls, options: Options) -> JobPart:
        """Return its declarations, with those that hold for every step of its kind."""
        return JobPart(cls.spelt(), cls.needs, cls.provides, cls.precludes)

    @abstractmethod
    def describe(self, recorded: Mapping[str, Any]) -> str:
        """Return a phrase for summaries. `recorded` holds the options that the model keeps."""

    def undo(self, values: Floats, row_info: Array | None) -> None:  # noqa: B027
        """Take the step back in a dense tile, in place. A step that is `EXACT` defines this."""

    def stored(self) -> Any:
        """Return what files hold of it: True, its only field, or its fields by stored name."""
        parts = pack(self)
        return parts if len(parts) > 1 else next(iter(parts.values()), True)

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Make the step from what `stored` returned."""
        names = list(stored_names(cls).values())
        return unpack(cls, stored if len(names) > 1 else dict.fromkeys(names, stored))


@dataclass(frozen=True)
class OwnPass:
    """A pass in which a row step learns from the rows, as the steps before it leave them."""

    name: str  # under which nightly jobs store its sums
    title: str
    purpose: str
    reduction: Callable[[TileSize], Reduction[Any]]
    # Takes the reduction, a function that runs it as the pass of that number, and the rows' name.
    learn: Callable[[Any, Callable[[Any, int | None], Any], str], "RowStep"]


class RowStep(Step):
    """Step that changes each row by itself, before any step that goes by columns.

    It must leave NaN as it is, since that is a missing value for `--missing` to deal with. A value
    that it cannot take raises the `BadValueError` that `first_bad` makes.
    """

    @classmethod
    def as_part(cls, options: Options) -> JobPart:
        changes = {RAW_COUNTS: "would change them first"}
        provides = [*cls.provides, *[COUNTS] * ranks_by_dispersion(options)]
        return JobPart(cls.spelt(), cls.needs, provides, {**changes, **cls.precludes})

    @classmethod
    def from_option(cls, value: Any) -> Self:
        """Make the step from its option's value, which becomes its field if it has one."""
        return cls(*[value for _ in fields(cls)])

    @classmethod
    def own_pass(cls, options: Options) -> OwnPass | None:
        """Return the pass that it has to learn in, if these options need one."""
        return None

    @classmethod
    def measures_rows(cls) -> bool:
        """Tell whether it defines `measure`, for which columns that are not selected are read."""
        return cls.measure is not RowStep.measure

    def measure(self, block: Block) -> Floats | None:
        """Return what `apply` needs to know of each row, from all of the input's columns."""
        return None

    @abstractmethod
    def apply(self, block: Block, measures: Any) -> None:
        """Change a float64 block in place. It may hold only some of the columns measured."""


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """What the survey has found of the n chosen columns, as a step will meet them."""

    groups: tuple[str, ...]  # of rows, or none
    calendar: str
    shifts: Floats  # (groups, n): each group's means, NaN where it has no value
    remainders: Floats  # (groups, n): what rounding took from them
    means: Means  # of all the rows
    squares: Floats  # (n,): about the groups' own means
    weight: float
    rows_name: str  # for messages
    taken_off: Floats | float = 0.0  # the largest mean that an earlier step has subtracted


class ColumnStep(Step):
    """Step that treats each column by what a survey of all the rows has found.

    The last axis of each of its arrays runs over the columns.
    """

    precedes_ranking: ClassVar[bool] = False  # whether `--top-variable` goes by what it gives
    # If it learns from its own `reduction`, not the survey: the stored name of that pass.
    pass_name: ClassVar[str | None] = None

    @classmethod
    def as_part(cls, options: Options) -> JobPart:
        part = super().as_part(options)
        learns_first = cls is not deferred_kind(options) and KEPT_ROWS not in cls.precludes
        if options.missing == "drop" and learns_first:
            return replace(part, needs=[*part.needs, KEPT_ROWS])
        return part

    @classmethod
    @abstractmethod
    def learn(cls, found: Any, options: Options) -> Self:
        """Make the step from `ColumnStatistics`. The plan calls this too, with statistics of zero.

        A step with a `pass_name` is given the result of its `reduction` instead.
        """

    @abstractmethod
    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        """Return the changed block, for which `block` may be used up.

        `row_info` has each row's group and covariates. `absent` lists the columns the input lacks.
        """

    @classmethod
    def reduction(
        cls, size: TileSize, design: Design | None, missing: Missing, groups: int
    ) -> Reduction[Any]:
        """Return the reduction that a step with a `pass_name` learns from."""
        raise NotImplementedError

    @classmethod
    def stand_in(cls, design: Design | None, columns: int) -> Self:
        """Return a step of the right sizes to plan with, for one with a `pass_name`."""
        raise NotImplementedError

    @classmethod
    def can_defer(cls, options: Options) -> bool:
        """Tell whether, as the last step, it can be learnt with the moments and applied to them.

        That saves a pass. Such a step has a `pass_name` too, and defines `with_moments`.
        """
        return False

    @classmethod
    def with_moments(cls, plain: MomentsReduction, design: Design | None) -> Reduction[Any]:
        """Return the reduction that sums what a deferred step learns from, beside the moments."""
        raise NotImplementedError

    def earlier_steps(self, steps: "Steps", found: Any) -> "Steps":
        """Return the steps before it, changed as far as they were fitted together with it.

        `found` is the result of its own `reduction`.
        """
        return steps

    def statistics_after(self, found: ColumnStatistics) -> ColumnStatistics | None:
        """Return the statistics that it leaves, or None if a later step needs another survey."""
        return None

    @property
    def taken_off(self) -> Floats | float:
        """Largest magnitude that it subtracts, whose rounding error the values keep."""
        return 0.0

    @property
    def fixed_scale(self) -> Floats | None:
        """Divisors that `--standardize` must use, or None to leave them to the solve."""
        return None

    def values_added(self, rows: int) -> int:
        """Return the most stored values that it adds to a sparse tile."""
        return 0

    def rearranged(self, move: Callable[[Floats], Floats]) -> Self:
        """Return the step for undoing other columns. `move` takes an array's last axis to them."""
        arrays = {name: part for name, part in vars(self).items() if hasattr(part, "shape")}
        return replace(self, **{name: move(part) for name, part in arrays.items()})


_Kind = TypeVar("_Kind", bound=Step)


def step_kinds(base: type[Any] = Step) -> list[Any]:
    """Return the classes of all the steps, or of those below `base`, in the order that they run."""
    kinds = [*RowStep.__subclasses__(), *ColumnStep.__subclasses__()]
    return [kind for kind in kinds if issubclass(kind, base)]


def wanted_kinds(options: Options, base: type[_Kind]) -> list[type[_Kind]]:
    """Return the classes of the row steps, or of the column steps, that `options` asks for."""
    return [kind for kind in step_kinds(base) if kind.is_wanted(options)]


@dataclass(frozen=True, eq=False)
class Steps:
    """The steps of a job or a model, in order, with at most one of each class."""

    steps: tuple[Step, ...] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __bool__(self) -> bool:
        return bool(self.steps)

    def of_kind(self, kind: type[Any]) -> list[Any]:
        return [step for step in self if isinstance(step, kind)]

    def get(self, kind: type[_Kind]) -> _Kind | None:
        return next(iter(self.of_kind(kind)), None)

    def without(self, kind: type[Step]) -> "Steps":
        return Steps(tuple(step for step in self if not isinstance(step, kind)))

    def up_to(self, kind: type[Step]) -> "Steps":
        """Return the steps up to and including the one of this class."""
        return Steps(self.steps[: list(map(type, self)).index(kind) + 1])

    def plus(self, step: Step) -> "Steps":
        """Return these steps with `step` in its place, instead of any other of its class."""
        steps, order = (*self.without(type(step)), step), step_kinds()
        return Steps(tuple(sorted(steps, key=lambda each: order.index(type(each)))))

    @property
    def keeps_sparse(self) -> bool:
        return all(step.keeps_sparse for step in self)

    @property
    def scale(self) -> Floats | None:
        """Divisors for standardising the columns, or None if no step has fixed them."""
        scales = (step.fixed_scale for step in self.of_kind(ColumnStep))
        return next((scale for scale in scales if scale is not None), None)

    def taken_off(self, columns: int) -> Floats:
        """Return for each column the size of the most that the steps subtract."""
        return sum((step.taken_off for step in self.of_kind(ColumnStep)), np.zeros(columns))

    def flags(self) -> list[str]:
        """Return the flags of the steps that change values which are there."""
        return [step.spelt() for step in self if step.changes_values]

    def stored(self) -> dict[str, Any]:
        """Return what model files and pickles hold of each step, under its stored name."""
        return {step.stored_name: step.stored() for step in self}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Steps":
        """Make the steps from what `stored` returned. None and False stand for no step."""
        kinds = {kind.stored_name: kind for kind in step_kinds()}
        found = {key: part for key, part in stored.items() if not (part is None or part is False)}
        if unknown := sorted(found.keys() - kinds.keys()):
            raise InputError(
                f"The model has the step {unknown[0]!r}, which this streampca does not know. "
                "Upgrade streampca."
            )
        return cls(tuple(kinds[key].from_stored(found[key]) for key in kinds if key in found))

    def __getstate__(self) -> dict[str, Any]:
        return self.stored()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 pickled a step of several fields as an object, rather than as a dict.
        stored = {name: getattr(part, "__dict__", part) for name, part in state.items()}
        vars(self).update(vars(self.from_stored(stored)))

    def digest(self) -> str:
        """Digest all that decides the values of an input that lacks no column."""
        changing = Steps(tuple(step for step in self if step.changes_values))
        return values_digest(chain.from_iterable(changing._parts().items()))

    @property
    def nbytes(self) -> int:
        return sum(getattr(part, "nbytes", 0) for part in self._parts().values())

    def values_added(self, rows: int) -> int:
        """Return the most stored values that a sparse tile gains, where it stays sparse."""
        return sum(step.values_added(rows) for step in self.of_kind(ColumnStep))

    def working_bytes(self, read: int, made: int, dense_read: int | None = None) -> int:
        """Return what `apply` holds at once, for a tile that stores `read` values and then `made`.

        `dense_read` is given for a sparse tile, and is how many values it would have if dense.
        """
        by_rows, by_columns = self.of_kind(RowStep), self.of_kind(ColumnStep)
        if dense_read is None:
            picked = _COPY_BYTES if made != read else 0
            own = [max([0, *(s.dense_bytes for s in some)]) for some in (by_rows, by_columns)]
            return (_COPY_BYTES + own[0]) * read + (picked + _MASK_BYTES + own[1]) * made
        if not all(step.keeps_sparse for step in by_rows):
            return _SPARSE_READ_BYTES * read + self.working_bytes(dense_read, made)
        if not self:  # so only the rows that are not masked are copied
            return _SPARSE_READ_BYTES * read
        own_sparse = max([0, *(step.sparse_bytes for step in self)]) if self.keeps_sparse else 0
        return _SPARSE_READ_BYTES * read + (_SPARSE_MADE_BYTES + own_sparse) * made

    @np.errstate(all="ignore")  # whatever is not finite is refused where it is summed
    def apply(self, read: Block | RawBlock, first_row: int, scratch: Reusable) -> Tile:
        """Prepare a block as it was read. The tile's values may lie in `scratch`.

        Errors count rows from `first_row`.
        """
        raw = read if isinstance(read, RawBlock) else RawBlock(read)
        tile = raw.unmasked(first_row)
        if not self:
            take = raw.picking.take
            return tile if take is None else replace(tile, values=take_columns(tile.values, take))
        try:
            values, measures = self._apply_row_steps(tile.values, raw.picking, scratch)
            for step in self.of_kind(ColumnStep):
                values = _fit_for(step, values, scratch)
                values = step.apply(values, tile.row_info, raw.picking.absent)
        except BadValueError as error:
            raise tile.placed(error) from None
        return replace(tile, values=values, measures=measures)

    def undoable(self, labelled: Collection[str]) -> "Steps":
        """Return the steps that `undo` can take back, given the options whose labels are known."""
        steps: list[Step] = []
        for step in reversed(self.steps):
            lacks_labels = step.needs_labels and step.option not in labelled
            if step.undoing == Undoing.IMPOSSIBLE or lacks_labels:
                break
            if step.undoing == Undoing.EXACT:
                steps.insert(0, step)
        return Steps(tuple(steps))

    def rearranged(self, move: Callable[[Floats], Floats]) -> "Steps":
        """Return the steps for undoing other columns, as `ColumnStep.rearranged` does."""
        return Steps(tuple(s.rearranged(move) if isinstance(s, ColumnStep) else s for s in self))

    @np.errstate(all="ignore")
    def undo(self, values: Floats, row_info: Array | None) -> None:
        """Take the steps back in a dense tile, in place, from the last to the first."""
        for step in reversed(self.steps):
            step.undo(values, row_info)

    def _parts(self) -> dict[str, Any]:
        """Return every stored value under its path, such as `/centring/shifts`."""
        parts: dict[str, Any] = {}
        for name, stored in self.stored().items():
            nested = {f"/{k}": v for k, v in stored.items()} if isinstance(stored, dict) else None
            parts |= {f"/{name}{key}": part for key, part in (nested or {"": stored}).items()}
        return parts

    def _apply_row_steps(
        self, read: Block, picking: Picking, scratch: Reusable
    ) -> tuple[Block, Floats | None]:
        """Return a float64 copy of the job's columns, and the last measures taken of the rows.

        The columns are picked as soon as no step has to measure whole rows any more.
        """
        steps: list[RowStep] = self.of_kind(RowStep)
        last_to_measure = next((step for step in reversed(steps) if step.measures_rows()), None)
        values, take, measures = read, picking.take, None
        if not is_sparse(read):
            values = new_kernel().widen(read, scratch.array(read.shape, np.float64))
        try:
            for step in steps:
                values = _fit_for(step, values, scratch)
                measures = step.measure(values)
                if step is last_to_measure and take is not None:
                    values, take = take_columns(values, take), None
                values = _writable(values, read)
                step.apply(values, measures)
        except BadValueError as error:
            raise error if take is None else _among_picked(error, picking) from None
        return _writable(values, read) if take is None else take_columns(values, take), measures


NO_STEPS = Steps()


def _fit_for(step: Step, values: Block, scratch: Reusable) -> Block:
    """Return `values`, made dense in `scratch` if the step cannot keep them sparse."""
    if step.keeps_sparse or not is_sparse(values):
        return values
    return values.toarray(out=scratch.array(values.shape, np.float64))


def _writable(values: Block, read: Block) -> Block:
    """Copy a sparse block's values if they are still those that the source lent."""
    return with_values(values, values.data.copy()) if values is read else values


def _among_picked(error: BadValueError, picking: Picking) -> BadValueError:
    """Restate an error's column among all that were read as one among the job's."""
    assert picking.places is not None
    if (found := np.flatnonzero(picking.take == error.column)).size:
        return BadValueError(error.row, int(found[0]), error.cause)
    return BadValueError(error.row, 0, error.cause, label=str(picking.places[error.column]))


def own_passes(options: Options) -> list[tuple[type[RowStep], OwnPass]]:
    """Return each row step that learns in a pass of its own, with that pass."""
    kinds = wanted_kinds(options, RowStep)
    return [(kind, own) for kind in kinds if (own := kind.own_pass(options))]


def survey_reasons(options: Options) -> dict[str, str]:
    """Return the options that must learn from all the rows first, each with its spelling."""
    kinds = wanted_kinds(options, ColumnStep)[: -1 if deferred_kind(options) else None]
    choosing = {"top_variable": "--top-variable"} if options.top_variable else {}
    return choosing | {kind.option: kind.spelt() for kind in kinds}


def deferred_kind(options: Options) -> type[ColumnStep] | None:
    """Return the last step's class if the covariance route can learn it along with the moments."""
    last = wanted_kinds(options, ColumnStep)[-1:]
    return last[0] if last and last[0].can_defer(options) else None


def needs_survey(options: Options) -> bool:
    """Tell whether a fit needs any pass over all its rows before it can sum the moments."""
    has_census = not set(CENSUS_LABELS).isdisjoint(options.names_in("where"))
    learns = own_passes(options) or survey_reasons(options)
    return bool(has_census or learns or options.missing in FILLING)


def ranks_by_dispersion(options: Options) -> bool:
    """Tell whether `--top-variable` is given, and takes the values for counts."""
    kinds = wanted_kinds(options, RowStep)
    return bool(options.top_variable and kinds) and all(kind.for_counts for kind in kinds)


def degrees_of(weight: float, options: Options, rows_name: str) -> float:
    """Return the degrees of freedom, which sums of squares are divided by."""
    if weight < 2 * options.ddof:
        raise InputError(
            f"{rows_name}: the weights add up to {weight:.6g}. They count rows, and a variance "
            "needs at least 2. Scale them up, or give --ddof 0, for which their scale does not "
            "matter."
        )
    return weight - options.ddof


@np.errstate(divide="ignore")
def divisors_of(scale: Floats, weights: Floats | None) -> Floats:
    """Return what centred columns are divided by, which is infinite for a weight of zero."""
    return scale if weights is None else scale / np.nan_to_num(weights)


def are_constant(squares: Floats, weight: float, magnitudes: Floats) -> Array:
    """Tell which columns vary by no more than rounding, given the size of their values.

    scikit-learn's `StandardScaler` allows one rounding for each row. Past some number of rows, that
    would take in columns that merely lie far from zero.
    """
    allowed = min(max(weight, 4), _MOST_ROUNDINGS) * np.finfo(np.float64).eps
    return np.sqrt(squares / weight) <= allowed * np.abs(magnitudes)


@np.errstate(invalid="ignore")
def binomial_scale(means: Floats) -> Floats:
    """Return √(2p(1 − p)) for allele counts of the mean 2p, or 1 if there is only one allele."""
    scale = np.sqrt(means * (1 - means / 2))
    return np.where(scale > 0, scale, 1)


def scale_of(squares: Floats, degrees: float, constant: Array, options: Options) -> Floats:
    """Return each column's standard deviation, or 1 if it is constant or not standardised."""
    scale = np.ones(len(squares))
    if options.standardize:
        np.sqrt(squares / degrees, out=scale, where=(squares > 0) & ~constant)
    return scale
