"""The files that the docs' examples name."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from tests import genotypes, makers
from tests.helpers import sample, write_hdf5, write_npy, write_zarr


def write_examples():
    counts = np.random.default_rng(0).poisson(np.exp(sample(300, 64))).astype("f4")
    Path(makers.tenx(counts)).rename("filtered_feature_bc_matrix.h5")
    Path(makers.loom(counts)).rename("cells.loom")
    makers.matlab(counts)
    cells = makers.annotated(counts)
    cells.layers["counts"], cells.var["highly_variable"] = cells.X, np.arange(64) % 2 == 0
    cells.var_names = names = [f"{'MT-' * (n < 2)}G{n}" for n in range(64)]
    for number in range(2):
        makers.tenx_folder(counts[number::2].astype(int), f"donor-{number}", names=names)
    makers.tenx_folder(counts[::3].astype(int) + 1, "query", names=names)
    pd.DataFrame(counts[:12].T, names).add_prefix("sample ").to_csv("expression.csv")
    cube = xr.DataArray(counts.reshape(15, 20, 64), dims=["y", "x", "energy"], name="counts")
    cube.assign_coords(energy=np.linspace(0, 20, 64)).to_netcdf("spectrum-image.nc")
    cube.to_netcdf("cube.nc")
    cells.obs["passed_qc"] = np.arange(300) % 10 > 0
    cells.obs["cell_type"] = pd.Categorical(np.resize(["B", "T", "NK"], 300))
    cells.write_h5ad("cells.h5ad")

    for seed, name in enumerate(["data.h5", "new.h5", "day-1.h5", "day-2.h5", "day-10.h5"]):
        write_hdf5(name, sample(300, 64, seed=seed))
    write_zarr("data.zarr", sample(300, 64))
    write_npy("data.npy", sample(300, 64))
    Path("job.toml").write_text('inputs = ["day-*.h5"]\noutput = "out"\nn_components = 4')
    Path("inputs.txt").write_text("data.h5\ndata.npy\n")

    for seed, name in enumerate(["d00_te.dat", "d06_te.dat"]):
        np.savetxt(name, sample(960, 52, seed=seed))

    for year in (2000, 2001, 2002):
        axes = {
            "time": pd.date_range(f"{year}", periods=12, freq="MS"),
            "lat": [-30, 0, 30, 90],
            "lon": range(5),
        }
        xr.DataArray(sample(12, 20, seed=year).reshape(12, 4, 5), axes, name="tas").to_netcdf(
            f"tas-{year}.nc"
        )
    observed = xr.concat(
        [xr.load_dataarray(f"tas-{year}.nc") for year in (2000, 2001, 2002)], "time"
    )
    (observed[::-1].copy().assign_coords(time=observed.time) + 2).to_netcdf("simulated.nc")
    (observed**2).rename("pr").to_netcdf("pr.nc")
    winds = {name: xr.load_dataarray(f"tas-{2000 + at}.nc") for at, name in enumerate("uv")}
    xr.Dataset(winds | {"v": winds["u"].copy(data=winds["v"].values)}).to_netcdf("wind.nc")
    for part in range(2):
        vectors = list(sample(100, 64, seed=part, dtype="f2"))
        pd.DataFrame({"id": np.arange(100) + 100 * part, "embedding": vectors}).to_parquet(
            f"part-{part}.parquet"
        )

    calls = genotypes.calls(120, 1500, gaps=0.01)
    genotypes.write_bed("panel", calls[:90])
    genotypes.write_bed("study", calls[90:])
    origins = {"IID": calls.index, "population": np.resize(["east", "north", "west"], 120)}
    pd.DataFrame(origins).to_csv("populations.tsv", sep="\t", index=False)

    np.savez("data.npz", sample(300, 64))
    for day in (1, 2, 3):
        Path(f"lake/dt=2026-12-0{day}").mkdir(parents=True)
        part = pd.DataFrame(sample(100, 8, seed=day)).add_prefix("x").assign(id=range(100))
        part["id"] += 100 * day
        part.to_parquet(f"lake/dt=2026-12-0{day}/part-0.parquet")
    part.to_feather("table.arrow")

    table = pd.DataFrame(sample(50, 4), columns=["height", "weight", "age", "income"])
    table.to_hdf("store.h5", key="frame")
    table.mask(table > 1).to_csv("survey.csv", index=False)
    names = [f"person {number}" for number in range(50)]
    table = table.assign(name=names, households=np.arange(50) % 4, adult=table["age"] > -1)
    table.to_csv("table.csv", index=False)
    table.assign(site=["north", "south"] * 25).to_csv("adults.csv", index=False)
