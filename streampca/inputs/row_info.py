"""Each row gets its weight and group from `--row-mask`, `--weights` and `--center-by`.

They are read and checked once, before any pass, and kept in a scratch file of 12 bytes a row.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step
from streampca.core.row_info import ROW_INFO
from streampca.errors import InputError, blaming
from streampca.formats.matrix import Matrix, Rows
from streampca.formats.objects import check_same_order, is_instance, series_labels
from streampca.inputs.describing import Inputs
from streampca.inputs.groups import NO_LABEL, UNKNOWN, Groups
from streampca.options.parsing import flag
from streampca.options.table import PER_ROW, Options
from streampca.sources.source import reading
from streampca.storage.scratch import Scratch

_TRUTHS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class RowInfoFile:
    """This scratch file holds a `ROW_INFO` record for each row, whose group indexes `groups`."""

    path: Path
    groups: tuple[str, ...]
    calendar: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _LabelBlock:
    """This is one block of the labels that an option names, with its place for messages."""

    values: Array
    labels: Labels
    option: str
    owner: str
    first_row: int

    def refuse_any(self, wrong: Array, wanted: str) -> None:
        """Refuse the first row that is `wrong`, and say that each should have what is `wanted`."""
        if not wrong.any():
            return
        row = int(wrong.argmax())
        value = self.values[row]
        is_absent = value is np.ma.masked or value != value or str(value) == ""
        spelt = "missing" if is_absent else repr(value[:40]) if isinstance(value, str) else value
        raise InputError(
            f"{self.owner}: in row {self.first_row + row} (counting from 0), {self.labels.name} is "
            f"{spelt}. For {flag(self.option)}, give each row {wanted}."
        )


@dataclass
class RowInfoWriter:
    """This writes the row weights and groups of a job's inputs, in their order."""

    options: Options
    groups: Groups
    ignored: Sequence[str] = ()  # the per-row options that it does not go by
    needs_every_group: bool = False  # even that of a row with no weight, because it is scored
    masks_ungrouped: bool = False  # whether rows in no group are masked, rather than refused
    _rows_in_group: Array = field(default_factory=lambda: np.zeros(0, int))

    def write(self, inputs: Inputs, opened: Sequence[Rows], scratch: Scratch) -> RowInfoFile | None:
        """Write the file, or return None if no option gives any input's rows a weight or group."""
        matrices, names = [matrix for matrix, _ in inputs.matched], self._options_in_use(inputs)
        if not names:
            return None
        lengths = [sum(source.shape[0] for source in rows.sources) for rows in opened]
        given = {option: self._given(option, sum(lengths)) for option in names}
        scratch.root.mkdir(exist_ok=True)
        path, start = scratch.root / "row_info", 0
        with reading(matrices[0].name), path.open("wb") as file:
            for matrix, rows, length in zip(matrices, opened, lengths, strict=True):
                by_name, labels = {each.name: each for each in rows.labels}, {}
                for option, values in given.items():
                    if values is not None:
                        labels[option] = Labels.of(option, values[start : start + length])
                    elif named := matrix.per_row.get(option):
                        labels[option] = by_name[named.label]
                with blaming(matrix.address), reading(matrix.name):
                    for row_info in self._blocks(labels, length, matrix):
                        file.write(row_info.tobytes())
                start += length
        return RowInfoFile(path, self.groups.names, self.groups.calendar, self._group_notes())

    def _options_in_use(self, inputs: Inputs) -> list[str]:
        wanted = (name for name in PER_ROW if name not in self.ignored)
        names = [name for name in wanted if len(inputs.lacking(name)) < len(inputs.matched)]
        for name, item in product(names, inputs.items):
            check_same_order(getattr(self.options, name), getattr(item, "array", None), name)
        return names

    def _given(self, option: str, rows: int) -> Array | None:
        """Return the values that an option was given from Python, or None if it has none."""
        given: Any = getattr(self.options, option)
        if given is None or isinstance(given, str):
            return None
        if is_instance(given, "pandas", "Series") or is_instance(given, "pandas", "Index"):
            given = series_labels(given, option).values()
        try:
            values: Array = np.asanyarray(given)
        except ValueError:
            raise InputError(f"{option} is ragged. Give one value for each row.") from None
        if values.shape != (rows,):
            raise InputError(
                f"{option} has the shape {wording.shape(values.shape)}, and the input has "
                f"{wording.count(rows, 'row')}. Give one value for each."
            )
        if values.dtype == TEXT:  # where None and NaN stand for no value
            absent = [each is None or each != each for each in np.ma.getdata(values)]
            values = np.ma.array(values, mask=np.ma.getmaskarray(values) | absent)
        return values

    def _blocks(self, labels: Mapping[str, Labels], rows: int, matrix: Matrix) -> Iterator[Array]:
        """Yield one input's `ROW_INFO` records, a block at a time. A masked row weighs NaN."""
        first, numbers = 0, Labels.of_range("row", range(rows))  # in case there are no others
        for counted, *blocks in in_step([numbers, *labels.values()], LABELS_AT_ONCE):
            row_info = np.zeros(len(counted), ROW_INFO)
            weights = row_info["weight"]
            weights[...] = 1
            for (option, each), values in zip(labels.items(), blocks, strict=True):
                block = _LabelBlock(values, each, option, matrix.name, first)
                if option == "row_mask":
                    mask = self._numbers(block.values)
                    block.refuse_any((mask != 0) & (mask != 1), "true or false, or 1 or 0")
                    weights[mask == 0] = np.nan
                elif option == "weights":
                    own, wanted = self._numbers(block.values), ~np.isnan(weights)
                    wrong = wanted & ~(np.isfinite(own) & (own >= 0))
                    block.refuse_any(wrong, "a finite number, 0 or more")
                    weights *= own
                else:
                    named = matrix.per_row.get(option)
                    self._put_in_groups(row_info, block, named.part if named else None)
            yield row_info
            first += len(row_info)

    def _numbers(self, block: Array) -> Floats:
        """Return labels as float64, with NaN for any that is not a number."""
        if block.dtype.kind in "biuf":
            return np.ma.filled(block.astype(np.float64), np.nan)
        if block.dtype != TEXT:
            return np.full(len(block), np.nan)
        texts, places = np.unique(np.ma.filled(block, ""), return_inverse=True)
        return np.array([self._number(text) for text in texts])[places]

    def _number(self, text: str) -> float:
        if self.options.decimal == ",":  # a point may then part thousands, so it must fail
            text = text.replace(".", "?").replace(",", ".")
        try:
            return float(_TRUTHS.get(text.lower(), text))
        except ValueError:
            return np.nan

    def _put_in_groups(self, row_info: Array, block: _LabelBlock, part: str | None) -> None:
        """Fill in the groups of `row_info`, whose weights must be set, and count their rows."""
        weights, about = row_info["weight"], (block.labels, part, block.owner)
        wanted = weights >= 0 if self.needs_every_group else weights > 0
        numbers = np.zeros(len(row_info), np.int32)
        numbers[wanted] = self.groups.numbers(block.values[wanted], *about)
        if self.masks_ungrouped:
            weights[numbers < 0], numbers[numbers < 0] = np.nan, 0
        block.refuse_any(numbers == NO_LABEL, "a label, or leave it out with --row-mask")
        for row in np.flatnonzero(numbers == UNKNOWN)[:1]:
            name = self.groups.names_in(block.values[row : row + 1], *about)[0][0]
            raise InputError(
                f"{block.owner}: row {block.first_row + int(row)} (counting from 0) is in the "
                f"group {name!r}, and the model has means only for "
                f"{wording.some(self.groups.names, 12)}. Fit it on rows of every group, or leave "
                "the row out with --row-mask."
            )
        row_info["group"] = numbers
        counts = np.bincount(numbers[weights > 0], minlength=len(self.groups.names))
        counts[: len(self._rows_in_group)] += self._rows_in_group
        self._rows_in_group = counts

    def _group_notes(self) -> tuple[str, ...]:
        """Refuse new groups that have no weight, and warn of those that look like mistakes."""
        if self.groups.is_closed:
            return ()
        names = np.array(self.groups.names, TEXT)
        if weightless := names[self._rows_in_group == 0].tolist():
            raise InputError(
                f"--center-by has groups whose rows all have the weight 0, so they have no mean: "
                f"{wording.some(weightless)}. Leave them out with --row-mask."
            )
        notes = []
        if alone := names[self._rows_in_group == 1].tolist():
            notes.append(
                f"--center-by has {wording.count(len(alone), 'group')} of just one row, which is "
                f"then all zeros: {wording.some(alone)}."
            )
        if lookalikes := _lookalikes(self.groups.names):
            notes.append(
                "--center-by keeps apart groups that differ only in case or spacing: "
                f"{wording.some(lookalikes, 3)}. If they are one group, spell them alike."
            )
        return tuple(notes)


def _lookalikes(names: Sequence[str]) -> list[str]:
    """List the sets of names that differ only in case, spacing or Unicode form."""
    alike = defaultdict(list)
    for name in names:
        alike["".join(unicodedata.normalize("NFKC", name).casefold().split())].append(repr(name))
    return [" and ".join(each) for each in alike.values() if each[1:]]
