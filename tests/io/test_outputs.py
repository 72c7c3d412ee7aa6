import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.core.labels.columns import Columns
from streampca.io.writers.writer import ChunkFiller, Headings, Layout, Written
from streampca.io.writers.zarr import ZarrWriter
from streampca.storage.targets import claim, target_named
from tests.helpers import (
    assert_close,
    contents,
    invoke,
    read_output,
    sample,
    spawn,
    succeed,
    write_npy,
)

DATA = sample(5000, 6, offset=3)
SUFFIXES = ["zarr", "h5", "npy", "parquet"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("stored", "asked", "written"),
    [("f8", None, "f8"), ("f4", None, "f4"), ("i8", None, "f4"), ("f8", np.float16, "f2")],
)
def test_scores_are_rounded_once_to_their_type(suffix, stored, asked, written):
    data = (DATA * 10).astype(stored)
    model = streampca.reduce(data, f"scores.{suffix}", n_components=2, dtype=asked)
    scores = read_output(f"scores.{suffix}")
    assert scores.dtype == written
    expected = (data - model.mean) @ model.components.T
    assert_close(scores, expected, rtol=np.finfo(written).eps, atol=1e-7)
    assert {path.name for path in Path().iterdir()} == {f"scores.{suffix}", "scores.model.h5"}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [1, 3])
def test_csv_holds_every_bit_of_scores_of_any_size(dtype, count):
    model, info = streampca.fit(DATA, n_components=count, center=False), np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 1e4, len(DATA))
    rows = DATA * sizes[:, None]
    rows[[0, 70, -1], 2], rows[9] = np.nan, 0
    for output in ("s.csv", "s.npy"):
        streampca.transform(model, rows, output, dtype=dtype, missing="drop")
    written = np.loadtxt("s.csv", dtype, delimiter=",", skiprows=1, ndmin=2)
    assert np.isnan(written).sum() == 3 * count
    assert np.array_equal(written, np.load("s.npy"), equal_nan=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_inverse_restores_the_rows(suffix):
    write_npy("data.npy", DATA)
    succeed(f"reduce data.npy -k 6 --standardize --whiten -o scores.{suffix} --model model.h5")
    succeed(f"inverse model.h5 scores.{suffix} -o restored.{suffix}")
    assert_close(read_output(f"restored.{suffix}", "data"), DATA, atol=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("suffix", "engine"), [("zarr", "zarr"), ("h5", "h5netcdf")])
def test_xarray_opens_the_scores(suffix, engine):
    model = streampca.reduce(DATA, f"scores.{suffix}", n_components=2)
    opened = xr.load_dataset(f"scores.{suffix}", engine=engine)
    assert (list(opened.data_vars), list(opened.coords)) == (["scores"], ["component", "pc"])
    assert opened["scores"].dims == ("row", "component")
    assert opened.attrs["model_id"] == model.id
    assert_close(opened["scores"], model.transform(DATA), atol=1e-12)


def test_zarr_scores_carry_a_checksum():
    streampca.reduce(DATA, "scores.zarr", n_components=2)
    with Path("scores.zarr/scores/c.0.0").open("r+b") as chunk:
        chunk.write(b"flip")
    with pytest.raises(ValueError, match="checksum"):
        read_output("scores.zarr")


@given(st.integers(1, 40), st.lists(st.integers(0, 60), max_size=8), st.booleans())
def test_each_chunk_is_written_once_wherever_tasks_end(tmp_path_factory, chunk_rows, cuts, write):
    layout = Layout(
        name="scores",
        column_dimension="component",
        shape=(60, 6),
        cells=(6,),
        samples=(60,),
        dtype=DATA.dtype,
        chunk_rows=chunk_rows,
        attributes={},
    )
    writer = ZarrWriter.create(
        target_named("scores.zarr"),
        tmp_path_factory.mktemp("work"),
        layout,
        Headings([], Columns(6)),
    )
    coordinator, stops = ChunkFiller(writer, 0), []
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 60], strict=True):
        task = ChunkFiller(writer, start, write)
        task.put(DATA[start:stop].view(layout.record)[:, 0])
        for handed in task.take_handed(last=True):
            if isinstance(handed, Written):
                coordinator.skip_to(handed.stop)
                stops.append(handed.stop)
            else:
                coordinator.put(handed)
                stops += [joined.stop for joined in coordinator.take_handed()]
    assert stops == [*range(chunk_rows, 60, chunk_rows), 60]
    np.testing.assert_array_equal(zarr.open_array(writer.store / "scores", mode="r"), DATA[:60])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_refusal_in_pass_2_leaves_the_previous_scores_and_model(suffix):
    streampca.reduce(DATA, f"scores.{suffix}", n_components=2)
    before = contents()
    with pytest.raises(streampca.InputError, match="float16 cannot hold"):
        streampca.reduce(
            DATA * 1e6, f"scores.{suffix}", n_components=3, dtype="float16", overwrite=True
        )
    assert contents() == before


@pytest.mark.parametrize("output", ["scores.zarr", "scores.h5", "scores.npy"])
@pytest.mark.parametrize("limit", [3000, 100_000])  # stops the model, or the scores
def test_a_write_that_the_system_refuses(output, limit):
    resource = pytest.importorskip("resource")
    write_npy("data.npy", DATA)
    line = f"reduce data.npy -k 6 -o {output} --overwrite"
    succeed(f"{line} --whiten")
    before = contents()
    failed = spawn(
        f"{line} --quiet",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert failed.returncode == 1
    assert failed.stderr.startswith("error: Writing")
    assert failed.stderr.count("\n") == 1
    assert {k: v for k, v in contents().items() if not k.startswith(".")} == before


def test_a_run_killed_between_the_two_renames_is_undone():
    write_npy("data.npy", DATA)
    succeed("reduce data.npy -k 2 -o scores.zarr")
    before = contents()
    Path(".scores.zarr.streampca/old").mkdir(parents=True)
    shutil.move("scores.zarr", ".scores.zarr.streampca/old")
    assert "already exists" in invoke("reduce data.npy -k 2 -o scores.zarr").stderr
    assert contents() == before


@pytest.mark.parametrize("held", ["scores.zarr", "scores.model.h5"])
def test_a_second_run_on_the_same_output_exits_with_4(held):
    write_npy("data.npy", DATA)
    with claim(target_named(held)) as work:
        second = spawn("reduce data.npy -k 2 -o scores.zarr")
        assert (second.returncode, work.is_dir()) == (4, True)
    assert f"Another run is writing {held}" in second.stderr
    assert list(contents()) == ["data.npy"]


def test_an_output_that_is_a_link_stays_one():
    Path("real.h5").touch()
    Path("link.h5").symlink_to("real.h5")
    streampca.fit(DATA, output="link.h5", overwrite=True)
    assert Path("link.h5").is_symlink()
    assert h5py.is_hdf5("real.h5")


def test_inverse_takes_float64_where_float32_would_round_the_variance_away():
    data = 10**9 + np.random.default_rng(0).integers(20, size=(100, 4), dtype="i4")
    model = streampca.reduce(data, "scores.npy", n_components=4)
    streampca.inverse(model, "scores.npy", "restored.npy")
    assert_close(np.load("restored.npy"), data, atol=1e-4)
