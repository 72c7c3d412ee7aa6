"""What the readers of Delta Lake's and Iceberg's logs share."""

import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from streampca.errors import InputError, StreamPCAError
from streampca.findings import Finding
from streampca.storage.places import NULL_KEY, LocalPlace, LoggedFile, Place, is_url
from streampca.storage.urls import Url, UrlPlace

_BITMAP_MAGIC = struct.pack("<I", 1681511377)
# The arguments of s3fs, by the names that deltalake and pyiceberg have for them.
_S3_ARGUMENTS = {
    "endpoint_url": r"endpoint(_url)?",
    "key": r"access_key_id",
    "secret": r"secret_access_key",
    "token": r"(session_)?token",
    "anon": r"skip_signature|anonymous",
    "profile": r"profile(_name)?",
    "region_name": r"region",
}


def _plain(location: str) -> str:
    """Respell a path or a URL as any engine has it in a log."""
    return re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:(//)?", "", location)).rstrip("/")


def root_of_object(location: str, settings: Mapping[str, Any]) -> Place:
    """Return the folder of a library's table object, to be reached as its `settings` say."""
    if not is_url(location := _plain(location)):
        return LocalPlace.of(location)
    if (url := Url(location)).options or not url.is_s3:
        return UrlPlace(url)
    options: dict[str, Any] = {}
    for key, value in sorted(settings.items()):  # so that s3.region wins over client.region
        name = re.sub(r"^(aws_|s3\.|client\.)", "", key.lower()).replace("-", "_")
        options |= {own: value for own, names in _S3_ARGUMENTS.items() if re.fullmatch(names, name)}
    if "anon" in options:
        options["anon"] = str(options["anon"]).lower() == "true"
    if "region_name" in options:
        options["client_kwargs"] = {"region_name": options.pop("region_name")}
    return UrlPlace(replace(url, options=options))


def file_of(root: Place, location: str, logged_root: str = "") -> Place:
    """Return the file at a location that a table's log gives.

    Parameters
    ----------
    root
        The table's folder. A file in another bucket or on another host is refused.
    logged_root
        Where the log says that the table is. A copy of a table is read from its own files.
    """
    location = _plain(location)
    if not re.match(r"/|\w[\w+.-]*:", location):
        return root / location
    for folder in filter(None, (_plain(logged_root), _plain(root.address))):
        if location.startswith(f"{folder}/"):
            return root / location.removeprefix(f"{folder}/")
    if isinstance(root, UrlPlace):
        if _plain(root.url.text).split("/")[:3] == location.split("/")[:3]:
            return UrlPlace(replace(root.url, text=location))
    elif not is_url(location):
        return LocalPlace.of(location)
    raise not_read(root, f"has files in another store, such as {location}")


def not_read(table: object, cause: str) -> InputError:
    """Return the refusal of a table that cannot be read from its list of files."""
    return InputError(
        f"The table {table} {cause}, which streampca does not read. Give a frame of it from an "
        "engine that does, such as DuckDB, or have its writer copy the rows to a new table."
    )


@contextmanager
def reading_log(table: object, kind: str) -> Iterator[None]:
    """Translate a library's error about a table's log. `kind` is such as "an Iceberg table"."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")[:300] or repr(error)
        raise InputError(
            f"{table} is {kind}, and its log cannot be read: {cause}. Check that it was copied "
            "in full, and that its own library can read it."
        ) from error


def logged_part(
    root: Place, file: Place, keys: Mapping[str, Any], logged: LoggedFile, note: Finding
) -> Place:
    """Return a table's file as an input. It is known by the path that Hive would give it."""
    folders = (f"{quote(key, safe='')}={_key_text(value)}/" for key, value in keys.items())
    below = "".join(folders) + str(file).rpartition("/")[2]
    return replace(file, below=below, dataset=root.address, logged=logged, notes=(note,))


def _key_text(value: Any) -> str:
    if value is None:
        return NULL_KEY
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, bool):
        return str(value).lower()
    return quote(value.hex() if isinstance(value, bytes) else str(value), safe="")


def key_type(arrow_type: Any) -> str:
    """Return the NumPy type of the labels that a partition column gives."""
    from pyarrow import types

    if types.is_integer(arrow_type):
        return "i8"
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return "f8"
    if types.is_date(arrow_type):
        return "M8[D]"
    return "M8[us]" if types.is_timestamp(arrow_type) else "O"


def framed_bitmap(data: bytes) -> Any:
    """Decode a deletion vector with its length and checksum, as both formats store it."""
    length, body, checksum = data[:4], data[4:-4], data[-4:]
    if (length, checksum) != (struct.pack(">I", len(body)), struct.pack(">I", zlib.crc32(body))):
        raise ValueError("a deletion vector fails its checksum")
    return bitmap(body)


def bitmap(data: bytes) -> Any:
    """Decode a deletion vector: a magic number, and then a portable 64-bit Roaring bitmap."""
    from pyroaring import BitMap64

    if not data.startswith(_BITMAP_MAGIC):
        raise ValueError("a deletion vector is in an unknown encoding")
    return BitMap64.deserialize(data[4:])
