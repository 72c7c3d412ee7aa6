"""What lies above, below and among a table's rows is read rightly, or settled by a few words."""

import json
import re
import shlex
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import streampca
from streampca import InputError
from streampca.cli.commands import app
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, doubting, noting, sample, spawn

DATA = (50 + 9 * sample(40, 4)).round(3)
FRAME = pd.DataFrame(DATA, columns=list("abcd"))
NAMED = FRAME.rename(index="r{}".format).rename_axis("name")
TOTALLED = pd.concat([NAMED, NAMED.sum().to_frame("Total").T]).rename_axis("name")
LINES = FRAME.to_csv(index=False).splitlines()
COUNTS = np.random.default_rng(0).poisson(30, (40, 6))


def as_released(model):
    return replace(model, version="0.1.0")


def written(*lines, name="t.csv"):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def saved(frame, suffix):
    name = f"t.{suffix}"
    {
        "csv": frame.to_csv,
        "parquet": lambda path: frame.to_parquet(path, row_group_size=20),
        "arrow": frame.reset_index().to_feather,
        "h5": lambda path: frame.to_hdf(path, key="t"),
        "jsonl": lambda path: frame.reset_index().to_json(path, orient="records", lines=True),
    }[suffix](name)
    return name


def run(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def with_codes():
    dated = FRAME.set_axis([f"{n % 12 + 1}/1/{1959 + n // 12}" for n in range(40)]).to_csv()
    return written("date,a,b,c,d", "Transform:,5,5,2,1", *dated.splitlines()[1:])


def with_counters(suffix):
    names = [*map("g{}".format, range(38)), "__no_feature", "__ambiguous"]
    return saved(pd.DataFrame(COUNTS, pd.Index(names, name="gene")).add_prefix("s"), suffix)


def with_ids_for_names(ids=(7157, 672, 1956, 3845), data=DATA):
    return written(pd.DataFrame(data, columns=list(ids)).to_csv(index=False))


SUFFIXES = ("csv", "parquet", "arrow", "h5", "jsonl")
FOOTER = r"--skip-footer \d+"
# Each has its arguments, the pattern of the remedy in its refusal, and the right rows.
SETTLED = {
    **{f"totals in {s}": (lambda s=s: saved(TOTALLED, s), FOOTER, DATA) for s in SUFFIXES},
    "totals above a note": (lambda: written(TOTALLED.to_csv(), "Source: a survey"), FOOTER, DATA),
    "a footer with numbers": (
        lambda: written(*LINES, "", "Count,40", "Made,in,2019"),
        FOOTER,
        DATA,
    ),
    "codes": (with_codes, "--where '[^']+'", DATA),
    "counters": (lambda: with_counters("csv"), FOOTER, COUNTS[:38]),
    **{
        f"counters, turned, in {s}": (
            lambda s=s: f"{with_counters(s)} --sample-axes 1",
            FOOTER,
            COUNTS[:38].T,
        )
        for s in ("csv", "parquet")
    },
    "totals, turned": (lambda: f"{saved(TOTALLED, 'parquet')} --sample-axes 1", FOOTER, DATA.T),
    **{
        f"text in {s}, {word}": (
            lambda s=s: saved(NAMED.astype({"b": str}), s),
            f"--{word} '[^']+'",
            rows,
        )
        for s in ("parquet", "arrow", "jsonl")
        for word, rows in {"columns": DATA, "exclude": np.delete(DATA, 1, 1)}.items()
    },
    "only text": (lambda: saved(NAMED.astype(str), "parquet"), "--columns '[^']+'", DATA),
    "ids for names": (with_ids_for_names, " --header", DATA),
    "ids above counts": (
        lambda: with_ids_for_names(data=COUNTS[:, :4]),
        " --header",
        COUNTS[:, :4],
    ),
    "words": (
        lambda: written(",,p,q", "a,b,,d", *LINES[1:]),
        r"--skip-rows \d --header",
        DATA,
    ),
    "uneven": (
        lambda: written("Temp C b c d", *(line.replace(",", " ") for line in LINES[1:])),
        r"--skip-rows \d",
        DATA,
    ),
    "level": (
        lambda: written("T,T,P,P", "85,50,85,50", *LINES[1:]),
        r"--skip-rows \d",
        np.vstack([[85, 50, 85, 50], DATA]),
    ),
    "annotation": (
        lambda: f"{saved(NAMED.assign(Length=900.5), 'csv')} --sample-axes 1",
        "--where '[^']+'",
        DATA.T,
    ),
    "named like an id": (lambda: saved(NAMED.assign(id=7), "csv"), r"--id-column '\w+'", DATA),
    "serial dates": (
        lambda: saved(NAMED.assign(day=43843 + np.arange(40)), "csv"),
        r"--id-column '\w+'",
        DATA,
    ),
    "ids of features": (
        lambda: (
            written(FRAME.set_axis(np.arange(40) * 7 % 41).to_csv(index_label="g"))
            + " --sample-axes 1"
        ),
        r"--id-column '\w+'",
        DATA.T,
    ),
}


@pytest.mark.parametrize("case", SETTLED)
def test_the_words_of_a_refusal_give_the_right_result(case):
    make, remedy, rows = SETTLED[case]
    refused = run(line := f"reduce {make()} -k 2 -o s.parquet --model m.h5 --quiet")
    assert refused.exit_code == 2
    settled = run(f"{line} {re.search(remedy, refused.stderr)[0]}")
    assert (settled.exit_code, settled.stderr) == (0, "")
    assert_exact(streampca.load("m.h5"), rows)
    assert len(pd.read_parquet("s.parquet")) == len(rows)


def test_ids_that_only_their_values_show():
    name = written(FRAME.assign(number=np.arange(40) * 9).to_csv(index=False))
    with pytest.raises(InputError, match=r"column 'number' .* give it to id_column"):
        streampca.fit(name)
    assert_exact(streampca.fit(name, id_column="number"), DATA)


def test_a_footer_is_no_part_of_the_model_and_a_frame_can_have_one():
    model = streampca.fit(TOTALLED, skip_footer=1)
    assert_exact(model, DATA)
    streampca.transform(model, saved(NAMED, "csv"), "s.npy")
    assert len(np.load("s.npy")) == 40
    with pytest.raises(InputError, match="Drop skip_footer"):
        streampca.fit(iter([FRAME]), skip_footer=1)
    with pytest.warns(streampca.StreamPCAWarning, match="is no table"):
        assert_exact(streampca.fit(DATA, skip_footer=1), DATA)
    for data in (FRAME, "t.csv"):
        with pytest.raises(InputError, match=r"leaves no row|has 0 rows"):
            streampca.fit(data, skip_footer=40)


def test_a_condition_settles_a_row_only_if_it_leaves_that_out():
    assert_exact(streampca.fit(name := saved(TOTALLED, "csv"), where="name!=Total"), DATA)
    with doubting("sum of the others"):
        streampca.fit(name, where="name!=r3")
    with doubting("a word where the rows below have a date"):
        streampca.fit(with_codes(), where="a<60")


@pytest.mark.parametrize("batch", [1, 1 << 19])
@pytest.mark.parametrize("footer", ["Source: a survey", "(40 rows)", "\n# done\n,,,", "End,,,"])
def test_a_note_below_the_table(footer, batch, monkeypatch):
    monkeypatch.setattr(SIZES, "csv_batch_characters", batch)
    with noting("follows the row in line 41"):
        assert_exact(streampca.fit(written(*LINES, footer)), DATA)
    with pytest.raises(InputError, match=r"line 2[12]"):
        streampca.fit(written(*LINES[:20], footer, *LINES[20:]))


@pytest.mark.parametrize("last", ["r4", "Rome", "r40,1.5", "r40,?,?,?,?"])
def test_a_damaged_last_row_is_no_note(last):
    with pytest.raises(InputError, match="line 42"):
        streampca.fit(written(*NAMED.to_csv().splitlines(), last))


@pytest.mark.parametrize("batch", [1, 1 << 19])
def test_a_row_of_delimiters_is_gaps_unless_it_trails(batch, monkeypatch):
    monkeypatch.setattr(SIZES, "csv_batch_characters", batch)
    head, *rows = FRAME.to_csv(index_label="n").splitlines()
    name = written(head, ",,,,", *rows[:9], "", *[",,,,"] * 300, *rows[9:], *[",,,,"] * 300)
    with pytest.raises(InputError, match=r"row 0, .* missing"):
        streampca.fit(name, id_column="n")
    model = streampca.reduce(name, "s.parquet", n_components=2, id_column="n", missing="drop")
    assert_exact(model, DATA)
    scores, kept = pd.read_parquet("s.parquet"), [*range(1, 10), *range(310, 341)]
    assert (len(scores), scores["n"].dropna().to_dict()) == (
        341,
        dict(zip(kept, range(40), strict=True)),
    )
    assert_close(scores.iloc[kept, 1:], model.transform(DATA), atol=1e-12)
    streampca.transform(as_released(model), name, "old.parquet")
    assert_close(pd.read_parquet("old.parquet").iloc[:, 1:], model.transform(DATA), atol=1e-12)


@pytest.mark.parametrize(("first", "name"), [("# a", "a"), ("# of rooms",) * 2, ("#CHR",) * 2])
def test_the_mark_before_a_header_of_numpy(first, name):
    model = streampca.fit(path := written(f"{first},b,c,d", *LINES[1:]))
    assert model.column_names == (name, "b", "c", "d")
    old = as_released(streampca.fit(FRAME.rename(columns={"a": first})))
    streampca.transform(old, path, "s.npy")
    assert_close(np.load("s.npy"), old.transform(DATA), atol=1e-12)


@pytest.mark.parametrize("first", ["0,0,0,0", "1.0,0.0,2.0,3.0", "50,48,51.5,47"])
def test_a_first_row_of_round_numbers_is_data(first):
    model = streampca.fit(written(first, *LINES[1:]))
    assert_exact(model, np.vstack([json.loads(f"[{first}]"), DATA]))


def test_sorted_salaries_are_no_dates():
    frame = FRAME.assign(pay=40_000 + np.sort(COUNTS[:, 0]), flat=45_000) * [9, 9, 9, 9, 1, 1]
    frame["pay"] += np.arange(40) // 20 * 50
    assert_exact(streampca.fit(written(frame.to_csv(index=False))), frame)


def test_a_nul_among_the_rows_is_named():
    with pytest.raises(InputError, match="line 4 has a NUL"):
        streampca.fit(written(*LINES[:3], "\0", *LINES[3:]))


def test_counts_need_no_header():
    assert_exact(streampca.fit(written(*(",".join(map(str, row)) for row in COUNTS))), COUNTS)


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("note", ["a|1|2|3|4|5|6|7", "x;1;2;3;4;5;6\tx", 'say ""|1|2|3|4|5|6'])
def test_delimiters_in_quoted_text(note, header):
    rows = [f'{line},"{note}"' for line in LINES[1:]]
    assert_exact(model := streampca.fit(written(*[f"{LINES[0]},note"] * header, *rows)), DATA)
    streampca.transform(as_released(model), "t.csv", "s.npy")
    assert_close(np.load("s.npy"), model.transform(DATA), atol=1e-12)


@pytest.mark.parametrize("at", [0, 20, 39])
@pytest.mark.parametrize("phrase", [". . .", "new york"])
def test_a_word_with_spaces_among_word_vectors(phrase, at):
    words = [phrase if n == at else f"w{n}" for n in range(40)]
    lines = (
        f"{word} {line.replace(',', ' ')}" for word, line in zip(words, LINES[1:], strict=True)
    )
    assert_exact(streampca.reduce(written(*lines), "s.csv", n_components=2, id_column="0"), DATA)
    assert pd.read_csv("s.csv")["0"].tolist() == words


def test_text_in_samples_that_a_condition_leaves_out():
    frame = NAMED.astype(object)
    frame.loc["r7", "a"] = "failed"
    name = saved(frame, "csv")
    assert_exact(streampca.fit(name, where="name!=r7"), np.delete(DATA, 7, 0))
    assert_exact(streampca.fit(name, where="sample!=a", sample_axes=1), DATA.T[1:])
    for options in ({"where": "name!=r8"}, {"where": "sample!=b", "sample_axes": 1}):
        with pytest.raises(InputError, match="line 9, column 'a' holds 'failed'"):
            streampca.fit(name, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, pa.table, lambda f: f.convert_dtypes()])
def test_numbers_held_as_text_in_memory(wrap):
    frame = FRAME.astype({"b": str})
    frame.loc[3, "b"] = ""
    with pytest.raises(InputError, match="held as text in 'b'"):
        streampca.fit(wrap(frame))
    model = streampca.fit(wrap(frame), columns=":,b", missing="drop")
    assert_exact(model, np.delete(DATA, 3, 0))
    assert_close(model.transform(wrap(frame[4:])), model.transform(DATA[4:]), atol=1e-12)
    frame.loc[3, "b"] = "n.d."
    with pytest.raises(InputError, match=r"a word among numbers.*n\.d\."):
        streampca.fit(wrap(frame), columns=":,b")


def test_codes_held_as_text_are_left_out_unasked():
    count = np.arange(40)
    codes = {"zip": 10001 + count % 5, "year": 2020 + count % 2, "key": count, "site_id": count % 3}
    frame = FRAME.assign(**{name: each.astype(str) for name, each in codes.items()})
    assert_exact(streampca.fit(frame.assign(month=["01", "12"] * 20, word="1st")), DATA)


def test_named_tuples_go_by_name():
    model = streampca.fit(list(NAMED.assign(text="x").itertuples()))
    assert model.column_names == tuple("abcd")
    assert_exact(model, DATA)
    rows = list(map(namedtuple("Row", "d c b a")._make, DATA[:, ::-1]))
    assert_close(model.transform(rows), model.transform(DATA), atol=1e-12)
    assert_exact(streampca.fit(iter([FRAME[:20], rows[20:]])), DATA)
    assert_close(as_released(model).transform(rows), model.transform(DATA[:, ::-1]), atol=1e-12)


def test_periods_come_out_as_they_are_spelt():
    frame = FRAME.set_axis(months := pd.period_range("2000-01", periods=40, freq="M", name="month"))
    frame.to_parquet("t.parquet")
    assert spawn("reduce t.parquet -k 2 -o file.csv").returncode == 0  # with no type registered yet
    streampca.reduce(frame, "frame.csv", n_components=2)
    for name in ("file.csv", "frame.csv"):
        assert pd.read_csv(name)["month"].tolist() == months.astype(str).tolist()


def test_labels_that_csv_has_escaped_are_read_back():
    groups = np.resize(["+x", "=y"], 40)
    name = saved(NAMED.assign(**{"+group": groups}), "parquet")
    options = {"center_by": "+group", "color_by": "+group", "report": "r.html"}
    streampca.inverse(streampca.reduce(name, "s.csv", n_components=4, **options), "s.csv", "b.npy")
    assert_close(np.load("b.npy"), DATA, atol=1e-11)


def test_rows_that_a_model_would_skip():
    with noting("skips lines that look like part of the table"):
        assert_exact(streampca.fit(written(*LINES[1:]), skip_rows=2), DATA[2:])
    streampca.fit(written("1,2", "3", *LINES), skip_rows=2).save("m.h5")
    refused = run(line := f"transform m.h5 {written(*LINES)} -o s.npy --quiet")
    assert run(f"{line} {re.search(r'--skip-rows [0-9]', refused.stderr)[0]}").stderr == ""
    assert_close(np.load("s.npy"), streampca.load("m.h5").transform(DATA), atol=1e-12)


def test_pickled_names_are_a_doubt_only_where_columns_are_matched():
    frame = FRAME.set_axis(list(map(np.str_, "abcd")), axis=1)
    frame[:20].to_hdf("a.h5", key="t", format="table")
    frame.iloc[20:, ::-1].to_hdf("b.h5", key="t", format="table")
    with noting("pickled objects"):
        assert_exact(streampca.fit("a.h5"), DATA[:20])
    with pytest.raises(InputError, match="write their names as plain str"):
        streampca.fit(["a.h5", "b.h5"])
    for name in ("a.h5", "b.h5"):
        pd.read_hdf(name).rename(columns=str).to_hdf(name, key="t", mode="w")
    assert_exact(streampca.fit(["a.h5", "b.h5"]), DATA)
