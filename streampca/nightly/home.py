"""`Home`: a job's results and state, and the commit that takes them from one manifest to the next.

A run builds its files where no reader looks, and commits by a conditional write of a manifest that
names them there. So of two runs that began from one manifest, one wins. Only then are the files
given their lasting places, and a second manifest names those. Each manifest is true for as long as
it is the current one, and any run can finish what a killed one committed.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from streampca import wording
from streampca.core.model.data import Model
from streampca.engine.observer import Observer
from streampca.errors import InputError, OutputBusyError, RunError, StreamPCAError
from streampca.findings import finding
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, MANIFEST, runs_in
from streampca.nightly.bucket import Bucket
from streampca.nightly.config import Config
from streampca.nightly.folder import Folder
from streampca.nightly.manifest import (
    COPY,
    FORMAT_VERSION,
    Manifest,
    ModelFile,
    ScoresFile,
    Unsettled,
)
from streampca.nightly.metrics import METRICS, metrics_of
from streampca.nightly.ownership import Owner
from streampca.nightly.scrubbing import without_secrets
from streampca.nightly.store import SCORES, OutputStore
from streampca.storage.places import is_url

_COMMITS_REMEMBERED = 16


class Home:
    """One run's view of the output that its config names."""

    def __init__(self, config: Config, observer: Observer) -> None:
        self._config, self._observer = config, observer
        self._token = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:12]}"
        output, shared = config.output, config.options.shared_scratch
        is_bucket = is_url(output)
        self.store: OutputStore = (
            Bucket(output, shared, self._token) if is_bucket else Folder(output, shared)
        )
        self.manifest = Manifest()
        self._stored = b""
        self._tag: str | None = None
        self._take(self.store.read_tagged(MANIFEST))
        self.owner = Owner.marked_in(self.store)
        if not (self.owner or self.manifest.run) and (foreign := self.store.foreign()):
            raise InputError(
                f"{self} holds {foreign[0]}, which no job wrote and a run would replace. Choose "
                "another output."
            )

    def __str__(self) -> str:
        return str(self.store)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the home for a run, with any killed run's commit completed."""
        with self.store.held():
            try:
                self._open()
                yield
            except (InputError, RunError):
                with suppress(InputError, RunError):  # it may have lost a file to the winner
                    if self._tag and self._current().commits != self.manifest.commits:
                        raise self._lost() from None
                raise

    def prepare(self) -> None:
        """Check that the store can take a commit, and mark it as this config's."""
        self.store.prepare()
        own, allowed = Owner.of(self._config, self.store), self._config.options.answers
        is_theirs = self.owner and self.owner.is_other_than(own, self.store)
        if self.owner != own and ("other-job" in allowed or not is_theirs):
            own.mark(self.store)
            self.owner = own

    def model(self) -> Model | None:
        """Load the current model, if there is any, and put its copy right."""
        if not (file := self.manifest.model):
            return None
        try:
            model = self.store.get_model(file.path)
        except InputError as error:
            raise InputError(
                f"{self}/{file.path}, the job's current model, is lost or damaged. Copy "
                f"{self}/{CURRENT_MODEL} there, or restore it from a backup."
            ) from error
        self.store.put_right(CURRENT_MODEL, file.path)
        return model

    def history(self) -> Iterator[dict[str, Any]]:
        """Yield the records of past runs, oldest first."""
        return runs_in((self.store.read(HISTORY) or b"").splitlines())

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a run's record to the history, and give its figures to a dashboard."""
        self.store.append(HISTORY, record)
        self.store.write(METRICS, metrics_of(record))

    def rewrite(self, path: str, change: Callable[[bytes], bytes]) -> bool:
        """Pass a small file through `change`, if it exists. Tell whether that altered it."""
        if not (found := self.store.read_tagged(path)) or (new := change(found[0])) == found[0]:
            return False
        if not self.store.write_if(path, new, found[1]):
            raise self._lost()
        return True

    def preserved(self, file: ScoresFile) -> ScoresFile:
        """Keep scores past the commit that replaces them."""
        aside = self.store.private(f"replaced/{self.manifest.run:06}-{quote(file.path, safe='=')}")
        self.store.copy(file.path, aside)
        return file.model_copy(update={"path": aside})

    def preserved_manifest(self) -> str:
        """Keep the current manifest for a rollback, and return the path of that copy."""
        path = self.store.private(f"runs/{self.manifest.run:06}.json")
        self.store.write(path, self._stored)
        return path

    def commit(
        self,
        manifest: Manifest,
        moves: Mapping[str, str] | None = None,
        record: Mapping[str, Any] | None = None,
        sums: Collection[str] | None = None,
    ) -> None:
        """Make a manifest current, and delete what only the last one needed.

        Parameters
        ----------
        moves
            The lasting place of each staged file that it names.
        record
            For the history.
        sums
            The keys of those to keep, or None to keep them all.
        """
        old, moves = self.manifest, dict(moves or {})
        paths = self.store.put_sums(self.sums, self.sums.keys() if sums is None else sums, old)
        commits = [*old.commits, self._token][-_COMMITS_REMEMBERED:]
        manifest = manifest.but(sums=paths, commits=commits, format_version=FORMAT_VERSION)
        kept = {*manifest.paths(), *moves.values()}
        retired = [path for path in old.paths() if path not in kept]
        left = Unsettled(moves=moves, retired=retired, record=dict(record or {}))
        self.store.expose(moves)
        if not self._swap(manifest.but(unsettled=left)):
            if self._current().commits.count(self._token) <= old.commits.count(self._token):
                raise self._lost()
            return  # since another run has built on it already
        try:
            if self._settle() and sums is not None:
                self.sums.keep_only(sums)
        except RunError as error:
            self._observer.note(finding("commit.untidy", cause=str(error)))

    def _take(self, found: tuple[bytes, str] | None) -> None:
        """Note the manifest that is current, unless it is the one that is known already."""
        if not found:
            self.manifest, self._tag = Manifest(), None
        elif found[1] != self._tag:
            self.manifest = Manifest.parsed(found[0], f"{self}/{MANIFEST}")
            self._stored, self._tag = found

    def _open(self) -> None:
        self._take(self.store.read_tagged(MANIFEST))  # again, now that it is held
        if not self._tag:
            self._restore()
        changes = without_secrets(self.manifest).items()
        if cleaned := [path for path, change in changes if self.rewrite(path, change)]:
            files = wording.some(cleaned, 3)
            self._observer.note(finding("stored-secret", output=self, files=files))
            self._take(self.store.read_tagged(MANIFEST))
        if left := self.manifest.unsettled:
            is_logged = not left.record or left.record in self.history()
            if left.moves or not is_logged:
                self._observer.note(finding("commit.completed"))
            if not self._settle(is_logged=is_logged, again=True):
                raise self._lost()
        self.sums = self.store.sums(self.manifest)
        # A bucket of format 2 has each file of scores where its run built it.
        scores = self.manifest.scores.items()
        moves = {file.path: lasting_path(name, file.path) for name, file in scores}
        if moves := {built: lasting for built, lasting in moves.items() if built != lasting}:
            absent = self.store.lacking(moves)
            found = {name: file for name, file in scores if file.path not in absent}
            moves = {file.path: moves[file.path] for file in found.values() if file.path in moves}
            self.commit(self.manifest.but(scores=found), moves)

    def _restore(self) -> None:
        """Put back a manifest that has been lost, or else doubt that the job is a new one."""
        if copy := self.store.read(COPY):
            if not self._swap(Manifest.parsed(copy, f"{self}/{COPY}")):
                raise self._lost()
            self._observer.note(finding("restored-manifest", output=self))
        elif any(run.get("status") == "published" for run in self.history()):
            note = finding("lost-manifest", output=self)
            self._observer.note(note, allowing=self._config.options.answers)

    def _swap(self, manifest: Manifest, with_a_copy: bool = False) -> bool:
        """Replace the manifest that this run knows, and tell whether the new one is current."""
        data, failure = manifest.as_bytes(), None
        if with_a_copy:
            self.store.write(COPY, data)
        try:
            self.store.write_if(MANIFEST, data, self._tag)
        except RunError as error:
            failure = error
        # A write whose answer was lost is sent again, and then fails on its own success.
        found = self.store.read_tagged(MANIFEST)
        if found and found[0] == data:
            self.manifest, (self._stored, self._tag) = manifest, found
            return True
        if failure and self._tag == (found and found[1]):
            raise failure
        return False

    def _settle(self, *, is_logged: bool = False, again: bool = False) -> bool:
        """Finish a commit, and tell whether no other run has done so first.

        `again` is whether an earlier run may have done some of it.
        """
        manifest, store = self.manifest, self.store
        left = manifest.unsettled
        assert left is not None
        assert manifest.model is not None
        store.remove(set(left.retired) - set(left.moves.values()))
        done = store.lacking(left.moves) if again else ()
        for built, lasting in left.moves.items():
            if built not in done:
                store.copy(built, lasting)

        def moved(file: ModelFile | ScoresFile) -> Any:
            path = left.moves.get(file.path)
            return file.model_copy(update={"path": path}) if path else file

        store.copy(moved(manifest.model).path, CURRENT_MODEL, may_link=False)
        if left.record and not is_logged:
            self.log(left.record)
        settled = manifest.but(
            model=moved(manifest.model),
            models=list(map(moved, manifest.models)),
            scores={name: moved(file) for name, file in manifest.scores.items()},
            unsettled=None,
        )
        if is_first := self._swap(settled, with_a_copy=True):
            store.remove(left.moves)
            store.sweep(settled)
        return is_first

    def _current(self) -> Manifest:
        return Manifest.parsed(self.store.read(MANIFEST) or b"", f"{self}/{MANIFEST}")

    def _lost(self) -> StreamPCAError:
        return OutputBusyError(
            f"Another run has committed to {self} meanwhile, so this one is dropped. Run the "
            "job again if its inputs have changed since."
        )


def lasting_path(name: str, path: str) -> str:
    """Return where the scores of the input `name` are published, given a file of them."""
    return f"{SCORES}/{name}.{path.rpartition('.')[2]}"
