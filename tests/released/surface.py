"""This lists what users can name or parse, as facts under headings, by trying it from outside."""

import errno
import inspect
import json
import re
import signal
from functools import partial, reduce
from pathlib import Path
from unittest import mock

import numpy as np
from filelock import FileLock

import streampca
from tests.helpers import invoke
from tests.released.cases import array, configure

ATTRIBUTES = {
    "Model": "components explained_variance explained_variance_ratio total_variance mean "
    "mean_remainder scale column_index input_columns column_names column_weights n_components rows "
    "rows_dropped rows_masked rotation residuals rounding_floor below_floor spectrum "
    "sampling_error separation separated id options inputs notes version moments",
    "Model.inputs[0]": "path dataset start stop fingerprint",
    "Moments": "count dropped weight shift remainder gram gaps mixed mean columns",
    "Model.diagnostics()": "t2 spe t2_limit spe_limit confidence outliers",
    "Model.contributions()": "t2 spe",
    "PCA": "model_ components_ explained_variance_ explained_variance_ratio_ singular_values_ "
    "mean_ var_ noise_variance_ n_components_ n_samples_ n_samples_seen_ n_features_in_ "
    "batch_size_",
}
UNDOCUMENTED = ("Moments.blank", "Model.diagnostics(diagnostics)")  # which work only by accident
JOB_KEYS = (
    "inputs output model window keep keep_missing append_only allow_missing_chunks align "
    "scores_format rescore on_error hold_on_alert max_angle max_outlier_fraction max_input_age"
)
COMMANDS = {
    "fit": "fit counts-0.h5 -d X -k 2 -o new.h5 --overwrite",
    "fit with extra passes": "fit table-0.csv -k 2 --normalize-total median --standardize --clip 2 "
    "--missing mean -o new.h5 --overwrite",
    "fit by iterating": "fit counts-0.h5 -d X -k 2 --solver iterative -o new.h5 --overwrite",
    "reduce": "reduce counts-0.h5 -d X -k 2 --diagnostics -o reduced.h5",
    "transform": "transform iterative.h5 counts-0.h5 -d X --diagnostics -o scores.h5",
    "inverse": "inverse iterative.h5 scores.h5 -o restored.npy",
    "merge": "merge named.h5 -k 2 -o merged.h5",
}


def surface():
    """Run this among the files of `models.zip`."""
    flags = _flags()
    names = {flag[2:].replace("-", "_") for each in flags.values() for flag in each}
    names = sorted(names - {""} | {"n_components", "client", *JOB_KEYS.split()})
    found = _python() | flags | _keywords(names) | _config_keys(names) | _summaries()
    return {heading: sorted(facts) for heading, facts in (found | _exit_statuses()).items()}


def _python():
    found = {"__all__": streampca.__all__}
    for name in streampca.__all__:
        public = getattr(streampca, name)
        if inspect.isfunction(public):
            found[f"parameters of {name}"] = _parameters(public)
        elif inspect.isclass(public) and issubclass(public, Exception):
            bases = (base.__name__ for base in public.__mro__)
            found[f"bases of {name}"] = [base for base in bases if base != "object"]
        elif inspect.isclass(public):
            for key, method in inspect.getmembers(public, inspect.isroutine):
                is_public = not key.startswith("_") or (key == "__init__" and "PCA" in name)
                is_ours = is_public and method.__module__.startswith("streampca")
                if is_ours and f"{name}.{key}" not in UNDOCUMENTED:
                    found[f"parameters of {name}.{key}"] = _parameters(method)
    rows = array("counts-0.h5")
    model = streampca.load("iterative.h5")
    instances = {
        "Model": model,
        "Model.inputs[0]": model.inputs[0],
        "Moments": streampca.Moments.of(rows),
        "Model.diagnostics()": model.diagnostics(rows),
        "Model.contributions()": model.contributions(rows),
        "PCA": streampca.PCA(2).fit(rows),
    }
    for name, instance in instances.items():
        documented = ATTRIBUTES[name].split()
        found[f"attributes of {name}"] = [each for each in documented if hasattr(instance, each)]
    return found


def _parameters(function):
    facts, required = [], []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        at = f" {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        facts.append(f"{each.name}{default}: {each.kind.description}{at}")
        if not default and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            required.append(each.name)
    return [*facts, f"requires ({', '.join(required)})"]


def _flags():
    commands = re.findall(r"^  (\w+)  ", invoke("--help").stdout.split("Commands:")[1], re.M)
    found = {}
    for command in ("", *commands):
        options = invoke(f"{command} --help").stdout.split("Options:")[1]
        spellings = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", options, re.M))
        heading = f"flags of streampca {command}".strip()
        found[heading] = re.findall(r"(?<![\w-])--?[a-z][\w-]*", spellings)
    return found


def _known(attempt, names, refusal):
    """Keep the names that are not refused as unknown. Each has a value that nothing takes."""

    def is_known(name):
        try:
            attempt(name)
        except streampca.InputError as error:
            return not re.search(refusal, str(error))
        return True

    assert not is_known("nonsense"), f"An unknown name is no longer refused with {refusal!r}."
    return list(filter(is_known, names))


def _keywords(names):
    model, rows = streampca.load("iterative.h5"), np.ones((2, 6))
    calls = {
        "fit": partial(streampca.fit, "absent.h5"),
        "reduce": partial(streampca.reduce, "absent.h5", "out.h5"),
        "transform": partial(streampca.transform, model, "absent.h5", "out.h5"),
        "inverse": partial(streampca.inverse, model, "absent.h5", "out.h5"),
        "merge": partial(streampca.merge, "absent.h5"),
        "report": partial(streampca.report, "absent.h5", "out.html"),
        "run": partial(streampca.run, "absent.toml"),
        "Model.transform": partial(model.transform, rows),
        "Model.diagnostics": partial(model.diagnostics, rows),
        "Model.contributions": partial(model.contributions, rows),
    }

    def attempt(call, name):
        call(**{name: {}})

    found = {}
    for label, call in calls.items():
        own = inspect.signature(reduce(getattr, label.split("."), streampca)).parameters
        others = [
            name for name in names if name not in own and f"{label}({name})" not in UNDOCUMENTED
        ]
        found[f"keywords of {label}"] = _known(partial(attempt, call), others, "has no option")
    return found


def _config_keys(names):
    def attempt(table, name):
        Path("keys.toml").write_text(f"{table}\n{name} = {{}}")
        streampca.run("keys.toml")

    return {
        heading: _known(partial(attempt, table), names, "unknown key|wrong place")
        for heading, table in {"keys of a job": "", "keys of its alerts": "[alerts]"}.items()
    }


def _keys(value, above=""):
    """List the keys at every depth, and the values of the few that scripts tell things apart by."""
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{above}[]")}
    if isinstance(value, dict):
        below = {f"{above}.{key}".lstrip("."): item for key, item in value.items()}
        return set(below).union(*(_keys(item, key) for key, item in below.items()))
    is_told_by = above in ("status", "kind", "route", "passes[].name", "alerts[].name")
    return {f"{above} = {value}"} if is_told_by else set()


def _summaries():
    found = {}

    def note(label, line):
        result = invoke(f"{line} --json")
        keys = _keys(json.loads(result.stdout))
        found[f"summary of {label}"] = {*keys, f"exits with {result.exit_code}"}

    for label, line in COMMANDS.items():
        note(f"{label} --dry-run", f"{line} --dry-run")
        note(label, line)
    note("an idle shard", "transform iterative.h5 counts-0.h5 -d X --shard 0/2 -o {stem}.npy")
    note("inspect on a model", "inspect cells.h5")
    note("inspect on arrays", "inspect grid-0.nc")
    note("inspect on a table", "inspect table-0.csv")
    note("compare", "compare named.h5 filled.h5")
    note("report", "report named.h5 -o report.html")
    note("a refusal", "inspect absent.h5")

    Path("job.toml").write_text("[alerts]\nmax_outlier_fraction = 0.9\n")
    configure("job.toml", inputs=["counts-0.h5"], output="out", dataset="X", n_components=2)
    note("run --dry-run", "run job.toml --dry-run")
    note("a first run", "run job.toml")
    note("an idle run", "run job.toml")
    Path("counts-2.h5").write_text("half-written")
    Path("job.toml").write_text(Path("job.toml").read_text() + "max_input_age = '1d'\n")
    configure("job.toml", inputs=["counts-?.h5"], on_error="skip", hold_on_alert=True)
    note("a run that is held", "run job.toml")
    note("a run with an alert", "run job.toml --accept")
    found["keys of the manifest"] = _keys(json.loads(Path("out/manifest.json").read_text()))
    lines = Path("out/history.jsonl").read_text().splitlines()
    found["keys of the history"] = _keys([json.loads(line) for line in lines])
    return found


def _exit_statuses():
    def while_writing(event):
        with mock.patch("os.fsync", side_effect=event):
            return invoke(COMMANDS["fit"]).exit_code

    found = {
        "a full disk": while_writing(OSError(errno.ENOSPC, "No space left on device")),
        "an unknown flag": invoke("fit --nonsense").exit_code,
        "Ctrl-C": while_writing(KeyboardInterrupt),
    }
    previous = signal.signal(signal.SIGTERM, lambda *_: None)  # should the command not catch it
    try:
        found["SIGTERM"] = while_writing(lambda _: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous)
    # A run of the release must keep out a run of this version, so the locks may not move.
    with FileLock("out/state/lock"), FileLock(".new.h5.streampca/lock"):
        found["a busy job"] = invoke("run job.toml").exit_code
        found["a busy output"] = invoke(COMMANDS["fit"]).exit_code
    return {"exit statuses": [f"{status} for {cause}" for cause, status in found.items()]}
