"""This module makes the row labels that an input does not hold as they are asked for.

Those are its file, its rows' totals, the parts of its times, and numbers that it has as text.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from streampca import wording
from streampca.bind.row_labels.groups import Groups
from streampca.core.arrays import Array, Floats, zeros
from streampca.core.blocks import Block, is_sparse, with_values
from streampca.core.labels.conditions import matching
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, Taker, as_numbers
from streampca.errors import InputError
from streampca.io.readers.matrix import COMPUTED, FILE, Matrix, Named, Reading, Rows
from streampca.io.sources.row_views import RowRecords
from streampca.io.sources.source import Source, split_rows
from streampca.options.conditions import unquoted
from streampca.options.table import Options
from streampca.storage.disk import Scratch
from streampca.storage.places import MOST_IN_FLIGHT, overlapped

_VALUES_AT_ONCE = 1 << 20
_READS_A_TASK = 8
_BYTES_A_VALUE = 24  # for a mask, a copy without gaps, and the matching columns


def supplied_names(matrix: Matrix) -> list[str]:
    """Return the labels that options name, and that the input does not have itself."""
    asked = (named for each in matrix.per_row.values() for named in each if named.is_supplied)
    return list(
        dict.fromkeys(each.label for each in asked if each.name not in matrix.column_labels)
    )


def input_labels(
    matrix: Matrix, rows: Rows, file: str, partition: Mapping[str, Labels]
) -> list[Labels]:
    """Return the labels that hold for a whole input, as far as it wants and lacks them."""
    wanted = {*supplied_names(matrix), *(key for key in partition if key in matrix.own_labels)}
    wanted -= {each.name for each in rows.labels}
    known = {FILE: Labels.of(FILE, np.array([file], TEXT), are_categories=True), **partition}
    return [
        each.repeated(rows.count, 1) if rows.count else each.between(0, 0)
        for name, each in known.items()
        if name in wanted
    ]


def labels_named(named: Named, option: str, matrix: Matrix, rows: Rows, options: Options) -> Labels:
    """Return the row labels that an option names, as numbers where they are, or as their part."""
    labels = next(each for each in rows.labels if each.name == named.label)
    if named.part:
        return part_of(labels, named.part, matrix.name, option)
    if not (matrix.is_text and labels.name in matrix.number_labels):
        return labels
    gaps = Reading(options).gap_numbers

    def numbers(block: Array) -> Array:
        values = as_numbers(block, options.decimal) if block.dtype == TEXT else block
        return np.ma.masked_where(np.isin(values, gaps), values)

    return labels.converted(numbers, np.float64 if labels.dtype == TEXT else labels.dtype)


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


@dataclass(frozen=True, eq=False)
class Measuring:
    """This says how to compute labels such as `row_total` from all of an input's numbers."""

    total: int  # columns
    others: tuple[int, ...]  # the places of those that hold no numbers
    shares: Mapping[str, Array | None]  # for each label, the positions that its share is of

    @classmethod
    def of(cls, matrix: Matrix) -> "Measuring | None":
        """Return None if no option names a computed label. Refuse a pattern that matches none."""
        own = cls(matrix.columns.total, tuple(matrix.others), {})
        shares: dict[str, Array | None] = {}
        for found in filter(None, map(COMPUTED.fullmatch, supplied_names(matrix))):
            pattern = found[1] and unquoted(found[1])
            shares[found[0]] = own._matching(pattern, matrix) if pattern else None
        return replace(own, shares=shares) if shares else None

    @property
    def places(self) -> Array:
        return np.setdiff1d(np.arange(self.total), self.others)

    def labels(
        self, sources: Sequence[Source], kept: Labels | None, count: int, scratch: Scratch
    ) -> list[Labels]:
        """Read `sources`, and return the labels of all `count` rows of their input.

        If they hold only the rows `kept`, the others get zeros.
        """
        needs = (_task_bytes(each, len(self.shares)) for each in sources)
        threads = scratch.reserve(sources[0].name, max(needs), MOST_IN_FLIGHT)
        tasks = ((each, rows) for each in sources for rows in _task_rows(each))
        paths = [scratch.new_file() for _ in self.shares]
        numbers = Taker(kept or Labels.of_range("row", range(count)))
        with ExitStack() as exits:
            files = [exits.enter_context(path.open("wb")) for path in paths]
            for measures in overlapped(lambda task: self._measured(*task), tasks, threads):
                rows = numbers.take(len(measures))
                edges = np.flatnonzero(np.diff(rows // LABELS_AT_ONCE)) + 1
                for own, part in zip(np.split(rows, edges), np.split(measures, edges), strict=True):
                    spread = np.zeros((len(files), own[-1] + 1 - own[0]))
                    spread[:, own - own[0]] = part.T
                    for file, values in zip(files, spread, strict=True):
                        file.seek(8 * int(own[0]))
                        file.write(values.data)
            for file in files:
                file.truncate(8 * count)
        records = (RowRecords(path, np.dtype(np.float64)) for path in paths)
        return [
            each.as_labels(name, count) for name, each in zip(self.shares, records, strict=True)
        ]

    def _matching(self, pattern: str, matrix: Matrix) -> Array:
        names = [(matrix.columns.names or ())[at] for at in self.places if matrix.columns.names]
        found = np.any([matching(each.strip(), names) for each in pattern.split(",")], axis=0)
        if not found.any():
            alike = list(compress(names, matching(pattern.lower(), map(str.lower, names))))
            raise InputError(
                f"No column of {matrix.name} matches row_share({pattern}). Its columns have "
                f"{f'names such as {wording.some(alike or names, 5)}' if names else 'no names'}. "
                "Change the pattern."
            )
        return np.flatnonzero(found)

    def _measured(self, source: Source, rows: slice) -> Floats:
        reads = [
            (each, source.all_columns) for each in split_rows(rows.start, rows.stop, _step(source))
        ]
        buffer = zeros((source.buffer_bytes(min(_step(source), source.shape[0])),), np.uint8)
        with source.open(reads) as read:
            return np.concatenate([self._measures(read(*each, buffer)) for each in reads])

    @np.errstate(all="ignore")
    def _measures(self, block: Block) -> Floats:
        """Return a column for each label. A gap counts as a zero."""
        values = block.data if is_sparse(block) else block
        values = np.where(np.isnan(values), 0, values) if np.isnan(values).any() else values
        wrapped = partial(with_values, block) if is_sparse(block) else np.asarray
        totals = wrapped(values).sum(axis=1, dtype=np.float64)

        def measure(name: str, among: Array | None) -> Floats:
            if among is not None:
                return wrapped(values)[:, among].sum(axis=1, dtype=np.float64) / totals  # type: ignore[no-any-return]
            return totals if name == "row_total" else wrapped(values != 0).sum(axis=1)  # type: ignore[no-any-return]

        return np.column_stack([measure(*each) for each in self.shares.items()]).astype(np.float64)


def _step(source: Source) -> int:
    row_values = max(source.most_values(source.shape[0]) // max(source.shape[0], 1), 1)
    return source.read_rows(min(max(_VALUES_AT_ONCE // row_values, 1), LABELS_AT_ONCE))


def _task_rows(source: Source) -> Iterator[slice]:
    return split_rows(0, source.shape[0], source.band_rows(_READS_A_TASK * _step(source)))


def _task_bytes(source: Source, labels: int) -> int:
    step = min(_step(source), source.shape[0])
    reading = source.buffer_bytes(step) + source.library_bytes(step)
    rows = max((each.stop - each.start for each in _task_rows(source)), default=0)
    return reading + _BYTES_A_VALUE * source.most_values(step) + 32 * (labels + 1) * rows
