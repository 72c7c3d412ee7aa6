"""Putting off Ctrl-C and SIGTERM until a pass is at a point where its state can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Signalled(BaseException):
    pass


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yields a function to call at each safe point, which raises once a signal has come.

    When that has unwound the block, the signal goes to the handler that it was meant for.
    A second signal goes there at once.
    """
    received: list[int] = []
    handlers: dict[signal.Signals, Any] = {}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record(number: int, frame: object) -> None:
        received.append(number)
        restore()

    def check() -> None:
        if received:
            raise _Signalled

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
