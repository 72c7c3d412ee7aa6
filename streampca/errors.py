"""The exceptions that streampca raises, each with the command's exit status for it."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from streampca.credentials import redacted

_BAD_PATH = {errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR}


class StreamPCAError(Exception):
    """Base of every error that streampca raises on purpose. URLs in its message are redacted."""

    exit_status: ClassVar[int] = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))

    def reword(self, change: Callable[[str], str]) -> None:
        """Rewrite the message in place."""
        self.args = (change(str(self)),)


class RunError(StreamPCAError):
    """Failure of a job while it ran, as on a full disk. It is safe to run the job again."""


class InputError(StreamPCAError, ValueError):
    """Refusal of an input or an option. The message says where, why, and what to do."""

    exit_status = 2
    culprit: str | None = None  # the address of the one input at fault, where that is known


class OutputBusyError(StreamPCAError):
    """Refusal to write an output that another run is writing."""

    exit_status = 4


class StreamPCAWarning(UserWarning):
    """Warning that the result stands, but that something about the data deserves a look."""


class NoMatchError(InputError):
    """Refusal of a path or a glob that names nothing."""


class EmptyPartError(InputError):
    """Refusal of a dataset's part with no rows, as writers leave. Skipped if there are others."""


class InputChangedError(InputError):
    """Refusal of an input that has changed since the job began."""


class BudgetError(InputError):
    """Refusal of a job that cannot fit in its memory budget."""

    dry_run: Any = None  # its smallest plan, if a plan is all that was asked for


class BadValueError(InputError):
    """Refusal of one value. Callers that know better where it lies restate it with `moved`."""

    def __init__(
        self, row: int, column: int, cause: str, place: str = "The input", label: str | None = None
    ) -> None:
        super().__init__(row, column, cause, place, label)
        self.row, self.column, self.cause, self.place, self.label = row, column, cause, place, label

    def moved(self, rows: int, place: str | None = None) -> "BadValueError":
        """Return a copy whose row is `rows` further on, and in `place` if that is given."""
        row = self.row + int(rows)
        return BadValueError(row, self.column, self.cause, place or self.place, self.label)

    def among(self, kept: Any) -> "BadValueError":
        """Restate a row of `block[kept]` as one of the block. None stands for all its rows."""
        return self if kept is None or self.row < 0 else self.moved(kept[self.row] - self.row)

    def labelled(self, label: str) -> "BadValueError":
        """Return a copy that names the column by `label`, unless it has a label already."""
        error = BadValueError(self.row, self.column, self.cause, self.place, self.label or label)
        error.culprit = self.culprit
        return error

    def reword(self, change: Callable[[str], str]) -> None:
        self.cause = change(self.cause)
        self.args = self.row, self.column, self.cause, self.place, self.label

    def __str__(self) -> str:
        where = f"row {self.row}, column {self.label or self.column} (counting from 0)"
        return f"{self.place}: {where} {self.cause}"


@contextmanager
def blaming(address: str | None) -> Iterator[None]:
    """Name the input at `address` as the culprit of any refusal that has none yet."""
    try:
        yield
    except InputError as error:
        error.culprit = error.culprit or address
        raise


def refusal_of_path(error: BaseException | None) -> InputError | None:
    """Convert an `OSError` about an unusable path to an `InputError`, or else return None."""
    if isinstance(error, OSError) and error.errno in _BAD_PATH and error.filename:
        return InputError(f"{error.filename} cannot be used: {error.strerror}. Check the path.")
    return None


def missing_extra(what: str, extra: str) -> InputError:
    """Return the error that says how to install the optional dependencies that `what` needs."""
    return InputError(
        f'{what} needs an extra. In streampca\'s clone, run: pip install ".[{extra}]"'
    )
