"""Each input has the label `file`. A condition on it leaves inputs out before they are opened."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels
from streampca.formats.matrix import FILE, Reading
from streampca.inputs.opening import Input, open_input
from streampca.storage.places import Place


class Chosen(NamedTuple):
    """These are the inputs that meet the conditions on `file`, each with that label."""

    items: Sequence[Input]
    files: Sequence[str]
    left_out: int = 0
    notes: Sequence[str] = ()


def chosen_inputs(items: Sequence[Input], how: Reading) -> Chosen:
    """Label the inputs, and leave out those that a condition on `file` rules out."""
    everything = Chosen(items, _file_labels(items, how.known_files))
    if not (sieves := [Sieve(each) for each in how.options.conditions if each.name == FILE]):
        return everything
    files = np.array(everything.files, TEXT)
    passes = [sieve.passes(files, Labels.of(FILE, files), "the inputs") for sieve in sieves]
    kept = np.flatnonzero(np.all(passes, axis=0))
    first = open_input(items[kept[0] if kept.size else 0], how)
    is_supplied = any(each.name == FILE and each.is_supplied for each in first.per_row["where"])
    if FILE in first.column_labels or not is_supplied:
        return everything
    if not kept.size:
        raise nothing_selected(sieves, "the inputs")
    notes = [note for sieve in sieves for note in sieve.notes("input")]
    return Chosen(
        [items[at] for at in kept.tolist()], files[kept].tolist(), len(items) - len(kept), notes
    )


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
