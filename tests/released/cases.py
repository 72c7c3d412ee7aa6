"""These are the jobs that the release ran, and ways to read its files without streampca."""

import json
import os
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd

FIXTURES = Path(__file__).with_name("fixtures")
MODIFIED_NS = 1_700_000_000 * 10**9  # of every input, since fingerprints hold the time
_ADDED_SINCE = {"crc32", "units"}  # attributes of a model file, which the release passes over
GENES = [f"g{number}" for number in range(6)]

# The arguments of `fit`. The model "everything" is a nightly job's, since only those rotate.
FITS = {
    "named": "table-0.csv --id-column id --exclude g1 --standardize --whiten",
    "lagged": "members.nc -d tas --sample-axes member --no-center --ddof 0",
    "iterative": "counts-0.h5 -d X --solver iterative --tolerance 1e-13",
    "cells": "table-0.csv --normalize-total median --log1p --top-variable 4 --center-by batch "
    "--standardize --clip 1.5",
    "unit": "counts-0.h5 -d X --normalize-total 100 --log1p --normalize-l2 --row-mask keep "
    "--weights times",
    "filled": "table-0.csv narrow.csv --absent-columns mean",
    "climate": "grid-0.nc -d tas --center-by time.dayofyear --column-weights coslat",
}
SHARDED = "fit memory://shards/counts-0.h5 memory://shards/counts-1.h5 -d X -k 3 --log1p"

# Commands that write one output for each input, by the name of the output.
MAPPINGS = {
    "plain-{stem}.zarr": "transform iterative.h5 counts-?.h5 -d X",
    "stores-{stem}.h5": "transform iterative.h5 store-?.zarr --dtype float32",
    "masked-{stem}.h5": "transform iterative.h5 counts-?.h5 -d X --row-mask keep",
    "grouped-{stem}.nc": "transform climate.h5 grid-?.nc -d tas",
    "judged-{stem}.zarr": "transform named.h5 table-?.csv --missing mean --diagnostics "
    "--confidence 0.95",
    "parsed-{stem}.parquet": "transform filled.h5 table-?.csv --id-column id --missing drop "
    "--absent-columns zero --delimiter , --encoding cp1252 --header --skip-rows 0 "
    "--na-values=-999,none --diagnostics",
    "lagged-{stem}.h5": "transform lagged.h5 members.nc -d tas --sample-axes member",
    "rows-{stem}.h5": "inverse iterative.h5 plain-counts-?.zarr",
}


def unpack(name, below=""):
    """Unpack a fixture into the current folder, with the times that the release saw."""
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        archive.extractall(members=[each for each in archive.namelist() if each.startswith(below)])
    backdate(Path())


def backdate(path):
    for each in (path, *path.rglob("*")):
        os.utime(each, ns=(MODIFIED_NS, MODIFIED_NS))


@contextmanager
def uploaded():
    """Put the shards' inputs at an address that is the same on every machine, as no path is."""
    system = fsspec.filesystem("memory")
    for name in ("counts-0.h5", "counts-1.h5"):
        system.pipe_file(f"/shards/{name}", Path(name).read_bytes())
        file = system.store[f"/shards/{name}"]
        file.created = file.modified = datetime.fromtimestamp(MODIFIED_NS // 10**9, UTC)
    try:
        yield
    finally:
        system.rm("/shards", recursive=True)


def configure(path, **keys):
    """Set keys of a nightly job, ahead of those that it has."""
    path = Path(path)
    lines = path.read_text().splitlines() if path.exists() else []
    kept = [line for line in lines if line.split(" = ")[0] not in keys]
    given = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    path.write_text("\n".join([*given, *kept, ""]))


def array(path, name="X"):
    with h5py.File(path) as file:
        return file[name][...]


def rows_in(*paths):
    """Stack the inputs as float64, with NaN for gaps and for absent columns."""

    def rows(path):
        if str(path).endswith(".csv"):
            return pd.read_csv(path).reindex(columns=GENES).to_numpy(float)
        values = array(path, "tas" if str(path).endswith(".nc") else "X")
        values = values.reshape(len(values), -1).astype(float)
        return np.pad(values, [(0, 0), (0, len(GENES) - values.shape[1])], constant_values=np.nan)

    return np.vstack([rows(path) for path in paths])


def stored(path):
    """List all that an HDF5 file holds. An attribute is `group@name`."""
    found = {}

    def note(name, node):
        found[name] = node[...] if isinstance(node, h5py.Dataset) else np.array("group")
        kept = node.attrs.keys() - _ADDED_SINCE
        found.update({f"{name}@{key}": np.asarray(node.attrs[key]) for key in kept})

    with h5py.File(path) as file:
        note("", file)
        file.visititems(note)
    return found


def assert_same_file(path, released):
    found, expected = stored(path), stored(released)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)


def assert_same_fit(path, released_path):
    """Compare two model files, up to what another CPU or another folder would change."""
    found, released = stored(path), stored(released_path)
    assert found.keys() == released.keys()
    for key, values in released.items():
        if values.dtype.kind == "f":
            scale = max(np.nanmax(np.abs(values)), 1)
            np.testing.assert_allclose(
                found[key], values, rtol=0, atol=1e-11 * scale, err_msg=key, strict=True
            )
        elif key not in ("@model_id", "@streampca_version", "@options", "@inputs", "@notes"):
            np.testing.assert_array_equal(found[key], values, err_msg=key, strict=True)

    def portable(file):
        """Leave out the folder, and the values of computed quantiles and of a digest of means."""
        options, inputs = (json.loads(file[key].item()) for key in ("@options", "@inputs"))
        options.pop("periods", None)  # which the release did not record
        options["surveyed"] = "surveyed" in options
        options["calibration"] = sorted(options.get("calibration", ()))
        return options, [each | {"path": each["path"].rpartition("/")[2]} for each in inputs]

    assert portable(found) == portable(released)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


def assert_solves(model, rows, weights=None, ddof=1, center=True):
    """Check the model against an SVD of the rows as they enter the covariance."""
    weights = np.ones(len(rows)) if weights is None else weights
    rows = (rows - center * np.average(rows, 0, weights)) * np.sqrt(weights)[:, None]
    _, singular, vectors = np.linalg.svd(rows, full_matrices=False)
    kept = slice(model.n_components)
    variances = singular[kept] ** 2 / (weights.sum() - ddof)
    np.testing.assert_allclose(model.explained_variance, variances, rtol=1e-11, atol=0)
    signs = np.sign((model.components * vectors[kept]).sum(axis=1))
    assert_close(model.components, signs[:, None] * vectors[kept])


class ByTheFile:
    """This does a model's arithmetic as `docs/files.md` gives it, from the file alone."""

    def __init__(self, path):
        self.file = file = stored(path)
        self.options = json.loads(file["@options"].item())
        self.selected = file.get("selection/index", np.arange(file["@input_columns"]))
        self.used = np.searchsorted(self.selected, file["column_index"])
        self.gains = file.get("column_weights", 1) / file["scale"]
        self.spreads = np.sqrt(file["explained_variance"]) if self.options["whiten"] else 1
        self.rotation = file.get("rotation", np.eye(len(file["components"])))

    def group_means(self, groups):
        file = self.file
        labels = [label.decode() for label in file["steps/centring/groups"]]
        means = file["steps/centring/shifts"] + file["steps/centring/remainders"]
        return means[[labels.index(str(group)) for group in groups]]

    def prepared(self, rows, groups=None):
        """Take whole rows through the steps. NaN stands for an absent column."""
        file = self.file
        if "steps@total" in file:
            rows = rows * file["steps@total"] / np.nansum(rows, axis=1, keepdims=True)
        if file.get("steps@log1p"):
            rows = np.log1p(rows)
        if file.get("steps@unit_length"):
            rows = rows / np.sqrt(np.nansum(rows**2, axis=1, keepdims=True))
        rows = rows[:, self.selected]
        if "steps/centring" in file:
            rows = rows - self.group_means(groups)
        if "steps/clipping" in file:
            rows = rows.clip(file["steps/clipping/low"], file["steps/clipping/high"])
        if "steps/fill" in file:
            rows = np.where(np.isnan(rows), file["steps/fill"], rows)
        return rows[:, self.used]

    def entering(self, rows, groups=None):
        return (self.prepared(rows, groups) - self.file["mean"]) * self.gains

    def scores(self, rows, groups=None):
        along = self.entering(rows, groups) @ self.file["components"].T
        return along / self.spreads @ self.rotation

    def restored(self, scores, groups=None):
        """Give the columns that the model uses. A row's sum and length are lost."""
        file = self.file
        rows = scores @ self.rotation.T * self.spreads @ file["components"] / self.gains
        rows += file["mean"]
        if "steps/centring" in file:
            rows += self.group_means(groups)[:, self.used]
        logged = file.get("steps@log1p") and not file["steps@unit_length"]
        return np.expm1(rows) if logged else rows


def days_in(*paths):
    """Give each row's day of the year, in the inputs' calendar of 365 days."""
    return np.concatenate([array(path, "time") % 365 + 1 for path in paths])


def batches_in(*paths):
    return np.concatenate([pd.read_csv(path)["batch"].to_numpy(str) for path in paths])
