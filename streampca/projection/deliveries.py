"""Turning a job's outputs into the mapping pass's work: which are finished, resumed or new."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from streampca.core.model.affine import AffineMap
from streampca.engine.job import Job, Output
from streampca.engine.passes.mapping import Delivery, chunk_rows, tiles_for
from streampca.engine.runner import Runner
from streampca.errors import RunError
from streampca.options.table import DIGESTED, accepted_by
from streampca.outputs.filling import Written, is_intact
from streampca.outputs.formats import writer_for
from streampca.outputs.writer import Headings, Layout, Writer
from streampca.projection.finished import is_finished
from streampca.storage.disk import remove, writing
from streampca.stored import fingerprint
from streampca.version import __version__


class Deliveries:
    def __init__(self, job: Job, affine: AffineMap, model_id: str, work: Path, runner: Runner):
        self._job, self._affine, self._model_id = job, affine, model_id
        self._work, self._checkpoint, self._observer = work, runner.checkpoint, runner.observer
        self._columns = job.columns_out(len(affine.bias))
        self._tiles = tiles_for(job.stack, len(affine.bias))
        self._options = job.options.changed(set(DIGESTED) & set(accepted_by("transform"))).items()

    def unfinished(self, before_publishing: Callable[[], None]) -> list[Delivery]:
        """Refuses, before any is written, an output that exists and may not be replaced."""
        deliveries = []
        for index, output in enumerate(self._job.outputs):
            layout = self._layout(output)
            # An earlier run of this job has passed the check, and may have begun to publish.
            ours = self._checkpoint.state.has_written(index, layout.shape[0])
            staged = output.target.is_staged(self._work)
            may_skip = not staged if ours else self._job.stems and not self._job.options.overwrite
            if may_skip and is_finished(output, layout, self._affine):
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
        inputs += [(None, digest)] if (digest := output.rows.row_info_digest()) else []
        grid, monitor = self._columns.grid, self._affine.monitor
        return Layout(
            name="data" if inverse else "scores",
            column_dimension="column" if inverse else "component",
            shape=(output.rows.rows, columns),
            cells=grid.shape if grid and not self._columns.names else (columns,),
            dtype=dtype,
            chunk_rows=chunk_rows(output.rows, self._tiles, self._job.row_bytes_out(columns)),
            attributes={
                "streampca_version": __version__,
                "model_id": self._model_id,
                "input_id": fingerprint([*enumerate(inputs), *self._options, dtype.name]),
            },
            limits=monitor.limits if monitor else {},
            confidence=monitor.confidence if monitor else None,
        )

    def _open(self, output: Output, layout: Layout, resumed: Writer | None) -> Writer:
        if resumed:
            return resumed
        with writing(output.target):
            remove(output.target.staged(self._work))
            return writer_for(output.target).create(
                output.target, self._work, layout, self._headings(output)
            )

    def _headings(self, output: Output) -> Headings:
        job = self._job
        return Headings(output.labels, self._columns, job.verb == "inverse", job.inputs.are_lists)

    def _publish(
        self,
        index: int,
        output: Output,
        before: Callable[[], None],
        writer: Writer,
        written: Written,
    ) -> None:
        # Of many outputs, those published since the last checkpoint are known by their stamps.
        if not self._job.stems or not output.target.works_in_place:
            self._checkpoint.save(output=index, written=written)
        with writing(output.target):
            writer.finish(self._headings(output))
        output.rows.check_unchanged()
        before()
        output.target.publish(self._work)
        with writing(output.target):
            writer.clean_up()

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
