"""This module turns a name into a target, and holds its work folder against other runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampca.errors import StreamPCAError
from streampca.storage.disk import locked, remove, writing
from streampca.storage.scratch import cache_folder, private_folder
from streampca.storage.targets.local_target import LocalTarget
from streampca.storage.targets.target import Target
from streampca.storage.targets.url_target import UrlTarget
from streampca.storage.urls import Url, is_url


def target_named(name: str | os.PathLike[str]) -> Target:
    text = os.fspath(name)
    return UrlTarget(Url(text)) if is_url(text) else LocalTarget.of(text.removeprefix("file://"))


@contextmanager
def claim(target: Target, label: str = "", *, shared: bool = False) -> Iterator[Path]:
    """Lock and yield the work folder of `target`, and remove it afterwards.

    After a failure it stays if `keep` said so. The lock does not outlast
    its process. Runs with different labels do not exclude each other. Unless it is `shared`, only
    this user can enter it.
    """
    work = target.work_folder.with_suffix(f"{label}.streampca")
    remedy = (
        "divide the inputs with --shard" if "{stem}" in target.name else "choose another output"
    )

    def make(folder: Path) -> None:
        if not target.works_in_place:
            private_folder(cache_folder(), shared=shared)
        private_folder(folder, shared=shared)

    try:
        with locked(work, make, target, f", or {remedy}"):
            try:
                with writing(target):
                    target.prepare(work)
                    (work / "new").mkdir(exist_ok=True)
                yield work
            except BaseException:
                if not (work / "keep").exists():
                    _empty(work, target)
                raise
            _empty(work, target)
    finally:
        with suppress(OSError):  # it is kept, or another run has moved in
            work.rmdir()


@contextmanager
def published(target: Target, overwrite: bool) -> Iterator[Path]:
    """Claim a target that is free, yield its work folder, and publish what is staged there."""
    with claim(target) as work:
        target.check_replaceable(overwrite)
        yield work
        target.check_still_free(work, overwrite)
        target.publish(work)


def _empty(work: Path, target: Target) -> None:
    """Delete all that is in the work folder, and whatever the target has not published."""
    with suppress(OSError, StreamPCAError):  # what is left goes with the next run
        keep(work, wanted=False)
        target.discard(work)
        # The lock file goes last. filelock notices one unlinked under a waiting run.
        for child in sorted(work.iterdir(), key=lambda child: child.name.startswith("lock")):
            remove(child)


def keep(work: Path, wanted: bool = True) -> None:
    """Say whether the work folder is worth keeping should this run fail."""
    if wanted:
        (work / "keep").touch()
    else:
        remove(work / "keep")
