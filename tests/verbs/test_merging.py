import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from streampca.verbs import merging
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    bits,
    invoke,
    noting,
    sample,
    succeed,
    write_hdf5,
    write_npy,
)

DATA = sample(9001, 6, offset=1e9)


def test_merged_models_equal_one_fit_and_need_no_data(tmp_path):
    for name, block in zip("abc", np.split(DATA, [10, 5000]), strict=True):
        streampca.fit(write_npy(f"{name}.npy", block), n_components=2, output=f"{name}.h5")
        (tmp_path / f"{name}.npy").unlink()
    summary = succeed("merge a.h5 b.h5 c.h5 -k 4 -o all.h5")
    assert (summary["rows"], summary["rows_read"], summary["n_components"]) == (9001, 0, 4)
    merged = streampca.load("all.h5")
    assert_exact(merged, DATA)
    assert [origin.stop for origin in merged.inputs] == [10, 4990, 4001]


def test_moments_that_are_damaged_or_replaced_meanwhile_are_refused():
    for name, block in zip("abc", np.split(DATA, [3000, 5000]), strict=True):
        streampca.fit(block, f"{name}.h5", n_components=2)
    with h5py.File("a.h5", "r+") as file:
        file["moments"].attrs["count"] += 1
    with pytest.raises(InputError, match=r"a\.h5 is damaged.*not that of its moments"):
        streampca.merge(["a.h5", "b.h5"])
    with (
        before_call(merging, "_pooled", 1, lambda: shutil.copy("b.h5", "c.h5")),
        pytest.raises(InputError, match=r"c\.h5 was replaced"),
    ):
        streampca.merge(["b.h5", "c.h5"])


def test_one_model_is_solved_again_keeping_the_options_not_given():
    model = streampca.fit(DATA, n_components=2, standardize=True, whiten=True)
    before = bits(model)
    again = streampca.merge(model, whiten=False, ddof=0)
    expected = streampca.fit(DATA, n_components=2, standardize=True, ddof=0)
    assert again.options == expected.options
    assert bits(again) == bits(expected)
    streampca.merge([streampca.fit(DATA + 1, standardize=True, whiten=True), model])
    assert bits(model) == before


def test_what_merge_refuses():
    model = streampca.fit(write_npy("a.npy", DATA))
    shutil.copy("a.npy", "copy.npy")
    with_gap = DATA.copy()
    with_gap[:, 0] = np.nan
    with noting("1 column missing in every row"):
        masked = streampca.fit(with_gap)
    for other, message in [
        (streampca.fit(DATA[:, :5]), "5 columns, but model 0 of the list has 6"),
        (masked, "left out different columns"),
        (streampca.fit("./a.npy", n_components=1), r"rows 0 to 9000 of .*a\.npy"),
        (streampca.fit("copy.npy", n_components=2), "the same rows"),
        (streampca.fit(DATA[:9], standardize=True), "differ in standardize"),
        (replace(streampca.fit(DATA[:9]), moments=None), "holds no moments"),
    ]:
        with pytest.raises(InputError, match=message):
            streampca.merge([model, other])


@pytest.fixture
def _shards():
    write_hdf5("day-1.h5", DATA[:2000], chunks=(700, 6), compression="gzip")
    write_hdf5("day-2.h5", DATA[2000:], chunks=(5000, 1), compression="gzip")
    for index in range(4):
        summary = succeed(f"fit day-*.h5 --shard {index}/4 -k 3 -o shard-{index}.h5")
        assert summary["rows_read"] in (2250, 2251)


@pytest.mark.usefixtures("_shards")
def test_shards_make_up_the_whole_job_in_any_order():
    merged = streampca.merge("shard-*.h5")
    assert_exact(merged, DATA)
    assert bits(streampca.merge([f"shard-{index}.h5" for index in (2, 0, 3, 1)])) == bits(merged)


@pytest.mark.usefixtures("_shards")
def test_merge_names_shards_that_are_missing_or_given_twice():
    result = invoke("merge shard-0.h5 shard-2.h5 shard-2.h5 -o all.h5")
    assert result.exit_code == 2
    assert "missing: 1/4, 3/4; given twice: 2/4" in result.stderr


@pytest.mark.usefixtures("_shards")
def test_an_input_that_changed_between_shards_is_refused():
    write_hdf5("day-2.h5", [1], "note")
    succeed("fit day-*.h5 --shard 3/4 -k 3 -o shard-3.h5 --overwrite")
    with pytest.raises(InputError, match="An input changed between"):
        streampca.merge("shard-*.h5")


def test_rows_added_to_a_file_that_only_one_shard_reads_are_noticed():
    for index in range(4):
        write_npy(f"part-{index}.npy", DATA[100 * index : 100 * index + 100])
    succeed("fit part-*.npy --shard 0/2 -o first.h5")
    write_npy("part-3.npy", DATA[300:500])
    succeed("fit part-*.npy --shard 1/2 -o second.h5")
    assert "An input changed between" in invoke("merge first.h5 second.h5 -o all.h5").stderr


@pytest.mark.parametrize(
    "options", [{}, {"missing": "drop-columns"}, {"regress_out": "t"}, {"column_weights": True}]
)
def test_named_columns_are_matched_in_any_order(options):
    frame = pd.DataFrame(sample(90, 6, offset=50), columns=list("abcdet"))
    frame.loc[70, "b"] = np.nan if "missing" in options else 49.0
    weights = pd.Series(np.arange(1.0, 7), frame.columns)

    def fit(part):
        weighing = {"column_weights": weights[part.columns]} if "column_weights" in options else {}
        return streampca.fit(part, **options | weighing)

    parts = frame[:30], frame[30:60][list("tdbeca")], frame[60:][list("cabted")]
    merged, whole = streampca.merge(list(map(fit, parts))), fit(frame)
    assert merged.column_names == whole.column_names
    assert_close(merged.explained_variance, whole.explained_variance, rtol=1e-11)
    assert_close(merged.transform(parts[1]), whole.transform(parts[1]), atol=1e-10)
