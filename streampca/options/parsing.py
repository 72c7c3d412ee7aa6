"""The one check of options, and their spelling as flags, Python keywords or config keys.

Errors are written with flags, wherever they arise, and respelt on their way to a caller who uses
something else, so a worker need not know who called. Warnings stay as they are written, because
models store them and programs filter them by their text.
"""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, cast, get_args, get_origin

from streampca import wording
from streampca.credentials import using_storage_options
from streampca.errors import InputError, StreamPCAError, refusal_of_path
from streampca.findings import DOUBTS
from streampca.options.table import ROWS, Options, accepted_by


def parse_options(given: Mapping[str, Any], accepted: Collection[str]) -> Options:
    """Check the `given` values, of which None means "not given", against the table."""
    values = {name: value for name, value in given.items() if value is not None}
    if "no_center" in values:  # the flag's own spelling
        values["center"] = not values.pop("no_center")
    for name in values:
        if name not in accepted:
            meant = "n_components" if name == "k" else name
            guess = None if name in ROWS else wording.did_you_mean(meant, accepted)
            remedy = guess or f"It takes {', '.join(accepted)}."
            raise InputError(f"This job has no option {name!r}. {remedy}")
    ways = [flag(name) for name in ("scheduler", "cluster", "client") if name in values]
    if len(ways) > 1:
        raise InputError(f"{' and '.join(ways)} each name a cluster. Give just one.")
    return Options().updated({name: checked(name, value) for name, value in values.items()})


def flag(name: str) -> str:
    """Return an option's flag, which is how the source of every message spells it."""
    return "-k" if name == "n_components" else "--" + name.replace("_", "-")


def choices_of(name: str) -> tuple[str, ...]:
    """Return the words that an option's type allows, such as those of `--missing`."""
    kind = Options.__annotations__[name]
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    return tuple(word for each in literals for word in get_args(each))


def is_switch(name: str) -> bool:
    """Tell whether an option is only on or off, so that its flag takes no value."""
    return Options.__annotations__[name] in (bool, bool | None)


def expected(name: str) -> str:
    """Return a phrase for the values that an option takes."""
    return ROWS[name].expects or wording.either(choices_of(name) or ("True", "False"))


def checked(name: str, value: Any) -> Any:
    row = ROWS[name]
    try:
        return _validator(name)(row.read(value) if row.read else value)
    except (LookupError, TypeError, ValueError):
        shown = f"this {type(value).__name__}" if row.secret else repr(value)
        raise InputError(f"{flag(name)} cannot be {shown}. Give {expected(name)}.") from None


@cache
def _validator(name: str) -> Any:
    from pydantic import Field, TypeAdapter  # only now, since it would slow `--help` down

    kind: Any = Annotated[Options.__annotations__[name], Field(**ROWS[name].limits)]
    return TypeAdapter(kind).validate_python


_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

_NAMES = {flag(name): name for name in ROWS}
_NAMES |= {off: name for name, row in ROWS.items() for off in re.findall(r"--no-[\w-]+", row.usage)}
_WORDS = "|".join(word for name in ROWS for word in choices_of(name) if word[0].isalpha())
_CHOICE = rf"(?:{_WORDS}|local|cp1252|utf-16)(?![\w-])"
_DOUBT = rf"(?<=--allow )(?:{'|'.join(DOUBTS)})(?![\w-])"
_NAMING = "--sample-axes", "--row-mask", "--column-mask", "--column-weights"
_NAME = "|".join(  # that a remedy gives to one of those, unquoted
    rf"(?<=ive {each} )(?!(?:an|finite|from|numbers|or|the)\b)[\w/,]*\w" for each in _NAMING
)
_SETTING = re.compile(r"\b(give|pass|try|with|or) $", re.IGNORECASE)  # rather than just naming
# A flag, and any value after it: a number, quoted text, or one or more of an option's words.
_MENTION = re.compile(
    rf"(?<![^\s(])({'|'.join(_NAMES)})(?![\w/-]|\.\w)"
    rf"(?: (\d+\b(?!,\d)|'[^']*'|{_DOUBT}|{_NAME}|{_CHOICE}(?:(?:, | or ){_CHOICE})*))?"
)
_QUOTED = r"(?<![^\s(])'[^'\n]*'(?!\w)"
_Function = TypeVar("_Function", bound=Callable[..., Any])


def as_keywords(text: str, given: Iterable[object] = ()) -> str:
    """Respell a message for Python, so that `--missing drop` becomes `missing="drop"`.

    The caller's own words stay as they are: what is quoted, and any paths among `given`.
    """
    return _respelt(text, given, ROWS, "=", ("False", "True"))


def as_keys(text: str, keys: Collection[str], given: Iterable[object] = ()) -> str:
    """Respell the options `keys` for TOML, so that `--log1p` becomes `log1p = true`."""
    return _respelt(text, given, keys, " = ", ("false", "true"))


@contextmanager
def errors_spelt(spell: Callable[[str], str]) -> Iterator[None]:
    """Respell the message of any of our errors that leaves the block."""
    try:
        yield
    except StreamPCAError as error:
        error.reword(spell)
        raise


def called_from_python(
    function: Callable[_Arguments, _Returned],
) -> Callable[_Arguments, _Returned]:
    """Decorate a public function: put its `storage_options` in force, and respell its errors.

    So a function that takes `storage_options` only declares it, and never passes it on.
    """

    @wraps(function)
    def respelling(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
        try:  # rather than `errors_spelt`, which costs as much as scoring a row
            if (storage_options := keywords.get("storage_options")) is None:
                return function(*arguments, **keywords)
            with using_storage_options(checked("storage_options", storage_options)):
                return function(*arguments, **keywords)
        except StreamPCAError as error:
            error.reword(lambda text: as_keywords(text, [*arguments, *keywords.values()]))
            error.reword(wording.printable)
            raise
        except OSError as error:
            if refusal := refusal_of_path(error):
                raise refusal from error
            raise

    return respelling


def _own_words(given: Iterable[object]) -> Iterator[str]:
    """Yield a pattern for each name of a file or a folder in `given` that looks like a flag."""
    for each in given:
        if isinstance(each, list | tuple):
            yield from _own_words(each)
        elif isinstance(each, str | os.PathLike):
            yield from map(re.escape, filter(_MENTION.search, re.split(r"[/\\*]", str(each))))


def _respelt(
    text: str, given: Iterable[object], names: Collection[str], equals: str, truths: tuple[str, str]
) -> str:
    own = [found.span() for found in re.finditer("|".join([_QUOTED, *_own_words(given)]), text)]

    def respell(mention: re.Match[str]) -> str:
        name, value = _NAMES[mention[1]], mention[2]
        if name not in names or any(start <= mention.start() < stop for start, stop in own):
            return mention[0]
        if is_switch(name):
            is_off = mention[1].startswith("--no-")
            is_set = is_off or _SETTING.search(text, 0, mention.start())
            return mention[0].replace(
                mention[1], name + equals + truths[not is_off] if is_set else name
            )
        if value and mention[1] in ("--allow", *_NAMING) and not re.fullmatch(r"\d+|'.*", value):
            value = f'"{value}"'
        elif value and value[0].isalpha():
            value = re.sub(_CHOICE, r'"\g<0>"', value)
        return name + equals + value if value else name

    return _MENTION.sub(respell, text)


def taking_options_of(verb: str) -> Callable[[_Function], _Function]:
    """Return the decorator for a public function that takes a verb's options as keywords.

    It adds them to the function's docstring, and has its errors spell them as keywords.
    """

    def explain(function: _Function) -> _Function:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Other Parameters", "-" * 16]
        for name in accepted_by(verb):
            text = textwrap.fill(as_keywords(ROWS[name].help), 76)
            lines += [f"{name} : {expected(name)}", textwrap.indent(text, "    ")]
        function.__doc__ = "\n".join(lines)
        return cast(_Function, called_from_python(function))

    return explain
