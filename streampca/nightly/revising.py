"""Inputs that an upgrade reads more correctly, whose old moments must not pool with new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streampca import wording
from streampca.bind.arrays import bind_array
from streampca.bind.opening import opened
from streampca.bind.spec import Spec, missing_numbers
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.sources.source import Axes
from streampca.nightly.listing import Member
from streampca.options.table import Options, Role
from streampca.storage.places import Place
from streampca.version import READING_REVISION

_RESIDUALS = "pearson", "poisson"


def with_revised_due(
    members: Sequence[Member], spec: Spec, since: int, observer: Observer
) -> list[Member]:
    """Mark as due each member that is read otherwise than at the revision `since`.

    Doubt any archived ones, which are likely to be like them.
    """
    revised = {m.place for m in members if m.place and _last_revised(m.place, spec) > since}
    if not revised:
        return list(members)
    if again := [each.entry.label for each in members if each.place in revised and not each.is_new]:
        observer.note(finding("read-again.revised", inputs=wording.some(again, 3)))
    archived = [member.entry.label for member in members if not member.place]
    note = finding("archived-revised", inputs=wording.some(archived, 3))
    if archived:
        observer.note(note, allowing=spec.answers)

    def marked(member: Member) -> Member:
        if member.place in revised:
            entry = member.entry.model_copy(update={"revision": READING_REVISION})
            return replace(member, entry=entry, is_due=True)
        notes = member.entry.notes if member.place else (*member.entry.notes, note)
        return replace(member, entry=member.entry.model_copy(update={"notes": notes}))

    return list(map(marked, members))


def _is_prepared_otherwise(options: Options) -> bool:
    """Tell whether revision 2 first heeded the groups of `--center-by` in one of these options."""
    ranks = options.top_variable_by or (options.top_variable and options.normalize in _RESIDUALS)
    return options.uses(Role.GROUP) and bool(options.uses(Role.COVARIATE) or ranks)


def _last_revised(place: Place, spec: Spec) -> int:
    """Return the last `READING_REVISION` that changed an input's values or groups, or else 0."""
    options, revisions = spec.options, [0]
    if not spec.model and _is_prepared_otherwise(options):
        return 2
    for name in (not options.dataset and options.variables) or [options.dataset]:
        own = spec.with_options(dataset=name)
        # A refusal is for the run to report, if it has to read this input.
        with suppress(InputError), opened(place, own) as array:
            revisions.append(bind_array(array, own, tuple(place.partition)).array.revised)
            if array.table and array.table.is_text:
                break
            values = array.open(Axes(array.shape, (array.sample_axis,)))
            has_other_groups = array.declared.has_revised_times and options.uses(Role.GROUP)
            revisions.append(values[0].revised if isinstance(values, list) else 0)
            revisions.append(int(has_other_groups or bool(missing_numbers(options))))
    return max(revisions)
