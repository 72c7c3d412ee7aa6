"""The choice of the first input's columns, and the matching of the others' to those."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, takewhile
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray
from streampca.bind.spec import COLUMN, TIME, Spec, Wanted, not_there
from streampca.bind.tables import ID_NAME, text_notes
from streampca.bind.weights import given_weight_notes, given_weights
from streampca.core.arrays import ABSENT, Array
from streampca.core.labels.columns import (
    FLOAT32_ROUNDING,
    Columns,
    cells_in,
    other_labels,
    shared_attributes,
)
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels, as_numbers
from streampca.core.prepare.steps import Step, wanted_kinds
from streampca.core.reductions.census import CENSUS_LABELS
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import ROW_LABELS, check_name_lengths
from streampca.options.readers import Condition
from streampca.options.table import Options, Role
from streampca.storage import paths

_RANGE = re.compile(r"(-?\d*):(-?\d*)(?::(-?0*[1-9]\d*)?)?")
_INDEX = re.compile(r"-?\d+")
_UNSEEN_ALLELES = {"0", "."}  # which stand for one that no sample has


class Allowed(NamedTuple):
    """The columns of one input that meet the conditions on columns."""

    mask: Array  # which is true also for the columns that hold no numbers
    conditions: list[str]
    notes: list[Finding]
    pending: list[Condition]  # on labels that only a census of the rows can give


def allowed_columns(bound: BoundArray, conditions: Sequence[Condition], *, strict: bool) -> Allowed:
    """Apply those of `conditions` that are on columns.

    If `strict`, refuse one whose label is unknown or ambiguous, and any that leave no column.
    """
    on_rows = {each.name: each for each in bound.row_table.with_role(Role.FILTER) if strict}
    mask, sieves, pending = np.ones(bound.columns.total, bool), [], []
    for condition in conditions:
        name, row_label = condition.name, on_rows.get(condition.name)
        spans = bound.column_labels.get(name)
        if spans and row_label:
            raise InputError(
                f"{name!r} labels both the rows and the columns of {bound.name}. In AnnData, give "
                f"--where obs/{name} or var/{name}. Elsewhere, use --row-mask or --column-mask."
            )
        if not (spans or row_label) and name == COLUMN:
            spans = [(0, _names_as_labels(bound))]
        if not (spans or row_label) and name in CENSUS_LABELS:
            pending.append(condition)
        elif not (spans or row_label) and strict:
            raise not_there("where", name, f"{bound.name} has no label", bound.known_labels)
        sieves += [Sieve(condition)] if spans else []
        for start, labels in spans or ():
            passes = sieves[-1].passes(labels.values(), labels, bound.name)
            mask[start : start + len(passes)] &= passes
    mask[list(bound.others)] = False
    if strict and sieves and not mask.any():
        raise nothing_selected(sieves, f"the columns of {bound.name}")
    mask[list(bound.others)] = True
    notes = [note for sieve in sieves for note in sieve.notes("column")]
    return Allowed(
        mask, list(map(str, [*(each.condition for each in sieves), *pending])), notes, pending
    )


def _names_as_labels(bound: BoundArray) -> Labels:
    """Return the label `column`: the names, as numbers if all are, or else the places."""
    columns = bound.columns
    if not columns.names:
        own = columns.coordinate
        return Labels.of(COLUMN, own.values if own else np.arange(columns.total))
    names = np.ma.array(columns.names, TEXT, mask=False)
    names[list(bound.others)] = np.ma.masked
    numbers = as_numbers(names)
    are_numbers = np.isnan(numbers).sum() == len(bound.others)
    return Labels.of(COLUMN, numbers if are_numbers else names)


def choose_columns(
    bound: BoundArray, options: Options, allowed: Array | bool = True
) -> tuple[Array, list[Finding]]:
    """Return the places of the chosen columns, in the input's order, and any findings."""
    wanted = np.ones(bound.columns.total, bool) if bound.mask is None else bound.mask.copy()
    wanted &= allowed
    if options.columns and options.columns != (bound.array.vector_column,):
        asked, one_by_one = _listed(options.columns, bound, "--columns")
        wanted &= asked
        for place in one_by_one:
            if holds := bound.others.get(place):
                raise InputError(
                    f"The column {bound.columns.label(place)} of {bound.name} holds {holds}, "
                    "not numbers to analyse. Take it out of --columns."
                )
    if options.exclude:
        wanted &= ~_listed(options.exclude, bound, "--exclude")[0]

    table = bound.array.table if bound.is_table else None
    unsure = [at for at, holds in bound.others.items() if wanted[at] and holds != ROW_LABELS]
    doubts = text_notes(table, unsure) if table and unsure else []
    left_out = defaultdict(list)
    for place, holds in bound.others.items():
        if wanted[place] and holds != ROW_LABELS:
            left_out[holds].append(bound.columns.label(place))
        wanted[place] = False
    if doubts and not wanted.any():
        raise InputError(doubts[0].with_remedy)
    if len(bound.others) >= bound.columns.total:
        raise InputError(
            f"{bound.name} has no columns of numbers. Check that it is the right file; if it is "
            "text that was split at the wrong places, give --delimiter."
        )
    if not wanted.any():
        raise InputError(f"The selection leaves none of the columns of {bound.name}. Widen it.")
    notes = [
        finding(
            "other-columns",
            input=bound.name,
            count=wording.count(len(labels), "column"),
            holds=holds,
            verb="are" if labels[1:] else "is",
            columns=wording.some(labels, 30),
        )
        for holds, labels in left_out.items()
    ]
    notes += [
        *doubts,
        *_place_notes(bound, options),
        *given_weight_notes(options.column_weights, bound.columns),
    ]
    places, names = np.flatnonzero(wanted), bound.columns.names
    if names and bound.is_table and not options.columns:
        # A time may be a measurement. Its values tell, if no step changes them first.
        passed = () if wanted_kinds(options, Step) else (TIME,)
        notes += id_notes(
            bound.name, (names[at] for at in places if names[at].lower() not in passed)
        )
    return places, notes


def id_notes(owner: str, names: Iterable[str]) -> list[Finding]:
    """Doubt the columns of a table's data that are named like labels."""
    if not (suspects := list(filter(ID_NAME.fullmatch, names))):
        return []
    spelt = wording.some(list(map(repr, suspects)))
    return [finding("id-column.named", input=owner, columns=spelt, first=suspects[0])]


def _place_notes(bound: BoundArray, options: Options) -> Iterator[Finding]:
    """Doubt places, in a range or a list, that look like the numbers which name the columns."""
    lists = {"--columns": options.columns or (), "--exclude": options.exclude or ()}
    names = set(bound.columns.names or ()) if any(lists.values()) else ()
    for flag, items in lists.items():
        ranges = list(filter(None, (_RANGE.fullmatch(str(item)) for item in items)))
        listed = [int(each) for each in items if each not in names and _INDEX.fullmatch(str(each))]
        if not (ranges or listed) or (numbers := _numbers_of(bound)) is None:
            continue
        low, high = max(numbers.min(), 1), numbers.max()
        for found in ranges:
            ends = [int(end) for end in found.groups()[:2] if end]
            if ends and low <= min(ends) <= high:
                places = slice(*(int(end) if end else None for end in found.groups()))
                taken = np.ma.compressed(numbers[places])
                what = f"those from {taken[0]:g} to {taken[-1]:g}" if taken.size else "none"
                yield finding("places", flag=flag, range=found[0], input=bound.name, meaning=what)
        if listed and low <= min(listed) and max(listed) <= high:
            taken, spelt = np.ma.compressed(numbers[listed]), ",".join(map(str, listed))
            yield finding(
                "places.listed",
                flag=flag,
                places=spelt,
                input=bound.name,
                meaning=wording.some([f"{each:g}" for each in taken]) or "none",
                condition=f"{COLUMN}{'=' if flag == '--columns' else '!='}{spelt}",
            )


def _numbers_of(bound: BoundArray) -> Array | None:
    """Return the numbers that name all the data's columns, unless they merely count them."""
    columns, grid = bound.columns, bound.columns.grid
    names: Sequence[Any] = columns.names or ()
    if not names and grid and len(grid.shape) == len(grid.coordinates) == 1:
        names = next(iter(grid.coordinates.values())).values.tolist()
    try:
        numbers = [np.nan if at in bound.others else float(each) for at, each in enumerate(names)]
    except (TypeError, ValueError):
        return None
    offsets = np.array(numbers) - np.arange(len(numbers))
    return np.ma.masked_invalid(numbers) if (np.abs(offsets) > 1).any() else None


def _listed(items: Sequence[int | str], bound: BoundArray, flag: str) -> tuple[Array, list[int]]:
    """Return a mask of the columns that `items` stand for, and the places of those named singly."""
    total, by_name = bound.columns.total, defaultdict(list)
    for place, name in enumerate(bound.columns.names or ()):
        by_name[name].append(place)
    first = items[0]
    if len(items) == 1 and isinstance(first, str) and first[:1] == "@" and first not in by_name:
        items = paths.lines_of(first[1:], "columns")

    mask, one_by_one = np.zeros(total, bool), []
    for item in items:
        if isinstance(item, str) and item in by_name:  # before places, since names can be numbers
            if len(by_name[item]) > 1 and flag == "--columns":
                raise InputError(
                    f"{bound.name} has several columns named {item!r}, at "
                    f"{wording.some(by_name[item])} (counting from 0). Give {flag} their places."
                )
            one_by_one += by_name[item]
        elif elements := _elements_of(item, by_name):
            one_by_one += elements
        elif ends := _RANGE.fullmatch(str(item)):
            mask[slice(*(int(end) if end else None for end in ends.groups()))] = True
        elif _INDEX.fullmatch(str(item)) and -total <= int(item) < total:
            one_by_one.append(int(item) % total)
        else:
            known = f"names such as {wording.some(list(by_name), 5)}, or " if by_name else ""
            guess = wording.did_you_mean(str(item), by_name)
            remedy = guess or f"Give {known}places from 0 to {total - 1}."
            raise InputError(f"{bound.name} has no column {item!r} for {flag}. {remedy}")
    mask[one_by_one] = True
    return mask, one_by_one


def _elements_of(field: int | str, by_name: Mapping[str, list[int]]) -> list[int]:
    """Return the places of a record's field that is an array, and so makes several columns."""
    names = takewhile(by_name.__contains__, (f"{field}[{at}]" for at in count()))
    return [place for name in names for place in by_name[name]]


_MADE_UNIQUE = re.compile(r"-\d+$")  # as by anndata's `var_names_make_unique`


@dataclass(frozen=True)
class Match:
    """Where one input has the wanted columns, with the names of those absent or extra."""

    take: Array  # the place of each wanted column, or `ABSENT`
    absent: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    spanned: Array | None = None  # the places of all its numbers, if rows are normalised whole
    mismatch: tuple[str, ...] = ()  # its labels and the wanted ones, if matched despite those
    flipped: Array | None = None  # the places of any variants whose other allele it counts

    @property
    def places_read(self) -> Array:
        return self.take[self.take != ABSENT] if self.spanned is None else self.spanned

    def among_read(self) -> Array:
        """Return `take` as positions in `places_read`."""
        present = self.take != ABSENT
        if self.spanned is None:
            return np.where(present, np.cumsum(present) - 1, ABSENT)
        return np.where(present, self.spanned.searchsorted(self.take), ABSENT)

    def narrowed(self, kept: Array, counted: Array) -> tuple["Match", Array]:
        """Return the match of some wanted columns, and which of `places_read` it still reads.

        Those `counted` stay in a row's total.
        """
        take = self.take[kept]
        if self.spanned is None:
            return Match(take), self.among_read()[kept][take != ABSENT]
        spanned = np.setdiff1d(self.take[counted], ABSENT)
        return Match(take, spanned=spanned), self.spanned.searchsorted(spanned)


def match(wanted: Wanted, bound: BoundArray, absent_columns: str) -> Match:
    """Find the wanted columns: by name where both sides have names, and otherwise by place."""
    columns, found = wanted.columns, bound.columns
    if columns.names and found.names:
        matched = _by_name(wanted, bound, absent_columns)
        matched = replace(matched, mismatch=other_labels(columns, found, by_place=False))
        matched = _by_alleles(matched, wanted, bound, absent_columns)
    else:
        matched = _by_number(wanted, bound) or _by_cell(wanted, bound)
    for place in bound.others.keys() & set(matched.take.tolist()) if bound.others else ():
        raise InputError(
            f"The column {found.label(place)} of {bound.name} holds {bound.others[place]}, and "
            f"for {wanted.owner} it holds numbers. Correct it, or leave it out with --exclude."
        )
    return matched


def _by_alleles(matched: Match, wanted: Wanted, bound: BoundArray, absent_columns: str) -> Match:
    """Note the variants that count their other allele. Those with other alleles are absent."""
    ours, theirs, take = wanted.columns.alleles, bound.columns.alleles, matched.take.copy()
    if not (ours and theirs):
        return matched

    def agree(one: Iterable[str], other: Iterable[str]) -> bool:
        pairs = zip(one, other, strict=False)
        return all(a.upper() == b.upper() or {a, b} & _UNSEEN_ALLELES for a, b in pairs)

    flipped, unlike = [], []
    for at, place in enumerate(take.tolist()):
        if place != ABSENT and ours[at] != theirs[place]:
            one, other = ours[at].split("/"), theirs[place].split("/")
            if agree(one, other):
                continue
            if agree(one, other[::-1]):
                flipped.append(place)
            else:
                unlike.append(f"{wanted.columns.label(at)} ({theirs[place]} for {ours[at]})")
                take[at] = ABSENT
    if unlike and absent_columns in ("error", "" if wanted.needed is None else "drop-columns"):
        raise InputError(
            f"{bound.name} has other alleles than {wanted.owner} in "
            f"{wording.count(len(unlike), 'variant')}: {wording.some(unlike, 3)}. Put both on one "
            "strand and build, or give --absent-columns mean to pass over those."
        )
    absent = *matched.absent, *unlike
    return replace(
        matched, take=take, absent=absent, flipped=np.array(flipped) if flipped else None
    )


def _by_number(wanted: Wanted, bound: BoundArray) -> Match | None:
    """Match names that are numbers, such as wavelengths, with the other side's coordinate."""
    columns, found = wanted.columns, bound.columns
    if not (columns.names or found.names):
        return None
    ours, theirs = _column_numbers(columns), _column_numbers(found, bound.others)
    if ours is None or theirs is None:
        return None
    order, tolerance = theirs.argsort(), FLOAT32_ROUNDING * np.abs(ours).max()
    take = order.take(theirs[order].searchsorted(ours - tolerance), mode="clip")
    if (np.abs(theirs[take] - ours) <= tolerance).all() and len(set(take.tolist())) == len(take):
        return Match(take)
    spelt = (
        wording.some([f"{n:g}" for n in each[~np.isnan(each)][:4]], 3) for each in (theirs, ours)
    )
    return replace(_by_cell(wanted, bound), mismatch=tuple(spelt))


def _column_numbers(columns: Columns, others: Collection[int] = ()) -> Array | None:
    """Return the numbers that label the columns, unless they merely count them from 0 or 1."""
    if columns.names:
        numbers = as_numbers(np.array(columns.names, TEXT))
    elif (own := columns.coordinate) and own.values.dtype.kind in "iuf":
        numbers = own.values[columns.places].astype(np.float64)
    else:
        return None
    numbers[list(others)] = np.nan
    given = np.delete(numbers, list(others))
    places = columns.places[: len(given)]
    merely_count = any(np.array_equal(given, places + first) for first in (0, 1))
    return None if merely_count or not np.isfinite(given).all() else numbers


def _by_cell(wanted: Wanted, bound: BoundArray) -> Match:
    """Match the cells of two grids by their coordinates, and any other columns by place."""
    columns, found = wanted.columns, bound.columns
    if columns.grid and found.grid and (difference := columns.grid.difference(found.grid)):
        cells = cells_in(columns.grid, found.grid)
        # It may hold all the same points, or just those that are selected.
        for some in (slice(None), columns.places):
            if cells is not None and len(cells[some]) == found.total and ABSENT not in cells[some]:
                mismatch = other_labels(columns, found, by_place=False)
                return Match(cells[columns.places], mismatch=mismatch)
        if not (columns.grid.only_relabels(found.grid) and other_labels(columns, found)):
            raise InputError(
                f"{bound.name} is on another grid than {wanted.owner}: {difference}. Put the "
                "inputs on one grid."
            )
    return Match(_by_place(wanted, bound), mismatch=other_labels(columns, found))


def _by_place(wanted: Wanted, bound: BoundArray) -> Array:
    columns, found = wanted.columns, bound.columns
    if found.total == columns.total:
        return columns.places
    usable = np.setdiff1d(np.arange(found.total), list(bound.others))
    if len(usable) == len(columns):  # just the selected columns
        return usable
    if len(usable) == columns.total:
        return usable[columns.places]
    selection = f", of which it uses {len(columns):,}" if len(columns) < columns.total else ""
    raise InputError(
        f"{bound.name} has {wording.count(len(usable), 'column')}, but {wanted.owner} has "
        f"{columns.total:,}{selection}. Give inputs with the same columns."
    )


def _by_name(wanted: Wanted, bound: BoundArray, absent_columns: str) -> Match:
    columns, names, found = wanted.columns, wanted.columns.names, bound.columns.names
    assert names is not None
    assert found is not None
    former = bound.array.table.former_names if bound.array.table else None
    if former and set(names).isdisjoint(found):
        found = former
    if (found, bound.columns.ids) == (names, columns.ids):
        return Match(np.arange(len(found)))
    take = _by_id(columns, bound.columns)
    if take is None:
        if found == names:
            return Match(np.arange(len(found)))
        if len(found) == columns.total and _lie_in_place(columns, found):
            return Match(columns.places)
        take = _places_of_names(wanted, found, bound.name)
    needed = range(len(names)) if wanted.needed is None else wanted.needed
    absent = tuple(repr(names[position]) for position in needed if take[position] == ABSENT)
    has_alleles = bool(wanted.columns.alleles)  # where zero would be a genotype
    if len(absent) == len(needed):
        raise InputError(
            f"{bound.name} has none of the columns of {wanted.owner}: it has "
            f"{wording.some(found, 3)} instead of {wording.some(names, 3)}. Name them alike."
            + " If each file has one chromosome, join them with plink2 --pmerge-list."
            * has_alleles
        )
    is_for_a_model = wanted.needed is not None
    if absent and absent_columns in ("error", "drop-columns" if is_for_a_model else ""):
        fills = "mean" if has_alleles else "zero or mean"
        others = "" if is_for_a_model else ", or drop-columns to use those that all inputs have"
        raise InputError(
            f"{bound.name} lacks {wording.count(len(absent), 'column')} of {wanted.owner}: "
            f"{wording.some(absent)}. Give --absent-columns {fills} to fill them in{others}."
        )
    known = {*take.tolist(), *bound.others}
    extra = (name for at, name in enumerate(found) if at not in known)
    return Match(take, absent, tuple(repr(n) for n in extra if n not in wanted.passed_over))


def are_the_same(stored: Sequence[str], held: Sequence[str]) -> bool:
    """Tell whether two lists of names are equal, but for repeats that `held` has made unique."""
    return len(stored) == len(held) and all(
        one in (other, _MADE_UNIQUE.sub("", other)) for one, other in zip(stored, held, strict=True)
    )


def _lie_in_place(wanted: Columns, found: Sequence[str]) -> bool:
    """Tell whether each wanted name is at its own place, perhaps numbered as a repeat.

    Names such as NKX2-1 end in a number too, so others must be in place as they are.
    """
    names, there = wanted.names or (), [found[place] for place in wanted.places]
    numbered = {name for name, other in zip(names, there, strict=True) if name != other}
    return are_the_same(names, there) and numbered <= set(found) and 2 * len(numbered) < len(names)


def _by_id(wanted: Columns, found: Columns) -> Array | None:
    """Return the places of the wanted columns by their ids, unless names would find more."""
    ours, theirs = wanted.ids or (), found.ids or ()
    place_of = {each: place for place, each in enumerate(theirs)}
    if not (ours and theirs) or len(set(ours)) < len(ours) or len(place_of) < len(theirs):
        return None
    take = np.array([place_of.get(each, ABSENT) for each in ours])
    by_name = len(set(wanted.names or ()) & set(found.names or ()))
    return take if (take != ABSENT).sum() >= max(by_name, 1) else None


def _places_of_names(wanted: Wanted, found: Sequence[str], name: str) -> Array:
    """Return the place of each wanted name among `found`, and refuse any that is ambiguous."""
    names = wanted.columns.names or ()
    place_of = {each: place for place, each in enumerate(found)}
    ours, theirs, seen = Counter(names), Counter(found), Counter[str]()
    # Repeats are numbered in their order, which only a model of all the columns knows.
    if wanted.columns.index is None and len(theirs) == len(found):
        numbered = []
        for each in names:
            numbered.append(f"{each}-{seen[each]}" if seen[each] else each)
            seen[each] += 1
        repeats = set(numbered) - set(names)
        if repeats and repeats <= theirs.keys() and len(set(numbered)) == len(names):
            names, ours = tuple(numbered), Counter(numbered)
    if twice := [repr(each) for each in ours if max(ours[each], theirs[each]) > 1 and theirs[each]]:
        raise InputError(
            f"The columns of {name} and of {wanted.owner} differ, and cannot be matched by name "
            f"because of duplicate names: {wording.some(twice)}. Make the names unique on both "
            "sides, or give genes their ids in var/gene_ids."
        )
    return np.array([place_of.get(each, ABSENT) for each in names])


def wanted_of(bound: BoundArray, places: Array, options: Options) -> Wanted:
    """Return the first input's chosen columns, as what to find in the others."""
    columns = _with_given_weights(bound, options).only(places)
    check_name_lengths([*(columns.names or ()), *(columns.ids or ())], f"{bound.name} has a column")
    return Wanted(columns, bound.name, passed_over=set(bound.columns.names or ()))


def match_allowed(wanted: Wanted, bound: BoundArray, allowed: Allowed, spec: Spec) -> Match:
    """Find the wanted columns in an input, and refuse conditions that would cut some of them."""
    options, names = spec.options, bound.columns.names or ()
    cut = ~(allowed.mask & allowed_columns(bound, spec.repeated, strict=False).mask)
    if names and cut.any():
        wanted = replace(wanted, passed_over={*wanted.passed_over, *compress(names, cut)})
    if new := [each for each in allowed.pending if spec.model and each not in spec.repeated]:
        raise InputError(
            f"--where {str(new[0])!r} chooses columns, and the model has chosen its own. Drop it."
        )
    found = match(wanted, bound, options.absent_columns)
    lost = np.flatnonzero(~allowed.mask[found.take] & (found.take != ABSENT))
    if lost.size and options.absent_columns == "drop-columns" and wanted.needed is None:
        return replace(found, take=np.where(allowed.mask[found.take], found.take, ABSENT))
    if lost.size:
        raise InputError(
            f"--where leaves out {wording.count(lost.size, 'column')} of {bound.name} that "
            f"{wanted.owner} uses: {wording.some([wanted.columns.label(at) for at in lost[:5]])}. "
            "A model's own conditions on columns are repeated unasked, and in a fit they must "
            "choose the same columns in every input."
        )
    return found


def spanned_columns(
    bound: BoundArray, found: Match, allowed: Allowed, wanted: Wanted, spec: Spec
) -> Array:
    """Return the places of the columns that count towards a row's total or length."""
    counts = allowed.mask & allowed_columns(bound, spec.repeated, strict=False).mask
    if spec.repeated and wanted.spanned == len(wanted.columns):  # whatever this input's labels say
        counts[...] = False
    if spanned := wanted.columns.spanned:
        places = match(Wanted(spanned, wanted.owner), bound, "zero").take
        counts = np.isin(np.arange(len(counts)), places)
    counts[found.take[found.take != ABSENT]] = True
    counts[list(bound.others)] = False
    return np.flatnonzero(counts)


def _with_given_weights(bound: BoundArray, options: Options) -> Columns:
    """Return the input's columns, with any weights that were given as values from Python."""
    if options.column_weights is None or options.name_in("column_weights"):
        return bound.columns
    weights = given_weights(options.column_weights, bound.columns, bound.others, bound.name)
    return replace(bound.columns, weights=weights)


def with_names_and_grid(wanted: Wanted, bound: BoundArray, found: Match) -> Wanted:
    """Add names, units or a grid that only a later input has, to check those after it against."""
    columns, own = wanted.columns, bound.columns
    if own.names and not columns.names:
        columns = replace(columns, names=tuple(own.names[place] for place in found.take))
    if own.units and not columns.units:
        columns = replace(columns, units=own.units)
    if columns.attributes and own.attributes not in (None, columns.attributes):
        columns = replace(columns, attributes=shared_attributes([columns, own]))
    has_coordinates = columns.grid is not None and bool(columns.grid.coordinates)
    if own.grid and own.total == columns.total and not has_coordinates:
        grid = own.grid if own.grid.coordinates else columns.grid or own.grid
        columns = replace(columns, grid=grid)
    return wanted if columns is wanted.columns else replace(wanted, columns=columns)


def spanning_notes(bound: BoundArray, found: Match, wanted: Wanted) -> list[Finding]:
    """Warn if rows are normalised over unexpected columns, and refuse rows that are cut short.

    A row's total or length takes in the columns that are not selected, so those matter too.
    """
    own, selected = len(found.places_read), len(found.take)
    if wanted.spanned is None:
        left_out = [bound.columns.label(at) for at in np.setdiff1d(found.places_read, found.take)]
        note = finding("row-totals.excluded", input=bound.name, columns=wording.some(left_out))
        return [note] if left_out and bound.is_table else []
    if own == selected < wanted.spanned:
        raise InputError(
            f"{bound.name} has just the {own:,} selected columns, but {wanted.owner} normalises "
            f"each row over all {wanted.spanned:,}. Give the rows whole."
        )
    count, other = wording.count(own, "column"), wanted.spanned
    note = finding(
        "row-totals.other", input=bound.name, count=count, owner=wanted.owner, other=other
    )
    return [note] if own != wanted.spanned else []
