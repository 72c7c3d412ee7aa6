"""Turning a job's outputs into pass 2's work: which are finished, resumed or new."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from streampca.core.affine import AffineMap
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.job import Job, Output
from streampca.engine.mapping_pass import Delivery, chunk_rows
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.outputs.filling import Written, is_intact
from streampca.outputs.publishing import remove, writing
from streampca.outputs.writers import Layout, Writer, writer_for
from streampca.sources import paths
from streampca.sources.opening import open_input
from streampca.sources.places import fingerprint
from streampca.sources.source import Source
from streampca.version import __version__

_ROWS_SPOT_CHECKED = 16


class Deliveries:
    def __init__(
        self,
        job: Job,
        affine: AffineMap,
        model_id: str,
        work: Path,
        checkpoint: Checkpoint,
        observer: Observer,
    ) -> None:
        self._job, self._affine, self._model_id = job, affine, model_id
        self._work, self._checkpoint, self._observer = work, checkpoint, observer

    def unfinished(self, before_publishing: Callable[[], None]) -> list[Delivery]:
        """Refuses, before any is written, an output that exists and may not be replaced."""
        deliveries = []
        for output in self._job.outputs():
            layout = self._layout(output)
            if self._is_finished(output, layout):
                continue
            output.target.check_replaceable(self._job.options.overwrite)
            writer = writer_for(output.target)(output.target.staged(self._work), layout)
            written = self._written_earlier(output, writer)
            deliveries.append(
                Delivery(
                    name=str(output.target),
                    rows=output.rows,
                    written=written,
                    open=writer.reopen if written.stop else partial(_create, output, writer),
                    publish=partial(self._publish, output, before_publishing),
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

    def _publish(self, output: Output, before: Callable[[], None], written: Written) -> None:
        output.rows.check_unchanged()
        if not self._job.output_per_input:  # there, each output's own stamp says that it is done
            self._checkpoint.save(output=str(output.target), written=written)
        before()
        output.target.publish(self._work)

    def _written_earlier(self, output: Output, writer: Writer) -> Written:
        state = self._checkpoint.state
        if state.output != str(output.target) or state.written is None:
            return Written(0, 0)
        with suppress(Exception):  # whatever the damage, the remedy is the same
            if is_intact(writer.reopen(), state.written):
                return state.written
        self._observer.warn(
            f"The part of {output.target} that an earlier run wrote is damaged, so it was set "
            "aside and is written again."
        )
        self._checkpoint.save(output=None, written=None)
        return Written(0, 0)

    def _is_finished(self, output: Output, layout: Layout) -> bool:
        if not output.target.exists():
            return False
        if not self._job.output_per_input:
            # Only if the last run was killed between publishing it and cleaning up.
            state = self._checkpoint.state
            whole = state.written is not None and state.written.stop == layout.shape[0]
            if not whole or output.target.is_staged(self._work):
                return False
        try:
            (found,) = open_input(paths.single(output.target.address), layout.name)
        except InputError:
            return False
        if found.notes or (found.shape, found.dtype) != (layout.shape, layout.dtype):
            return False
        if output.target.suffix == ".npy":
            return self._passes_spot_check(found, output)
        return all(
            found.stamp.get(key) == layout.attributes[key] for key in ("model_id", "input_id")
        )

    def _passes_spot_check(self, found: Source, output: Output) -> bool:
        """`.npy` has no room for a stamp: it must be newer than its input, and begin alike."""
        inputs = (seen.place for source in output.rows.sources for seen in source.watched)
        written_at = found.watched[0].place.modified()
        if any(place.modified() > written_at for place in inputs):
            return False
        if not output.rows.rows:
            return True
        source = next(piece.source for piece in output.rows.pieces if piece.rows)
        rows = min(source.band_rows(self._affine.tile_rows), source.shape[0], _ROWS_SPOT_CHECKED)
        expected = self._affine.apply(source.head(rows))
        tolerance = max(4 * float(np.finfo(found.dtype).eps), 1e-12) * np.nanmax(np.abs(expected))
        return np.allclose(found.head(rows), expected, rtol=0, atol=tolerance, equal_nan=True)


def _create(output: Output, writer: Writer) -> Writer:
    with writing(output.target):
        remove(writer.path)
        return writer.create()
