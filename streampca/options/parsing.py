"""Options are checked once, here, whether they come as flags, keywords or config keys."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from streampca import wording
from streampca.errors import InputError
from streampca.options.table import ROWS, Options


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
