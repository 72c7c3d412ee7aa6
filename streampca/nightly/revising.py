"""Inputs that an upgrade reads more correctly, whose old moments must not pool with new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streampca import wording
from streampca.bind.opening import opened
from streampca.bind.spec import Spec, missing_numbers
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.sources.source import Axes
from streampca.nightly.listing import Member
from streampca.options.table import Role
from streampca.storage.places import Place
from streampca.version import READING_REVISION


def with_revised_due(members: Sequence[Member], spec: Spec, observer: Observer) -> list[Member]:
    """Mark each member that is now read otherwise as due, and warn of archived ones like them."""
    revised = {each.place for each in members if each.place and _is_revised(each.place, spec)}
    if not revised:
        return list(members)
    if again := [each.entry.label for each in members if each.place in revised and not each.is_new]:
        observer.note(finding("read-again.revised", inputs=wording.some(again, 3)))
    archived = [member.entry.label for member in members if not member.place]
    note = finding("archived-revised", inputs=wording.some(archived, 3))
    if archived:
        observer.note(note)

    def marked(member: Member) -> Member:
        if member.place in revised:
            entry = member.entry.model_copy(update={"revision": READING_REVISION})
            return replace(member, entry=entry, is_due=True)
        notes = member.entry.notes if member.place else (*member.entry.notes, note)
        return replace(member, entry=member.entry.model_copy(update={"notes": notes}))

    return list(map(marked, members))


def _is_revised(place: Place, spec: Spec) -> bool:
    """Tell whether an input now gives other values or groups than at `READING_REVISION` 0."""
    options = spec.options
    for name in (not options.dataset and options.variables) or [options.dataset]:
        # A refusal is for the run to report, if it has to read this input.
        with suppress(InputError), opened(place, spec.with_options(dataset=name)) as array:
            if array.table and array.table.is_text:
                return False
            values = array.open(Axes(array.shape, (array.sample_axis,)))
            has_other_values = isinstance(values, list) and values[0].revised
            has_other_groups = array.declared.has_revised_times and options.uses(Role.GROUP)
            if has_other_values or has_other_groups or missing_numbers(options):
                return True
    return False
