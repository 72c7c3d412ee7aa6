"""No secret is stored or shown, copies of rows are private, and pages name no folder."""

import json
import logging
import os
import pickle
import signal
import stat
import tempfile
import traceback
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError, StreamPCAError, StreamPCAWarning
from streampca.credentials import redacted, redacted_url
from streampca.engine.passes import summing
from streampca.nightly import publishing
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    contents,
    invoke,
    sample,
    succeed,
    umask,
    write_hdf5,
    write_npy,
)
from tests.nightly.nights import configure, deliver, night
from tests.servers import HOST, DaskProcesses, Relay, web_server

SECRET = "Planted0Secret"
DATA = sample(600, 5)


def signed(home, name, signature=SECRET):
    return f"{home.replace('//', f'//user:{signature}@')}/{name}?X-Amz-Signature={signature}"


def served(path):
    return Path(path.partition("?")[0].lstrip("/")).read_bytes()


def files_with_the_secret(files):
    return [
        name for name, data in files.items() if SECRET.encode() in name.encode() + (data or b"")
    ]


@given(st.text("ab1@:/?#&%$", min_size=1), st.sampled_from(["https", "s3", "sftp"]))
def test_any_password_and_query_are_redacted(text, scheme):
    password = "p" + text.replace("/", "").replace("?", "") if "@" in text else f"p{text}"
    url, clean = f"{scheme}://me:{password}@host:81/a b.h5?sig={text}x", f"{scheme}://host:81/a"
    assert redacted_url(url) == f"{clean} b.h5"
    url = url.replace(" b.h5", "")
    assert redacted(f"Is {url}, or {[url]}, there?") == f"Is {clean}, or {[clean]}, there?"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a", "https://host/a"),
        ("HTTP://token@host/a", "HTTP://host/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("http://[::1]:80/a?to=me@host&sig=1", "http://[::1]:80/a"),
        ("zip://a.npy::https://me:pw@host/all.zip?sig=1", "zip://a.npy::https://host/all.zip"),
        ("s3://bucket/at=12:30/me@host.h5", "s3://bucket/at=12:30/me@host.h5"),
    ],
)
def test_only_secrets_are_redacted(url, shown):
    assert redacted_url(url) == shown


def every_verb(data, out, **options):
    """Return a call of each verb, which reads `data` or what an earlier one wrote below `out`."""
    model, scores, k = f"{out}/s.model.h5", f"{out}/s.zarr", {"n_components": 2}
    job = {"inputs": [data], "output": f"{out}/job"}
    storage = {"storage_options": options["storage_options"]}
    return [
        partial(streampca.reduce, data, scores, report=f"{out}/s.html", **k, **options),
        partial(streampca.fit, data, f"{out}/m.h5", **options),
        partial(streampca.transform, model, data, f"{out}/{{stem}}.parquet", **options),
        partial(streampca.inverse, model, scores, f"{out}/rows.h5", **options),
        partial(streampca.recall, model, data, queries=9, **options),
        partial(
            streampca.calibrate, model, data, f"{out}/calibrated.h5", allow="limits", **options
        ),
        partial(streampca.merge, [model], f"{out}/merged.h5", **storage),
        partial(streampca.export, model, f"{out}/loadings.csv", **storage),
        partial(streampca.report, model, f"{out}/r.html", scores, **storage),
        partial(streampca.compare, model, f"{out}/merged.h5", **storage),
        partial(streampca.plot_scores, model, scores, **storage),
        lambda: streampca.load(model, **storage).save(f"{out}/copy.h5", **storage),
        lambda: streampca.load(model, **storage).transform(data, **storage),
        partial(streampca.run, job | k | storage),
        partial(streampca.run, job | {"n_components": 3}, **storage),
        partial(streampca.rollback, job | k, 1, **storage),
    ]


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("on_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_verb_keeps_or_shows_a_secret(
    on_dask, bucket, port, monkeypatch, caplog, capfd, tmp_path_factory, request
):
    caplog.set_level(logging.DEBUG, "streampca")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    bucket.relay.verdict = lambda method, path: 403  # so only `storage_options` can get in
    stored, said, options = bucket.put(write_hdf5("data.h5", DATA)), [], {}
    if on_dask:
        cluster = request.getfixturevalue("cluster")
        options["client"] = cluster.client
    is_open = True
    with Relay(port) as relay, web_server(served, lambda request: is_open) as home:
        s3 = {"endpoint_url": f"http://{HOST}:{relay.server_port}", "key": SECRET, "secret": SECRET}
        options["storage_options"] = {"s3": s3}
        Path("local").mkdir()
        calls = every_verb(stored, f"{bucket}/out", **options)
        calls += every_verb(signed(home, "data.h5"), "local", **options)
        results = [call() for call in calls]
        assert_exact(results[1], DATA)
        assert_close(results[12], results[0].transform(DATA))
        said += [repr(getattr(each, "summary", each)) for each in results]
        said += [str(pickle.dumps(each)) for each in results if isinstance(each, streampca.Model)]

        relay.verdict, is_open = lambda method, path: 403, False
        for call in calls[:16] + [calls[16 + at] for at in (0, 1, 2, 4, 5, 12, 13)]:
            with pytest.raises(StreamPCAError) as raised:
                call()
            said += traceback.format_exception(raised.value)
    assert not bucket.relay.requests
    if on_dask:
        story = cluster.client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.transition_log
        )
        said += [str(story), str(cluster.client.get_scheduler_logs())]
        said.append(str(cluster.client.get_worker_logs()))
        assert "streampca-moments" in said[-3]
    assert [text for text in (*said, caplog.text, *capfd.readouterr()) if SECRET in text] == []
    assert files_with_the_secret(contents() | bucket.contents("out")) == []


@pytest.fixture
def cluster(tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as processes:
        processes.add_worker()
        yield processes


@pytest.mark.parametrize(
    "line",
    [
        "fit URL -o m.h5",
        "fit @URL -o m.h5",
        "fit a.npy -o URL",
        "fit a.npy -o m.h5 --columns @URL",
        "fit a.npy -o m.h5 --cluster URL",
        "fit a.npy -o m.h5 --report URL",
        "fit a.npy -o m.h5 -k URL",
        "transform URL a.npy -o s.h5",
        "inverse URL a.npy -o s.h5",
        "merge URL -o m.h5",
        "export URL -o l.csv",
        "report URL -o r.html",
        "recall URL a.npy",
        "calibrate URL a.npy -o c.h5",
        "compare URL URL",
        "inspect URL",
        "inspect a.npy URL",
        "run URL",
        "rollback URL --to 1",
        "URL",
    ],
)
def test_a_command_that_fails_does_not_repeat_a_secret(line):
    write_npy("a.npy", DATA)
    with web_server(served, lambda request: False) as home:
        result = invoke(line.replace("URL", signed(home, "a.npy")) + " --json")
    assert (result.exit_code, HOST in result.stderr) == (2, True)
    assert SECRET not in result.stderr + result.stdout


@pytest.mark.parametrize(
    "lines",
    [
        f'inputs = ["https://me:a${SECRET}@{HOST}/a.npy"]',
        f'inputs = ["https://me:{SECRET}@{HOST}/a.npy", 3]',
        f'inputs = ["a.npy"]\nstorage_options = "{SECRET}"',
        f'inputs = ["a.npy"]\nstorage_options.secret = "a${SECRET}"',
    ],
)
def test_a_bad_config_does_not_repeat_a_secret(lines):
    Path("job.toml").write_text(f'output = "out"\nn_components = 2\n{lines}')
    assert SECRET not in night(2)["error"]


def test_a_config_takes_its_storage_options_from_the_environment(bucket, port, monkeypatch):
    bucket.relay.verdict = lambda method, path: 403
    configure(inputs=[bucket.put(write_npy("a.npy", DATA))], output=f"{bucket}/job")
    with Path("job.toml").open("a") as file, Relay(port) as relay:
        file.write('\n[storage_options]\nsecret = "$KEY"\nclient_kwargs.endpoint_url = "$STORE"')
        file.write('\nkey = "dummy"')
        file.flush()
        monkeypatch.setenv("KEY", SECRET)
        monkeypatch.setenv("STORE", f"http://{HOST}:{relay.server_port}")
        assert night()["rows"] == len(DATA)
    assert files_with_the_secret(bucket.contents("job")) == []


@pytest.mark.parametrize(
    "options",
    [
        {"Authorization": SECRET},
        {"headers": {"Authorization": SECRET}},
        {"http": {"Authorization": SECRET}},
    ],
)
def test_headers_are_taken_as_pandas_and_xarray_take_them_and_for_one_call(options):
    write_npy("a.npy", DATA)
    with web_server(served, lambda request: request.headers["Authorization"] == SECRET) as home:
        assert_exact(streampca.fit(f"{home}/a.npy", storage_options=options), DATA)
        with pytest.raises(InputError, match="was refused"):
            streampca.fit(f"{home}/a.npy")
        with pytest.raises(InputError, match=r"storage_options \(secret\) do not suit"):
            streampca.fit(f"{home}/a.npy", storage_options={"secret": SECRET})


def job_on(url, output):
    return {"inputs": [url], "output": output, "n_components": 2}


@pytest.fixture(params=["folder", "bucket"])
def state(request):
    """A nightly job's output, a function that reads all its files, and one that writes one."""
    if request.param == "folder":
        return (
            "out",
            partial(contents, "out"),
            lambda name, data: Path("out", name).write_bytes(data),
        )
    bucket = request.getfixturevalue("bucket")

    def write(name, data):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(data)
        bucket.put(f"out/{name}")

    return f"{bucket}/out", partial(bucket.contents, "out"), write


def test_a_freshly_signed_url_is_no_change(state):
    write_npy("a.npy", DATA)
    with web_server(served) as home:
        streampca.run(job_on(signed(home, "a.npy", "first"), state[0]))
        again = streampca.run(job_on(signed(home, "a.npy", "second"), state[0]))
    assert (again["status"], again["rows_read"], again["warnings"]) == ("unchanged", 0, [])


def test_a_query_that_chooses_the_file_is_part_of_a_jobs_identity():
    stations = {f"station={at}": Path(write_npy("a.npy", DATA * at)).read_bytes() for at in (1, 2)}
    with web_server(lambda path: stations[path.partition("?")[2]]) as home:
        configure(inputs=[f"{home}/get.npy?station=1"])
        first = night()["total_variance"]
        Path("other.toml").write_text(Path("job.toml").read_text().replace("=1", "=2"))
        assert "has other inputs" in invoke("run other.toml").stderr
        Path("other.toml").rename("job.toml")
        assert_close(night()["total_variance"], 4 * first, rtol=1e-12)
        assert night()["status"] == "unchanged"


def test_the_next_run_scrubs_what_the_first_release_stored(state):
    output, files, write = state
    write_npy("a.npy", DATA)
    with web_server(served) as home:
        url, clean = signed(home, "a.npy"), f"{home}/a.npy"
        for count in (1, 2):
            streampca.run(job_on(url, output) | {"n_components": count})
        for name, data in files().items():
            if name.endswith(".json") and (stored := json.loads(data)).keys() & {"owner", "config"}:
                old = {"inputs": [url]} if "config" in stored else {"owner": [url]}
                write(name, json.dumps(stored | old | {"streampca_version": "0.1.0"}).encode())
        failure = {"status": "failed", "error": f"It is the output of a job on {url}, and so on."}
        write("history.jsonl", files()["history.jsonl"] + json.dumps(failure).encode() + b"\n")
        assert len(files_with_the_secret(files())) == 5

        job = job_on(signed(home, "a.npy", "fresh"), output)
        with pytest.warns(StreamPCAWarning, match="Replace any password or signature"):
            assert streampca.run(job)["status"] == "unchanged"
        assert files_with_the_secret(files()) == []
        assert f"a job on {clean}, and so on." in files()["history.jsonl"].decode()
        assert streampca.run(job)["warnings"] == []
        assert streampca.rollback(job, 1)["restored_run"] == 1


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def open_to_others(folder="."):
    """Return the files below `folder` that another user could read."""
    found = []
    for path in sorted(Path(folder).iterdir()):
        if path.is_dir() and mode_of(path) & 0o011:
            found += open_to_others(path)
        elif path.is_file() and mode_of(path) & 0o044:
            found.append(path.as_posix())
    return found


@pytest.fixture
def _shared_machine(monkeypatch):
    """A private table, with the temporary folder and the cache beside it, under the usual umask."""
    with umask(0o022):
        Path("tmp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").absolute()))
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
        table = pd.DataFrame(DATA, columns=list("abcde")).assign(id=[f"p{n}" for n in range(600)])
        table.to_csv("t.csv", index=False)
        Path("t.csv").chmod(0o600)
        yield


@pytest.mark.usefixtures("_shared_machine")
@pytest.mark.parametrize("output", [None, "m.h5", "memory://private/m.h5"])
def test_a_fits_copy_of_the_rows_is_private(output):
    seen = []

    def look(*_):
        seen.append(
            (open_to_others(), any(DATA[0].tobytes() in (d or b"") for d in contents().values()))
        )

    streampca.fit("t.csv", output, id_column="id", progress=look, overwrite=True)
    assert seen[0] == ([], True)


@pytest.mark.usefixtures("_shared_machine")
def test_a_models_copy_of_a_stream_is_private():
    seen = []

    def blocks():
        yield from [DATA] * 99
        seen.append((open_to_others(), len(list(Path("tmp").iterdir()))))

    streampca.fit(DATA).transform(blocks())
    assert seen == [([], 1)]


@pytest.mark.usefixtures("_shared_machine", "small_tiles")
def test_a_kept_work_folder_is_closed_or_opened_as_the_next_run_says():
    line, work = "fit t.csv --id-column id -o m.h5 --checkpoint-every 0", ".m.h5.streampca"
    for flag, mode in (("--shared-scratch", 0o755), ("", 0o700), ("--shared-scratch", 0o755)):
        with before_call(summing.MergeTree, "add", 1, partial(signal.raise_signal, signal.SIGINT)):
            assert invoke(f"{line} {flag}").exit_code == 130
        assert mode_of(work) == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder away")
def test_another_users_work_folder_is_refused():
    Path(".m.h5.streampca").mkdir()
    os.chown(".m.h5.streampca", 65534, -1)
    with pytest.raises(InputError, match=r"belongs to another user.*shared_scratch=True"):
        streampca.fit(DATA, "m.h5")
    assert_exact(streampca.fit(DATA, "m.h5", shared_scratch=True), DATA)


@pytest.mark.parametrize("mask", [0o022, 0o007])
def test_outputs_follow_the_umask_and_the_folders_group(mask):
    group = 65534 if os.geteuid() == 0 else os.getegid()
    Path("out").mkdir()
    os.chown("out", -1, group)
    Path("out").chmod(0o2775)
    with umask(mask):
        streampca.reduce(DATA, "out/s.zarr", n_components=2, report="out/r.html")
        for path in Path("out").rglob("*"):
            usual = (0o2777 if path.is_dir() else 0o666) & ~mask
            assert (path, mode_of(path), path.stat().st_gid) == (path, usual, group)
        Path("out/s.model.h5").chmod(0o400)
        streampca.reduce(DATA, "out/s.zarr", n_components=3, overwrite=True)
    assert mode_of("out/s.model.h5") == 0o400


@pytest.mark.usefixtures("_shared_machine")
def test_a_nightly_job_shows_others_only_what_it_publishes():
    configure(scores_format="npy")
    deliver(1)
    night()
    Path("out/state/sums").chmod(0o755)  # as the first release left it
    Path("out/scores/day-1.npy").chmod(0o600)
    deliver(1)
    seen = []
    with before_call(publishing, "commit", 1, lambda: seen.extend(open_to_others("out/state"))):
        night()
    harmless = {f"out/state/{name}" for name in ("lock", "manifest.json", "owner.json")}
    assert set(seen) <= harmless
    assert set(open_to_others("out/state")) <= harmless | {"out/state/runs/000001.json"}
    modes = [mode_of(f"out/{name}") for name in ("scores", "scores/day-1.npy", "model.h5")]
    assert modes == [0o755, 0o600, 0o644]


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("folder", ["hidden", "o'hidden place"])
def test_a_report_names_no_folder(folder):
    top = Path(folder).absolute()
    for day in (1, 2):
        (top / f"lake/day={day}").mkdir(parents=True)
        pd.DataFrame(DATA).add_prefix("x").assign(**{f"on_{day}": 1.0} if day > 1 else {}).to_csv(
            top / f"lake/day={day}/part.csv", index=False
        )
    (top / "hidden link").symlink_to("lake")
    model = streampca.reduce(top / "hidden link", top / "s.h5", n_components=2, report="a.html")
    assert str(top) in model.notes[0]
    streampca.report(top / "s.model.h5", "b.html", top / "s.h5")
    job = job_on(str(top / "lake"), str(top / "out")) | {"report": "c.html"}
    streampca.run(job := job | {"alerts": {"max_outlier_fraction": 0.2}})
    (top / "lake/day=3").mkdir()
    pd.DataFrame(9 * DATA).add_prefix("x").to_csv(top / "lake/day=3/part.csv", index=False)
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        alerts = streampca.run(job | {"report": "../c.html"})["alerts"]
    assert "outliers" in alerts[0]["message"]
    for page in ("a.html", "b.html", "c.html"):
        text = Path(page).read_text()
        assert "day=2/part.csv, rows 0:600" in text
        assert "hidden" not in text
        assert Path.cwd().name not in text


@pytest.mark.parametrize(
    "flags",
    [
        "t.parquet again.parquet",
        "t.parquet --center-by group",
        "t.parquet --regress-out group",
        "t.parquet --regress-out dose",
        "t.parquet --where id!=nobody",
    ],
)
def test_a_model_keeps_no_row_in_its_notes(flags):
    table = pd.DataFrame(DATA, columns=list("abcde")).assign(
        id=[f"patient{number}" for number in range(600)],
        group=["patient0", "Patient0", *["rest"] * 598],
        dose=pd.Categorical(["patient refused", *map(str, np.arange(599) % 9)]),
    )
    table.to_parquet("t.parquet")
    table.to_parquet("again.parquet")
    allowed = "--allow spellings,repeats,text-among-numbers"
    summary = succeed(f"fit {flags} --id-column id --columns a,b,c {allowed} -o m.h5")
    warnings = summary["warnings"] + summary["notes"]
    notes = streampca.load("m.h5").notes
    assert ("patient" in str(warnings), "patient" in str(notes).lower()) == (True, False)
    assert len(notes) == len(warnings)
