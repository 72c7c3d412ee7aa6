"""Hugging Face's folders: saved datasets, the library's cache, and copies of a repository."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from streampca import wording
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.storage.places import Place, folders_in

OWN_FILE = re.compile(r"(data-\d+-of-\d+|cache-\w+)\.arrow")

_SPLIT = r"(?:train|test|val|valid|validation|dev|eval)(?:_\w+)?"
_SHARD = re.compile(rf"((?:[^=]*/)?{_SPLIT}-)\d{{5}}-of-\d{{5}}[^/]*")
_NAMED_FOR_SPLIT = re.compile(rf"((?:[^=]*/)?{_SPLIT})(/.*|\.[\w.]+)")
_CACHED = re.compile(r"([^=]*/|)([^/]*?-[\w.]+?)(-\d{5}-of-\d{5})?\.arrow")


def unlisted(folder: Place, names: Collection[str]) -> set[str]:
    """Return those of a folder's files that are no part of the dataset that it holds."""
    state = _json(folder / "state.json") if "state.json" in names else {}
    if "_data_files" not in state:
        is_cache = "dataset_info.json" in names
        return {name for name in names if is_cache and re.fullmatch(r"cache-.*|.*\.lock", name)}
    if state.get("_indices_data_files"):
        raise InputError(
            f"{folder} lists which of its rows count, and in which order. Give the dataset that "
            "datasets.load_from_disk returns."
        )
    listed = {each["filename"] for each in state["_data_files"]}
    if lost := sorted(listed.difference(names)):
        raise InputError(f"{folder} lacks {wording.some(lost)}, which it lists. Copy it in full.")
    return set(names) - listed


def refuse_hub_cache(folder: Place, keys: Iterable[str]) -> None:
    """Refuse the cache of a repository, which has the files of every revision that was fetched."""
    for key in keys:
        path = f"{folder.address.rpartition('/')[2]}/{key}" if "snapshots/" in key else ""
        if found := re.match(r"(.*/)?datasets--[^/]+/snapshots/[^/]+", path):
            raise InputError(
                f"{folder} holds Hugging Face's cache of a repository. Give one revision, such as "
                f"{folder / found[0].partition('/')[2]}."
            )


def split_notes(folder: Place, parts: Iterable[str], keys: Collection[str] | None) -> list[Finding]:
    """Doubt parts that belong to several splits.

    `parts` are paths below `folder`, and `keys` are those of all its files, if it has been listed.
    """

    @cache
    def has(key: str) -> bool:
        return (folder / key).is_file() if keys is None else key in keys

    @cache
    def is_card(key: str) -> bool:
        return has(key) and (folder / key).read()[:3].tobytes() == b"---"

    def split_of(part: str) -> str | None:
        """Return the folder, file or pattern that names just this part's split."""
        own = part.rpartition("/")[0]
        if own and part.endswith(".arrow") and has(f"{folders_in(own) or ''}dataset_dict.json"):
            return own
        if found := _SHARD.fullmatch(part):
            return f"{found[1]}*"
        found = _CACHED.fullmatch(part)
        if found and not OWN_FILE.search(part) and has(f"{found[1]}dataset_info.json"):
            return f"{found[1]}{found[2]}-*.arrow" if found[3] else part
        found = _NAMED_FOR_SPLIT.fullmatch(part)
        above = (f"{part[: start.end()]}README.md" for start in re.finditer("^|/", part))
        if found and any(map(is_card, above)):
            return found[1] if found[2].startswith("/") else part
        return None

    splits = sorted({*filter(None, map(split_of, parts))}, key=lambda s: ("train" not in s, s))
    if len(splits) < 2:
        return []
    return [
        finding("splits", folder=folder, splits=wording.some(splits), example=folder / splits[0])
    ]


def _json(file: Place) -> dict[str, Any]:
    """Read a file that may be another program's, and so hold anything."""
    with suppress(ValueError):
        if isinstance(found := json.loads(file.read().tobytes()), dict):
            return found
    return {}
