"""A condition on the label `file`, or on a partition key, leaves inputs out unopened."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from streampca.bind.opening import Input, open_input
from streampca.bind.partitions import Partition, partitions_of
from streampca.bind.row_labels.labelling import part_of
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import EmptyPartError
from streampca.io.readers.matrix import FILE, Reading
from streampca.storage.places import Place


class Chosen(NamedTuple):
    """These are the inputs that meet the conditions on `file`, each with that label."""

    items: Sequence[Input]
    files: Sequence[str]
    left_out: int = 0
    notes: Sequence[str] = ()


def chosen_inputs(items: Sequence[Input], how: Reading) -> Chosen:
    """Label the inputs, and leave out those that a condition on `file` or on a key rules out."""
    files, partitions = _file_labels(items, how.known_files), partitions_of(items)
    sieves, passes = list[Sieve](), np.ones(len(items), bool)
    for condition in how.options.conditions:
        sieve = Sieve(condition)
        found = _by_key(sieve, partitions)
        if found is None and condition.name == FILE:
            found = _by_file(sieve, items, files, passes, how)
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
    sieve: Sieve, items: Sequence[Input], files: list[str], left: Array, how: Reading
) -> Array | None:
    """Tell which inputs pass, or return None if they have a label of their own by that name."""
    labels = Labels.of(FILE, np.array(files, TEXT))
    passes = sieve.passes(labels.values(), labels, "the inputs")
    with suppress(EmptyPartError):
        first = open_input(items[int((passes & left).argmax())], how)
        is_supplied = any(each.name == FILE and each.is_supplied for each in first.per_row["where"])
        return passes if is_supplied and FILE not in first.column_labels else None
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
