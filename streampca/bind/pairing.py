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
from streampca.bind.opening import Held, Input, bind_input
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, Taker, in_step, safe_name
from streampca.core.model.affine import MEASURES
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.conventions.single_cell import PCA_SCORES
from streampca.io.labelled import NUMBERS, VECTORS
from streampca.io.objects import is_instance
from streampca.options.table import Options
from streampca.storage.disk import Scratch

UNPAIRED = -1

_SCORE_NAME = re.compile(r"(PC|pca)\d+")
_HASHING_BYTES = 48  # for each row of either side
_MIDNIGHT = re.compile(r"(?<=\d{4}-\d\d-\d\d)[T ]00:00:00Z?$")

_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-\d\d([T ]\d\d|$)|$)")
_YEAR, _TIME_NAME = re.compile(rf"\d{{4}}$|{_DATE.pattern}"), re.compile(r"(?i)year|yr|time|date")
# The length of a period's text, and by how many months, days or hours its stamps may vary.
_PERIODS = {"year": (4, 0), "month": (7, 3), "day": (10, 0)}

_Pair = tuple[Labels, Labels]  # the scores', and the other rows'


def bound_scores(items: Sequence[Input]) -> Inputs:
    """Describe any model's scores, with all their labels. Other series will do as well."""
    is_annotated = isinstance(held := items[0], Held) and is_instance(
        held.array, "anndata", "AnnData"
    )
    options = Options().updated({"dataset": PCA_SCORES} if is_annotated else {})
    spec = Spec(options, fallback="/scores", aside=MEASURES)
    first = bind_input(items[0], spec)
    fields = first.array.table.fields if first.array.table else ()
    own = [each.name for each in fields if _SCORE_NAME.fullmatch(each.name)]
    if first.is_table and not own:
        own = [each.name for each in fields if each.holds == NUMBERS]
    carried = tuple(e.name for e in fields if e.name not in own and e.holds != VECTORS)
    shape, dimensions = first.array.shape, first.array.dimensions
    count = len(own) or shape[dimensions.index("component") if "component" in dimensions else -1]
    options = options.updated({"columns": tuple(own)} if first.is_table else {})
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


@dataclass(frozen=True)
class Partner:
    """The scores, or the rows that are to be paired with them."""

    name: str
    rows: int
    labels: Sequence[Labels]
    middles: Sequence[Labels] = ()  # the same, with each bounded time at its period's middle
    id_name: str | None = None  # of the label that the user has said names the rows

    def by_middles(self, labels: Labels) -> Labels:
        return next((each for each in self.middles if each.name == labels.name), labels)


def paired(scores: Partner, other: Partner, score_bytes: int, scratch: Scratch) -> Pairing:
    """Pair rows with scores, or refuse to. `score_bytes` are those of one row."""
    notes: list[Finding] = []
    shared = [_by_periods(pair, other, notes) or pair for pair in _shared(scores, other)]
    keys = [*([pair] for pair in shared if seem_distinct(pair[0])), shared]
    if scores.rows == other.rows and _are_in_step(keys[0]):
        notes += [] if shared else _place_notes(scores, other)
        return Pairing([each.name for _, each in keys[0]], None, notes)
    if not shared:
        raise InputError(
            f"{scores.name} has {wording.count(scores.rows, 'row')} and {other.name} has "
            f"{other.rows:,}, with no label in common to pair them by. Name the ids with "
            "--id-column, both here and where the scores are written, and spell them alike."
        )
    held = _HASHING_BYTES * (scores.rows + other.rows) + score_bytes * scores.rows
    scratch.reserve(other.name, held, 1)
    for key in keys:
        known, sought = (_hashes(side) for side in zip(*key, strict=True))
        order = known.argsort()
        known, spelt = known[order], wording.some([each.name for _, each in key])
        places = known.searchsorted(sought).clip(max=scores.rows - 1)
        positions = np.where(known[places] == sought, order[places], UNPAIRED)
        if not (found := positions[positions != UNPAIRED]).size:
            examples = (repr(first_texts(each)[0]) for each in key[0])
            raise InputError(
                f"No row of {other.name} has the {spelt} of a row of {scores.name}: they start "
                f"with {' and '.join(reversed(list(examples)))}. Label both alike. To pair them by "
                "place, give the scores as .npy."
            )
        if (known[1:] != known[:-1]).all() and len(np.unique(found)) == len(found):
            is_few = 2 * len(found) < min(scores.rows, other.rows)
            if is_few and not any(_are_dates(own) for own, _ in key):
                notes.append(finding("pairing.few", input=other.name, count=len(found), by=spelt))
            return Pairing([each.name for _, each in key], positions, notes)
    raise InputError(
        f"The rows of {other.name} are not in the order of {scores.name}, and several have the "
        f"same {spelt}, so they cannot be paired. Give both a label that tells them apart, as with "
        "--carry file."
    )


def _shared(scores: Partner, other: Partner) -> list[_Pair]:
    """Return the labels that both have, the best first: by name, as times, or by their values."""
    pairs = list(product(scores.labels, other.labels))
    named = [(a, b) for a, b in pairs if safe_name(a.name) == safe_name(b.name)]
    if given := [(a, b) for a, b in pairs if b.name == other.id_name]:
        pairs, named = given, [pair for pair in named if not _count_rows(pair[1]) or pair in given]
    named.sort(key=lambda pair: (pair not in pairs, _count_rows(pair[0])))
    if any(seem_distinct(a) for a, b in named if (a, b) in pairs):
        return named
    clocks = [(a, b) for a, b in pairs if _are_dates(a) and _are_dates(b)]
    if len(clocks) == 1 and clocks[0] not in named:
        return clocks + named
    # Whole numbers of two kinds may well be alike, so those must have been called ids.
    ids = ((a, b) for a, b in pairs if (given or TEXT in (a.dtype, b.dtype)) and seem_distinct(a))
    common = {(a, b): _count_in_common(a, b) for a, b in ids}
    return [max(common, key=common.__getitem__), *named] if any(common.values()) else named


def _count_in_common(some: Labels, among: Labels) -> int:
    """Count how many of the first of `some` are anywhere `among` the others."""
    wanted = set(first_texts(some)) - {""}
    blocks = among.in_blocks_of(LABELS_AT_ONCE)
    return len(set().union(*(wanted.intersection(_texts(among, block)) for block in blocks)))


def _count_rows(labels: Labels) -> bool:
    """Tell whether labels are 0, 1, 2 and so on, as in a frame that has no index of its own."""
    texts = first_texts(labels)
    return texts == list(map(str, range(len(texts))))


def _are_dates(labels: Labels) -> bool:
    spelling = _YEAR if _TIME_NAME.fullmatch(labels.name) else _DATE
    texts = set(first_texts(labels)) - {""}
    return bool(texts) and all(map(spelling.match, texts))


def _place_notes(scores: Partner, other: Partner) -> list[Finding]:
    """Doubt the order of rows where both sides have ids, or one has its row numbers shuffled."""
    ids = [
        [each for each in side.labels if seem_distinct(each) and not _count_rows(each)]
        for side in (scores, other)
    ]
    is_shuffled = any(
        {"0", str(other.rows - 1)} & {*texts}
        and all(t.isdigit() and int(t) < other.rows for t in texts)
        for texts in map(first_texts, [*ids[0], *ids[1]])
    )
    if not (all(ids) or is_shuffled):
        return []
    ours, theirs = (wording.some([each.name for each in own]) or "nothing" for own in ids)
    return [finding("pairing.place", input=other.name, ours=ours, theirs=theirs)]


def _by_periods(pair: _Pair, side: Partner, notes: list[Finding]) -> _Pair | None:
    """Return two series' years, months or days, if they have a row for each, stamped otherwise."""
    own, other = pair
    if not (_are_dates(own) and _are_dates(other)):
        return None
    middles = side.by_middles(other)
    ours, stamps, theirs = (set(first_texts(each)) - {""} for each in (own, other, middles))
    (period, offset), (their_period, their_offset) = _period_of(ours), _period_of(theirs)
    if period and their_period and period != their_period:
        notes.append(finding("pairing.rates", input=side.name, ours=period, theirs=their_period))
    if not period or period != their_period:
        return None
    length, slack = _PERIODS[period]
    common = {each[:length] for each in ours} & {each[:length] for each in theirs}
    if len(ours & stamps) >= len(common) - 1 and (ours & stamps or not common):
        return None  # the stamps agree, even if the middles lie one period before them
    if offset is not None and their_offset is not None and abs(offset - their_offset) > slack:
        one, two = (next(t for t in each if t.startswith(min(common))) for each in (ours, theirs))
        notes.append(
            finding("pairing.stamps", input=side.name, period=period, ours=one, theirs=two)
        )

    def cut(labels: Labels) -> Labels:
        def periods(block: Array) -> Array:
            return np.array([each[:length] for each in _texts(labels, block)], TEXT)

        return labels.converted(periods, TEXT, name="year" if period == "year" else other.name)

    return cut(own), cut(middles)


def _period_of(texts: Collection[str]) -> tuple[str | None, int | None]:
    """Return the period that each time stands for, and any month, day or hour of their stamps."""
    for period, (length, slack) in _PERIODS.items() if len(texts) > 2 else ():
        if len({each[:length] for each in texts}) == len(texts):
            if period != "day" and all(len(each) == length for each in texts):
                return period, None
            offsets = [int(each[length + 1 : length + 3] or 0) for each in texts]
            return period if max(offsets) - min(offsets) <= slack else None, min(offsets)
    return None, None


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
