"""Text files, decompressed and decoded."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from zipfile import ZipFile

from streampca.errors import InputError, missing_extra
from streampca.io import formats
from streampca.storage.fetching import lanes_for
from streampca.storage.places import Place

try:
    from xopen import xopen
except ImportError:
    raise missing_extra("CSV or Matrix Market", "tables") from None

_BYTES_JUDGED = 4096
_KINDS_OF_ENCODING = ("latin-1", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


@contextmanager
def open_text(place: Place, encoding: str, read_bytes: int = 0) -> Iterator[IO[str]]:
    """Open a file as text, with any line ending read as a newline. Refuse another format.

    `read_bytes` of it are sure to be read, and so may be fetched ahead.
    """
    with decompressed(place) as raw:
        formats.refuse_foreign(place, raw.read(formats.START_BYTES))
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with decompressed(place, read_bytes) as raw:
        try:
            yield io.TextIOWrapper(raw, codec)
        except UnicodeError as error:
            raise not_text(place, encoding) from error


@contextmanager
def decompressed(place: Place, read_bytes: int = 0) -> Iterator[IO[bytes]]:
    """Open a file as the bytes that it holds, whether or not they are compressed."""
    is_remote = read_bytes and place.most_requests > 1
    opened = place.open_for(lanes_for([[(0, read_bytes)]])) if is_remote else place.open()
    with ExitStack() as exits:
        raw: Any = exits.enter_context(opened)
        is_archive, _ = raw.read(4) == formats.ZIP_SIGNATURE, raw.seek(0)
        if is_archive:
            archive = exits.enter_context(ZipFile(raw))
            raw = archive.open(next(n for n in archive.namelist() if not n.endswith("/")))
        yield exits.enter_context(xopen(_Nameless(raw), "rb", threads=0))


class _Nameless(io.BufferedReader):
    """A file with no name, since xopen would trust a suffix that a browser has made wrong."""

    name = ""


def not_text(place: Place, encoding: str) -> InputError:
    """Return the error for a file that cannot be decoded, whether or not it seems to be text."""
    with decompressed(place) as raw:
        start = raw.read(_BYTES_JUDGED)
    if not any(_is_like_a_table(start.decode(each, "replace")) for each in _KINDS_OF_ENCODING):
        return formats.unknown(place, start)
    return InputError(
        f"{place} is not {encoding} text. If it is a table in another encoding, name that, as in "
        "--encoding cp1252 or --encoding utf-16. Otherwise check that it was copied in full."
    )


def _is_like_a_table(text: str) -> bool:
    """Tell whether text has no control characters, and a table's share of digits and delimiters."""
    plain = len(re.findall(r"[ -~\s]", text, re.ASCII))
    return 4 * plain > len(text) and formats.is_text(text.encode(errors="replace"))
