"""The release's pickles load and work, though they name its modules, classes and fields."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import streampca
from tests.helpers import ROOT
from tests.released.cases import unpack
from tests.released.pickled import CHECKS, load

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::streampca.StreamPCAWarning",  # the model's own notes, which a merge repeats
)

FRESH = """
import pickle, sys
with open(sys.argv[1] + ".pickle", "rb") as file:
    loaded = pickle.load(file)
from tests.released.pickled import CHECKS
CHECKS[sys.argv[1]](loaded)
"""


@pytest.fixture(autouse=True)
def _released_files(_in_a_scratch_folder):
    unpack("models")
    unpack("pickles")


@pytest.mark.parametrize("name", CHECKS)
def test_a_pickle_works(name):
    CHECKS[name](load(name))


@pytest.mark.parametrize("name", CHECKS)
def test_a_pickle_works_after_it_is_pickled_again(name):
    CHECKS[name](pickle.loads(pickle.dumps(load(name))))


@pytest.mark.parametrize("name", [name for name in CHECKS if not name.startswith("model-")])
def test_a_pickle_works_where_nothing_was_imported_first(name):
    path = os.pathsep.join(map(str, [Path(streampca.__file__).parents[1], ROOT]))
    result = subprocess.run(
        [sys.executable, "-c", FRESH, name],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
