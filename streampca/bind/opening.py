"""The inputs in whatever the user gave, their own labels, and how each is opened to be bound.

A whole input is labelled by `file`, and by the keys in a path such as `dt=2026-12-01/0.parquet`.
A condition on one of these leaves inputs out unopened.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from streampca.bind.arrays import BoundArray, bind_array
from streampca.bind.row_table import part_of
from streampca.bind.spec import FILE, Spec, file_groups
from streampca.bind.stream import Stream
from streampca.bind.variables import side_by_side
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import EmptyPartError, InputError, blaming
from streampca.findings import Finding, finding
from streampca.io.formats import read_place
from streampca.io.labelled import NUMBERS, LabelledArray
from streampca.io.objects import (
    adapter_of,
    is_arrow_frame,
    is_dask_frame,
    is_instance,
    log_reader_of,
)
from streampca.io.sources.source import reading
from streampca.options.table import Role
from streampca.storage.lakes.logs import TableLogs, parts_of_object
from streampca.storage.paths import input_places
from streampca.storage.places import NULL_KEY, Place


class Held(NamedTuple):
    """An input that the caller passed as an object."""

    name: str
    array: Any


Input = Place | Held | Stream


def find_inputs(data: Any) -> list[Input]:
    """Return the inputs in a path, an array-like, a list of those, or an iterable of blocks."""
    if is_instance(data, "xarray", "Dataset"):
        return [Held("The dataset", data)]
    if _is_frame(data) or log_reader_of(data):
        return _inputs_in("The frame", data, TableLogs())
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
    named = {"The frame" if is_instance(data, "pandas", "DataFrame") else "The array": data}
    if isinstance(data, list | tuple):
        if not data:
            raise InputError("The list of inputs is empty. Give at least one.")
        if any(map(_is_an_input, data)):
            named = {f"Item {index} of the list": item for index, item in enumerate(data)}
    logs = TableLogs()
    return [each for name, item in named.items() for each in _inputs_in(name, item, logs)]


def _inputs_in(name: str, item: Any, logs: TableLogs) -> list[Input]:
    if reader := log_reader_of(item):
        return [*parts_of_object(item, reader)]
    return [*input_places(item, logs)] if _is_path(item) else [_held(name, item)]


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
    elif item.logged:  # so that a file which has lost its bytes is not taken for an empty part
        from streampca.io.readers import parquet

        with blaming(item.address), reading(item):
            array = replace(parquet.read(item, spec.request), place=item)
    else:
        array = read_place(item, spec.request)
    with ExitStack() as exits:
        if array.place:
            exits.enter_context(blaming(array.place.address))
            exits.enter_context(reading(array.place))
        exits.callback(array.close)
        yield array


def _bind_one(item: Place | Held, spec: Spec) -> BoundArray:
    keys, own_keys = (item.partition, item.own_keys) if isinstance(item, Place) else ({}, ())
    with opened(item, spec) as array:
        if stored := _stored_keys(array, keys, own_keys, spec):
            own_keys, array = (*own_keys, *stored), replace(array, revised=2)
        if own_keys:  # a column of a key's name is no data either
            spec = replace(spec, carried=(*spec.carried, *own_keys))
        bound = bind_array(array, spec, tuple(keys))
    if own_keys:
        bound = replace(
            bound,
            row_table=replace(bound.row_table, own=(*bound.row_table.own, *own_keys)),
            notes=(*bound.notes, *(finding("stored-key", key=key) for key in stored)),
        )
    if not array.place:
        return bound
    return replace(
        bound,
        values=bound.values._replace(read=reading(bound.name)(bound.values.read)),
        notes=(*array.place.notes, *bound.notes, *_key_notes(bound, array.place, spec)),
    )


def _bind_block(block: Any, name: str, spec: Spec) -> BoundArray:
    return _bind_one(Held(name, block), spec)


def _own_variables(item: Place | Held, spec: Spec) -> Sequence[str]:
    """Name the arrays that an object sets side by side unasked, as xarray's `Dataset` does."""
    variables = isinstance(item, Held) and getattr(adapter_of(item.array), "variables", None)
    return variables(item.array, spec.request) if variables else ()  # type: ignore[union-attr]


def _stored_keys(
    array: LabelledArray, keys: Mapping[str, str], own_keys: Sequence[str], spec: Spec
) -> list[str]:
    """Name the number columns that a table's own metadata shows to be partition keys.

    Only Parquet and pyarrow's datasets can tell. A column that `--columns` or a model may choose
    stays data.
    """
    is_key = getattr(array.table, "is_key", None)
    if not is_key or spec.options.columns or spec.revision < 2:
        return []
    chosen = spec.wanted.columns.names if spec.wanted else None
    labels = spec.named.difference(spec.options.names_in("where"))
    settled = {*own_keys, *labels, *(spec.options.exclude or ()), *(chosen or ())}
    return [
        each.name
        for at, each in enumerate(array.fields)
        if each.holds == NUMBERS and each.name not in settled and is_key(at, keys)
    ]


def _key_notes(bound: BoundArray, place: Place, spec: Spec) -> Iterator[Finding]:
    """Doubt a column that counts as data, and has the name of a key that it may not repeat."""
    options, names = spec.options, bound.columns.names or ()
    for key in place.partition if not (options.columns or spec.width) else ():
        if (
            key in names
            and names.index(key) not in bound.others
            and key not in (options.exclude or ())
        ):
            yield finding("partition-key", key=key)


def _is_an_input(item: Any) -> bool:
    """Tell whether an item of a list is a whole input, rather than a row."""
    is_whole = _is_frame(item) or _is_path(item) or is_instance(item, "xarray", "Dataset")
    return is_whole or bool(log_reader_of(item)) or len(getattr(item, "shape", ())) >= 2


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


Partition = Mapping[str, Labels]  # each of which has one value

_PADDED = ("month", "day", "hour", "minute")  # whose leading zeros are only for sorting
_NULLS = (NULL_KEY, "NULL", "")
_TYPES = {
    r"0|-?[1-9]\d{0,17}": "i8",  # since a code such as 007 is not 7
    r"\d{4}-\d\d-\d\d": "M8[D]",
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?": "M8[us]",
}
_FRACTION = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?")


class Chosen(NamedTuple):
    """The inputs that meet the conditions on `file`, each with that label."""

    items: Sequence[Input]
    files: Sequence[str]
    left_out: int = 0
    notes: Sequence[Finding] = ()


def chosen_inputs(items: Sequence[Input], spec: Spec) -> Chosen:
    """Label the inputs, and leave out those that a condition on `file` or on a key rules out."""
    files, partitions = (
        _file_labels(items, file_groups(spec.model) if spec.model else ()),
        partitions_of(items, with_fractions=spec.revision > 1),
    )
    sieves, passes = list[Sieve](), np.ones(len(items), bool)
    for condition in spec.options.conditions:
        sieve = Sieve(condition)
        found = _by_key(sieve, partitions)
        if found is None and condition.name == FILE:
            found = _by_file(sieve, items, files, passes, spec)
        if found is not None:
            sieves, passes = [*sieves, sieve], passes & found
    if not passes.any():
        raise nothing_selected(sieves, "the inputs")
    kept = np.flatnonzero(passes).tolist()
    notes = [note for sieve in sieves for note in sieve.notes("input")]
    return Chosen(
        [items[at] for at in kept], [files[at] for at in kept], len(items) - len(kept), notes
    )


def _by_key(sieve: Sieve, partitions: Sequence[Partition]) -> Array | None:
    """Tell which inputs may have rows that pass, or return None if none has the condition's key."""
    name = sieve.condition.name
    time, _, part = name.rpartition(".")
    verdicts: dict[int, bool] = {}  # the inputs of one partition share its labels
    passes = np.ones(len(partitions), bool)
    for at, own in enumerate(partitions):
        if key := own.get(name) or (own.get(time) if part in times.PARTS else None):
            if id(key) not in verdicts:
                labels = key if name in own else part_of(key, part, "the inputs", "where")
                verdicts[id(key)] = sieve.passes(labels.values(), labels, "the inputs")[0]
            passes[at] = verdicts[id(key)]
    return passes if verdicts else None


def _by_file(
    sieve: Sieve, items: Sequence[Input], files: list[str], left: Array, spec: Spec
) -> Array | None:
    """Tell which inputs pass, or return None if they have a label of their own by that name."""
    labels = Labels.of(FILE, np.array(files, TEXT))
    passes = sieve.passes(labels.values(), labels, "the inputs")
    with suppress(EmptyPartError):
        first = bind_input(items[int((passes & left).argmax())], spec)
        filters = first.row_table.with_role(Role.FILTER)
        return passes if any(each.name == FILE and each.is_supplied for each in filters) else None
    return passes


def _file_labels(items: Sequence[Input], known: Collection[str]) -> list[str]:
    """Label inputs by their stems, or by their paths below a common folder if stems clash.

    An input whose path ends in a `known` label keeps that, whichever inputs it comes with. Arrays
    from Python are labelled by their places in the list, which mean nothing in a shorter one.
    """
    places = {each.address: each for each in items if isinstance(each, Place)}
    known, stems = set(known), Counter(each.stem for each in places.values())
    folder = os.path.commonprefix([*places]).rpartition("/")[0] + "/"  # noqa: RUF071 (URLs too)

    def label(at: int, item: Input) -> str:
        if not isinstance(item, Place):
            return f"{at} of {len(items)}" if known and len(known) != len(items) else str(at)
        parts = item.address.split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        own = item.stem if len(stems) == len(places) else item.address.removeprefix(folder)
        return next(filter(known.__contains__, map(_printable, endings)), _printable(own))

    return [label(at, item) for at, item in enumerate(items)]


def _printable(name: str) -> str:
    """Spell out, as in `caf\\xe9`, any bytes of a file's name that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def partitions_of(items: Sequence[object], with_fractions: bool = False) -> list[Partition]:
    """Return each input's keys: in the types that a log declares, or else as they look.

    They look like whole numbers or times if all the inputs' values do. Values such as 2.5 stay
    text, as they are spelt, unless `with_fractions` asks for numbers to compare.
    """
    places = [item if isinstance(item, Place) else None for item in items]
    texts = [place.partition if place else {} for place in places]
    declared = defaultdict(set)
    by_key = defaultdict(list)
    for place, own in zip(places, texts, strict=True):
        for key, text in own.items():
            by_key[key].append(text)
            declared[key].add(place.logged.key_types.get(key) if place and place.logged else None)
    labels: dict[tuple[str, str], Labels] = {}
    for key, found in by_key.items():
        distinct, (dtype, *others) = list(dict.fromkeys(found)), declared[key]
        if dtype and not others:
            values = _typed(distinct, (NULL_KEY,), dtype)
        else:
            spelt = [
                re.sub(r"^0(?=\d$)", "", each) if key in _PADDED else each for each in distinct
            ]
            given = [each for each in spelt if each not in _NULLS]
            values = _typed(spelt, _NULLS, _apparent_type(given, with_fractions))
        labels |= {
            (key, text): Labels.of(_printable(key), values[at : at + 1])
            for at, text in enumerate(distinct)
        }
    return [{key: labels[key, text] for key, text in own.items()} for own in texts]


def _apparent_type(texts: Sequence[str], with_fractions: bool) -> str:
    for pattern, dtype in _TYPES.items():
        if all(re.fullmatch(pattern, text) for text in texts):
            return dtype
    if not (with_fractions and all(map(_FRACTION.fullmatch, texts))):
        return "O"
    # Among versions, 1.10 is not 1.1. A writer pads either all of its numbers with zeros or none.
    is_padded = any(re.search(r"\.\d+0$", text) for text in texts)
    return "O" if is_padded and len({len(t.partition(".")[2]) for t in texts}) > 1 else "f8"


def _typed(texts: list[str], nulls: Collection[str], dtype: str) -> Array:
    absent = np.array([text in nulls for text in texts])
    given = np.array(list(map(_printable, texts)), TEXT)[~absent]
    with suppress(ValueError):  # as for the 30th of February
        given = given if dtype == "O" else given.astype(str).astype(dtype)
    values = np.full(len(texts), "" if given.dtype == TEXT else 0, given.dtype)
    values[~absent] = given
    return np.ma.array(values, mask=absent)
