"""Columns that start late or are spelt oddly, and totals anywhere near a table's ends."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, sample
from tests.io.test_table_edges import as_released, run, written

DATA = sample(60, 12).round(6)
FEW = (50 + 9 * sample(60, 3)).round(3)
NAMED = pd.DataFrame(FEW, columns=list("abc")).assign(name=[f"r{n}" for n in range(60)])
PADDING = "x" * 9000  # so that the first lines end at about row 30


@pytest.fixture(autouse=True)
def _in_small_batches(monkeypatch):
    monkeypatch.setattr("streampca.sizes.SIZES.csv_batch_characters", 1)


def saved(records, name):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith("jsonl"):
        return written(*map(json.dumps, records), name=name)
    frame = pd.DataFrame(records)
    (frame.to_csv if name.endswith("csv") else frame.to_parquet)(name, index=False)
    return name


def fitted(arguments, remedy=None):
    """Fit, after adding the words of a refusal that match `remedy`."""
    line = f"fit {arguments} -k 1 -o m.h5 --quiet --overwrite"
    if remedy:
        refused = run(line)
        assert refused.exit_code == 2
        line += " " + " ".join(re.findall(remedy, refused.stderr))
    done = run(line)
    assert (done.exit_code, done.stderr) == (0, "")
    return streampca.load("m.h5")


def late(blank, values=DATA):
    rows = [{"text": PADDING, "a": a, "b": b} for a, b, _ in FEW.tolist()]
    return [row | (blank if n < 40 else {"e": values[n].tolist()}) for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("name", "blank", "remedy"),
    [
        ("t.jsonl", {"e": None}, None),
        ("t.jsonl", {}, "--dataset '.*?'"),
        ("t.csv", {"e": None}, "--dataset '.*?'"),
    ],
)
def test_vectors_that_start_late(name, blank, remedy):
    model = fitted(f"{saved(late(blank), name)} --missing drop", remedy)
    assert_exact(model, DATA[40:])
    streampca.transform(model, name, "s.npy")
    assert_close(np.load("s.npy")[40:], model.transform(DATA[40:]), atol=1e-12)
    assert_exact(fitted(f"{name} --columns a,b"), FEW[:, :2])


def test_a_number_that_starts_late():
    name = saved(late({}, FEW[:, 2]), "t.jsonl")
    assert_exact(fitted(f"{name} --missing drop", "--columns '.*?'"), FEW[40:])
    assert_exact(fitted(f"{name} --exclude e"), FEW[:, :2])
    assert_exact(model := fitted(f"{name} --columns a,b"), FEW[:, :2])
    streampca.transform(model, name, "s.npy")
    assert_close(np.load("s.npy"), model.transform(FEW[:, :2]), atol=1e-12)


def test_text_that_starts_late():
    assert_exact(fitted(saved(late({"e": None}, np.full(60, "hi")), "t.jsonl")), FEW[:, :2])


def joined(separator, data=DATA):
    return [separator.join(map(str, each)) for each in data.tolist()]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("separator", [",", ", ", ";", "|", " "])
def test_vectors_without_brackets(separator, delimiter, header):
    frame = NAMED[["name", "a"]].assign(e=joined(separator))
    frame.to_csv("t.txt", sep=delimiter, header=header, index=False)
    assert_exact(streampca.fit("t.txt"), DATA)


def test_a_model_of_the_first_release_takes_those_for_text():
    name = saved(NAMED.assign(e=joined(";")), "t.csv")
    model = as_released(streampca.fit(FEW))
    streampca.transform(model, name, "s.npy")
    assert_close(np.load("s.npy"), model.transform(FEW), atol=1e-12)


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_lists_of_numbers_in_quotes(name):
    rows = [{"n": n % 7, "e": list(map(str, each))} for n, each in enumerate(DATA.tolist())]
    assert_exact(streampca.fit(saved(rows, name)), DATA)


def test_a_frame_asks_about_vectors_without_brackets():
    name = saved(NAMED.assign(e=joined("|")), "t.parquet")
    assert_exact(fitted(name, "--dataset '.*?'"), DATA)


@pytest.mark.parametrize("cell", ["1|2|3|4|5", "at 1.5;2.5", str(list("123456789"))])
@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_codes_and_places_are_no_vectors(cell, name):
    assert_exact(streampca.fit(saved(NAMED.assign(e=cell).to_dict("records"), name)), FEW)


def test_a_name_with_a_bar_sets_no_list_apart():
    rows = (f"G{n}|{7000 + n},{each}" for n, each in enumerate(joined(",")))
    assert_exact(streampca.fit(written(*rows)), DATA)


def test_short_vectors_after_a_tab():
    name = written(*(f"d{n}\t{each}" for n, each in enumerate(joined(" ", FEW))))
    assert_exact(fitted(name, "--dataset '.*?'"), FEW)
    assert_exact(fitted(f"{name} --delimiter ' '"), FEW)


@pytest.mark.parametrize("start", ["1 1:0.5 7:2", "# made\n-1 3:1\n+1 qid:4 2:1 9:1"])
def test_libsvm_is_named(start):
    with pytest.raises(InputError, match="is a LIBSVM file"):
        streampca.fit(written(start, "0 2:1 3:4"))


def test_times_of_day_are_no_libsvm():
    assert_exact(streampca.fit(written(*(f"{a} 12:30 13:45" for a in FEW[:, 0]))), FEW[:, :1])


def summary(name, how="sum"):
    return NAMED[list("abc")].agg([how]).assign(name=name)


TOTALS = {
    "before an average": [NAMED, summary("Total"), summary("Average", "mean")],
    "after an average": [NAMED, summary("Mean", "mean"), summary("Total")],
    "first": [summary("Total"), NAMED],
    "first, with a sample's name": [summary("r7"), NAMED],
}


@pytest.mark.parametrize("case", TOTALS)
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_totals_that_are_not_last(case, name):
    saved(pd.concat(TOTALS[case]).to_dict("records"), name)
    assert_exact(fitted(name, "--where '.*?'"), FEW)


def test_totals_under_a_heading_with_an_operator():
    name = saved(pd.concat(TOTALS["first"]).rename(columns={"name": "age>=18"}), "t.csv")
    assert_exact(fitted(name, "--where '.*?'"), FEW)


def test_totals_in_the_first_row_of_a_turned_table():
    name = saved(pd.concat(TOTALS["first"]), "t.csv")
    assert_exact(fitted(f"{name} --sample-axes 1", "--where '.*?'"), FEW.T)


@pytest.mark.parametrize("name", ["Total", ""])
def test_a_total_in_one_file_costs_the_others_no_row(name):
    saved(pd.concat([NAMED, summary(name)]), "f/1.csv")
    saved(NAMED.assign(a=NAMED.a + 1, name="x" + NAMED.name), "f/2.csv")
    assert_exact(fitted("f", r"--where '.*?'|--skip-footer \d"), np.r_[FEW, FEW + np.eye(3)[0]])


def test_numbers_as_text_under_awkward_names():
    names = {"b": "owner's", "c": "price, net"}
    name = saved(NAMED.astype(dict.fromkeys(names, str)).rename(columns=names), "t.parquet")
    assert_exact(fitted(name, "--columns '.*?'"), FEW)
    assert_exact(fitted(name, "--exclude '.*?'"), FEW[:, :1])


def test_a_second_id():
    name = saved(NAMED.assign(id=np.arange(60), user_id=7), "t.csv")
    assert_exact(fitted(f"{name} --id-column id", "--exclude '.*?'"), FEW)


def test_a_benchmark_file_that_is_cut_short_says_what_it_holds():
    Path("a.fbin").write_bytes(np.array([999, 12], "<u4").tobytes() + DATA.astype("<f4").tobytes())
    with pytest.raises(InputError, match="promises 999 rows of 12, and holds 60"):
        streampca.fit("a.fbin")


def with_a_part_of_nulls(suffix, at):
    saved([{"id": "k", "e": each} for each in DATA.tolist()], f"f/1.{suffix}")
    if suffix == "parquet":
        nulls = pa.array([None] * 5, pa.list_(pa.float64()))
        pq.write_table(pa.table({"id": ["n"] * 5, "e": nulls}), f"f/{at}.parquet")
    else:
        saved([{"id": "n", "e": None}] * 5, f"f/{at}.{suffix}")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_a_model_gives_gaps_for_a_part_whose_vectors_are_all_null(suffix):
    with_a_part_of_nulls(suffix, 0)
    model = fitted(f"f/1.{suffix} --missing drop")
    streampca.transform(model, "f", "s.npy")
    assert np.isnan(np.load("s.npy")[:5]).all()
    assert_close(np.load("s.npy")[5:], model.transform(DATA), atol=1e-12)
    with pytest.raises(InputError, match="has no values"):
        streampca.fit(f"f/0.{suffix}", dataset="e")
