"""The arrays in a file, and which of them the user means."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from streampca import wording
from streampca.errors import InputError


@dataclass(frozen=True)
class Listed:
    """One array, as `streampca inspect` shows it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    numeric: bool
    chunks: tuple[int, ...] | None = None
    encoding: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({wording.shape(self.shape)} {self.dtype})"


def choose(arrays: Sequence[Listed], place: object, preferred: str | None = None) -> str:
    """The name of the array to read, where the user named none."""
    if any(array.name == preferred for array in arrays) and preferred is not None:
        return preferred
    # Arrays of higher rank and sparse matrices count too. Otherwise the time bounds beside a
    # climate field, or the embedding beside a count matrix, would be taken for the data.
    candidates = [
        array
        for array in arrays
        if array.numeric and (len(array.shape) >= 2 or array.name.endswith("/indptr"))
    ]
    sparse = [array.name.removesuffix("/indptr") for array in candidates if len(array.shape) < 2]
    if sparse:
        dense = [array for array in candidates if len(array.shape) >= 2]
        remedy = (
            f"Name a dense one with --dataset: {wording.some(dense)}."
            if dense
            else "Give a dense array."
        )
        raise InputError(
            f"{place} holds sparse data ({wording.some(sparse)}), which cannot be read. {remedy}"
        )
    if len(candidates) > 1:
        raise InputError(
            f"{place} holds more than one array that could be the data: "
            f"{wording.some(candidates)}. Name one with --dataset."
        )
    if not candidates:
        raise InputError(
            f"{place} holds no 2-D array of numbers{_contents(arrays)}. Give a file that does."
        )
    return candidates[0].name


def not_found(name: str, arrays: Sequence[Listed], place: object) -> InputError:
    nearest = get_close_matches(name, [array.name for array in arrays], n=1)
    remedy = f"Did you mean --dataset {nearest[0]}?" if nearest else "Name one with --dataset."
    return InputError(f"{place} has no dense array {name!r}{_contents(arrays)}. {remedy}")


def _contents(arrays: Sequence[Listed]) -> str:
    return f"; it has {wording.some(arrays)}" if arrays else "; it has no arrays at all"
