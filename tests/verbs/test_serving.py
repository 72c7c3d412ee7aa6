"""An exported transform gives the model's scores: in onnxruntime, and by plain arithmetic."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import streampca
from streampca import InputError
from tests.helpers import assert_close, invoke, sample, succeed

COUNTS, NEW = np.split(np.random.default_rng(0).poisson(np.exp(sample(120, 12))).astype("f8"), 2)
NEW[3] = 0
MODELS = {
    "plain": {},
    "whitened": {"standardize": True, "whiten": True, "columns": "2:9"},
    "rotated": {"rotate": "varimax", "column_weights": np.arange(12.0)},
    "cosine": {"normalize_l2": True, "center": False, "normalize_scores": True},
    "cells": {"normalize_total": "median", "log1p": True, "top_variable": 7},
    "filtered": {"normalize_total": 9, "where": "column_mean>1.05", "exclude": [2]},
    "clipped": {"standardize": True, "clip": 1},
    "snv": {"normalize": "snv"},
    "poisson": {"normalize": "poisson", "center": False},
    "pearson": {"normalize": "pearson"},
    "gaps": {"missing": "mean", "normalize_l2": True},
}


def served(path, rows):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (given,), (made,) = session.get_inputs(), session.get_outputs()
    return session.run([made.name], {given.name: rows})[0]


def about(path, key):
    return json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map[key])


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_the_scores(name):
    model, rows = streampca.fit(COUNTS, n_components=3, **MODELS[name]), NEW.copy()
    rows[5, 4] = np.nan if name == "gaps" else 1
    for dtype, bound in {"float32": 1e-6, "float64": 1e-13}.items():
        streampca.export(model, f"{dtype}.onnx", dtype=dtype)
        expected = model.transform(rows)
        places = about(f"{dtype}.onnx", "input_index")
        assert len(places) == 12 - (name == "filtered")
        found = served(f"{dtype}.onnx", rows[:, places].astype(dtype))
        assert found.dtype == dtype
        assert_close(found, expected, atol=bound * np.abs(expected).max())


@pytest.mark.parametrize("normalize", ["poisson", "pearson"])
def test_a_column_that_was_dropped_still_counts_in_the_totals(normalize):
    counts = COUNTS.copy()
    counts[7, 2] = np.nan
    model = streampca.fit(counts, n_components=3, normalize=normalize, missing="drop-columns")
    streampca.export(model, "model.onnx", dtype="float64")
    assert_close(served("model.onnx", NEW), model.transform(NEW), atol=1e-12)


def test_the_arrays_give_the_scores():
    model = streampca.fit(COUNTS, "model.h5", n_components=3, **MODELS["cosine"] | {"center": True})
    succeed("export model.h5 -o model.npz")
    arrays, rows = np.load("model.npz"), NEW[4:] / np.linalg.norm(NEW[4:], axis=1, keepdims=True)
    flags = [arrays[name] for name in ("log1p", "normalize_l2", "normalize_scores", "model_id")]
    assert flags == [False, True, True, model.id]
    scores = (rows[:, arrays["columns"]] - arrays["mean"]) @ arrays["matrix"] + arrays["bias"]
    expected = model.transform(NEW[4:])
    assert_close(scores / np.linalg.norm(scores, axis=1, keepdims=True), expected, atol=1e-14)


def test_a_table_is_served_by_its_selected_columns_and_in_float64_if_it_needs_that():
    table = pd.DataFrame(sample(50, 4, offset=1e7), columns=list("abcd")).assign(name="x")
    model = streampca.fit(table, "model.h5", n_components=2, columns="d,a,b")
    assert succeed("export model.h5 -o model.onnx")["dtype"] == "float64"
    rows = table[about("model.onnx", "input_names")].to_numpy()
    assert_close(served("model.onnx", rows), model.transform(table), atol=1e-8)


def test_a_model_that_needs_labels_is_refused():
    streampca.fit(COUNTS, "model.h5", n_components=2, center_by=np.arange(60) % 2)
    assert "no function of a row's values" in invoke("export model.h5 -o model.onnx").stderr


@pytest.mark.parametrize("name", ["plain", "whitened", "rotated", "cosine"])
def test_a_flipped_model_has_the_other_sign(name):
    model, signs = streampca.fit(COUNTS, n_components=3, **MODELS[name]), [-1, 1, -1]
    model.flipped(1, 3).save("flipped.h5")
    flipped = streampca.load("flipped.h5")
    assert_close(flipped.transform(NEW), model.transform(NEW) * signs, atol=1e-14)
    assert_close(flipped.loadings(), model.loadings() * signs, atol=1e-15)
    assert flipped.id != model.id == flipped.flipped(3, 1).id
    with pytest.raises(InputError, match="from 1 to 3"):
        model.flipped(0)
