"""Each doubt about options and numbers is provoked, and its own words give the right result."""

import json
import os
import re
import shutil
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca import InputError
from tests import makers
from tests.fitting.test_regression import residuals
from tests.helpers import (
    ROOT,
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    invoke,
    reference,
    sample,
    scores_of,
    succeed,
)

ROWS = sample(120, 4)
BATCH = np.arange(120) % 3
COUNTS = np.random.default_rng(0).poisson(np.arange(5, 13), (120, 8)).astype("f8")


def table(rows=ROWS, path="t.parquet", **labels):
    pd.DataFrame(rows).add_prefix("c").assign(**labels).to_parquet(path)
    return path


def remedy(line, name, pattern):
    """Run a command that must stop at just this doubt, and return the words that settle it."""
    result = invoke(f"{line} --json --quiet")
    (doubt,) = json.loads(result.stdout)["doubts"]
    assert (result.exit_code, doubt["name"]) == (2, name)
    return re.search(pattern, doubt["message"])[0].replace("'", "")


def quietly(line):
    result = invoke(f"{line} --quiet --overwrite")
    assert (result.exit_code, result.stderr) == (0, "")


def fitted(arguments):
    quietly(f"fit {arguments} -o settled.h5")
    return streampca.load("settled.h5")


def asked(arguments, name, pattern):
    return remedy(f"fit {arguments} -o m.h5", name, pattern)


def test_a_dataset_that_names_nothing():
    np.save("a.npy", ROWS)
    asked("a.npy -d X", "idle-options", "Drop it")
    assert_exact(fitted("a.npy"), ROWS)
    words = asked(f"{table()} -d c1", "idle-options", "--columns")
    assert_exact(fitted(f"t.parquet {words} c1"), ROWS[:, 1:2])


def test_an_option_that_a_stream_passes_over():
    blocks = [ROWS[:60].T, ROWS[60:].T]
    with pytest.raises(InputError, match=r"does nothing to a stream\. Give a list"):
        streampca.fit(iter(blocks), sample_axes=1)
    assert_exact(streampca.fit(blocks, sample_axes=1), ROWS)


def test_a_range_of_places_among_wavelengths():
    rows = sample(50, 40)
    pd.DataFrame(rows, columns=range(10, 50)).to_csv("a.csv", index=False)
    words = asked("a.csv --header --columns 20:30", "places", "--where '.*?'")
    words = words.replace("LOW", "20").replace("HIGH", "30")
    assert_exact(fitted(f"a.csv --header {words}"), rows[:, 10:21])


def test_values_that_differ_only_in_case():
    sites = np.array(["north", "south", "test"])[BATCH]
    asked(f"{table(site=sites)} --where site!=Test", "spellings", "Spell it as they do")
    assert_exact(fitted("t.parquet --where site!=test"), ROWS[BATCH < 2])
    mixed = np.where(np.arange(120) < 30, np.char.title(sites), sites)
    asked(f"{table(site=mixed)} --center-by site", "spellings", "spell them alike")
    model = fitted(f"{table(site=sites)} --center-by site")
    assert_exact(model, residuals(ROWS, {"site": sites}))


def test_areas_as_column_weights():
    areas = np.array([1.0, 2, 3, 9])
    labels = {
        "area": ("cell", areas, {"units": "m2"}),
        "root_of_area": ("cell", areas**0.5, {"units": "m"}),
    }
    xr.Dataset({"v": (("row", "cell"), ROWS)}, labels).to_netcdf("a.nc")
    asked("a.nc -d v --column-weights area", "areas", "square roots of the areas")
    assert_exact(fitted("a.nc -d v --column-weights root_of_area"), ROWS * areas**0.5)


def test_weights_whose_scale_matters():
    flags, weights = "--weights w --ddof 0 --normalize pearson", (BATCH + 1) / 1000
    asked(f"{table(COUNTS, w=weights)} {flags}", "weights", "scale them to a mean of 1")
    model = fitted(f"{table(COUNTS, w=weights / weights.mean())} {flags}")
    counts = COUNTS.repeat(BATCH + 1, axis=0)
    means = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    expected = reference((counts - means) / np.sqrt(means + means**2 / 100), ddof=0)[0]
    assert_close(model.explained_variance, expected, atol=1e-12)


def test_a_covariate_of_numbers_as_text():
    doses = np.array(["0.5", "1.5", "4.5", "unknown"])[np.arange(120) % 4]
    line, known = f"{table(dose=doses)} --regress-out dose", doses != "unknown"
    words = asked(line, "text-among-numbers", "--regress-out 'C.*?'")
    assert_exact(fitted(f"t.parquet {words}"), residuals(ROWS, {"dose": doses}))
    words = asked(f"{line} --where dose!=unknown", "text-among-numbers", "--regress-out 'I.*?TEXT'")
    words = re.sub(",.* with", "", words).replace("TEXT", "unknown")
    expected = residuals(ROWS[known], {"dose": doses[known].astype(float)})
    assert_exact(fitted(f"t.parquet {words}"), expected)


@pytest.mark.parametrize("labels", [BATCH.astype(str), pd.Categorical(BATCH / 2)])
def test_numbers_that_plainly_name_groups(labels):
    model = streampca.fit(pd.DataFrame(ROWS).assign(g=labels), regress_out="g")
    assert_exact(model, residuals(ROWS, {"g": BATCH.astype(str)}))


def test_covariates_that_add_nothing():
    years = np.linspace(2000, 2010, 120)
    line = f"{table(y=years, twice=2 * years)} --columns 0:4 --regress-out y"
    asked(f"{line},twice", "idle-covariates", "passes over twice.*leave them out")
    assert_exact(fitted(line), residuals(ROWS, {"y": years}))


def test_ranking_logged_values():
    cells = makers.annotated(np.log1p(COUNTS))
    cells.layers["counts"], cells.uns["log1p"] = COUNTS, {"base": None}
    cells.write_h5ad("cells.h5ad")
    words = asked("cells.h5ad --top-variable 4", "ranked-logged", "--log1p.*layers/counts")
    flags = " ".join(re.findall(r"--\w+|layers/counts", words))
    model = fitted(f"cells.h5ad --top-variable 4 {flags}")
    assert model.options["ranked_by"] == "dispersion"
    assert_exact(model, np.log1p(COUNTS)[:, model.column_index])


def test_em_after_row_totals():
    gappy = COUNTS.copy()
    gappy[::10, 2] = np.nan
    line = f"{table(gappy)} -k 2 --normalize-total 100"
    words = asked(f"{line} --missing em --max-passes 999", "em-bias", "--missing drop")
    whole = np.delete(COUNTS, slice(None, None, 10), axis=0)
    assert_exact(fitted(f"{line} {words}"), 100 * whole / whole.sum(axis=1, keepdims=True))


def with_one_factor():
    random = np.random.default_rng(0)
    return np.outer(random.normal(size=400), [5, 4, 3, 2]) + 0.01 * random.normal(size=(400, 4))


def test_em_beside_absent_columns():
    rows, flags = with_one_factor(), "-k 1 --missing em --max-passes 999"
    line = f"{table(rows[:300], 'a.parquet')} {table(rows[300:, :3], 'b.parquet')} {flags}"
    asked(f"{line} --absent-columns mean", "em-bias", "add the columns as gaps")
    table(rows[300:, :3], "b.parquet", c3=np.nan)
    assert_close(fitted(line).explained_variance, reference(rows)[0][:1], rtol=1e-4)


def test_em_that_stops_short():
    rows = with_one_factor()
    gappy = np.where(np.random.default_rng(1).random(rows.shape) < 0.05, np.nan, rows)
    line = f"{table(gappy)} -k 1 --missing em"
    words = asked(f"{line} --max-passes 2", "unconverged", "--max-passes")
    assert_close(fitted(f"{line} {words} 99").explained_variance, reference(rows)[0][:1], rtol=1e-4)


def test_a_solver_that_stops_short():
    np.save("a.npy", rows := np.random.default_rng(0).normal(size=(400, 300)))
    line = "a.npy -k 3 --solver iterative"
    words = asked(f"{line} --max-passes 2", "unconverged", "--max-passes")
    assert_exact(fitted(f"{line} {words} 99"), rows, 1e-8)


@pytest.mark.filterwarnings("ignore:Rounding leaves")
def test_components_that_the_first_hides_from_the_solver():
    rows = np.random.default_rng(0).normal(size=(2000, 200)) * np.r_[3e6, np.ones(199)]
    np.save("a.npy", rows)
    words = asked("a.npy -k 5 --solver iterative", "unconverged", "--solver exact")
    assert_close(
        fitted(f"a.npy -k 5 {words}").explained_variance, reference(rows)[0][:5], rtol=1e-9
    )


def test_integers_that_float64_blurs():
    np.save("a.npy", large := 2**62 + np.round(2000 * ROWS).astype("i8"))
    asked("a.npy", "rounding", "subtract a constant")
    np.save("a.npy", large - large[0])
    assert_exact(fitted("a.npy"), np.round(2000 * ROWS))


def test_scores_too_small_for_their_type():
    np.save("a.npy", 1e-9 * ROWS)
    line = "reduce a.npy -k 2 -o s.npy"
    words = remedy(f"{line} --dtype float16", "rounding", "--dtype")
    quietly(f"{line} {words} float32")
    assert_same_up_to_signs(np.load("s.npy"), scores_of(1e-9 * ROWS, 2), 1e-15)


def healthy(rows, seed, columns=200):
    values = np.random.default_rng(seed).normal(size=(rows, columns))
    np.save(path := f"rows-{seed}.npy", values / np.arange(1, columns + 1) ** 0.3)
    return path


def flagged(model, columns=200, confidence=0.99):
    return streampca.load(model).diagnostics(healthy(3000, 9, columns), confidence).outliers.mean()


@pytest.mark.parametrize("rows", [60, 220, 2000])
def test_limits_from_too_few_rows(rows):
    quietly(f"fit {healthy(rows, 0)} -k 0.9 -o m.h5")
    line = f"transform m.h5 {healthy(2000, 1)} --diagnostics -o s.h5"
    remedy(line, "limits", "streampca calibrate")
    assert succeed(f"{line} --allow limits")["diagnostics"]["outliers"] > 0.2 * 2000
    quietly("calibrate m.h5 rows-1.npy -o c.h5")
    assert 0.005 < flagged("c.h5") < 0.04


@pytest.mark.parametrize(
    ("rows", "columns", "count"), [(1000, 200, 10), (960, 52, 31), (100, 20, 3)]
)
def test_limits_from_enough_rows(rows, columns, count):
    quietly(f"fit {healthy(rows, 0, columns)} -k {count} -o m.h5")
    assert flagged("m.h5", columns) < 0.07


def test_calibrating_on_the_wrong_rows():
    quietly(f"fit {healthy(1000, 0)} -k 10 -o m.h5")
    line, faulty = "calibrate m.h5 {} -o c.h5", np.load(healthy(2000, 1))
    faulty[:, 7] += 15
    np.save("faulty.npy", faulty)
    remedy(line.format("rows-0.npy"), "limits", "Calibrate on other healthy rows")
    remedy(line.format("faulty.npy"), "limits", "flags 100% .* Calibrate on healthy rows")
    words = remedy(line.format(healthy(150, 2)), "limits", "Calibrate on more, or lower --\\w+")
    assert not Path("c.h5").exists()
    quietly(line.format("rows-1.npy"))
    assert 0.005 < flagged("c.h5") < 0.04
    quietly(line.format(f"rows-2.npy {words.split()[-1]} 0.9"))
    assert 0.1 < flagged("c.h5", confidence=0.9) < 0.3


def test_faulty_rows_are_told_from_those_that_rough_limits_flag():
    model = streampca.fit(healthy(60, 0), n_components=0.9)
    with pytest.raises(InputError, match="may be faulty"):
        streampca.calibrate(model, np.load(healthy(2000, 1)) + 15 * np.eye(200)[7])


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_the_inverse_of_another_models_scores(suffix):
    quietly(f"reduce {table()} -k 4 -o s.{suffix}")
    quietly(f"fit {table(sample(120, 4, seed=1), 'other.parquet')} -o other.h5")
    Path("copied").mkdir()
    for name in (f"s.{suffix}", "s.model.h5"):
        shutil.copyfile(name, f"copied/{name}")
    line = f"inverse {{}} copied/s.{suffix} -o back.npy"
    quietly(line.format(remedy(line.format("other.h5"), "other-model", r"\S+\.model\.h5")))
    assert_close(np.load("back.npy"), ROWS, atol=1e-12)

    quietly(f"transform other.h5 t.parquet -o s.{suffix}")
    if not (hasattr(os, "listxattr") and os.listxattr(f"s.{suffix}")):
        pytest.skip("This file system keeps no extended attributes.")
    with pytest.raises(InputError, match="holds the scores of model"):
        streampca.load("s.model.h5").inverse_transform(f"s.{suffix}")
    quietly(f"inverse other.h5 s.{suffix} -o back.npy")
    assert_close(np.load("back.npy"), ROWS, atol=1e-12)


def test_scores_that_were_edited_are_taken_as_they_are():
    quietly(f"reduce {table()} -k 4 -o s.npy")
    np.save("s.npy", np.zeros((120, 4)))
    quietly("inverse s.model.h5 s.npy -o back.npy")
    assert_close(np.load("back.npy"), np.tile(ROWS.mean(axis=0), (120, 1)), atol=1e-15)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("rows", lambda rows: rows - 1),
        ("total_variance", lambda total: 2 * total),
        ("rounding_floor", lambda floor: 0.1),
        ("options", lambda text: text.replace('"ddof": 1', '"ddof": 0')),
    ],
)
def test_an_edited_attribute_of_a_model_file_is_refused(name, edit):
    streampca.fit(ROWS, "m.h5", moments=False)
    with h5py.File("m.h5", "r+") as file:
        file.attrs["comment"] = "One's own attributes do no harm."
    assert_exact(streampca.load("m.h5"), ROWS)
    with h5py.File("m.h5", "r+") as file:
        file.attrs[name] = edit(file.attrs[name])
    with pytest.raises(InputError, match=r"m\.h5 is damaged.*its attributes"):
        streampca.load("m.h5")


def test_a_count_of_rows_is_held_against_the_moments():
    shutil.copyfile(ROOT / "tests/released/fixtures/model-format-2.h5", "old.h5")
    with h5py.File("old.h5", "r+") as file:
        file.attrs["rows"] = 500
    with pytest.raises(InputError, match="count of rows"):
        streampca.load("old.h5")
    model = streampca.fit(ROWS)
    with pytest.raises(FrozenInstanceError):
        model.rows = 5
    with pytest.raises(InputError, match="was changed, and its count of rows"):
        replace(model, rows=5).save("m.h5")
