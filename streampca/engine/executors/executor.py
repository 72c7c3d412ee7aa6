"""What a way of running provides. Executors know tasks and their order, and nothing of PCA."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from streampca.core.kernels.gram import PanelMap
from streampca.engine.schedule import Demand, Schedule
from streampca.sources.stack import Swap
from streampca.storage.places import Watched

# A result wherever the executor keeps it: the value itself, or a reference to it on a cluster.
Handle = Any


class Item(Protocol):
    """What one task works on."""

    @property
    def rows(self) -> int: ...

    def with_sources(self, swap: Swap) -> Self:
        """A copy that reads each piece from `swap(piece)`."""


@dataclass(frozen=True)
class Workplace:
    """What an executor lends to a worker."""

    panel_map: PanelMap
    advance: Callable[[int], None]  # reports rows done, and raises if the pass was abandoned


class Task(Protocol):
    """A picklable recipe for a worker."""

    def worker(self, workplace: Workplace) -> Callable[[Any], Any]:
        """Allocate one thread's buffers, and return the function that it calls on each item."""


@dataclass(frozen=True)
class Watch:
    advance: Callable[[int], None]  # counts rows done; safe in any thread
    poll: Callable[[], None]  # to call often from the coordinating thread; raises to stop the pass


class Executor(ABC):
    # Whether tasks run in other processes, perhaps on other machines.
    distributed: ClassVar[bool]

    @abstractmethod
    def schedule(self, demand: Demand, room_bytes: int, most_workers: int | None) -> Schedule:
        """The fastest way to run within `room_bytes` here, or the smallest if none fits."""

    @abstractmethod
    def start(self, files: Sequence[Watched]) -> None:
        """Get ready to run tasks, on workers that see `files` as this process does."""

    @abstractmethod
    def map(
        self, task: Task, items: Iterable[Item], schedule: Schedule, watch: Watch
    ) -> Generator[tuple[Any, Handle], None, None]:
        """Each item with its finished result, in order. The first to fail raises its error."""

    @abstractmethod
    def combine(self, function: Callable[[Any, Any], Any], first: Handle, second: Handle) -> Handle:
        """`function(first, second)`, which may use up `second`. Values will do as handles."""

    @abstractmethod
    def fetch(self, handle: Handle) -> Any: ...
