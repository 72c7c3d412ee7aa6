"""Two months of all that can befall a feed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_exact
from tests.nightly import nights
from tests.nightly.nights import configure, current, deliver, night, rows_of

WINDOW, CHANGE = 10, 50
LATE, REWRITTEN, CORRUPT = {14: 11, 31: 29}, {20: 16, 37: 36}, (24, 42)
KILLS = {6: 2, 18: 9, 33: 20, 45: 30}  # before which flush to the disk

KILLED_RUN = """
import itertools, os, signal, sys
from streampca.cli import main
calls, fsync, last = itertools.count(1), os.fsync, int(sys.argv.pop())
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == last else fsync(file)
main()
"""


@pytest.mark.slow
def test_the_model_is_exact_and_steady_and_alerts_only_at_the_change():
    alerts = {"max_angle": 10, "max_outlier_fraction": 0.08, "max_input_age": "1h", "repeat": False}
    configure(alerts, n_components=7, window=WINDOW, keep=2, on_error="skip", hold_on_alert=False)
    files, before, fired, worst_of_noise = {}, None, {}, 0
    for day in range(1, 61):
        if day not in LATE.values():
            changed = {"axes": nights.AXES[[0, 5, 2]], "spreads": (9, 20, 2.5)}
            files[day] = deliver(day, rows_of(day, **changed if day >= CHANGE else {}))
        if day in LATE:
            files[LATE[day]] = deliver(LATE[day])
        if day in REWRITTEN:
            files[REWRITTEN[day]] = deliver(REWRITTEN[day], rows_of(100 + day, rows=500))
        if day in CORRUPT:
            path = Path(f"data/day-{day}.h5")
            path.write_bytes(path.read_bytes()[:20_000])
            del files[day]
        if day - 1 in CORRUPT:
            files[day - 1] = deliver(day - 1)
        if day in KILLS:
            command = [sys.executable, "-c", KILLED_RUN, "run", "job.toml", str(KILLS[day])]
            assert subprocess.run(command, capture_output=True).returncode == -9
            nights.assert_the_manifest_is_true({f"day-{day - 1}": files[day - 1]})

        summary = json.loads(nights.invoke("run job.toml --json").stdout)
        fired[day] = {alert["name"] for alert in summary["alerts"]}
        assert summary["exit_status"] == 3 * bool(fired[day])
        assert len(summary["inputs_skipped"]) == (day in CORRUPT)
        assert summary["rows_read"] <= 1200
        model = current()
        assert_exact(model, np.vstack([files[each] for each in sorted(files)[-WINDOW:]]))
        if before and day < CHANGE:
            assert ((model.components * before.components).sum(axis=1)[:3] > 0.9).all()
            worst_of_noise = max(
                [worst_of_noise, *(summary["drift"] or {}).get("principal_angles", ())]
            )
        before = model

    assert not any(fired[day] for day in range(1, CHANGE))
    assert fired[CHANGE] == {"max_angle", "max_outlier_fraction"}
    assert worst_of_noise > 25  # which the alert has rightly passed over
    nights.assert_the_manifest_is_true({f"day-{day}": data for day, data in files.items()})
    assert len(list(Path("out/state/sums").iterdir())) < 2 * WINDOW
    assert night()["status"] == "unchanged"
