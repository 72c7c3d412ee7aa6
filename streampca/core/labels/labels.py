"""Values that go with rows or columns: cell names, times, ids and coordinates."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import length_hint
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.errors import InputError
from streampca.sizes import SIZES

TEXT = np.dtype(object)
_TRUTHS = {"true": "1", "false": "0"}
LABELS_AT_ONCE = 1 << 15
LABEL_BYTES = 24_000_000  # the memory that reading and writing labels takes


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels:
    """One array of labels, which is read only when asked for, a block at a time.

    Blocks hold numbers, `str` objects or `datetime64`, and may be masked where a label is absent.
    Times count from 1970 in the calendar that `attributes` names.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Callable[[], Iterator[Array]]  # along the first axis
    dimensions: tuple[str | None, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    zone: str | None = None  # that the times had, before they were taken to UTC
    arrow_type: Any = None  # that they came from, for Parquet to give back
    are_categories: bool = False  # even if they are numbers
    are_durations: bool = False  # which are held as text, and so have lost their unit
    is_void: bool = False  # whether they are all absent, and have no type of their own
    library_bytes: int = 0  # that decoding them takes, besides `LABEL_BYTES`

    @classmethod
    def of(cls, name: str, values: Array, **details: Any) -> "Labels":
        """Wrap an array that is in memory. `details` sets the optional fields."""

        def blocks() -> Iterator[Array]:
            for start in range(0, len(values), LABELS_AT_ONCE):
                yield plain(values[start : start + LABELS_AT_ONCE])

        details.setdefault("are_durations", values.dtype.kind == "m")
        return cls(
            name=name, shape=values.shape, dtype=plain(values[:0]).dtype, blocks=blocks, **details
        )

    @classmethod
    def of_range(cls, name: str, numbers: range) -> "Labels":
        def blocks() -> Iterator[Array]:
            for start in range(0, len(numbers), LABELS_AT_ONCE):
                part = numbers[start : start + LABELS_AT_ONCE]
                yield np.arange(part.start, part.stop, part.step, dtype=np.int64)

        return cls(name=name, shape=(len(numbers),), dtype=np.dtype(np.int64), blocks=blocks)

    @property
    def calendar(self) -> str:
        return self.attributes.get("calendar", times.GREGORIAN)

    def refuse_durations(self, option: str) -> None:
        if self.are_durations:
            raise InputError(
                f"{self.name} holds durations, and {option} needs plain numbers. Divide it by a "
                "unit first, such as np.timedelta64(1, 'D')."
            )

    def values(self) -> Array:
        """Read all of the labels into one array."""
        blocks = list(self.blocks()) or [np.empty(self.shape, self.dtype)]
        masked = any(map(np.ma.is_masked, blocks))
        return (np.ma.concatenate if masked else np.concatenate)(blocks)

    def in_blocks_of(self, rows: int) -> Iterator[Array]:
        """Yield the labels in blocks of exactly `rows`, except that the last may be shorter."""
        waiting: list[Array] = []
        for block in self.blocks():
            waiting.append(block)
            if sum(map(len, waiting)) >= rows:
                joined = np.ma.concatenate(waiting)
                whole = len(joined) - len(joined) % rows
                yield from (joined[start : start + rows] for start in range(0, whole, rows))
                waiting = [joined[whole:]]
        if sum(map(len, waiting)):
            yield np.ma.concatenate(waiting)

    def between(self, start: int, stop: int) -> "Labels":
        """Return the labels of rows `start` up to `stop`."""

        def blocks() -> Iterator[Array]:
            first = 0
            for block in self.blocks():
                if len(own := block[max(start - first, 0) : max(stop - first, 0)]):
                    yield own
                first += len(block)

        return replace(self, shape=(stop - start,), blocks=blocks)

    def at(self, rows: "Labels") -> "Labels":
        """Return the labels of some rows. `rows` holds their numbers, which must increase."""

        def blocks() -> Iterator[Array]:
            numbers, waiting, first = rows.blocks(), np.empty(0, np.int64), 0
            for block in self.blocks():
                stop = first + len(block)
                while (
                    not (waiting[-1:] >= stop).any() and (more := next(numbers, None)) is not None
                ):
                    waiting = np.append(waiting, more)
                own, waiting = np.split(waiting, [waiting.searchsorted(stop)])
                if len(own):
                    yield block[own - first]
                first = stop

        return replace(self, shape=rows.shape, blocks=blocks)

    def converted(self, convert: Callable[[Array], Array], dtype: Any, **details: Any) -> "Labels":
        """Return labels of another type, each of whose blocks `convert` makes from one of these."""
        kept: dict[str, Any] = {"name": self.name, "library_bytes": self.library_bytes}
        return Labels(
            **kept | details,
            shape=self.shape,
            dtype=np.dtype(dtype),
            blocks=lambda: map(convert, self.blocks()),
        )

    def repeated(self, each: int, rounds: int) -> "Labels":
        """Repeat each label `each` times, and the whole sequence `rounds` times.

        This labels the rows by one of several axes that were flattened to give them.
        """
        if each == rounds == 1:
            return self
        rows = self.shape[0] * each * rounds

        def blocks() -> Iterator[Array]:
            values = self.values()
            for start in range(0, rows, LABELS_AT_ONCE):
                numbers = np.arange(start, min(start + LABELS_AT_ONCE, rows))
                yield values[numbers // each % len(values)]

        return replace(self, shape=(rows,), blocks=blocks, dimensions=())

    def as_text(self, block: Array) -> Array:
        """Convert one of these labels' blocks to `str` objects, still masked where it was."""
        values = np.ma.getdata(block)
        if values.dtype.kind == "M":
            values = times.as_text(values, self.calendar)
        elif values.dtype != TEXT:
            values = values.astype(str).astype(TEXT)
        return np.ma.array(values, mask=np.ma.getmask(block))


class Taker:
    """A cursor that hands out plain labels in order, as many at a time as it is asked for."""

    def __init__(self, labels: Labels) -> None:
        self._blocks, self._waiting = labels.blocks(), np.empty(0, labels.dtype)

    def take(self, count: int) -> Array:
        parts, held = [self._waiting], len(self._waiting)
        while held < count:
            parts.append(next(self._blocks))
            held += len(parts[-1])
        taken, self._waiting = np.split(np.concatenate(parts), [count])
        return taken


def reading_bytes(labels: Iterable[Labels]) -> int:
    """Return the memory that reading and writing these labels side by side takes."""
    extra = [each.library_bytes for each in labels]
    return LABEL_BYTES + sum(extra) if extra else 0


def in_step(labels: Sequence[Labels], most_rows: int) -> Iterator[list[Array]]:
    """Yield a block of each of `labels` at a time, all of the same rows.

    They have `most_rows` rows, or fewer at the end and where those would hold too much text.
    """
    streams = [each.blocks() for each in labels]
    waiting: list[list[Array]] = [[] for _ in labels]
    while labels:
        for stream, held in zip(streams, waiting, strict=True):
            rows, size = sum(map(len, held)), sum(text_lengths(each).sum() for each in held)
            while rows < most_rows and size < SIZES.label_characters_at_once:
                if (block := next(stream, None)) is None:
                    break
                held.append(block)
                rows, size = rows + len(block), size + text_lengths(block).sum()
        if not all(have := [sum(map(len, held)) for held in waiting]):
            if any(have):
                raise ValueError("some of its labels end before the others")
            return
        joined = [held[0] if len(held) == 1 else np.ma.concatenate(held) for held in waiting]
        fitting = (
            text_lengths(each[:most_rows]).cumsum() <= SIZES.label_characters_at_once
            for each in joined
        )
        count = max(min(int(each.sum()) for each in fitting), 1)
        yield [each[:count] for each in joined]
        waiting = [[each[count:]] for each in joined]


def are_present(block: Array) -> Array:
    """Tell which labels of a block are not masked, NaN, NaT or empty."""
    values = np.ma.getdata(block)
    known = values != "" if values.dtype == TEXT else values == values
    return np.asarray(~np.ma.getmaskarray(block) & known)


def factorized(values: Array) -> tuple[Array, Array]:
    """Return the distinct labels in sorted order, and each label's position among those."""
    if values.dtype != TEXT:
        return np.unique(values, return_inverse=True)
    texts = values.tolist()  # hashing these is far quicker than sorting them all
    place_of = {text: position for position, text in enumerate(sorted(set(texts)))}
    positions = np.fromiter(map(place_of.__getitem__, texts), np.intp, len(texts))
    return np.array([*place_of], TEXT), positions


def as_number(text: str, decimal: str = ".") -> float:
    """Return the number that text spells, with 1 and 0 for true and false, or else NaN."""
    if decimal == ",":  # a point may then part thousands, so it must fail
        text = text.replace(".", "?").replace(",", ".")
    try:
        return float(_TRUTHS.get(text.lower(), text))
    except ValueError:
        return np.nan


def as_numbers(block: Array, decimal: str = ".") -> Array:
    """Return a block of labels as float64, with NaN for any that is not a number."""
    if block.dtype.kind in "biuf":
        return np.ma.filled(block.astype(np.float64), np.nan)
    if block.dtype != TEXT:
        return np.full(len(block), np.nan)
    texts, positions = factorized(np.ma.filled(block, ""))
    return np.array([as_number(text, decimal) for text in texts])[positions]


def text_lengths(block: Array) -> Array:
    """Return the length of each label in a block of text, or zeros for any other kind."""
    if block.dtype != TEXT:
        return np.zeros(block.size, np.int64)
    return np.fromiter(map(length_hint, np.ma.getdata(block).flat), np.int64, block.size)


def safe_name(name: str) -> str:
    """Respell `name` so that NetCDF and Zarr accept it."""
    return re.sub(r"\W", "_", name).lstrip("_") or "label"


def plain(values: Array) -> Array:
    """Convert text of any kind to `str` objects, and numbers to the machine's byte order."""
    if values.dtype.kind in "biufM":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    texts = [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in np.ma.getdata(values).reshape(-1).tolist()
    ]
    text = np.array(texts, TEXT).reshape(values.shape)
    return np.ma.array(text, mask=np.ma.getmask(values)) if np.ma.is_masked(values) else text


def typed_like(absent: Labels, other: Labels) -> Labels:
    """Return labels that are all missing, as many as `absent` has, in the type of `other`."""

    def blocks() -> Iterator[Array]:
        blank = "" if other.dtype == TEXT else 0
        return (
            np.ma.array(np.full(len(each), blank, other.dtype), mask=True)
            for each in absent.blocks()
        )

    return replace(other, shape=absent.shape, blocks=blocks)


BlocksOfEach = Callable[[Sequence[Labels]], Iterable[Iterable[Array]]]


def stacked(parts: Sequence[Labels], reading: BlocksOfEach | None = None) -> Labels:
    """Join the labels of several inputs end to end. Where their types clash they become text.

    `reading` gives the blocks of each part in turn, and may fetch them ahead.
    """
    first = parts[0]
    kinds = {part.dtype.kind for part in parts}
    alike = (len(kinds) == 1 or kinds <= set("iuf")) and all(
        times.same_calendar(part.calendar, first.calendar)
        and part.attributes.get("units") == first.attributes.get("units")
        for part in parts
    )
    dtype = np.result_type(*(part.dtype for part in parts)) if alike else TEXT
    if dtype.kind == "f" and any(p.dtype.kind in "iu" and p.dtype.itemsize == 8 for p in parts):
        dtype, alike = TEXT, False  # float64 would round large ids

    def blocks() -> Iterator[Array]:
        all_blocks = reading(parts) if reading else (part.blocks() for part in parts)
        for part, own in zip(parts, all_blocks, strict=True):
            for block in own:
                yield block.astype(dtype, copy=False) if alike else part.as_text(block)

    same_type = all(part.arrow_type == first.arrow_type for part in parts)
    return replace(
        first,
        shape=(sum(part.shape[0] for part in parts),),
        dtype=dtype,
        blocks=blocks,
        library_bytes=max(part.library_bytes for part in parts),
        attributes=first.attributes if alike else {},
        are_categories=any(part.are_categories for part in parts),
        arrow_type=first.arrow_type if same_type and alike else None,
    )
