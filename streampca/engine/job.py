"""A job: its inputs opened and its outputs named, with all that can be known up front checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from streampca import wording
from streampca.core.model import Model, check_scores_width, check_width
from streampca.core.solve import check_solvable
from streampca.errors import InputError
from streampca.options import Options
from streampca.outputs.model_file import read_model
from streampca.outputs.publishing import Target
from streampca.outputs.writers import writer_for
from streampca.sources import paths
from streampca.sources.opening import Input, find_inputs, open_input
from streampca.sources.places import Place, fingerprint
from streampca.sources.source import reading
from streampca.sources.stack import Stack
from streampca.sources.stream import Stream

PathLike = str | os.PathLike[str]

STEM = "{stem}"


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

    @property
    def output_per_input(self) -> bool:
        return self.target is not None and STEM in self.target.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of pass 2's results."""
        assert isinstance(self.rows, Stack)
        double = any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in self.rows.dtypes)
        return np.dtype(self.options.dtype or ("float64" if double else "float32")).newbyteorder(
            "<"
        )

    def outputs(self) -> list[Output]:
        if self.target is None:
            return []
        assert isinstance(self.rows, Stack)
        if not self.output_per_input:
            return [Output(self.target, self.rows)]
        outputs, start = [], 0
        for stem, rows in self.stems:
            target = self.target.sibling(self.target.name.replace(STEM, stem))
            outputs.append(Output(target, self.rows.between(start, start + rows)))
            start += rows
        return outputs


def fit_job(data: Any, output: PathLike | None, options: Options) -> Job:
    model_target = None if output is None else Target.of(output)
    rows, _ = _open(find_inputs(data), options.dataset)
    shard = None
    if options.shard:
        if not isinstance(rows, Stack) or rows.identity() is None:
            raise InputError("--shard needs files, which every shard can read alike. Give paths.")
        index, count = options.shard
        whole = [(origin.path, origin.dataset) for origin in rows.origins()]
        shard = {"index": index, "count": count, "job": fingerprint(enumerate(whole))}
        rows = rows.between(rows.rows * index // count, rows.rows * (index + 1) // count)
        rows.name = f"Shard {index}/{count} of {rows.name}"
    return Job(verb="fit", options=options, rows=rows, model_target=model_target, shard=shard)


def reduce_job(data: Any, output: PathLike, model: PathLike | None, options: Options) -> Job:
    if options.n_components is None:
        raise InputError("reduce needs the number of components. Give -k, or n_components.")
    target = _array_target(output)
    stem = target.name.removesuffix(target.name[-len(target.suffix) :]).replace(STEM, "scores")
    inputs = find_inputs(data)
    stems = _stems(inputs, target)
    rows, lengths = _open(inputs, options.dataset)
    return Job(
        verb="reduce",
        options=options,
        rows=rows,
        model_target=target.sibling(f"{stem}.model.h5") if model is None else Target.of(model),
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
    model_address = None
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
        target=target,
        stems=tuple(zip(stems, lengths, strict=False)),
    )


def load_model(place: Place, *, with_moments: bool = True) -> Model:
    if not place.is_file():
        raise InputError(f"{place} is not a model file. Give one that fit, reduce or merge wrote.")
    with reading(place), place.open() as file:
        return read_model(file, place, with_moments=with_moments)


def check_rows(job: Job) -> None:
    """Refuse rows whose shape does not suit the job."""
    rows = job.rows
    if job.model is None:
        check_solvable(rows.rows, rows.columns, job.options, rows.name)
        return
    if job.verb == "transform":
        check_width(job.model, rows.columns, rows.name)
    else:
        check_scores_width(job.model, rows.columns, rows.name)
        for source in rows.sources:
            if source.stamp.get("model_id", job.model.id) != job.model.id:
                raise InputError(
                    f"{source.name} holds the scores of model {source.stamp['model_id']}, not of "
                    f"this one ({job.model.id}). Give the model that made them."
                )
    if rows.rows == 0 and not job.output_per_input:
        raise InputError(f"{rows.name} has no rows. Give an array with at least one.")


def _open(
    inputs: list[Input] | Stream, dataset: str | None, preferred: str | None = None
) -> tuple[Stack | Stream, list[int]]:
    """The rows of all the inputs, and how many each has."""
    if isinstance(inputs, Stream):
        return inputs, []
    opened = [open_input(item, dataset, preferred) for item in inputs]
    lengths = [sum(source.shape[0] for source in sources) for sources in opened]
    return Stack.of(source for sources in opened for source in sources), lengths


def _array_target(output: PathLike) -> Target:
    target = Target.of(output)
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
