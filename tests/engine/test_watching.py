"""An operator can follow a job, and tasks are sized by their time."""

import json
import logging
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.engine.plan import Pace
from tests.helpers import sample, succeed, write_npy

DATA = sample(3000, 4)


def test_progress_runs_from_nothing_to_everything_in_each_pass(small_tiles):
    calls = []
    streampca.reduce(DATA, "s.npy", n_components=2, progress=lambda *call: calls.append(call))
    for name in ("Pass 1 of 2", "Pass 2 of 2"):
        done = [rows for each, rows, total in calls if each == name and total == 3000]
        assert (done[0], done[-1], done) == (0, 3000, sorted(set(done)))
    streampca.fit(iter([DATA]), progress=lambda *call: calls.append(call))
    assert calls[-1][1:] == (3000, None)


def test_the_log_has_passes_and_warnings_even_if_quiet(caplog, capsys):
    name = write_npy("a.npy", DATA)
    with (
        caplog.at_level(logging.INFO, "streampca"),
        pytest.warns(UserWarning, match="does nothing"),
    ):
        streampca.fit([name, name], quiet=True, allow="repeats", delimiter=";")
    found = [(each.levelname, each.getMessage()) for each in caplog.records]
    assert [level for level, text in found if "does nothing" in text] == ["WARNING"]
    assert [level for level, text in found if "Pass 1: 6,000 rows in" in text] == ["INFO"]
    assert capsys.readouterr().err == ""


def test_summaries_are_what_json_prints():
    def steady(summary):
        kept = {
            key: each for key, each in summary.items() if key != "seconds" and "peak" not in key
        }
        return json.loads(json.dumps(kept)), summary.keys()

    write_npy("a.npy", DATA)
    model = streampca.reduce("a.npy", "s.npy", "m.h5", n_components=2)
    assert steady(model.summary) == steady(
        succeed("reduce a.npy -k 2 -o s.npy --model m.h5 --overwrite")
    )
    assert pickle.loads(pickle.dumps(model)).summary == model.summary
    assert streampca.load("m.h5").summary["model_id"] == model.id
    for verb, data in (("transform", "a.npy"), ("inverse", "s.npy")):
        summary = getattr(streampca, verb)("m.h5", data, f"{verb}.npy")
        assert steady(summary) == steady(succeed(f"{verb} m.h5 {data} -o {verb}.npy --overwrite"))


@given(st.integers(1, 4000), st.integers(1, 10**6), st.floats(0, 100), st.integers(0, 12))
def test_a_task_is_a_power_of_two_within_what_is_left_and_fits(workers, left, seconds, doublings):
    pace = Pace(workers, 1 << doublings)
    pace.note(1000, seconds)
    count = pace.segments_a_task(left, 1000)
    assert count.bit_count() == 1
    assert count <= min(left, 1 << doublings)


@pytest.mark.parametrize(("workers", "seconds"), [(2, 2), (100, 2), (2000, 40)])
def test_tasks_last_longer_the_more_workers_one_coordinator_feeds(workers, seconds):
    for each in (0.05, 0.3, 1.7):
        pace = Pace(workers, 4096)
        pace.note(1000, each)
        assert seconds <= each * pace.segments_a_task(10**7, 1000) <= 2 * seconds
