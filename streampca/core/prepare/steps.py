"""`Steps` is the pipeline that takes stored rows to the values whose components are found.

Masked rows are left out first. Then come the row steps, the choice of columns and the column
steps. Centring, standardising and column weights come after, and are left to the solve.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from streampca.core.arrays import Array, Floats, Reusable
from streampca.core.blocks import Block, Tile, is_sparse, take_columns, with_values
from streampca.core.prepare import row_steps  # noqa: F401 (defining a step is what lists it)
from streampca.core.prepare.column_steps import Clip, FillAbsent, RegressOut
from streampca.core.prepare.step import ColumnStep, OwnPass, RowStep, Step, Undoing
from streampca.core.row_info import Picking, RawBlock
from streampca.errors import BadValueError, InputError
from streampca.options.table import FILLING, Options
from streampca.stored import values_digest

_Kind = TypeVar("_Kind", bound=Step)

# These are the bytes for each value of a tile, besides what the steps themselves allocate.
_COPY_BYTES = 16  # a float64 copy, and the one of the tile before, which is not yet let go
_MASK_BYTES = 2
_SPARSE_READ_BYTES = 28  # such copies with their indices, and a factor for each value
_SPARSE_MADE_BYTES = 24


def step_kinds(base: type[Any] = Step) -> list[Any]:
    """Return the classes of all the steps, or of those below `base`, in the order that they run."""
    kinds = [*RowStep.__subclasses__(), *ColumnStep.__subclasses__()]
    return [kind for kind in kinds if issubclass(kind, base)]


def wanted_kinds(options: Options, base: type[_Kind]) -> list[type[_Kind]]:
    """Return the classes of the row steps, or of the column steps, that `options` asks for."""
    return [kind for kind in step_kinds(base) if kind.is_wanted(options)]


@dataclass(frozen=True, eq=False)
class Steps:
    """These are the steps of a job or a model, in order. There is at most one of each class."""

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
        """Standardising divides the columns by this, where a step has already fixed it."""
        return clip.scale if (clip := self.get(Clip)) else None

    def taken_off(self, columns: int) -> Floats:
        """Return for each column the size of the most that the steps subtract."""
        return sum((step.taken_off for step in self.of_kind(ColumnStep)), np.zeros(columns))

    def flags(self) -> list[str]:
        """Return the flags of the steps that change values which are there."""
        return [step.spelt() for step in self.without(FillAbsent)]

    def stored(self) -> dict[str, Any]:
        """Return what model files and pickles hold of each step, under its stored name."""
        return {step.stored_name: step.stored() for step in self}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Steps":
        """Undo `stored`. None and False stand for a step that is not there."""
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
        return values_digest(chain.from_iterable(self.without(FillAbsent)._parts().items()))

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
            return tile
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
        values = read if is_sparse(read) else scratch.float64_copy(read)
        take, measures = picking.take, None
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
    kinds = wanted_kinds(options, ColumnStep)[: -1 if may_regress_jointly(options) else None]
    choosing = {"top_variable": "--top-variable"} if options.top_variable else {}
    return choosing | {kind.option: kind.spelt() for kind in kinds}


def may_regress_jointly(options: Options) -> bool:
    """Tell whether there is a regression, and nothing in the options needs its residuals first."""
    is_plain = options.solver == "exact" and options.precision == "float64" and not options.refine
    is_last = wanted_kinds(options, ColumnStep)[-1:] == [RegressOut]
    return is_last and is_plain and options.missing not in FILLING


def needs_survey(options: Options) -> bool:
    """Tell whether a fit needs any pass over all its rows before it can sum the moments."""
    return bool(own_passes(options) or survey_reasons(options) or options.missing in FILLING)


def ranks_by_dispersion(options: Options) -> bool:
    """Tell whether `--top-variable` is given, and takes the values for counts."""
    kinds = wanted_kinds(options, RowStep)
    return bool(options.top_variable and kinds) and all(kind.for_counts for kind in kinds)
