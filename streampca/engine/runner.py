"""What all passes share: progress, signals, and saving their state when they stop early."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from streampca.engine.checkpoint import Checkpoint
from streampca.engine.executors.executor import Executor, Handle, Item, Task, Watch
from streampca.engine.interrupts import Signalled, deferred_signals
from streampca.engine.observer import Observer, Progress
from streampca.engine.schedule import Schedule
from streampca.errors import InputError, StreamPCAError


@dataclass(frozen=True)
class Runner:
    """The services that one job's passes run on."""

    executor: Executor
    checkpoint: Checkpoint
    observer: Observer

    def run(
        self,
        task: Task,
        items: Iterable[Item],
        schedule: Schedule,
        progress: Progress,
        *,
        take: Callable[[Any, Handle], None],
        save: Callable[[], None],
    ) -> None:
        """Pass each item and its result to `take`, in order, with a `save` now and then."""
        with deferred_signals(self.observer.stopping) as check_signals:

            def poll() -> None:
                try:
                    check_signals()
                except Signalled:
                    if not self.executor.distributed:
                        save()  # before waiting for threads, which a silent server can hold up
                    raise
                progress.show()

            results = self.executor.map(task, items, schedule, Watch(progress.advance, poll))
            try:
                with closing(results):
                    for item, handle in results:
                        take(item, handle)
                        del item, handle  # the plan does not count them beside the next task
                        if self.checkpoint.is_due():
                            save()
                check_signals()
            except InputError:
                raise
            except BaseException:
                with suppress(StreamPCAError):  # the first error is the one to report
                    save()
                raise
