"""Resolution of what users name: paths, URLs, globs, `@FILE` lists and TOML files.

`input_places` expands a folder of data files into its parts, and a table with a log into the files
that are current.
"""

import glob
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from natsort import natsorted

from streampca import wording
from streampca.errors import InputError, NoMatchError
from streampca.findings import Finding, finding
from streampca.storage.fetching import overlapped
from streampca.storage.folders import documents_among, files_below, parts_among
from streampca.storage.lakes.hugging_face import split_notes
from streampca.storage.lakes.logs import LoggedTable, TableLogs, lineage
from streampca.storage.places import (
    FileEntry,
    LocalPlace,
    Place,
    is_url,
    partition_in,
    redacted_location,
)
from streampca.storage.urls import Url, UrlPlace, remote_entry

_NUMBERED_BY_WRITER = re.compile(r"(part[-._]|data_)?\d+")
_MAY_BE_HIDDEN = re.compile(r"(^|[/\\:])[._]")
_OF_A_TABLE = re.compile(r".*\.parquet|(.*/)?part-\d{5}-[^/]*")  # and so worth looking for a log
_INSIDE_A_TABLE = re.compile(r".*/(data|[^/]+=[^/]*)")
_DEEP_IN_A_TABLE = re.compile(r".*/(data/.*|\w\w)")  # among folders with random names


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
    return [*LocalPlace.of_many(found)]


def _url_matches(url: Url, context: str) -> list[Place]:
    if "*" in str(url) or "[" in url.name:  # a question mark starts a query instead
        with suppress(FileNotFoundError):
            listed = url.glob()
            matches = (each for each in listed if not _is_hidden(str(each), str(url)))
            if found := natsorted(matches, key=str):
                files = {
                    each: remote_entry("", info)
                    for each, info in listed.items()
                    if each.is_s3 and info.get("type") == "file"
                }
                return [UrlPlace(each, listed=files.get(each)) for each in found]
        raise NoMatchError(f"No file matches {url}{context}. Check the pattern and the bucket.")
    return [UrlPlace(url)]  # whether it exists is asked when it is opened, many at a time


def _is_hidden(path: str, pattern: str) -> bool:
    """Tell whether a wildcard has matched a hidden name, or one such as Spark's `_temporary`."""
    if not _MAY_BE_HIDDEN.search(path):
        return False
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


def input_places(name: Any, logs: TableLogs | None = None) -> list[Place]:
    """Return the inputs that a path, a glob or a list file names, with a dataset as its parts.

    Calls that share `logs` read each table's log only once.
    """
    logs = logs or TableLogs()
    return [place for line in matches_of(name) for place in _named_by(*line, logs)]


def _named_by(pattern: str, matches: list[Place], logs: TableLogs) -> list[Place]:
    """Expand the datasets among one pattern's matches, and set `below` where stems would clash."""
    fixed = fixed_part(pattern)
    belows = ["" if fixed is None else str(each).removeprefix(fixed) for each in matches]
    is_by_path = fixed is not None and _need_paths(matches, belows, pattern)
    listed = list(overlapped(files_below, matches, matches[0].most_requests if matches[1:] else 1))
    if fixed is None and listed[0] is None:
        return _file_named_outright(matches[0], logs)
    tables = {*filter(None, map(partial(_table_around, logs), matches, listed))}
    roots = {table.root.address: table for table in tables}
    addresses, places = {each.address for each in matches}, list[Place]()
    done, notes = set[LoggedTable](), set[Finding]()
    top = matches[0] if fixed is None else _fixed_folder(fixed, matches[0])
    owners = [
        next(filter(None, map(roots.get, lineage(each.address))), None) if roots else None
        for each in matches
    ]
    found = list(zip(matches, belows, listed, owners, strict=True))
    files = [below for _, below, entries, table in found if entries is None and not table]
    documents = documents_among(top, files) if top and pattern.endswith("*") else set()
    for place, below, entries, table in found:
        if table and table.root.address not in addresses:
            places += () if table in done else table.parts_among(addresses)
            done.add(table)
        elif table and table.root.address != place.address:
            continue  # since the whole table is among the matches
        elif entries is not None and (parts := _parts_in(place, below, entries, logs)) is not None:
            places += parts
        elif below in documents and len(documents) < len(matches):
            continue
        elif folder := logs.superseding(place):
            notes.add(finding("superseded-files", folder=folder))
        else:
            places.append(replace(place, below=below) if is_by_path else place)
    if not places and (tables or listed[0] is None):
        raise InputError(f"No file that is current matches {pattern}. Check the path.")
    if not places:
        raise NoMatchError(f"{matches[0]} is a folder with no data in it. Check the path.")
    if notes:
        places[0] = replace(places[0], notes=(*places[0].notes, *sorted(notes)))
    keys = {each.key for each in listed[0] or ()} if fixed is None else None
    start = f"{str(top).rstrip('/')}/" if fixed is None else fixed
    paths = (str(each).removeprefix(start) for each in places if not each.logged)
    if top and (splits := split_notes(top, paths, keys)):
        places = [replace(each, notes=(*each.notes, *splits)) for each in places]
    # A pattern such as `lake/**` matches both folders and what they hold.
    firsts = {place.address: place for place in reversed(places)}
    return [place for place in places if firsts[place.address] is place]


def _fixed_folder(fixed: str, match: Place) -> Place | None:
    """Return a glob's fixed part as a place, with the credentials of one of its matches."""
    if not isinstance(match, UrlPlace):
        return LocalPlace.of(fixed or ".")
    if "::" in str(match) or not f"{match}/".startswith(fixed):  # as in an archive
        return None
    url = match.url
    for _ in range(f"{match}/".removeprefix(fixed).count("/")):
        url = url.parent
    return UrlPlace(url)


def _file_named_outright(place: Place, logs: TableLogs) -> list[Place]:
    """Return a file as any log has it. One that is not current may come from a shell's glob."""
    if (parts := logs.as_of(place)) is not None:
        if not parts:
            raise InputError(f"{place} lists no rows. Give a version of the table that has some.")
        return parts
    table = _table_around(logs, place, None)
    if table and place.address in table.by_address:
        part = table.by_address[place.address]
        return [part if part.logged else place]
    folder = table.root if table else logs.superseding(place)
    return [replace(place, notes=(finding("unlisted-files", folder=folder),)) if folder else place]


def _table_around(
    logs: TableLogs, place: Place, entries: list[FileEntry] | None
) -> LoggedTable | None:
    """Return the table that a file, or a folder with these `entries`, is or lies in."""
    address = place.address
    if entries is None:
        return logs.holding(place) if _OF_A_TABLE.fullmatch(address) else None
    keys = [each.key for each in entries]
    if own := logs.within(place, keys).get(""):
        return own
    is_worth_asking = not is_url(address) or _DEEP_IN_A_TABLE.fullmatch(address)
    may_be_inside = is_worth_asking and any(map(_OF_A_TABLE.fullmatch, keys))
    return logs.around(place) if may_be_inside or _INSIDE_A_TABLE.fullmatch(address) else None


def _parts_in(
    folder: Place, below: str, entries: list[FileEntry], logs: TableLogs
) -> list[Place] | None:
    """Return the parts of a dataset and of any tables in it, or None if it is one input."""
    tables = logs.within(folder, [each.key for each in entries])
    plain = [each for each in entries if not each.key.startswith(tuple(tables))]
    if (found := parts_among(folder, plain)) is None:
        return None
    # Of a web server's files, the listing tells no more than the names.
    is_telling = not isinstance(folder, UrlPlace) or folder.url.is_s3
    listed = {each.key: each for each in plain if is_telling}
    address, parts = folder.address, dict[str, list[Place]]()

    def inside(key: str) -> dict[str, Any]:
        return {"below": f"{below}/{key}".lstrip("/"), "dataset": address}

    for key in found.keys:
        own: dict[str, Any] = inside(key) | {"notes": found.notes}
        entry = listed.get(key)
        part = folder.listed_below(entry, **own) if entry else replace(folder / key, **own)
        parts[key] = [part]
        if isinstance(folder, LocalPlace) and part.address != f"{address}/{key}":
            # It is a link, which may lead into a table.
            linked = _file_named_outright(replace(part, below=key), logs)
            parts[key] = [replace(each, **inside(each.below)) for each in linked]
    for key, table in tables.items():
        parts[key] = [replace(part, **inside(key + part.below)) for part in table.parts]
    return [part for key in (natsorted(parts) if tables else parts) for part in parts[key]]


def _need_paths(matches: list[Place], belows: list[str], pattern: str) -> bool:
    """Tell whether stems clash, or are bound to once there is a second partition."""
    stems = {each.stem for each in matches}
    folders = {below.rpartition("/")[0] for below in belows}
    will_recur = fixed_part(pattern.rpartition("/")[2]) is None or all(
        map(_NUMBERED_BY_WRITER.fullmatch, stems)
    )
    is_first_partition = len(folders) == 1 and bool(partition_in(belows[0]))
    return len(stems) < len(matches) or (is_first_partition and will_recur)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a user's TOML file, or raise `InputError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
