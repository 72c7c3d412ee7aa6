"""Feeds one of our own parsers with input that coverage guides, and stops at the first fault.

    pip install atheris
    python scripts/fuzz.py netcdf3 -max_total_time=600

Anything but a result or one of our own errors is a fault, and so is a hang or a gigabyte of memory.
Further arguments go to libFuzzer, which saves the input at fault. Give its name to run it again.
"""

import gzip
import io
import json
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import atheris
import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr

with atheris.instrument_imports(include=["streampca"]):
    import streampca.io.readers.hdf5
    import streampca.io.readers.lines
    import streampca.io.readers.netcdf3
    import streampca.io.readers.zarr
    from streampca.io.readers.hdf5_tables import literal_in
    from streampca.io.writers.model_file import read_model

DATA = np.random.default_rng(0).integers(99, size=(12, 4), dtype="i2")
Target = tuple[list[bytes], Callable[[bytes], object]]  # inputs to start from, and what to try


def fit(path: str) -> None:
    """Plan first, since a few bytes can declare a valid job that would take for ever."""
    options = {"n_components": 1, "missing": "drop", "workers": 1, "memory": "200MB", "quiet": True}
    plan = streampca.fit(path, dry_run=True, **options) if path.endswith("zarr") else None
    if not plan or plan["rows"] * plan["columns"] < 10_000:
        streampca.fit(path, **options)


def fit_bytes(data: bytes) -> None:
    Path("data").write_bytes(data)
    fit("data")


def netcdf3() -> Target:
    time = "time", np.arange(12.0), {"units": "hours since 2000-01-01 12:00 +01"}
    packing = {"scale_factor": 0.5, "valid_range": np.int16([1, 98]), "_FillValue": np.int16(7)}
    values = ("time", "cell"), DATA, packing
    data = xr.Dataset({"v": values}, {"time": time, "cell": list("abcd")})
    kinds = ("NETCDF3_CLASSIC", ["time"]), ("NETCDF3_64BIT", [])
    files = [data.to_netcdf(engine="scipy", format=kind, unlimited_dims=u) for kind, u in kinds]
    return list(map(bytes, files)), fit_bytes


def text() -> Target:
    frame = pd.DataFrame(DATA / 2, pd.date_range("2000", periods=12, name="day"), list("abcd"))
    levels = frame.set_axis(pd.MultiIndex.from_product([["x", "y"], ["u", "v"]]), axis=1)
    tables = frame.to_csv(), frame.to_csv(sep=";", quoting=1), levels.to_csv(), frame.to_string()
    files = [each.encode() for each in (*tables, "# A title\n2 3\nthe 1 2 3\n, 4 5 7\n")]
    return [*files, gzip.compress(files[0])], fit_bytes


def chunks() -> Target:
    """The first byte picks an array, and whether the rest is one of its chunks or its metadata."""
    with h5py.File("a.h5", "w") as file:
        filters = {"compression": "gzip", "shuffle": True, "fletcher32": False}
        stored = file.create_dataset("X", data=DATA, chunks=(5, 4), **filters)
        _, whole = stored.id.read_direct_chunk((0, 0))
    layouts = [
        {},
        {"shards": (10, 4)},
        {"zarr_format": 2},
        {"compressors": zarr.codecs.GzipCodec()},
    ]
    for number, layout in enumerate(layouts):
        zarr.create_array(f"{number}.zarr", data=DATA, chunks=(5, 4), **layout)
    names = ("zarr.json", ".zarray", "c/0/0", "0.0")
    parts = {p: p.read_bytes() for name in names for p in sorted(Path().glob(f"?.zarr/{name}"))}

    def attempt(data: bytes) -> None:
        path = [None, *parts][sum(data[:1]) % (len(parts) + 1)]
        if path is None:
            with h5py.File("a.h5", "a") as file:
                file["X"].id.write_direct_chunk((0, 0), data[2:] or b"\0", sum(data[1:2]) % 4)
            return fit("a.h5")
        try:
            path.write_bytes(data[1:])
            return fit(path.parts[0])
        finally:
            path.write_bytes(parts[path])

    seeds = [bytes([at]) + compact(each) for at, each in enumerate(parts.values(), 1)]
    return [b"\0\0" + whole, *seeds], attempt


def compact(data: bytes) -> bytes:
    return json.dumps(json.loads(data)).encode() if data.startswith(b"{") else data


def pickles() -> Target:
    names = ["a", "b"]
    return [pickle.dumps(each, 0) for each in ([(1, names), names], ("é", 2.5, 10**20))], literal_in


def model() -> Target:
    def attempt(data: bytes) -> None:
        read_model(io.BytesIO(data), "model.h5")

    def files() -> Iterator[bytes]:
        frame = pd.DataFrame(DATA, columns=list("abcd"))
        grid = xr.DataArray(
            DATA.reshape(12, 2, 2), {"y": [0, 9]}, ("t", "y", "x"), attrs={"units": "K"}
        )
        steps = {"log1p": True, "center_by": np.arange(12) % 2, "standardize": True, "clip": 3}
        for data, options in ((frame, steps), (grid, {})):
            streampca.fit(data, "model.h5", n_components=2, overwrite=True, **options)
            yield Path("model.h5").read_bytes()

    return list(files()), attempt


def main() -> None:
    targets = {each.__name__: each for each in (netcdf3, text, chunks, pickles, model)}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(f"{__doc__}\nThe parsers are {', '.join(targets)}.")
    given = [each if each.startswith("-") else str(Path(each).resolve()) for each in sys.argv[2:]]
    limits = ["-timeout=20", "-rss_limit_mb=1000", f"-artifact_prefix={Path.cwd()}/"]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as sys.stdout:
        os.chdir(folder)
        seeds, attempt = targets[sys.argv[1]]()
        Path("corpus").mkdir()
        for number, seed in enumerate(seeds):
            Path("corpus", str(number)).write_bytes(seed)

        def one_input(data: bytes) -> None:
            with suppress(streampca.StreamPCAError):
                attempt(data)

        corpus = ["corpus"] if all(each.startswith("-") for each in given) else []
        atheris.Setup([sys.argv[0], *limits, *corpus, *given], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
