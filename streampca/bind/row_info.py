"""Each row's weight, groups and covariates, from the options that name row labels.

They are read and checked once, before any pass, and kept in a scratch file of 12 bytes a row, plus
8 for each covariate, or 16 if any has more digits than a float64.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, product
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.bind.groups import NO_LABEL, CovariateReader, Groups, LabelBlock, design_of
from streampca.bind.inputs import Inputs
from streampca.bind.row_table import Reference, RowTable, spilled
from streampca.core.arrays import BASELINE, Array, row_info_type
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import (
    LABELS_AT_ONCE,
    TEXT,
    Labels,
    are_present,
    as_numbers,
    in_step,
)
from streampca.core.model.data import Model, predates_doubts
from streampca.core.prepare.column_steps import CenterBy, RegressOut
from streampca.core.reductions.regression import FINE, Design
from streampca.errors import InputError, StreamPCAError, blaming
from streampca.findings import Finding
from streampca.io.adapters.pandas import series_labels
from streampca.io.objects import is_instance
from streampca.io.sources.row_views import RowRecords
from streampca.io.sources.source import reading
from streampca.options.readers import Condition
from streampca.options.table import PER_ROW, ROWS, Options, Role, with_role
from streampca.storage.disk import Scratch

_GROUP_FIELDS = {Role.GROUP: "group", Role.BATCH: "batch"}


@dataclass(frozen=True)
class RowInfoFile:
    """A scratch file of a record for each row, whose numbers index `groups` and `batches`."""

    records: RowRecords
    options: tuple[str, ...]  # that gave any of it
    groups: tuple[str, ...]
    calendar: str
    batches: tuple[str, ...]
    design: Design | None
    notes: tuple[Finding, ...]


class _Asked(NamedTuple):
    """Labels of one input that an option goes by."""

    option: str
    labels: Labels
    part: str | None = None  # of a time, if the groups are still to take it
    position: int = 0  # among the option's labels
    name: str = ""  # as the option has it

    @property
    def role(self) -> Role | None:
        return ROWS[self.option].role


class _TooFine(StreamPCAError):
    """Signal that a covariate has more digits than the records have room for."""


class RowInfoWriter:
    """The writer of the records of a job's inputs.

    Parameters
    ----------
    model
        One whose groups and categories are then the only ones.
    ignored
        The per-row options that it does not go by.
    are_scored
        Whether even rows with no weight need their labels.
    masks_unlabelled
        Whether rows that lack them are masked, rather than refused.
    """

    def __init__(
        self,
        options: Options,
        model: Model | None = None,
        *,
        ignored: Sequence[str] = (),
        are_scored: bool = False,
        masks_unlabelled: bool = False,
    ) -> None:
        self._options, self._ignored = options, ignored
        self._are_scored, self._masks_unlabelled = are_scored, masks_unlabelled
        self._centring = model.steps.get(CenterBy) if model else None
        regression = model.steps.get(RegressOut) if model else None
        self._known = regression.design.covariates if regression else ()
        self._rounds = bool(model and predates_doubts(model))  # its covariates, as it always did

    def write(self, inputs: Inputs, scratch: Scratch) -> RowInfoFile | None:
        """Write the records of opened inputs, or return None if no option gives them any."""
        if not (options := self._options_in_use(inputs)):
            return None
        with suppress(_TooFine):
            return self._written(inputs, options, scratch, is_fine=False)
        return self._written(inputs, options, scratch, is_fine=True)

    def _written(
        self, inputs: Inputs, options: tuple[str, ...], scratch: Scratch, *, is_fine: bool
    ) -> RowInfoFile:
        self._groups = {role: Groups(option=with_role(role)[0]) for role in _GROUP_FIELDS}
        if self._centring:
            self._groups[Role.GROUP] = Groups(self._centring.groups, self._centring.calendar)
        roles, tables = {ROWS[each].role for each in options}, [e.row_table for e in inputs.bound]
        starts = list(accumulate(((t.count or 0) + t.left_out for t in tables), initial=0))
        given = [each for option in options for each in self._given(option, starts[-1])]
        self._covariates = self._readers() if Role.COVARIATE in roles else []
        baseline = self._options.baseline if Role.BASELINE in roles else None
        self._sieves = [Sieve(Condition.parsed(each)) for each in baseline or ()]
        self._baseline_rows = 0
        dtype = row_info_type(len(self._covariates), Role.BATCH in roles, bool(baseline))
        if is_fine:
            dtype = np.dtype([*dtype.descr, (FINE, "<f8", (len(self._covariates),))])

        def records() -> Iterator[Array]:
            for each, table, start in zip(inputs.bound, tables, starts, strict=False):
                asked = [own._replace(labels=_share(own.labels, start, table)) for own in given]
                asked += [self._named(r, table) for r in table.references if r.option in options]
                asked.sort(key=lambda own: options.index(own.option))
                with blaming(each.address), reading(each.name):
                    yield from self._blocks(asked, table, dtype)

        with reading(inputs.bound[0].name):
            stored = spilled(records(), dtype, scratch)
        if baseline and not self._baseline_rows:
            error = nothing_selected(self._sieves, f"the rows of {inputs.name}", "--baseline")
            whole = f"{self._sieves[0].condition.name}=*"
            also = (
                f" The model's holds unless you give another, such as '{whole}' for all the rows."
            )
            raise InputError(f"{error}{also}") if self._options.recenter else error
        groups, batches = self._groups.values()
        design = design_of(self._covariates) if self._covariates else None
        notes = *groups.notes(bool(baseline)), *batches.notes()
        notes += tuple(note for each in self._covariates for note in each.notes())
        notes += tuple(note for each in self._sieves for note in each.notes("row"))
        return RowInfoFile(
            stored, options, groups.names, groups.calendar, batches.names, design, notes
        )

    def _options_in_use(self, inputs: Inputs) -> tuple[str, ...]:
        wanted = (name for name in PER_ROW if name not in self._ignored)
        names = tuple(name for name in wanted if len(inputs.lacking(name)) < len(inputs.bound))
        for name, item in product(names, inputs.items):
            for values in self._columns_given(name).values():
                _check_same_order(values, getattr(item, "array", None), name)
        return names

    def _columns_given(self, option: str) -> dict[str, Any]:
        """Return the values that an option was given from Python, by their names."""
        given = getattr(self._options, option)
        if given is None or self._options.names_in(option):
            return {}
        return given if isinstance(given, dict) else {option: given}

    def _readers(self) -> list[CovariateReader]:
        """Return a reader for each label of `--regress-out`, in the order that rows carry them."""
        names, decimal = self._covariate_names(), self._options.decimal
        if not self._known:
            terms = self._options.regress_out if self._options.names_in("regress_out") else names
            return [
                CovariateReader(each, decimal, None, bool(self._options.baseline)) for each in terms
            ]
        if len(names) != len(self._known):
            raise InputError(
                f"The model regresses out {', '.join(each.name for each in self._known)}, and "
                f"--regress-out has {wording.count(len(names), 'label')}. Give one for each."
            )
        return [CovariateReader(each.name, decimal, each) for each in self._known]

    def _covariate_names(self) -> list[str]:
        names = (
            self._options.names_in(o) or self._columns_given(o) for o in with_role(Role.COVARIATE)
        )
        return list(chain.from_iterable(names))

    def _position(self, option: str, name: str) -> int:
        """Return a covariate's position: by name if the model has the same, or else as given."""
        if ROWS[option].role != Role.COVARIATE:
            return 0
        names, known = self._covariate_names(), [each.name for each in self._known]
        return (known if set(known) == set(names) else names).index(name)

    def _given(self, option: str, rows: int) -> Iterator[_Asked]:
        for name, values in self._columns_given(option).items():
            yield _Asked(option, _as_labels(values, name, rows), None, self._position(option, name))

    def _named(self, reference: Reference, table: RowTable) -> _Asked:
        option = reference.option
        if reference.role not in (Role.COVARIATE, Role.BASELINE):
            return _Asked(option, table.stored(reference), reference.part)
        labels = table.resolve(reference, self._options)
        return _Asked(option, labels, None, self._position(option, reference.name), reference.name)

    def _blocks(
        self, asked: Sequence[_Asked], table: RowTable, dtype: np.dtype[Any]
    ) -> Iterator[Array]:
        """Yield one input's records, a block at a time. A masked row weighs NaN."""
        numbers = table.kept or Labels.of_range("row", range(table.count or 0))
        for counted, *blocks in in_step([numbers, *(a.labels for a in asked)], LABELS_AT_ONCE):
            row_info = np.zeros(len(counted), dtype)
            row_info["weight"] = 1
            if self._sieves:
                row_info[BASELINE] = True
            given = (
                (
                    each,
                    LabelBlock(values, each.labels, each.option, table.owner, counted, each.part),
                )
                for each, values in zip(asked, blocks, strict=True)
            )
            for role, alike in groupby(given, lambda pair: pair[0].role):
                if role in _GROUP_FIELDS:
                    self._fill_groups(row_info, [block for _, block in alike], role)
                else:
                    for each, block in alike:
                        self._fill(row_info, block, each)
            self._baseline_rows += int(_learnt_from(row_info).sum())
            yield row_info

    def _fill(self, row_info: Array, block: LabelBlock, asked: _Asked) -> None:
        """Put one block of labels into the records. They come in the order of their roles."""
        weights = row_info["weight"]
        match asked.role:
            case Role.MASK:
                mask = as_numbers(block.values, self._options.decimal)
                block.refuse_any((mask != 0) & (mask != 1), "true or false, or 1 or 0")
                weights[mask == 0] = np.nan
            case Role.WEIGHT:
                own = as_numbers(block.values, self._options.decimal)
                wrong = ~np.isnan(weights) & ~(np.isfinite(own) & (own >= 0))
                block.refuse_any(wrong, "a finite number, 0 or more")
                weights *= own
            case Role.BASELINE:
                for sieve in (each for each in self._sieves if each.condition.name == asked.name):
                    row_info[BASELINE] &= sieve.passes(block.values, block.labels, block.owner)
            case Role.COVARIATE:
                if self._masks_unlabelled:
                    weights[~are_present(block.values)] = np.nan
                reader = self._covariates[asked.position]
                carried, fine = reader.carried(block, self._wanted(weights), _learnt_from(row_info))
                row_info["covariates"][:, asked.position] = carried
                if FINE in (row_info.dtype.names or ()):
                    row_info[FINE][:, asked.position] = fine
                elif fine.any() and not self._rounds:
                    raise _TooFine

    def _wanted(self, weights: Array) -> Array:
        return weights >= 0 if self._are_scored else weights > 0

    def _fill_groups(self, row_info: Array, blocks: Sequence[LabelBlock], role: Role) -> None:
        """Put each row's group into the records, and count the rows of each."""
        groups, weights = self._groups[role], row_info["weight"]
        wanted = self._wanted(weights) if role == Role.GROUP else weights > 0
        numbers = row_info[_GROUP_FIELDS[role]]
        numbers[wanted] = groups.numbers(blocks, wanted)
        if self._masks_unlabelled:
            weights[numbers < 0], numbers[numbers < 0] = np.nan, 0
        for block in blocks:
            unlabelled = (numbers == NO_LABEL) & ~are_present(block.values)
            block.refuse_any(unlabelled, "a label, or leave it out with --row-mask")
        groups.refuse_unknown(numbers, blocks)
        groups.count(numbers[_learnt_from(row_info) if role == Role.GROUP else weights > 0])


def _learnt_from(row_info: Array) -> Array:
    """Tell which rows count towards the groups' means and the regression."""
    counts: Array = row_info["weight"] > 0
    return counts & row_info[BASELINE] if BASELINE in (row_info.dtype.names or ()) else counts


def _share(labels: Labels, start: int, table: RowTable) -> Labels:
    """Return those of all the inputs' labels that belong to one's kept rows."""
    own = labels.between(start, start + (table.count or 0) + table.left_out)
    return own if table.kept is None else own.at(table.kept)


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


def _check_same_order(given: Any, data: Any, option: str) -> None:
    """Refuse a series whose index has the input's row labels in another order.

    Values from Python are matched to the rows by position, so they would be misaligned in silence.
    """
    if is_instance(given, "xarray", "DataArray") and given.ndim == 1:
        index, own = (getattr(each, "indexes", {}).get(given.dims[0]) for each in (given, data))
    elif is_instance(given, "pandas", "Series"):
        index, own = given.index, getattr(getattr(data, "obs", data), "index", None)
    else:
        return
    if index is None or own is None or not is_instance(own, "pandas", "Index") or index.equals(own):
        return
    if len(index) == len(own) and index.isin(own).all():
        raise InputError(
            f"{option} has the labels of the input's rows in another order. Reorder it like them."
        )
