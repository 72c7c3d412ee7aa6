"""This module finds the places that a path, a URL, a glob or an `@FILE` list names."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from natsort import natsorted

from streampca import wording
from streampca.errors import InputError, NoMatchError
from streampca.storage.places import LocalPlace, Place
from streampca.storage.remote import UrlPlace
from streampca.storage.urls import Url, is_url, redacted_location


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
    """Return a glob's folders before any wildcard, as its matches print, or None for no glob."""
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
