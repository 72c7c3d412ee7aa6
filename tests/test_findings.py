"""Doubts stop a job, their own words settle them, and good data that looks alike passes."""

import ast
import json
import re
import shlex
from pathlib import Path
from string import Formatter

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.core.labels.conditions import Sieve, are_disjoint
from streampca.core.labels.labels import Labels
from streampca.core.labels.units import canonical_units
from streampca.findings import KINDS
from streampca.options.readers import Condition
from tests.helpers import ROOT, assert_close, invoke, succeed

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(120, 4)) * [4, 3, 2, 1]
OTHERS = RANDOM.normal(size=(120, 4))
BATCH = np.arange(120) % 3
DENSE_COUNTS = RANDOM.poisson((6, 1, 1, 6), (120, 4))
SHUFFLED = RANDOM.permutation(120)


def variances(rows, ddof=1):
    return np.linalg.eigvalsh(np.cov(rows.T, ddof=ddof))[::-1]


def table(rows=ROWS, **more):
    pd.DataFrame(rows, columns=list("abcd")).assign(**more).to_parquet("t.parquet")
    return "t.parquet"


def field(name, rows=ROWS, start=0, variable="v", order=("time", "cell"), **attributes):
    time = ("time", start + np.arange(len(rows)), {"units": "days since 2000-01-01"})
    data = xr.Dataset({variable: (("time", "cell"), rows, attributes)}, {"time": time})
    data.transpose(*order).to_netcdf(name)
    return name


def array(rows=ROWS, beside=(), **attributes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("X", data=rows).attrs.update(attributes)
        file.update(dict(beside))
    return "a.h5 -d X"


def in_part(rows, fill=0):
    stored = zarr.create_array(
        "a.zarr", shape=(160, 4), chunks=(40, 4), dtype="f8", fill_value=fill
    )
    stored[:120] = rows
    return "a.zarr"


def less_fit(rows, *terms):
    design = np.column_stack([np.ones(len(rows)), *terms])
    return rows - design @ np.linalg.lstsq(design, rows)[0]


def by_groups():
    return table(ROWS + 9 * (BATCH == 1)[:, None], site=BATCH) + " --regress-out site"


# Each has its doubt, its arguments, the pattern of the remedy in its message, and the right rows.
SETTLED_BY_AN_OPTION = {
    "time last": (
        "sample-axes",
        lambda: field("a.nc", order=("cell", "time")),
        "--sample-axes \\w+",
        ROWS,
    ),
    "mask": (
        "masks",
        lambda: array(beside={"ok_mask": BATCH > 0}),
        "--row-mask \\w+",
        ROWS[BATCH > 0],
    ),
    "chunks": (
        "missing-chunks",
        lambda: in_part(ROWS),
        "--allow-missing-chunks",
        np.vstack([ROWS, np.zeros((40, 4))]),
    ),
    "groups": (
        "numbered-groups",
        by_groups,
        "--regress-out 'C\\(site\\)'",
        less_fit(ROWS, BATCH == 1, BATCH == 2),
    ),
    "line": (
        "numbered-groups",
        by_groups,
        "--regress-out 'I\\(site\\)'",
        less_fit(ROWS + 9 * (BATCH == 1)[:, None], BATCH),
    ),
}

# Each has its doubt, its arguments, and the rows that are fitted once it is allowed.
ALLOWED = {
    "units": (
        "units",
        lambda: f"{field('a.nc', units='K')} {field('b.nc', OTHERS, 120, units='degC')}",
        np.vstack([ROWS, OTHERS]),
    ),
    "variables": (
        "array-names",
        lambda: f"{field('a.nc')} {field('b.nc', OTHERS, 120, 'pr')}",
        np.vstack([ROWS, OTHERS]),
    ),
    "overlap": (
        "repeats",
        lambda: f"{field('a.nc')} {field('b.nc', OTHERS, 100)}",
        np.vstack([ROWS, OTHERS]),
    ),
    "copy": (
        "repeats",
        lambda: f"{field('a.nc')} {field('b.nc', ROWS.astype('f4'))}",
        np.vstack([ROWS, ROWS.astype("f4")]),
    ),
    "shuffled ids": (
        "id-column",
        lambda: table(Customer=SHUFFLED + 15000),
        np.column_stack([ROWS, SHUFFLED]),
    ),
    "named id": ("id-column", lambda: table(user_id=BATCH), np.column_stack([ROWS, BATCH])),
    "half-written counts": (
        "missing-chunks",
        lambda: in_part(DENSE_COUNTS),
        np.vstack([DENSE_COUNTS, np.zeros((40, 4))]),
    ),
    "totals": (
        "samples",
        lambda: table(np.vstack([ROWS + 50, (ROWS + 50).sum(axis=0)])),
        np.vstack([ROWS + 50, (ROWS + 50).sum(axis=0)]),
    ),
    "spelling": (
        "spellings",
        lambda: table(site=np.array(["test", "n", "s"])[BATCH]) + " --where site!=Test",
        ROWS,
    ),
}

COUNTS = RANDOM.poisson(0.5, (120, 4)).astype(float)
SKEWED = np.sort(RANDOM.lognormal(8, 1, 120).round())
GOOD = {
    "one unit": (
        lambda: f"{field('a.nc', units='m/s')} {field('b.nc', OTHERS, 120, units='m s-1')}",
        np.vstack([ROWS, OTHERS]),
    ),
    "ensemble": (lambda: f"{field('a.nc')} {field('b.nc', OTHERS)}", np.vstack([ROWS, OTHERS])),
    "counts": (lambda: in_part(COUNTS), np.vstack([COUNTS, np.zeros((40, 4))])),
    "chunks of gaps": (lambda: in_part(ROWS, np.nan) + " --missing drop", ROWS),
    "sorted": (lambda: table(people=SKEWED), np.column_stack([ROWS, SKEWED])),
    "text": (lambda: table(name="x"), ROWS),
    "two groups": (lambda: table(g=BATCH % 2) + " --regress-out g", less_fit(ROWS, BATCH % 2)),
    "groups and a line": (
        lambda: table(g=BATCH, t=np.arange(120.0) + 0.5) + " --center-by g --regress-out t",
        less_fit(ROWS, BATCH == 1, BATCH == 2, np.arange(120)),
    ),
    "counted weights": (
        lambda: table(w=BATCH + 1) + " --weights w",
        ROWS.repeat(BATCH + 1, axis=0),
    ),
    "two lists": (lambda: table(u=SHUFFLED, v=SHUFFLED) + " --exclude u --exclude v", ROWS),
}


def refusal(line, name):
    result = invoke(f"fit {line} -o m.h5 --json --quiet")
    (doubt,) = json.loads(result.stdout)["doubts"]
    assert (result.exit_code, doubt["name"], Path("m.h5").exists()) == (2, name, False)
    assert doubt["message"] in result.stderr
    return doubt["message"]


def assert_quietly_fits(line, rows):
    result = invoke(f"fit {line} -o m.h5 --json --quiet")
    assert (result.exit_code, result.stderr) == (0, "")
    expected = variances(rows)
    assert_close(
        (summary := json.loads(result.stdout))["explained_variance"],
        expected,
        atol=1e-12 * expected[0],
    )
    return summary


@pytest.mark.parametrize("case", SETTLED_BY_AN_OPTION)
def test_the_words_of_a_doubt_give_the_right_result(case):
    name, make, remedy, rows = SETTLED_BY_AN_OPTION[case]
    words = " ".join(shlex.split(re.search(remedy, refusal(line := make(), name))[0]))
    line = re.sub(r" --regress-out \w+", "", line)  # which the words replace
    assert_quietly_fits(f"{line} {words}", rows)


@pytest.mark.parametrize("case", ALLOWED)
def test_an_allowed_doubt_is_a_fact_that_the_model_remembers(case):
    name, make, rows = ALLOWED[case]
    message = refusal(line := make(), name)
    words = re.search(r"--allow [\w-]+", message)[0]
    summary = assert_quietly_fits(f"{line} {words}", rows)
    assert any(message.startswith(each) for each in summary["notes"])
    assert succeed(f"transform m.h5 {line} -o s.npy")["warnings"] == []


@pytest.mark.parametrize("case", GOOD)
def test_good_data_that_looks_like_a_doubt(case):
    make, rows = GOOD[case]
    assert_quietly_fits(make(), rows)


def test_weights_that_are_no_counts():
    words = re.search(r"--ddof 0", refusal(line := table(w=0.02) + " --weights w", "weights"))[0]
    found = succeed(f"fit {line} {words} -o m.h5")["explained_variance"]
    assert_close(found, variances(ROWS, ddof=0), rtol=1e-12)


def test_one_refusal_lists_every_doubt_in_the_callers_spelling():
    inputs = [field("a.nc", units="K"), field("b.nc", OTHERS, 100, units="degC")]
    with pytest.raises(
        streampca.InputError, match=r'(?s)2 doubts.*allow="units".*allow="repeats"'
    ) as raised:
        streampca.fit(inputs)
    names = [each["name"] for each in raised.value.doubts]
    assert streampca.fit(inputs, allow=names).options["allow"] == ["repeats", "units"]
    with pytest.raises(streampca.InputError, match="allow cannot be 'all'"):
        streampca.fit(inputs, allow="all")


def test_a_doubt_after_the_pass_costs_no_second_reading():
    line = f"reduce {table(number=np.arange(120))} -k 2 -o s.npy"
    assert [invoke(line).exit_code for _ in range(2)] == [2, 2]
    assert not {"s.npy", "s.model.h5"} & {each.name for each in Path().iterdir()}
    summary = succeed(f"{line} --allow id-column")
    assert summary["rows_read"] == 0
    assert streampca.load("s.model.h5").options["allow"] == ["id-column"]
    assert_close(
        summary["explained_variance"],
        variances(np.column_stack([ROWS, np.arange(120)]))[:2],
        rtol=1e-12,
    )


@pytest.mark.parametrize("option", ["--allow repeats", "--allow-missing-chunks"])
def test_allowing_changes_no_score(option):
    succeed(f"reduce {table()} -k 2 -o a.h5")
    succeed(f"reduce t.parquet -k 2 {option} -o b.h5")
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()


def test_merged_conditions_are_a_doubt_only_if_a_row_can_meet_both():
    table(site=np.array(list("nse"))[BATCH])
    for name, sites in {"a": "n,s", "b": "s,e", "c": "e"}.items():
        succeed(f"fit t.parquet --where site={sites} -o {name}.h5")
    assert (invoke("merge a.h5 b.h5 -o m.h5").exit_code, Path("m.h5").exists()) == (2, False)
    merged = succeed("merge a.h5 c.h5 -o m.h5")
    assert merged["warnings"] == []
    assert_close(merged["explained_variance"], variances(ROWS), rtol=1e-12)


def test_the_estimator_takes_its_input_as_it_is():
    pca = streampca.PCA().fit(table(user_id=np.arange(120)))
    expected = variances(np.column_stack([ROWS, np.arange(120)]))
    assert_close(pca.explained_variance_, expected, rtol=1e-11)
    assert pca.transform("t.parquet").shape == (120, 5)


NUMBER = st.integers(0, 12).map(str)
ITEM = NUMBER | st.tuples(NUMBER, NUMBER).map("..".join)
CONDITION = st.tuples(st.sampled_from(["<", "<=", ">", ">="]), NUMBER) | st.tuples(
    st.sampled_from(["=", "!="]), st.lists(ITEM, min_size=1, max_size=3).map(",".join)
)


@given(CONDITION, CONDITION)
def test_no_label_meets_two_conditions_that_are_called_disjoint(first, second):
    one, other = (Condition("time.month", *each) for each in (first, second))
    values = np.arange(0, 12.5, 0.5)
    if are_disjoint(one, other):
        passed = (
            Sieve(c).passes(values, Labels.of("time.month", values), "") for c in (one, other)
        )
        assert not np.logical_and(*passed).any()


@pytest.mark.parametrize(
    ("one", "other", "are_one"),
    [
        ("K", "kelvin", True),
        ("degC", "degrees_Celsius", True),
        ("°C", "celsius", True),
        ("kg m-2 s-1", "kg/m2/s", True),
        ("m s**-1", "meters per second", True),
        ("1", "dimensionless", True),
        ("K", "degC", False),
        ("Pa", "hPa", False),
        ("mm/day", "mm/s", False),
        ("ms-1", "m s-1", False),
        ("mW", "MW", False),
        ("1e-3 kg", "kg", False),
        ("%", "1", False),
    ],
)
def test_spellings_of_units(one, other, are_one):
    assert (canonical_units(one) == canonical_units(other)) == are_one


def test_every_row_is_used_and_every_use_fills_in_its_row():
    sources = (
        path.read_text("utf-8")
        for path in (ROOT / "streampca").rglob("*.py")
        if path.parent.name != "findings"
    )
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    assert KINDS.keys() - {node.value for node in nodes if isinstance(node, ast.Constant)} == set()
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "finding"]
    for call in calls:
        given_names = {each.arg for each in call.keywords}
        if isinstance(key := call.args[0], ast.Constant) and None not in given_names:
            parts = Formatter().parse(KINDS[key.value].message + KINDS[key.value].remedy)
            assert {name for _, name, *_ in parts if name} == given_names, key.value
    assert len(calls) > 100


def test_the_manual_shows_a_real_refusal():
    np.save("data.npy", ROWS)
    page = (ROOT / "docs/findings.md").read_text("utf-8")
    line, shown = re.search(r"\$ streampca (.*)\n(.*\n)", page).groups()
    assert invoke(line).stderr == shown


def test_a_bootstrap_that_leaves_out_the_last_row():
    weights = np.r_[2, np.ones(118, int), 0]
    model = streampca.fit(pd.DataFrame(ROWS), weights=weights)
    assert_close(model.explained_variance, variances(ROWS.repeat(weights, axis=0)), rtol=1e-12)


def test_options_settle_the_doubts_of_a_stream():
    frame = pd.DataFrame(ROWS, columns=list("abcd")).assign(id=BATCH)
    with pytest.raises(streampca.InputError, match="named like a label"):
        streampca.fit(iter([frame[:60], frame[60:]]))
    model = streampca.fit(iter([frame[:60], frame[60:]]), exclude="id")
    assert_close(model.explained_variance, variances(ROWS), rtol=1e-12)
    assert model.transform(iter([frame])).shape == (120, 4)
    marked = xr.DataArray(np.full((1, 4), -999.0), attrs={"Valid_Min": -900})
    with pytest.raises(streampca.InputError, match=r"Block 1 .* Valid_Min = -900"):
        streampca.fit(iter([ROWS, marked]))
    model = streampca.fit(iter([marked, ROWS]), na_values=-999, missing="drop")
    assert_close(model.explained_variance, variances(ROWS), rtol=1e-12)


def test_a_night_stops_at_the_doubts_of_a_fit():
    job = {"inputs": [table(number=np.arange(120))], "output": "out", "n_components": 2}
    with pytest.raises(streampca.InputError, match="only counts up"):
        streampca.run(job)
    summary = streampca.run(job | {"allow": ["id-column"]})
    assert (summary["status"], summary["rows_read"]) == ("published", 0)


def test_another_variable_is_a_doubt_on_a_later_night_and_in_memory():
    data = xr.DataArray(ROWS, {"cell": [1.5, 2, 3, 4]}, ("row", "cell"), "tas")
    data.to_netcdf("day-1.nc")
    streampca.run(job := {"inputs": ["day-*.nc"], "output": "out", "n_components": 2})
    data.rename("pr").to_netcdf("day-2.nc")
    model = streampca.load("out/model.h5")
    for call in (lambda: streampca.run(job), lambda: model.transform(data.rename("pr"))):
        with pytest.raises(streampca.InputError, match="/tas, /pr"):
            call()
    assert streampca.load("out/model.h5").id == model.id
