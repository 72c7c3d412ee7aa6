"""The records that Spark's streams and Databricks keep of the files that they have committed."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import unquote

from streampca.findings import finding
from streampca.storage.fetching import overlapped
from streampca.storage.lakes.snapshots import reading_log
from streampca.storage.places import Place

_MARKER = re.compile(r"_(started|committed)_(\w+)")
TRANSACTION = re.compile(r"-tid-(\d+)-")  # in the name of a file that Databricks wrote


def parts_at(root: Place) -> list[Place]:
    """Return the files that a stream has committed to a folder, by its `_spark_metadata`."""
    log, current = root / "_spark_metadata", set[str]()
    with reading_log(root, "the output of a Spark stream"):
        names = (re.fullmatch(r"(\d+)(\.compact)?", each.key) for each in log.walk())
        batches = {int(each[1]): each[0] for each in names if each}
        first = max((at for at, name in batches.items() if "." in name), default=0)
        numbers = range(first, max(batches, default=-1) + 1)  # a compact one has all before it
        if lost := [at for at in numbers if at not in batches]:
            raise ValueError(f"it lacks batch {lost[0]}")
        files = (log / batches[at] for at in numbers)
        for text in overlapped(lambda file: file.read().tobytes(), files, root.most_requests):
            version, *lines = text.splitlines()
            if version != b"v1":
                raise ValueError("it is not of version 1")
            for entry in map(json.loads, filter(None, lines)):
                is_data = entry.get("action") != "delete" and entry.get("size") != 0
                change = current.add if is_data else current.discard
                change(unquote(entry["path"]))
        keys = _keys_below(root, current)
    notes = (finding("table-version", table=root, version=f"batch {numbers.stop - 1}"),)
    return [replace(root / key, below=key, dataset=root.address, notes=notes) for key in keys]


def _keys_below(root: Place, locations: Collection[str]) -> set[str]:
    """Return the paths below a stream's folder, which may have moved since they were logged."""
    own = re.findall(r"([^/=]+)=[^/]*", root.address)  # keys that are part of the folder's path

    def key(location: str) -> str:
        *folders, name = location.split("/")
        while folders and "=" in folders[-1] and folders[-1].partition("=")[0] not in own:
            name = f"{folders.pop()}/{name}"
        return name

    return set(map(key, locations))


def uncommitted(folder: Place, names: Collection[str]) -> set[str]:
    """Return those of a folder's files that Databricks has replaced, or has not committed."""
    added: dict[str, Collection[str]] = {}
    removed = set[str]()
    for marker in filter(None, map(_MARKER.fullmatch, names)):
        added.setdefault(marker[2], ())
        if marker[1] == "committed":
            with reading_log(folder, "a folder that Databricks writes"):
                commit = json.loads((folder / marker[0]).read().tobytes())
                added[marker[2]] = set(commit.get("added", ()))
                removed.update(commit.get("removed", ()))
    written = ((name, found[1]) for name in names if (found := TRANSACTION.search(name)))
    failed = {name for name, number in written if name not in added.get(number, (name,))}
    return failed | removed.intersection(names)
