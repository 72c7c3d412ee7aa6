"""This module locks a job's output folder, and takes it from one manifest to the next.

A run builds its files under `state`, and commits a manifest that names them there. Only then are
they linked into their lasting places, and a second manifest names those. So each manifest is true
for as long as it is the current one, and the next run can finish what a killed one committed.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.io.sources.source import reading
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, append_run, read_history
from streampca.io.writers.model_file import write_model
from streampca.io.writers.saved_models import as_model
from streampca.nightly import manifest as manifests
from streampca.nightly.cache import SumCache
from streampca.nightly.config import FROM_A_DICT, Config
from streampca.nightly.homes import ownership
from streampca.nightly.homes.home import Home
from streampca.nightly.homes.scrubbing import scrubbed_manifest
from streampca.nightly.manifest import Manifest, ModelFile, ScoresFile
from streampca.storage.disk import locked, move_into_place, remove, replacing, take_access, writing
from streampca.storage.scratch import private_folder
from streampca.storage.stamps import was_altered


class Folder(Home):
    """This is a job's output folder. All that only the job itself needs lies under `state`."""

    def __init__(self, config: Config) -> None:
        self._config, self.root = config, Path(config.output)
        self._state = self.root / "state"
        self._sums, self.work = self._state / "sums", self._state / "work"
        self._cache, self.knows_its_config = SumCache(self._sums), config.path != FROM_A_DICT

    def location(self, path: str = "") -> str:
        return str(self.root / path)

    def manifest(self) -> Manifest:
        data = self.read(manifests.NAME)
        found = Manifest() if data is None else Manifest.parsed(data, self.root / manifests.NAME)
        ownership.check_ours(self._config, found)
        self.is_shared = bool(ownership.other_owner(self._config))
        return found

    @contextmanager
    def held(self) -> Iterator[None]:
        self.manifest()  # so that nothing is made in a folder that is refused
        with locked(self._state, partial(Path.mkdir, parents=True, exist_ok=True), self.root):
            with writing(self.root):
                kept_aside = *self._state.glob("sums-before-*"), *self._state.glob("replaced")
                for folder in (self._sums, self.work, *kept_aside):
                    self._private_folder(folder)
            yield

    def opened(self, observer: Observer) -> Manifest:
        manifest = scrubbed_manifest(self, observer)  # again, now that no other run can mark it
        observer.warn(*ownership.mark(self._config))
        if not manifest.run and self._config.settings.keep_missing:
            observer.warn(*self._set_sums_aside())
        if not manifest.unsettled:
            return manifest
        observer.warn("The last run was stopped after it had committed, and is now completed.")
        return self._settle(manifest, again=True)

    def read(self, path: str) -> bytes | None:
        with reading(self.root / path), suppress(FileNotFoundError, NotADirectoryError):
            return (self.root / path).read_bytes()
        return None

    def write(self, path: str, data: bytes | None) -> None:
        with writing(self.root):
            if data is None:
                (self.root / path).unlink(missing_ok=True)
                return
            (self.root / path).parent.mkdir(exist_ok=True)
        with replacing(self.root / path) as draft:
            draft.write_bytes(data)

    def rewrite(self, path: str, change: Callable[[bytes], bytes]) -> bool:
        if (old := self.read(path)) is None or (new := change(old)) == old:
            return False
        self.write(path, new)
        return True

    def log(self, record: Mapping[str, Any]) -> None:
        with writing(self.root / HISTORY):
            append_run(self.root / HISTORY, record)

    def history(self) -> Iterator[dict[str, Any]]:
        return read_history(self.root / HISTORY)

    def sums(self) -> SumCache:
        return self._cache

    def has(self, path: str) -> bool:
        return (self.root / path).exists()

    def was_altered(self, path: str) -> bool:
        return was_altered(self.root / path)

    def staging(self, key: str) -> str:
        """A night with the same `key` finds the folder again, and any other clears it away."""
        folder = self._state / f"new-{key}"
        with writing(self.root):
            self._clear_staging(but=folder)
            (self._private_folder(folder) / "scores").mkdir(exist_ok=True)
        return self.private(folder.name)

    def lasting(self, built: str, wanted: str) -> str:
        return wanted

    def private(self, path: str) -> str:
        return f"{self._state.name}/{path}"

    def preserved(self, path: str, run: int) -> str:
        aside = self.private(f"replaced/{run:06}-{quote(path, safe='=')}")
        with writing(self.root):
            self._private_folder((self.root / aside).parent)
            self._link(self.root / path, self.root / aside)
        return aside

    def put_model(self, model: Model, path: str) -> None:
        with replacing(self.root / path) as draft:
            write_model(model, draft)

    def commit(self, manifest: Manifest, sums: Collection[str] | None) -> None:
        self._open_staging(manifest)
        self.write(manifests.NAME, manifest.as_bytes())
        self._settle(manifest)
        if sums is not None:
            with writing(self.root):
                self._cache.keep_only(sums)

    def committed_model(self, manifest: Manifest) -> Model | None:
        """Load the manifest's model, if any, and restore the current copy if that differs."""
        if not (file := manifest.model):
            return None
        try:
            model = as_model(self.root / file.path)
        except InputError as error:
            raise InputError(
                f"{self.root / file.path}, the job's current model, is lost or damaged. Copy "
                f"{self.root / CURRENT_MODEL} there, or restore it from a backup."
            ) from error
        current = self.root / CURRENT_MODEL
        if not (current.exists() and filecmp.cmp(current, self.root / file.path, shallow=False)):
            self._copy_as_current(file)
        return model

    def _set_sums_aside(self) -> list[str]:
        """Keep the sums of earlier nights whose manifest is lost, and return a warning if so."""
        runs = list(read_history(self.root / HISTORY))
        if not any(run.get("status") == "published" for run in runs):
            return []
        aside = self._state / f"sums-before-{len(runs) + 1}"
        with writing(self.root):
            if not aside.exists():
                shutil.copytree(self._sums, aside)  # not as links, which could not be copied back
        return [
            f"{self.root} has lost its manifest, so the job starts anew, without any archived "
            f"inputs. To have those back, restore the manifest, and copy {aside} into {self._sums}."
        ]

    def _settle(self, manifest: Manifest, *, again: bool = False) -> Manifest:
        """Finish a commit. `again` is whether an earlier run may have done some of that."""
        left = manifest.unsettled
        assert left is not None
        assert manifest.model is not None
        with writing(self.root):
            for built, lasting in left.moves.items():
                if not again or self.has(built):  # or it was moved back, and then retired
                    self._link(self.root / built, self.root / lasting)
            self._copy_as_current(manifest.model)
            for path in set(left.retired) - set(left.moves.values()):
                remove(self.root / path)
            if not (again and left.record in read_history(self.root / HISTORY)):
                self.log(left.record)

        def moved(file: ModelFile | ScoresFile) -> Any:
            return file.model_copy(update={"path": left.moves.get(file.path, file.path)})

        settled = manifest.model_copy(
            update={
                "model": moved(manifest.model),
                "models": list(map(moved, manifest.models)),
                "scores": {name: moved(file) for name, file in manifest.scores.items()},
                "unsettled": None,
            }
        )
        self.write(manifests.NAME, settled.as_bytes())
        with writing(self.root):
            self._clear_staging()
            remove(self.work)
            self._private_folder(self.work)
        return settled

    def _private_folder(self, path: Path) -> Path:
        return private_folder(path, shared=self._config.options.shared_scratch)

    def _open_staging(self, manifest: Manifest) -> None:
        """Give staged files the access of their lasting places, as the manifest will name them."""
        assert manifest.unsettled is not None
        for built, lasting in manifest.unsettled.moves.items():
            take_access(self.root / built, self.root / lasting)
        for staging in self._state.glob("new-*"):
            take_access(staging / "scores", self.root / "scores")
            take_access(staging, self.root)

    def _copy_as_current(self, file: ModelFile) -> None:
        with replacing(self.root / CURRENT_MODEL) as draft:
            shutil.copyfile(self.root / file.path, draft)

    def _clear_staging(self, but: Path | None = None) -> None:
        for folder in set(self._state.glob("new-*")) - {but}:
            remove(folder)

    def _link(self, built: Path, lasting: Path) -> None:
        """Give a built file or folder its lasting name too, in place of whatever has that name."""
        work = self.work / "settling"
        remove(work)
        for folder in (lasting.parent, work):
            folder.mkdir(parents=True, exist_ok=True)
        if built.is_dir():
            shutil.copytree(built, work / "new", copy_function=_link_or_copy)
        else:
            _link_or_copy(built, work / "new")
        move_into_place(work / "new", lasting, work / "old")  # no manifest names the old by now


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # on a file system with no hard links
        shutil.copy2(source, target)
