"""The current files of an Iceberg table, from pyiceberg's reading of its manifests.

For a table that is named by its path, pyiceberg reads through our own places. So it asks no
catalog, and no property in the table's metadata can choose an endpoint or a class to load.
"""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from streampca import wording
from streampca.errors import InputError, missing_extra
from streampca.findings import finding
from streampca.storage.lakes import snapshots
from streampca.storage.lakes.snapshots import file_of, not_read, reading_log
from streampca.storage.places import LoggedColumn, LoggedFile, Place

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyiceberg.io import FileIO, InputFile
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import DataScan
    from pyiceberg.table.puffin import PuffinFile
    from pyiceberg.transforms import IdentityTransform
    from pyroaring import BitMap64
except ImportError:
    raise missing_extra("An Iceberg table", "iceberg") from None

_KIND = "an Iceberg table"
_METADATA = re.compile(r"v?(\d+)[^/]*\.metadata\.json(\.gz)?")


def parts_at(root: Place, metadata_name: str | None = None) -> list[Place]:
    """Return the current files of the table in a folder, or those as of one metadata file."""
    with reading_log(root, _KIND):
        name = metadata_name or _latest(root / "metadata")
        metadata = _metadata(root / "metadata" / name)
        return _parts(DataScan(metadata, _TableFiles(root, metadata.location)), root, name)


def parts_of(table: Any) -> list[Place]:
    """Return the current files of a pyiceberg `Table`."""
    root = snapshots.root_of_object(table.location(), table.io.properties)
    with reading_log(root, _KIND):
        return _parts(table.scan(), root, table.metadata_location.rpartition("/")[2])


class _MetadataFile(InputFile):
    """A place, as pyiceberg reads one."""

    def __init__(self, place: Place) -> None:
        super().__init__(re.sub(r"\.metadata\.json\.gz$", ".gz.metadata.json", str(place)))
        self._place = place

    def __len__(self) -> int:
        return next(self._place.walk()).size

    def exists(self) -> bool:
        return self._place.is_file()

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._place.read().data)


class _TableFiles(FileIO):
    """Read-only access to the files of the table at `root`, which its log has at `logged_root`."""

    def __init__(self, root: Place, logged_root: str) -> None:
        super().__init__()
        self._root, self._logged_root = root, logged_root

    def new_input(self, location: str) -> InputFile:
        return _MetadataFile(file_of(self._root, location, self._logged_root))

    def new_output(self, location: object) -> NoReturn:
        raise NotImplementedError("inputs are only read")

    delete = new_output


def _metadata(file: Place) -> Any:
    return FromInputFile.table_metadata(_MetadataFile(file))


def _latest(folder: Place) -> str:
    """Name the metadata file with the highest number, unless another may be the current one.

    Only a catalog knows for sure. A commit that lost a race leaves a file of the same number, and
    so does a table that was dropped and made again.
    """
    entries = [each for each in folder.walk() if _METADATA.fullmatch(each.key)]
    numbers = {each.key: int(re.findall(r"\d+", each.key)[0]) for each in entries}
    if not numbers:
        raise ValueError("no metadata file has a version number")
    latest, counts = max(numbers, key=numbers.__getitem__), Counter(numbers.values())
    metadata = _metadata(folder / latest)
    own = {latest, *(each.metadata_file.rpartition("/")[2] for each in metadata.metadata_log)}
    others = {name for name, number in numbers.items() if counts[number] > 1}
    others.add(max(entries, key=lambda each: each.modified_ns).key)
    times = {name: _metadata(folder / name).last_updated_ms for name in others - own}
    rivals = [
        name
        for name, time in times.items()
        if numbers[name] == numbers[latest] or time > metadata.last_updated_ms
    ]
    if rivals:
        raise InputError(
            f"Only the table's catalog knows which is current of {folder / latest} and "
            f"{folder / max(rivals, key=times.__getitem__)}. Give that file's path, or in Python "
            "the table that the catalog loads."
        )
    return latest


def _parts(scan: Any, root: Place, version: str) -> list[Place]:
    metadata = scan.table_metadata
    try:
        tasks = list(scan.plan_files())
    except (ValueError, NotImplementedError) as error:
        if "equality deletes" not in str(error):
            raise
        raise not_read(root, "has equality deletes") from None
    columns, specs = _columns(metadata), metadata.specs()
    keys = {each.field_id: each for each in columns if each.is_key}
    key_types = {each.name: snapshots.key_type(each.arrow_type) for each in keys.values()}
    note, parts = finding("table-version", table=root, version=version), []
    for task in tasks:
        _check_readable(root, task.file, task.delete_files)
        spec, values = specs[task.file.spec_id], {}
        for at, field in enumerate(spec.fields):
            if isinstance(field.transform, IdentityTransform) and field.source_id in keys:
                key = keys[field.source_id]
                values[key.name] = _python_value(task.file.partition[at], key.arrow_type)
        lists = [file_of(root, each.file_path, metadata.location) for each in task.delete_files]
        deleted = partial(_deleted, root, task.file.file_path, lists) if lists else None
        file = file_of(root, task.file.file_path, metadata.location)
        logged = LoggedFile(columns, key_types, deleted, " ".join(sorted(e.stem for e in lists)))
        parts.append(snapshots.logged_part(root, file, values, logged, note))
    return parts


def _check_readable(root: Place, file: Any, deletes: Iterable[Any]) -> None:
    if any(each.content.name != "POSITION_DELETES" for each in deletes):
        raise not_read(root, "has equality deletes")
    if others := {each.file_format.name for each in (file, *deletes)} - {"PARQUET", "PUFFIN"}:
        raise not_read(root, f"has {wording.some(sorted(others))} files")


def _python_value(value: Any, arrow_type: Any) -> Any:
    """Return a partition value, which for a date or a time is stored as a count."""
    return pa.scalar(value, arrow_type).as_py() if pa.types.is_temporal(arrow_type) else value


def _columns(metadata: Any) -> list[LoggedColumn]:
    """Return the table's columns. Its keys are those that it is now partitioned by as they are."""
    fields = metadata.spec().fields
    keys = {each.source_id for each in fields if isinstance(each.transform, IdentityTransform)}
    names = {each.field_id: tuple(each.names) for each in metadata.name_mapping() or ()}
    return [
        LoggedColumn(
            field.name,
            schema_to_pyarrow(field.field_type, include_field_ids=False),
            names.get(field.field_id, ()),
            field.field_id,
            field.initial_default,
            field.field_id in keys,
        )
        for field in metadata.schema().fields
    ]


def _deleted(root: Place, location: str, lists: Sequence[Place]) -> Any:
    """Return the positions that some delete files list for the data file at `location`."""
    with reading_log(root, _KIND):
        return BitMap64().union(*(_positions(each).get(location, BitMap64()) for each in lists))


@lru_cache(16)  # since one may serve all the files of a partition, and none is ever rewritten
def _positions(place: Place) -> Mapping[str, Any]:
    """Read a file of position deletes or of deletion vectors, as a bitmap for each data file."""
    found: dict[str, Any] = defaultdict(BitMap64)
    with place.open() as file:
        if file.read(4) == b"PAR1":
            reader = pq.ParquetFile(file, read_dictionary=["file_path"])
            for batch in reader.iter_batches(columns=["file_path", "pos"], use_threads=False):
                paths, positions = batch["file_path"], batch["pos"].to_numpy()
                codes = paths.indices.to_numpy()
                for code in paths.indices.unique().to_pylist():
                    found[paths.dictionary[code].as_py()].update(positions[codes == code].tolist())
            return found
    data = place.read().tobytes()
    for blob in PuffinFile(data).footer.blobs:
        if blob.type == "deletion-vector-v1":
            vector = snapshots.framed_bitmap(data[blob.offset : blob.offset + blob.length])
            found[blob.properties["referenced-data-file"]] |= vector
    return found
