"""`help(streampca.fit)` and its like explain each keyword in the words of the table."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from streampca.options.spelling import as_keywords
from streampca.options.table import ROWS, accepted_by

_Function = TypeVar("_Function", bound=Callable[..., Any])


def explaining_options_of(verb: str) -> Callable[[_Function], _Function]:
    """Return a decorator that adds a verb's options to a function's docstring."""

    def explain(function: _Function) -> _Function:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Other Parameters", "-" * 16]
        for name in accepted_by(verb):
            text = textwrap.fill(as_keywords(ROWS[name].help), 76)
            lines += [name, textwrap.indent(text, "    ")]
        function.__doc__ = "\n".join(lines)
        return function

    return explain
