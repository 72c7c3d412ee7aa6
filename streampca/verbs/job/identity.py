"""A job's identity tells whether a checkpoint belongs to it."""

import numpy as np
import scipy

from streampca.bind.prepared import PreparedRows
from streampca.core.kernels.compiled import is_compiled
from streampca.options.table import DIGESTED
from streampca.stored import fingerprint, nested_digest
from streampca.version import SIZES_REVISION, __version__


def job_identity(verb: str, rows: PreparedRows, model: str | None) -> str | None:
    """Digest all that decides a job's bits, or return None if its rows cannot be read again.

    `model` is the id of the model that it applies, or the address of the one that it writes.
    """
    whole, options = rows.whole, rows.options
    if whole.identity() is None:
        return None
    # Indirect options count by what they point at, so two ways to say one thing are one job.
    of_rows = (
        whole.identity(),
        whole.sample_digest(),
        whole.row_info_digest(),
        rows.groups,
        options.shard,
    )
    of_columns = rows.inputs.identity(), nested_digest(rows.columns.weights), options.dtype
    job = verb, model, of_rows, of_columns, arithmetic_versions()
    return fingerprint([job, *options.changed(DIGESTED).items()])


def arithmetic_versions() -> tuple[object, ...]:
    """Return what must stay the same for half-made sums to be carried on with the same bits."""
    return __version__, SIZES_REVISION, np.__version__, scipy.__version__, is_compiled()
