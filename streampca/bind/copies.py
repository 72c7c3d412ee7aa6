"""The search for inputs that hold the same rows, where no labels tell.

Reading a row may mean decoding a chunk, so only a few inputs are compared, the likeliest first.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from streampca.bind.inputs import BoundInput, Inputs
from streampca.bind.opening import Input
from streampca.core.arrays import Array, as_dense
from streampca.findings import Finding, finding
from streampca.storage.places import LocalPlace, Place

_MOST_INPUTS, _FEWEST_ROWS, _ROWS_COMPARED, _VALUES_COMPARED = 32, 10, 8, 64
_CHEAP_BYTES = 1 << 24  # that reading a row may take, where only the lengths are alike
_COPY_MARK = re.compile(r"\s*\(\d+\)|[-_ ]*(copy( of)?|backup|bak|old)( \d+)?\s*", re.IGNORECASE)


def copy_notes(inputs: Inputs, are_labelled: Sequence[bool]) -> list[Finding]:
    """Doubt inputs of one length whose first, last and a few other rows are the same.

    Two that `are_labelled` are left to their labels.
    """

    @cache
    def row(at: int, which: int) -> Array:
        bound = inputs.bound[at]
        values = sorted_values(bound, (bound.count - 1) * which // (_ROWS_COMPARED - 1))
        values = values[values != 0]
        return np.array(values[:: len(values) // _VALUES_COMPARED + 1])

    def are_copies(one: int, other: int) -> bool:
        both = ((row(one, which), row(other, which)) for which in range(_ROWS_COMPARED))
        if not all(a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=0) for a, b in both):
            return False
        return len({row(one, which).tobytes() for which in range(_ROWS_COMPARED)}) > 2

    return [
        finding("repeats.copy", one=inputs.bound[one].name, other=inputs.bound[other].name)
        for one, other in sorted(set(_suspects(inputs, are_labelled)))
        if are_copies(one, other)
    ][:1]


def _suspects(inputs: Inputs, are_labelled: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """Yield pairs of inputs that are alike in some way, starting with the rarest likeness."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    first_with = {each.address or at: at for at, each in reversed(list(enumerate(inputs.bound)))}
    for at in sorted(first_with.values()):  # the others have their own note
        if (bound := inputs.bound[at]).count >= _FEWEST_ROWS:
            for trait in _traits(inputs.items[at], bound):
                alike[bound.count, trait].append(at)
    chosen: set[int] = set()
    for group in sorted(alike.values(), key=len):
        is_open = group[1:] and not all(are_labelled[at] for at in group)
        if is_open and len(chosen.union(group)) <= _MOST_INPUTS:
            chosen.update(group)
            pairs = combinations(group, 2)
            yield from ((a, b) for a, b in pairs if not (are_labelled[a] and are_labelled[b]))


def _traits(item: Input, bound: BoundInput) -> Iterator[Hashable]:
    """Yield what an input would share with a copy, besides its length."""
    source = bound.sources[0]
    if not isinstance(item, Place):
        yield from [None] if source.is_plain else []  # since a lazy object would have to compute
        return
    yield item.address.rpartition("/")[0], _COPY_MARK.sub("", item.stem)
    if isinstance(item, LocalPlace) and item.is_file():
        yield item.path.stat().st_size
    if source.buffer_bytes(1) + source.library_bytes(1) <= _CHEAP_BYTES:
        yield None


def sorted_values(bound: BoundInput, row: int) -> Array:
    """Return a row's values other than gaps, sorted since inputs may differ in their order."""
    for source in bound.sources:
        if row < source.shape[0]:
            break
        row -= source.shape[0]
    values = as_dense(source.read_once(row, row + 1)).astype(np.float64)
    return np.sort(values[np.isfinite(values)])
