"""Staging of a run's model file and scores, and the manifest that commits them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from streampca.core.model.data import Model
from streampca.core.prepare.steps import needs_survey
from streampca.nightly.agenda import Agenda
from streampca.nightly.home import lasting_path
from streampca.nightly.listing import Member
from streampca.nightly.manifest import Manifest, ModelFile, Replaced, ScoresFile
from streampca.nightly.opening import inputs_to_score
from streampca.nightly.store import SCORES
from streampca.scoring.destination import STEM, Destination
from streampca.scoring.scorer import Scorer, missing_when_scored
from streampca.storage.targets import target_named
from streampca.stored import fingerprint
from streampca.verbs.job import Caller, Outputs
from streampca.verbs.projecting import project_inputs
from streampca.verbs.summaries import Record


@dataclass(frozen=True)
class Staged:
    """A run's files before the commit. `moves` gives each new file's final path."""

    model: ModelFile
    scores: dict[str, ScoresFile]
    moves: dict[str, str]

    @property
    def lasting_scores(self) -> list[str]:
        return [self.moves[file.path] for file in self.scores.values()]

    def plus(self, files: Mapping[str, ScoresFile]) -> "Staged":
        """Add scores that exist already, unless it has newer ones, and move back any set aside."""
        files = {name: file for name, file in files.items() if name not in self.scores}
        places = {file.path: lasting_path(name, file.path) for name, file in files.items()}
        moves = {path: lasting for path, lasting in places.items() if path != lasting}
        return replace(self, scores=files | self.scores, moves=self.moves | moves)


def stage(
    model: Model, file: ModelFile | None, scored: Sequence[Member], agenda: Agenda, caller: Caller
) -> Staged:
    """Write the model unless it has a `file`, and the scores of `scored`, into a staging folder."""
    config, store, suffix = agenda.config, agenda.home.store, agenda.config.settings.scores_format
    versions = [member.entry.version for member in scored]
    staging = store.staging(fingerprint([model.id, agenda.scoring, *agenda.conditions, *versions]))
    scores, moves = {}, {}
    for entry in (member.entry for member in scored):
        path = f"{SCORES}/{entry.name}.{suffix}"
        moves[built := f"{staging}/{path}"] = path
        if entry.name not in agenda.manifest.scores:
            target_named(store.location(path)).check_replaceable(overwrite=True)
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
        store.put_model(model, file.path)
        moves[file.path] = f"models/{agenda.manifest.run + 1:06}-{model.id}.h5"
    if scored:
        options = config.options_for("transform")
        if (missing := missing_when_scored(config.options)) != options.missing:
            options = options.updated({"missing": missing})
        name = store.location(f"{staging}/{SCORES}/{STEM}.{suffix}")
        outputs = Outputs(options, replace(Destination.named(name, options), stems=list(scores)))
        inputs = inputs_to_score(scored, model, options, config)
        project_inputs(Scorer, model, inputs, outputs, caller)
    return Staged(file, scores, moves)


def commit(
    new: Manifest,
    staged: Staged,
    agenda: Agenda,
    record: Record,
    sums: Collection[str] | None = None,
    thinned: Collection[str] = (),
) -> None:
    """Commit a run, and retire what is no longer needed.

    The last `keep` models stay, with what a rollback to their runs needs, and so does any model
    that some scores were made with.

    Parameters
    ----------
    new
        What the run says of its inputs and options.
    staged
        Its model, and all its scores.
    sums
        The keys in use, if it has fitted.
    thinned
        The names of old scores that have erased rows, and so are not kept.
    """
    old, home, config = agenda.manifest, agenda.home, agenda.config
    keep, scores = config.settings.keep, staged.scores
    earlier = {run: path for run, path in old.earlier.items() if run > old.run + 1 - keep}
    if old.run and keep > 1:
        earlier[old.run] = home.preserved_manifest()
    replaced = [
        each for each in old.replaced if each.run in earlier and each.file.path not in staged.moves
    ]
    # Those that only have another model can be written again.
    leaving = {
        name: file
        for name, file in (old.scores.items() if earlier else ())
        if name not in thinned
        and (name not in scores or scores[name].input_version != file.input_version)
    }
    absent = home.store.lacking([file.path for file in leaving.values()])
    replaced += [
        Replaced(name=name, file=home.preserved(file), run=old.run)
        for name, file in leaving.items()
        if file.path not in absent
    ]
    wanted = {file.model_id for file in (*scores.values(), *(each.file for each in replaced))}
    history = [file for file in old.models if file != staged.model] + [staged.model]
    newest = {file.id: file for file in history}
    models = [
        file
        for age, file in enumerate(reversed(history))
        if age < keep or (file.id in wanted and newest[file.id] == file)
    ][::-1]
    spare = {key: run for key, run in old.spare_sums.items() if run in earlier}
    if sums is not None and earlier and not needs_survey(config.options):
        idle = home.sums.keys(of_inputs=True) - old.spare_sums.keys()
        spare = spare | dict.fromkeys(idle, old.run)
        spare = {key: run for key, run in spare.items() if key not in sums}
    manifest = new.but(
        run=old.run + 1,
        model=staged.model,
        models=models,
        scores=scores,
        keeps_missing=config.settings.keep_missing,
        owner=config.storable_inputs,
        earlier=earlier,
        replaced=replaced,
        spare_sums=dict(sorted(spare.items())),
    )
    home.commit(manifest, staged.moves, record, None if sums is None else {*sums, *spare})
