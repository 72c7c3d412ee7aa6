"""A job carries on from a folder or a bucket, and can be rolled back in either."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streampca
from streampca import InputError, OutputBusyError
from streampca.nightly import bucket as bucket_module
from streampca.nightly import publishing
from streampca.storage.urls import Url
from tests.helpers import ROOT, before_call, invoke, write_zarr
from tests.nightly import nights
from tests.nightly.feeds import (
    assert_fits,
    assert_scores,
    current,
    day_of,
    deliver,
    job,
    manifest,
    run,
)
from tests.nightly.nights import rows_of

pytestmark = pytest.mark.xdist_group("homes")


@pytest.fixture(params=["folder", "bucket"])
def output(request):
    return f"{request.getfixturevalue('bucket')}/out" if request.param == "bucket" else "out"


def roll_back(config, to):
    return run(config, streampca.rollback, to=to)


@pytest.mark.slow
@pytest.mark.parametrize("rescore", [False, True])
def test_a_rollback_restores_the_model_and_its_scores_and_keeps_bad_inputs_out(output, rescore):
    config, days = job(output=output, rescore=rescore), {day: deliver(day) for day in (1, 2)}
    good = run(config)
    deliver(3, rows_of(3) * 2)
    run(config)
    deliver(4)
    assert run(config)["run"] == 3
    summary = roll_back(config, 1)
    assert (summary["run"], len(summary["inputs_kept_out"])) == (4, 2)
    assert current(config).id == streampca.load(f"{output}/model.h5").id == good["model_id"]
    assert_scores(config, days)
    idle = run(config)
    assert (idle["status"], idle["inputs_kept_out"]) == ("unchanged", summary["inputs_kept_out"])
    days[3] = deliver(3)
    assert run(config)["rows_read"] == 600
    assert_fits(current(config), days)
    assert_scores(config, days)
    with pytest.raises(InputError, match="Give 1, 2, 3 or 4"):
        roll_back(config, 5)


def test_a_rollback_brings_back_what_a_bad_rewrite_replaced(output):
    config, days = job(output=output, keep_missing=True), {day: deliver(day) for day in (1, 2)}
    run(config)
    deliver(2, rows_of(9) * 2, parts=2)
    run(config)
    roll_back(config, 1)
    assert_scores(config, days)
    days[3] = deliver(3)
    assert run(config)["rows_read"] == 600
    assert_fits(current(config), days)


def test_the_command_and_what_keep_lets_go():
    nights.configure(keep=2)
    for day in range(1, 5):
        nights.deliver(day)
        nights.night()
    assert "Give 3." in invoke("rollback job.toml --to 2").stderr
    assert "Run 3 is current again, as run 5" in invoke("rollback job.toml --to 3").stdout
    assert sorted(path.name for path in Path("out/scores").iterdir()) == [
        f"day-{n}.zarr" for n in (1, 2, 3)
    ]
    assert (
        json.loads(Path("out/history.jsonl").read_text().splitlines()[-1])["status"]
        == "rolled back"
    )


def test_of_two_runs_one_wins_and_the_others_objects_go_in_time(bucket, monkeypatch):
    config, days = job(output=f"{bucket}/out", keep=1), {}
    for day in (1, 2):  # the first commit has another condition than the rest
        days[day] = deliver(day)
        with (
            before_call(publishing, "commit", 1, lambda: run(config)),
            pytest.raises(OutputBusyError),
        ):
            run(config)
        assert manifest(config)["run"] == day
        assert_scores(config, days)
    folders = {key.split("/")[0] for key in bucket.contents("out/runs")}
    assert len(folders - set(manifest(config)["commits"])) == 2
    monkeypatch.setattr(bucket_module, "_SECONDS_SPARED", -5)
    days[3] = deliver(3)
    run(config)
    found = manifest(config)
    named = [each["path"] for each in (*found["models"], *found["scores"].values())]
    stored = {
        key for key in bucket.contents("out") if key.startswith(("runs/", "models/", "scores/"))
    }
    assert stored == {*named, *found["sums"].values()}
    assert_fits(current(config), days)


def test_a_write_that_is_sent_twice_has_still_won(bucket, monkeypatch):
    real = Url.write_if

    def twice(url, *given):
        return (url.name != "manifest.json" or real(url, *given)) and real(url, *given)

    monkeypatch.setattr(Url, "write_if", twice)
    deliver(1)
    assert run(job(output=f"{bucket}/out"))["status"] == "published"


def test_a_store_that_passes_over_conditions_is_refused(bucket):
    bucket.relay.dropped_headers = {"If-Match", "If-None-Match"}
    deliver(1)
    with pytest.raises(InputError, match="does not honour conditional writes"):
        run(job(output=f"{bucket}/out"))
    assert list(bucket.contents("out")) == nights.OF_EVERY_RUN


@pytest.mark.parametrize("inputs", ["lake", "lake/dt=*/*.parquet", "stores/*.zarr"])
def test_an_idle_night_makes_a_few_requests(bucket, inputs):
    for day in range(9):
        deliver(day, rows_of(day, 50))
        write_zarr(f"stores/{day}.zarr", rows_of(day, 50))
    bucket.put(inputs.split("/")[0])
    config = job(
        inputs=f"{bucket}/{inputs}", output=f"{bucket}/out", scores_format="none", id_column=None
    )
    run(config)
    bucket.relay.requests.clear()
    assert run(config)["status"] == "unchanged"
    assert len(bucket.relay.requests) < 20


KILLED_RUN = """
import itertools, json, os, signal, sys, streampca
from streampca.storage.urls import Url
calls, real, last = itertools.count(1), Url._requesting, int(sys.argv[2])
def requesting(url, writing=False, deleting=False):
    is_committed = url.name == "model.h5" and "/runs/" not in str(url)
    if writing and (is_committed if last < 0 else next(calls) == last):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(url, writing, deleting)
Url._requesting = requesting
streampca.run(json.loads(sys.argv[1]))
"""


@pytest.mark.slow
def test_sixty_nights_in_a_bucket_from_fresh_containers(bucket, monkeypatch):
    config = job(output=f"{bucket}/out", window="10d", half_life="4d", keep=3, on_error="skip")
    config["alerts"] = {"max_outlier_fraction": 0.08}
    config["hold_on_alert"] = False
    late, rewritten, kills = {14: 11, 31: 29}, {20: 16, 37: 36}, {6: 2, 18: 7, 33: 10, 45: -1}
    days, fired = {}, []
    for day in range(1, 61):
        shutil.rmtree("container", ignore_errors=True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("container").resolve()))
        if day not in late.values():
            days[day] = deliver(day, parts=1 + day % 2)
        if day in late:
            days[late[day]] = deliver(late[day])
        if day in rewritten:
            days[rewritten[day]] = deliver(rewritten[day], rows_of(100 + day, 500), parts=2)
        if day in kills:
            command = [sys.executable, "-c", KILLED_RUN, json.dumps(config), str(kills[day])]
            assert subprocess.run(command, capture_output=True).returncode == -9
            shutil.rmtree("container", ignore_errors=True)
        if day in (25, 52):
            with (
                before_call(publishing, "commit", 1, lambda: run(config)),
                pytest.raises(OutputBusyError),
            ):
                run(config)
        if day == 40:
            bad = days.pop(day)
            bad[:, 3] += 4
            deliver(day, bad)
            alerted = run(config)
            assert (alerted["tonight"]["columns"][0]["column"], run(config)["exit_status"]) == (
                "s3",
                3,
            )
            roll_back(config, alerted["run"] - 1)
        summary = run(config)
        fired += summary["alerts"]
        assert summary["rows_read"] <= 1200
        recent = {each: data for each, data in days.items() if each > max(days) - 10}
        assert_fits(current(config), recent, 4)
    assert fired == []
    assert_scores(config, days)
    history = map(json.loads, bucket.contents("out")["history.jsonl"].splitlines())
    committed = [each["run"] for each in history if each["status"] in ("published", "rolled back")]
    assert committed == list(range(1, manifest(config)["run"] + 1))
    assert day_of(40).isoformat() in summary["inputs_kept_out"][0]


def test_the_example_for_a_container(bucket, monkeypatch):
    monkeypatch.setenv("BUCKET", bucket.name)
    for day in (1, 2):
        deliver(day)
        bucket.put("lake")
        summary = run(ROOT / "configs/bucket.toml")
    assert (summary["run"], summary["rows"], summary["model"]) == (
        2,
        1200,
        f"{bucket}/pca/model.h5",
    )


def test_a_job_on_other_inputs_is_refused_the_output(output):
    deliver(1)
    shutil.copytree("lake", "pond")
    run(job(output=output))
    with pytest.raises(InputError, match="is the output of a job on lake"):
        run(job(output=output, inputs="pond"))
