"""A job with every step gives the same bytes on any workers, interrupted in any pass or not."""

import signal
from functools import partial
from pathlib import Path

import pytest

from streampca.engine.passes import mapping, summing
from tests.helpers import before_call, contents, invoke, succeed
from tests.makers import EVERY_STEP, LABELLED_JOBS, cells_for_every_step

pytestmark = pytest.mark.usefixtures("small_tiles")

STOPS = {
    "totals": (summing.MergeTree, "add", 2),
    "survey": (summing.MergeTree, "add", 7),
    "moments": (summing.MergeTree, "add", 12),
    "scores": (mapping.OutputCollector, "take", 2),
}


@pytest.mark.parametrize("stage", STOPS)
def test_each_pass_resumes_to_the_same_bytes(stage):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in EVERY_STEP.items())
    line = f"reduce {cells_for_every_step(2000)} -k 3 {flags.replace(' True', '')}"
    for folder in ("out", "whole"):
        Path(folder).mkdir()
    succeed(f"{line} -o whole/scores.zarr --workers 1")
    line += " -o out/scores.zarr --workers 3"
    with before_call(*STOPS[stage], partial(signal.raise_signal, signal.SIGINT)):
        interrupted = invoke(line)
    resumed = invoke(line).stderr
    assert interrupted.exit_code == 130
    assert ("Resuming" in resumed, "set aside" in resumed) == (True, False)
    first_pass = list(STOPS).index(stage) + 1
    assert (f"Pass {first_pass} " in resumed, f"Pass {first_pass - 1} " in resumed) == (True, False)
    assert contents("out") == contents("whole")


@pytest.mark.slow
@pytest.mark.parametrize("job", LABELLED_JOBS)
def test_a_labelled_job_interrupted_again_and_again_gives_the_same_bytes(job):
    make, flags = LABELLED_JOBS[job]
    line = f"reduce {make()} -k 2 {flags}"
    for folder in ("out", "whole"):
        Path(folder).mkdir()
    succeed(f"{line} -o whole/scores.zarr --workers 1")
    interrupt = partial(signal.raise_signal, signal.SIGINT)
    for run in range(100):
        with before_call(summing.MergeTree, "add", 2, interrupt, optional=True):
            result = invoke(f"{line} -o out/scores.zarr --workers 2")
        assert ("Resuming" in result.stderr, "set aside" in result.stderr) == (run > 0, False)
        if result.exit_code != 130:
            break
    assert (result.exit_code, run > 0) == (0, True)
    assert contents("out") == contents("whole")
