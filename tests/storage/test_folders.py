"""A folder is a dataset, whoever wrote it, and the same tools read the scores back."""

import datetime
import gzip
import json
import os
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import streampca
from streampca import InputError
from tests.helpers import (
    assert_exact,
    assert_same_up_to_signs,
    bits,
    contents,
    doubting,
    invoke,
    sample,
    scores_of,
    succeed,
    write_npy,
)

pytestmark = pytest.mark.xdist_group("lake")

DATA = sample(600, 5, offset=3)
NAMES = list("abcde")
TABLE = pa.table(
    {
        "id": np.arange(600),
        "dt": [datetime.date(2026, 11, 29) + datetime.timedelta(n % 3) for n in range(600)],
        "site": ["north pole", "a/b=c"] * 300,
        "note": [f"n{n}" for n in range(600)],
    }
    | dict(zip(NAMES, DATA.T, strict=True))
)
DAY = np.arange(600) % 3


def by_duckdb(folder):
    duckdb.from_arrow(TABLE).write_parquet(folder, partition_by=["dt", "site"])


WRITERS = {
    "polars": lambda folder: pl.from_arrow(TABLE).write_parquet(
        folder, partition_by=["dt", "site"]
    ),
    "duckdb": by_duckdb,
    "pyarrow": lambda folder: pq.write_to_dataset(TABLE, folder, ["dt", "site"]),
}
READERS = {
    "polars": lambda folder: pl.read_parquet(folder, hive_partitioning=True).to_pandas(),
    "duckdb": lambda folder: duckdb.read_parquet(
        f"{folder}/**/*.parquet", hive_partitioning=True
    ).df(),
    "pyarrow": lambda folder: ds.dataset(folder, partitioning="hive").to_table().to_pandas(),
}


def partitions(folder):
    return {path.parent.relative_to(folder) for path in Path(folder).rglob("*.parquet")}


def assert_reads_back(folder):
    for read in READERS.values():
        found = read(folder).sort_values("id")
        assert_same_up_to_signs(found[["PC1", "PC2"]], scores_of(DATA, 2), 1e-12)
        assert list(found["note"]) == TABLE["note"].to_pylist()
        assert list(found["site"]) == TABLE["site"].to_pylist()
        assert list(pd.to_datetime(found["dt"]).dt.date) == TABLE["dt"].to_pylist()


@pytest.mark.parametrize("writer", WRITERS)
def test_one_command_mirrors_the_partitions(writer):
    WRITERS[writer]("lake")
    line = "reduce lake -k 2 -o scores/{stem}.parquet --id-column id --carry note"
    summary = succeed(line)
    assert (summary["warnings"], summary["model"]) == ([], "scores.model.h5")
    assert partitions("scores") == partitions("lake")
    assert not [name for name in contents("scores") if Path(name).name.startswith(".")]
    assert_reads_back("scores")
    assert "already exists" in invoke(line).stderr
    again = succeed("transform scores.model.h5 lake -o scores/{stem}.parquet --carry note")
    assert again["outputs_skipped"] == 6


@pytest.mark.parametrize("writer", WRITERS)
def test_likewise_in_a_bucket(writer, bucket):
    WRITERS[writer]("lake")
    lake = bucket.put("lake")
    succeed(f"reduce {lake} -k 2 -o {bucket}/scores/{{stem}}.parquet --id-column id --carry note")
    bucket.download("scores")
    assert partitions("scores") == partitions("lake")
    assert_reads_back("scores")
    assert_exact(streampca.load(f"{bucket}/scores.model.h5"), DATA)

    bucket.relay.requests.clear()
    model = streampca.fit(lake, columns=NAMES, where="dt>=2026-12-01")
    assert_exact(model, DATA[DAY == 2])
    assert not [path for _, path in bucket.relay.requests if "2026-11" in path]


def test_what_writers_leave_beside_the_data_is_passed_over():
    WRITERS["pyarrow"]("lake")
    clean = streampca.fit("lake", columns=NAMES)
    Path("lake/_temporary/0").mkdir(parents=True)
    Path("lake/dt=2026-12-05").mkdir()
    for name in ("_temporary/0/part.parquet", "_metadata", ".part.parquet.crc"):
        pq.write_table(TABLE, f"lake/{name}")
    pq.write_table(TABLE[:0].select(["id"]), "lake/dt=2026-12-05/no-rows.parquet")
    for name in ("_SUCCESS", "dt=2026-12-05/no-bytes.parquet"):
        Path("lake", name).touch()
    Path("lake/README.md").write_text("# Our lake")
    assert bits(streampca.fit("lake", columns=NAMES)) == bits(clean)
    summary = streampca.transform(clean, "lake", "scores/{stem}.parquet", carry="id,note")
    assert (len(summary["outputs"]), summary["warnings"]) == (6, [])


def test_conditions_on_keys_prune_before_any_file_is_opened():
    WRITERS["duckdb"]("lake")
    for path in Path("lake").glob("dt=2026-11-29/*/*"):
        path.write_bytes(b"PAR1\0 and no more")
    summary = succeed("fit lake -o m.h5 --columns a,b,c,d,e --where dt>2026-11-29")
    assert (summary["rows"], summary["inputs_excluded"]) == (400, 2)
    model = streampca.fit("lake", columns=NAMES, where=["dt.month=12", "site=north*"])
    assert_exact(model, DATA[(DAY == 2) & (np.arange(600) % 2 == 0)])
    with pytest.raises(InputError, match="dt>2027"):
        streampca.fit("lake", where="dt>2027-01-01")


def test_keys_serve_as_any_other_label():
    WRITERS["polars"]("lake")
    streampca.reduce(
        "lake", "all.parquet", n_components=2, id_column="id", center_by="dt", carry="note"
    )
    found = pd.read_parquet("all.parquet").sort_values("id")
    means = np.array([DATA[day == DAY].mean(axis=0) for day in range(3)])
    assert_same_up_to_signs(found[["PC1", "PC2"]], scores_of(DATA - means[DAY], 2), 1e-12)
    assert list(found["site"]) == TABLE["site"].to_pylist()


def test_a_pattern_names_its_matches_by_their_paths_only_where_stems_cannot():
    for day, block in enumerate(np.split(DATA, 3)):
        Path(f"lake/dt={day}").mkdir(parents=True)
        write_npy(f"lake/dt={day}/part-0.npy", block)
        write_npy(f"lake/dt={day}/day-{day}.npy", block)
    model = streampca.fit(DATA)
    Path("flat").mkdir()
    for pattern, output, expected in (
        ("lake/dt=*/part-0.npy", "out", [f"out/dt={day}/part-0.npy" for day in range(3)]),
        ("lake/dt=*/day-*.npy", "flat", [f"flat/day-{day}.npy" for day in range(3)]),
    ):
        assert streampca.transform(model, pattern, output + "/{stem}.npy")["outputs"] == expected


def test_a_null_key_is_a_missing_label():
    for value, block in zip(("1", "__HIVE_DEFAULT_PARTITION__"), np.split(DATA, 2), strict=True):
        Path(f"lake/n={value}").mkdir(parents=True)
        write_npy(f"lake/n={value}/part-0.npy", block)
    streampca.reduce("lake", "all.parquet", n_components=1)
    assert pq.read_table("all.parquet")["n"].to_pylist() == [1] * 300 + [None] * 300
    assert_exact(streampca.fit("lake", where="n<5"), DATA[:300])


def test_folders_that_would_mislead_are_refused():
    WRITERS["pyarrow"]("lake")
    with pytest.raises(InputError, match="inputs are only read"):
        streampca.reduce("lake", "lake/scores/{stem}.parquet", n_components=1, columns=NAMES)
    shutil.copytree("lake", "delta")
    Path("delta/_delta_log").mkdir()
    Path("delta/_delta_log/0.json").write_text("{}")
    with pytest.raises(InputError, match="a Delta Lake table"):
        streampca.fit("delta")
    Path("none").mkdir()
    Path("none/_SUCCESS").touch()
    with pytest.raises(InputError, match="no data in it"):
        streampca.fit("none")
    os.truncate(next(Path("lake").rglob("*.parquet")), 100)
    with pytest.raises(InputError, match="truncated"):
        streampca.fit("lake")


def test_inspect_describes_a_dataset():
    WRITERS["duckdb"]("lake")
    assert "6 parts, partitioned by dt, site" in invoke("inspect lake").stdout


def test_only_documents_are_passed_over_and_no_part_counts_twice():
    Path("lake/k=1").mkdir(parents=True)
    for name, block in zip(("license_plates", "readme_vectors"), np.split(DATA, 2), strict=True):
        write_npy(f"lake/k=1/{name}.npy", block)
    Path("lake/LICENSE.txt").write_text("1 2 3")
    assert_exact(streampca.fit("lake"), DATA)
    assert_exact(streampca.fit("lake/k=1/**"), DATA)
    Path("lake/_delta_log").mkdir()
    with pytest.raises(InputError, match="lake is a Delta Lake table"):
        streampca.fit("lake/k=*")


def test_a_stored_key_is_no_data_or_else_says_so():
    pl.DataFrame(DATA, NAMES).with_columns(g=DAY).write_parquet("lake", partition_by="g")
    for given in (
        ["lake/g=0", "lake/g=1"],
        sorted(Path("lake").glob("*/*")),
        ds.dataset(
            "lake", partitioning=ds.partitioning(pa.schema({"g": pa.int64()}), flavor="hive")
        ),
    ):
        assert streampca.fit(given).column_names == tuple(NAMES)
    pl.DataFrame(DATA, NAMES).with_columns(g=DAY).write_parquet("lake/g=0/all.parquet")
    with doubting("'g' counts as data"):
        streampca.fit("lake/g=0/all.parquet")


def test_codes_keep_their_zeros_and_months_do_not():
    for folder, block in zip(
        ("zip=007/month=09", "zip=7/month=10"), np.split(DATA, 2), strict=True
    ):
        Path("lake", folder).mkdir(parents=True)
        write_npy(f"lake/{folder}/part-0.npy", block)
    streampca.reduce("lake", "all.parquet", n_components=1, where="month<10")
    assert pq.read_table("all.parquet", columns=["zip", "month"])[:1].to_pylist() == [
        {"zip": "007", "month": 9}
    ]


def test_a_rewritten_partition_does_not_double_in_silence():
    WRITERS["duckdb"]("lake")
    model = streampca.reduce(
        "lake", "out/{stem}.parquet", n_components=1, id_column="id", carry="note"
    )
    part = next(Path("lake").rglob("*.parquet"))
    part.rename(part.with_name("anew.parquet"))
    with doubting(f"No input of this run is behind .*out/.*{part.name},"):
        streampca.transform(model, "lake", "out/{stem}.parquet", carry="note")


def test_a_part_whose_label_is_all_null_keeps_the_schema():
    Path("lake").mkdir()
    table = TABLE.select(["id", *NAMES])
    pq.write_table(table[:300].set_column(0, "id", pa.nulls(300)), "lake/0.parquet")
    pq.write_table(table[300:], "lake/1.parquet")
    for output, read in (("out/{stem}.parquet", "out"), ("all.parquet", "all.parquet")):
        streampca.reduce("lake", output, n_components=1, id_column="id")
        assert pl.read_parquet(read)["id"].to_list() == [None] * 300 + list(range(300, 600))


def write_part(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).add_prefix("x").to_parquet(path)


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/1.metadata.json"]
)
@pytest.mark.parametrize(
    "given", ["top", "top/table/data", "top/table/data/k=1", "top/table/*/*/*.parquet"]
)
def test_a_table_with_a_log_is_refused_however_it_is_reached(log, given):
    write_part("top/table/data/k=1/part-0.parquet", DATA)
    assert_exact(streampca.fit(given), DATA)
    Path("top/table", log).parent.mkdir()
    Path("top/table", log).write_text("{}")
    with pytest.raises(InputError, match=r"top/table is an? [\w ]+ table"):
        streampca.fit(given)


def test_only_the_files_that_databricks_has_committed_count():
    names = [f"part-00000-tid-{number}-uuid-1-c000.snappy.parquet" for number in (1, 2, 3)]
    for number, name in enumerate(names, 1):
        write_part(f"lake/k=1/{name}", DATA * number)
        Path(f"lake/k=1/_started_{number}").touch()
    Path("lake/k=1/_committed_1").write_text(json.dumps({"added": names[:1], "removed": []}))
    Path("lake/k=1/_committed_2").write_text(
        json.dumps({"added": [names[1]], "removed": names[:1]})
    )
    assert_exact(streampca.fit("lake"), DATA * 2)


def test_what_writers_leave_beside_their_parts():
    Path("lake/_temporary").mkdir(parents=True)
    Path("lake/_temporary/part-2.csv.gz").symlink_to("moved away")
    Path("lake/part-0.csv.gz").write_bytes(gzip.compress(b""))
    pd.DataFrame(DATA).add_prefix("x").to_csv("lake/part-1.csv.gz", index=False)
    Path("lake/dataset_info.json").write_text("{}")
    pd.DataFrame(DATA + 1).add_prefix("x").to_feather("lake/cache-0123abcd.arrow")
    assert_exact(streampca.fit("lake"), DATA)
