"""An upgrade can correct how a file is read. Its old moments must then not pool with new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streampca import wording
from streampca.bind.opening import open_input
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.io.readers.matrix import Reading
from streampca.nightly.listing import Member
from streampca.version import READING_REVISION


def with_revised_due(members: Sequence[Member], how: Reading, observer: Observer) -> list[Member]:
    """Mark each member that is now read otherwise as due, and warn of archived ones like them."""
    places = {member.place for member in members if member.place}
    revised = set()
    for place in places:
        with suppress(InputError):  # which the run reports if it has to read this one
            revised |= {place} if open_input(place, how).revised else set()
    if not revised:
        return list(members)
    if again := [each.entry.label for each in members if each.place in revised and not each.is_new]:
        observer.warn(
            f"This streampca reads {wording.some(again, 3)} otherwise than the last, as it does "
            "with a valid range or na_values, so they are read again."
        )
    archived = [member.entry.label for member in members if not member.place]
    note = (
        f"The archived {wording.some(archived, 3)} were summed by an older streampca, which read "
        "files like this job's otherwise. If they had gaps that it took for data, or the reverse, "
        "bring them back and touch them."
    )
    if archived:
        observer.warn(note)

    def marked(member: Member) -> Member:
        if member.place in revised:
            entry = member.entry.model_copy(update={"revision": READING_REVISION})
            return replace(member, entry=entry, is_due=True)
        notes = member.entry.notes if member.place else (*member.entry.notes, note)
        return replace(member, entry=member.entry.model_copy(update={"notes": notes}))

    return list(map(marked, members))
