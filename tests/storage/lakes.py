"""Real tables of Delta Lake and Iceberg, with deletes that their libraries cannot write."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyroaring import BitMap64

from tests.helpers import sample

DATA = sample(600, 5, offset=3)
NAMES = list("abcde")
IDS = np.arange(600)
YEARS = 2000 + 10 * (IDS % 3)
ROWS = pa.table(
    {"name": [f"n{each}" for each in IDS], "year": YEARS} | dict(zip(NAMES, DATA.T, strict=True))
)


def delta_table(folder="table", rows=ROWS, keys=("year",), **configuration):
    """A table of `rows`, whose folder also keeps the files of an overwritten version."""
    stale = rows.set_column(rows.column_names.index("a"), "a", pa.array(rows["a"].to_numpy() * 9))
    write_deltalake(folder, stale, partition_by=list(keys) or None, configuration=configuration)
    write_deltalake(folder, rows, mode="overwrite")
    return DeltaTable(folder)


def catalog(**properties):
    folder = Path.cwd()
    found = SqlCatalog(
        "own", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}", **properties
    )
    found.create_namespace_if_not_exists("db")
    return found


def iceberg_table(folder="table", rows=ROWS, keys=("year",)):
    """Likewise."""
    location = f"file://{Path(folder).absolute()}"
    table = catalog().create_table(f"db.t{uuid.uuid4().hex}", rows.schema, location)
    with table.update_spec() as spec:
        for key in keys:
            spec.add_identity(key)
    table.append(
        rows.set_column(rows.column_names.index("a"), "a", pa.array(rows["a"].to_numpy() * 9))
    )
    table.overwrite(rows)
    return table


def delta_actions(folder, kind):
    lines = (
        json.loads(line)
        for path in sorted(Path(folder, "_delta_log").glob("*.json"))
        for line in path.read_text().splitlines()
    )
    return [each[kind] for each in lines if kind in each]


def commit_to_delta(folder, *actions):
    path = Path(folder, f"_delta_log/{DeltaTable(folder).version() + 1:020}.json")
    path.write_text("\n".join(map(json.dumps, actions)))


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = np.frombuffer(data + bytes(-len(data) % 4), ">u4").tolist()
    return "".join(digits[word // 85**power % 85] for word in words for power in (4, 3, 2, 1, 0))


def vector_of(positions):
    return bytes.fromhex("d1d33964") + BitMap64(positions).serialize()


def framed(vector):
    return struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))


def delete_by_vector(folder, positions, storage="u"):
    """Delete the rows at these positions from each of a Delta table's current files."""
    current = {Path(each).name for each in DeltaTable(folder).file_uris()}
    adds = {each["path"]: each for each in delta_actions(folder, "add")}
    vector, name = vector_of(positions), uuid.uuid4()
    path = Path(folder, "ab", f"deletion_vector_{name}.bin").absolute()
    descriptor = {"storageType": storage, "sizeInBytes": len(vector), "cardinality": len(positions)}
    if storage == "i":
        descriptor["pathOrInlineDv"] = z85(vector)
    else:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\1" + (other := framed(vector_of([0]))) + framed(vector))
        where = path.as_uri() if storage == "p" else "ab" + z85(name.bytes)
        descriptor |= {"pathOrInlineDv": where, "offset": 1 + len(other)}
    actions = []
    for add in (each for key, each in adds.items() if Path(key).name in current):
        old = {key: add[key] for key in ("path", "deletionVector") if key in add}
        actions += [{"remove": old | {"dataChange": True}}]
        actions += [{"add": add | {"deletionVector": descriptor}}]
    commit_to_delta(folder, *actions)
    return path


class DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def delete_from_iceberg(table, positions, kind="positions"):
    """Delete the rows at these positions from each current file, by amending the last snapshot."""
    snapshot, folder = table.current_snapshot(), table.location().removeprefix("file://")
    manifest = table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}.avro")
    arguments = table.spec(), table.schema(), manifest, snapshot.snapshot_id, "null"
    with DeleteManifestWriter(*arguments) as writer:
        for task in table.scan().plan_files():
            path, data = Path(f"{folder}/data/{uuid.uuid4()}-deletes.parquet"), task.file.file_path
            if kind == "vectors":
                path = path.with_suffix(".puffin")
                path.write_bytes(puffin({"another": [0], data: positions}))
            else:
                paths = [data] * len(positions) + ["z, another"]
                pq.write_table(pa.table({"file_path": paths, "pos": [*positions, 0]}), path)
            file = DataFile.from_args(
                content=DataFileContent(2 if kind == "equality" else 1),
                file_path=f"file://{path}",
                file_format=FileFormat.PUFFIN if kind == "vectors" else FileFormat.PARQUET,
                partition=task.file.partition,
                record_count=len(positions),
                file_size_in_bytes=path.stat().st_size,
            )
            number = snapshot.sequence_number
            entry = ManifestEntry.from_args(
                status=ManifestEntryStatus.ADDED,
                snapshot_id=snapshot.snapshot_id,
                sequence_number=number,
                file_sequence_number=number,
                data_file=file,
            )
            writer.add_entry(entry)
    manifests = [*snapshot.manifests(table.io), writer.to_manifest_file()]
    location = f"{table.location()}/metadata/snap-{uuid.uuid4()}.avro"
    ids = snapshot.snapshot_id, snapshot.parent_snapshot_id, snapshot.sequence_number
    with write_manifest_list(2, table.io.new_output(location), *ids, "null") as listing:
        listing.add_manifests(manifests)
    metadata = Path(table.metadata_location.removeprefix("file://"))
    metadata.write_text(metadata.read_text().replace(snapshot.manifest_list, location))
    return table.refresh()


def puffin(vectors):
    body, blobs = b"PFA1", []
    for data, positions in vectors.items():
        blob = framed(vector_of(positions))
        place = {"offset": len(body), "length": len(blob), "type": "deletion-vector-v1"}
        ids = {"fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs.append(place | ids | {"properties": {"referenced-data-file": data}})
        body += blob
    footer = json.dumps({"blobs": blobs}).encode()
    return body + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
