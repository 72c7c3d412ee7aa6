"""This module finds which inputs a run is about, from their names, sizes and times alone."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from natsort import natsorted

from streampca.engine.observer import Observer
from streampca.errors import InputError, NoMatchError, blaming
from streampca.formats.matrix import Reading
from streampca.inputs.files import chosen_inputs
from streampca.nightly.config import Config
from streampca.nightly.manifest import Entry, Manifest
from streampca.sources.source import reading
from streampca.storage import paths
from streampca.storage.places import LocalPlace, Place, Watched


@dataclass(frozen=True)
class Member:
    """A member is one input of a run, or one span of the rows of a growing array."""

    entry: Entry
    place: Place | None  # None once it is archived
    is_new: bool = False  # or changed
    is_due: bool = False  # to be summed: it is new, or the options have changed
    modified_ns: int = 0


def matching_places(config: Config, observer: Observer) -> list[Place]:
    """Return what the config's inputs match, except anything inside the job's own output."""
    found: dict[str, Place] = {}
    own, unmatched = LocalPlace.of(config.output).address + "/", []
    for pattern in config.patterns():
        try:
            found |= {place.address: place for place in paths.expand(pattern)}
        except NoMatchError as error:
            unmatched.append(str(error))
    places = [place for address, place in found.items() if not address.startswith(own)]
    if not places:
        cause = unmatched[0] if unmatched else "Every match lies inside the output folder."
        raise InputError(f"{config.path} has no inputs, so its results stay as they are. {cause}")
    for note in unmatched:
        observer.warn(note)
    how = Reading(config.options_for("transform"), one_of_many=True)
    return [each for each in chosen_inputs(places, how).items if isinstance(each, Place)]


def members_of(
    places: Sequence[Place], manifest: Manifest, config: Config, skipped: Collection[str]
) -> list[Member]:
    """Return the members that are in the window, in natural sort order."""
    known = {entry.name: entry for entry in manifest.inputs}
    present = {relative_path(place, config): place for place in places}
    _check_stems((place.stem, relative_path(place, config)) for place in places)
    names = {place.stem for place in places if place.address not in skipped}
    archived = {
        entry.path: entry
        for entry in manifest.inputs
        if config.settings.keep_missing and entry.name not in names
    }
    readable = [path for path, place in present.items() if place.address not in skipped]
    members = [
        member_of(present[path], known.get(present[path].stem), config)
        if path not in archived
        else Member(archived[path], None)
        for path in natsorted([*readable, *archived])[-(config.settings.window or 0) :]
    ]
    if config.settings.keep_missing:  # or a new file would oust an archived one of its name
        new = [m.entry for m in members if m.is_new and m.entry.name in known]
        others = (e for e in new if e.fingerprint != known[e.name].fingerprint)
        _check_stems({(e.name, e.path) for entry in others for e in (entry, known[entry.name])})
    return members


def member_of(place: Place, known: Entry | None, config: Config) -> Member:
    """Return the member at `place`, which is new unless the `known` entry still describes it."""
    with blaming(place.address), reading(place):
        files = list(place.walk())
    path, modified = relative_path(place, config), max((f.modified_ns for f in files), default=0)
    entry = Entry(name=place.stem, path=path, fingerprint=Watched.of(place, files).fingerprint)
    is_same = known and (known.path, known.fingerprint) == (path, entry.fingerprint)
    if known and is_same and not _other_files_changed(known):
        return Member(known, place, modified_ns=modified)
    return Member(entry, place, is_new=True, is_due=True, modified_ns=modified)


def relative_path(place: Place, config: Config) -> str:
    """Return a local input's path from the config's folder, so that the whole job can be moved.

    Any other input keeps its URL.
    """
    if isinstance(place, LocalPlace):
        return os.path.relpath(place.path, config.path.absolute().parent)
    return str(place)


def _other_files_changed(entry: Entry) -> bool:
    return any(
        Watched(LocalPlace.of(address), seen).has_changed()
        for address, seen in entry.depends.items()
    )


def _check_stems(named: Iterable[tuple[str, str]]) -> None:
    consequence = "by which a job knows an input and names its scores. Rename them."
    paths.check_stems_differ(sorted(named), consequence)
