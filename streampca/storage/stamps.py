"""Stamps, which say what an output was made from, and show whether it has been written to since.

A stamp is an extended attribute of a file or a folder, where its disk has those.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from streampca.storage.places import walk_folder
from streampca.stored import files_fingerprint

_ATTRIBUTE = "user.streampca"


def stamp(path: Path, text: str) -> None:
    """Stamp a file or a folder with `text` and with its present size and modification time."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _ATTRIBUTE, f"{text} {_state(str(path))[0]}".encode())


def stamp_on(path: Path) -> str:
    """Return the text that `path` was stamped with, or "" if it has none or was written since."""
    with suppress(AttributeError, OSError):
        stored = os.getxattr(path, _ATTRIBUTE).decode(errors="replace")
        state = f" {_state(str(path))[0]}"
        return stored.removesuffix(state) if stored.endswith(state) else ""
    return ""


def has_stamp(path: Path, text: str) -> bool:
    """Tell whether `path` was stamped with `text`, and has not been written since."""
    return stamp_on(path) == text


def altered_among(paths: Iterable[str]) -> Iterator[str]:
    """Yield those of the paths that have a stamp, and have been written since.

    Listing a folder takes longer than looking at its files, and outputs are mostly alike. So a
    folder is listed only if the keys of the last one do not account for its stamp.
    """
    keys: Sequence[str] = ()
    folders: set[str] = set()
    for path in paths:
        with suppress(AttributeError, OSError):
            stored = os.getxattr(path, _ATTRIBUTE).decode(errors="replace")
            if keys and _holds_just(path, keys, folders, stored):
                continue
            state, keys = _state(path)
            folders = {str(folder) for key in keys for folder in Path(key).parents}
            if not stored.endswith(f" {state}"):
                yield path


def _state(path: str) -> tuple[str, list[str]]:
    """Return what a stamp records of a file or a folder, with the keys of any files in it."""
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISDIR(status.st_mode):
        return f"{status.st_size} {status.st_mtime_ns}", []
    entries = list(walk_folder(path))
    return files_fingerprint(each[:4] for each in entries), [each.key for each in entries]


def _holds_just(path: str, keys: Sequence[str], folders: Iterable[str], stored: str) -> bool:
    """Tell whether the files that were stamped are these, as they were, and none has come since.

    One that has come shows in its folder's time, unless that is put back, as a file's can be.
    """
    top = os.open(path, os.O_PATH)
    try:
        found = [os.stat(key, dir_fd=top) for key in keys]
        last_entry = max([os.stat(each, dir_fd=top).st_mtime_ns for each in folders])
    except OSError:
        return False
    finally:
        os.close(top)
    files = [(key, own.st_size, own.st_mtime_ns, "") for key, own in zip(keys, found, strict=True)]
    is_complete = last_entry <= max([own.st_mtime_ns for own in found])
    return is_complete and stored.endswith(f" {files_fingerprint(files)}")
