"""Iterables of blocks, whose rows are not counted and can be read only once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray, with_markers
from streampca.bind.columns import choose_columns, id_notes, match
from streampca.bind.notes import units_notes
from streampca.bind.row_table import RowTable, is_supplied, references_in
from streampca.bind.spec import Spec, Wanted
from streampca.core.arrays import Array, as_matrix, is_sparse
from streampca.errors import InputError
from streampca.findings import Finding, Grade, finding
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import Deferred, LabelledArray
from streampca.io.objects import column_names, is_arrow_frame
from streampca.io.sources.source import Source, split_rows
from streampca.io.sources.stack import SEGMENT_VALUES, BlockStream
from streampca.options.parsing import flag
from streampca.options.table import PER_ROW, Options
from streampca.storage.disk import Scratch

BindBlock = Callable[[Any, str, Spec], BoundArray]


class Stream:
    """An input of blocks of any kind, each of which is matched with the first."""

    name = "The stream of blocks"

    def __init__(self, blocks: Iterable[Any], bind_block: BindBlock) -> None:
        """Take the first block. `bind_block` binds one as it would any other input."""
        blocks = iter(blocks)
        try:
            first = next(blocks)
        except StopIteration:
            raise InputError(
                f"{self.name} is empty. Give one that has not been read yet."
            ) from None
        self._bind_block, self._notes = bind_block, dict[str, Finding]()
        self._spec = Spec()  # of each block, which knows how its gap markers were packed
        bound = self._described(first, 0)
        places, notes = choose_columns(bound, Options())
        columns = bound.columns.only(places)
        self._wanted = Wanted(replace(columns, total=len(places), index=None), "the first block")
        self._keep(each for each in notes if each.grade == Grade.FACT)  # options settle the rest
        self._is_table = bound.is_table
        self.columns = len(places)
        self._item_bytes = getattr(getattr(first, "dtype", None), "itemsize", 8)
        self._blocks = chain(iter([first]), blocks)

    def bound(self, spec: Spec) -> BoundArray:
        """Describe the stream. To be read more than once, it is copied to scratch space."""
        given = [each for each in spec.options.given_names if each not in spec.inherited]
        for option in (each for each in (*PER_ROW, "column_weights") if each in given):
            if not all(map(is_supplied, spec.options.names_in(option))):
                raise InputError(f"{self.name} has no arrays to name. Give {option} the values.")
        if spec.options.variables and "variables" not in spec.inherited:
            raise InputError(f"{self.name} holds just one thing to read. Drop --variables.")
        if spec.options.skip_footer:
            raise InputError(f"{self.name} is no table. Drop --skip-footer.")
        self._spec = Spec(latest=spec.revision).with_options(na_values=spec.options.na_values)
        idle = [flag(each) for each in ("id_column", "column_mask", "sample_axes") if each in given]
        notes = [finding("idle-options.stream", flag=each) for each in idle]
        if self._is_table and not (spec.wanted or spec.options.columns):
            excluded, names = spec.options.exclude or (), self._wanted.columns.names or ()
            notes += id_notes(self.name, (each for each in names if each not in excluded))

        def copy(scratch: Scratch) -> list[Source]:
            sources = copy_to_scratch(self._checked_blocks(), self.columns, scratch, self.name)
            return [replace(source, notes=tuple(self._notes.values())) for source in sources]

        def once(places: Array) -> BlockStream | None:
            if not np.array_equal(places, range(self.columns)):
                return None
            blocks = self._checked_blocks()
            return BlockStream(
                self.name, self.columns, self._item_bytes, blocks, self._notes.values
            )

        values = Deferred.converting(copy)._replace(once=once)
        references = references_in(spec, lambda *_: None, (), f"{self.name} has no label", tuple)
        bound = BoundArray(
            array=LabelledArray(name=self.name, shape=(None, self.columns), open=lambda _: values),
            name=self.name,
            values=values,
            row_table=RowTable(owner=self.name, count=None, references=references),
            columns=self._wanted.columns,
            rows_text="the blocks' rows",
            columns_text="their columns",
            notes=tuple(notes),
        )
        return with_markers(bound, spec)

    def _checked_blocks(self) -> Iterator[Array]:
        """Yield the values of the first block's columns in each block, decoded."""
        for index, given in enumerate(self._blocks):
            if type(given) is np.ndarray and given.shape[1:] == (self.columns,):
                yield as_matrix(given, f"Block {index} of the stream")  # which says nothing more
                continue
            bound = self._described(given, index)
            for source in bound.values.read(self._places_in(bound), (), Scratch.none()).sources:
                self._keep([*bound.notes, *source.notes])
                band = source.band_rows(max(SEGMENT_VALUES // self.columns, 1))
                for rows in split_rows(0, source.shape[0], band):
                    yield source.read_once(rows.start, rows.stop)

    def _keep(self, notes: Iterable[Finding]) -> None:
        """Keep the first finding of each kind, since every block may give it again."""
        for each in notes:
            self._notes.setdefault(f"{each.key} {each.details.get('holds')} {each.grade}", each)

    def _described(self, block: Any, index: int) -> BoundArray:
        name = f"Block {index} of the stream"
        is_named = isinstance(block, list) and any(hasattr(row, "_fields") for row in block[:1])
        if is_named or is_arrow_frame(block) or (hasattr(block, "attrs") and not is_sparse(block)):
            return self._bind_block(block, name, self._spec)
        bound = self._bind_block(as_matrix(block, name), name, Spec())
        return replace(bound, columns=replace(bound.columns, names=column_names(block)))

    def _places_in(self, block: BoundArray) -> Array:
        """Find the first block's columns in another, and refuse one that has more or fewer."""
        if (width := block.columns.total - len(block.others)) != self.columns:
            raise InputError(
                f"{block.name} has {wording.count(width, 'column')}, but the first has "
                f"{self.columns:,}. Give blocks of one width."
            )
        units = {self._wanted.columns.units: "the first", block.columns.units: "a later one"}
        self._keep(units_notes(units, "blocks"))
        found = match(self._wanted, block, "zero")
        if found.absent:
            raise InputError(
                f"{block.name} has other columns than the first: it lacks "
                f"{wording.some(found.absent)}. Make them alike."
            )
        if found.mismatch:
            (theirs, ours), owner = found.mismatch, self._wanted.owner
            note = finding("coordinates", inputs=block.name, theirs=theirs, ours=ours, owner=owner)
            self._keep([note])
        return found.take
