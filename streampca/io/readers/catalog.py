"""This module describes the arrays in a file, and works out which of them the user means."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca import wording
from streampca.errors import InputError
from streampca.io.readers.matrix import ROW_LABELS
from streampca.io.readers.tables.table import NUMBERS, Field


@dataclass(frozen=True)
class Listed:
    """This describes one array or table, as `streampca inspect` shows it."""

    name: str
    shape: tuple[int | None, ...]  # a text table's rows are not counted
    dtype: str
    numeric: bool
    chunks: tuple[int, ...] | None = None
    encoding: str = ""
    dimensions: tuple[str | None, ...] = ()
    columns: tuple[Field, ...] = ()

    @classmethod
    def of(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        dimensions: tuple[str | None, ...] = (),
        chunks: tuple[int, ...] | None = None,
        encoding: str = "",
    ) -> "Listed":
        numeric = dtype.kind in "biuf"
        spelt = dtype.name if numeric else "text" if dtype.kind in "OSUT" else str(dtype)[:40]
        return cls(name, shape, spelt, numeric, chunks, encoding, dimensions)

    @classmethod
    def of_table(
        cls, name: str, rows: int | None, fields: Sequence[Field], encoding: str
    ) -> "Listed":
        """Describe a table. Its row labels do not count towards its width."""
        numeric = any(each.holds == NUMBERS for each in fields)
        width = sum(each.holds != ROW_LABELS for each in fields)
        return cls(name, (rows, width), "table", numeric, None, encoding, (), tuple(fields))

    def __str__(self) -> str:
        return f"{self.name} ({wording.shape(self.shape)} {self.dtype})"


def choose(arrays: Sequence[Listed], aside: Collection[str], place: object) -> str:
    """Return the name of the only array that could be the data, or refuse to guess.

    The arrays named in `aside` only describe the data, and so are not candidates.
    """
    candidates = [
        array
        for array in arrays
        if array.numeric and len(array.shape) >= 2 and array.name not in aside
    ]
    if len(candidates) > 1:
        raise InputError(
            f"{place} holds more than one array that could be the data: "
            f"{wording.some(candidates)}. Name one with --dataset."
        )
    if not candidates:
        raise InputError(
            f"{place} holds no matrix of numbers that could be the data{_contents(arrays)}. Give "
            "a file that does, or name one with --dataset."
        )
    return candidates[0].name


def not_found(name: str, arrays: Sequence[Listed], place: object) -> InputError:
    """Return the error for a dataset that is not among `arrays`, with a guess at what was meant."""
    guess = wording.did_you_mean(name, (array.name for array in arrays), "--dataset {}")
    remedy = guess or "Name one with --dataset."
    return InputError(f"{place} has no array {name!r}{_contents(arrays)}. {remedy}")


def _contents(arrays: Sequence[Listed]) -> str:
    return f"; it has {wording.some(arrays)}" if arrays else "; it has no arrays at all"


def dataset_notes(datasets: Iterable[str | None]) -> list[str]:
    """Return a warning if arrays of different names are being taken for the same thing.

    `datasets` names the arrays of the inputs, after any that a model was fitted on.
    """
    names = [name for name in dict.fromkeys(datasets) if name not in (None, "/")]
    note = (
        f"Arrays of different names are taken for the same thing: {wording.some(names)}. If they "
        "are not, choose with --dataset."
    )
    return [note] if len(names) > 1 else []
