"""A table of Delta Lake or Iceberg gives its current rows, however it is reached."""

import datetime
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, WriterProperties, write_deltalake
from pyiceberg.table import StaticTable
from pyiceberg.types import DoubleType

import streampca
from streampca import InputError
from streampca.engine.passes import summing
from streampca.storage.urls import Url
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    at_the_least_budget,
    before_call,
    bits,
    invoke,
    noting,
    sample,
    scores_of,
    succeed,
)
from tests.servers import HOST
from tests.storage.lakes import (
    DATA,
    IDS,
    NAMES,
    ROWS,
    YEARS,
    catalog,
    commit_to_delta,
    delete_by_vector,
    delete_from_iceberg,
    delta_actions,
    delta_table,
    iceberg_table,
)

pytestmark = [
    pytest.mark.xdist_group("logs"),
    pytest.mark.filterwarnings("ignore:Delete operation"),
]

WRITERS = {"delta": delta_table, "iceberg": iceberg_table}
VECTORS = {"delta.enableDeletionVectors": "true"}
MAPPED = {"delta.columnMapping.mode": "name"}
GONE = [1, 2, 3, 50, 199]  # from each of three files
KEPT = ~np.isin(IDS // 3, GONE)


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


def data_folder(kind, table="table"):
    return table if kind == "delta" else f"{table}/data"


def by_delta(folder):
    """The rows as deltalake's own engine reads them."""
    rows = QueryBuilder().register("t", DeltaTable(folder)).execute("select * from t")
    return pa.table(rows.read_all()).to_pandas()


def with_deletes(how, folder="table"):
    """A table without the rows that are `GONE`, and its rows as its own library reads them."""
    if how in "uip":
        delta_table(folder, **VECTORS)
        delete_by_vector(folder, GONE, how)
        return by_delta(folder)
    return delete_from_iceberg(iceberg_table(folder), GONE, how).scan().to_pandas()


def test_every_way_in_gives_the_current_rows(kind):
    table, data = WRITERS[kind]("top/table"), data_folder(kind, "top/table")
    with noting("top/table is read as its log has it"):
        whole = streampca.fit("top/table")
    assert_exact(whole, DATA)
    assert whole.column_names == tuple(NAMES)
    globs = "top/*", "top/**", "top/table/*", "top/table/*/*", "top/**/*.parquet"
    for given in (table, [table], "top", data, f"{data}/year=*", *globs):
        assert bits(streampca.fit(given)) == bits(whole), given
    for given in (f"{data}/year=2010", f"{data}/year=201*/*.parquet"):
        assert_exact(streampca.fit(given), DATA[YEARS == 2010])
    assert_same_up_to_signs(
        np.sort(whole.transform(table) ** 2, 0), np.sort(scores_of(DATA, 5) ** 2, 0), 1e-11
    )


def test_a_table_beside_plain_files_is_stacked_with_them(kind):
    WRITERS[kind]("top/table", ROWS[:300].drop(["year"]), keys=())
    pq.write_table(ROWS[300:].drop(["year"]), "top/more.parquet")
    assert_exact(streampca.fit("top"), DATA)


def test_files_from_a_shells_glob_are_doubted_and_the_remedy_works(kind):
    WRITERS[kind]()
    files = " ".join(map(str, Path("table").rglob("*.parquet")))
    refused = invoke(f"fit {files} -o m.h5")
    assert refused.exit_code == 2
    assert refused.stderr.count("--allow unlisted-files") == 1
    assert succeed(f"fit {files} -o all.h5 --allow unlisted-files")["rows"] == 1200
    succeed(f"fit {re.search(r'Give (.*) itself', refused.stderr)[1]} -o m.h5")
    assert_exact(streampca.load("m.h5"), DATA)


@pytest.mark.parametrize("how", ["u", "i", "p", "positions", "vectors"])
def test_deleted_rows_are_left_out_of_values_and_labels(how, small_tiles):
    own = with_deletes(how)
    assert sorted(own["name"]) == sorted(f"n{each}" for each in IDS[KEPT])
    streampca.reduce("table", "s.parquet", n_components=2, id_column="name")
    found = pd.read_parquet("s.parquet").set_index("name").loc[[f"n{n}" for n in IDS[KEPT]]]
    assert_same_up_to_signs(found[["PC1", "PC2"]], scores_of(DATA[KEPT], 2), 1e-12)
    assert list(found["year"]) == list(YEARS[KEPT])
    assert_exact(streampca.fit("table", where="a>3"), DATA[KEPT & (DATA[:, 0] > 3)])


def test_a_current_file_that_is_named_outright_loses_its_deleted_rows():
    with_deletes("u")
    Path("files.txt").write_text("\n".join(DeltaTable("table").file_uris()))
    assert_exact(streampca.fit("@files.txt"), DATA[KEPT])


def test_deletes_that_empty_a_row_group_or_a_file():
    options = {
        "configuration": VECTORS,
        "writer_properties": WriterProperties(max_row_group_size=100),
    }
    write_deltalake("table", ROWS[:500].drop(["year"]), **options)
    write_deltalake("other", ROWS[:100].drop(["year"]), **options)
    delete_by_vector("table", range(50, 250))
    delete_by_vector("other", range(100))
    assert_exact(streampca.fit(["table", "other"]), np.delete(DATA[:500], range(50, 250), 0))


def test_a_damaged_or_lost_file_is_refused():
    delta_table(**VECTORS)
    vector = delete_by_vector("table", GONE)
    sound = vector.read_bytes()
    vector.write_bytes(sound[:-6] + b"\7" + sound[-5:])
    with pytest.raises(InputError, match="fails its checksum"):
        streampca.fit("table")
    vector.write_bytes(sound)
    file = Path(DeltaTable("table").file_uris()[0])
    file.write_bytes(b"")
    with pytest.raises(InputError, match="truncated"):
        streampca.fit("table")
    file.unlink()
    with pytest.raises(InputError, match="is not there"):
        streampca.fit("table")


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_job_resumes_unless_other_rows_are_deleted(is_changed, small_tiles):
    data, line = sample(6000, 5), "fit table -o m.h5"
    write_deltalake("table", pa.table(list(data.T), NAMES), configuration=VECTORS)
    write_deltalake("table", pa.table(list(data.T), NAMES), mode="append")
    delete_by_vector("table", [7])
    with before_call(summing.MergeTree, "add", 1, lambda: signal.raise_signal(signal.SIGINT)):
        assert invoke(line).exit_code == 130
    if is_changed:
        delete_by_vector("table", [8])
    assert (succeed(line)["rows_read"] == 2 * 5999) == is_changed
    assert_exact(streampca.load("m.h5"), np.tile(np.delete(data, 7 + is_changed, 0), (2, 1)))


def test_a_condition_does_not_hide_other_deletes_from_the_fingerprint():
    """The same file, and the same positions among the rows that are left."""
    rows = ROWS.drop(["year"]).append_column("set", pa.array(["x"] * 590 + ["y"] * 10))
    write_deltalake("table", rows, configuration=VECTORS)
    origins = []
    for gone in (10, 11):
        delete_by_vector("table", [gone])
        model = streampca.fit("table", where="set=x")
        assert_exact(model, np.delete(DATA[:590], gone, 0))
        origins.append(model.inputs[0])
    assert [each.stop for each in origins] == [590, 590]
    assert origins[0].fingerprint != origins[1].fingerprint


def test_equality_deletes_are_refused():
    table = delete_from_iceberg(iceberg_table(), GONE, "equality")
    for given in ("table", table):
        with pytest.raises(InputError, match="has equality deletes"):
            streampca.fit(given)


@pytest.mark.parametrize("feature", ["telepathy", "catalogManaged"])
def test_a_reader_feature_that_is_not_known_is_refused(feature):
    delta_table()
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    commit_to_delta(
        "table", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}
    )
    with pytest.raises(InputError, match=r"(?i)telepathy|catalog.?managed"):
        streampca.fit("table")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_of_a_delta_table_that_were_renamed_dropped_and_added(mode):
    delta_table(**{"delta.columnMapping.mode": mode})
    assert_exact(streampca.fit("table", where="year>2000"), DATA[YEARS > 2000])
    metadata = delta_actions("table", "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    fields = {each["name"]: each for each in schema["fields"]}
    fields["a"]["name"], fields["b"]["name"], fields["year"]["name"] = "b", "a", "decade"
    fields["e"]["metadata"] = {
        "delta.columnMapping.id": 8,
        "delta.columnMapping.physicalName": "new",
    }
    metadata |= {"schemaString": json.dumps(schema), "partitionColumns": ["decade"]}
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "8"
    commit_to_delta("table", {"metaData": metadata})
    check_changed_columns(by_delta("table"))


def test_columns_of_an_iceberg_table_that_were_renamed_dropped_and_added():
    table = iceberg_table()
    for old, new in (("a", "z"), ("b", "a"), ("z", "b"), ("year", "decade")):
        table.update_schema().rename_column(old, new).commit()
    table.update_schema().delete_column("e").commit()
    table.update_schema().add_column("e", DoubleType()).commit()
    check_changed_columns(table.scan().to_pandas())


def check_changed_columns(own):
    assert own["e"].isna().all()
    assert streampca.fit("table").column_names == ("b", "a", "c", "d")  # since e has no values
    model = streampca.fit("table", exclude="e", where="decade>2000")
    assert model.column_names == ("b", "a", "c", "d")
    assert_exact(model, own.query("decade > 2000")[list("bacd")])
    assert_exact(model, DATA[YEARS > 2000, :4])


def test_a_column_that_was_added_is_missing_in_the_older_rows():
    write_deltalake("table", ROWS[:200].drop(["e", "name", "year"]))
    write_deltalake("table", ROWS[200:].drop(["year"]), mode="append", schema_mode="merge")
    assert_exact(streampca.fit("table", missing="drop"), DATA[200:])
    assert streampca.fit("table", columns="e", missing="drop").rows == 400
    streampca.reduce("table", "s.parquet", n_components=1, exclude="e", id_column="name")
    assert pd.read_parquet("s.parquet")["name"].isna().sum() == 200


def test_an_added_column_has_its_default_in_the_older_rows():
    table = iceberg_table(rows=ROWS[:200].drop(["e"]))
    table.update_schema().add_column("e", DoubleType(), default_value=3.5).commit()
    table.append(ROWS[200:])
    expected = DATA.copy()
    expected[:200, 4] = 3.5
    assert_exact(streampca.fit("table"), expected)


def test_files_that_were_added_to_iceberg_go_by_its_mapping_of_names():
    rows = ROWS.drop(["year"])
    pq.write_table(rows, "elsewhere.parquet")
    table = catalog().create_table("db.t", rows.schema, f"file://{Path.cwd()}/table")
    table.add_files([f"file://{Path.cwd()}/elsewhere.parquet"])
    table.update_schema().rename_column("a", "first").commit()
    model = streampca.fit("table")
    assert model.column_names == ("first", *"bcde")
    assert_exact(model, DATA)


def test_vectors_in_a_table(kind):
    rows = ROWS.select(["year", "a"]).append_column("v", pa.array(DATA.tolist()))
    WRITERS[kind](rows=rows)
    assert_exact(streampca.fit("table", dataset="v"), DATA)


def test_keys_keep_the_types_that_the_table_gives_them(kind):
    day, noon = datetime.date(2026, 12, 1), datetime.datetime(2026, 12, 1, 12, tzinfo=datetime.UTC)
    keys = {
        "code": ["1", "2"],
        "site": ["a b/c=%20?", None],
        "dt": [day, day.replace(day=2)],
        "at": [noon, noon.replace(hour=13)],
        "dose": [1.0, 2.5],
    }
    rows = pa.table({key: each * 300 for key, each in keys.items()} | {n: ROWS[n] for n in NAMES})
    WRITERS[kind]("my table", rows, keys)
    for where in ("code=1", "site=a b*", "dt<2026-12-02", "at.hour=12", "dose=1"):
        assert_exact(streampca.fit("my table", where=where), DATA[::2])
    streampca.reduce("my table", "s.parquet", n_components=1)
    found = pq.read_table("s.parquet").select(list(keys)).take([0, 300]).to_pydict()
    assert found == keys | {"at": [each.replace(tzinfo=None) for each in keys["at"]]}


def test_scores_mirror_the_partitions_whatever_the_tables_own_folders():
    delta_table(**MAPPED)
    succeed("reduce table -k 2 -o scores/{stem}.parquet --id-column name")
    assert sorted(each.name for each in Path("scores").iterdir()) == [
        "year=2000",
        "year=2010",
        "year=2020",
    ]
    found = pd.read_parquet("scores").set_index("name").loc[ROWS["name"].to_pylist()]
    assert_same_up_to_signs(found[["PC1", "PC2"]], scores_of(DATA, 2), 1e-12)
    assert list(found["year"]) == list(YEARS)
    with pytest.raises(InputError, match="inputs are only read"):
        streampca.reduce(DeltaTable("table"), "table/s.parquet", n_components=1)


def test_a_folder_that_holds_only_some_of_its_partition_is_refused():
    table = iceberg_table(rows=ROWS[:300], keys=())
    table.update_spec().add_identity("year").commit()
    table.append(ROWS[300:])
    with pytest.raises(InputError, match=r"Give .*table itself, and choose its rows with where"):
        streampca.fit("table/data/year=2010")
    assert_exact(streampca.fit("table", where="year=2010"), DATA[YEARS == 2010])
    assert_exact(streampca.fit("table/data"), DATA)


def test_an_older_version_is_read_where_it_is_named(kind):
    table = WRITERS[kind]()
    if kind == "delta":
        ways = [DeltaTable("table", version=0)]
    else:
        file, first = table.metadata.metadata_log[-1].metadata_file, table.snapshots()[0]
        ways = [file, StaticTable.from_metadata(file), table.scan(snapshot_id=first.snapshot_id)]
    for given in ways:
        assert_exact(streampca.fit(given), DATA * [9, 1, 1, 1, 1])


def test_the_pyarrow_dataset_of_a_delta_table_has_just_its_keys_as_labels():
    table = delta_table()
    write_deltalake(table, ROWS[:1].drop(["e"]), mode="append", schema_mode="merge")
    write_deltalake(table, ROWS[:1].set_column(6, "e", pa.nulls(1, "f8")), mode="append")
    assert_exact(streampca.fit(DeltaTable("table").to_pyarrow_dataset(), missing="drop"), DATA)


def test_the_estimator_takes_a_table(kind):
    table = WRITERS[kind]()
    scores = streampca.PCA(2).fit(table).transform(table)
    assert_same_up_to_signs(scores, scores_of(DATA, 2)[YEARS.argsort(kind="stable")], 1e-12)


@pytest.mark.parametrize("name", ["50%20off", "é #1", "name=ours"])
def test_a_table_whose_folder_has_an_odd_name(kind, name):
    WRITERS[kind]()
    Path("table").rename(name)
    assert_exact(streampca.fit(name), DATA)
    assert_exact(streampca.fit(f"{data_folder(kind, name)}/year=2010"), DATA[YEARS == 2010])


def test_a_copy_of_an_iceberg_table_is_read_from_its_own_files():
    with_deletes("positions")
    Path("table").rename("moved")
    assert_exact(streampca.fit("moved"), DATA[KEPT])


def test_iceberg_metadata_that_may_be_another_tables_is_refused():
    dropped = iceberg_table()
    table = catalog().create_table("db.again", ROWS.schema, dropped.location())
    table.append(ROWS[:100])
    with pytest.raises(InputError, match="Only the table's catalog knows") as refusal:
        streampca.fit("table")
    for given in (table, re.search(r"and (\S+json)\. Give", str(refusal.value))[1]):
        assert_exact(streampca.fit(given, exclude="year"), DATA[:100])


def test_an_iceberg_commit_that_lost_its_race_is_passed_over():
    iceberg_table()
    shutil.copy(
        next(Path("table/metadata").glob("00002-*")), "table/metadata/00002-x.metadata.json"
    )
    assert_exact(streampca.fit("table"), DATA)


def test_a_table_with_no_rows_is_refused(kind):
    table = WRITERS[kind]()
    table.delete()
    for given in ("table", table, f"{data_folder(kind)}/*/*.parquet"):
        with pytest.raises(InputError, match=r"no rows|No file that is current"):
            streampca.fit(given)


@pytest.mark.parametrize("how", ["u", "positions"])
def test_in_a_bucket(how, bucket, monkeypatch):
    with_deletes(how)
    if how == "u":
        DeltaTable("table").create_checkpoint()
    table, data = bucket.put("table"), data_folder("delta" if how == "u" else "", f"{bucket}/table")
    shutil.rmtree("table")
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:9")
    for given in (table, str(bucket), data, f"{data}/*/*.parquet"):
        assert_exact(streampca.fit(given, storage_options=options), DATA[KEPT])
    for given in (table, f"{data}/year=2010"):
        bucket.relay.requests.clear()
        model = streampca.fit(given, where="year=2010", storage_options=options)
        assert_exact(model, DATA[KEPT & (YEARS == 2010)])
        paths = [path for _, path in bucket.relay.requests]
        assert not [path for path in paths if re.search("2020|0{20}.json", path)]


def test_a_table_object_is_read_at_its_own_endpoint(kind, bucket, monkeypatch):
    endpoint, table = os.environ["AWS_ENDPOINT_URL"], f"{bucket}/table"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:9")
    keys = {
        "access-key-id": "dummy-key",
        "secret-access-key": "dummy-secret",
        "region": "us-east-1",
    }
    if kind == "delta":
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        options = {f"aws_{key.replace('-', '_')}": value for key, value in keys.items()}
        options |= {"aws_endpoint_url": endpoint, "aws_metadata_endpoint": f"http://{HOST}:9"}
        delta_table()
        given = DeltaTable(bucket.put("table"), storage_options=options | {"allow_http": "true"})
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:9")
    else:
        properties = {f"s3.{key}": value for key, value in (keys | {"endpoint": endpoint}).items()}
        own = catalog(**properties, **{"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"})
        given = own.create_table("db.t", ROWS.schema, table)
        given.append(ROWS)
    assert_exact(streampca.fit(given, columns=NAMES), DATA)


def test_a_log_cannot_send_a_job_to_another_host():
    delta_table()
    add = delta_actions("table", "add")[-1]
    commit_to_delta("table", {"add": add | {"path": f"http://{HOST}:9/part.parquet"}})
    with pytest.raises(InputError, match="has files in another store"):
        streampca.fit("table")


def test_a_file_in_an_archive_has_no_log_to_look_for():
    with zipfile.ZipFile("all.zip", "w") as archive, archive.open("in/0.parquet", "w") as file:
        pq.write_table(ROWS, file)
    assert_exact(
        streampca.fit(f"zip://in/0.parquet::file://{Path.cwd()}/all.zip", columns=NAMES), DATA
    )


def test_a_log_is_looked_for_once_for_all_the_partitions(bucket, monkeypatch):
    for day in range(6):
        Path(f"lake/dt={day}").mkdir(parents=True)
        pq.write_table(ROWS[100 * day : 100 * day + 100], f"lake/dt={day}/part-0.parquet")
    lake, looks = bucket.put("lake"), []
    files = [f"{lake}/dt={day}/part-0.parquet" for day in range(6)]
    real = Url.folders_at_a_glance
    monkeypatch.setattr(Url, "folders_at_a_glance", lambda url: looks.append(url.name) or real(url))
    for given in (f"{lake}/dt=0", f"{lake}/dt=*", files):
        looks.clear()
        streampca.fit(given, columns=NAMES)
        assert looks.count("lake") == 1 <= len(looks) <= 2
    assert not any("_delta_log" in path for _, path in bucket.relay.requests)


def test_on_a_cluster():
    with_deletes("u")
    local = {"processes": False, "protocol": "tcp", "host": HOST, "dashboard_address": f"{HOST}:0"}
    with distributed.Client(n_workers=2, threads_per_worker=1, **local) as client:
        model = streampca.fit("table", where="a>3", client=client)
    assert_exact(model, DATA[KEPT & (DATA[:, 0] > 3)])


@pytest.mark.slow
def test_within_the_least_budget(kind):
    rows = pa.table(dict(zip([*NAMES, *"fghijklmnop"], sample(1_000_000, 16).T, strict=True)))
    if kind == "delta":
        delta_table(rows=rows, keys=(), **VECTORS)
        delete_by_vector("table", range(0, 100_000, 2))
    else:
        delete_from_iceberg(iceberg_table(rows=rows, keys=()), range(0, 100_000, 2))
    at_the_least_budget("reduce table -k 2 -o s.parquet")


def test_a_missing_extra_is_named(kind):
    WRITERS[kind]()
    code = "import sys; sys.modules.update(deltalake=None, pyiceberg=None)"
    code += "; from streampca.cli import main; main()"
    command = [sys.executable, "-c", code, "fit", "table", "-o", "m.h5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert f'pip install ".[{kind}]"' in done.stderr


def test_a_nightly_job_follows_the_log(kind):
    WRITERS[kind]()
    for at, given in enumerate(("table", f"{data_folder(kind)}/*/*.parquet")):
        job = {"inputs": [given], "output": f"out-{at}", "n_components": 2, "columns": NAMES}
        assert [streampca.run(job)["status"] for _ in range(2)] == ["published", "unchanged"]
        expected = streampca.fit("table", columns=NAMES, n_components=2).explained_variance
        assert_close(streampca.load(f"out-{at}/model.h5").explained_variance, expected, rtol=1e-12)
