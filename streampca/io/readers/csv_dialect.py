"""A dialect says how a line is cut into fields. DuckDB finds it, unless spaces do the cutting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streampca.errors import missing_extra
from streampca.io.labelled import TextOptions
from streampca.storage.disk import temporary_folder

LONGEST_LINE = 1 << 24

_SNIFFED_LINES = 200
_SNIFFED_CHARACTERS = 2000  # of each line, since DuckDB takes 16 kB for every column
_WORD = re.compile(rb'"([^"]*)"(?!\S)|(\S+)')
_UNUSED = "\x1f"  # stands for the quote where there is none


@dataclass(frozen=True)
class Dialect:
    """This is how the fields of a line are separated and quoted, once it is `tidied`."""

    delimiter: str
    quote: str
    escape: str | None = None  # where a quote is not simply doubled
    is_aligned: bool = False  # whether the file has runs of spaces or tabs between its fields

    def __str__(self) -> str:
        return f"split at {'runs of spaces' if self.is_aligned else repr(self.delimiter)}"

    def tidied(self, text: str) -> str:
        """Return lines with one delimiter between fields. Only aligned ones need any change."""
        if not self.is_aligned:
            return text
        lines = text.encode().split(b"\n")  # as bytes, whose spaces are only ASCII's
        return b"\n".join(b"\t".join(_words(line)) for line in lines).decode()

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Yield the cells of each row, with the number of lines that have been read by then."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        quoting: dict[str, Any] = {"quotechar": self.quote, "escapechar": self.escape}
        reader = csv.reader(map(self.tidied, lines), delimiter=self.delimiter, **quoting)
        return ((reader.line_num, cells) for cells in reader)


_ALIGNED, _SPACED = Dialect("\t", _UNUSED, is_aligned=True), Dialect(" ", '"')


def _words(line: bytes) -> list[bytes]:
    if b'"' not in line:
        return line.split()
    return [word or quoted.replace(b"\t", b" ") for quoted, word in _WORD.findall(line)]


def sniff(lines: list[str], options: TextOptions) -> Dialect:
    """Find the dialect of these lines, keeping to any delimiter that the options give."""
    if options.decimal == ",":  # or DuckDB would split there, even if it is told of them
        lines = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]
    filled = [line for line in lines if line.strip()]
    rows = filled[len(filled) // 2 :][-_SNIFFED_LINES:]  # the likeliest not to be a title
    found = _by_duckdb(lines[-_SNIFFED_LINES:], options)
    if options.delimiter not in (None, " ") or not rows:
        return found
    aligned, spaced, sniffed = (_widths(each, rows) for each in (_ALIGNED, _SPACED, found))
    if options.delimiter:  # two spaces may then stand either side of an empty cell
        is_padded = all(line.startswith(" ") for line in rows)
        return _ALIGNED if len(aligned) == 1 and (len(sniffed) > 1 or is_padded) else found
    if _usual(aligned) < 2 or not (_usual(sniffed) == 1 or _tabs_only_pad(found, rows)):
        return found
    return _SPACED if len(aligned) > 1 and len(spaced) == 1 else _ALIGNED


def _widths(dialect: Dialect, lines: Sequence[str]) -> Counter[int]:
    return Counter(len(cells) for _, cells in dialect.rows(lines))


def _usual(widths: Counter[int]) -> int:
    return widths.most_common(1)[0][0]


def _tabs_only_pad(found: Dialect, lines: Sequence[str]) -> bool:
    """Tell whether tabs make rows of several lengths, where they and spaces make one length."""
    is_ragged = found.delimiter == "\t" and len(_widths(found, lines)) > 1
    return is_ragged and len(_widths(_ALIGNED, lines)) == 1


def _by_duckdb(lines: list[str], options: TextOptions) -> Dialect:
    try:
        import duckdb
    except ImportError:
        raise missing_extra("CSV", "tables") from None

    sample = [line.rstrip("\n")[:_SNIFFED_CHARACTERS] for line in lines]
    query = (
        "SELECT Delimiter, Quote, Escape FROM sniff_csv($path, all_varchar = true, comment = '', "
        "null_padding = true, ignore_errors = true"
        + (", delim = $delimiter)" if options.delimiter else ")")
    )
    settings: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False}
    with temporary_folder() as folder, duckdb.connect(config=settings) as database:
        path = folder / "sample.csv"
        path.write_text("\n".join(sample) + "\n", encoding="utf-8")
        given = {"path": str(path)}
        given |= {"delimiter": options.delimiter} if options.delimiter else {}
        delimiter, quote, escape = database.execute(query, given).fetchall()[0]
    # Two stray apostrophes are enough for DuckDB, and the rows between them would become one cell.
    paired = sum(line.count("'") >= 2 for line in sample)
    if quote != "'" or 2 * paired <= len(sample):
        quote, escape = '"', escape if quote == '"' else ""
    return Dialect(delimiter, quote, escape if len(escape) == 1 and escape != quote else None)
