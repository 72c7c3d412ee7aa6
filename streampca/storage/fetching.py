"""This module fetches stored bytes ahead of their use, where each request waits on a network."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from streampca.core.arrays import Array
from streampca.storage.overlap import Answer, Request, overlapped
from streampca.storage.places import Place

_AHEAD_BYTES = 1 << 24


def requests_in_flight(place: Place, request_bytes: int) -> int:
    """Return how many requests of this size to keep in flight at once."""
    return min(max(_AHEAD_BYTES // max(request_bytes, 1), 2), place.most_requests)


def fetching_bytes(place: Place, request_bytes: int) -> int:
    """Return the bytes that `fetching` allocates outside the caller's buffer."""
    return requests_in_flight(place, request_bytes) * place.copies * request_bytes


@contextmanager
def fetching(
    fetch: Callable[[Request, Array | None], Answer],
    upcoming: Iterable[Request] | None,
    in_flight: int,
) -> Iterator[Callable[[Request, Array | None], Answer]]:
    """Yield a stand-in for `fetch(request, buffer)` that fetches the `upcoming` requests ahead.

    It must be called with just those requests, in their order.
    """
    if upcoming is None or in_flight == 1:
        yield fetch
        return

    def next_answer(request: Request, buffer: Array | None) -> Answer:
        expected, answer = next(answers)
        assert expected == request
        return answer

    answers = overlapped(lambda request: (request, fetch(request, None)), upcoming, in_flight)
    with closing(answers):
        yield next_answer
