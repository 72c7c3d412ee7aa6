"""Rows that are read in this thread, by callers that take a tile at a time and keep little."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from streampca.bind.inputs import bind
from streampca.bind.opening import Input, find_inputs
from streampca.bind.prepared import PreparedRows, check_has_rows
from streampca.bind.spec import Spec
from streampca.bind.stored_scores import scores_to_restore
from streampca.core.arrays import is_sparse
from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.errors import BadValueError
from streampca.options.table import Options, Role, with_role
from streampca.storage.disk import Scratch, remove, unmade_temporary_folder


@contextmanager
def opened_scores(
    model: Model,
    scores: Any,
    carried: Sequence[str],
    observer: Observer | None = None,
    unfold: bool = False,
) -> Iterator[PreparedRows]:
    """Open a model's scores as they are stored, with those of `carried` that lie beside them.

    `unfold` is whether the caller wants their grid, and so any doubts about it.
    """
    spec = Spec.for_scores(model, Options(unfold=unfold))
    spec = spec.with_options(**dict.fromkeys(with_role(Role.GROUP, Role.COVARIATE)))
    inputs = bind(held_inputs(scores, spec.options), replace(spec, carried=tuple(carried)))
    with scratch_here() as scratch:
        rows = scores_to_restore(inputs, model, scratch)
        with reading_here(rows, observer):
            check_has_rows(rows)
            yield rows


def held_inputs(data: Any, options: Options) -> list[Input]:
    """Find inputs, with a sparse matrix converted in memory rather than in scratch space."""
    return find_inputs(data.tocsr() if is_sparse(data) and not options.sample_axes else data)


@contextmanager
def scratch_here() -> Iterator[Scratch]:
    """Yield temporary space for converting inputs, with no budget."""
    scratch = Scratch(unmade_temporary_folder(), lambda *_: 1)
    try:
        yield scratch
    finally:
        remove(scratch.root)


@contextmanager
def reading_here(rows: PreparedRows, observer: Observer | None = None) -> Iterator[None]:
    """Surround reading in this thread: warn first, place any bad value, and check for changes."""
    notes = *rows.inputs.notes, *rows.stack.notes(), *rows.row_notes
    (observer or Observer(quiet=True)).mind(*notes, allowing=rows.inputs.answers)
    try:
        yield
    except BadValueError as error:
        raise rows.stack.locate(error).labelled(rows.columns.described(error.column)) from None
    rows.stack.check_unchanged()
