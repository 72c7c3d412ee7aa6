"""The verb `relate`, which ties other variables of the same rows to their scores, in one pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.groups import Groups, LabelBlock
from streampca.bind.inputs import Inputs, bind
from streampca.bind.opening import Input, bind_input, chosen_inputs, find_inputs
from streampca.bind.pairing import (
    UNPAIRED,
    Pairing,
    Partner,
    bound_scores,
    first_texts,
    paired,
    seem_distinct,
)
from streampca.bind.prepared import PreparedRows, check_has_rows, rows_as_stored, rows_to_fit
from streampca.bind.repeats import by_middles
from streampca.bind.row_info import RowInfoFile
from streampca.bind.row_table import spilled
from streampca.bind.spec import Spec
from streampca.bind.stream import Stream
from streampca.core.arrays import ROW_INFO, Array, Floats, as_dense
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import passing_tile_rows
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step, safe_name, stacked
from streampca.core.model.affine import MEASURES
from streampca.core.needs import check_needs, parts_of
from streampca.core.prepare.steps import ColumnStep, are_constant, wanted_kinds
from streampca.core.reductions.relation import SCORES, Relation, RelationReduction
from streampca.engine import machine
from streampca.engine.passes.summing import SumPass
from streampca.engine.passes.tiling import tiles_here
from streampca.engine.plan import Memory, Stage
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.fitting.learning import Learner, learnt_bytes
from streampca.fitting.routes import passing_tiles
from streampca.io.labelled import NUMBERS, VECTORS
from streampca.io.sources.row_views import RowRecords
from streampca.io.writers.loadings_file import LoadingTable, loadings_bytes, write_loadings
from streampca.options.readers import PathLike
from streampca.options.table import Options, Role
from streampca.storage.disk import Scratch, writing
from streampca.storage.targets import target_named
from streampca.verbs.job import Caller, Outputs, Workspace, job_identity
from streampca.verbs.summaries import Record, aligned

_MOST_CATEGORIES = 1000  # of a label that is taken for categories unasked
_VALUES_AT_ONCE = 1 << 19


@dataclass(frozen=True, eq=False, repr=False)
class Relations:
    """How n other columns, and any categories, go with k scores. `streampca.relate` returns it.

    Attributes
    ----------
    correlation, covariance : ndarray of shape (n, k)
        Each column's correlation with each score, and its change for one standard deviation of it.
    column_names : tuple of n str, or None
    column_index : ndarray of shape (n,)
        The columns' positions in the input. Those that have no value are left out.
    groups : dict of str to ndarray of shape (k,)
        The mean scores of each category, under a name such as "site=north".
    rows : int
        How many rows were paired with scores.
    """

    correlation: Floats
    covariance: Floats
    column_names: tuple[str, ...] | None
    column_index: Array
    groups: Mapping[str, Floats]
    rows: int

    def __repr__(self) -> str:
        columns, groups = len(self.correlation), len(self.groups)
        return f"<Relations of {wording.count(columns, 'column')} and {_categories_text(groups)}>"


def relate(
    scores: Any, data: Any, output: PathLike | None, options: Options, caller: Caller
) -> tuple[Relations, Record]:
    """Relate the columns and categories of `data` to `scores`, and return that with a summary."""
    scaling = options.scaling if "scaling" in options.given_names else "correlation"
    if scaling == "unit":
        raise InputError("relate has no unit vectors. Give --scaling correlation or covariance.")
    options = options.updated({"missing": "mean"})  # so that each column goes by its own rows
    kinds = [kind for kind in wanted_kinds(options, ColumnStep) if kind.changes_values]
    check_needs([*parts_of(options, False), *(kind.as_part(options) for kind in kinds)])
    outputs = Outputs(options, model_target=(target := target_named(output) if output else None))
    of_scores, items = bound_scores(find_inputs(scores)), find_inputs(data)
    outputs.check_usable(items)
    with Workspace(outputs, caller) as workspace:
        # Open both sides, and give each row its scores.
        workspace.claim(of_scores)
        stored = _StoredScores(rows_as_stored(of_scores, scratch := workspace.scratch()), scratch)
        inputs = _bound_beside(stored.labels, items, options)
        has_numbers = bool(len(inputs.columns))
        rows = rows_to_fit(inputs, scratch, scored=True)
        check_has_rows(rows)
        shapes = stored.shape, (rows.stack.rows, len(rows.columns))
        other = Partner(
            inputs.name, rows.stack.rows, rows.labels(), _with_middles(rows), options.id_column
        )
        own = Partner(stored.name, stored.shape[0], stored.labels)
        pairing = paired(own, other, 8 * stored.shape[1], scratch)
        totals = _Totals(stored.shape[1], _categories(rows, pairing), inputs.name)
        scored = _with_scores(rows, stored, pairing, totals, scratch)

        # Plan, learn any steps from all the rows, and sum those that are paired.
        learner, count = Learner(rows, kinds), stored.shape[1]
        runner = workspace.runner(scored, job_identity("relate", scored, None) if target else None)

        def summing(prepared: PreparedRows) -> SumPass[Relation]:
            whole = replace(prepared, row_info=scored.row_info).whole
            reduction = RelationReduction(passing_tiles(whole), count)
            return SumPass(name="relation", title="Relate", rows=whole, reduction=reduction)

        def plan() -> None:
            columns, held = learner.expected.columns, {"survey": learnt_bytes(learner.expected)}
            results = 80 * len(columns) * count + (
                loadings_bytes(columns, count, target) if target else 0
            )
            last = Stage(name="results", held=Memory({"results": results})).holding(held)
            passes = (
                [*learner.passes, summing(learner.expected).holding(held)] if has_numbers else []
            )
            runner.plan([*passes, last], scored)

        plan()
        with workspace.running(runner, scored, [*rows.notes(), *totals.notes(shapes, pairing)]):
            used, tables = np.zeros(0, int), np.zeros((2, 0, count))
            if has_numbers:
                rows = learner.run(runner, plan)
                plan()
                with rows.explaining_errors():
                    found = runner.sum(summing(rows))
                used = found.survey.used
                tables = _correlations_and_covariances(found, rows, totals)[:, used]
            rows.whole.check_unchanged()
            columns = rows.columns.only(used)
            related = Relations(
                correlation=tables[0],
                covariance=tables[1],
                column_names=columns.names,
                column_index=columns.places,
                groups={name: means * stored.scale + stored.mean for name, means in totals.means()},
                rows=totals.rows,
            )
            if target:
                table = _table(related, rows, used, scaling)
                with writing(target):
                    write_loadings(table, target, runner.checkpoint.work)
    return related, {
        "output": target and str(target),
        "scaling": scaling,
        "rows": related.rows,
        "paired_by": list(pairing.by),
        "columns": len(used),
        "n_components": count,
        "groups": {name: means.tolist() for name, means in related.groups.items()},
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": runner.peak_bytes,
    }


def relation_text(record: Record) -> str:
    columns, groups = wording.count(record["columns"], "column"), len(record["groups"])
    return aligned(
        [
            (
                "Rows",
                f"{record['rows']:,}, paired by {wording.some(record['paired_by']) or 'place'}",
            ),
            ("Related", f"{columns}{f' and {_categories_text(groups)}' if groups else ''}"),
            ("Scores", str(record["n_components"])),
            ("Scaling", record["scaling"]),
            ("Output", record["output"]),
        ]
    )


def _categories_text(count: int) -> str:
    return "1 category" if count == 1 else f"{count:,} categories"


class _StoredScores:
    """Scores in scratch space, with a rough `mean` and `scale` that standardise them."""

    def __init__(self, rows: PreparedRows, scratch: Scratch) -> None:
        check_has_rows(rows)
        stack = rows.stack
        self.name, self.shape = stack.name, (stack.rows, stack.columns)
        self.labels = [each for each in rows.labels() if each.name not in MEASURES]
        self.mean, self.scale, is_settled = np.zeros(stack.columns), np.ones(stack.columns), False

        def blocks() -> Iterator[Floats]:
            nonlocal is_settled
            for _, tile in tiles_here(stack, stack.tiles(passing_tile_rows(stack.columns))):
                values = as_dense(tile.values).astype(np.float64, order="C")
                if not is_settled and len(known := values[np.isfinite(values).all(axis=1)]):
                    self.mean, spread = known.mean(axis=0), known.std(axis=0)
                    self.scale, is_settled = np.where(spread > 0, spread, 1), True
                yield values

        self.records = spilled(blocks(), np.dtype((np.float64, (stack.columns,))), scratch)
        stack.check_unchanged()


def _bound_beside(labels: Sequence[Labels], items: Sequence[Input], options: Options) -> Inputs:
    """Describe inputs with the labels that may pair their rows, or be categories."""
    if isinstance(items[0], Stream):
        raise InputError("relate pairs rows, and a stream has no labels. Give arrays or paths.")
    spec = Spec(options)
    first = bind_input(chosen_inputs(items, spec).items[0], spec)
    fields = first.array.table.fields if first.array.table else ()
    ids = {safe_name(each.name): each.name for each in labels if seem_distinct(each)}
    texts = [each.name for each in fields if each.holds not in (NUMBERS, VECTORS)]
    numbers = [each for each in options.columns or () if each not in texts]
    named = [each for each in options.columns or () if each in texts]
    own = {safe_name(each.name) for each in labels}
    carried = [
        *(each.name for each in fields if safe_name(each.name) in ids and each.name not in numbers),
        *(each for each in texts if safe_name(each) in own or each not in (options.exclude or ())),
        *(() if fields else (each.name for each in labels if each.name != "row_total")),
    ]
    if named:
        carry = *(options.carry or ()), *map(str, named)
        options = options.updated({"columns": tuple(numbers) or None, "carry": carry})
    spec = Spec(options, carried=tuple(carried), aside=tuple(carried))
    has_numbers = any(each.name not in (*texts, *carried) for each in fields)
    lacks_numbers = not numbers if named else bool(fields) and not has_numbers
    return bind(items, replace(spec, labels_alone=lacks_numbers))


def _with_middles(rows: PreparedRows) -> list[Labels]:
    """Return the rows' labels, with the middles of its bounds for a time that has any."""
    parts = [
        {given.name: taken for given, taken in zip(own, by_middles(bound, own), strict=True)}
        for bound, own in zip(rows.opened, rows.written_labels, strict=True)
    ]
    return [
        replace(stacked([part[each.name] for part in parts]), name=each.name)
        for each in rows.labels()
    ]


def _categories(rows: PreparedRows, pairing: Pairing) -> list[Labels]:
    """Return the labels that are carried, and of a table those of text that repeat."""
    options, first = rows.options, rows.opened[0].row_table
    asked = {
        each.label + (f".{each.part}" if each.part else "") for each in first.with_role(Role.CARRY)
    }

    def is_category(labels: Labels) -> bool:
        is_left_out = options.columns or options.carry or labels.name in (options.exclude or ())
        if is_left_out or labels.name in pairing.by or labels.dtype.kind == "M":
            return False
        texts, is_text = first_texts(labels), labels.dtype == TEXT or labels.are_categories
        return is_text and 0 < len(set(texts) - {""}) <= min(len(texts) / 2, _MOST_CATEGORIES)

    carried = [each for each in rows.labels() if each.name in asked - {*pairing.by}]
    for each in carried:
        if each.dtype.kind == "f" and any("." in text for text in first_texts(each)):
            raise InputError(
                f"--carry names categories, and {each.name} holds measurements. To correlate it, "
                f"give its table with --columns {each.name}. In AnnData, that is -d obs."
            )
    return carried + [each for each in rows.labels() if is_category(each)]


class _Totals:
    """Running sums of the standardised scores of paired rows: in all, and by category."""

    def __init__(self, count: int, categories: Sequence[Labels], owner: str) -> None:
        self.categories, self._owner, self.rows = categories, owner, 0
        self._groups = [Groups(option="carry") for _ in categories]
        self._sums = [np.zeros((0, count + 1)) for _ in categories]
        self._weight, self._overall = 0.0, np.zeros((2, count))  # their sums, and their squares

    def add(self, row_info: Array, blocks: Sequence[Array]) -> None:
        counts = row_info["weight"] > 0
        paired = row_info if counts.all() else row_info[counts]
        weights, scores, kernel = paired["weight"], paired[SCORES], new_kernel()
        self.rows += len(scores)
        self._weight += weights.sum()
        self._overall += [kernel.sum_columns(each, weights=weights) for each in (scores, scores**2)]
        for at, (labels, block) in enumerate(zip(self.categories, blocks, strict=True)):
            given = LabelBlock(block, labels, "carry", self._owner, counts)
            numbers = self._groups[at].numbers([given], counts)
            more = len(self._groups[at].names) - len(self._sums[at])
            self._sums[at] = np.pad(self._sums[at], ((0, more), (0, 0)))
            weighted = np.column_stack([weights, weights[:, None] * scores])
            np.add.at(self._sums[at], numbers[numbers >= 0], weighted[numbers >= 0])

    def spreads(self) -> Floats:
        """Return the standard deviations. Weights that add up to under a row each are no counts."""
        weight, (sums, squares) = self._weight, self._overall
        degrees = weight - min(weight / self.rows, 1)
        return np.sqrt(np.maximum(squares - sums**2 / weight, 0) / degrees)

    def means(self) -> Iterator[tuple[str, Floats]]:
        for labels, groups, sums in zip(self.categories, self._groups, self._sums, strict=True):
            for name, own in sorted(zip(groups.names, sums, strict=True), key=lambda e: e[0]):
                yield f"{labels.name}={name}", own[1:] / own[0]

    def notes(self, shapes: Sequence[tuple[int, int]], pairing: Pairing) -> list[Finding]:
        """Refuse too few paired rows, and say how many of either side take no part."""
        if self.rows < 2:
            raise InputError(
                f"{self._owner} has {wording.count(self.rows, 'row')} with scores, and a "
                "correlation needs at least 2. Give rows that the scores are of."
            )
        (scores, _), (rows, _) = shapes
        note = finding("unpaired-rows", paired=self.rows, rows=rows, scores=scores)
        spelling = [each for groups in self._groups for each in groups.spelling_notes()]
        return [*pairing.notes, *spelling] + ([note] if self.rows < max(rows, scores) else [])


def _with_scores(
    rows: PreparedRows, stored: _StoredScores, pairing: Pairing, totals: _Totals, scratch: Scratch
) -> PreparedRows:
    """Add its standardised scores to each row's record, and mask the rows that have none."""
    earlier, (count, width) = rows.row_info, stored.shape
    own = earlier.records.dtype if earlier else ROW_INFO
    dtype, positions = np.dtype([*own.descr, (SCORES, "<f8", (width,))]), pairing.taker(count)
    held = None if pairing.positions is None else stored.records.read(0, count)

    def records() -> Iterator[Array]:
        numbers = Labels.of_range("row", range(rows.stack.rows))
        step = min(_VALUES_AT_ONCE // width + 1, LABELS_AT_ONCE)
        for counted, *blocks in in_step([numbers, *totals.categories], step):
            span, places = (int(counted[0]), int(counted[-1]) + 1), positions.take(len(counted))
            row_info = np.zeros(len(counted), dtype)
            row_info["weight"] = 1
            if earlier:
                row_info[list(own.names or ())] = earlier.records.read(*span)
            scores = stored.records.read(*span) if held is None else held[places]
            row_info["weight"][places == UNPAIRED] = np.nan
            if not (finite := np.isfinite(scores)).all():
                row_info["weight"][~finite.all(axis=1)] = np.nan
            scores -= stored.mean
            row_info[SCORES] = np.divide(scores, stored.scale, out=scores)
            totals.add(row_info, blocks)
            yield row_info

    made: RowRecords = spilled(records(), dtype, scratch)
    blank = RowInfoFile(made, (), (), "", (), None, ())
    return replace(rows, row_info=replace(earlier or blank, records=made))


def _correlations_and_covariances(found: Relation, rows: PreparedRows, totals: _Totals) -> Floats:
    survey = found.survey
    magnitudes = np.abs(survey.shift) + rows.steps.taken_off(len(survey.shift))
    constant = are_constant(survey.squares, survey.weight, magnitudes)
    correlations, slopes = found.correlations_and_slopes(~constant)
    return np.stack([correlations, slopes * totals.spreads()])


def _table(related: Relations, rows: PreparedRows, used: Array, scaling: str) -> LoadingTable:
    """Lay the results out as loadings. Below columns that have names come any categories."""
    columns, values = rows.columns, getattr(related, scaling)
    is_in_units = scaling == "covariance" and all(step.keeps_units for step in rows.steps)
    units = (columns.attributes or {}).get("units") if is_in_units else None
    if related.groups and (columns.names or not columns.grid):
        names = *(related.column_names or map(str, related.column_index)), *related.groups
        columns, used = Columns(len(names), names), np.arange(len(names))
        values = np.vstack([values, *related.groups.values()])
    return LoadingTable(columns, used, values, {"scaling": scaling}, units)
