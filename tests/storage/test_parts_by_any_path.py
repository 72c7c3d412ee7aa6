"""A folder, a glob, a link and an Arrow dataset all come to the rows that count, or are refused."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from pyarrow import fs

import streampca
from streampca import InputError
from tests.helpers import assert_exact, sample
from tests.storage.lakes import delete_by_vector

DATA = sample(60, 4).round(6)
FRAME = pd.DataFrame(DATA, columns=list("abcd"))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def json_parts(last):
    names = {"01.json": slice(1), "02.json": slice(1, 30), "late.json": slice(30, 31)}
    for name, rows in (names | {last: slice(31, 60)}).items():
        write(f"feed/{name}", FRAME[rows].to_json(orient="records", lines=True))
    write("feed/dataset_info.json", "{}")
    write("feed/schema.json", json.dumps({"a": 1, "version": 2}))
    write("feed/about.json", json.dumps({"columns": [{"a": 1}, {"b": 2}]}, indent=0))


@pytest.mark.parametrize("last", ["03.json", "03.jsonl"])
@pytest.mark.parametrize("name", ["feed", "feed/*", "feed/**"])
def test_json_parts_are_read_and_documents_are_not(name, last):
    json_parts(last)
    assert_exact(streampca.fit(name), DATA)


def test_json_parts_in_a_bucket(bucket):
    json_parts("03.jsonl")
    url = bucket.put("feed")
    for name in (url, f"{url}/*", f"{url}/**"):
        assert_exact(streampca.fit(name), DATA)


def test_a_part_that_is_one_json_list_is_refused_and_not_dropped():
    json_parts("03.jsonl")
    write("feed/more.json", FRAME.to_json(orient="records"))
    with pytest.raises(InputError, match=r"more\.json is JSON, but"):
        streampca.fit("feed")


def saved_splits():
    write("hf/dataset_dict.json", "{}")
    for split, rows in {"train": FRAME[:40], "test": FRAME[40:]}.items():
        name, table = "data-00000-of-00001.arrow", pa.table(rows)
        write(f"hf/{split}/state.json", json.dumps({"_data_files": [{"filename": name}]}))
        write(f"hf/{split}/dataset_info.json", '{"size": 1}')
        with pa.ipc.new_stream(f"hf/{split}/{name}", table.schema) as writer:
            writer.write_table(table)
        write("repo/data/README.md", "")
        rows.to_parquet(f"repo/data/{split}-00000-of-00001.parquet")


@pytest.mark.parametrize("glob", ["hf/*", "hf/**/*.arrow", "hf/*/*", "repo/data/*.parquet"])
def test_a_glob_does_not_stack_splits_unasked(glob):
    saved_splits()
    with pytest.raises(InputError, match="several splits") as refusal:
        streampca.fit(glob)
    assert_exact(streampca.fit(re.search("such as '(.*?)'", str(refusal.value))[1]), DATA[:40])
    assert_exact(streampca.fit(glob, allow="splits"), DATA)
    assert_exact(streampca.fit("hf/train/*"), DATA[:40])


def test_links_to_the_files_of_a_table_lose_its_deleted_rows():
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("t", FRAME, configuration={"delta.enableDeletionVectors": "true"})
    delete_by_vector("t", range(20))
    Path("links").mkdir()
    Path("links/p.parquet").symlink_to(next(Path("t").resolve().glob("*.parquet")))
    for name in ("links", "links/*"):
        assert_exact(streampca.fit(name), DATA[20:])
    with pytest.raises(InputError, match="without their log"):
        streampca.fit(ds.dataset("links"))


def test_an_arrow_dataset_of_a_tables_folder_is_refused():
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("t", FRAME)
    assert_exact(streampca.fit(ds.dataset("t")), DATA)
    deltalake.write_deltalake("t", FRAME[:30], mode="overwrite")
    elsewhere = fs.SubTreeFileSystem(str(Path.cwd()), fs.LocalFileSystem())
    whole = ds.dataset("t")
    for each in (
        whole,
        whole.filter(ds.field("a") < np.inf),
        ds.dataset("t", filesystem=elsewhere),
    ):
        with pytest.raises(InputError, match=r"without their log.*Give that table's path"):
            streampca.fit(each)
    for each in ("t", deltalake.DeltaTable("t").to_pyarrow_dataset()):
        assert_exact(streampca.fit(each), DATA[:30])
