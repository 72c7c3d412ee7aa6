"""Turning a job's outputs into pass 2's work: which are finished, resumed or new."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from streampca.core.affine import AffineMap
from streampca.engine.job import Job, Output
from streampca.engine.mapping_pass import Delivery, chunk_rows
from streampca.engine.passes import Runner
from streampca.errors import InputError, RunError
from streampca.outputs.disk import remove, writing
from streampca.outputs.filling import Written, is_intact
from streampca.outputs.writers import Layout, Writer, writer_for
from streampca.sources import paths
from streampca.sources.opening import open_input
from streampca.sources.places import fingerprint
from streampca.sources.source import Source
from streampca.version import __version__

_ROWS_SPOT_CHECKED = 16


class Deliveries:
    def __init__(self, job: Job, affine: AffineMap, model_id: str, work: Path, runner: Runner):
        self._job, self._affine, self._model_id = job, affine, model_id
        self._work, self._checkpoint, self._observer = work, runner.checkpoint, runner.observer

    def unfinished(self, before_publishing: Callable[[], None]) -> list[Delivery]:
        """Refuses, before any is written, an output that exists and may not be replaced."""
        deliveries = []
        for index, output in enumerate(self._job.outputs):
            layout = self._layout(output)
            # An earlier run of this job has passed the check, and may have begun to publish.
            ours = self._checkpoint.state.has_written(index, layout.shape[0])
            staged = output.target.is_staged(self._work)
            may_skip = not staged if ours else self._job.stems and not self._job.options.overwrite
            if may_skip and self._is_finished(output, layout):
                continue
            if not (ours and staged):
                output.target.check_replaceable(self._job.options.overwrite)
            writer, written = self._written_earlier(index, output, layout)
            deliveries.append(
                Delivery(
                    index=index,
                    name=str(output.target),
                    rows=output.rows,
                    written=written,
                    open=partial(self._open, output, layout, writer),
                    publish=partial(self._publish, index, output, before_publishing),
                )
            )
        return deliveries

    def _layout(self, output: Output) -> Layout:
        columns, dtype = len(self._affine.bias), self._job.dtype
        inverse = self._job.verb == "inverse"
        inputs = [(origin.dataset, origin.fingerprint) for origin in output.rows.origins()]
        return Layout(
            name="data" if inverse else "scores",
            dimensions=("row", "column" if inverse else "component"),
            shape=(output.rows.rows, columns),
            dtype=dtype,
            chunk_rows=chunk_rows(output.rows, columns, dtype),
            attributes={
                "streampca_version": __version__,
                "model_id": self._model_id,
                "input_id": fingerprint(enumerate(inputs)),
            },
        )

    def _open(self, output: Output, layout: Layout, resumed: Writer | None) -> Writer:
        if resumed:
            return resumed
        with writing(output.target):
            remove(output.target.staged(self._work))
            return writer_for(output.target).create(output.target, self._work, layout)

    def _publish(
        self, index: int, output: Output, before: Callable[[], None], written: Written
    ) -> None:
        output.rows.check_unchanged()
        # Of many outputs, those published since the last checkpoint are known by their stamps.
        if not self._job.stems or not output.target.works_in_place:
            self._checkpoint.save(output=index, written=written)
        before()
        output.target.publish(self._work)

    def _written_earlier(
        self, index: int, output: Output, layout: Layout
    ) -> tuple[Writer | None, Written]:
        state = self._checkpoint.state
        if state.output != index or not (state.written and state.written.stop):
            return None, Written(0, 0)
        if self._job.stems and not output.target.is_staged(self._work):  # published since
            return None, Written(0, 0)
        try:
            writer = writer_for(output.target).reopen(output.target, self._work, layout)
            if is_intact(writer, state.written):
                return writer, state.written
        except RunError:
            raise  # the store did not answer, which says nothing of what it holds
        except Exception:  # whatever the damage, the remedy is the same
            pass
        self._observer.warn(
            f"The part of {output.target} that an earlier run wrote is damaged, so it was set "
            "aside and is written again."
        )
        self._checkpoint.save(written=None)
        return None, Written(0, 0)

    def _is_finished(self, output: Output, layout: Layout) -> bool:
        """Whether the output exists, and this model made it from this input."""
        with suppress(InputError):
            (found,) = open_input(paths.single(output.target.location), layout.name)
            if found.notes or (found.shape, found.dtype) != (layout.shape, layout.dtype):
                return False
            if output.target.suffix == ".npy":
                return self._passes_spot_check(found, output)
            return all(
                found.stamp.get(key) == layout.attributes[key] for key in ("model_id", "input_id")
            )
        return False

    def _passes_spot_check(self, found: Source, output: Output) -> bool:
        """`.npy` has no room for a stamp: it must be newer than its input, and begin alike."""
        arrived = max((watched.place.arrived() for watched in output.rows.watched()), default=0)
        if arrived > next(found.watched[0].place.walk()).modified_ns:
            return False
        if not output.rows.rows:
            return True
        source = output.rows.sources[0]
        rows = min(source.band_rows(self._affine.tile_rows), source.shape[0], _ROWS_SPOT_CHECKED)
        expected = self._affine.apply(source.head(rows))
        tolerance = max(2 * float(np.finfo(found.dtype).eps), 1e-10) * np.abs(expected).max(axis=0)
        return not (np.abs(found.head(rows) - expected) > tolerance).any()
