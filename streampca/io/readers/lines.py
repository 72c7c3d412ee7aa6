"""The reader of tables in text, whose first lines tell JSON Lines from CSV."""

from contextlib import suppress
from dataclasses import replace
from typing import IO

from streampca.errors import EmptyPartError, InputError
from streampca.io.formats import is_text
from streampca.io.labelled import LabelledArray, Listed, Request
from streampca.io.readers.csv import CsvTable
from streampca.io.readers.json_lines import JsonTable, are_json
from streampca.io.readers.text import not_text, open_text
from streampca.io.readers.text_table import LONGEST_LINE, TextTable
from streampca.storage.places import Place, Watched

_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_LINES = 24  # at least


def list_arrays(place: Place) -> list[Listed]:
    table = _table(place, Request())
    return table.listing(table.description)


def read(place: Place, request: Request) -> LabelledArray:
    table = _table(place, request)
    return table.as_array(notes=table.notes, revised=table.revised)


def _table(place: Place, request: Request) -> TextTable:
    watched, options = Watched.of(place), request.text
    with open_text(place, options.encoding) as text:
        lines = _sample(text, options.skip_rows or 0)
    if place.dataset and not any(lines):
        raise EmptyPartError(f"{place} is empty. Check that it was copied in full.")
    if "\0" in lines[-1]:
        if (
            len(lines[0]) > 1
            and lines[1:]
            and is_text("".join(lines[:-1]).encode(errors="replace"))
        ):
            raise InputError(f"{place}: line {len(lines)} has a NUL byte. Remove it.")
        raise not_text(place, options.encoding)
    kind = JsonTable if are_json(lines[options.skip_rows or 0 :]) else CsvTable
    if request.revision >= 2:
        return kind(watched, request, lines)
    # Revision 1 knew neither lists nor JSON. An old model gets them only if it names the lists.
    if name := (request.name or request.fallback or "").lstrip("/"):
        with suppress(InputError):
            if name in (table := kind(watched, replace(request, revision=2), lines)).vectors:
                return table
    return CsvTable(watched, request, lines)


def _sample(text: IO[str], skipped: int) -> list[str]:
    """Return the first lines, enough to tell the layout by. Stop at any sign of binary data."""
    lines: list[str] = []
    characters = 0
    while characters < _SAMPLE_CHARACTERS or len(lines) < _SAMPLE_LINES + skipped:
        if not (line := text.readline(LONGEST_LINE)):
            break
        lines.append(line)
        characters += len(line)
        if "\0" in line:
            break
    return lines or [""]
