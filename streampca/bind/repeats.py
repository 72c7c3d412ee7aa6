"""The search for times and ids that recur among the inputs, and so count some rows twice.

Each row's labels are hashed. Past some number of rows only the smallest hashes are kept, which are
those of the same labels in every input, along with the hashes of each input's first and last rows.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from streampca import wording
from streampca.bind.ahead import labels_in_flight, read_ahead
from streampca.bind.copies import copy_notes, row_of
from streampca.bind.inputs import BoundInput, Inputs
from streampca.bind.row_table import RowTable
from streampca.bind.spec import FILE
from streampca.bind.times import the_time
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step
from streampca.core.labels.periods import Period, ticks_in
from streampca.findings import Finding, finding
from streampca.options.table import Options, Role
from streampca.sizes import SIZES
from streampca.storage.places import Place

_MOST_NAMED, _MOST_COMPARED = 3, 8
_MOST_STEPS = 1 << 19  # of one array, among which a time is found twice
_SEEN = np.dtype([("hash", "u8"), ("input", "i4"), ("row", "i8"), ("is_edge", "?")])


def repeat_notes(inputs: Inputs) -> list[Finding]:
    """Doubt rows of the opened inputs that seem to count twice."""
    notes = [note for each in inputs.bound for note in _own_time_notes(each)]
    if not inputs.bound[1:]:
        return notes
    keys = _keys(inputs)
    notes += _shared_label_notes(inputs.bound, keys, labels_in_flight(inputs, chain(*keys)))
    # A night opens just some of its inputs, so what it found would depend on which.
    return notes if inputs.may_be_empty else notes + copy_notes(inputs, list(map(bool, keys)))


def _own_time_notes(bound: BoundInput) -> Iterator[Finding]:
    """Doubt a time that recurs along an axis, as where files that overlap were joined."""
    if not (axis := bound.time_axis) or axis.stamps.shape[0] < 2:
        return
    times = axis.kept(axis.middles or axis.stamps, bound.row_table)
    blocks = islice(ticks_in(times), _MOST_STEPS // LABELS_AT_ONCE)
    ticks = np.concatenate([np.empty(0, np.int64), *blocks])
    ticks.sort()
    if (again := ticks[1:][ticks[1:] == ticks[:-1]]).size:
        examples = times.as_text(np.unique(again)[:_MOST_NAMED].view("M8[us]"))
        count, quoting = wording.count(len(again), "step"), f"starting with {', '.join(examples)}"
        yield finding("repeats.times", quoting, input=bound.name, time=times.name, count=count)


def _shared_label_notes(
    opened: Sequence[BoundInput], stamped: list[list[Labels]], in_flight: int
) -> list[Finding]:
    """Doubt rows of different inputs that have the same times, names or ids.

    They are no repeats if their values differ, unless the inputs' periods clash. So the members of
    an ensemble pass, and so do barcodes that recur among samples.
    """
    keys = stamped
    if all(each.time_axis and each.time_axis.middles for each in opened if each.count):
        keys = list(map(by_middles, opened, stamped))
    first_with = {each.address or at: at for at, each in reversed(list(enumerate(opened)))}
    distinct = [at for at in sorted(first_with.values()) if keys[at]]  # others have their own note
    seen, is_whole = _sample(keys, distinct if distinct[1:] else [], in_flight)
    seen.sort(order=["hash", "input", "row"])
    again = (seen["hash"][1:] == seen["hash"][:-1]) & (seen["input"][1:] != seen["input"][:-1])
    if not again.any():
        return []
    order = seen[1:][again].argsort(order=["input", "row"])
    earlier, later = seen[:-1][again][order], seen[1:][again][order]
    sharing = np.union1d(earlier["input"], later["input"]).tolist()
    names = [opened[at].name for at in sharing]
    examples = [_spelt(stamped[each["input"]], int(each["row"])) for each in later[:_MOST_NAMED]]
    kinds = " and ".join(each.name for each in keys[later["input"][0]])
    count = ("" if is_whole else "at least ") + wording.count(len(later), "row")
    compared = np.linspace(0, len(later) - 1, min(len(later), _MOST_COMPARED)).astype(int)
    are_same = any(_are_alike(opened, earlier[at], later[at]) for at in compared)
    periods = {at: _period(opened[at], stamped[at]) for at in sharing}
    pairs = set(zip(earlier["input"].tolist(), later["input"].tolist(), strict=True))
    both = ((periods[first], periods[second]) for first, second in pairs)
    clash = any(one and other and one.clashes_with(other) for one, other in both)
    key = "repeats.rows" if are_same or clash else "shared-labels"
    quoting = f"starting with {', '.join(examples)}"
    return [finding(key, quoting, inputs=wording.some(names, 5), labels=kinds, count=count)]


def periods_of(inputs: Inputs) -> list[Period | None]:
    """Return the period of each opened input, or None unless times help to tell its rows apart."""
    return list(map(_period, inputs.bound, _keys(inputs)))


def _period(bound: BoundInput, keys: Sequence[Labels]) -> Period | None:
    if not (bound.count and (time := _time_among(keys, bound))):
        return None
    table, axis = bound.row_table, bound.time_axis
    # Any other label along an array's time changes with it, and so names no series.
    others = [e for e in keys if e is not time and (not axis or e.name in table.dimensions)]
    series = zlib.crc32(_spelt(others, 0).encode(errors="replace")) >> 8
    if not axis:
        return Period.of(time, None, series, are_events=_are_events(time, bool(others)))
    middles = axis.middles and axis.kept(axis.middles, table)
    return Period.of(axis.kept(axis.stamps, table), middles, series, are_events=False)


def _time_among(keys: Sequence[Labels], bound: BoundInput) -> Labels | None:
    times, axis = [each for each in keys if each.dtype.kind == "M"], bound.time_axis
    named = [each for each in times if axis and each.name == axis.stamps.name]
    return next(iter(named), None) or the_time(times) or next(iter(times), None)


def by_middles(bound: BoundInput, keys: list[Labels]) -> list[Labels]:
    """Return an input's identifying labels, with the middles of its time's bounds for the time."""
    axis, time = bound.time_axis, _time_among(keys, bound)
    if not (axis and axis.middles):
        return keys
    return [axis.for_rows(axis.middles, bound.row_table) if e is time else e for e in keys]


def _are_events(times: Labels, has_other_labels: bool) -> bool:
    """Tell whether rows follow no clock. The times of events may coincide by chance, or in runs."""
    first = np.sort(next(ticks_in(times), np.empty(0, np.int64)))
    steps = np.diff(first)
    if not (has_other_labels or steps.all()):
        return True
    steps = steps[steps > 0]
    return bool(steps.size and np.mean(steps < 1.5 * steps.min()) <= 0.5)


def _keys(inputs: Inputs) -> list[list[Labels]]:
    """Return each input's identifying labels, without the keys of partitions."""
    shared = {key for item in inputs.items if isinstance(item, Place) for key in item.partition}
    return [
        [each for each in _identifying(own.row_table, inputs.options) if each.name not in shared]
        for own in inputs.bound
    ]


def _are_alike(opened: Sequence[BoundInput], *records: Array) -> bool:
    """Tell whether two rows have the same values, but for the rounding of another format."""
    rows = (row_of(opened[int(each["input"])], int(each["row"])) for each in records)
    one, other = (np.sort(each[np.isfinite(each)]) for each in rows)  # in any order of columns
    spread = np.median(np.abs(one - np.median(one))) if one.size else 0
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-6, atol=1e-2 * spread)


def _identifying(table: RowTable, options: Options) -> list[Labels]:
    """Return the labels that together tell an input's rows apart, if it has any such."""
    written, ids = table.written(options), options.id_column or ""
    if given := [
        each for each in written if each.name in (options.id_column, ids.rpartition("/")[2])
    ]:
        return given
    groups = {each.label: each.part for each in table.with_role(Role.GROUP)}
    asked = {each.label for each in table.references if not each.part}
    own = [
        each
        for each in written
        if groups.get(each.name, each.name in table.own or each.dtype.kind == "M")
    ]
    if FILE in asked and not any(each.dtype.kind == "M" for each in own):
        return []  # names such as barcodes recur, and the file tells those rows apart
    # Mere numbers, such as a frame's index, commonly start again in each input.
    return own if any(each.dtype.kind in "MO" for each in own) else []


def _sample(
    keys: Sequence[list[Labels]], chosen: Sequence[int], in_flight: int
) -> tuple[Array, bool]:
    """Return the rows that are kept of the `chosen` inputs, and whether those are all of them."""
    parts, count, limit = [np.zeros(0, _SEEN)], 0, np.iinfo(np.uint64).max
    hashed, rows = (lambda at: _hashed(keys[at], at)), (lambda at: keys[at][0].shape[0])
    for own in read_ahead(hashed, chosen, rows, in_flight):
        for part in own:
            parts.append(part[(part["hash"] <= limit) | part["is_edge"]])
            count += int((~parts[-1]["is_edge"]).sum())
            while count > SIZES.most_label_hashes and limit:
                limit, seen = limit // 2, np.concatenate(parts)
                parts = [seen[(seen["hash"] <= limit) | seen["is_edge"]]]
                count = int((~parts[0]["is_edge"]).sum())
    return np.concatenate(parts), limit == np.iinfo(np.uint64).max


def _hashed(labels: Sequence[Labels], at: int) -> Iterator[Array]:
    """Yield a record for each row whose labels are all there."""
    first, last = 0, labels[0].shape[0] - 1
    for blocks in in_step(labels, LABELS_AT_ONCE):
        part, known = np.zeros(len(blocks[0]), _SEEN), np.ones(len(blocks[0]), bool)
        part["input"], part["row"] = at, np.arange(first, first + len(part))
        part["is_edge"] = (part["row"] == 0) | (part["row"] == last)
        for block in blocks:
            values = np.ma.getdata(block)
            known &= ~np.ma.getmaskarray(block) & (values == values)
            part["hash"] = _mixed(part["hash"] + _as_words(values))
        yield part[known][np.unique(part["hash"][known], return_index=True)[1]]
        first += len(part)


def _as_words(values: Array) -> Array:
    if values.dtype == TEXT:
        texts = (text.encode(errors="replace") for text in values)
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return np.frombuffer(digests, np.uint64)
    wide = {"M": "M8[us]", "f": "f8"}.get(values.dtype.kind, "i8")
    return values.astype(wide).view(np.uint64)


def _mixed(words: Array) -> Array:
    """Scramble words one to one, as SplitMix64 does, so that the smallest are a fair sample."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)  # type: ignore[no-any-return]


def _spelt(labels: Sequence[Labels], row: int) -> str:
    values = (each.as_text(next(each.between(row, row + 1).blocks()))[0] for each in labels)
    return " ".join(map(wording.shortened, values))
