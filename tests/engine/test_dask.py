import json
import os
import pickle
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import sklearn

import streampca
from streampca.engine.executors import cluster as cluster_module
from streampca.engine.passes import mapping, summing
from streampca.sizes import SIZES
from tests import makers
from tests.helpers import (
    COMMAND,
    assert_close,
    assert_exact,
    before_call,
    bits,
    contents,
    invoke,
    read_output,
    sample,
    succeed,
    umask,
    write_hdf5,
    write_npy,
    write_zarr,
)
from tests.servers import (
    HOST,
    DaskProcesses,
    assert_admits_no_stranger,
    free_port,
    running,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("dask")

DATA = sample(400_000, 12, offset=1e3, dtype="f4")
PASSES = [(summing.MergeTree, "add", 4), (mapping.OutputCollector, "take", 2)]


@pytest.fixture(autouse=True)
def _inputs(short_segments):  # some forty
    write_hdf5(
        "data-1.h5", DATA[:150_001], chunks=(5003, 5), compression="gzip", compression_opts=1
    )
    write_zarr("data-2.zarr", DATA[150_001:], chunks=(3001, 12))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two workers, for tests that leave them as they are."""
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as processes:
        processes.add_worker()
        processes.add_worker()
        yield processes


@pytest.fixture
def own_cluster(tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as processes:
        yield processes


def line(folder, output="scores.zarr"):
    Path(folder).mkdir(exist_ok=True)
    return f"reduce data-* -k 3 -o {folder}/{output}"


def reduced(folder, flags="", output="scores.zarr"):
    succeed(f"{line(folder, output)} {flags}")
    return contents(folder)


@pytest.mark.slow
def test_any_number_of_workers_gives_the_bits_of_threads_even_if_one_is_killed(own_cluster, caplog):
    expected, flags = reduced("threads"), f"--scheduler {own_cluster.address}"
    for workers in (1, 2, 3):
        own_cluster.add_worker()
        assert reduced(f"workers-{workers}", flags) == expected
    with (
        before_call(*PASSES[0], own_cluster.workers[0].kill),
        before_call(*PASSES[1], own_cluster.workers[1].kill),
    ):
        assert reduced("killed", flags) == expected
    assert caplog.text.count("1 worker left or went silent: tcp://") == 2
    assert [worker.poll() for worker in own_cluster.workers] == [-9, -9, None]


@pytest.mark.parametrize("output", ["scores.h5", "scores.npy", "{stem}.zarr", "{stem}.h5"])
def test_every_kind_of_output(cluster, output):
    flags = f"--scheduler {cluster.file} --checkpoint-every 0"
    assert reduced("dask", flags, output) == reduced("threads", output=output)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", [*makers.FORMATS, "SciPy CSC", "DataFrame", "DataArray of Dask"])
def test_every_format_gives_the_bytes_of_threads(cluster, kind):
    data = makers.MAKERS[kind](makers.DATA)
    options = {"n_components": 3, "exclude": [4]}
    model = streampca.reduce(data, "dask.zarr", client=cluster.client, **options)
    assert bits(model) == bits(streampca.reduce(data, "threads.zarr", **options))
    assert contents("dask.zarr") == contents("threads.zarr")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Left out", "ignore:Filled")
@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("route", ["copied", "in place", "in memory", "iterative"])
def test_the_other_routes_give_the_bytes_of_threads(cluster, route, missing):
    data = np.random.default_rng(0).random((150, 9000), "f4") + np.arange(150)[:, None] % 7
    data[[3, 90], [8000, 17]] = np.nan
    if route != "in memory":
        data = write_hdf5("wide.h5", data, chunks=(50, 1000 if route == "in place" else 9000))
    options = {
        "n_components": 1,
        "missing": missing,
        "solver": "iterative" if route == "iterative" else None,
    }
    model = streampca.reduce(data, "dask.zarr", client=cluster.client, **options)
    assert model.id == streampca.reduce(data, "threads.zarr", **options).id
    assert contents("dask.zarr") == contents("threads.zarr")


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.filterwarnings("ignore:--top-variable")
@pytest.mark.parametrize("kind", ["h5ad", "wide", "Dask array"])
def test_steps_give_the_bytes_of_threads(cluster, by, kind):
    data, options = makers.cells_for_every_step(), makers.EVERY_STEP
    if kind == "wide":
        data = makers.cells_for_every_step(50, 900)
        options = options | by("wide") | {"top_variable": 500}
    elif kind == "Dask array":
        data, rows = da.from_array(np.abs(DATA[:1000]), (300, 5)), np.arange(1000)
        marks = {"row_mask": rows % 7 > 0, "weights": rows % 3, "center_by": rows % 2}
        options = options | marks | {"top_variable": 5, "column_weights": range(12)}
    model = streampca.reduce(data, "dask.zarr", n_components=2, client=cluster.client, **options)
    assert model.id == streampca.reduce(data, "threads.zarr", n_components=2, **options).id
    assert contents("dask.zarr") == contents("threads.zarr")


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("job", makers.LABELLED_JOBS)
def test_labelled_jobs_give_the_bytes_of_threads(cluster, job):
    make, flags = makers.LABELLED_JOBS[job]
    line = f"reduce {make()} -k 2 {flags}"
    succeed(f"{line} -o threads.zarr")
    succeed(f"{line} -o dask.zarr --scheduler {cluster.client.scheduler.address}")
    assert contents("dask.zarr") == contents("threads.zarr")


def test_relating_and_recentring_give_the_bytes_of_threads(cluster):
    streampca.reduce("data-1.h5", "s.npy", n_components=2)
    for name, flags in {
        "here": "",
        "there": f"--scheduler {cluster.client.scheduler.address}",
    }.items():
        Path(name).mkdir()
        succeed(f"relate s.npy data-1.h5 -o {name}/related.csv {flags}")
        succeed(f"transform s.model.h5 data-2.zarr --recenter -o {name}/scores.npy {flags}")
    assert contents("here") == contents("there")


@pytest.mark.parametrize("kind", ["PCA", "TruncatedSVD"])
def test_an_estimator_fits_on_its_client(cluster, kind):
    estimator = sklearn.clone(getattr(streampca, kind)(2, client=cluster.client))
    with before_call(cluster_module.Cluster, "combine", 1):
        estimator.fit("data-1.h5")
    expected = getattr(streampca, kind)(2).fit("data-1.h5")
    assert pickle.loads(pickle.dumps(estimator)).model_.id == expected.model_.id


def test_only_moments_reach_the_client_and_the_tasks_stay_few(cluster, monkeypatch):
    fetched, known = [], []
    real_fetch, real_combine = cluster_module.Cluster.fetch, cluster_module.Cluster.combine

    def combine(*arguments):
        known.append(len(cluster.client.futures))
        return real_combine(*arguments)

    monkeypatch.setattr(cluster_module.Cluster, "combine", combine)
    monkeypatch.setattr(
        cluster_module.Cluster, "fetch", lambda *given: fetched.append(1) or real_fetch(*given)
    )
    monkeypatch.setattr(SIZES, "most_task_doublings", 0)
    assert_exact(streampca.fit("data-*", client=cluster.client), DATA)
    assert (len(fetched), len(known) > 35, np.median(known) < 16) == (1, True, True)
    wait_until(
        lambda: (
            not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
    )


@pytest.mark.slow
def test_a_thousand_small_files(cluster):
    for index, block in enumerate(np.split(DATA[:50_000], 1000)):
        write_npy(f"small-{index}.npy", block)
    model = streampca.reduce("small-*", "scores.zarr", n_components=3, client=cluster.client)
    assert bits(model) == bits(streampca.fit("small-*", n_components=3))
    assert_close(read_output("scores.zarr"), model.transform(DATA[:50_000]), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [lambda: DATA[:90_000], lambda: DATA[:90_000].T.copy().T, lambda: iter(np.split(DATA, 8))],
)
def test_rows_that_only_the_client_has(cluster, make):
    assert bits(streampca.fit(make(), client=cluster.client)) == bits(streampca.fit(make()))


@pytest.mark.parametrize("chunks", [(7000, 5), ((1, 0, 29_999, 500, 19_500), (12,))])
def test_a_dask_array(cluster, chunks):
    data = DATA[:50_000] * 2
    lazy = da.from_array(DATA[:50_000], chunks=chunks) * 2
    model = streampca.reduce(lazy, "dask.zarr", n_components=3, client=cluster.client)
    assert_exact(model, data)
    assert bits(model) == bits(streampca.reduce(lazy, "threads.zarr", n_components=3))
    assert contents("dask.zarr") == contents("threads.zarr")

    scores = model.transform(lazy)
    assert isinstance(scores, da.Array)
    assert_close(scores.compute(), model.transform(data), atol=1e-12)
    assert model.inverse_transform(scores).shape == data.shape
    assert_exact(streampca.fit(lazy[lazy[:, 0] > 2000]), data[data[:, 0] > 2000])


def test_a_persisted_dask_array_goes_to_the_default_client(cluster):
    with distributed.Client(cluster.address):
        lazy = da.from_array(DATA[:30_000], chunks=(4000, 12)).persist()
        assert_exact(streampca.fit(lazy), DATA[:30_000])


def test_a_bad_value_is_named_as_with_threads(cluster):
    data = DATA[:50_000].copy()
    data[43_210, 7] = np.inf
    write_npy("data-3.npy", data)
    result = invoke(f"{line('out')} --scheduler {cluster.address}")
    assert (result.exit_code, contents("out")) == (2, {})
    assert "data-3.npy: row 43210, column 7" in result.stderr
    with pytest.raises(streampca.InputError, match="row 43210, column 7"):
        streampca.fit(da.from_array(data, chunks=(2000, 3)), client=cluster.client)


@pytest.mark.slow
@pytest.mark.parametrize("point", PASSES)
@pytest.mark.parametrize("first_on_dask", [True, False])
def test_a_checkpoint_of_one_executor_serves_the_other(cluster, point, first_on_dask):
    flags = [f"--scheduler {cluster.address}", ""][:: 1 if first_on_dask else -1]
    with before_call(*point, lambda: signal.raise_signal(signal.SIGTERM)):
        assert invoke(f"{line('out')} {flags[0]}").exit_code == 143
    summary = succeed(f"{line('out')} {flags[1]}")
    assert summary["rows_read"] + summary["rows_written"] < (2 if point is PASSES[0] else 1) * len(
        DATA
    )
    assert contents("out") == reduced("threads")


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_lost_scheduler_leaves_the_previous_output_and_a_checkpoint(own_cluster, fault):
    own_cluster.add_worker()
    previous = reduced("out", "--whiten")
    flags = (
        f"--overwrite --scheduler {own_cluster.address} --checkpoint-every 0 --cluster-timeout 3"
    )
    own_cluster.client.close()
    with before_call(*PASSES[0], lambda: own_cluster.scheduler.send_signal(fault)):
        result = invoke(f"{line('out')} {flags}")
    assert result.exit_code == 1
    assert f"The scheduler at {own_cluster.address} was lost" in result.stderr
    assert {k: v for k, v in contents("out").items() if not k.startswith(".")} == previous
    assert succeed(f"{line('out')} --overwrite")["rows_read"] < len(DATA)
    assert contents("out") == reduced("threads")


def refusal(flags):
    started = time.monotonic()
    result = invoke(f"{line('out')} {flags} --cluster-timeout 2")
    assert time.monotonic() - started < 15
    assert (result.stderr.count("\n"), contents("out")) == (1, {})
    return result.exit_code, result.stderr


@pytest.mark.slow
def test_a_scheduler_that_is_not_there():
    status, message = refusal(f"--scheduler tcp://{HOST}:{free_port()}")
    assert (status, "could not be reached within 2 s" in message) == (1, True)
    status, message = refusal("--scheduler absent.json")
    assert (status, "did not turn up as a scheduler file" in message) == (2, True)


@pytest.mark.slow
def test_workers_that_are_absent_or_unfit(own_cluster, tmp_path_factory):
    flags = f"--scheduler {own_cluster.address}"
    status, message = refusal(flags)
    assert (status, "has had no workers for 2 s" in message) == (1, True)

    @contextmanager
    def worker(*options, **environment):
        process = own_cluster.add_worker(*options, **environment)
        yield
        process.kill()
        wait_until(lambda: not own_cluster.client.nthreads())

    for source, expected in [
        ("raise ImportError", "cannot import streampca"),
        ("__version__ = '0.0'", "has streampca 0.0"),
    ]:
        folder = tmp_path_factory.mktemp("other")
        (folder / "streampca.py").write_text(source)
        with worker(PYTHONPATH=str(folder)):
            status, message = refusal(flags)
        assert (status, expected in message) == (2, True)
    with worker("--memory-limit", "230MB"):
        assert "give the workers more memory" in refusal(flags)[1]


@pytest.mark.slow
def test_workers_with_other_kernels(own_cluster):
    own_cluster.add_worker(STREAMPCA_KERNEL="portable")
    options = {"n_components": 3, "client": own_cluster.client}
    here = streampca.fit("data-*", n_components=3)
    assert bits(streampca.fit("data-*", **options)) == bits(here)
    own_cluster.add_worker(STREAMPCA_KERNEL="blas")
    with pytest.warns(streampca.StreamPCAWarning, match=r"at tcp://[\d.:]+ use BLAS, and this"):
        assert_exact(streampca.fit("data-*", **options), DATA)


def test_a_worker_that_cannot_see_the_input(cluster):
    # Each process has its own /proc/self/cwd, as each machine has its own /tmp.
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs /proc")
    for name in ("data-1.h5", "data-2.zarr"):
        result = invoke(f"fit /proc/self/cwd/{name} -o m.h5 --scheduler {cluster.address}")
        assert result.exit_code == 2
        assert f"cannot see {Path(name).resolve()}" in result.stderr.replace(
            str(cluster.folder), str(Path.cwd())
        )


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_only_admits_no_stranger_and_leaves_nothing_behind():
    hosts, environment = set(), dict(os.environ)
    others = {process.pid for process in psutil.Process().children(recursive=True)}

    def ours():
        children = psutil.Process().children(recursive=True)
        return [
            child
            for child in children
            if child.pid not in others and "resource_tracker" not in str(child.cmdline())
        ]

    def look():
        assert len(ours()) == 2
        for process in (psutil.Process(), *ours()):
            hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")

        assert_admits_no_stranger()

    with before_call(*PASSES[0], look):
        assert reduced("local", "--scheduler local --workers 2") == reduced("threads")
    assert (hosts, ours(), dict(os.environ)) == ({HOST}, [], environment)


@pytest.mark.slow
def test_a_local_cluster_takes_the_keys_in_dasks_configuration():
    own, seen = distributed.Security.temporary(), []
    Path("cert.pem").write_text(own.tls_ca_file)
    Path("key.pem").write_text(own.tls_client_key)
    pair = {"cert": str(Path("cert.pem").absolute()), "key": str(Path("key.pem").absolute())}
    tls = dask.config.get("distributed.comm.tls") | {"ca-file": pair["cert"]}
    tls |= dict.fromkeys(("client", "scheduler", "worker"), pair)

    def join():
        (scheduler,) = (each for each in distributed.Scheduler._instances if each.workers)
        with distributed.Client(scheduler.address, security=own, set_as_default=False) as client:
            seen.append(len(client.nthreads()))

    with dask.config.set({"distributed.comm.tls": tls}), before_call(*PASSES[0], join):
        assert reduced("local", "--scheduler local --workers 1") == reduced("threads")
    assert seen == [1]
    for_joining = {
        "distributed.comm.tls.ca-file": pair["cert"],
        "distributed.comm.tls.client": pair,
    }
    with dask.config.set(for_joining):
        assert reduced("joiner", "--scheduler local --workers 1") == contents("threads")


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change a worker's user")
def test_a_worker_of_another_user_needs_shared_scratch(own_cluster, monkeypatch):
    own_cluster.add_worker()
    with tempfile.TemporaryDirectory() as folder:  # since pytest's own are private
        Path(folder).chmod(0o755)
        monkeypatch.chdir(folder)
        np.savetxt("data-3.csv", DATA[:20_000], delimiter=",")
        flags, expected = f"--scheduler {own_cluster.address}", reduced("threads")
        reduced("imports", flags)  # which another user may not be able to read
        own_cluster.client.run(os.seteuid, 65534)
        refused = invoke(f"{line('dask')} {flags}")
        assert (refused.exit_code, "give --shared-scratch" in refused.stderr) == (2, True)
        with umask(0):
            assert reduced("dask", f"{flags} --shared-scratch") == expected


@pytest.mark.slow
def test_ctrl_c_saves_what_a_local_cluster_holds():
    block = np.random.default_rng(0).integers(9, size=(8192, 1000), dtype="i1")
    Path("inputs.txt").write_text("\n".join([write_npy("block.npy", block)] * 200))
    command = "fit @inputs.txt -k 2 -o model.h5 --scheduler local --workers 1 --checkpoint-every 1"
    command += " --allow repeats"
    with running(*COMMAND, *command.split(), start_new_session=True, stderr=subprocess.PIPE) as job:
        state = Path(".model.h5.streampca/checkpoint/state.json")
        wait_until(state.exists)
        family = psutil.Process(job.pid).children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(8) == 130
        assert b"Traceback" not in job.stderr.read()
    assert json.loads(state.read_text().splitlines()[1])["spans"]
    assert not psutil.wait_procs(family, 5)[1] or all(
        p.status() == "zombie" for p in family if p.is_running()
    )


@pytest.mark.slow
def test_ctrl_c_while_a_local_cluster_starts_prints_no_traceback():
    command = "fit data-1.h5 -o model.h5 --scheduler local --workers 2"
    with running(*COMMAND, *command.split(), start_new_session=True, stderr=subprocess.PIPE) as job:
        wait_until(lambda: len(psutil.Process(job.pid).children()) > 2)
        os.killpg(job.pid, signal.SIGINT)
        assert job.communicate(timeout=30)[1].startswith(b"Interrupted.")


@pytest.mark.slow
def test_tls_settings_are_honoured(tmp_path):
    pytest.importorskip("cryptography")
    security = distributed.Security.temporary()
    (tmp_path / "tls.pem").write_text(security.tls_client_cert + security.tls_client_key)
    pem = {"cert": str(tmp_path / "tls.pem"), "key": None}
    tls = {"ca-file": pem["cert"], "client": pem, "scheduler": pem, "worker": pem}
    seen = []
    settings = {
        "distributed.comm.require-encryption": True,
        "distributed.comm.tls": dask.config.get("distributed.comm.tls") | tls,
    }
    real = cluster_module.Cluster.fetch

    def fetch(self, handle):
        seen.append(handle.client.scheduler.address)
        return real(self, handle)

    with dask.config.set(settings), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster_module.Cluster, "fetch", fetch)
        assert_exact(streampca.fit("data-*", scheduler="local", workers=1), DATA)
    assert seen[0].startswith("tls://127.0.0.1")


@pytest.mark.slow
@pytest.mark.parametrize("question", [1, 2, 3])
def test_a_worker_that_dies_as_it_is_checked(own_cluster, question):
    own_cluster.add_worker()
    doomed, started = own_cluster.add_worker(), time.monotonic()
    with before_call(distributed.Client, "run", question, lambda: (doomed.kill(), doomed.wait())):
        model = streampca.fit("data-*", client=own_cluster.client)
    assert bits(model) == bits(streampca.fit("data-*"))
    assert time.monotonic() - started < 25  # Dask itself would try to reach it for 30 s
