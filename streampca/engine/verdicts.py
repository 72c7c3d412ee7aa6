"""The pass of a job that has a model and no output: it only judges the rows."""

from streampca.core.judging import Judging
from streampca.engine import summing_pass
from streampca.engine.job import Job
from streampca.engine.mapping_pass import tiles_for
from streampca.engine.plan import Step


def judging(job: Job) -> Judging:
    assert job.model is not None
    return Judging(tiles_for(job.stack, job.model.n_components), job.affine(job.model))


def judging_step(job: Job) -> Step:
    return Step(name="judge", label="Judging", demand=summing_pass.demand(job.stack, judging(job)))
