"""The two verbs of a nightly job: one run, and the rollback to an earlier run.

A rollback makes the earlier run current again by one more commit.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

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
from streampca.nightly.bucket import Bucket
from streampca.nightly.config import Config, Job, load_config, resolved
from streampca.nightly.fitting import fitted
from streampca.nightly.folder import Folder
from streampca.nightly.home import Home
from streampca.nightly.listing import Listing, Member, matching_places, member_of, relative_path
from streampca.nightly.manifest import Manifest, ScoresFile
from streampca.nightly.monitoring import OWED, Owed, alerts_for, monitored, recalibrated
from streampca.nightly.publishing import Staged
from streampca.options.parsing import errors_spelt
from streampca.options.table import Options, accepted_by
from streampca.storage.places import Place, is_url
from streampca.storage.targets import Target
from streampca.verbs import summaries
from streampca.verbs.comparing import drift_record
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record

ALERT_STATUS = 3

_FOR_THE_SUMMARY_ONLY = ("explained_variance_ratio", "sampling_error", "separated", "residuals")


def run_nightly(job: Job, flags: Options, caller: Caller) -> Record:
    """Do one run of the job that a config describes, and return its summary."""
    config = load_config(job, flags.given(accepted_by("run")))
    caller.observer.quiet |= config.options.quiet
    with using_storage_options(config.options.storage_options):
        return _run(config, caller)


def home_of(config: Config) -> Home:
    """Return the home that the config's `output` names: a bucket for a URL, or else a folder."""
    return Bucket(config) if is_url(config.output) else Folder(config)


def _run(config: Config, caller: Caller) -> Record:
    home = home_of(config)
    night = Night(config, home, caller)
    if config.options.dry_run:
        with errors_spelt(config.spelt):
            return night.planned()
    with home.held():
        manifest = home.opened(caller.observer)
        try:
            with errors_spelt(config.spelt):
                return night.run(manifest)
        except (StreamPCAError, KeyboardInterrupt) as error:
            cause = str(error) or "Interrupted."
            with suppress(StreamPCAError):
                home.log(night.stamp() | {"status": "failed", "error": cause})
            raise


class Night:
    """One run: fit what is new, check for drift and outliers, and publish or hold back."""

    def __init__(self, config: Config, home: Home, caller: Caller) -> None:
        self._config, self._home, self._caller = config, home, caller
        self._observer, self._started = caller.observer, time.perf_counter()
        self._skipped: dict[str, str] = {}  # addresses, and why
        self._unknown: dict[str, str] = {}  # alerts that cannot be measured, and why
        model = config.settings.model
        self._frozen = as_model(resolved(model, config.path)) if model else None

    def stamp(self) -> Record:
        """Return the time, and the seconds that the run has taken so far, for its record."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return {"time": now, "seconds": time.perf_counter() - self._started}

    def planned(self) -> Record:
        """Return what a run would do, without doing any of it."""
        manifest = self._home.manifest()
        return self._agenda(manifest, matching_places(self._config, self._observer)).record()

    def run(self, manifest: Manifest) -> Record:
        """Do the run, and return its summary. The caller holds the home.

        Under `on_error = "skip"`, it starts again without each input that proves faulty.
        """
        config, observer = self._config, self._observer
        if config.options.report:  # now, so that the budget sees matplotlib
            self._report_target()
        places = matching_places(config, observer)
        with executor_for(config.options, (), self._home.work) as executor:
            self._caller = replace(self._caller, executor=executor)
            while True:
                try:
                    return self._carry_out(self._agenda(manifest, places))
                except InputError as error:
                    if not self._may_skip(error, len(places)):
                        raise
                    self._skipped[str(error.culprit)] = cause = config.spelt(str(error))
                    observer.note(finding("skipped-input", cause=cause))

    def _agenda(self, manifest: Manifest, places: Sequence[Place]) -> Agenda:
        config, home, observer = self._config, self._home, self._observer
        agenda = Agenda.of(config, home, manifest, places, self._frozen, self._skipped, observer)
        observer.note(*agenda.notes())
        return agenda

    def _may_skip(self, error: InputError, inputs: int) -> bool:
        """Tell whether the run may go on without the input that `error` blames."""
        is_new = error.culprit is not None and error.culprit not in self._skipped
        others = inputs - len(self._skipped) - 1
        return self._config.settings.on_error == "skip" and is_new and others > 0

    def _carry_out(self, agenda: Agenda) -> Record:
        """Fit, monitor, decide, publish and report as the agenda needs, and return the summary."""
        config, home, members, self._unknown = self._config, self._home, agenda.members, {}
        agenda.check_same_job()
        agenda.check_archive_kept()
        previous = home.committed_model(agenda.manifest)
        model = self._frozen or previous
        if agenda.changes_the_model:
            home.prepare()
        if has_fitted := not self._frozen and agenda.changes_the_model:
            model, members = self._fit(agenda, previous)
        assert model is not None
        is_new = has_fitted or agenda.solving != agenda.manifest.solving
        tonight, members = self._monitor(agenda, members, self._frozen or previous)
        drift = self._drift(previous, model, agenda) if previous and is_new else None
        scored, owed = agenda.to_score(members, model.id), Owed.load(home)
        not_judged = self._why_not_judged(agenda, members, tonight)
        self._observer.note(*agenda.lost_score_notes(scored))
        confidence = config.options.confidence
        own = alerts_for(config.alerts, members, drift, tonight, self._unknown, confidence)
        status, alerts = self._decide(agenda, members, bool(scored), own, owed, tonight)
        if has_fitted and config.settings.calibrate:
            members = self._accepted(agenda, members, own)
            model = recalibrated(model, members, agenda, home.sums())

        staged = None
        if status == "published":
            home.prepare()
            file = None if is_new else agenda.manifest.model
            staged = publishing.stage(model, file, scored, agenda, self._caller)
        summary = self._summary(model, status, agenda, staged)
        summary |= {"drift": drift, "tonight": tonight, "not_judged": not_judged, "alerts": alerts}
        summary["exit_status"] = ALERT_STATUS if alerts else 0
        record = self.stamp() | {k: v for k, v in summary.items() if k not in _FOR_THE_SUMMARY_ONLY}
        if staged:
            scores = publishing.standing_scores(agenda, members) | staged.scores
            sums = home.sums().in_use if has_fitted else None
            publishing.commit(agenda, members, scores, staged, record, sums)
        else:
            home.log(record)
        is_owed = owed and not owed.is_heard
        if config.options.report and (
            status != "unchanged" or is_owed or not self._report_target().exists()
        ):
            self._report(model if staged else previous, summary["outputs"])
        if status != "held" and (owed or staged):
            self._note_as_heard(alerts, summary["run"])
        return summary | self.stamp() | {"peak_memory_bytes": machine.peak_resident_bytes()}

    def _decide(
        self,
        agenda: Agenda,
        members: Sequence[Member],
        has_scores: bool,
        alerts: list[Record],
        owed: Owed | None,
        tonight: Record | None,
    ) -> tuple[str, list[Record]]:
        """Return the run's status and all its alerts. Its own are saved until it has ended."""
        config, run = self._config, agenda.manifest.run
        earlier = owed.alerts if owed and owed.run <= run else []
        if owed and owed.run > run:
            alerts = _joined(alerts, owed.still_standing(config.alerts, members))
        is_settled = config.options.accept or (tonight and tonight["rows"])
        if owed and owed.is_heard and (is_settled or not config.alerts.repeat):
            earlier = []
        status = "unchanged"
        if agenda.changes_the_model or has_scores:
            is_held = alerts and config.settings.hold_on_alert and not config.options.accept
            status = "held" if is_held else "published"
            versions = {member.entry.version for member in members if member.is_new}
            Owed(run=run + 1, versions=versions, alerts=alerts).save(self._home)
        return status, _joined(alerts, earlier)

    def _note_as_heard(self, alerts: list[Record], run: int) -> None:
        """Clear the pending alerts, except those that a retry is to repeat."""
        lasting = [alert for alert in alerts if alert["name"] != "max_input_age"]
        if lasting and self._config.alerts.repeat and not self._config.options.accept:
            Owed(run=run, versions=set(), alerts=lasting, is_heard=True).save(self._home)
        else:
            self._home.write(OWED, None)

    def _accepted(
        self, agenda: Agenda, members: Sequence[Member], alerts: list[Record]
    ) -> list[Member]:
        """Mark tonight's arrivals as healthy, unless their rows have raised an alert."""
        is_healthy = self._config.options.accept or all(
            a["name"] == "max_input_age" for a in alerts
        )
        names = {member.entry.name for member in agenda.to_monitor(members) if is_healthy}
        return [
            replace(member, entry=member.entry.model_copy(update={"is_accepted": True}))
            if member.entry.name in names
            else member
            for member in members
        ]

    def _why_not_judged(
        self, agenda: Agenda, members: Sequence[Member], tonight: Record | None
    ) -> str | None:
        """Say why no row was checked against a model, and warn if an alert relied on that."""
        if tonight and tonight["rows"]:
            return None
        if not agenda.to_monitor(members):
            return "There are no new rows."
        why = "Every new row is masked or has gaps." if tonight else "There is no earlier model."
        why = self._unknown.get("max_outlier_fraction", why)
        if self._config.alerts.max_outlier_fraction is not None and not self._unknown:
            self._observer.note(finding("idle-alert.outliers", cause=why))
        return why

    def _summary(self, model: Model, status: str, agenda: Agenda, staged: Staged | None) -> Record:
        home, read = self._home, self._home.sums().rows_read
        return summaries.model_record(model) | {
            "status": status,
            "run": agenda.manifest.run + 1 if staged else agenda.manifest.run,
            "inputs": len(agenda.members),
            "inputs_read": list(read),
            "inputs_removed": agenda.removed,
            "inputs_skipped": [{"input": key, "error": why} for key, why in self._skipped.items()],
            "inputs_too_old": agenda.too_old,
            "inputs_kept_out": sorted(agenda.listing.left_out),
            "rows_read": read.total(),
            "model": f"{home}/{CURRENT_MODEL}",
            "outputs": [f"{home}/{path}" for path in staged.lasting_scores] if staged else [],
            **self._observer.record(),
        }

    def _fit(self, agenda: Agenda, previous: Model | None) -> tuple[Model, list[Member]]:
        """Fit a model, and align it with the `previous` one if there is any."""
        if changed := agenda.changed_options:
            self._observer.note(finding("read-again.options", options=wording.some(changed)))
        (cache := self._home.sums()).in_use.clear()
        model, members = fitted(agenda, cache, self._caller)
        if not previous:
            return model, members
        rotate = self._config.settings.align == "rotate"
        model = aligned(model, previous, rotate)
        if rotate and model.rotation is None:
            self._observer.note(finding("new-basis"))
        return model, members

    def _monitor(
        self, agenda: Agenda, members: Sequence[Member], model: Model | None
    ) -> tuple[Record | None, Sequence[Member]]:
        """Check the new rows against the control limits of `model`.

        Return their totals, or None if they could not be checked, and the members. Under a frozen
        model no fit opens the members, so their entries are completed here.
        """
        arrivals = agenda.to_monitor(members)
        if not (model and arrivals):
            return None, members
        try:
            totals, arrivals = monitored(arrivals, model, agenda, self._caller)
        except InputError as error:
            if self._frozen:
                raise
            self._cannot_measure(
                "max_outlier_fraction", f"The previous model cannot score the new rows. {error}"
            )
            return None, members
        known = {member.entry.name: member for member in arrivals if self._frozen}
        return totals, [known.get(member.entry.name, member) for member in members]

    def _drift(self, previous: Model, model: Model, agenda: Agenda) -> Record | None:
        if not (common := Common.of(previous, model)).new.size:
            self._cannot_measure(
                "max_angle", "The model shares no columns with the last, so drift is unknown."
            )
            return None
        if len(common.old) < len(previous.mean) and (file := agenda.manifest.model):
            previous = as_model(self._home.location(file.path), with_moments=True)
        drift = drift_record(previous, model, common, self._observer)
        if drift["max_angle"] is None and self._config.alerts.max_angle is not None:
            self._observer.note(finding("idle-alert.angle"))
        return drift

    def _cannot_measure(self, alert: str, why: str) -> None:
        """Warn that an alert cannot be measured, which makes it fire if it has a limit."""
        self._unknown[alert] = why = self._config.spelt(why)
        self._observer.note(finding("idle-alert.unknown", cause=why))

    def _report_target(self) -> Target:
        from streampca.reporting import page

        assert self._config.options.report is not None
        options = self._config.options.updated({"overwrite": True})
        return page.report_target(self._config.options.report, options, ())

    def _report(self, model: Model | None, scores: Sequence[str]) -> None:
        from streampca.reporting import page

        if model:
            options = self._config.options.updated({"overwrite": True})
            runs = self._home.history()
            page.write_report(
                model, scores or None, self._report_target(), options, self._observer, runs=runs
            )


def _joined(alerts: list[Record], earlier: list[Record]) -> list[Record]:
    """Return `alerts`, followed by the `earlier` ones of other names."""
    names = {alert["name"] for alert in alerts}
    return alerts + [alert for alert in earlier if alert["name"] not in names]


def roll_back(job: Job, run: int, flags: Options, caller: Caller) -> Record:
    """Bring back a run's model and scores, and keep out the inputs that have come since."""
    config = load_config(job, flags.given(accepted_by("rollback")))
    if config.settings.append_only:
        raise InputError(
            f"{config.path}: rows of a growing array cannot be kept out. Mend the array, and the "
            "next run reads it again."
        )
    with using_storage_options(config.options.storage_options):
        return _roll_back(config, run, caller)


def _roll_back(config: Config, run: int, caller: Caller) -> Record:
    home = home_of(config)
    _check_kept(run, home.manifest(), home)  # before a folder is made
    with home.held(), errors_spelt(config.spelt):
        current = home.opened(caller.observer)
        _check_kept(run, current, home)
        target, *since = (
            _earlier(each, current, home) for each in sorted(current.earlier) if each >= run
        )
        home.prepare()
        with executor_for(config.options, (), home.work) as executor:
            caller = replace(caller, executor=executor)
            return _restored(target, [*since, current], config, home, caller)


def _check_kept(run: int, current: Manifest, home: Home) -> None:
    if run not in current.earlier:
        kept = wording.either(list(map(str, sorted(current.earlier)))) if current.earlier else ""
        raise InputError(
            f"Run {run} is not among the earlier runs that {home} keeps, and the current one is "
            f"{current.run}. " + (f"Give {kept}." if kept else "There is none to go back to.")
        )


def _earlier(run: int, current: Manifest, home: Home) -> Manifest:
    """Read the manifest of an earlier run."""
    return Manifest.parsed(home.read(current.earlier[run]) or b"", f"{home}/{current.earlier[run]}")


def _restored(
    target: Manifest, later: list[Manifest], config: Config, home: Home, caller: Caller
) -> Record:
    """Commit the model and scores of `target` again, leaving out the inputs of `later` runs."""
    current, known = later[-1], {(each.path, each.fingerprint) for each in target.inputs}
    bad = {
        entry.path: entry.fingerprint
        for manifest in later
        for entry in manifest.inputs
        if (entry.path, entry.fingerprint) not in known and entry.path not in (target.outside or ())
    }
    members = [Member(entry, None) for entry in target.inputs]
    listing = Listing(members, target.outside, target.left_out | bad)
    agenda = Agenda(config, home, current, listing, (), None, target.reading, target.solving)
    at_hand = [*current.scores.items(), *((each.name, each.file) for each in current.replaced)]
    found = {(name, *file.made_from): file for name, file in at_hand if home.has(file.path)}
    kept = {name: found.get((name, *file.made_from)) for name, file in target.scores.items()}
    lacking = {name: target.scores[name] for name, file in kept.items() if not file}
    scored = _still_there(lacking, config, caller)
    if lost := sorted(lacking.keys() - {each.entry.name for each in scored}):
        caller.observer.note(finding("lost-scores.rollback", inputs=wording.some(lost, 3)))

    assert target.model is not None
    model = as_model(home.location(target.model.path))
    staged = publishing.stage(model, target.model, scored, agenda, caller)
    staged = publishing.with_restored(staged, {k: v for k, v in kept.items() if v}, agenda)
    record = {
        "status": "rolled back",
        "run": current.run + 1,
        "restored_run": target.run,
        "model_id": model.id,
        "model": f"{home}/{CURRENT_MODEL}",
        "inputs_kept_out": sorted(bad),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    home.write(OWED, None)
    publishing.commit(agenda, members, staged.scores, staged, record, None)
    return record


def _still_there(files: Mapping[str, ScoresFile], config: Config, caller: Caller) -> list[Member]:
    """Return the members from which these scores can be written again."""
    if not files or config.settings.scores_format == "none":
        return []
    places = matching_places(config, caller.observer)
    by_path = {relative_path(place, config): place for place in places}
    by_name = {place.known_as: place for place in places}
    members = []
    for name, file in files.items():
        if place := by_path.get(file.input) or by_name.get(name):
            member = member_of(place, None, config, name)
            members += [member] if member.entry.version == file.input_version else []
    return members
