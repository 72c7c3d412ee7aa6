"""This module locks a job's output folder, and takes it from one manifest to the next.

A run builds its files under `state`, and commits a manifest that names them there. Only then are
they linked into their lasting places, and a second manifest names those. So each manifest is true
for as long as it is the current one, and the next run can finish what a killed one committed.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.errors import InputError
from streampca.nightly.manifest import Manifest, ModelFile, ScoresFile
from streampca.outputs.history import CURRENT_MODEL, HISTORY, append_run, read_history
from streampca.outputs.saved_models import as_model
from streampca.storage.disk import locked, move_into_place, remove, replacing, writing


class Folder:
    """This is a job's output folder. All that only the job itself needs lies under `state`."""

    def __init__(self, root: Path) -> None:
        self.root, self._state = root, root / "state"
        self.sums, self.work = self._state / "sums", self._state / "work"
        self.owed = self._state / "owed.json"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of the folder for as long as the block lasts."""
        with locked(self._state, self.root):
            with writing(self.root):
                for folder in (self.sums, self.work):
                    folder.mkdir(exist_ok=True)
            yield

    def staging(self, key: str) -> Path:
        """Return the folder for a night's new files.

        A night with the same `key` finds it again, and any other clears it away.
        """
        folder = self._state / f"new-{key}"
        with writing(self.root):
            self._clear_staging(but=folder)
            (folder / "scores").mkdir(parents=True, exist_ok=True)
        return folder

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def log(self, record: Mapping[str, Any]) -> None:
        """Append a run's record to the history."""
        with writing(self.root / HISTORY):
            append_run(self.root / HISTORY, record)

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

    def set_sums_aside(self) -> list[str]:
        """Keep the sums of earlier nights whose manifest is lost, and return a warning if so."""
        runs = list(read_history(self.root / HISTORY))
        if not any(run.get("status") == "published" for run in runs):
            return []
        aside = self._state / f"sums-before-{len(runs) + 1}"
        with writing(self.root):
            if not aside.exists():
                shutil.copytree(self.sums, aside)  # not as links, which could not be copied back
        return [
            f"{self.root} has lost its manifest, so the job starts anew, without any archived "
            f"inputs. To have those back, restore the manifest, and copy {aside} into {self.sums}."
        ]

    def settle(self, manifest: Manifest, *, again: bool = False) -> Manifest:
        """Finish a commit. `again` is whether an earlier run may have done some of that."""
        left = manifest.unsettled
        assert left is not None
        assert manifest.model is not None
        with writing(self.root):
            for built, lasting in left.moves.items():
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
        settled.commit(self.root)
        with writing(self.root):
            self._clear_staging()
            remove(self.work)
            self.work.mkdir()
        return settled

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
