"""A job: a request whose inputs are ready to be read by rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import Labels
from streampca.core.model.affine import AffineMap, record_type
from streampca.core.model.data import (
    Model,
    projection,
    reconstruction,
    restored_columns,
    score_names,
)
from streampca.core.model.diagnostics import monitored_projection
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.survey import Survey
from streampca.engine.preparing import (
    first_steps,
    mark_rows,
    steps_of,
    unmasked_notes,
    without_idle_labels,
)
from streampca.engine.request import Request
from streampca.errors import InputError
from streampca.formats.catalog import dataset_notes
from streampca.formats.matrix import Rows
from streampca.inputs.describing import shared_labels
from streampca.inputs.row_info import RowInfoFile
from streampca.inputs.stream import Stream
from streampca.options.table import PER_ROW
from streampca.outputs.formats import writer_for
from streampca.sources.stack import Stack
from streampca.sources.views.selected import selected
from streampca.sources.views.with_row_info import RowInfo, WithRowInfo
from streampca.storage.scratch import Scratch
from streampca.storage.targets.target import Target
from streampca.stored import fingerprint

# In standard deviations. Beyond it, float32 would keep under four digits of a row's deviations.
_LARGEST_FLOAT32_OFFSET = 1e3


@dataclass(frozen=True)
class Output:
    """Where the mapping pass puts the results for some of the job's rows."""

    target: Target
    rows: Stack
    labels: Sequence[Labels]


@dataclass(frozen=True, kw_only=True)
class Job(Request):
    opened: Sequence[Rows] = ()  # for each input; none where a stream is read as it comes
    row_info: RowInfoFile | None = None
    steps: Steps = NO_STEPS
    chosen: Array | None = None  # the positions, among the inputs' columns, of the most variable
    means: Means | None = None  # to fill gaps with, once known
    surveyed: str | None = None  # a digest of what fills gaps and absent columns, if there are any
    weighs: bool = False  # whether the rows' weights count, as they do in the fit

    @classmethod
    def of(cls, request: Request, scratch: Scratch) -> "Job":
        """Converts the inputs that cannot be read by rows as they are, and row_info their rows."""
        options, steps = request.options, first_steps(request)
        job = cls(**vars(request), steps=steps, weighs=request.model is None)
        raw = any(getattr(options, option) is not None for option in PER_ROW)
        surveys = options.missing == "mean" or options.top_variable or options.clip
        reads_twice = surveys or options.normalize_total == "median" or options.solver != "exact"
        reads_once = request.verb == "fit" and not (raw or reads_twice)
        if request.stream and reads_once and request.inputs.columns.index is None:
            return job
        if request.stream and options.dry_run:
            raise InputError("This job cannot be planned without reading the stream. Drop dry_run.")
        opened = request.inputs.read(scratch)
        row_info = mark_rows(request, opened, scratch)
        return replace(job, opened=without_idle_labels(request, opened), row_info=row_info)

    @cached_property
    def columns(self) -> Columns:
        columns = self.inputs.columns
        return columns if self.chosen is None else columns.only(self.chosen)

    @cached_property
    def whole(self) -> Stack | Stream:
        """The rows of all the inputs."""
        if self.stream and not self.opened:
            return self.stream.with_steps(self.steps)
        sources, row = [], 0
        for rows, (take, picking) in zip(
            self.opened, self.inputs.pickings(self.chosen), strict=True
        ):
            for source in rows.sources:
                source = source if take is None else selected(source, take)
                row_info = RowInfo(self.row_info.path, row, self.weighs) if self.row_info else None
                sources.append(
                    WithRowInfo.of(source, picking, row_info) if row_info or self.steps else source
                )
                row += source.shape[0]
        return Stack.of(sources, self.steps)

    @cached_property
    def rows(self) -> Stack | Stream:
        """This job's share of them."""
        if not self.shard:
            return self.whole
        whole, index, count = self.whole, self.shard["index"], self.shard["count"]
        assert isinstance(whole, Stack)
        rows = whole.between(whole.rows * index // count, whole.rows * (index + 1) // count)
        rows.name = f"Shard {index}/{count} of {whole.name}"
        return rows

    @cached_property
    def stack(self) -> Stack:
        """The same, in any job that reads its rows more than once."""
        assert isinstance(self.rows, Stack)
        return self.rows

    @property
    def rows_fitted(self) -> int | None:
        is_known = self.rows.rows is not None and not self.pooled
        return (self.rows.rows or 0) - self.rows.masked if is_known else None

    @cached_property
    def shard(self) -> dict[str, Any] | None:
        """For the model to record."""
        if not self.options.shard or self.model:
            return None
        version = self.whole.identity()  # of all the inputs, since they decide where shares end
        if version is None:
            raise InputError("--shard needs files, which every shard can read alike. Give paths.")
        index, count = self.options.shard
        arrays = [(origin.path, origin.dataset) for origin in self.whole.origins()]
        job = fingerprint(enumerate(arrays))
        return {"index": index, "count": count, "job": job, "version": version}

    @property
    def workers_write(self) -> bool:
        """Whether workers on other machines can write the mapping pass's results themselves."""
        assert self.target is not None
        own_files = bool(self.stems) and self.target.works_in_place
        return own_files or writer_for(self.target).distributed

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Of the mapping pass's results."""
        stored = (source.dtype for rows in self.opened for source in rows.sources)
        double = any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in stored)
        if self.model and self.verb == "inverse":
            spread = self.model.scale * np.sqrt(self.model.total_variance / len(self.model.mean))
            double |= bool((np.abs(self.model.mean) > _LARGEST_FLOAT32_OFFSET * spread).any())
        name = self.options.dtype or ("float64" if double else "float32")
        return np.dtype(name).newbyteorder("<")

    @cached_property
    def outputs(self) -> list[Output]:
        if not self.stems:
            return (
                [Output(self.target, self.stack, shared_labels(self.opened))] if self.target else []
            )
        parts = [self.stack.between(*span) for span in self.part_spans]
        labels = [[each.between(*span) for each in self.opened[0].labels] for span in self.spans]
        labels = labels or [list(rows.labels) for rows in self.opened]
        return list(map(Output, self.output_targets, parts, labels))

    @property
    def part_spans(self) -> Sequence[tuple[int, int]]:
        """Where each input's rows lie among all of them."""
        lengths = (sum(source.shape[0] for source in rows.sources) for rows in self.opened)
        return self.spans or list(pairwise(accumulate(lengths, initial=0)))

    def columns_out(self, n_components: int) -> Columns:
        if self.model and self.verb == "inverse":
            return restored_columns(self.model)
        return Columns(n_components, score_names(n_components))

    def width_out(self, n_components: int) -> int:
        return len(self.columns_out(0)) if self.verb == "inverse" else n_components

    def affine(self, model: Model) -> AffineMap:
        if self.verb == "inverse":
            return reconstruction(model, grouped=self.row_info is not None)
        if self.options.diagnostics:
            return monitored_projection(model, self.options.missing, self.options.confidence)
        return projection(model, self.options.missing)

    def row_bytes_out(self, columns_out: int) -> int:
        return record_type(columns_out, self.dtype, self.options.diagnostics).itemsize

    def mapping_table_bytes(self, columns_out: int) -> int:
        """Of the steps that the last pass applies, or undoes."""
        if self.verb == "inverse" and self.row_info:
            return 16 * len(self.row_info.groups) * (columns_out + 2 * len(self.inputs.columns))
        return self.steps.nbytes

    def filling_gaps_with(self, survey: Survey, means: Means) -> "Job":
        """Moments of rows with gaps may then be merged only with those that were filled alike."""
        digest = hashlib.sha256(survey.shifts.tobytes()).hexdigest()[:16]
        surveyed = digest if survey.gaps[survey.used].any() else self.surveyed
        return replace(self, means=means, surveyed=surveyed)

    def for_mapping_by(self, model: Model) -> "Job":
        """After this job's own fit."""
        places, chosen = model.selection.places, None
        if len(places) < len(self.inputs.columns):
            chosen = self.inputs.columns.places.searchsorted(places)
        return replace(self, steps=steps_of(model, self), chosen=chosen, weighs=False)

    def input_notes(self) -> list[str]:
        datasets = [source.dataset for source in self.rows.sources]
        if self.model and self.verb == "transform" and not self.options.dataset:
            datasets.insert(0, self.model.options.get("dataset"))
        notes = [*self.inputs.notes, *self.rows.notes(), *dataset_notes(datasets)]
        return list(dict.fromkeys([*notes, *(self.row_info.notes if self.row_info else ())]))

    def restoring_notes(self) -> list[str]:
        if not (self.model and self.verb == "inverse"):
            return []
        steps = self.model.steps
        undone = steps.inverse(grouped=self.row_info is not None).flags()
        if not (left := [each for each in steps.flags() if each not in undone]):
            return []
        hint = " The scores have no labels to tell the groups by." * ("--center-by" in left)
        return [f"The restored rows are as they were after {' and '.join(left)}.{hint}"]

    def notes(self) -> list[str]:
        notes = [*self.input_notes(), *self.restoring_notes(), *unmasked_notes(self)]
        return [*notes, *filter(None, [self.partial]), *self._label_notes()]

    def _label_notes(self) -> list[str]:
        if not self.target:
            return []
        if not writer_for(self.target).holds_labels:
            wanted = self.options.id_column and any(output.labels for output in self.outputs)
            return [f"{self.target} has no room for row labels. The other formats do."] * bool(
                wanted
            )
        everywhere = {each.name for output in self.outputs for each in output.labels}
        lost = {each.name for rows in self.opened for each in rows.labels} - everywhere
        units = {each.attributes.get("units", "") for rows in self.opened for each in rows.labels}
        undecoded = sorted(unit for unit in units if " since " in unit)
        notes = {
            f"Only some inputs have the row labels {wording.some(sorted(lost))}, so none "
            "are written.": lost,
            f"Times in {wording.some(undecoded, 3)} name no dates, so each input's own "
            "numbers label its rows.": undecoded and len(self.opened) > 1 and not self.stems,
        }
        return [note for note, applies in notes.items() if applies]
