"""What every route provides, and what it has to run its passes with."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from streampca.core.blocks import Tiles
from streampca.core.gram import SPARSE_TILE_ROWS, panels, passing_tile_rows
from streampca.core.model import Model
from streampca.core.summation import Result, Summation, pack, unpack
from streampca.engine import summing_pass
from streampca.engine.job import Job
from streampca.engine.merge_tree import MergeTree
from streampca.engine.passes import Runner
from streampca.engine.plan import Plan, Step
from streampca.errors import BadValueError
from streampca.sources.stack import Stack
from streampca.sources.stream import Stream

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
        summation: Summation[Result],
        *,
        number: int | None = None,
        unit: str = "rows",
    ) -> Result:
        """Run the planned pass `name`, or the `number`th of several such."""
        stage, suffix = self.plan.passes[name], "" if number is None else f" {number}"
        tree = MergeTree(summation, name + suffix.strip(), self.runner)
        try:
            self.rows_read = summing_pass.run(
                rows, summation, tree, stage.schedule, self.runner, stage.label + suffix, unit
            )
            if len(panels(summation.gram_size or 1)) > 1:
                tree.save()  # a solve this large takes a while
            return tree.finish() if tree.rows else summation.summer(map)(())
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
        summation: Summation[Result],
        unit: str = "rows",
        number: int | None = None,
    ) -> Result:
        summed = partial(self.sum, name, rows, summation, number=number, unit=unit)
        return self.once(f"{name}{number or ''}", summation.result_type, summed)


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


def passing_tiles(rows: Stack | Stream) -> Tiles:
    """For a pass that makes no Gram matrix."""
    return rows.tiles(SPARSE_TILE_ROWS if rows.is_sparse else passing_tile_rows(rows.columns))
