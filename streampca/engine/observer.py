"""A running job's dealings with its user: findings, progress and interrupts.

Ctrl-C and SIGTERM are deferred until a pass reaches a point where it can be saved.
"""

import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from streampca import wording
from streampca.credentials import redacted
from streampca.errors import StreamPCAWarning
from streampca.findings import DoubtError, Finding, Grade

_SECONDS_BETWEEN_LINES = 30.0

_LOG = logging.getLogger("streampca")
_LOG.addHandler(logging.NullHandler())  # or Python would print each warning a second time

OnProgress = Callable[[str, int, int | None], object]  # the pass, the rows done and their total

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Observer:
    """The reporter of a job to a Python caller. The command line has its own subclass."""

    # A pass that ends sooner than this shows no progress at all.
    delay_seconds = 2.0

    def __init__(self, quiet: bool, on_progress: OnProgress | None = None) -> None:
        self.quiet, self.on_progress, self._started = quiet, on_progress, time.monotonic()
        self.warnings: dict[str, Finding] = {}
        self.facts: dict[str, Finding] = {}

    def note(self, *findings: Finding, allowing: Collection[str] = ()) -> None:
        """Keep the facts, show any new warnings, and refuse the doubts that are not settled.

        A doubt that `allowing` names is a fact.
        """
        doubts = []
        for each in findings:
            text = redacted(each)
            if each.grade == Grade.DOUBT and each.name not in allowing:
                doubts.append(each)
            elif each.grade != Grade.WARNING:
                self.facts[text] = each
            elif text not in self.warnings:
                self.warnings[text] = each
                self._pass_on(text)
        if doubts:
            raise DoubtError.of(doubts)

    def mind(self, *findings: Finding, allowing: Collection[str] = ()) -> None:
        """Take findings as `note` does, but only warn of doubts, which nothing could settle."""
        self.note(*(e.as_fact() if e.name in allowing else e.as_warning() for e in findings))

    def record(self) -> dict[str, list[str]]:
        """Return the findings so far, as a summary has them."""
        return {"notes": list(self.facts), "warnings": list(self.warnings)}

    def _pass_on(self, text: str) -> None:
        _LOG.warning(text)
        self._show_warning(text)

    def _show_warning(self, text: str) -> None:
        warnings.warn(wording.one_line(text), StreamPCAWarning, stacklevel=_depth_of_caller())

    def alert(self, text: str) -> None:
        """Print a line about a mishap that leaves the results as they would have been."""
        _LOG.warning(text)
        to_standard_error(text)

    def tell(self, text: str) -> None:
        """Print a line on standard error, unless the job is to be quiet."""
        _LOG.info(text)
        if not self.quiet:
            to_standard_error(text)

    def mention(self, text: str) -> None:
        """Print a line on standard error, unless the job is quiet or has only just begun."""
        if self.seconds >= self.delay_seconds:
            self.tell(text)
        else:
            _LOG.info(text)

    @property
    def seconds(self) -> float:
        """Time for which the job has run."""
        return time.monotonic() - self._started

    def stopping(self, signal_number: int) -> None:
        """React to a signal that came during a pass, which will now save its state and stop."""

    def uninterruptible(self, size: int) -> AbstractContextManager[None]:
        """Return a context for the solve, during which Python cannot handle a signal.

        `size` is the side of the matrix that is solved.
        """
        return nullcontext()


class Collecting(Observer):
    """Observer that keeps warnings without showing them."""

    def _pass_on(self, text: str) -> None:
        pass


class Progress(AbstractContextManager["Progress"]):
    """A pass's progress, shown as a bar on a terminal and elsewhere as occasional lines.

    `done` counts the rows that an earlier run finished. `total` is None where it is unknown.
    """

    def __init__(
        self,
        observer: Observer,
        label: str,
        total: int | None,
        done: int,
        row_bytes: int,
        unit: str = "rows",
    ) -> None:
        self._observer, self._label, self._total = observer, label, total
        self._row_bytes, self._unit = row_bytes, unit
        self._done_before = self.done = done
        self._reported: int | None = None
        self._started = self._last_line = time.monotonic()
        self._lock = threading.Lock()
        self._bar = None
        if not observer.quiet and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=wording.one_line(label),
                total=total,
                initial=done,
                unit=f" {unit}",
                unit_scale=True,
                dynamic_ncols=True,
                delay=observer.delay_seconds,
            )

    def __enter__(self) -> "Progress":
        _LOG.info("%s: started", self._label)
        self._report(self.done)
        return self

    def advance(self, rows: int) -> None:
        """Count more rows as done. Any thread may call this."""
        with self._lock:
            self.done += rows

    def show(self, last: bool = False) -> None:
        """Update the bar, or print a line if one is due. The `last` line sums up the pass."""
        now, done = time.monotonic(), self.done
        elapsed = now - self._started
        rate = (done - self._done_before) / max(elapsed, 1e-9)
        throughput = f"{wording.size(rate * self._row_bytes)}/s"
        self._report(done)
        if self._bar is not None:
            self._bar.set_postfix_str(throughput, refresh=False)
            self._bar.update(done - self._bar.n)
        if last:
            line = f"{done:,} {self._unit} in {elapsed:,.1f} s, {throughput}"
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, line = now, f"{done:,} {self._unit}, {throughput}"
            if self._total:
                from tqdm import tqdm

                left = tqdm.format_interval((self._total - done) / rate) if rate else "?"
                line = f"{done / self._total:.0%}, {line}, {left} left"
        else:
            return
        is_printed = self._bar is None and elapsed >= self._observer.delay_seconds
        (self._observer.tell if is_printed else _LOG.info)(f"{self._label}: {line}")

    def _report(self, done: int) -> None:
        if self._observer.on_progress and done != self._reported:
            self._reported = done
            self._observer.on_progress(self._label, done, self._total)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if error_type is None:
                self.show(last=True)
        finally:
            if self._bar is not None:
                self._bar.close()


def to_standard_error(line: str) -> None:
    with suppress(OSError):  # a log that is full or closed is no reason to stop a job
        print(wording.one_line(line), file=sys.stderr, flush=True)


def _depth_of_caller() -> int:
    """Return the `stacklevel` at which a warning names the user's own line."""
    ours = "streampca", "contextlib"  # which runs our context managers
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ours:
        depth, frame = depth + 1, frame.f_back
    return depth


class Signalled(BaseException):
    """Exception raised at the first safe point after a signal has come."""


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
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # now, because starting it lifts the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
