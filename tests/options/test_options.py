"""Every option and every step reaches all that is meant to derive from it."""

import os
import pickle
import re
import runpy
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import streampca
from streampca import InputError
from streampca.core.prepare.steps import Steps, Undoing, step_kinds
from streampca.options.parsing import as_keys, as_keywords, choices_of, flag, is_switch
from streampca.options.table import CONFIG_KEYS, ROWS, Affects, Options, accepted_by, affecting
from streampca.verbs import fitting
from tests.helpers import COMMAND, ROOT, assert_close, contents, invoke, succeed, write_hdf5
from tests.makers import annotated
from tests.nightly.nights import configure, night

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")

COUNTS = np.random.default_rng(0).poisson(4, (40, 6)).astype(float)

# An option that is not simply a switch, a choice or a number needs a value here.
VALUES = {
    "ddof": 0,
    "progress": print,
    "storage_options": {"anon": True},
    "tolerance": 1e-3,
    "confidence": 0.9,
    "dataset": "other",
    "sample_axes": "1",
    "id_column": "groups",
    "delimiter": ";",
    "encoding": "cp1252",
    "na_values": "-1",
    "columns": "0:4",
    "exclude": "1",
    "column_mask": "wanted",
    "row_mask": "kept",
    "weights": "times",
    "center_by": "groups",
    "regress_out": "I(times)",
    "top_variable_by": "groups",
    "variables": "X,other",
    "where": "row_total>22",
    "baseline": "row_total>22",
    "carry": "file",
    "column_weights": "trust",
    "shard": "0/2",
    "memory": "5GB",
    "report": "report.html",
    "color_by": "groups",
}
# These are refused unless others come with them.
NEEDED = {
    "tolerance": {"solver": "iterative"},
    "max_passes": {"solver": "iterative"},
    "top_variable_by": {"top_variable": 3},
    "top_variable_flavor": {"top_variable": 3, "log1p": True},
    "baseline": {"center_by": "groups"},
    "variables": {"dataset": None},
    "clip": {"standardize": True},
    "confidence": {"diagnostics": True},
    "color_by": {"report": "report.html"},
}
# tests/engine shows that the first three change no bit, and the others write nothing themselves.
PROVEN_ELSEWHERE = {
    "allow",
    "allow_missing_chunks",
    "scheduler",
    "cluster",
    "client",
    "accept",
    "dry_run",
    "supplementary",
    "device",
}
# Those of export and recall have no checkpoint to reach.
RESUMED = {*accepted_by("fit"), *accepted_by("reduce")}
CHANGING = [
    name for name, row in ROWS.items() if row.affects != Affects.NOTHING and name in RESUMED
]


def value_for(name):
    """Return a value other than the option's default."""
    default = getattr(Options, name)
    if name in VALUES:
        return VALUES[name]
    if is_switch(name):
        return not default
    return next((word for word in choices_of(name) if word != default), 3)


def with_and_without(name):
    without = {"dataset": "X", "n_components": 2} | NEEDED.get(name, {})
    return without | {name: value_for(name)}, without | {"dataset": "X"}


def asking_for(kind):
    return with_and_without(kind.option)[0] | ({kind.option: kind.choice} if kind.choice else {})


@pytest.fixture(autouse=True)
def _data():
    arrays = {
        "X": COUNTS,
        "other": COUNTS + 1,
        "wanted": np.arange(6) > 0,
        "trust": np.arange(1.0, 7),
        "kept": np.arange(40) > 3,
        "times": np.arange(40) % 3,
        "groups": np.arange(40) % 2,
    }
    for name, values in arrays.items():
        write_hdf5("data.h5", values, name)


@pytest.mark.parametrize("name", CHANGING)
def test_an_option_reaches_the_identity_of_the_checkpoint(name, monkeypatch):
    identities, real = [], fitting.job_identity
    monkeypatch.setattr(fitting, "job_identity", lambda *job: identities.append(real(*job)))
    verb = streampca.reduce if "reduce" in ROWS[name].verbs else streampca.fit
    changed, unchanged = with_and_without(name)
    for options in (changed, unchanged, unchanged):
        verb("data.h5", "out.h5", dry_run=True, **options)
    assert identities[0] != identities[1] == identities[2]


@pytest.mark.parametrize("name", sorted(set(CHANGING) & set(accepted_by("transform")) - {"shard"}))
def test_an_option_of_transform_reaches_the_stamp_on_the_scores(name):
    data = write_hdf5("square.h5", COUNTS[:6])
    for array, values in {"other": COUNTS[6:12], "kept": np.arange(6) > 0}.items():
        write_hdf5(data, values, array)
    write_hdf5(data, np.arange(6) % 2, "groups")
    write_hdf5(data, np.arange(6) % 3, "times")
    labels = {name: np.arange(6) // 3} if name in ("center_by", "regress_out") else {}
    labels |= {"center_by": np.arange(6) % 2} if name == "baseline" else {}
    model = streampca.fit(
        COUNTS[:6].repeat(1 + (name == "variables"), 1), n_components=2, **labels, allow="limits"
    )
    changed, unchanged = (
        {key: value for key, value in options.items() if key != "n_components"}
        for options in with_and_without(name)
    )
    if name == "variables":
        unchanged = {"variables": "other,X"}
    if name == "baseline":
        changed, unchanged = changed | {"recenter": True}, {"dataset": "X", "recenter": True}
    for _ in range(2):  # the second run takes its output for finished
        streampca.transform(model, data, "{stem}.zarr", **labels, **unchanged)
    with pytest.raises(InputError, match=r"square\.zarr already exists"):
        streampca.transform(model, data, "{stem}.zarr", **changed)


@pytest.mark.parametrize("name", sorted(set(CHANGING) & set(CONFIG_KEYS) - {"solver"}))
def test_an_option_reaches_what_a_nightly_job_does_again(name):
    job = {"inputs": ["data.h5"], "rescore": True}
    changed, unchanged = ({**job, **each, "solver": None} for each in with_and_without(name))
    configure(**unchanged)
    night()
    assert night(flags="--dry-run")["would_score"] == []
    configure(**changed)
    plan, affects = night(flags="--dry-run"), ROWS[name].affects
    assert plan["would_read"] == (["data.h5"] if affects == Affects.MOMENTS else [])
    assert (plan["would_fit"], plan["would_score"]) == (affects != Affects.SCORES, ["data.h5"])


@pytest.mark.parametrize("name", sorted(set(affecting(Affects.NOTHING)) - PROVEN_ELSEWHERE))
def test_an_option_that_is_said_to_affect_nothing_changes_no_byte(name):
    for folder, options in zip(("with", "without"), with_and_without(name), strict=True):
        Path(folder).mkdir()
        streampca.reduce("data.h5", f"{folder}/scores.h5", **options)
    assert contents("with") == contents("without")


def altered(value):
    if isinstance(value, tuple):
        return value[::-1]
    return value + "?" if isinstance(value, str) else value + 1


@pytest.mark.parametrize("kind", step_kinds())
def test_a_step_reaches_the_model_file_and_the_id(kind):
    assert ROWS[kind.option].affects == Affects.MOMENTS
    assert [each.stored_name for each in step_kinds()].count(kind.stored_name) == 1
    if len(fields(kind)) > 1:  # or its fields' own names would be stored
        assert all(hasattr(each.type, "__metadata__") for each in fields(kind))
    data, options = "data.h5", asking_for(kind)
    if kind.option == "absent_columns":
        data, options = [annotated(COUNTS), annotated(COUNTS[:, :5])], {"absent_columns": "mean"}
    model = streampca.fit(data, "model.h5", **options)
    (step,) = map(replace, model.steps)  # without what it has cached
    assert type(step) is kind
    for again in (streampca.load("model.h5"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal([vars(replace(each)) for each in again.steps], [vars(step)])

    others = [replace(step, **{k: altered(v)}) for k, v in vars(step).items()]
    variants = [Steps(), *(Steps((other,)) for other in others)]
    ids = {model.id, *(replace(model, steps=steps).id for steps in variants)}
    # Filling absent columns changes no score of an input that has them all.
    assert len(ids) == (1 if kind.option == "absent_columns" else len(variants) + 1)


def test_a_model_with_an_unknown_step_is_refused():
    streampca.fit(COUNTS, "model.h5", log1p=True)
    write_hdf5("model.h5", [1.0], "steps/novel")
    with pytest.raises(InputError, match=r"the step 'novel'.* Upgrade"):
        streampca.load("model.h5")


@pytest.mark.parametrize("kind", [each for each in step_kinds() if each.undoing == Undoing.EXACT])
def test_an_exact_step_is_undone_in_the_chosen_columns(kind):
    options = asking_for(kind) | {"n_components": 4, "columns": "1,2,4,5"}
    streampca.reduce("data.h5", "scores.h5", **options)
    streampca.inverse("scores.model.h5", "scores.h5", "restored.npy")
    assert_close(np.load("restored.npy")[:, [1, 2, 4, 5]], COUNTS[:, [1, 2, 4, 5]], atol=1e-12)


def test_the_derived_files_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "scripts/derive.py")["derived"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run: python scripts/derive.py"


def test_a_rows_flags_are_those_that_messages_use():
    for name, row in ROWS.items():
        assert not row.flags or flag(name) in "/".join(row.flags).split("/")


@pytest.mark.parametrize(
    "verb", ["fit", "reduce", "transform", "inverse", "merge", "report", "export", "recall", "run"]
)
def test_help_explains_each_option(verb):
    panels = dict(
        re.findall(r"^(\w[\w ]+):\n(.*?)(?=^\w|\Z)", invoke(f"{verb} -h").stdout, re.S | re.M)
    )
    for name in accepted_by(verb):
        assert re.search(rf"^{name} : .+\n    \w", getattr(streampca, verb).__doc__, re.M)
        assert not ROWS[name].flags or flag(name) in panels[ROWS[name].panel]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("red", ["reduce"]),
        (
            "fit data.h5 --normalize",
            ["--normalize", "--normalize-l2", "--normalize-scores", "--normalize-total"],
        ),
        ("fit data.h5 --missing dr", ["drop", "drop-columns"]),
    ],
)
def test_the_shell_completes(typed, offered):
    words = {"COMP_WORDS": f"streampca {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = os.environ | words | {"_STREAMPCA_COMPLETE": "complete_bash"}
    done = subprocess.run(COMMAND, env=environment, capture_output=True, text=True, check=True)
    assert sorted(done.stdout.split()) == offered


@pytest.mark.slow
def test_mypy_checks_the_keywords():
    lines = [
        "import streampca",
        "model = streampca.fit('a.h5', n_components=2, missing='drop', columns=[1, 'b'])",
        "print(model.components, streampca.fit('a.h5', dry_run=True)['route'])",
        "streampca.fit('a.h5', n_componets=2)",
        "streampca.transform(model, 'a.h5', 'b.h5', whiten=True)",
        "model.transform([[1]], missing='skip')",
    ]
    program = Path("program.py").absolute()
    program.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", program]
    told = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"program\.py:(\d+): error", told)) == {"4", "5", "6"}


def test_an_error_spells_an_option_as_its_caller_did():
    line = "reduce data.h5 -d X -k 2 --clip 3 -o s.h5"
    assert "--clip limits standardised values. Give --standardize too" in invoke(line).stderr
    with pytest.raises(
        InputError, match=r"^clip limits standardised values\. Give standardize=True"
    ):
        streampca.reduce("data.h5", "s.h5", dataset="X", n_components=2, clip=3)
    configure(inputs=["data.h5"], dataset="X", clip=3)
    assert "Give standardize = true too" in night(2)["error"]
    with pytest.raises(InputError, match="Give standardize = true too"):
        streampca.run("job.toml")
    configure(inputs=["data.h5"], dataset="X", memory="1MB")
    assert "Raise memory to" in night(2)["error"]
    assert "Raise --memory to" in night(2, "--memory 2MB")["error"]
    assert succeed("run job.toml --memory 20GB")["status"] == "published"


def test_a_path_that_looks_like_a_flag_is_not_respelt(capsys):
    with pytest.raises(InputError, match=r"^run -k 5\.npy does not exist"):
        streampca.fit([Path("run -k 5.npy")])
    np.save("pca -k 5 run.npy", COUNTS)
    streampca.fit("pca*.npy", dry_run=True)
    assert "pca -k 5 run.npy" in capsys.readouterr().out


@pytest.mark.parametrize("call", ["streampca.fit(X, memory=%d)", "streampca.PCA(memory=%d).fit(X)"])
def test_checking_the_options_is_not_charged_to_the_first_calls_budget(call):
    needed = streampca.fit(COUNTS, dry_run=True)["predicted_peak_memory_bytes"]
    program = f"import numpy, streampca; X = numpy.eye(40, 6); {call % (needed + 5_000_000)}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("text", "respelt"),
    [
        ("Try --missing mean or drop-columns.", 'Try missing="mean" or "drop-columns".'),
        ("Lower -k to 4, or give --ddof 0.", "Lower n_components to 4, or give ddof=0."),
        (
            "They differ in --whiten. Pass --overwrite.",
            "They differ in whiten. Pass overwrite=True.",
        ),
        ("Say which with --no-header or --header.", "Say which with header=False or header=True."),
        ("a--log1p.h5 and --log1p.h5 are absent.", None),
        ("The column '--clip' holds text.", None),
        ("It has no column 'slope (-k)'.", None),
        ("The model's -k isn't 'a'.", "The model's n_components isn't 'a'."),
        ("Run `dask scheduler --scheduler-file`.", None),
    ],
)
def test_only_options_are_respelt(text, respelt):
    assert as_keywords(text) == (respelt or text)
    assert as_keys(text, ()) == text
