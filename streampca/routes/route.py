"""What every route provides, and what it has to run its passes with."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from streampca.core.blocks import TileSize
from streampca.core.kernels.gram import SPARSE_TILE_ROWS, panels, passing_tile_rows
from streampca.core.model.data import Model
from streampca.core.reductions.reduction import Reduction, Result
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.passes.merge_tree import MergeTree
from streampca.engine.plan import Plan, Step
from streampca.engine.runner import Runner
from streampca.errors import BadValueError
from streampca.inputs.stream import Stream
from streampca.sources.stack import Stack
from streampca.stored import pack, unpack

# For each column: a survey or a model's vectors, and their temporaries.
VECTOR_BYTES = 120


@dataclass
class Fitting:
    """One run of a route."""

    runner: Runner
    plan: Plan
    replan: Callable[[int], Plan]  # for that many components
    folder: Path  # for the route to make and fill, if it needs scratch space
    rows_read: int = 0  # by the last pass

    def sum(
        self,
        name: str,
        rows: Stack | Stream,
        reduction: Reduction[Result],
        *,
        number: int | None = None,
        unit: str = "rows",
    ) -> Result:
        """Run the planned pass `name`, or the `number`th of several such."""
        stage, suffix = self.plan.passes[name], "" if number is None else f" {number}"
        tree = MergeTree(reduction, name + suffix.strip(), self.runner)
        try:
            self.rows_read = summing.run(
                rows, reduction, tree, stage.schedule, self.runner, stage.label + suffix, unit
            )
            if len(panels(reduction.gram_size or 1)) > 1:
                tree.save()  # a solve this large takes a while
            return tree.finish() if tree.rows else reduction.reducer(map)(())
        except BadValueError as error:
            raise rows.locate(error) from None

    def once(self, name: str, kind: type[Result], make: Callable[[], Result]) -> Result:
        """The result of `make`, which a later run finds in the checkpoint."""
        if earlier := self.runner.checkpoint.recall(name):
            with earlier as arrays:
                self.rows_read = 0
                return unpack(kind, arrays)
        result = make()
        self.runner.checkpoint.remember(name, lambda: pack(result))
        return result

    def sum_once(
        self,
        name: str,
        rows: Stack | Stream,
        reduction: Reduction[Result],
        unit: str = "rows",
        number: int | None = None,
    ) -> Result:
        summed = partial(self.sum, name, rows, reduction, number=number, unit=unit)
        return self.once(f"{name}{number or ''}", reduction.result_type, summed)


class Route(ABC):
    name: ClassVar[str]
    mapping_label: ClassVar[str | None] = None
    scratch_bytes = 0  # on disk

    def __init__(self, job: Job) -> None:
        self.job = job
        self.columns = job.rows.columns

    @property
    @abstractmethod
    def planned_components(self) -> int: ...

    def model_bytes(self, n_components: int) -> int:
        return self.columns * (8 * n_components + VECTOR_BYTES)

    @abstractmethod
    def steps(self, n_components: int) -> list[Step]: ...

    @abstractmethod
    def fit(self, fitting: Fitting) -> tuple[Model, int]:
        """The model, and the rows that the route's main pass read in this run."""


def passing_tiles(rows: Stack | Stream) -> TileSize:
    """For a pass that makes no Gram matrix."""
    return rows.tiles(SPARSE_TILE_ROWS if rows.is_sparse else passing_tile_rows(rows.columns))
