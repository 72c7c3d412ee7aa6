"""What the commands print: progress and warnings while a job runs, and a summary at its end."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from streampca import wording
from streampca.core.kernels.kernel import panels
from streampca.engine.observer import SIGNALS, Observer, to_standard_error
from streampca.verbs import comparing, summaries
from streampca.verbs.job import DryRun, Outcome
from streampca.verbs.summaries import Record, outcome_record, plan_record, plan_text

_MOST_WARNINGS_SHOWN, _MOST_ALERTS_SHOWN = 20, 4
_SECONDS_TO_STOP = 8.0
_COUNTS = {
    "inputs_excluded": "inputs excluded",
    "rows_excluded": "rows excluded",
    "columns_excluded": "columns excluded",
    "rows_masked": "rows masked",
    "rows_dropped": "rows dropped",
    "values_imputed": "gaps filled",
    "columns_left_out": "columns left out",
    "columns_ignored": "extra columns ignored",
    "columns_absent": "absent columns filled",
}

_STATUSES = {
    "published": "Published as run {run}",
    "unchanged": "Nothing new since run {run}",
    "held": "Nothing to publish, so run {run} stands",
}


class TerminalObserver(Observer):
    """Observer that writes to standard error, and makes sure that a signal ends the process."""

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


def summary(result: Outcome | DryRun | None, seconds: float) -> tuple[Record, str]:
    """Return what a verb has done, both as `--json` prints it and as text."""
    if result is None:
        return outcome_record(result, seconds), "Nothing to do."
    if isinstance(result, DryRun):
        return plan_record(result), plan_text(result)
    record, model = outcome_record(result, seconds), result.model
    count, skipped = record["components_used"], record["outputs_skipped"]
    share = model.explained_variance_ratio[:count].sum()
    peak = wording.size(record["peak_memory_bytes"])
    lines = {
        "Data": f"{record['rows']:,} rows x {record['columns']:,} columns",
        "Read as": record["layout"],
        "Steps": record["model"] and "; ".join(record["steps"]),
        "Counted": "; ".join(f"{what}: {record[k]:,}" for k, what in _COUNTS.items() if record[k]),
        "Components": f"{count:,}, with {share:.2%} of the variance",
        "Outliers": record["diagnostics"] and _outliers_text(record["diagnostics"]),
        "Solved": record["model"] and summaries.route_text(model),
        "Model": record["model"],
        "Output": wording.some(record["outputs"], 3)
        + (f" ({skipped:,} finished earlier)" if skipped else ""),
        "Report": result.report,
        "Kernel": record["kernel"],
        "Took": f"{seconds:,.1f} s, with a peak memory of {peak}",
    }
    table = f"{summaries.variance_table(model)}\n\n" if record["model"] else ""
    return record, table + summaries.aligned([line for line in lines.items() if line[1]])


def _outliers_text(found: Record) -> str:
    t2, spe = (math.inf if found[key] is None else found[key] for key in ("t2_limit", "spe_limit"))
    return (
        f"{found['outliers']:,} of {found['rows']:,} rows "
        f"({found['outliers'] / max(found['rows'], 1):.2%}) at {100 * found['confidence']:g}% "
        f"confidence: {found['t2_outliers']:,} with T2 over {t2:.4g}, {found['spe_outliers']:,} "
        f"with SPE over {spe:.4g}"
    )


def night_text(record: Record) -> str:
    """Format the summary of `streampca run`."""
    if record["status"] == "dry run":
        return _plan_text(record)
    share, tonight = sum(record["explained_variance_ratio"]), record["tonight"]
    lines = [
        ("Status", _STATUSES[record["status"]].format(run=record["run"])),
        (
            "Model",
            f"{wording.count(record['n_components'], 'component')} of {record['rows']:,} rows x "
            f"{record['columns']:,} columns, with {share:.2%} of the variance",
        ),
        ("Held", _held_text(record)),
        ("Repacked", wording.some(record["repacked"], 3)),
        ("Restated", wording.some(record["restated"], 3)),
        ("Read", wording.some(record["inputs_read"], 3)),
        ("Removed", wording.some(record["inputs_removed"], 3)),
        ("Skipped", wording.some([each["input"] for each in record["inputs_skipped"]], 3)),
        ("Too old", wording.some(record["inputs_too_old"], 3)),
        ("Kept out", wording.some(record["inputs_kept_out"], 3)),
        ("Not judged", record["not_judged"]),
        ("Scores", wording.some(record["outputs"], 3)),
    ]
    if tonight and tonight["rows"]:
        explained = f", and it explains {tonight['explained'] or 0:.2%} of their variance"
        outliers = f"{tonight['outlier_fraction']:.2%} of {tonight['rows']:,} are outliers"
        lines.append(("New rows", f"{outliers} to model {tonight['model_id']}{explained}"))
    lines += comparing.drift_lines(record["drift"])[:6] if record["drift"] else []
    peak = wording.size(record["peak_memory_bytes"])
    lines.append(("Took", f"{record['seconds']:,.1f} s, with a peak memory of {peak}"))
    return summaries.aligned([line for line in lines if line[1]])


def alert_lines(record: Record) -> list[str]:
    """Format a run's alerts. Those of a partition that was held before get one line in all."""
    known = {each["partition"] for each in record.get("held", ()) if not each["is_new"]} - {None}
    messages = [e["message"] for e in record.get("alerts", ()) if e.get("partition") not in known]
    if len(messages) > _MOST_ALERTS_SHOWN:
        messages[_MOST_ALERTS_SHOWN:] = ["There are more. streampca status lists them."]
    if known:
        messages.append(f"Still held: {wording.some(sorted(known), 3)}. streampca status says why.")
    return [f"alert: {each}" for each in messages]


def status_text(record: Record) -> str:
    """Format the summary of `streampca status`."""
    if not (record["run"] or record["runs"]):
        return "The job has not run."
    partitions = wording.count(record["partitions"], "partition")
    lines = [
        ("Run", f"{record['run']}, of {partitions}" if record["run"] else "None is published"),
        ("Model", record["model"] and f"{record['model']} ({record['model_id']})"),
        ("Scores", record["scores"] and wording.count(len(record["scores"]), "file")),
        ("Held", _held_text(record)),
        *(("Alert", each["message"]) for each in record["alerts"]),
        ("Kept out", wording.some(record["kept_out"], 3)),
    ]
    for each in record["runs"]:
        outcome = (
            each.get("error") or f"run {each['run']}, exit status {each.get('exit_status', 0)}"
        )
        lines.append((each["time"][:16].replace("T", " "), f"{each['status']}: {outcome}"))
    return summaries.aligned([line for line in lines if line[1]])


def _held_text(record: Record) -> str:
    names = [each["partition"] for each in record["held"]]
    if None in names:
        return "The whole run. Undo the change that turned the model, or give --accept."
    return f"{wording.some(names, 3)}. Mend it, list it in skip, or give --accept." if names else ""


def rollback_text(record: Record) -> str:
    """Format the summary of `streampca rollback`."""
    lines = [
        ("Status", f"Run {record['restored_run']} is current again, as run {record['run']}"),
        ("Model", record["model_id"]),
        ("Kept out", wording.some(record["inputs_kept_out"], 3)),
    ]
    return summaries.aligned([line for line in lines if line[1]])


def _plan_text(record: Record) -> str:
    """Format the summary of `streampca run --dry-run`."""
    lines = [("Changed option", name) for name in record["changed_options"]]
    for verb in ("read", "remove"):
        lines += [(f"Would {verb}", label) for label in record[f"would_{verb}"]]
    if record["would_fit"]:
        lines.append(("Would fit", "a new model"))
    lines += [("Would score", label) for label in record["would_score"]]
    return summaries.aligned(lines) if lines else "Nothing to do."
