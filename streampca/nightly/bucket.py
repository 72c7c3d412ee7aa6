"""A job's home in an object store, which has no locks and no renames.

A run puts its results below `runs/TOKEN`, and commits by a conditional write of the manifest. So of
two runs that began from one manifest, one wins, and no result of the other is ever current.
"""

import json
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.errors import InputError, OutputBusyError, RunError, StreamPCAError
from streampca.findings import finding
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, runs_in
from streampca.io.writers.model_file import as_model, write_model
from streampca.nightly import manifest as manifests
from streampca.nightly.cache import SumCache
from streampca.nightly.config import Config
from streampca.nightly.home import Home, scrubbed_manifest
from streampca.nightly.manifest import Manifest
from streampca.storage.disk import temporary_folder, writing
from streampca.storage.places import MOST_IN_FLIGHT, overlapped
from streampca.storage.urls import Url, version_of

_RUNS = "runs"
_SECONDS_SPARED = 86_400  # since another run may be about to commit what it has written
_COMMITS_REMEMBERED, _TRIES_TO_LOG = 16, 5


class Bucket(Home):
    """Home under a prefix in an S3 store."""

    def __init__(self, config: Config) -> None:
        self._root, self._shares_scratch = Url(config.output), config.options.shared_scratch
        self._token = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:12]}"
        self._manifest = Manifest()  # as this run has found it
        self._tag: str | None = None
        self._is_probed, self._stagings = False, 0

    def location(self, path: str = "") -> str:
        return (self._root / path).text

    def manifest(self) -> Manifest:
        self._manifest, self._tag = self._current()
        if not self._tag and (self._root / CURRENT_MODEL).is_file():
            raise InputError(
                f"{self._root} holds {CURRENT_MODEL} and no manifest, so a run would replace what "
                "may not be its own. Restore the manifest, or choose another output."
            )
        return self._manifest

    @contextmanager
    def held(self) -> Iterator[None]:
        with temporary_folder(shared=self._shares_scratch) as self._scratch:
            self.work = self._scratch / "work"
            self.work.mkdir()
            try:
                yield
            except (InputError, RunError):
                with suppress(InputError, RunError):  # it may have lost a file to the winner
                    if self._tag and self._is_overtaken(self._current()[0]):
                        raise self._lost() from None
                raise

    def opened(self, observer: Observer) -> Manifest:
        self._observer, manifest = observer, scrubbed_manifest(self, observer)
        stored = {key: self._root / path for key, path in manifest.sums.items()}
        self._cache = SumCache(self._scratch / "sums", stored)
        return manifest

    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._root / path).read_bytes()
        return None

    def write(self, path: str, data: bytes | None) -> None:
        if data is None:
            (self._root / path).unlink()
        else:
            (self._root / path).write_bytes(data)

    def rewrite(self, path: str, change: Callable[[bytes], bytes]) -> bool:
        url = self._root / path
        if not (found := url.read_tagged()) or (new := change(found[0])) == found[0]:
            return False
        if not url.write_if(new, found[1]):
            raise self._lost()
        return True

    def log(self, record: Mapping[str, Any]) -> None:
        """Append a record to the history.

        A commit is finished once its own record is there. If the last commit's is lacking, whether
        it was this run's or a killed one's, first tidy up after it.
        """
        left, history = self._manifest.unsettled, self._root / HISTORY
        for _ in range(_TRIES_TO_LOG):
            text, tag = history.read_tagged() or (b"", None)
            if left and (owed := _line(left.record)) not in text:
                self._tidy()
                text += owed
            if history.write_if(text if _line(record) in text else text + _line(record), tag):
                return
        raise RunError(f"Other runs keep writing {history}. Run the job again.")

    def history(self) -> Iterator[dict[str, Any]]:
        return runs_in((self.read(HISTORY) or b"").splitlines())

    def committed_model(self, manifest: Manifest) -> Model | None:
        return as_model(self.location(manifest.model.path)) if manifest.model else None

    def sums(self) -> SumCache:
        return self._cache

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

    def staging(self, key: str) -> str:
        self._stagings += 1  # since a run starts again when it skips an input
        return self.private(f"try-{self._stagings}" if self._stagings > 1 else "").rstrip("/")

    def lasting(self, built: str, wanted: str) -> str:
        return built

    def private(self, path: str) -> str:
        return f"{_RUNS}/{self._token}/{path}"

    def preserved(self, path: str, run: int) -> str:
        return path

    def put_model(self, model: Model, path: str) -> None:
        with writing(self._scratch):
            write_model(model, self._scratch / CURRENT_MODEL)
        (self._root / path).upload(self._scratch / CURRENT_MODEL)

    def commit(self, manifest: Manifest, sums: Collection[str] | None) -> None:
        old, left = self._manifest, manifest.unsettled
        assert left is not None
        paths = self._uploaded(self._cache.keys() if sums is None else sums)
        retired = [*left.retired, *(set(old.sums.values()) - set(paths.values()))]
        manifest = manifest.model_copy(
            update={
                "sums": paths,
                "commits": [*old.commits, self._token][-_COMMITS_REMEMBERED:],
                "unsettled": left.model_copy(update={"moves": {}, "retired": retired}),
            }
        )
        failure: StreamPCAError | None = None
        try:
            is_written = (self._root / manifests.NAME).write_if(manifest.as_bytes(), self._tag)
        except RunError as error:
            is_written, failure = False, error
        # A write whose answer was lost is sent again, and then fails on its own success.
        if not is_written and self._token not in (current := self._current()[0]).commits:
            raise self._lost() if self._is_overtaken(current) else failure or self._lost()
        self._manifest = manifest
        try:
            self.log(left.record)
        except RunError as error:
            self._observer.note(finding("commit.untidy", cause=str(error)))

    def _uploaded(self, keys: Collection[str]) -> dict[str, str]:
        """Upload the sums that this run has made, and return the paths of all under `keys`."""
        paths = {}
        for key in sorted(filter(self._cache.has, keys)):
            if self._cache.is_stored(key):
                paths[key] = self._manifest.sums[key]
            else:
                paths[key] = self.private(f"sums/{key}.npz")
                (self._root / paths[key]).upload(self._cache.path(key))
        return paths

    def _tidy(self) -> None:
        """Copy the current model, and delete what is retired or was never committed."""
        manifest = self._manifest
        assert manifest.model is not None
        assert manifest.unsettled is not None
        (self._root / CURRENT_MODEL).copy_from(self._root / manifest.model.path)
        doomed = [each for path in manifest.unsettled.retired for each in self._objects(path)]
        live = {path.split("/")[1] for path in manifest.paths()}
        for token in set((self._root / _RUNS).folders()) - live:
            found = dict((folder := self._root / _RUNS / token).walk())
            newest = max((version_of(info)[0] for info in found.values()), default=0)
            if token in manifest.commits or time.time() - newest / 1e9 > _SECONDS_SPARED:
                doomed += [folder / key for key in found]
        list(overlapped(Url.unlink, doomed, MOST_IN_FLIGHT))

    def _objects(self, path: str) -> list[Url]:
        url = self._root / path
        return [url / key for key, _ in url.walk()] if path.endswith(".zarr") else [url]

    def _current(self) -> tuple[Manifest, str | None]:
        url = self._root / manifests.NAME
        found = url.read_tagged()
        return (Manifest.parsed(found[0], url), found[1]) if found else (Manifest(), None)

    def _is_overtaken(self, current: Manifest) -> bool:
        return current.commits != self._manifest.commits

    def _lost(self) -> OutputBusyError:
        return OutputBusyError(
            f"Another run has committed to {self._root} meanwhile, so this one is dropped. Run the "
            "job again if its inputs have changed since."
        )


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
