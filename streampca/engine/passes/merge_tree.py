"""Segments' results merge in a binary tree whose shape depends only on their number.

Results are added in order, and two neighbours merge as soon as they span equally many segments,
like the digits of a binary counter. So at most log₂(segments) wait, and they are all that a
checkpoint has to save.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Generic

from streampca.core.reductions.reduction import Reduction, Result
from streampca.engine.checkpoint import Checkpoint, Span
from streampca.engine.executors.executor import Executor, Handle
from streampca.errors import BadValueError
from streampca.sizes import SIZES
from streampca.stored import pack, unpack


def most_waiting(result_bytes: int) -> int:
    """Return how many results of this size may wait in memory."""
    return max(SIZES.waiting_result_bytes // result_bytes, 1)


def merge_at(
    merge: Callable[[Result, Result], Result],
    starts: tuple[int, int],
    first: Result,
    second: Result,
) -> Result:
    """Merge the results of neighbouring rows, using up `second`.

    `starts` are their first rows. An error from `merge` gives row 0 to blame the first result, or
    another to blame the second, and is moved to that one's first row.
    """
    try:
        return merge(first, second)
    except BadValueError as error:
        start = starts[1] if error.row else starts[0]
        raise error.moved(start - error.row) from None


@dataclass
class _Partial:
    """This is a merged result that waits for its neighbour, behind a handle or on disk or both."""

    span: Span
    handle: Handle | None
    spilled: bool = False


class MergeTree(Generic[Result]):
    """This holds a summing pass's merged results so far, starting from those in the checkpoint."""

    def __init__(
        self,
        reduction: Reduction[Result],
        pass_key: str,
        executor: Executor,
        checkpoint: Checkpoint,
    ) -> None:
        self._reduction, self._pass_key = reduction, pass_key
        self._executor, self._checkpoint = executor, checkpoint
        spans = (span for span in self._checkpoint.state.spans if span.pass_key == pass_key)
        self._nodes = [_Partial(span, None, spilled=True) for span in spans]
        self._most_waiting = most_waiting(reduction.footprint.result)
        self._saved_rows = self.rows
        self._is_consistent = True  # not while a merge is under way, nor after one has failed

    @property
    def rows(self) -> int:
        return sum(node.span.rows for node in self._nodes)

    @property
    def segments(self) -> int:
        return sum(node.span.segments for node in self._nodes)

    def add(self, handle: Handle, rows: int, segments: int = 1) -> None:
        """Take the result of the next `rows` rows, and merge all that can be merged now."""
        nodes = self._nodes
        nodes.append(_Partial(Span(self._pass_key, self.rows, rows, segments), handle))
        while len(nodes) > 1 and nodes[-2].span.segments == nodes[-1].span.segments:
            self._merge_last_two()
        if not self._executor.distributed:
            for node in nodes[: -self._most_waiting]:
                self._spill(node)
                node.handle = None

    def save(self) -> None:
        """Spill the waiting results to disk, and name them in the checkpoint.

        On a cluster the latest merges may be queued behind long tasks, and are left for next time.
        """
        if not self._is_consistent:
            return
        executor, checkpoint = self._executor, self._checkpoint
        ready = list(takewhile(lambda node: executor.is_ready(node.handle), self._nodes))
        # On a cluster this also ends each result's history: the scheduler can forget the tasks
        # behind it, and a lost worker costs only what was done since.
        for node in ready if checkpoint.resumable or executor.distributed else ():
            self._spill(node)
            if executor.distributed:
                node.handle = None
        if (rows := sum(node.span.rows for node in ready)) >= self._saved_rows:
            self._saved_rows = rows
            checkpoint.save(spans=tuple(node.span for node in ready))
        else:
            checkpoint.save()
        self._clear_spilled()

    def finish(self) -> Result:
        """Merge all the waiting results, and return the total. The tree is then used up."""
        while len(self._nodes) > 1:
            self._merge_last_two()
        self._is_consistent = False
        result: Result = self._executor.fetch(self._take(self._nodes.pop()))
        return result

    def _merge_last_two(self) -> None:
        self._is_consistent = False
        second, first = self._nodes.pop(), self._nodes.pop()
        span = first.span._replace(
            rows=first.span.rows + second.span.rows,
            segments=first.span.segments + second.span.segments,
        )
        merge = partial(merge_at, self._reduction.merge, (span.first_row, second.span.first_row))
        merged = self._executor.combine(merge, self._take(first), self._take(second))
        self._nodes.append(_Partial(span, merged))
        self._is_consistent = True
        if first.spilled:
            self._clear_spilled()

    def _take(self, node: _Partial) -> Handle:
        if node.handle is not None:
            return node.handle
        with self._checkpoint.spilled.open(node.span.key) as arrays:
            return unpack(self._reduction.result_type, arrays)

    def _spill(self, node: _Partial) -> None:
        if not node.spilled:
            arrays = pack(self._executor.fetch(node.handle))
            self._checkpoint.spilled.put(node.span.key, arrays, durably=False)
            node.spilled = True

    def _clear_spilled(self) -> None:
        self._checkpoint.clear_spilled([node.span.key for node in self._nodes])
