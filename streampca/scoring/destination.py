"""A `Destination` names where a projection writes: one output, or one for each input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

from streampca import wording
from streampca.bind.opening import Input
from streampca.bind.prepared import PreparedRows
from streampca.core.labels.columns import Grid, along_one_axis
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.io.sources.stack import Stack
from streampca.io.writers.writer import writer_for
from streampca.options.parsing import flag
from streampca.options.readers import PathLike
from streampca.options.table import CARRYING, Options
from streampca.storage import paths
from streampca.storage.paths import input_places
from streampca.storage.places import Place, folders_in, partition_in
from streampca.storage.targets import Target, target_named

STEM = "{stem}"


@dataclass(frozen=True)
class Output:
    """An output is one file or store to write, with the rows that go into it."""

    target: Target
    rows: Stack
    labels: Sequence[Labels]
    grid: Grid | None  # of the rows' sample axes, if there are several
    is_unfolded: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """This is the shape in which it stores its rows."""
        return self.grid.shape if self.grid and self.is_unfolded else (self.rows.rows,)


@dataclass(frozen=True)
class Destination:
    """A destination is the name that the user gave, and a stem for each input if it has `STEM`."""

    target: Target
    stems: Sequence[str] = ()

    @classmethod
    def named(cls, output: PathLike, options: Options) -> "Destination":
        """Refuse a name whose format cannot be written, or cannot hold what the options ask."""
        target = target_named(output)
        holds_measures = writer_for(target).holds_labels
        if target.suffix == ".nc" and options.dtype == "float16":
            raise InputError(f"{target} is NetCDF, which has no float16. Choose another --dtype.")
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
        target = (
            replace(self.target, folders="") if any(each.below for each in places) else self.target
        )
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

    def leftover_notes(self) -> list[str]:
        """Warn of other parts in the partitions that it writes, as a rewritten input leaves."""
        if self.target.folders is None or self.target.name != STEM + self.target.suffix:
            return []
        try:
            parts = input_places(self.target.sibling(".").location.removesuffix("/."))
        except InputError:
            return []
        own, folders = set(self.stems), set(map(folders_in, self.stems))
        alike = (each for each in parts if str(each).endswith(self.target.suffix))
        others = [
            each for each in alike if folders_in(each.below) in folders and each.known_as not in own
        ]
        note = (
            f"No input of this run is behind {wording.some(others, 3)}, which a reader of the "
            "folder takes too. If a partition was written anew, delete its old outputs."
        )
        return [note] if others else []

    @property
    def targets(self) -> list[Target]:
        target, parts = self.target, (stem.rpartition("/") for stem in self.stems)
        names = (
            folders + slash + target.name.replace(STEM, stem) for folders, slash, stem in parts
        )
        return list(map(target.sibling, names)) or [target]

    @property
    def workers_write(self) -> bool:
        """This is whether workers on other machines can write their results themselves."""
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

    def _unfolding_notes(self, rows: PreparedRows) -> list[str]:
        if not any(each.row_table.grid for each in rows.opened):
            return [f"The rows of {rows.inputs.name} fill no grid, so --unfold does nothing."]
        grid = rows.grid if rows.opened[1:] and not self.stems else None
        return [
            f"The inputs differ in {each.name}, so {self.target} has it for each row, "
            f"as {each.name}_."
            for each in rows.labels()
            if grid and each.name in grid.dimensions and not along_one_axis(each, grid)
        ]

    def label_notes(self, rows: PreparedRows) -> list[str]:
        """Return warnings about row labels that cannot be written as the inputs have them."""
        labels = [each for own in rows.written_labels for each in own]
        written = {each.name for each in (labels if self.stems else rows.labels())}
        notes = self._unfolding_notes(rows) if rows.options.unfold else []
        if not writer_for(self.target).holds_labels:
            note = f"{self.target} has no room for row labels. The other formats do."
            return [*notes, note] if rows.options.id_column and written else notes
        if lost := sorted({each.name for each in labels} - written):
            notes.append(
                f"Only some inputs have the row labels {wording.some(lost)}, so none are written."
            )
        units = {each.attributes.get("units", "") for each in labels}
        undecoded = sorted(unit for unit in units if " since " in unit)
        if undecoded and len(rows.opened) > 1 and not self.stems:
            notes.append(
                f"Times in {wording.some(undecoded, 3)} name no dates, so each input's own "
                "numbers label its rows."
            )
        return notes


def _without_keys(labels: Sequence[Labels], target: Target) -> list[Labels]:
    """Leave out the labels that an output's folders spell, which its readers add from there."""
    keys = partition_in(target.folders or "")
    return [each for each in labels if each.name not in keys]
