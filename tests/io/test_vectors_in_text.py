"""Vectors in JSON Lines, in the cells of a CSV and in benchmark files give what the array gives."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    at_the_least_budget,
    invoke,
    noting,
    sample,
    scores_of,
)
from tests.io.test_table_edges import as_released

DATA = sample(60, 20).round(6)
LISTS = DATA.tolist()
IDS = [f"d{n}" for n in range(60)]


def json_lines(records, name="e.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return name


def documents(lists=LISTS):
    return [{"id": IDS[n], "text": 'a, "b"\n', "n": n % 7, "e": v} for n, v in enumerate(lists)]


def cells(spell, lists=LISTS, **writing):
    frame = pd.DataFrame({"id": IDS, "n": np.arange(60) % 7, "e": list(map(spell, lists))})
    frame.to_csv("e.csv", **{"index": False} | writing)
    return "e.csv"


def commas(vector, brackets="[]"):
    return brackets[0] + ",".join(map(str, vector)) + brackets[1]


def unquoted(delimiter):
    rows = (f"{IDS[n]}{delimiter}{n % 7}{delimiter}{commas(v)}\n" for n, v in enumerate(LISTS))
    Path("e.csv").write_text(delimiter.join(["id", "n", "e\n"]) + "".join(rows))
    return "e.csv"


def above(text, name):
    Path(name).write_text(text + Path(name).read_text())
    return name


def gzipped(name):
    Path("e.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    return "e.gz"


WITH_IDS = {
    "objects": lambda: json_lines(documents()),
    "compressed": lambda: gzipped(json_lines(documents())),
    "nested": lambda: json_lines({"id": d["id"], "body": [{"e": d["e"]}]} for d in documents()),
    "lists in strings": lambda: json_lines(d | {"e": commas(d["e"])} for d in documents()),
    "lists with ids": lambda: json_lines(
        {"id": i, "e": [v]} for i, v in zip(IDS, LISTS, strict=True)
    ),
    "pandas": lambda: cells(list),
    "pandas' index": lambda: cells(list, index=True),
    "tuples": lambda: cells(tuple),
    "NumPy": lambda: cells(np.array),
    "NumPy's repr": lambda: cells(lambda v: repr(np.array(v))),
    "NumPy's scalars": lambda: cells(lambda v: repr(list(np.array(v)))),
    "Postgres": lambda: cells(lambda v: commas(v, "{}")),
    "pgvector": lambda: cells(commas),
    "semicolons": lambda: cells(list, sep=";"),
    "tabs, unquoted": lambda: unquoted("\t"),
    "commas, unquoted": lambda: unquoted(","),
    "spaces, unquoted": lambda: unquoted(" "),
}


@pytest.mark.parametrize("batch", [1, 1 << 19])
@pytest.mark.parametrize("make", WITH_IDS.values(), ids=WITH_IDS)
def test_vectors_beside_ids(make, batch, monkeypatch):
    monkeypatch.setattr(SIZES, "csv_batch_characters", batch)
    model = streampca.reduce(name := make(), "s.parquet", n_components=3, id_column="id")
    assert_exact(model, DATA)
    streampca.transform(model, name, "t.parquet")
    for scores in map(pd.read_parquet, ["s.parquet", "t.parquet"]):
        assert scores["id"].tolist() == IDS
        assert_same_up_to_signs(np.stack(scores.iloc[:, -1]), scores_of(DATA, 3), atol=1e-12)


def numbered(records):
    return [{f"x{at}": value for at, value in enumerate(each)} for each in records]


BARE = {
    "lists": lambda: json_lines(LISTS),
    "ids, then values": lambda: json_lines([i, *v] for i, v in zip(IDS, LISTS, strict=True)),
    "columns": lambda: json_lines(numbered(LISTS)),
    "keys in any order": lambda: json_lines(
        dict(list(each.items())[:: (-1) ** n]) for n, each in enumerate(numbered(LISTS))
    ),
    "no header": lambda: cells(commas, header=False, sep="\t"),
    "comments": lambda: above("// made by a script\n# today\n", json_lines(documents())),
    "JSON above CSV": lambda: above('{"made": "today"}\n', cells(list)),
    "one column": lambda: cells(np.array, columns=["e"]),
    "a series": lambda: pd.Series(LISTS).to_csv("e.csv") or "e.csv",
}


@pytest.mark.parametrize("make", BARE.values(), ids=BARE)
def test_other_layouts(make):
    assert_exact(streampca.fit(make()), DATA)


WRITERS = {
    "JSON": lambda lists: json_lines(documents(lists)),
    "CSV": lambda v: cells(lambda x: x, v),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_gaps_conditions_and_the_other_columns(write):
    name = write([None, [np.nan] * 20, [-999.0] * 20, *LISTS[3:]])
    with noting("3 of 60 rows"):
        assert_exact(streampca.fit(name, missing="drop", na_values=-999), DATA[3:])
    assert_exact(streampca.fit(name, where="n>2"), DATA[np.arange(60) % 7 > 2])
    assert_exact(streampca.fit(name, dataset="/"), np.arange(60)[:, None] % 7)
    assert re.search(r"e +\? x 20", invoke(f"inspect {name}").stdout)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    ("odd", "message"), [([1.5] * 19, "list of length 19"), (["a"] * 20, "no list of numbers")]
)
@pytest.mark.parametrize("row", [0, 42, 59])
def test_an_odd_list_is_named_unless_a_condition_leaves_it_out(write, odd, message, row):
    name = write([*LISTS[:row], odd, *LISTS[row + 1 :]])
    with pytest.raises(InputError, match=f"line {row + 1 + name.endswith('csv')}, .*{message}"):
        streampca.fit(name)
    assert_exact(streampca.fit(name, where=f"id!=d{row}"), np.delete(DATA, row, 0))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_file_cut_short_in_its_last_number_is_refused(write):
    path = Path(write(LISTS))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=r"line 6[01]"):
        streampca.fit(path)


def test_nulls_of_postgres_and_of_a_lone_column():
    rows = (f"d{n}\t{commas(each)}\n" for n, each in enumerate(LISTS))
    Path("e.tsv").write_text("first\t\\N\n" + "".join(rows))
    pd.DataFrame({"e": [None, *LISTS]}).to_csv("e.csv", index=False)
    for name in ("e.tsv", "e.csv"):
        with noting("1 of 61 rows"):
            assert_exact(streampca.fit(name, missing="drop"), DATA)


def test_lists_that_numpy_has_elided_are_refused():
    name = cells(np.array, sample(60, 1536))
    with pytest.raises(InputError, match=r"line 2, column 'e' .* '\.\.\.' in place of"):
        streampca.fit(name)
    assert streampca.fit(name, columns="n").column_names == ("n",)


@pytest.mark.parametrize("note", ["(51.5, -0.12)", "[0.5, 1.0]", "Smith [1]", "[]", None])
def test_text_with_brackets_is_no_data(note):
    notes = [note or str(list(range(n % 9))) for n in range(60)]
    pd.DataFrame(DATA).add_prefix("x").assign(note=notes).to_csv("t.csv", index=False)
    assert_exact(streampca.reduce("t.csv", "s.parquet", n_components=2, carry="note"), DATA)
    assert pd.read_parquet("s.parquet")["note"].tolist() == notes


@pytest.mark.parametrize("stored", [False, True])
def test_lists_that_a_frame_holds_as_text(stored):
    data = frame = pd.read_csv(cells(list))
    if stored:
        frame.to_parquet(data := "e.parquet")
    with pytest.raises(InputError, match=r"held as text in 'e'.*dataset='e'"):
        streampca.fit(data)
    assert_exact(model := streampca.fit(data, dataset="e"), DATA)
    assert_close(model.transform(data), model.transform(DATA), atol=1e-12)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [documents(), LISTS], ids=["objects", "lists"])
def test_one_json_document_is_called_that(document, indent):
    Path("e.json").write_text(json.dumps(document, indent=indent))
    with pytest.raises(InputError, match="is JSON, but its first line is no row"):
        streampca.fit("e.json")


def test_a_title_above_json_is_no_reason_to_split_it():
    with pytest.raises(InputError, match=r"is JSON, but .* give skip_rows"):
        streampca.fit(name := above("Export\n", json_lines(documents())))
    assert_exact(streampca.fit(name, skip_rows=1), DATA)


def test_labels_keep_their_types_in_json():
    rows = [
        {"big": 2**62 + n, "code": f"{n}", "odd": "\ud83d", "e": v} for n, v in enumerate(LISTS)
    ]
    streampca.reduce(json_lines(rows), "s.parquet", n_components=2, carry="big,code,odd")
    scores = pd.read_parquet("s.parquet")
    assert scores.loc[7, ["big", "code", "odd"]].tolist() == [2**62 + 7, "7", "?"]


def test_a_key_that_comes_late_is_a_doubt():
    data = sample(9000, 3)
    rows = numbered(data.tolist())
    for each in rows[:8000]:
        del each["x2"]
    with pytest.raises(InputError, match=r"line 8001 has a number for 'x2'.*columns=':,x2'"):
        streampca.fit(json_lines(rows), missing="drop")
    rows[0]["x2"] = None
    assert_exact(streampca.fit(json_lines(rows), missing="drop"), data[8000:])


def benchmark_file(suffix, data):
    rows, length = data.shape
    header = np.array([rows, length], "<i4").tobytes() if suffix.endswith("bin") else b""
    prefix = b"" if header else np.array(length, "<i4").tobytes()
    Path(name := f"base.{suffix}").write_bytes(
        header + b"".join(prefix + v.tobytes() for v in data)
    )
    return name


KINDS = {"fvecs": "f4", "bvecs": "u1", "ivecs": "i4", "fbin": "f4", "u8bin": "u1", "i8bin": "i1"}


@pytest.mark.parametrize("suffix", KINDS)
@pytest.mark.parametrize("length", [1, 5, 128])
def test_benchmark_files(suffix, length, monkeypatch):
    data = np.random.default_rng(0).integers(-128, 128, (2500, length)).astype(KINDS[suffix])
    monkeypatch.setattr("streampca.storage.disk.Scratch.new_folder", None)  # so nothing is copied
    assert_exact(streampca.fit(name := benchmark_file(suffix, data)), data)
    Path(name).write_bytes(Path(name).read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated or corrupt"):
        streampca.fit(name)


def test_vectors_of_other_lengths_are_refused_though_the_size_fits():
    lengths = [4, 4, 9, 4, 4]
    Path("a.ivecs").write_bytes(
        b"".join(np.r_[n, np.ones(n)].astype("<i4").tobytes() for n in lengths)
    )
    with pytest.raises(InputError, match="first vector has 4 values, and not all"):
        streampca.fit("a.ivecs")


UNREAD = {
    "a.nii": (bytes([92, 1]) + bytes(342) + b"n+1\0" + bytes(99), "a NIfTI image"),
    "a.nii.gz": (gzip.compress(bytes(344) + b"n+1\0" + bytes(99)), "a NIfTI image"),
    "a.xls": (b"\xd0\xcf\x11\xe0" + bytes(99), "an Excel workbook"),
    "a.npy.gz": (gzip.compress(b"\x93NUMPY\1\0"), "Decompress it"),
    "a.raw": (DATA.tobytes(), "in no format"),
    "a.f4.gz": (gzip.compress(DATA.astype("f4").tobytes()), "in no format"),
    "a.i2": (np.arange(3000, dtype="i2").tobytes(), "in no format"),
    "a.h5": (DATA.tobytes(), "in no format"),
    "white": (b"\xfe" * 5000, "in no format"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_other_formats_get_no_advice_on_encodings(name):
    Path(name).write_bytes(UNREAD[name][0])
    result = invoke(f"fit {name} -o m.h5")
    assert (result.exit_code, UNREAD[name][1] in result.stderr) == (2, True)
    assert "encoding" not in result.stderr


def test_a_model_of_the_first_release_splits_json_as_it_did():
    model = streampca.fit(DATA[:, 1:-1], n_components=2)
    name = json_lines({"id": i, "e": v} for i, v in zip(IDS, LISTS, strict=True))
    with pytest.raises(InputError, match="has 20 columns"):
        streampca.transform(model, name, "new.npy")
    streampca.transform(model := as_released(model), name, "old.npy")
    assert_close(np.load("old.npy"), model.transform(DATA[:, 1:-1]), atol=1e-12)
    pd.DataFrame({"e": LISTS}).to_parquet("e.parquet")
    streampca.transform(model := as_released(streampca.fit("e.parquet")), name, "named.npy")
    assert_close(np.load("named.npy"), model.transform(DATA), atol=1e-12)


def test_in_a_bucket(bucket):
    for name in (gzipped(json_lines(documents())), benchmark_file("fvecs", DATA.astype("f4"))):
        assert_exact(streampca.fit(bucket.put(name)), DATA if name == "e.gz" else DATA.astype("f4"))


def test_a_nightly_feed_of_json_lines():
    job = {"inputs": ["day-*.jsonl"], "output": "out", "n_components": 2, "id_column": "id"}
    for day, rows in enumerate([slice(30), slice(30, 60)]):
        json_lines(documents()[rows], f"day-{day}.jsonl")
        assert streampca.run(job)["rows_read"] == 30
    assert_exact(streampca.load("out/model.h5"), DATA)


@pytest.mark.slow
def test_on_a_cluster():
    names = [json_lines(documents()), cells(list), benchmark_file("fvecs", DATA.astype("f4"))]
    model = streampca.fit(names, scheduler="local", workers=2, allow="repeats")
    assert_exact(model, np.vstack([DATA, DATA, DATA.astype("f4")]))


@pytest.mark.slow
@pytest.mark.parametrize("line", ['{{"id": {}, "e": {}}}\n', '{},"{}"\n'], ids=["JSON", "CSV"])
def test_within_the_budget(line):
    digits = np.random.default_rng(0).integers(0, 10, (200, 768)).tolist()
    lists = [commas(each) for each in digits]
    with Path("big.txt").open("w") as file:
        file.writelines(
            line.format(n, lists[n % 200] if n < 20_000 else "null") for n in range(60_000)
        )
    at_the_least_budget("fit big.txt -k 2 --missing drop -o m.h5")


def test_a_dotted_key_beside_an_object_of_its_name():
    rows = np.random.default_rng(0).normal(size=(20, 2))
    records = ({"a.b": one, "a": {"b": other}} for one, other in rows.tolist())
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert_exact(streampca.fit("t.jsonl"), rows)
