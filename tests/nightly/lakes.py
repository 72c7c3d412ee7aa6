"""A lake that behaves as lakes do, as Hive's folders or as a Delta table, on a disk or in S3."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import s3fs
from deltalake import DeltaTable, write_deltalake

from tests.nightly.feeds import SENSORS, day_of
from tests.nightly.nights import rows_of


def frame_of(seed, rows=120, ids=None):
    ids = [f"person-{seed}-{at}" for at in range(rows)] if ids is None else list(ids)
    return pd.DataFrame(rows_of(seed, len(ids)), columns=SENSORS).assign(id=ids)


class Hive:
    """Folders of Parquet files. `days` has the rows that each partition should hold."""

    def __init__(self, bucket=None):
        self.days, self.has_extra_column, self._bucket, self._uploaded = {}, False, bucket, {}

    @property
    def location(self):
        return f"{self._bucket}/lake" if self._bucket else "lake"

    def append(self, day, frame):
        self.days[day] = pd.concat([*filter(len, [self.days.get(day, ())]), frame])
        self._write(day, frame, replacing=False)

    def overwrite(self, day, frame):
        self.days[day] = frame
        self._write(day, frame, replacing=True)

    def erase(self, day, ids):
        self.overwrite(day, self.days[day][~self.days[day]["id"].isin(ids)])

    def compact(self, day, meanwhile=None, shuffled=True):
        """Join a partition's files. `meanwhile` is called before the old ones are deleted."""
        old = list(self._folder(day).iterdir())
        rows = self.days[day].sample(frac=1, random_state=0) if shuffled else self.days[day]
        self._write(day, rows, replacing=False)
        if meanwhile:
            meanwhile()
        for path in old:
            path.unlink()

    def sync(self):
        """Bring any bucket up to date."""
        if self._bucket:
            system = s3fs.S3FileSystem()
            files = {str(p): p.stat().st_mtime_ns for p in Path("lake").rglob("*") if p.is_file()}
            for name in sorted(self._uploaded.keys() - files.keys()):
                system.rm_file(f"{self._bucket}/{name}")
            for name, _ in sorted(files.items() - self._uploaded.items()):
                system.put_file(name, f"{self._bucket}/{name}")
            self._uploaded = files

    def _folder(self, day):
        return Path(f"lake/dt={day_of(day)}")

    def _stored(self, frame):
        return frame.assign(lag=np.sin(frame["s0"])) if self.has_extra_column else frame

    def _write(self, day, frame, replacing):
        if replacing:
            shutil.rmtree(self._folder(day), ignore_errors=True)
        self._folder(day).mkdir(parents=True, exist_ok=True)
        name = self._folder(day) / f"part-0-{uuid.uuid4()}.parquet"
        self._stored(frame).to_parquet(name, index=False)


class Delta(Hive):
    """A table with a partition for each day."""

    partition_by = ("dt",)

    def erase(self, day, ids):
        self.days[day] = self.days[day][~self.days[day]["id"].isin(ids)]
        DeltaTable("lake").delete(f"id IN ({', '.join(map(repr, ids))})")

    def compact(self, day, meanwhile=None, shuffled=False):
        filters = [("dt", "=", str(day_of(day)))] if self.partition_by else None
        DeltaTable("lake").optimize.compact(filters)

    def _write(self, day, frame, replacing):
        chosen = f"dt = '{day_of(day)}'"
        if frame.empty:
            DeltaTable("lake").delete(chosen)
            return
        stored = self._stored(frame).assign(dt=str(day_of(day)))
        write_deltalake(
            "lake",
            pa.Table.from_pandas(stored, preserve_index=False),
            partition_by=list(self.partition_by) or None,
            mode="overwrite" if replacing else "append",
            predicate=chosen if replacing else None,
            schema_mode="merge",
        )


class FlatDelta(Delta):
    """A table with no partitions."""

    partition_by = ()


def scored_ids(output):
    """Read the ids as a consumer does who points an engine at the folder of scores."""
    if "://" not in output:
        files = {path: path.read_bytes() for path in Path(output, "scores").rglob("*.parquet")}
    else:
        system = s3fs.S3FileSystem(use_listings_cache=False)
        files = {name: system.cat_file(name) for name in system.find(f"{output}/scores")}
    frames = (pd.read_parquet(pa.BufferReader(data), columns=["id"]) for data in files.values())
    return sorted(name for each in frames for name in each["id"])
