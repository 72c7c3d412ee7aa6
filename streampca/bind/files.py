"""The labels of whole inputs: `file`, and the keys in a path such as `dt=2026-12-01/0.parquet`.

A condition on one of these leaves inputs out unopened.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from streampca.bind.opening import Input, bind_input
from streampca.bind.row_table import part_of
from streampca.bind.spec import FILE, Spec, file_groups
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import EmptyPartError
from streampca.options.row import Role
from streampca.storage.places import Place

Partition = Mapping[str, Labels]  # each of which has one value

_PADDED = ("month", "day", "hour", "minute")  # whose leading zeros are only for sorting
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
_TYPES = {
    r"0|-?[1-9]\d{0,17}": "i8",  # since a code such as 007 is not 7
    r"\d{4}-\d\d-\d\d": "M8[D]",
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?": "M8[us]",
}


class Chosen(NamedTuple):
    """The inputs that meet the conditions on `file`, each with that label."""

    items: Sequence[Input]
    files: Sequence[str]
    left_out: int = 0
    notes: Sequence[str] = ()


def chosen_inputs(items: Sequence[Input], spec: Spec) -> Chosen:
    """Label the inputs, and leave out those that a condition on `file` or on a key rules out."""
    files, partitions = (
        _file_labels(items, file_groups(spec.model) if spec.model else ()),
        partitions_of(items),
    )
    sieves, passes = list[Sieve](), np.ones(len(items), bool)
    for condition in spec.options.conditions:
        sieve = Sieve(condition)
        found = _by_key(sieve, partitions)
        if found is None and condition.name == FILE:
            found = _by_file(sieve, items, files, passes, spec)
        if found is not None:
            sieves, passes = [*sieves, sieve], passes & found
    if not passes.any():
        raise nothing_selected(sieves, "the inputs")
    kept = np.flatnonzero(passes).tolist()
    notes = [note for sieve in sieves for note in sieve.notes("input")]
    return Chosen(
        [items[at] for at in kept], [files[at] for at in kept], len(items) - len(kept), notes
    )


def _by_key(sieve: Sieve, partitions: Sequence[Partition]) -> Array | None:
    """Tell which inputs may have rows that pass, or return None if none has the condition's key."""
    name = sieve.condition.name
    time, _, part = name.rpartition(".")
    verdicts: dict[int, bool] = {}  # the inputs of one partition share its labels
    passes = np.ones(len(partitions), bool)
    for at, own in enumerate(partitions):
        if key := own.get(name) or (own.get(time) if part in times.PARTS else None):
            if id(key) not in verdicts:
                labels = key if name in own else part_of(key, part, "the inputs", "where")
                verdicts[id(key)] = sieve.passes(labels.values(), labels, "the inputs")[0]
            passes[at] = verdicts[id(key)]
    return passes if verdicts else None


def _by_file(
    sieve: Sieve, items: Sequence[Input], files: list[str], left: Array, spec: Spec
) -> Array | None:
    """Tell which inputs pass, or return None if they have a label of their own by that name."""
    labels = Labels.of(FILE, np.array(files, TEXT))
    passes = sieve.passes(labels.values(), labels, "the inputs")
    with suppress(EmptyPartError):
        first = bind_input(items[int((passes & left).argmax())], spec)
        filters = first.row_table.with_role(Role.FILTER)
        return passes if any(each.name == FILE and each.is_supplied for each in filters) else None
    return passes


def _file_labels(items: Sequence[Input], known: Collection[str]) -> list[str]:
    """Label inputs by their stems, or by their paths below a common folder if stems clash.

    An input whose path ends in a `known` label keeps that, whichever inputs it comes with. Arrays
    from Python are labelled by their places in the list, which mean nothing in a shorter one.
    """
    places = {each.address: each for each in items if isinstance(each, Place)}
    known, stems = set(known), Counter(each.stem for each in places.values())
    folder = os.path.commonprefix([*places]).rpartition("/")[0] + "/"  # noqa: RUF071 (URLs too)

    def label(at: int, item: Input) -> str:
        if not isinstance(item, Place):
            return f"{at} of {len(items)}" if known and len(known) != len(items) else str(at)
        parts = item.address.split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        own = item.stem if len(stems) == len(places) else item.address.removeprefix(folder)
        return next(filter(known.__contains__, endings), own)

    return [label(at, item) for at, item in enumerate(items)]


def partitions_of(items: Sequence[object]) -> list[Partition]:
    """Return each input's keys, as whole numbers or times where all the inputs' values are such."""
    texts = [item.partition if isinstance(item, Place) else {} for item in items]
    by_key = defaultdict(list)
    for own in texts:
        for key, text in own.items():
            by_key[key].append(text)
    labels: dict[tuple[str, str], Labels] = {}
    for key, found in by_key.items():
        distinct = list(dict.fromkeys(found))
        values = _typed(
            [re.sub(r"^0(?=\d$)", "", each) if key in _PADDED else each for each in distinct]
        )
        labels |= {
            (key, text): Labels.of(key, values[at : at + 1]) for at, text in enumerate(distinct)
        }
    return [{key: labels[key, text] for key, text in own.items()} for own in texts]


def _typed(texts: list[str]) -> Array:
    absent = np.isin(texts, _NULLS)
    given = np.array(texts, TEXT)[~absent]
    for pattern, dtype in _TYPES.items():
        if all(re.fullmatch(pattern, text) for text in given):
            with suppress(ValueError):  # as for the 30th of February
                given = given.astype(str).astype(dtype)
            break
    values = np.full(len(texts), "" if given.dtype == TEXT else 0, given.dtype)
    values[~absent] = given
    return np.ma.array(values, mask=absent)
