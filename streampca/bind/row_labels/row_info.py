"""Each row gets its weight, its groups and its covariates from the options that name row labels.

They are read and checked once, before any pass, and kept in a scratch file of 12 bytes a row, plus
8 for each covariate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.bind.describing import Inputs
from streampca.bind.row_labels.covariates import CovariateReader, design_of
from streampca.bind.row_labels.groups import NO_LABEL, Groups, LabelBlock
from streampca.bind.row_labels.labelling import labels_named
from streampca.core.arrays import Array
from streampca.core.design import Design
from streampca.core.labels.labels import (
    LABELS_AT_ONCE,
    TEXT,
    Labels,
    are_present,
    as_numbers,
    in_step,
)
from streampca.core.prepare.column_steps import CenterBy, RegressOut
from streampca.core.prepare.steps import Steps
from streampca.core.row_info import row_info_type
from streampca.errors import InputError, blaming
from streampca.io.readers.frames.pandas_frames import series_labels
from streampca.io.readers.libraries import is_instance
from streampca.io.readers.matrix import Matrix, Rows
from streampca.io.readers.objects import check_same_order
from streampca.io.sources.source import reading
from streampca.options.table import PER_ROW, Options
from streampca.storage.disk import Scratch

_GROUP_FIELDS = {"center_by": "group", "top_variable_by": "batch"}


@dataclass(frozen=True)
class RowInfoFile:
    """This scratch file holds a record for each row, whose numbers index `groups` and `batches`."""

    path: Path
    dtype: np.dtype[Any]
    options: tuple[str, ...]  # that gave any of it
    groups: tuple[str, ...]
    calendar: str
    batches: tuple[str, ...]
    design: Design | None
    notes: tuple[str, ...]


class _Asked(NamedTuple):
    """These are some labels of one input that an option goes by."""

    option: str
    labels: Labels
    part: str | None = None  # of a time, if the groups are still to take it
    position: int = 0  # among the option's labels


class RowInfoWriter:
    """This writes the records of a job's inputs, in their order."""

    def __init__(
        self,
        options: Options,
        fitted: Steps
        | None = None,  # of a model, whose groups and categories are then the only ones
        *,
        ignored: Sequence[str] = (),  # the per-row options that it does not go by
        are_scored: bool = False,  # whether even rows with no weight need their labels
        masks_unlabelled: bool = False,  # whether such rows are masked, rather than refused
    ) -> None:
        self._options, self._ignored = options, ignored
        self._are_scored, self._masks_unlabelled = are_scored, masks_unlabelled
        centring, regression = (fitted and fitted.get(kind) for kind in (CenterBy, RegressOut))
        self._groups = {option: Groups(option=option) for option in _GROUP_FIELDS}
        if isinstance(centring, CenterBy):
            self._groups["center_by"] = Groups(centring.groups, centring.calendar)
        self._known = regression.design.covariates if isinstance(regression, RegressOut) else ()

    def write(self, inputs: Inputs, opened: Sequence[Rows], scratch: Scratch) -> RowInfoFile | None:
        """Write the file, or return None if no option gives any input's rows a label."""
        matrices, options = [matrix for matrix, _ in inputs.matched], self._options_in_use(inputs)
        if not options:
            return None
        total = sum(rows.count + rows.left_out for rows in opened)
        given = [each for option in options for each in self._given(option, total)]
        self._covariates = self._readers() if "regress_out" in options else []
        dtype = row_info_type(len(self._covariates), "top_variable_by" in options)
        path, start = scratch.new_file(), 0
        with reading(matrices[0].name), path.open("wb") as file:
            for matrix, rows in zip(matrices, opened, strict=True):
                asked = [each._replace(labels=_share(each.labels, start, rows)) for each in given]
                asked += [each for option in options for each in self._named(option, matrix, rows)]
                asked.sort(key=lambda each: options.index(each.option))
                with blaming(matrix.address), reading(matrix.name):
                    for row_info in self._blocks(asked, rows, dtype, matrix.name):
                        file.write(row_info.tobytes())
                start += rows.count + rows.left_out
        groups, batches = self._groups.values()
        design = design_of(self._covariates) if self._covariates else None
        notes = [
            *groups.notes(),
            *batches.notes(),
            *(n for c in self._covariates for n in c.notes()),
        ]
        return RowInfoFile(
            path, dtype, options, groups.names, groups.calendar, batches.names, design, tuple(notes)
        )

    def _options_in_use(self, inputs: Inputs) -> tuple[str, ...]:
        wanted = (name for name in PER_ROW if name not in self._ignored)
        names = tuple(name for name in wanted if len(inputs.lacking(name)) < len(inputs.matched))
        for name, item in product(names, inputs.items):
            for values in self._columns_given(name).values():
                check_same_order(values, getattr(item, "array", None), name)
        return names

    def _columns_given(self, option: str) -> dict[str, Any]:
        """Return the values that an option was given from Python, by their names."""
        given = getattr(self._options, option)
        if given is None or self._options.names_in(option):
            return {}
        return given if option == "regress_out" else {option: given}

    def _readers(self) -> list[CovariateReader]:
        """Return a reader for each label of `--regress-out`, in the order that rows carry them."""
        names, decimal = self._covariate_names(), self._options.decimal
        if not self._known:
            return [CovariateReader(name, decimal) for name in names]
        if len(names) != len(self._known):
            raise InputError(
                f"The model regresses out {', '.join(each.name for each in self._known)}, and "
                f"--regress-out has {wording.count(len(names), 'label')}. Give one for each."
            )
        return [CovariateReader(each.name, decimal, each) for each in self._known]

    def _covariate_names(self) -> list[str]:
        return list(self._options.names_in("regress_out") or self._columns_given("regress_out"))

    def _position(self, option: str, name: str) -> int:
        """Return a covariate's place: by name if the model has the same ones, or else as given."""
        if option != "regress_out":
            return 0
        names, known = self._covariate_names(), [each.name for each in self._known]
        return (known if set(known) == set(names) else names).index(name)

    def _given(self, option: str, rows: int) -> Iterator[_Asked]:
        for name, values in self._columns_given(option).items():
            yield _Asked(option, _as_labels(values, name, rows), None, self._position(option, name))

    def _named(self, option: str, matrix: Matrix, rows: Rows) -> Iterator[_Asked]:
        for named in matrix.per_row.get(option, ()):
            if option == "regress_out":
                labels = labels_named(named, option, matrix, rows, self._options)
                yield _Asked(option, labels, None, self._position(option, named.name))
            else:
                labels = next(each for each in rows.labels if each.name == named.label)
                yield _Asked(option, labels, named.part)

    def _blocks(
        self, asked: Sequence[_Asked], rows: Rows, dtype: np.dtype[Any], owner: str
    ) -> Iterator[Array]:
        """Yield one input's records, a block at a time. A masked row weighs NaN."""
        numbers = rows.kept or Labels.of_range("row", range(rows.count))
        for counted, *blocks in in_step([numbers, *(a.labels for a in asked)], LABELS_AT_ONCE):
            row_info = np.zeros(len(counted), dtype)
            row_info["weight"] = 1
            for each, values in zip(asked, blocks, strict=True):
                self._fill(
                    row_info, LabelBlock(values, each.labels, each.option, owner, counted), each
                )
            yield row_info

    def _fill(self, row_info: Array, block: LabelBlock, asked: _Asked) -> None:
        """Put one block of labels into the records. The mask and the weights must come first."""
        weights, option = row_info["weight"], asked.option
        if option == "row_mask":
            mask = as_numbers(block.values, self._options.decimal)
            block.refuse_any((mask != 0) & (mask != 1), "true or false, or 1 or 0")
            weights[mask == 0] = np.nan
        elif option == "weights":
            own = as_numbers(block.values, self._options.decimal)
            wrong = ~np.isnan(weights) & ~(np.isfinite(own) & (own >= 0))
            block.refuse_any(wrong, "a finite number, 0 or more")
            weights *= own
        elif option == "regress_out":
            if self._masks_unlabelled:
                weights[~are_present(block.values)] = np.nan
            carried = self._covariates[asked.position].carried(
                block, self._wanted(weights), weights > 0
            )
            row_info["covariates"][:, asked.position] = carried
        else:
            row_info[_GROUP_FIELDS[option]] = self._group_numbers(weights, block, asked.part)

    def _wanted(self, weights: Array) -> Array:
        return weights >= 0 if self._are_scored else weights > 0

    def _group_numbers(self, weights: Array, block: LabelBlock, part: str | None) -> Array:
        """Return each row's group, and count the rows of each."""
        groups = self._groups[block.option]
        wanted = self._wanted(weights) if block.option == "center_by" else weights > 0
        numbers = np.zeros(len(weights), np.int32)
        numbers[wanted] = groups.numbers(block.values[wanted], block.labels, part, block.owner)
        if self._masks_unlabelled:
            weights[numbers < 0], numbers[numbers < 0] = np.nan, 0
        block.refuse_any(numbers == NO_LABEL, "a label, or leave it out with --row-mask")
        groups.refuse_unknown(numbers, block, part)
        groups.count(numbers[weights > 0])
        return numbers


def _share(labels: Labels, start: int, rows: Rows) -> Labels:
    """Return those of all the inputs' labels that belong to one's kept rows."""
    own = labels.between(start, start + rows.count + rows.left_out)
    return own if rows.kept is None else own.at(rows.kept)


def _as_labels(given: Any, name: str, rows: int) -> Labels:
    """Return values from Python as labels, and refuse them unless there is one for each row."""
    details = None
    if is_instance(given, "pandas", "Series") or is_instance(given, "pandas", "Index"):
        details = series_labels(given, name)
        given = details.values()
    try:
        values: Array = np.asanyarray(given)
    except ValueError:
        raise InputError(f"{name} is ragged. Give one value for each row.") from None
    if values.shape != (rows,):
        raise InputError(
            f"{name} has the shape {wording.shape(values.shape)}, and the input has "
            f"{wording.count(rows, 'row')}. Give one value for each."
        )
    if values.dtype == TEXT:  # where None and NaN stand for no value
        absent = [each is None or each != each for each in np.ma.getdata(values)]
        values = np.ma.array(values, mask=np.ma.getmaskarray(values) | absent)
    return replace(Labels.of(name, values), are_categories=bool(details and details.are_categories))
