"""The current files of a Delta Lake table, from deltalake's reading of its log.

deltalake is only ever given a local folder. The log of a remote table is fetched as any URL is, so
that one set of credentials serves, and no second client goes looking for its own.
"""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from streampca import wording
from streampca.errors import missing_extra
from streampca.findings import finding
from streampca.storage.fetching import overlapped
from streampca.storage.lakes import snapshots
from streampca.storage.lakes.snapshots import file_of, not_read, reading_log
from streampca.storage.places import LocalPlace, LoggedColumn, LoggedFile, Place

try:
    import pyarrow as pa
    import pyroaring  # noqa: F401 (for deletion vectors)
    from deltalake import DeltaTable
except ImportError:
    raise missing_extra("A Delta Lake table", "delta") from None

_KIND = "a Delta Lake table"
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def parts_at(root: Place) -> list[Place]:
    """Return the current files of the table in a folder."""
    with reading_log(root, _KIND), _local_log(root) as folder:
        return _parts(DeltaTable(folder), root)


def parts_of(table: Any) -> list[Place]:
    """Return the files of a `DeltaTable`, at the version that it has loaded."""
    settings = getattr(table, "_storage_options", None) or {}
    root = snapshots.root_of_object(unquote(table.table_uri), settings)
    with reading_log(root, _KIND):
        return _parts(table, root)


@contextmanager
def _local_log(root: Place) -> Iterator[Path]:
    """Yield a local folder that has the table's log, from its last checkpoint on."""
    if isinstance(root, LocalPlace):
        yield root.path
        return
    log, first = root / "_delta_log", 0
    if (log / "_last_checkpoint").is_file():
        first = json.loads((log / "_last_checkpoint").read().tobytes())["version"]
    files = (re.fullmatch(r"(\d{20})\.[\w.-]+|_sidecars/\w[\w.-]*", e.key) for e in log.walk())
    keys = [each[0] for each in files if each and int(each[1] or first) >= first]
    with TemporaryDirectory(prefix="streampca-") as folder:
        (copy := Path(folder, "_delta_log")).mkdir()

        def fetch(key: str) -> None:
            (log / key).url.download(copy / key)  # type: ignore[attr-defined]

        list(overlapped(fetch, keys, root.most_requests))
        yield Path(folder)


def _parts(table: Any, root: Place) -> list[Place]:
    protocol = table.protocol()
    features = {each.removesuffix("-preview") for each in protocol.reader_features or ()}
    # The latest commits of such a table may be known only to its coordinator.
    features |= {each for each in protocol.writer_features or () if "coordinatedCommits" in each}
    if unknown := sorted(features - _READER_FEATURES):
        raise not_read(root, f"has the feature {wording.some(unknown)}")
    if protocol.min_reader_version > 3:
        raise not_read(root, f"is of reader version {protocol.min_reader_version}")
    columns, keys = _columns(table), table.metadata().partition_columns
    key_types = {each.name: snapshots.key_type(each.arrow_type) for each in columns if each.is_key}
    note = finding("table-version", table=root, version=f"version {table.version()}")
    actions = pa.table(table.get_add_actions())
    wanted = [
        "path",
        *["partition"] * bool(keys),
        *["deletion_vector"] * ("deletionVectors" in features),
    ]
    parts = []
    for action in actions.select(wanted).to_pylist() if len(actions) else ():
        vector = action.get("deletion_vector")
        deleted = vector and partial(_deleted, root, vector)
        logged = LoggedFile(columns, key_types, deleted, repr(vector) if vector else "")
        file = file_of(root, unquote(action["path"]))
        values = {key: action["partition"][key] for key in keys}
        parts.append(snapshots.logged_part(root, file, values, logged, note))
    return parts


def _columns(table: Any) -> list[LoggedColumn]:
    schema, metadata = table.schema(), table.metadata()
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    columns = []
    for field, own in zip(pa.schema(schema.to_arrow()), schema.fields, strict=True):
        stored = field.name if mode == "none" else own.metadata["delta.columnMapping.physicalName"]
        field_id = int(own.metadata["delta.columnMapping.id"]) if mode == "id" else None
        is_key = field.name in metadata.partition_columns
        columns.append(LoggedColumn(field.name, field.type, (stored,), field_id, is_key=is_key))
    return columns


def _deleted(root: Place, vector: Mapping[str, Any]) -> Any:
    """Read the deletion vector that a file's descriptor points to.

    deltalake would give those of the whole table at once, as a value for every row.
    """
    storage, text, size = (vector[key] for key in ("storageType", "pathOrInlineDv", "sizeInBytes"))
    with reading_log(root, _KIND):
        if storage == "i":
            found = snapshots.bitmap(_from_z85(text)[:size])
        else:
            if storage == "u":  # a folder, and then the file's UUID
                name = f"deletion_vector_{uuid.UUID(bytes=_from_z85(text[-20:]))}.bin"
                file = root / text[:-20] / name
            else:
                file = file_of(root, unquote(text))
            data = file.read_range(vector["offset"] or 1, size + 8)
            found = snapshots.framed_bitmap(data.tobytes())
        if len(found) != vector["cardinality"]:
            raise ValueError("a deletion vector has another count of rows than the log gives")
        return found


def _from_z85(text: str) -> bytes:
    words = (text[start : start + 5] for start in range(0, len(text), 5))
    numbers = (sum(_Z85.index(c) * 85**at for at, c in enumerate(word[::-1])) for word in words)
    return b"".join(number.to_bytes(4) for number in numbers)
