"""This module keeps several slow requests in flight, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")

MOST_IN_FLIGHT = 16


def overlapped(
    ask: Callable[[Request], Answer], requests: Iterable[Request], in_flight: int
) -> Generator[Answer, None, None]:
    """Yield the answers in order, as `map` does, with up to `in_flight` calls started ahead."""
    if in_flight == 1:
        yield from map(ask, requests)
        return
    waiting: deque[Future[Answer]] = deque()
    with ThreadPoolExecutor(in_flight, "streampca-request") as threads:
        for request in requests:
            waiting.append(threads.submit(copy_context().run, ask, request))
            if len(waiting) == in_flight:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
