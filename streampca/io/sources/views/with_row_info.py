"""This view attaches each row's weight and group to a block, for the steps in `core.prepare`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import ROW_INFO, Array, Picking, RawBlock
from streampca.io.sources.row_records import RowRecords
from streampca.io.sources.source import Read, Rectangle, Source, View


@dataclass(frozen=True, eq=False)
class RowInfo(RowRecords):
    """This holds the weight, the group and any covariates of each of a source's rows."""

    weighs: bool = True  # or every row that is not masked has the weight 1

    def read(self, start: int, stop: int) -> Array:
        row_info = super().read(start, stop)
        if not self.weighs:
            row_info["weight"][~np.isnan(row_info["weight"])] = 1
        return row_info


@dataclass(frozen=True, kw_only=True, eq=False)
class WithRowInfo(View):
    """This view reads `RawBlock`s, which hold all that the steps need to prepare the rows.

    Its shape is that of the job's columns, but its blocks may hold more, which `picking` chooses
    from.
    """

    picking: Picking
    row_info: RowInfo | None

    @classmethod
    def of(cls, source: Source, picking: Picking, row_info: RowInfo | None) -> "WithRowInfo":
        columns = source.shape[1] if picking.take is None else len(picking.take)
        common = source.common_fields(shape=(source.shape[0], columns))
        return cls(**common, stored=source, picking=picking, row_info=row_info)

    def most_values(self, rows: int) -> int:
        filled = 0 if self.picking.absent is None else rows * len(self.picking.absent)
        return min(self.stored.most_values(rows) + filled, rows * self.shape[1])

    def values_read(self, rows: int) -> int:
        return self.stored.most_values(rows)

    def library_bytes(self, rows: int) -> int:
        """Allow also for four copies of the rows' weights and groups."""
        return self.stored.library_bytes(rows) + 4 * rows * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return (self.row_info.dtype if self.row_info else ROW_INFO).itemsize

    def portable(self, start: int, stop: int) -> Source:
        row_info = self.row_info and self.row_info.portable(start, stop)
        return replace(self, stored=self.stored.portable(start, stop), row_info=row_info)

    def portable_bytes(self, rows: int) -> int:
        own = rows * self._row_bytes if self.row_info else 0
        return self.stored.portable_bytes(rows) + own

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole = self.stored.all_columns

        def read(rows: slice, columns: slice, buffer: Array) -> RawBlock:
            row_info = self.row_info.read(rows.start, rows.stop) if self.row_info else None
            return RawBlock(read_stored(rows, whole, buffer), self.picking, row_info)

        with self.stored.open(upcoming and [(rows, whole) for rows, _ in upcoming]) as read_stored:
            yield read
