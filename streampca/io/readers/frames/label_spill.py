"""Labels that come by only once wait in a scratch file until they are wanted."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.io.readers.tables import arrow
from streampca.io.readers.tables.arrow import pa


class LabelSpill:
    """A spill takes batches of some columns, whose types may differ, and gives them as labels."""

    def __init__(self, path: Path, names: Sequence[str], owner: str) -> None:
        self._path, self._names, self._owner = path, names, owner
        self._kinds, self.rows = [pa.null()] * len(names), 0
        self._are_categories = [False] * len(names)
        path.write_bytes(b"")

    def write(self, columns: Sequence[Any], rows: int) -> None:
        self.rows += rows
        if not (columns and rows):
            return
        plain = []
        for at, column in enumerate(columns):
            if pa.types.is_dictionary(column.type):  # which would be written again for each batch
                self._are_categories[at], column = True, arrow.decoded(column)
            if pa.types.is_null(self._kinds[at]):
                self._kinds[at] = column.type
            plain.append(column)
        table = pa.table(plain, list(map(str, range(len(plain)))))
        with self._path.open("ab") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, LABELS_AT_ONCE)

    def labels(self) -> list[Labels]:
        return [
            arrow.labels(name, kind, self.rows, self._reader(at), self._owner, categories)
            for at, (name, kind, categories) in enumerate(
                zip(self._names, self._kinds, self._are_categories, strict=True)
            )
        ]

    def _reader(self, at: int) -> Any:
        def columns() -> Iterator[Any]:
            with pa.OSFile(bytes(self._path)) as file:
                while file.tell() < file.size():
                    yield from (batch.column(at) for batch in pa.ipc.open_stream(file))

        return columns
