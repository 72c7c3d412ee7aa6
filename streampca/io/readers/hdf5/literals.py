"""This module reads the column names that pandas pickles in attributes, without unpickling.

`pickletools` only lists a pickle's instructions. Those that spell out lists, tuples, text and
numbers are followed here. The reading stops at any other, and so at any that could run code.
"""

import pickletools
from typing import Any

_VALUES = ("STRING", "UNICODE", "INT", "LONG", "FLOAT")  # PyTables writes protocol 0
_MARK = object()


def literal_in(attribute: object) -> Any:
    """Return the value in `attribute` if it is a pickle of plain values, and otherwise None."""
    if not isinstance(attribute, bytes):
        return None
    stack: list[Any] = []
    memo: dict[Any, Any] = {}

    def since_mark() -> list[Any]:
        items = []
        while (item := stack.pop()) is not _MARK:
            items.append(item)
        return items[::-1]

    try:
        for instruction, argument, _ in pickletools.genops(bytes(attribute)):
            match instruction.name:
                case "MARK":
                    stack.append(_MARK)
                case "LIST" | "TUPLE" as kind:
                    stack.append(since_mark() if kind == "LIST" else tuple(since_mark()))
                case "APPEND":
                    item = stack.pop()
                    stack[-1].append(item)
                case "PUT":
                    memo[argument] = stack[-1]
                case "GET":
                    stack.append(memo[argument])
                case "STOP":
                    return stack.pop()
                case name if name in _VALUES:
                    stack.append(argument)
                case _:
                    return None
    except (ValueError, LookupError, AttributeError):
        pass
    return None
