"""`recall` matches a brute-force search, and scores and models are fit for an index."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    at_the_least_budget,
    invoke,
    read_output,
    sample,
    succeed,
    write_hdf5,
    write_npy,
)


def nearest(rows, queries, metric):
    if metric == "inner_product":
        far = -rows[queries] @ rows.T
    else:
        far = cdist(rows[queries], rows, "cosine" if metric == "cosine" else "euclidean")
    far[range(len(queries)), queries] = np.inf
    return np.argsort(far, kind="stable")[:, :10]


def brute_force(rows, scores, ladder, queries=None, unit=False):
    queries, found = np.arange(len(rows)) if queries is None else queries, []
    for count in ladder:
        own = scores[:, :count]
        own = own / np.linalg.norm(own, axis=1, keepdims=True) if unit else own
        found.append({"n_components": count})
        for metric in ("cosine", "inner_product", "distance"):
            pairs = zip(nearest(rows, queries, metric), nearest(own, queries, metric), strict=True)
            found[-1][metric] = pytest.approx(
                np.mean([len({*a} & {*b}) for a, b in pairs]) / 10, rel=0, abs=1e-12
            )
    return found


def unit_rows(values):
    return values / np.linalg.norm(values, axis=1, keepdims=True)


@pytest.mark.usefixtures("small_tiles", "each_kernel")
@pytest.mark.parametrize(
    "flags", ["", "--no-center", "--standardize --whiten", "--normalize-scores"]
)
def test_recall_matches_a_brute_force_search(flags, monkeypatch):
    monkeypatch.setattr(SIZES, "shortest_search_segment", 1)
    write_hdf5("data.h5", data := sample(900, 12, offset=0.3), chunks=(70, 12))
    succeed(f"fit data.h5 -k 6 {flags} -o model.h5")
    found = succeed("recall model.h5 data.h5 --queries 50 --seed 4")
    scores = streampca.load("model.h5").transform(data, normalize_scores=False)
    queries = np.random.default_rng(4).choice(900, 50, replace=False)
    assert found["recall"] == brute_force(data, scores, (1, 2, 4, 6), queries, "scores" in flags)
    assert (found["rows"], found["queries"]) == (900, 50)
    assert (
        succeed("recall model.h5 data.h5 --queries 50 --seed 4 --workers 1")["recall"]
        == found["recall"]
    )


def test_centring_costs_neighbours_with_every_component_and_a_warning_says_so():
    data = unit_rows(sample(300, 8, offset=0.5))
    data[100:130] = data[7]  # duplicates tie alike in both searches
    with pytest.warns(streampca.StreamPCAWarning, match="fit with --no-center"):
        centred = streampca.recall(streampca.fit(data), data)["recall"][-1]
    assert centred["inner_product"] < 0.9
    assert centred["distance"] == 1
    uncentred = streampca.recall(streampca.fit(data, center=False), data)["recall"][-1]
    assert uncentred == {"n_components": 8, "cosine": 1, "inner_product": 1, "distance": 1}


def test_rows_that_tie_are_as_good_as_one_another():
    bits = (np.random.default_rng(0).random((300, 12)) < 0.3) * 1.0
    found = streampca.recall(streampca.fit(bits, center=False), bits)["recall"][-1]
    assert found == {"n_components": 12, "cosine": 1, "inner_product": 1, "distance": 1}


def test_only_rows_with_scores_are_searched_as_they_are_prepared():
    counts = np.random.default_rng(0).gamma(1, size=(200, 30)) * (sample(200, 30) > 0)
    mask = np.arange(200) % 4 > 0
    model = streampca.fit(counts, n_components=4, log1p=True, center=False)
    counts[1, 2] = np.nan
    found = streampca.recall(model, scipy.sparse.csr_array(counts), row_mask=mask, missing="drop")
    mask[1] = False
    assert (found["rows"], found["queries"], found["rows_left_out"]) == (149, 149, 51)
    assert found["recall"] == brute_force(
        np.log1p(counts[mask]), model.transform(counts[mask]), (1, 2, 4)
    )
    with pytest.raises(InputError, match="row 1, column 2"):
        streampca.recall(model, counts, queries=3)
    with pytest.raises(InputError, match="Give more rows"):
        streampca.recall(model, counts[2:13])


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("flags", ["", "--dtype float32", "--diagnostics"])
def test_normalized_scores_are_repeated_and_never_restored(flags):
    write_npy("data.npy", data := sample(300, 6))
    plain = streampca.fit(data, "plain.h5", n_components=3)
    expected, atol = unit_rows(plain.transform(data)), 1e-7 if "32" in flags else 1e-14
    succeed(f"reduce data.npy -k 3 --normalize-scores {flags} -o s.h5")
    succeed(f"transform s.model.h5 data.npy {flags} -o again.zarr")
    succeed(f"transform plain.h5 data.npy --normalize-scores {flags} -o asked.parquet")
    for name in ("s.h5", "again.zarr", "asked.parquet"):
        assert_close(read_output(name)[:, :3], expected, atol=atol)
    model = streampca.load("s.model.h5")
    for _ in range(2):  # the second goes straight to the kernel
        assert_close(model.transform(data), expected, atol=1e-14)
    assert_close(model.diagnostics(data).spe, plain.diagnostics(data).spe)
    for line in ("s.model.h5 s.h5", "plain.h5 asked.parquet"):
        assert "cannot be restored" in invoke(f"inverse {line} -o back.npy").stderr
    succeed("transform s.model.h5 data.npy --no-normalize-scores -o whole.h5")
    succeed("inverse s.model.h5 whole.h5 -o back.npy")
    assert_close(model.inverse_transform(plain.transform(data)), np.load("back.npy"))
    with pytest.raises(InputError, match="cannot be restored"):
        plain.inverse_transform(expected)
    with pytest.raises(InputError, match="no matrix and bias"):
        model.affine()


def test_a_model_without_its_moments_scores_alike():
    write_npy("data.npy", data := sample(400, 200))
    model = streampca.fit(data, "whole.h5", n_components=4)
    model.save("saved.h5", moments=False)
    succeed("fit data.npy -k 4 --no-moments -o fitted.h5")
    succeed("merge whole.h5 --no-moments -o merged.h5")
    for name in ("saved.h5", "fitted.h5", "merged.h5"):
        with h5py.File(name) as file:
            assert "moments" not in file
        assert Path(name).stat().st_size < Path("whole.h5").stat().st_size / 4
        assert streampca.load(name).id == model.id
        assert "holds no moments" in invoke(f"merge {name} -o again.h5").stderr
    assert model.moments is not None
    assert "nothing to merge" in invoke("fit data.npy --shard 0/2 --no-moments -o m.h5").stderr


@pytest.mark.slow
def test_varimax_unfolding_and_recall_keep_to_the_plan():
    write_npy("wide.npy", np.random.default_rng(0).normal(size=(40, 200_000)) ** 3)
    at_the_least_budget("fit wide.npy -k 12 --rotate varimax -o m.h5")
    write_npy("cube.npy", sample(3 * 1009, 1500).reshape(3, 1009, 1500))
    succeed("reduce cube.npy --sample-axes 0,1 -k 4 -o s.h5")
    at_the_least_budget("inverse s.model.h5 s.h5 --unfold -o back.zarr")
    write_npy("tall.npy", sample(140_000, 64, dtype="f4"))
    succeed("fit tall.npy -o tall.h5")
    at_the_least_budget("recall tall.h5 tall.npy", "")
