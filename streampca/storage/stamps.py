"""An output is stamped with an extended attribute, where its disk has those.

The stamp says what it was made from, and shows whether it has been written to since.
"""

import os
from contextlib import suppress
from pathlib import Path

from streampca.storage.places import LocalPlace, Watched

_NAME = "user.streampca"


def stamp(path: Path, text: str) -> None:
    """Vouch for the file or folder as it is now."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _NAME, f"{text} {_version(path)}".encode())


def has_stamp(path: Path, text: str) -> bool:
    """Tell whether it was stamped with `text`, and has not been written since."""
    with suppress(AttributeError, OSError):
        return os.getxattr(path, _NAME) == f"{text} {_version(path)}".encode()
    return False


def was_altered(path: Path) -> bool:
    """Tell whether it has a stamp, and has been written since."""
    with suppress(AttributeError, OSError):
        return not os.getxattr(path, _NAME).endswith(f" {_version(path)}".encode())
    return False


def _version(path: Path) -> str:
    if path.is_dir():
        return Watched.of(LocalPlace.of(path)).fingerprint
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
