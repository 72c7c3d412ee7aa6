"""Web servers, archives, other stores and file systems with no locks."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path, PurePath

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import assume, given
from hypothesis import strategies as st

import streampca
from streampca import InputError, OutputBusyError
from streampca.storage import disk, paths, urls
from streampca.storage.places import LocalPlace
from tests.helpers import assert_exact, doubting, sample, write_npy, write_zarr
from tests.nightly.nights import configure, night
from tests.servers import web_server

DATA = sample(40, 4)


def test_a_server_that_ignores_ranges_is_refused_from_its_headers():
    refusal = pytest.raises(InputError, match="does not serve parts")
    with web_server(lambda path: bytes(10**6)) as home, refusal:
        streampca.fit(f"{home}/data.h5")


def test_urls_that_differ_in_their_query_are_different_inputs():
    parts = {
        f"/get?part={at}": Path(write_npy("a.npy", part)).read_bytes()
        for at, part in enumerate(np.split(DATA, 2))
    }
    with web_server(lambda path: parts[path.partition("&")[0]]) as home:
        models = [streampca.fit(home + path) for path in parts]
        assert_exact(streampca.merge(models), DATA)
        assert_exact(streampca.fit([home + path for path in parts]), DATA)
        with doubting("given more than once"):
            streampca.fit([f"{home}/get?part=0&token={secret}" for secret in "ab"])
        configure(inputs=[home + path for path in parts])
        assert "share the stem" in night(2)["error"]


def test_a_glob_keeps_its_archive():
    Path("in").mkdir()
    for at, part in enumerate(np.split(DATA, 2)):
        write_npy(f"in/{at}.npy", part)
    archive = shutil.make_archive("all", "zip", ".", "in")
    for pattern in ("in/*.npy", "**/*.npy"):
        assert_exact(streampca.fit(f"zip://{pattern}::file://{archive}"), DATA)


class LikeAzure(MemoryFileSystem):
    """Its URLs name an account, which is not in the path, and absence has a cause, as in adlfs."""

    protocol = "blobs"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("blobs://").replace("@account", "").strip("/")

    def cat_file(self, path, **options):
        if not self.exists(path):
            raise FileNotFoundError(path) from type("Absent", (Exception,), {"status_code": 404})()
        return super().cat_file(path, **options)


def test_a_store_with_accounts_and_its_own_way_to_say_absent():
    fsspec.register_implementation("blobs", LikeAzure, clobber=True)
    rows = np.vstack([DATA, np.zeros((10, 4))])
    LikeAzure().put(write_zarr("a.zarr", rows, chunks=(10, 4)), "/box/a.zarr", recursive=True)
    assert list(map(str, paths.expand("blobs://box@account/*.zarr"))) == [
        "blobs://box@account/a.zarr"
    ]
    with doubting("1 of 5 chunks was never written"):
        assert_exact(streampca.fit("blobs://box@account/*.zarr"), rows)


def test_an_upload_never_has_more_parts_than_s3_allows(monkeypatch):
    asked = {}
    system = type("S3", (), {"async_impl": True, "put_file": lambda *_, **more: asked.update(more)})
    monkeypatch.setattr(urls.Url, "_open", lambda self: (system(), "bucket/scores.h5"))
    with Path("scores.h5").open("wb") as file:
        file.truncate(size := 200 * 10**9)  # which takes no room
    urls.Url("s3://bucket/scores.h5").upload(Path("scores.h5"))
    Path("scores.h5").unlink()
    assert size / asked["chunksize"] <= 10_000
    assert urls.upload_bytes(size) >= 2 * asked["max_concurrency"] * asked["chunksize"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_locks(code, monkeypatch):
    def refuse(*given):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(disk, "_LEASE_SECONDS", 0.5)
    work = Path(".model.h5.streampca")
    with disk.locked(work, Path.mkdir, "model.h5"), pytest.raises(OutputBusyError):
        streampca.fit(DATA, "model.h5")
    same = {"lease_duration": 0.5}
    dying = f"import filelock, os; held = filelock.SoftFileLease('{work}/lock-lease', **{same})"
    subprocess.run([sys.executable, "-c", f"{dying}; held.acquire(); os._exit(0)"], check=True)
    lease = work / "lock-lease"
    lease.write_text(lease.read_text().replace(socket.gethostname(), "another-node"))
    assert_exact(streampca.fit(DATA, "model.h5"), DATA)
    assert os.listdir() == ["model.h5"]  # noqa: PTH208


@given(
    st.lists(st.sampled_from(["a", ".", "/", "\n", ".h5", ".gz", "-1"]), max_size=7).map("".join)
)
def test_a_stem_is_as_pathlib_gives_it(name):
    last = PurePath(name).name
    assume(not last.removesuffix(".gz").endswith("."))  # on which its versions differ
    assume(not last.startswith(".."))
    assert LocalPlace.of(name).stem == PurePath(last.removesuffix(".gz")).stem
