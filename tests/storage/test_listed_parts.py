"""A folder that keeps a list of its parts is read by that list."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse

import streampca
from streampca import InputError
from streampca.findings import DoubtError
from streampca.storage import places
from tests.helpers import (
    assert_exact,
    assert_same_up_to_signs,
    before_call,
    noting,
    sample,
    scores_of,
)

DATA = sample(300, 4, offset=3)


def write(path, content=""):
    """Write text, JSON, or rows in the format of the path's suffix."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, np.ndarray):
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return
    frame = pd.DataFrame(content).add_prefix("x")
    if path.suffix == ".arrow":
        table = pa.Table.from_pandas(frame)
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)


def save_to_disk(folder, rows):
    names = [f"data-0000{at}-of-00002.arrow" for at in range(2)]
    for name, part in zip(names, np.split(rows, 2), strict=True):
        write(f"{folder}/{name}", part)
    write(f"{folder}/state.json", {"_data_files": [{"filename": name} for name in names]})
    write(f"{folder}/dataset_info.json", {})


def test_a_saved_dataset_has_only_the_parts_that_it_lists(bucket):
    save_to_disk("top/saved", DATA)
    write("top/saved/data-00000-of-00001.arrow", DATA * 2)  # of an earlier save
    write("top/saved/cache-0123abcd.arrow", DATA * 3)
    with noting("does not list as its parts"):
        streampca.fit("top/saved")
    for top in ("top", bucket.put("top")):
        for given in (top, f"{top}/saved", f"{top}/saved/*.arrow"):
            assert_exact(streampca.fit(given), DATA)
    Path("top/saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"lacks data-00001-of-00002\.arrow, which it lists"):
        streampca.fit("top")


def test_a_file_that_its_folder_does_not_list_is_doubted():
    save_to_disk("saved", DATA)
    write("saved/cache-0123abcd.arrow", DATA * 3)
    with pytest.raises(DoubtError, match="unlisted-files") as refusal:
        streampca.fit(sorted(Path("saved").glob("*.arrow")))
    assert_exact(streampca.fit(re.search(r"Give (\S+) itself", str(refusal.value))[1]), DATA)
    assert_exact(streampca.fit("saved/cache-0123abcd.arrow", allow="unlisted-files"), DATA * 3)


SPLITS = {
    "repository": [
        "data/train-00000-of-00002.parquet",
        "data/train-00001-of-00002.parquet",
        "data/test-00000-of-00001.parquet",
    ],
    "cache": [
        "0/toy-train-00000-of-00002.arrow",
        "0/toy-train-00001-of-00002.arrow",
        "0/toy-other.arrow",
    ],
    "folders": ["en/train/0000.parquet", "en/train/0001.parquet", "en/validation/0000.parquet"],
}


@pytest.mark.parametrize("layout", [*SPLITS, "saved"])
def test_splits_are_not_stacked_unasked(layout):
    if layout == "saved":
        save_to_disk("top/hub/train", DATA[:200])
        save_to_disk("top/hub/other", DATA[200:])
        write("top/hub/dataset_dict.json", {"splits": ["train", "other"]})
    else:
        for name, part in zip(SPLITS[layout], np.split(DATA, 3), strict=True):
            write(f"top/hub/{name}", part)
        write("top/hub/0/dataset_info.json", {})
        write("top/hub/README.md", "---\nlicense: mit\n---" if layout == "folders" else "")
    for given in ("top", "top/hub"):
        with pytest.raises(DoubtError, match="several splits") as refusal:
            streampca.fit(given)
        assert_exact(
            streampca.fit(re.search(r"such as '(.*?)'", str(refusal.value))[1]), DATA[:200]
        )
    assert_exact(streampca.fit("top", allow="splits"), DATA)


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("train-00000-of-00002.parquet", "train-00001-of-00002.parquet"),
        ("dt=1/train-00000-of-00001.parquet", "dt=2/train-00000-of-00001.parquet"),
        ("a/part-00000-of-00001.parquet", "b/part-00000-of-00001.parquet"),
        ("cache-a.arrow", "cache-b.arrow"),
    ],
)
def test_folders_that_only_look_so_are_left_in_peace(names):
    for name, part in zip(names, np.split(DATA, 2), strict=True):
        write(f"lake/{name}", part)
    write("lake/README.md", "# Ours")
    write("lake/state.json", "[1")
    assert_exact(streampca.fit("lake"), DATA)


def test_the_hubs_cache_is_read_one_revision_at_a_time():
    for name, rows in (("aaa", DATA), ("bbb", DATA * 2)):
        write(f"hub/datasets--us--toy/blobs/{name}", rows)
        (folder := Path(f"hub/datasets--us--toy/snapshots/{name}")).mkdir(parents=True)
        (folder / "rows.parquet").symlink_to(f"../../blobs/{name}")
    write("hub/datasets--us--toy/refs/main", "aaa")
    for given in ("hub", "hub/datasets--us--toy"):
        with pytest.raises(InputError, match="Give one revision") as refusal:
            streampca.fit(given)
        named = re.search(r"such as (.*)\.$", str(refusal.value))[1]
        assert_exact(streampca.fit(named), DATA if named.endswith("aaa") else DATA * 2)


def test_databricks_commits_count_by_every_way_in():
    names = [
        f"part-00000-tid-{tid}-uuid-{task}-c000.parquet" for tid, task in ("11", "21", "22", "31")
    ]
    for at, name in enumerate(names):
        write(f"lake/k=1/{name}", DATA * (at + 1))
    write("lake/k=1/_committed_1", {"added": names[:1], "removed": []})
    write(
        "lake/k=1/_committed_2", {"added": names[1:2], "removed": names[:1]}
    )  # one task ran twice
    write("lake/k=1/_started_3")
    for given in ("lake", "lake/k=1", "lake/*/*.parquet", "lake/**"):
        assert_exact(streampca.fit(given), DATA * 2)
    with pytest.raises(DoubtError, match="unlisted-files"):
        streampca.fit(sorted(Path("lake").rglob("*.parquet")))
    write("lake/k=1/_committed_3", '{"added": ["part')
    with pytest.raises(InputError, match="its log cannot be read"):
        streampca.fit("lake")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_spark_stream_has_the_files_that_it_has_committed(suffix, bucket):
    names = [f"k=a b/part-0000{at}-uuid.c000.{suffix}" for at in range(4)]
    for name, part in zip(names, [*np.split(DATA, 3), DATA], strict=True):
        write(f"top/out/{name}", part)
    for batch, own in {"8": names[:1], "9.compact": names[:2], "10": names[2:3]}.items():
        entries = (
            {"path": f"hdfs://old/out/{n.replace(' ', '%20')}", "action": "add"} for n in own
        )
        write(f"top/out/_spark_metadata/{batch}", "\n".join(["v1", *map(json.dumps, entries)]))
    for top in ("top", bucket.put("top")):
        for given in (top, f"{top}/out", f"{top}/out/k=a b", f"{top}/out/*/*.{suffix}"):
            assert_exact(streampca.fit(given, where="k=a b"), DATA)
    night = streampca.run({"inputs": ["top/out"], "output": "job", "n_components": 2}, quiet=True)
    assert night["rows"] == len(DATA)
    Path("top/out/_spark_metadata/10").rename("top/out/_spark_metadata/11")
    with pytest.raises(InputError, match="lacks batch 10"):
        streampca.fit("top")


def test_a_lance_folder_is_named():
    write("rows.lance/_versions/1.manifest", "x")
    write("rows.lance/data/0.lance", "x")
    with pytest.raises(InputError, match=r"is a Lance table.*lance\.dataset"):
        streampca.fit("rows.lance")


def test_a_staging_folder_may_vanish_while_it_is_listed():
    write("lake/part-0.parquet", DATA)
    write("lake/_temporary/0/part-1.parquet", DATA)
    with before_call(places, "walk_folder", 2, lambda: shutil.rmtree("lake/_temporary")):
        assert_exact(streampca.fit("lake"), DATA)


COUNTS = np.random.default_rng(0).poisson(2, (40, 6))


def write_matrix(start, counts):
    write(f"{start}features.tsv", "".join(f"id{at}\tg{at}\n" for at in range(counts.shape[1])))
    write(f"{start}barcodes.tsv", "".join(f"cell{at}\n" for at in range(len(counts))))
    with gzip.open(f"{start}matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(counts.T))


@pytest.mark.parametrize("layout", ["{}/", "{}_", "{}/outs/filtered_feature_bc_matrix/"])
def test_a_folder_of_cell_ranger_matrices(layout, bucket):
    for name, counts in zip("ab", np.split(COUNTS, 2), strict=True):
        write_matrix(f"runs/{layout.format(name)}", counts)
        if "outs" in layout:
            write_matrix(f"runs/{name}/outs/raw_feature_bc_matrix/", COUNTS)
            write(f"runs/{name}/outs/metrics_summary.csv", DATA)
    for given in ("runs", bucket.put("runs")):
        assert_exact(streampca.fit(given), COUNTS)
    means = np.repeat([part.mean(axis=0) for part in np.split(COUNTS, 2)], 20, axis=0)
    streampca.reduce("runs", "s/{stem}.npy", n_components=2, center_by="file")
    found = np.vstack([np.load(path) for path in sorted(Path("s").rglob("*.npy"))])
    assert_same_up_to_signs(found, scores_of(COUNTS - means, 2), 1e-12)
