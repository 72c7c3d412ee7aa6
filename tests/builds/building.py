"""Copies of the package, with their kernels built in other ways."""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT


def run(*command, env=(), **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | dict(env),
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def sources(folder):
    """A copy of what the package is built from, with nothing built."""
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "streampca", folder / "streampca", ignore=unbuilt)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def built(folder, compiler, flags=""):
    """A folder for PYTHONPATH, whose kernels compiled without a warning."""
    env = {
        "CC": compiler,
        "LDSHARED": f"{compiler} -shared",
        "CFLAGS": f"-Wall -Wextra -Werror {flags}",
    }
    log = run(sys.executable, "setup.py", "build_ext", "--inplace", env=env, cwd=sources(folder))
    assert list(folder.glob("streampca/core/kernels/*.so")), log
    return folder
