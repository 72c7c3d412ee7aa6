"""Seeded histories of all that befalls a lake. After each step, the job must be right."""

import random
from contextlib import suppress
from itertools import count

import pandas as pd
import pytest

import streampca
from streampca import OutputBusyError
from streampca.nightly import publishing
from streampca.nightly.bucket import Bucket
from streampca.nightly.folder import Folder
from tests.helpers import assert_exact, before_call, contents, slow
from tests.nightly.feeds import SENSORS, day_of, job, run
from tests.nightly.lakes import Delta, Hive, frame_of, scored_ids


class Died(BaseException):
    pass


class Machine:
    """A lake, a job on it, and what the job should have made of it."""

    def __init__(self, lake, output, seed):
        self.lake, self.random, self.seeds = lake, random.Random(seed), count(1000 * seed)
        alerts = {"max_outlier_fraction": 0.5}
        self.config = job(
            inputs=lake.location, output=output, id_column="id", alerts=alerts, skip=[]
        )
        self.accepted, self.scored = {}, {}  # by day: the rows in the model, and the ids
        self.bad, self.odd, self.skipped = set(), set(), set()  # odd days were bad, and accepted
        self.erased, self.runs, self.loudness = set(), {}, 30
        self.mishap, self.changes = None, []  # of days, as (run, day, how)
        for day in range(3):
            lake.append(day, self.frame(200))
        self.night()

    def frame(self, rows=120, ids=None):
        return frame_of(next(self.seeds), rows, ids)

    def some_day(self, *but):
        """Choose a day that has rows, though none of the first two, which keep the model sound."""
        days = {day for day, rows in self.lake.days.items() if len(rows) and day > 1}
        if days := sorted(days.difference(self.skipped, *but)):
            return self.random.choice(days)
        self.new_day()
        return max(self.lake.days)

    def changed(self, day, how):
        self.changes.append((max(self.runs), day, how))

    def new_day(self):
        self.lake.append(max(self.lake.days) + 1, self.frame())
        self.night()

    def late_part(self):
        self.lake.append(day := self.some_day(self.bad), self.frame(60))
        self.changed(day, "added"), self.night()

    def compaction(self, meanwhile=None):
        self.lake.compact(day := self.some_day(self.bad), meanwhile)
        before, summary = self.runs[max(self.runs)], self.night()
        assert (summary["model_id"], summary["not_judged"]) == (before[0], "There are no new rows.")
        self.changed(day, "repacked")

    def split_compaction(self):
        self.compaction(self.night)

    def backfill(self, day=None):
        day = self.some_day() if day is None else day
        self.lake.overwrite(day, self.frame(ids=self.lake.days[day]["id"]))
        self.bad -= {day}
        self.odd -= {day}
        self.changed(day, "restated")

    def a_backfill(self):
        self.backfill(), self.night()

    def erasure(self):
        day = self.some_day(self.odd)
        ids = self.random.sample(list(self.lake.days[day]["id"]), 2)
        self.erased.update(ids)
        self.lake.erase(day, ids)
        self.changed(day, "erased"), self.night()

    def emptied(self):
        day = self.some_day()
        self.erased.update(self.lake.days[day]["id"])
        self.lake.overwrite(day, self.lake.days[day][:0])
        self.bad -= {day}
        self.changed(day, "emptied"), self.night()

    def new_column(self):
        self.lake.has_extra_column = True
        self.new_day()

    def bad_night(self):
        is_new = self.random.random() < 0.5
        day = max(self.lake.days) + 1 if is_new else self.some_day()
        frame = self.frame(ids=None if is_new else self.lake.days[day]["id"])
        frame[SENSORS] = 1000 + self.loudness * (frame[SENSORS].to_numpy()[:, ::-1] - 1000)
        self.lake.overwrite(day, frame)
        self.bad.add(day)
        self.lake.append(max(self.lake.days) + 1, self.frame())  # which must not dilute it
        self.changed(day, "restated"), self.night()

    def accept(self):
        if not self.bad - self.skipped:
            self.bad_night()
        for day in (held := self.bad - self.skipped):
            self.changed(day, "restated")
        self.odd, self.bad, self.loudness = self.odd | held, self.bad - held, self.loudness * 5
        self.night(accept=True)

    def skip(self):
        if self.skipped:
            day = self.skipped.pop()
            self.backfill(day) if day in self.bad else None
        else:
            self.skipped.add(day := min(self.bad, default=0) or self.some_day(self.odd))
        self.config["skip"] = [f"dt={day_of(each)}" for each in self.skipped]
        self.changed(day, "skipped")
        assert all(str(day_of(day)) in path for path in self.night()["inputs_read"])

    def rollback(self):
        if len(self.runs) < 2:
            self.new_day()
        target = self.random.choice(sorted(self.runs)[-5:-1])
        model_id, accepted = self.runs[target]
        summary = run(self.config, streampca.rollback, to=target)
        self.runs[summary["run"]] = model_id, accepted
        assert self.model().id == model_id
        since = {}
        for _, day, how in (each for each in self.changes if each[0] >= target):
            since.setdefault(day, set()).add(how)
        for _ in range(2):  # and the next night leaves it so
            ids = scored_ids(self.config["output"])
            assert (len(set(ids)), self.erased.intersection(ids)) == (len(ids), set())
            for day, rows in self.lake.days.items():
                own, how = set(rows["id"]), since.get(day, set())
                if day in self.bad or day in self.skipped or "skipped" in how:
                    continue
                if day not in accepted:
                    assert own.isdisjoint(ids)
                elif how <= {"repacked", "erased"} or how == {"restated"}:
                    assert own.issubset(ids)
            summary = run(self.config)
            self.runs.setdefault(summary["run"], None)
        if not {how for own in since.values() for how in own} & {"erased", "emptied", "skipped"}:
            assert_exact(self.model(), pd.concat(accepted.values())[SENSORS].to_numpy())
        for day, rows in self.lake.days.items():  # all that was kept out is delivered anew
            if len(rows) and day > 1:
                self.backfill(day)
        self.night()
        self.runs = {max(self.runs): self.runs[max(self.runs)]}

    def prune(self):
        run(self.config, streampca.prune)
        self.check()
        if "://" not in self.config["output"]:
            kept = (
                data for name, data in contents("out").items() if not name.startswith("scores/")
            )
            assert not [data for data in kept if data and b"person-" in data]
        self.runs = {max(self.runs): self.runs[max(self.runs)]}

    def kill(self):
        self.mishap = "kill"
        self.random.choice([self.a_backfill, self.erasure, self.bad_night])()

    def race(self):
        self.mishap = "race"
        self.new_day()

    def night(self, **options):
        self.lake.sync()
        mishap, self.mishap = self.mishap, None
        if mishap == "kill":
            store = Bucket if "://" in self.config["output"] else Folder
            call = self.random.choice(["write", "write_if", "copy", "remove", "append"])
            dying = before_call(store, call, self.random.randint(1, 3), self.die, optional=True)
            with suppress(Died), dying:
                run(self.config)
        if mishap == "race":
            racing = before_call(publishing, "commit", 1, lambda: run(self.config))
            with racing, pytest.raises(OutputBusyError):
                run(self.config)
        summary = run(self.config, **options)
        for day, rows in self.lake.days.items():
            if day in self.skipped or not len(rows):
                self.accepted.pop(day, None), self.scored.pop(day, None)
            elif day not in self.bad:
                self.accepted[day], self.scored[day] = rows, set(rows["id"])
            elif not self.scored.get(day, set()) <= set(rows["id"]):
                del self.scored[day]
        held = sorted(each["partition"].rpartition("=")[2] for each in summary["held"])
        assert held == [str(day_of(day)) for day in sorted(self.bad - self.skipped)]
        assert summary["exit_status"] == (3 if held else 0)
        self.runs[summary["run"]] = summary["model_id"], dict(self.accepted)
        self.check()
        return summary

    def die(self):
        raise Died

    def model(self):
        return streampca.load(f"{self.config['output']}/model.h5")

    def check(self):
        assert_exact(self.model(), pd.concat(self.accepted.values())[SENSORS].to_numpy())
        assert scored_ids(self.config["output"]) == sorted(set().union(*self.scored.values()))


STEPS = [
    "new_day",
    "late_part",
    "compaction",
    "split_compaction",
    "a_backfill",
    "erasure",
    "emptied",
    "new_column",
    "bad_night",
    "accept",
    "skip",
    "rollback",
    "prune",
    "kill",
    "race",
]


@pytest.mark.parametrize("seed", [1, *map(slow, range(2, 9))])
@pytest.mark.parametrize("kind", [Hive, Delta])
def test_on_a_disk(kind, seed):
    walk(Machine(kind(), "out", seed), 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Hive, Delta])
def test_in_a_bucket(kind, bucket):
    walk(Machine(kind(bucket), f"{bucket}/out", 4), 2)


def walk(machine, rounds):
    """Take each step `rounds` times, in a random order."""
    for step in machine.random.sample(STEPS * rounds, len(STEPS) * rounds):
        print(step)
        getattr(machine, step)()
