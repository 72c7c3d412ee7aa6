"""Resolution of what users name: paths, URLs, globs, `@FILE` lists and TOML files.

A folder of data files is a dataset, as Spark, Hive, Polars and DuckDB write it, and `input_places`
expands it into its parts.
"""

import glob
import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from natsort import natsorted

from streampca import wording
from streampca.errors import InputError, NoMatchError
from streampca.storage.places import (
    ZARR_MARKERS,
    LocalPlace,
    Place,
    is_url,
    overlapped,
    partition_in,
    redacted_location,
)
from streampca.storage.urls import Url, UrlPlace

_ONE_INPUT = (*ZARR_MARKERS, "matrix.mtx", "matrix.mtx.gz")  # mark a folder that is no dataset
_HIDDEN = re.compile(r"\..*|_[^=]*|.*_\$folder\$")
_NO_DATA = re.compile(
    r"(README|LICEN[CS]E)(\.txt|\.rst)?|.*\.(md|json|ya?ml|html|log|tmp|crc|model\.h5)", re.I
)
_STORE = re.compile(r"(.*?\.zarr)/.*")
_NUMBERED_BY_WRITER = re.compile(r"(part[-._]|data_)?\d+")
# Only the log of such a table says which of its files are current.
_LOGS = {
    r"_delta_log/.*": "a Delta Lake",
    r"metadata/[^/]*\.metadata\.json": "an Iceberg",
    r"\.hoodie/.*": "a Hudi",
}
_KEYS_AT_THE_END = re.compile(r"(/[^/]+=[^/]*)*/?$")
_TRANSACTION = re.compile(r"(.*/|)_(started|committed)_(\w+)")  # as Databricks marks its writes
_HUGGING_FACE_CACHE = re.compile(r"(.*/|)cache-\w+\.arrow")


def single(name: str | os.PathLike[str]) -> Place:
    """Return the one place that `name` stands for, and refuse a name that matches several."""
    found = expand(name)
    if len(found) > 1:
        raise InputError(
            f"{redacted_location(os.fspath(name))} matches {len(found):,} files. Name just one."
        )
    return found[0]


def expand(name: str | os.PathLike[str]) -> list[Place]:
    """Return the places that `name` stands for, with the matches of a glob in natural order."""
    return [place for _, places in matches_of(name) for place in places]


def matches_of(name: str | os.PathLike[str]) -> list[tuple[str, list[Place]]]:
    """Return each path or glob that `name` stands for, with the places that it matches.

    A name that exists is taken as it is, even with `@` or `[` in it.
    """
    text = os.fspath(name)
    if text.startswith("@") and not Path(text).exists():
        return [(line, _matches(line, f" (from {text})")) for line in lines_of(text[1:], "inputs")]
    return [(text, _matches(text, ""))]


def fixed_part(pattern: str) -> str | None:
    """Return a glob's folders before its first wildcard, or None if it is no glob.

    They are spelt as the glob's matches print.
    """
    text = redacted_location(pattern).removeprefix("file://")
    text = str(LocalPlace.of(text).path) if text.startswith("~") else text
    if not (wildcard := re.search(r"[*?[]", text)) or (not is_url(text) and Path(text).exists()):
        return None
    return text[: text.rfind("/", 0, wildcard.start()) + 1]


def _matches(text: str, context: str) -> list[Place]:
    """Return the places that one name or glob matches. `context` follows it in messages."""
    if is_url(text):
        return _url_matches(Url(text), context)
    text = text.removeprefix("file://")
    place = LocalPlace.of(text)
    if text and place.path.exists():
        return [place]
    if glob.escape(text) == text:
        raise NoMatchError(f"{text or repr(text)}{context} does not exist. Check the path.")
    pattern = str(place.path) if text.startswith("~") else text
    matches = (each.rstrip("/") or each for each in glob.glob(pattern, recursive=True))  # noqa: PTH207
    found = natsorted(each for each in matches if not _is_hidden(each, pattern))
    if not found:
        raise NoMatchError(f"No file matches {text}{context}. Check the pattern.")
    return [LocalPlace.of(path) for path in found]


def _url_matches(url: Url, context: str) -> list[Place]:
    if "*" in str(url) or "[" in url.name:  # a question mark starts a query instead
        with suppress(FileNotFoundError):
            listed = url.glob()
            matches = (each for each in listed if not _is_hidden(str(each), str(url)))
            if found := natsorted(matches, key=str):
                return [
                    UrlPlace(each, is_listed_file=listed[each].get("type") == "file" and each.is_s3)
                    for each in found
                ]
        raise NoMatchError(f"No file matches {url}{context}. Check the pattern and the bucket.")
    return [UrlPlace(url)]  # whether it exists is asked when it is opened, many at a time


def _is_hidden(path: str, pattern: str) -> bool:
    """Tell whether a wildcard has matched a hidden name, or one such as Spark's `_temporary`."""
    spelt_out = [part for part in _parts(pattern) if part.startswith((".", "_"))]
    hidden = (part for part in _parts(path) if re.fullmatch(r"\..*|_[^.=]*", part))
    return any(not any(fnmatchcase(part, each) for each in spelt_out) for part in hidden)


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]|::", path)


def lines_of(name: str, things: str) -> list[str]:
    """Read a list file's entries, without blanks and comments. `things` names them in messages."""
    try:
        text = LocalPlace.of(name).path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"The list of {things} {name} cannot be read: {error.strerror}. Check the path."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"The list of {things} {name} is not UTF-8 text. Save it as UTF-8."
        ) from error
    lines = [line.strip().strip('"') for line in text.splitlines()]
    names = [line for line in lines if line and not line.startswith("#")]
    if not names:
        raise InputError(f"The list of {things} {name} is empty. Give one a line.")
    return names


def check_stems_differ(named: Iterable[tuple[str, object]], consequence: str) -> None:
    """Refuse inputs, each given as its stem and its name, of which two have the same stem."""
    by_stem = defaultdict(list)
    for stem, name in named:
        by_stem[stem].append(name)
    for stem, alike in by_stem.items():
        if len(alike) > 1:
            raise InputError(f"{wording.some(alike)} share the stem {stem!r}, {consequence}")


def input_places(name: Any) -> list[Place]:
    """Return the inputs that a path, a glob or a list file names, with a dataset as its parts."""
    return [place for line in matches_of(name) for place in _named_by(*line)]


def _named_by(pattern: str, matches: list[Place]) -> list[Place]:
    """Expand the datasets among one pattern's matches, and set `below` where stems would clash."""
    fixed = fixed_part(pattern)
    belows = ["" if fixed is None else str(each).removeprefix(fixed) for each in matches]
    is_by_path = fixed is not None and _need_paths(matches, belows, pattern)
    tabular = (each for each in matches if fixed is not None and each.address.endswith(".parquet"))
    for root in {_KEYS_AT_THE_END.sub("", each.address.rpartition("/")[0]) for each in tabular}:
        _refuse_part_of_table(root)
    places = []
    found = overlapped(_parts_of, matches, matches[0].most_requests if matches[1:] else 1)
    for place, below, keys in zip(matches, belows, found, strict=True):
        if keys is None:
            places.append(replace(place, below=below) if is_by_path else place)
        for key in keys or ():
            places.append(
                replace(place / key, below=f"{below}/{key}".lstrip("/"), dataset=place.address)
            )
    if not places:
        raise NoMatchError(f"{matches[0]} is a folder with no data in it. Check the path.")
    # A pattern such as `lake/**` matches both folders and what they hold.
    firsts = {place.address: place for place in reversed(places)}
    return [place for place in places if firsts[place.address] is place]


def _need_paths(matches: list[Place], belows: list[str], pattern: str) -> bool:
    """Tell whether stems clash, or are bound to once there is a second partition."""
    stems = {each.stem for each in matches}
    folders = {below.rpartition("/")[0] for below in belows}
    will_recur = fixed_part(pattern.rpartition("/")[2]) is None or all(
        map(_NUMBERED_BY_WRITER.fullmatch, stems)
    )
    is_first_partition = len(folders) == 1 and bool(partition_in(belows[0]))
    return len(stems) < len(matches) or (is_first_partition and will_recur)


def _parts_of(place: Place) -> list[str] | None:
    """Return the keys of a dataset's parts in natural order, or None for any other input."""
    if place.is_listed_file or str(place).rstrip("/").endswith(".zarr") or not place.is_folder():
        return None
    if place.holds_any(_ONE_INPUT):
        return None
    parts, entries = set(), list(place.walk())
    for entry in entries:
        _refuse_logged(place, entry.key)
    root = _KEYS_AT_THE_END.sub("", place.address)
    is_inside = root != place.address.rstrip("/") or root.endswith("/data")
    if is_inside or (not is_url(root) and any(e.key.endswith(".parquet") for e in entries)):
        _refuse_part_of_table(root)
    superseded = _superseded(place, [entry.key for entry in entries])
    for entry in entries:
        if (
            not entry.size
            or entry.key in superseded
            or any(map(_HIDDEN.fullmatch, entry.key.split("/")))
        ):
            continue
        if store := _STORE.fullmatch(entry.key):
            parts.add(store[1])
        elif not _NO_DATA.fullmatch(entry.key.rpartition("/")[2]):
            parts.add(entry.key)
        if not store and entry.key.endswith("zarr.json"):
            return None  # so it is a Zarr group with no metadata of its own
    return None if _are_chunks(parts) else natsorted(parts)


def _are_chunks(keys: Iterable[str]) -> bool:
    """Tell whether files are named like Zarr chunks, as in a store that has lost its metadata."""
    return any(re.fullmatch(r"(.*/)?(c[./])?\d{1,5}([./]\d+)*", key) for key in keys)


def _superseded(place: Place, keys: list[str]) -> set[str]:
    """Return the files of a folder that its writer's own records show to be no part of the data.

    Databricks leaves those of failed and overwritten writes, and Hugging Face those of its cache.
    """
    stored, found = set(keys), set[str]()
    for marker in filter(None, map(_TRANSACTION.fullmatch, keys)):
        folder, state, number = marker.groups()
        if state == "committed":
            with suppress(ValueError):  # while it is being written
                removed = json.loads((place / marker[0]).read().tobytes()).get("removed", ())
                found.update(folder + name for name in removed)
        elif f"{folder}_committed_{number}" not in stored:
            found.update(key for key in keys if key.startswith(folder) and f"-tid-{number}-" in key)
    caches = filter(None, map(_HUGGING_FACE_CACHE.fullmatch, keys))
    return found | {each[0] for each in caches if f"{each[1]}dataset_info.json" in stored}


def _refuse_part_of_table(folder: str) -> None:
    """Refuse files in a table that has a log: in this folder or, where that is cheap, any above."""
    if folder.startswith("http"):  # which cannot tell a folder from a page
        return
    above = [] if is_url(folder) else map(str, Path(folder).parents)
    for address in (folder, *above):
        place = _place_at(address)
        for log in ("_delta_log", ".hoodie"):
            if _is_seen(place / log):
                _refuse_logged(place, f"{log}/")
        if address.endswith("/data"):
            table = _place_at(address.removesuffix("/data") or "/")
            for entry in (table / "metadata").walk() if _is_seen(table / "metadata") else ():
                _refuse_logged(table, f"metadata/{entry.key}")


def _is_seen(folder: Place) -> bool:
    """Tell whether a folder is there. One beside the inputs may be closed to this user."""
    with suppress(InputError, PermissionError):
        return folder.is_folder()
    return False


def _place_at(address: str) -> Place:
    return UrlPlace(Url(address)) if is_url(address) else LocalPlace.of(address)


def _refuse_logged(place: object, key: str) -> None:
    """Raise `InputError` if `key` belongs to the log of a Delta Lake, Iceberg or Hudi table."""
    for pattern, kind in _LOGS.items():
        if found := re.fullmatch(f"(?:(.*)/)?{pattern}", key):
            table = f"{place}/{found[1]}" if found[1] else place
            raise InputError(
                f"{table} is {kind} table, whose folder keeps deleted rows too. Open it with "
                "Polars or DuckDB, and give that frame."
            )


def read_toml(path: Path) -> dict[str, Any]:
    """Read a user's TOML file, or raise `InputError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
