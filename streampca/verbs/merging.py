"""The verb `merge`, which pools the moments of finished models and solves again.

Models can be merged only if their rows are distinct, and were read and prepared alike.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product, starmap
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.notes import dataset_notes, units_notes
from streampca.bind.spec import file_groups
from streampca.core.arrays import Array, zeros
from streampca.core.labels.columns import Columns, other_labels, shared_attributes
from streampca.core.labels.conditions import are_disjoint
from streampca.core.labels.periods import Period, periods_among, periods_as_options
from streampca.core.model.data import InputRecord, Model, Origin, predates_doubts
from streampca.core.needs import check_needs, parts_of
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.moments import Moments, absorb_any
from streampca.core.reductions.regression import JOINTLY, JointMoments
from streampca.core.solve.covariance import scaling_of, solve, solve_bytes
from streampca.core.solve.scaling import check_solvable, most_components
from streampca.engine.checkpoint import State
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Plan
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.fitting.fit import finished, finishing_bytes
from streampca.fitting.provenance import Provenance, model_notes, with_answers
from streampca.fitting.routes import solve_memory
from streampca.io.writers.model_file import load_model, load_moments, publish_model
from streampca.options.parsing import flag
from streampca.options.readers import Condition, PathLike
from streampca.options.table import RECORDED, SOLVING, Options
from streampca.storage import paths
from streampca.storage.places import Place
from streampca.verbs.job import Caller, DryRun, Outcome, Outputs, model_target_named

_FEWEST_COMPARED = 10  # rows, since fewer can have the same sums by chance
_MOST_SKETCHED = 16  # groups of columns
_MOST_ROUNDING = 3e-3  # of a value in another format, as a share of its column's spread


@dataclass(frozen=True)
class Operand:
    """What is checked of one model. Its moments are read only when its turn comes."""

    name: str
    source: Model | Moments | Place
    rows: int
    columns: Columns
    used: bytes
    model_id: str = ""  # by which its file is known again
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    answers: frozenset[str] = frozenset()
    rows_masked: int = 0
    old_version: str | None = None  # of streampca, if the model still reads its inputs as that did
    steps_digest: str = NO_STEPS.digest()  # of those that came before the sums
    is_joint: bool = False  # whether its moments take in covariates
    file_groups: tuple[str, ...] = ()  # the values of the label `file` among those
    order: Array | None = None  # in which to take its columns, if that is not their own

    @classmethod
    def of(cls, source: Model | Moments | Place, index: int) -> "Operand":
        if isinstance(source, Moments):
            used = source.used.astype(np.int64).tobytes()
            columns, is_joint = Columns(source.columns), isinstance(source, JointMoments)
            return cls("the moments", source, source.count, columns, used, is_joint=is_joint)
        model = source if isinstance(source, Model) else load_model(source, with_moments=False)
        name = str(source) if isinstance(source, Place) else f"model {index} of the list"
        if (route := model.options.get("route", "covariance")) != "covariance":
            raise InputError(
                f"{name} holds no moments to merge, because the {route} route makes none. Fit all "
                "the inputs in one job, or with --shard, which always keeps moments."
            )
        if model.options.get("missing") == "em":
            raise InputError(
                f"{name} cannot be merged, because --missing em filled its gaps by its own "
                "components. Fit all the inputs in one job."
            )
        is_joint = model.options.get("regressed") == JOINTLY
        return cls(
            name=name,
            source=source,
            model_id=model.id if isinstance(source, Place) else "",
            rows=model.rows,
            columns=model.selection,
            used=model.used.astype(np.int64).tobytes(),
            rows_masked=model.rows_masked,
            old_version=model.version if predates_doubts(model) else None,
            steps_digest=(model.steps.without(RegressOut) if is_joint else model.steps).digest(),
            is_joint=is_joint,
            file_groups=file_groups(model) if is_joint else (),
            options=model.options,
            inputs=model.inputs,
            answers=frozenset(model.options.get("allow", ())),
            notes=tuple(note for note in model.notes if note not in model_notes(model)),
        )

    @cached_property
    def periods(self) -> list[Period]:
        return periods_among(self.options)

    @property
    def has_old_rows(self) -> bool:
        """Whether 0.1 read any of its rows."""
        return bool(self.old_version or InputRecord.among(self.options).oldest_revision)

    def steps(self) -> Steps:
        source = self.source
        source = load_model(source, with_moments=False) if isinstance(source, Place) else source
        return source.steps if isinstance(source, Model) else NO_STEPS

    def moments(self, *, to_use_up: bool) -> Moments:
        if isinstance(source := self.source, Place):
            moments = load_moments(source, self.model_id, len(self.columns))
        else:
            moments = source.moments if isinstance(source, Model) else source
        if moments is None:
            raise InputError(
                f"{self.name} holds no moments to merge. Give a copy that has them, or fit again."
            )
        if self.order is not None:
            return _reordered(moments, self.order)
        if to_use_up and not isinstance(source, Place):  # the caller's own
            return replace(moments, gram=np.copy(moments.gram))
        return moments


def in_one_order(operands: list[Operand]) -> list[Operand]:
    """Put the columns of each model in the order of the first that has names, if it has those."""
    names = next((each.columns.names for each in operands if each.columns.names), ())

    def ordered(operand: Operand) -> Operand:
        own = operand.columns
        places = {name: at for at, name in enumerate(own.names or ())}
        is_permuted = len(places) == len(own) == len(names) and places.keys() == set(names)
        if not is_permuted or own.names == names:
            return operand
        order = np.array([places[name] for name in names])
        used = np.flatnonzero(np.isin(order, np.frombuffer(operand.used, np.int64)))
        weights = None if own.weights is None else own.weights[order]
        columns = replace(own, names=names, weights=weights, grid=None, ids=None)
        columns = replace(columns, alleles=own.alleles and tuple(own.alleles[at] for at in order))
        return replace(operand, columns=columns, used=used.astype(np.int64).tobytes(), order=order)

    return list(map(ordered, operands))


def _reordered(moments: Moments, order: Array) -> Moments:
    """Return the moments with their columns in `order`. It takes no more than a second matrix."""
    gram, stored = zeros(moments.gram.shape), moments.gram
    for row, old in enumerate(order):  # just one of the two entries is in the upper triangle
        later = order[row:]
        gram[row, row:] = stored[np.minimum(old, later), np.maximum(old, later)]
    vectors = {name: getattr(moments, name)[order] for name in ("shift", "remainder", "gaps")}
    if isinstance(moments, JointMoments):
        vectors["cross"] = moments.cross[:, order]
    return replace(moments, gram=gram, **vectors)


def check_mergeable(operands: list[Operand], options: Options) -> Columns:
    """Refuse models whose moments must not be pooled, and return the columns that they share."""
    _check_gaps(operands)
    _check_steps(operands, options)
    _check_file_groups(operands)
    return _common_columns(operands)


def with_inherited(options: Options, operands: list[Operand]) -> Options:
    """Fill in the options of the solve that are not given, from the models."""
    inherited = {}
    for name in set(SOLVING) - options.given_names:
        default = getattr(Options, name)
        values = {each.options.get(name, default) for each in operands if each.options}
        if len(values) == 1:
            inherited[name] = values.pop()
        elif values and name != "n_components":  # whose default, every component, loses nothing
            raise InputError(f"The models differ in {flag(name)}. Say which the merge should use.")
    if operands[0].options.get("normalize") != "binomial":
        return options.updated(inherited)
    options = options.updated(inherited | {"normalize": "binomial"})  # which the solve applies
    check_needs(parts_of(options, pooled=False))
    return options


def _check_gaps(operands: list[Operand]) -> None:
    first = operands[0]
    for operand in operands:
        one, other = (each.options.get("missing", "error") for each in (first, operand))
        if one != other:
            raise InputError(
                f"{first.name} was fitted with --missing {one}, and {operand.name} with --missing "
                f"{other}. Fit them alike."
            )
        if operand.options.get("surveyed") != first.options.get("surveyed"):
            raise InputError(
                f"{first.name} and {operand.name} did not fill their gaps with the same means, so "
                "merging them would be inexact. Fit all the inputs in one job, or with --shard."
            )


def _check_steps(operands: list[Operand], options: Options) -> None:
    first = operands[0]
    for operand in operands:
        ways = {(e.steps_digest, e.is_joint, e.options.get("normalize")) for e in (first, operand)}
        if len(ways) > 1:
            names = [n for n in RECORDED if operand.options.get(n) != first.options.get(n)]
            how = (
                f"differ in {flag(names[0])}"
                if names
                else "each learnt their steps from their own rows"
            )
            raise InputError(
                f"{first.name} and {operand.name} {how}, so their rows were not prepared alike. "
                "Fit all the inputs in one job, or with --shard."
            )
    given = options.given(("standardize", "center", "ddof")) if "clip" in first.options else {}
    for name in (name for name, value in given.items() if value != first.options[name]):
        raise InputError(
            f"The rows of {first.name} were clipped, at limits that depend on {flag(name)}. Keep "
            "that as it is, or fit the data again."
        )


def _check_file_groups(operands: list[Operand]) -> None:
    """Refuse to pool the groups of different inputs that happen to have one label `file`."""
    first_seen: dict[str, tuple[Operand, set[str]]] = {}
    for operand in operands:
        paths = {origin.path for origin in operand.inputs}
        for group in operand.file_groups if "shard" not in operand.options else ():
            earlier, earlier_paths = first_seen.setdefault(group, (operand, paths))
            is_same_file = any(group in path for path in paths & earlier_paths)
            is_by_path = any(group in path for path in paths) or not any(paths)
            if earlier is not operand and is_by_path and not is_same_file:
                raise InputError(
                    f"{earlier.name} and {operand.name} each have an input of their own with the "
                    f"label {group!r} for --regress-out file, and those would become one group. "
                    "Fit all the inputs in one job, or with --shard."
                )


def span_notes(operands: list[Operand]) -> list[Finding]:
    """Warn of models whose rows were normalised, or measured, over different columns."""
    notes = []
    records = [(InputRecord.among(each.options), each.name) for each in reversed(operands)]
    normalised = {record.normalized_columns: name for record, name in records}
    measured = {record.measured_columns: name for record, name in records}
    for owners, done in ((normalised, "normalised"), (measured, "measured")):
        spelt = [f"{count:,} for {name}" for count, name in owners.items() if count]
        note = finding("row-totals.merged", done=done, counts=wording.some(spelt))
        notes += [note] if spelt[1:] else []
    return notes


def revision_notes(operands: list[Operand]) -> list[Finding]:
    """Doubt rows that 0.1 read, beside rows of a kind that it read otherwise."""
    old = [each.name for each in operands if each.has_old_rows]
    new = [each.name for each in operands if InputRecord.among(each.options).revised]
    return [finding("old-reading", old=wording.some(old, 3), new=new[0])] if old and new else []


def _common_columns(operands: list[Operand]) -> Columns:
    """Return the models' columns, with the names and the grid of the first that has any."""
    first, common = operands[0], operands[0].columns
    for operand in operands:
        own = operand.columns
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
        elif own.alleles and common.alleles and own.alleles != common.alleles:
            fault = f"and {first.name} count different alleles"
        elif not _weighted_alike(own, common):
            fault = f"and {first.name} differ in their --column-weights"
        elif difference := _grid_difference(common, own):
            fault = f"is on another grid than an earlier model: {difference}"
        elif operand.used != first.used and operand.options.get("missing", "error") == "error":
            fault = f"and {first.name} left out different columns as missing"
        else:
            grid = common.grid or (own.grid if own.total == common.total else None)
            common = replace(
                common, names=common.names or own.names, grid=grid, units=common.units or own.units
            )
            if own.attributes:
                common = replace(common, attributes=shared_attributes([common, own]))
            continue
        raise InputError(f"{operand.name} {fault}. Merge only models of the same columns.")
    return common


def _grid_difference(ours: Columns, theirs: Columns) -> str | None:
    """Say how two grids differ, unless that is just for `coordinate_notes` to doubt."""
    if not (ours.grid and theirs.grid):
        return None
    is_doubted = ours.grid.only_relabels(theirs.grid) and other_labels(ours, theirs)
    return None if is_doubted else ours.grid.difference(theirs.grid)


def coordinate_notes(operands: list[Operand]) -> list[Finding]:
    """Doubt models whose columns lie at other points of an axis, or at another level."""
    first = next((each for each in operands if each.columns.grid), operands[0])
    return [
        finding("coordinates", inputs=each.name, theirs=labels[0], ours=labels[1], owner=first.name)
        for each in operands
        if (labels := other_labels(first.columns, each.columns))
    ]


def _weighted_alike(one: Columns, other: Columns) -> bool:
    if one.weights is None or other.weights is None:
        return one.weights is other.weights
    return bool(np.allclose(one.weights, other.weights, rtol=1e-6, atol=0, equal_nan=True))


def in_shard_order(operands: list[Operand]) -> list[Operand]:
    """Check that each sharded job is whole, and sort its shards, so that their order is moot."""
    jobs: dict[tuple[str, int] | int, list[Operand]] = defaultdict(list)
    for position, operand in enumerate(operands):
        shard = operand.options.get("shard")
        jobs[(shard["job"], shard["count"]) if shard else position].append(operand)
    for key, shards in jobs.items():
        if isinstance(key, tuple):
            shards.sort(key=lambda operand: operand.options["shard"]["index"])
            _check_shards(shards, key[1])
    return [operand for shards in jobs.values() for operand in shards]


def _check_shards(shards: list[Operand], count: int) -> None:
    seen = Counter(operand.options["shard"]["index"] for operand in shards)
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
    for operand in shards:
        if operand.options["shard"]["version"] != shards[0].options["shard"]["version"]:
            raise InputError(
                f"An input changed between the fits of {shards[0].name} and {operand.name}, so "
                "the shards do not make a whole. Fit them all again."
            )


def overlap_notes(operands: list[Operand]) -> list[Finding]:
    """Refuse models that cover the same rows, and doubt those whose conditions leave that open."""
    notes = []
    ranges: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for index, operand in enumerate(operands):
        for origin in set(operand.inputs):
            if origin.stop > origin.start:
                ranges[origin.path + (origin.dataset or "")].append(
                    (origin.start, origin.stop, index)
                )
    on_columns = _on_columns(operands)
    for array, spans in ranges.items():
        for one, other, start, stop in _overlaps(spans):
            if _exclude_each_other(operands[one], operands[other], on_columns):
                continue
            conditions = [set(operands[at].options.get("where", ())) for at in (one, other)]
            if set.symmetric_difference(*conditions) - on_columns:
                names = {"one": operands[one].name, "other": operands[other].name}
                notes.append(finding("repeats.merged", **names, input=array))
            else:
                raise InputError(
                    f"{operands[one].name} and {operands[other].name} both cover rows {start} to "
                    f"{stop - 1} of {array}, which would count twice. "
                    "Leave one out."
                )
    return notes


def period_notes(operands: list[Operand]) -> list[Finding]:
    """Doubt models whose periods of one series clash."""
    # The members of an ensemble count as one, since there may be thousands.
    owned = list({period: each for each in reversed(operands) for period in each.periods}.items())
    spans = ((period.first, period.last + 1, at) for at, (period, _) in enumerate(owned))
    pairs = {}
    for earlier, later, *_ in _overlaps(spans):
        (ours, one), (theirs, other) = owned[earlier], owned[later]
        if ours.series == theirs.series and ours.clashes_with(theirs):
            pairs[one.name, other.name] = one, other
    on_columns = _on_columns(operands)
    return [
        finding("repeats.periods", one=one.name, other=other.name)
        for one, other in pairs.values()
        if not _exclude_each_other(one, other, on_columns)
    ]


def _exclude_each_other(one: Operand, other: Operand, on_columns: set[str]) -> bool:
    """Tell whether no row can meet the conditions of both models."""
    ours, theirs = (
        map(Condition.parsed, set(each.options.get("where", ())) - on_columns)
        for each in (one, other)
    )
    return any(starmap(are_disjoint, product(ours, theirs)))


def _overlaps(spans: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int, int]]:
    """Yield the owners of any two spans (start, stop, owner) that overlap, and the rows shared."""
    reaching: list[tuple[int, int]] = []
    for start, stop, owner in sorted(spans):
        reaching = [each for each in reaching if each[0] > start]
        yield from ((earlier, owner, start, min(stop, end)) for end, earlier in reaching)
        reaching.append((stop, owner))


def _on_columns(operands: list[Operand]) -> set[str]:
    return {text for each in operands for text in InputRecord.among(each.options).column_conditions}


# The merged model keeps these of its operands' options, where they all agree.
_AGREED = (
    *RECORDED,
    "surveyed",
    "normalized_columns",
    "measured_columns",
    "carried",
    "ranked_by",
    "column_conditions",
    "turned_table",
)


def merge(
    models: Sequence[Model | Moments | PathLike],
    output: PathLike | None,
    options: Options,
    caller: Caller,
) -> Outcome | DryRun:
    """Make the model of all the rows behind `models`. Options not given are those of the models."""
    sources: list[Model | Moments | Place] = []
    for each in models:
        sources += [each] if isinstance(each, Model | Moments) else paths.expand(each)
    if not sources:
        raise InputError("merge needs at least one model. Give some.")
    given = in_one_order([Operand.of(source, index) for index, source in enumerate(sources)])
    operands = in_shard_order(given)
    columns = check_mergeable(given, options)
    options = with_inherited(options, given)
    notes = overlap_notes(operands) + period_notes(operands) + span_notes(operands)
    notes += revision_notes(operands) + coordinate_notes(given)
    notes += dataset_notes(InputRecord.among(each.options).dataset for each in operands)
    notes += units_notes({each.columns.units: each.name for each in reversed(operands)})
    answers = options.answers.union(*(each.answers for each in given))
    caller.observer.note(*notes, allowing=answers)
    outputs = Outputs(options, model_target=(target := model_target_named(output)))
    if target:
        target.check_writable()
    files = {source.address for source in sources if isinstance(source, Place)}
    outputs.check_apart_from(files | {origin.path for each in given for origin in each.inputs})

    name = "The merged data" if given[1:] else f"The data of {given[0].name}"
    rows = sum(each.rows for each in given)
    check_solvable(rows, len(columns), options, name)
    plan = _plan(name, rows, len(columns), given, outputs, caller)
    if options.dry_run:
        outputs.check_replaceable(State())
        return DryRun(plan, options, name, rows, len(columns))

    def make() -> Model:
        moments, twins = _pooled(operands)
        caller.observer.note(*twins, allowing=answers)
        found = [*notes, *twins]
        model = _solved(moments, operands, columns, options, name, found, caller.observer)
        model = with_answers(model, answers)
        caller.observer.note(*model_notes(model), allowing=answers)
        return model

    model = publish_model(make, target, overwrite=options.overwrite) if target else make()
    return Outcome(model, plan.peak_bytes, outputs)


def _plan(
    name: str, rows: int, columns: int, operands: list[Operand], outputs: Outputs, caller: Caller
) -> Plan:
    options = outputs.options
    budget = Budget.measure(options, caller.baseline_bytes, outputs.targets)
    # Beside the running total there is either the next model with its components, or the solve.
    count = most_components(rows, columns, options)
    finishing = 8 * columns * count + finishing_bytes(columns, count, options)
    pooling = 8 * columns**2 * (2 + any(each.order is not None for each in operands))
    solving = max(pooling, solve_bytes(rows, columns, options, operands[0].is_joint), finishing)
    memory = solve_memory(columns, solving)
    stored = count + (columns if options.moments else 0)
    plan = Plan(
        budget=budget,
        solve_memory=budget.spent + memory,
        route="covariance",
        n_components=count,
        model_bytes=8 * columns * (stored + 8) if outputs.model_target else 0,
    )
    if plan.peak_bytes > budget.limit_bytes:
        error = budget.refusal(name, plan.peak_bytes)
        error.dry_run = DryRun(plan, options, name, rows, columns) if options.dry_run else None
        raise error
    return plan


def _solved(
    moments: Moments,
    operands: list[Operand],
    columns: Columns,
    options: Options,
    name: str,
    notes: Sequence[Finding],
    observer: Observer,
) -> Model:
    scaling = scaling_of(moments, options, name, columns, operands[0].steps())
    with observer.uninterruptible(moments.columns):
        model = finished(solve(moments, scaling, options), options)
    stored = [note for each in operands for note in each.notes]
    first, *others = (each.options for each in operands)
    agreed = {
        key: first[key]
        for key in _AGREED
        if key in first and all(each.get(key) == first[key] for each in others)
    }
    agreed |= periods_as_options(period for each in operands for period in each.periods)
    if all(each.old_version for each in operands):  # so it reads its inputs as they all do
        model = replace(model, version=str(operands[0].old_version))
    else:
        agreed |= InputRecord(
            revised=max(InputRecord.among(each.options).revised or 0 for each in operands),
            oldest_revision=1 if any(each.has_old_rows for each in operands) else None,
        ).as_options()
    origins = [origin for each in operands for origin in each.inputs]
    masked = sum(each.rows_masked for each in operands)
    return Provenance(origins, [*stored, *notes], masked).added_to(model, agreed)


def _pooled(operands: list[Operand]) -> tuple[Moments, list[Finding]]:
    """Return the moments of all the rows, and doubts about models that seem to have the same."""
    total, sketches = None, []
    first_seen: dict[tuple[int, int], Operand] = {}
    for operand in operands:
        moments = operand.moments(to_use_up=total is not None)
        # The same rows under another path, or from memory, show as the very same sums.
        sums = moments.count, hash(moments.shift.tobytes() + moments.gram.diagonal().tobytes())
        twin = first_seen.setdefault(sums, operand)
        if twin is not operand and "shard" not in operand.options:
            raise InputError(
                f"{twin.name} and {operand.name} were fitted on the same rows, which would "
                "count twice. Leave one out."
            )
        if "shard" not in operand.options and moments.count >= _FEWEST_COMPARED:
            sketches.append((moments.count, *_sketch(moments), operand.name))
        total = moments if total is None else absorb_any(total, moments)
    assert total is not None
    sketches.sort(key=lambda each: (each[0], each[1].sum()))  # which brings twins together
    return total, [
        finding("repeats.sums", one=one, other=other)
        for (count, ours, slack, one), (their_count, theirs, _, other) in pairwise(sketches)
        if count == their_count and (np.abs(ours - theirs) <= slack).all()
    ]


@np.errstate(all="ignore")
def _sketch(moments: Moments) -> tuple[Array, Array]:
    """Fold means, spreads and correlations into a few numbers, and say how far a copy's may differ.

    Two samples of n rows differ by about 1 / √n of the spread, and two copies by far less.
    """
    roots = np.sqrt(moments.gram.diagonal())
    correlations = np.r_[moments.gram.diagonal(1) / roots[1:] / roots[:-1], 0]
    numbers = np.nan_to_num([moments.shift, np.log(roots), correlations], posinf=0, neginf=0)
    variances = np.array([roots**2 / moments.weight, roots > 0, roots > 0])
    starts = np.unique(np.linspace(0, len(roots) - 1, _MOST_SKETCHED).astype(int))
    folded, variances = (np.add.reduceat(each, starts, axis=1) for each in (numbers, variances))
    return folded, _MOST_ROUNDING * np.sqrt(variances / moments.count) + 1e-14 * np.abs(folded)
