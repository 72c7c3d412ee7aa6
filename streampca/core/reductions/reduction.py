"""The shape that every summing pass has: tiles in, and a result that merges with its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from streampca.core.blocks import Tile, TileSize
from streampca.core.kernels.gram import PanelMap

Result = TypeVar("Result")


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
    @abstractmethod
    def result_bytes(self) -> int: ...

    @property
    @abstractmethod
    def working_bytes(self) -> int:
        """What a reducer holds besides its result."""

    @property
    def shared_bytes(self) -> int:
        """The recipe's own arrays."""
        return 0

    @property
    def import_bytes(self) -> int:
        """What a process takes to load the libraries that only this recipe needs."""
        return 0

    @property
    def gram_size(self) -> int:
        """The side of the Gram matrix that it fills, if any."""
        return 0

    @property
    def least_segment_rows(self) -> int:
        """Rows enough that a result is cheap beside summing them."""
        return 0
