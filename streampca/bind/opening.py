"""The inputs in whatever the user gave, and how each is opened to be bound."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from streampca.bind.arrays import BoundArray, bind_array
from streampca.bind.spec import Spec
from streampca.bind.stream import Stream
from streampca.bind.variables import side_by_side
from streampca.errors import InputError, blaming
from streampca.io.formats import read_place
from streampca.io.labelled import LabelledArray
from streampca.io.objects import adapter_of, is_arrow_frame, is_dask_frame, is_instance
from streampca.io.sources.source import reading
from streampca.storage.paths import input_places
from streampca.storage.places import Place


class Held(NamedTuple):
    """An input that the caller passed as an object."""

    name: str
    array: Any


Input = Place | Held | Stream


def find_inputs(data: Any) -> list[Input]:
    """Return the inputs in a path, an array-like, a list of those, or an iterable of blocks."""
    if is_instance(data, "xarray", "Dataset"):
        return [Held("The dataset", data)]
    if _is_frame(data):
        return [_held("The frame", data)]
    if (isinstance(data, Mapping) or hasattr(data, "attrs")) and not hasattr(data, "shape"):
        raise InputError(f"A {type(data).__name__} holds arrays, and is not one. Give one of them.")
    if not (_is_path(data) or hasattr(data, "shape") or isinstance(data, list | tuple)):
        if not isinstance(data, Iterable):
            raise InputError(
                f"An object of type {type(data).__name__} cannot be read. Give a path, an array, "
                "a list of those, or an iterable of 2-D blocks."
            )
        items = iter(data)
        first = list(islice(items, 1))
        if not (first and _is_path(first[0])):
            return [Stream(chain(iter(first), items), _bind_block)]
        data = [*first, *items]  # as from `Path.glob`
    named = {"The array": data}
    if isinstance(data, list | tuple):
        if not data:
            raise InputError("The list of inputs is empty. Give at least one.")
        if any(map(_is_an_input, data)):
            named = {f"Item {index} of the list": item for index, item in enumerate(data)}
    inputs: list[Input] = []
    for name, item in named.items():
        inputs += input_places(item) if _is_path(item) else [_held(name, item)]
    return inputs


def bind_input(item: Input, spec: Spec) -> BoundArray:
    """Bind one input, from its metadata alone."""
    if isinstance(item, Stream):
        return item.bound(spec)
    options = spec.options
    if options.variables and options.dataset and "variables" not in spec.inherited:
        raise InputError("--dataset names one array, and --variables several. Give just one.")
    names = () if options.dataset else options.variables or _own_variables(item, spec)
    if not names:
        return _bind_one(item, spec)
    parts = {}
    for name in names:
        parts[name] = part = _bind_one(item, spec.with_options(dataset=name))
        if not part.array.is_one_of_several:
            if "variables" in spec.inherited:
                return part
            raise InputError(f"{part.name} holds just one thing to read. Drop --variables.")
    if not (options.variables or names[1:]):
        return part
    return side_by_side(parts, item.name.lower() if isinstance(item, Held) else str(item), spec)


@contextmanager
def opened(item: Place | Held, spec: Spec) -> Iterator[LabelledArray]:
    """Describe an input, and keep it open. Errors in reading a file meanwhile name that file."""
    if isinstance(item, Held):
        adapter, client = adapter_of(item.array), spec.options.client
        array = adapter.describe(item.array, item.name, spec.request, client)
    else:
        array = read_place(item, spec.request)
    with ExitStack() as exits:
        if array.place:
            exits.enter_context(blaming(array.place.address))
            exits.enter_context(reading(array.place))
        exits.callback(array.close)
        yield array


def _bind_one(item: Place | Held, spec: Spec) -> BoundArray:
    keys, own_keys = (tuple(item.partition), item.own_keys) if isinstance(item, Place) else ((), ())
    if own_keys:  # a column of a key's name is no data either
        spec = replace(spec, carried=(*spec.carried, *own_keys))
    with opened(item, spec) as array:
        bound = bind_array(array, spec, keys)
    if not array.place:
        return bound
    return replace(
        bound,
        values=bound.values._replace(read=reading(bound.name)(bound.values.read)),
        row_table=replace(bound.row_table, own=(*bound.row_table.own, *own_keys)),
        notes=(*bound.notes, *_key_notes(bound, array.place, spec)),
    )


def _bind_block(block: Any, name: str, spec: Spec) -> BoundArray:
    return _bind_one(Held(name, block), spec)


def _own_variables(item: Place | Held, spec: Spec) -> Sequence[str]:
    """Name the arrays that an object sets side by side unasked, as xarray's `Dataset` does."""
    variables = isinstance(item, Held) and getattr(adapter_of(item.array), "variables", None)
    return variables(item.array, spec.request) if variables else ()  # type: ignore[union-attr]


def _key_notes(bound: BoundArray, place: Place, spec: Spec) -> Iterator[str]:
    """Warn of a key that counts as data, as it does in a file that is named on its own."""
    options, names = spec.options, bound.columns.names or ()
    for key in place.partition if not (options.columns or spec.width) else ():
        if (
            key in names
            and names.index(key) not in bound.others
            and key not in (options.exclude or ())
        ):
            yield (
                f"The column {key!r} counts as data, though a folder has it as a partition key. "
                "If it is none, give it to --exclude."
            )


def _is_an_input(item: Any) -> bool:
    """Tell whether an item of a list is a whole input, rather than a row."""
    is_whole = _is_frame(item) or _is_path(item) or is_instance(item, "xarray", "Dataset")
    return is_whole or len(getattr(item, "shape", ())) >= 2


def _is_frame(item: Any) -> bool:
    """Tell whether `item` is a frame whose shape may be costly to ask for, or unknown."""
    return is_arrow_frame(item) or is_dask_frame(item)


def _held(name: str, item: Any) -> Held:
    """Take an Arrow stream in hand at once, since it may be described twice and read only once."""
    if not is_arrow_frame(item):
        return Held(name, item)
    from streampca.io.adapters.arrow import batches_of

    return Held(name, batches_of(item, name))


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)
