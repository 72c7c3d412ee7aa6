"""Each plot takes the form that suits its data, and puts every value in its right place."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import streampca
from streampca import InputError
from tests.helpers import assert_close, invoke, sample, succeed, write_npy
from tests.nightly.nights import configure, night

pytestmark = pytest.mark.filterwarnings("ignore:The model leaves out")


def drawn(plot, *arguments, **options):
    axes = plot(*arguments, **options, ax=Figure().subplots())
    axes.figure.draw_without_rendering()
    return axes


def value_at(axes, x, y):
    """Return the value of the pixel that is drawn at a place."""
    image = axes.images[0]
    (left, right, bottom, top), values = image.get_extent(), image.get_array().filled(np.nan)
    row, column = (y - bottom) / (top - bottom), (x - left) / (right - left)
    return values[int(row * values.shape[0]), int(column * values.shape[1])]


def ticks(axis):
    low, high = sorted(axis.get_view_interval())
    return [
        each.get_text()
        for each, at in zip(axis.get_ticklabels(), axis.get_ticklocs(), strict=True)
        if low <= at <= high
    ]


def colours_in(legend):
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): to_rgb(handle.get_color()) for text, handle in pairs}


@pytest.mark.parametrize("suffix", ["csv", "parquet", "zarr"])
def test_few_rows_are_points_with_their_names_and_colours(suffix):
    names, kinds = [f"$athlete {n}$" for n in range(41)], np.resize([10, 9, 2], 41)
    table = pd.DataFrame(sample(41, 5), names, list("abcde")).assign(kind=kinds)
    model = streampca.reduce(table, f"s.{suffix}", n_components=3, carry="kind")
    axes = drawn(streampca.plot_scores, model, f"s.{suffix}", (1, 3), color_by="kind")
    expected = model.transform(table.drop(columns="kind"))[:, [0, 2]]
    assert [text.get_text() for text in axes.texts] == names
    assert_close([text.xy for text in axes.texts], expected, atol=1e-14)
    (points,), legend = axes.collections, colours_in(axes.get_legend())
    assert list(legend) == ["2", "9", "10"]
    order = np.abs(points.get_offsets()[:, :1] - expected[:, 0]).argmin(axis=1)
    assert_close(
        points.get_facecolors()[:, :3], [legend[str(each)] for each in kinds[order]], atol=1e-9
    )


def test_many_rows_are_coloured_by_a_category_or_by_a_number():
    kinds = np.arange(40_000) % 2
    data = sample(40_000, 3) * 0.1 + 3 * kinds[:, None]
    model = streampca.reduce(data, "s.npy", n_components=2)
    labels = pd.Series(np.where(kinds, "high", "low"), name="side").mask(np.arange(40_000) == 7)
    axes = drawn(streampca.plot_scores, model, "s.npy", color_by=labels)
    pixels, legend = axes.images[0].get_array(), colours_in(axes.get_legend())
    assert list(legend) == ["high", "low", "other or none"]
    for half, name in zip(np.hsplit(pixels, 2), ("low", "high"), strict=True):
        shown = half[half[..., 3] > 0][:, :3]
        assert (
            ~np.isclose(shown, legend[name], rtol=0, atol=1e-9).all(axis=1)
        ).sum() <= 1  # which may be row 7
    by_number = drawn(streampca.plot_scores, model, "s.npy", color_by=np.load("s.npy")[:, 1])
    pixels = by_number.images[0].get_array()
    greens = [row[row[:, 3] > 0][:, 1].mean() for row in pixels[[40, 75, 110]]]  # viridis
    assert greens == sorted(set(greens))


def test_color_by_is_refused_where_it_cannot_act():
    write_npy("data.npy", sample(30, 3))
    succeed("reduce data.npy -k 2 -o s.h5")
    for line, cause in {
        "reduce data.npy -k 2 -o t.h5 --color-by file": "is for --report",
        "reduce data.npy -k 2 -o t.h5 --color-by kind --report r.html": "'kind' for --color-by",
        "reduce data.npy -k 2 -o t.npy --color-by file --report r.html": "no room for --color-by",
        "report s.model.h5 --color-by file -o r.html": "Give those too",
        "report s.model.h5 --scores s.h5 --color-by file -o r.html": "in --carry",
    }.items():
        assert cause in invoke(line).stderr
    with pytest.raises(InputError, match="2 values, for 30 rows"):
        streampca.plot_scores("s.model.h5", "s.h5", color_by=[1, 2])


def test_a_biplot_and_a_circle_have_each_columns_arrow():
    table = pd.DataFrame(sample(30, 4) * [1, 2, 3, 4], columns=list("abcd"))
    model = streampca.fit(table, n_components=3)
    for axes, scaling in (
        (drawn(streampca.plot_correlation_circle, model, (1, 3)), "correlation"),
        (drawn(streampca.plot_biplot, model, model.transform(table), (1, 3)), "covariance"),
    ):
        tips = {text.get_text(): text.xy for text in axes.texts}
        ratios = np.array([tips[name] for name in "abcd"]) / model.loadings(scaling)[:, [0, 2]]
        assert_close(ratios, 1 if scaling == "correlation" else abs(ratios[0, 0]), rtol=1e-12)
        assert axes.get_aspect() == 1


@pytest.mark.parametrize("suffix", ["nc", "csv"])
@pytest.mark.parametrize("rows", [50, 4500])
def test_rows_along_time_give_time_series(rows, suffix):
    days = pd.date_range("1990", periods=rows)
    data = xr.DataArray(sample(rows, 3), {"time": days, "x": range(3)})
    model = streampca.reduce(data, f"s.{suffix}", n_components=2)
    line, step = (
        drawn(streampca.plot_time_series, model, f"s.{suffix}", 2).lines[0],
        -(-rows // 1500),
    )
    assert (line.get_xdata() == days.values[::step]).all()
    assert_close(
        line.get_ydata(), model.transform(data)[:, 1].reshape(-1, step).mean(1), atol=1e-14
    )
    streampca.transform(model, data[::-1], "reversed.nc")
    with pytest.raises(InputError, match="no time that rises"):
        streampca.plot_time_series(model, "reversed.nc")


def test_another_calendar_is_drawn_in_its_own_years():
    months = xr.date_range("0850", periods=24, freq="MS", calendar="360_day", use_cftime=True)
    data = xr.DataArray(sample(24, 3), {"time": months, "x": range(3)})
    line = drawn(
        streampca.plot_time_series, streampca.reduce(data, "s.nc", n_components=1), "s.nc"
    ).lines[0]
    assert_close(line.get_xdata(), 850 + np.arange(24) / 12, atol=1e-9)


@pytest.mark.parametrize("output", ["s.parquet", "s.csv", "s.zarr", "unfolded.nc"])
def test_rows_on_a_grid_give_score_images(output):
    places = {"x": [0.0, 2, 4, 6], "z": [1, 2, 3], "y": [9.0, 6, 3, 0, -3], "band": range(3)}
    cube = xr.DataArray(sample(60, 3).reshape(4, 3, 5, 3), places)
    options = {"sample_axes": "x,z,y", "unfold": output == "unfolded.nc"}
    model = streampca.reduce(cube, output, n_components=2, **options)
    axes, scores = drawn(streampca.plot_score_image, model, output), model.transform(cube)
    found = [[value_at(axes, x, y) for y in places["y"]] for x in places["x"]]
    assert_close(found, scores[:, 0].reshape(4, 3, 5)[:, 1], atol=1e-14)
    assert (axes.get_xlabel(), axes.get_aspect(), axes.get_title()[-6:]) == ("x", 1, "at z 2")


def test_a_large_score_image_is_averaged_in_blocks():
    cube = sample(400 * 300, 2).reshape(400, 300, 2)
    model = streampca.reduce(cube, "s.h5", n_components=1, sample_axes=(0, 1))
    axes = drawn(streampca.plot_score_image, model, "s.h5")
    expected = model.transform(cube).reshape(200, 2, 150, 2).mean(axis=(1, 3))
    assert_close(axes.images[0].get_array(), expected, atol=1e-14)
    assert (ticks(axes.xaxis), axes.yaxis_inverted(), axes.get_aspect()) == ([], True, 1)


def test_columns_along_one_coordinate_give_curves():
    values, waves = sample(20, 30), np.arange(1800.0, 1500, -10)
    spectra = xr.DataArray(values, dims=["row", "wave"]).assign_coords(
        wave=("wave", waves, {"units": "1/cm"})
    )
    for data, title in (
        (spectra, "wave (1/cm)"),
        (pd.DataFrame(values, columns=waves), "Column"),
        (pd.DataFrame(values, columns=[f"nm_{each:g}" for each in waves]), "nm"),
    ):
        axes = drawn(streampca.plot_loadings, model := streampca.fit(data, n_components=1))
        assert_close(axes.lines[0].get_xydata(), np.column_stack([waves, model.components[0]]))
        assert (axes.get_xlabel(), axes.xaxis_inverted()) == (title, True)
    for data, label in ((spectra, "wave"), (pd.DataFrame(values, columns=waves), "column")):
        cut = streampca.fit(data, n_components=1, where=f"{label}!=1600..1630")
        assert np.isnan(drawn(streampca.plot_loadings, cut).lines[0].get_ydata()).any()
    counted = streampca.fit(pd.DataFrame(values).add_prefix("gene"), n_components=1)
    assert len(drawn(streampca.plot_loadings, counted).patches) == 12


def test_a_map_has_degrees_units_and_its_true_aspect_across_the_seam():
    places = {"time": range(20), "lat": [85, 80, 70, 50, 40, 20, 0], "lon": np.arange(0, 360, 30)}
    field = xr.DataArray(sample(20, 84).reshape(20, 7, 12), places, attrs={"units": "K"})
    model = streampca.fit(
        field, n_components=1, where=["lat=20..80", "lon=-90..30"], column_weights="coslat"
    )
    axes, maps = drawn(streampca.plot_loadings, model), model.to_xarray("covariance")[0]
    for lat, lon in ((80, -90), (70, -30), (50, 0), (20, 30)):
        assert_close(value_at(axes, lon, lat), maps.sel(lat=lat, lon=lon % 360).item(), rtol=1e-12)
    assert (axes.get_xlim(), axes.get_ylim()) == ((-105, 45), (10, 85))
    assert_close(axes.get_aspect(), 1 / np.cos(np.radians(47.5)), rtol=1e-12)
    assert {"60°W", "0°", "30°E", "60°N"} <= {*ticks(axes.xaxis), *ticks(axes.yaxis)}
    assert axes.child_axes[0].get_ylabel() == "Covariance (K)"


@pytest.mark.parametrize("shape", [(6, 8), (48,)])
def test_cells_with_positions_of_their_own_lie_at_those(shape):
    down, across = np.mgrid[:6, :8]
    lat, lon = (
        each.reshape(shape) for each in (30 - 4.0 * down + across, 168.0 + 4 * across + down)
    )
    dimensions = ["j", "i"][: len(shape)]
    positions = {"lat": (dimensions, lat), "lon": (dimensions, (lon + 180) % 360 - 180)}
    field = xr.DataArray(sample(20, 48).reshape(20, *shape), positions, ["time", *dimensions])
    axes = drawn(streampca.plot_loadings, model := streampca.fit(field, n_components=1))
    found = [value_at(axes, x, y) for x, y in zip(lon.flat, lat.flat, strict=True)]
    assert_close(found, model.components[0], atol=1e-14)
    assert "180°" in ticks(axes.xaxis)


def test_each_variable_has_its_own_map_even_on_its_own_grid():
    def field(lats, seed):
        values = sample(20, 3 * len(lats), seed=seed).reshape(20, -1, 3)
        return xr.DataArray(values, {"time": range(20), "lat": lats, "lon": [0, 10, 20]})

    shared = xr.Dataset({"u": field([0, 10], 0), "v": field([0, 10], 1)})
    apart = shared.assign(v=field([5, 15, 25], 1).rename(lat="latitude"))
    for data, lat in ((shared, 0), (apart, 5)):
        model = streampca.fit(data, n_components=1)
        axes = drawn(streampca.plot_loadings, model, variable="v")
        assert_close(value_at(axes, 10, lat), model.components[0, 7], rtol=1e-12)
    with pytest.raises(InputError, match="Give u or v"):
        streampca.plot_loadings(model, variable="w")


def test_the_scree_shows_the_noise_floor_and_shades_what_is_not_separated():
    random = np.random.default_rng(0)
    factors = np.linalg.qr(random.normal(size=(4000, 4)))[0] * np.sqrt(
        4000 * np.array([90, 40, 40, 9])
    )
    data = factors @ np.linalg.qr(random.normal(size=(100, 4)))[0].T + random.normal(
        size=(4000, 100)
    )
    model = streampca.fit(data, n_components=4)
    axes = drawn(streampca.plot_scree, model, log=True)
    (floor,) = (each.get_ydata()[0] for each in axes.lines if each.get_label() == "noise floor")
    assert floor * model.total_variance == pytest.approx(
        (1 + np.sqrt(100 / 4000)) ** 2, rel=0.02, abs=0
    )
    (shaded,) = axes.patches
    assert (1 < shaded.get_x() < 2, 3 < shaded.get_x() + shaded.get_width() < 4) == (True, True)
    assert (axes.get_yscale(), model._repr_html_().count("not separated: PC2 to PC3")) == ("log", 2)


def test_a_rotated_model_is_shown_rotated_and_normalised_scores_get_no_t2():
    table = pd.DataFrame(sample(60, 5), columns=list("abcde"))
    model = streampca.reduce(
        table, "s.h5", n_components=2, rotate="varimax", normalize_scores=True, report="r.html"
    )
    axes = drawn(streampca.plot_loadings, model, 2)
    assert_close(
        [bar.get_width() for bar in axes.patches], np.sort(model.loadings()[:, 1]), atol=1e-15
    )
    assert f"{model.rotated_variance[1] / model.total_variance:.1%}" in axes.get_title()
    with pytest.raises(InputError, match="Write them with diagnostics"):
        streampca.plot_diagnostics(model, "s.h5")


def test_a_series_colours_the_rows_that_its_index_names():
    table = pd.DataFrame(sample(9, 3), [f"cell {n}" for n in range(9)])
    model, kinds = (
        streampca.reduce(table, "s.zarr", n_components=2),
        pd.Series(list("abc") * 3, table.index),
    )
    plots = [
        drawn(streampca.plot_scores, model, "s.zarr", color_by=each)
        for each in (kinds, kinds.sort_values())
    ]
    assert_close(*(each.collections[0].get_facecolors() for each in plots))


def test_one_component_has_a_histogram_for_each_category():
    data, kinds = sample(5000, 2), [None, *"ab" * 2499, "b"]
    model = streampca.fit(data, n_components=1)
    axes = drawn(streampca.plot_scores, model, model.transform(data), 1, color_by=kinds)
    assert [each.get_data().values.sum() for each in axes.patches] == [5000, 2499, 2500]


@pytest.mark.parametrize(
    "names",
    [
        [f"ENSG{n:011}" for n in range(500, 590, 3)],
        [f"Q{n}" for n in range(1, 32) if n != 7],
        ["12", "348", "672", "675", "1956", "7157"],
    ],
)
def test_ids_are_no_spectrum(names):
    model = streampca.fit(pd.DataFrame(sample(40, len(names)), columns=names), n_components=1)
    assert len(drawn(streampca.plot_loadings, model).patches) == min(len(names), 12)


def test_a_spectrum_of_counts_has_its_true_peaks():
    spectrum = np.linspace(1, 40, 30)
    model = streampca.fit(
        np.outer(np.arange(1, 9), spectrum), n_components=1, normalize="poisson", center=False
    )
    shown = drawn(streampca.plot_loadings, model).lines[0].get_ydata()
    assert_close(shown / shown[0], spectrum, rtol=1e-12)


def test_what_was_left_out_stays_blank():
    cube = xr.DataArray(
        sample(60, 3).reshape(12, 5, 3), {"y": range(12), "x": range(5), "b": range(3)}
    )
    model = streampca.reduce(cube, "s.nc", n_components=1, sample_axes="y,x", where="y!=4..7")
    axes = drawn(streampca.plot_score_image, model, "s.nc")
    assert [np.isnan(value_at(axes, 1, y)) for y in (3, 4, 7, 8)] == [False, True, True, False]
    days = np.r_[20200101:20200110, 20230101:20230110]
    table = pd.DataFrame(sample(18, 3)).assign(date=days)
    model = streampca.reduce(table, "t.csv", n_components=1, carry="date")
    line = drawn(streampca.plot_time_series, model, "t.csv").lines[0]
    assert (line.get_xdata()[-1], np.isnan(line.get_ydata()).argmax()) == (
        np.datetime64("2023-01-09"),
        9,
    )


def test_a_nightly_report_is_coloured():
    pd.DataFrame(sample(40, 3)).assign(shift=np.arange(40) % 2).rename(columns=str).to_parquet(
        "a.parquet"
    )
    configure(inputs=["a.parquet"], n_components=2, report="r.html", color_by="shift")
    assert night()["columns"] == 3
    assert "<strong>shift</strong>" in Path("r.html").read_text(encoding="utf-8")


def test_an_exported_region_is_cropped_and_whole_across_the_meridian():
    places = {"time": range(20), "lat": [80, 50, 20, 0], "lon": np.arange(0, 360, 30)}
    field = xr.DataArray(sample(20, 48).reshape(20, 4, 12), places)
    model = streampca.fit(field, n_components=1, where=["lat=20..50", "lon=-60..30"])
    streampca.export(model, "maps.nc")
    maps = xr.load_dataset("maps.nc")["loadings"]
    assert (list(maps.lat), list(maps.lon)) == ([50, 20], [-60, -30, 0, 30])
    assert_close(maps, model.to_xarray().sel(lat=[50, 20], lon=[300, 330, 0, 30]))


def test_a_hot_pixel_washes_out_no_image():
    cube = sample(400, 3).reshape(20, 20, 3)
    cube[3, 4] += 500
    model = streampca.reduce(cube, "s.nc", n_components=1, sample_axes="0,1")
    image = drawn(streampca.plot_score_image, model, "s.nc").images[0]
    assert image.get_array().max() > 500 > 50 * image.get_clim()[1]


def test_bars_show_both_signs():
    pattern = np.r_[np.linspace(3, 2, 30), -np.linspace(0.2, 0.1, 10)]
    table = pd.DataFrame(
        np.outer(np.arange(9.0), pattern), columns=[f"g{n**2}x" for n in range(40)]
    )
    axes = drawn(streampca.plot_loadings, streampca.fit(table, n_components=1))
    assert np.sign([bar.get_width() for bar in axes.patches]).tolist() == [-1] * 6 + [1] * 6


def test_text_that_looks_like_numbers_stays_categories():
    table = pd.DataFrame(sample(100, 3)).assign(cluster=[str(n % 25) for n in range(100)])
    model = streampca.reduce(table, "s.parquet", n_components=2, carry="cluster")
    axes = drawn(streampca.plot_scores, model, "s.parquet", color_by="cluster")
    assert list(colours_in(axes.get_legend())) == list(map(str, range(25)))


def test_an_ensemble_has_the_mean_of_its_members_as_a_time_series():
    places = {"member": range(3), "time": pd.date_range("2000", periods=10), "x": range(4)}
    runs = xr.DataArray(sample(30, 4).reshape(3, 10, 4), places)
    model = streampca.reduce(runs, "s.nc", n_components=1, sample_axes="member,time")
    line = drawn(streampca.plot_time_series, model, "s.nc").lines[0]
    assert_close(line.get_ydata(), model.transform(runs).reshape(3, 10).mean(axis=0), atol=1e-14)
