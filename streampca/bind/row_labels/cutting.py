"""This module opens an input's rows as if those that fail `--where` had been cut beforehand."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from streampca.bind.partitions import Partition
from streampca.bind.row_labels.labelling import (
    Measuring,
    input_labels,
    labels_named,
)
from streampca.core.arrays import Array
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels, in_step
from streampca.errors import blaming
from streampca.io.readers.matrix import COMPUTED, Matrix, Named, Rows
from streampca.io.sources.row_views import RowRecords, SomeRows
from streampca.io.sources.source import reading
from streampca.io.sources.views import selected
from streampca.options.table import Options
from streampca.storage.disk import Scratch

_NUMBER = np.dtype(np.int64)


def compared_rows(matrix: Matrix) -> dict[str, Named]:
    """Return the row labels that conditions go by, but for those that have chosen whole inputs."""
    return {
        each.name: each
        for each in matrix.per_row.get("where", ())
        if each.name not in matrix.column_labels
        and (not each.is_supplied or COMPUTED.fullmatch(each.label))
    }


class Cutter:
    """A cutter opens a job's inputs in turn, and afterwards tells how the conditions fared."""

    def __init__(self, options: Options, scratch: Scratch) -> None:
        self._options, self._scratch = options, scratch
        self._sieves = {each: Sieve(each) for each in options.conditions}
        self._used: dict[Sieve, None] = {}

    def opened(
        self,
        matrix: Matrix,
        places: Array,
        measuring: Measuring | None,
        file: str,
        partition: Partition,
    ) -> Rows:
        """Open the columns at `places`, with all the row labels that the options name."""
        rows = matrix.read(measuring.places if measuring else places, self._scratch)
        rows = replace(rows, labels=[*rows.labels, *input_labels(matrix, rows, file, partition)])
        if measuring:  # of just those rows that can still be wanted
            some = self._cut(rows, matrix, unknown=measuring.shares)
            with blaming(matrix.address):
                computed = measuring.labels(some.sources, some.kept, rows.count, self._scratch)
            take = measuring.places.searchsorted(places)
            rows = Rows([selected(each, take) for each in rows.sources], [*rows.labels, *computed])
        return self._cut(rows, matrix)

    def verdict(self, opened: Sequence[Rows], name: str) -> list[str]:
        """Refuse conditions that have left no row, and return any warnings about them."""
        if not any(each.count for each in opened) and any(each.left_out for each in opened):
            raise nothing_selected(list(self._used), f"the rows of {name}")
        return [note for sieve in self._used for note in sieve.notes("row")]

    def _cut(self, rows: Rows, matrix: Matrix, unknown: Collection[str] = ()) -> Rows:
        """Keep the rows that meet all the conditions, but for those on `unknown` labels."""
        named = compared_rows(matrix)
        tests = [
            (sieve, labels_named(named[each.name], "where", matrix, rows, self._options))
            for each, sieve in self._sieves.items()
            if each.name in named and named[each.name].label not in unknown
        ]
        if not tests:
            return rows
        self._used |= dict.fromkeys(sieve for sieve, _ in tests)
        ends = np.cumsum([source.shape[0] for source in rows.sources])
        with blaming(matrix.address), reading(matrix.name):
            numbers, counts = self._passing(tests, ends, matrix.name)
        if counts.sum() == rows.count:
            return rows
        sources = [
            SomeRows.of(source, replace(numbers, offset=done - count), count, end - source.shape[0])
            for source, end, count, done in zip(
                rows.sources, ends.tolist(), counts.tolist(), counts.cumsum().tolist(), strict=True
            )
        ]
        kept = numbers.as_labels("row", int(counts.sum()))
        return Rows(
            sources=[each for each in sources if each.shape[0]] or sources[:1],
            labels=[each.at(kept) for each in rows.labels],
            kept=kept,
            left_out=rows.count - kept.shape[0],
        )

    def _passing(
        self, tests: Sequence[tuple[Sieve, Labels]], ends: Array, owner: str
    ) -> tuple[RowRecords, Array]:
        """Write the numbers of the rows that pass, and count those before each of `ends`."""
        path, counts, first = self._scratch.new_file(), np.zeros(len(ends), int), 0
        with path.open("wb") as file:
            for blocks in in_step([labels for _, labels in tests], LABELS_AT_ONCE):
                passes = [
                    sieve.passes(block, labels, owner)
                    for (sieve, labels), block in zip(tests, blocks, strict=True)
                ]
                numbers = first + np.flatnonzero(np.all(passes, axis=0))
                file.write(numbers.astype(_NUMBER).data)
                counts += np.bincount(ends.searchsorted(numbers, "right"), minlength=len(ends))
                first += len(blocks[0])
        return RowRecords(path, _NUMBER), counts
