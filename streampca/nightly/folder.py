"""A job's store in a local folder, which one run holds at a time by a lock.

All that only the job itself needs lies under `state`.
"""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.io.sources.source import reading
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, MANIFEST, append_run
from streampca.io.writers.model_file import as_model, write_model
from streampca.nightly.cache import SumCache
from streampca.nightly.manifest import Manifest
from streampca.nightly.store import SCORES, OutputStore
from streampca.storage.disk import (
    locked,
    move_into_place,
    private_folder,
    remove,
    replacing,
    take_access,
    writing,
)
from streampca.storage.stamps import altered_among

_PUBLISHED = (CURRENT_MODEL, MANIFEST, HISTORY, "models", SCORES)
_STATE = ("lock*", "sums*", "work", "owed.json", "new-*", "runs", "replaced", ".*.draft")


class Folder(OutputStore):
    """Store in a local folder. Unless it is `shared`, only its owner may see sums and work."""

    def __init__(self, root: str, shared: bool) -> None:
        self.root, self._shared = Path(root), shared
        self._state = self.root / "state"
        self._sums, self.work = self._state / "sums", self._state / "work"

    def location(self, path: str = "") -> str:
        return str(self.root / path)

    def path_to(self, config: Path) -> str:
        return os.path.relpath(config.resolve(), self.root.resolve())  # so both can be moved

    def config_at(self, path: str) -> Path:
        return (self.root.resolve() / path).resolve()

    def foreign(self) -> list[str]:
        state = [each.name for each in self._state.glob("*")]
        found = [f"state/{name}" for name in state if not any(fnmatch(name, own) for own in _STATE)]
        # Only a job makes all of these, even one that has no marker and has lost its manifest.
        if found or not {"sums", "work"} <= set(state) or not (self.root / HISTORY).exists():
            found += [name for name in _PUBLISHED if (self.root / name).exists()]
            found += [f"state/{name}" for name in state if name != "lock" and "sums" not in state]
        return found

    @contextmanager
    def held(self) -> Iterator[None]:
        with locked(self._state, partial(Path.mkdir, parents=True, exist_ok=True), self.root):
            with writing(self.root):
                kept_aside = *self._state.glob("sums-before-*"), *self._state.glob("replaced")
                for folder in (self._sums, self.work, *kept_aside):
                    self._private_folder(folder)
            yield

    def read_tagged(self, path: str) -> tuple[bytes, str] | None:
        with reading(self.root / path), suppress(FileNotFoundError, NotADirectoryError):
            data = (self.root / path).read_bytes()
            return data, hashlib.sha256(data).hexdigest()
        return None

    def write(self, path: str, data: bytes) -> None:
        with writing(self.root):
            (self.root / path).parent.mkdir(exist_ok=True)
        with replacing(self.root / path) as draft:
            draft.write_bytes(data)

    def write_if(self, path: str, data: bytes, tag: str | None) -> bool:
        found = self.read_tagged(path)  # and the lock keeps it so
        if is_as_expected := tag == (found and found[1]):
            self.write(path, data)
        return is_as_expected

    def append(self, path: str, record: Mapping[str, Any]) -> None:
        with writing(self.root / path):
            append_run(self.root / path, record)

    def copy(self, source: str, target: str, *, may_link: bool = True) -> None:
        old, new, work = self.root / source, self.root / target, self.work / "settling"
        copy = _link_or_copy if may_link else shutil.copyfile
        with writing(self.root):
            remove(work)
            work.mkdir(parents=True)
            if new.parent.parent == self._state:
                self._private_folder(new.parent)
            new.parent.mkdir(parents=True, exist_ok=True)
            if old.is_dir():
                shutil.copytree(old, work / "new", copy_function=copy)
            else:
                copy(old, work / "new")
            move_into_place(work / "new", new, work / "old")

    def remove(self, paths: Iterable[str]) -> None:
        with writing(self.root):
            for path in paths:
                remove(self.root / path)
                for folder in Path(path).parents[:-2] if path.startswith(SCORES) else ():
                    with suppress(OSError):  # unless it has other files
                        (self.root / folder).rmdir()

    def lacking(self, paths: Collection[str]) -> set[str]:
        root = os.fspath(self.root)  # since there may be thousands
        return {path for path in paths if not os.path.exists(f"{root}/{path}")}  # noqa: PTH110

    def altered(self, paths: Iterable[str]) -> set[str]:
        root = f"{self.root}/"
        return {each.removeprefix(root) for each in altered_among(root + path for path in paths)}

    def staging(self, key: str) -> str:
        """Return the folder for `key`, which a rerun finds again, and delete any other."""
        folder = self._state / f"new-{key}"
        with writing(self.root):
            self._clear_staging(but=folder)
            (self._private_folder(folder) / SCORES).mkdir(exist_ok=True)
        return self.private(folder.name)

    def private(self, path: str) -> str:
        return f"{self._state.name}/{path}"

    def expose(self, moves: Mapping[str, str]) -> None:
        for built, lasting in moves.items():
            take_access(self.root / built, self.root / lasting)
        for staging in self._state.glob("new-*"):
            take_access(staging / SCORES, self.root / SCORES)
            take_access(staging, self.root)

    def put_model(self, model: Model, path: str) -> None:
        with replacing(self.root / path) as draft:
            write_model(model, draft)

    def get_model(self, path: str, *, with_moments: bool = False) -> Model:
        return as_model(self.root / path, with_moments=with_moments)

    def put_right(self, copy: str, original: str) -> None:
        ours, theirs = self.root / copy, self.root / original
        if not (ours.exists() and filecmp.cmp(ours, theirs, shallow=False)):
            self.copy(original, copy, may_link=False)

    def sums(self, manifest: Manifest) -> SumCache:
        return SumCache(self._sums)

    def sweep(self, manifest: Manifest, *, everything: bool = False) -> None:
        with writing(self.root):
            for path in self._state.glob("replaced/*") if everything else ():
                remove(path)
            self._clear_staging()
            remove(self.work)
            self._private_folder(self.work)

    def _private_folder(self, path: Path) -> Path:
        return private_folder(path, shared=self._shared)

    def _clear_staging(self, but: Path | None = None) -> None:
        for folder in set(self._state.glob("new-*")) - {but}:
            remove(folder)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # on a file system with no hard links
        shutil.copy2(source, target)
