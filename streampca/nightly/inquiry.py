"""The inquiry of one night: it lists the inputs, and reads whatever `decide` still asks about."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

from streampca import wording
from streampca.errors import BadValueError, InputError
from streampca.findings import DoubtError, Finding, finding
from streampca.nightly.agenda import Agenda
from streampca.nightly.alerts import (
    OUTLIERS,
    Owed,
    alert,
    judged_together,
    outlier_alerts,
    still_firing,
)
from streampca.nightly.appending import spans_of, whole_of
from streampca.nightly.dates import check_none_ahead
from streampca.nightly.decide import Decision, Findings, Partitions, Verdict, decide, state_of
from streampca.nightly.examining import examined, share_kept
from streampca.nightly.listing import Listing, Member, listing_of, relative_path
from streampca.nightly.monitoring import Measured, measured
from streampca.nightly.opening import inputs_to_fit, inputs_to_score
from streampca.nightly.ownership import ownership_notes
from streampca.nightly.partitions import named_among, spelt
from streampca.nightly.succession import Change
from streampca.storage import paths
from streampca.storage.places import LocalPlace, Place, is_url, redacted_location
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record


class Inquiry:
    """What one attempt at a night has found out about its inputs."""

    def __init__(
        self,
        agenda: Agenda,
        places: Sequence[Place],
        unmatched: Mapping[str, str],
        skipped: Collection[str],
        owed: Owed,
        caller: Caller,
    ) -> None:
        """List `places`, and refuse a run that would lose what it should not.

        `unmatched` are as `matching_places` gives them. The addresses `skipped` are unreadable.
        """
        self._agenda, self._owed, self._caller = agenda, owed, caller
        self._config = config = agenda.config
        holds = config.settings.hold_on_alert and not config.options.accept
        self._settings = config.settings.model_copy(update={"hold_on_alert": holds})
        self._findings, self._measured, self._causes = (
            Findings(),
            dict[str, Measured](),
            list[str](),
        )
        for verdict in owed.held if holds and agenda.reads_as_before else ():
            if verdict.entries and still_firing(verdict.alerts, config.alerts) == verdict.alerts:
                self._findings.verdicts[verdict.partition] = verdict
                self._findings.examined |= {state_of(each): each for each in verdict.entries}
        self.array_fingerprint: str | None = None
        self._listing = self._listed(places, skipped)
        found = {each.entry.path for each in self._listing.members}
        home, recipe = agenda.home, (agenda.reading, agenda.solving)
        notes = ownership_notes(home.owner, config, home.store, agenda.manifest, recipe, found)
        self._note(*notes)
        self._note(*self._unmatched_notes(unmatched, found))

    def so_far(self) -> Decision:
        """Decide on what is known already."""
        agenda = self._agenda
        decision = decide(
            agenda.manifest, self._listing, self._findings, self._settings, agenda.keeps_sums
        )
        self._note(*self._archive_notes(decision))
        return decision

    def decision(self) -> Decision:
        """Read what it takes to decide the night, and return that decision."""
        agenda, findings = self._agenda, self._findings
        while True:
            decision = self.so_far()
            if members := decision.to_examine:
                entries = examined(members, decision.members, agenda, self._caller)
                findings.examined |= zip((state_of(m.entry) for m in members), entries, strict=True)
            elif decision.to_trace:
                for files, members in decision.to_trace:
                    share = share_kept(members, files.values(), agenda, or_by_count=False)
                    findings.akin |= dict.fromkeys(files, share >= 0.5)
            elif decision.to_judge:
                self._judge(decision.to_judge, decision.added_rows)
            elif decision.to_compare:
                for files, members in decision.to_compare:
                    is_lost = share_kept(members, files.values(), agenda, or_by_count=True) < 1
                    findings.lost_rows |= dict.fromkeys(files, is_lost)
            elif decision.members or decision.held:
                return decision
            else:
                raise InputError(
                    f"{self._config.path} has no rows that can be read. Check its inputs."
                )

    def hold(self, partition: str, members: Sequence[Member], alerts: list[Record]) -> None:
        """Record a verdict on a partition's new files."""
        found, model = self._measured.get(partition), self._agenda.frozen or self._agenda.previous
        self._findings.verdicts[partition] = Verdict(
            partition=partition,
            entries=[each.entry for each in members],
            alerts=alerts,
            tonight=found.record(model) if found and model and alerts else None,
        )

    @contextmanager
    def supposing_held(self, partitions: Iterable[str], arrivals: Partitions) -> Iterator[None]:
        """Decide, within the block, as if these partitions were held."""
        before = dict(self._findings.verdicts)
        for partition in partitions:
            self.hold(partition, arrivals[partition], [{}])
        try:
            yield
        finally:
            self._findings.verdicts = before

    def let_go(self, names: Collection[str]) -> None:
        """Drop inputs that have neither files nor sums, unless that is still in doubt."""
        lost = [each.path for each in self._agenda.manifest.inputs if each.name in names]
        self._note(finding("lost-sums", inputs=wording.some(lost, 3)))
        self._findings.lost_sums.update(names)

    def alerts_on(self, partitions: Iterable[str]) -> list[Record]:
        return [alert for each in partitions for alert in self._findings.verdicts[each].alerts]

    def tonight(self, held: Sequence[Verdict]) -> Record | None:
        """Return the outliers among the rows that were judged, or else among those still held."""
        model = self._agenda.frozen or self._agenda.previous
        if self._measured and model:
            return sum(self._measured.values(), Measured()).record(model)
        return next((each.tonight for each in reversed(held) if each.tonight), None)

    def why_not_judged(self, decision: Decision, tonight: Record | None) -> str | None:
        """Say why no row was checked against a model, and warn if an alert relied on that."""
        if self._measured and tonight and tonight["rows"]:
            return None
        if self._causes or not decision.arrivals:
            return next(iter(self._causes), "There are no new rows.")
        why = "Every new row is masked or has gaps." if tonight else "There is no earlier model."
        if self._config.alerts.max_outlier_fraction is not None:
            self._note(finding("idle-alert.outliers", cause=why))
        return why

    def too_old(self, decision: Decision) -> list[str]:
        """Return the paths that have arrived since the last run, and lie before the window."""
        manifest = self._agenda.manifest
        if manifest.outside is None:
            return []
        known = {*manifest.outside, *(entry.path for entry in manifest.inputs)}
        known |= {each.entry.path for each in decision.earlier}
        return [path for path in decision.outside if path not in known]

    def notes(self, decision: Decision) -> Iterator[Finding]:
        """Yield findings about inputs that do not count as their sender may expect."""
        settings, listing, manifest = self._config.settings, self._listing, self._agenda.manifest
        if late := self.too_old(decision):
            yield finding("too-old", inputs=wording.some(late, 3))
        there, members = {m.entry.path for m in listing.members}, decision.members
        staying = {each.entry.path for each in members}
        for each in decision.successions:
            gone = [e.path for e in each.old if e.path not in there | staying and not e.is_logged]
            if each.change == Change.BEING_REPACKED:
                yield finding("being-repacked", inputs=wording.some([e.path for e in each.new], 3))
            elif each.change != Change.REPACKED and gone and settings.keep_missing:
                yield finding("rewritten", inputs=wording.some(gone, 3))
        names = {each.entry.name for each in members if each.place}
        damaged = {*listing.lost_scores, *listing.altered_scores}
        if again := [
            f.path for name, f in manifest.scores.items() if name in names and f.path in damaged
        ]:
            yield finding("lost-scores", output=self._agenda.home, scores=wording.some(again, 3))
        entries = (*(each.entry for each in listing.members), *listing.known)
        met = {
            name for each in entries for name in named_among(settings.skip, each.path, each.name)
        }
        if idle := [each for each in settings.skip if each not in met]:
            yield finding("idle-skip", names=wording.some(idle))

    def _note(self, *notes: Finding) -> None:
        self._caller.observer.note(*notes, allowing=self._config.options.answers)

    def _listed(self, places: Sequence[Place], skipped: Collection[str]) -> Listing:
        agenda, config, settings = self._agenda, self._config, self._config.settings
        if all(place.address in skipped for place in places):
            raise InputError(f"No input of {config.path} can be read. Mend one, and run it again.")
        if settings.append_only:
            listing = Listing(self._spans(places), agenda.manifest.entries())
        else:
            listing = listing_of(places, agenda.manifest, config, skipped)
        if spans := [e for e in (settings.window, settings.half_life) if isinstance(e, timedelta)]:
            entries = (each.entry for each in listing.members)
            usable = [e.path for e in entries if not named_among(settings.skip, e.path, e.name)]
            check_none_ahead(usable, min(spans))
        logged = (each.entry for each in listing.members if each.entry.is_logged)
        if isinstance(settings.window, int) and any(each.partition == each.path for each in logged):
            raise InputError(
                f"{config.path}: window counts partitions, and this table has none. Take window "
                "out, and choose its rows with where."
            )
        store, files = agenda.home.store, agenda.manifest.scores
        kept = (files.get(each.entry.name) for each in listing.members if not each.is_new)
        return replace(
            listing,
            lost_scores=store.lacking([each.path for each in files.values()]),
            altered_scores=store.altered(each.path for each in kept if each),
        )

    def _spans(self, places: Sequence[Place]) -> list[Member]:
        agenda, config = self._agenda, self._config
        whole = [whole_of(places[0], config)]
        if agenda.frozen:
            inputs = inputs_to_score(whole, agenda.frozen, config.options_for("transform"), config)
        else:
            inputs, _ = inputs_to_fit(whole, (), config)
        inputs = replace(inputs, needs_every_chunk=False)  # only a few rows are looked at here
        cuts = [entry.span[1] for each in self._owed.held for entry in each.entries if entry.span]
        observer = self._caller.observer
        members, files = spans_of(places, agenda.manifest, config, inputs, observer, cuts)
        self.array_fingerprint = files
        return members

    def _unmatched_notes(self, unmatched: Mapping[str, str], found: set[str]) -> Iterator[Finding]:
        """Doubt a pattern that has lost all its files at once, as when a disk is not mounted."""
        config = self._config
        for pattern, cause in unmatched.items():
            folder = paths.fixed_part(pattern)
            start = redacted_location(pattern) if folder is None else folder
            if not is_url(start):
                start = relative_path(LocalPlace.of(start or "."), config)
            start = "" if start == "." else start.rstrip("/") + "/"
            entries = () if config.settings.keep_missing else self._agenda.manifest.inputs
            gone = [
                e.path for e in entries if f"{e.path}/".startswith(start) and e.path not in found
            ]
            if gone:
                yield finding("lost-inputs", cause=cause, inputs=wording.some(gone, 3))
            else:
                yield finding("unmatched-pattern", cause=cause)

    def _archive_notes(self, decision: Decision) -> Iterator[Finding]:
        """Doubt dropping the sums of archived inputs, unless the config says `keep_missing`."""
        manifest = self._agenda.manifest
        if manifest.keeps_missing and "keep_missing" not in self._config.settings.model_fields_set:
            known = {each.entry.path for each in (*decision.members, *self._listing.members)}
            if lost := [each.path for each in manifest.inputs if each.path not in known]:
                yield finding("lost-sums.archived", inputs=wording.some(lost, 3))

    def _judge(self, partitions: Partitions, added_rows: Mapping[str, int]) -> None:
        """Hold new rows against the limits of the model from before they came."""
        agenda, limits = self._agenda, self._config.alerts
        model, limit = agenda.frozen or agenda.previous, limits.max_outlier_fraction
        alerts: dict[str, list[Record]] = {}
        found, causes = self._measure(partitions, added_rows) if model else ({}, {})
        self._measured |= found
        for partition, cause in causes.items() if limit is not None else ():
            alerts[partition] = [alert(OUTLIERS, None, limits, cause, partition)]
        for group in judged_together(found, limit) if model and limit is not None else ():
            assert model is not None
            pooled = sum(map(found.__getitem__, group), Measured())
            alerts |= {each: outlier_alerts(pooled, model, each, limits) for each in group}
        for partition, members in partitions.items():
            earlier = self._owed.holding([m.entry.version for m in members], agenda.manifest.run)
            self.hold(partition, members, alerts.get(partition) or still_firing(earlier, limits))

    def _measure(
        self, partitions: Partitions, added_rows: Mapping[str, int]
    ) -> tuple[dict[str, Measured], dict[str, str]]:
        """Return each partition's outliers, and for any that cannot be measured, the reason."""
        agenda, model = self._agenda, self._agenda.frozen or self._agenda.previous
        assert model is not None
        members = [member for own in partitions.values() for member in own]
        try:
            return measured(members, added_rows, model, agenda, self._caller), {}
        except InputError as error:
            # A fit would stop at these too, unless its options have changed.
            is_fault = isinstance(error, BadValueError | DoubtError) and agenda.reads_as_before
            if agenda.frozen or is_fault:
                raise
            if len(partitions) == 1:
                (partition,) = partitions
                cause = f"{spelt(partition)}: The previous model cannot score the new rows. {error}"
                self._causes.append(cause := self._config.spelt(cause))
                self._note(finding("idle-alert.unknown", cause=cause))
                return {}, {partition: cause}
        results = [self._measure({key: own}, added_rows) for key, own in partitions.items()]
        found = {key: value for each, _ in results for key, value in each.items()}
        return found, {key: value for _, each in results for key, value in each.items()}
