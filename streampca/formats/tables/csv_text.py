"""This module decodes a text file, and has DuckDB find its dialect."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from streampca.errors import InputError, missing_extra
from streampca.formats.tables.arrow import pa
from streampca.options.table import Options
from streampca.storage.places import Place

_SNIFFED_LINES = 200
_SNIFFED_CHARACTERS = 2000  # of each line, since DuckDB takes 16 kB for every column


@dataclass(frozen=True)
class Dialect:
    """A dialect says how the fields of a line are separated and quoted."""

    delimiter: str
    quote: str
    escape: str | None  # where a quote is not simply doubled


@contextmanager
def open_text(place: Place, encoding: str) -> Iterator[IO[str]]:
    """Open a file decompressed and decoded, with any line ending read as a newline."""
    with ExitStack() as exits:
        raw: Any = exits.enter_context(place.open())
        start = raw.read(6)
        raw.seek(0)
        if start.startswith(b"PK\3\4"):
            archive = exits.enter_context(ZipFile(raw))
            raw = archive.open(next(n for n in archive.namelist() if not n.endswith("/")))
        elif start.startswith(b"\x28\xb5\x2f\xfd"):
            raw = pa.CompressedInputStream(raw, "zstd")
        for signature, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
            if start.startswith(signature):
                raw = module.open(raw)
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        try:
            yield exits.enter_context(io.TextIOWrapper(raw, codec))
        except UnicodeError as error:
            raise not_text(place, encoding) from error


def not_text(place: Place, encoding: str) -> InputError:
    return InputError(
        f"{place} is not {encoding} text, nor any other format that streampca reads. If it is a "
        "table in another encoding, name that, as in --encoding cp1252 or --encoding utf-16. "
        "Otherwise check that it is the right file, and that it was copied in full."
    )


def sniff(lines: list[str], options: Options) -> Dialect:
    """Find the dialect of these lines, keeping to any delimiter that the options give."""
    try:
        import duckdb
    except ImportError:
        raise missing_extra("CSV", "tables") from None

    # The last lines are the likeliest to be rows, and not a title.
    sample = [line.rstrip("\n")[:_SNIFFED_CHARACTERS] for line in lines[-_SNIFFED_LINES:]]
    if options.decimal == ",":  # or DuckDB would split there, since that gives more columns
        sample = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in sample]
    query = (
        "SELECT Delimiter, Quote, Escape FROM sniff_csv($path, all_varchar = true, comment = '', "
        "null_padding = true, ignore_errors = true"
        + (", delim = $delimiter)" if options.delimiter else ")")
    )
    settings: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=settings) as database:
        path = Path(folder, "sample.csv")
        path.write_text("\n".join(sample) + "\n", encoding="utf-8")
        given = {"path": str(path)}
        given |= {"delimiter": options.delimiter} if options.delimiter else {}
        try:
            delimiter, quote, escape = database.execute(query, given).fetchall()[0]
        except duckdb.Error:
            delimiter, quote, escape = options.delimiter or ",", "", ""
    # Two stray apostrophes are enough for DuckDB, and the rows between them would become one cell.
    paired = sum(line.count("'") >= 2 for line in sample)
    if quote != "'" or 2 * paired <= len(sample):
        quote, escape = '"', escape if quote == '"' else ""
    return Dialect(delimiter, quote, escape if len(escape) == 1 and escape != quote else None)
