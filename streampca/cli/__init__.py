"""The `streampca` command. Nothing heavy is imported until a subcommand runs."""

import os


def main() -> None:
    """Run the command line."""
    # BLAS is only ever used on one thread, so spare it from starting a pool for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from streampca.cli.commands import app

    app(prog_name="streampca")
