"""The rollback, which makes an earlier run's model current again by one more commit.

It undoes deliveries, and not a lake's upkeep. Files that have been repacked or thinned since then
stay as they are now, and no row that has left the inputs gets its scores back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from streampca import wording
from streampca.credentials import using_storage_options
from streampca.engine.runner import executor_for
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.writers.history import CURRENT_MODEL
from streampca.nightly import publishing
from streampca.nightly.agenda import Agenda
from streampca.nightly.alerts import Owed
from streampca.nightly.config import Config, Job, load_config
from streampca.nightly.examining import share_kept
from streampca.nightly.home import Home
from streampca.nightly.listing import Member, listing_of, matching_places
from streampca.nightly.manifest import Entry, Manifest, ScoresFile, with_entries
from streampca.nightly.partitions import in_natural_order, named_among
from streampca.options.parsing import errors_spelt
from streampca.options.table import Options, accepted_by
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record


def roll_back(job: Job, run: int, flags: Options, caller: Caller) -> Record:
    """Bring back a run's model and scores, and keep out the inputs that have come since."""
    config = load_config(job, flags.given(accepted_by("rollback")))
    if config.settings.append_only:
        raise InputError(
            f"{config.path}: rows of a growing array cannot be kept out. Mend the array, and the "
            "next run reads it again."
        )
    with using_storage_options(config.options.storage_options), errors_spelt(config.spelt):
        home = Home(config, caller.observer)
        if home.manifest.run or not home.owner:  # or else opening it may restore the manifest
            _check_kept(run, home)
        with home.held(), executor_for(config.options, (), home.store.work) as executor:
            _check_kept(run, home)
            kept = (
                home.manifest.earlier[each] for each in sorted(home.manifest.earlier) if each >= run
            )
            target, *since = (
                Manifest.parsed(home.store.read(p) or b"", f"{home}/{p}") for p in kept
            )
            home.prepare()
            return _restored(target, since, config, home, replace(caller, executor=executor))


def rolled_back(target: Manifest, later: Sequence[Manifest]) -> tuple[list[Entry], list[Entry]]:
    """Return the entries that now hold the rows of `target`, and the later ones to keep out."""
    entries, bad = target.entries(), dict[str, Entry]()
    sources = {source for each in entries for source in each.lineage}
    named = {each.name for each in entries}  # format 2 has scores with no entry
    known = {(each.path, each.fingerprint, each.edition) for each in entries}
    for manifest in later:
        new = [e for e in manifest.entries() if (e.path, e.fingerprint, e.edition) not in known]
        heirs = [each for each in new if each.sources and each.lineage <= sources]
        taken = {source for each in heirs for source in each.lineage}
        # An entry of which they hold only some rows stays, and they do not.
        shared = {s for each in entries if not each.lineage <= taken for s in each.lineage}
        heirs = [each for each in heirs if each.lineage.isdisjoint(shared)]
        taken = {source for each in heirs for source in each.lineage}
        entries = [each for each in entries if not each.lineage <= taken] + heirs
        known |= {(each.path, each.fingerprint, each.edition) for each in heirs}
        for each in new:
            was_there = not each.sources and each.path in (target.outside or ())
            is_older = not each.sources and each.name in target.scores.keys() - named
            if not (each.lineage <= sources or was_there or is_older):
                bad[each.version] = each
    current = {each.version for each in later[-1].entries() if not each.awaits}
    by_kin = defaultdict(list)
    for each in bad.values():
        for key in (each.partition, *each.lineage):
            by_kin[key].append(each.path)

    def awaiting(entry: Entry) -> Entry:
        paths = {path for key in (entry.partition, *entry.lineage) for path in by_kin.get(key, ())}
        is_replaced = paths and entry.version not in current
        return entry.but(awaits=tuple(sorted(paths))) if is_replaced else entry

    return list(map(awaiting, entries)), list(bad.values())


def _check_kept(run: int, home: Home) -> None:
    current = home.manifest
    if run not in current.earlier:
        kept = wording.either(list(map(str, sorted(current.earlier)))) if current.earlier else ""
        raise InputError(
            f"Run {run} is not among the earlier runs that {home} keeps, and the current one is "
            f"{current.run}. " + (f"Give {kept}." if kept else "There is none to go back to.")
        )


def _restored(
    target: Manifest, since: list[Manifest], config: Config, home: Home, caller: Caller
) -> Record:
    """Commit the model of `target` again, leaving out the inputs that the runs `since` took in."""
    current = home.manifest
    entries, bad = rolled_back(target, [*since, current])
    assert target.model is not None
    file = next((e for e in reversed(current.models) if e.id == target.model.id), target.model)
    file = target.model if target.model in current.models else file
    model = home.store.get_model(file.path)
    agenda = Agenda(config, home, current, model if "frozen" in target.solving else None, model)
    try:
        listed = listing_of(matching_places(config)[0], current, config).members
    except InputError:  # as when all the inputs are archived
        listed = []
    there = {each.entry.path: each for each in listed}
    left_out = target.left_out | {each.path: each.fingerprint for each in bad}
    entries = [e.but(awaits=tuple(path for path in e.awaits if path in there)) for e in entries]

    unwanted = {each.version for each in bad}
    scores = {n: file for n, file in current.scores.items() if file.input_version not in unwanted}
    scores |= _scores_to_restore(entries, scores, there, agenda)
    skip = config.settings.skip
    scores = {n: file for n, file in scores.items() if not named_among(skip, file.input, n)}
    scored = _to_score_again(entries, scores, there, target, agenda)
    scored = [each for each in scored if not named_among(skip, each.entry.path, each.entry.name)]
    has_scores = {*scores, *(each.entry.name for each in scored)}
    if lost := [e.label for e in entries if e.name in target.scores and e.name not in has_scores]:
        caller.observer.note(finding("lost-scores.rollback", inputs=wording.some(lost, 3)))

    staged = publishing.stage(model, file, scored, agenda, caller).plus(scores)
    summed = {source for each in target.inputs for source in each.lineage}
    inputs = [each for each in entries if not each.lineage.isdisjoint(summed)]
    staged = replace(staged, scores=with_entries(staged.scores, entries, inputs))
    kept_out = sorted({each.path for each in bad})
    record = {
        "status": "rolled back",
        "run": current.run + 1,
        "restored_run": target.run,
        "model_id": model.id,
        "model": f"{home}/{CURRENT_MODEL}",
        "inputs_kept_out": kept_out,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    is_thinned = sum(e.rows.rows for e in inputs) != sum(e.rows.rows for e in target.inputs)
    new = Manifest(
        inputs=sorted(inputs, key=lambda each: in_natural_order(each.label)),
        reading=target.reading,
        solving=target.solving,
        columns=target.columns,
        is_stale=target.is_stale or is_thinned,
        reading_revision=target.reading_revision,
        outside=target.outside,
        left_out=left_out,
        kept_out=[*target.kept_out, *(each.outside_the_model() for each in bad)],
    )
    publishing.commit(new, staged, agenda, record)
    Owed(held=Owed.load(home.store).held).save(home.store)
    return record


def _scores_to_restore(
    entries: Sequence[Entry],
    standing: Mapping[str, ScoresFile],
    there: Mapping[str, Member],
    agenda: Agenda,
) -> dict[str, ScoresFile]:
    """Return the scores that a rewrite replaced, where the inputs still have all their rows."""
    aside = {(each.name, each.file.input_version): each.file for each in agenda.manifest.replaced}
    groups: dict[tuple[str, ...], dict[str, ScoresFile]] = defaultdict(dict)
    for entry in entries:
        file = aside.get((entry.name, entry.version))
        if file and entry.awaits and entry.name not in standing:
            groups[entry.awaits][entry.name] = file
    found: dict[str, ScoresFile] = {}
    for paths, files in groups.items():
        if (
            share_kept([there[path] for path in paths], files.values(), agenda, or_by_count=True)
            == 1
        ):
            found |= files
    return found


def _to_score_again(
    entries: Sequence[Entry],
    scores: Mapping[str, ScoresFile],
    there: Mapping[str, Member],
    target: Manifest,
    agenda: Agenda,
) -> list[Member]:
    """Return the unchanged inputs whose scores are gone, or are those of a later model."""
    if agenda.config.settings.scores_format == "none":
        return []
    models, found = {each.id for each in target.models}, {}
    for name, file in scores.items():
        member = there.get(file.input)
        if member and file.model_id not in models and not member.is_new:
            found[name] = member
    for entry in entries:
        member = there.get(entry.path)
        is_same = member and (member.entry.fingerprint, ()) == (entry.fingerprint, entry.awaits)
        if member and is_same and entry.name not in scores and entry.name in target.scores:
            found[entry.name] = replace(member, entry=entry)
    return list(found.values())
