"""A file with no room for a stamp gets one as an extended attribute, where its disk has those."""

import os
from contextlib import suppress
from pathlib import Path

_NAME = "user.streampca"


def stamp(path: Path, text: str) -> None:
    """Vouch for the file as it is now. Without a stamp, it only takes longer to check."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _NAME, _with_version(path, text))


def has_stamp(path: Path, text: str) -> bool:
    """Tell whether the file was stamped with `text`, and has not been written since."""
    with suppress(AttributeError, OSError):
        return os.getxattr(path, _NAME) == _with_version(path, text)
    return False


def _with_version(path: Path, text: str) -> bytes:
    status = path.stat()
    return f"{text} {status.st_size} {status.st_mtime_ns}".encode()
