"""Two verbs that read no input: `status`, which shows a job, and `prune`, which makes it forget."""

from collections import deque

from streampca.credentials import using_storage_options
from streampca.errors import InputError
from streampca.io.writers.history import CURRENT_MODEL, HISTORY
from streampca.nightly.alerts import AGE, OWED, Owed, still_firing
from streampca.nightly.config import Job, load_config
from streampca.nightly.decide import Verdict
from streampca.nightly.home import Home
from streampca.nightly.partitions import spelt
from streampca.nightly.scrubbing import without_row_labels
from streampca.options.table import Options, accepted_by
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record

_RUNS_SHOWN = 10
_OF_A_RUN = ("time", "status", "run", "exit_status", "rows", "rows_read", "error")


def status(job: Job, flags: Options, caller: Caller) -> Record:
    """Return what is current, what is held and why, and the recent runs."""
    config = load_config(job, flags.given(accepted_by("status")))
    with using_storage_options(config.options.storage_options):
        home = Home(config, caller.observer)
        manifest, owed = home.manifest, Owed.load(home.store)
        runs = deque(home.history(), _RUNS_SHOWN)
    last: list[Record] = next((each["alerts"] for each in reversed(runs) if "alerts" in each), [])
    alerts = [alert for each in owed.held for alert in each.alerts]
    alerts += still_firing(owed.alerts, config.alerts) + [e for e in last if e["name"] == AGE]
    return {
        "run": manifest.run,
        "model": manifest.model and f"{home}/{CURRENT_MODEL}",
        "model_id": manifest.model and manifest.model.id,
        "scores": [f"{home}/{each.path}" for each in manifest.scores.values()],
        "partitions": len({each.partition for each in manifest.inputs}),
        "held": list(map(held_record, owed.held)),
        "kept_out": sorted(manifest.left_out),
        "alerts": alerts,
        "rollbacks": sorted(manifest.earlier),
        "runs": [{key: each[key] for key in _OF_A_RUN if key in each} for each in runs],
    }


def held_record(verdict: Verdict) -> Record:
    """Describe a held partition, or with None for its name a whole run that is held."""
    return {
        "partition": spelt(verdict.partition) or None,
        "inputs": [each.label for each in verdict.entries],
        "since": verdict.time,
        "alerts": [each["name"] for each in verdict.alerts],
    }


def prune(job: Job, flags: Options, caller: Caller) -> Record:
    """Delete every score that is not current, and the row labels that past runs recorded."""
    config = load_config(job, flags.given(accepted_by("prune")))
    with using_storage_options(config.options.storage_options):
        home = Home(config, caller.observer)
        if not (home.manifest.run or home.owner):
            raise InputError(f"{home} holds no run of a job. Check the output in {config.path}.")
        with home.held():
            home.store.prepare()
            manifest = home.manifest
            if manifest.run:
                home.commit(manifest.but(replaced=[]))
            home.store.sweep(home.manifest, everything=True)
            cleaned = [path for path in (HISTORY, OWED) if home.rewrite(path, without_row_labels)]
    return {
        "status": "pruned",
        "run": manifest.run,
        "scores_deleted": len(manifest.replaced),
        "files_cleaned": cleaned,
    }
