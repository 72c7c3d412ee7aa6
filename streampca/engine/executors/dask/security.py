"""What keeps strangers out of a cluster that we start: TLS, and a bare HTTP side.

Whoever can speak to a Dask scheduler or worker can run code as its user, on loopback too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask
from distributed import Security

from streampca.storage.disk import temporary_folder

LOOPBACK = "127.0.0.1"
WORKER_KEYS = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")  # attributes of `Security`

# Dask always serves HTTP, with no authentication. By default that shows logs and tracebacks.
ONLY_HEALTH_CHECKS = {
    f"distributed.{node}.http.routes": ["distributed.http.health"]
    for node in ("scheduler", "worker")
}


def cluster_security() -> Security:
    """Return the keys in Dask's configuration, or else throw-away ones that are only in memory.

    The configuration counts only if it has every role's. A client's alone are for joining.
    """
    needed = "ca-file", "client.cert", "scheduler.cert", "worker.cert"
    if all(dask.config.get(f"distributed.comm.tls.{key}", None) for key in needed):
        return Security(require_encryption=True)
    throw_away: Security = Security.temporary()
    return throw_away


@contextmanager
def with_worker_keys_in_files(security: Security, parent: Path) -> Iterator[Security]:
    """Yield `security` with the workers' keys in a private folder, for a command line to name.

    The folder is made in `parent`, only if they are not files already, and deleted afterwards.
    """
    given = {name: getattr(security, name) or "" for name in WORKER_KEYS}
    in_memory = {name: text for name, text in given.items() if "\n" in text}
    if not in_memory:
        yield security
        return
    with temporary_folder(parent) as folder:
        for name, text in in_memory.items():
            (path := folder / f"{name}.pem").touch(0o600)
            path.write_text(text, encoding="ascii")
            setattr(security, name, str(path))
        yield security
