"""A `Route` is one way to get from prepared rows to a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from streampca.bind.prepared import PreparedRows
from streampca.core.blocks import TileSize
from streampca.core.kernels.gram import SPARSE_TILE_ROWS, passing_tile_rows
from streampca.core.model.data import Model
from streampca.engine.runner import Runner
from streampca.engine.stages import Stage
from streampca.io.sources.stack import Stack, Uncounted

VECTOR_BYTES = 120  # for each column: a survey's or a model's vectors, and their temporaries


class Route(ABC):
    """A route declares its stages, and then runs the same passes through a `Runner`."""

    name: ClassVar[str]
    numbers_passes: ClassVar[bool] = True  # which a route cannot if it repeats them
    rows_read = 0  # by its main pass, once it has run

    def __init__(self, rows: PreparedRows, row_count: int | None) -> None:
        """Make the route. `row_count` is how many rows the model is to have, if that is known."""
        self.rows, self.options, self.row_count = rows, rows.options, row_count
        self.columns = rows.own.columns

    @property
    @abstractmethod
    def planned_components(self) -> int:
        """This is the number of components, or a stand-in for it where the variances decide."""

    def model_bytes(self, n_components: int) -> int:
        """Return the size of the model, which is held for as long as scores are written."""
        return self.columns * (8 * n_components + VECTOR_BYTES)

    @abstractmethod
    def stages(self, n_components: int) -> list[Stage]:
        """Return its passes and its solve in order, for the plan."""

    @abstractmethod
    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        """Run the stages. `replan` plans the whole job again for a number of components."""


def passing_tiles(rows: Stack | Uncounted) -> TileSize:
    """Return the size of the tiles for a pass that makes no Gram matrix."""
    return rows.tiles(SPARSE_TILE_ROWS if rows.is_sparse else passing_tile_rows(rows.columns))
