"""A fit whose passes read only the inputs that the store lacks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model
from streampca.core.reductions.reduction import Reduction, Result
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.job import Job
from streampca.engine.planning import Planner
from streampca.engine.run import bad_values_named, recorded_options
from streampca.engine.runner import Runner
from streampca.errors import InputError, blaming
from streampca.inputs.stream import Stream
from streampca.nightly.cache import Clash, Leaf, Lost
from streampca.nightly.context import Context
from streampca.nightly.listing import Member
from streampca.nightly.opening import fit_request, parts_of, with_facts
from streampca.routes.learning import learning_notes, surveys
from streampca.routes.route import Fitting
from streampca.sources.stack import Stack
from streampca.stored import fingerprint
from streampca.verbs import checks
from streampca.verbs.outcome import with_provenance
from streampca.version import __version__


def fitted(members: Sequence[Member], reading: str, context: Context) -> tuple[Model, list[Member]]:
    """With what has been learnt of the members. `reading` is a digest of how they are read."""
    everything = surveys(context.config.options)  # since all the inputs decide what is learnt
    wanted = {member.entry.name for member in members if member.is_due or everything}
    while True:
        try:
            return _fitted(members, wanted, reading, context)
        except Lost as lost:
            _check_present([m for m in members if m.entry.name in lost.names])
            wanted |= set(lost.names)


def _fitted(
    members: Sequence[Member], wanted: set[str], reading: str, context: Context
) -> tuple[Model, list[Member]]:
    request, opened = fit_request(members, wanted, context.config)
    checks.check_request(request)
    planner = Planner(request, context.work, context.baseline_bytes)
    checks.check_rows(planner.job)
    known = {member.entry.name: member for member in with_facts(opened, planner.job)}
    members = [known.get(member.entry.name, member) for member in members]
    plan = planner.plan(context.executor)
    context.start(planner, plan)
    replan = partial(planner.plan, context.executor, plan)
    fitting = _StoredFitting(
        context.runner(),
        plan,
        replan,
        context.work / "fitting",
        planner=planner,
        context=context,
        members=members,
        opened=list(known),
        reading=reading,
    )
    with bad_values_named(planner):
        if planner.learning:
            planner.settle(planner.learning.learn(fitting))
            fitting.plan = replan(0)
        assert planner.route is not None
        model, _ = planner.route.fit(fitting)
    entries, job = [member.entry for member in members], planner.job
    origins = (origin for entry in entries for origin in entry.origins)
    notes = [*(note for entry in entries for note in entry.notes), *learning_notes(job)]
    model = replace(model, rows_masked=sum(entry.rows_masked for entry in entries))
    return with_provenance(model, origins, notes, recorded_options(job)), members


@dataclass(kw_only=True)
class _StoredFitting(Fitting):
    planner: Planner
    context: Context
    members: Sequence[Member]
    opened: Sequence[str]  # the names of the job's parts
    reading: str

    def sum(
        self,
        name: str,
        rows: Stack | Stream,
        reduction: Reduction[Result],
        *,
        number: int | None = None,
        unit: str = "rows",
    ) -> Result:
        assert isinstance(rows, Stack)
        job, store = self.planner.job, self.context.store
        parts = dict(zip(self.opened, parts_of(job, rows), strict=True))
        recipe = self.reading, _columns_digest(job.columns), _recipe(job, rows, reduction)
        filling = _digest(getattr(reduction, "means", None))

        def key_of(member: Member, has_gaps: bool) -> str:
            """Without gaps, its sums hold for whatever would have filled them."""
            return f"{name}-{fingerprint([(member.entry.version, recipe, filling * has_gaps)])}"

        keys = {
            member.entry.name: next(
                filter(store.has, map(partial(key_of, member), (False, True))), ""
            )
            for member in self.members
        }
        lacking = [member for member in self.members if not keys[member.entry.name]]
        if unopened := [m.entry.name for m in lacking if m.entry.name not in parts]:
            raise Lost(unopened)
        if again := [member.entry.label for member in lacking if not member.is_due]:
            self._say_why(name, again)
        for member in lacking:
            assert member.place is not None
            with blaming(member.place.address):
                part = parts[member.entry.name]
                result = self._sum_part(name, part, reduction, key_of(member, True), member)
            has_gaps = bool(np.any(getattr(result, "gaps", False)))
            store.put(key := key_of(member, has_gaps), result)
            keys[member.entry.name] = key
            del result
        try:
            return store.merged([Leaf(*named) for named in keys.items()], reduction)
        except Clash as clash:
            member = next(member for member in self.members if member.entry.name == clash.name)
            with blaming(member.place.address if member.place else None):
                raise clash.error.moved(-clash.error.row, member.entry.path) from None

    def _sum_part(
        self, name: str, rows: Stack, reduction: Reduction[Result], key: str, member: Member
    ) -> Result:
        """With a checkpoint of its own, which the next run finds if this one is killed."""
        identity = fingerprint([(key, __version__, np.__version__)])
        checkpoint = Checkpoint([self.context.work], identity, self.context.checkpoint_every)
        if checkpoint.load():
            checkpoint.set_aside()
        stage = replace(self.plan.passes[name], label=f"{member.entry.name}, {name}")
        runner = Runner(self.runner.executor, checkpoint, self.runner.observer)
        own = Fitting(runner, replace(self.plan, passes={name: stage}), self.replan, self.folder)
        result = own.sum(name, rows, reduction)
        rows.check_unchanged()
        self.context.count_read(member.entry.label, own.rows_read * (name == "moments"))
        return result

    def _say_why(self, name: str, paths: Sequence[str]) -> None:
        surveyed = "a surveyed value or " * surveys(self.context.config.options)
        what = "moments" if name == "moments" else "surveys"
        self.runner.observer.warn(
            f"Rebuilding the {what} of {wording.count(len(paths), 'input')} "
            f"({wording.some(paths, 3)}): {surveyed}the first input's columns changed, or the "
            "kept ones are lost."
        )


def _check_present(needed: Sequence[Member]) -> None:
    if archived := [member.entry.path for member in needed if member.place is None]:
        raise InputError(
            f"The kept moments of {wording.some(archived, 3)} no longer apply or are lost, and the "
            "files are archived. Undo the change of options or columns, bring the files back, or "
            "let them go with one run under keep_missing = false."
        )


def _recipe(job: Job, rows: Stack, reduction: Reduction[Any]) -> tuple[object, ...]:
    """All else that decides a pass's sums, besides the options."""
    groups = job.row_info.groups if job.row_info else ()
    between = getattr(reduction, "between", None)
    return rows.steps.digest(), _digest(rows.steps.fill), groups, between


def _columns_digest(columns: Columns) -> str:
    """Names stand for places and grids, where there are any."""
    if columns.names:
        return _digest([columns.names, columns.weights])
    grid = columns.grid
    numbers = [each.values for each in grid.coordinates.values()] if grid else []
    coarse = [each.astype("f4") if each.dtype.kind in "iuf" else each.tolist() for each in numbers]
    return _digest([columns.total, columns.places, columns.weights, grid and grid.shape, *coarse])


def _digest(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list) or hasattr(value, "__dict__"):
        return fingerprint(
            enumerate(map(_digest, getattr(value, "__dict__", {}).values() or value))
        )
    return repr(value)
