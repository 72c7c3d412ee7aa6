"""Messages spell an option as their reader did: as a flag, a Python keyword or a config key.

They are written with flags, wherever they arise, and respelt on their way to a caller who uses
something else. So a worker need not know who called, and a model's notes are the same for all.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from streampca.errors import StreamPCAError
from streampca.options.parsing import choices_of, flag
from streampca.options.table import ROWS, Options

Spelling = Callable[[str], str]

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

_NAMES = {flag(name): name for name in ROWS} | {"--no-header": "header", "--no-center": "center"}
_WORDS = "|".join(word for name in ROWS for word in choices_of(name) if word[0].isalpha())
_CHOICE = rf"(?:{_WORDS}|local)(?![\w-])"
# A flag, and any value after it: a number, quoted text, or one or more of an option's words.
_MENTION = re.compile(
    rf"(?<![^\s(])({'|'.join(_NAMES)})(?![\w/-]|\.\w)"
    rf"(?: (\d+\b(?!,\d)|'[^']*'|{_CHOICE}(?:(?:, | or ){_CHOICE})*))?"
)


def as_flags(text: str) -> str:
    """Leave a message as it is written."""
    return text


def as_keywords(text: str) -> str:
    """Respell a message for Python, so that `--missing drop` becomes `missing="drop"`."""
    return _respelt(text, ROWS, "=", ("False", "True"))


def as_keys(text: str, keys: Collection[str]) -> str:
    """Respell the options `keys` for TOML, so that `--log1p` becomes `log1p = true`."""
    return _respelt(text, keys, " = ", ("false", "true"))


@contextmanager
def errors_spelt(spell: Spelling) -> Iterator[None]:
    """Respell the message of any of our errors that leaves the block."""
    try:
        yield
    except StreamPCAError as error:
        error.reword(spell)
        raise


def called_from_python(
    function: Callable[_Arguments, _Returned],
) -> Callable[_Arguments, _Returned]:
    """Have a public function's errors spell options as keywords."""

    @wraps(function)
    def respelling(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
        with errors_spelt(as_keywords):
            return function(*arguments, **keywords)

    return respelling


def _respelt(text: str, names: Collection[str], equals: str, truths: tuple[str, str]) -> str:
    def respell(mention: re.Match[str]) -> str:
        name, value = _NAMES[mention[1]], mention[2]
        if name not in names:
            return mention[0]
        if Options.__annotations__[name] in (bool, bool | None) and not text.startswith(
            " cannot be", mention.end()
        ):
            truth = truths[not mention[1].startswith("--no-")]
            return mention[0].replace(mention[1], name + equals + truth)
        if value and value[0].isalpha():
            value = re.sub(_CHOICE, r'"\g<0>"', value)
        return name + equals + value if value else name

    return _MENTION.sub(respell, text)
