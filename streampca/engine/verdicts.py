"""The pass of a job that has a model and no output: it only judges the rows."""

from streampca.core.model.outliers import OutlierReduction
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.plan import Step


def judging(job: Job) -> OutlierReduction:
    assert job.model is not None
    return OutlierReduction(tiles_for(job.stack, job.model.n_components), job.affine(job.model))


def judging_step(job: Job) -> Step:
    return Step(name="judge", label="Judging", demand=summing.demand(job.stack, judging(job)))
