"""Requests that are made ahead of their use, several at a time and in bounded memory.

A store takes tens of milliseconds to answer, however little is asked for. So near ranges of a file
are joined, long ones are cut, and many are kept in flight.
"""

import gc
import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from streampca.core.arrays import Array

if TYPE_CHECKING:
    from streampca.storage.places import Place

Request = TypeVar("Request")
Answer = TypeVar("Answer")

Span = tuple[int, int]  # of bytes: the first, and the one after the last
Stream = Sequence[Span]  # that are read one after another, each from its start to its end

MOST_IN_FLIGHT = 32
AHEAD_BYTES = 1 << 24  # that one reader aims to have in flight
REQUEST_BYTES = 1 << 22  # a store answers several such at once faster than one that is longer

_SHORT_REQUEST_BYTES = 1 << 20
_LONGEST_SHORT_STREAM = 2 * _SHORT_REQUEST_BYTES
_WIDEST_GAP_BYTES = 1 << 18  # that costs less to fetch in vain than another request does
_JOINED_BYTES, _MOST_EXTENTS_JOINED, _MOST_JOINED = 1 << 19, 1024, 16
_UNPLANNED_REQUESTS = 8  # short ones, ahead of a reader that has been going straight on


def overlapped(
    ask: Callable[[Request], Answer], requests: Iterable[Request], in_flight: int, queued: int = 0
) -> Generator[Answer, None, None]:
    """Yield the answers in order, as `map` does, with up to `in_flight` calls started ahead.

    So many more are `queued`, to keep the threads busy while the caller takes an answer.
    """
    if in_flight == 1:
        yield from map(ask, requests)
        return
    with _started(ask, requests, in_flight, queued) as answers:
        yield from answers


@contextmanager
def _started(
    ask: Callable[[Request], Answer], requests: Iterable[Request], in_flight: int, queued: int = 0
) -> Iterator[Iterator[Answer]]:
    """Start the first calls at once, and yield an iterator over all the answers."""
    waiting, left = deque[Future[Answer]](), iter(requests)

    def top_up() -> None:
        for request in left:
            waiting.append(threads.submit(copy_context().run, ask, request))
            if len(waiting) == in_flight + queued:
                return

    def answers() -> Iterator[Answer]:
        while waiting:
            yield waiting.popleft().result()
            top_up()

    with ThreadPoolExecutor(in_flight, "streampca-request") as threads:
        top_up()
        yield answers()


def requests_in_flight(place: "Place", request_bytes: int) -> int:
    """Return how many requests of this size to keep in flight at once."""
    return min(max(AHEAD_BYTES // max(request_bytes, 1), 2), place.most_requests)


def fetching_bytes(place: "Place", request_bytes: int) -> int:
    """Return the bytes that `fetching` allocates outside the caller's buffer."""
    return requests_in_flight(place, request_bytes) * place.copies * request_bytes


@contextmanager
def fetching(
    fetch: Callable[[Request, Array | None], Answer],
    upcoming: Iterable[Request] | None,
    in_flight: int,
) -> Iterator[Callable[[Request, Array | None], Answer]]:
    """Yield a replacement for `fetch(request, buffer)` that has begun to fetch `upcoming`.

    The replacement must be called with exactly those requests, in their order.
    """
    if upcoming is None or in_flight == 1:
        yield fetch
        return

    def next_answer(request: Request, buffer: Array | None) -> Answer:
        expected, answer = next(answers)
        assert expected == request
        return answer

    with _started(lambda request: (request, fetch(request, None)), upcoming, in_flight) as answers:
        yield next_answer


class Extent(NamedTuple):
    """Some bytes of a file, such as those of one chunk."""

    place: "Place"
    offset: int
    size: int


def joining_bytes(place: "Place", extent_bytes: int) -> int:
    """Return the bytes that `fetching_joined` allocates, for extents of at most this size."""
    size = max(extent_bytes, _JOINED_BYTES)
    return min(requests_in_flight(place, size), _MOST_JOINED) * place.copies * size


@contextmanager
def fetching_joined(
    extents: Iterable[Extent | None], place: "Place", extent_bytes: int
) -> Iterator[Iterator[Array | None]]:
    """Begin to fetch extents below `place`, and yield an iterator over their bytes, or None.

    Those that follow one another and lie near take one request.
    """

    def groups() -> Iterator[list[Extent | None]]:
        group, whole = list[Extent | None](), None
        for each in extents:
            both = _around(whole, each) if whole and each else whole or each
            if not both and each:
                yield group
                group, both = [], each
            whole = both
            group.append(each)
            if len(group) >= _MOST_EXTENTS_JOINED:
                yield group
                group, whole = [], None
        yield group

    def fetch(group: list[Extent | None]) -> list[Array | None]:
        if not (present := list(filter(None, group))):
            return [None] * len(group)
        start = min(each.offset for each in present)
        stop = max(each.offset + each.size for each in present)
        data = present[0].place.read_range(start, stop - start)
        return [each and data[each.offset - start :][: each.size] for each in group]

    in_flight = min(requests_in_flight(place, max(extent_bytes, _JOINED_BYTES)), _MOST_JOINED)
    with _started(fetch, groups(), in_flight) as answers:
        yield chain.from_iterable(answers)


def _around(one: Extent, other: Extent) -> Extent | None:
    """Return the extent that holds both, if one request for it is the cheaper."""
    start = min(one.offset, other.offset)
    size = max(one.offset + one.size, other.offset + other.size) - start
    is_near = size <= min(_JOINED_BYTES, one.size + other.size + _WIDEST_GAP_BYTES)
    return Extent(one.place, start, size) if is_near and one.place == other.place else None


class Lane(NamedTuple):
    """Requests whose answers are used in order, and how many of them to have under way."""

    requests: Iterable[Span]
    depth: int


def lanes_for(streams: Iterable[Stream]) -> list[Lane]:
    """Plan the requests for streams that may be read in any interleaving.

    Short streams are fetched whole, along with their neighbours. Long ones share `AHEAD_BYTES`.
    """
    short, long = list[Span](), list[Stream]()
    for stream in streams:
        if sum(stop - start for start, stop in stream) > _LONGEST_SHORT_STREAM:
            long.append(stream)
        else:
            short += stream
    size = REQUEST_BYTES if len(long) <= 2 else _SHORT_REQUEST_BYTES
    depth = max(AHEAD_BYTES // (size * max(len(long), 1)), 2)
    lanes = lanes_holding(short)
    for stream in long:
        cuts = [cut for span in _joined(stream, size) for cut in _cut(*span, size)]
        lanes.append(Lane(cuts, depth))
    return lanes


def lanes_holding(spans: Iterable[Span]) -> list[Lane]:
    """Plan the requests for bytes that are all to be held at once, and read in any order."""
    joined = _joined(sorted(spans), REQUEST_BYTES)
    return [Lane([cut], 1) for span in joined for cut in _cut(*span, REQUEST_BYTES)]


def most_held_bytes(stream_bytes: Sequence[int]) -> int:
    """Return the most that `lanes_for` has a file hold, for streams of these lengths."""
    each = sum(min(size, _LONGEST_SHORT_STREAM) + _WIDEST_GAP_BYTES for size in stream_bytes)
    return each + (AHEAD_BYTES if max(stream_bytes, default=0) > _LONGEST_SHORT_STREAM else 0)


def with_copies(held: int) -> int:
    """Return the memory for holding so many fetched bytes, with the client's copies of the last."""
    return held + 2 * min(held, AHEAD_BYTES)


def _joined(spans: Iterable[Span], most_bytes: int) -> list[Span]:
    joined: list[Span] = []
    for start, stop in (each for each in spans if each[0] < each[1]):
        first, last = joined[-1] if joined else (start + 1, 0)
        is_near = start <= last + _WIDEST_GAP_BYTES and stop - first <= most_bytes
        if first <= start and (is_near or start < last):
            joined[-1] = first, max(last, stop)
        else:
            joined.append((start, stop))
    return joined


def _cut(start: int, stop: int, size: int) -> Iterator[Span]:
    return ((at, min(at + size, stop)) for at in range(start, stop, size))


class _Fetched(NamedTuple):
    start: int
    stop: int
    answer: "Future[Array]"
    lane: "_Running"


class _Running(NamedTuple):
    left: Iterator[Span]
    starts: deque[int]  # of those that are under way or held


class RangeFile(io.RawIOBase):
    """Seekable file whose reads are requests for ranges of bytes.

    Those of the `lanes` start at once. Without any, it fetches ahead of a reader who goes straight
    on, as an operating system does.
    """

    def __init__(self, place: "Place", size: int, lanes: Sequence[Lane] = ()) -> None:
        self._place, self._size, self._is_planned = place, size, bool(lanes)
        self._position = self._run_start = 0  # the second is where it last jumped to
        self._fetched, self._starts = dict[int, _Fetched](), list[int]()
        # Enough for the requests that are short, so that about `AHEAD_BYTES` are in flight.
        longest = max((b - a for lane in lanes for a, b in lane.requests), default=1)
        self._threads = ThreadPoolExecutor(requests_in_flight(place, longest), "streampca-request")
        self._begin(lanes)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position != self._position:
            self._position = self._run_start = position
        return position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        return b"".join(iter(lambda: self._next(stop - self._position), b""))

    def readinto(self, buffer: Any) -> int:
        part = self._next(min(len(buffer), self._size - self._position))
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._fetched.clear()
        super().close()

    def _next(self, most: int) -> memoryview | bytes:
        """Return up to so many of the next bytes, and move past them."""
        if most <= 0:
            return b""
        start = self._position
        # h5py calls this with its lock held. Were fsspec's thread to collect an h5py object
        # meanwhile, it would wait for that lock, and this for it.
        collecting = gc.isenabled()
        gc.disable()
        try:
            if found := self._holding(start) or self._going_straight_on(start):
                while found.lane.starts[0] != found.start:
                    del self._fetched[found.lane.starts.popleft()]
                    self._request(found.lane)
                part = found.answer.result()[start - found.start :][:most]
            else:
                part = self._place.read_range(start, min(most, 2 * REQUEST_BYTES))
        finally:
            if collecting:
                gc.enable()
        self._position += len(part)
        return part.data

    def _holding(self, position: int) -> _Fetched | None:
        self._starts = self._starts or sorted(self._fetched)
        at = bisect_right(self._starts, position)
        found = self._fetched.get(self._starts[at - 1]) if at else None
        return found if found and position < found.stop else None

    def _going_straight_on(self, position: int) -> _Fetched | None:
        if self._is_planned or position - self._run_start < _SHORT_REQUEST_BYTES // 2:
            return None
        for each in self._fetched.values():
            each.answer.cancel()
        self._fetched.clear()
        self._begin([Lane(_cut(position, self._size, _SHORT_REQUEST_BYTES), _UNPLANNED_REQUESTS)])
        return self._fetched[position]

    def _begin(self, lanes: Sequence[Lane]) -> None:
        """Start the first request of each lane, then the second, and so on."""
        running = [(_Running(iter(lane.requests), deque()), lane.depth) for lane in lanes]
        for level in range(max((lane.depth for lane in lanes), default=0)):
            for lane in (lane for lane, depth in running if level < depth):
                self._request(lane)

    def _request(self, lane: _Running) -> None:
        if span := next(lane.left, None):
            start, stop = span
            read = self._place.read_range
            answer = self._threads.submit(copy_context().run, read, start, stop - start)
            self._fetched[start], self._starts = _Fetched(start, stop, answer, lane), []
            lane.starts.append(start)
