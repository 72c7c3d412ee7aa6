"""Listing of a run's inputs, from their names, sizes and times alone."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from natsort import natsorted

from streampca.bind.opening import bind_input, chosen_inputs
from streampca.bind.spec import Spec
from streampca.engine.observer import Observer
from streampca.errors import EmptyPartError, InputError, NoMatchError, blaming
from streampca.findings import finding
from streampca.io.sources.source import reading
from streampca.nightly.config import Config
from streampca.nightly.dates import date_of, within
from streampca.nightly.manifest import Entry, Manifest
from streampca.storage import paths
from streampca.storage.paths import input_places
from streampca.storage.places import FileEntry, LocalPlace, Place, Watched, is_url, partition_in
from streampca.storage.urls import Url, UrlPlace, walked_together
from streampca.stored import fingerprint


@dataclass(frozen=True)
class Member:
    """One input of a run, or one span of the rows of a growing array."""

    entry: Entry
    place: Place | None  # None once it is archived
    is_new: bool = False  # or changed
    is_due: bool = False  # to be summed: it is new, or the options have changed
    modified_ns: int = 0


@dataclass(frozen=True)
class Listing:
    """A run's inputs, sorted into members and those left out.

    `outside` and `left_out` are as in the manifest.
    """

    members: Sequence[Member]
    outside: Sequence[str] | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)
    rewritten: Mapping[str, str] = field(default_factory=dict)  # the paths of such inputs, by name


def matching_places(config: Config, observer: Observer) -> list[Place]:
    """Return what the config's inputs match, except anything inside the job's own output."""
    found: dict[str, Place] = {}
    output = Url(config.output) if is_url(config.output) else LocalPlace.of(config.output)
    own, unmatched = output.address + "/", []
    for pattern in config.patterns():
        try:
            found |= {place.address: place for place in input_places(pattern)}
        except NoMatchError as error:
            unmatched.append(str(error))
    places = [place for address, place in found.items() if not address.startswith(own)]
    if not places:
        cause = unmatched[0] if unmatched else "Every match lies inside the output folder."
        raise InputError(f"{config.path} has no inputs, so its results stay as they are. {cause}")
    observer.note(*(finding("unmatched-pattern", cause=each) for each in unmatched))
    spec = Spec(config.options_for("transform"), one_of_many=True)
    return [each for each in chosen_inputs(places, spec).items if isinstance(each, Place)]


def listing_of(
    places: Sequence[Place], manifest: Manifest, config: Config, skipped: Collection[str]
) -> Listing:
    """Find the members that are in the window, in natural sort order."""
    known, settings = {entry.name: entry for entry in manifest.inputs}, config.settings
    present = {relative_path(place, config): place for place in places}
    names = {path: place.known_as for path, place in present.items()}
    names |= {entry.path: entry.name for entry in manifest.inputs if entry.path in present}
    _check_stems((names[path], path) for path in (relative_path(each, config) for each in places))
    readable = {path: place for path, place in present.items() if place.address not in skipped}

    def members_at(chosen: Collection[str]) -> dict[str, Member]:
        files = walked_together([readable[path] for path in chosen])
        return {
            path: member_of(readable[path], known.get(names[path]), config, names[path], own)
            for path, own in zip(chosen, files, strict=True)
        }

    barred = members_at(manifest.left_out.keys() & readable.keys())
    left_out = {
        path: seen
        for path, seen in manifest.left_out.items()
        if path in present and (path not in barred or barred[path].entry.fingerprint == seen)
    }
    rewritten: dict[str, str] = {}
    while True:  # until the window holds no empty part, and none that was written anew
        usable = readable.keys() - left_out.keys()
        taken = {names[path] for path in usable}
        archived = {
            entry.path: Member(entry.model_copy(update={"is_archived": True}), None)
            for entry in (manifest.inputs if settings.keep_missing else ())
            if entry.name not in taken and entry.name not in rewritten
        }
        inside = within(natsorted([*usable, *archived]), settings.window)
        found = members_at([path for path in inside if path not in archived]) | archived
        members = [found[path] for path in inside]
        if empty := {m.entry.path: m.entry.fingerprint for m in members if _is_empty(m)}:
            left_out |= empty
        elif (gone := _rewritten(manifest, present.keys(), members)).keys() - rewritten.keys():
            rewritten |= gone
        else:
            break
    if settings.keep_missing:  # or a new file would oust an archived one of its name
        new = [m.entry for m in members if m.is_new and m.entry.name in known]
        others = (e for e in new if e.fingerprint != known[e.name].fingerprint)
        _check_stems({(e.name, e.path) for entry in others for e in (entry, known[entry.name])})
    return Listing(members, natsorted(usable - set(inside)), left_out, rewritten)


def member_of(
    place: Place,
    known: Entry | None,
    config: Config,
    name: str | None = None,
    files: Sequence[FileEntry] | None = None,
) -> Member:
    """Return the member at `place`, which is new unless the `known` entry still describes it."""
    with blaming(place.address), reading(place):
        files = files or list(place.walk())
    path, modified = relative_path(place, config), max((f.modified_ns for f in files), default=0)
    seen = Watched.of(place, files).fingerprint
    if isinstance(place, UrlPlace) and place.address != path:  # its query chooses the file
        seen = fingerprint([seen, place.address])
    is_same = known and (known.path, known.fingerprint) == (path, seen)
    if known and is_same and not _other_files_changed(known):
        return Member(known.model_copy(update={"is_archived": False}), place, modified_ns=modified)
    entry = Entry(name=name or place.known_as, path=path, fingerprint=seen)
    return Member(entry, place, is_new=True, is_due=True, modified_ns=modified)


def relative_path(place: Place, config: Config) -> str:
    """Return a local input's path from the config's folder, so that the whole job can be moved.

    Any other input keeps its URL.
    """
    if isinstance(place, LocalPlace):
        return os.path.relpath(place.path, config.path.absolute().parent)
    return str(place)


def _rewritten(
    manifest: Manifest, present: Collection[str], members: Sequence[Member]
) -> dict[str, str]:
    """Return the inputs that have gone from a partition which has new or changed ones."""
    scored = {file.input_version for file in manifest.scores.values()}
    fresh = (each for each in members if each.is_new and each.entry.version not in scored)
    renewed = set(filter(None, map(_partition_of, fresh)))
    known = {name: file.input for name, file in manifest.scores.items()}
    known |= {entry.name: "" if entry.is_archived else entry.path for entry in manifest.inputs}
    gone = ((name, path) for name, path in known.items() if path and path not in present)
    return {name: path for name, path in gone if path.rpartition("/")[0] in renewed}


def _partition_of(member: Member) -> str | None:
    """Return a member's folder, if that is a partition whose parts are written together."""
    folder, _, name = member.entry.path.rpartition("/")
    is_part = re.match(r"part[-._]|data_\d", name) or (member.place and "/" in member.place.below)
    has_key = partition_in(f"{folder.rpartition('/')[2]}/")
    is_dated = date_of(f"{folder}/") and not date_of(f"{folder.rpartition('/')[0]}/")
    return folder if is_part and (has_key or is_dated) else None


def _is_empty(member: Member) -> bool:
    if member.is_new and member.place and member.place.below:
        with suppress(InputError):  # which is for the fit to report
            try:
                bind_input(member.place, Spec())
            except EmptyPartError:
                return True
    return False


def _other_files_changed(entry: Entry) -> bool:
    return any(
        Watched(LocalPlace.of(address), seen).has_changed()
        for address, seen in entry.depends.items()
    )


def _check_stems(named: Iterable[tuple[str, str]]) -> None:
    consequence = "by which a job knows an input and names its scores. Rename them."
    paths.check_stems_differ(sorted(named), consequence)
