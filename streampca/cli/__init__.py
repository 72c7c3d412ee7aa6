"""The `streampca` command. Nothing heavy is imported until a subcommand runs."""

import atexit
import gc
import os
import sys


def main() -> None:
    """Run the command line."""
    # BLAS is only ever used on one thread, so spare it from starting a pool for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make no garbage, yet looking for it in them and at exit takes a fifth of a small job.
    gc.disable()  # until `Session.call`
    atexit.register(gc.freeze)
    from streampca.cli.commands import app, narrow_to

    narrow_to(sys.argv[1:2])
    app(prog_name="streampca")
