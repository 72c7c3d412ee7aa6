"""Which of tonight's new files take the place of which old ones, by their paths and their rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from natsort import natsorted

from streampca.core.reductions.sketch import Sketch
from streampca.nightly.manifest import Entry
from streampca.nightly.partitions import folder_of, is_folder


class Change(Enum):
    """How the rows of new files compare with those of the old."""

    REPACKED = auto()  # They are the same.
    BEING_REPACKED = auto()  # They are the same, and some old files are still there.
    THINNED = auto()  # Some have been erased, perhaps all.
    RESTATED = auto()


@dataclass(frozen=True)
class Succession:
    """New files, and the old ones that they stand for."""

    new: Sequence[Entry]
    old: Sequence[Entry]
    change: Change

    @property
    def lineage(self) -> set[str]:
        """The versions that the old rows first came as."""
        return {source for each in self.old for source in each.lineage}

    def with_old(self, more: Sequence[Entry]) -> "Succession":
        return replace(self, old=[*self.old, *more]) if more else self

    def inherited(self, entry: Entry) -> Entry:
        """Return one of the new entries with what it takes over from the old."""
        sources = self.lineage
        if self.change == Change.RESTATED:
            return entry.but(sources=tuple(sorted(sources | {entry.version})))
        return entry.but(
            sources=tuple(sorted(sources)),
            arrived_ns=max(each.arrived_ns for each in self.old) or entry.arrived_ns,
            is_accepted=all(each.is_accepted for each in self.old),
        )


def successions(
    new: Sequence[Entry],
    empty: Sequence[Entry],
    gone: Sequence[Entry],
    present: Sequence[Entry],
    recent: Collection[str],
    akin: Collection[str],
) -> list[Succession]:
    """Find what `new` files, and newly `empty` ones, stand for.

    Parameters
    ----------
    gone, present
        The old entries whose files have left or changed, and the others.
    recent
        The names of those that are known to have been there until tonight.
    akin
        The names of those with no sketch whose ids have been found in the new files.
    """
    if not (new or empty):
        return []
    found = list(_repacks(new, gone, present))
    explained = {id(entry) for each in found for entry in (*each.new, *each.old)}
    new, gone = ([each for each in own if id(each) not in explained] for own in (new, gone))
    # An archived file is no part of a rewrite, unless one of its very name has come.
    names = {each.name for each in (*new, *empty)}
    gone = [each for each in gone if each.name in names or not each.is_archived]
    return found + list(_rewrites(new, empty, gone, recent, akin))


def _repacks(
    new: Sequence[Entry], gone: Sequence[Entry], present: Sequence[Entry]
) -> Iterator[Succession]:
    """Yield the new files that hold exactly the rows of some old ones."""
    sampled = {value for each in new for value in each.rows.least}
    if not sampled:  # as before they have been read
        return
    old = [each for each in (*gone, *present) if each.rows.rows]
    owners: dict[int, list[Entry]] = defaultdict(list)
    for entry in old:
        for value in sampled.intersection(entry.rows.least):
            owners[value].append(entry)
    by_folder, left = _by_folder(old), {id(each) for each in (*new, *old)}
    are_gone = set(map(id, gone))
    sharing = _by_folder(each for each in new if not owners.keys().isdisjoint(each.rows.least))
    for group in (*sharing.values(), *([each] for own in sharing.values() for each in own)):
        rows = Sketch.of_all(each.rows for each in group)
        known = {id(each): each for value in rows.least for each in owners.get(value, ())}
        if rows.rows < 2 or not known or not left.issuperset(map(id, group)):
            continue
        folders = dict.fromkeys(folder_of(each.path) for each in known.values())
        near = [each for folder in folders for each in by_folder[folder] if id(each) in left]
        for suspects in _suspects(near, set(known), are_gone):
            is_under_way = not are_gone.issuperset(map(id, suspects))
            if _may_be_repacked(suspects, group, is_under_way) and rows == _rows_of(suspects):
                left -= set(map(id, (*group, *suspects)))
                change = Change.BEING_REPACKED if is_under_way else Change.REPACKED
                yield Succession(group, suspects, change)
                break


def _suspects(near: list[Entry], sharing: set[int], gone: set[int]) -> Iterator[list[Entry]]:
    """Yield the sets of files that a compaction may have taken. A sample shows only some."""
    for chosen in (gone, sharing, gone | sharing):
        yield [each for each in near if id(each) in chosen]
    ordered = natsorted(near, key=lambda each: each.path)
    if places := [at for at, each in enumerate(ordered) if id(each) in sharing]:
        yield ordered[places[0] : places[-1] + 1]
    yield near


def _may_be_repacked(old: Sequence[Entry], new: Sequence[Entry], is_under_way: bool) -> bool:
    """Tell a compaction from a delivery that happens to equal one of another day."""
    if len({each.partition for each in (*old, *new)}) == 1:
        return True
    if is_under_way:
        return len(old) > 1 and len(_by_folder([*old, *new])) == 1
    return not any(each.is_archived for each in old)


def _rewrites(
    new: Sequence[Entry],
    empty: Sequence[Entry],
    gone: Sequence[Entry],
    recent: Collection[str],
    akin: Collection[str],
) -> Iterator[Succession]:
    """Yield the new files that replace old ones of their partition, their name or their rows."""
    partition_of = {each.name: each.partition for each in (*new, *empty)}
    recut = {each.path: each.partition for each in new if each.span and each.span[0] == 0}

    def successor(entry: Entry) -> str:
        return partition_of.get(entry.name) or recut.get(entry.path) or entry.partition

    arriving, leaving = _grouped(new, lambda each: each.partition), _grouped(gone, successor)
    for partition in leaving.keys() & partition_of.values():
        yield _succession(arriving.pop(partition, []), leaving.pop(partition))

    # A table with no partitions gives each rewritten file a new name.
    lone_new, lone_old = (
        _by_folder(each for key, own in files.items() if not is_folder(key) for each in own)
        for files in (arriving, leaving)
    )
    for folder in lone_new.keys() & lone_old.keys():
        arrived, left = lone_new[folder], lone_old[folder]
        sampled = {value for each in arrived for value in each.rows.distinctive}
        sharing = [e for e in left if e.name in akin or sampled.intersection(e.rows.distinctive)]
        # A sample shows only some, so the others that went at once are taken to go with them.
        old = [each for each in left if each in sharing or each.name in recent or each.is_logged]
        theirs = {value for each in sharing for value in each.rows.distinctive}
        related = [each for each in arrived if theirs.intersection(each.rows.distinctive)]
        if old and (sharing or old[0].is_logged):
            yield _succession(related or arrived, old)


def _succession(new: Sequence[Entry], old: Sequence[Entry]) -> Succession:
    rows = _rows_of(new)
    is_within = not new or rows.share_within([each.rows for each in old]) == 1
    is_thinned = is_within and rows.rows < _rows_of(old).rows
    return Succession(new, old, Change.THINNED if is_thinned else Change.RESTATED)


def _rows_of(entries: Iterable[Entry]) -> Sketch:
    return Sketch.of_all(each.rows for each in entries)


def _by_folder(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    return _grouped(entries, lambda each: folder_of(each.path))


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)
