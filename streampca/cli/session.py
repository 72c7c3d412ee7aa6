"""One command's dealings with its process: signals, messages and the exit status."""

import json
import signal
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import typer

from streampca.errors import RunError, StreamPCAError

if TYPE_CHECKING:
    from streampca.commands import Result


class _Terminated(KeyboardInterrupt):
    pass


class Session:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.options = {key: value for key, value in parameters.items() if key != "json"}
        self._json = parameters["json"]

    def __enter__(self) -> Self:
        from streampca.cli.terminal import TerminalObserver
        from streampca.commands import Caller

        self._observer = TerminalObserver(bool(self.options.get("quiet")))
        self.caller = Caller(self._observer, baseline_bytes=0)
        self._previous_handler = signal.signal(signal.SIGTERM, _terminate)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._observer.close()
        signal.signal(signal.SIGTERM, self._previous_handler)
        if isinstance(error, MemoryError):
            error = RunError("The machine ran out of memory. Lower --memory and run again.")
        if isinstance(error, StreamPCAError):
            self._fail(f"error: {error}", error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            self._fail("Interrupted. Run the same command again to carry on.", 128 + number)

    def report(self, result: "Result | None") -> None:
        from streampca.cli.terminal import summary

        self.show_with_warnings(*summary(result))

    def show_with_warnings(self, record: Mapping[str, Any], text: str) -> None:
        self.show({**record, "warnings": list(self._observer.warnings)}, text)

    def show(self, record: Mapping[str, Any], text: str) -> None:
        try:
            print(json.dumps(record) if self._json else text, flush=True)
        except BrokenPipeError:
            raise  # as into `head`, which typer ends quietly
        except OSError as error:
            self._json = False
            raise RunError(f"The job is done, but printing failed: {error.strerror}.") from error

    def _fail(self, message: str, status: int) -> None:
        print(message, file=sys.stderr)
        if self._json:
            print(json.dumps({"error": message.removeprefix("error: "), "exit_status": status}))
        raise typer.Exit(status)


def _terminate(number: int, frame: object) -> None:
    raise _Terminated
