"""`--recenter`: a model's means and regression, learnt again from the rows that it is to score."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.core.prepare.column_steps import Clip
from streampca.core.prepare.steps import Steps
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.engine.passes.summing import SumPass
from streampca.engine.plan import Plan, Stage
from streampca.engine.runner import Runner
from streampca.errors import InputError
from streampca.fitting.learning import Learner, learnt_bytes
from streampca.fitting.routes import passing_tiles
from streampca.stored import MEANS_PASS


class Recentring:
    """The passes that centre a model on other rows. Call `plan`, and then `run`.

    `then` gives the stages that follow, for the rows as they will be prepared.
    """

    def __init__(
        self, rows: PreparedRows, model: Model, then: Callable[[PreparedRows], Sequence[Stage]]
    ) -> None:
        self._rows, self._model, self._then = rows, model, then
        kinds = [type(step) for step in rows.steps if step.needs_labels]
        if not (kinds or model.options["center"]):
            raise InputError("The model subtracts no means for --recenter to learn. Drop it.")
        if rows.options.shard:
            raise InputError("--recenter learns from all the rows, so drop --shard.")
        if rows.options.missing == "em":
            raise InputError(
                "--recenter cannot learn the means as --missing em did. Give --missing mean."
            )
        self._clip = rows.steps.get(Clip)
        earlier = rows.steps.up_to(kinds[0]).without(kinds[0]) if kinds else rows.steps
        # A gap in a column that the model has kept is refused later, when its row is scored.
        missing = "mean" if rows.options.missing == "drop-columns" else rows.options.missing
        inputs = replace(rows.inputs, options=rows.options.updated({"missing": missing}))
        self._learner = Learner(
            replace(rows, inputs=inputs, steps=earlier, weighs=True),
            kinds,  # type: ignore[arg-type]
            afresh=False,
        )

    def plan(self, runner: Runner) -> Plan:
        """Plan the whole job, or refuse it."""
        expected = self._learner.expected
        later = [
            *self._clipping_passes(expected),
            *self._means_passes(expected),
            *self._then(self._to_score(expected)),
        ]
        held = {"survey": learnt_bytes(expected)}
        return runner.plan([*self._learner.passes, *(e.holding(held) for e in later)], self._rows)

    def run(self, runner: Runner) -> tuple[Model, PreparedRows]:
        """Return the model with the rows' own means, and the rows with its steps."""
        learnt = self._learner.run(runner, lambda: self.plan(runner))
        self.plan(runner)
        for summing in self._clipping_passes(learnt):
            with learnt.explaining_errors():
                survey, clip = runner.sum(summing), self._clip
            assert clip is not None
            moved = np.where(survey.all_missing, 0, survey.shift - (clip.low + clip.high) / 2)
            self._clip = replace(clip, low=clip.low + moved, high=clip.high + moved)
            self.plan(runner)
        model = replace(self._model, steps=self._steps(learnt))
        for summing in self._means_passes(learnt):
            with learnt.explaining_errors():
                survey, used = runner.sum(summing), model.used
            if survey.count < 2:
                raise InputError(f"{learnt.own.name} has too few rows for --recenter. Drop it.")
            is_known = ~survey.all_missing[used]
            mean = np.where(is_known, survey.shift[used], model.mean)
            remainder = np.where(is_known, survey.remainder[used], model.mean_remainder)
            model = replace(model, mean=mean, mean_remainder=remainder, data_mean=mean)
        return model, self._to_score(learnt)

    def _steps(self, learnt: PreparedRows) -> Steps:
        steps = self._rows.steps.plus(self._clip) if self._clip else self._rows.steps
        for step in (each for each in learnt.steps if each.needs_labels):
            steps = steps.plus(step)
        return steps

    def _to_score(self, learnt: PreparedRows) -> PreparedRows:
        return replace(self._rows, steps=self._steps(learnt))

    def _clipping_passes(self, learnt: PreparedRows) -> list[SumPass[Survey]]:
        """Return any pass for the means that the limits of `--clip` are to lie about."""
        if not self._clip:
            return []
        return self._surveying(learnt, self._steps(learnt).up_to(Clip).without(Clip), "unclipped")

    def _means_passes(self, learnt: PreparedRows) -> list[SumPass[Survey]]:
        return self._surveying(learnt, self._steps(learnt), MEANS_PASS)

    def _surveying(self, learnt: PreparedRows, steps: Steps, name: str) -> list[SumPass[Survey]]:
        """Return the pass for the mean of what `steps` leave, unless the model keeps the mean."""
        whole = replace(learnt, steps=steps).whole
        summing = SumPass(
            name=name,
            title="Means",
            purpose="an extra pass, to find the column means for --recenter",
            rows=whole,
            reduction=SurveyReduction(passing_tiles(whole), learnt.options.missing),
            remembered=True,
        )
        return [summing] if self._model.options["center"] else []
