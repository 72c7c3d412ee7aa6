"""With `--sample-axes 1`, each column of numbers in a table is a sample, and each row a feature.

The features' names must be known before anything else, so the table is read once for those alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, zeros
from streampca.core.labels.labels import TEXT, Labels, are_present, as_numbers
from streampca.errors import InputError
from streampca.io.conventions.annotated import Annotations, array_matrix
from streampca.io.readers.limits import check_shape
from streampca.io.readers.matrix import ROW_LABELS, Matrix, Reading, Rows, not_there
from streampca.io.sources.files import FlatSource
from streampca.io.sources.source import Source, split_rows
from streampca.storage.disk import Scratch, temporary_folder
from streampca.storage.places import LocalPlace

SAMPLE = "sample"  # the name of the row label that holds the table's column names

_VALUES_AT_ONCE = 1 << 20
_FEWEST_FOR_AN_AXIS = 8  # rows, below which numbers may run one way by chance
_ABOUT_GENES = ("start", "end", "length", "width", "strand", "chr")  # as featureCounts writes


def turned_matrix(
    name: str,
    names: Sequence[str],
    others: Mapping[int, str],
    read: Callable[[Array, Sequence[int], Scratch], Rows],
    reading: Reading,
) -> Matrix:
    """Describe a table with the columns `names`, of which `others` hold no numbers."""
    options, ids = reading.options, reading.options.id_column
    numbers = [at for at in range(len(names)) if at not in others and names[at] != ids]
    if not numbers:
        raise InputError(f"{name} has no columns of numbers. Check that it is the right file.")
    wanted = {ids, *reading.named, *reading.compared}
    trailing = [at for at in numbers[1:][-1:] if not names[at]]  # as where lines end in a comma
    texts = [at for at, holds in others.items() if holds in ("text", ROW_LABELS)]
    places = sorted(
        {*texts, *trailing, numbers[0], *(at for at, each in enumerate(names) if each in wanted)}
    )
    labels, count = _labels(
        name, partial(read, np.array(numbers[:1]), places), len(numbers), reading
    )

    if trailing and not are_present(labels.pop("").values()).any():
        numbers.pop()

    naming = [each for each in (ids, *labels) if each in labels and each != names[numbers[0]]]
    if ids and ids not in labels and "id_column" not in reading.inherited:
        raise not_there("id_column", ids, f"{name} has no column", names)
    notes = []
    if not naming and _is_an_axis(labels[names[numbers[0]]], options.decimal):
        naming = [names[numbers[0]]]
        note = (
            f"{name}: its first column only rises or falls, so it is taken to name the features. "
            "If it is a sample, put a column of names before it."
        )
        notes.append(wording.with_row_details(note, f"{naming[0]!r} only rises or falls"))
    elif not naming and _could_be_ids(labels[names[numbers[0]]], options.decimal):
        note = (
            f"{name} has no column of names, so its first counts as a sample. If it names the "
            "features, give it to --id-column."
        )
        notes.append(wording.with_row_details(note, f"{names[numbers[0]]!r} counts as a sample"))
    samples = [at for at in numbers if names[at] not in (*naming[:1], *wanted)]
    if suspects := [names[at] for at in samples if names[at].lower() in _ABOUT_GENES]:
        leaving_out = f"{SAMPLE}!={','.join(suspects)}"
        remedy = f"If they are none, give --where {leaving_out!r}."
        note = f"{name}: {wording.some(suspects)} count as samples. {remedy}"
        notes += [] if SAMPLE in reading.compared else [note]

    axis = naming[0] if naming and naming[0] not in ("", SAMPLE) else "feature"
    along = {key: replace(each, dimensions=(axis,)) for key, each in labels.items()}
    own = Labels.of(SAMPLE, np.array([names[at] for at in samples], TEXT), dimensions=(SAMPLE,))
    features = [_as_coordinate(along[each], axis, options.decimal) for each in naming[:1]]
    about = Annotations(
        dimensions=(axis, SAMPLE),
        sample_axis=1,
        coordinates=[own, *features],
        find=lambda label, _: own if label == SAMPLE else along.get(label),
        findable=lambda: list(along),
        notes=tuple(notes),
    )

    def convert(scratch: Scratch) -> Source:
        return _transposed(read(np.array(samples), [], scratch).sources, scratch)

    how = replace(reading, options=options.updated({"id_column": None, "sample_axes": None}))
    matrix = array_matrix(name, (count, len(samples)), about, lambda _: convert, how)
    return replace(matrix, is_turned=True, has_usual_axes=False)


def _labels(
    name: str, read: Callable[[Scratch], Rows], samples: int, reading: Reading
) -> tuple[dict[str, Labels], int]:
    """Return the labels that `read` gives, in memory, and the number of the table's rows."""
    with temporary_folder() as folder:
        rows = read(Scratch(folder, lambda *_: 1))
        check_shape(name, samples, rows.count, reading.options)
        return {each.name: Labels.of(each.name, each.values()) for each in rows.labels}, rows.count


def _is_an_axis(labels: Labels, decimal: str) -> bool:
    steps = np.diff(as_numbers(labels.values(), decimal))
    return len(steps) + 1 >= _FEWEST_FOR_AN_AXIS and bool((steps > 0).all() or (steps < 0).all())


def _could_be_ids(labels: Labels, decimal: str) -> bool:
    numbers = as_numbers(labels.values(), decimal)
    return bool((numbers % 1 == 0).all()) and 2 * len(np.unique(numbers)) > len(numbers)


def _as_coordinate(labels: Labels, axis: str, decimal: str) -> Labels:
    """Return the features' names, as numbers if they are such, like wavelengths."""
    values = labels.values()
    if values.dtype == TEXT and not np.isnan(numbers := as_numbers(values, decimal)).any():
        values = numbers
    if values.dtype.kind in "iuf" and not _is_an_axis(
        labels, decimal
    ):  # ids, to be matched by name
        values = labels.as_text(labels.values())
    return Labels.of(axis, values, dimensions=(axis,))


def _transposed(sources: Sequence[Source], scratch: Scratch) -> Source:
    """Return the transpose of stacked sources, which is a column-major file of the same bytes."""
    first, width = sources[0], sources[0].shape[1]
    common = first.common_fields(shape=(width, sum(each.shape[0] for each in sources)), chunks=None)
    if isinstance(first, FlatSource) and first.order == "C" and not sources[1:]:
        return replace(first, **common, order="F")
    path = scratch.new_folder() / "values"
    with path.open("wb") as file:
        for source in sources:
            step = min(source.read_rows(max(_VALUES_AT_ONCE // width, 1)), max(source.shape[0], 1))
            needed = source.buffer_bytes(step) + source.library_bytes(step) + 8 * step * width
            scratch.reserve(source.name, needed, 1)
            buffer = zeros((source.buffer_bytes(step),), np.uint8)
            reads = [(rows, source.all_columns) for rows in split_rows(0, source.shape[0], step)]
            with source.open(reads) as read:
                for each in reads:
                    file.write(np.ascontiguousarray(read(*each, buffer), first.dtype).data)
    return FlatSource(**common, place=LocalPlace.of(path), offset=0, order="F")
