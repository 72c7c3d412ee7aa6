"""A partitioned feed with a column of times, and a job on it that is given as a dict."""

import json
import shutil
import uuid
import warnings
from datetime import date, timedelta
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd

import streampca
from tests.helpers import assert_close
from tests.nightly.nights import COLUMNS, rows_of

SENSORS = [f"s{n}" for n in range(COLUMNS)]


def day_of(number):
    return date(2026, 1, 1) + timedelta(number)


def deliver(day, data=None, parts=1):
    """Write a partition anew, under new names, as Spark does."""
    data, folder = rows_of(day) if data is None else data, Path(f"lake/dt={day_of(day)}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    frame = pd.DataFrame(data, columns=SENSORS)
    frame["at"] = pd.date_range(day_of(day), periods=len(data), freq="min")
    for number, rows in enumerate(np.array_split(np.arange(len(data)), parts)):
        frame.iloc[rows].to_parquet(folder / f"part-{number}-{uuid.uuid4()}.parquet", index=False)
    (folder / "_SUCCESS").touch()
    return data


def job(**keys):
    usual = {"inputs": "lake", "output": "out", "n_components": 3, "scores_format": "parquet"}
    return usual | {"id_column": "at", "quiet": True} | keys


def run(config, verb=streampca.run, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", streampca.StreamPCAWarning)  # the summary has them
        return verb(config, **options)


def manifest(config):
    with fsspec.open(f"{config['output']}/manifest.json") as file:
        return json.load(file)


def current(config):
    return streampca.load(f"{config['output']}/{manifest(config)['model']['path']}")


def assert_scores(config, days):
    """The manifest names one score for each row of these days, and each is its model's."""
    found, output = manifest(config), config["output"]
    models = {each["id"]: streampca.load(f"{output}/{each['path']}") for each in found["models"]}
    rows = 0
    for file in found["scores"].values():
        with fsspec.open(f"{output}/{file['path']}") as stored:
            scores = pd.read_parquet(stored)
        times = scores.pop("at")
        day = (times[0].date() - day_of(0)).days
        data = days[day][(times - times.dt.normalize()).dt.seconds // 60]
        assert_close(scores, models[file["model_id"]].transform(data), atol=1e-9)
        rows += len(scores)
    assert rows == sum(map(len, days.values()))
    if "://" not in output:
        assert len(pd.read_parquet(f"{output}/scores")) == rows


def weights_of(days, half_life):
    return np.concatenate(
        [np.full(len(days[day]), 0.5 ** ((max(days) - day) / half_life)) for day in sorted(days)]
    )


def assert_fits(model, days, half_life=np.inf):
    data, weights = np.vstack([days[day] for day in sorted(days)]), weights_of(days, half_life)
    mean = np.average(data - 1000, axis=0, weights=weights)
    scaled = (data - 1000 - mean) * np.sqrt(weights[:, None] / (weights.sum() - 1))
    variances = np.linalg.svd(scaled, compute_uv=False)[: model.n_components] ** 2
    assert model.rows == len(data)
    assert_close(model.explained_variance, variances, atol=1e-12 * variances[0])
    assert_close(model.mean, 1000 + mean, atol=1e-12)
    effective = weights.sum() ** 2 / (weights**2).sum()
    assert_close(
        model.sampling_error, model.explained_variance * np.sqrt(2 / effective), rtol=1e-12
    )
