"""A job: its inputs opened and its outputs named, with all that can be known up front checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from streampca import wording
from streampca.core.model import Model
from streampca.errors import InputError
from streampca.options import Options
from streampca.outputs.claims import target_named
from streampca.outputs.model_file import is_model, read_model
from streampca.outputs.target import Target
from streampca.outputs.writers import writer_for
from streampca.overlap import overlapped
from streampca.sources import paths
from streampca.sources.opening import Input, find_inputs, open_input
from streampca.sources.places import Place, fingerprint
from streampca.sources.source import reading
from streampca.sources.stack import Stack
from streampca.sources.stream import Stream

PathLike = str | os.PathLike[str]

STEM = "{stem}"
# In standard deviations. Beyond it, float32 would keep under four digits of a row's deviations.
_LARGEST_FLOAT32_OFFSET = 1e3


@dataclass(frozen=True)
class Output:
    """Where pass 2 puts the results for some of the job's rows."""

    target: Target
    rows: Stack


@dataclass(frozen=True, kw_only=True)
class Job:
    verb: Literal["fit", "reduce", "transform", "inverse"]
    options: Options
    rows: Stack | Stream
    model: Model | None = None  # where there is no pass 1
    model_address: str | None = None  # of the file that it came from
    model_target: Target | None = None
    target: Target | None = None  # of pass 2; its name may hold `STEM`
    stems: tuple[tuple[str, int], ...] = ()  # then, the stem and the row count of each input
    shard: dict[str, Any] | None = None  # for the model to record
    partial: str | None = None  # says so, where one output holds only some of the inputs

    @property
    def targets(self) -> list[Target]:
        return [target for target in (self.target, self.model_target) if target]

    @property
    def workers_write(self) -> bool:
        """Whether workers on other machines can write pass 2's results themselves."""
        assert self.target is not None
        own_files = bool(self.stems) and self.target.works_in_place
        return own_files or writer_for(self.target).distributed

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Of pass 2's results."""
        assert isinstance(self.rows, Stack)
        double = any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in self.rows.dtypes)
        if self.model and self.verb == "inverse":
            spread = self.model.scale * np.sqrt(self.model.total_variance / len(self.model.mean))
            double |= bool((np.abs(self.model.mean) > _LARGEST_FLOAT32_OFFSET * spread).any())
        name = self.options.dtype or ("float64" if double else "float32")
        return np.dtype(name).newbyteorder("<")

    @cached_property
    def outputs(self) -> list[Output]:
        if self.target is None:
            return []
        assert isinstance(self.rows, Stack)
        if not self.stems:
            return [Output(self.target, self.rows)]
        outputs, start = [], 0
        for stem, rows in self.stems:
            target = self.target.sibling(self.target.name.replace(STEM, stem))
            outputs.append(Output(target, self.rows.between(start, start + rows)))
            start += rows
        return outputs

    def notes(self) -> list[str]:
        return self.rows.notes() + ([self.partial] if self.partial else [])


def model_target_named(name: PathLike | None) -> Target | None:
    target = None if name is None else target_named(name)
    if target and STEM in str(target):
        raise InputError(
            f"{target} has {STEM} in it, but all the inputs make one model. Take it out."
        )
    return target


def fit_job(data: Any, output: PathLike | None, options: Options) -> Job:
    model_target = model_target_named(output)
    rows, _ = _open(find_inputs(data), options.dataset)
    shard = None
    if options.shard:
        if not isinstance(rows, Stack) or rows.identity() is None:
            raise InputError("--shard needs files, which every shard can read alike. Give paths.")
        index, count = options.shard
        whole = [(origin.path, origin.dataset) for origin in rows.origins()]
        shard = {"index": index, "count": count, "job": fingerprint(enumerate(whole))}
        shard["version"] = rows.identity()  # of all the inputs, since they decide where shares end
        rows = rows.between(rows.rows * index // count, rows.rows * (index + 1) // count)
        rows.name = f"Shard {index}/{count} of {rows.name}"
    return Job(verb="fit", options=options, rows=rows, model_target=model_target, shard=shard)


def reduce_job(data: Any, output: PathLike, model: PathLike | None, options: Options) -> Job:
    if options.n_components is None:
        raise InputError("reduce needs the number of components. Give -k, or n_components.")
    target = _array_target(output)
    stem = target.name.removesuffix(target.name[-len(target.suffix) :]).replace(STEM, "scores")
    model_target = model_target_named(model) or target.sibling(f"{stem}.model.h5")
    inputs = find_inputs(data)
    if isinstance(inputs, list):  # on a rerun, `*.h5` matches the model that this job published
        inputs = [item for item in inputs if not _is_model_at(item, model_target)] or inputs
    stems = _stems(inputs, target)
    rows, lengths = _open(inputs, options.dataset)
    return Job(
        verb="reduce",
        options=options,
        rows=rows,
        model_target=model_target,
        target=target,
        stems=tuple(zip(stems, lengths, strict=False)),
    )


def mapping_job(
    verb: Literal["transform", "inverse"],
    model: Model | PathLike,
    data: Any,
    output: PathLike,
    options: Options,
) -> Job | None:
    """None where `--shard` leaves this run no input."""
    target = _array_target(output)
    model_address = partial = None
    if not isinstance(model, Model):
        place = paths.single(model)
        model, model_address = load_model(place, with_moments=False), place.address
    inputs = find_inputs(data)
    stems = _stems(inputs, target)
    if options.shard:
        if isinstance(inputs, Stream):
            raise InputError("--shard divides a list of inputs, and a stream is none. Give paths.")
        index, count = options.shard
        share = slice(len(inputs) * index // count, len(inputs) * (index + 1) // count)
        if not stems and count > 1:
            partial = (
                f"{target} holds only shard {index}/{count}: {len(inputs[share]):,} of "
                f"{wording.count(len(inputs), 'input')}. Give each shard its own output, or put "
                f"{STEM} in its name."
            )
        inputs, stems = inputs[share], stems[share]
        if not inputs:
            return None
    recorded = "/scores" if verb == "inverse" else model.options.get("dataset")
    rows, lengths = _open(inputs, options.dataset, recorded)
    return Job(
        verb=verb,
        options=options,
        rows=rows,
        model=model,
        model_address=model_address,
        partial=partial,
        target=target,
        stems=tuple(zip(stems, lengths, strict=False)),
    )


def load_model(place: Place, *, with_moments: bool = True) -> Model:
    if not place.is_file():
        raise InputError(
            f"{place} is absent or is not a model file. Give one that fit, reduce or merge wrote."
        )
    with reading(place), place.open() as file:
        return read_model(file, place, with_moments=with_moments)


def holds_model(place: Place) -> bool:
    if not place.is_file():
        return False
    with reading(place), place.open() as file:
        return is_model(file)


def _is_model_at(item: Input, target: Target) -> bool:
    return isinstance(item, Place) and item.address == target.address and holds_model(item)


def _open(
    inputs: list[Input] | Stream, dataset: str | None, preferred: str | None = None
) -> tuple[Stack | Stream, list[int]]:
    """The rows of all the inputs, and how many each has."""
    if isinstance(inputs, Stream):
        return inputs, []
    in_flight = inputs[0].most_requests if isinstance(inputs[0], Place) and inputs[1:] else 1
    opened = list(overlapped(lambda item: open_input(item, dataset, preferred), inputs, in_flight))
    lengths = [sum(source.shape[0] for source in sources) for sources in opened]
    return Stack.of(source for sources in opened for source in sources), lengths


def _array_target(output: PathLike) -> Target:
    target = target_named(output)
    writer_for(target)
    if STEM in str(target).removesuffix(target.name):
        raise InputError(f"{target} has {STEM} in a folder's name. Put it in the file's name.")
    return target


def _stems(inputs: Sequence[Input] | Stream, target: Target) -> list[str]:
    if STEM not in target.name:
        return []
    places = [] if isinstance(inputs, Stream) else [p for p in inputs if isinstance(p, Place)]
    if isinstance(inputs, Stream) or len(places) < len(inputs):
        raise InputError(f"{target} needs the inputs' names, and arrays have none. Give paths.")
    by_stem: dict[str, list[Place]] = {}
    for place in places:
        by_stem.setdefault(place.stem, []).append(place)
    for stem, alike in by_stem.items():
        if len(alike) > 1:
            raise InputError(
                f"{wording.some(alike)} share the stem {stem!r}, so they would share an output. "
                "Rename them, or run them apart."
            )
    return list(by_stem)
