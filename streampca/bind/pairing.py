"""Stored scores, and the pairing of other rows with theirs: by labels, or else by place.

Rows that come in the scores' own order are paired as they stream by. Otherwise a hash of each row's
labels, and the scores, are held in memory.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from streampca import wording
from streampca.bind.groups import Groups
from streampca.bind.inputs import Inputs, bind
from streampca.bind.opening import Input, bind_input
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, Taker, in_step, safe_name
from streampca.core.model.affine import MEASURES
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import NUMBERS, VECTORS
from streampca.options.table import Options
from streampca.storage.disk import Scratch

UNPAIRED = -1

_SCORE_NAME = re.compile(r"(PC|pca)\d+")
_HASHING_BYTES = 48  # for each row of either side
_MIDNIGHT = re.compile(r"(?<=\d{4}-\d\d-\d\d)[T ]00:00:00Z?$")

_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d|$)")
# The length of a period's text, and by how many months, days or hours its stamps may vary.
_PERIODS = {"year": (4, 0), "month": (7, 3), "day": (10, 0)}

_Pair = tuple[Labels, Labels]  # the scores', and the other rows'


def bound_scores(items: Sequence[Input]) -> Inputs:
    """Describe any model's scores, with all their labels. Other series will do as well."""
    spec = Spec(fallback="/scores", aside=MEASURES)
    first = bind_input(items[0], spec)
    fields = first.array.table.fields if first.array.table else ()
    own = [each.name for each in fields if _SCORE_NAME.fullmatch(each.name)]
    if first.is_table and not own:
        own = [each.name for each in fields if each.holds == NUMBERS]
    carried = tuple(e.name for e in fields if e.name not in own and e.holds != VECTORS)
    shape, dimensions = first.array.shape, first.array.dimensions
    count = len(own) or shape[dimensions.index("component") if "component" in dimensions else -1]
    options = Options().updated({"columns": tuple(own)} if first.is_table else {})
    return bind(items, replace(spec, options=options, carried=carried, scores=count))


def first_texts(labels: Labels) -> list[str]:
    """Return some thousands of the first labels, each spelt as it would be in any format."""
    return _texts(labels, next(labels.in_blocks_of(LABELS_AT_ONCE), np.empty(0, labels.dtype)))


def seem_distinct(labels: Labels) -> bool:
    """Tell whether labels may be ids: times, text or whole numbers, whose first do not repeat."""
    texts = first_texts(labels)
    are_measured = labels.dtype.kind == "f" and any("." in each for each in texts)
    return not are_measured and len(set(texts)) == len(texts)


@dataclass(frozen=True)
class Pairing:
    """For each of some rows, the number of its row of scores, or `UNPAIRED`."""

    by: Sequence[str]  # the names of their labels that told, if any did
    positions: Array | None = None  # unless they are in step
    notes: Sequence[Finding] = ()

    def taker(self, rows: int) -> Taker:
        whole = self.positions
        return Taker(Labels.of_range("row", range(rows)) if whole is None else Labels.of("", whole))


def paired(
    ours: Sequence[Labels],
    theirs: Sequence[Labels],
    middles: Sequence[Labels],
    shapes: tuple[tuple[int, int], tuple[int, int]],
    names: tuple[str, str],
    scratch: Scratch,
) -> Pairing:
    """Pair rows with scores, or refuse to. Each pair has the scores' part first.

    `middles` are like `theirs`, with the middle of its bounds for a time that has any.
    """
    (count, width), (rows, _) = shapes
    shared, notes = _shared(ours, theirs), list[Finding]()
    for at, (own, other) in enumerate(shared):
        middle = next(each for each in middles if each.name == other.name)
        shared[at] = _by_periods(own, other, middle, names[1], notes) or (own, other)
    keys = [*([pair] for pair in shared if seem_distinct(pair[0])), shared]
    if count == rows and _are_in_step(keys[0]):
        return Pairing([other.name for _, other in keys[0]], None, notes)
    if not shared:
        raise InputError(
            f"{names[0]} has {wording.count(count, 'row')} and {names[1]} has {rows:,}, with no "
            "label in common to pair them by. Give both their ids, with --id-column."
        )
    scratch.reserve(names[1], _HASHING_BYTES * (count + rows) + 8 * width * count, 1)
    for key in keys:
        known, sought = (_hashes(side) for side in zip(*key, strict=True))
        order = known.argsort()
        known, spelt = known[order], wording.some([each.name for _, each in key])
        places = known.searchsorted(sought).clip(max=count - 1)
        positions = np.where(known[places] == sought, order[places], UNPAIRED)
        if not (found := positions[positions != UNPAIRED]).size:
            examples = (repr(first_texts(each)[0]) for each in key[0])
            raise InputError(
                f"No row of {names[1]} has the {spelt} of a row of {names[0]}: they start with "
                f"{' and '.join(reversed(list(examples)))}. Label both alike. To pair them by "
                "place, give the scores as .npy."
            )
        if (known[1:] != known[:-1]).all() and len(np.unique(found)) == len(found):
            return Pairing([each.name for _, each in key], positions, notes)
    raise InputError(
        f"The rows of {names[1]} are not in the order of {names[0]}, and several have the same "
        f"{spelt}, so they cannot be paired. Give both a label that tells them apart."
    )


def _shared(ours: Sequence[Labels], theirs: Sequence[Labels]) -> list[_Pair]:
    """Return the labels that both sides have: under one name, as their times, or by their ids."""
    pairs = list(product(ours, theirs))
    named = [(a, b) for a, b in pairs if safe_name(a.name) == safe_name(b.name)]
    clocks = [(a, b) for a, b in pairs if a.dtype.kind == b.dtype.kind == "M"]
    if any(seem_distinct(a) for a, _ in named):
        return named
    if len(clocks) == 1 and clocks[0] not in named:
        return clocks + named
    ids = ((a, b) for a, b in pairs if TEXT in (a.dtype, b.dtype) and seem_distinct(a))
    common = {(a, b): len({*first_texts(a)} & {*first_texts(b)}) for a, b in ids}
    return [max(common, key=common.__getitem__), *named] if any(common.values()) else named


def _by_periods(
    own: Labels, other: Labels, middles: Labels, owner: str, notes: list[Finding]
) -> _Pair | None:
    """Return two series' years, months or days, if they have a row for each, stamped otherwise."""
    ours, stamps, theirs = (set(first_texts(each)) - {""} for each in (own, other, middles))
    (period, offset), (their_period, their_offset) = _period_of(ours), _period_of(theirs)
    if not period or period != their_period:
        return None
    length, slack = _PERIODS[period]
    common = {each[:length] for each in ours} & {each[:length] for each in theirs}
    if len(ours & stamps) >= len(common) - 1 and (ours & stamps or not common):
        return None  # the stamps agree, even if the middles lie one period before them
    if abs(offset - their_offset) > slack:
        one, another = (
            next(t for t in each if t.startswith(min(common))) for each in (ours, theirs)
        )
        notes.append(finding("periods", input=owner, period=period, ours=one, theirs=another))

    def cut(labels: Labels) -> Labels:
        def periods(block: Array) -> Array:
            return np.array([each[:length] for each in _texts(labels, block)], TEXT)

        return labels.converted(periods, TEXT, name=other.name)

    return cut(own), cut(middles)


def _period_of(texts: Collection[str]) -> tuple[str | None, int]:
    """Return the period that each time stands for, and the month, day or hour of their stamps."""
    if len(texts) > 2 and all(map(_DATE.match, texts)):
        for period, (length, slack) in _PERIODS.items():
            if len({each[:length] for each in texts}) == len(texts):
                offsets = [int(each[length + 1 : length + 3] or 0) for each in texts]
                return period if max(offsets) - min(offsets) <= slack else None, min(offsets)
    return None, 0


def _texts(labels: Labels, block: Array) -> list[str]:
    names, places = Groups().names_in(block, labels, None, "")
    if names[0][4:5] == "-":
        names = [_MIDNIGHT.sub("", each) for each in names]
    return np.array(names, TEXT)[places].tolist()  # type: ignore[no-any-return]


def _keys(labels: Sequence[Labels]) -> Iterator[tuple[str, ...]]:
    for blocks in in_step(labels, LABELS_AT_ONCE):
        yield from zip(*map(_texts, labels, blocks), strict=True)


def _are_in_step(key: Sequence[_Pair]) -> bool:
    ours, theirs = (_keys([pair[side] for pair in key]) for side in (0, 1))
    return all(one == other for one, other in zip(ours, theirs, strict=True))


def _hashes(labels: Sequence[Labels]) -> Array:
    return np.fromiter(map(hash, _keys(labels)), np.int64, labels[0].shape[0])
