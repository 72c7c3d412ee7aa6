"""The coordinator of a mapping pass joins the rows that tasks hand back, and publishes outputs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from streampca.engine.checkpoint import Checkpoint
from streampca.engine.passes.mapping import Delivery, Part
from streampca.engine.plan import Executor, Handle
from streampca.io.writers.writer import ChunkFiller, RowCounts, Written
from streampca.storage.disk import writing


@dataclass
class Counts:
    """These counts describe the outputs that a run has finished."""

    rows: RowCounts = field(default_factory=RowCounts)
    rows_dropped: int = 0
    values_imputed: int = 0


class OutputCollector:
    """This takes the tasks' results in order, joins the rows handed back, and publishes outputs."""

    def __init__(
        self, deliveries: Sequence[Delivery], executor: Executor, checkpoint: Checkpoint
    ) -> None:
        self._waiting = deque(deliveries)
        self._executor, self._checkpoint = executor, checkpoint
        self._filler: ChunkFiller | None = None
        self._written = self.current.written
        self.counts = Counts()

    @property
    def current(self) -> Delivery:
        """This is the output that is being filled."""
        return self._waiting[0]

    def take(self, part: Part, handle: Handle) -> None:
        """Write what one task handed back, and publish the output if that completes it."""
        filler = self._filler = self._filler or ChunkFiller(part.writer, self._written.stop)
        results, imputed = self._executor.fetch(handle)
        self.counts.values_imputed += imputed
        for handed in results:
            if isinstance(handed, Written):
                filler.skip_to(handed.stop)
                self._count(handed)
                continue
            with writing(part.name):
                filler.put(handed)
            for joined in filler.take_handed():
                assert isinstance(joined, Written)
                self._count(joined)

        if self._written.stop == self.current.rows.rows:
            self.current.publish(part.writer, self._written)
            self.counts.rows_dropped += self._written.counts.blank - self.current.rows.masked
            self.counts.rows = self.counts.rows.plus(self._written.counts)
            self._waiting.popleft()
            self._filler = None
            self._written = self.current.written if self._waiting else Written(0, 0)

    def save(self) -> None:
        """Record in the checkpoint how far the outputs have come."""
        if self._waiting and (self._written.stop or self.current.index):
            self._checkpoint.save(output=self.current.index, written=self._written)

    def _count(self, chunk: Written) -> None:
        self._written = self._written.followed_by(chunk)
