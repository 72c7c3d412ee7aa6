"""The shape of the data and the options choose a route. The budget never does."""

from dataclasses import dataclass, replace

from streampca import wording
from streampca.bind.inputs import Inputs
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import most_components
from streampca.fitting.covariance import Covariance
from streampca.fitting.em import ExpectationMaximization
from streampca.fitting.iterative import Iterative
from streampca.fitting.route import Route
from streampca.fitting.wide import Wide
from streampca.options.table import Options
from streampca.sizes import SIZES


def is_wide(rows: int, columns: int) -> bool:
    """Tell whether the Gram matrix of the rows is the one to solve, rather than the covariance."""
    return columns > max(rows, SIZES.most_columns_never_wide)


@dataclass(frozen=True)
class Eigenproblem:
    """An eigenproblem is what a fit will have to solve, as far as its shape and options tell."""

    options: Options
    rows: int | None  # None if they are not known
    columns: int
    pooled: bool = False  # whether the moments are to join those of other rows

    @classmethod
    def of(cls, inputs: Inputs, pooled: bool = False) -> "Eigenproblem":
        """Go by the inputs' metadata alone."""
        return cls(inputs.options, inputs.rows, inputs.planned_columns, pooled)

    @property
    def route(self) -> type[Route]:
        if self.options.solver == "iterative":
            return Iterative
        may_be_wide = self.rows is not None and not (self.pooled or self.options.shard)
        if may_be_wide and is_wide(self.rows or 0, self.columns):
            return Wide
        return ExpectationMaximization if self.options.missing == "em" else Covariance

    @property
    def size(self) -> int:
        """This is the side of the matrix that an exact route solves."""
        return {Iterative: 0, Wide: self.rows or 0}.get(self.route, self.columns)

    @property
    def least_bytes(self) -> int:
        """The solve is sure to need this much, even if a mask leaves hardly any rows."""
        may_be_fewer = self.options.row_mask is not None or self.options.weights is not None
        rows = 1 if may_be_fewer or self.rows is None else self.rows
        size = replace(self, rows=rows).size
        return 8 * size**2 + eigensolve_bytes(size, most_components(rows or 1, size, self.options))

    @property
    def likely_bytes(self) -> int:
        """This much is enough for the solve and the model, unless the rows are unknown and many."""
        rows = SIZES.most_columns_never_wide if self.rows is None else self.rows
        size, count = (
            replace(self, rows=rows).size,
            most_components(rows, self.columns, self.options),
        )
        solving = 24 * size**2 + eigensolve_bytes(size, min(count, size))
        return solving + 32 * self.columns * (count + 16)

    def blame(self, needed_bytes: int) -> tuple[str, str]:
        """Say what takes most of a job's memory, if the solve does, and what else would help."""
        size, wanted = self.size, self.options.n_components
        if 8 * size**2 > needed_bytes / 8:
            matrix = "covariance" if size == self.columns else "Gram matrix of its rows"
            hint = "" if isinstance(wanted, int) else " (less with a small -k)"
            remedy = (
                "" if self.options.shard else ", or find a few components with --solver iterative"
            )
            return f" for the {wording.shape((size, size))} {matrix} and its solve{hint}", remedy
        if 8 * self.columns * (wanted if isinstance(wanted, int) else size) > needed_bytes / 40:
            return f" for components of {self.columns:,} columns", ", or lower -k"
        return "", ""
