"""`{stem}` in the output's name."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from tests.helpers import (
    assert_close,
    contents,
    invoke,
    read_output,
    sample,
    succeed,
    write_hdf5,
    write_npy,
)

DATA = sample(9000, 6)
BLOCKS = dict(zip("abcd", np.split(DATA, [1, 1, 6000]), strict=True))


@pytest.fixture(autouse=True)
def _inputs():
    Path("in").mkdir()
    Path("out").mkdir()
    for stem, block in BLOCKS.items():
        write_npy(f"in/{stem}.npy", block)


def assert_scores(model_path, suffix, blocks=BLOCKS):
    model = streampca.load(model_path)
    for stem, block in blocks.items():
        scores = read_output(f"out/{stem}.{suffix}")
        assert_close(scores, model.transform(block), atol=1e-12)


@pytest.mark.parametrize("suffix", ["zarr", "h5", "npy", "parquet", "csv"])
def test_only_what_is_not_finished_is_written(suffix):
    succeed(f"reduce in/*.npy -k 2 -o out/{{stem}}.{suffix}")
    assert_scores("out/scores.model.h5", suffix)
    assert len(list(Path("out").iterdir())) == 5

    line = f"transform out/scores.model.h5 in/*.npy -o out/{{stem}}.{suffix}"
    write_npy("in/e.npy", DATA[:50])
    summary = succeed(line)
    assert (summary["outputs_skipped"], summary["rows_written"]) == (4, 50)

    changed = np.vstack([BLOCKS["d"][:-1], DATA[:1]])
    write_npy("in/d.npy", changed)
    os.utime("in/d.npy", (0, 0))  # as `rsync -a` would leave it
    before = contents("out")
    assert f"d.{suffix} already exists" in invoke(line).stderr
    assert contents("out") == before
    assert succeed(f"{line} --overwrite")["rows_written"] == 9050
    assert_scores("out/scores.model.h5", suffix, BLOCKS | {"d": changed})

    succeed("fit in/c.npy -k 2 -o other.h5")
    assert "already exists" in invoke(line.replace("out/scores.model.h5", "other.h5")).stderr


def test_npy_scores_of_a_model_that_differs_in_a_small_component_are_not_finished():
    data = (DATA[:, :2] * [1e7, 1]).astype("f4")
    models = [streampca.fit(data + np.float32([0, shift])) for shift in (0, 2)]
    streampca.transform(models[0], write_npy("x.npy", data), "out/{stem}.npy")
    with pytest.raises(streampca.InputError, match="already exists"):
        streampca.transform(models[1], "x.npy", "out/{stem}.npy")


def test_a_shard_written_to_a_single_output_is_pointed_out():
    succeed("fit in/*.npy -k 2 -o model.h5")
    (warning,) = succeed("transform model.h5 in/*.npy -o part.npy --shard 1/2")["warnings"]
    assert "holds only shard 1/2: 2 of 4 inputs" in warning


@pytest.mark.parametrize("shards", [3, 6])
def test_shards_divide_the_inputs(shards):
    succeed("fit in/*.npy -k 2 -o model.h5")
    lines = (
        f"transform model.h5 in/*.npy -o out/{{stem}}.zarr --shard {i}/{shards}"
        for i in range(shards)
    )
    outputs = [output for line in lines for output in succeed(line)["outputs"]]
    assert outputs == [f"out/{stem}.zarr" for stem in BLOCKS]
    assert_scores("model.h5", "zarr")


def test_what_is_refused():
    write_hdf5("in/a.h5", DATA)
    Path("out/c.npy").symlink_to("../in/c.npy")
    for line, message in [
        ("reduce out/c.npy -k 2 -o out/{stem}.npy --overwrite", "would change the input"),
        ("fit in/c.npy -o out/{stem}.h5", "one model"),
        ("reduce in/* -k 2 -o out/{stem}.zarr", "share the stem 'a'"),
        ("reduce in/*.npy -k 2 -o in/{stem}.npy --overwrite", "would change the input"),
        ("reduce in/*.npy -k 2 -o {stem}/scores.npy", "in a folder's name"),
    ]:
        result = invoke(line)
        assert result.exit_code == 2
        assert message in result.stderr


@pytest.mark.parametrize("is_altered", [False, True])
def test_outputs_that_were_copied_are_checked_before_they_are_skipped(is_altered):
    for at in range(2):
        np.save(f"part-{at}.npy", sample(30, 4, seed=at))
    succeed("reduce part-*.npy -k 2 -o new/first/{stem}.h5")
    if is_altered:
        with h5py.File("new/first/part-1.h5", "a") as file:
            file["scores"][7] = 0
    shutil.copytree("new/first", "copy", copy_function=shutil.copyfile)
    result = invoke("transform new/first/scores.model.h5 part-*.npy -o copy/{stem}.h5")
    assert result.exit_code == (2 if is_altered else 0)
    assert ("part-1.h5 already exists" if is_altered else "2 finished earlier") in result.output
