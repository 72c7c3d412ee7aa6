"""Text files, decompressed and decoded."""

import codecs
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from zipfile import ZipFile

from streampca.errors import InputError, missing_extra
from streampca.io import formats
from streampca.storage.places import Place

try:
    from xopen import xopen
except ImportError:
    raise missing_extra("CSV or Matrix Market", "tables") from None


@contextmanager
def open_text(place: Place, encoding: str) -> Iterator[IO[str]]:
    """Open a file as text, with any line ending read as a newline. Refuse another format."""
    with decompressed(place) as raw:
        formats.refuse_foreign(place, raw.read(formats.START_BYTES))
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with decompressed(place) as raw:
        try:
            yield io.TextIOWrapper(raw, codec)
        except UnicodeError as error:
            raise not_text(place, encoding) from error


@contextmanager
def decompressed(place: Place) -> Iterator[IO[bytes]]:
    """Open a file as the bytes that it holds, whether or not they are compressed."""
    with ExitStack() as exits:
        raw: Any = exits.enter_context(place.open())
        is_archive, _ = raw.read(4) == formats.ZIP_SIGNATURE, raw.seek(0)
        if is_archive:
            archive = exits.enter_context(ZipFile(raw))
            raw = archive.open(next(n for n in archive.namelist() if not n.endswith("/")))
        yield exits.enter_context(xopen(_Nameless(raw), "rb", threads=0))


class _Nameless(io.BufferedReader):
    """A file with no name, since xopen would trust a suffix that a browser has made wrong."""

    name = ""


def not_text(place: Place, encoding: str) -> InputError:
    return InputError(
        f"{place} is not {encoding} text, nor any other format that streampca reads. If it is a "
        "table in another encoding, name that, as in --encoding cp1252 or --encoding utf-16. "
        "Otherwise check that it is the right file, and that it was copied in full."
    )
