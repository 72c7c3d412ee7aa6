"""What a run's options ask for, beside what the manifest says that the last run did."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from streampca.bind.spec import FILE, Spec
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import CALIBRATION
from streampca.core.prepare.steps import needs_survey
from streampca.engine.observer import Observer
from streampca.nightly.config import Config
from streampca.nightly.decide import Decision
from streampca.nightly.home import Home
from streampca.nightly.listing import Member
from streampca.nightly.manifest import Manifest
from streampca.nightly.revising import with_revised_due
from streampca.options.table import SOLVING, Affects, Options, affecting
from streampca.storage.paths import lines_of
from streampca.stored import fingerprint
from streampca.version import READING_REVISION


@dataclass(frozen=True)
class Agenda:
    """A run's config and home, with the models that it starts from."""

    config: Config
    home: Home
    manifest: Manifest
    frozen: Model | None = None  # to score with, in a job that fits none
    previous: Model | None = None

    @cached_property
    def reading(self) -> dict[str, Any]:
        """The options that decide the moments, as in the manifest."""
        return {} if self.frozen else _set_options(self.config, affecting(Affects.MOMENTS))

    @cached_property
    def solving(self) -> dict[str, Any]:
        """The options that decide the model from them, as in the manifest."""
        config, settings = self.config, self.config.settings
        if frozen := self.frozen:
            limits = {key: frozen.options[key] for key in frozen.options.keys() & {CALIBRATION}}
            return {"frozen": frozen.id} | limits
        solving = _set_options(config, SOLVING) | {"align": settings.align}
        if settings.half_life:
            solving["half_life"] = settings.half_life.total_seconds()
        if settings.calibrate:
            solving["calibrate"] = [str(settings.calibrate), config.options.confidence]
        return solving

    @cached_property
    def scoring(self) -> str:
        """Digest of the options that decide how scores are written."""
        given = _set_options(
            self.config, (*affecting(Affects.SCORES), "id_column", "normalize_scores")
        )
        return fingerprint([*given.items(), self.config.settings.scores_format])

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """Conditions that decide which rows of an input have scores."""
        return tuple(
            sorted(str(each) for each in self.config.options.conditions if each.name != FILE)
        )

    @property
    def reads_as_before(self) -> bool:
        manifest = self.manifest
        return bool(self.frozen) or (self.reading, False) == (manifest.reading, self._was_frozen)

    @property
    def has_same_options(self) -> bool:
        return (self.reading, self.solving) == (self.manifest.reading, self.manifest.solving)

    @property
    def _was_frozen(self) -> bool:
        return "frozen" in self.manifest.solving

    @property
    def keeps_sums(self) -> bool:
        """Whether an input's sums will serve tonight even if its file has gone."""
        return self.reads_as_before and not needs_survey(self.config.options)

    @property
    def columns(self) -> Sequence[str] | None:
        """The names of the columns to keep to, though the inputs may have gained others."""
        if self.frozen or not self.reads_as_before:
            return None
        is_whole = self.previous and not self.config.options.top_variable
        selected = self.previous.selection.names if self.previous and is_whole else None
        return self.manifest.columns or selected

    @property
    def changed_options(self) -> list[str]:
        """Names of the options that decide the moments, and have changed since the last fit."""
        old, new = self.manifest.reading, self.reading
        if not self.manifest.run or self.frozen or self._was_frozen:
            return []
        return sorted(key for key in old | new if old.get(key) != new.get(key))

    def with_due(self, members: Sequence[Member], observer: Observer) -> list[Member]:
        """Mark the members that are to be summed again, since they are now read otherwise."""
        config, since = self.config, self.manifest.reading_revision
        if self.manifest.run and since < READING_REVISION:
            scoring = config.options_for("transform")
            spec = Spec.for_rows(self.frozen, scoring) if self.frozen else Spec(config.options)
            members = with_revised_due(members, spec, since, observer)
        if self.reads_as_before:
            return list(members)
        return [replace(member, is_due=member.place is not None) for member in members]

    def removed(self, members: Sequence[Member]) -> list[str]:
        """Return the labels of the last run's inputs that are no longer members."""
        names = {member.entry.name for member in members}
        return [entry.label for entry in self.manifest.inputs if entry.name not in names]

    def changes_the_model(self, members: Sequence[Member]) -> bool:
        names = [member.entry.name for member in members]
        return (
            any(member.is_due for member in members)
            or names != [entry.name for entry in self.manifest.inputs]
            or not self.has_same_options
            or (self.manifest.is_stale and any(member.place for member in members))
        )

    def to_score(
        self, decision: Decision, members: Sequence[Member], model_id: str | None
    ) -> list[Member]:
        """Return those whose scores must be written. `model_id` is None if it is not yet made."""
        settings = self.config.settings

        def needs_scores(member: Member, is_inside: bool) -> bool:
            if not (known := decision.scores.get(member.entry.name)):
                return True
            if settings.rescore and (known.model_id, known.settings) != (model_id, self.scoring):
                return True
            is_revised = member.is_due and member.entry.revision
            is_outdated = is_revised and known.input_version != member.entry.version
            return is_inside and bool(is_outdated or known.where != self.conditions)

        earlier = [each for each in decision.earlier if needs_scores(each, False)]
        inside = [each for each in members if each.place and needs_scores(each, True)]
        return earlier + inside if settings.scores_format != "none" else []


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
