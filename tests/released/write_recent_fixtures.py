"""The writer of the fixtures in `fixtures/8fb3884`, to be run with the release of that commit.

With a clone of that release in RELEASE, from the root of this one:

    PYTHONPATH=RELEASE:. python tests/released/write_recent_fixtures.py /data

What `write_fixtures.py` says of the folder, and of failing tests, holds here too.
"""

import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import s3fs
import scipy.sparse
import xarray as xr

import streampca
from tests.released.cases import FIXTURES, GENES, backdate, configure, rows_in
from tests.released.recent import FITS, NIGHTLY, fit, input_of, score
from tests.released.write_fixtures import ROWS, counts, files_here, pack
from tests.servers import HOST, s3_server

RELEASE = Path(streampca.__file__).parents[1]
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```|\| `(streampca fit [^`]+)` \|$", re.S | re.M)


def table(seed):
    return pd.DataFrame(counts(seed), columns=GENES, dtype=float)


def labels(seed):
    return {"id": [f"r{seed}-{row}" for row in range(ROWS)], "batch": ["a", "b"] * (ROWS // 2)}


def write_doses(path, seed):
    doses = np.random.default_rng(seed).uniform(1, 9, ROWS).round(2)
    table(seed).assign(dose=doses, **labels(seed)).to_csv(path, index=False)
    backdate(Path(path))


def write_inputs(seed):
    """Write an input of each kind. Those of seed 1 have their named columns in reverse."""
    values, order = counts(seed), GENES[:: 1 - 2 * seed]
    write_doses(f"doses-{seed}.csv", seed)
    np.save(f"wide-{seed}.npy", np.tile(values[:8], 700).astype("u1"))

    obs = pd.DataFrame(labels(seed)).set_index("id")
    var = pd.DataFrame({"chosen": np.arange(6) != 3}, GENES)
    cells = anndata.AnnData(scipy.sparse.csr_matrix(values * (values > 5), dtype="f4"), obs, var)
    cells[:, order].copy().write_h5ad(f"cells-{seed}.h5ad")

    vectors = {"id": labels(seed)["id"], "rank": np.arange(ROWS) % 5, "vector": list(values / 4)}
    pd.DataFrame(vectors).to_parquet(f"vectors-{seed}.parquet")
    marked = table(seed)[order]
    marked.loc[[2, 7], "g0"] = -999
    marked.to_csv(f"marked-{seed}.csv", index=False)
    table(seed)[order].T.add_prefix("s").rename_axis("gene").to_csv(f"turned-{seed}.csv")
    commas = (table(seed)[order] / 4).add_suffix(" µg")
    commas.to_csv(f"commas-{seed}.csv", index=False, sep=";", decimal=",", encoding="cp1252")

    grid = {"time": pd.date_range("2000", periods=ROWS), "lat": [-20, 10, 40], "lon": [0, 90]}
    u, v = (xr.DataArray(counts(each).reshape(ROWS, 3, 2) / 2, grid) for each in (seed, seed + 5))
    xr.Dataset({"u": u, "v": v}).to_netcdf(f"wind-{seed}.nc", engine="h5netcdf")
    axes = {"y": np.arange(4), "energy": np.arange(6) / 2, "x": 10 * np.arange(6)}
    cube = xr.DataArray(values.reshape(4, 6, 6).swapaxes(1, 2), axes, name="counts")
    cube.to_netcdf(f"cube-{seed}.nc", engine="h5netcdf")


def dump(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value, 5))


def write_models():
    for seed in range(2):
        write_inputs(seed)
    write_doses("doses-2.csv", 2)
    table(3).drop(columns="g5").to_csv("narrow.csv", index=False)
    backdate(Path())
    for name in FITS:
        model = fit(name, f"{name}.h5")
        Path(f"{name}.h5").unlink()
        score(f"{name}.model.h5", name, f"{name}.later.h5")
        model.transform(input_of(name, 1))  # so that the pickle has all that a model caches
        dump(f"model-{name}", model)
        print(f'    "{name}": "{model.id}",')

    rows, later = rows_in("doses-0.csv"), rows_in("doses-1.csv")
    dump("moments", streampca.Moments.of(rows, 1 + np.arange(ROWS) % 3))
    dump("regressed-moments", streampca.load("regressed.model.h5").moments)
    dump("diagnostics", streampca.load("calibrated.model.h5").diagnostics(later))
    dump("contributions", streampca.load("calibrated.model.h5").contributions(later))
    frame = pd.DataFrame(rows, columns=GENES)
    estimator = streampca.PCA(3, whiten=True).fit(frame)
    estimator.transform(frame)
    dump("pca", estimator)
    # The first batch is large enough to be summed, and the second waits as rows.
    estimator = streampca.IncrementalPCA(3).partial_fit(np.tile(rows, (50, 1)))
    dump("incremental", estimator.partial_fit(later))


def write_buckets():
    """Run two nights of each job, and copy its objects to its folder `out`."""
    with tempfile.TemporaryDirectory() as folder, s3_server(folder) as port:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ACCESS_KEY_ID="dummy-key",
            AWS_SECRET_ACCESS_KEY="dummy-secret",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=f"http://{HOST}:{port}",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            XDG_CACHE_HOME=str(Path("cache").absolute()),
        )
        for name, keys in NIGHTLY.items():
            os.environ["BUCKET"] = name
            s3fs.S3FileSystem().mkdir(name)
            for each in ("data", "later"):
                Path(name, each).mkdir(parents=True)
            with chdir(name):
                usual = {"inputs": ["data/*"], "output": "s3://${BUCKET}/out", "n_components": 3}
                configure("job.toml", **usual, scores_format="parquet", dtype="float64", **keys)
                for day in range(3):
                    write_doses(f"data/day-{day}.csv", day)
                    if day:
                        print(name, streampca.run("job.toml")["model_id"])
                write_doses("later/day-3.csv", 3)
                s3fs.S3FileSystem().get(f"{name}/out", "out", recursive=True)
        shutil.rmtree("cache", ignore_errors=True)


def write_manual():
    """Copy the manual's examples, and who takes each flag and keyword."""
    pages = []
    for page in (RELEASE / "README.md", *sorted(RELEASE.glob("docs/*.md"))):
        blocks = [
            f"```{language or 'sh'}\n{block or in_a_table + chr(10)}```\n"
            for language, block, in_a_table in EXAMPLE.findall(page.read_text(encoding="utf-8"))
        ]
        pages += [f"# {page.name}\n", *blocks] if blocks else []
    (FIXTURES / "8fb3884/examples.md").write_text("\n".join(pages), encoding="utf-8")

    lines = []
    for row in (RELEASE / "docs/options.md").read_text(encoding="utf-8").splitlines():
        if found := re.fullmatch(r"\| (.*?) \| `(\w+)` \| .* \| (.*) \|", row):
            flags, verbs = re.findall(r"`(-[\w-]+)`", found[1]), found[3].split(", ")
            lines.append(f' "{found[2]}": {json.dumps({"flags": flags, "taken by": verbs})}')
    (FIXTURES / "8fb3884/options.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    if FIXTURES.parents[2] == RELEASE:
        sys.exit("This is the working copy's streampca. Put the release first in PYTHONPATH.")
    (FIXTURES / "8fb3884").mkdir(exist_ok=True)
    write_manual()
    folder.mkdir()
    try:
        with chdir(folder):
            for name, write in {"models": write_models, "buckets": write_buckets}.items():
                before = files_here()
                write()
                pack(f"8fb3884/{name}", files_here() - before)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
