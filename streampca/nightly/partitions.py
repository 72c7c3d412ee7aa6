"""The partition, which is a job's unit of account: a dated or keyed folder, or else a lone file.

A folder's name ends in a slash here. Files are only how a partition is stored today.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from natsort import natsort_key

from streampca.nightly.dates import date_of
from streampca.storage.places import partition_in

_NAMED_BY_A_WRITER = re.compile(r"part[-._]|data_\d|\d{6}_\d|[\da-f]{8}[-_\da-f]{8}")
_QUERY_ID = re.compile(r"\d{8}_\d{6}_\d{5}_")  # with which Trino and Athena start a file's name


@lru_cache(1 << 16)
def partition_of(path: str, name: str) -> str:
    """Return the partition of the input at `path`. `name` is that of its scores."""
    folder = folder_of(path)
    above = folder_of(folder[:-1])
    is_part = _NAMED_BY_A_WRITER.match(path.removeprefix(folder)) or "/" in name
    is_keyed, is_dated = partition_in(folder.removeprefix(above)), date_of(folder) != date_of(above)
    # Either sign alone may be that of a folder of daily files.
    if not ((is_keyed and is_dated) or (is_part and (is_keyed or is_dated))):
        return path
    has_own_date = date_of(path) != date_of(folder) and not _QUERY_ID.match(path, len(folder))
    return path if has_own_date else folder


@lru_cache(1 << 16)
def in_natural_order(label: str) -> Any:
    """Return the key by which inputs are sorted, so that `day-2` comes before `day-10`."""
    return natsort_key(label)


def folder_of(path: str) -> str:
    return "".join(path.rpartition("/")[:2])


def is_folder(partition: str) -> bool:
    return partition.endswith("/")


def spelt(partition: str) -> str:
    """Return a partition's name in messages and summaries."""
    return partition.removesuffix("/")


def named_among(names: Collection[str], path: str, name: str) -> list[str]:
    """Return those of `names` that are an input's stem, or a run of its path's parts."""
    return [each for each in names if f"/{each.strip('/')}/" in f"/{path}/" or each == name]
