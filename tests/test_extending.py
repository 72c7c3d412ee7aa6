"""The architecture page's examples work when they are added to a copy of the package."""

import gzip
import os
import re
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import streampca
from tests.helpers import COMMAND, ROOT, assert_close, write_hdf5
from tests.makers import annotated

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```py\n(.*?)```", PAGE, re.S)
COUNTS = np.random.default_rng(0).poisson(4, (40, 6)).astype(float)
AREAS, WEIGHTS = np.random.default_rng(1).integers(1, 4, (2, 40))


@pytest.fixture(autouse=True)
def _package_and_data():
    shutil.copytree(ROOT / "streampca", "trial/streampca")
    write_hdf5("data.h5", COUNTS)
    with h5py.File("data.h5", "a") as file:
        file["cell_area"], file["repeats"] = AREAS, WEIGHTS


def blocks_from(text):
    """Return the page's blocks of code, from the one that has `text` on."""
    return BLOCKS[next(at for at, block in enumerate(BLOCKS) if text in block) :]


def insert(text, module, before):
    path = Path("trial/streampca", module)
    source = path.read_text("utf-8")
    assert source.count(before) == 1
    path.write_text(source.replace(before, text + before), "utf-8")


def run(line):
    environment = os.environ | {"PYTHONPATH": "trial"}
    subprocess.run([*COMMAND, *line.split()], env=environment, check=True)


def add_step(name, module, before):
    step, row, *_ = blocks_from(f"class {name}")
    insert(f"{step}\n\n", f"core/prepare/{module}", before)
    insert(row, "options/table.py", before="    top_variable:")


def assert_are_scores_of(path, values):
    left, singular, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    assert_close(np.abs(np.load(path)), np.abs(left * singular), atol=1e-12)


def test_a_row_step_needs_only_its_class_and_its_row():
    add_step("Arcsinh", "row_steps.py", before="def stored_values")
    annotated(COUNTS, scipy.sparse.csr_matrix).write_h5ad("cells.h5ad")
    for line in (
        "reduce cells.h5ad -k 6 --arcsinh 5 -o scores.h5",
        "transform scores.model.h5 cells.h5ad -o again.npy",
        "inverse scores.model.h5 scores.h5 -o restored.npy",
    ):
        run(line)
    assert_are_scores_of("again.npy", np.arcsinh(COUNTS / 5))
    assert_close(np.load("restored.npy"), COUNTS, atol=1e-12)


def test_a_column_step_works_beside_the_others():
    clip = "@dataclass(frozen=True, eq=False)\nclass Clip"
    add_step("Pareto", "column_steps.py", before=clip)
    for line in (
        "reduce data.h5 -d X -k 4 --columns 1:5 --pareto -o scores.npy",
        "inverse scores.model.h5 scores.npy -o restored.npy",
        "reduce data.h5 -d X -k 6 --pareto --standardize --clip 1 -o clipped.npy",
    ):
        run(line)
    assert_are_scores_of("scores.npy", (COUNTS / COUNTS.std(axis=0) ** 0.5)[:, 1:5])
    assert_close(np.load("restored.npy")[:, 1:5], COUNTS[:, 1:5], atol=1e-12)
    assert_are_scores_of("clipped.npy", np.clip(scipy.stats.zscore(COUNTS, ddof=1), -1, 1))


def test_a_column_step_gets_a_new_survey_if_another_has_outdated_the_first():
    fill = "@dataclass(frozen=True, eq=False)\nclass FillAbsent"
    add_step("Pareto", "column_steps.py", before=fill)
    run("fit data.h5 -d X --pareto --standardize --clip 1 -o model.h5")
    means, spreads = COUNTS.mean(axis=0), COUNTS.std(axis=0, ddof=1)
    with h5py.File("model.h5") as file:
        expected = COUNTS.clip(means - spreads, means + spreads).std(axis=0) ** 0.5
        assert_close(file["steps/pareto"][...], expected, rtol=1e-12)


def test_a_format_needs_only_its_module_and_its_line():
    module, line, *_ = blocks_from("IDX files")
    Path("trial/streampca/io/readers/idx.py").write_text(module, "utf-8")
    insert(line, "io/formats.py", before='    rb"PAR1"')
    header = b"\0\0\x08\x03" + np.array([40, 2, 3], ">u4").tobytes()
    Path("images.idx").write_bytes(header + COUNTS.astype(np.uint8).tobytes())
    steps = "--where row_total>20 --log1p --standardize --dtype float64"
    run(f"reduce images.idx -k 6 {steps} --carry file,row_total -o scores.h5")
    run("transform scores.model.h5 images.idx --where row_total>20 --dtype float64 -o scores.npy")
    kept = COUNTS[COUNTS.sum(axis=1) > 20]
    assert 6 < len(kept) < len(COUNTS)
    assert_are_scores_of("scores.npy", scipy.stats.zscore(np.log1p(kept), ddof=1))
    with h5py.File("scores.h5") as file:
        assert list(file["row_total"]) == list(kept.sum(axis=1))
        assert set(file["file"].asstr()) == {"images"}


def test_a_format_that_is_read_in_order_has_any_sample_axes():
    Path("trial/streampca/io/readers/idx.py").write_text(blocks_from("under gzip")[0], "utf-8")
    insert('    rb"\\x1f\\x8b": "idx",\n', "io/formats.py", before='    rb"PAR1"')
    whole = b"\0\0\x08\x02" + np.array([6, 40], ">u4").tobytes() + COUNTS.T.astype("u1").tobytes()
    Path("turned.gz").write_bytes(gzip.compress(whole))
    Path("short.gz").write_bytes(gzip.compress(whole[:-1]))
    run("inspect turned.gz")
    run("reduce turned.gz -k 6 --sample-axes 1 --dtype float64 -o scores.npy")
    assert_are_scores_of("scores.npy", COUNTS)
    assert [Path(each.path).name for each in streampca.load("scores.model.h5").inputs] == [
        "turned.gz"
    ]
    with pytest.raises(subprocess.CalledProcessError, match="status 2"):
        run("fit short.gz -o model.h5")


@pytest.mark.parametrize("name", ["data.h5", "data.parquet", "data.csv"])
def test_an_option_that_names_a_label_needs_only_its_row(name):
    insert(blocks_from("--area NAME")[0], "options/table.py", before="    center_by:")
    frame = pd.DataFrame(COUNTS, columns=list("abcdef")).assign(cell_area=AREAS, repeats=WEIGHTS)
    frame.to_parquet("data.parquet")
    frame.to_csv("data.csv", index=False)
    run(f"reduce {name} -k 6 --area cell_area --weights repeats -o scores.h5")
    run(f"transform scores.model.h5 {name} -o again.npy")
    expected = np.linalg.eigvalsh(np.cov(COUNTS.T, fweights=AREAS * WEIGHTS))[::-1]
    model = streampca.load("scores.model.h5")
    assert_close(model.explained_variance, expected, rtol=1e-12)
    assert model.options["area"] == "cell_area"
    assert_close(np.load("again.npy"), model.transform(COUNTS), atol=1e-12)
