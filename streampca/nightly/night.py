"""One run of a nightly job."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from streampca import wording
from streampca.core.model.alignment import Common, aligned
from streampca.core.model.data import Model
from streampca.engine import machine
from streampca.engine.executors.choosing import executor_for
from streampca.engine.models import as_model
from streampca.engine.observer import Observer
from streampca.engine.request import PathLike
from streampca.errors import InputError, StreamPCAError
from streampca.nightly import publishing, watching
from streampca.nightly.agenda import Agenda
from streampca.nightly.alerts import Owed, alerts_for
from streampca.nightly.config import Config, load_config, resolved
from streampca.nightly.context import Context
from streampca.nightly.fitting import fitted
from streampca.nightly.folder import Folder
from streampca.nightly.listing import Member, matching_places
from streampca.nightly.manifest import Manifest
from streampca.nightly.publishing import Staged
from streampca.options.parsing import parse_options
from streampca.options.table import accepted_by
from streampca.outputs.history import CURRENT_MODEL, HISTORY, read_history
from streampca.storage.disk import writing
from streampca.storage.targets.target import Target
from streampca.stored import fingerprint
from streampca.verbs import compare, summaries
from streampca.verbs.outcome import model_notes
from streampca.verbs.summaries import Record

ALERT_STATUS = 3

_FOR_THE_SUMMARY_ONLY = ("explained_variance_ratio", "sampling_error", "separated", "residuals")


def run_nightly(
    path: PathLike, given: Mapping[str, Any], observer: Observer, baseline_bytes: int
) -> Record:
    """Returns the run's summary."""
    flags = parse_options(given, accepted_by("run"))
    config = load_config(path, flags.given(accepted_by("run")))
    observer.quiet |= config.options.quiet
    folder = Folder(config.output)
    folder.check_ours()
    night = _Night(config, folder, observer, baseline_bytes)
    if flags.dry_run:
        return night.planned()
    with folder.held():
        try:
            return night.run()
        except (StreamPCAError, KeyboardInterrupt) as error:
            cause = str(error) or "Interrupted."
            with suppress(StreamPCAError):
                folder.log(night.stamp() | {"status": "failed", "error": cause})
            raise


class _Night:
    def __init__(self, config: Config, folder: Folder, observer: Observer, baseline: int) -> None:
        self._config, self._folder, self._observer = config, folder, observer
        self._baseline_bytes, self._started = baseline, time.perf_counter()
        self._skipped: dict[str, str] = {}  # addresses, and why
        self._unknown: dict[str, str] = {}  # alerts that cannot be measured, and why
        model = config.settings.model
        self._frozen = as_model(resolved(model, config.path)) if model else None

    def stamp(self) -> Record:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return {"time": now, "seconds": time.perf_counter() - self._started}

    def planned(self) -> Record:
        places = matching_places(self._config, self._observer)
        manifest = Manifest.load(self._folder.root)
        return Agenda.of(self._config, manifest, places, self._frozen, (), self._observer).record()

    def run(self) -> Record:
        config, folder, observer = self._config, self._folder, self._observer
        manifest = Manifest.load(folder.root)
        if manifest.unsettled:
            observer.warn("The last run was stopped after it had committed, and is now completed.")
            manifest = folder.settle(manifest, again=True)
        if config.options.report:  # now, so that the budget sees matplotlib
            self._report_target()
        places = matching_places(config, observer)
        with executor_for(config.options, (), folder.work) as executor:
            context = Context(config, folder, executor, observer, self._baseline_bytes)
            while True:
                try:
                    agenda = Agenda.of(
                        config, manifest, places, self._frozen, self._skipped, observer
                    )
                    return self._carry_out(agenda, context)
                except InputError as error:
                    if not self._may_skip(error, len(places)):
                        raise
                    observer.warn(f"Skipped until the next run: {error}")
                    self._skipped[str(error.culprit)] = str(error)

    def _may_skip(self, error: InputError, inputs: int) -> bool:
        is_new = error.culprit is not None and error.culprit not in self._skipped
        others = inputs - len(self._skipped) - 1
        return self._config.settings.on_error == "skip" and is_new and others > 0

    def _carry_out(self, agenda: Agenda, context: Context) -> Record:
        config, folder, manifest = self._config, self._folder, agenda.manifest
        previous, members, self._unknown = folder.committed_model(manifest), agenda.members, {}
        model = self._frozen or previous
        if has_fitted := not self._frozen and agenda.changes_the_model:
            model, members = self._fit(agenda, previous, context)
        assert model is not None
        is_new = has_fitted or not previous or previous.id != model.id
        tonight, members = self._judge(agenda, members, self._frozen or previous, context)
        drift = self._drift(previous, model) if previous and is_new else None
        scored, owed = agenda.to_score(members, model.id), Owed.load(folder.owed)
        status = "published" if agenda.changes_the_model or scored else "unchanged"
        alerts = alerts_for(config.alerts, members, drift, tonight, self._unknown)
        if owed and owed.run > manifest.run:
            alerts = _joined(alerts, owed.still_standing(config.alerts, members))
        if status == "published" and alerts and config.settings.hold_on_alert:
            status = "published" if config.options.accept else "held"
        unheard = owed.alerts if owed and owed.run <= manifest.run else []
        if status != "unchanged":
            versions = {member.entry.version for member in members if member.is_new}
            Owed(run=manifest.run + 1, versions=versions, alerts=alerts).save(folder.owed)
        staged = None
        if status == "published":
            staged = publishing.stage(model, is_new, scored, agenda, context)
        findings: Record = {"drift": drift, "tonight": tonight, "alerts": _joined(alerts, unheard)}
        summary = self._summary(model, status, agenda, staged, context) | findings
        summary["exit_status"] = ALERT_STATUS * bool(summary["alerts"])
        record = self.stamp() | {k: v for k, v in summary.items() if k not in _FOR_THE_SUMMARY_ONLY}
        if staged:
            manifest = publishing.next_manifest(agenda, members, staged, record, folder)
            manifest.commit(folder.root)
            folder.settle(manifest)
        else:
            folder.log(record)
        if staged and has_fitted:
            with writing(folder.root):
                context.store.clear_unused()
        if config.options.report and (
            status != "unchanged" or owed or not self._report_target().exists()
        ):
            self._report(model if staged else previous, summary["outputs"])
        if status != "held":
            folder.owed.unlink(missing_ok=True)
        return summary | self.stamp() | {"peak_memory_bytes": machine.peak_resident_bytes()}

    def _summary(
        self, model: Model, status: str, agenda: Agenda, staged: Staged | None, context: Context
    ) -> Record:
        root = self._folder.root
        return summaries.model_record(model) | {
            "status": status,
            "run": agenda.manifest.run + bool(staged),
            "inputs": len(agenda.members),
            "inputs_read": list(context.inputs_read),
            "inputs_removed": agenda.removed,
            "inputs_skipped": [{"input": key, "error": why} for key, why in self._skipped.items()],
            "rows_read": context.rows_read,
            "model": str(root / CURRENT_MODEL),
            "outputs": [str(root / path) for path in staged.lasting_scores] if staged else [],
            "warnings": list(self._observer.warnings),
        }

    def _fit(
        self, agenda: Agenda, previous: Model | None, context: Context
    ) -> tuple[Model, list[Member]]:
        if changed := agenda.changed_options:
            self._observer.warn(
                f"Rebuilding the moments of every input, because {wording.some(changed)} changed."
            )
        context.store.in_use.clear()
        model, members = fitted(agenda.members, fingerprint(agenda.reading.items()), context)
        for note in model_notes(model):
            self._observer.warn(note)
        if not previous:
            return model, members
        rotate = self._config.settings.align == "rotate"
        model = aligned(model, previous, rotate)
        if rotate and model.rotation is None:
            self._observer.warn(
                "The model has another number of components than the last, or other columns, so "
                "it cannot be rotated onto that. Its scores start a new basis."
            )
        return model, members

    def _judge(
        self, agenda: Agenda, members: Sequence[Member], model: Model | None, context: Context
    ) -> tuple[Record | None, Sequence[Member]]:
        arrivals = agenda.to_judge(members)
        if not (model and arrivals):
            return None, members
        try:
            verdict, arrivals = watching.judged(arrivals, model, context)
        except InputError as error:
            if self._frozen:
                raise
            self._cannot_measure(
                "max_outlier_fraction", f"The previous model cannot judge the new rows. {error}"
            )
            return None, members
        known = {member.entry.name: member for member in arrivals if self._frozen}
        return verdict, [known.get(member.entry.name, member) for member in members]

    def _drift(self, previous: Model, model: Model) -> Record | None:
        if not Common.of(previous, model).new.size:
            self._cannot_measure(
                "max_angle", "The model shares no columns with the last, so drift is unknown."
            )
            return None
        drift, notes = compare.compare(previous, model)
        if drift["max_angle"] is None and self._config.alerts.max_angle is not None:
            notes.append("No component is well separated yet, so max_angle has none to watch.")
        for note in notes:
            self._observer.warn(note)
        return drift

    def _cannot_measure(self, alert: str, why: str) -> None:
        self._unknown[alert] = why
        self._observer.warn(why)

    def _report_target(self) -> Target:
        from streampca.report import page

        assert self._config.options.report is not None
        options = self._config.options.updated({"overwrite": True})
        return page.report_target(self._config.options.report, options, ())

    def _report(self, model: Model | None, scores: Sequence[str]) -> None:
        from streampca.report import page

        if model:
            options = self._config.options.updated({"overwrite": True})
            runs = read_history(self._folder.root / HISTORY)
            page.write_report(
                model, scores or None, self._report_target(), options, self._observer, runs=runs
            )


def _joined(alerts: list[Record], earlier: list[Record]) -> list[Record]:
    names = {alert["name"] for alert in alerts}
    return alerts + [alert for alert in earlier if alert["name"] not in names]
