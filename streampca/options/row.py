"""An `Option` is one row of the table of options: all that is known about one of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any


class Affects(Enum):
    """This says which results an option can change, and so which digests it must enter."""

    MOMENTS = auto()  # the rows or their sums, and so everything after them
    SOLVE = auto()  # the model that is made from given moments
    SCORES = auto()  # what is written from a given model
    NOTHING = auto()  # only how, where or whether the job runs


class Role(IntEnum):
    """What a job does with a row label that an option names. They are applied in this order."""

    MASK = auto()  # leaves out the rows where it is false, and gives them blank scores
    WEIGHT = auto()  # says how many times each row counts
    GROUP = auto()  # sorts the rows into groups, each with its own mean
    COVARIATE = auto()  # is regressed out
    BATCH = auto()  # sorts the rows into batches, within which columns are ranked
    CARRY = auto()  # is written beside the results
    FILTER = auto()  # chooses rows, as if the others were not there


@dataclass(frozen=True)
class Option:
    """A row gives an option's flags, help, checks and effects.

    The defaults are the cautious ones: unless its row says otherwise, an option enters every
    digest, is recorded in the model, and is taken from there by `transform`.
    """

    usage: str  # its flags, then any name for its value. Empty where only Python can give it.
    help: str
    panel: str  # its heading in `--help` and in the manual
    verbs: tuple[str, ...]  # that accept it
    expects: str = ""  # completes "Give ..." after a bad value; by default, the choices
    read: Callable[[Any], Any] | None = None  # takes what a user may give to the field's type
    limits: Mapping[str, Any] = field(default_factory=dict)  # keywords of pydantic's `Field`
    page: str = ""  # of the manual, which says more
    affects: Affects = Affects.MOMENTS
    # Whether it only points at something, such as columns or weights, that is digested itself.
    indirect: bool = False
    recorded: bool = True  # whether a model keeps it, as it was given
    inherited: bool = True  # whether `transform` takes a recorded value from the model
    repeats: bool = False  # whether its flag is given once for each of its values
    role: Role | None = None  # of the row labels that it names
    secret: bool = False  # whether its value must never be shown
    in_config: bool = True  # whether a nightly job takes it as a key, provided `reduce` takes it

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]


def option(default: Any, usage: str, help: str, **details: Any) -> Any:
    """Declare a field of `Options`. The other arguments are those of `Option`."""
    row = Option(usage, help, **details)
    return field(default=default, repr=not row.secret, metadata={"row": row})
