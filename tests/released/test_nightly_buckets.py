"""Nightly jobs that the release 8fb3884 began in a bucket carry on there, and roll back."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from tests.helpers import succeed
from tests.released.cases import assert_close, assert_solves, configure, rows_in, unpack

# The models of each job's two runs. The first read days 0 and 1, and the second day 2.
IDS = {
    "plain": ["a7ee666ed121aa4f", "c5622724d2e6e8c1"],
    "regressed": ["14ba44b810f330ee", "921bb8250074d531"],
}


@pytest.fixture(params=IDS)
def job(request, _in_a_scratch_folder, bucket, monkeypatch):
    unpack("8fb3884/buckets", f"{request.param}/")
    monkeypatch.chdir(request.param)
    monkeypatch.setenv("BUCKET", bucket.name)
    bucket.put("out")
    shutil.rmtree("out")
    return request.param


def prepared(job, days):
    paths = [f"data/day-{day}.csv" for day in days]
    rows, doses = rows_in(*paths), np.concatenate([pd.read_csv(path)["dose"] for path in paths])
    design = np.vander(doses, 2 if job == "regressed" else 1)
    return rows - design @ np.linalg.lstsq(design, rows)[0]


def current_scores(bucket):
    objects = bucket.contents("out")
    entries = json.loads(objects["manifest.json"])["scores"].items()
    return {name: pd.read_parquet(io.BytesIO(objects[each["path"]])) for name, each in entries}


def night(rows_read, inputs_read=()):
    summary = succeed("run job.toml")
    assert (summary["rows_read"], summary["inputs_read"]) == (rows_read, list(inputs_read))
    assert not [text for text in summary["warnings"] if "Rebuilding" in text]
    return summary


def test_an_idle_run_only_moves_the_scores_into_one_folder(job, bucket):
    before = current_scores(bucket)
    summary = night(0)
    assert (summary["status"], summary["model_id"]) == ("unchanged", IDS[job][1])
    assert [key for key in bucket.contents("out") if ".parquet" in key] == [
        f"scores/day-{day}.parquet" for day in range(3)
    ]
    assert [each.equals(before[name]) for name, each in current_scores(bucket).items()] == [
        True
    ] * 3
    assert summary["warnings"] == []


def test_a_refit_reads_no_row_and_a_new_night_only_its_own(job, bucket):
    configure("job.toml", n_components=4)
    assert night(0)["n_components"] == 4
    assert_solves(streampca.load(f"{bucket}/out/model.h5"), prepared(job, range(3)))
    Path("later/day-3.csv").rename("data/day-3.csv")
    assert night(24, ["data/day-3.csv"])["run"] == 4
    assert_solves(streampca.load(f"{bucket}/out/model.h5"), prepared(job, range(4)))
    assert list(current_scores(bucket)) == [f"day-{day}" for day in range(4)]


def test_a_rollback_restores_the_first_run(job, bucket):
    summary = succeed("rollback job.toml --to 1")
    assert (summary["model_id"], summary["inputs_kept_out"]) == (IDS[job][0], ["data/day-2.csv"])
    model, scores = streampca.load(f"{bucket}/out/model.h5"), current_scores(bucket)
    assert (model.id, list(scores)) == (IDS[job][0], ["day-0", "day-1"])
    found = pd.concat(scores.values())[["PC1", "PC2", "PC3"]]
    assert_close(found, prepared(job, range(2)) @ model.components.T)

    Path("later/day-3.csv").rename("data/day-3.csv")
    night(24, ["data/day-3.csv"])
    assert_solves(streampca.load(f"{bucket}/out/model.h5"), prepared(job, [0, 1, 3]))
