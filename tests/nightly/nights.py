"""A feed of daily files, and a job on it."""

import json
import os
from itertools import count
from pathlib import Path

import h5py
import numpy as np

import streampca
from tests.helpers import assert_close, contents, invoke, read_output

COLUMNS = 12
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((COLUMNS, COLUMNS)))[0]
OF_EVERY_RUN = ["history.jsonl", "metrics.prom"]
_CLOCK = count(1)


def rows_of(seed, rows=600, spreads=(9, 5, 2.5), axes=AXES):
    """Of rank 3, in noise."""
    random = np.random.default_rng(seed)
    signal = random.standard_normal((rows, len(spreads))) * spreads @ axes[: len(spreads)]
    return 1000 + signal + 0.3 * random.standard_normal((rows, COLUMNS))


def deliver(day, data=None):
    path = Path(f"data/day-{day}.h5")
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["X"] = data = rows_of(day) if data is None else data
    os.utime(path, ns=(0, path.stat().st_mtime_ns + next(_CLOCK)))  # however coarse the clock
    return data


def configure(alerts=None, **keys):
    keys = {"inputs": ["data/day-*.h5"], "output": "out", "n_components": 3} | keys
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None]
    lines += [
        "[alerts]",
        *(f"{key} = {json.dumps(value)}" for key, value in (alerts or {}).items()),
    ]
    Path("job.toml").write_text("\n".join(lines))


def night(status=0, flags=""):
    result = invoke(f"run job.toml --json {flags}")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def current():
    return streampca.load("out/model.h5")


def manifest():
    return json.loads(Path("out/manifest.json").read_text())


def results():
    return {path: held for path, held in contents("out").items() if path not in OF_EVERY_RUN}


def assert_the_manifest_is_true(data_by_name):
    """Each file of scores is what the model that it names makes of its input."""
    found = manifest()
    models = {each["id"]: streampca.load(f"out/{each['path']}") for each in found["models"]}
    assert all(model.id == name for name, model in models.items())
    assert found["model"] in found["models"]
    for name, data in data_by_name.items():
        scores = found["scores"][name]
        expected = models[scores["model_id"]].transform(data)
        assert_close(read_output(f"out/{scores['path']}"), expected, atol=1e-9)
