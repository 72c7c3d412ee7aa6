import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_the_short_form_of_the_kill_script():
    command = [
        sys.executable,
        ROOT / "scripts/kill_and_resume.py",
        "--kills",
        "8",
        "--formats",
        "zarr",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "identical bits every time" in done.stdout
