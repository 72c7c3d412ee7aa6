"""Where scores go: one output, or one for each input.

An output that exists is skipped if it is just what the job would write. Any other is resumed, or
written from the start.
"""

import csv
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.opening import Input, bind_input
from streampca.bind.prepared import PreparedRows
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.labels.columns import Grid, along_one_axis
from streampca.core.labels.labels import Labels
from streampca.core.model.affine import AffineMap
from streampca.engine.passes.mapping import Delivery, mapped_tiles
from streampca.engine.runner import Runner
from streampca.errors import InputError, RunError
from streampca.findings import Finding, finding
from streampca.io.objects import log_reader_of
from streampca.io.sources.source import Source
from streampca.io.sources.stack import Stack
from streampca.io.writers.writer import Headings, Layout, Writer, Written, is_intact, writer_for
from streampca.options.parsing import flag
from streampca.options.readers import PathLike
from streampca.options.table import CARRYING, Options
from streampca.storage import paths
from streampca.storage.disk import Scratch, remove, writing
from streampca.storage.paths import input_places
from streampca.storage.places import LocalPlace, Place, folders_in, partition_in
from streampca.storage.stamps import has_stamp, stamp
from streampca.storage.targets import Target, target_named

STEM = "{stem}"

_WITHOUT_FLOAT16 = {".nc": "NetCDF", ".h5ad": "for scanpy"}


@dataclass(frozen=True)
class Output:
    """One file or store to write, with the rows that go into it."""

    target: Target
    rows: Stack
    labels: Sequence[Labels]
    grid: Grid | None  # of the rows' sample axes, if there are several
    is_unfolded: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in which it stores its rows."""
        return self.grid.shape if self.grid and self.is_unfolded else (self.rows.rows,)


@dataclass(frozen=True)
class Destination:
    """The output's name as the user gave it, and a stem for each input if it has `STEM`."""

    target: Target
    stems: Sequence[str] = ()

    @classmethod
    def named(cls, output: PathLike, options: Options) -> "Destination":
        """Refuse a name whose format cannot be written, or cannot hold what the options ask."""
        target = target_named(output)
        holds_measures = writer_for(target).holds_labels
        if (name := _WITHOUT_FLOAT16.get(target.suffix)) and options.dtype == "float16":
            raise InputError(f"{target} is {name}, which has no float16. Choose another --dtype.")
        if STEM in str(target).removesuffix(target.name):
            raise InputError(f"{target} has {STEM} in a folder's name. Put it in the file's name.")
        if options.given(["confidence"]) and not (options.diagnostics or options.report):
            raise InputError("--confidence is for --diagnostics. Give that too, or drop it.")
        if options.color_by and not options.report:
            raise InputError("--color-by is for --report. Give that too, or give --carry instead.")
        if options.unfold and not writer_for(target).holds_axes:
            raise InputError(
                f"{target} is a table, which --unfold cannot give more axes. Choose another "
                "format, such as .nc or .zarr."
            )
        for name in ("diagnostics", *CARRYING):
            if getattr(options, name) and not holds_measures:
                raise InputError(
                    f"{target} has no room for {flag(name)}. Choose another format, such as .h5."
                )
        return cls(target)

    def for_inputs(self, items: Sequence[Input]) -> "Destination":
        """Take the stems from the inputs' names, if there is to be an output for each."""
        if STEM not in self.target.name:
            return self
        places = [item for item in items if isinstance(item, Place)]
        if len(places) < len(items):
            raise InputError(
                f"{self.target} needs the inputs' names, and arrays have none. Give paths."
            )
        consequence = "so they would share an output. Rename them, or run them apart."
        paths.check_stems_differ(((place.known_as, place) for place in places), consequence)
        folders = "" if any(each.below for each in places) else self.target.folders
        target = replace(self.target, folders=folders, makes_folder=True)
        return Destination(target, [place.known_as for place in places])

    def without_empty(self, items: Sequence[Input], kept: Sequence[Input]) -> "Destination":
        """Leave out the stems of those of its inputs that were not `kept`."""
        ids = set(map(id, kept))
        return replace(self, stems=list(compress(self.stems, (id(each) in ids for each in items))))

    def model_target(self) -> Target:
        """Name the model after the scores. Other tools would trip over it inside a dataset."""
        name = self.target.name[: -len(self.target.suffix)]
        if self.target.folders is None or name != STEM:
            return self.target.sibling(f"{name.replace(STEM, 'scores')}.model.h5")
        return self.target.beside_folder(".model.h5") or self.target.sibling("_scores.model.h5")

    def leftover_notes(self, data: Any, found: Sequence[Input]) -> list[Finding]:
        """Doubt other outputs in the partitions that it writes, and any in those that are gone.

        `found` has all the inputs in `data`, with any that conditions leave out.
        """
        if self.target.folders is None or self.target.name != STEM + self.target.suffix:
            return []
        try:
            parts = input_places(self.target.sibling(".").location.removesuffix("/."))
        except InputError:
            return []
        own, folders = set(self.stems), set(map(folders_in, self.stems))
        alike = (each for each in parts if str(each).endswith(self.target.suffix))
        foreign = [each for each in alike if each.known_as not in own]
        others = [each for each in foreign if folders_in(each.below) in folders]
        others += _in_dropped_partitions(foreign, data, found)
        return [finding("old-outputs", outputs=wording.some(others, 3))] if others else []

    @property
    def targets(self) -> list[Target]:
        target, parts = self.target, (stem.rpartition("/") for stem in self.stems)
        names = (
            folders + slash + target.name.replace(STEM, stem) for folders, slash, stem in parts
        )
        return list(map(target.sibling, names)) or [target]

    @property
    def workers_write(self) -> bool:
        """Whether workers on other machines can write their results themselves."""
        has_own_files = bool(self.stems) and self.target.works_in_place
        return has_own_files or writer_for(self.target).distributed

    def outputs(self, rows: PreparedRows) -> list[Output]:
        output = partial(Output, is_unfolded=rows.options.unfold)
        if rows.options.unfold:
            self._check_unfoldable(rows)
        if not self.stems:
            return [output(self.target, rows.stack, rows.labels(), rows.grid)]
        targets = self.targets
        labels = map(_without_keys, rows.labels_of_parts(), targets)
        return list(map(output, targets, rows.parts(), labels, rows.grids_of_parts()))

    def _check_unfoldable(self, rows: PreparedRows) -> None:
        tables = [each.row_table for each in rows.opened]
        for table in tables:
            if table.dimensions[1:] and not table.grid:
                raise InputError(
                    f"The rows that --where keeps of {table.owner} do not fill a box of its "
                    "sample axes, so --unfold has no shape for them. Leave them out "
                    "with --row-mask, which keeps their places."
                )
        grids = {str(each.grid or "flat rows"): None for each in tables if each.count}
        if not (self.stems or rows.grid or set(grids) <= {"flat rows"}):
            raise InputError(
                f"--unfold stacks the inputs along their first sample axis, and they differ in the "
                f"others: {wording.some(list(grids), 3)}. Put {STEM} in the output's name."
            )

    def _unfolding_notes(self, rows: PreparedRows) -> list[Finding]:
        if not any(each.row_table.grid for each in rows.opened):
            return [finding("idle-unfold", input=rows.inputs.name)]
        grid = rows.grid if rows.opened[1:] and not self.stems else None
        return [
            finding("labels.unfolded", label=each.name, output=self.target)
            for each in rows.labels()
            if grid and each.name in grid.dimensions and not along_one_axis(each, grid)
        ]

    def label_notes(self, rows: PreparedRows) -> list[Finding]:
        """Return warnings about row labels that cannot be written as the inputs have them."""
        labels = [each for own in rows.written_labels for each in own]
        written = {each.name for each in (labels if self.stems else rows.labels())}
        notes = self._unfolding_notes(rows) if rows.options.unfold else []
        if not writer_for(self.target).holds_labels:
            note = finding("labels.no-room", output=self.target)
            return [*notes, note] if rows.options.id_column and written else notes
        if lost := sorted({each.name for each in labels} - written):
            notes.append(finding("labels.partial", labels=wording.some(lost)))
        units = {each.attributes.get("units", "") for each in labels}
        undecoded = sorted(unit for unit in units if " since " in unit)
        if undecoded and len(rows.opened) > 1 and not self.stems:
            notes.append(finding("labels.undated", units=wording.some(undecoded, 3)))
        return notes


def _in_dropped_partitions(outputs: list[Place], data: Any, found: Sequence[Input]) -> list[Place]:
    """Return the outputs in partitions that a dataset, which was given whole, has no longer.

    A glob, or the folder of one partition, says nothing of the others.
    """

    def layout(part: Place) -> tuple[object, ...]:
        return part.below.count("/"), *partition_in(part.below)

    places = [each for each in found if isinstance(each, Place)]
    folders = {folders_in(each.below) for each in places}
    if not (outputs := [each for each in outputs if folders_in(each.below) not in folders]):
        return []
    given = data if isinstance(data, list | tuple) else [data]
    names = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    wholes = {p.address for n in names if paths.fixed_part(n) is None for p in paths.expand(n)}
    are_tables = all(map(log_reader_of, given))
    layouts = {layout(each) for each in places if are_tables or each.dataset in wholes}
    return [each for each in outputs if layout(each) in layouts]


def _without_keys(labels: Sequence[Labels], target: Target) -> list[Labels]:
    """Leave out the labels that an output's folders spell, which its readers add from there."""
    keys = partition_in(target.folders or "")
    return [each for each in labels if each.name not in keys]


_WITHOUT_IDS = (".npy", ".csv")  # whose formats have no room for ids

# This returns the rows from a start up to a stop, which follow those of the last call.
_Next = Callable[[int, int], Array]

_CELLS_AT_ONCE = 1 << 15


def is_finished(output: Output, layout: Layout, affine: AffineMap) -> bool:
    """Tell whether the output exists, and this model made it whole from this input."""
    with suppress(InputError, OSError, ValueError, csv.Error):
        place = output.target.place
        path = place.path if isinstance(place, LocalPlace) else None
        is_vouched_for = bool(path and has_stamp(path, stamp_text(layout)))
        if output.target.suffix in _WITHOUT_IDS:
            if _is_older_than_its_input(place, output):
                return False
        else:
            ids = _stored(place, layout, output.target.suffix).stamp
            if any(ids.get(key) != layout.attributes[key] for key in ("model_id", "input_id")):
                return False
            # A copy has no stamp, and so is checked. An object is only ever replaced whole.
            is_vouched_for = not path or (
                is_vouched_for and not _is_older_than_its_input(place, output)
            )
        if not is_vouched_for:
            _check_rows(place, output, layout, affine)
            if path:
                stamp(path, stamp_text(layout))
        return True
    return False


def stamp_text(layout: Layout) -> str:
    return "{model_id} {input_id}".format_map(layout.attributes)


def _stored(place: Place, layout: Layout, suffix: str) -> Source:
    """Open an output's values, or raise `ValueError` unless they are whole and fit the layout."""
    axes = {"sample_axes": tuple(range(len(layout.samples)))} if layout.samples[1:] else {}
    bound = bind_input(place, Spec(Options().updated(axes), fallback=f"/{layout.name}"))
    rows, columns = layout.shape
    # A table starts with its labels, and ends with any diagnostics.
    extra = bound.columns.total - columns - (len(layout.limits) if bound.is_table else 0)
    if bound.row_table.count != rows or extra < 0 or (extra and not bound.is_table):
        raise ValueError("it has another shape")
    found = bound.values.read(np.arange(columns) + extra, (), Scratch.none()).sources[0]
    dtype = np.promote_types(layout.dtype, "f4") if suffix == ".parquet" else layout.dtype
    if found.notes or found.dtype != dtype:
        raise ValueError("it has another type, or missing chunks")
    return found


def _is_older_than_its_input(place: Place, output: Output) -> bool:
    arrived = max((watched.place.arrived() for watched in output.rows.watched()), default=0)
    return arrived > max((entry.modified_ns for entry in place.walk()), default=0)


def _check_rows(place: Place, output: Output, layout: Layout, affine: AffineMap) -> None:
    """Compute all the rows again, and raise `ValueError` unless the output has them."""
    opened = _csv_rows if output.target.suffix == ".csv" else _array_rows
    with opened(place, output, layout) as read:
        for first, records in mapped_tiles(output.rows, affine):
            if not _are_close(read(first, first + len(records)), records, layout):
                raise ValueError("it has other values")


@contextmanager
def _array_rows(place: Place, output: Output, layout: Layout) -> Iterator[_Next]:
    yield _stored(place, layout, output.target.suffix).read_once


@contextmanager
def _csv_rows(place: Place, output: Output, layout: Layout) -> Iterator[_Next]:
    """Read the numbers of a CSV file, and raise `ValueError` if it is cut short or goes on."""
    width = layout.shape[1] + len(layout.limits)

    def read(start: int, stop: int) -> Array:
        values, step = np.empty((stop - start, width)), max(_CELLS_AT_ONCE // width, 1)
        for part in np.split(values, range(step, len(values), step)):
            cells = [row[len(output.labels) :] for row in islice(rows, len(part))]
            part[...] = np.array(cells, float).reshape(part.shape)
        return values

    with place.open() as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        is_whole, _ = file.read(1) == b"\n", file.seek(0)
        rows = csv.reader(io.TextIOWrapper(file, "utf-8", newline=""))
        names = next(rows, [])
        own = [name.lstrip("'").rstrip("_") for name in names[: len(output.labels)]]
        is_alike = own == [each.name.lstrip("'").rstrip("_") for each in output.labels]
        if not (is_whole and is_alike and names[len(own) + layout.shape[1] :] == [*layout.limits]):
            raise ValueError("it is cut short, or has other columns")
        yield read
        if next(rows, None):
            raise ValueError("it has more rows")


def _are_close(found: Array, records: Array, layout: Layout) -> bool:
    """Compare with freshly mapped rows, allowing for the rounding of another kernel."""
    expected = np.column_stack([records[name] for name in layout.arrays])
    sizes = np.abs(np.nan_to_num(expected)).max(axis=0)
    values = sizes[: layout.shape[1]]
    tolerance = 1e-10 * sizes
    tolerance[: len(values)] += float(np.finfo(layout.dtype).eps) * values
    tolerance[len(values) :] += 1e-10 * (values @ values)  # SPE is a difference of such squares
    tolerance += float(np.finfo(layout.dtype).smallest_subnormal)
    own = slice(found.shape[1])  # an array has any measures beside it
    close = np.isclose(found, expected[:, own], rtol=0, atol=tolerance[own], equal_nan=True)
    return bool(close.all())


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
        stamp(target.staged(work), stamp_text(layout))
        output.rows.check_unchanged()
        target.check_still_free(work, options.overwrite)
        before_publishing()
        target.publish(work)
        with writing(target):
            writer.clean_up()

    address = output.rows.sources[0].address if one_of_many else None
    written = resumed[1] if resumed else Written(0, 0)
    return Delivery(
        index, str(target), address, output.rows, written, open_writer, publish, headings
    )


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
    runner.observer.note(finding("damaged.output", output=target))
    checkpoint.save(written=None)
    return None
