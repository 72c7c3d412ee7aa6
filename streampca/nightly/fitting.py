"""The nightly fit: the ordinary `Fit`, on a runner that reads only what its cache lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from streampca import wording
from streampca.bind.notes import dataset_notes
from streampca.bind.prepared import rows_to_fit
from streampca.core.labels.columns import Columns
from streampca.core.labels.periods import periods_as_options
from streampca.core.model.data import Model
from streampca.core.prepare.column_steps import FillAbsent
from streampca.core.prepare.steps import needs_survey
from streampca.core.reductions.reduction import Result, Tally
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.passes.summing import SumPass
from streampca.engine.runner import Runner
from streampca.errors import InputError, blaming
from streampca.findings import finding
from streampca.fitting.fit import Eigenproblem, Fit, check_fittable
from streampca.fitting.provenance import Provenance, fit_notes, with_answers
from streampca.io.sources.stack import Stack
from streampca.nightly.agenda import Agenda
from streampca.nightly.cache import Ages, Clash, Lost, SumCache
from streampca.nightly.dates import ages_of
from streampca.nightly.listing import Member
from streampca.nightly.opening import inputs_to_fit, with_facts
from streampca.stored import MOMENTS_PASS, fingerprint, nested_digest
from streampca.verbs.job import Caller, Outputs, Workspace, arithmetic_versions

_MOST_COMPARED = 8


def fitted(
    members: Sequence[Member], agenda: Agenda, caller: Caller
) -> tuple[Model, list[Member], Columns]:
    """Fit the members. Return the model, the members as opened, and the columns chosen from.

    If the cache turns out to lack a member's sums, the fit starts again with that one opened too.
    `Lost` is raised if it has no file.
    """
    if not any(member.place for member in members):
        raise InputError(f"{agenda.config.path} has no rows that can be read. Check its inputs.")
    everything = needs_survey(agenda.config.options)  # since all the inputs decide what is learnt
    wanted = {member.entry.name for member in members if member.is_due or everything}
    while True:
        try:
            agenda.home.sums.in_use.clear()
            return _fitted(members, wanted, agenda, caller)
        except Lost as lost:
            if absent := [
                m.entry.name for m in members if m.entry.name in lost.names and not m.place
            ]:
                raise Lost(absent) from None
            wanted |= set(lost.names)


def _fitted(
    members: Sequence[Member], wanted: set[str], agenda: Agenda, caller: Caller
) -> tuple[Model, list[Member], Columns]:
    """Try the fit with only the `wanted` members opened. Raise `Lost` if it needs others."""
    config, cache = agenda.config, agenda.home.sums
    inputs, opened = inputs_to_fit(members, wanted, config, agenda.columns)
    check_fittable(inputs, pooled=True)
    workspace = Workspace(Outputs(inputs.options), caller, agenda.home.store.work)
    rows = rows_to_fit(inputs, workspace.scratch(Eigenproblem.of(inputs, pooled=True)))
    fit = Fit(rows, pooled=True)
    known = {member.entry.name: member for member in with_facts(opened, rows)}
    members = [known.get(member.entry.name, member) for member in members]
    if "repeats" not in inputs.answers and (others := _overlapping(members) - known.keys()):
        raise Lost(others)  # whose rows are then compared with the new ones, but not summed again
    runner = CachingRunner(
        **vars(workspace.runner(rows)),
        fit=fit,
        cache=cache,
        members=members,
        opened=list(known),
        reading=fingerprint(agenda.reading.items()),
        ages=_ages(members, config.settings.half_life),
    )
    fit.plan(runner)
    entries = [member.entry for member in members]
    datasets = (origin.dataset for entry in entries for origin in entry.origins)
    workspace.start(runner, rows, [*rows.notes(), *dataset_notes(datasets)])
    provenance = Provenance(
        origins=[origin for entry in entries for origin in entry.origins],
        notes=[note for entry in entries for note in entry.notes],
        rows_masked=sum(entry.rows_masked for entry in entries),
    )
    model = fit.run(runner, provenance)
    recorded = periods_as_options(each.period for each in entries)
    model = replace(model, options={**model.options, **recorded})
    if runner.ages:  # the moments are the last to be merged
        model = replace(model, options={**model.options, "effective_rows": cache.effective_rows})
    caller.observer.note(*fit_notes(rows, model), allowing=inputs.answers)
    return with_answers(model, inputs.answers), members, inputs.columns


def _overlapping(members: Sequence[Member]) -> set[str]:
    """Name, for each member that is due, the last few others that may have some of its rows.

    Those are in its partition, or cover some of its period. State of format 2 has no periods.
    """
    names: set[str] = set()
    earlier = [each.entry for each in members if each.place and not each.is_due]
    due = {(m.entry.partition, m.entry.period) for m in members if m.is_due and not m.entry.span}
    for partition, period in due if earlier else ():
        found = [
            each.name
            for each in earlier
            if each.partition == partition
            or (period and (each.period.overlaps(period) if each.period else not each.sketch))
        ]
        names.update(found[-_MOST_COMPARED:])
    return names


def _ages(members: Sequence[Member], half_life: timedelta | None) -> Ages | None:
    if not half_life:
        return None
    names, ages = [m.entry.name for m in members], ages_of([m.entry.path for m in members])
    return Ages(half_life, dict(zip(names, ages, strict=True)))


@dataclass(kw_only=True)
class CachingRunner(Runner):
    """Runner that sums each member separately, and only if the cache lacks its sums."""

    fit: Fit
    cache: SumCache
    members: Sequence[Member]
    opened: Sequence[str]  # the names of the members that are the parts of the fit's rows
    reading: str  # a digest of the options that decide the moments
    ages: Ages | None

    def sum(self, summing: SumPass[Result]) -> Result:
        assert isinstance(summing.rows, Stack)
        parts = dict(zip(self.opened, self.fit.rows.parts(summing.rows), strict=True))
        key_of, keys, cached = self._keying(summing), {}, self.cache.keys()
        for member in self.members:
            candidates = (key_of(member, has_gaps) for has_gaps in (False, True))
            keys[member.entry.name] = next((key for key in candidates if key in cached), "")
        lacking = [member for member in self.members if not keys[member.entry.name]]
        if unopened := [m.entry.name for m in lacking if m.entry.name not in parts]:
            raise Lost(unopened)
        if again := [member.entry.label for member in lacking if not member.is_due]:
            self._warn_of_rebuilding(summing.name, again)
        for member in lacking:
            own = replace(summing, rows=parts[member.entry.name], remembered=False, number=None)
            result = self._sum_member(own, member, key_of(member, True))
            key = key_of(member, isinstance(result, Tally) and bool(result.gaps.any()))
            self.cache.put(key, result)
            keys[member.entry.name] = key
            del result
        try:
            return self.cache.merged(keys, summing.reduction, self.ages)
        except Clash as clash:
            member = next(member for member in self.members if member.entry.name == clash.name)
            with blaming(member.place.address if member.place else None):
                raise clash.error.moved(-clash.error.row, member.entry.path) from None

    def _keying(self, summing: SumPass[Any]) -> Callable[[Member, bool], str]:
        """Return the function that gives a member's key, given whether it has missing values.

        A key digests all that decides this pass's sums, so nothing is ever invalidated by hand.
        Without missing values, a member's sums hold whatever would have been imputed.
        """
        rows, steps, means = self.fit.rows, summing.rows.steps, summing.reduction.gap_fill
        absent = steps.get(FillAbsent)
        preparing = steps.digest(), nested_digest(absent and absent.means), rows.groups
        columns, parameters = _columns_digest(rows.columns), summing.reduction.parameters
        recipe = self.reading, columns + (summing.choice or ""), (*preparing, parameters)
        filling = nested_digest(means and [means.shift, means.remainder])

        def key_of(member: Member, has_gaps: bool) -> str:
            parts = member.entry.version, recipe, filling if has_gaps else ""
            return f"{summing.name}-{fingerprint([parts])}"

        return key_of

    def _sum_member(self, summing: SumPass[Result], member: Member, key: str) -> Result:
        """Sum one member with a checkpoint of its own, which the next run finds after a kill."""
        assert member.place is not None
        sample = summing.rows.sample_digest()
        identity, name = (
            fingerprint([(key, sample, arithmetic_versions(self.fit.rows.options))]),
            summing.name,
        )
        every = self.fit.rows.options.checkpoint_every
        checkpoint = Checkpoint([self.checkpoint.work], identity, every)
        if checkpoint.load():
            checkpoint.set_aside()
        own = Runner(self.executor, checkpoint, self.observer, self.measure_budget)
        labelled = replace(self.planned.passes[name], label=f"{member.entry.name}, {name}")
        own.planned = replace(self.planned, passes={name: labelled})
        with blaming(member.place.address):
            result = own.sum(summing)
            summing.rows.check_unchanged()
        self.cache.rows_read.update({member.entry.label: own.rows_read[MOMENTS_PASS]})
        return result

    def _warn_of_rebuilding(self, pass_name: str, paths: Sequence[str]) -> None:
        """Warn that inputs which have not changed are read again."""
        surveyed = "a surveyed value or " if needs_survey(self.fit.rows.options) else ""
        what = "moments" if pass_name == MOMENTS_PASS else "surveys"
        count, inputs = wording.count(len(paths), "input"), wording.some(paths, 3)
        self.observer.note(
            finding("read-again.lost", sums=what, count=count, inputs=inputs, surveyed=surveyed)
        )


def _columns_digest(columns: Columns) -> str:
    """Digest the columns by their names if they have any, and otherwise by position and grid."""
    if columns.spanned:
        both = replace(columns, spanned=None), columns.spanned
        return nested_digest(list(map(_columns_digest, both)))
    if columns.names:
        return nested_digest([columns.names, columns.weights, *filter(None, [columns.alleles])])
    grid = columns.grid
    numbers = [each.values for each in grid.coordinates.values()] if grid else []
    coarse = [each.astype("f4") if each.dtype.kind in "iuf" else each.tolist() for each in numbers]
    return nested_digest(
        [columns.total, columns.places, columns.weights, grid and grid.shape, *coarse]
    )
