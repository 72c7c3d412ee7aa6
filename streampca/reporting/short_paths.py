"""Paths as a report shows them. A page is passed around, so it says nothing of where files lie."""

import re
from collections.abc import Iterable

# The folders of a path that starts at a root, a home, a drive, a URL's scheme or a parent. A name
# may hold spaces, so it ends only where prose must have begun. "/a/b in FILE" is an array's name.
_FOLDERS = re.compile(
    r"""(?<![^\s('"=@])(~\w*|[\w+.-]+:|\.\.)?[/\\]"""
    r"""(?:(?:(?! in |[,:;.] | /|\.\w+ )[^/\\\n])*[/\\])+(?![^\s/.]* in )"""
)


class ShortPaths:
    """The shortest endings that tell some paths apart: their names, or more for partitions."""

    def __init__(self, paths: Iterable[str]) -> None:
        parts = {path: path.split("/") for path in paths}
        depth = 1
        while len({tuple(each[-depth:]) for each in parts.values()}) < len(parts):
            depth += 1
        self._short = {
            path: "/".join(each[2:][-depth:] or each[-1:]) for path, each in parts.items()
        }

    @property
    def all(self) -> list[str]:
        return list(self._short.values())

    def of(self, path: str) -> str:
        return self._short[path]

    def in_text(self, text: str) -> str:
        """Shorten the known paths in a message, and cut any other absolute one to its name."""
        for path, short in self._short.items():
            text = text.replace(path, short)
        return _FOLDERS.sub("", text)
