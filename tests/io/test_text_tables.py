"""A table as people save it gives the clean file's result, or a message that names the cause."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import streampca
from streampca import InputError
from streampca.io.readers.csv import CsvTable
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, doubting, noting, sample

DATA = (sample(40, 3) * 100).round(2)
NAMES = ("höhe", "b", "c")
ROWS = "".join(",".join(map(str, row)) + "\n" for row in DATA.tolist())
CLEAN = ",".join(NAMES) + "\n" + ROWS
LINES = CLEAN.splitlines()
ALIGNED = "".join("{:>12}{:>12}{:>12}  \n".format(*line.split(",")) for line in LINES)


def fitted(content, **options):
    Path("data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return streampca.fit("data.csv", **options)


def zipped(text):
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", text)
    return Path("data.zip").read_bytes()


def with_cell(cell, line=30):
    changed = LINES[line].split(",")
    return "\n".join([*LINES[:line], f"{changed[0]},{cell},{changed[2]}", *LINES[line + 1 :]])


SAME = {
    "clean": lambda: CLEAN,
    "semicolons": lambda: CLEAN.replace(",", ";"),
    "tabs": lambda: CLEAN.replace(",", "\t"),
    "bars": lambda: CLEAN.replace(",", "|"),
    "CRLF and a byte-order mark": lambda: "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": lambda: CLEAN.replace("\n", "\r"),
    "no last newline": lambda: CLEAN.rstrip(),
    "quotes": lambda: "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "spaces after commas": lambda: CLEAN.replace(",", ", "),
    "blank rows": lambda: "\n" + CLEAN.replace("\n", "\n\n", 5) + "\n  \n",
    "a title": lambda: "Survey of 2019\n\n" + CLEAN,
    "a padded title": lambda: "Survey of 2019,,\n,,\n" + CLEAN,
    "comments above": lambda: "# made by a logger\n# version 2\n" + CLEAN,
    "Excel's sep line": lambda: "sep=;\n" + CLEAN.replace(",", ";"),
    "R's row names": lambda: "\n".join(
        [LINES[0], *(f"{n},{line}" for n, line in enumerate(LINES[1:]))]
    ),
    "pandas' index": lambda: pd.DataFrame(DATA, columns=NAMES).to_csv(),
    "pandas' index, twice": lambda: (
        pd.DataFrame(DATA, columns=NAMES).reset_index(names="Unnamed: 0").to_csv()
    ),
    "single quotes": lambda: "\n".join("'" + line.replace(",", "','") + "'" for line in LINES),
    "single spaces": lambda: CLEAN.replace(",", " "),
    "aligned": lambda: ALIGNED,
    "aligned, with tabs too": lambda: ALIGNED.replace("      ", "\t"),
    "aligned, below titles": lambda: f"Run 5 of the survey\n# made in 2019\nResults\n\n{ALIGNED}",
    "NumPy's header": lambda: "# " + CLEAN.replace(",", " "),
    "R's write.table": lambda: (
        '"höhe" "b" "c"\n'
        + "".join(f'"row {n}" {line}\n'.replace(",", " ") for n, line in enumerate(LINES[1:]))
    ),
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "bzip2": lambda: bz2.compress(CLEAN.encode()),
    "xz": lambda: lzma.compress(CLEAN.encode()),
    "zstd": lambda: pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": lambda: zipped(CLEAN),
}


@pytest.mark.parametrize("make", SAME.values(), ids=SAME)
def test_the_same_as_a_clean_file(make):
    model = fitted(make())
    assert model.column_names == NAMES
    assert_exact(model, DATA)


@pytest.mark.parametrize("content", [ROWS, f"A title\n{ROWS}", ALIGNED.partition("\n")[2]])
def test_no_header(content):
    model = fitted(content)
    assert model.column_names is None
    assert_exact(model, DATA)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "decimal=','", {"decimal": ","}),
        (CLEAN.replace(",", "\t").replace(".", ","), "decimal=','", {"decimal": ","}),
        (CLEAN.encode("cp1252"), 'encoding="cp1252"', {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), 'encoding="utf-16"', {"encoding": "utf-16"}),
        (CLEAN.replace(",", " ").replace(".", ","), "decimal=','", {"decimal": ","}),
        ("1990,2000,2015\n" + ROWS, "header=False or header=True", {"header": True}),
        ("0,1,2\n" + ROWS, "header=False or header=True", {"header": True}),
    ],
    ids=range(7),
)
def test_the_message_names_the_option_that_reads_it(content, message, options):
    with pytest.raises(InputError, match=message):
        fitted(content)
    model = fitted(content, **options)
    assert_exact(model, DATA)
    streampca.transform(model, "data.csv", "scores.npy")  # with no option repeated
    assert_close(np.load("scores.npy"), model.transform(DATA), atol=1e-12)


@pytest.mark.parametrize("line", [1, 30, 40])
@pytest.mark.parametrize("cell", ["n.d.", '"1,234.5"', "12%", "<0.5"])
def test_stray_text_in_a_number_column_is_named(line, cell):
    with pytest.raises(
        InputError, match=f"line {line + 1}, column 'b' holds '{cell.strip(chr(34))}'"
    ):
        fitted(with_cell(cell, line))


@pytest.mark.parametrize(
    ("cell", "options"), [("", {}), ("NA", {}), ("-999.0", {"na_values": "-999,?"})]
)
def test_gaps(cell, options):
    with pytest.raises(InputError, match=r"row 29, column 'b' .* missing"):
        fitted(with_cell(cell), **options)
    with noting("1 of 40 rows"):
        assert_exact(fitted(with_cell(cell), missing="drop", **options), np.delete(DATA, 29, 0))


@pytest.mark.parametrize("line", [1, 20, 40])
@pytest.mark.parametrize("row", ["1,2", "1,2,3,4"])
def test_a_row_of_another_length_is_never_skipped(line, row):
    with pytest.raises(InputError, match=f"line {line + 1} has . fields"):
        fitted("\n".join([*LINES[:line], row, *LINES[line:]]))


def test_text_columns_are_named_and_may_hold_anything_across_runs(monkeypatch):
    monkeypatch.setattr(SIZES, "csv_batch_characters", 1)
    frame = pd.DataFrame(DATA, columns=NAMES)
    frame.insert(1, "note", [f'line one\n"{n}", and two' for n in range(40)])
    frame["day"] = pd.date_range("2020-01-01", periods=40)
    with noting("2 columns of text are left out: 'note', 'day'"):
        assert_exact(fitted(frame.to_csv(index=False)), DATA)


def test_rows_skipped_by_a_models_option_are_pointed_out():
    model = fitted("1,2\n3\n" + CLEAN, skip_rows=2)
    Path("clean.csv").write_text(CLEAN)
    with doubting("skips lines that look like part of the table: 1, 2"):
        streampca.transform(model, "clean.csv", "scores.npy")


def test_a_truncated_gzip_file_is_refused():
    with pytest.raises(InputError, match="truncated or corrupt"):
        fitted(gzip.compress(CLEAN.encode())[:-20])


def test_a_row_of_totals_and_dates_as_numbers_are_pointed_out():
    with doubting("last row is the sum of the others"):
        fitted(CLEAN + ",".join(map(str, DATA.sum(axis=0).round(2))))
    with doubting("'Date' counts as data"):
        fitted(CLEAN.replace("höhe", "Date"))


@pytest.mark.parametrize("title", ["# Station Oslo, Norway", "Exported on,Monday,", "# a, b, c"])
def test_a_title_with_commas_is_no_header(title):
    model = fitted(f"{title}\n{CLEAN}")
    assert model.column_names == NAMES
    assert_exact(model, DATA)


def with_notes(notes):
    cells = ["note", *(notes.get(line, "plain") for line in range(1, len(LINES)))]
    return "".join(f"{line},{cell}\n" for line, cell in zip(LINES, cells, strict=True))


def test_stray_quotes_never_take_in_rows():
    assert_exact(fitted(with_notes({3: "'s-Hertogenbosch", 19: "Cox'"}), exclude="note"), DATA)
    for notes in ({10: '"cut off'}, {10: '"', 11: '"'}, {10: '"', 20: '"'}):
        with pytest.raises(InputError, match="a quote in line 11 is not closed"):
            fitted(with_notes(notes), exclude="note")


@pytest.mark.parametrize("heading", ["", "a,b,c,d\n"])
def test_a_first_row_of_markers_is_no_heading(heading):
    with pytest.raises(InputError, match=r"holds '\?'"):
        fitted(f"{heading}?,?,1.5,0.2\n" + ROWS.replace("\n", ",1\n"))


def test_numpy_s_own_text():
    np.savetxt("data.txt", DATA)
    assert_exact(streampca.fit("data.txt"), DATA)


@pytest.mark.parametrize("heading", ["", "40 3\n"])
def test_word_vectors(heading):
    words = ["the", ",", '"', "#", "1990", "new\xa0york", "'s", '"', *map("w{}".format, range(32))]
    lines = [
        f"{word} {line.replace(',', ' ')} \n" for word, line in zip(words, LINES[1:], strict=True)
    ]
    Path("data.vec").write_text(heading + "".join(lines), encoding="utf-8")
    assert_exact(streampca.reduce("data.vec", "s.parquet", n_components=3, id_column="0"), DATA)
    assert pd.read_parquet("s.parquet")["0"].tolist() == words


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("options", [{}, {"delimiter": " "}])
def test_two_spaces_can_still_be_either_side_of_an_empty_cell(options):
    model = fitted(with_cell("").replace(",", " "), missing="drop", **options)
    assert_exact(model, np.delete(DATA, 29, 0))


@pytest.mark.parametrize(
    ("levels", "index"),
    [
        (
            [("open", "A"), ("open", "B"), ("close", "A")],
            pd.date_range("2020", periods=40, name="day"),
        ),
        ([("open", 2019), ("high", 2020), ("close", 2019)], pd.Index(range(5, 45), name="day")),
        ([("open", "A"), ("open", "B"), ("close", "A")], None),
    ],
)
def test_a_header_of_several_levels_is_read_as_the_frame_is(levels, index):
    frame = pd.DataFrame(DATA, index, pd.MultiIndex.from_tuples(levels))
    frame.to_csv("data.csv")
    model = streampca.reduce("data.csv", "s.csv", n_components=3)
    assert model.column_names == streampca.fit(frame).column_names
    assert_exact(model, DATA)
    assert pd.read_csv("s.csv").iloc[:, 0].astype(str).tolist() == frame.index.astype(str).tolist()


def test_a_row_of_units_is_no_level():
    with noting("line 2 has no numbers"):
        assert fitted("\n".join([LINES[0], "cm,cm,kg", *LINES[1:]])).column_names == NAMES


@pytest.mark.parametrize("name", ["PAR1", "GRIB_ID", "MATLAB 5", "ENVI"])
def test_a_header_that_starts_like_another_format(name):
    assert_exact(fitted(CLEAN.replace("höhe", name), columns="0:3"), DATA)


def test_a_long_cell():
    assert_exact(fitted(with_notes({3: '"' + "many, words " * 12_500 + '"'}), exclude="note"), DATA)


def test_compression_is_known_by_the_content_whatever_the_suffix():
    Path("data.csv.gz").write_text(CLEAN, encoding="utf-8")
    assert_exact(streampca.fit("data.csv.gz"), DATA)


LEVELS = {"words and numbers": [["T", "P"], [850, 500]], "numbers": [[10, 20], [0, 5]]}
INDEXES = {
    "default": pd.RangeIndex(40),
    "dates": pd.date_range("2020", periods=40),
    "named": pd.date_range("2020", periods=40, name="time"),
}


@pytest.mark.parametrize("level_names", [None, ["one", "other"]])
@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("levels", LEVELS)
def test_levels_of_names_that_are_numbers_are_no_data(levels, index, level_names):
    columns = pd.MultiIndex.from_product(LEVELS[levels], names=level_names)
    frame = pd.DataFrame(sample(40, 4), INDEXES[index], columns)
    model = fitted(frame.to_csv())
    assert_exact(model, frame)
    assert model.column_names == streampca.fit(frame).column_names


def test_a_level_of_numbers_without_an_index_is_reported():
    frame = pd.DataFrame(sample(40, 4), columns=pd.MultiIndex.from_product([["T", "P"], [85, 50]]))
    with doubting("further level.*--skip-rows 0"):
        assert_exact(fitted(frame.to_csv(index=False)), frame)
    assert fitted(frame.to_csv(index=False), skip_rows=0).rows == 41


@pytest.mark.parametrize("data", [sample(40, 4), (sample(40, 4) * 9).round()])
def test_repeated_names_above_data_are_one_level(data):
    assert_exact(fitted(pd.DataFrame(data, columns=list("aabb")).to_csv(index=False)), data)


@pytest.mark.parametrize("header", [None, True])
def test_an_aligned_name_with_a_space_is_reported(header):
    spaced = ALIGNED.replace("höhe", "Temp C")
    with doubting("line 1 has 4 words for 3 columns"):
        fitted(spaced, header=header)
    model = fitted(spaced.replace("Temp C", '"Temp C"'), header=header)
    assert (model.rows, model.column_names) == (40, ("Temp C", "b", "c"))
    assert_exact(fitted(spaced, skip_rows=1), DATA)


def test_an_aligned_frame_with_dates_and_times():
    frame = pd.DataFrame(DATA, pd.date_range("2020", periods=40, freq="h"), NAMES)
    model = fitted(frame.to_string())
    assert_exact(model, DATA)
    assert model.column_names == NAMES


def test_a_short_first_row_is_no_header_above_measurements():
    with pytest.raises(InputError, match="line 1 could be a row of data"):
        fitted("1 2\n" + ROWS.replace(",", " "))


def test_a_comment_among_the_rows_is_not_offered_as_a_gap():
    with pytest.raises(InputError, match="If that line is a comment, remove it"):
        fitted((ROWS + "#,1,2\n" + ROWS).replace(",", " "))


@pytest.mark.filterwarnings("ignore:.*1 extra column")
@pytest.mark.parametrize("float_format", [None, "%.3f"])
@pytest.mark.parametrize("option", ["regress_out", "carry"])
def test_a_label_with_decimal_commas_goes_out_as_numbers(option, float_format):
    frame = pd.DataFrame(DATA, columns=NAMES).assign(dose=np.arange(40) % 7 / 8)
    frame.to_csv("t.csv", index=False, sep=";", decimal=",", float_format=float_format)
    model = streampca.reduce("t.csv", "s.parquet", n_components=3, decimal=",", **{option: "dose"})
    assert pd.read_parquet("s.parquet")["dose"].tolist() == frame["dose"].tolist()
    streampca.inverse(model, "s.parquet", "back.npy")
    assert_close(np.load("back.npy"), DATA, atol=1e-9)


@pytest.mark.parametrize(
    ("note", "writing"),
    [
        ("a, b, c, d, e, f", {"sep": "\t"}),
        ("1,2,3,4,5,6,7,8", {"sep": "\t"}),
        ("a;b|c", {}),
        ("one\ntwo", {"sep": "|", "quoting": 1}),
        ("O'Neil", {"quotechar": "'"}),
        ("Smith, J", {"sep": " ", "quoting": 2}),
        ("it's, 'so', they say", {}),
        ('say "so", twice', {"doublequote": False, "escapechar": "\\", "quoting": 2}),
        ('{"path": "a \\"b\\" c"}', {}),
        ("one, two", {"quotechar": "'"}),
    ],
)
def test_text_with_other_delimiters_and_quotes_is_kept(note, writing):
    frame = pd.DataFrame(DATA, columns=NAMES).assign(note=note)
    frame.to_csv("t.csv", index=False, **writing)
    assert_exact(streampca.reduce("t.csv", "s.parquet", n_components=3, carry="note"), DATA)
    assert set(pd.read_parquet("s.parquet")["note"]) == {note}


def test_a_line_number_counts_the_lines_inside_cells():
    text = with_notes({3: '"one\ntwo"'}).replace(LINES[30], "1,x,3")
    with pytest.raises(InputError, match="line 32, column 'b' holds 'x'"):
        fitted(text, exclude="note")


SPELLINGS = ["1", "-0", "+2.5", ".5", "5.", "1e3", " 7", "7 ", '"8"', "", "NA", "nan", "NaN", "inf"]
SPELLINGS += ["-Infinity", "0x10", "1_0", "1e999", "1d3", "true", "4e-400", "nan(1)", '""', " "]


@pytest.mark.parametrize("cell", SPELLINGS)
def test_arrow_s_typed_parser_agrees_with_the_careful_one(cell, monkeypatch):
    def outcome():
        try:
            return fitted(with_cell(cell), missing="mean").id
        except InputError as error:
            return str(error)

    quick = outcome()
    monkeypatch.setattr(CsvTable, "_parse_regular", lambda *_: None)
    assert quick == outcome()
