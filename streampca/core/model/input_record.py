"""What a model records of how its input was read, so that it reads others alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class InputRecord:
    """The facts that binding an input has settled. Its field names are a stored format.

    A model file keeps them among its options, where they are not at their defaults.
    """

    variables: tuple[str, ...] = ()  # that were set side by side
    column_conditions: tuple[str, ...] = ()  # those of `--where` that chose columns
    turned_table: bool = False  # whether it was a table whose samples are its columns
    carried: tuple[str, ...] = ()  # a table's labels, which must stay out of a row's total
    row_grid: str | None = None  # the sample axes, if several, as `grid_text` spells them
    measured_columns: int | None = None  # behind any computed labels that steps go by
    normalized_columns: int | None = None  # in a row's total or norm, if a step takes that
    dataset: str | None = None  # the array's name, if all the inputs had the same

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """Read the record from a model's options."""
        found = {each.name: options[each.name] for each in fields(cls) if options.get(each.name)}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in found.items()})  # type: ignore[arg-type]

    def as_options(self) -> dict[str, Any]:
        """Return the facts that are set, as JSON holds them."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items() if v}
