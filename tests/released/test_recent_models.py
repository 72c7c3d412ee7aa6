"""The models and pickles of the release 8fb3884 keep their ids, their scores and how they read."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import streampca
from tests.helpers import ROOT, doubting
from tests.released.cases import assert_close, assert_same_file, assert_same_fit, unpack
from tests.released.recent import CHECKS, FITS, assert_same_scores, fit, load, score

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::streampca.StreamPCAWarning",  # of so few rows
)

IDS = {
    "wide": "ccfb0e783392146c",
    "sparse": "bfa2bc21adff4ef8",
    "regressed": "49ae3917d715c16b",
    "clipped": "4f9aa049d970d5c1",
    "varimax": "e77fa70a4a1d720d",
    "calibrated": "058b703c464dc89d",
    "unit": "bd508d120757224c",
    "snv": "76592517e64fe955",
    "poisson": "6d9f2cc7685a96a8",
    "pearson": "bd0e588551e2d604",
    "estimated": "3f7cb249a55b8f30",
    "absent": "17cc75db5403a981",
    "variables": "adf98a1d7077e8ce",
    "turned": "1f12fea7ca7767a1",
    "conditions": "2ce533c041a4b952",
    "carried": "7dedd75f878f1797",
    "axes": "d8b67440249cedbd",
    "vectors": "523494d817f21421",
    "dialect": "9619024a77b2717a",
}
FRESH = """
import pickle, sys
sys.path[:0] = sys.argv[2:]
with open(sys.argv[1] + ".pickle", "rb") as file:
    loaded = pickle.load(file)
from tests.released.recent import CHECKS
CHECKS[sys.argv[1]](loaded)
"""


@pytest.fixture(autouse=True)
def _released_files(_in_a_scratch_folder):
    unpack("8fb3884/models")


@pytest.mark.parametrize("name", FITS)
def test_a_model_keeps_its_id_and_is_saved_as_it_was(name):
    model = streampca.load(f"{name}.model.h5")
    assert (model.id, model.options["route"] == "wide") == (IDS[name], name == "wide")
    model.save("again.h5")
    assert_same_file("again.h5", f"{name}.model.h5")


@pytest.mark.parametrize("name", FITS)
def test_a_model_reads_and_scores_a_new_input_as_it_did(name):
    score(f"{name}.model.h5", name, "now.h5")
    assert_same_scores("now.h5", f"{name}.later.h5")


@pytest.mark.parametrize("name", FITS)
def test_the_same_fit_writes_what_the_release_wrote(name):
    with doubting("has not converged") if name == "estimated" else nullcontext():
        fit(name, "now.h5")
    assert_same_fit("now.model.h5", f"{name}.model.h5")


@pytest.mark.parametrize("name", ["regressed", "variables", "axes", "vectors"])
def test_a_model_merges_with_one_that_is_fitted_now(name):
    options = FITS[name][1] | {"n_components": 3}
    paths = [FITS[name][0].format(number) for number in range(2)]
    merged = streampca.merge([f"{name}.model.h5", streampca.fit(paths[1], **options)])
    assert_close(merged.components, streampca.fit(paths, **options).components)


@pytest.mark.parametrize("name", CHECKS)
def test_a_pickle_works(name):
    CHECKS[name](load(name))


@pytest.mark.parametrize("name", CHECKS)
def test_a_pickle_works_after_it_is_pickled_again(name):
    CHECKS[name](pickle.loads(pickle.dumps(load(name))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["model-clipped", *(name for name in CHECKS if not name.startswith("model-"))]
)
def test_a_pickle_works_where_nothing_was_imported_first(name):
    command = [sys.executable, "-c", FRESH, name, Path(streampca.__file__).parents[1], ROOT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
