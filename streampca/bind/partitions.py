"""The keys in an input's path, as in `dt=2026-12-01/part-0.parquet`, are labels of its rows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT, Labels
from streampca.storage.places import Place

Partition = Mapping[str, Labels]  # each of which has one value

_PADDED = ("month", "day", "hour", "minute")  # whose leading zeros are only for sorting
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
_TYPES = {
    r"0|-?[1-9]\d{0,17}": "i8",  # since a code such as 007 is not 7
    r"\d{4}-\d\d-\d\d": "M8[D]",
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?": "M8[us]",
}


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
