"""All that the manual of the release 8fb3884 shows still works. More may be added."""

import errno
import inspect
import json
import re
import shlex
import signal
import subprocess
from functools import partial, reduce
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

import streampca
from tests.examples import write_examples
from tests.helpers import COMMAND, app, invoke, succeed
from tests.released import manual
from tests.released.cases import FIXTURES, array, configure, unpack

OPTIONS = json.loads((FIXTURES / "8fb3884/options.json").read_text())
_PARTS = re.split(
    r"^# (\S+\.md)$", (FIXTURES / "8fb3884/examples.md").read_text("utf-8"), flags=re.M
)
PAGES = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))

few_rows = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


@pytest.fixture
def _released_files(_in_a_scratch_folder):
    unpack("models")


def taken_by(verb):
    return [name for name, row in OPTIONS.items() if verb in row["taken by"]]


def public(name):
    return reduce(getattr, name.split("."), streampca)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_unchanged(page):
    write_examples()
    namespace = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", PAGES[page], re.S):
        if language == "python":
            exec(block, namespace)
            continue
        for line in block.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if "--memory" in arguments:  # which counts all that the process holds
                done = subprocess.run([*COMMAND, *arguments], capture_output=True, timeout=240)
                status = done.returncode
            else:
                done = CliRunner().invoke(app, arguments, catch_exceptions=False)
                status = done.exit_code
            assert (program, status) == ("streampca", 0), f"{line}\n{done.stderr}"


def test_the_public_names():
    assert set(manual.PUBLIC.split()) <= {name for name in streampca.__all__ if public(name)}
    for name in ("InputError", "RunError", "OutputBusyError"):
        assert issubclass(public(name), streampca.StreamPCAError)
    assert issubclass(streampca.InputError, ValueError)
    assert issubclass(streampca.StreamPCAWarning, Warning)


@pytest.mark.parametrize("name", manual.SIGNATURES)
def test_the_parameters(name):
    leading, _, named = (part.split() for part in manual.SIGNATURES[name].partition("*"))
    parameters = inspect.signature(public(name)).parameters
    kinds = {key: each.kind for key, each in parameters.items()}
    assert list(kinds.items())[: len(leading)] == [
        (key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in leading
    ]
    assert set(named) <= set(parameters)


@few_rows
@pytest.mark.usefixtures("_released_files")
def test_the_attributes():
    model, rows = streampca.load("iterative.h5"), array("counts-0.h5")
    instances = {
        "Model": model,
        "diagnostics": model.diagnostics(rows),
        "contributions": model.contributions(rows),
        "PCA": streampca.PCA(2).fit(rows),
    }
    for kind, names in manual.ATTRIBUTES.items():
        assert [name for name in names.split() if not hasattr(instances[kind], name)] == []


@pytest.mark.parametrize("command", manual.OWN_FLAGS)
def test_the_flags(command):
    listed = invoke(f"{command} --help").stdout
    spellings = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", listed, re.M))
    shown = {flag for name in taken_by(command) for flag in OPTIONS[name]["flags"]}
    shown |= set(manual.OWN_FLAGS[command].split())
    assert shown - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", spellings)) == set()


def unknown(attempt, names, refusal):
    """List the names that are refused as unknown. Each has a value that few options take."""

    def is_unknown(name):
        try:
            attempt(name)
        except streampca.InputError as error:
            return bool(re.search(refusal, str(error)))
        return False

    assert is_unknown("nonsense"), f"An unknown name is no longer refused with {refusal!r}."
    return list(filter(is_unknown, names))


@pytest.mark.usefixtures("_released_files")
def test_the_keywords():
    model, rows = streampca.load("iterative.h5"), np.ones((2, 6))
    arguments = {
        "fit": ["absent.h5"],
        "reduce": ["absent.h5", "out.h5"],
        "transform": [model, "absent.h5", "out.h5"],
        "inverse": [model, "absent.h5", "out.h5"],
        "merge": ["absent.h5"],
        "export": ["absent.h5", "out.csv"],
        "recall": [model, "absent.h5"],
        "calibrate": [model, "absent.h5"],
        "report": ["absent.h5", "out.html"],
        "run": ["absent.toml"],
        "rollback": ["absent.toml", 1],
        "Model.transform": [model, rows],
    }
    assert set(arguments) == {verb for row in OPTIONS.values() for verb in row["taken by"]}

    def attempt(verb, name):
        public(verb)(*arguments[verb], **{name: {}})

    for verb in arguments:
        names = taken_by(verb) + ["no_center"] * (verb in OPTIONS["center"]["taken by"])
        assert unknown(partial(attempt, verb), names, "has no option") == [], verb


def test_the_keys_of_a_config():
    def attempt(table, name):
        Path("keys.toml").write_text(f"{table}\n{name} = {{}}")
        streampca.run("keys.toml")

    shared = [name for name in taken_by("reduce") if name not in manual.NOT_JOB_KEYS.split()]
    tables = {"": shared + manual.JOB_KEYS.split(), "[alerts]": manual.ALERT_KEYS.split()}
    for table, names in tables.items():
        assert unknown(partial(attempt, table), names, "unknown key|wrong place") == []


def keys_of(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, above)}
    if not isinstance(value, dict):
        return set()
    below = {f"{above}.{key}".lstrip("."): item for key, item in value.items()}
    return set(below).union(*(keys_of(item, key) for key, item in below.items()))


def summary_with(keys, line):
    summary = json.loads(invoke(f"{line} --json").stdout)
    assert set(keys.split()) - keys_of(summary) == set(), line
    return summary


@pytest.mark.usefixtures("_released_files")
def test_the_keys_of_summaries():
    for line, keys in manual.SUMMARIES.items():
        summary_with(keys, line)


@pytest.mark.usefixtures("_released_files")
def test_the_keys_and_statuses_of_nights():
    def night(status, exit_status, more_keys="", flags=""):
        summary = summary_with(f"{manual.OF_A_NIGHT} {more_keys}", f"run job.toml {flags}")
        assert (summary["status"], summary["exit_status"]) == (status, exit_status)

    Path("job.toml").write_text("[alerts]\nmax_outlier_fraction = 0.5\n")
    configure("job.toml", inputs=["counts-0.h5"], output="out", dataset="X", n_components=2)
    plan = "would_read would_remove would_fit would_score changed_options"
    summary_with(plan, "run job.toml --dry-run")
    night("published", 0)
    night("unchanged", 0)

    with h5py.File("counts-1.h5", "a") as file:
        file["X"][...] *= 20
    configure("job.toml", inputs=["counts-?.h5"], hold_on_alert=True)
    judged = [
        manual.below("alerts", "name value limit message"),
        manual.below("tonight", manual.OF_TONIGHT),
        manual.below("drift", manual.OF_DRIFT),
    ]
    # The changelog has both breaks: what is held is not fitted, and what is accepted is no alert.
    night("held", 3, " ".join(judged[:2]))
    night("published", 0, " ".join(judged[1:]), "--accept")

    manifest = json.loads(Path("out/manifest.json").read_text())
    assert {"format_version", "model.id", "model.path", "models.id", "models.path"} <= keys_of(
        manifest
    )
    assert {"path", "model_id"} <= set(manifest["scores"]["counts-1"])
    rolled = "status run restored_run model_id model inputs_kept_out time"
    summary_with(rolled, "rollback job.toml --to 1")


@pytest.mark.usefixtures("_released_files")
def test_the_exit_statuses():
    fit = "fit counts-0.h5 -d X -k 2 -o new.h5 --overwrite"

    def while_writing(event):
        with mock.patch("os.fsync", side_effect=event):
            return invoke(fit).exit_code

    assert while_writing(OSError(errno.ENOSPC, "No space left on device")) == 1
    assert invoke("fit --nonsense").exit_code == invoke("inspect absent.h5").exit_code == 2
    assert while_writing(KeyboardInterrupt) == 130
    previous = signal.signal(signal.SIGTERM, lambda *_: None)  # should the command not catch it
    try:
        assert while_writing(lambda _: signal.raise_signal(signal.SIGTERM)) == 143
    finally:
        signal.signal(signal.SIGTERM, previous)

    # A run of the release must keep out a run of this version, so the locks may not move.
    configure("job.toml", inputs=["counts-0.h5"], output="out", dataset="X", n_components=2)
    succeed("run job.toml")
    with FileLock("out/state/lock"), FileLock(".new.h5.streampca/lock"):
        assert invoke("run job.toml").exit_code == invoke(fit).exit_code == 4
