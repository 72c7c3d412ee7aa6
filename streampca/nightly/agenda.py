"""The work of one run, found by comparing the inputs with the manifest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from streampca import wording
from streampca.bind.spec import FILE, Spec
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import CALIBRATION
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.nightly.appending import spans_of
from streampca.nightly.config import Config
from streampca.nightly.dates import check_none_ahead
from streampca.nightly.home import Home
from streampca.nightly.listing import Listing, Member, listing_of, member_of, relative_path
from streampca.nightly.manifest import Manifest
from streampca.nightly.opening import inputs_to_fit, inputs_to_score
from streampca.nightly.revising import with_revised_due
from streampca.options.table import SOLVING, Affects, Options, affecting
from streampca.storage.paths import lines_of
from streampca.storage.places import Place
from streampca.stored import fingerprint
from streampca.verbs.summaries import Record
from streampca.version import READING_REVISION


@dataclass(frozen=True)
class Agenda:
    """A run's inputs and options, beside the manifest of the last run.

    `array_fingerprint`, `reading` and `solving` are this run's values of the manifest's fields.
    """

    config: Config
    home: Home
    manifest: Manifest
    listing: Listing
    earlier: Sequence[Member]  # that have left the window, and are there to be scored again
    array_fingerprint: str | None
    reading: dict[str, Any]
    solving: dict[str, Any]

    @classmethod
    def of(
        cls,
        config: Config,
        home: Home,
        manifest: Manifest,
        places: Sequence[Place],
        frozen: Model | None,
        skipped: Collection[str],
        observer: Observer,
    ) -> "Agenda":
        """Draw up the agenda for the inputs at `places`, except those whose address is `skipped`.

        `frozen` is the model to score with, in a job that fits none.
        """
        settings, array = config.settings, None
        reading = {} if frozen else _set_options(config, affecting(Affects.MOMENTS))
        solving = _set_options(config, SOLVING) | {"align": settings.align}
        if settings.half_life:
            solving["half_life"] = settings.half_life.total_seconds()
        if settings.calibrate:
            solving["calibrate"] = [str(settings.calibrate), config.options.confidence]
        if not (readable := [place for place in places if place.address not in skipped]):
            raise InputError(f"No input of {config.path} can be read. Mend one, and run it again.")
        if settings.append_only:
            whole = [member_of(readable[0], None, config)]
            if frozen:
                inputs = inputs_to_score(whole, frozen, config.options_for("transform"), config)
            else:
                inputs, _ = inputs_to_fit(whole, (), config)
            inputs = replace(inputs, needs_every_chunk=False)  # only a few rows are looked at here
            members, array = spans_of(places, manifest, config, inputs, observer)
            listing = Listing(members)
        else:
            members = list((listing := listing_of(places, manifest, config, skipped)).members)
        if spans := [
            each for each in (settings.window, settings.half_life) if isinstance(each, timedelta)
        ]:
            check_none_ahead(
                [*(m.entry.path for m in members), *(listing.outside or ())], min(spans)
            )
        if not any(member.place for member in members):
            raise InputError(f"{config.path} has no rows that can be read. Check its inputs.")
        outside = set(listing.outside or ()) if settings.rescore else set()
        earlier = [
            replace(member_of(place, None, config), is_new=False)
            for place in readable
            if place.known_as in manifest.scores and relative_path(place, config) in outside
        ]
        if manifest.run and manifest.reading_revision < READING_REVISION:
            scoring = config.options_for("transform")
            spec = Spec.for_rows(frozen, scoring) if frozen else Spec(config.options)
            members = with_revised_due(members, spec, manifest.reading_revision, observer)
        if not frozen and (reading != manifest.reading or "frozen" in manifest.solving):
            members = [replace(member, is_due=member.place is not None) for member in members]
        if frozen:
            limits = {key: frozen.options[key] for key in frozen.options.keys() & {CALIBRATION}}
            solving = {"frozen": frozen.id} | limits
        listing = replace(listing, members=members)
        return cls(config, home, manifest, listing, earlier, array, reading, solving)

    @property
    def members(self) -> Sequence[Member]:
        return self.listing.members

    @property
    def too_old(self) -> list[str]:
        """Paths of the inputs that have arrived since the last run, and lie before the window."""
        if self.manifest.outside is None:
            return []
        known = {*self.manifest.outside, *(entry.path for entry in self.manifest.inputs)}
        return [path for path in self.listing.outside or () if path not in known]

    def notes(self) -> list[Finding]:
        """Return warnings about inputs that do not count as their sender may expect."""
        notes, settings = [], self.config.settings
        if late := self.too_old:
            notes.append(finding("too-old", inputs=wording.some(late, 3)))
        if settings.keep_missing and (gone := sorted(self.listing.rewritten.values())):
            notes.append(finding("rewritten", inputs=wording.some(gone, 3)))
        return notes

    def check_same_job(self) -> None:
        """Refuse to drop all the results of a config with other inputs."""
        owner, inputs = self.manifest.owner, self.config.storable_inputs
        known = {*(entry.path for entry in self.manifest.inputs), *(self.manifest.outside or ())}
        found = {*(m.entry.path for m in self.members if m.place), *(self.listing.outside or ())}
        if owner not in (None, inputs) and known.isdisjoint(found):
            raise InputError(
                f"{self.home} is the output of a job on {wording.some(owner or ())}, and this run "
                "would drop its results. Choose another output, or run once with both in inputs."
            )

    def check_archive_kept(self) -> None:
        """Refuse to drop the moments of archived inputs, unless the home's own config says to."""
        config = self.config
        is_meant = "keep_missing" in config.settings.model_fields_set and not self.home.is_shared
        if is_meant or not self.manifest.keeps_missing:
            return
        names = {member.entry.name for member in self.members}
        leaving = (entry.path for entry in self.manifest.inputs if entry.name not in names)
        if lost := [path for path in leaving if not (config.path.parent / path).exists()]:
            raise InputError(
                f"This run would drop the moments of {wording.some(lost, 3)}, which are archived "
                "and cannot be made again. Keep them with keep_missing = true, or let them go with "
                "keep_missing = false in the config that made them."
            )

    @property
    def changed_options(self) -> list[str]:
        """Names of the options that decide the moments, and have changed since the last fit."""
        old, new = self.manifest.reading, self.reading
        if not self.manifest.run or "frozen" in self.solving or "frozen" in self.manifest.solving:
            return []
        return sorted(key for key in old | new if old.get(key) != new.get(key))

    @property
    def removed(self) -> list[str]:
        """Labels of the last run's inputs that are no longer members."""
        names = {member.entry.name for member in self.members}
        return [entry.label for entry in self.manifest.inputs if entry.name not in names]

    @property
    def changes_the_model(self) -> bool:
        manifest, names = self.manifest, [member.entry.name for member in self.members]
        return (
            any(member.is_due for member in self.members)
            or names != [entry.name for entry in manifest.inputs]
            or (self.reading, self.solving) != (manifest.reading, manifest.solving)
        )

    @property
    def scoring(self) -> str:
        """Digest of the options that decide how scores are written."""
        given = _set_options(
            self.config, (*affecting(Affects.SCORES), "id_column", "normalize_scores")
        )
        return fingerprint([*given.items(), self.config.settings.scores_format])

    @property
    def conditions(self) -> tuple[str, ...]:
        """Conditions that decide which rows of an input have scores."""
        return tuple(
            sorted(str(each) for each in self.config.options.conditions if each.name != FILE)
        )

    def to_monitor(self, members: Sequence[Member]) -> list[Member]:
        """Return the new members, except any that has only come back into the window."""
        seen = {file.input_version for file in self.manifest.scores.values()}
        return [member for member in members if member.is_new and member.entry.version not in seen]

    def to_score(self, members: Sequence[Member], model_id: str | None) -> list[Member]:
        """Return the members whose scores must be written.

        `model_id` is None for a model that is yet to be made.
        """
        settings = self.config.settings

        def needs_scores(member: Member) -> bool:
            known = self.manifest.scores.get(member.entry.name)
            known = known if known and self.home.has(known.path) else None
            if settings.rescore and not (
                known and (known.model_id, known.settings) == (model_id, self.scoring)
            ):
                return True
            if known and known.where != self.conditions:
                return True
            is_current = known and known.input_version == member.entry.version
            is_revised = known and member.is_due and member.entry.revision
            return bool(member.is_new or is_revised) and not is_current

        present = [member for member in (*self.earlier, *members) if member.place]
        return list(filter(needs_scores, present)) if settings.scores_format != "none" else []

    def lost_score_notes(self, scored: Sequence[Member]) -> list[Finding]:
        """Return warnings about scores that are gone or altered, and will not be rewritten."""
        names = {each.entry.name for each in self.members} - {each.entry.name for each in scored}
        files = [file.path for name, file in self.manifest.scores.items() if name in names]
        gone = [path for path in files if not self.home.has(path)]
        altered = [path for path in files if self.home.was_altered(path)]
        cases = ("deleted from", gone, ""), ("altered in", altered, "delete them and ")
        return [
            finding(
                "lost-scores", how=how, output=self.home, scores=wording.some(paths, 3), first=first
            )
            for how, paths, first in cases
            if paths
        ]

    def record(self) -> Record:
        """Return the summary of a dry run."""
        model_id = self.solving.get("frozen")
        if not model_id and self.manifest.model and not self.changes_the_model:
            model_id = self.manifest.model.id
        return {
            "status": "dry run",
            "would_read": [member.entry.label for member in self.members if member.is_due],
            "would_remove": self.removed,
            "would_fit": self.changes_the_model and "frozen" not in self.solving,
            "would_score": [m.entry.label for m in self.to_score(self.members, model_id)],
            "changed_options": self.changed_options,
        }


def _set_options(config: Config, names: Collection[str]) -> dict[str, Any]:
    """Return those of the named options that are not at their defaults.

    A list file counts by what it holds.
    """
    found = {
        name: value
        for name, value in config.as_written.items()
        if name in names and value != getattr(Options, name)
    }
    for name in found.keys() & {"columns", "exclude"}:
        found[name] = [
            each
            for item in getattr(config.options, name)
            for each in (lines_of(item[1:], "columns") if str(item).startswith("@") else [item])
        ]
    return found
