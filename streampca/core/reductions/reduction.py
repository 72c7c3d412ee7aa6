"""The shape that every summing pass has: tiles in, and a result that merges with its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from streampca.core.blocks import Tile, TileSize
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.gaps import Means

Result = TypeVar("Result")


class Footprint(NamedTuple):
    """The memory that a reduction takes, in bytes."""

    result: int
    working: Mapping[str, int]  # held by each reducer besides its result, in named terms
    shared: int = 0  # the reduction's own arrays
    imports: int = 0  # what a process takes to load the libraries that only it needs


@dataclass(frozen=True, eq=False)
class Reduction(ABC, Generic[Result]):
    """A picklable recipe. Its result is a dataclass of arrays and scalars."""

    tiles: TileSize

    result_type: ClassVar[type]

    @abstractmethod
    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Result]:
        """Allocate one thread's buffers, and return the function that sums a run of tiles.

        A `BadValueError` counts its row from the start of the tile that was taken last.
        """

    @staticmethod
    @abstractmethod
    def merge(first: Result, second: Result) -> Result:
        """Of consecutive rows. It may use up `second`. An error is in the first row of either,
        and its row is 0 for `first`.
        """

    @property
    def parameters(self) -> object:
        """Whatever decides the result besides the rows and the options, for a cache's keys."""
        return None

    @property
    def gap_fill(self) -> Means | None:
        """The means that fill missing values, which decide the result only where there are any."""
        return None

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    def gram_size(self) -> int:
        """The side of the Gram matrix that it fills, if any."""
        return 0

    @property
    def least_segment_rows(self) -> int:
        """Rows enough that a result is cheap beside summing them."""
        return 0
