"""What a row of the table of findings holds."""

from enum import Enum, auto
from typing import NamedTuple


class Grade(Enum):
    """What becomes of a finding."""

    FACT = auto()  # It was asked for, is normal, or has one sensible reading. Summaries list it.
    WARNING = auto()  # The result is right under every reading, but may be unexpected.
    DOUBT = auto()  # Two plausible readings give different results, so the job stops and asks.


class Kind(NamedTuple):
    """One row of the table. Its texts are templates for `str.format`."""

    grade: Grade
    message: str
    remedy: str = ""  # that settles a doubt, besides `--allow`


def fact(message: str) -> Kind:
    return Kind(Grade.FACT, message)


def warning(message: str) -> Kind:
    return Kind(Grade.WARNING, message)


def doubt(message: str, remedy: str) -> Kind:
    return Kind(Grade.DOUBT, message, remedy)
