"""This writes the fixtures, and is run with the release whose files it pins: commit 18c1326.

With a clone of that release in RELEASE, from the root of this one:

    PYTHONPATH=RELEASE:. python tests/released/write_fixtures.py /data

The folder must not exist, and is removed afterwards. Models record their inputs' resolved paths,
so give it a name that says nothing of the machine. Never run this to make a failing test pass:
users still have the files that the release wrote.
"""

import pickle
import shutil
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr

import streampca
from tests.helpers import invoke, succeed
from tests.released.cases import (
    FITS,
    FIXTURES,
    GENES,
    MAPPINGS,
    SHARDED,
    array,
    backdate,
    configure,
    days_in,
    rows_in,
    uploaded,
)

ROWS = 24


def counts(seed, rows=ROWS):
    random = np.random.default_rng(seed)
    levels = random.gamma([9, 1, 5, 2, 3, 1.5], [2, 9, 1, 7, 2, 3], (rows, len(GENES)))
    return 1 + random.poisson(levels)


def write_counts(path, seed, rows=ROWS, factor=1):
    with h5py.File(path, "w") as file:
        file["X"] = factor * counts(seed, rows)
        file["keep"] = np.arange(rows) % 5 != seed % 5
        file["times"] = 1.0 + np.arange(rows) % 3
    backdate(Path(path))


def write_table(path, seed, *, gaps=False, without=()):
    table = pd.DataFrame(counts(seed), columns=GENES, dtype=float).drop(columns=list(without))
    if gaps:
        table.iloc[[2, 7], :] = table.iloc[[2, 7], :].mask(np.arange(12).reshape(2, 6) % 4 < 2)
    labels = {"id": [f"r{seed}-{row}" for row in range(ROWS)], "batch": ["a", "b"] * (ROWS // 2)}
    table.assign(**labels).to_csv(path, index=False)
    backdate(Path(path))


def times(seed):
    """Give three days in each of eight years that have no leap day."""
    days = 365 * (8 * seed + np.arange(ROWS) // 3) + 58 + np.arange(ROWS) % 3
    return "time", days, {"units": "days since 2000-01-01", "calendar": "noleap"}


def write_netcdf(path, dimensions, values, coordinates, **others):
    dataset = xr.Dataset({"tas": (dimensions, values), **others}, coordinates)
    dataset.to_netcdf(path, engine="h5netcdf")
    backdate(Path(path))


def write_grid(path, seed):
    values = counts(seed).reshape(ROWS, 2, 3).astype(float)
    values[:, 0, 1] = np.nan
    coordinates = {
        "time": times(seed),
        "lat": ("lat", [10.1, 55.3], {"units": "degrees_north"}),
        "lon": ("lon", [0, 120, 240], {"units": "degrees_east"}),
    }
    area = ("lat", "lon"), np.arange(1, 7).reshape(2, 3) / 4
    write_netcdf(path, ("time", "lat", "lon"), values, coordinates, area=area)


def write_members(path, seed):
    leads = np.array(["2020-01-01", "2020-02-01", "2020-03-01"], "M8[ns]")
    coordinates = {"lead": leads, "level": ["low", "high"]}
    values = counts(seed).reshape(ROWS, 3, 2).astype(float)
    write_netcdf(path, ("member", "lead", "level"), values, coordinates)


def write_stations(path, seed, width=6):
    coordinates = {
        "time": times(seed),
        "station": GENES[:width],
        "opened": ("station", np.arange("1990", "1996", dtype="M8[Y]").astype("M8[ns]")[:width]),
        "lat": ("station", 10.0 * np.arange(width), {"units": "degrees_north"}),
    }
    write_netcdf(path, ("time", "station"), counts(seed)[:, :width].astype(float), coordinates)


def write_models():
    for seed in range(2):
        write_counts(f"counts-{seed}.h5", seed)
        write_table(f"table-{seed}.csv", seed, gaps=bool(seed))
        write_grid(f"grid-{seed}.nc", seed)
        write_stations(f"stations-{seed}.nc", seed, width=6 - seed)
        zarr.create_array(f"store-{seed}.zarr", data=counts(seed), chunks=(12, 6))
        backdate(Path(f"store-{seed}.zarr"))
    write_table("narrow.csv", 2, without=["g5"])
    write_table("later.csv", 3)
    write_members("members.nc", 4)
    for name, arguments in FITS.items():
        succeed(f"fit {arguments} -k 3 -o {name}.h5")
    with uploaded():
        for index in range(2):
            succeed(f"{SHARDED} --shard {index}/2 -o shard-{index}.h5")

    steps = {"normalize_total": "median", "log1p": True, "normalize_l2": True, "top_variable": 5}
    steps |= {"center_by": "time.dayofyear", "standardize": True, "clip": 1.5}
    steps |= {"absent_columns": "mean", "column_weights": "coslat", "align": "rotate"}
    configure("job.toml", output="out", scores_format="none", n_components=3, **steps)
    for pattern in ("stations-0.nc", "stations-?.nc"):
        configure("job.toml", inputs=[pattern])
        succeed("run job.toml")
    Path("out/model.h5").rename("everything.h5")
    Path("job.toml").unlink()
    shutil.rmtree("out")


def write_scores():
    for output, command in MAPPINGS.items():
        succeed(f"{command} -o {output}")
        backdate(Path())


def write_pickles():
    def dump(name, value, protocol=5):
        Path(f"{name}.pickle").write_bytes(pickle.dumps(value, protocol))

    model = streampca.load("everything.h5")
    dump("model", model)
    dump("model-protocol-0", model, 0)
    assert model.id  # which is cached from now on, like the names
    assert model.column_names
    dump("model-with-id", model, 2)
    dump("model-on-a-grid", streampca.load("lagged.h5"))  # no input gives both names and a grid
    rows, days = rows_in("stations-0.nc"), days_in("stations-0.nc")
    dump("diagnostics", model.diagnostics(rows, 0.9, center_by=days))
    dump("contributions", model.contributions(rows, center_by=days))

    rows = array("counts-0.h5")
    dump("moments", streampca.Moments.of(rows, array("counts-0.h5", "times")))
    dump("pca", streampca.PCA(3, whiten=True).fit(pd.DataFrame(rows, columns=GENES)))
    # The first batch is large enough to be summed, and the second waits as rows.
    estimator = streampca.IncrementalPCA(3).partial_fit(np.tile(rows, (50, 1)))
    dump("incremental", estimator.partial_fit(array("counts-1.h5")))


def start(name, **keys):
    """Make a job's folder, with `data` for its inputs and `later` for those yet to come."""
    for folder in ("data", "later"):
        Path(name, folder).mkdir(parents=True)
    fitting = {} if "model" in keys else {"n_components": 3}
    usual = {"inputs": ["data/*"], "output": "out", "scores_format": "npy"} | fitting
    configure(f"{name}/job.toml", **usual | keys)
    return chdir(name)


def write_nightly():
    steps = {"normalize_total": 100, "log1p": True, "normalize_l2": True}
    marks = {"row_mask": "keep", "weights": "times"}
    with start("archived", dataset="X", keep_missing=True, align="rotate", **steps, **marks):
        Path("archive").mkdir()
        for day in range(12):  # enough for groups of groups
            write_counts(f"data/day-{day}.h5", day)
            if day in (9, 11):
                succeed("run job.toml")
        for day in range(6):
            Path(f"data/day-{day}.h5").rename(f"archive/day-{day}.h5")
        write_counts("later/day-12.h5", 12)

    steps = {"normalize_total": "median", "log1p": True, "top_variable": 4, "center_by": "batch"}
    with start("surveyed", standardize=True, clip=1.5, missing="mean", **steps):
        for day in range(3):
            write_table(f"data/day-{day}.csv", day, gaps=day == 1)
        succeed("run job.toml")

    scoring = {"scores_format": "parquet", "rescore": True, "dtype": "float32", "id_column": "id"}
    scoring |= {"diagnostics": True, "confidence": 0.95}
    with start("filled", absent_columns="mean", missing="mean", exclude=["g1"], **scoring):
        for day in range(3):
            write_table(f"data/day-{day}.csv", day, gaps=day == 1, without=["g5"] * (day == 2))
        succeed("run job.toml")

    # Not coslat, whose cosines go into the keys and may differ between CPUs.
    with start("gridded", dataset="tas", center_by="time.dayofyear", column_weights="area"):
        for day in range(2):
            write_grid(f"data/day-{day}.nc", day)
        succeed("run job.toml")

    with start("lagged", dataset="tas", sample_axes=["member"]):
        for day in range(2):
            write_members(f"data/day-{day}.nc", day)
        succeed("run job.toml")

    with start("growing", append_only=True):
        for rows in (ROWS, 2 * ROWS):
            with h5py.File("data/all.h5", "w") as file:
                file.create_dataset("X", data=counts(0, 99)[:rows], maxshape=(None, 6))
            backdate(Path("data"))
            succeed("run job.toml")

    with start("frozen", dataset="X", model="model.h5", rescore=True):
        write_counts("data/day-0.h5", 0)
        write_counts("later/day-1.h5", 1)
        succeed("fit data/day-0.h5 -d X -k 3 -o model.h5")
        succeed("run job.toml")

    with start("held", dataset="X", hold_on_alert=True):
        with Path("job.toml").open("a") as file:
            file.write("[alerts]\nmax_outlier_fraction = 0.5\n")
        write_counts("data/day-0.h5", 0, rows=100)
        succeed("run job.toml")
        write_counts("data/day-1.h5", 1, factor=20)
        assert invoke("run job.toml").exit_code == 3
        write_counts("later/day-2.h5", 2, rows=200)


def files_here():
    return {path for path in Path().rglob("*") if path.is_file()}


def pack(name, paths):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip", "w") as archive:
        for path in sorted(paths):
            member = zipfile.ZipInfo(path.as_posix())
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def main(folder):
    if Path(streampca.__file__).parents[1] == FIXTURES.parents[2]:
        sys.exit("This is the working copy's streampca. Put the release first in PYTHONPATH.")
    folder.mkdir()
    try:
        with chdir(folder):
            for name, write in {
                "models": write_models,
                "scores": write_scores,
                "pickles": write_pickles,
                "nightly": write_nightly,
            }.items():
                before = files_here()
                write()
                pack(name, files_here() - before)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
