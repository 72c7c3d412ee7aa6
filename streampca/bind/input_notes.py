"""These warnings say where the inputs, or what the options do to them, may not be as expected."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from streampca import wording
from streampca.bind.matching import Match, Wanted
from streampca.core.prepare.steps import ColumnStep, Step, wanted_kinds
from streampca.errors import InputError
from streampca.io.readers.matrix import Matrix, Reading
from streampca.options.parsing import flag
from streampca.options.table import ROWS


def units_notes(owners: Mapping[str | None, str]) -> list[str]:
    """Warn of values in different units. `owners` gives an input or a model for each of those."""
    spelt = [f"{units} for {owner}" for units, owner in owners.items() if units]
    note = f"The inputs differ in their units, and nothing is converted: {wording.some(spelt)}."
    return [note] if spelt[1:] else []


def idle_option_notes(matrices: Sequence[Matrix], name: str, how: Reading) -> list[str]:
    """Warn of options that the user gave, and that do nothing to any of the inputs."""
    given, notes = how.options.given(how.options.given_names - how.inherited), []
    if (given.get("dataset") or "").strip("/") and not any(m.takes_dataset for m in matrices):
        hint = " Choose a table's columns with --columns." if matrices[0].is_table else ""
        notes.append(f"{name} holds just one thing to read, so --dataset does nothing.{hint}")
    if not any(matrix.is_text for matrix in matrices):
        idle = [flag(each) for each in ROWS if each in given and ROWS[each].panel == "Text tables"]
        if "na_values" in given and not how.gap_numbers:
            idle.append("--na-values")
        notes += [f"{name} is no text table, so {each} does nothing to it." for each in idle]
    return notes


def option_notes(matrix: Matrix, how: Reading) -> list[str]:
    """Warn of options that may not do to this input what the user expects."""
    options, notes = how.options, []
    for_counts = [kind.spelt() for kind in wanted_kinds(options, Step) if kind.for_counts]
    by_totals = [kind.spelt() for kind in wanted_kinds(options, ColumnStep) if kind.for_counts]
    if by_totals and options.weights is not None and options.ddof == 0:
        notes.append(
            f"{by_totals[0]} takes --weights for counts of rows, so their scale matters even with "
            "--ddof 0. If they are no counts, scale them to a mean of 1."
        )
    if options.center_by is not None and options.regress_out is not None and not how.width:
        both = ",".join((*options.names_in("regress_out"), *options.names_in("center_by")))
        notes.append(
            "--center-by and --regress-out act one after the other, which leaves some of both "
            "effects in where the covariates differ between the groups. To fit them together, "
            f"give both to --regress-out{f' {both}' if ',' in both else ''}."
        )
    if matrix.is_logged and for_counts:
        notes.append(
            f"{matrix.name} is logged already, by its uns/log1p, and {' and '.join(for_counts)} "
            f"{'are' if for_counts[1:] else 'is'} for raw counts. Name those with --dataset, such "
            "as layers/counts."
        )
    elif matrix.is_logged and options.top_variable:
        notes.append(
            f"{matrix.name} is logged already, so --top-variable goes by variance. For scanpy's "
            "rule, give the raw counts, with --log1p."
        )
    return notes


def spanning_notes(matrix: Matrix, found: Match, wanted: Wanted) -> list[str]:
    """Warn if rows are normalised over unexpected columns, and refuse rows that are cut short.

    A row's total or length takes in the columns that are not selected, so those matter too.
    """
    own, selected = len(found.places_read), len(found.take)
    if wanted.spanned is None:
        left_out = [matrix.columns.label(at) for at in np.setdiff1d(found.places_read, found.take)]
        note = (
            f"{matrix.name}: rows are normalised before columns are selected, so these count too: "
            f"{wording.some(left_out)}. To keep an id out of that, give --id-column."
        )
        return [note] if left_out and matrix.is_table else []
    if own == selected < wanted.spanned:
        raise InputError(
            f"{matrix.name} has just the {own:,} selected columns, but {wanted.owner} normalises "
            f"each row over all {wanted.spanned:,}. Give the rows whole."
        )
    note = (
        f"The rows of {matrix.name} are normalised over its {wording.count(own, 'column')}, and "
        f"those of {wanted.owner} over {wanted.spanned:,}. Check that they compare."
    )
    return [note] if own != wanted.spanned else []


def measuring_notes(matrix: Matrix, found: Match, wanted: Wanted) -> list[str]:
    """Warn if the labels that a model adjusts for are computed from other columns here."""
    if not (wanted.measured and found.measuring) or wanted.measured == len(found.measuring.places):
        return []
    return [
        f"{wording.some(list(found.measuring.shares))} of {matrix.name} goes by its "
        f"{wording.count(len(found.measuring.places), 'column')}, and for {wanted.owner} it went "
        f"by {wanted.measured:,}. Give the rows whole, as in the fit."
    ]


def match_notes(
    matched: Sequence[tuple[Matrix, Match]], owner: str, absent_columns: str
) -> list[str]:
    """Warn of extra and absent columns, once for all inputs alike."""
    alike = defaultdict(list)
    for matrix, each in matched:
        if each.doubt:
            alike[each.doubt].append(matrix.name)
        if each.extra:
            count = wording.count(len(each.extra), "extra column")
            text = f"{count} that {owner} does not use, and so ignored: {wording.some(each.extra)}"
            alike[text].append(matrix.name)
        if each.absent:
            count = f"{wording.count(len(each.absent), 'column')} of {owner} absent"
            filled = "zero" if absent_columns == "zero" else "the mean"
            text = f"{count}, and filled with {filled}: {wording.some(each.absent)}"
            alike[text].append(matrix.name)
    return [f"{wording.some(names, 3)}: {text}." for text, names in alike.items()]
