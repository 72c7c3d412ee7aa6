"""The labels of many small inputs in a bucket, read a few at a time, since each is a wait."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from streampca.bind.inputs import Inputs
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.storage.fetching import overlapped
from streampca.storage.places import Place

Item = TypeVar("Item")
Found = TypeVar("Found")

_MOST_INPUTS, _MOST_BYTES = 16, 1 << 27


def labels_in_flight(inputs: Inputs, labels: Iterable[Labels]) -> int:
    """Return for how many inputs at a time to read such labels."""
    first = inputs.items[0]
    if not (isinstance(first, Place) and first.most_requests > 1 and inputs.items[1:]):
        return 1
    most = max((each.library_bytes for each in labels), default=0)
    room = min(_MOST_BYTES, (inputs.options.memory or 16 * _MOST_BYTES) // 16)
    return int(min(max(room // max(most, 1), 1), _MOST_INPUTS))


def read_ahead(
    read: Callable[[Item], Iterator[Found]],
    items: Sequence[Item],
    rows: Callable[[Item], int],
    in_flight: int,
) -> Iterator[Iterable[Found]]:
    """Yield `read(item)` for each item. Those of few `rows` are read whole, and ahead."""

    def started(item: Item) -> Iterable[Found]:
        return list(read(item)) if in_flight > 1 and rows(item) <= LABELS_AT_ONCE else read(item)

    return overlapped(started, items, in_flight)
