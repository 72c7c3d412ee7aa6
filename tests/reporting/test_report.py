"""The report in a real browser, and the plots behind it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import streampca
from tests.helpers import (
    assert_close,
    invoke,
    noting,
    sample,
    spawn,
    succeed,
    write_hdf5,
    write_npy,
)
from tests.reporting.browser import evaluate, needs_chromium

NAMES = [
    "<script>a()</script>",
    '"><img src=x>',
    "$\\oops{$",
    "遺伝子",
    "{{ 7 * 7 }}",
    "</svg>&amp;",
]


def odd_table(rows=400, **labels):
    frame = pd.DataFrame(sample(rows, 6), columns=NAMES)
    frame.iloc[123] += 40
    frame.iloc[5, 0] = np.nan
    frame["id"] = [f"<b>row {row}" for row in range(rows)]
    frame = frame.assign(**labels)
    frame.to_parquet("<i>.parquet")
    return "<i>.parquet --id-column id --missing drop"


def axes():
    return Figure().subplots()


@needs_chromium
@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_draws_without_a_network_and_names_stay_text(width):
    flags = "--diagnostics --report report.html --color-by kind"
    succeed(f"reduce {odd_table(kind=np.resize(NAMES, 400))} -k 3 -o scores.zarr {flags}")
    found = evaluate(
        "report.html",
        """{
            widths: [...page.querySelectorAll("figure > svg")].map(each => each.clientWidth),
            legend: page.querySelector("#legend").innerText,
            images: [...page.querySelectorAll("image")].map(each => each.href.baseVal.slice(0, 14)),
            injected: page.querySelectorAll("script, img, b, i").length,
            fetched: frames[0].performance.getEntriesByType("resource").length,
            overflows: page.documentElement.scrollWidth > frames[0].innerWidth,
            title: page.querySelector("h1").textContent,
            loadings: [...page.querySelectorAll("#loadings text")].map(each => each.textContent),
            worst: [...page.querySelector("#outliers tbody tr").cells].map(each => each.innerText),
            leftOut: page.querySelector("#left-out").innerText,
        }""",
        width,
    )
    assert [300 < each < 540 for each in found["widths"]] == [True] * 13
    assert all(name in found["legend"] for name in NAMES)
    assert set(found["images"]) == {"data:image/png"}
    assert (found["injected"], found["fetched"], found["overflows"]) == (0, 0, False)
    assert found["title"] == "PCA of <i>.parquet"
    assert set(NAMES) <= set(found["loadings"])
    assert found["worst"][:3] == ["123", "遺伝子", "<b>row 123"]
    assert "Rows dropped for gaps\n1\n" in found["leftOut"]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "nc", "npy"])
def test_scores_of_any_format_give_the_worst_row(suffix):
    flag = "--diagnostics" * (suffix != "npy")
    summary = succeed(f"reduce {odd_table()} -k 1 -o s.{suffix} {flag}")
    assert succeed(f"report s.model.h5 --scores s.{suffix} -o r.html")["warnings"] == []
    page = Path("r.html").read_text(encoding="utf-8")
    assert re.search(r'id="outliers".*?<td>(\d+)', page, re.S)[1] == "123"
    if flag:
        assert "&lt;b&gt;row 123" in page
        assert f"{summary['diagnostics']['spe_outliers']} past that for SPE" in page


def test_the_density_counts_every_row_as_numpy_does():
    data = sample(30_000, 4)
    model = streampca.reduce(data, "scores.h5", n_components=3)
    image = streampca.plot_scores(model, "scores.h5", (1, 3), ax=axes()).images[0]
    scores = model.transform(data)
    expected = np.histogram2d(scores[:, 0], scores[:, 2], 150)[0]
    np.testing.assert_array_equal(image.get_array().filled(0), expected.T)


def test_a_map_has_north_up_and_blank_land_however_it_is_stored():
    values = np.multiply.outer(sample(30, 1)[:, 0], np.arange(1.0, 13).reshape(4, 3))
    values[:, 0, 0] = np.nan
    field = xr.DataArray(values, {"time": range(30), "lon": range(4), "lat": [-10, 0, 10]})
    with noting("leaves out 1 column"):
        model = streampca.fit(field, n_components=1, column_weights="coslat")
    drawn = streampca.plot_loadings(model, ax=axes())
    assert_close(drawn.images[0].get_array().filled(np.nan), model.to_xarray()[0].T, rtol=1e-12)
    assert (drawn.get_ylabel(), drawn.yaxis_inverted()) == ("lat", False)


def test_the_other_plots_and_the_notebook_summary():
    frame = pd.DataFrame(sample(300, 6), columns=NAMES)
    model = streampca.reduce(frame, "s.zarr", n_components=3, diagnostics=True)
    scree = streampca.plot_scree(model, ax=axes()).lines[0].get_ydata()
    assert_close(scree, model.spectrum / model.total_variance, rtol=1e-12)
    values, limit = streampca.plot_diagnostics(model, "s.zarr", "spe", ax=axes()).lines
    expected = model.diagnostics(frame)
    assert_close(values.get_ydata(), expected.spe, rtol=1e-12)
    assert limit.get_ydata()[0] == expected.spe_limit
    assert ("<script" in model._repr_html_(), "&lt;script" in model._repr_html_()) == (False, True)
    with pytest.raises(streampca.InputError, match="from 1 to 3"):
        streampca.plot_loadings(model, 0)


def test_data_with_no_variance_and_the_same_bytes_twice():
    write_npy("data.npy", np.ones((5, 2, 3, 4)))
    succeed("reduce data.npy -k 2 -o s.h5 --diagnostics --allow limits --report a.html")
    succeed(f"report s.model.h5 --scores {Path('s.h5').absolute()} -o b.html")
    assert Path("a.html").read_bytes() == Path("b.html").read_bytes()


def test_refusals_come_before_the_job():
    write_npy("data.npy", sample(50, 4))
    Path("taken.html").touch()
    for name, cause in {
        "taken.html": "already exists",
        "r.pdf": ".html",
        "a/r.html": "no folder",
    }.items():
        result = invoke(f"fit data.npy -o model.h5 --report {name}")
        assert (result.exit_code, cause in result.stderr, Path("model.h5").exists()) == (
            2,
            True,
            False,
        )
    succeed("fit data.npy -k 2 -o model.h5")
    succeed("reduce data.npy -k 2 --standardize -o other.h5")
    assert (
        "Give the model that made them"
        in invoke("report model.h5 --scores other.h5 -o r.html").stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "name", "label"),
    [((10**7,), "time", np.float64), ((2500, 4000), "kind", lambda rows: (rows % 19).astype("u1"))],
)
def test_ten_million_rows_stay_within_three_megabytes_and_the_budget(samples, name, label):
    block = sample(100_000, 16, dtype="f4")
    write_hdf5("data.h5", np.tile(block, (100, 1)).reshape(*samples, 4, 4))
    write_hdf5("data.h5", label(np.arange(10**7)).reshape(samples), name)
    axes = ",".join(map(str, range(len(samples))))
    flags = f"--sample-axes {axes} --diagnostics --report r.html --color-by {name} --memory 260MB"
    done = spawn(f"reduce data.h5 -d X -k 8 -o s.zarr {flags} --json")
    summary = json.loads(done.stdout)
    assert summary["peak_memory_bytes"] < summary["predicted_peak_memory_bytes"] <= 260e6
    assert Path("r.html").stat().st_size < 3e6
    expected = "time series" if name == "time" else "score images"
    assert f"Loadings and {expected}" in Path("r.html").read_text(encoding="utf-8")
