"""With `--sample-axes 1`, each column of numbers in a table is a sample, and each row a feature.

The features' names must be known before anything else, so the table is read once for those alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, takewhile

import numpy as np

from streampca import wording
from streampca.bind.axes import check_size
from streampca.bind.spec import Spec, not_there
from streampca.bind.tables import refuse_flaws
from streampca.core.arrays import Array, is_total, zeros
from streampca.core.labels.conditions import Sieve
from streampca.core.labels.labels import TEXT, Labels, are_present, as_numbers
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import FLAWS, NUMBERS, ROW_LABELS, Deferred, LabelledArray, Rows
from streampca.io.sources.files import FlatSource
from streampca.io.sources.source import Axes, Source, split_rows
from streampca.io.spelling import COUNTER
from streampca.storage.disk import Scratch, temporary_folder

SAMPLE = "sample"  # the name of the row label that holds the table's column names

_VALUES_AT_ONCE = 1 << 20
_FEWEST_FOR_AN_AXIS = 8  # rows, below which numbers may run one way by chance
_COUNTERS = "samples.counters"
_ABOUT_GENES = ("start", "end", "length", "width", "strand", "chr")  # as featureCounts writes


def turned(array: LabelledArray, spec: Spec) -> LabelledArray:
    """Describe a table as an array of its features by its samples."""
    name, names = array.name, [each.name for each in array.fields]
    others = {at: each.holds for at, each in enumerate(array.fields) if each.holds != NUMBERS}
    options, ids, read = (
        spec.options,
        spec.options.id_column,
        Deferred.of(array.open(Axes(array.shape))).read,
    )
    numbers = [at for at in range(len(names)) if at not in others and names[at] != ids]
    if not numbers:
        raise InputError(f"{name} has no columns of numbers. Check that it is the right file.")
    wanted = {ids, *spec.named, *spec.compared}
    trailing = [at for at in numbers[1:][-1:] if not names[at]]  # as where lines end in a comma
    texts = [at for at, holds in others.items() if holds in ("text", ROW_LABELS)]
    places = sorted(
        {*texts, *trailing, numbers[0], *(at for at, each in enumerate(names) if each in wanted)}
    )
    # Text is not parsed in a sample that is left out. Another stands in for it, and is dropped.
    is_text = bool(array.table and array.table.is_text)
    parsed = _passing(numbers, names, spec) if is_text else numbers
    labels, count = _labels(name, partial(read, np.array(parsed[:1]), places), len(numbers), spec)

    if trailing and not are_present(labels.pop("").values()).any():
        numbers.pop()

    naming = [each for each in (ids, *labels) if each in labels and each != names[numbers[0]]]
    if ids and ids not in labels and "id_column" not in spec.inherited:
        raise not_there("id_column", ids, f"{name} has no column", names)
    notes = []
    if not naming and _is_an_axis(labels[names[numbers[0]]], options.decimal):
        naming = [names[numbers[0]]]
        notes.append(finding("feature-axis", f"{naming[0]!r} only rises or falls", input=name))
    elif not naming and _could_be_ids(labels[names[numbers[0]]], options.decimal):
        quoting = f"{names[numbers[0]]!r} counts as a sample"
        notes.append(finding("id-column.turned", quoting, input=name, first=names[numbers[0]]))
    samples = [at for at in numbers if names[at] not in (*naming[:1], *wanted)]
    if suspects := [names[at] for at in samples if names[at].lower() in _ABOUT_GENES]:
        leaving_out = f"{SAMPLE}!={','.join(suspects)}"
        spelt = wording.some(suspects)
        note = finding("samples.annotation", input=name, columns=spelt, condition=leaving_out)
        notes += [] if SAMPLE in spec.compared else [note]

    axis = naming[0] if naming and naming[0] not in ("", SAMPLE) else "feature"
    along = {key: replace(each, dimensions=(axis,)) for key, each in labels.items()}
    own = Labels.of(SAMPLE, np.array([names[at] for at in samples], TEXT), dimensions=(SAMPLE,))
    is_chosen = options.columns or options.exclude or spec.wanted or axis in spec.compared
    if naming and not is_chosen:
        notes += _counter_notes(name, labels[naming[0]])
    features = [_as_coordinate(along[each], axis, options.decimal) for each in naming[:1]]

    def convert(scratch: Scratch) -> list[Source]:
        is_parsed = np.isin(samples, parsed)
        rows = read(np.where(is_parsed, samples, samples[is_parsed.argmax()]), [], scratch)
        refuse_flaws(rows.labels)
        source = _transposed(rows.sources, scratch)
        own_notes = [each for each in source.notes if each.key != _COUNTERS]
        if not (is_text or is_chosen) and _ends_in_totals(source):  # a parser of text has looked
            own_notes.append(finding("samples.totals", input=name))
        return [replace(source, notes=tuple(own_notes))]

    return LabelledArray(
        name=name,
        shape=(count, len(samples)),
        open=lambda axes: Deferred.converting(convert),
        dimensions=(axis, SAMPLE),
        coordinates=[own, *features],
        sample_axis=1,
        find=lambda label, _: own if label == SAMPLE else along.get(label),
        findable=lambda: list(along),
        notes=tuple(notes),
        is_one_of_several=array.is_one_of_several,
        place=array.place,
    )


def _passing(places: list[int], names: Sequence[str], spec: Spec) -> list[int]:
    """Return those of the samples at `places` that meet the conditions on their names."""
    labels = Labels.of(SAMPLE, np.array([names[at] for at in places], TEXT))
    passes = np.ones(len(places), bool)
    for each in spec.options.conditions:
        if each.name == SAMPLE:
            passes &= Sieve(each).passes(labels.values(), labels, "the table")
    return list(compress(places, passes)) or places


def _counter_notes(name: str, features: Labels) -> list[Finding]:
    """Doubt the features with which HTSeq closes its counts."""
    last = np.ma.compressed(features.values()).tolist()[::-1]
    counters = list(takewhile(lambda each: COUNTER.fullmatch(str(each)), last))[::-1]
    note = finding(_COUNTERS, input=name, names=wording.some(counters), count=len(counters))
    return [note] if counters else []


def _ends_in_totals(turned: Source) -> bool:
    """Tell whether the last feature is the sum of the others, in the first samples."""
    rows = min(turned.shape[0], max(_VALUES_AT_ONCE // turned.shape[1], 1))
    values = np.asarray(turned.read_once(0, rows), np.float64)
    with np.errstate(all="ignore"):
        return turned.shape[1] > 3 and is_total(values[:, -1], np.nansum(values, axis=1))


def _labels(
    name: str, read: Callable[[Scratch], Rows], samples: int, spec: Spec
) -> tuple[dict[str, Labels], int]:
    """Return the labels that `read` gives, in memory, and the number of the table's rows."""
    with temporary_folder() as folder:
        rows = read(Scratch(folder, lambda *_: 1))
        count = sum(source.shape[0] for source in rows.sources)
        check_size(name, samples, count, spec.options)
        labels = (each for each in rows.labels if each.name != FLAWS)
        return {each.name: Labels.of(each.name, each.values()) for each in labels}, count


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

    def blocks() -> Iterator[Array]:
        for source in sources:
            step = min(source.read_rows(max(_VALUES_AT_ONCE // width, 1)), max(source.shape[0], 1))
            needed = source.buffer_bytes(step) + source.library_bytes(step) + 8 * step * width
            scratch.reserve(source.name, needed, 1)
            buffer = zeros((source.buffer_bytes(step),), np.uint8)
            reads = [(rows, source.all_columns) for rows in split_rows(0, source.shape[0], step)]
            with source.open(reads) as read:
                yield from (np.asarray(read(*each, buffer), first.dtype) for each in reads)

    if isinstance(first, FlatSource) and first.order == "C" and not sources[1:]:
        flat = first
    else:
        (flat,) = copy_to_scratch(blocks(), width, scratch, first.name)
    return replace(flat, **common, order="F")
