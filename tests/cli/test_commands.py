import json
import os
import re
import subprocess
import sys

import hdf5plugin
import pandas as pd
import pytest

import streampca
from streampca.engine import observer
from tests.helpers import (
    COMMAND,
    assert_close,
    assert_exact,
    contents,
    invoke,
    reference,
    sample,
    spawn,
    succeed,
    write_hdf5,
    write_npy,
)

DATA = sample(3000, 30)


@pytest.fixture(autouse=True)
def _data():
    write_hdf5("data.h5", DATA, chunks=(500, 30), compression="gzip")


def test_the_json_summary():
    summary = succeed("reduce data.h5 -k 4 -o scores.zarr")
    assert [summary[key] for key in ("rows", "columns", "n_components", "rows_read")] == [
        3000,
        30,
        4,
        3000,
    ]
    assert_close(summary["explained_variance"], reference(DATA)[0][:4], rtol=1e-12)
    assert summary["seconds"] > 0
    assert (summary["model"], summary["outputs"]) == ("scores.model.h5", ["scores.zarr"])


def test_a_refusal_is_json_too():
    result = invoke("fit absent.h5 -o model.h5 --json")
    assert json.loads(result.stdout)["exit_status"] == result.exit_code == 2


def test_flags_mean_what_the_keywords_do():
    succeed(
        "fit data.h5 -o model.h5 -k 0.8 --standardize --no-center --whiten --ddof 0 "
        "--precision mixed"
    )
    options = {"standardize": True, "center": False, "whiten": True, "ddof": 0}
    expected = streampca.fit("data.h5", n_components=0.8, precision="mixed", **options)
    assert streampca.load("model.h5").id == expected.id


def test_the_summary_has_the_variance_table():
    result = invoke("fit data.h5 -o model.h5")
    assert f"{reference(DATA)[0][0]:.8g}" in result.stdout
    assert "100.00%" in result.stdout
    assert "Pass 1: 3,000 rows in" in result.stderr


def test_a_dry_run_prints_the_plan_and_writes_nothing():
    before = contents()
    text = invoke("reduce data.h5 -k 10 -o scores.zarr --dry-run").stdout
    for expected in ("Pass 1 of 2", "Pass 2 of 2", "Peak memory", "Output size  240 kB"):
        assert expected in text
    assert (
        succeed("reduce data.h5 -k 10 -o s.h5 --dtype float16 --dry-run")["output_bytes"] == 60_000
    )
    assert contents() == before


def test_inspect():
    (array,) = succeed("inspect data.h5")["arrays"]
    assert (array["name"], array["shape"], array["chunks"]) == ("/X", [3000, 30], [500, 30])
    succeed("reduce data.h5 -k 3 -o scores.zarr")
    assert re.search("/scores +3,000 x 3  float64", invoke("inspect scores.zarr").stdout)
    assert "data.h5, rows 0:3000" in invoke("inspect scores.model.h5").stdout
    assert succeed("inspect scores.model.h5")["options"]["n_components"] == 3


def test_a_log_gets_plain_lines_unless_quiet(monkeypatch):
    monkeypatch.setattr(observer, "_SECONDS_BETWEEN_LINES", 0)
    log = invoke("fit data.h5 -o model.h5").stderr
    assert "left\n" in log
    assert "\r" not in log
    assert not invoke("fit data.h5 -o other.h5 --quiet").stderr


def test_a_terminal_gets_a_bar():
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run(
        [*COMMAND, "fit", "data.h5", "-o", "m.h5"],
        stderr=theirs,
        stdout=subprocess.PIPE,
        check=True,
    )
    shown = os.read(ours, 10_000).decode()
    os.close(ours)
    os.close(theirs)
    for expected in ("Pass 1: 100%", "3.00k/3.00k", "<00:00", "rows/s", "B/s"):
        assert expected in shown


@pytest.mark.parametrize(
    "command", ["", "reduce", "fit", "transform", "inverse", "inspect", "merge"]
)
def test_help_shows_an_example(command):
    assert f"Example:\n    streampca {command}" in invoke(f"{command} --help").stdout


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"numpy", "pydantic", "rich"}),
        ("reduce data.h5 -k 2 -o s.zarr", {"dask", "sklearn", "zarr"}),
    ],
)
def test_only_what_is_used_is_imported(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "streampca", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & unwanted


def test_memory_as_kubernetes_spells_it():
    write_npy("few.npy", sample(20, 3))
    assert succeed("fit few.npy -o m.h5 --dry-run --memory 2Gi")["memory_budget_bytes"] == 2**31


@pytest.mark.parametrize("verb", ["reduce few.npy -k 2", "transform m.h5 few.npy", "merge m.h5"])
def test_a_dry_run_that_is_over_its_budget_shows_what_takes_the_memory(verb):
    streampca.fit(write_npy("few.npy", sample(20, 3)), "m.h5")
    result = invoke(line := f"{verb} -o out.h5 --dry-run --memory 1MB")
    assert (result.exit_code, "Raise --memory" in result.stderr) == (2, True)
    assert re.search(r"(?s)Python and libraries.*predicted, of 1\.0 MB allowed", result.stdout)
    record = json.loads(invoke(f"{line} --json").stdout)
    assert record["predicted_peak_memory_bytes"] > record["memory_budget_bytes"] == 10**6
    assert record["exit_status"] == 2


@pytest.mark.parametrize(
    "line",
    [
        "inspect t.parquet",
        "fit t.parquet -o m.h5",
        "fit t.parquet --columns nothing -o m.h5",
        "fit t.parquet --columns b --normalize-total 1 --id-column c -o m.h5",
        "fit few.parquet t.parquet -o m.h5",
        "inspect named.h5",
    ],
)
def test_a_line_end_in_a_name_starts_no_line(line):
    frame = pd.DataFrame(sample(20, 3) + 9, columns=["a\nforged", "b", "c"])
    frame.assign(**{"text\nforged": "x"}).to_parquet("t.parquet")
    frame[["b", "c"]].to_parquet("few.parquet")
    streampca.fit(frame, "named.h5")
    shown = invoke(line).output
    assert "\\nforged" in shown
    assert "\nforged" not in shown


def test_only_a_flag_that_names_nothing_may_be_repeated():
    pd.DataFrame(sample(20, 3), columns=list("abc")).assign(g="x", h="y").to_parquet("t.parquet")
    refused = invoke("fit t.parquet --id-column g --id-column h -o m.h5")
    assert (refused.exit_code, "--id-column is given more than once" in refused.stderr) == (2, True)
    assert succeed("fit t.parquet -k 1 -k 2 -o m.h5")["n_components"] == 2


def test_a_fresh_process_has_the_filters_of_hdf5plugin():
    write_hdf5("blosc.h5", rows := sample(50, 3), **hdf5plugin.Blosc())
    assert spawn("fit blosc.h5 -o m.h5").returncode == 0
    assert_exact(streampca.load("m.h5"), rows)
