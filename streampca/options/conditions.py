"""A condition is one `--where`. It is only ever parsed, and never evaluated as code."""

import re
from typing import NamedTuple

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|==?|<|>)\s*([^\s=].*?)\s*")


class Condition(NamedTuple):
    """A condition compares the label `name` with a value, which is still text."""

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
