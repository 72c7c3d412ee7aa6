"""What a job is asked to do: its outputs named, and its inputs described from their metadata."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from streampca import wording
from streampca.core.model.data import Model
from streampca.engine.models import expectations, holds_model, load_model
from streampca.errors import InputError
from streampca.formats.matrix import Reading
from streampca.inputs.describing import Inputs, describe
from streampca.inputs.opening import Input, find_inputs
from streampca.inputs.stream import Stream
from streampca.options.table import Options
from streampca.outputs.formats import writer_for
from streampca.storage import paths
from streampca.storage.places import Place
from streampca.storage.targets.claims import target_named
from streampca.storage.targets.target import Target

PathLike = str | os.PathLike[str]

STEM = "{stem}"


@dataclass(frozen=True, kw_only=True)
class Request:
    verb: Literal["fit", "reduce", "transform", "inverse"]
    options: Options
    items: Sequence[Input]
    inputs: Inputs
    model: Model | None = None  # where none is to be fitted
    model_address: str | None = None  # of the file that it came from
    model_target: Target | None = None
    target: Target | None = None  # of the scores or restored rows; its name may hold `STEM`
    stems: Sequence[str] = ()  # then, one for each input
    spans: Sequence[tuple[int, int]] = ()  # the parts of a lone input, in place of the inputs
    pooled: bool = False  # whether its moments will join those of other rows
    needs_every_chunk: bool = False
    partial: str | None = None  # says so, where one output holds only some of the inputs

    @property
    def targets(self) -> list[Target]:
        return [target for target in (self.target, self.model_target) if target]

    @property
    def output_targets(self) -> list[Target]:
        target = self.target
        if not (target and self.stems):
            return [target] if target else []
        return [target.sibling(target.name.replace(STEM, stem)) for stem in self.stems]

    @property
    def places(self) -> list[Place]:
        return [item for item in self.items if isinstance(item, Place)]

    @property
    def planned_columns(self) -> int:
        """How many the model is to span."""
        return min(len(self.inputs.columns), self.options.top_variable or len(self.inputs.columns))

    @property
    def stream(self) -> Stream | None:
        return self.items[0] if isinstance(self.items[0], Stream) else None


def model_target_named(name: PathLike | None) -> Target | None:
    target = None if name is None else target_named(name)
    if target and STEM in str(target):
        raise InputError(
            f"{target} has {STEM} in it, but all the inputs make one model. Take it out."
        )
    return target


def fit_request(data: Any, output: PathLike | None, options: Options) -> Request:
    model_target, items = model_target_named(output), find_inputs(data)
    inputs = describe(items, Reading(options))
    return Request(
        verb="fit", options=options, items=items, inputs=inputs, model_target=model_target
    )


def reduce_request(
    data: Any, output: PathLike, model: PathLike | None, options: Options
) -> Request:
    if options.n_components is None:
        raise InputError("reduce needs the number of components. Give -k, or n_components.")
    target = array_target(output, options)
    stem = target.name.removesuffix(target.name[-len(target.suffix) :]).replace(STEM, "scores")
    model_target = model_target_named(model) or target.sibling(f"{stem}.model.h5")
    items = find_inputs(data)
    # On a rerun, `*.h5` matches the model that this job published.
    items = [item for item in items if not _is_model_at(item, model_target)] or items
    return Request(
        verb="reduce",
        options=options,
        items=items,
        stems=_stems(items, target),
        inputs=describe(items, Reading(options)),
        model_target=model_target,
        target=target,
    )


def mapping_request(
    verb: Literal["transform", "inverse"],
    model: Model | PathLike,
    data: Any,
    output: PathLike,
    options: Options,
) -> Request | None:
    """None where `--shard` leaves this run no input."""
    target = array_target(output, options)
    model_address = partial = None
    if not isinstance(model, Model):
        place = paths.single(model)
        model, model_address = load_model(place, with_moments=False), place.address
    items = find_inputs(data)
    stems = _stems(items, target)
    if options.shard:
        if isinstance(items[0], Stream):
            raise InputError("--shard divides a list of inputs, and a stream is none. Give paths.")
        index, count = options.shard
        share = slice(len(items) * index // count, len(items) * (index + 1) // count)
        if not stems and count > 1:
            partial = (
                f"{target} holds only shard {index}/{count}: {len(items[share]):,} of "
                f"{wording.count(len(items), 'input')}. Give each shard its own output, or put "
                f"{STEM} in its name."
            )
        items, stems = items[share], stems[share]
        if not items:
            return None
    how, wanted = expectations(verb, model, options)
    return Request(
        verb=verb,
        options=how.options,
        items=items,
        inputs=describe(items, how, wanted),
        model=model,
        model_address=model_address,
        partial=partial,
        target=target,
        stems=stems,
    )


def _is_model_at(item: Input, target: Target) -> bool:
    return isinstance(item, Place) and item.address == target.address and holds_model(item)


def array_target(output: PathLike, options: Options) -> Target:
    target = target_named(output)
    writer_for(target)
    if target.suffix == ".nc" and options.dtype == "float16":
        raise InputError(f"{target} is NetCDF, which has no float16. Choose another --dtype.")
    if STEM in str(target).removesuffix(target.name):
        raise InputError(f"{target} has {STEM} in a folder's name. Put it in the file's name.")
    return target


def _stems(items: Sequence[Input], target: Target) -> list[str]:
    if STEM not in target.name:
        return []
    places = [item for item in items if isinstance(item, Place)]
    if len(places) < len(items):
        raise InputError(f"{target} needs the inputs' names, and arrays have none. Give paths.")
    consequence = "so they would share an output. Rename them, or run them apart."
    paths.check_stems_differ(((place.stem, place) for place in places), consequence)
    return [place.stem for place in places]
