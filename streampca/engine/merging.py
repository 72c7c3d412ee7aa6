"""Pooling the moments of finished models, and solving again."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.model import Model, Origin
from streampca.core.moments import Moments, absorb
from streampca.core.solve import check_solvable, most_components, solve, solve_bytes
from streampca.engine.job import PathLike, load_model, model_target_named
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Plan
from streampca.engine.results import Outcome, model_notes, with_provenance
from streampca.engine.tiling import blas_thread_bytes
from streampca.errors import InputError
from streampca.options import SOLVING, Options, flag
from streampca.outputs.model_file import model_file_bytes, publish_model
from streampca.outputs.target import check_apart
from streampca.sources import paths
from streampca.sources.places import Place

Mergeable = Model | Moments | PathLike


@dataclass(frozen=True)
class _Member:
    """What is checked of a model. Its large arrays are read only when its turn comes."""

    name: str
    source: Model | Moments | Place
    rows: int
    columns: tuple[int, bytes]  # how many, and which are used
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Model | Moments | Place, index: int) -> "_Member":
        if isinstance(source, Moments):
            used = np.flatnonzero(source.gaps == 0).astype(np.int64)
            return cls("the moments", source, source.count, (source.columns, used.tobytes()))
        model = source if isinstance(source, Model) else load_model(source, with_moments=False)
        return cls(
            name=str(source) if isinstance(source, Place) else f"model {index} of the list",
            source=source,
            rows=model.rows,
            columns=(model.input_columns, model.column_index.tobytes()),
            options=model.options,
            inputs=model.inputs,
            notes=tuple(note for note in model.notes if note not in model_notes(model)),
        )

    def moments(self, *, to_use_up: bool) -> Moments:
        source = load_model(self.source) if isinstance(self.source, Place) else self.source
        moments = source.moments if isinstance(source, Model) else source
        if moments is None:
            raise InputError(f"{self.name} holds no moments to merge. Fit its data again.")
        if to_use_up and source is self.source:  # the caller's own
            return replace(moments, gram=np.copy(moments.gram))
        return moments


class Merge:
    def __init__(
        self,
        models: Sequence[Mergeable],
        output: PathLike | None,
        options: Options,
        baseline_bytes: int,
    ) -> None:
        """Checks and plans. Options that are not given are those of the models."""
        sources: list[Model | Moments | Place] = []
        for model in models:
            sources += [model] if isinstance(model, Model | Moments) else paths.expand(model)
        if not sources:
            raise InputError("merge needs at least one model. Give some.")
        members = [_Member.of(source, index) for index, source in enumerate(sources)]
        self._members = _in_shard_order(members)
        _check_columns(members)
        _check_no_overlap(members)
        self._options = options = _inherited(options, members)
        self._target = model_target_named(output)
        targets = [self._target] if self._target else []
        for target in targets:
            target.check_writable()
        files = {source.address for source in sources if isinstance(source, Place)}
        check_apart(targets, files | {origin.path for each in members for origin in each.inputs})

        self.name = "The merged data" if members[1:] else f"The data of {members[0].name}"
        self.rows, self.columns = sum(member.rows for member in members), members[0].columns[0]
        check_solvable(self.rows, self.columns, options, self.name)
        budget = Budget.measure(options, baseline_bytes, targets)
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
            model_bytes=model_file_bytes(self.columns, components) * len(targets),
        )

    def run(self, observer: Observer) -> Outcome:
        started, target = time.perf_counter(), self._target
        make = partial(self._solve, observer)
        model = publish_model(make, target, overwrite=self._options.overwrite) if target else make()
        for note in model.notes:
            observer.warn(note)
        seconds = time.perf_counter() - started
        output = str(target) if target else None
        return Outcome(model, self.plan, model.rows, model_output=output, seconds=seconds)

    def _solve(self, observer: Observer) -> Model:
        moments = self._pooled()
        with observer.uninterruptible(moments.columns):
            model = solve(moments, self._options, self.name)
        inputs = (origin for member in self._members for origin in member.inputs)
        notes = (note for member in self._members for note in member.notes)
        return with_provenance(model, inputs, notes, {})

    def _pooled(self) -> Moments:
        total = None
        first_seen: dict[tuple[int, int], _Member] = {}
        for member in self._members:
            moments = member.moments(to_use_up=total is not None)
            # The same rows under another path, or from memory, show as the very same sums.
            sums = moments.count, hash(moments.shift.tobytes() + moments.gram.diagonal().tobytes())
            twin = first_seen.setdefault(sums, member)
            if twin is not member and "shard" not in member.options:
                raise InputError(
                    f"{twin.name} and {member.name} were fitted on the same rows, which would "
                    "count twice. Leave one out."
                )
            total = moments if total is None else absorb(total, moments)
        assert total is not None
        return total


def _inherited(options: Options, members: list[_Member]) -> Options:
    inherited = {}
    for name in set(SOLVING) - options.model_fields_set:
        values = {member.options[name] for member in members if member.options}
        if len(values) == 1:
            inherited[name] = values.pop()
        elif values and name != "n_components":  # whose default, every component, loses nothing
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
    for member in shards:
        if member.options["shard"]["version"] != shards[0].options["shard"]["version"]:
            raise InputError(
                f"An input changed between the fits of {shards[0].name} and {member.name}, so "
                "the shards do not make a whole. Fit them all again."
            )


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
