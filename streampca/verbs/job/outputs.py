"""`Outputs` names all that a job writes, and refuses any name that it may not write."""

from collections.abc import Collection
from dataclasses import dataclass

from streampca.engine.checkpoint import State
from streampca.engine.plan import Plan
from streampca.errors import InputError
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.scoring.destination import STEM, Destination
from streampca.storage.targets import Target, check_apart, target_named

_NO_MODELS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".npy", ".npz", ".zarr", ".pkl")


@dataclass(frozen=True)
class Outputs:
    """A job may write scores or restored rows, a model file and a report."""

    options: Options
    destination: Destination | None = None
    model_target: Target | None = None
    model_address: str | None = None  # of a model file that the job reads, and so must not replace

    @property
    def targets(self) -> list[Target]:
        """The job holds the work folders of these. The first has the checkpoint."""
        first = self.destination.target if self.destination else None
        return [target for target in (first, self.model_target) if target]

    def notes(self) -> list[str]:
        """Return a warning if the model's name promises a table or an array."""
        target = self.model_target
        note = (
            f"{target} is to hold a model, which is HDF5 whatever its name. For its loadings as "
            "a table, give it to streampca export."
        )
        return [note] if target and target.suffix in _NO_MODELS else []

    def check_apart_from(self, inputs: Collection[str]) -> None:
        """Refuse an output that would change one of these addresses, or another output."""
        each = self.destination.targets if self.destination and self.destination.stems else []
        report = [target_named(self.options.report)] if self.options.report else []
        read = {*inputs, *filter(None, [self.model_address])}
        check_apart([*each, *self.targets, *report], read)

    def check_replaceable(
        self, state: State, rows: int | None = None, model_is_ours: bool = False
    ) -> None:
        """Refuse to replace anything unasked, except what an earlier run of this job published.

        With an output for each input and a model at hand, those that exist may be finished ones.
        Telling takes the model, so the projection does that, still before it writes.
        """
        destination, overwrite = self.destination, self.options.overwrite
        if destination and destination.stems:
            is_checked_now = bool(self.model_target and not state.model_id)
        else:
            is_checked_now = not (rows and state.has_written(0, rows))
        for target in destination.targets if destination and is_checked_now else ():
            target.check_replaceable(overwrite)
        if self.model_target and not model_is_ours:
            self.model_target.check_replaceable(overwrite)

    def check_room(self, plan: Plan) -> None:
        """Refuse outputs that their disks cannot hold, where their sizes are known by now."""
        if self.options.learns_count and self.model_target:
            return
        if self.destination and not self.destination.stems:
            self.destination.target.check_room(plan.output_bytes)
        if self.model_target:
            self.model_target.check_room(plan.model_bytes)


def model_target_named(name: PathLike | None) -> Target | None:
    target = None if name is None else target_named(name)
    if target and STEM in str(target):
        raise InputError(
            f"{target} has {STEM} in it, but all the inputs make one model. Take it out."
        )
    return target
