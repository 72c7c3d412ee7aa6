"""This module renders a model as Jupyter shows it, and needs no extra."""

from streampca.core.model.data import Model
from streampca.reporting.components import component_rows
from streampca.reporting.templating import filled
from streampca.verbs import summaries

_MOST_COMPONENTS = 10


def model_html(model: Model) -> str:
    return filled(
        "notebook.html",
        model=model,
        components=component_rows(model, _MOST_COMPONENTS),
        steps=summaries.step_texts(model),
    )
