"""From some of a run's members to a request of the engine's, and back."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from streampca.core.model.data import Model
from streampca.engine.job import Job
from streampca.engine.models import expectations
from streampca.engine.request import STEM, Request, array_target
from streampca.formats.matrix import Reading
from streampca.inputs.describing import describe
from streampca.nightly.config import Config
from streampca.nightly.listing import Member
from streampca.options.table import Options
from streampca.sources.stack import Stack
from streampca.storage.places import LocalPlace, Place


def fit_request(
    members: Sequence[Member], wanted: Collection[str], config: Config
) -> tuple[Request, list[Member]]:
    """With the members that it opens. The first that is known to be good decides the columns."""
    present, options = [member for member in members if member.place], config.options_for("fit")
    opened = [member for member in present if member.entry.name in wanted] or present[:1]
    first = next((member for member in present if not member.is_new), present[0])
    items = _places(opened)
    places = items if first is opened[0] else [*_places([first]), *items]
    inputs = describe(places, Reading(options))
    inputs = replace(inputs, matched=inputs.matched[len(places) - len(items) :])
    request = Request(verb="fit", options=options, items=items, inputs=inputs, pooled=True)
    return _for(opened, request, config), opened


def transform_request(
    members: Sequence[Member], model: Model, options: Options, config: Config, folder: Path | None
) -> Request:
    """Their scores go into `folder`, if there is one."""
    how, wanted = expectations("transform", model, options)
    items = _places(members)
    inputs = describe(items, how, wanted)
    if not config.settings.model:  # the fit has said it, and knows which columns are unwanted
        inputs = replace(inputs, notes=())
    request = Request(
        verb="transform", options=how.options, items=items, inputs=inputs, model=model
    )
    if folder:
        target = array_target(folder / f"{STEM}.{config.settings.scores_format}", options)
        request = replace(request, target=target, stems=[member.entry.name for member in members])
    return _for(members, request, config)


def parts_of(job: Job, rows: Stack) -> list[Stack]:
    return [rows.between(*span) for span in job.part_spans]


def with_facts(members: Sequence[Member], job: Job) -> list[Member]:
    """Adds what opening them has told of the new ones."""

    def filled(member: Member, rows: Stack) -> Member:
        assert member.place is not None
        inside = member.place.address + "/"
        depends = {
            seen.place.address: seen.fingerprint
            for seen in rows.watched()
            if isinstance(seen.place, LocalPlace)
            and not f"{seen.place.address}/".startswith(inside)
        }
        facts = {
            "rows_masked": rows.masked,
            "origins": rows.origins(),
            "notes": tuple(rows.notes()),
        }
        facts |= {} if member.entry.span else {"depends": depends}
        return replace(member, entry=member.entry.model_copy(update=facts))

    parts = zip(members, parts_of(job, job.stack), strict=True)
    return [filled(member, rows) if member.is_due else member for member, rows in parts]


def _places(members: Sequence[Member]) -> list[Place]:
    return list({m.place.address: m.place for m in members if m.place}.values())


def _for(members: Sequence[Member], request: Request, config: Config) -> Request:
    spans = [member.entry.span for member in members if member.entry.span]
    return replace(request, spans=spans, needs_every_chunk=not config.settings.allow_missing_chunks)
