"""Scores are read back a tile at a time, with their labels, so that any number can be plotted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from streampca.bind.opening import find_inputs
from streampca.bind.prepared import PreparedRows
from streampca.bind.stored_scores import have_unit_length
from streampca.core.arrays import Array, Floats
from streampca.core.kernels.kernel import passing_tile_rows
from streampca.core.labels.labels import Labels, Taker
from streampca.core.model.affine import MEASURES
from streampca.core.model.data import Model, score_names
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import tiles_here
from streampca.io.formats import list_arrays
from streampca.io.objects import column_names, is_instance
from streampca.storage.places import Place
from streampca.verbs.reading import opened_scores

_MOST_LABELS = 4


class ScoreBlock(NamedTuple):
    """The rows of one tile that have finite scores, with any numbers that label them."""

    rows: Array
    values: Floats
    beside: Floats


class Scores:
    """A model's scores, open for reading, with their row labels and their grid."""

    def __init__(self, model: Model, rows: PreparedRows) -> None:
        self.model, self.stack, self.grid = model, rows.stack, rows.grid
        self.labels = {each.name: each for each in rows.labels()}
        self.numbers_as_text = rows.opened[0].row_table.numbers_as_text  # as in CSV
        self.tiles = rows.stack.tiles(passing_tile_rows(rows.stack.columns))
        self.have_unit_length = have_unit_length(rows, model)

    @classmethod
    @contextmanager
    def open(
        cls, model: Model, scores: Any, observer: Observer | None = None
    ) -> Iterator["Scores"]:
        """Open anything that `inverse` takes, with the labels and measures stored beside it."""
        first = find_inputs(scores)[0] if not isinstance(scores, Iterator) else None
        tables = list_arrays(first) if isinstance(first, Place) else []
        beside = [column.name for table in tables for column in table.columns]
        beside += column_names(scores) or () if is_instance(scores, "pandas", "DataFrame") else ()
        own = {*score_names(model.n_components), "scores"}
        has_own = isinstance(first, Place) or not own.isdisjoint(beside)
        carried = [
            name
            for name in dict.fromkeys([*(beside if has_own else ()), *MEASURES])
            if name not in own
        ]
        with opened_scores(model, scores, carried, observer, unfold=True) as rows:
            yield cls(model, rows)

    @property
    def row_labels(self) -> list[Labels]:
        """The labels that came from the input, as opposed to the measures."""
        return [each for name, each in self.labels.items() if name not in MEASURES]

    def blocks(
        self, components: Sequence[int] | slice, beside: Labels | None = None
    ) -> Iterator[ScoreBlock]:
        """Yield some components of each tile's scores. `beside` holds a float for each row."""
        taker = Taker(beside) if beside else None
        for count, tile in tiles_here(self.stack, self.tiles):
            values = tile.values[:, components].astype(np.float64)
            known = np.flatnonzero(np.isfinite(values).all(axis=1))
            own = taker.take(count)[known] if taker else np.empty(0)
            yield ScoreBlock(
                tile.first_row + known, values if len(known) == count else values[known], own
            )

    def labels_of(self, rows: Array) -> dict[str, list[str]]:
        """Return some labels of these rows as text, and their files if there are several."""
        texts = {each.name: texts_at(each, rows) for each in self.row_labels[:_MOST_LABELS]}
        if len({source.name for source in self.stack.sources}) > 1:
            pieces = [self.stack.between(row, row + 1).pieces[0] for row in rows]
            texts["File"] = [PurePath(piece.source.address or "").name for piece in pieces]
            texts["Row there"] = [str(piece.source.row_offset + piece.start) for piece in pieces]
        return texts


def texts_at(labels: Labels, rows: Array) -> list[str]:
    """Return the labels of these rows as text."""
    texts, start = np.full(len(rows), "", object), 0
    for block in labels.blocks():
        if (here := (start <= rows) & (rows < start + len(block))).any():
            texts[here] = np.ma.filled(labels.as_text(block[rows[here] - start]), "")
        start += len(block)
    return list(texts)
