"""Models, finished outputs and checkpoints are checked before they are trusted."""

import os
import shutil
import stat
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from streampca import InputError
from streampca.engine.passes.summing import MergeTree
from streampca.engine.runner import Runner
from streampca.scoring import destination
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    doubting,
    noting,
    sample,
    succeed,
    write_npy,
)

pytestmark = pytest.mark.filterwarnings("ignore:Left out for gaps")

DATA = sample(300, 4, offset=100)


def test_a_flipped_bit_in_a_chunk_index_never_changes_a_result():
    model = streampca.fit(DATA, "good.h5", n_components=2)
    good, refused = Path("good.h5").read_bytes(), 0
    trees = [at for at in range(len(good)) if good.startswith(b"TREE", at)]
    random = np.random.default_rng(0)
    for place in np.repeat(trees, 12) + random.integers(4, 96, 12 * len(trees)):
        bad = bytearray(good)
        bad[place] ^= 1 << random.integers(8)
        Path("bad.h5").write_bytes(bad)
        try:
            found = streampca.load("bad.h5")
        except InputError:
            refused += 1
            continue
        for name in ("mean_remainder", "data_mean", "spectrum", "explained_variance", "id"):
            np.testing.assert_array_equal(getattr(found, name), getattr(model, name))
        np.testing.assert_array_equal(found.moments.gram, model.moments.gram)
    assert refused > len(trees)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mean", np.zeros(4)),
        ("mean", DATA[0, :3]),
        ("data_mean", [1.0]),
        ("moments/gram", np.eye(3)),
    ],
)
def test_an_edited_model_is_refused(name, values):
    streampca.fit(DATA, "model.h5")
    with h5py.File("model.h5", "a") as file:
        del file[name]
        file[name] = values
    with pytest.raises(InputError, match="is damaged"):
        streampca.load("model.h5")


def test_a_model_that_is_changed_in_python_is_saved_under_a_new_id():
    model = streampca.fit(DATA)
    before, scores = model.id, model.transform(DATA)
    model.components[0] *= -1
    model.save("model.h5")
    assert streampca.load("model.h5").id == model.id != before
    assert_close(streampca.load("model.h5").transform(DATA), scores * [-1, 1, 1, 1], atol=1e-13)


@pytest.fixture(params=["npy", "csv"])
def scored(request):
    """Return the line that scores a file whose first rows have gaps, and its output."""
    gappy = DATA.copy()
    gappy[:20, 0] = np.nan
    write_npy("day.npy", gappy)
    for name, rows in (("old.h5", DATA), ("new.h5", DATA[:, ::-1])):
        streampca.fit(rows, name, n_components=2, missing="drop")
    time.sleep(0.01)  # so that the scores are newer, however coarse the clock
    line = f"transform old.h5 day.npy -o {{stem}}-s.{request.param}"
    succeed(line)
    return line, Path(f"day-s.{request.param}")


def without_its_stamp(path):
    Path(shutil.copyfile(path, "copy")).replace(path)


@pytest.mark.parametrize("is_stamped", [True, False])
def test_scores_count_as_finished_only_on_evidence(scored, is_stamped):
    line, output = scored
    if not is_stamped:
        without_its_stamp(output)
    for other in (line.replace("old", "new"), f"{line} --missing mean"):
        with pytest.raises(AssertionError, match="already exists"):
            succeed(other)
    assert succeed(line)["outputs_skipped"] == 1
    if os.listxattr(output):  # where the disk has them, the rows are compared only once
        with before_call(destination, "mapped_tiles", 1, pytest.fail, optional=True):
            assert succeed(line)["outputs_skipped"] == 1


@pytest.mark.parametrize("cut", ["a digit", "a line"])
def test_scores_that_are_cut_short_are_not_finished(scored, cut):
    line, output = scored
    whole = output.read_bytes()
    output.write_bytes(whole[:-2] if cut == "a digit" else whole[: whole.rindex(b"\n", 0, -1) + 1])
    with pytest.raises(AssertionError, match="already exists"):
        succeed(line)


def rewrite_keeping_the_time(data):
    before = Path("data.npy").stat()
    time.sleep(0.01)
    with Path("data.npy").open("r+b") as file:
        np.save(file, data)
    os.utime("data.npy", ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_input_that_is_rewritten_between_the_passes():
    write_npy("data.npy", DATA)
    rewriting = before_call(Runner, "map", 1, lambda: rewrite_keeping_the_time(DATA + 1))
    with rewriting, pytest.raises(InputError, match=r"data\.npy changed while"):
        streampca.reduce("data.npy", "scores.npy", n_components=2)
    assert os.listdir() == ["data.npy"]  # noqa: PTH208


def test_an_input_that_is_rewritten_before_a_resume(small_tiles):
    def interrupt():
        raise KeyboardInterrupt

    write_npy("data.npy", data := sample(1000, 4))
    with before_call(MergeTree, "add", 3, interrupt), pytest.raises(KeyboardInterrupt):
        streampca.fit("data.npy", "model.h5")
    data[100] += 50
    rewrite_keeping_the_time(data)
    with noting("belongs to other inputs"):
        assert_exact(streampca.fit("data.npy", "model.h5"), data)


@pytest.mark.parametrize("name", ["scores.npy", "scores.model.h5"])
def test_a_file_that_takes_an_output_s_name_during_the_run_is_kept(name):
    write_npy("data.npy", DATA)
    appearing = before_call(Runner, "map", 1, lambda: Path(name).write_text("mine"))
    with appearing, pytest.raises(InputError, match=f"{name} already exists"):
        streampca.reduce("data.npy", "scores.npy", n_components=2)
    assert Path(name).read_text() == "mine"
    assert [each.name for each in Path().glob("scores*")] == [name]
    model = streampca.reduce("data.npy", "scores.npy", n_components=2, overwrite=True)
    assert_close(np.load("scores.npy"), model.transform(DATA), atol=1e-13)


@pytest.mark.parametrize(("name", "mode"), [("s.npy", 0o600), ("s.zarr", 0o700)])
def test_overwriting_keeps_the_mode(name, mode):
    streampca.reduce(DATA, name, n_components=2)
    Path(name).chmod(mode)
    streampca.reduce(DATA, name, n_components=1, overwrite=True)
    assert stat.S_IMODE(Path(name).stat().st_mode) == mode


def test_a_model_that_is_named_like_a_table():
    with pytest.raises(InputError, match=r"a model is HDF5.*streampca export"):
        streampca.fit(DATA, "loadings.csv")
    assert not Path("loadings.csv").exists()


def test_scores_too_small_for_their_type():
    with doubting("float16 rounds coarsely or to zero"):
        streampca.reduce(DATA * 1e-9, "a.npy", n_components=2, dtype="float16")
    streampca.reduce(DATA * 1e-9, "b.npy", n_components=2, dtype="float32")


def test_a_gap_in_a_row_of_no_weight_gives_that_row_no_scores():
    data, weights = DATA.copy(), np.ones(300)
    data[7, 1], weights[[7, 8]] = np.nan, 0
    streampca.reduce(data, "s.npy", n_components=2, weights=weights, missing="drop-columns")
    assert np.flatnonzero(np.isnan(np.load("s.npy")).all(axis=1)).tolist() == [7]


@pytest.mark.parametrize("change", ["nothing", "the output", "the input"])
@pytest.mark.parametrize("suffix", ["h5", "zarr", "parquet"])
def test_scores_with_the_right_ids_are_compared_once_anything_is_touched(suffix, change):
    streampca.fit(write_npy("data.npy", DATA), "model.h5", n_components=2)
    time.sleep(0.01)
    succeed(line := f"transform model.h5 data.npy -o {{stem}}-s.{suffix} --diagnostics")
    output = Path(f"data-s.{suffix}")
    if not os.listxattr(output):
        pytest.skip("This disk has no extended attributes.")
    file = output if output.is_file() else output / "scores/c.0.0"
    content = file.read_bytes()
    if change == "the input":
        rewrite_keeping_the_time(DATA[::-1])
    elif change == "the output":
        first = streampca.load("model.h5").transform(DATA)[0, 0].tobytes()
        time.sleep(0.01)
        file.write_bytes(content.replace(first, bytes(8)) if first in content else content[:99])
    else:
        time.sleep(0.01)
        file.write_bytes(content)
        assert succeed(line)["outputs_skipped"] == 1
        return
    with pytest.raises(AssertionError, match="already exists"):
        succeed(line)
