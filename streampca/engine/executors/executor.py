"""This module defines an executor, which knows tasks and their order, and nothing of PCA."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from streampca.core.kernels.gram import PanelMap
from streampca.engine.stages import Demand, Schedule
from streampca.io.sources.stack import Swap
from streampca.storage.places import Watched

# A handle is a result as the executor keeps it: the value itself, or a reference on a cluster.
Handle = Any


class Item(Protocol):
    """An item is the share of the rows that one task works on."""

    @property
    def rows(self) -> int: ...

    def with_sources(self, swap: Swap) -> Self:
        """Return a copy that reads each piece from `swap(piece)`."""


@dataclass(frozen=True)
class Workplace:
    """A workplace is what an executor lends to a worker."""

    panel_map: PanelMap
    advance: Callable[[int], None]  # reports rows done, and raises if the pass was abandoned


class Task(Protocol):
    """A task is a picklable recipe for a worker."""

    def worker(self, workplace: Workplace) -> Callable[[Any], Any]:
        """Allocate one thread's buffers, and return the function that it calls on each item."""


@dataclass(frozen=True)
class Watch:
    """An executor reports its progress through these callbacks, and is stopped through them."""

    name: str  # of the pass, for a cluster's dashboard
    advance: Callable[[int], None]  # counts rows done; safe in any thread
    poll: Callable[[], None]  # to call often from the coordinating thread; raises to stop the pass
    alert: Callable[[str], None]  # of a mishap that the pass survives


class Executor(ABC):
    """An executor schedules a pass's tasks, runs them, and holds their results."""

    distributed: ClassVar[bool]  # whether tasks run in other processes, perhaps on other machines

    @abstractmethod
    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        """Return the fastest schedule within `room_bytes` of this process, or else the smallest."""

    @abstractmethod
    def start(self, files: Sequence[Watched]) -> None:
        """Get ready to run tasks, on workers that see `files` as this process does."""

    @abstractmethod
    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        """Yield each item with its result, in order. The first to fail raises its error.

        A result is finished by the time that it is yielded.
        """

    def notes(self) -> list[str]:
        """Return the warnings about the workers that have taken part so far."""
        return []

    @abstractmethod
    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        """Return a handle to `function(first, second)`, which may use up `second`.

        A plain value will do as either handle.
        """

    def is_ready(self, handle: Handle) -> bool:
        """Tell whether `fetch` can be called without holding up a pass that is under way."""
        return True

    @abstractmethod
    def fetch(self, handle: Handle) -> Any:
        """Return the value behind a handle, in this process."""
