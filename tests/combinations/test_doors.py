"""A job gives the same numbers and labels, or the same refusal, by every door, route and verb.

Each case is held to what a NumPy array gives on the covariance route, which `test_answers.py`
holds to plain NumPy. The cases are a covering design, drawn from a seed.
"""

from contextlib import chdir
from functools import cache
from itertools import product
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
import pytest

import streampca
from tests.combinations.doors import DOORS, FRAMES, TABLE_FILES
from tests.combinations.jobs import (
    JOBS,
    REFUSED,
    ROUTES,
    can_hold,
    carried,
    draw,
    label,
    put,
    selected,
)
from tests.combinations.verbs import SHARDS, VERBS, Trial, applies
from tests.helpers import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")

SLOW_CASES = 2000
NEED_MOMENTS = ("merge", "shards", "run")


def routes(job, verb):
    return ("covariance",) if verb in NEED_MOMENTS else JOBS[job].routes


def shuffled(cases):
    """Order cases by a digest of each, which is the same on every machine."""
    return sorted(cases, key=lambda case: crc32(" ".join(case).encode()))


def needs(door, job, verb, route):
    return {(door, job), (door, verb), (door, route), (job, verb), (job, route), (verb, route)}


def design():
    """Split off quick cases, in which any two of a door, a job, a verb and a route meet."""
    possible = shuffled(
        (door, job, verb, route)
        for door, job, verb in product(DOORS, JOBS, VERBS)
        if job != "coloured" and applies(DOORS[door], job, verb)
        for route in routes(job, verb)
    )
    quick, met = [], set()
    for least in range(6, 0, -1):  # first the cases that bring most that is new
        for case in possible:
            if (case[1], case[2]) in met and case[2] in JOBS[case[1]].refused_by:
                continue  # which would say little about the door
            if len(needs(*case) - met) >= least:
                quick.append(case)
                met |= needs(*case)
    taken = set(quick)
    return quick, [case for case in possible if case not in taken][:SLOW_CASES]


@cache
def expected(job):
    """Gather every fact about a job: the numbers from an array, and the labels from the sample."""
    facts, trial = {}, Trial(DOORS["ndarray"], job)
    trial.options.pop("report", None)
    for verb in (
        "fit",
        "merge",
        "calibrate",
        "recall",
        "export",
        "Model.diagnostics",
        "Model.transform",
        "Model.inverse_transform",
    ):
        if verb not in trial.job.refused_by:
            facts |= VERBS[verb](trial)
    drawn = selected(draw(job), trial.job.options.get("where", ()))
    facts |= {name: label(drawn, name) for name in carried(trial.job.options)}
    return facts | {
        "names": draw(job).names[trial.model.column_index],
        "dtype": trial.options["dtype"],
    }


QUICK, SLOW = design()
# A report takes long to draw, so it meets one door of each kind.
SLOW += [
    (door, "coloured", "reduce", "covariance") for door in ("CSV", "Polars", "cube", "h5ad CSR")
]


@pytest.mark.parametrize(
    ("door", "job", "verb", "route"),
    [*sorted(QUICK), *(pytest.param(*case, marks=pytest.mark.slow) for case in sorted(SLOW))],
)
def test_a_job_gives_what_an_array_does(by, door, job, verb, route):
    facts = expected(job) | {"route": route}
    trial = Trial(DOORS[door], job, by(route))
    if verb in trial.job.refused_by:
        with pytest.raises(streampca.InputError):
            VERBS[verb](trial)
        return
    for name, found in VERBS[verb](trial).items():
        found, wanted = np.asarray(found), np.asarray(facts[name])
        assert found.shape == wanted.shape, name
        if wanted.dtype.kind == "f":
            bound = trial.job.tolerance * max(np.nanmax(np.abs(wanted)), name == "mean")
            np.testing.assert_allclose(found, wanted, rtol=0, atol=bound, err_msg=name)
        else:
            assert found.tolist() == wanted.tolist(), name


@pytest.mark.parametrize("door", DOORS)
def test_a_job_that_is_refused_is_refused_by_every_door(by, door):
    for job in REFUSED:
        if can_hold(DOORS[door], REFUSED[job]):
            verb, route = shuffled(product([door], [job], ("fit", "reduce"), ROUTES))[0][2:]
            with pytest.raises(streampca.InputError, match=job):
                VERBS[verb](Trial(DOORS[door], job, by(route)))


@pytest.mark.parametrize("door", TABLE_FILES | FRAMES)
def test_a_table_with_two_readings_is_refused_until_one_is_chosen(door):
    listed, plain = np.hsplit(draw("plain").values[:, :10], [6])
    table = pa.table({"vector": list(listed)} | {f"n{at}": each for at, each in enumerate(plain.T)})

    def fitted(folder, **options):
        Path(folder).mkdir()
        with chdir(folder):
            return streampca.fit((TABLE_FILES | FRAMES)[door](table), **options)

    assert_exact(fitted("vectors", dataset="vector"), listed)
    assert_exact(fitted("numbers", dataset="/"), plain)
    with pytest.raises(streampca.InputError, match="dataset"):
        fitted("either")


def test_every_option_that_can_change_a_result_is_in_a_case():
    from streampca.options.table import ROWS  # the one name here that is not public

    given = {"recenter", *(name for shard in SHARDS for name in shard)}  # which verbs give
    for door, job, _, _ in QUICK + SLOW:
        given |= set(put(DOORS[door], job)[1])
    assert {name for name, row in ROWS.items() if row.affects.name != "NOTHING"} - given == set()
