"""Staging of a run's model file and scores, and the manifest that commits them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from streampca.core.model.data import Model
from streampca.nightly.agenda import Agenda
from streampca.nightly.listing import Member
from streampca.nightly.manifest import Manifest, ModelFile, Replaced, ScoresFile, Unsettled
from streampca.nightly.opening import inputs_to_score
from streampca.scoring.destination import STEM, Destination
from streampca.scoring.scorer import Scorer, missing_when_scored
from streampca.storage.targets import target_named
from streampca.stored import fingerprint
from streampca.verbs.job import Caller, Outputs
from streampca.verbs.projecting import project_inputs
from streampca.verbs.summaries import Record
from streampca.version import READING_REVISION


@dataclass(frozen=True)
class Staged:
    """A run's files before the commit. `moves` gives each new file's final path."""

    model: ModelFile
    scores: dict[str, ScoresFile]
    moves: dict[str, str]

    @property
    def lasting_scores(self) -> list[str]:
        return [self.moves[file.path] for file in self.scores.values()]


def stage(
    model: Model, file: ModelFile | None, scored: Sequence[Member], agenda: Agenda, caller: Caller
) -> Staged:
    """Write the model unless it has a `file`, and the scores of `scored`, into a staging folder."""
    config, home, suffix = agenda.config, agenda.home, agenda.config.settings.scores_format
    versions = [member.entry.version for member in scored]
    staging = home.staging(fingerprint([model.id, agenda.scoring, *agenda.conditions, *versions]))
    scores, moves = {}, {}
    for member in scored:
        path, entry = f"scores/{member.entry.name}.{suffix}", member.entry
        built = f"{staging}/{path}"
        moves[built] = home.lasting(built, path)
        if moves[built] != built:
            target_named(home.location(path)).check_replaceable(overwrite=True)
        scores[entry.name] = ScoresFile(
            path=built,
            model_id=model.id,
            input_version=entry.version,
            settings=agenda.scoring,
            where=agenda.conditions,
            input=entry.path,
        )
    if not file:
        file = ModelFile(id=model.id, path=f"{staging}/model.h5")
        home.put_model(model, file.path)
        wanted = f"models/{agenda.manifest.run + 1:06}-{model.id}.h5"
        moves[file.path] = home.lasting(file.path, wanted)
    if scored:
        options = config.options_for("transform")
        if (missing := missing_when_scored(config.options)) != options.missing:
            options = options.updated({"missing": missing})
        name = home.location(f"{staging}/scores/{STEM}.{suffix}")
        outputs = Outputs(options, replace(Destination.named(name, options), stems=list(scores)))
        inputs = inputs_to_score(scored, model, options, config)
        project_inputs(Scorer, model, inputs, outputs, caller)
    return Staged(file, scores, moves)


def with_restored(staged: Staged, files: Mapping[str, ScoresFile], agenda: Agenda) -> Staged:
    """Add scores that exist already, and move back those that had been replaced."""
    moves = {
        file.path: agenda.home.lasting(file.path, f"scores/{name}.{file.path.rpartition('.')[2]}")
        for name, file in files.items()
        if file != agenda.manifest.scores.get(name)
    }
    return replace(staged, scores={**files, **staged.scores}, moves=staged.moves | moves)


def standing_scores(agenda: Agenda, members: Sequence[Member]) -> dict[str, ScoresFile]:
    """Return the earlier scores that stay: all but those that are gone, or whose input changed."""
    old, rewritten = agenda.manifest, agenda.listing.rewritten
    outdated = {*(m.entry.name for m in members if m.is_new), *_cut_up_anew(agenda)}
    outdated |= rewritten.keys()
    versions = {member.entry.name: member.entry.version for member in members}
    return {
        name: file
        for name, file in old.scores.items()
        if agenda.home.has(file.path)
        and (name not in outdated or file.input_version == versions.get(name))
    }


def commit(
    agenda: Agenda,
    members: Sequence[Member],
    scores: dict[str, ScoresFile],
    staged: Staged,
    record: Record,
    sums: Collection[str] | None,
) -> None:
    """Commit the staged files with all of `scores`, and retire what is no longer needed.

    The last `keep` models stay, with what a rollback to their runs needs, and so does any model
    that some scores were made with. `sums` are the keys in use, if the run has fitted.
    """
    old, home, settings = agenda.manifest, agenda.home, agenda.config.settings
    earlier = {run: path for run, path in old.earlier.items() if run > old.run + 1 - settings.keep}
    if old.run and settings.keep > 1:
        earlier[old.run] = home.private(f"runs/{old.run:06}.json")
        home.write(earlier[old.run], old.for_a_rollback().as_bytes())
    replaced = [
        each for each in old.replaced if each.run in earlier and each.file.path not in staged.moves
    ]
    for name, file in old.scores.items() if earlier else ():
        # Those that only have another model can be written again.
        is_lost = name not in scores or scores[name].input_version != file.input_version
        if is_lost and home.has(file.path):
            aside = file.model_copy(update={"path": home.preserved(file.path, old.run)})
            replaced.append(Replaced(name=name, file=aside, run=old.run))
    wanted = {file.model_id for file in (*scores.values(), *(each.file for each in replaced))}
    history = [file for file in old.models if file != staged.model] + [staged.model]
    newest = {file.id: file for file in history}
    models = [
        file
        for age, file in enumerate(reversed(history))
        if age < settings.keep or (file.id in wanted and newest[file.id] == file)
    ][::-1]
    spare = {key: run for key, run in old.spare_sums.items() if run in earlier}
    if sums is not None and settings.keep_missing and earlier:
        idle = home.sums().keys(of_inputs=True) - old.spare_sums.keys()
        spare = {
            key: run
            for key, run in (spare | dict.fromkeys(idle, old.run)).items()
            if key not in sums
        }
    manifest = Manifest(
        run=old.run + 1,
        model=staged.model,
        models=models,
        scores=scores,
        inputs=[member.entry for member in members],
        array_fingerprint=agenda.array_fingerprint,
        reading=agenda.reading,
        solving=agenda.solving,
        reading_revision=READING_REVISION,
        keeps_missing=settings.keep_missing,
        outside=None if agenda.listing.outside is None else list(agenda.listing.outside),
        left_out=dict(agenda.listing.left_out),
        owner=None if home.knows_its_config else agenda.config.storable_inputs,
        earlier=earlier,
        replaced=replaced,
        spare_sums=dict(sorted(spare.items())),
    )
    kept = {staged.moves.get(path, path) for path in manifest.paths()}
    retired = [path for path in old.paths() if path not in kept and path not in old.sums.values()]
    unsettled = Unsettled(moves=staged.moves, retired=retired, record=record)
    manifest = manifest.model_copy(update={"unsettled": unsettled})
    home.commit(manifest, None if sums is None else {*sums, *spare})


def _cut_up_anew(agenda: Agenda) -> list[str]:
    """Return the names of a growing array's scores, if it is read from its start again."""
    first = agenda.members[0].entry
    if not (first.span and first.span[0] == 0 and agenda.members[0].is_new):
        return []
    prefix = first.name.removesuffix("0-{1}".format(*first.span))
    return [name for name in agenda.manifest.scores if name.startswith(prefix)]
