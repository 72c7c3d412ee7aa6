"""Which of an input's labels is its time, and the moments that conditions on a time go by.

A mean over some period may be stamped at its start, middle or end. CESM stamps January's on the
first of February. So conditions and parts of a time go by the middle of its CF bounds.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.findings import Finding, finding
from streampca.io.labelled import LabelledArray

TIME_NAMES = ("time", "valid_time")  # as in ERA5's older and newer downloads


def the_time(labels: Iterable[Labels]) -> Labels | None:
    """Return the one label whose standard name, or for want of that whose name, says "time"."""
    found = [
        each
        for each in labels
        if each.dtype.kind == "M"
        and each.attributes.get("standard_name", "time" * (each.name in TIME_NAMES)) == "time"
    ]
    return found[0] if len(found) == 1 else None


def own_name(name: str, array: LabelledArray) -> str:
    """Return what an array calls its time if `name` is another word for that, or else `name`."""
    labels = *array.coordinates, *array.declared.scalar_times
    if name not in TIME_NAMES or name in (*array.dimensions, *(each.name for each in labels)):
        return name
    return time.name if (time := the_time(labels)) else name


def middles_of(array: LabelledArray, name: str) -> Labels | None:
    """Return the middle of the bounds of each of a time's values, or None if it has no bounds.

    A value stays as it is if its bounds are missing or do not hold it.
    """
    stamps, bounds = _label(array, name), array.declared.bounds.get(name)
    if not stamps or not bounds or bounds.dtype.kind != "M":
        return None
    if len(bounds.shape) == 1:  # of a scalar
        bounds = Labels.of(bounds.name, bounds.values()[None])

    def blocks() -> Iterator[Array]:
        both = (map(_filled, each.in_blocks_of(LABELS_AT_ONCE)) for each in (stamps, bounds))
        for own, ends in zip(*both, strict=True):
            low, high = (each.astype(own.dtype) for each in (ends.min(-1), ends.max(-1)))
            yield np.where((low <= own) & (own <= high), low + (high - low) // 2, own)

    return replace(stamps, blocks=blocks)


def are_alike(stamps: Labels, middles: Labels, part: str | None) -> bool:
    """Tell whether two sets of times have the same `part`, or without one are the same."""
    both = (map(_filled, each.in_blocks_of(LABELS_AT_ONCE)) for each in (stamps, middles))
    for one, other in zip(*both, strict=True):
        if not (differ := (one != other) & ~np.isnat(one)).any():
            continue
        if not part:
            return False
        dates = (times.as_dates(each[differ], stamps.calendar) for each in (one, other))
        if any(
            times.part_of(a, part) != times.part_of(b, part) for a, b in zip(*dates, strict=True)
        ):
            return False
    return True


def time_notes(array: LabelledArray, used: Sequence[str]) -> Iterator[Finding]:
    """Yield what is uncertain about an array's times. Conditions or parts go by those `used`."""
    for name, rest in array.declared.unread_units.items():
        note = finding("time-units.rest", time=name, input=array.name, rest=rest)
        yield from [note if name in used else note.as_fact()] if rest else []
    for labels in filter(None, (_label(array, name) for name in dict.fromkeys(used))):
        details = {"time": labels.name, "input": array.name}
        if times.are_of_dates(units := labels.attributes.get("units", "")):
            yield finding("time-units", units=units, **details)
        elif array.declared.bounds.get(labels.name, True) is None and _start_months(labels):
            yield finding("end-stamps", **details)


def _label(array: LabelledArray, name: str) -> Labels | None:
    labels = *array.coordinates, *array.declared.scalar_times
    return next((each for each in labels if each.name == name), None)


def _start_months(labels: Labels) -> bool:
    """Tell whether the first few times each lie just where one month ends and the next begins."""
    first = _filled(next(labels.blocks(), np.empty(0, labels.dtype))).ravel()[:12]
    dates = times.as_dates(first[~np.isnat(first)], labels.calendar) if first.size else ()
    return len(dates) > 0 and all((d.day, d.hour, d.minute) == (1, 0, 0) for d in dates)


def _filled(block: Array) -> Array:
    return np.asarray(np.ma.filled(block, np.datetime64("NaT")))
