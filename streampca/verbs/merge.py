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
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model, Origin
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.moments import Moments, absorb
from streampca.core.solve.covariance import solve, solve_bytes
from streampca.core.solve.scaling import check_solvable, most_components
from streampca.engine.budget import Budget
from streampca.engine.models import load_model
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import Plan
from streampca.engine.request import PathLike, model_target_named
from streampca.errors import InputError
from streampca.formats.catalog import dataset_notes
from streampca.options.parsing import flag
from streampca.options.table import RECORDED, SOLVING, Options
from streampca.outputs.model_file import publish_model
from streampca.storage import paths
from streampca.storage.places import Place
from streampca.storage.targets.target import check_apart
from streampca.verbs.outcome import Outcome, model_notes, with_provenance

_AGREED = (*RECORDED, "surveyed", "normalized_columns", "ranked_by")

Mergeable = Model | Moments | PathLike


@dataclass(frozen=True)
class _Operand:
    """What is checked of a model. Its large arrays are read only when its turn comes."""

    name: str
    source: Model | Moments | Place
    rows: int
    columns: Columns
    used: bytes
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    rows_masked: int = 0
    steps_digest: str = NO_STEPS.digest()

    @classmethod
    def of(cls, source: Model | Moments | Place, index: int) -> "_Operand":
        if isinstance(source, Moments):
            used = source.used.astype(np.int64).tobytes()
            return cls("the moments", source, source.count, Columns(source.columns), used)
        model = source if isinstance(source, Model) else load_model(source, with_moments=False)
        name = str(source) if isinstance(source, Place) else f"model {index} of the list"
        if (route := model.options.get("route", "covariance")) != "covariance":
            raise InputError(
                f"{name} holds no moments to merge, because the {route} route makes none. Fit all "
                "the inputs in one job, or with --shard, which always keeps moments."
            )
        return cls(
            name=name,
            source=source,
            rows=model.rows,
            columns=model.selection,
            used=model.used.astype(np.int64).tobytes(),
            rows_masked=model.rows_masked,
            steps_digest=model.steps.digest(),
            options=model.options,
            inputs=model.inputs,
            notes=tuple(note for note in model.notes if note not in model_notes(model)),
        )

    def steps(self) -> Steps:
        source = self.source
        source = load_model(source, with_moments=False) if isinstance(source, Place) else source
        return source.steps if isinstance(source, Model) else NO_STEPS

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
        members = [_Operand.of(source, index) for index, source in enumerate(sources)]
        self._members = _in_shard_order(members)
        _check_gaps(members)
        _check_steps(members, options)
        self._selection = _common_columns(members)
        _check_no_overlap(members)
        self._options = options = _inherited(options, members)
        self._target = model_target_named(output)
        targets = [self._target] if self._target else []
        for target in targets:
            target.check_writable()
        files = {source.address for source in sources if isinstance(source, Place)}
        check_apart(targets, files | {origin.path for each in members for origin in each.inputs})
        if self._target and options.dry_run:
            self._target.check_replaceable(options.overwrite)

        self.name = "The merged data" if members[1:] else f"The data of {members[0].name}"
        self.rows, self.columns = sum(member.rows for member in members), len(self._selection)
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
            route="covariance",
            n_components=components,
            solve_peak_bytes=peak,
            model_bytes=8 * self.columns * (self.columns + components + 8) * len(targets),
        )

    def run(self, observer: Observer) -> Outcome:
        started, target = time.perf_counter(), self._target
        make = partial(self._solve, observer)
        model = publish_model(make, target, overwrite=self._options.overwrite) if target else make()
        for note in model.notes:
            observer.warn(note)
        seconds = time.perf_counter() - started
        output = str(target) if target else None
        return Outcome.of(model, self.plan, model_output=output, seconds=seconds)

    def _solve(self, observer: Observer) -> Model:
        moments = self._pooled()
        with observer.uninterruptible(moments.columns):
            model = solve(
                moments, self._options, self.name, self._selection, self._members[0].steps()
            )
        model = replace(model, rows_masked=sum(member.rows_masked for member in self._members))
        inputs = (origin for member in self._members for origin in member.inputs)
        notes = [note for member in self._members for note in member.notes]
        notes += dataset_notes(member.options.get("dataset") for member in self._members)
        first, *others = (member.options for member in self._members)
        names = [name for name in _AGREED if name in first]
        agreed = {
            name: first[name]
            for name in names
            if all(each.get(name) == first[name] for each in others)
        }
        return with_provenance(model, inputs, notes, agreed)

    def _pooled(self) -> Moments:
        total = None
        first_seen: dict[tuple[int, int], _Operand] = {}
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


def _inherited(options: Options, members: list[_Operand]) -> Options:
    inherited = {}
    for name in set(SOLVING) - options.given_names:
        values = {member.options[name] for member in members if member.options}
        if len(values) == 1:
            inherited[name] = values.pop()
        elif values and name != "n_components":  # whose default, every component, loses nothing
            raise InputError(f"The models differ in {flag(name)}. Say which the merge should use.")
    return options.updated(inherited)


def _check_gaps(members: list[_Operand]) -> None:
    first = members[0]
    for member in members:
        one, other = (each.options.get("missing", "error") for each in (first, member))
        if one != other:
            raise InputError(
                f"{first.name} was fitted with --missing {one}, and {member.name} with --missing "
                f"{other}. Fit them alike."
            )
        if member.options.get("surveyed") != first.options.get("surveyed"):
            raise InputError(
                f"{first.name} and {member.name} did not fill their gaps with the same means, so "
                "merging them would be inexact. Fit all the inputs in one job, or with --shard."
            )


def _check_steps(members: list[_Operand], options: Options) -> None:
    first = members[0]
    for member in members:
        if member.steps_digest != first.steps_digest:
            names = [n for n in RECORDED if member.options.get(n) != first.options.get(n)]
            how = (
                f"differ in {flag(names[0])}"
                if names
                else "each learnt their steps from their own rows"
            )
            raise InputError(
                f"{first.name} and {member.name} {how}, so their rows were not prepared alike. Fit "
                "all the inputs in one job, or with --shard."
            )
    given = options.given(("standardize", "center", "ddof")) if "clip" in first.options else {}
    for name in (name for name, value in given.items() if value != first.options[name]):
        raise InputError(
            f"The rows of {first.name} were clipped, at limits that depend on {flag(name)}. Keep "
            "that as it is, or fit the data again."
        )


def _common_columns(members: list[_Operand]) -> Columns:
    """With the names, and the grid, of the first that has any."""
    first, common = members[0], members[0].columns
    for member in members:
        own = member.columns
        if len(own) != len(common):
            fault = f"has {wording.count(len(own), 'column')}, but {first.name} has {len(common):,}"
        elif own.names and common.names and own.names != common.names:
            at = next(at for at, name in enumerate(own.names) if name != common.names[at])
            fault = f"has the column {own.label(at)} where an earlier model has {common.label(at)}"
        elif (
            not (own.names and common.names)
            and own.total == common.total
            and (own.places != common.places).any()
        ):
            fault = f"and {first.name} were fitted on different selections of columns"
        elif not _weighted_alike(own, common):
            fault = f"and {first.name} differ in their --column-weights"
        elif own.grid and common.grid and (difference := common.grid.difference(own.grid)):
            fault = f"is on another grid than an earlier model: {difference}"
        elif member.used != first.used and member.options.get("missing", "error") == "error":
            fault = f"and {first.name} left out different columns as missing"
        else:
            grid = common.grid or (own.grid if own.total == common.total else None)
            common = replace(common, names=common.names or own.names, grid=grid)
            continue
        raise InputError(
            f"{member.name} {fault}. Merge only models of the same columns, in one order."
        )
    return common


def _weighted_alike(one: Columns, other: Columns) -> bool:
    if one.weights is None or other.weights is None:
        return one.weights is other.weights
    return bool(np.allclose(one.weights, other.weights, rtol=1e-6, atol=0, equal_nan=True))


def _in_shard_order(members: list[_Operand]) -> list[_Operand]:
    """Check that each sharded job is whole, and sort its shards, so that their order is moot."""
    jobs: dict[tuple[str, int] | int, list[_Operand]] = defaultdict(list)
    for position, member in enumerate(members):
        shard = member.options.get("shard")
        jobs[(shard["job"], shard["count"]) if shard else position].append(member)
    for key, shards in jobs.items():
        if isinstance(key, tuple):
            shards.sort(key=lambda member: member.options["shard"]["index"])
            _check_shards(shards, key[1])
    return [member for shards in jobs.values() for member in shards]


def _check_shards(shards: list[_Operand], count: int) -> None:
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


def _check_no_overlap(members: list[_Operand]) -> None:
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
