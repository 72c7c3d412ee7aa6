import itertools
import json
import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import boto3
import numpy as np
import pytest
import s3fs
import zarr
from botocore.config import Config

import streampca
from streampca.engine.passes import mapping
from streampca.engine.runner import Runner
from tests import makers
from tests.helpers import (
    COMMAND,
    assert_close,
    before_call,
    bits,
    contents,
    invoke,
    sample,
    slow,
    spawn,
    succeed,
    write_hdf5,
    write_npy,
    write_zarr,
)
from tests.servers import HOST, DaskProcesses, Relay, free_port, running, wait_until

pytestmark = [pytest.mark.xdist_group("s3"), pytest.mark.usefixtures("short_segments")]

DATA = sample(30_000, 12, offset=10, dtype="f4")
LONG = sample(100_000, 12, dtype="f4")  # so that its chunks are too far apart for one request


def files_in(folder):
    return {key: data for key, data in contents(folder).items() if data is not None}


def zipped():
    write_zarr("data", DATA, chunks=(3000, 12), shards=(15_000, 12))
    return Path(shutil.make_archive("data.zarr", "zip", "data")).name


def in_a_group():
    zarr.open_group("data.zarr", mode="w", zarr_format=2).create_array(
        "X", data=DATA, chunks=(9000, 12)
    )
    return "data.zarr"


INPUTS = {
    "zarr": lambda: write_zarr("data.zarr", DATA, chunks=(2000, 6)),
    "zarr shards": lambda: write_zarr("data.zarr", DATA, chunks=(2000, 6), shards=(16_000, 12)),
    "hdf5 gzip": lambda: write_hdf5("data.h5", LONG, chunks=(50_000, 2), compression="gzip"),
    "hdf5 contiguous": lambda: write_hdf5("data.h5", DATA),
    "npy": lambda: write_npy("data.npy", DATA),
}
ONE_REQUEST_AT_A_TIME = {
    "hdf5 lzf": lambda: write_hdf5("data.h5", DATA, chunks=(9000, 12), compression="lzf"),
    "zip": zipped,
    "zarr v2 group": in_a_group,
}


@pytest.mark.parametrize("kind", INPUTS | ONE_REQUEST_AT_A_TIME)
def test_an_input_gives_the_same_bits_as_its_local_copy(bucket, kind):
    name = (INPUTS | ONE_REQUEST_AT_A_TIME)[kind]()
    bucket.relay.verdict = lambda method, path: time.sleep(0.01)
    remote = streampca.fit(bucket.put(name), workers=1)
    assert bits(remote) == bits(streampca.fit(name))
    assert bucket.relay.most_in_flight > 1 or kind in ONE_REQUEST_AT_A_TIME


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["NetCDF 3 records", "Parquet", "TSV, compressed", *map(slow, ("10x", "AnnData Zarr CSC"))],
)
def test_other_formats_with_their_labels(bucket, kind):
    name = makers.FORMATS[kind](makers.DATA)
    streampca.reduce(bucket.put(name), f"{bucket}/out/scores.zarr", n_components=2)
    streampca.reduce(name, "local.zarr", n_components=2)
    remote, local = bucket.contents("out/scores.zarr"), files_in("local.zarr")
    assert remote.keys() == local.keys()
    chunks = [key for key in local if "/c." in key]
    assert chunks
    assert all(remote[key] == local[key] for key in chunks)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["scores.zarr", "scores.h5", "{stem}.zarr", "{stem}.npy"])
def test_outputs_are_the_same_as_local_ones_and_can_be_replaced(bucket, output):
    for day, block in enumerate(np.split(DATA, 2), start=9):
        bucket.put(write_npy(f"day-{day}.npy", block))
    line = f"reduce {bucket}/day-*.npy -o {bucket}/out/{output}"
    succeed(f"{line} -k 5 --dtype float16")
    assert "already exists" in invoke(f"{line} -k 2").stderr
    succeed(f"{line} -k 2 --overwrite")
    Path("local").mkdir()
    succeed(f"{line} -k 2".replace(f"{bucket}/out", "local"))
    assert bucket.contents("out") == files_in("local")
    assert not list(Path(os.environ["XDG_CACHE_HOME"], "streampca").iterdir())

    assert succeed(f"inspect {bucket}/out/scores.model.h5")["rows"] == len(DATA)
    again = f"transform {bucket}/out/scores.model.h5 {bucket}/day-*.npy -o {bucket}/out/{output}"
    assert invoke(again).exit_code == (0 if "{stem}" in output else 2)


@pytest.mark.slow
def test_on_dask_with_workers_that_read_and_write_the_store(bucket, tmp_path_factory):
    inputs = f"{bucket.put(INPUTS['hdf5 gzip']())} {bucket.put(INPUTS['zarr shards']())}"
    Path("local").mkdir()
    succeed(f"reduce {inputs} -k 2 -o local/scores.zarr")
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_worker()
        succeed(f"reduce {inputs} -k 2 -o {bucket}/out/scores.zarr --scheduler {cluster.address}")
        with Relay(bucket.relay.target) as elsewhere:
            elsewhere.verdict = lambda method, path: 404
            cluster.add_worker(AWS_ENDPOINT_URL=f"http://{HOST}:{elsewhere.server_port}")
            result = invoke(f"reduce data.h5 -k 2 -o {bucket}/b.zarr --scheduler {cluster.address}")
        assert (result.exit_code, "cannot see s3://" in result.stderr) == (2, True)
    assert bucket.contents("out") == files_in("local")


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_a_store_appears_only_when_whole_wherever_its_writing_fails(bucket, replacing):
    line = f"reduce {write_npy('data.npy', DATA[:10_000])} -k 2 -o {bucket}/out/scores.zarr"
    Path("local").mkdir()
    succeed(line.replace(f"{bucket}/out", "local"))
    whole = files_in("local/scores.zarr")

    for allowed in itertools.count():
        previous = None
        if replacing:
            succeed(f"{line} --whiten --overwrite")
            previous = bucket.contents("out/scores.zarr")
        writes = itertools.count()
        bucket.relay.verdict = lambda method, path, n=allowed, writes=writes: (
            method in ("PUT", "DELETE") and next(writes) >= 2 * n and 403
        )
        failed = invoke(line + " --overwrite" * replacing).exit_code
        found = bucket.contents("out/scores.zarr")
        assert "zarr.json" not in found or found in (whole, previous)
        bucket.relay.verdict = lambda method, path: None
        if not failed:
            break
        succeed(line + " --overwrite" * replacing)
        assert bucket.contents("out") == files_in("local")
        if not replacing:
            s3fs.S3FileSystem(use_listings_cache=False).rm(
                [f"{bucket.name}/out/{key}" for key in files_in("local")]
            )
    assert allowed >= 4


@pytest.mark.slow
def test_an_interrupted_pass_2_writes_only_what_is_left(bucket):
    line = f"reduce {write_npy('data.npy', DATA)} -k 2 -o {bucket}/out/scores.zarr"
    with before_call(
        mapping.OutputCollector, "take", 3, lambda: signal.raise_signal(signal.SIGINT)
    ):
        assert invoke(line).exit_code == 130
    assert 0 < succeed(line)["rows_written"] < len(DATA)
    bucket.download("out")
    expected = streampca.load("out/scores.model.h5").transform(DATA)
    assert_close(zarr.open_group("out/scores.zarr", mode="r")["scores"], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "status"), [("scores.zarr/scores/c.0.0", 1), (".*.streampca", 4)]
)
def test_a_store_that_someone_else_has_touched_is_not_published(bucket, victim, status):
    line = f"reduce {write_npy('data.npy', DATA)} -k 2 -o {bucket}/out/scores.zarr"
    system = s3fs.S3FileSystem(use_listings_cache=False)

    def interfere():
        for key in system.glob(f"{bucket.name}/out/{victim}"):
            system.rm_file(key)

    with before_call(mapping.OutputCollector, "take", 3, interfere):
        assert invoke(line).exit_code == status
    assert "zarr.json" not in bucket.contents("out/scores.zarr")
    succeed(line)
    bucket.download("out")
    assert np.isfinite(zarr.open_group("out/scores.zarr", mode="r")["scores"]).all()


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_store_is_silent(bucket):
    url, answer = bucket.put(INPUTS["zarr"]()), threading.Event()
    bucket.relay.verdict = lambda method, path: path.endswith("/c/7/1") and not answer.wait(60)
    with running(*COMMAND, "fit", url, "-o", "model.h5") as job:
        wait_until(lambda: any(path.endswith("/c/7/1") for _, path in bucket.relay.requests))
        job.terminate()
        assert job.wait(12) == 143
    answer.set()


def test_other_objects_under_the_outputs_name_are_never_replaced(bucket):
    Path("photos.zarr").mkdir()
    Path("photos.zarr/cat.jpg").write_text("precious")
    result = invoke(
        f"reduce {write_npy('data.npy', DATA)} -k 2 -o {bucket.put('photos.zarr')} --overwrite"
    )
    assert "neither a file nor a Zarr store" in result.stderr
    assert bucket.contents("photos.zarr") == {"cat.jpg": b"precious"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "exit_status", "message"),
    [
        (403, 2, r"refused \(AccessDenied\)"),
        (404, 2, "bucket .* does not exist"),
        (500, 1, "failed"),
    ],
)
def test_a_failed_request_for_a_chunk_is_never_fill(bucket, status, exit_status, message):
    data = DATA.copy()
    data[:2000] = 0  # chunks that are absent with good reason
    url = bucket.put(write_zarr("data.zarr", data, chunks=(2000, 6)))
    bucket.relay.verdict = lambda method, path: path.endswith("/c/7/1") and status
    result = invoke(f"fit {url} --allow-missing-chunks -o model.h5")
    assert (result.exit_code, Path("model.h5").exists()) == (exit_status, False)
    assert re.search(f"error: .*{message}", result.stderr)
    assert "dummy" not in result.stderr
    assert 1 <= sum(path.endswith("/c/7/1") for _, path in bucket.relay.requests) <= 3


def test_a_passing_failure_is_tried_again(bucket):
    url, failures = bucket.put(INPUTS["zarr"]()), iter([500])
    bucket.relay.verdict = lambda method, path: path.endswith("/c/7/1") and next(failures, None)
    assert bits(streampca.fit(url)) == bits(streampca.fit("data.zarr"))


@pytest.mark.slow
def test_an_object_that_changes_between_the_passes_is_refused(bucket):
    url = bucket.put(write_npy("data.npy", DATA))
    write_npy("data.npy", DATA + 1)
    with before_call(Runner, "map", 1, lambda: bucket.put("data.npy")):
        result = invoke(f"reduce {url} -k 2 -o {bucket}/out/scores.zarr")
    assert (result.exit_code, bucket.contents("out")) == (2, {})
    assert "changed while it was being read" in result.stderr


def test_what_is_refused_before_pass_1(bucket):
    write_npy("data.npy", np.full((5, 2), np.inf))
    for line, message in [
        ("fit s3://no-such-bucket/data.zarr -o m.h5", "does not exist"),
        (f"fit {bucket}/absent.zarr -o m.h5", "absent.zarr does not exist"),
        (f"fit {bucket}/day-*.h5 -o m.h5", "No file matches"),
        ("fit s3://key:very/secret@bucket/data.h5 -o m.h5", "s3://bucket/data.h5"),
        ("fit nonsense://bucket/data.h5 -o m.h5", "no URL that fsspec knows"),
        (
            f"reduce {bucket.put('data.npy')} -k 2 -o {bucket}/data.npy --overwrite",
            "would change the input",
        ),
    ]:
        result = invoke(line)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
        assert "secret" not in result.stderr
    bucket.relay.verdict = lambda method, path: method == "PUT" and 403
    assert "may write there" in invoke(f"fit data.npy -o {bucket}/m.h5").stderr


@pytest.mark.slow
def test_a_public_bucket_needs_no_credentials(bucket, monkeypatch):
    url = bucket.put(write_npy("data.npy", DATA[:50]))
    public = {"Bucket": bucket.name, "Key": "data.npy", "ACL": "public-read"}
    boto3.client("s3").put_object_acl(**public)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert "set FSSPEC_S3_ANON=true" in spawn(f"fit {url} -o model.h5").stderr
    monkeypatch.setenv("FSSPEC_S3_ANON", "true")
    assert spawn(f"fit {url} -o model.h5").returncode == 0


def test_a_signed_url_leaves_no_trace_in_a_model_or_a_message(bucket):
    bucket.put(write_hdf5("data.h5", DATA, chunks=(5000, 12)))
    client = boto3.client("s3", config=Config(signature_version="s3v4"))
    signed = client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "data.h5"})
    result = invoke(f"fit {signed} -o model.h5")
    assert result.exit_code == 0, result.stderr
    assert streampca.load("model.h5").inputs[0].path == signed.partition("?")[0]
    assert b"dummy" not in Path("model.h5").read_bytes() + result.output.encode()
    failed = invoke(f"fit http://me:hush@{HOST}:{free_port()}/data.h5?token=hush -o other.h5")
    assert failed.exit_code == 1
    assert "hush" not in failed.output


@pytest.mark.slow
def test_memory_stays_within_the_plan(bucket):
    data = np.random.default_rng(0).random((80_000, 200), "f4")
    url = bucket.put(write_zarr("data.zarr", data, chunks=(4000, 200)))
    done = spawn(f"reduce {url} -k 150 -o {bucket}/scores.h5 --workers 2 --json")
    summary = json.loads(done.stdout)
    assert summary["peak_memory_bytes"] <= summary["predicted_peak_memory_bytes"]


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    def without_s3fs(*_, **__):
        raise ImportError

    monkeypatch.setattr("fsspec.core.url_to_fs", without_s3fs)
    assert 'pip install ".[s3]"' in invoke("inspect s3://bucket/data.h5").stderr
