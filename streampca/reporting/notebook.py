"""A model, as Jupyter shows it. This needs no extra."""

from streampca.core.model import Model
from streampca.engine import describe
from streampca.reporting.components import component_rows
from streampca.reporting.templating import filled

_MOST_COMPONENTS = 10


def model_html(model: Model) -> str:
    return filled(
        "notebook.html",
        model=model,
        components=component_rows(model, _MOST_COMPONENTS),
        steps=describe.step_texts(model),
    )
