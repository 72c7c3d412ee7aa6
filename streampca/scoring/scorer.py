"""The `Scorer`, which takes rows through a model to their scores, and its inverse."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from streampca import wording
from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows, rows_to_score
from streampca.bind.spec import Spec
from streampca.bind.stored_scores import have_unit_length, scores_to_restore
from streampca.core.arrays import ABSENT, Floats
from streampca.core.labels.columns import Columns, grid_text
from streampca.core.labels.labels import Labels, reading_bytes
from streampca.core.model.affine import MEASURES, AffineMap, Monitor, record_type
from streampca.core.model.annotation import Annotation, is_of_genes
from streampca.core.model.data import (
    Model,
    axis_variances,
    projection,
    reconstruction,
    restored_columns,
    score_names,
)
from streampca.core.model.diagnostics import CALIBRATION, Diagnostics, limit_notes, monitor_of
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import Undoing
from streampca.core.solve.scaling import count_for_share
from streampca.engine import machine
from streampca.engine.passes.mapping import Counts, Delivery, MapPass
from streampca.engine.plan import Memory
from streampca.engine.runner import Runner
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.objects import Results
from streampca.io.sources.stack import Stack
from streampca.io.writers.memory import MemoryWriter
from streampca.io.writers.writer import Headings, Layout, Writer, Written, writer_for
from streampca.options.table import DIGESTED, Missing, Options, Role, accepted_by, with_role
from streampca.scoring.destination import Destination, Output, delivery_of
from streampca.storage.disk import Scratch
from streampca.stored import SAMPLE_AXES, UNIT_LENGTH, fingerprint
from streampca.version import __version__

# In standard deviations. Beyond it, float32 would keep under four digits of a row's deviations.
_LARGEST_FLOAT32_OFFSET = 1e3


@dataclass(frozen=True)
class Delivered:
    """What one run of a scorer has written."""

    outputs: list[str]
    outputs_skipped: int  # since an earlier run had finished them
    rows_written: int
    counts: Counts
    monitor: Monitor | None  # whose limits the counts are of
    n_components: int  # that it has used


@dataclass(frozen=True)
class Scorer:
    """Rows that are bound to a model, and the pass that takes them to files or to memory.

    It can be planned before there is a model, since only the number of components matters.
    """

    rows: PreparedRows
    n_components: int
    of_fitted_rows: bool = field(default=False, kw_only=True)
    recentred: Model | None = field(default=None, kw_only=True)  # to apply in the model's place

    title: ClassVar[str] = "Transform"
    is_inverse: ClassVar[bool] = False

    @classmethod
    def spec(cls, model: Model, options: Options) -> Spec:
        """Return how the model says that its inputs are read, and the columns to find in them."""
        return Spec.for_rows(model, options)

    @classmethod
    def open(cls, inputs: Inputs, model: Model, scratch: Scratch) -> "Scorer":
        """Open described inputs for a model that was fitted on others."""
        return cls(rows_to_score(inputs, model, scratch), model.n_components)

    @property
    def columns(self) -> Columns:
        """The columns that it writes."""
        return Columns(self.n_components, score_names(self.n_components))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type that it writes: as given, or float32 unless that would lose digits."""
        name = self.rows.options.dtype or ("float64" if self._needs_float64() else "float32")
        return np.dtype(name).newbyteorder("<")

    def affine(self, model: Model) -> AffineMap:
        """Return the map that takes each prepared tile to its results."""
        options, model = self.rows.options, self.recentred or model
        affine = replace(projection(model, self._missing), unit_length=options.normalize_scores)
        if options.diagnostics:
            return replace(affine, monitor=monitor_of(model, options.confidence))
        regression = model.steps.get(RegressOut)
        is_left_to_do = regression and not self.rows.steps.get(RegressOut)
        return affine.after(regression) if regression and is_left_to_do else affine

    def notes(self, model: Model) -> list[Finding]:
        """Return the findings about the inputs, as those of a model that was fitted on others."""
        options, inputs = self.rows.options, self.rows.inputs
        fitted = None if options.dataset or self.is_inverse else model
        notes = [*self.rows.notes(fitted), *self.step_notes()]
        for option in with_role(Role.MASK):
            if (mask := options.name_in(option)) and (lacking := inputs.lacking(option)):
                notes.append(finding("no-mask", inputs=wording.some(lacking, 3), mask=mask))
        return notes

    def step_notes(self) -> list[Finding]:
        """Return a warning if some of the model's steps cannot be followed."""
        return []

    def map_pass(self, destination: Destination, title: str = "") -> MapPass:
        """Return the pass that writes to `destination`, to be planned."""
        outputs, target = destination.outputs(self.rows), destination.target
        if self.is_inverse and writer_for(target).holds_only_scores:
            raise InputError(f"{target} can only hold scores. Choose another format, such as .h5.")
        mapping = self._pass(self.dtype, writer_for(target), [each.shape for each in outputs])
        # The budget has allowed for an ordinary upload. Text takes up to six times the bytes.
        largest = max(output.rows.rows for output in outputs) * mapping.record.itemsize
        size = largest * (6 if target.suffix == ".csv" else 1)
        uploading = target.publishing_bytes(size) - target.publishing_bytes()
        genes, cells = self.rows.inputs.first.columns.total, self.rows.stack.rows
        annotating = genes * (24 * self.n_components + 200) + 48 * cells
        annotating *= writer_for(target).holds_only_scores
        return replace(
            mapping,
            held=+Memory({"a large upload": uploading, "annotations": annotating}),
            title=title or self.title,
            output_bytes=self.rows.stack.rows * mapping.record.itemsize,
            workers_write=destination.workers_write,
            writes_remotely=destination.workers_write and not destination.target.works_in_place,
            label_bytes=max(reading_bytes(output.labels) for output in outputs),
        )

    def in_memory(self, affine: AffineMap, new_runner: Callable[[], Runner]) -> Floats:
        """Return the results as a float64 matrix, with any T² and SPE in its last two columns.

        `new_runner` is called unless the job is one task with no stated budget.
        """
        stack, float64 = self.rows.stack, np.dtype(np.float64)
        mapping = self._pass(float64, MemoryWriter, [(stack.rows,)])
        runner = None if mapping.is_one_task and not self.rows.options.memory else new_runner()
        if runner:
            results = {"results": stack.rows * mapping.record.itemsize}
            runner.plan([mapping.holding(results)], self.rows)
        layout = Layout(
            name=mapping.name,
            column_dimension="",
            shape=(stack.rows, len(self.columns)),
            cells=(len(self.columns),),
            samples=(stack.rows,),
            dtype=float64,
            chunk_rows=mapping.chunk_rows(stack, (stack.rows,)) if runner else stack.rows,
            attributes={},
            limits=affine.monitor.limits if affine.monitor else {},
        )
        writer = MemoryWriter.create(None, None, layout, None)
        with self.rows.explaining_errors():
            if runner:
                delivery = Delivery(
                    0, stack.name, None, stack, Written(0, 0), lambda: writer, lambda *_: None
                )
                runner.map(mapping, affine, [delivery])
            else:
                mapping.run_here(affine, writer)
        stack.check_unchanged()
        width = mapping.record.itemsize // float64.itemsize
        return np.ndarray((stack.rows, width), float64, writer.records)

    def results(self, matrix: Floats, monitor: Monitor | None) -> Results:
        """Return what `in_memory` gave, with the labels of its rows and columns."""
        table, diagnostics, attributes = self.rows.opened[0].row_table, {}, self._descriptions()
        if monitor:
            found = diagnostics_in(matrix, monitor)
            names = *MEASURES, "t2_limit", "spe_limit", "outliers"
            diagnostics = {name: getattr(found, name) for name in names}
            attributes = {"confidence": monitor.confidence}
        return Results(
            name="data" if self.is_inverse else "scores",
            matrix=matrix,
            columns=self.columns,
            diagnostics=diagnostics,
            attributes=attributes,
            labels=[_read(each) for each in self.rows.labels()],
            kept=table.kept.values() if table.kept else None,
            sample_dimensions=table.dimensions,
            is_turned=self.rows.inputs.first.is_turned,
        )

    def run(
        self,
        model: Model,
        destination: Destination,
        runner: Runner,
        before_publishing: Callable[[], None] = lambda: None,
    ) -> Delivered:
        """Write and publish every output that an earlier run has not finished."""
        mapping, affine = self.map_pass(destination), self.affine(model)
        outputs, columns = destination.outputs(self.rows), self.columns
        deliver = partial(
            delivery_of,
            affine=affine,
            options=self.rows.options,
            one_of_many=bool(destination.stems),
            runner=runner,
            before_publishing=before_publishing,
        )
        limits = limit_notes(model, affine.monitor.confidence) if affine.monitor else []
        runner.observer.note(*self._range_notes(model), *limits, allowing=self.rows.inputs.answers)
        deliveries, threads = [], self.rows.options.workers or machine.usable_cores()
        for index, output in enumerate(outputs):  # any refusal comes before the first is written
            grid, as_list = output.grid if output.is_unfolded else None, self.rows.inputs.are_lists
            headings = Headings(output.labels, columns, self.is_inverse, as_list, grid, threads)
            headings = replace(headings, annotate=partial(self._annotation, model))
            layout = self._layout(output, columns, mapping, affine, model)
            if delivery := deliver(index, output, layout, headings):
                deliveries.append(delivery)
        rows_left = sum(each.rows.rows - each.written.stop for each in deliveries)
        with self.rows.explaining_errors():
            counts = runner.map(mapping, affine, deliveries) if deliveries else Counts()
        names, skipped = [str(each.target) for each in outputs], len(outputs) - len(deliveries)
        return Delivered(names, skipped, rows_left, counts, affine.monitor, self.n_components)

    def _annotation(self, model: Model) -> tuple[Columns, Annotation]:
        """Return the first input's genes, if it has all the model's, and its entries for those."""
        if not is_of_genes(model):
            return Columns(0), Annotation.of(model, None, 0)
        inputs, chosen = self.rows.inputs, self.rows.chosen
        places = inputs.bound[0].match.take[slice(None) if chosen is None else chosen][model.used]
        genes = inputs.first.columns
        if ABSENT in places or inputs.first.is_table:
            genes, places = model.selection, model.used
        return genes, Annotation.of(model, places, len(genes))

    def _pass(
        self, dtype: np.dtype[Any], writer: type[Writer], shapes: list[tuple[int, ...]]
    ) -> MapPass:
        """Return the pass to outputs that store their rows in these shapes."""
        options = self.rows.options
        return MapPass(
            name="inverse" if self.is_inverse else "scores",
            title=self.title,
            rows=self.rows.stack,
            record=record_type(len(self.columns), dtype, options.diagnostics),
            unit_length=options.normalize_scores,
            missing="drop" if self.is_inverse else self._missing,
            skips_rows=self.rows.row_info is not None,
            table_bytes=self._table_bytes(),
            writer=writer,
            workers_write=True,
            output_shapes=shapes,
            label_bytes=0,
        )

    def _layout(
        self, output: Output, columns: Columns, mapping: MapPass, affine: AffineMap, model: Model
    ) -> Layout:
        grid, monitor = None if columns.names else columns.grid, affine.monitor
        facts = {UNIT_LENGTH: "true"} if affine.unit_length else {}
        made_from = input_id(output.rows, self.rows.options, self.dtype, self.is_inverse)
        if monitor and CALIBRATION in model.options:  # which the model's id says nothing of
            made_from = fingerprint([made_from, *monitor.limits.items()])
        if self.recentred:  # which other inputs have had a say in
            made_from = fingerprint([made_from, self.recentred.id])
        if output.grid and not output.is_unfolded:
            facts[SAMPLE_AXES] = grid_text(output.grid)
        return Layout(
            name="data" if self.is_inverse else "scores",
            column_dimension="column" if self.is_inverse else "component",
            shape=(output.rows.rows, len(columns)),
            cells=grid.shape if grid else (len(columns),),
            samples=output.shape,
            dtype=self.dtype,
            chunk_rows=mapping.chunk_rows(output.rows, output.shape),
            attributes={
                "streampca_version": __version__,
                "model_id": model.id,
                "input_id": made_from,
                **facts,
            },
            descriptions=self._descriptions(),
            limits=monitor.limits if monitor else {},
            confidence=monitor.confidence if monitor else None,
        )

    @property
    def _missing(self) -> Missing:
        return (
            missing_when_scored(self.rows.options)
            if self.of_fitted_rows
            else self.rows.options.missing
        )

    def _descriptions(self) -> Mapping[str, Any]:
        """Return the attributes that say what the written values are."""
        return {}

    def _range_notes(self, model: Model) -> list[Finding]:
        """Return a doubt if some of what is written is too small for its type to tell apart."""
        sizes = self._typical_sizes(model)
        small = sizes[(sizes > 0) & (sizes < np.finfo(self.dtype).smallest_normal)]
        if not small.size:
            return []
        count = wording.count(small.size, "column")
        return [finding("rounding.output", count=count, least=small.min(), dtype=self.dtype.name)]

    def _typical_sizes(self, model: Model) -> Floats:
        is_scaled = model.options["whiten"] or self.rows.options.normalize_scores
        spreads = 1 if is_scaled else np.sqrt(axis_variances(model))
        return np.where(model.below_floor, 0.0, spreads)

    def _needs_float64(self) -> bool:
        dtypes = (source.dtype for each in self.rows.opened for source in each.sources)
        return any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in dtypes)

    def _table_bytes(self) -> int:
        """Return the size of what the steps have learnt, which every task is given."""
        return self.rows.steps.nbytes


@dataclass(frozen=True)
class Reconstruction(Scorer):
    """The scorer that restores the rows which a model's scores stand for."""

    model: Model

    title, is_inverse = "Inverse", True

    @classmethod
    def spec(cls, model: Model, options: Options) -> Spec:
        return Spec.for_scores(model, options)

    @classmethod
    def open(cls, inputs: Inputs, model: Model, scratch: Scratch) -> "Reconstruction":
        count, scores = (
            _count_to_restore(model, inputs.options),
            scores_to_restore(inputs, model, scratch),
        )
        if have_unit_length(scores, model):
            raise InputError(
                f"{inputs.name} holds scores that --normalize-scores has scaled to length 1, so "
                "their rows cannot be restored. Write them again with --no-normalize-scores."
            )
        return cls(scores, count, model)

    @property
    def columns(self) -> Columns:
        return restored_columns(self.model)

    def affine(self, model: Model) -> AffineMap:
        return reconstruction(model, self.rows.labelled, self.n_components)

    def step_notes(self) -> list[Finding]:
        steps = self.model.steps
        undone = steps.undoable(self.rows.labelled).flags()
        if not (left := [each for each in steps.flags() if each not in undone]):
            return []
        lacking = [
            s.spelt() for s in steps if s.needs_labels and s.option not in self.rows.labelled
        ]
        hint = f" The scores have no labels for {' or '.join(lacking)}." if lacking else ""
        return [finding("not-undone", steps=" and ".join(left), hint=hint)]

    def _descriptions(self) -> Mapping[str, str]:
        """Return those of the input's attributes that still hold after the steps not undone."""
        steps, attributes = self.model.steps, self.model.selection.attributes or {}
        undone = steps.undoable(self.rows.labelled).steps
        left = [step for step in steps if step not in undone and step.undoing != Undoing.SKIPPED]
        if not left:
            return attributes
        has_units = "units" in attributes and all(step.keeps_units for step in left)
        return {"units": attributes["units"]} if has_units else {}

    @property
    def _spreads(self) -> Floats:
        """Roughly how far each column varies, in its own units."""
        return self.model.scale * math.sqrt(self.model.total_variance / len(self.model.mean))

    def _typical_sizes(self, model: Model) -> Floats:
        if model.steps.flags():
            return np.zeros(0)
        return np.abs(model.mean) + self._spreads

    def _needs_float64(self) -> bool:
        is_far = bool((np.abs(self.model.mean) > _LARGEST_FLOAT32_OFFSET * self._spreads).any())
        return is_far or super()._needs_float64()

    def _table_bytes(self) -> int:
        # What they have learnt is spread over the restored columns, by way of two copies.
        undone, width = self.model.steps.undoable(self.rows.labelled), len(self.model.selection)
        return undone.nbytes * (2 * len(self.columns) + 2 * width) // width


def _read(labels: Labels) -> Labels:
    """Return labels that no longer need their file, or the scratch space."""
    values = labels.values()
    return replace(labels, blocks=lambda: iter([values]))


def diagnostics_in(matrix: Any, monitor: Monitor) -> Diagnostics:
    """Return the T² and SPE in the last two columns of a NumPy or Dask array, with their limits."""
    t2, spe = matrix[:, -2].copy(), matrix[:, -1].copy()
    return Diagnostics(t2, spe, monitor.limits["t2"], monitor.limits["spe"], monitor.confidence)


def _count_to_restore(model: Model, options: Options) -> int:
    """Return how many of a model's components `inverse` is to use."""
    wanted, shares = options.n_components, model.explained_variance_ratio
    if wanted is None:
        return model.n_components
    if model.varimax is not None:
        raise InputError(
            "-k takes the leading components, and --rotate has mixed those. Drop -k, or score the "
            "rows with a model of fewer components."
        )
    if isinstance(wanted, float) and wanted < shares.sum():
        return count_for_share(shares, 1, wanted)
    if not (isinstance(wanted, int) and wanted <= model.n_components):
        raise InputError(
            f"-k cannot be {wanted} for a model of "
            f"{wording.count(model.n_components, 'component')}, with {shares.sum():.2%} of the "
            "variance. Give a count or a fraction within that."
        )
    return wanted


def missing_when_scored(options: Options) -> Missing:
    """Return what to do with the gaps of rows that were fitted with these options.

    A row of no weight had no say in which columns are dropped, so it may have gaps in the others.
    """
    has_weightless = options.missing == "drop-columns" and options.uses(Role.WEIGHT)
    return "drop" if has_weightless else options.missing


def input_id(rows: Stack, options: Options, dtype: np.dtype[Any], is_inverse: bool) -> str:
    """Digest all that decides an output besides the model. Outputs are stamped with it."""
    inputs = [(origin.dataset, origin.fingerprint) for origin in rows.origins()]
    if digest := rows.row_info_digest():
        inputs.append((None, digest))
    changed = options.changed(set(DIGESTED) & {*accepted_by("transform")})
    changed |= options.changed(["n_components"] if is_inverse else [])
    return fingerprint([*enumerate(inputs), *changed.items(), dtype.name])
