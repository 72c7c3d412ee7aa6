"""This module fills the HTML templates. Every value is escaped, unless it is `Markup`."""

from typing import Any

import jinja2

from streampca import wording

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"format_as": format, "shortened": wording.shortened}


def filled(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
