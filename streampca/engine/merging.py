"""Pooling the moments of finished models, and solving again."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.model import Model, Origin
from streampca.core.moments import Moments, absorb
from streampca.core.solve import check_solvable, most_components, solve, solve_bytes
from streampca.engine.job import PathLike, load_model
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Plan
from streampca.engine.run import Outcome, model_notes
from streampca.engine.tiling import blas_thread_bytes
from streampca.errors import InputError
from streampca.options import SOLVING, Options, flag
from streampca.outputs.model_file import model_file_bytes, write_model
from streampca.outputs.publishing import Target, claim, writing
from streampca.sources import paths
from streampca.sources.places import Place


@dataclass(frozen=True)
class _Member:
    """What is checked of a model. Its large arrays are read only when its turn comes."""

    name: str
    source: Model | Place
    rows: int
    columns: tuple[int, bytes]
    options: dict[str, Any]
    inputs: tuple[Origin, ...]
    notes: tuple[str, ...]
    id: str

    @classmethod
    def of(cls, source: Model | Place, index: int) -> "_Member":
        held = isinstance(source, Model)
        model = source if isinstance(source, Model) else load_model(source, with_moments=False)
        return cls(
            name=f"model {index} of the list" if held else str(source),
            source=source,
            rows=model.rows,
            columns=(model.input_columns, model.column_index.tobytes()),
            options=dict(model.options),
            inputs=model.inputs,
            notes=tuple(note for note in model.notes if note not in model_notes(model)),
            id=model.id,
        )

    def moments(self) -> Moments:
        """With a Gram matrix that the caller may use up."""
        source = self.source
        moments = (source if isinstance(source, Model) else load_model(source)).moments
        if moments is None:
            raise InputError(f"{self.name} holds no moments to merge. Fit its data again.")
        return (
            replace(moments, gram=np.copy(moments.gram)) if isinstance(source, Model) else moments
        )


class Merge:
    def __init__(
        self,
        models: Sequence[Model | PathLike],
        output: PathLike | None,
        options: Options,
        baseline_bytes: int,
    ) -> None:
        """Checks and plans. Options that are not given are those of the models."""
        sources = [
            source
            for model in models
            for source in ([model] if isinstance(model, Model) else paths.expand(model))
        ]
        if not sources:
            raise InputError("merge needs at least one model. Give some.")
        members = [_Member.of(source, index) for index, source in enumerate(sources)]
        self._members = _in_shard_order(members)
        _check_columns(members)
        _check_no_overlap(members)
        self._options = options = _inherited(options, members)
        self._target = None if output is None else Target.of(output)
        if self._target:
            self._target.check_writable()
            files = {source.address for source in sources if isinstance(source, Place)}
            data = {origin.path for member in members for origin in member.inputs}
            Target.check_apart([self._target], files | data)

        self.name = f"The merge of {wording.count(len(members), 'model')}"
        self.rows, self.columns = sum(member.rows for member in members), members[0].columns[0]
        check_solvable(self.rows, self.columns, options, self.name)
        budget = Budget.measure(options, baseline_bytes)
        # Beside the running total: the next model with its components, or the solve.
        working = max(16 * self.columns**2, solve_bytes(self.rows, self.columns, options))
        peak = budget.spent_bytes + 8 * self.columns**2 + working + blas_thread_bytes(self.columns)
        if peak > budget.limit_bytes:
            raise budget.refusal(self.name, peak, "")
        components = most_components(self.rows, self.columns, options)
        self.plan = Plan(
            budget=budget,
            n_components=components,
            solve_peak_bytes=peak,
            model_bytes=model_file_bytes(self.columns, components) * bool(self._target),
        )

    def run(self, observer: Observer) -> Outcome:
        started, target = time.perf_counter(), self._target
        with ExitStack() as exits:
            if target:
                work = exits.enter_context(claim(target))
                target.check_replaceable(self._options.overwrite)
            model = self._solve(observer)
            if target:
                with writing(target):
                    write_model(model, target.staged(work))
                target.publish(work)
        for note in model.notes:
            observer.warn(note)
        seconds = time.perf_counter() - started
        output = str(target) if target else None
        return Outcome(model, self.plan, model.rows, model_output=output, seconds=seconds)

    def _solve(self, observer: Observer) -> Model:
        members = self._members
        moments = members[0].moments()
        for member in members[1:]:
            moments = absorb(moments, member.moments())
        with observer.uninterruptible(moments.columns):
            model = solve(moments, self._options, self.name)
        options = dict(model.options)
        if len(datasets := {member.options.get("dataset") for member in members} - {None}) == 1:
            options["dataset"] = datasets.pop()
        notes = dict.fromkeys(note for member in members for note in member.notes)
        inputs = tuple(origin for member in members for origin in member.inputs)
        return replace(model, options=options, inputs=inputs, notes=(*notes, *model_notes(model)))


def _inherited(options: Options, members: list[_Member]) -> Options:
    inherited = {}
    for name in set(SOLVING) - options.model_fields_set:
        values = {member.options[name] for member in members}
        if len(values) == 1:
            inherited[name] = values.pop()
        elif name != "n_components":  # whose default, every component, loses nothing
            raise InputError(f"The models differ in {flag(name)}. Say which the merge should use.")
    return options.model_copy(update=inherited)


def _check_columns(members: list[_Member]) -> None:
    first = members[0]
    for member in members:
        if member.columns[0] != first.columns[0]:
            raise InputError(
                f"{member.name} has {wording.count(member.columns[0], 'column')}, but "
                f"{first.name} has {first.columns[0]:,}. Merge only models of the same columns."
            )
        if member.columns != first.columns:
            raise InputError(
                f"{member.name} and {first.name} left out different columns as missing. Merge "
                "only models of the same columns."
            )


def _in_shard_order(members: list[_Member]) -> list[_Member]:
    """Check that each sharded job is whole, and sort its shards, so that their order is moot."""
    jobs: dict[tuple[str, int] | int, list[_Member]] = defaultdict(list)
    for position, member in enumerate(members):
        shard = member.options.get("shard")
        jobs[(shard["job"], shard["count"]) if shard else position].append(member)
    for key, shards in jobs.items():
        if isinstance(key, tuple):
            shards.sort(key=lambda member: member.options["shard"]["index"])
            _check_shards(shards, key[1])
    return [member for shards in jobs.values() for member in shards]


def _check_shards(shards: list[_Member], count: int) -> None:
    seen = Counter(member.options["shard"]["index"] for member in shards)
    faults = []
    if missing := [f"{index}/{count}" for index in range(count) if index not in seen]:
        faults.append(f"missing: {wording.some(missing, 50)}")
    if twice := [f"{index}/{count}" for index, times in seen.items() if times > 1]:
        faults.append(f"given twice: {wording.some(twice, 50)}")
    if faults:
        raise InputError(
            f"{shards[0].name} is one of {count} shards ({'; '.join(faults)}). Give each shard "
            "exactly once."
        )
    versions: dict[tuple[str, str | None], str] = {}
    for origin in (origin for member in shards for origin in member.inputs):
        if (
            versions.setdefault((origin.path, origin.dataset), origin.fingerprint)
            != origin.fingerprint
        ):
            raise InputError(f"{origin.path} changed between the shards. Fit them all again.")


def _check_no_overlap(members: list[_Member]) -> None:
    ranges: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for index, member in enumerate(members):
        for origin in set(member.inputs):
            if origin.stop > origin.start:
                ranges[origin.path + (origin.dataset or "")].append(
                    (origin.start, origin.stop, index)
                )
    for array, spans in ranges.items():
        for (_, stop, one), (start, later_stop, other) in pairwise(sorted(spans)):
            if start < stop:
                raise InputError(
                    f"{members[one].name} and {members[other].name} both cover rows {start} to "
                    f"{min(stop, later_stop) - 1} of {array}, which would count twice. "
                    "Leave one out."
                )
    # The same rows under another path, or from memory, show as the very same model.
    first_seen: dict[tuple[str, int], _Member] = {}
    for member in members:
        if (twin := first_seen.setdefault((member.id, member.rows), member)) is not member:
            raise InputError(
                f"{twin.name} and {member.name} are the same model, so their rows would count "
                "twice. Leave one out."
            )
