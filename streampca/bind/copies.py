"""The search for inputs that hold the same rows, where no labels tell.

Reading a row may mean decoding a chunk, so only files whose names suggest it are compared.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice

import numpy as np

from streampca.bind.inputs import BoundInput, Inputs
from streampca.core.arrays import ABSENT, Array, as_dense
from streampca.findings import Finding, finding
from streampca.storage.places import Place

_MOST_PAIRS, _FEWEST_ROWS, _ROWS_COMPARED, _VALUES_COMPARED = 16, 10, 8, 64
_COPY_MARK = re.compile(r"\s*\(\d+\)|[-_ ]*(copy( of)?|backup|bak|old)( \d+)?\s*", re.IGNORECASE)


def copy_notes(inputs: Inputs, are_labelled: Sequence[bool]) -> list[Finding]:
    """Doubt inputs of one length whose first, last and a few other rows are the same.

    Two that `are_labelled` are left to their labels.
    """

    @cache
    def row(at: int, which: int) -> Array:
        """Return the positions and the values of a few of a row's entries, but for 0 and gaps."""
        bound, take = inputs.bound[at], inputs.bound[at].match.among_read()
        values = row_of(bound, (bound.count - 1) * which // (_ROWS_COMPARED - 1))[take]
        places = np.flatnonzero((take != ABSENT) & np.isfinite(values) & (values != 0))
        places = places[:: len(places) // _VALUES_COMPARED + 1]
        return np.array([places, values[places]])

    def are_copies(one: int, other: int) -> bool:
        both = ((row(one, which), row(other, which)) for which in range(_ROWS_COMPARED))
        if not all(a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=0) for a, b in both):
            return False
        ours, theirs = ([row(at, which) for which in range(_ROWS_COMPARED)] for at in (one, other))
        # At a large offset any values are close, so the rows must differ far more among themselves.
        firsts = np.array([[each[1, :1].sum() for each in rows] for rows in (ours, theirs)])
        is_rounding = np.abs(firsts[0] - firsts[1]).max() <= 1e-2 * np.ptp(firsts[0])
        return is_rounding and len({each.tobytes() for each in ours}) > _ROWS_COMPARED // 2

    return [
        finding("repeats.copy", one=inputs.bound[one].name, other=inputs.bound[other].name)
        for one, other in sorted(set(_suspects(inputs, are_labelled)))
        if are_copies(one, other)
    ][:1]


def _suspects(inputs: Inputs, are_labelled: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """Yield pairs of files of one length and folder, of which one is named as the other's copy.

    A table's export to another format counts as one.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    first_with = {each.address or at: at for at, each in reversed(list(enumerate(inputs.bound)))}
    for at in sorted(first_with.values()):  # the others have their own note
        item, count = inputs.items[at], inputs.bound[at].count
        if isinstance(item, Place) and not item.logged and count >= _FEWEST_ROWS:
            folder, _, name = item.address.rpartition("/")
            original = _COPY_MARK.sub("", item.stem if inputs.first.is_table else name)
            alike[count, folder, original].append(at)
    pairs = (pair for group in alike.values() for pair in combinations(group, 2))
    yield from islice((p for p in pairs if not all(are_labelled[at] for at in p)), _MOST_PAIRS)


def row_of(bound: BoundInput, row: int) -> Array:
    """Read one row of an opened input, with the columns in its own order."""
    for source in bound.sources:
        if row < source.shape[0]:
            break
        row -= source.shape[0]
    return as_dense(source.read_once(row, row + 1)).astype(np.float64).ravel()
