"""The pipeline that takes stored rows to the values whose components are found.

In order: leave out masked rows, scale to a total, take logs, scale to length 1, choose the
columns, subtract each group's mean, clip, and fill absent columns. Centring, standardising and
column weights come after, and are the solve's.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats, carve, order_of, zeros
from streampca.core.blocks import (
    Block,
    Tile,
    is_sparse,
    take_columns,
    with_columns,
    with_values,
)
from streampca.core.prepare import row_steps
from streampca.core.row_info import Picking, RawBlock
from streampca.errors import BadValueError


@dataclass(frozen=True, eq=False)
class Centring:
    """Each group's column means, in two terms. NaN where a group had no value in a column."""

    groups: tuple[str, ...]
    shifts: Floats
    remainders: Floats
    calendar: str = ""  # of the times, where the groups depend on it


@dataclass(frozen=True, eq=False)
class Clipping:
    """Limits in the columns' own units, so that zeros between them can stay unstored."""

    low: Floats
    high: Floats
    scale: Floats  # the spread before clipping, which is what the columns are divided by

    @property
    def moved_zeros(self) -> Array:
        return np.flatnonzero((self.low > 0) | (self.high < 0))


@dataclass(frozen=True, eq=False)
class Steps:
    total: float | None = None
    log1p: bool = False
    unit_length: bool = False
    centring: Centring | None = None
    clipping: Clipping | None = None
    fill: Floats | None = None  # for columns that an input lacks, in place of stored zeros

    def __bool__(self) -> bool:
        return any(part is not None and part is not False for part in vars(self).values())

    @property
    def nbytes(self) -> int:
        return sum(getattr(part, "nbytes", 0) for part in self._parts().values())

    def flags(self) -> list[str]:
        """Of the options behind these steps, in their order."""
        steps = {
            "--normalize-total": self.total,
            "--log1p": self.log1p,
            "--normalize-l2": self.unit_length,
            "--center-by": self.centring,
            "--clip": self.clipping,
        }
        return [flag for flag, step in steps.items() if step]

    def digest(self) -> str:
        """Of all that decides the values of an input that lacks no column."""
        digest = hashlib.sha256()
        for name, part in replace(self, fill=None)._parts().items():
            is_array = isinstance(part, np.ndarray)
            digest.update(name.encode())
            digest.update(
                np.ascontiguousarray(part, "<f8").data if is_array else str(part).encode()
            )
        return digest.hexdigest()[:16]

    def values_added(self, rows: int) -> int:
        """The most that a sparse tile gains, where it stays sparse."""
        return rows * len(self.clipping.moved_zeros) if self.clipping else 0

    def working_bytes(self, values_read: int, values_made: int, sparse: bool) -> int:
        """What `apply` holds at once, for a tile that stores so many values before and after."""
        if not sparse:
            picked = 16 * (values_made != values_read)  # and the tile before, not yet let go
            made = picked + 8 * bool(self.centring) + 2
            return (16 + 9 * self._normalizes) * values_read + made * values_made
        rebuilds = not self.centring and (self.clipping or self.fill is not None)
        return 28 * values_read + (48 if rebuilds else 24) * values_made

    @np.errstate(all="ignore")  # whatever is not finite is refused where it is summed
    def apply(self, read: Block | RawBlock, first_row: int, scratch: "Reusable") -> Tile:
        """The tile's values may lie in `scratch`. Errors count rows from `first_row`."""
        raw = read if isinstance(read, RawBlock) else RawBlock(read)
        kept = weights = groups = None
        if raw.row_info is not None:
            if not (counts := raw.row_info["weight"] > 0).all():
                raw = raw[kept := np.flatnonzero(counts)]
            assert raw.row_info is not None
            weights, groups = raw.row_info["weight"].copy(), raw.row_info["group"].copy()
            weights = None if (weights == 1).all() else weights
        tile = Tile(raw.values, weights, groups, kept, first_row)
        if not self:
            return tile
        try:
            values, totals = self._row_wise(raw, scratch)
        except BadValueError as error:
            raise tile.placed(error) from None
        values = self._column_wise(values, groups, raw.picking, scratch)
        return replace(tile, values=values, totals=totals)

    def inverse(self, grouped: bool) -> "Steps":
        """Those that `undo` can take back. `grouped` is whether the rows' groups are known."""
        centring = self.centring if grouped else None
        reaches_logs = centring is self.centring and not self.unit_length
        return Steps(log1p=self.log1p and reaches_logs, centring=centring)

    @np.errstate(all="ignore")
    def undo(self, values: Floats, groups: Array | None) -> None:
        if self.centring:
            values += self.centring.remainders[groups]
            values += self.centring.shifts[groups]
        if self.log1p:
            np.expm1(values, out=values)

    @property
    def _normalizes(self) -> bool:
        return self.total is not None or self.unit_length

    def _parts(self) -> dict[str, Any]:
        return {
            name: part
            for name, part in _flattened(self).items()
            if part is not None and part is not False
        }

    def _row_wise(self, raw: RawBlock, scratch: "Reusable") -> tuple[Block, Floats | None]:
        """Returns a float64 copy of the job's columns. They are chosen as early as can be."""
        picking, totals = raw.picking, None
        values: Block = raw.values if is_sparse(raw.values) else scratch.copy_of(raw.values)

        def own_columns(values: Block) -> Block:
            if picking.take is not None:
                return take_columns(values, picking.take)
            is_read = values is raw.values
            return with_values(values, values.data.copy()) if is_read else values

        whole = True
        try:
            if self.total is not None:
                totals = row_steps.totals_of(values)
            if not self.unit_length:
                values, whole = own_columns(values), False
            elif is_sparse(values):
                values = with_values(values, values.data.copy())
            if self.total is not None and totals is not None:
                row_steps.divide_rows(values, totals / self.total)
            if self.log1p:
                row_steps.take_logs(values)
            if self.unit_length:
                row_steps.divide_rows(values, row_steps.lengths_of(values))
                values = own_columns(values)
        except BadValueError as error:
            raise _among_picked(error, picking) if whole else error from None
        return values, totals

    def _column_wise(
        self, values: Block, groups: Array | None, picking: Picking, scratch: "Reusable"
    ) -> Block:
        if self.centring:
            if is_sparse(values):
                values = values.toarray(out=scratch.array(values.shape))
            values -= self.centring.shifts[groups]
            values -= self.centring.remainders[groups]
        if self.clipping:
            values = _clipped(values, self.clipping)
        if self.fill is not None and picking.absent is not None:
            if is_sparse(values):
                return with_columns(values, picking.absent, self.fill[picking.absent])
            values[:, picking.absent] = self.fill[picking.absent]
        return values


NO_STEPS = Steps()


class Reusable:
    """One thread's float64 buffer, which grows to the largest tile that it meets."""

    def __init__(self) -> None:
        self._buffer = zeros((0,))

    def array(self, shape: tuple[int, int], like: Array | None = None) -> Floats:
        if self._buffer.size < shape[0] * shape[1]:
            del self._buffer
            self._buffer = zeros((shape[0] * shape[1],))
        return carve(self._buffer, shape, np.float64, "C" if like is None else order_of(like))

    def copy_of(self, values: Array) -> Floats:
        copy = self.array((values.shape[0], values.shape[1]), values)
        copy[...] = values
        return copy


def _flattened(value: Any, prefix: str = "") -> Mapping[str, Any]:
    if not is_dataclass(value):
        return {prefix: value}
    parts = (
        _flattened(getattr(value, each.name), f"{prefix}/{each.name}") for each in fields(value)
    )
    return {name: part for nested in parts for name, part in nested.items()}


def _among_picked(error: BadValueError, picking: Picking) -> BadValueError:
    if picking.take is None or picking.places is None:
        return error
    if (found := np.flatnonzero(picking.take == error.column)).size:
        return BadValueError(error.row, int(found[0]), error.cause)
    return BadValueError(error.row, 0, error.cause, label=str(picking.places[error.column]))


def _clipped(values: Block, limits: Clipping) -> Block:
    if not is_sparse(values):
        return np.clip(values, limits.low, limits.high, out=values, where=~np.isinf(values))
    data, columns = values.data, values.indices
    np.clip(data, limits.low[columns], limits.high[columns], out=data, where=~np.isinf(data))
    if not (moved := limits.moved_zeros).size:
        return values
    dense = values[:, moved].toarray()
    np.clip(dense, limits.low[moved], limits.high[moved], out=dense, where=dense == 0)
    return with_columns(values, moved, dense)
