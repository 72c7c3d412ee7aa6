"""The reading by which a night learns what its new files are: their sketches, and their ids."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.bind.inputs import Inputs, bind
from streampca.bind.opening import bind_input, find_inputs
from streampca.bind.prepared import rows_as_stored
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step, safe_name
from streampca.core.reductions.sketch import SketchReduction, hashed_texts
from streampca.engine.passes.summing import SumPass
from streampca.errors import EmptyPartError, InputError, blaming
from streampca.fitting.routes import passing_tiles
from streampca.nightly.agenda import Agenda
from streampca.nightly.listing import Member
from streampca.nightly.manifest import Entry, ScoresFile
from streampca.nightly.opening import inputs_to_fit, inputs_to_score, with_facts
from streampca.verbs.job import Caller, Outputs, Workspace
from streampca.verbs.reading import scratch_here


def examined(
    members: Sequence[Member], known: Sequence[Member], agenda: Agenda, caller: Caller
) -> list[Entry | None]:
    """Return each member's entry with its sketch, or None for a part with no rows.

    `known` are the job's members, the first of which decides the columns.
    """
    if not (full := [each for each in members if not _is_empty(each)]):
        return [None] * len(members)
    inputs = _inputs(full, known, agenda)
    workspace = Workspace(Outputs(inputs.options), caller, agenda.home.store.work)
    rows = rows_as_stored(inputs, workspace.scratch())
    reduction = SketchReduction(passing_tiles(rows.stack), rows.columns.names)
    summing = SumPass(name="sketches", title="New files", rows=rows.stack, reduction=reduction)
    runner = workspace.runner(rows)
    runner.plan([summing], rows)
    workspace.start(runner, rows, ())
    found = {}
    for member, part in zip(with_facts(full, rows), rows.parts(), strict=True):
        with blaming(member.place.address if member.place else None), rows.explaining_errors():
            sketch = runner.sum(replace(summing, rows=part))
            part.check_unchanged()
        found[member.entry.label] = member.entry.but(sketch=sketch.text)
    return [found.get(each.entry.label) for each in members]


def share_kept(
    members: Sequence[Member], files: Iterable[ScoresFile], agenda: Agenda, *, or_by_count: bool
) -> float:
    """Return the share of some scored rows that are among the members', or 0 if it is unknown.

    It goes by the ids, or by any names or times that label the rows. If there are none, it may go
    `or_by_count`.
    """
    locations = [agenda.home.store.location(each.path) for each in files]
    with suppress(InputError), scratch_here() as scratch:
        new = rows_as_stored(_inputs(members, (), agenda), scratch)
        labels = {safe_name(each.name): each for each in new.labels()}
        asked = safe_name((new.options.id_column or "").rpartition("/")[2])
        names = (
            [asked] if asked in labels else [n for n, e in labels.items() if e.dtype.kind in "MO"]
        )
        spec = Spec(fallback="/scores", carried=tuple(labels[name].name for name in names))
        old = rows_as_stored(bind(find_inputs(locations), spec), scratch)
        theirs = {safe_name(each.name): each for each in old.labels()}
        if not (names := [name for name in names if name in theirs]):
            return float(or_by_count and old.stack.rows <= new.stack.rows)
        had, has = (_hashed([own[name] for name in names]) for own in (theirs, labels))
        return float(np.isin(had, has).mean()) if len(had) else 1.0
    return 0.0


def _inputs(members: Sequence[Member], known: Sequence[Member], agenda: Agenda) -> Inputs:
    config = agenda.config
    if agenda.frozen:
        return inputs_to_score(members, agenda.frozen, config.options_for("transform"), config)
    names = {each.entry.name for each in members}
    deciding = [m for m in known if m.place and not (m.is_new or m.entry.name in names)][:1]
    return inputs_to_fit([*deciding, *members], names, config, agenda.columns)[0]


def _is_empty(member: Member) -> bool:
    if member.is_new and member.place and member.place.below:
        with suppress(InputError):  # which is reported when it is opened as the options say
            try:
                bind_input(member.place, Spec())
            except EmptyPartError:
                return True
    return False


def _hashed(labels: Sequence[Labels]) -> Array:
    """Hash each row's labels as text, since a format may have given them another type."""
    parts = [np.empty(0, np.uint64)]
    for blocks in in_step(labels, LABELS_AT_ONCE):
        texts = (
            np.asarray(own.as_text(block), TEXT) for own, block in zip(labels, blocks, strict=True)
        )
        parts.append(hashed_texts(map("\0".join, zip(*texts, strict=True))))
    return np.concatenate(parts)
