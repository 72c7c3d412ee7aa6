"""Listing of a run's inputs, from their names, sizes and times alone."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from streampca.bind.opening import chosen_inputs
from streampca.bind.spec import Spec
from streampca.errors import InputError, NoMatchError
from streampca.io.sources.source import reading
from streampca.nightly.config import Config
from streampca.nightly.dates import date_of
from streampca.nightly.manifest import Entry, Manifest
from streampca.storage import paths
from streampca.storage.lakes.logs import TableLogs
from streampca.storage.places import FileEntry, LocalPlace, Place, Watched, is_url
from streampca.storage.urls import Url, UrlPlace, walked_together
from streampca.stored import fingerprint


@dataclass(frozen=True)
class Member:
    """One input of a run, or one span of the rows of a growing array."""

    entry: Entry
    place: Place | None  # None once only its sums are left
    is_new: bool = False  # to the model, or changed
    is_due: bool = False  # to be summed: it is new, or the options have changed
    is_touched: bool = False  # so that its rows may have changed, though its size and time have not

    def but(self, **changes: object) -> "Member":
        """Return the member with changes to its entry."""
        return replace(self, entry=self.entry.but(**changes))


@dataclass(frozen=True)
class Listing:
    """What is there tonight."""

    members: Sequence[Member]
    known: Sequence[Entry]  # all that the last run had in its model, or had scores of
    unreadable: Mapping[str, str] = field(default_factory=dict)  # paths, with their names
    lost_scores: Collection[str] = ()  # the paths of those that the manifest names in vain
    altered_scores: Collection[str] = ()


def matching_places(config: Config) -> tuple[list[Place], dict[str, str]]:
    """Return what the config's inputs match, except anything inside the job's own output.

    With that come the patterns that match nothing, each with the message that says so.
    """
    found: dict[str, Place] = {}
    output = Url(config.output) if is_url(config.output) else LocalPlace.of(config.output)
    own, unmatched, logs = output.address + "/", {}, TableLogs()
    for pattern in config.patterns():
        try:
            found |= {place.address: place for place in paths.input_places(pattern, logs)}
        except NoMatchError as error:
            unmatched[pattern] = str(error)
    places = [place for address, place in found.items() if not address.startswith(own)]
    if not places:
        cause = next(iter(unmatched.values()), "Every match lies inside the output folder.")
        raise InputError(f"{config.path} has no inputs, so its results stay as they are. {cause}")
    spec = Spec(config.options_for("transform"), one_of_many=True)
    chosen = chosen_inputs(places, spec).items if config.options.conditions else places
    return [each for each in chosen if isinstance(each, Place)], unmatched


def listing_of(
    places: Sequence[Place], manifest: Manifest, config: Config, skipped: Collection[str] = ()
) -> Listing:
    """Compare the places with the manifest. Those whose addresses are `skipped` cannot be read."""
    located = [(relative_path(place, config), place) for place in places]
    names = _names(dict(located), manifest)
    _check_stems((names[path], path) for path, _ in located)
    readable = [(path, place) for path, place in located if place.address not in skipped]
    unlisted = [place for _, place in readable if not place.listed]
    files = dict(zip(unlisted, walked_together(unlisted), strict=True))
    known = {entry.path: entry for entry in manifest.entries()}
    members = [
        member_of(place, known.get(path), path, names[path], files.get(place) if files else None)
        for path, place in readable
    ]
    members, older = _with_older_scores(members, manifest)
    if config.settings.keep_missing:  # or a new file would oust an archived one of its name
        by_name = {entry.name: entry for entry in manifest.inputs}
        pairs = ((m.entry, by_name.get(m.entry.name)) for m in members if m.is_new)
        others = [pair for pair in pairs if pair[1] and pair[0].fingerprint != pair[1].fingerprint]
        _check_stems({(entry.name, entry.path) for pair in others for entry in pair if entry})
    unreadable = {path: names[path] for path, place in located if place.address in skipped}
    return Listing(members, [*known.values(), *older], unreadable)


def member_of(
    place: Place,
    known: Entry | None,
    path: str,
    name: str,
    files: Sequence[FileEntry] | None = None,
) -> Member:
    """Return the member at `place`, which is new unless the `known` entry still describes it."""
    with suppress(InputError), reading(place):  # which is reported only if it has to be read
        files = files or list(place.first_seen())
    watched = Watched.of(place, files or ())
    seen = watched.fingerprint
    if place.logged:
        seen = fingerprint([seen, place.logged.deletions]) if place.logged.deletions else seen
    elif isinstance(place, UrlPlace) and place.address != path:  # its query chooses the file
        seen = fingerprint([seen, place.address])
    facts = {"changes": watched.changes, "is_logged": bool(place.logged), "is_archived": False}
    arrived = max((each.modified_ns for each in files or ()), default=0)
    if known and known.fingerprint == seen and not _other_files_changed(known):
        facts["arrived_ns"] = known.arrived_ns or arrived
        is_same = all(getattr(known, fact) == value for fact, value in facts.items())
        entry = known if is_same else known.but(**facts)
        return Member(entry, place, is_touched=known.changes not in (0, watched.changes))
    entry = Entry(name=name, path=path, fingerprint=seen, arrived_ns=arrived).but(**facts)
    return Member(entry, place, is_new=True, is_due=True)


def relative_path(place: Place, config: Config) -> str:
    """Return a local input's path from the config's folder, so that the whole job can be moved.

    Any other input keeps its URL. A file in a table's log has the path that Hive would give it.
    """
    if isinstance(place, LocalPlace):
        path = os.fspath(place.path)
        if place.logged and not path.endswith(f"/{place.below}"):
            path = f"{place.dataset}/{place.below}"
        if not place.listed:
            return os.path.relpath(path, config.folder)
        folder, name = os.path.split(path)  # of which there may be thousands in one folder
        return os.path.normpath(f"{_folder_from(folder, config.folder)}/{name}")
    return f"{place.dataset}/{place.below}" if place.logged else str(place)


@lru_cache(1 << 8)
def _folder_from(folder: str, start: str) -> str:
    """Return the way from one absolute path to another."""
    return os.path.relpath(folder, start)


def _with_older_scores(
    members: list[Member], manifest: Manifest
) -> tuple[list[Member], list[Entry]]:
    """Make the entries that format 2 lacks for inputs which only have scores."""
    named = {entry.name for entry in manifest.entries()}
    by_name, entries = {each.entry.name: each for each in members}, []
    for name, file in manifest.scores.items():
        if name in named:
            continue
        member = by_name.get(name)
        versions = [member.entry.but(revision=n).version for n in (0, 1)] if member else ()
        if member and file.input_version in versions:
            by_name[name] = Member(member.entry, member.place)
            entries.append(member.entry)
        else:
            path = file.input or (member.entry.path if member else name)
            entries.append(Entry(name=name, path=path, fingerprint=file.input_version))
    return list(by_name.values()), entries


def _names(present: Mapping[str, Place], manifest: Manifest) -> dict[str, str]:
    """Name each input's scores as before, or else by its stem.

    The date goes in front of a stem that an input of another date has had.
    """
    had = {name: file.input for name, file in manifest.scores.items() if file.input}
    had |= {entry.name: entry.path for entry in manifest.inputs}
    names = {path: name for name, path in had.items()}

    def new_name(path: str, stem: str) -> str:
        date, other = date_of(path), had.get(stem, path)
        if date and other not in present and date_of(other) not in (date, None):
            return f"{date.isoformat().removesuffix('T00:00:00').removesuffix(':00:00')}/{stem}"
        return stem

    return {p: names.get(p) or new_name(p, place.known_as) for p, place in present.items()}


def _other_files_changed(entry: Entry) -> bool:
    return any(
        Watched(LocalPlace.of(address), seen).has_changed()
        for address, seen in entry.depends.items()
    )


def _check_stems(named: Iterable[tuple[str, str]]) -> None:
    consequence = "by which a job knows an input and names its scores. Rename them."
    paths.check_stems_differ(sorted(named), consequence)
