"""Division of one growing array into members: one for the rows that each run found new."""

import hashlib
import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from streampca import wording
from streampca.bind.inputs import Inputs
from streampca.bind.prepared import rows_as_stored
from streampca.core.arrays import as_dense
from streampca.engine.observer import Observer
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.sources.source import innermost
from streampca.io.sources.stack import Stack
from streampca.nightly.config import Config
from streampca.nightly.listing import Member, member_of, relative_path
from streampca.nightly.manifest import Entry, Manifest
from streampca.storage.places import Place
from streampca.stored import fingerprint
from streampca.verbs.reading import reading_here, scratch_here

_SPANS_CHECKED = 8


def spans_of(
    places: Sequence[Place],
    manifest: Manifest,
    config: Config,
    inputs: Inputs,
    observer: Observer,
    cuts: Collection[int] = (),
) -> tuple[list[Member], str]:
    """Return a growing array's members, with one for any new rows, and its file's fingerprint.

    The new rows are parted at any `cuts`, so that good ones do not dilute those that are held.
    """
    if len(places) > 1:
        raise InputError(
            f"{config.path}: append_only is for one growing array, and {wording.some(places, 3)} "
            "match. Name just one."
        )
    whole = whole_of(places[0], config)
    spans = [entry for entry in manifest.inputs if entry.span and entry.path == whole.entry.path]
    members = [replace(whole, entry=entry, is_new=False, is_due=False) for entry in spans]
    with scratch_here() as scratch, reading_here(rows := rows_as_stored(inputs, scratch), observer):
        files = fingerprint(seen.fingerprint for seen in rows.stack.watched())
        if files != manifest.array_fingerprint and (
            fault := _difference(spans, rows.stack, manifest.run)
        ):
            observer.note(finding("read-again.array", input=rows.stack.name, change=fault))
            members = []
        start, stop = span_of(members[-1].entry)[1] if members else 0, rows.stack.rows
        for span in pairwise(sorted({start, stop, *(cut for cut in cuts if start < cut < stop)})):
            # The file's fingerprint counts too, since the same few rows may recur among others.
            entry = Entry(
                name=f"{whole.entry.name}.rows-{span[0]}-{span[1]}",
                path=whole.entry.path,
                fingerprint=f"{_spot_digest(rows.stack, span)}-{files}",
                span=span,
            )
            members.append(replace(whole, entry=entry))
    return [each.but(arrived_ns=whole.entry.arrived_ns) for each in members], files


def whole_of(place: Place, config: Config) -> Member:
    """Return all of a growing array as one member."""
    return member_of(place, None, relative_path(place, config), place.known_as)


def span_of(entry: Entry) -> tuple[int, int]:
    """Return the first row and the end of an entry of a growing array."""
    assert entry.span is not None
    return entry.span


def _difference(spans: Sequence[Entry], rows: Stack, run: int) -> str | None:
    """Say how the array differs from the `spans` that earlier runs read, or return None.

    This checks the oldest span, the newest, and a few others that differ from run to run.
    """
    if spans and rows.rows < span_of(spans[-1])[1]:
        return f"has shrunk to {wording.count(rows.rows, 'row')}"
    between = spans[1:-1]
    others = random.Random(run).sample(between, min(len(between), _SPANS_CHECKED - 2))
    for entry in (*spans[:1], *others, *spans[1:][-1:]):
        if not entry.fingerprint.startswith(_spot_digest(rows, span_of(entry))):
            return "has changed within rows {} to {}".format(*span_of(entry))
    return None


def _spot_digest(rows: Stack, span: tuple[int, int]) -> str:
    """Digest a few rows at a span's start, middle and end, as stored, whatever the options."""
    digest, (start, stop) = hashlib.sha256(), span
    for first in (start, (start + stop) // 2, max(stop - 16, start)):
        pieces = rows.between(first, min(first + 16, stop)).pieces
        some = Stack([replace(piece, source=innermost(piece.source)) for piece in pieces])
        for _, tile in tiles_here(some, some.tiles(16)):
            values = as_dense(tile.values)
            digest.update(np.asarray(values, "<f8").tobytes())
    return digest.hexdigest()[:16]
