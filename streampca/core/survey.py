"""Each column's mean and spread, around its gaps: what some fits must learn before they start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats, carve, order_of, zeros
from streampca.core.blocks import Block, Split, Tiles, is_sparse
from streampca.core.gaps import Gaps, Tally, gap_bytes, pool_tallies, tally_of
from streampca.core.gram import PanelMap
from streampca.core.pooling import FAINT, UNDERFLOW_MARK, two_sum
from streampca.core.summation import Summation
from streampca.errors import BadValueError
from streampca.options import Missing


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Survey(Tally):
    """Of the values that are there, in the rows that are kept. Zeros where there are none."""

    present: Floats
    shift: Floats
    remainder: Floats
    squares: Floats  # about the mean


@dataclass(frozen=True, eq=False)
class Surveying(Summation[Survey]):
    missing: Missing

    result_type = Survey

    def summer(self, panel_map: PanelMap) -> Callable[[Iterable[Block]], Survey]:
        scratch = zeros((self.tiles.dense_values(),))

        def survey(tiles: Iterable[Block]) -> Survey:
            total = None
            for tile in tiles:
                own = survey_tile(tile, self.missing, scratch)[0]
                try:
                    total = own if total is None else self.merge(total, own)
                except BadValueError as error:
                    raise error.moved(-total.seen if total else 0) from None
            assert total is not None
            return total

        return survey

    @staticmethod
    @np.errstate(all="ignore")  # the solve refuses sums that overflowed
    def merge(first: Survey, second: Survey) -> Survey:
        """The rule of `core.pooling`, with each column's own weights."""
        tally, first_counts, second_counts = pool_tallies(first, second)
        one, other = first.present * first_counts, second.present * second_counts
        share = other / np.maximum(one + other, 1)
        anchor = np.where(one >= other, first.shift, second.shift)
        offset = np.where(one > 0, (first.shift - anchor) + first.remainder, 0)
        step = np.where(other > 0, (second.shift - anchor) + second.remainder, 0) - offset
        shift, remainder = two_sum(anchor, offset + step * share)
        between = step**2 * one * share
        between[(between < FAINT) & (step * one * other != 0)] += UNDERFLOW_MARK
        return Survey(
            **vars(tally),
            present=one + other,
            shift=shift,
            remainder=remainder,
            squares=first.squares * first_counts + second.squares * second_counts + between,
        )

    @property
    def result_bytes(self) -> int:
        return 40 * self.tiles.columns

    @property
    def working_bytes(self) -> int:
        return survey_tile_bytes(self.tiles) + 4 * self.result_bytes


def survey_tile_bytes(tiles: Tiles) -> int:
    return 10 * tiles.dense_values() + gap_bytes(tiles) + tiles.split_bytes + 96 * tiles.columns


@np.errstate(all="ignore")  # the results are checked instead
def survey_tile(block: Block, missing: Missing, scratch: Floats) -> tuple[Survey, Floats]:
    """Also returns, for a dense block, its kept rows less their mean, with zeros for gaps."""
    gaps = Gaps(block)
    tally, kept = tally_of(block, gaps, missing)
    rows = block if kept is None else block[kept]
    present = (tally.count - (gaps if kept is None else Gaps(rows)).counts).astype(np.float64)
    shift, remainder, squares = np.zeros((3, block.shape[1]))
    dense_columns: Array | slice = slice(None)
    if is_sparse(rows):
        split = Split.of(rows, scratch)
        dense, dense_columns = split.dense, split.dense_columns
        shift, squares = _raw_sums(Gaps(split.sparse).filled(), present)
    else:
        dense = carve(scratch, rows.shape, np.float64, order_of(rows))
        dense[...] = rows
    if dense.size:
        shift[dense_columns], remainder[dense_columns], squares[dense_columns] = _centre(
            dense, present[dense_columns]
        )
    if not np.isfinite(squares).all():
        error = bad_values.worst_value(Gaps(rows).filled())
        raise error if kept is None else error.moved(int(kept[error.row]) - error.row)
    sums = {"present": present, "shift": shift, "remainder": remainder, "squares": squares}
    return Survey(**vars(tally), **sums), dense


def _centre(tile: Floats, present: Floats) -> tuple[Floats, Floats, Floats]:
    """Centre each column twice, in place. Returns the mean in two terms, and the squares."""
    gaps = np.isnan(tile) if (present < len(tile)).any() else None
    ones, divisor = np.ones(len(tile)), np.maximum(present, 1)

    def subtract(row: Floats) -> Floats:
        """Returns the mean that is left."""
        np.subtract(tile, row, out=tile)
        if gaps is not None:
            np.copyto(tile, 0, where=gaps)
        left: Floats = ones @ tile / divisor
        return left

    # Going by way of one of its values gives a constant column a variance of exactly zero.
    pivot = tile[0].copy() if gaps is None else np.where(present > 0, np.fmax.reduce(tile), 0)
    rough = subtract(pivot)
    rest = subtract(rough)
    subtract(rest)
    shift, remainder = two_sum(pivot, rough)
    squares = np.einsum("ij,ij->j", tile, tile)
    faint = np.flatnonzero((squares < FAINT) & (present > 0))
    squares[faint[tile[:, faint].any(axis=0)]] += UNDERFLOW_MARK
    return shift, remainder + rest, squares


def _raw_sums(block: Block, present: Floats) -> tuple[Floats, Floats]:
    """The mean and the squares about it, of columns that are mostly zeros."""

    def by_column(values: Floats) -> Floats:
        return np.bincount(block.indices, values, block.shape[1]).astype(np.float64, copy=False)

    mean = by_column(block.data) / np.maximum(present, 1)
    squares = by_column(block.data**2) - present * mean**2
    squares[(squares < FAINT) & (by_column(np.abs(block.data)) > 0)] = UNDERFLOW_MARK
    return mean, squares
