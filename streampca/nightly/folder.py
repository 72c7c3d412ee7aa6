"""A job's output folder: its lock, its owner, and its commits.

A run builds its files under `state`, and commits a manifest that names them there. Only then are
they linked into their final places, and a second manifest names those. So each manifest is true for
as long as it is the current one, and the next run can finish what a killed one committed.

A marker in the folder says which config owns it, so that no other job can spoil it.
"""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.sources.source import reading
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, append_run, read_history
from streampca.io.writers.model_file import as_model, write_model
from streampca.nightly import manifest as manifests
from streampca.nightly.cache import SumCache
from streampca.nightly.config import FROM_A_DICT, Config
from streampca.nightly.home import MARKER, Home, scrubbed_manifest
from streampca.nightly.manifest import Manifest, ModelFile, ScoresFile
from streampca.storage.disk import (
    locked,
    move_into_place,
    private_folder,
    remove,
    replacing,
    take_access,
    was_altered,
    writing,
)
from streampca.storage.urls import storable_location

_PUBLISHED = (CURRENT_MODEL, manifests.NAME, HISTORY, "models", "scores")
_STATE = ("lock*", "sums*", "work", "owed.json", "new-*", "runs", "replaced", ".*.draft")


class Folder(Home):
    """Home in a local folder. All that only the job itself needs lies under `state`."""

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
        check_ours(self._config, found)
        self.is_shared = bool(other_owner(self._config))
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
        observer.note(*mark(self._config))
        if not manifest.run and self._config.settings.keep_missing:
            observer.note(*self._set_sums_aside())
        if not manifest.unsettled:
            return manifest
        observer.note(finding("commit.completed"))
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
        """Return the folder for `key`, which a rerun finds again, and delete any other."""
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

    def _set_sums_aside(self) -> list[Finding]:
        """Keep the sums of earlier nights whose manifest is lost, and return a warning if so."""
        runs = list(read_history(self.root / HISTORY))
        if not any(run.get("status") == "published" for run in runs):
            return []
        aside = self._state / f"sums-before-{len(runs) + 1}"
        with writing(self.root):
            if not aside.exists():
                shutil.copytree(self._sums, aside)  # not as links, which could not be copied back
        return [finding("lost-manifest", output=self.root, aside=aside, sums=self._sums)]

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


class Owner(NamedTuple):
    """The config that last had a folder to itself. The field names are a stored format."""

    config: str  # its path from the folder, so that both can be moved together
    inputs: list[str]

    @classmethod
    def of(cls, config: Config) -> Self:
        path = os.path.relpath(config.path.resolve(), Path(config.output).resolve())
        return cls(config=path, inputs=config.storable_inputs)

    @classmethod
    def marked_in(cls, folder: Path) -> Self | None:
        with suppress(OSError, LookupError, TypeError, ValueError):
            stored = json.loads((folder / MARKER).read_bytes())
            return cls(config=str(stored["config"]), inputs=list(stored["inputs"]))
        return None


def check_ours(config: Config, manifest: Manifest) -> None:
    """Refuse a folder that holds files which no job wrote, or that is another job's."""
    folder, owner = Path(config.output), other_owner(config)
    if owner and list(map(storable_location, owner.inputs)) != config.storable_inputs:
        raise InputError(
            f"{folder} is the output of {_config_of(owner, folder)}, which has other inputs, and "
            f"this run would drop its results. Choose another output, or delete {folder / MARKER} "
            "to hand the folder over."
        )
    if Owner.marked_in(folder) or manifest.run:
        return
    state = [each.name for each in (folder / MARKER).parent.glob("*")]
    foreign = [f"state/{name}" for name in state if not any(fnmatch(name, own) for own in _STATE)]
    # Only a job makes all of these, even one that has no marker and has lost its manifest.
    if foreign or not {"sums", "work"} <= set(state) or not (folder / HISTORY).exists():
        foreign += [name for name in _PUBLISHED if (folder / name).exists()]
        foreign += [f"state/{name}" for name in state if name != "lock" and "sums" not in state]
    if foreign:
        raise InputError(
            f"{folder} holds {foreign[0]}, which no job wrote and a run would replace. Choose "
            "another output."
        )


def mark(config: Config) -> list[Finding]:
    """Mark the folder as this config's, or else return a warning that it shares it."""
    folder = Path(config.output)
    if other := other_owner(config):
        return [finding("shared-output", output=folder, config=_config_of(other, folder))]
    if Owner.marked_in(folder) != (owner := Owner.of(config)):
        with replacing(folder / MARKER) as draft:
            draft.write_text(json.dumps(owner._asdict()), encoding="utf-8")
    return []


def other_owner(config: Config) -> Owner | None:
    """Return the folder's owner if that is another config. A vanished one counts as renamed."""
    owner = Owner.marked_in(Path(config.output))
    is_other = owner and owner.config != Owner.of(config).config
    return (
        owner if owner and is_other and _config_of(owner, Path(config.output)).is_file() else None
    )


def _config_of(owner: Owner, folder: Path) -> Path:
    return (folder.resolve() / owner.config).resolve()
