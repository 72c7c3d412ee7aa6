"""Unusual but valid files are read, and those of other formats are named."""

import ctypes
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import tables
import xarray as xr
import zarr
from anndata import AnnData
from h5py import h5d, h5p, h5s, h5t

import streampca
from streampca import InputError
from tests.helpers import assert_exact, invoke, sample, succeed, write_hdf5, write_npy, write_zarr
from tests.nightly.nights import configure, deliver

DATA = sample(30, 4)


def undefined_fill():
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_chunk((10, 4))
    identifiers = map(ctypes.c_int64, (properties.id, h5t.NATIVE_DOUBLE.id))
    assert ctypes.CDLL(h5p.__file__).H5Pset_fill_value(*identifiers, None) == 0  # h5py cannot
    with h5py.File("a.h5", "w") as file:
        h5d.create(file.id, b"X", h5t.NATIVE_DOUBLE, h5s.create_simple(DATA.shape), properties)
        file["X"].id.write(h5s.ALL, h5s.ALL, DATA)
    return "a.h5"


def link_cycle():
    with h5py.File(write_hdf5("a.h5", DATA), "a") as file:
        file["one"], file["other"] = h5py.SoftLink("/other"), h5py.SoftLink("/one")
    return "a.h5"


def numbered_sources():
    for number, part in enumerate(np.split(DATA, 3)):
        write_hdf5(f"part-{number}.h5", part)
    whole, properties = (
        h5s.create_simple((0, 4), (h5s.UNLIMITED, 4)),
        h5p.create(h5p.DATASET_CREATE),
    )
    whole.select_hyperslab((0, 0), (h5s.UNLIMITED, 1), (10, 1), (10, 4))
    properties.set_virtual(whole, b"part-%b.h5", b"X", h5s.create_simple((10, 4)))
    with h5py.File("a.h5", "w") as file:
        h5d.create(file.id, b"X", h5t.NATIVE_DOUBLE, whole, properties)
    return "a.h5"


def short_hands():
    write_zarr("a.zarr", DATA, compressors=zarr.codecs.Crc32cCodec())
    metadata = json.loads((path := Path("a.zarr/zarr.json")).read_text())
    metadata["codecs"][1], metadata["chunk_key_encoding"] = "crc32c", "default"
    path.write_text(json.dumps(metadata))
    return "a.zarr"


def streamed_records():
    data = xr.Dataset({"v": (("time", "cell"), DATA)}, {"time": np.arange(30, dtype="i2")})
    data.to_netcdf("a.nc", engine="scipy", unlimited_dims=["time"])
    with Path("a.nc").open("r+b") as file:
        file.seek(4), file.write(b"\xff" * 4)
    return "a.nc"


@pytest.mark.parametrize(
    "make", [undefined_fill, link_cycle, numbered_sources, short_hands, streamed_records]
)
def test_it_is_read(make):
    assert_exact(streampca.fit(make()), DATA)


@pytest.mark.parametrize("where", ["a.h5ad", "a.zarr", None])
def test_a_data_frame_in_obsm(where):
    cells = AnnData(DATA + 1)
    frame = pd.DataFrame(DATA, cells.obs_names, list("abcd"))
    cells.obsm["proteins"] = frame.assign(kind=pd.Categorical([1, 5] * 15))
    if where:
        (cells.write_zarr if where.endswith("zarr") else cells.write_h5ad)(where)
    model = streampca.fit(where or cells, dataset="obsm/proteins", exclude="kind")
    assert model.column_names == tuple("abcd")
    assert_exact(model, DATA)


def test_a_field_that_is_an_array_can_be_named_whole():
    records = np.zeros(30, [("mass", "f8"), ("position", "f8", 4)])
    records["position"] = DATA
    assert_exact(streampca.fit(write_hdf5("a.h5", records), columns="position"), DATA)


FOREIGN = {
    "matrix.mtx.gz": (
        gzip.compress(b"%%MatrixMarket matrix\n3 3 2\n1 1 5\n2 3 1\n"),
        "Matrix Market",
    ),
    "a.vcf.gz": (gzip.compress(b"##fileformat=VCFv4.2\n#CHROM\tPOS\n1\t5\n"), "VCF"),
    "a.hdr": (b"ENVI\nsamples = 3\nlines = 2\n", "ENVI header"),
    "a.img": (DATA.astype("f4").tobytes(), "ENVI image"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_format_is_named(name):
    for each in (name, "a.hdr")[: 1 + (name == "a.img")]:
        Path(each).write_bytes(FOREIGN[each][0])
    for options in ({}, {"delimiter": " ", "skip_rows": 2}):
        with pytest.raises(InputError, match=f"is an? {FOREIGN[name][1]}") as refusal:
            streampca.fit(name, **options)
        assert not any(word in str(refusal.value) for word in ("delimiter", "encoding"))


def test_a_swmr_file_whose_writer_died():
    dying = (
        "import h5py, os; file = h5py.File('a.h5', 'w', libver='latest'); "
        "file['X'] = [[1, 2]] * 3; file.swmr_mode = True; os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dying], check=True)
    with pytest.raises(InputError, match="If it has died, clear the mark with h5clear -s"):
        streampca.fit("a.h5")


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are any bytes")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_path_that_is_not_utf_8(suffix):
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    frame = pd.DataFrame(DATA, columns=list("abcd")).assign(key=range(30))
    getattr(frame, f"to_{suffix}")("table")
    Path("table").rename(folder / f"{folder}.{suffix}")
    result = invoke(
        f"reduce {folder}/{folder}.{suffix} -k 4 --id-column key -o {folder}/s.{suffix}"
    )
    assert (result.exit_code, "caf\\udce9" in result.stdout) == (0, True)
    assert_exact(streampca.load(folder / "s.model.h5"), DATA)


@pytest.mark.parametrize(
    "line", ["fit {} -o m.h5", "fit a.npy -o {}", "fit a.npy -o {}/m.h5", "inspect {}", "run {}"]
)
def test_a_path_that_is_too_long(line):
    write_npy("a.npy", DATA)
    result = invoke(line.format("x" * 300 + ".h5"))
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("folder", ["~x", "~root", "@at"])
def test_a_job_in_a_folder_whose_name_starts_like_something_else(folder, monkeypatch):
    Path(folder).mkdir()
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        configure(), deliver(0)
    assert succeed(f"run ./{folder}/job.toml")["rows"] == 600
    assert Path(folder, "out/scores/day-0.zarr").exists()


def test_a_job_file_that_nests_without_end():
    Path("job.toml").write_text("inputs = " + "[" * 5000 + "]" * 5000)
    assert invoke("run job.toml").exit_code == 2


def test_terminal_escapes_in_names_are_spelt_out():
    path = write_hdf5("a\x1b[2J.h5", DATA, "\x1b]0;title\x07")
    for line in (f"inspect {path}", f"fit {path} -o m.h5 --dry-run", f"fit {path} -d Y -o m.h5"):
        told = invoke(line).output
        assert ("\\x1b]0;title\\x07" in told, "\x1b" in told) == (True, False)
    with pytest.raises(InputError, match=r"a\\x1b\[2J"):
        streampca.fit(path, dataset="Y")


@pytest.mark.parametrize("home", ["lake", "_lake", "memory://hidden/lake"])
def test_wildcards_pass_over_hidden_names(home):
    for name in ("a.npy", "_b.npy", ".a.npy", "_temporary/0/a.npy", ".trash/a.npy", "_SUCCESS"):
        with fsspec.open(f"{home}/{name}", "wb") as file:
            np.save(file, DATA)
    rows = {"**/*.npy": 60, "*.npy": 60, "_temporary/*/*.npy": 30, "_t*/*/*.npy": 30, "[a_]*": 60}
    assert {each: streampca.fit(f"{home}/{each}").rows for each in rows} == rows


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_booleans_as_pandas_stores_them_in_hdf5(layout):
    frame = pd.DataFrame(DATA, columns=list("abcd")).assign(flag=DATA[:, 0] > 0)
    frame.to_hdf("a.h5", key="frame", format=layout)
    assert_exact(streampca.fit("a.h5"), frame.to_numpy("f8"))
    assert_exact(streampca.fit("a.h5", row_mask="flag"), DATA[frame["flag"]])


@pytest.mark.parametrize("kind", ["create_array", "create_carray"])
def test_arrays_of_booleans_as_pytables_stores_them(kind):
    kept = np.arange(30) % 3 > 0
    with tables.open_file("a.h5", "w") as file:
        getattr(file, kind)("/", "X", obj=DATA > 0), getattr(file, kind)("/", "kept", obj=kept)
    assert_exact(streampca.fit("a.h5", row_mask="kept"), (DATA > 0)[kept])
