"""Rendering of the HTML templates. Every value is escaped, unless it is `Markup`."""

from typing import Any

import jinja2

from streampca import wording
from streampca.core.model.data import Model
from streampca.reporting.components import component_rows
from streampca.verbs import summaries

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_MOST_NOTEBOOK_COMPONENTS = 10


_ENVIRONMENT.filters |= {"format_as": format, "shortened": wording.shortened}


def render(template: str, **values: Any) -> str:
    """Render the named template with `values`."""
    return _ENVIRONMENT.get_template(template).render(values)


def model_html(model: Model) -> str:
    """Render a model's summary for Jupyter, without any optional dependency."""
    return render(
        "notebook.html",
        model=model,
        components=component_rows(model, _MOST_NOTEBOOK_COMPONENTS),
        steps=summaries.step_texts(model),
    )
