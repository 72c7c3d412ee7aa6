"""Every summing pass is a reduction: tiles go in, and a result that merges comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from streampca.core.blocks import Tile, TileSize
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.gaps import Means

Result = TypeVar("Result")


class Footprint(NamedTuple):
    """A footprint is the memory that a reduction takes, in bytes."""

    result: int
    working: Mapping[str, int]  # held by each reducer besides its result, in named terms
    shared: int = 0  # the reduction's own arrays


@dataclass(frozen=True, eq=False)
class Reduction(ABC, Generic[Result]):
    """A reduction is a picklable recipe whose result is a dataclass of arrays and scalars."""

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
        """Merge the results of two consecutive runs of rows. This may overwrite `second`.

        A `BadValueError` lies in the first row of either run, and its row is 0 for that of `first`.
        """

    @property
    def parameters(self) -> object:
        """This is whatever decides the result besides the rows and the options, for cache keys."""
        return None

    @property
    def gap_fill(self) -> Means | None:
        """These are the means that fill gaps. They decide the result only where there are any."""
        return None

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    def gram_size(self) -> int:
        """This is the side of the Gram matrix that the reduction fills, or 0 if it fills none."""
        return 0

    @property
    def least_segment_rows(self) -> int:
        """A segment needs this many rows for its result to be cheap beside summing them."""
        return 0
