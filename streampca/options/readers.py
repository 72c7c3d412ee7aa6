"""The readers that take an option's value, as users write it, to the type of its field.

The annotation of each one's argument is the type of the Python keyword. A value that makes no
sense raises `ValueError`, and the table of options supplies the message.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sized
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from streampca.findings import DOUBTS

PathLike = str | os.PathLike[str]
Items = str | int | slice | Iterable[str | int | slice]
Markers = str | float | Iterable[str | float]

_MOST_NAMES = 8


def count_or_fraction(value: float | Literal["mle"]) -> int | float | str:
    """Read a number of components, a share of the variance, or "mle"."""
    number: Any = value
    if isinstance(number, str):
        if number == "mle":
            return number
        number = int(number) if number.isdecimal() else float(number)
    if isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 1:
        return int(number)
    if isinstance(number, Real) and 0 < float(number) < 1:
        return float(number)
    raise ValueError(value)


def function(value: Callable[[str, int, int | None], object]) -> object:
    """Take a callback."""
    if not callable(value):
        raise ValueError(value)
    return value


def share(value: str | tuple[int, int]) -> tuple[int, int]:
    """Read "I/N" as the index of a shard and the number of shards."""
    index, count = map(int, value if isinstance(value, tuple | list) else str(value).split("/"))
    if not 0 <= index < count:
        raise ValueError(value)
    return index, count


def items(value: Items) -> tuple[int | str, ...]:
    """Read a list. Text is split at its commas, and each item of a sequence stands as it is."""
    if isinstance(value, str):
        return (value,) if value.startswith("@") else tuple(map(str.strip, value.split(",")))
    found: list[int | str] = []
    for item in value if isinstance(value, Iterable) else [value]:
        if isinstance(item, slice):
            ends = (item.start, item.stop, item.step)
            found.append(":".join("" if end is None else str(end) for end in ends))
        elif isinstance(item, Integral | str) and not isinstance(item, bool):
            found.append(str(item) if isinstance(item, str) else int(item))
        else:
            raise ValueError(item)
    if not found:
        raise ValueError(value)
    return tuple(found)


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    """Read a list of names as `items` does, without repeats, and keep `row_share(a,b)` whole."""
    if isinstance(value, str):
        value = map(str.strip, re.split(r",(?![^()]*\))", value))
    found = tuple(dict.fromkeys(map(str, items(value))))
    if "" in found:
        raise ValueError(value)
    return found


def doubts(value: str | Iterable[str]) -> tuple[str, ...]:
    """Read a list of the names of doubts, which may be empty."""
    found = names(value) if value else ()
    if not set(found) <= set(DOUBTS):
        raise ValueError(value)
    return found


def term(text: str) -> tuple[str, str]:
    """Split `C(label)` or `I(label)`, as patsy has them, into the letter and the label."""
    found = re.fullmatch(r"([CI])\((.+)\)", text)
    return (found[1], found[2].strip()) if found else ("", text)


def names_or_columns(value: Any) -> Any:
    """Read a list of names, or else a frame, a dict or an array as named columns of values."""
    if isinstance(value, str) or (
        isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    ):
        return names(value)
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        columns = {str(name): value[name] for name in getattr(value, "columns", value)}
    elif getattr(value, "ndim", 1) == 2:
        columns = {str(at): value[:, at] for at in range(value.shape[1])}
    else:
        columns = {str(getattr(value, "name", None) or 0): name_or_values(value)}
    if not columns:
        raise ValueError(value)
    return columns


def conditions(value: str | Iterable[str]) -> tuple[str, ...]:
    """Read one condition or several, and spell each without spaces around its operator."""
    given = [value] if isinstance(value, str) else value
    return tuple(dict.fromkeys(str(Condition.parsed(each)) for each in given))


def markers(value: Markers) -> tuple[int | str, ...]:
    """Read a list as `items` does, in which fractions are spelt out."""
    if isinstance(value, str):
        return items(value)
    given: Iterable[Any] = value if isinstance(value, Iterable) else [value]
    return items(
        [str(n) if isinstance(n, Real) and not isinstance(n, Integral) else n for n in given]
    )


def delimiter(value: str) -> str:
    """Let "tab" and a typed backslash-t stand for a tab."""
    return "\t" if value in ("\\t", "tab") else value


def encoding(value: str) -> str:
    """Check that Python knows a text encoding by this name."""
    "".encode(value)
    return value


def dtype_name(value: Any) -> str:
    """Let `np.float32` and `np.dtype("float32")` stand for their name."""
    return str(getattr(value, "__name__", value))


def path(value: PathLike) -> str:
    """Read a path as text."""
    return os.fspath(value)


def settings(value: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a dict of a library's keywords."""
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ValueError
    return dict(value)


def size(value: float | str) -> int:
    """Read a number of bytes, which may have a unit such as MB, GiB or Kubernetes' Gi."""
    from pydantic import ByteSize, TypeAdapter

    if isinstance(value, str) and value.rstrip().lower().endswith("i"):
        value = f"{value.rstrip()}B"
    return int(TypeAdapter(ByteSize).validate_python(value))


def name_or_values(value: Any) -> Any:
    """Accept the name of an array, or the array itself."""
    if isinstance(value, Mapping) or not (isinstance(value, Sized) and len(value)):
        raise ValueError(value)
    return value


def names_or_values(value: Any) -> Any:
    """Read a name, a list of names, or else an array. A few texts that all differ are names."""
    if isinstance(value, str):
        return found if (found := names(value))[1:] else value
    if not isinstance(value, list | tuple):
        return name_or_values(value)
    are_texts = len(value) <= _MOST_NAMES and all(isinstance(each, str) and each for each in value)
    return names(value) if are_texts and len(set(value)) == len(value) else [*name_or_values(value)]


def total(value: float | Literal["median"]) -> float | str:
    """Read the sum that rows are scaled to."""
    if value == "median":
        return value
    if isinstance(value, bool) or not (isinstance(value, str | Real) and 0 < float(value) < 1e100):
        raise ValueError(value)
    return float(value)


_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|==?|<|>)\s*([^\s=].*?)\s*")


class Condition(NamedTuple):
    """One `--where`: a label's name, an operator and a value as text. It is never evaluated."""

    name: str
    operator: str
    value: str

    @classmethod
    def parsed(cls, text: str) -> "Condition":
        """Split `NAME OP VALUE`, or raise `ValueError`."""
        if not (found := _CONDITION.fullmatch(text)):
            raise ValueError(text)
        return cls(unquoted(found[1]), found[2].replace("==", "="), found[3])

    def __str__(self) -> str:
        return "".join(self)


def unquoted(text: str) -> str:
    """Return text without the spaces and any pair of quotes around it."""
    found = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text := text.strip())
    return found[2] if found else text
