"""The rows that `--where` keeps, and the labels such as `row_total` that are computed for it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray
from streampca.bind.row_table import COMPUTED, RowTable, spilled
from streampca.bind.tables import checked_rows
from streampca.core.arrays import Array, Block, Floats, is_sparse, with_values, zeros
from streampca.core.labels.conditions import Sieve, matching, nothing_selected
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels, Taker, in_step
from streampca.errors import InputError
from streampca.findings import Finding
from streampca.io.sources.row_views import SomeRows
from streampca.io.sources.source import Source, reading, split_rows
from streampca.options.readers import unquoted
from streampca.options.table import Options
from streampca.storage.disk import Scratch
from streampca.storage.fetching import MOST_IN_FLIGHT, overlapped

_VALUES_AT_ONCE = 1 << 20
_READS_A_TASK = 8
_BYTES_A_VALUE = 24  # for a mask, a copy without gaps, and the matching columns
_POSITION = np.dtype(np.int64)


class RowFilter:
    """A job's conditions on rows, which remember over all its inputs what they have met."""

    def __init__(self, options: Options, scratch: Scratch) -> None:
        self._options, self._scratch = options, scratch
        self._sieves = {each: Sieve(each) for each in options.conditions}
        self._used: dict[Sieve, None] = {}

    def applied(
        self, sources: Sequence[Source], table: RowTable, unknown: Collection[str] = ()
    ) -> tuple[Sequence[Source], RowTable]:
        """Keep the rows that meet all the conditions, but for those on `unknown` labels."""
        filters = table.filters
        tests = [
            (sieve, table.resolve(filters[each.name], self._options))
            for each, sieve in self._sieves.items()
            if each.name in filters and filters[each.name].label not in unknown
        ]
        if not tests:
            return checked_rows(sources, table)
        self._used |= dict.fromkeys(sieve for sieve, _ in tests)
        ends, counts = (
            np.cumsum([source.shape[0] for source in sources]),
            np.zeros(len(sources), int),
        )

        def passing() -> Iterator[Array]:
            first = 0
            for blocks in in_step([labels for _, labels in tests], LABELS_AT_ONCE):
                passes = [
                    sieve.passes(block, labels, table.owner)
                    for (sieve, labels), block in zip(tests, blocks, strict=True)
                ]
                positions = first + np.flatnonzero(np.all(passes, axis=0))
                counts[:] += np.bincount(ends.searchsorted(positions, "right"), minlength=len(ends))
                yield positions.astype(_POSITION)
                first += len(blocks[0])

        with reading(table.owner):
            kept = spilled(passing(), _POSITION, self._scratch)
        if counts.sum() == table.count:
            return checked_rows(sources, table)
        views = [
            SomeRows.of(source, replace(kept, offset=done - count), count, end - source.shape[0])
            for source, end, count, done in zip(
                sources, ends.tolist(), counts.tolist(), counts.cumsum().tolist(), strict=True
            )
        ]
        with_rows = [each for each in views if each.shape[0]] or views[:1]
        return checked_rows(with_rows, table.only(kept.as_labels("row", int(counts.sum()))))

    def verdict(self, tables: Sequence[RowTable], name: str) -> list[Finding]:
        """Refuse conditions that have left no row, and return any warnings about them."""
        if not any(each.count for each in tables) and any(each.left_out for each in tables):
            raise nothing_selected(list(self._used), f"the rows of {name}")
        return [note for sieve in self._used for note in sieve.notes("row")]


@dataclass(frozen=True, eq=False)
class ComputedLabels:
    """How to compute labels such as `row_total` from all of an input's numbers."""

    total: int  # columns
    others: tuple[int, ...]  # the positions of those that hold no numbers
    shares: Mapping[str, Array | None]  # for each label, the positions that its share is of

    @classmethod
    def of(cls, bound: BoundArray) -> "ComputedLabels | None":
        """Return None if no option names a computed label. Refuse a pattern that matches none."""
        own = cls(bound.columns.total, tuple(bound.others), {})
        shares: dict[str, Array | None] = {}
        for found in filter(None, map(COMPUTED.fullmatch, bound.row_table.supplied)):
            pattern = found[1] and unquoted(found[1])
            shares[found[0]] = own._matching(pattern, bound) if pattern else None
        return replace(own, shares=shares) if shares else None

    @property
    def places(self) -> Array:
        return np.setdiff1d(np.arange(self.total), self.others)

    def labels(self, sources: Sequence[Source], table: RowTable, scratch: Scratch) -> list[Labels]:
        """Read the rows of `table`, and return the labels. Rows that it has left out get zeros."""
        count, width = (table.count or 0) + table.left_out, len(self.shares)
        needs = (_task_bytes(each, width) for each in sources)
        threads = scratch.reserve(sources[0].name, max(needs), MOST_IN_FLIGHT)
        tasks = ((each, rows) for each in sources for rows in _task_rows(each))

        def blank(start: int, stop: int) -> Iterator[Floats]:
            parts = split_rows(start, stop, LABELS_AT_ONCE)
            return (np.zeros((each.stop - each.start, width)) for each in parts)

        def blocks() -> Iterator[Floats]:
            positions, done = Taker(table.kept or Labels.of_range("row", range(count))), 0
            for measures in overlapped(lambda task: self._measured(*task), tasks, threads):
                rows = positions.take(len(measures))
                edges = np.flatnonzero(np.diff(rows // LABELS_AT_ONCE)) + 1
                for own, part in zip(np.split(rows, edges), np.split(measures, edges), strict=True):
                    yield from blank(done, int(own[0]))
                    spread, done = np.zeros((own[-1] + 1 - own[0], width)), int(own[-1]) + 1
                    spread[own - own[0]] = part
                    yield spread
            yield from blank(done, count)

        records = spilled(blocks(), np.dtype((np.float64, (width,))), scratch)
        return [
            records.as_labels(name, count).converted(
                partial(np.take, indices=at, axis=1), np.float64
            )
            for at, name in enumerate(self.shares)
        ]

    def _matching(self, pattern: str, bound: BoundArray) -> Array:
        names = [(bound.columns.names or ())[at] for at in self.places if bound.columns.names]
        found = np.any([matching(each.strip(), names) for each in pattern.split(",")], axis=0)
        if not found.any():
            alike = list(compress(names, matching(pattern.lower(), map(str.lower, names))))
            raise InputError(
                f"No column of {bound.name} matches row_share({pattern}). Its columns have "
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
