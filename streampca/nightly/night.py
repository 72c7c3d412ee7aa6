"""One run of a nightly job: decide, fit, check for drift, and publish what is not held."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.drift import Common, aligned
from streampca.credentials import using_storage_options
from streampca.engine import machine
from streampca.engine.runner import executor_for
from streampca.errors import InputError, StreamPCAError
from streampca.findings import finding
from streampca.io.writers.history import CURRENT_MODEL
from streampca.io.writers.model_file import as_model
from streampca.nightly import publishing
from streampca.nightly.agenda import Agenda
from streampca.nightly.alerts import Owed, age_alerts, angle_alerts, input_age, still_firing
from streampca.nightly.cache import Lost
from streampca.nightly.config import Config, Job, load_config, resolved
from streampca.nightly.decide import Decision, Verdict
from streampca.nightly.fitting import fitted
from streampca.nightly.home import Home
from streampca.nightly.inquiry import Inquiry
from streampca.nightly.listing import Member, matching_places
from streampca.nightly.manifest import Manifest, with_entries
from streampca.nightly.monitoring import recalibrated
from streampca.nightly.partitions import spelt
from streampca.nightly.publishing import Staged
from streampca.nightly.status import held_record
from streampca.nightly.succession import Change
from streampca.options.parsing import errors_spelt
from streampca.options.table import Options, accepted_by
from streampca.storage.targets import Target
from streampca.verbs import summaries
from streampca.verbs.comparing import drift_record
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record
from streampca.version import READING_REVISION

ALERT_STATUS = 3

_FOR_THE_SUMMARY_ONLY = ("explained_variance_ratio", "sampling_error", "separated", "residuals")
_ROUNDING = 1e-10  # of λ₁, by which the model of repacked rows may differ


def run_nightly(job: Job, flags: Options, caller: Caller) -> Record:
    """Do one run of the job that a config describes, and return its summary."""
    config = load_config(job, flags.given(accepted_by("run")))
    caller.observer.quiet |= config.options.quiet
    with using_storage_options(config.options.storage_options):
        home = Home(config, caller.observer)
        night = Night(config, home, caller)
        if config.options.dry_run:
            with errors_spelt(config.spelt):
                return night.planned()
        with errors_spelt(config.spelt), home.held():
            try:
                return night.run()
            except (StreamPCAError, KeyboardInterrupt) as error:
                cause = config.spelt(str(error)) or "Interrupted."
                failure = {"error": cause, "exit_status": getattr(error, "exit_status", 130)}
                with suppress(StreamPCAError):
                    home.log(night.stamp() | {"status": "failed"} | failure)
                raise


@dataclass(frozen=True)
class Proposal:
    """A decision, with the model that it leads to."""

    decision: Decision
    members: Sequence[Member]  # with what opening them has told
    model: Model
    is_changed: bool  # whether the inputs or the options differ from the manifest's
    is_new: bool = False  # whether the model does
    drift: Record | None = None
    columns: Sequence[str] | None = None
    alerts: Sequence[Record] = ()  # about that drift


class Night:
    """One run. Its caller holds the home."""

    def __init__(self, config: Config, home: Home, caller: Caller) -> None:
        self._config, self._home, self._caller = config, home, caller
        self._observer, self._started = caller.observer, time.perf_counter()
        self._skipped: dict[str, str] = {}  # addresses, and why
        self._holds = config.settings.hold_on_alert and not config.options.accept
        model = config.settings.model
        self._frozen = as_model(resolved(model, config.path)) if model else None

    def stamp(self) -> Record:
        """Return the time, and the seconds that the run has taken so far, for its record."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return {"time": now, "seconds": time.perf_counter() - self._started}

    def planned(self) -> Record:
        """Return what a run would do if its new files prove to be healthy, without doing any."""
        agenda = Agenda(self._config, self._home, self._home.manifest, self._frozen)
        owed = Owed.load(self._home.store)
        decision = Inquiry(agenda, *matching_places(self._config), (), owed, self._caller).so_far()
        members = agenda.with_due(decision.members, self._observer)
        is_changed, file = agenda.changes_the_model(members), agenda.manifest.model
        model_id = self._frozen.id if self._frozen else file.id if file and not is_changed else None
        return {
            "status": "dry run",
            "would_read": [member.entry.label for member in members if member.is_due],
            "would_remove": agenda.removed(members),
            "would_fit": is_changed and not self._frozen,
            "would_score": [m.entry.label for m in agenda.to_score(decision, members, model_id)],
            "changed_options": agenda.changed_options,
            "held": list(map(held_record, decision.held)),
        }

    def run(self) -> Record:
        """Do the run, and return its summary.

        Under `on_error = "skip"`, it starts again without each input that proves faulty.
        """
        config, home = self._config, self._home
        if config.options.report:  # now, so that the budget sees matplotlib
            self._report_target()
        places, unmatched = matching_places(config)
        self._agenda = agenda = Agenda(config, home, home.manifest, self._frozen, home.model())
        self._owed = Owed.load(home.store)
        with executor_for(config.options, (), home.store.work) as executor:
            self._caller = caller = replace(self._caller, executor=executor)
            while True:
                try:
                    inquiry = Inquiry(agenda, places, unmatched, self._skipped, self._owed, caller)
                    return self._carry_out(inquiry)
                except InputError as error:
                    if not self._may_skip(error, len(places)):
                        raise
                    self._skipped[str(error.culprit)] = cause = config.spelt(str(error))
                    self._observer.note(finding("skipped-input", cause=cause))

    def _may_skip(self, error: InputError, inputs: int) -> bool:
        """Tell whether the run may go on without the input that `error` blames."""
        is_new = error.culprit is not None and error.culprit not in self._skipped
        others = inputs - len(self._skipped) - 1
        return self._config.settings.on_error == "skip" and is_new and others > 0

    def _carry_out(self, inquiry: Inquiry) -> Record:
        """Find a model that may be published, publish it, and return the summary."""
        config, agenda, store = self._config, self._agenda, self._home.store
        proposal = self._proposed(inquiry)
        first_drift = proposal.drift
        while proposal.alerts and self._holds and self._blame(proposal, inquiry):
            proposal = self._proposed(inquiry)
        decision, held = proposal.decision, list(proposal.decision.held)
        self._observer.note(*inquiry.notes(decision), allowing=config.options.answers)
        if is_stopped := bool(proposal.alerts and self._holds):  # though no new rows are to blame
            held.append(Verdict(partition="", entries=[], alerts=list(proposal.alerts)))
        held = [self._dated(each) for each in held]
        passed = [] if self._holds else [*inquiry.alerts_on(decision.arrivals), *proposal.alerts]
        tonight = inquiry.tonight(held)
        owed = self._to_be_heard(
            held, passed, bool(decision.arrivals and tonight and tonight["rows"])
        )
        age = input_age(decision.present)
        alerts = [*age_alerts(age, config.alerts), *(a for each in held for a in each.alerts)]
        alerts += owed.alerts

        staged = None
        scored = agenda.to_score(decision, proposal.members, proposal.model.id)
        is_stopped |= not any(each.place for each in proposal.members) and proposal.is_changed
        is_withdrawing = len(decision.scores) < len(agenda.manifest.scores)
        if not is_stopped and (proposal.is_changed or scored or is_withdrawing):
            self._home.prepare()
            known = {each.partition for each in held}
            earlier = [each for each in self._owed.held if each.partition not in known]
            if owed.held or owed.alerts:
                owed.model_copy(update={"held": [*held, *earlier]}).save(store)
            proposal = self._with_limits(proposal, inquiry)
            file = None if proposal.is_new else agenda.manifest.model
            staged = publishing.stage(proposal.model, file, scored, agenda, self._caller)
        model = proposal.model if staged else self._frozen or agenda.previous
        assert model is not None
        summary: Record = self._summary(model, proposal, inquiry, staged) | {
            "status": "published" if staged else "held" if held else "unchanged",
            "drift": proposal.drift or first_drift,
            "tonight": tonight,
            "not_judged": inquiry.why_not_judged(decision, tonight),
            "input_age": age,
            "held": [held_record(each) | {"is_new": each not in self._owed.held} for each in held],
            "alerts": alerts,
            "exit_status": ALERT_STATUS if alerts else 0,
        }
        summary |= self._observer.record()
        record = self.stamp() | {k: v for k, v in summary.items() if k not in _FOR_THE_SUMMARY_ONLY}
        if staged:
            self._commit(proposal, inquiry, staged, record)
        else:
            self._end_without_a_run(proposal, record)
        is_news = staged or held != self._owed.held or (owed.alerts and not owed.is_heard)
        if config.options.report and (is_news or not self._report_target().exists()):
            self._report(model, summary["outputs"])
        repeated = owed.alerts if config.alerts.repeat else []
        heard = Owed(held=held, alerts=repeated, run=summary["run"], is_heard=True)
        if (
            (held, repeated) != (self._owed.held, self._owed.alerts)
            or owed.alerts
            or (staged and held)
        ):
            heard.save(store)
        return summary | self.stamp() | {"peak_memory_bytes": machine.peak_resident_bytes()}

    def _proposed(self, inquiry: Inquiry) -> Proposal:
        """Decide the night on what is known, and fit the model if that changes it."""
        agenda, previous = self._agenda, self._agenda.previous
        while True:
            decision = inquiry.decision()
            members = agenda.with_due(decision.members, self._observer)
            is_changed, columns = agenda.changes_the_model(members), agenda.manifest.columns
            # With all its files held, a job has none to take the columns from.
            must_wait = decision.held and not any(each.place for each in members)
            if model := self._frozen or (previous if must_wait or not is_changed else None):
                is_new = agenda.solving != agenda.manifest.solving
                drift = self._drift(model) if is_new else None
                return Proposal(decision, members, model, is_changed, is_new, drift, columns)
            self._home.prepare()
            if changed := agenda.changed_options:
                self._observer.note(finding("read-again.options", options=wording.some(changed)))
            try:
                model, members, chosen = fitted(members, agenda, self._caller)
                break
            except Lost as lost:
                inquiry.let_go(lost.names)
        if previous and self._is_only_repacked(members, model, previous):
            return Proposal(decision, members, previous, True, columns=chosen.names)
        rotate = self._config.settings.align == "rotate"
        model = aligned(model, previous, rotate) if previous else model
        if previous and rotate and model.rotation is None:
            self._observer.note(finding("new-basis"))
        drift = self._drift(model)
        alerts = angle_alerts(drift, self._config.alerts) if previous else []
        return Proposal(decision, members, model, True, True, drift, chosen.names, alerts)

    def _is_only_repacked(self, members: Sequence[Member], new: Model, old: Model) -> bool:
        """Tell whether a model is of the same deliveries as the last, and the same to rounding."""
        agenda, entries = self._agenda, self._agenda.manifest.inputs
        if not (agenda.has_same_options and any(m.is_new and m.entry.sources for m in members)):
            return False
        had, has = (
            {s for e in own for s in e.lineage} for own in (entries, [m.entry for m in members])
        )
        if (had, old.rows, old.components.shape) != (has, new.rows, new.components.shape):
            return False
        bound = _ROUNDING * old.explained_variance[0]
        shift = np.abs(new.mean - old.mean) / old.scale
        return bool(
            np.abs(new.explained_variance - old.explained_variance).max() <= bound
            and shift.max() ** 2
            <= _ROUNDING * bound + (np.spacing(old.mean) / old.scale).max() ** 2
        )

    def _drift(self, model: Model) -> Record | None:
        previous, file = self._agenda.previous, self._agenda.manifest.model
        if not (previous and file):
            return None
        if not (common := Common.of(previous, model)).new.size:
            self._observer.note(finding("idle-alert.drift"))
            return None
        if len(common.old) < len(previous.mean):
            previous = self._home.store.get_model(file.path, with_moments=True)
        drift = drift_record(previous, model, common, self._observer)
        if drift["max_angle"] is None and self._config.alerts.max_angle is not None:
            self._observer.note(finding("idle-alert.angle"))
        return drift

    def _blame(self, proposal: Proposal, inquiry: Inquiry) -> bool:
        """Hold the new partitions that turn the model. Tell whether any does."""
        arrivals, limits = proposal.decision.arrivals, self._config.alerts

        def with_just(*partitions: str) -> Proposal:
            with inquiry.supposing_held(arrivals.keys() - set(partitions), arrivals):
                return self._proposed(inquiry)

        if not arrivals or with_just().alerts:
            return False
        alone = {each: with_just(each) for each in arrivals} if len(arrivals) > 1 else {}
        guilty = {each: own for each, own in alone.items() if own.alerts}
        for partition, own in (guilty or dict.fromkeys(arrivals, proposal)).items():
            inquiry.hold(partition, arrivals[partition], angle_alerts(own.drift, limits, partition))
        return True

    def _dated(self, verdict: Verdict) -> Verdict:
        """Give a hold the time at which it began."""
        earlier = (each.time for each in self._owed.held if each.partition == verdict.partition)
        return verdict.model_copy(update={"time": next(earlier, self.stamp()["time"])})

    def _to_be_heard(self, held: list[Verdict], alerts: list[Record], has_new_rows: bool) -> Owed:
        """Return what is held, and the alerts about published rows: tonight's, and any owed."""
        config, owed, run = self._config, self._owed, self._agenda.manifest.run
        earlier = still_firing(owed.alerts, config.alerts) if owed.run <= run else []
        if owed.is_heard and (has_new_rows or not config.alerts.repeat):
            earlier = []
        names = {each["name"] for each in alerts}
        alerts = alerts + [each for each in earlier if each["name"] not in names]
        if config.options.accept:
            self._observer.note(*(finding("accepted", alert=each["message"]) for each in alerts))
            alerts = []
        return Owed(
            held=held, alerts=alerts, run=run + bool(names), is_heard=owed.is_heard and not names
        )

    def _with_limits(self, proposal: Proposal, inquiry: Inquiry) -> Proposal:
        """Mark the healthy arrivals, and calibrate a new model on the recent ones."""
        if self._frozen or not (self._config.settings.calibrate and proposal.is_changed):
            return proposal
        arrivals, is_accepted = proposal.decision.arrivals, self._config.options.accept
        names = {
            member.entry.name
            for partition, own in arrivals.items()
            if is_accepted or not (proposal.alerts or inquiry.alerts_on([partition]))
            for member in own
        }
        members = [
            m.but(is_accepted=True) if m.entry.name in names else m for m in proposal.members
        ]
        model = recalibrated(proposal.model, members, self._agenda)
        return replace(
            proposal, members=members, model=model if proposal.is_new else proposal.model
        )

    def _commit(self, proposal: Proposal, inquiry: Inquiry, staged: Staged, record: Record) -> None:
        agenda, decision = self._agenda, proposal.decision
        new = Manifest(
            inputs=[member.entry for member in proposal.members],
            array_fingerprint=inquiry.array_fingerprint,
            reading=agenda.reading,
            solving=agenda.solving,
            columns=None if proposal.columns is None else list(proposal.columns),
            is_stale=agenda.manifest.is_stale and not proposal.is_changed,
            reading_revision=READING_REVISION,
            outside=None if self._config.settings.append_only else list(decision.outside),
            left_out=decision.left_out,
            kept_out=decision.kept_out,
        )
        sums = self._home.sums.in_use if proposal.is_changed and not self._frozen else None
        staged, earlier = staged.plus(decision.scores), (each.entry for each in decision.earlier)
        staged = replace(staged, scores=with_entries(staged.scores, earlier, new.inputs))
        publishing.commit(new, staged, agenda, record, sums, decision.replaced_by(Change.THINNED))

    def _end_without_a_run(self, proposal: Proposal, record: Record) -> None:
        """Record a night that publishes nothing, with what it has learnt of the files.

        Even so, rows that may have been erased lose their scores.
        """
        old, decision = self._agenda.manifest, proposal.decision
        # Format 2 has no ctimes and no times of arrival, and gets them with its next run.
        known = {m.entry.name: m.entry for m in proposal.members if not (m.is_new or m.is_due)}
        inputs = [
            known.get(each.name, each) if each.arrived_ns or each.sketch else each
            for each in old.inputs
        ]
        inputs = [e.but(is_archived=known.get(e.name, e).is_archived) for e in inputs]
        repacked = decision.replaced_by(Change.REPACKED)
        scores = {name: file for name, file in old.scores.items() if name in repacked}
        scores |= {
            name: file if old.scores[name].entry else old.scores[name]
            for name, file in decision.scores.items()
        }
        new = old.but(inputs=inputs, scores=scores, kept_out=decision.kept_out)
        if (inputs, scores, decision.kept_out) != (old.inputs, old.scores, old.kept_out):
            self._home.prepare()
            self._home.commit(new.but(left_out=old.left_out | decision.left_out))
        self._home.log(record)

    def _summary(
        self, model: Model, proposal: Proposal, inquiry: Inquiry, staged: Staged | None
    ) -> Record:
        home, agenda, decision = self._home, self._agenda, proposal.decision
        read = home.sums.rows_read
        changed: Mapping[Change, set[str]] = {change: set() for change in Change}
        for each in decision.successions if staged else ():
            changed[each.change].update(spelt(e.partition) for e in each.new or each.old)
        held = {spelt(each.partition) for each in decision.held}
        return summaries.model_record(model) | {
            "run": agenda.manifest.run + bool(staged),
            "inputs": len(proposal.members),
            "inputs_read": list(read),
            "inputs_removed": agenda.removed(proposal.members) if staged else [],
            "inputs_skipped": [{"input": key, "error": why} for key, why in self._skipped.items()],
            "inputs_too_old": inquiry.too_old(decision),
            "inputs_kept_out": sorted(decision.left_out),
            "repacked": sorted(changed[Change.REPACKED]),
            "restated": sorted((changed[Change.RESTATED] | changed[Change.THINNED]) - held),
            "rows_read": read.total(),
            "model": f"{home}/{CURRENT_MODEL}",
            "outputs": [f"{home}/{path}" for path in staged.lasting_scores] if staged else [],
        }

    def _report_target(self) -> Target:
        from streampca.reporting import page

        assert self._config.options.report is not None
        options = self._config.options.updated({"overwrite": True})
        return page.report_target(self._config.options.report, options, ())

    def _report(self, model: Model, scores: Sequence[str]) -> None:
        from streampca.reporting import page

        options, runs = self._config.options.updated({"overwrite": True}), self._home.history()
        target = self._report_target()
        page.write_report(model, scores or None, target, options, self._observer, runs=runs)
