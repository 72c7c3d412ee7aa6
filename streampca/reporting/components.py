"""This module says what each component is made of, as the rows of a table."""

from dataclasses import dataclass

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.model.data import Model
from streampca.verbs import summaries

_COLUMNS_NAMED = 3


@dataclass(frozen=True)
class ComponentRow:
    """A row gives one component's variance, any caution about it, and its strongest columns."""

    number: int
    variance: float
    sampling_error: float
    share: float
    cumulative: float
    caution: str
    columns: str


def component_rows(model: Model, most: int) -> list[ComponentRow]:
    shares, errors = model.explained_variance_ratio, model.sampling_error
    return [
        ComponentRow(
            index + 1,
            model.explained_variance[index],
            errors[index],
            shares[index],
            shares[: index + 1].sum(),
            caution,
            ", ".join(
                f"{column_name(model, at)} ({model.components[index, at]:+.2f})"
                for at in strongest(model, index, _COLUMNS_NAMED)
            ),
        )
        for index, caution in enumerate(summaries.cautions(model)[:most])
    ]


def strongest(model: Model, index: int, count: int) -> Array:
    """Return the positions of a component's `count` loadings of largest magnitude, in order."""
    return np.argsort(-np.abs(model.components[index]), kind="stable")[:count]


def column_name(model: Model, position: int) -> str:
    """Return a short name for one of the model's columns: its own, its cell's, or its number."""
    if model.column_names:
        return wording.shortened(model.column_names[position])
    place, _, cell = model.selection.described(int(model.used[position])).partition(" ")
    return wording.shortened(cell or f"column {place}")
