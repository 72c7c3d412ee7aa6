"""`help(streampca.fit)` and its like explain each keyword in the words of the table."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar, cast

from streampca.options.spelling import as_keywords, called_from_python
from streampca.options.table import ROWS, accepted_by

_Function = TypeVar("_Function", bound=Callable[..., Any])


def taking_options_of(verb: str) -> Callable[[_Function], _Function]:
    """Return the decorator for a public function that takes a verb's options as keywords.

    It adds them to the function's docstring, and has its errors spell them as keywords.
    """

    def explain(function: _Function) -> _Function:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Other Parameters", "-" * 16]
        for name in accepted_by(verb):
            text = textwrap.fill(as_keywords(ROWS[name].help), 76)
            lines += [name, textwrap.indent(text, "    ")]
        function.__doc__ = "\n".join(lines)
        return cast(_Function, called_from_python(function))

    return explain
