"""A run's members as inputs, and the record of what opening them told."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from streampca import wording
from streampca.bind.inputs import Inputs, bind
from streampca.bind.opening import Chosen, bind_input
from streampca.bind.prepared import PreparedRows
from streampca.bind.repeats import periods_of
from streampca.bind.spec import Spec
from streampca.core.labels.periods import Period
from streampca.core.model.data import Model
from streampca.findings import Grade, finding
from streampca.io.sources.stack import Stack
from streampca.nightly.config import Config
from streampca.nightly.listing import Member
from streampca.options.table import Options
from streampca.storage.paths import lines_of
from streampca.storage.places import LocalPlace, Place


def inputs_to_fit(
    members: Sequence[Member],
    wanted: Collection[str],
    config: Config,
    columns: Sequence[str] | None = None,
) -> tuple[Inputs, list[Member]]:
    """Describe the members whose names are `wanted`, and list those that it has opened.

    The first member that is known to be good decides the columns, whether it is wanted or not.
    If it has any besides the `columns` that the job had before, those are left out.
    """
    present = [member for member in members if member.place]
    opened = [member for member in present if member.entry.name in wanted] or present[:1]
    first = next((member for member in present if not member.is_new), present[0])
    items = _places(opened)
    deciding = present if config.options.absent_columns == "drop-columns" else []
    places = _places([first, *deciding, *opened])
    spec = Spec(config.options_for("fit"), carried=config.options.carry or (), one_of_many=True)
    inputs = bind(_chosen(places), spec)
    names, known = inputs.columns.names or (), set(columns or ())
    if (added := [name for name in names if name not in known]) and len(added) < len(names):
        listed = spec.options.exclude or ()
        if len(listed) == 1 and str(listed[0]).startswith("@"):
            listed = tuple(lines_of(str(listed[0])[1:], "columns"))
        inputs = bind(_chosen(places), spec.with_options(exclude=(*listed, *added)))
        note = finding(
            "new-columns", count=wording.count(len(added), "column"), names=wording.some(added)
        )
        inputs = replace(inputs, notes=[*inputs.notes, note])
    matched = dict(zip((each.address for each in places), inputs.bound, strict=True))
    own = [matched[each.address] for each in items]
    inputs = replace(inputs, items=items, files=_chosen(items).files, bound=own)
    return _as_members(inputs, opened, config), opened


def inputs_to_score(
    members: Sequence[Member],
    model: Model,
    options: Options,
    config: Config,
    with_times: bool = False,
) -> Inputs:
    """Describe members as `model` says that they are to be read, perhaps with their times."""
    places, spec = _places(members), Spec.for_rows(model, options)
    if with_times and (first := bind_input(places[0], spec)).columns.names:
        times = (first.columns.names[at] for at, holds in first.others.items() if holds == "times")
        spec = replace(spec, carried=(*spec.carried, *times))
    inputs = bind(_chosen(places), spec)
    if not config.settings.model:  # the fit has said it, and knows which columns are unwanted
        inputs = replace(inputs, notes=())
    return _as_members(inputs, members, config)


def with_facts(members: Sequence[Member], rows: PreparedRows) -> list[Member]:
    """Add to each member that was due what opening it has told, for the manifest to keep."""

    def filled(member: Member, part: Stack, period: Period | None) -> Member:
        assert member.place is not None
        inside = member.place.address + "/"
        depends = {
            seen.place.address: seen.fingerprint
            for seen in part.watched()
            if isinstance(seen.place, LocalPlace)
            and not f"{seen.place.address}/".startswith(inside)
        }
        facts = {
            "rows_masked": part.masked,
            "origins": part.origins(),
            "notes": tuple(str(each) for each in part.notes() if each.grade != Grade.FACT),
        }
        facts |= {} if member.entry.span else {"depends": depends, "period": period}
        return replace(member, entry=member.entry.but(**facts))

    periods = [None] * len(members) if rows.inputs.spans else periods_of(rows.inputs)
    parts = zip(members, rows.parts(), periods, strict=True)
    return [filled(each, part, period) if each.is_due else each for each, part, period in parts]


def _places(members: Sequence[Member]) -> list[Place]:
    """Return the members' places, each once, since the spans of a growing array share theirs."""
    return list({m.place.address: m.place for m in members if m.place}.values())


def _chosen(places: Sequence[Place]) -> Chosen:
    """Label places by their stems. Any condition on those has been applied to the listing."""
    return Chosen(places, [place.known_as for place in places])


def _as_members(inputs: Inputs, members: Sequence[Member], config: Config) -> Inputs:
    """Return the inputs cut into the members' spans, under the job's rule on missing chunks."""
    spans = [member.entry.span for member in members if member.entry.span]
    needs_every_chunk = "missing-chunks" not in config.options.answers
    return replace(inputs, spans=spans, needs_every_chunk=needs_every_chunk, may_be_empty=True)
