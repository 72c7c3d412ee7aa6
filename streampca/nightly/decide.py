"""`decide`: what a night does with each partition, as a pure function.

It is given the last manifest, tonight's listing and what has been found by reading so far. Its
decision lists what must still be found, so a run calls it again until that is nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from streampca.nightly.config import Settings
from streampca.nightly.dates import within
from streampca.nightly.listing import Listing, Member
from streampca.nightly.manifest import Entry, Manifest, ScoresFile, with_entries
from streampca.nightly.partitions import (
    folder_of,
    in_natural_order,
    is_folder,
    named_among,
    partition_of,
)
from streampca.nightly.succession import Change, Succession, successions

Partitions = dict[str, list[Member]]


class Verdict(BaseModel):
    """What came of judging a partition's new files. It is a stored format."""

    partition: str
    entries: list[Entry]  # of those files
    alerts: list[dict[str, Any]]
    tonight: dict[str, Any] | None = None
    time: str = ""

    def is_about(self, members: Iterable[Member]) -> bool:
        return set(map(state_of, self.entries)) == {state_of(each.entry) for each in members}


def state_of(entry: Entry) -> tuple[str, str, int]:
    """Return what tells one state of a file from another before it has been read."""
    return entry.label, entry.fingerprint, entry.changes


@dataclass
class Findings:
    """What a run has learnt by reading, or has been told by an earlier one."""

    # By `state_of`: each entry with its sketch, or None for a part with no rows.
    examined: dict[tuple[str, str, int], Entry | None] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by partition
    # By the name of scores that a held file would replace: whether it lacks some of their rows.
    lost_rows: dict[str, bool] = field(default_factory=dict)
    # By the name of old scores with no sketch: whether new files in their folder have their ids.
    akin: dict[str, bool] = field(default_factory=dict)
    lost_sums: set[str] = field(default_factory=set)  # the names of inputs that may be let go


Comparison = tuple[dict[str, ScoresFile], list[Member]]  # old scores, and new files


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A night's actions. They are final once nothing is left `to_` do first."""

    members: Sequence[Member]  # of the model, in order
    earlier: Sequence[Member]  # before the window, and with scores or due to have them
    arrivals: Partitions  # those of both that are judged
    added_rows: Mapping[str, int]  # by partition, where new rows lie among published ones
    held: Sequence[Verdict]
    scores: dict[str, ScoresFile]  # that stand
    outside: Sequence[str]  # as in the manifest, and so are the next two
    left_out: dict[str, str]
    kept_out: list[Entry]
    successions: Sequence[Succession]
    present: Sequence[Entry]  # all that has rows, held or not

    to_examine: Sequence[Member]
    to_trace: Sequence[Comparison]  # for `Findings.akin`
    to_judge: Partitions
    to_compare: Sequence[Comparison]  # for `Findings.lost_rows`

    def replaced_by(self, *changes: Change) -> set[str]:
        """Return the names of the old entries whose rows have changed in one of these ways."""
        return {old.name for each in self.successions if each.change in changes for old in each.old}


def decide(
    manifest: Manifest, listing: Listing, findings: Findings, settings: Settings, keeps_sums: bool
) -> Decision:
    """Decide a night. `keeps_sums` is whether an input's sums still serve once its file is gone."""
    night = _Deciding(manifest, listing, findings, settings, keeps_sums)
    inside, scores = night.window, night.standing_scores()
    members = [each for each in night.candidates if each.entry.partition in inside]
    outside = [m for m in night.candidates if m.place and m.entry.partition not in inside]
    earlier = [m for m in outside if m.entry.name in scores or night.replaces_scores(m)]
    counted = inside | {each.entry.partition for each in earlier if each.is_new}
    arrivals = {key: own for key, own in night.arriving.items() if key in counted - {*night.held}}
    summed = {each.label for each in manifest.inputs}
    known = [*night.absent, *(each.entry for each in outside)]
    return Decision(
        members=[m if m.entry.label in summed else replace(m, is_due=True) for m in members],
        earlier=earlier,
        arrivals=arrivals,
        added_rows={key: night.added_rows(own) for key, own in arrivals.items()},
        held=list(night.held.values()),
        scores=with_entries(scores, known, (each.entry for each in members)),
        outside=[each.entry.path for each in outside],
        left_out=night.left_out | {each.path: each.fingerprint for each in night.barred},
        kept_out=[each.outside_the_model() for each in (*night.still_out, *night.barred)],
        successions=night.successions,
        present=[each.entry for each in (*night.candidates, *night.held_members) if each.place],
        to_examine=night.unexamined(),
        to_trace=night.untraced(),
        to_judge={key: own for key, own in arrivals.items() if not night.verdict_on(key)},
        to_compare=night.uncompared(),
    )


class _Deciding:
    """The steps of `decide`, each of which builds on those above it."""

    def __init__(
        self,
        manifest: Manifest,
        listing: Listing,
        findings: Findings,
        settings: Settings,
        keeps_sums: bool,
    ) -> None:
        self._manifest, self._listing, self._findings = manifest, listing, findings
        self._settings, self._keeps_sums = settings, keeps_sums
        self._summed = {entry.name for entry in manifest.inputs}
        self.left_out = {
            p: seen for p, seen in manifest.left_out.items() if p in listing.unreadable
        }
        self._empty: list[Entry] = []  # since the last run
        files: list[Member] = []
        for member in listing.members:
            entry = member.entry
            if self._is_skipped(entry):
                continue
            if manifest.left_out.get(entry.path) == entry.fingerprint:
                self.left_out[entry.path] = entry.fingerprint
            elif examined := self._examined(member):
                files.append(examined)
            else:
                self.left_out[entry.path] = entry.fingerprint
                self._empty.append(entry)
        self._fresh = [each for each in files if each.is_new]
        self._kept = [each for each in files if not each.is_new]
        kept = {each.entry.label for each in self._kept}
        self._gone = [e for e in listing.known if e.label not in kept and not self._is_skipped(e)]

        # The rows of some files are not to be published, even once those have been repacked.
        there = {(each.entry.label, each.entry.fingerprint) for each in listing.members}
        verdicts = [each for each in findings.verdicts.values() if each.alerts]
        self._was_held = {id(entry): each for each in verdicts for entry in each.entries}
        held = [entry for each in verdicts for entry in each.entries]
        skipped = [each for each in (*listing.known, *held) if self._is_skipped(each)]
        out = {each.label: each for each in (*manifest.kept_out, *skipped) if each.sketch}
        self._unwanted = [
            each
            for each in (*out.values(), *(each for each in held if each.label not in out))
            if (each.label, each.fingerprint) not in there
        ]
        self.still_out = [
            each
            for each in out.values()
            if (each.label, each.fingerprint) in there
            and (each.path in self.left_out or self._is_skipped(each))
        ]

    def _is_skipped(self, entry: Entry) -> bool:
        skip = self._settings.skip
        return bool(skip and named_among(skip, entry.path, entry.name))

    def _examined(self, member: Member) -> Member | None:
        """Return a member with what reading it has told, or None if it has no rows."""
        entry = self._findings.examined.get(state_of(member.entry), member.entry)
        if entry is None or entry is member.entry:
            return member if entry else None
        if member.is_new:
            return replace(member, entry=entry)
        if not member.is_touched or entry.sketch == member.entry.sketch:
            return member.but(sketch=entry.sketch)
        edited = Entry(**entry.model_dump(include={"name", "path", "fingerprint", "is_logged"}))
        facts = {"sketch": entry.sketch, "changes": entry.changes, "edition": entry.changes}
        edited = edited.but(**facts, depends=entry.depends, arrived_ns=entry.arrived_ns)
        # With no sketch to compare, a file that was only copied looks as if it was edited.
        is_unsure = not member.entry.sketch
        return Member(edited, member.place, is_new=True, is_due=True, is_touched=is_unsure)

    def _is_awaiting(self, entry: Entry) -> bool:
        """Tell whether an entry stands in for files that are still kept out."""
        return bool(entry.awaits) and all(path in self.left_out for path in entry.awaits)

    @cached_property
    def successions(self) -> list[Succession]:
        new, present = ([each.entry for each in own] for own in (self._fresh, self._kept))
        unwanted = {source for each in self._unwanted for source in each.lineage}
        # A file that is kept out holds the rows of those that stand in for it.
        gone = [e for e in self._gone if not self._is_awaiting(e) and not e.lineage <= unwanted]
        recent = {each.name for each in (*self._manifest.inputs, *self._unwanted)}
        akin = {name for name, is_akin in self._findings.akin.items() if is_akin}
        found = successions(new, self._empty, [*gone, *self._unwanted], present, recent, akin)
        covered = [each for each in self._gone if each.lineage <= unwanted]
        return [each.with_old([e for e in covered if e.lineage <= each.lineage]) for each in found]

    @cached_property
    def _succession_of(self) -> dict[int, Succession]:
        """By the `id` of each new and old entry."""
        return {id(entry): each for each in self.successions for entry in (*each.new, *each.old)}

    def _change_of(self, entry: Entry) -> Change | None:
        return found.change if (found := self._succession_of.get(id(entry))) else None

    def _unwanted_in(self, entry: Entry) -> list[Entry]:
        """Return the held and kept-out entries that a new file is the successor of."""
        found, unwanted = self._succession_of.get(id(entry)), set(map(id, self._unwanted))
        return [each for each in found.old if id(each) in unwanted] if found else []

    @cached_property
    def barred(self) -> list[Entry]:
        """The new files that only hold, in another form, rows that were kept out."""
        found = []
        for entry in (each.entry for each in self._fresh if self._unwanted):
            out = [each for each in self._unwanted_in(entry) if id(each) not in self._was_held]
            is_touched = [(each.path, each.sketch) for each in out] == [(entry.path, entry.sketch)]
            if out and not is_touched and self._change_of(entry) != Change.RESTATED:
                found.append(self._succession_of[id(entry)].inherited(entry))
        return found

    @cached_property
    def _eligible(self) -> list[Member]:
        """The new files, but for those that are barred, or wait for a compaction to end."""
        barred = {each.label for each in self.barred}
        return [
            each
            for each in self._fresh
            if each.entry.label not in barred
            and self._change_of(each.entry) != Change.BEING_REPACKED
        ]

    @cached_property
    def arriving(self) -> Partitions:
        """The files with rows that have not passed a judgement."""
        found = defaultdict(list)
        for member in self._eligible:
            is_known = self._change_of(member.entry) in (Change.REPACKED, Change.THINNED)
            if not member.is_touched and (not is_known or self._unwanted_in(member.entry)):
                found[member.entry.partition].append(member)
        return dict(found)

    def added_rows(self, members: Sequence[Member]) -> int:
        """Return how many rows some files have beyond the published ones that they replace."""
        found = (self._succession_of.get(id(each.entry)) for each in members)
        total, gone = 0, set(map(id, self._gone))
        for own in {id(each): each for each in found if each}.values():
            had = sum(each.rows.rows for each in own.old if id(each) in gone)
            total += max(sum(each.rows.rows for each in own.new) - had, 0) if had else 0
        return total

    def verdict_on(self, partition: str) -> Verdict | None:
        """Return the verdict on a partition's new files, or on the same rows in other files."""
        members, found = self.arriving[partition], self._findings.verdicts.get(partition)
        if found and found.is_about(members):
            return found
        repacked = (m.entry for m in members if self._change_of(m.entry) == Change.REPACKED)
        had = (self._was_held.get(id(old)) for new in repacked for old in self._unwanted_in(new))
        if not (found := next(filter(None, had), None)):
            return None
        return found.model_copy(
            update={"partition": partition, "entries": [m.entry for m in members]}
        )

    @cached_property
    def held(self) -> dict[str, Verdict]:
        verdicts = filter(None, map(self.verdict_on, self.arriving))
        return {
            each.partition: each.model_copy(update={"entries": self._heirs(each.partition)})
            for each in verdicts
            if each.alerts and self._settings.hold_on_alert
        }

    def _heirs(self, partition: str) -> list[Entry]:
        return [self._heir(each).entry for each in self.arriving[partition]]

    def _heir(self, member: Member) -> Member:
        """Return a new file with what it takes over from any that it replaces."""
        found = self._succession_of.get(id(member.entry))
        return replace(member, entry=found.inherited(member.entry)) if found else member

    @cached_property
    def held_members(self) -> list[Member]:
        """Those of the held partitions, and any later rows of a growing array."""
        found = [member for partition in self.held for member in self.arriving[partition]]
        starts = [each.entry.span for each in found if each.entry.span]
        later = (m for m in self._fresh if starts and m.entry.span and m.entry.span > max(starts))
        return [*found, *later]

    @cached_property
    def _published(self) -> list[Member]:
        """The new files that are neither held nor kept out."""
        held = set(map(id, self.held_members))
        return [each for each in self._eligible if id(each) not in held]

    @cached_property
    def _standing_in(self) -> dict[str, Entry]:
        """The old entries that stay for the present, since their successors do not count yet."""
        published, barred = {id(m.entry) for m in self._published}, {e.path for e in self.barred}
        found = {}
        for entry in self._gone:
            own = self._succession_of.get(id(entry))
            if own and own.new and published.isdisjoint(map(id, own.new)):
                awaits = tuple(each.path for each in own.new if each.path in barred)
                found[entry.name] = entry.but(awaits=awaits)
            elif self._is_awaiting(entry):
                found[entry.name] = entry
        return found

    @cached_property
    def absent(self) -> list[Entry]:
        """The entries that have no files and no successors, or that stand in for those."""
        keeps = self._settings.keep_missing
        left = (e for e in self._gone if e.name not in self._standing_in and not self._change_of(e))
        flagged = (e if e.is_archived == keeps else e.but(is_archived=keeps) for e in left)
        return [*self._standing_in.values(), *(each for each in flagged if not each.is_logged)]

    @cached_property
    def candidates(self) -> list[Member]:
        """All that would be in the model if there were no window, in order."""
        members = [*self._kept, *map(self._heir, self._published)]
        has_sums = self._summed - {each.entry.name for each in members} - self._findings.lost_sums
        for entry in (each for each in self.absent if each.name in has_sums):
            if self._keeps_sums if entry.name in self._standing_in else entry.is_archived:
                members.append(Member(entry, None))
        return sorted(members, key=lambda each: in_natural_order(each.entry.label))

    @cached_property
    def window(self) -> set[str]:
        """The partitions that are inside it."""
        partitions = list(dict.fromkeys(each.entry.partition for each in self.candidates))
        return set(within(partitions, self._settings.window))

    @cached_property
    def _replacing_scores(self) -> set[str]:
        scored = self._manifest.scores
        replacing = (each for each in self.successions if any(e.name in scored for e in each.old))
        return {entry.name for each in replacing for entry in each.new}

    def replaces_scores(self, member: Member) -> bool:
        """Tell whether a new file takes the place of some that have scores."""
        return member.entry.name in self._replacing_scores

    def standing_scores(self) -> dict[str, ScoresFile]:
        """Return the scores that stay as they are."""
        listing, scores = self._listing, self._manifest.scores
        names = {m.entry.name for m in self._kept}
        names -= {name for name, file in scores.items() if file.path in listing.altered_scores}
        # A partition that has only lost files is restated, unless those may be archived.
        occupied = {m.entry.partition for m in listing.members if is_folder(m.entry.partition)}
        occupied -= {partition_of(*each) for each in listing.unreadable.items()}
        for entry in self.absent:
            if entry.name in self._standing_in:
                names.update([] if self._findings.lost_rows.get(entry.name) else [entry.name])
            elif entry.is_archived or entry.partition not in occupied:
                names.add(entry.name)
        return {n: f for n, f in scores.items() if n in names and f.path not in listing.lost_scores}

    def unexamined(self) -> list[Member]:
        """Return the files that must be sketched before the decision can be relied on."""
        bereft = {each.partition for each in (*self._gone, *self._unwanted)}
        bereft |= {folder_of(each) for each in bereft if not is_folder(each)}
        known = {each.entry.partition for each in self._kept} | self.window | bereft
        wanted = [m for m in self._fresh if {m.entry.partition, folder_of(m.entry.path)} & known]
        # State of format 2 has no sketches, so a file gets its own once it may be repacked.
        busy = {each.entry.partition for each in wanted}
        wanted += [
            each
            for each in self._kept
            if each.is_touched or (each.entry.partition in busy and not each.entry.sketch)
        ]
        done = self._findings.examined
        return [m for m in wanted if not m.entry.span and state_of(m.entry) not in done]

    def untraced(self) -> list[Comparison]:
        """Return the scores of lone files that have gone with no sketch, beside new files."""
        found, scores = [], self._manifest.scores
        for entry in self._gone if self._fresh else ():
            is_open = entry.name in self._summed and entry.name not in self._findings.akin
            is_lone = not (is_folder(entry.partition) or entry.span or entry.is_archived)
            if is_open and is_lone and not entry.sketch and entry.name in scores:
                new = [m for m in self._fresh if folder_of(m.entry.path) == folder_of(entry.path)]
                found += [({entry.name: scores[entry.name]}, new)] if new else []
        return found

    def uncompared(self) -> list[Comparison]:
        """Return the scores that stay only if their successors still have all their rows."""
        found, scores = [], self._manifest.scores
        waiting = (self._standing_in.keys() & scores.keys()) - self._findings.lost_rows.keys()
        for own in self.successions:
            old = {each.name: scores[each.name] for each in own.old if each.name in waiting}
            if old and own.change != Change.BEING_REPACKED:
                new = set(map(id, own.new))
                found.append((old, [each for each in self._fresh if id(each.entry) in new]))
        return found
