"""The names and digests that users' stored files depend on.

Model ids, the stamps on scores and a nightly job's keys outlive a release, so none of them may
follow from the name of a class, a field or a function. Changing a string here makes finished
outputs look stale, and loses the moments of archived inputs. `tests/released` holds them in place.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

_Record = TypeVar("_Record")

# A nightly job files each input's sums under the name of the pass that made them.
TOTALS_PASS, SURVEY_PASS, MEANS_PASS, MOMENTS_PASS = "totals", "learn", "means", "moments"
REGRESSION_PASS, BATCHES_PASS = "regression", "batches"
CENSUS_PASS, BASELINE_PASS = "census", "baseline"

# These attributes of an output are read back with it. The last two are there only if they apply.
UNIT_LENGTH, SAMPLE_AXES = "streampca_unit_length", "streampca_sample_axes"
STAMP_KEYS = ("model_id", "input_id", UNIT_LENGTH, SAMPLE_AXES)

_ORIGIN = (
    "({number}, Origin(path={path!r}, dataset={dataset!r}, start={start!r}, stop={stop!r}, "
    "fingerprint={fingerprint!r}))"
)


@dataclass(frozen=True)
class StoredAs:
    """Annotation that gives a dataclass field's name in stored files.

    A result that only checkpoints hold needs none, since a new version discards checkpoints.
    """

    name: str


@cache
def stored_names(kind: Any) -> dict[str, str]:
    """Return the stored name for each field of a dataclass."""
    return {each.name: getattr(each.type, "__metadata__", [each])[0].name for each in fields(kind)}


def pack(record: Any) -> dict[str, Any]:
    """Return a dataclass's values by their stored names. Nested ones are named `outer.inner`."""
    parts: dict[str, Any] = {}
    kind: Any = type(record)
    for attribute, name in stored_names(kind).items():
        if is_dataclass(value := getattr(record, attribute)):
            parts |= {f"{name}.{inner}": part for inner, part in pack(value).items()}
        else:
            parts[name] = value
    return parts


def unpack(kind: type[_Record], parts: Mapping[str, Any], prefix: str = "") -> _Record:
    """Undo `pack`. NumPy's scalars and 0-D arrays become Python's own numbers and text."""
    values: dict[str, Any] = {}
    key: Any = kind
    nested = _nested_records(key)
    for attribute, name in stored_names(key).items():
        if attribute in nested:
            values[attribute] = unpack(nested[attribute], parts, f"{prefix}{name}.")
        elif prefix + name in parts:
            part = parts[prefix + name]
            values[attribute] = part.item() if getattr(part, "ndim", None) == 0 else part
    return kind(**values)


@cache
def _nested_records(kind: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass that is a dataclass itself."""
    types = {each.name: getattr(each.type, "__origin__", each.type) for each in fields(kind)}
    return {name: own for name, own in types.items() if is_dataclass(own)}


def fingerprint(entries: Iterable[object]) -> str:
    """Digest built-in values regardless of their order, holding only one at a time."""
    return _unordered(map(_spelling, entries))


def files_fingerprint(files: Iterable[tuple[str, int, int, str]]) -> str:
    """Digest the key, size, modification time and checksum of each file of an input."""
    return _unordered(
        f"Entry(key={key!r}, size={size!r}, modified_ns={modified!r}, checksum={checksum!r})"
        for key, size, modified, checksum in files
    )


def origins_fingerprint(origins: Iterable[Any]) -> str:
    """Digest a sequence of `Origin`s."""
    return _unordered(_ORIGIN.format(number=at, **pack(each)) for at, each in enumerate(origins))


def values_digest(parts: Iterable[object]) -> str:
    """Digest arrays as little-endian float64, and anything else as its text, in order."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(part, "<f8").data)
        else:
            digest.update((part if isinstance(part, str) else _spelling(part)).encode())
    return digest.hexdigest()[:16]


def nested_digest(value: object) -> str:
    """Digest an array by its bytes, or a list by its items. Return anything else's `repr`."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list):
        return fingerprint(enumerate(map(nested_digest, value)))
    return _spelling(value)


def _unordered(texts: Iterable[str]) -> str:
    """Return a digest of texts that does not depend on their order: the sum of their hashes."""
    total = 0
    for text in texts:
        total += int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
    return f"{total % 2**64:016x}"


def _spelling(value: object) -> str:
    """Return a value's `repr`, asserting that it would put none of our class names in a digest."""
    parts = [value]
    for part in parts:
        if (kind := type(part)) is not str:
            assert not kind.__module__.startswith("streampca"), f"{kind} has no spelling"
            parts += part if isinstance(part, (tuple, list)) else ()
    return repr(value)
