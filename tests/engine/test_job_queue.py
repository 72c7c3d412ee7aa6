"""`--cluster`. The real Slurm needs root and Debian's slurm-wlm, which `.ci/run` installs."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import distributed
import psutil
import pytest

from streampca.engine.passes import summing
from tests.helpers import ROOT, before_call, contents, invoke, sample, succeed, write_hdf5
from tests.servers import HOST, assert_admits_no_stranger, free_port, running, wait_until

pytestmark = pytest.mark.xdist_group("slurm")

EXAMPLE = (ROOT / "configs/slurm.toml").read_text()
ON_LOOPBACK = f"""
log_directory = "logs"
worker_extra_args = ["--host {HOST}"]
scheduler_options = {{ host = "{HOST}" }}
"""

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost({host})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr={host} CPUs=8 RealMemory=16000
PartitionName=normal Nodes=localhost Default=YES State=UP
"""


@pytest.fixture(autouse=True)
def _data(short_segments):
    write_hdf5("data.h5", sample(200_000, 8, dtype="f4"), chunks=(5003, 8))


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@pytest.fixture
def _slurm(tmp_path_factory, monkeypatch):
    """One node. Its daemons get the host name localhost, and so listen on loopback only."""
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("needs Slurm and root")
    folder = tmp_path_factory.mktemp("slurm")
    ports = {"controller_port": free_port(), "node_port": free_port()}
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=HOST, folder=folder, **ports))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    with ExitStack() as daemons:
        daemons.enter_context(running("munged", "-Ff", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists)
        started = [
            daemons.enter_context(
                running("unshare", "--uts", "sh", "-c", f"hostname localhost && exec {daemon} -D")
            )
            for daemon in ("slurmctld", "slurmd")
        ]
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%T") == ["idle"])
        connections = (
            c for daemon in started for c in psutil.Process(daemon.pid).net_connections()
        )
        assert {c.laddr.ip for c in connections if c.status == "LISTEN"} == {HOST}
        try:
            yield
        finally:
            for job in output_of("squeue", "-h", "-o", "%i"):
                output_of("scancel", job)
            wait_until(lambda: not output_of("squeue", "-h", "-o", "%i"))


def write_config(**changes):
    lines = [line for line in EXAMPLE.splitlines() if line.split(" ")[0] not in changes]
    lines += [f"{key} = {value}" for key, value in changes.items() if value is not None]
    Path("cluster.toml").write_text("\n".join(lines) + ON_LOOPBACK)


@pytest.mark.usefixtures("_slurm")
@pytest.mark.slow
def test_a_real_slurm_gives_the_bits_of_threads_and_a_cancelled_job_is_replaced(monkeypatch):
    for folder in ("threads", "slurm"):
        Path(folder).mkdir()
    succeed("reduce data.h5 -k 3 -o threads/scores.zarr")
    line = "reduce data.h5 -k 3 -o slurm/scores.zarr --cluster cluster.toml --cluster-timeout 90"

    write_config(jobs=1, cores=1, processes=1, memory='"1GB"', queue='"absent"')
    refused = invoke(line)
    assert (refused.exit_code, "nvalid partition" in refused.stderr) == (1, True)

    write_config(jobs=1, cores=2, processes=2, memory='"2GB"')  # as NAME-0 and NAME-1
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := Path("my $cache").absolute()))

    def look_and_cancel():
        wait_until(lambda: sum(len(s.workers) for s in distributed.Scheduler._instances) == 2)
        assert_admits_no_stranger()
        modes = [path.stat().st_mode & 0o777 for path in sorted(cache.rglob("*"))]
        assert modes == [0o700, 0o700, 0o600, 0o600, 0o600]
        output_of("scancel", *output_of("squeue", "-h", "-o", "%i"))

    with before_call(summing.MergeTree, "add", 2, look_and_cancel):
        succeed(line)
    assert contents(cache) == {"streampca": None}
    assert contents("slurm") == contents("threads")
    assert len(list(Path("logs").glob("*.err"))) == 2
    wait_until(lambda: not output_of("squeue", "-h", "-o", "%i"), 20)


@pytest.mark.usefixtures("_slurm")
@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_the_files_own_security_wins(protocol):
    own, security, seen = distributed.Security(), "false", []
    if protocol == "tls":
        own = distributed.Security.temporary()
        Path("cert.pem").write_text(own.tls_ca_file)
        Path("key.pem").write_text(own.tls_client_key)
        roles = "client", "scheduler", "worker"
        pairs = (f'tls_{role}_{part} = "{part}.pem"' for role in roles for part in ("cert", "key"))
        security = f'{{ tls_ca_file = "cert.pem", {", ".join(pairs)} }}'
    write_config(jobs=1, cores=1, processes=1, memory='"1GB"', security=security)

    def join():
        (scheduler,) = (each for each in distributed.Scheduler._instances if each.workers)
        with distributed.Client(scheduler.address, security=own, set_as_default=False) as client:
            seen.extend(address.partition(":")[0] for address in client.nthreads())

    with before_call(summing.MergeTree, "add", 2, join):
        succeed("fit data.h5 -o model.h5 --cluster cluster.toml --cluster-timeout 90")
    assert seen == [protocol]


def test_the_example_plans_without_submitting_anything():
    plan = succeed(f"fit data.h5 -o model.h5 --cluster {ROOT}/configs/slurm.toml --dry-run")
    assert plan["passes"][0]["workers"] == 64
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"waltime": '"1:00:00"'}, "unknown key 'waltime'. Did you mean 'walltime'"),
        ({"kind": '"kubernetes"'}, "Give one of slurm, pbs"),
        ({"protocol": '"tcp://"'}, "add security = false"),
        ({"security": '"yes"'}, "Give true, false, or a table"),
        ({"jobs": 0}, "needs `jobs`"),
        ({"cores": None}, "refused by dask-jobqueue"),
        ({"memory": "16GB"}, "is not TOML"),
        ({"memory": '"100MB"'}, "give the workers more memory"),
    ],
)
def test_a_bad_file_is_refused(changes, message):
    write_config(**changes)
    result = invoke("fit data.h5 -o model.h5 --cluster cluster.toml --dry-run")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
