"""`decide`: what a night does with each partition, as a pure function.

It is given the last manifest, tonight's listing and what has been found by reading so far. Its
decision lists what must still be found, so a run calls it again until that is nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from streampca.nightly.config import Settings
from streampca.nightly.dates import within
from streampca.nightly.listing import Listing, Member
from streampca.nightly.manifest import Entry, Manifest, ScoresFile
from streampca.nightly.partitions import in_natural_order, is_folder, named_among, partition_of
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
    lost_sums: set[str] = field(default_factory=set)  # the names of inputs that may be let go


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A night's actions. They are final once there is nothing to examine, judge or compare."""

    members: Sequence[Member]  # of the model, in order
    arrivals: Partitions  # those of them that are judged
    held: Sequence[Verdict]
    scores: dict[str, ScoresFile]  # that stand
    superseded: Collection[str]  # the names of those others that no rollback will want
    earlier: Sequence[Member]  # before the window, and with scores or due to have them
    outside: Sequence[str]  # as in the manifest
    left_out: Mapping[str, str]  # likewise
    successions: Sequence[Succession]
    present: Sequence[Entry]  # all that has rows, held or not

    to_examine: Sequence[Member]
    to_judge: Partitions
    to_compare: Sequence[tuple[dict[str, ScoresFile], list[Member]]]  # old scores, and new files


def decide(
    manifest: Manifest, listing: Listing, findings: Findings, settings: Settings, keeps_sums: bool
) -> Decision:
    """Decide a night. `keeps_sums` is whether an input's sums still serve once its file is gone."""
    night = _Night(manifest, listing, findings, settings, keeps_sums)
    inside, members = night.window, night.candidates
    arrivals = {
        key: own for key, own in night.arriving.items() if key in inside - night.held.keys()
    }
    outside = [each for each in members if each.place and each.entry.partition not in inside]
    scores = night.standing_scores()
    is_same_rows = (each for each in night.successions if each.change != Change.RESTATED)
    earlier = [m for m in outside if m.entry.name in scores or m.entry.partition in night.renewed]
    return Decision(
        members=[each for each in members if each.entry.partition in inside],
        arrivals=arrivals,
        held=list(night.held.values()),
        scores=scores,
        superseded={entry.name for each in is_same_rows for entry in each.old},
        earlier=earlier,
        outside=[each.entry.path for each in outside],
        left_out=night.left_out,
        successions=night.successions,
        present=[each.entry for each in (*members, *night.held_members) if each.place],
        to_examine=night.unexamined([each for each in earlier if each.entry.name not in scores]),
        to_judge={key: own for key, own in arrivals.items() if not night.verdict_on(key)},
        to_compare=night.uncompared(),
    )


class _Night:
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
        self._known = {entry.label: entry for entry in manifest.inputs}
        self._unreadable = {partition_of(*each) for each in listing.unreadable.items()}
        self.left_out = {
            p: seen for p, seen in manifest.left_out.items() if p in listing.unreadable
        }
        self._empty: list[Entry] = []  # since the last run
        self._files: dict[str, Member] = {}  # that count, by their names
        for member in listing.members:
            entry = member.entry
            if self._is_skipped(entry.path, entry.name):
                continue
            if manifest.left_out.get(entry.path) == entry.fingerprint:
                self.left_out[entry.path] = entry.fingerprint
            elif examined := self._examined(member):
                self._files[entry.name] = examined
            else:
                self.left_out[entry.path] = entry.fingerprint
                self._empty.append(entry)
        self._fresh = [each for each in self._files.values() if each.is_new]
        self._kept = [each for each in self._files.values() if not each.is_new]
        kept = {each.entry.label for each in self._kept}
        self._gone = [
            entry
            for label, entry in self._known.items()
            if label not in kept and not self._is_skipped(entry.path, entry.name)
        ]

    def _is_skipped(self, path: str, name: str) -> bool:
        return bool(named_among(self._settings.skip, path, name))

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
        return Member(edited, member.place, is_new=True, is_due=True, is_touched=True)

    def _is_awaiting(self, entry: Entry) -> bool:
        """Tell whether an entry stands in for files that a rollback still keeps out."""
        return bool(entry.awaits) and all(path in self.left_out for path in entry.awaits)

    def _has_its_scores(self, member: Member) -> bool:
        """Tell whether a file has been scored as it is now."""
        entry, file = member.entry, self._manifest.scores.get(member.entry.name)
        if not file or not member.is_new:
            return bool(file)
        if file.input_fingerprint and entry.label not in self._known:
            return (file.input, file.input_fingerprint) == (entry.path, entry.fingerprint)
        return file.input_version == entry.version

    @cached_property
    def successions(self) -> list[Succession]:
        new = [each.entry for each in self._fresh if not self._has_its_scores(each)]
        gone = [each for each in self._gone if not self._is_awaiting(each)]
        return successions(new, self._empty, gone, [each.entry for each in self._kept])

    @cached_property
    def _succession_of(self) -> dict[int, Succession]:
        """By the `id` of each new and old entry."""
        return {id(entry): each for each in self.successions for entry in (*each.new, *each.old)}

    def _change_of(self, entry: Entry) -> Change | None:
        return found.change if (found := self._succession_of.get(id(entry))) else None

    @cached_property
    def arriving(self) -> Partitions:
        """The files with rows that have not been judged."""
        found = defaultdict(list)
        for member in self._fresh:
            is_repacked = self._change_of(member.entry) in (Change.REPACKED, Change.BEING_REPACKED)
            # With no sketch to compare, a file that was only copied looks as if it was edited.
            is_unsure = member.is_touched and not self._known[member.entry.label].sketch
            if not (is_repacked or is_unsure or self._has_its_scores(member)):
                found[member.entry.partition].append(member)
        return dict(found)

    def verdict_on(self, partition: str) -> Verdict | None:
        found = self._findings.verdicts.get(partition)
        return found if found and found.is_about(self.arriving[partition]) else None

    @cached_property
    def held(self) -> dict[str, Verdict]:
        verdicts = filter(None, map(self.verdict_on, self.arriving))
        holds = self._settings.hold_on_alert
        return {each.partition: each for each in verdicts if each.alerts and holds}

    @cached_property
    def held_members(self) -> list[Member]:
        """Those of the held partitions, and any later rows of a growing array."""
        found = [member for partition in self.held for member in self.arriving[partition]]
        starts = [each.entry.span for each in found if each.entry.span]
        later = (m for m in self._fresh if starts and m.entry.span and m.entry.span > max(starts))
        return [*found, *later]

    @cached_property
    def _standing_in(self) -> dict[str, Succession | None]:
        """The names of old entries that stay for the present, with any files that are held."""
        held = {id(each.entry) for each in self.held_members}
        found: dict[str, Succession | None] = {}
        for entry in self._gone:
            own = self._succession_of.get(id(entry))
            if self._is_awaiting(entry) or (own and own.change == Change.BEING_REPACKED):
                found[entry.name] = None
            elif own and own.new and held.issuperset(map(id, own.new)):
                found[entry.name] = own
        return found

    @cached_property
    def candidates(self) -> list[Member]:
        """All that would be in the model if there were no window, in order."""
        members, held = list(self._kept), {id(each) for each in self.held_members}
        for member in self._fresh:
            own = self._succession_of.get(id(member.entry))
            if id(member) not in held and not (own and own.change == Change.BEING_REPACKED):
                members.append(
                    replace(member, entry=own.inherited(member.entry)) if own else member
                )
        taken = {each.entry.name for each in members} | self._findings.lost_sums
        for entry in (each for each in self._gone if each.name not in taken):
            if entry.name in self._standing_in:
                members += [Member(entry, None)] if self._keeps_sums else []
            elif self._settings.keep_missing and not (entry.is_logged or self._change_of(entry)):
                members.append(Member(entry.but(is_archived=True), None))
        return sorted(members, key=lambda each: in_natural_order(each.entry.label))

    @cached_property
    def window(self) -> set[str]:
        """The partitions that are inside it."""
        partitions = list(dict.fromkeys(each.entry.partition for each in self.candidates))
        return set(within(partitions, self._settings.window))

    @cached_property
    def _orphans(self) -> dict[str, ScoresFile]:
        """The scores whose inputs are not there as they were."""
        files = self._files
        return {
            name: file
            for name, file in self._manifest.scores.items()
            if not (name in files and self._has_its_scores(files[name]))
        }

    @cached_property
    def renewed(self) -> set[str]:
        """The partitions that have lost files with scores, and gained others."""
        unscored = (each.entry for each in self._fresh if not self._has_its_scores(each))
        arrived = {each.name: each.partition for each in (*unscored, *self._empty)}
        bereft = {
            arrived.get(name) or partition_of(file.input, name)
            for name, file in self._orphans.items()
        }
        return bereft & set(arrived.values())

    def standing_scores(self) -> dict[str, ScoresFile]:
        """Return the scores that stay as they are."""
        listing, members = self._listing, {each.entry.name: each for each in self.candidates}
        occupied = {each.entry.partition for each in self._files.values()}
        gone = {each.name: each for each in self._gone}
        recut = any(m.is_new and m.entry.span and not m.entry.span[0] for m in members.values())
        held_or_empty = {*self._files, *(each.name for each in self._empty)}

        def stays(name: str, file: ScoresFile) -> bool:
            if file.path in listing.lost_scores or self._is_skipped(file.input, name):
                return False
            if name not in self._orphans:
                return file.path not in listing.altered_scores
            if name in self._standing_in:
                return not self._findings.lost_rows.get(name)
            entry, partition = gone.get(name), partition_of(file.input, name)
            if recut or name in held_or_empty or (entry and self._change_of(entry)):
                return False
            if partition in self._unreadable or (entry and name in members):  # which is archived
                return True
            is_thinned = is_folder(partition) and partition in occupied
            is_thinned &= not self._settings.keep_missing
            return not (file.is_logged or is_thinned or partition in self.renewed)

        return {name: file for name, file in self._manifest.scores.items() if stays(name, file)}

    def unexamined(self, to_score: Sequence[Member]) -> list[Member]:
        """Return the files that must be sketched before the decision can be relied on."""
        wanted = [m for m in self._fresh if m.entry.partition in self.window] + list(to_score)
        # State of format 2 has no sketches, so a file gets its own once it may be repacked.
        busy = {each.entry.partition for each in wanted}
        wanted += [
            each
            for each in self._kept
            if each.is_touched or (each.entry.partition in busy and not each.entry.sketch)
        ]
        done = self._findings.examined
        return [m for m in wanted if not m.entry.span and state_of(m.entry) not in done]

    def uncompared(self) -> list[tuple[dict[str, ScoresFile], list[Member]]]:
        """Return the scores that stay only if the held files still have all their rows."""
        found, scores, done = [], self._manifest.scores, self._findings.lost_rows
        for own in {id(each): each for each in self._standing_in.values() if each}.values():
            old = {
                e.name: scores[e.name] for e in own.old if e.name in scores and e.name not in done
            }
            new = set(map(id, own.new))
            found += [(old, [m for m in self._fresh if id(m.entry) in new])] if old else []
        return found
