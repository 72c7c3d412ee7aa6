"""The ways from rows to a model. The shape and the options choose one, never the budget."""

from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import most_components
from streampca.engine.job import Job
from streampca.engine.request import Request
from streampca.routes.covariance import Covariance
from streampca.routes.iterative import Iterative
from streampca.routes.route import Route
from streampca.routes.wide import Wide

# Up to here the covariance is cheap, and gives a model that can be merged.
_MOST_COLUMNS_NEVER_WIDE = 4096


def route_for(job: Job) -> Route:
    if job.options.solver == "iterative":
        return Iterative(job)
    return Wide(job) if _goes_wide(job, job.rows_fitted, len(job.columns)) else Covariance(job)


def eigenproblem_size(request: Request, rows: int | None) -> int:
    """The side of the matrix that an exact route solves."""
    if request.model or request.options.solver == "iterative":
        return 0
    columns = request.planned_columns
    return rows or 0 if _goes_wide(request, rows, columns) else columns


def least_bytes(request: Request) -> int:
    """What the solve is sure to need, as far as the inputs' metadata tells."""
    may_be_fewer = request.options.row_mask is not None or request.options.weights is not None
    rows = None if may_be_fewer else request.inputs.rows
    size = eigenproblem_size(request, 1 if rows is None else rows)
    wanted = most_components(rows or 1, size, request.options)
    return 8 * size**2 + eigensolve_bytes(size, wanted)


def is_wide(rows: int, columns: int) -> bool:
    return columns > max(rows, _MOST_COLUMNS_NEVER_WIDE)


def _goes_wide(request: Request, rows: int | None, columns: int) -> bool:
    keeps_moments = request.options.shard or request.pooled
    return not keeps_moments and rows is not None and is_wide(rows, columns)
