"""A job's store under a prefix in S3, which has no locks and no renames.

Each run writes below `runs/TOKEN`, where no other does.
"""

import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.errors import InputError, RunError
from streampca.io.writers.history import CURRENT_MODEL
from streampca.io.writers.model_file import as_model, write_model
from streampca.nightly.cache import SumCache
from streampca.nightly.manifest import Manifest
from streampca.nightly.store import SCORES, OutputStore
from streampca.storage.disk import temporary_folder, writing
from streampca.storage.fetching import MOST_IN_FLIGHT, overlapped
from streampca.storage.places import ZARR_MARKERS
from streampca.storage.urls import Url, version_of

_RUNS = "runs"
_SECONDS_SPARED = 86_400  # since another run may be about to commit what it has written
_TRIES_TO_APPEND = 5


class Bucket(OutputStore):
    """Store in a bucket, for the run that has this `token`."""

    def __init__(self, root: str, shared: bool, token: str) -> None:
        self._root, self._shared, self._token = Url(root), shared, token
        self._is_probed, self._stagings = False, 0

    def location(self, path: str = "") -> str:
        return (self._root / path).text

    def path_to(self, config: Path) -> str:
        return str(config.resolve())

    def config_at(self, path: str) -> Path:
        return Path(path)

    def foreign(self) -> list[str]:
        return [name for name in (CURRENT_MODEL, SCORES) if (self._root / name).info()]

    @contextmanager
    def held(self) -> Iterator[None]:
        with temporary_folder(shared=self._shared) as self._scratch:
            self.work = self._scratch / "work"
            self.work.mkdir()
            yield

    def prepare(self) -> None:
        """Probe the store once, and refuse it unless it honours conditional writes."""
        if self._is_probed:
            return
        probe = self._root / self.private("probe")
        probe.write_bytes(b"first")
        is_heedless = probe.write_if(b"second", "0" * 32) or probe.write_if(b"third", None)
        found = probe.read_tagged()
        is_sound = not is_heedless and found and probe.write_if(b"fourth", found[1])
        probe.unlink()
        if not is_sound:
            raise InputError(
                f"The store behind {self._root} does not honour conditional writes, so two runs at "
                "once could spoil the job. Use a store that does, or a folder."
            )
        self._is_probed = True

    def read_tagged(self, path: str) -> tuple[bytes, str] | None:
        return (self._root / path).read_tagged()

    def write(self, path: str, data: bytes) -> None:
        (self._root / path).write_bytes(data)

    def write_if(self, path: str, data: bytes, tag: str | None) -> bool:
        return (self._root / path).write_if(data, tag)

    def append(self, path: str, record: Mapping[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        for _ in range(_TRIES_TO_APPEND):
            text, tag = self.read_tagged(path) or (b"", None)
            if line in text or self.write_if(path, text + line, tag):
                return
        raise RunError(f"Other runs keep writing {self._root / path}. Run the job again.")

    def copy(self, source: str, target: str, *, may_link: bool = True) -> None:
        def copy_one(key: str) -> None:
            (self._root / target / key).copy_from(self._root / source / key)

        keys = self._keys(source)
        if not keys:
            raise RunError(f"{self._root / source} has gone. Run the job again.")
        # A Zarr store is one once it has its metadata, so that goes first and comes last.
        _each(Url.unlink, [self._root / target / key for key in self._keys(target) if key])
        _each(copy_one, [key for key in keys if key not in ZARR_MARKERS])
        _each(copy_one, [key for key in keys if key in ZARR_MARKERS])

    def remove(self, paths: Iterable[str]) -> None:
        _each(Url.unlink, [self._root / path / key for path in paths for key in self._keys(path)])

    def lacking(self, paths: Collection[str]) -> set[str]:
        published = {path for path in paths if path.startswith(f"{SCORES}/")}
        keys = (f"{SCORES}/{key}" for key, _ in (self._root / SCORES).walk()) if published else ()
        found = set(map(_store_of, keys))
        others = (path for path in set(paths) - published if not (self._root / path).info())
        return {*(published - found), *others}

    def staging(self, key: str) -> str:
        self._stagings += 1  # since a run starts again when it skips an input
        return self.private(f"new-{self._stagings}")

    def private(self, path: str) -> str:
        return f"{_RUNS}/{self._token}/{path}"

    def put_model(self, model: Model, path: str) -> None:
        with writing(self._scratch):
            write_model(model, self._scratch / CURRENT_MODEL)
        (self._root / path).upload(self._scratch / CURRENT_MODEL)

    def get_model(self, path: str, *, with_moments: bool = False) -> Model:
        return as_model(self.location(path), with_moments=with_moments)

    def sums(self, manifest: Manifest) -> SumCache:
        stored = {key: self._root / path for key, path in manifest.sums.items()}
        return SumCache(self._scratch / "sums", stored)

    def put_sums(self, cache: SumCache, keys: Collection[str], old: Manifest) -> dict[str, str]:
        paths = {key: old.sums[key] for key in keys if cache.is_stored(key)}
        made = {key: self.private(f"sums/{key}.npz") for key in keys if key not in paths}
        made = {key: path for key, path in made.items() if cache.has(key)}
        for key, path in made.items():
            (self._root / path).upload(cache.path(key))
        return dict(sorted((paths | made).items()))

    def sweep(self, manifest: Manifest, *, everything: bool = False) -> None:
        if everything:
            named, runs = set(manifest.paths()), self._root / _RUNS
            found = (key for key, _ in runs.walk() if _store_of(f"{_RUNS}/{key}") not in named)
            _each(Url.unlink, [runs / key for key in found])
            return
        live = {path.split("/")[1] for path in manifest.paths() if path.startswith(f"{_RUNS}/")}
        doomed: list[Url] = []
        with suppress(FileNotFoundError):
            for token in set((self._root / _RUNS).folders()) - live:
                inside = dict((folder := self._root / _RUNS / token).walk())
                newest = max((version_of(info)[0] for info in inside.values()), default=0)
                if token in manifest.commits or time.time() - newest / 1e9 > _SECONDS_SPARED:
                    doomed += [folder / key for key in inside]
        _each(Url.unlink, doomed)

    def _keys(self, path: str) -> list[str]:
        """List a Zarr store's objects. Any other path is one object, with an empty key."""
        return [key for key, _ in (self._root / path).walk()] if path.endswith(".zarr") else [""]


def _store_of(path: str) -> str:
    """Return the Zarr store that an object is part of, or else its own path."""
    return "".join(path.partition(".zarr/")[:2]).rstrip("/")


def _each(request: Any, items: Collection[Any]) -> None:
    list(overlapped(request, items, MOST_IN_FLIGHT if len(items) > 1 else 1))
