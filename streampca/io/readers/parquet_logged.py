"""A Parquet file as a table's log has it: with the table's columns, and without deleted rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streampca.core.labels.labels import LABELS_AT_ONCE
from streampca.io.arrow import IS_LABEL, pa
from streampca.io.labelled import SPARK_VECTOR, Rows
from streampca.io.sources.row_views import RowRecords, SomeRows
from streampca.storage.disk import Scratch
from streampca.storage.lakes.snapshots import not_read
from streampca.storage.places import LoggedColumn, Place


class Added(NamedTuple):
    """A column that a table gained after a file was written, with the value that it has there."""

    value: Any  # an Arrow scalar, which is usually null

    def column(self, rows: int) -> Any:
        return pa.repeat(self.value, rows)


def logged_schema(place: Place, stored: Any) -> tuple[Any, list[str | Added]]:
    """Return the table's schema for a file whose own is `stored`, and where each column is in it.

    Keys whose values the log gives are left out, as they are from a file in Hive's folders.
    """
    assert place.logged is not None
    ids = {_field_id(each): each.name for each in stored if _field_id(each) is not None}
    names = {name.lower(): name for name in stored.names}  # Spark pays no heed to case
    names |= {name: name for name in stored.names}
    if not ids and not any(each.stored_names for each in place.logged.columns):
        raise not_read(place.dataset, "has files with neither field ids nor a mapping of names")

    def origin(column: LoggedColumn) -> str | Added:
        if ids and column.field_id is not None:
            name = ids.get(column.field_id)
        else:
            spellings = (*column.stored_names, *map(str.lower, column.stored_names))
            name = next(filter(None, map(names.get, spellings)), None)
        return name or Added(pa.scalar(column.default, column.arrow_type))

    keys = place.partition
    columns = [each for each in place.logged.columns if each.name not in keys or not each.is_key]
    origins = list(map(origin, columns))
    schema = pa.schema(
        pa.field(
            column.name,
            column.arrow_type if isinstance(own, Added) else stored.field(own).type,
            metadata=IS_LABEL if column.is_key else None,
        )
        for column, own in zip(columns, origins, strict=True)
    )
    for column, field in zip(columns, schema, strict=True):
        if _is_vector_struct(column.arrow_type) and not _is_vector_struct(field.type):
            raise not_read(place.dataset, f"has renamed the fields within {column.name!r}")
    return schema, origins


def _field_id(field: Any) -> int | None:
    text = (field.metadata or {}).get(b"PARQUET:field_id")
    return None if text is None else int(text)


def _is_vector_struct(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind)) and sorted(kind.names) == sorted(SPARK_VECTOR)


def without_deleted(rows: Rows, deleted: Any, scratch: Scratch) -> Rows:
    """Leave out of a file's rows and labels those whose positions are in the bitmap `deleted`."""
    counts = [0] * len(rows.sources)
    with (path := scratch.new_file()).open("wb") as file:
        for at, source in enumerate(rows.sources):
            end = source.row_offset + source.shape[0]
            for start in range(source.row_offset, end, LABELS_AT_ONCE):
                kept = type(deleted)(range(start, min(start + LABELS_AT_ONCE, end))) - deleted
                file.write(kept.to_array())
                counts[at] += len(kept)
    records, views, done = RowRecords(path, np.dtype(np.int64)), [], 0
    for source, count in zip(rows.sources, counts, strict=True):
        views.append(SomeRows.of(source, replace(records, offset=done), count, source.row_offset))
        done += count
    positions = records.as_labels("row", done)
    with_rows = [each for each in views if each.shape[0]] or views[:1]
    return Rows(with_rows, [each.at(positions) for each in rows.labels])
