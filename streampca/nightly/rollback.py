"""This module makes an earlier run current again, as one more commit."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from streampca import wording
from streampca.credentials import using_storage_options
from streampca.engine.runner import executor_for
from streampca.errors import InputError
from streampca.io.writers.history import CURRENT_MODEL
from streampca.io.writers.saved_models import as_model
from streampca.nightly import publishing
from streampca.nightly.agenda import Agenda
from streampca.nightly.alerts import OWED
from streampca.nightly.config import Config, Job, load_config
from streampca.nightly.homes.choosing import home_of
from streampca.nightly.homes.home import Home
from streampca.nightly.listing import Listing, Member, matching_places, member_of, relative_path
from streampca.nightly.manifest import Manifest, ScoresFile
from streampca.options.spelling import errors_spelt
from streampca.options.table import Options, accepted_by
from streampca.verbs.job.workspace import Caller
from streampca.verbs.summaries import Record


def roll_back(job: Job, run: int, flags: Options, caller: Caller) -> Record:
    """Bring back a run's model and scores, and keep out the inputs that have come since."""
    config = load_config(job, flags.given(accepted_by("rollback")))
    if config.settings.append_only:
        raise InputError(
            f"{config.path}: rows of a growing array cannot be kept out. Mend the array, and the "
            "next run reads it again."
        )
    with using_storage_options(config.options.storage_options):
        return _roll_back(config, run, caller)


def _roll_back(config: Config, run: int, caller: Caller) -> Record:
    home = home_of(config)
    _check_kept(run, home.manifest(), home)  # before a folder is made
    with home.held(), errors_spelt(config.spelt):
        current = home.opened(caller.observer)
        _check_kept(run, current, home)
        target, *since = (
            _earlier(each, current, home) for each in sorted(current.earlier) if each >= run
        )
        home.prepare()
        with executor_for(config.options, (), home.work) as executor:
            caller = replace(caller, executor=executor)
            return _restored(target, [*since, current], config, home, caller)


def _check_kept(run: int, current: Manifest, home: Home) -> None:
    if run not in current.earlier:
        kept = wording.either(list(map(str, sorted(current.earlier)))) if current.earlier else ""
        raise InputError(
            f"Run {run} is not among the earlier runs that {home} keeps, and the current one is "
            f"{current.run}. " + (f"Give {kept}." if kept else "There is none to go back to.")
        )


def _earlier(run: int, current: Manifest, home: Home) -> Manifest:
    return Manifest.parsed(home.read(current.earlier[run]) or b"", f"{home}/{current.earlier[run]}")


def _restored(
    target: Manifest, later: list[Manifest], config: Config, home: Home, caller: Caller
) -> Record:
    current, known = later[-1], {(each.path, each.fingerprint) for each in target.inputs}
    bad = {
        entry.path: entry.fingerprint
        for manifest in later
        for entry in manifest.inputs
        if (entry.path, entry.fingerprint) not in known and entry.path not in (target.outside or ())
    }
    members = [Member(entry, None) for entry in target.inputs]
    listing = Listing(members, target.outside, target.left_out | bad)
    agenda = Agenda(config, home, current, listing, (), None, target.reading, target.solving)
    at_hand = [*current.scores.items(), *((each.name, each.file) for each in current.replaced)]
    found = {(name, *file.made_from): file for name, file in at_hand if home.has(file.path)}
    kept = {name: found.get((name, *file.made_from)) for name, file in target.scores.items()}
    lacking = {name: target.scores[name] for name, file in kept.items() if not file}
    scored = _still_there(lacking, config, caller)
    if lost := sorted(lacking.keys() - {each.entry.name for each in scored}):
        caller.observer.warn(
            f"The scores of {wording.some(lost, 3)} are gone, and their inputs are not as they "
            "were, so they cannot be brought back."
        )

    assert target.model is not None
    model = as_model(home.location(target.model.path))
    staged = publishing.stage(model, target.model, scored, agenda, caller)
    staged = publishing.with_restored(staged, {k: v for k, v in kept.items() if v}, agenda)
    record = {
        "status": "rolled back",
        "run": current.run + 1,
        "restored_run": target.run,
        "model_id": model.id,
        "model": f"{home}/{CURRENT_MODEL}",
        "inputs_kept_out": sorted(bad),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    home.write(OWED, None)
    publishing.commit(agenda, members, staged.scores, staged, record, None)
    return record


def _still_there(files: Mapping[str, ScoresFile], config: Config, caller: Caller) -> list[Member]:
    """Return the members from which these scores can be written again."""
    if not files or config.settings.scores_format == "none":
        return []
    places = matching_places(config, caller.observer)
    by_path = {relative_path(place, config): place for place in places}
    by_name = {place.known_as: place for place in places}
    members = []
    for name, file in files.items():
        if place := by_path.get(file.input) or by_name.get(name):
            member = member_of(place, None, config, name)
            members += [member] if member.entry.version == file.input_version else []
    return members
