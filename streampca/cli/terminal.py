"""What the commands print while a job runs, and when it is done."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from streampca import wording
from streampca.commands import DryRun, Result
from streampca.core.kernels.gram import panels
from streampca.engine.interrupts import SIGNALS
from streampca.engine.observer import Observer, to_standard_error
from streampca.verbs import summaries

_MOST_WARNINGS_SHOWN = 20
_SECONDS_TO_STOP = 8.0


class TerminalObserver(Observer):
    delay_seconds = 0.0

    def __init__(self, quiet: bool) -> None:
        super().__init__(quiet)
        self._last_resort: threading.Timer | None = None

    def stopping(self, signal_number: int) -> None:
        # Ending at any moment is safe, and costs only the work since the last checkpoint.
        self._last_resort = threading.Timer(_SECONDS_TO_STOP, os._exit, [128 + signal_number])
        self._last_resort.start()

    def close(self) -> None:
        if self._last_resort:
            self._last_resort.cancel()

    def _show_warning(self, text: str) -> None:
        if len(self.warnings) <= _MOST_WARNINGS_SHOWN:
            to_standard_error(f"warning: {text}")
        elif len(self.warnings) == _MOST_WARNINGS_SHOWN + 1:
            to_standard_error("warning: There are more warnings. --json lists them all.")

    @contextmanager
    def uninterruptible(self, size: int) -> Iterator[None]:
        """Let a signal end the process at once. Before a large solve, its matrix is saved."""
        if len(panels(size)) == 1:
            yield
            return
        self.tell(f"Solving the {wording.shape((size, size))} eigenproblem")
        handlers = {number: signal.getsignal(number) for number in SIGNALS}
        for number, handler in handlers.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def summary(result: Result | None) -> tuple[summaries.Record, str]:
    if result is None:
        return {"rows": 0, "outputs": []}, "Nothing to do."
    if isinstance(result, DryRun):
        return result.record, result.text
    record, model = summaries.outcome_record(result), result.model
    share = model.explained_variance_ratio.sum()
    lines = [("Data", f"{result.rows:,} rows x {record['columns']:,} columns")]
    if record["layout"]:
        lines.append(("Read as", record["layout"]))
    if record["steps"] and result.model_output:
        lines.append(("Steps", "; ".join(record["steps"])))
    counts = {
        "rows_masked": "rows masked",
        "rows_dropped": "rows dropped",
        "values_imputed": "gaps filled",
        "columns_left_out": "columns left out",
        "columns_ignored": "extra columns ignored",
        "columns_absent": "absent columns filled",
    }
    if found := [f"{what}: {record[key]:,}" for key, what in counts.items() if record[key]]:
        lines.append(("Counted", "; ".join(found)))
    lines.append(("Components", f"{model.n_components:,}, with {share:.2%} of the variance"))
    if result.outliers:
        lines.append(("Outliers", summaries.outliers_text(result.outliers)))
    if result.model_output:
        lines.append(("Solved", summaries.route_text(model)))
        lines.append(("Model", result.model_output))
    if result.outputs:
        skipped = f" ({result.outputs_skipped:,} finished earlier)" * bool(result.outputs_skipped)
        lines.append(("Output", wording.some(result.outputs, 3) + skipped))
    if result.report:
        lines.append(("Report", result.report))
    peak = wording.size(record["peak_memory_bytes"])
    lines.append(("Took", f"{result.seconds:,.1f} s, with a peak memory of {peak}"))
    table = f"{summaries.variance_table(model)}\n\n" if result.model_output else ""
    return record, table + summaries.aligned(lines)
