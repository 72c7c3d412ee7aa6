"""Each output of a projection is either finished already, resumed, or written from the start."""

from collections.abc import Callable

from streampca.core.model.affine import AffineMap
from streampca.engine.passes.mapping import Delivery
from streampca.engine.runner import Runner
from streampca.errors import RunError
from streampca.io.writers.writer import Headings, Layout, Writer, Written, is_intact, writer_for
from streampca.options.table import Options
from streampca.scoring.destination import Output
from streampca.scoring.finished import is_finished, stamp_text
from streampca.storage.disk import remove, stamp, writing
from streampca.storage.targets import Target


def delivery_of(
    index: int,
    output: Output,
    layout: Layout,
    headings: Headings,
    *,
    affine: AffineMap,
    options: Options,
    one_of_many: bool,
    runner: Runner,
    before_publishing: Callable[[], None],
) -> Delivery | None:
    """Return what is left to do for an output, or None if it is finished.

    An output that exists and may not be replaced is refused. `one_of_many` is whether the job has
    an output for each input.
    """
    target, checkpoint, work = output.target, runner.checkpoint, runner.checkpoint.work
    # If so, an earlier run of this job has passed the check, and may have begun to publish.
    ours, staged = checkpoint.state.has_written(index, layout.shape[0]), target.is_staged(work)
    may_skip = not staged if ours else one_of_many and not options.overwrite
    if may_skip and is_finished(output, layout, affine):
        return None
    if not (ours and staged):
        target.check_replaceable(options.overwrite)
    resumed = None
    if checkpoint.state.output == index and (staged or not one_of_many):  # or it was published
        resumed = _written_earlier(target, layout, runner)

    def open_writer() -> Writer:
        if resumed:
            return resumed[0]
        with writing(target):
            remove(target.staged(work))
            return writer_for(target).create(target, work, layout, headings)

    def publish(writer: Writer, written: Written) -> None:
        # Of many outputs, those published since the last checkpoint are known by their stamps.
        if not (one_of_many and target.works_in_place):
            checkpoint.save(output=index, written=written)
        with writing(target):
            writer.finish(headings)
        stamp(target.staged(work), stamp_text(layout))
        output.rows.check_unchanged()
        target.check_still_free(work, options.overwrite)
        before_publishing()
        target.publish(work)
        with writing(target):
            writer.clean_up()

    address = output.rows.sources[0].address if one_of_many else None
    written = resumed[1] if resumed else Written(0, 0)
    return Delivery(index, str(target), address, output.rows, written, open_writer, publish)


def _written_earlier(
    target: Target, layout: Layout, runner: Runner
) -> tuple[Writer, Written] | None:
    """Reopen the output that the checkpoint speaks of, if what it vouches for is intact."""
    checkpoint, written = runner.checkpoint, runner.checkpoint.state.written
    if not (written and written.stop):
        return None
    try:
        writer = writer_for(target).reopen(target, checkpoint.work, layout)
        if is_intact(writer, written):
            return writer, written
    except RunError:
        raise  # the store did not answer, which says nothing of what it holds
    except Exception:  # whatever the damage, the remedy is the same
        pass
    runner.observer.warn(
        f"The part of {target} that an earlier run wrote is damaged, so it was set aside and is "
        "written again."
    )
    checkpoint.save(written=None)
    return None
