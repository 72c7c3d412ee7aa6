"""This module defers Ctrl-C and SIGTERM until a pass reaches a point where it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Signalled(BaseException):
    """This is raised at the first safe point after a signal has come."""


@contextmanager
def deferred_signals(
    on_signal: Callable[[int], None] = lambda number: None,
) -> Iterator[Callable[[], None]]:
    """Yield a function to call at each safe point, which raises once a signal has come.

    When that has unwound the block, the signal goes to the handler that it was meant for. A second
    signal goes there at once.
    """
    received: list[int] = []
    handlers: dict[signal.Signals, Any] = {}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record(number: int, frame: object) -> None:
        received.append(number)
        on_signal(number)
        restore()

    def check() -> None:
        if received:
            raise Signalled

    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers[number] = signal.signal(number, record)
    try:
        yield check
    except BaseException:
        if not received:
            raise
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the handler returned, but the pass is over


@contextmanager
def children_shielded() -> Iterator[None]:
    """Keep the signals from threads and processes that start inside the block.

    A signal that comes meanwhile is handled by this process when the block ends.
    """
    with deferred_signals():
        if not hasattr(signal, "pthread_sigmask"):
            yield
            return
        resource_tracker.ensure_running()  # now, because starting it lifts the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
