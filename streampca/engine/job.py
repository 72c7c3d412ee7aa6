"""A job: a request whose inputs are ready to be read by rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Floats
from streampca.core.columns import Columns
from streampca.core.labels import Labels
from streampca.core.model import Model, restored_columns, score_names, widened
from streampca.engine.request import Request
from streampca.errors import InputError
from streampca.outputs.formats import writer_for
from streampca.outputs.target import Target
from streampca.sources.catalog import dataset_notes
from streampca.sources.inputs import shared_labels
from streampca.sources.matrix import Rows
from streampca.sources.places import fingerprint
from streampca.sources.scratch import Scratch
from streampca.sources.stack import Stack
from streampca.sources.stream import Stream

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
    means: Floats | None = None  # for absent columns, once known

    @classmethod
    def of(cls, request: Request, scratch: Scratch) -> "Job":
        """Converts the inputs that cannot be read by rows as they are."""
        options = request.options
        reads_once = not (request.target or options.missing == "mean" or options.solver != "exact")
        if request.stream and reads_once and request.inputs.columns.index is None:
            return cls(**vars(request))
        if request.stream and options.dry_run:
            raise InputError("This job cannot be planned without reading the stream. Drop dry_run.")
        return cls(**vars(request), opened=request.inputs.read(scratch))

    @property
    def needs_means(self) -> bool:
        """Whether `whole` still has gaps in place of absent columns."""
        return (
            self.options.absent_columns == "mean" and self.inputs.absent > 0 and self.means is None
        )

    @cached_property
    def whole(self) -> Stack | Stream:
        """The rows of all the inputs."""
        if self.stream and not self.opened:
            return self.stream
        width = len(self.inputs.columns)
        fill = np.full(width, np.nan if self.needs_means else 0.0)
        if self.means is not None and self.options.absent_columns == "mean":
            fill = self.means
        return Stack.of(self.inputs.completed(self.opened, fill))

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
        outputs, start = [], 0
        for target, rows in zip(self.output_targets, self.opened, strict=True):
            stop = start + sum(source.shape[0] for source in rows.sources)
            outputs.append(Output(target, self.stack.between(start, stop), rows.labels))
            start = stop
        return outputs

    def columns_out(self, n_components: int) -> Columns:
        if self.model and self.verb == "inverse":
            return restored_columns(self.model)
        return Columns(n_components, score_names(n_components))

    def for_mapping_by(self, model: Model) -> "Job":
        if not self.needs_means:
            return self
        return replace(self, means=widened(model.data_mean, model.used, len(model.selection)))

    def input_notes(self) -> list[str]:
        datasets = [source.dataset for source in self.rows.sources]
        if self.model and self.verb == "transform" and not self.options.dataset:
            datasets.insert(0, self.model.options.get("dataset"))
        return list(
            dict.fromkeys([*self.inputs.notes, *self.rows.notes(), *dataset_notes(datasets)])
        )

    def notes(self) -> list[str]:
        return [*self.input_notes(), *filter(None, [self.partial]), *self._label_notes()]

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
